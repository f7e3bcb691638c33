"""What is said on standard error: notes, progress bars, and commands to paste."""

import os
import shlex
import shutil
import sys
import threading
import warnings
from pathlib import Path
from typing import Any

from tipe.support.text import printable


def unlock_bars() -> None:
    """A forked child lacks the thread that may have held tqdm's lock."""
    if tqdm := sys.modules.get("tqdm"):
        tqdm.tqdm.set_lock(threading.RLock())


os.register_at_fork(after_in_child=unlock_bars)


def say(text: str) -> None:
    print("\n".join(map(printable, text.split("\n"))), file=sys.stderr, flush=True)


def note(text: str) -> None:
    """Something that the user should know. The commands print it; in Python it is a warning."""
    warnings.warn(text, stacklevel=3)


def complain(text: str) -> None:
    say(f"tipe: error: {text}")


def command(*words: object) -> str:
    """A `tipe` command that can be pasted into the shell that started this process."""
    python = Path(sys.executable)
    installed = shutil.which("tipe") == str(python.with_name("tipe"))
    if python.parent.parent.is_relative_to(Path.cwd()):
        python = python.relative_to(Path.cwd())
    return printable(shlex.join(map(str, ["tipe", *words] if installed else [python, "-m", "tipe", *words])))


def bar(total: int, title: str, shown: bool = True, **options: Any) -> Any:
    """A tqdm bar that is drawn only where it can be redrawn."""
    from tqdm import tqdm

    tqdm.monitor_interval = 0  # its watcher thread would make a later fork unsafe
    live = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(total=total, desc=title, disable=not (live and shown), leave=False, dynamic_ncols=True, **options)
