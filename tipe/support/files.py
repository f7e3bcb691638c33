"""Reading and writing files so that a failure is named, and never leaves half a file."""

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


def impostor(start: bytes) -> str | None:
    """What a file that starts so is, if it is one of the two things that failed downloads leave."""
    if start.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer; fetch the real file with `git lfs pull`"
    if re.match(rb"(\xef\xbb\xbf)?\s*<(!|\?xml|html|head|body)", start, re.IGNORECASE):
        return "an HTML page, perhaps an error saved in place of a download"
    return None


def as_path(path: PathLike) -> Path:
    name = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(name, str) or "\0" in name or not name:
        raise ArgumentError(f"expected a file name, found {path!r:.80}")
    return system.unlimited(Path(os.path.expanduser(path)))


@contextlib.contextmanager
def named_errors(action: str, path: PathLike) -> Iterator[None]:
    """Turn what the system refuses into a FileError."""
    try:
        yield
    except OSError as error:
        raise FileError(f"cannot {action} {path}: {error.strerror or error}") from None


def make_folder(path: Path, action: str = "make") -> None:
    with named_errors(action, path):
        path.mkdir(parents=True, exist_ok=True)


@contextlib.contextmanager
def reading(path: PathLike) -> Iterator[BinaryIO]:
    with named_errors("read", path), open(as_path(path), "rb") as file:
        yield file


def check_replaceable(path: Path) -> None:
    """Refuse to write a file in the place of a folder or a device."""
    if system.is_device(path) or (path.exists() and not path.is_file()):
        raise FileError(f"cannot write {path}: it is a folder or a device")


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A file that takes the place of `path`, whole and on disk, only if the block ends well."""
    target = as_path(os.path.realpath(link) if os.path.islink(link := as_path(path)) else link)
    start = f".{target.name[:50]}.{zlib.crc32(socket.gethostname().encode()):08x}-"  # and then the writer's process
    draft = target.with_name(f"{start}{os.getpid()}-{os.urandom(4).hex()}.partial")
    with named_errors("write", path), contextlib.ExitStack() as stack:
        check_replaceable(as_path(path))
        stack.callback(discard, draft)
        nameless = system.open_nameless(target.parent)
        with open(draft, "xb") if nameless is None else open(nameless, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            if nameless is not None:
                system.give_name(nameless, draft)
        if target.exists():
            shutil.copymode(target, draft)
        system.replace(draft, target)
        for other in target.parent.glob(f"{glob.escape(start)}*.partial"):
            if (writer := other.name[len(start) :].partition("-")[0]).isdecimal() and not system.is_running(
                int(writer)
            ):
                discard(other)


def discard(path: Path) -> None:
    """A file that is of no more use. Windows keeps one that is still mapped, for a later try."""
    with contextlib.suppress(OSError):
        path.unlink()
