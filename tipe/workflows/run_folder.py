"""A run's folder: claiming it, and the files that go beside its checkpoints."""

import contextlib
import itertools
import json
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from tipe.errors import CorruptError, FileError
from tipe.formats.checkpoint import understood
from tipe.support.files import discard, make_folder, named_errors, reading, replacing
from tipe.support.terminal import command
from tipe.support.text import csv_text
from tipe.tasks import TASKS

LAST, BEST, ONNX, HISTORY = "last.tipe", "best.tipe", "model.onnx", "history.csv"
REPORT, RESULTS, OUT_OF_FOLD = "report.html", "results.json", "folds.npz"
SUSPECTS, SHARED = "suspect_labels.csv", "duplicates.csv"
FILES = (LAST, BEST, ONNX, HISTORY, REPORT, RESULTS, OUT_OF_FOLD, SUSPECTS, SHARED)
PLOTS = ("curves", "preview", "filters", "mistakes", "overlays", *(task.chart for task in TASKS.values() if task.chart))
WORK = "unfinished"  # a folder for what a run needs only until it ends: its settings, features and folds
GIVEN = f"{WORK}/settings.json"
RUNS, LOCK = Path("runs"), ".lock"


@contextlib.contextmanager
def claimed(out: Path | None, resume: bool, overwrite: bool) -> Iterator[Path]:
    """A folder that no other run can use until the block, or the process, ends. A new one is removed if left empty."""
    with named_errors("use the folder", out or RUNS):
        if resume and not (out and can_resume(out)):
            raise FileError(
                f"there is no run to resume: {f'{out / LAST} is missing' if out else 'give its folder as --out'}"
            )
        fresh, folder = not (out and out.exists()), out or new_folder()
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / LOCK, timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise FileError(f"{folder} is in use by another run; wait for it, or choose another --out") from None
    with contextlib.ExitStack() as stack:
        if fresh:
            stack.callback(remove_if_empty, folder)
        stack.callback(lock.release)
        stack.callback(discard, folder / LOCK)  # while it is held. On Windows, releasing removes it
        held = [name for name in (LAST, BEST, ONNX, HISTORY, GIVEN) if (folder / name).exists()]
        if held and not (resume or overwrite):
            advice = f", or carry it on with `{resume_command(folder)}`" if can_resume(folder) else ""
            raise FileError(
                f"{folder} already holds a run ({', '.join(held)}); choose another --out or --overwrite{advice}"
            )
        yield folder


def remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def can_resume(folder: Path) -> bool:
    return (folder / LAST).exists() or (folder / GIVEN).exists()


def clear(folder: Path) -> None:
    """Remove an earlier run's files, and no others."""
    with named_errors("clear", folder):
        for name in (*FILES, *(f"{plot}.png" for plot in PLOTS)):
            (folder / name).unlink(missing_ok=True)
    clear_work(folder)


def clear_work(folder: Path) -> None:
    with named_errors("clear", folder / WORK):
        for pattern in ("features-*.sqlite*", "fold-*.tipe", "fold-*.npz", "settings.json"):
            for path in (folder / WORK).glob(pattern):
                path.unlink()
    remove_if_empty(folder / WORK)


def write_text(path: Path, text: str) -> None:
    make_folder(path.parent)
    with replacing(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def read_json(path: Path) -> dict[str, Any]:
    with reading(path) as file, understood(path):
        return dict(json.load(file))


def write_arrays(path: Path, arrays: dict[str, Any]) -> None:
    with replacing(path) as file:
        np.savez_compressed(file, **arrays)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    with reading(path) as file:
        try:
            return dict(np.load(file))
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise CorruptError(f"{path} is corrupt: {error}") from None


def new_folder() -> Path:
    RUNS.mkdir(exist_ok=True)
    numbers = itertools.count(1 + max((int(path.name) for path in RUNS.iterdir() if path.name.isdecimal()), default=0))
    while True:
        with contextlib.suppress(FileExistsError):  # another run was quicker
            (folder := RUNS / str(next(numbers))).mkdir()
            return folder


def resume_command(folder: Path, *more: str) -> str:
    return command("train", "--out", folder, "--resume", *more)


def write_table(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """As CSV, under the last row's keys. Without rows, there is no file."""
    if rows:
        write_text(path, csv_text([rows[-1], *([row.get(name) for name in rows[-1]] for row in rows)]))
