"""Lets a step finish, and a checkpoint be written, before Ctrl-C, SIGTERM or a hang-up takes effect."""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import NoReturn

from tipe.support.system import STOP_SIGNALS

SignalHandler = Callable[[int, FrameType | None], object] | int | None


class HeldSignals:
    """A context manager in which a signal to stop is only noted, for the caller to act on when it is safe.

    A second Ctrl-C raises KeyboardInterrupt at once. Nothing is held outside the main thread, where Python cannot set
    signal handlers.

    Attributes:
        holds: False to leave the signals alone.
        received: The number of the last signal that arrived, or 0. Pass it to `exit_for_signal`.
    """

    def __init__(self, holds: bool = True) -> None:
        """Prepare to hold back stop signals, such as Ctrl-C, in a `with` block, unless `holds` is False."""
        self.holds = holds
        self.received = 0
        self._previous_handlers: dict[int, SignalHandler] = {}

    def __enter__(self) -> "HeldSignals":
        """Take over the stop signals, but for any that is ignored or whose handler was set outside Python."""
        if self.holds and threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous_handlers[number] = signal.signal(number, self._note)
        return self

    def _note(self, number: int, frame: FrameType | None) -> None:
        """Handle a signal by storing its number in `received`, or by raising KeyboardInterrupt on a second Ctrl-C."""
        if number == signal.SIGINT and self.received == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number

    def __exit__(self, *error: object) -> None:
        """Restore the signal handlers that were in place before the block."""
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)


def exit_for_signal(number: int) -> NoReturn:
    """Act on a held signal: raise KeyboardInterrupt for Ctrl-C, or else exit with the usual status, 128 + `number`."""
    if number == signal.SIGINT:
        raise KeyboardInterrupt
    raise SystemExit(128 + number)
