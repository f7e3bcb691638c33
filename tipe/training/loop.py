"""The epochs of a `fit`: batches, validation, checkpoints, and the reasons to stop."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tipe.dataset import Dataset, shuffled
from tipe.errors import DivergedError
from tipe.evaluation import Evaluation
from tipe.formats import checkpoint
from tipe.model import Model
from tipe.ops.loss import CrossEntropy, Loss
from tipe.support.files import PathLike
from tipe.training.ranks import Ranks
from tipe.training.report import EpochReport
from tipe.training.signals import HeldSignals, stop_for
from tipe.training.state import finite_or_none
from tipe.training.stepper import diverged

if TYPE_CHECKING:
    from tipe.training.trainer import Trainer

Callback = Callable[[dict[str, float]], Any]


@dataclass
class Loop:
    """All that it knows of the run's position is in the trainer's `Progress`, so it can start from any step."""

    trainer: "Trainer"
    data: Dataset
    labels: np.ndarray
    validation: Dataset | None
    last: PathLike | None
    best: PathLike | None
    save_every: float
    on_step: Callback | None
    on_epoch: Callback | None
    verbose: bool

    def __post_init__(self) -> None:
        self.stepper, self.progress = self.trainer._stepper, self.trainer._progress
        self.ranks, self.settings = self.stepper.ranks, self.stepper.settings
        self.steps_per_epoch = -(-len(self.data) // self.progress.batch_size)
        self.signals = HeldSignals()
        self.signal = 0  # as all ranks have agreed on it
        self.saved_at = 0.0
        self.saved_step: int | None = None

    def run(self) -> None:
        progress = self.progress
        with self.signals:
            try:
                self.save()
                while progress.epoch < progress.epochs and not (progress.out_of_patience() or self.stopping()):
                    self.epoch()
            except DivergedError as error:
                if self.saved_step is None:
                    raise
                kept = f"The last good checkpoint, of step {self.saved_step}, is {self.last}"
                raise DivergedError(f"{error}. {kept}") from None
        if signal := max(self.ranks.gather(self.signal or self.signals.received)):
            stop_for(signal)

    def stopping(self) -> bool:
        return bool(self.signal or self.trainer._stopping)

    def rate(self, position: int) -> float:
        """The learning rate for the batch that starts at `position` of the current epoch."""
        progress, schedule = self.progress, self.settings.schedule
        step = progress.epoch * self.steps_per_epoch + position // progress.batch_size
        factor = schedule.factor(step, progress.epochs * self.steps_per_epoch) if schedule else 1
        return self.settings.optimizer.lr * factor

    def means(self) -> tuple[float, float]:
        progress = self.progress
        hits = math.nan if progress.hits is None else progress.hits
        return progress.loss_sum / progress.position, hits / progress.position

    def epoch(self) -> None:
        progress, count = self.progress, len(self.data)
        order = shuffled(count, self.settings.seed, progress.epoch)
        report = EpochReport(progress.epoch + 1, progress.epochs, progress.position, count) if self.verbose else None
        try:
            while progress.position < count:
                self.step(order[progress.position : progress.position + progress.batch_size])
                if report:
                    report.advance(progress.position, *self.means())
                if progress.position < count:
                    if self.stopping() or time.monotonic() - self.saved_at >= self.save_every:
                        self.save()
                    if self.stopping():
                        return
        finally:
            if report:
                report.close()
        row = self.close_epoch()
        if report:
            report.conclude(row)
        if self.on_epoch:
            self.on_epoch(row)

    def step(self, rows: np.ndarray) -> None:
        progress, model, lr = self.progress, self.trainer.model, self.rate(self.progress.position)
        images = model._images(self.data, rows[self.ranks.part(len(rows))])
        with model._engine.lock:
            outcome, plan = self.stepper.gradients(
                [images], self.labels[rows], rows, progress.step, self.signals.received
            )
            self.stepper.update(outcome, plan, progress.step, lr)
        self.signal = outcome.signal
        progress.step += 1
        progress.position += len(rows)
        progress.loss_sum += outcome.loss * len(rows)
        progress.hits = finite_or_none((progress.hits or 0) + outcome.hits)
        if self.on_step:
            figures = {"loss": outcome.loss, "accuracy": outcome.hits / len(rows), "lr": lr}
            self.on_step({"step": progress.step, "epoch": progress.epoch + 1, **figures})

    def close_epoch(self) -> dict[str, float]:
        progress, model = self.progress, self.trainer.model
        self.check_weights()
        loss, accuracy = self.means()
        row = {"epoch": progress.epoch + 1, "loss": loss, "accuracy": accuracy, "lr": self.rate(len(self.data) - 1)}
        if self.validation:
            result = shared_evaluation(model, self.validation, self.settings.loss, self.ranks)
            row["val_loss"], row["val_accuracy"] = result.loss, result.accuracy
        progress.history += ({name: finite_or_none(value) for name, value in row.items()},)
        progress.position, progress.loss_sum, progress.hits = 0, 0.0, 0.0
        # The best model goes first: after a kill between the two, the epoch ends again and writes it again.
        if self.best is not None and self.ranks.rank == 0 and progress.best_epoch() in (None, progress.epoch):
            checkpoint.write(self.best, self.stepper.graph)
        self.save()
        return row

    def check_weights(self) -> None:
        values = self.stepper.graph.values[: self.stepper.graph.ends["statistic"]]
        if not np.isfinite(values).all():
            raise diverged("a weight", self.progress.step, self.settings.optimizer.lr)

    def save(self) -> None:
        self.saved_at = time.monotonic()
        if self.last is not None:
            self.check_weights()
            self.trainer.save(self.last)
            self.saved_at, self.saved_step = time.monotonic(), self.progress.step


def shared_evaluation(model: Model, data: Dataset, loss: Loss, ranks: Ranks) -> Evaluation:
    """`model.evaluate`, without class weights. Each rank evaluates its part, and all get the whole result."""
    loss = CrossEntropy(loss.label_smoothing) if isinstance(loss, CrossEntropy) else loss
    rows = ranks.part(len(data))
    count = rows.stop - rows.start
    own = model.evaluate(data.subset(rows if count else slice(1)), loss=loss)
    totals = np.array([own.loss * count, round(own.accuracy * count, 6)])
    ranks.sum(totals)
    arrays: dict[str, Any] = {}
    for name in ("labels", "predictions", "confidence"):
        part = getattr(own, name)
        arrays[name] = np.zeros((len(data), *part.shape[1:]), part.dtype)
        arrays[name][rows] = part[:count]
        ranks.sum(arrays[name])
    return replace(own, loss=float(totals[0] / len(data)), accuracy=float(totals[1] / len(data)), **arrays)
