"""The epochs of a `fit`: batches, validation, checkpoints, and the reasons to stop."""

import copy
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tipe import checkpoint
from tipe.data.batches import Batches, NumberedBatch
from tipe.errors import ArgumentError, DivergedError, ResultWarning, check_float, check_int, check_type
from tipe.evaluation import Evaluation
from tipe.support.files import PathLike, as_path
from tipe.support.run_files import MODEL_SUFFIXES
from tipe.support.terminal import note
from tipe.tasks.feed import Feed, Measures
from tipe.training.length import fall_of
from tipe.training.progress import EpochReport, Pace
from tipe.training.ranks import Ranks
from tipe.training.schedule import Schedule
from tipe.training.signals import HeldSignals, exit_for_signal
from tipe.training.state import Progress, finite_or_none
from tipe.training.stepper import Stepper

Callback = Callable[[dict[str, float]], object]
Validator = Callable[[], Evaluation]  # measures the model as it now is on the validation data


@dataclass(frozen=True)
class FitOptions:
    """How long to train, and what to save and report. `Trainer.fit` describes them; `verbose` is its `progress`.

    `on_pace` is called once, soon after the start, with the seconds that an epoch is likely to take, and its steps.
    """

    epochs: int | None = None
    batch_size: int | None = None
    patience: int | None = None
    checkpoint: PathLike | None = None
    best: PathLike | None = None
    save_every: float = 60
    on_step: Callback | None = None
    on_epoch: Callback | None = None
    verbose: bool = False
    on_pace: Callable[[float, int], None] | None = None

    def __post_init__(self) -> None:
        """Check every option's type and range, and that no file name has another model format's suffix."""
        for name in ("epochs", "batch_size", "patience"):
            if getattr(self, name) is not None:
                check_int(name, getattr(self, name))
        for path in (self.checkpoint, self.best):
            if path is not None:
                check_suffix(path)
        for name in ("on_step", "on_epoch"):
            check_type(name, getattr(self, name), Callable | None, "a function")
        # Any number of seconds from 0 to infinity. "[]" allows both of those ends.
        check_float("save_every", self.save_every, ends="[]")


