"""Progress on standard error: a bar in a terminal or a notebook, and plain lines in a log."""

import math
import time

from tipe.evaluation import show_metrics
from tipe.support.terminal import bar, in_notebook, say

QUIET_SECONDS = 15  # between lines in a log


def figures(loss: float, accuracy: float) -> str:
    return f"loss {loss:.4f}" + ("" if math.isnan(accuracy) else f", accuracy {accuracy:.2%}")


class Counting:
    """Shows work on `total` images, of which `done` were finished before."""

    def __init__(self, total: int, title: str, shown: bool = True, done: int = 0) -> None:
        self._title, self._total, self._is_shown = title, total, shown
        self._first = self._done = done
        self._start = self._shown = self._now = time.perf_counter()
        layout = "{desc} {percentage:3.0f}%|{bar}| {remaining} left{postfix}"
        self._bar = bar(total, title, shown, initial=done, bar_format=layout, delay=0.2)

    def _speed(self) -> str:
        return f"{(self._done - self._first) / max(self._now - self._start, 1e-9):,.0f} images/s"

    def advance(self, done: int, *means: float) -> None:
        self._done, self._now = done, time.perf_counter()
        if self._is_shown and self._now - self._shown > (QUIET_SECONDS if self._bar.disable else 0.1):
            self._shown, text = self._now, f"{figures(*means)}, {self._speed()}" if means else self._speed()
            if self._bar.disable:
                say(f"{self._title} at {done / self._total:.0%}: {text}")
            else:
                self._bar.set_postfix_str(text, refresh=False)
                self._bar.update(done - self._bar.n)

    def close(self) -> None:
        self._bar.close()


class EpochReport(Counting):
    """Shows a run's epochs: each with a bar and then a line, or in a notebook all with one bar."""

    def __init__(self, epochs: int, size: int, done: int) -> None:
        self._epochs, self._size, self._before, self._is_one = epochs, size, 0, in_notebook()
        super().__init__(epochs * size, "training", self._is_one, done)

    def begin(self, epoch: int, done: int) -> None:
        if self._is_one:
            self._before = (epoch - 1) * self._size
        else:
            super().__init__(self._size, f"epoch {epoch:>{len(str(self._epochs))}}/{self._epochs}", done=done)

    def step(self, position: int, loss: float, accuracy: float) -> None:
        self.advance(self._before + position, loss, accuracy)

    def conclude(self, row: dict[str, float]) -> None:
        if self._is_one:
            return
        self.close()
        found = {name.removeprefix("val_"): value for name, value in row.items() if name.startswith("val_")}
        if len(found) > 2:  # the task has better figures than accuracy
            del found["accuracy"]
        validation = f"; validation loss {found.pop('loss'):.4f}, {show_metrics(found)}" if found else ""
        say(f"{self._title}: {figures(row['loss'], row['accuracy'])}{validation}; {self._speed()}")
