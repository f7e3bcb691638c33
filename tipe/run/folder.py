"""A run's folder: claiming it, replacing an older run in it, and the files that go beside its checkpoints."""

import contextlib
import itertools
import json
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from tipe import checkpoint
from tipe.checkpoint import reporting_corruption
from tipe.data.sources.listing import has_images
from tipe.errors import ArgumentError, CorruptError, FileError, TipeError
from tipe.support import system
from tipe.support.files import atomic_write, discard, make_folder, named_errors, reading
from tipe.support.run_files import (
    BEST,
    COMPLETE_REPLACEMENT,
    FILES,
    GIVEN_SETTINGS,
    LAST,
    REPLACEMENT,
    SPLIT,
    WORK,
    is_run,
)
from tipe.support.terminal import command
from tipe.support.text import csv_text, listed
from tipe.training.signals import HeldSignals, exit_for_signal

RUNS = Path("runs")
LOCK = ".lock"
COSTLY_WORK = ("features-*.sqlite*", "fold-*.tipe", "fold-*.npz")  # patterns of files in WORK


@contextlib.contextmanager
def claimed(out: Path | None, resume: bool, overwrite: bool) -> Iterator[tuple[Path, Path]]:
    """Lock a run's folder until the block, or the process, ends. A new folder is removed if it is left empty.

    Yields:
        The folder, and the one to write to. They differ for a run that is to replace another: it is written to a
        sub-folder, so that the old result stays whole until `put_in_place`.
    """
    with named_errors("use the folder", out or RUNS):
        if resume and not (out and out.is_dir()):
            raise nothing_to_resume(out)
        is_new = not (out and out.exists())
        folder = out or new_folder()
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / LOCK, timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise FileError(f"{folder} is in use by another run; wait for it, or choose another --out") from None
    with contextlib.ExitStack() as stack:
        if is_new:
            stack.callback(remove_if_empty, folder)
        stack.callback(lock.release)
        stack.callback(discard, folder / LOCK)  # while it is held. On Windows, releasing removes it
        move_complete_replacement(folder)  # which a kill may have interrupted
        working = working_folder(folder, resume, overwrite)
        if working != folder:
            stack.callback(remove_if_empty, working)
        yield folder, working


def nothing_to_resume(out: Path | None) -> FileError:
    """Return the error for --resume on a folder that has no checkpoint, or with no folder given."""
    return FileError(f"there is no run to resume: {f'{out / LAST} is missing' if out else 'give its folder as --out'}")


def working_folder(folder: Path, resume: bool, overwrite: bool) -> Path:
    """Return the folder to write to, or refuse a run that would destroy something.

    That is `folder` itself, or its sub-folder REPLACEMENT for a run that overwrites another, so that the old run stays
    whole until the new one is complete. An interrupted replacement is resumed in preference to the old run.
    """
    if resume:
        if not can_resume(folder) and not can_resume(folder / REPLACEMENT):
            raise nothing_to_resume(folder)
        return folder / REPLACEMENT if can_resume(folder / REPLACEMENT) else folder
    present = [name for name in (*FILES, GIVEN_SETTINGS) if (folder / name).exists()]
    if not present:
        return folder
    if not holds_a_run(folder):
        raise FileError(
            f"{folder} has files that no run wrote, and that this one would replace: {listed(present)}. "
            f"Choose another --out, such as {folder / 'run'}, or move them"
        )
    if not overwrite:
        advice = f", or carry it on with `{resume_command(folder)}`" if can_resume(folder) else ""
        raise FileError(
            f"{folder} already holds a run ({listed(present, 4)}); choose another --out or --overwrite{advice}"
        )
    if any((folder / REPLACEMENT / name).exists() for name in FILES) and not is_run(folder / REPLACEMENT):
        raise FileError(f"--overwrite needs the folder {folder / REPLACEMENT}, which holds other files; move it")
    make_folder(folder / REPLACEMENT)
    return folder / REPLACEMENT


def holds_a_run(folder: Path) -> bool:
    """Return whether `tipe train` has written to a folder, so that files such as best.tipe there are a run's."""
    if (folder / SPLIT).exists() or (folder / GIVEN_SETTINGS).exists():
        return True
    with contextlib.suppress(TipeError, KeyError):  # older releases wrote neither file, so look at the checkpoint
        # `tipe train` keeps its settings, such as "data", in a checkpoint's "notes". A plain `Trainer` keeps none.
        return "data" in (checkpoint.read(folder / LAST).run or {})["progress"]["notes"]
    return False


def check_apart_from_data(out: Path, data: str | None) -> None:
    """Refuse `out` as a run's folder if it is the data's folder, or lies in that folder and holds images.

    The data loaders skip a run's folder inside a data set, so its images would silently drop out of the data. A folder
    that already holds a run is accepted.
    """
    if not (data and os.path.exists(data) and out.is_dir()) or is_run(out):
        return
    root = Path(data) if os.path.isdir(data) else Path(data).parent
    if out.samefile(data) or (out.resolve().is_relative_to(root.resolve()) and has_images(out)):
        raise ArgumentError(f"--out {out} holds the data; give the run a folder of its own, such as {out / 'run'}")


