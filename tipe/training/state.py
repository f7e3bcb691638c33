"""Everything about a run that is not an array, in the form that a checkpoint holds."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tipe.augment import Augment, OwnAugment
from tipe.checkpoint import reporting_corruption
from tipe.engine.machine import FLOAT32, PRECISIONS
from tipe.errors import ArgumentError, check_choice, check_float, check_int, check_type
from tipe.nn.formula import Combined, Formula
from tipe.ops.loss import LOSSES, Loss, ObjectiveMean
from tipe.support.files import PathLike
from tipe.support.records import LARGEST_INT, conform, conform_field
from tipe.training.optimizers import SGD, Adadelta, Adam, AdamW, Optimizer, RMSprop
from tipe.training.schedule import OwnSchedule, Schedule

History = list[dict[str, float]]
LOST = "lost"  # in the place of the fingerprint of validation data that could not be rebuilt
NOISE = 2  # standard errors, within which two epochs' scores are taken as equal
LOSS_RISE = 1.2  # in an epoch's mean training loss, which dropout and augmentation alone seldom cause


def storable_classes() -> dict[str, type]:
    """Return the classes whose instances a checkpoint can hold, by name."""
    optimizers = (Adam, AdamW, SGD, RMSprop, Adadelta)
    losses = (Formula, Combined, ObjectiveMean, *LOSSES.values())
    classes = (*optimizers, *losses, Schedule, OwnSchedule, Augment, OwnAugment)
    return {cls.__name__: cls for cls in classes}


@dataclass(frozen=True)
class Settings:
    """All that decides a step, apart from the data. `Trainer` describes most of them.

    Attributes:
        frozen: The names of the tensors that do not change.
        rates: Pairs of a parameter's name and the factor on its learning rate, for those that have one.
    """

    optimizer: Optimizer
    loss: Loss
    schedule: Schedule | OwnSchedule | None = None
    augment: Augment | OwnAugment | None = None
    clip_norm: float | None = None
    frozen: tuple[str, ...] = ()
    seed: int = 0
    rates: tuple[tuple[str, float], ...] = ()
    views: int | None = None
    precision: str = FLOAT32
    accumulate: int = 1
    ema: float | None = None
    total_steps: int | None = None

    def __post_init__(self) -> None:
        """Check every setting's type and range, and that a checkpoint can hold it."""
        for name in ("clip_norm", "frozen", "seed", "rates", "views", "precision", "accumulate", "ema", "total_steps"):
            conform_field(self, name)
        check_type("optimizer", self.optimizer, Optimizer, "an optimiser, such as tipe.Adam()")
        check_type("schedule", self.schedule, Schedule | OwnSchedule | None, "a tipe.Schedule, or a function")
        check_type("augment", self.augment, Augment | OwnAugment | None, "a tipe.Augment")
        check_type("loss", self.loss, Loss, "a loss, such as tipe.CrossEntropy()")
        check_int("seed", self.seed, 0, LARGEST_INT)
        check_choice("precision", self.precision, PRECISIONS)
        if self.clip_norm is not None:
            check_float("clip_norm", self.clip_norm, ends="()")
        if self.views is not None:
            check_int("views", self.views)
        check_int("accumulate", self.accumulate)
        if self.ema is not None:
            check_float("ema", self.ema, 0, 1)
        if self.total_steps is not None:
            check_int("total_steps", self.total_steps, 1, LARGEST_INT)
        if self.total_steps and self.is_adaptive:
            raise ArgumentError("an adaptive schedule decides the length of a `fit`, so it takes no total_steps")
        for _, factor in self.rates:
            check_float("a factor in rates", factor)
        for value in (self.optimizer, self.loss, self.schedule, self.augment):
            if value is not None and type(value) not in storable_classes().values():
                raise ArgumentError(f"a checkpoint cannot hold a {type(value).__name__}; use one of tipe's own classes")

    @property
    def slots(self) -> tuple[str, ...]:
        """The names of the state arrays, each with a value for every parameter: the optimiser's, and any others."""
        accumulated = ("accumulated",) if self.accumulate > 1 else ()
        average = () if self.ema is None else ("average",)
        return (*self.optimizer.slots, *accumulated, *average)

    @property
    def is_adaptive(self) -> bool:
        """Whether the schedule holds the learning rate for as long as the run improves."""
        return isinstance(self.schedule, Schedule) and self.schedule.kind == "adaptive"

    def to_json(self) -> dict[str, Any]:
        """Return the settings as a checkpoint holds them. An object becomes its fields and its class's name."""

        def stored(value: Any) -> object:
            if dataclasses.is_dataclass(value):
                return {"type": type(value).__name__, **{name: stored(item) for name, item in vars(value).items()}}
            return [stored(item) for item in value] if isinstance(value, tuple) else value

        return {name: stored(value) for name, value in vars(self).items()}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Settings":
        """Return the settings that `to_json` gave those fields for."""

        def rebuilt(value: Any) -> Any:
            if isinstance(value, dict):
                attributes = {name: rebuilt(item) for name, item in value.items() if name != "type"}
                return storable_classes()[value["type"]](**attributes)
            return [rebuilt(item) for item in value] if isinstance(value, list) else value

        return cls(**{name: rebuilt(value) for name, value in fields.items()})


