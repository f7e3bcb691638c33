"""What is said on standard error: notes, progress bars, and commands to paste."""

import shutil
import sys
import sysconfig
import threading
import warnings
from pathlib import Path
from typing import Any, TextIO

from tipe.errors import ResultWarning
from tipe.support import system
from tipe.support.text import printable


def unlock_bars() -> None:
    """A forked child lacks the thread that may have held tqdm's lock."""
    if tqdm := sys.modules.get("tqdm"):
        tqdm.tqdm.set_lock(threading.RLock())


system.after_fork(unlock_bars)


def in_notebook() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


def stream() -> TextIO:
    """A notebook shows standard error in red."""
    return sys.stdout if in_notebook() else sys.stderr


def say(text: str) -> None:
    print("\n".join(map(printable, text.split("\n"))), file=stream(), flush=True)


def note(text: str, category: type[Warning] = UserWarning) -> None:
    """Something that the user should know, as a warning. The commands and notebooks show it as a plain line."""
    usual = warnings.showwarning
    warnings.showwarning = show_note if in_notebook() else usual
    try:
        warnings.warn(text, category, stacklevel=3)
    finally:
        warnings.showwarning = usual


def show_note(message: Warning | str, category: type[Warning], *_: object, **__: object) -> None:
    say(f"{'warning' if issubclass(category, ResultWarning) else 'note'}: {message}")


def complain(text: str) -> None:
    say(f"tipe: error: {text}")


def command(*words: object) -> str:
    """A `tipe` command that can be pasted into the shell that started this process."""
    python, found = Path(sys.executable), shutil.which("tipe")
    installed = found and Path(found).parent == Path(sysconfig.get_path("scripts"))
    if python.parent.parent.is_relative_to(Path.cwd()):
        python = python.relative_to(Path.cwd())
    return printable(system.shell_line(["tipe", *words] if installed else [python, "-m", "tipe", *words]))


def bar(total: int, title: str, shown: bool = True, **options: Any) -> Any:
    """A tqdm bar that is drawn only where it can be redrawn."""
    from tqdm import tqdm

    tqdm.monitor_interval = 0  # its watcher thread would make a later fork unsafe
    live = sys.stderr.isatty() or in_notebook()
    return tqdm(
        total=total, desc=title, disable=not (live and shown), leave=False, file=stream(), dynamic_ncols=True, **options
    )
