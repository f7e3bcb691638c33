"""Unpacks zip and tar archives into the cache, once, and refuses those that are unsafe or too large."""

import contextlib
import hashlib
import lzma
import os
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import IO, NamedTuple, cast

from filelock import FileLock, Timeout

from tipe.data.sources.listing import entries
from tipe.errors import DataError, LimitError
from tipe.support import system
from tipe.support.cache import cache_folder
from tipe.support.files import named_errors
from tipe.support.memory import show_bytes
from tipe.support.terminal import bar

SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
ZIP_MAGICS = (b"PK\3\4", b"PK\5\6")  # the second starts an empty archive
ZIP_ENCRYPTED_FLAG = 1

# Limits on what an archive may unpack to.
MAX_BYTES = 100 * 10**9
MAX_FILES = 2 * 10**6
MAX_GROWTH = 100  # times the archive's size
ALWAYS_ALLOWED_BYTES = 10**9  # whatever the growth

DAMAGED_ARCHIVE_ERRORS = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    NotImplementedError,
    UnicodeError,
)


class Member(NamedTuple):
    """A file in an archive: its path there, its unpacked size in bytes, and a function that opens it for reading."""

    name: str
    size: int
    open: Callable[[], IO[bytes]]


def is_archive(path: Path) -> bool:
    """Return whether a path is a file with the suffix of a zip or tar archive."""
    return path.name.lower().endswith(SUFFIXES) and path.is_file()


