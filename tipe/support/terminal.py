"""Shows messages, warnings and progress bars to the user, on standard error or in a notebook."""

import contextlib
import shutil
import sys
import sysconfig
import threading
import time
import warnings
from collections.abc import Iterable, Iterator, Sized
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO, TypeVar

from tipe.errors import ResultWarning
from tipe.support import system
from tipe.support.text import printable

if TYPE_CHECKING:
    from tqdm import tqdm

LOG_SECONDS = 10  # between two lines of progress, where no bar can be drawn

Item = TypeVar("Item")

_recorded_notes: ContextVar[list[str] | None] = ContextVar("recorded_notes", default=None)


def unlock_bars() -> None:
    """Give tqdm a new lock, if it is imported, because a forked child lacks the thread that may have held the old."""
    tqdm_module = sys.modules.get("tqdm")
    if tqdm_module:
        tqdm_module.tqdm.set_lock(threading.RLock())


system.after_fork(unlock_bars)


def in_notebook() -> bool:
    """Return True if this process is the kernel of a Jupyter notebook."""
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


def message_stream() -> TextIO:
    """Return the stream for messages: standard error, or standard output in a notebook, which shows errors in red."""
    return sys.stdout if in_notebook() else sys.stderr


def say(text: str) -> None:
    """Print a message for the user, with any control characters other than line breaks escaped."""
    lines = [printable(line) for line in text.split("\n")]
    print("\n".join(lines), file=message_stream(), flush=True)


def note(text: str, category: type[Warning] = UserWarning) -> None:
    """Issue a Python warning about something that the user should know.

    The command line and notebooks show it as a plain line, without a file name or a line number.
    """
    recorded = _recorded_notes.get()
    if recorded is not None:
        recorded.append(text)
    previous_handler = warnings.showwarning
    if in_notebook():
        warnings.showwarning = show_note
    try:
        warnings.warn(text, category, stacklevel=3)  # point at the code that called this function's caller
    finally:
        warnings.showwarning = previous_handler


@contextlib.contextmanager
def recording_notes() -> Iterator[list[str]]:
    """Yield a list that gains the text of each note that this thread gives in the block. They are still shown."""
    notes: list[str] = []
    token = _recorded_notes.set(notes)
    try:
        yield notes
    finally:
        _recorded_notes.reset(token)


def show_note(message: Warning | str, category: type[Warning], *_: object, **__: object) -> None:
    """Print a ResultWarning as "warning: ...", and any other as "note: ...". This replaces `warnings.showwarning`."""
    prefix = "warning" if issubclass(category, ResultWarning) else "note"
    say(f"{prefix}: {message}")


def print_error(text: str) -> None:
    """Print an error message in the command line's form, "tipe: error: ...". This does not exit."""
    say(f"tipe: error: {text}")


def command(*words: object) -> str:
    """Return a `tipe` command with these arguments, which can be pasted into the shell that started this process.

    It starts with `tipe` if the one on the PATH belongs to this Python, and with `path/to/python -m tipe` otherwise.
    """
    python = Path(sys.executable)
    if python.parent.parent.is_relative_to(Path.cwd()):  # as .venv/bin/python is
        python = python.relative_to(Path.cwd())
    script = shutil.which("tipe")
    if script and Path(script).parent == Path(sysconfig.get_path("scripts")):
        arguments = ["tipe", *words]
    else:
        arguments = [python, "-m", "tipe", *words]
    return printable(system.shell_line(arguments))


def with_progress(items: Iterable[Item], title: str, total: int | None = None, unit: str = "files") -> Iterator[Item]:
    """Yield some items, such as files, and show how many are done if that takes a while.

    A terminal gets a bar, and a log gets a line every LOG_SECONDS. `total` is for items that have no length.
    """
    total = len(items) if total is None and isinstance(items, Sized) else total
    if total == 0:
        return
    last_line = time.monotonic()
    with bar(total, title, unit=f" {unit}", delay=0.5) as progress:
        for done, item in enumerate(items, 1):
            yield item
            progress.update()
            if progress.disable and time.monotonic() - last_line > LOG_SECONDS:
                last_line = time.monotonic()
                say(f"{title}: {done:,} of {total:,}" if total else f"{title}: {done:,} {unit}")


def bar(total: int | None, title: str, shown: bool = True, **options: Any) -> "tqdm[Any]":
    """Return a tqdm progress bar, which is drawn only where it can be redrawn: in a terminal or a notebook.

    Args:
        total: The count at which the bar is full, or None if that is unknown.
        title: The text before the bar.
        shown: If False, the bar is never drawn.
        **options: More arguments for tqdm.
    """
    from tqdm import tqdm

    tqdm.monitor_interval = 0  # its watcher thread would make a later fork unsafe
    can_redraw = sys.stderr.isatty() or in_notebook()
    return tqdm(
        total=total,
        desc=title,
        disable=not (can_redraw and shown),
        leave=False,
        file=message_stream(),
        dynamic_ncols=True,
        **options,
    )