class Standing(NamedTuple):
    """How an epoch did on validation data: its `loss` and its `score` (more is better), with standard errors."""

    loss: float
    score: float
    score_error: float
    loss_error: float

    @classmethod
    def of(
        cls, loss: float | None, score: float | None, score_error: float | None, loss_error: float | None
    ) -> "Standing":
        """Return an epoch's validation loss and score, with their standard errors, from a checkpoint's values.

        There, None stands for NaN or an infinity. It becomes the worst possible loss or score, or an error of 0.
        """
        return cls(
            loss=math.inf if loss is None else loss,
            score=-math.inf if score is None else score,
            score_error=score_error or 0,
            loss_error=loss_error or 0,
        )

    def beats(self, other: "Standing") -> bool:
        """Return whether the score is higher than the other's, or equal with a lower loss."""
        return (self.score, -self.loss) > (other.score, -other.loss)

    def scores_clearly_below(self, other: "Standing") -> bool:
        """Return whether the score is below the other's by more than NOISE of the other's standard errors."""
        return self.score < other.score - NOISE * other.score_error

    def is_clearly_worse(self, other: "Standing") -> bool:
        """Return whether the score is lower, or the loss higher, by more than chance would explain."""
        has_higher_loss = self.loss > other.loss + NOISE * math.hypot(self.loss_error, other.loss_error)
        return has_higher_loss or self.scores_clearly_below(other)


