"""A file in the cache for what was decoded from a set's files. It is made again once they change."""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
from filelock import FileLock

from tipe.data.images import decoding
from tipe.support.cache import cache_folder
from tipe.support.files import discard, named_errors, replacing

REVISION = 5  # changes whenever the same files would be decoded or laid out differently
ALIGNMENT = 64  # bytes, at a multiple of which each array starts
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
    return cache_folder("folders") / f"{request.hexdigest()[:16]}-{state.hexdigest()[:16]}.bin"


def cached(path: Path, read: Callable[[Path], Content], write: Callable[[BinaryIO], None]) -> Content:
    """A file that is missing or damaged is written, and those of the same request for older files are deleted."""
    with contextlib.suppress(OSError, ValueError, EOFError):
        return read(path)
    request = path.name.partition("-")[0]
    with FileLock(cache_folder("locks") / request):  # so that no file is replaced while it is mapped
        with contextlib.suppress(OSError, ValueError, EOFError):
            return read(path)
        with replacing(path) as file:
            write(file)
    with named_errors("read", path):
        for stale in set(path.parent.glob(f"{request}-*")) - {path}:
            discard(stale)
        return read(path)


def appended(cache: BinaryIO, array: np.ndarray) -> int:
    """Write an array of any shape, and return where it starts."""
    cache.write(bytes(-cache.tell() % ALIGNMENT))
    start = cache.tell()
    cache.write(np.ascontiguousarray(array).data)
    return start


def write_index(cache: BinaryIO, index: Any) -> None:
    """After the arrays: JSON that says where they are, and where that starts."""
    start = cache.tell()
    cache.write(json.dumps(index).encode() + start.to_bytes(8))


def read_index(path: Path) -> tuple[np.ndarray, Any]:
    """The file's bytes, mapped; and its JSON."""
    content = np.memmap(path, np.uint8, "r")
    return content, json.loads(bytes(content[int.from_bytes(bytes(content[-8:])) : -8]))
