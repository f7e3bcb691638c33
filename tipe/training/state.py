"""Everything about a run that is not an array, in the form that a checkpoint holds."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

from tipe.errors import ArgumentError, real, whole
from tipe.formats.checkpoint import understood
from tipe.ops.loss import BinaryCrossEntropy, CrossEntropy, Loss, MeanSquaredError
from tipe.support.files import PathLike
from tipe.support.records import conform
from tipe.training.augment import Augment
from tipe.training.optimizers import SGD, Adam, AdamW, Optimizer
from tipe.training.schedule import Schedule

History = list[dict[str, float]]

PARTS = {
    kind.__name__: kind
    for kind in (Adam, AdamW, SGD, CrossEntropy, MeanSquaredError, BinaryCrossEntropy, Schedule, Augment)
}


@dataclass(frozen=True)
class Settings:
    """What a `Trainer` is made with."""

    optimizer: Optimizer
    loss: Loss
    schedule: Schedule | None
    augment: Augment | None
    clip_norm: float | None
    frozen: tuple[str, ...]
    seed: int

    def __post_init__(self) -> None:
        conform(self)
        whole("seed", self.seed, 0, 2**63 - 1)
        if self.clip_norm is not None:
            real("clip_norm", self.clip_norm, ends="()")
        for part in (self.optimizer, self.loss, self.schedule, self.augment):
            if part is not None and type(part) not in PARTS.values():
                raise ArgumentError(f"a checkpoint cannot hold a {type(part).__name__}; use one of tipe's own classes")

    def to_json(self) -> dict[str, Any]:
        return {
            name: {"type": type(value).__name__, **vars(value)} if dataclasses.is_dataclass(value) else value
            for name, value in vars(self).items()
        }

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Settings":
        def part(type: str, **settings: Any) -> Any:
            return PARTS[type](**settings)

        return cls(**{name: part(**value) if isinstance(value, dict) else value for name, value in fields.items()})


@dataclass
class Progress:
    """How far a run has come. It holds no times, so the same run always gives the same file."""

    step: int = 0  # updates made
    epochs: int = 0  # to be made in all
    batch_size: int = 64
    patience: int | None = None
    data: str | None = None  # fingerprints
    validation: str | None = None
    position: int = 0  # samples done in the current epoch
    loss_sum: float = 0.0  # over those samples
    hits: float | None = 0.0  # None where accuracy has no meaning
    history: tuple[dict[str, float | None], ...] = ()
    notes: dict[str, Any] = field(default_factory=dict)  # the command line's own settings

    def __post_init__(self) -> None:
        conform(self)
        for name, low in [("step", 0), ("epochs", 0), ("batch_size", 1), ("position", 0)]:
            whole(name, getattr(self, name), low, 2**63 - 1)
        for row in self.history:
            if not {"epoch", "loss", "accuracy", "lr"} <= row.keys() or row.keys() != self.history[0].keys():
                raise ArgumentError(f"an epoch's record is incomplete: {row!r:.80}")

    @property
    def epoch(self) -> int:
        """The epochs finished."""
        return len(self.history)

    def rows(self) -> History:
        """The history, with NaN for the None that JSON needs."""
        return [
            {name: math.nan if value is None else value for name, value in row.items()} | {"epoch": number}
            for number, row in enumerate(self.history, 1)
        ]

    def best_epoch(self) -> int | None:
        """The epoch with the best validation accuracy and, among equals, the lowest loss."""

        def merit(epoch: int) -> tuple[float, float]:
            row = self.history[epoch - 1]
            loss = row.get("val_loss")
            return row.get("val_accuracy") or 0, -math.inf if loss is None else -loss

        return max(range(1, self.epoch + 1), key=merit) if self.history and "val_loss" in self.history[0] else None

    def out_of_patience(self) -> bool:
        return self.patience is not None and self.epoch - (self.best_epoch() or self.epoch) >= self.patience


def read_run(run: dict[str, Any], path: PathLike) -> tuple[Settings, Progress]:
    """The run in the header of the checkpoint at `path`."""
    with understood(path):
        return Settings.from_json(run["settings"]), Progress(**run["progress"])


def finite_or_none(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
