"""Reading and writing files so that a failure is named, and never leaves half a file."""

import contextlib
import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tipe.errors import ArgumentError, FileError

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
    return Path(os.path.expanduser(path))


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


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A file that takes the place of `path`, whole and on disk, only if the block ends well."""
    target = Path(os.path.realpath(as_path(path)))
    draft = f".{target.name[:100]}.{os.urandom(4).hex()}.partial"
    with named_errors("write", path), contextlib.ExitStack() as stack:
        if target.exists() and not target.is_file():
            raise FileError(f"cannot write {path}: it is a folder or a device")
        folder = os.open(target.parent, os.O_RDONLY)
        stack.callback(os.close, folder)
        stack.callback(target.with_name(draft).unlink, missing_ok=True)
        try:  # a file without a name leaves nothing behind, even after SIGKILL; not every file system has them
            descriptor, named = os.open(".", os.O_TMPFILE | os.O_WRONLY, 0o666, dir_fd=folder), False
        except (AttributeError, OSError):
            descriptor, named = os.open(draft, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o666, dir_fd=folder), True
        with open(descriptor, "wb") as file:
            yield file
            file.flush()
            if target.exists():
                os.fchmod(descriptor, target.stat().st_mode & 0o777)
            os.fsync(descriptor)
            if not named:
                os.link(f"/proc/self/fd/{descriptor}", draft, dst_dir_fd=folder)
        os.replace(draft, target.name, src_dir_fd=folder, dst_dir_fd=folder)
        for stale in target.parent.glob(f".{glob.escape(target.name[:100])}.????????.partial"):
            stale.unlink(missing_ok=True)
        os.fsync(folder)