class Loop:
    """Runs a run's remaining epochs. All that it knows of its place is in `progress`, so it can start from any step."""

    def __init__(
        self,
        stepper: Stepper,
        progress: Progress,
        data: Batches,
        validation: Validator | None,
        options: FitOptions,
        saves_each_epoch: bool = True,
    ) -> None:
        """Set up the training loop, to go on from wherever `progress` stands.

        Args:
            stepper: Computes and applies each update.
            progress: The run's length and its place in it, which the loop updates in place.
            data: Gives the training batches.
            validation: Measures the model after each epoch, if there is validation data.
            options: What to save and report.
            saves_each_epoch: False if an epoch takes far less time than a save, which then waits for `save_every`.
        """
        self.stepper = stepper
        self.progress = progress
        self.data = data
        self.validation = validation
        self.options = options
        self.saves_each_epoch = saves_each_epoch
        self.ranks = stepper.ranks
        self.batch_count = data.count(progress.batch_size)  # in an epoch, if that is known
        # Set from outside, when a callback calls `Trainer.stop`.
        self.asked_to_stop = False
        self.signals = HeldSignals()
        self.agreed_signal = 0  # the number of a signal, such as SIGINT, once every MPI rank knows of it; or 0
        # The time, the step and the count of batches at the last save.
        self.saved_at = 0.0
        self.saved_step: int | None = None
        self.saved_passes: int | None = None
        self.unwritten_best: dict[str, np.ndarray] | None = None  # the best epoch's trained tensors, until a save
        self.pace = Pace(options.on_pace, self.batch_count)
        is_shown = options.verbose and self.ranks.rank == 0
        self.report = EpochReport(progress.epochs, data.size, progress.epoch, progress.position) if is_shown else None

    def run(self) -> None:
        """Train to the end, or until asked to stop. A signal such as SIGINT exits only after a checkpoint is saved."""
        with self.signals:
            try:
                self.run_epochs()
            except DivergedError as error:
                if self.saved_step is None:
                    raise
                kept = f"The last good checkpoint, of step {self.saved_step}, is {self.options.checkpoint}"
                raise DivergedError(f"{error}. {kept}") from None
            finally:
                if self.report:
                    self.report.close()
        # Every MPI rank exits if any of them was sent a signal, even after the last step.
        signal = max(self.ranks.gather(self.agreed_signal or self.signals.received))
        if signal:
            exit_for_signal(signal)
        if self.ranks.rank == 0 and not self.asked_to_stop and self.progress.has_declined():
            measure = "on validation data" if self.validation else "by its training loss"
            note(f"the run ended worse than it began, {measure}; try a lower learning rate", ResultWarning)

    def run_epochs(self) -> None:
        """Validate and save the starting point, run the epochs, and save the end."""
        progress = self.progress
        # A new run scores the model before training. `merits` lists the validation scores so far, and `history` the
        # finished epochs. A run from the oldest checkpoint format keeps no such scores: its `merits` is None.
        if self.validation and progress.merits == () and not progress.history:
            self.validate(self.validation)
        # When fine-tuning, the starting model counts as epoch 0, and is the best until an epoch does as well.
        start_is_best = progress.step == 0 and progress.best_epoch() == 0
        self.save(is_best=start_is_best and self.ranks.rank == 0)
        while progress.epoch < progress.last_epoch and not (progress.out_of_patience() or self.is_stopping()):
            self.run_epoch()
        if (self.saved_step, self.saved_passes) != (progress.step, progress.passes):
            self.save()

    def is_stopping(self) -> bool:
        """Return whether a signal or a callback has asked for the run to end."""
        return bool(self.agreed_signal or self.asked_to_stop)

    def is_save_due(self) -> bool:
        """Return whether `save_every` seconds have passed since the last save."""
        return time.monotonic() - self.saved_at >= self.options.save_every

    def learning_rate(self, batch_number: int) -> float:
        """Return the learning rate for the batch of that number in the current epoch."""
        progress = self.progress
        settings = self.stepper.settings
        if not settings.schedule:
            return settings.optimizer.lr
        if settings.total_steps:
            return self.stepper.learning_rate(progress.step, settings.total_steps)
        assert self.batch_count
        if progress.fall:
            first, last = progress.fall
            return settings.optimizer.lr * (last - progress.epoch - batch_number / self.batch_count) / (last - first)
        return self.stepper.learning_rate(
            progress.epoch * self.batch_count + batch_number, progress.epochs * self.batch_count
        )

    def running_means(self) -> dict[str, float]:
        """Return the mean loss and the other metrics of the current epoch so far, by name."""
        progress = self.progress
        sums = {"loss": progress.loss_sum, **progress.sums}
        return {name: math.nan if total is None else total / progress.position for name, total in sums.items()}

    def run_epoch(self) -> None:
        """Run the rest of the current epoch, unless the run is stopped in the middle of it."""
        progress = self.progress
        schedule = self.stepper.settings.schedule
        if isinstance(schedule, Schedule) and self.stepper.settings.is_adaptive and not progress.fall:
            progress.fall = fall_of(progress, schedule.warmup or 0)
        if self.report:
            self.report.begin(progress.epoch + 1, progress.last_epoch, progress.position)
        # `position` counts the samples that are done in this epoch, and `step` advances it.
        for batch in self.data.epoch(
            progress.epoch, progress.position, progress.batch_size, self.stepper.settings.seed
        ):
            self.step(batch)
            self.pace.note_step()
            if self.report:
                self.report.step(progress.position, self.running_means())
            # After the last batch, `close_epoch` does the saving.
            if batch.number + 1 != self.batch_count:
                if self.is_stopping() or self.is_save_due():
                    self.save()
                if self.is_stopping():
                    return
        row = self.close_epoch()
        if self.report:
            self.report.conclude(row)
        if self.options.on_epoch:
            self.options.on_epoch(row)

    def step(self, batch: NumberedBatch) -> None:
        """Train on one batch, and count it in the progress."""
        progress = self.progress
        count = len(batch.rows)
        learning_rate = self.learning_rate(batch.number)
        outcome = self.stepper.step(batch.content, batch.rows, progress, learning_rate, self.signals.received)
        # A signal that any rank was sent travels with the gradients, so that all stop after the same step.
        self.agreed_signal = outcome.signal
        progress.position += count
        progress.loss_sum += outcome.loss * count
        for name, total in outcome.sums.items():
            progress.sums[name] = finite_or_none((progress.sums.get(name) or 0) + total)
        progress.last_lr = learning_rate
        if self.options.on_step:
            metrics = {name: total / count for name, total in outcome.sums.items()}
            self.options.on_step(
                {
                    "step": progress.step,
                    "epoch": progress.epoch + 1,
                    "loss": outcome.loss,
                    **metrics,
                    "lr": learning_rate,
                }
            )

    def close_epoch(self) -> dict[str, float]:
        """Validate, add the epoch to the history, and save. Return its row of the history."""
        progress = self.progress
        self.stepper.apply_accumulated(progress, progress.last_lr)
        self.stepper.check_weights(progress.step)
        row = {"epoch": progress.epoch + 1, **self.running_means(), "lr": progress.last_lr}
        if self.validation:
            result = self.validate(self.validation)
            accuracy = {"accuracy": result.accuracy} if "accuracy" in row else {}
            metrics = {"loss": result.loss, **accuracy, **result.metrics}
            row |= {f"val_{name}": value for name, value in metrics.items()}
        progress.history += ({name: finite_or_none(value) for name, value in row.items()},)
        progress.position = 0
        progress.loss_sum = 0.0
        progress.sums = {}

        writes_best = self.options.best is not None and self.ranks.rank == 0
        # Without validation data there is no best epoch (None), so the latest counts as the best.
        is_best = writes_best and progress.best_epoch() in (None, progress.epoch)
        if self.saves_each_epoch or self.is_save_due():
            self.save(is_best)
        elif is_best:
            # Keep a copy of the trained (`live`) tensors, for the next save to write as the best model.
            with self.stepper.updater.averaged_weights(progress.step):
                self.unwritten_best = {name: self.stepper.graph.array(name).copy() for name in self.stepper.live}
        return row

    def validate(self, validation: Validator) -> Evaluation:
        """Evaluate the model on the validation data, and record its merit: the score that picks the best epoch.

        Any class weights of the training loss apply to that score, and not to the validation loss. If an average of the
        weights is kept, it is that which is evaluated.
        """
        started_at = time.perf_counter()
        with self.stepper.updater.averaged_weights(self.progress.step):
            result = validation()
        self.pace.validation_seconds = time.perf_counter() - started_at
        # `merits` has (score, its standard error, the loss's standard error) for each validation. It is None in a run
        # from the oldest checkpoint format, which compares epochs by the history alone.
        if self.progress.merits is not None:
            _, class_weights = self.stepper.settings.loss.unweighted()
            score, error = result.merit(class_weights)
            self.progress.merits += ((finite_or_none(score), finite_or_none(error), finite_or_none(result.loss_error)),)
        return result

    def save(self, is_best: bool = False) -> None:
        """Write the best model's file, if it is out of date, and then the checkpoint.

        If the process is killed between the two writes, it resumes from the older checkpoint, repeats the end of the
        epoch, and writes both files. In the other order, the best model could be lost.

        `is_best` says that the present weights are the best. `unwritten_best` has the trained tensors of an earlier
        best epoch, whose save was put off.
        """
        self.saved_at = time.monotonic()
        if self.options.best is not None and is_best:
            with self.stepper.updater.averaged_weights(self.progress.step):
                checkpoint.write(self.options.best, self.stepper.graph)
        elif self.options.best is not None and self.unwritten_best:
            best = copy.deepcopy(self.stepper.graph)
            for name, array in self.unwritten_best.items():
                best.array(name)[...] = array
            checkpoint.write(self.options.best, best)
        self.unwritten_best = None
        if self.options.checkpoint is not None:
            self.stepper.check_weights(self.progress.step)
            write_run(self.options.checkpoint, self.stepper, self.progress)
            self.saved_at = time.monotonic()
            self.saved_step = self.progress.step
            self.saved_passes = self.progress.passes


