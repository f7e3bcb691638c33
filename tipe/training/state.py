"""Everything about a run that is not an array, in the form that a checkpoint holds."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tipe.augment import Augment, OwnAugment
from tipe.engine.machine import FLOAT32, PRECISIONS
from tipe.errors import ArgumentError, instance, one_of, real, whole
from tipe.formats.checkpoint import understood
from tipe.nn.formula import Formula
from tipe.ops.loss import LOSSES, Loss
from tipe.support.files import PathLike
from tipe.support.records import conform, conform_field
from tipe.training.optimizers import SGD, Adam, AdamW, Optimizer
from tipe.training.schedule import Schedule

History = list[dict[str, float]]
KEEPS_START = "keeps_start"  # a finding: the weights that the run starts with are a finished model
LOST = "lost"  # in the place of the fingerprint of validation data that could not be rebuilt
NOISE = 2  # standard errors, within which two epochs' figures are taken as equal
RISE = 1.2  # in an epoch's mean training loss, which dropout and augmentation alone seldom cause


def parts() -> dict[str, type]:
    """The classes whose instances a checkpoint can hold, by name."""
    return {
        kind.__name__: kind for kind in (Adam, AdamW, SGD, Formula, Schedule, Augment, OwnAugment, *LOSSES.values())
    }


@dataclass(frozen=True)
class Settings:
    """What a `Trainer` is made with."""

    optimizer: Optimizer
    loss: Loss
    schedule: Schedule | None
    augment: Augment | OwnAugment | None
    clip_norm: float | None
    frozen: tuple[str, ...]
    seed: int
    rates: tuple[tuple[str, float], ...] = ()  # factors on the rate, for the parameters that have one
    views: int | None = None
    precision: str = FLOAT32

    def __post_init__(self) -> None:
        for name in ("clip_norm", "frozen", "seed", "rates", "views", "precision"):
            conform_field(self, name)
        instance("optimizer", self.optimizer, Optimizer, "an optimiser, such as tipe.Adam()")
        instance("schedule", self.schedule, Schedule | None, "a tipe.Schedule")
        instance("augment", self.augment, Augment | OwnAugment | None, "a tipe.Augment")
        instance("loss", self.loss, Loss, "a loss, such as tipe.CrossEntropy()")
        whole("seed", self.seed, 0, 2**63 - 1)
        one_of("precision", self.precision, PRECISIONS)
        if self.clip_norm is not None:
            real("clip_norm", self.clip_norm, ends="()")
        if self.views is not None:
            whole("views", self.views)
        for _, factor in self.rates:
            real("a factor in rates", factor)
        for part in (self.optimizer, self.loss, self.schedule, self.augment):
            if part is not None and type(part) not in parts().values():
                raise ArgumentError(f"a checkpoint cannot hold a {type(part).__name__}; use one of tipe's own classes")

    def to_json(self) -> dict[str, Any]:
        return {
            name: {"type": type(value).__name__, **vars(value)} if dataclasses.is_dataclass(value) else value
            for name, value in vars(self).items()
        }

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Settings":
        def part(type: str, **settings: Any) -> Any:
            return parts()[type](**settings)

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
    notes: dict[str, Any] = field(default_factory=dict)  # the settings of `tipe.train`
    findings: dict[str, Any] = field(default_factory=dict)  # their reasons, and all else that it found at the start
    # On validation data, before the first epoch and after each: the task's score, its standard error, and the
    # loss's. None for a run of format 1, which goes on choosing by accuracy and then by loss.
    merits: tuple[tuple[float | None, float | None, float | None], ...] | None = ()
    split_may_differ: bool = False  # True for a run of format 3 or earlier, whose release split data in another way

    def __post_init__(self) -> None:
        conform(self)
        for name, low in [("step", 0), ("epochs", 0), ("batch_size", 1), ("position", 0)]:
            whole(name, getattr(self, name), low, 2**63 - 1)
        for row in self.history:
            if not {"epoch", "loss", "accuracy", "lr"} <= row.keys():
                raise ArgumentError(f"an epoch's record is incomplete: {row!r:.80}")
        if self.merits and len(self.merits) != self.epoch + 1:
            raise ArgumentError(f"there are {len(self.merits)} validation scores for {self.epoch} epochs")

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

    def _standings(self) -> list["Standing"]:
        """For each epoch that was validated."""
        rows = [row for row in self.history if "val_loss" in row and self.validation != LOST]
        merits = self.merits[1:] if self.merits else [(row.get("val_accuracy") or 0, 0, 0) for row in rows]
        return [Standing.of(row["val_loss"], *merit) for row, merit in zip(rows, merits, strict=False)]

    def best_epoch(self) -> int | None:
        """The latest epoch that is not clearly worse than the peak before it.

        On a few validation pictures the peak is mostly luck, and an epoch that has trained longer is the safer choice.
        If the run may keep its start, an epoch must also be as good as that, which is epoch 0.
        """
        floor = self.merits[0][0] if self.merits and self.findings.get(KEEPS_START) else None
        best, peak = None if floor is None else 0, None
        for epoch, standing in enumerate(self._standings(), 1):
            if floor is not None and standing.score < floor:
                continue
            if peak is None or standing.beats(peak):
                best, peak = epoch, standing
            elif self.merits and not standing.is_clearly_below(peak):
                best = epoch
        return best

    def out_of_patience(self) -> bool:
        """Whether the last `patience` epochs have brought no new peak."""
        standings = self._standings()
        if self.patience is None or not standings:
            return False
        peak = max(range(len(standings)), key=lambda i: (standings[i].score, -standings[i].loss))
        return len(standings) - 1 - peak >= self.patience

    def has_declined(self) -> bool:
        """Whether the run has ended worse than it began, by more than chance would explain."""
        if not (self.merits and self.history):
            return self.epoch > 1 and (self.history[-1]["loss"] or 0) > RISE * abs(self.history[0]["loss"] or 0)
        first, last = Standing.of(None, *self.merits[0]), self._standings()[-1]
        return last.score < first.score - first.error or last.is_clearly_below(self._standings()[0], by_loss=False)


class Standing(NamedTuple):
    """How an epoch did on validation data. A higher `score` is better."""

    loss: float
    score: float
    error: float
    loss_error: float

    @classmethod
    def of(cls, loss: float | None, score: float | None, error: float | None, loss_error: float | None) -> "Standing":
        return cls(
            math.inf if loss is None else loss, -math.inf if score is None else score, error or 0, loss_error or 0
        )

    def beats(self, other: "Standing") -> bool:
        return (self.score, -self.loss) > (other.score, -other.loss)

    def is_clearly_below(self, peak: "Standing", by_loss: bool = True) -> bool:
        higher_loss = self.loss > peak.loss + NOISE * math.hypot(self.loss_error, peak.loss_error)
        return self.score < peak.score - NOISE * peak.error or (by_loss and higher_loss)


def read_run(run: dict[str, Any], path: PathLike) -> tuple[Settings, Progress]:
    """The run in the header of the checkpoint at `path`."""
    with understood(path):
        return Settings.from_json(run["settings"]), Progress(**run["progress"])


def finite_or_none(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
