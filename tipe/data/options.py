"""How a source is to be read."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from tipe.data.dataset import NO_GROUPS
from tipe.errors import instance, one_of, pair, whole
from tipe.graph.card import Columns
from tipe.graph.preparation import LAYOUTS, RESIZES, TILE, Preparation

CLASS, TAGS, NUMBERS = "class", "tags", "numbers"  # what a table's cells of labels may hold
# The options that `data.load`, `train`, `evaluate` and the commands have in common.
NAMES: tuple[str, ...] = (
    "image_size",
    "channels",
    "resize",
    "layout",
    "task",
    "target",
    "group",
    "skip_unreadable",
    "ignore",
)
NAMES += ("orientation", "mask_values")
ORIENTATIONS, MASK_VALUES = ("upright", "stored"), ("classes", "objects")


@dataclass(frozen=True)
class ReadOptions:
    """The user's options, as `tipe.data.load` describes them; and then what a model or a task adds to those."""

    image_size: tuple[int, int] | None = None
    channels: int | None = None
    resize: str | None = None
    layout: str | None = None
    task: str | None = None
    target: tuple[str, ...] | None = None
    group: str | None = None
    skip_unreadable: bool = False
    ignore: str | None = None
    orientation: str | None = None
    mask_values: str | None = None
    seed: int = 0

    preparation: Preparation | None = None  # the model's
    finds_scale: bool = True  # for deep pictures; a model that tipe has trained reads them as it did then
    remembered: Columns | None = None  # by the model; they serve if the table has them
    cells: str | None = None  # CLASS, TAGS or NUMBERS, if the task is known
    has_splits: bool = True  # whether to look for a column of parts
    finds_groups: bool = True  # False after `--group none`

    @classmethod
    def among(cls, arguments: Mapping[str, Any], seed: Any = 0) -> "ReadOptions":
        """Those of a function's `arguments` that are options for reading, checked."""
        checks: dict[str, Any] = {
            "image_size": pair,
            "channels": whole,
            "resize": lambda name, value: one_of(name, value, [*RESIZES, TILE]),
            "orientation": lambda name, value: one_of(name, value, ORIENTATIONS),
            "mask_values": lambda name, value: one_of(name, value, MASK_VALUES),
            "layout": lambda name, value: one_of(name, value, LAYOUTS),
            "task": lambda name, value: instance(name, value, str, "the name of a task"),
            "target": column_names,
            "group": lambda name, value: instance(name, value, str, "the name of a column"),
            "skip_unreadable": lambda name, value: instance(name, value, bool, "True or False"),
            "ignore": lambda name, value: str(instance(name, value, int | str, 'a value, "#ffffff" or "none"')),
        }
        given = {name: checks[name](name, arguments[name]) for name in NAMES if arguments.get(name) is not None}
        if given.get("group") == NO_GROUPS:
            given |= {"group": None, "finds_groups": False}
        return cls(**given, seed=whole("seed", seed, 0, 2**63 - 1))

    @property
    def size(self) -> tuple[int, int] | None:
        """The height and width that were asked for, or else the model's."""
        return self.image_size or (self.preparation.shape[1:] if self.preparation else None)

    @property
    def depth(self) -> int | None:
        """Likewise, the channels."""
        return self.channels or (self.preparation.channels if self.preparation else None)

    def preparation_for(self, channels: int, height: int, width: int) -> Preparation:
        """The model's, or a plain one, for that shape and with any `resize` that was asked for."""
        record = replace(self.preparation or Preparation(1, 1, 1), channels=channels, height=height, width=width)
        return record if self.resize in (None, record.resize) else replace(record, resize=self.resize, crop=1)


def column_names(name: str, value: Any) -> tuple[str, ...]:
    names = instance(name, [value] if isinstance(value, str) else value, list | tuple, "the names of columns")
    return tuple(str(instance(name, column, str | int, "the names of columns")) for column in names)
