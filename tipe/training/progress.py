"""Shows progress on standard error: as a bar in a terminal or a notebook, and as plain lines in a log."""

import math
import time

from tipe.evaluation import show_metrics
from tipe.support.terminal import bar, in_notebook, say

SECONDS_BETWEEN_LOG_LINES = 15
SECONDS_BETWEEN_REDRAWS = 0.1
SECONDS_BEFORE_BAR = 0.2  # so that short work shows no bar at all
BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {remaining} left{postfix}"


def show_training_metrics(loss: float, accuracy: float) -> str:
    """Return text such as "loss 0.1234, accuracy 96.50%". An accuracy of NaN means that there is none to show."""
    if math.isnan(accuracy):
        return f"loss {loss:.4f}"
    return f"loss {loss:.4f}, accuracy {accuracy:.2%}"


class ImageProgress:
    """A progress display for work on a known number of images.

    Args:
        total: The number of images in all.
        title: The name of the work, which starts the bar or the line.
        shown: False to show nothing.
        done: The number of images that were finished earlier, as in a resumed run. They do not count in the speed.
    """

    def __init__(self, total: int, title: str, shown: bool = True, done: int = 0) -> None:
        """Start timing work on `total` images, of which `done` were finished earlier. Show nothing unless `shown`."""
        self._title = title
        self._total = total
        self._is_shown = shown
        self._done_at_start = done
        self._done = done
        self._started_at = time.perf_counter()
        self._shown_at = self._started_at
        self._advanced_at = self._started_at
        self._bar = bar(total, title, shown, initial=done, bar_format=BAR_FORMAT, delay=SECONDS_BEFORE_BAR)

    def _speed(self) -> str:
        """Return the mean speed up to the last `advance`, as text such as "1,200 images/s"."""
        images = self._done - self._done_at_start
        seconds = max(self._advanced_at - self._started_at, 1e-9)
        return f"{images / seconds:,.0f} images/s"

    def advance(self, done: int, *means: float) -> None:
        """Note how far the work has come, and show that unless the last update was too recent.

        Args:
            done: The number of images that are finished, in all.
            *means: Nothing, or the mean loss and the mean accuracy so far.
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
            text = f"{show_training_metrics(*means)}, {text}"
        if writes_lines:
            say(f"{self._title} at {done / self._total:.0%}: {text}")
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
        size: The number of images in an epoch.
        done: The number of images, over all epochs, that were trained on before the run was resumed.
    """

    def __init__(self, epochs: int, size: int, done: int) -> None:
        """Set up the display for `epochs` epochs of `size` images, of which `done` in all were trained on earlier."""
        self._epochs = epochs
        self._epoch_size = size
        self._done_before_epoch = 0  # where the current epoch starts on the bar
        self._has_one_bar = in_notebook()
        # A notebook gets one bar for the whole run. Elsewhere this one is hidden, and `begin` makes one for each epoch.
        super().__init__(epochs * size, "training", shown=self._has_one_bar, done=done)

    def begin(self, epoch: int, done: int) -> None:
        """Start showing epoch number `epoch`, counted from 1, of which `done` images are already finished."""
        if self._has_one_bar:
            self._done_before_epoch = (epoch - 1) * self._epoch_size
        else:
            digits = len(str(self._epochs))
            super().__init__(self._epoch_size, f"epoch {epoch:>{digits}}/{self._epochs}", done=done)  # a new bar

    def step(self, position: int, loss: float, accuracy: float) -> None:
        """Show that `position` images of the current epoch are finished, with their mean loss and accuracy."""
        self.advance(self._done_before_epoch + position, loss, accuracy)

    def conclude(self, row: dict[str, float]) -> None:
        """Replace a finished epoch's bar with a line of its metrics and speed. In a notebook, do nothing.

        `row` is the epoch's row of the history: "loss", "accuracy", and any validation metrics as "val_NAME".
        """
        if self._has_one_bar:
            return
        self.close()
        line = f"{self._title}: {show_training_metrics(row['loss'], row['accuracy'])}"
        validation = {name.removeprefix("val_"): value for name, value in row.items() if name.startswith("val_")}
        if len(validation) > 2:  # beside the loss and accuracy, the task has metrics that suit it better
            del validation["accuracy"]
        if validation:
            validation_loss = validation.pop("loss")
            line += f"; validation loss {validation_loss:.4f}, {show_metrics(validation)}"
        say(f"{line}; {self._speed()}")
