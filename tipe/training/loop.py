"""The epochs of a `fit`: batches, validation, checkpoints, and the reasons to stop."""

import copy
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tipe.data.splitting import shuffled
from tipe.errors import DivergedError, ResultWarning
from tipe.evaluation import Evaluation
from tipe.formats import checkpoint
from tipe.support.chunks import ceil_div
from tipe.support.files import PathLike
from tipe.support.terminal import note
from tipe.tasks.feed import Feed
from tipe.training.progress import EpochReport
from tipe.training.ranks import Ranks
from tipe.training.signals import HeldSignals, stop_for
from tipe.training.state import Progress, finite_or_none
from tipe.training.stepper import Stepper, diverged

Callback = Callable[[dict[str, float]], Any]


@dataclass
class Loop:
    """All that it knows of the run's position is in `progress`, so it can start from any step."""

    stepper: Stepper
    progress: Progress
    data: Feed
    validation: Feed | None
    last: PathLike | None
    best: PathLike | None
    save_every: float
    on_step: Callback | None
    on_epoch: Callback | None
    verbose: bool
    asked_to_stop: bool = False

    def __post_init__(self) -> None:
        self.ranks = self.stepper.ranks
        self.steps_per_epoch = ceil_div(len(self.data), self.progress.batch_size)
        self.signals = HeldSignals()
        self.signal = 0  # as all ranks have agreed on it
        self.saved_at = 0.0
        self.saved_step: int | None = None
        self.unwritten_best: list[np.ndarray] | None = None  # the live tensors of the best epoch
        done = self.progress.epoch * len(self.data) + self.progress.position
        self.report = EpochReport(self.progress.epochs, len(self.data), done) if self.verbose else None

    def run(self) -> None:
        progress = self.progress
        with self.signals:
            try:
                if self.validation and progress.merits == () and not progress.history:
                    self.validate(self.validation)
                self.save(is_best=not progress.step and progress.best_epoch() == 0 and self.ranks.rank == 0)
                while progress.epoch < progress.epochs and not (progress.out_of_patience() or self.stopping()):
                    self.epoch()
                if self.saved_step != progress.step:
                    self.save()
            except DivergedError as error:
                if self.saved_step is None:
                    raise
                kept = f"The last good checkpoint, of step {self.saved_step}, is {self.last}"
                raise DivergedError(f"{error}. {kept}") from None
            finally:
                if self.report:
                    self.report.close()
        if signal := max(self.ranks.gather(self.signal or self.signals.received)):
            stop_for(signal)
        if self.ranks.rank == 0 and not self.asked_to_stop and progress.has_declined():
            judge = "on validation data" if self.validation else "by its training loss"
            note(f"the run ended worse than it began, {judge}; try a lower rate", ResultWarning)

    def stopping(self) -> bool:
        return bool(self.signal or self.asked_to_stop)

    def rate(self, position: int) -> float:
        """The learning rate for the batch that starts at `position` of the current epoch."""
        progress, schedule = self.progress, self.stepper.settings.schedule
        step = progress.epoch * self.steps_per_epoch + position // progress.batch_size
        factor = schedule.factor(step, progress.epochs * self.steps_per_epoch) if schedule else 1
        return self.stepper.settings.optimizer.lr * factor

    def means(self) -> tuple[float, float]:
        progress = self.progress
        hits = math.nan if progress.hits is None else progress.hits
        return progress.loss_sum / progress.position, hits / progress.position

    def epoch(self) -> None:
        progress, count = self.progress, len(self.data)
        order = shuffled(count, self.stepper.settings.seed, progress.epoch)
        if report := self.report:
            report.begin(progress.epoch + 1, progress.position)
        while progress.position < count:
            self.step(order[progress.position : progress.position + progress.batch_size])
            if report:
                report.step(progress.position, *self.means())
            if progress.position < count:
                if self.stopping() or time.monotonic() - self.saved_at >= self.save_every:
                    self.save()
                if self.stopping():
                    return
        row = self.close_epoch()
        if report:
            report.conclude(row)
        if self.on_epoch:
            self.on_epoch(row)

    def step(self, rows: np.ndarray) -> None:
        progress, lr = self.progress, self.rate(self.progress.position)
        batch = self.data.batch(rows, self.ranks.part(len(rows)), progress.epoch)
        with self.stepper.engine.lock:
            outcome, plan = self.stepper.gradients(batch, rows, progress.step, self.signals.received)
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
        progress = self.progress
        self.check_weights()
        loss, accuracy = self.means()
        row = {"epoch": progress.epoch + 1, "loss": loss, "accuracy": accuracy, "lr": self.rate(len(self.data) - 1)}
        if self.validation:
            result = self.validate(self.validation)
            figures = {"loss": result.loss, "accuracy": result.accuracy, **result.metrics}
            row |= {f"val_{name}": value for name, value in figures.items()}
        progress.history += ({name: finite_or_none(value) for name, value in row.items()},)
        progress.position, progress.loss_sum, progress.hits = 0, 0.0, 0.0
        is_best = self.best is not None and self.ranks.rank == 0 and progress.best_epoch() in (None, progress.epoch)
        # On kept activations an epoch takes far less time than writing the model, so saves go by the clock.
        if self.data.given and time.monotonic() - self.saved_at < self.save_every:
            if is_best:
                self.unwritten_best = [self.stepper.graph.array(name).copy() for name in sorted(self.stepper.live)]
        else:
            self.save(is_best)
        return row

    def validate(self, validation: Feed) -> Evaluation:
        """Evaluate, and note the merit. Class weights count in that, and not in the loss."""
        result = shared_evaluation(validation, self.ranks)
        if self.progress.merits is not None:
            score, error = result.merit(self.stepper.settings.loss.unweighted()[1])
            self.progress.merits += ((finite_or_none(score), finite_or_none(error), finite_or_none(result.loss_error)),)
        return result

    def check_weights(self) -> None:
        if not all(np.isfinite(self.stepper.graph.array(name)).all() for name in self.stepper.live):
            raise diverged("a weight", self.progress.step, self.stepper.settings.optimizer.lr)

    def save(self, is_best: bool = False) -> None:
        """The best model goes first: after a kill between the two, its epoch ends again and writes it again."""
        graph, self.saved_at = self.stepper.graph, time.monotonic()
        if self.unwritten_best and not is_best:
            graph = copy.deepcopy(graph)
            for name, array in zip(sorted(self.stepper.live), self.unwritten_best, strict=True):
                graph.array(name)[...] = array
        if self.best is not None and (is_best or self.unwritten_best):
            checkpoint.write(self.best, graph)
        self.unwritten_best = None
        if self.last is not None:
            self.check_weights()
            write_run(self.last, self.stepper, self.progress)
            self.saved_at, self.saved_step = time.monotonic(), self.progress.step


def write_run(path: PathLike, stepper: Stepper, progress: Progress) -> None:
    """Among ranks, only the first writes."""
    if stepper.ranks.rank == 0:
        run = {"settings": stepper.settings.to_json(), "progress": vars(progress)}
        with stepper.engine.lock:
            checkpoint.write(path, stepper.graph, run, stepper.slots, stepper.live)


def shared_evaluation(feed: Feed, ranks: Ranks) -> Evaluation:
    """Each rank evaluates its part, and all get the whole result."""
    return feed.conclude(shared_measures(feed, ranks))


def shared_measures(feed: Feed, ranks: Ranks) -> dict[str, np.ndarray]:
    arrays = feed.measure(range(len(feed))[ranks.part(len(feed))])
    for array in arrays.values():
        ranks.sum(array.view(np.uint8) if array.dtype == bool else array)
    return arrays
