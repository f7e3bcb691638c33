"""Reads and writes files so that every error names its file, and a failed write never leaves half a file behind."""

import contextlib
import glob
import os
import re
import shutil
import socket
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tipe.errors import ArgumentError, FileError
from tipe.support import system

PathLike = str | os.PathLike[str]


def describe_failed_download(start: bytes) -> str | None:
    """Describe a file, given its first bytes, if it is what a failed download leaves: a Git LFS pointer or a web page.

    Returns:
        The words that complete an error message "the file is ...", or None for any other file.
    """
    if start.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer; fetch the real file with `git lfs pull`"
    if re.match(rb"(\xef\xbb\xbf)?\s*<(!|\?xml|html|head|body)", start, re.IGNORECASE):
        return "an HTML page, perhaps an error saved in place of a download"
    return None


def as_path(path: PathLike) -> Path:
    """Return a user's file name as a Path, with `~` expanded, and in a form that Windows accepts however long it is.

    Raises:
        ArgumentError: If it is not a string or a path, is empty, or holds a NUL.
    """
    name = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(name, str) or "\0" in name or not name:
        raise ArgumentError(f"expected a file name, found {path!r:.80}")
    return system.extended_length_path(Path(os.path.expanduser(path)))


@contextlib.contextmanager
def named_errors(action: str, path: PathLike) -> Iterator[None]:
    """Turn any OSError in the block into a FileError that says "cannot {action} {path}", and why."""
    try:
        yield
    except OSError as error:
        raise FileError(f"cannot {action} {path}: {error.strerror or error}") from None


def make_folder(path: Path, action: str = "make") -> None:
    """Create a folder and its parents if they are missing, or raise a FileError that says "cannot {action} {path}"."""
    with named_errors(action, path):
        path.mkdir(parents=True, exist_ok=True)


@contextlib.contextmanager
def reading(path: PathLike) -> Iterator[BinaryIO]:
    """Open a file to read bytes from. Any OSError, in opening it or within the block, becomes a FileError."""
    with named_errors("read", path), open(as_path(path), "rb") as file:
        yield file


def check_replaceable(path: Path) -> None:
    """Raise FileError if `path` is a folder or a device, which must not be replaced by a file."""
    if system.is_device(path) or (path.exists() and not path.is_file()):
        raise FileError(f"cannot write {path}: it is a folder or a device")


@contextlib.contextmanager
def atomic_write(path: PathLike) -> Iterator[BinaryIO]:
    """Write a file atomically: yield a temporary binary file, which replaces `path` only if the block succeeds.

    The new file is flushed to disk first, and keeps the old one's permissions. If `path` is a symbolic link, the file
    that it points to is replaced.

    Raises:
        FileError: If the file cannot be written.
    """
    given_path = as_path(path)
    target = as_path(os.path.realpath(given_path) if os.path.islink(given_path) else given_path)
    # The draft's name says which host and process wrote it, so that a later writer can tell if it was abandoned.
    host_checksum = zlib.crc32(socket.gethostname().encode())
    draft_prefix = f".{target.name[:50]}.{host_checksum:08x}-"
    draft = target.with_name(f"{draft_prefix}{os.getpid()}-{os.urandom(4).hex()}.partial")

    with named_errors("write", path), contextlib.ExitStack() as cleanup:
        check_replaceable(given_path)
        cleanup.callback(discard, draft)
        # Where the system allows, the draft has no name until it is complete, so a killed process leaves nothing.
        descriptor = system.open_nameless(target.parent)
        with open(draft, "xb") if descriptor is None else open(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            if descriptor is not None:
                system.give_name(descriptor, draft)
        if target.exists():
            shutil.copymode(target, draft)
        system.replace(draft, target)
        discard_abandoned_drafts(target.parent, draft_prefix)


def discard_abandoned_drafts(folder: Path, prefix: str) -> None:
    """Delete the temporary files "{prefix}{process id}-*.partial" in a folder whose process is no longer running.

    `atomic_write` leaves such files if it is killed. The prefix names the target and this host, so the ids are local.
    """
    for draft in folder.glob(f"{glob.escape(prefix)}*.partial"):
        process_id, _, _ = draft.name[len(prefix) :].partition("-")
        if process_id.isdecimal() and not system.is_running(int(process_id)):
            discard(draft)


def discard(path: Path) -> None:
    """Delete a file, and ignore any failure. Windows refuses while a file is memory-mapped; it is left for later."""
    with contextlib.suppress(OSError):
        path.unlink()
