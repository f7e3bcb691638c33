"""A run's folder: claiming it, and the files that go beside its checkpoints."""

import contextlib
import fcntl
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from tipe.errors import FileError
from tipe.support.files import named_errors, replacing
from tipe.support.terminal import command
from tipe.support.text import csv_text

LAST, BEST, ONNX, HISTORY = "last.tipe", "best.tipe", "model.onnx", "history.csv"
SUSPECTS, SHARED = "suspect_labels.csv", "duplicates.csv"
RUNS = Path("runs")


@contextlib.contextmanager
def claimed(out: Path | None, resume: bool) -> Iterator[Path]:
    """A folder that no other run can use until the block, or the process, ends. A new one is removed if left empty."""
    with named_errors("use the folder", out or RUNS):
        if resume and not (out and (out / LAST).exists()):
            raise FileError(
                f"there is no run to resume: {f'{out / LAST} is missing' if out else 'give its folder as --out'}"
            )
        fresh, folder = not (out and out.exists()), out or new_folder()
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, descriptor)
        with named_errors("lock", folder):
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise FileError(f"{folder} is in use by another run; wait for it, or choose another --out") from None
        held = [name for name in (LAST, BEST, ONNX, HISTORY) if (folder / name).exists()]
        if held and not resume:
            advice = f", or carry it on with `{resume_command(folder)}`" if LAST in held else ""
            raise FileError(f"{folder} already holds a run ({', '.join(held)}); choose another --out{advice}")
        try:
            yield folder
        finally:
            if fresh:
                with contextlib.suppress(OSError):
                    folder.rmdir()


def new_folder() -> Path:
    RUNS.mkdir(exist_ok=True)
    numbers = itertools.count(1 + max((int(path.name) for path in RUNS.iterdir() if path.name.isdecimal()), default=0))
    while True:
        with contextlib.suppress(FileExistsError):  # another run was quicker
            (folder := RUNS / str(next(numbers))).mkdir()
            return folder


def resume_command(folder: Path, *more: str) -> str:
    return command("train", "--out", folder, "--resume", *more)


def write_history(folder: Path, history: list[dict[str, float]]) -> None:
    if history:
        with replacing(folder / HISTORY) as file:
            names = history[-1]
            file.write(csv_text([names, *([row.get(name) for name in names] for row in history)]).encode())