@dataclass
class Progress:
    """How far a run has come. It holds no times, so the same run always gives the same file.

    Attributes:
        step: The number of updates made.
        passes: The number of batches whose gradient has been computed. It seeds their random numbers.
        accumulated_batches: How many batches' gradients are waiting for the next update.
        accumulated_mass: Their number of samples, or those samples' total weight.
        epochs: The number of epochs to be made in all, or under an adaptive schedule the most.
        fall: The epochs after which such a schedule starts to fall and ends the run, once that is decided.
        batch_size: The number of samples in a batch.
        patience: The number of epochs without a better validation result that end the run.
        data: The fingerprint of the training data. None until `fit` is first called.
        validation: The fingerprint of the validation data, or LOST.
        position: The number of samples done in the current epoch.
        loss_sum: The sum of those samples' losses.
        sums: The sums of their other metrics, such as "accuracy", by name. None stands for NaN.
        last_lr: The learning rate of the last of their batches.
        history: The metrics of each finished epoch. None stands for NaN.
        merits: The validation score, its standard error and the loss's standard error: before the first epoch, and
            after each. None for a run of format 1, which goes on choosing by accuracy and then by loss.
        keeps_start: Whether the run starts from a finished model, which an epoch must beat to be the best.
        split_may_differ: True for a run of format 3 or earlier, whose release split data in another way.
        notes: The recipe of `tipe.train`. Training only stores it.
        findings: What `tipe.train` found out before it trained. Training only stores it.
    """

    step: int = 0
    passes: int = 0
    accumulated_batches: int = 0
    accumulated_mass: float = 0.0
    epochs: int = 0
    fall: tuple[int, int] | None = None
    batch_size: int = 64
    patience: int | None = None
    data: str | None = None
    validation: str | None = None
    position: int = 0
    loss_sum: float = 0.0
    sums: dict[str, float | None] = field(default_factory=dict)
    last_lr: float = 0.0
    history: tuple[dict[str, float | None], ...] = ()
    merits: tuple[tuple[float | None, float | None, float | None], ...] | None = ()
    keeps_start: bool = False
    split_may_differ: bool = False
    notes: dict[str, Any] = field(default_factory=dict)
    findings: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        """Check the fields' types, and that they fit together, since they may come from a corrupt checkpoint."""
        conform(self)
        for name in ("step", "passes", "accumulated_batches", "epochs", "position"):
            check_int(name, getattr(self, name), 0, LARGEST_INT)
        check_int("batch_size", self.batch_size, 1, LARGEST_INT)
        if self.fall and not 0 <= self.fall[0] <= self.epoch <= self.fall[1]:
            raise ArgumentError(f"the learning rate cannot be falling over {self.fall} after {self.epoch} epochs")
        check_float("accumulated_mass", self.accumulated_mass)
        for row in self.history:
            if not {"epoch", "loss", "lr"} <= row.keys():
                raise ArgumentError(f"an epoch's record is incomplete: {row!r:.80}")
        # `merits` has a validation score from before the first epoch, and one from after each.
        if self.merits and len(self.merits) != self.epoch + 1:
            raise ArgumentError(f"there are {len(self.merits)} validation scores for {self.epoch} epochs")

    @property
    def epoch(self) -> int:
        """The number of epochs that are finished."""
        return len(self.history)

    @property
    def last_epoch(self) -> int:
        """The number of the epoch that ends the run, as far as is known."""
        return self.fall[1] if self.fall else self.epochs

    def rows(self) -> History:
        """Return a dict of metrics for each epoch, numbered from 1. A value that is stored as None becomes NaN."""
        return [
            {name: math.nan if value is None else value for name, value in row.items()} | {"epoch": number}
            for number, row in enumerate(self.history, 1)
        ]

    def standings(self) -> list[Standing]:
        """Return the validation loss and score, with their standard errors, of each epoch that was validated."""
        # LOST marks a resumed run whose validation data could not be rebuilt, so its old results do not count.
        rows = [row for row in self.history if "val_loss" in row and self.validation != LOST]
        # `self.merits` has (score, its standard error, the loss's standard error) for each validation. The first is
        # from before training, so it is skipped. The oldest checkpoints have none, and use the accuracy with no errors.
        merits = self.merits[1:] if self.merits else [(row.get("val_accuracy") or 0, 0, 0) for row in rows]
        return [Standing.of(row["val_loss"], *merit) for row, merit in zip(rows, merits, strict=False)]

    def best_epoch(self) -> int | None:
        """Return the latest epoch, from 1, that is not clearly worse than the top-scoring one up to it (the peak).

        On a few validation images the peak is mostly luck, and an epoch that has trained longer is the safer choice. A
        run that `keeps_start` gives 0, for the model that it began with, unless an epoch scores at least as well as
        that did. Without validation, the result is None.
        """
        # `merits[0][0]` is the validation score before training. `keeps_start` is set when a model is fine-tuned.
        start_score = self.merits[0][0] if self.merits and self.keeps_start else None
        best = None if start_score is None else 0
        peak = None
        for epoch, standing in enumerate(self.standings(), 1):
            if start_score is not None and standing.score < start_score:
                continue
            if peak is None or standing.beats(peak):
                peak = standing
                best = epoch
            elif self.merits and not standing.is_clearly_worse(peak):
                # Judging this takes the standard errors in `merits`. Without them, only the peak counts.
                best = epoch
        return best

    def out_of_patience(self) -> bool:
        """Return whether the last `patience` epochs have brought no better validation score, or lower loss at a tie."""
        standings = self.standings()
        if self.patience is None or not standings:
            return False
        peak = max(range(len(standings)), key=lambda index: (standings[index].score, -standings[index].loss))
        return len(standings) - 1 - peak >= self.patience

    def has_declined(self) -> bool:
        """Return whether the run has ended worse than it began, by more than chance would explain."""
        if not (self.merits and self.history):  # without validation, only the training loss can tell
            losses = [row["loss"] or 0 for row in self.history]
            # A heuristic: the last epoch's loss is over LOSS_RISE times the first's, which noise alone seldom causes.
            return len(losses) > 1 and losses[-1] > LOSS_RISE * abs(losses[0])
        # `merits[0]` has the validation score before training, and standard errors. The last epoch has declined if it
        # scores over one standard error below that, or clearly below the first epoch.
        start = Standing.of(None, *self.merits[0])
        standings = self.standings()
        return standings[-1].score < start.score - start.score_error or standings[-1].scores_clearly_below(standings[0])


def read_run(run: dict[str, Any], path: PathLike) -> tuple[Settings, Progress]:
    """Return the settings and the progress in `run`, a checkpoint's training state as JSON. Errors name `path`."""
    with reporting_corruption(path):
        return Settings.from_json(run["settings"]), Progress(**run["progress"])


def finite_or_none(value: float) -> float | None:
    """Return the value as JSON can hold it: None for NaN or an infinity."""
    return float(value) if math.isfinite(value) else None