def unpacked_folder(path: Path) -> Path:
    """Return a folder in the cache with an archive's contents. If those are just one folder, return that one.

    The archive is unpacked on first use, and again whenever it has changed. The contents go in a folder with the
    archive's name, so that a path in a message or a prediction shows which archive its file is from.
    """
    cache = system.extended_length_path(cache_folder("archives"), always=True)
    locks = cache_folder("locks")
    with named_errors("unpack", path):
        status = path.stat()
        path_key = short_hash(path.resolve())
        version_key = short_hash((path.name, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        # One hash identifies the archive and the other its version, so that older versions can be found and deleted.
        cache_entry = cache / f"{path_key}-{version_key}"
        remove_abandoned_drafts(cache, locks)
        with FileLock(locks / path_key):
            if not cache_entry.is_dir():
                draft = cache / f"{path_key}.partial"  # renamed once complete, so no half-unpacked entry is ever used
                try:
                    unpack(path, draft / path.name)
                    os.rename(draft, cache_entry)
                finally:
                    older_versions = set(cache.glob(f"{path_key}-*")) - {cache_entry}
                    for stale in [draft, *older_versions]:
                        shutil.rmtree(stale, ignore_errors=True)
    (folder,) = cache_entry.iterdir()
    children, file_names = entries(folder)
    return children[0] if len(children) == 1 and not file_names else folder


def short_hash(value: object) -> str:
    """Return 12 hexadecimal digits that identify a value by its repr."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]


def remove_abandoned_drafts(cache: Path, locks: Path) -> None:
    """Delete the half-unpacked folders that killed processes left. One whose lock is held is still being written.

    Such a folder is <key>.partial in `cache`, and its lock is the file <key> in `locks`.
    """
    for draft in cache.glob("*.partial"):
        with contextlib.suppress(Timeout), FileLock(locks / draft.stem, timeout=0):
            shutil.rmtree(draft, ignore_errors=True)


def unpack(path: Path, folder: Path) -> None:
    """Write the files of a zip or tar archive into a new folder. The first bytes decide the format, not the suffix."""
    folder.mkdir(parents=True)
    # Limit what the archive may grow to, against a zip bomb.
    max_bytes = min(MAX_BYTES, max(ALWAYS_ALLOWED_BYTES, MAX_GROWTH * path.stat().st_size))
    try:
        with contextlib.ExitStack() as stack:
            with open(path, "rb") as archive_file:
                is_zip = archive_file.read(4) in ZIP_MAGICS
            members = zip_members(path, stack) if is_zip else tar_members(path, stack)
            members = within_limits(path, members, max_bytes, shutil.disk_usage(folder).free)
            if is_zip:  # it has an index of its files, so it can be refused before any is written
                members = list(members)
            progress = stack.enter_context(bar(0, "unpacking", iterable=members, unit=" files", delay=0.5))
            for member in progress:
                target = folder.joinpath(*safe_components(path, member.name))
                if target.exists():
                    raise DataError(f"{path} holds {member.name} twice")
                target.parent.mkdir(parents=True, exist_ok=True)
                with member.open() as source, open(target, "wb") as file:
                    shutil.copyfileobj(source, file)
    except DAMAGED_ARCHIVE_ERRORS as error:
        message = f"{path} is truncated or corrupt, or no zip or tar archive: {error}"
        raise DataError(message.split("\n")[0]) from None


def safe_components(archive: Path, member_name: str) -> list[str]:
    """Return the components of a member's path, as names that this system allows.

    Raises:
        DataError: If the path would lead out of the folder that the archive is unpacked into.
    """
    components = re.split(r"[/\\]", member_name)
    is_absolute = not components[0] or bool(PureWindowsPath(member_name).drive)
    if is_absolute or ".." in components or "\0" in member_name:
        raise DataError(f"{archive} holds {member_name!r}, which would lie outside its folder")
    return list(map(system.allowed_name, components))


def within_limits(archive: Path, members: Iterable[Member], max_bytes: int, free_bytes: int) -> Iterator[Member]:
    """Yield an archive's members, and raise a LimitError once they are too many, too large, or would fill the disk."""
    total_bytes = 0
    for count, member in enumerate(members, 1):
        total_bytes += member.size
        if total_bytes > max_bytes or count > MAX_FILES:
            limit = f"{MAX_FILES:,} files" if count > MAX_FILES else show_bytes(max_bytes)
            raise LimitError(f"{archive} unpacks to more than {limit}; if that is right, unpack it and give the folder")
        if total_bytes > free_bytes:
            raise LimitError(
                f"{archive} needs more than the {show_bytes(free_bytes)} free in the cache; TIPE_CACHE moves it"
            )
        yield member


def zip_members(path: Path, stack: contextlib.ExitStack) -> Iterable[Member]:
    """Return the files in a zip archive, which stays open until `stack` closes."""
    # macOS writes names in UTF-8 without saying so, and Windows in the standard's cp437.
    try:
        archive = stack.enter_context(zipfile.ZipFile(path, metadata_encoding="utf-8"))
    except UnicodeDecodeError:
        archive = stack.enter_context(zipfile.ZipFile(path))
    files = [entry for entry in archive.infolist() if not entry.filename.endswith(("/", "\\"))]
    if any(entry.flag_bits & ZIP_ENCRYPTED_FLAG for entry in files):
        raise DataError(f"{path} has a password; unpack it, and give the folder")
    return [Member(entry.filename, entry.file_size, partial(archive.open, entry)) for entry in files]


def tar_members(path: Path, stack: contextlib.ExitStack) -> Iterable[Member]:
    """Yield the files in a tar archive, which stays open until `stack` closes.

    A hard link, which is how tar stores a file's second name, becomes a copy. Other links and devices are refused.
    """
    archive = stack.enter_context(tarfile.open(path, encoding="utf-8"))  # noqa: SIM115
    sizes: dict[str, int] = {}
    for entry in archive:
        if entry.isfile() or (entry.islnk() and entry.linkname in sizes):
            sizes[entry.name] = entry.size if entry.isfile() else sizes[entry.linkname]
            open_entry = cast(Callable[[], IO[bytes]], partial(archive.extractfile, entry))  # never None for a file
            yield Member(entry.name, sizes[entry.name], open_entry)
        elif not entry.isdir():
            raise DataError(f"{path} holds {entry.name!r}, a link or a device; make it with `tar --dereference`")
    # tarfile does not notice an archive that is cut off between two files, so look for the closing block of zeros.
    archive.fileobj.seek(archive.offset)
    if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise EOFError("it ends early")
