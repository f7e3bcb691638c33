"""Shows progress on standard error: as a bar in a terminal or a notebook, and as plain lines in a log."""

import math
import time
from collections.abc import Callable, Mapping

from tipe.evaluation import show_metrics
from tipe.support.terminal import bar, in_notebook, say

SECONDS_BETWEEN_LOG_LINES = 15
SECONDS_BETWEEN_REDRAWS = 0.1
SECONDS_FOR_PACE = 1  # of steps, from which the length of an epoch is estimated
SECONDS_BEFORE_BAR = 0.2  # so that short work shows no bar at all
BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {remaining} left{postfix}"
COUNT_FORMAT = "{desc} {n:,} images{postfix}"  # where the total is unknown


def show_training_metrics(means: Mapping[str, float]) -> str:
    """Return text such as "loss 0.1234, accuracy 96.50%". A metric that is NaN is left out."""
    others = {name: value for name, value in means.items() if name != "loss" and not math.isnan(value)}
    return ", ".join([f"loss {means['loss']:.4f}", *([show_metrics(others)] if others else [])])


class Pace:
    """Times a run's first steps, and then tells a function once the likely seconds of an epoch, and its steps."""

    def __init__(self, tell: Callable[[float, int], None] | None, steps_an_epoch: int | None) -> None:
        self.tell = tell
        self.steps_an_epoch = steps_an_epoch
        self.validation_seconds = 0.0
        self.step_ends: list[float] = []

    def note_step(self) -> None:
        """Count a step that has just ended. The first is not timed, since it compiles the pass."""
        if not (self.tell and self.steps_an_epoch):
            return
        self.step_ends.append(time.perf_counter())
        timed_steps = len(self.step_ends) - 1
        seconds = self.step_ends[-1] - self.step_ends[0]
        if seconds >= SECONDS_FOR_PACE or timed_steps >= max(1, self.steps_an_epoch - 1):
            self.tell(seconds / timed_steps * self.steps_an_epoch + self.validation_seconds, self.steps_an_epoch)
            self.tell = None


class ImageProgress:
    """A progress display for work on many images.

    Args:
        total: The number of images in all, or None if that is unknown.
        title: The name of the work, which starts the bar or the line.
        shown: False to show nothing.
        done: The number of images that were finished earlier, as in a resumed run. They do not count in the speed.
    """

    def __init__(self, total: int | None, title: str, shown: bool = True, done: int = 0) -> None:
        """Start timing work on `total` images, of which `done` were finished earlier. Show nothing unless `shown`."""
        self._title = title
        self._total = total
        self._is_shown = shown
        self._done_at_start = done
        self._done = done
        self._started_at = time.perf_counter()
        self._shown_at = self._started_at
        self._advanced_at = self._started_at
        self._bar = bar(
            total,
            title,
            shown,
            initial=done,
            bar_format=BAR_FORMAT if total else COUNT_FORMAT,
            delay=SECONDS_BEFORE_BAR,
        )

    def _speed(self) -> str:
        """Return the mean speed up to the last `advance`, as text such as "1,200 images/s"."""
        images = self._done - self._done_at_start
        seconds = max(self._advanced_at - self._started_at, 1e-9)
        return f"{images / seconds:,.0f} images/s"

    def advance(self, done: int, means: Mapping[str, float] | None = None) -> None:
        """Note how far the work has come, and show that unless the last update was too recent.

        Args:
            done: The number of images that are finished, in all.
            means: The mean loss and any other metrics so far, by name.
        """
        self._done = done
        self._advanced_at = time.perf_counter()
        writes_lines = self._bar.disable  # the bar is disabled where it cannot be redrawn
        interval = SECONDS_BETWEEN_LOG_LINES if writes_lines else SECONDS_BETWEEN_REDRAWS
        if not self._is_shown or self._advanced_at - self._shown_at <= interval:
            return
        self._shown_at = self._advanced_at
        text = self._speed()
        if means:
            text = f"{show_training_metrics(means)}, {text}"
        if writes_lines:
            place = f"{done / self._total:.0%}" if self._total else f"{done:,} images"
            say(f"{self._title} at {place}: {text}")
        else:
            self._bar.set_postfix_str(text, refresh=False)
            self._bar.update(done - self._bar.n)

    def close(self) -> None:
        """Remove the bar from the screen."""
        self._bar.close()


class EpochReport(ImageProgress):
    """A progress display for a training run. Each epoch gets a bar and then a line; in a notebook, all share one bar.

    Args:
        epochs: The number of epochs in the whole run.
        size: The number of images in an epoch, or None if that is unknown.
        epochs_done: The number of epochs that were finished before the run was resumed.
        position: The number of images of the next epoch that were, too.
    """

    def __init__(self, epochs: int, size: int | None, epochs_done: int, position: int) -> None:
        """Set up the display. The class's docstring describes the arguments."""
        self._epochs = epochs
        self._epoch_size = size
        self._done_before_epoch = 0  # where the current epoch starts on the bar
        self._has_one_bar = in_notebook() and size is not None
        # A notebook gets one bar for the whole run. Elsewhere this one is hidden, and `begin` makes one for each epoch.
        super().__init__(
            epochs * (size or 0), "training", shown=self._has_one_bar, done=epochs_done * (size or 0) + position
        )

    def begin(self, epoch: int, last_epoch: int, done: int) -> None:
        """Start showing epoch number `epoch`, from 1 to `last_epoch`, of which `done` images are already finished."""
        if self._has_one_bar:
            self._done_before_epoch = (epoch - 1) * (self._epoch_size or 0)
        else:
            digits = len(str(self._epochs))
            super().__init__(self._epoch_size, f"epoch {epoch:>{digits}}/{last_epoch}", done=done)  # a new bar

    def step(self, position: int, means: Mapping[str, float]) -> None:
        """Show that `position` images of the current epoch are finished, with the `means` of their metrics."""
        self.advance(self._done_before_epoch + position, means)

    def conclude(self, row: dict[str, float]) -> None:
        """Replace a finished epoch's bar with a line of its metrics and speed. In a notebook, do nothing.

        `row` is the epoch's row of the history: "loss", other metrics, and any validation metrics as "val_NAME".
        """
        if self._has_one_bar:
            return
        self.close()
        training = {name: row[name] for name in row if name not in ("epoch", "lr") and not name.startswith("val_")}
        line = f"{self._title}: {show_training_metrics(training)}"
        validation = {name.removeprefix("val_"): value for name, value in row.items() if name.startswith("val_")}
        if len(validation) > 2 and len(training) == 2:  # beside the accuracy, the task has metrics that suit it better
            validation.pop("accuracy", None)
        if validation:
            line += f"; validation {show_training_metrics(validation)}"
        say(f"{line}; {self._speed()}")
