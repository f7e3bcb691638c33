"""A file in the cache for what was decoded from a set's files. It is made again once they change."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, TypeVar

from tipe.readers import decoding
from tipe.support.cache import cache_folder
from tipe.support.files import named_errors, replacing

REVISION = 3  # changes whenever the same files would be decoded differently
Content = TypeVar("Content")


def cache_path(root: Path, files: list[str], spec: object) -> Path:
    """Its name holds a hash of the request, and one of the files' names, lengths and times."""
    request = hashlib.sha256(ascii((REVISION, str(root.resolve()), spec, decoding.reads_heic())).encode())
    state = hashlib.sha256()
    for file in files:
        with contextlib.suppress(OSError):  # it will be named when it is read
            facts = os.stat(file)
            state.update(ascii((file[len(str(root)) :], facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns)).encode())
        state.update(b"\n")
    return cache_folder("folders") / f"{request.hexdigest()[:16]}-{state.hexdigest()[:16]}.npy"


def cached(path: Path, read: Callable[[Path], Content], write: Callable[[BinaryIO], None]) -> Content:
    """A file that is missing or damaged is written, and those of the same request for older files are deleted."""
    with contextlib.suppress(OSError, ValueError, EOFError):
        return read(path)
    with replacing(path) as file:
        write(file)
    with named_errors("read", path):
        for stale in set(path.parent.glob(f"{path.name.partition('-')[0]}-*")) - {path}:
            stale.unlink(missing_ok=True)
        return read(path)