def check_suffix(path: PathLike) -> None:
    """Refuse a checkpoint's file name that ends in the suffix of another model format, such as .onnx."""
    suffix = as_path(path).suffix.lower()
    if suffix != ".tipe" and suffix in MODEL_SUFFIXES:
        raise ArgumentError(f"a trainer writes only .tipe files; for {path}, use tipe.save(trainer.model, ...)")


def write_run(path: PathLike, stepper: Stepper, progress: Progress) -> None:
    """Write a checkpoint with the weights, the optimiser's state and the progress. Only the first rank does."""
    if stepper.ranks.rank == 0:
        with stepper.cache.lock:
            checkpoint.write(path, stepper.contents(progress))


def shared_evaluation(feed: Feed, ranks: Ranks) -> Evaluation:
    """Return a model's metrics on all the samples of a feed, of which each MPI rank runs its share."""
    return feed.evaluation(shared_measures(feed, ranks))


def shared_measures(feed: Feed, ranks: Ranks) -> Measures:
    """Return named arrays, such as losses and predictions, with an entry for each of a feed's samples.

    Each MPI rank measures its share and leaves the other entries at zero, so a sum gives every rank all of them.
    """
    measures = feed.measure(range(len(feed))[ranks.part(len(feed))])
    for array in measures.values():
        # MPI cannot add bools.
        ranks.sum(array.view(np.uint8) if array.dtype == bool else array)
    return measures
