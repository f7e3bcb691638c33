"""Zip and tar archives, unpacked once into the cache."""

import contextlib
import hashlib
import lzma
import os
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from tipe.data.sources.listing import entries
from tipe.errors import DataError, LimitError
from tipe.support import system
from tipe.support.cache import cache_folder
from tipe.support.files import named_errors
from tipe.support.memory import show_bytes
from tipe.support.terminal import bar

SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
MOST_BYTES, MOST_FILES = 100 * 10**9, 2 * 10**6
MOST_GROWTH, ALWAYS_ALLOWED = 100, 10**9  # times an archive's own size; bytes
DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, NotImplementedError, UnicodeError)


class Member(NamedTuple):
    name: str
    size: int
    open: Callable[[], Any]


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES) and path.is_file()


def unpacked_folder(path: Path) -> Path:
    """What the archive holds, below any folder on top. It is unpacked again once the archive changes.

    The folder has the archive's name, so that a path in a message or a prediction says where its file is from.
    """
    cache, locks = system.unlimited(cache_folder("archives"), always=True), cache_folder("locks")
    with named_errors("unpack", path):
        facts = path.stat()
        place, state = digest(path.resolve()), digest((path.name, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns))
        for draft in cache.glob("*.partial"):  # which a kill has left, unless it is locked
            with contextlib.suppress(Timeout), FileLock(locks / draft.stem, timeout=0):
                shutil.rmtree(draft, ignore_errors=True)
        with FileLock(locks / place):
            if not (folder := cache / f"{place}-{state}").is_dir():
                try:
                    unpack(path, (draft := cache / f"{place}.partial") / path.name)
                    os.rename(draft, folder)
                finally:
                    for stale in {draft, *cache.glob(f"{place}-*")} - {folder}:
                        shutil.rmtree(stale, ignore_errors=True)
    (folder,) = folder.iterdir()
    folders, names = entries(folder)
    return folders[0] if len(folders) == 1 and not names else folder


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]


def unpack(path: Path, folder: Path) -> None:
    folder.mkdir(parents=True)
    limit = min(MOST_BYTES, max(ALWAYS_ALLOWED, MOST_GROWTH * path.stat().st_size))
    try:
        with contextlib.ExitStack() as stack:
            is_zip = stack.enter_context(open(path, "rb")).read(4) in (b"PK\3\4", b"PK\5\6")
            members = (zip_members if is_zip else tar_members)(path, stack)
            found = within_limits(path, members, limit, shutil.disk_usage(folder).free)
            for member in stack.enter_context(bar(0, "unpacking", iterable=found, unit=" files", delay=0.5)):
                if (target := folder.joinpath(*steps_of(path, member.name))).exists():
                    raise DataError(f"{path} holds {member.name} twice")
                target.parent.mkdir(parents=True, exist_ok=True)
                with member.open() as source, open(target, "wb") as file:
                    shutil.copyfileobj(source, file)
    except DAMAGE as error:
        raise DataError(f"{path} is truncated or corrupt, or no zip or tar archive: {error}".split("\n")[0]) from None


def steps_of(path: Path, name: str) -> list[str]:
    steps = re.split(r"[/\\]", name)
    if ".." in steps or not steps[0] or "\0" in name or PureWindowsPath(name).drive:
        raise DataError(f"{path} holds {name!r}, which would lie outside its folder")
    return list(map(system.allowed_name, steps))


def within_limits(path: Path, members: Any, limit: int, free: int) -> Any:
    """A zip archive has a list of its files, so it is refused before any is written."""

    def checked() -> Iterator[Member]:
        total = 0
        for count, member in enumerate(members, 1):
            if (total := total + member.size) > limit or count > MOST_FILES:
                size = f"{MOST_FILES:,} files" if count > MOST_FILES else show_bytes(limit)
                raise LimitError(f"{path} unpacks to more than {size}; if that is right, unpack it and give the folder")
            if total > free:
                raise LimitError(
                    f"{path} needs more than the {show_bytes(free)} free in the cache; TIPE_CACHE moves it"
                )
            yield member

    return list(checked()) if isinstance(members, list) else checked()


def zip_members(path: Path, stack: contextlib.ExitStack) -> list[Member]:
    """macOS writes UTF-8 names without saying so, and Windows the standard's cp437."""
    try:
        archive = stack.enter_context(zipfile.ZipFile(path, metadata_encoding="utf-8"))
    except UnicodeDecodeError:
        archive = stack.enter_context(zipfile.ZipFile(path))
    files = [entry for entry in archive.infolist() if not entry.filename.endswith(("/", "\\"))]
    if any(entry.flag_bits & 1 for entry in files):
        raise DataError(f"{path} has a password; unpack it, and give the folder")
    return [Member(entry.filename, entry.file_size, partial(archive.open, entry)) for entry in files]


def tar_members(path: Path, stack: contextlib.ExitStack) -> Iterator[Member]:
    """A hard link, which is how tar stores a file's second name, becomes a copy."""
    archive, sizes = stack.enter_context(tarfile.open(path, encoding="utf-8")), dict[str, int]()  # noqa: SIM115
    for entry in archive:
        if entry.isfile() or (entry.islnk() and entry.linkname in sizes):
            sizes[entry.name] = entry.size if entry.isfile() else sizes[entry.linkname]
            yield Member(entry.name, sizes[entry.name], partial(archive.extractfile, entry))
        elif not entry.isdir():
            raise DataError(f"{path} holds {entry.name!r}, a link or a device; make it with `tar --dereference`")
    archive.fileobj.seek(archive.offset)
    if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise EOFError("it ends early")  # which tarfile takes for the end, if it is between two files
