"""Lets a step finish, and a checkpoint be written, before Ctrl-C, SIGTERM or a hang-up takes effect."""

import signal
import threading
from typing import Any, NoReturn

from tipe.support.system import STOP_SIGNALS


class HeldSignals:
    """Inside the block, the first signal is only noted in `received`. A second Ctrl-C acts at once."""

    def __init__(self, holds: bool = True) -> None:
        self.holds, self.received = holds, 0
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> "HeldSignals":
        if self.holds and threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._handlers[number] = signal.signal(number, self._note)
        return self

    def _note(self, number: int, frame: object) -> None:
        if self.received == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number

    def __exit__(self, *error: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)


def stop_for(number: int) -> NoReturn:
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
