"""`tipe.evaluate`: a model's figures on the images of a source that it has not seen."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tipe import formats
from tipe.data import Data, Dataset, load
from tipe.errors import DataError, ResultWarning, one_of
from tipe.evaluation import Evaluation
from tipe.model import Model
from tipe.model.adoption import has_seen
from tipe.model.layout import FORMER_HELD_OUT
from tipe.support.files import PathLike, as_path
from tipe.support.terminal import note
from tipe.workflows.recipe import LOSSES

SPLITS = ("train", "validation", "test")
RECOGNISED = 0.25  # of the images that a model remembers: far more than chance could match, even after a clean-up


def evaluate(
    model: Model | PathLike,
    data: Any,
    *,
    split: str | None = None,
    loss: Any = None,
    image_size: int | Sequence[int] | None = None,
    layout: str | None = None,
    plots: PathLike | None = None,
    target: str | Sequence[str] | None = None,
    group: str | None = None,
    skip_unreadable: bool = False,
    ignore: int | str | None = None,
) -> Evaluation:
    """Measure a model as `tipe eval` does. `data` is anything that `tipe.data.load` takes or gives.

    `split` defaults to the test part, or to all of a source without parts unless the model was trained on it.
    The task's pictures go to the folder `plots`.
    """
    model, folder = as_model(model), None if plots is None else as_path(plots)
    how: dict[str, Any] = {"target": target, "group": group, "skip_unreadable": skip_unreadable, "ignore": ignore}
    data = data if isinstance(data, Data) else load(data, image_size=image_size, model=model, layout=layout, **how)
    split, part = unseen_part(data, model) if split is None else (split, getattr(data, one_of("split", split, SPLITS)))
    if part is None:
        raise DataError(f"the data has no {split} part of its own; history.csv has the figures of a run's")
    loss = LOSSES[one_of("loss", loss, LOSSES)]() if isinstance(loss, str) else loss
    result = replace(model.evaluate(part, loss=loss), split=split)
    for text in result.notes:
        warnings.warn(text, ResultWarning, stacklevel=2)
    if folder:
        from tipe.plots import report

        note(f"wrote {' and '.join(report(result, part, folder, model=model))} in {folder}")
    return result


def as_model(model: Model | PathLike) -> Model:
    return model if isinstance(model, Model) else formats.load(model)


def unseen_part(data: Data, model: Model) -> tuple[str, Dataset]:
    """A source without parts is all for testing, unless the model was trained on the rest of it."""
    if data.unsplit is None:
        return "test", data.test
    formerly = model._graph.metadata.get(FORMER_HELD_OUT)
    if (has_seen(model, data.train) >= RECOGNISED and not has_seen(model, data.test)) or (
        formerly and formerly == data.test._fingerprint()
    ):
        note("the model was trained on this set, so only the fifth that was held out is used")
        return "test", data.test
    note("the set has no test part, so every image counts, even if the model was trained on it")
    return "all", data.unsplit
