"""`Request`: one call of `tipe.train`, with its arguments checked."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tipe.data import Data
from tipe.errors import ArgumentError, check_type
from tipe.model import Model
from tipe.run.config import checked_settings
from tipe.training.base_session import Execution
from tipe.training.loop import Callback
from tipe.training.ranks import launched_together

IN_PYTHON = "(a model in Python)"  # the setting `teacher`, where there is no file to name


@dataclass(frozen=True, kw_only=True)
class Request:
    """What the user asked for. `tipe.train` describes the attributes that have its arguments' names.

    Attributes:
        settings: The settings that the user gave, by name.
        data_object: The data, if it was given as arrays or another object, and not by a name or a path.
        model_object: The model to start from, if it was given as a `Model`.
        teacher_object: The teacher, if it was given as a `Model`.
    """

    out: Path | None
    resume: bool
    overwrite: bool
    save_every: float
    execution: Execution
    plots: bool
    progress: bool
    on_step: Callback | None
    on_epoch: Callback | None
    settings: Mapping[str, Any]
    data_object: object = None
    model_object: Model | None = None
    teacher_object: Model | None = None

    def __post_init__(self) -> None:
        """Refuse wrong types, conflicting arguments, and a launch by mpiexec or the like without `distributed`."""
        for name in ("resume", "overwrite", "plots", "progress"):
            check_type(name, getattr(self, name), bool, "True or False")
        check_type("distributed", self.execution.distributed, bool, "True or False")
        for name in ("on_step", "on_epoch"):
            check_type(name, getattr(self, name), Callable | None, "a function")
        if self.resume and self.overwrite:
            raise ArgumentError("--resume carries a run on, and --overwrite replaces it; give one of them")
        if launched_together() and not self.execution.distributed:
            raise ArgumentError(
                "several processes were launched together; add --distributed so that they share one run"
            )

    @classmethod
    def of(cls, data: object, settings: Mapping[str, object], **arguments: Any) -> "Request":
        """Return the request for `tipe.train`'s arguments. `arguments` are the request's other fields.

        The settings are saved with the run, so they can hold only plain values. A model, a teacher or data that is
        given as a Python object therefore goes into `model_object`, `teacher_object` or `data_object`.
        """
        storable = dict(settings)
        model = storable.get("model")
        if isinstance(model, Model):
            arguments["model_object"] = storable.pop("model")
        teacher = storable.get("teacher")
        if isinstance(teacher, Model):
            arguments["teacher_object"] = teacher
            # A placeholder, by which the settings still show that the run has a teacher.
            storable["teacher"] = IN_PYTHON
        # Arrays, tuples and data sets can be indexed. Anything else is a name, a path or None.
        is_indexed = hasattr(data, "__getitem__") and not isinstance(data, str | bytes)
        if is_indexed or isinstance(data, Data):
            arguments["data_object"] = data
        else:
            storable["data"] = data
        return cls(settings=checked_settings(storable), **arguments)

    @property
    def given_names(self) -> tuple[str, ...] | None:
        """The names of the user's settings; or None if the request has an object that no command could give."""
        objects = (self.data_object, self.model_object, self.teacher_object)
        return tuple(sorted(self.settings)) if all(one is None for one in objects) else None

    def with_defaults(self, settings: Mapping[str, object]) -> "Request":
        """Return the request with those settings, wherever it has none of its own."""
        return replace(self, settings={**settings, **self.settings})
