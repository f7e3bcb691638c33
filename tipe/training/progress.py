"""Progress on standard error: a bar in a terminal or a notebook, and plain lines in a log."""

import math
import sys
import time

from tipe.evaluation import show_metrics
from tipe.support.terminal import bar

QUIET_SECONDS = 30  # between lines in a log


def figures(loss: float, accuracy: float) -> str:
    return f"loss {loss:.4f}" + ("" if math.isnan(accuracy) else f", accuracy {accuracy:.2%}")


class EpochReport:
    """Shows one epoch, of which `done` samples were trained on before."""

    def __init__(self, epoch: int, epochs: int, done: int, total: int) -> None:
        self._title, self._total = f"epoch {epoch:>{len(str(epochs))}}/{epochs}", total
        self._first = self._done = done
        self._start = self._shown = self._now = time.perf_counter()
        layout = "{desc} {percentage:3.0f}%|{bar}| {remaining} left{postfix}"
        self._bar = bar(total, self._title, initial=done, bar_format=layout)

    def _speed(self) -> str:
        return f"{(self._done - self._first) / max(self._now - self._start, 1e-9):,.0f} images/s"

    def advance(self, done: int, loss: float, accuracy: float) -> None:
        self._done, self._now = done, time.perf_counter()
        if self._now - self._shown > (QUIET_SECONDS if self._bar.disable else 0.1):
            self._shown, text = self._now, f"{figures(loss, accuracy)}, {self._speed()}"
            if self._bar.disable:
                print(f"{self._title} at {done / self._total:.0%}: {text}", file=sys.stderr, flush=True)
            else:
                self._bar.set_postfix_str(text, refresh=False)
                self._bar.update(done - self._bar.n)

    def close(self) -> None:
        self._bar.close()

    def conclude(self, row: dict[str, float]) -> None:
        found = {name.removeprefix("val_"): value for name, value in row.items() if name.startswith("val_")}
        if len(found) > 2:  # the task has better figures than accuracy
            del found["accuracy"]
        validation = f"; validation loss {found.pop('loss'):.4f}, {show_metrics(found)}" if found else ""
        text = f"{self._title}: {figures(row['loss'], row['accuracy'])}{validation}; {self._speed()}"
        print(text, file=sys.stderr, flush=True)