def put_in_place(folder: Path, working: Path) -> None:
    """End a run: remove its temporary files, and let the others take the place of any older run's.

    `working` is where the run wrote: `folder` itself, or a sub-folder under --overwrite. Renaming that sub-folder marks
    the new run as complete, so that a move which is killed can be finished later. Ctrl-C waits until the end.
    """
    clear_work(working)
    if working == folder:
        return
    with HeldSignals() as signals, named_errors("replace the run in", folder):
        for name in FILES:  # an empty file stands for one that the new run lacks, and the old run must lose
            (working / name).touch()
        working.rename(folder / COMPLETE_REPLACEMENT)
        move_complete_replacement(folder)
    if signals.received:
        exit_for_signal(signals.received)


def move_complete_replacement(folder: Path) -> None:
    """Move the files of a finished --overwrite run from their sub-folder into `folder`, over those of the old run.

    Each file takes one atomic rename, the best model first. After a kill, calling this again finishes the job.
    `put_in_place` has left an empty placeholder for each file that the new run lacks, and for those the old run's file
    is deleted.
    """
    source = folder / COMPLETE_REPLACEMENT
    if not source.is_dir():
        return
    with named_errors("replace the run in", folder):
        clear_work(folder)
        for name in sorted(FILES, key=lambda name: name != BEST):
            if not (source / name).exists():
                continue
            if (source / name).stat().st_size:
                system.replace(source / name, folder / name)
            else:
                (folder / name).unlink(missing_ok=True)
                (source / name).unlink()
    remove_if_empty(source)


def remove_if_empty(folder: Path) -> None:
    """Remove a folder if it is empty. Do nothing if it is not, or cannot be removed."""
    with contextlib.suppress(OSError):
        folder.rmdir()


def can_resume(folder: Path) -> bool:
    """Return whether a folder has a checkpoint, or the settings that a run stores before its first one."""
    return (folder / LAST).exists() or (folder / GIVEN_SETTINGS).exists()


def has_costly_work(folder: Path) -> bool:
    """Return whether an unfinished run has stored any backbone features, or results of cross-validation folds."""
    return any(any((folder / WORK).glob(pattern)) for pattern in COSTLY_WORK)


def clear(folder: Path) -> None:
    """Remove a run's files, and no others."""
    with named_errors("clear", folder):
        for name in FILES:
            (folder / name).unlink(missing_ok=True)
    clear_work(folder)


def clear_work(folder: Path) -> None:
    """Remove the files that a run needs only until it ends, which lie in its sub-folder WORK.

    They are its cached backbone features, the results of its cross-validation folds, and the settings it began with.
    """
    with named_errors("clear", folder / WORK):
        for pattern in COSTLY_WORK:
            for path in (folder / WORK).glob(pattern):
                path.unlink()
        (folder / GIVEN_SETTINGS).unlink(missing_ok=True)
    remove_if_empty(folder / WORK)


def write_text(path: Path, text: str) -> None:
    """Write a text file atomically, as UTF-8, and make its folder if that is missing."""
    make_folder(path.parent)
    with atomic_write(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file. Any other content is reported as a corrupt file."""
    with reading(path) as file, reporting_corruption(path):
        return dict(json.load(file))


def write_arrays(path: Path, arrays: dict[str, Any]) -> None:
    """Write named arrays atomically, as a compressed .npz file."""
    with atomic_write(path) as file:
        np.savez_compressed(file, **arrays)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Return the arrays in an .npz file by name, or raise a CorruptError."""
    with reading(path) as file:
        try:
            return dict(np.load(file))
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise CorruptError(f"{path} is corrupt: {error}") from None


def new_folder() -> Path:
    """Make and return the next numbered folder for a run: runs/1, runs/2 and so on."""
    RUNS.mkdir(exist_ok=True)
    numbers = itertools.count(1 + max((int(path.name) for path in RUNS.iterdir() if path.name.isdecimal()), default=0))
    while True:
        folder = RUNS / str(next(numbers))
        with contextlib.suppress(FileExistsError):  # another run was quicker
            folder.mkdir()
            return folder


def resume_command(folder: Path, *more: str) -> str:
    """Return the command line that resumes the run in a folder, with any `more` options, to show to the user."""
    return command("train", "--out", folder, "--resume", *more)


def write_table(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """Write rows as CSV, under all their keys. Without rows, there is no file."""
    if not rows:
        discard(path)
        return
    names = list(dict.fromkeys(name for row in rows for name in row))
    write_text(path, csv_text([names, *([row.get(name) for name in names] for row in rows)]))
