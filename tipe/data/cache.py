"""The decode cache: a memory-mapped file for what was decoded from a set's files, made anew once they change.

A cache file holds arrays, then an index in JSON, and then 8 bytes that say where the index starts.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Generic, TypeVar

import msgspec
import numpy as np
from filelock import FileLock

from tipe.data.images import decoding
from tipe.support.cache import cache_folder
from tipe.support.files import atomic_write, discard, named_errors

REVISION = 7  # raise it whenever the same files would be decoded or laid out differently
ALIGNMENT = 64  # bytes. Each block starts at a multiple of it
DAMAGE = (OSError, ValueError, EOFError)  # what reading a missing or damaged cache file raises

Facts = TypeVar("Facts")
Append = Callable[[np.ndarray], None]


@dataclass
class Block:
    """A run of `count` arrays of one shape and type, which lie end to end from the byte `start`."""

    start: int
    count: int
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class CacheEntry(Generic[Facts]):
    """What a cache file holds: the arrays, stacked into `blocks` of equal shape, and the `facts` about them."""

    blocks: list[np.ndarray]
    facts: Facts

    @property
    def arrays(self) -> list[np.ndarray]:
        """The cached arrays one by one, unstacked from their `blocks`, in the order in which they were written."""
        return [array for block in self.blocks for array in block]


def cached(
    root: Path, files: Sequence[str], request: object, decode: Callable[[Append], Facts], facts_type: type[Facts]
) -> CacheEntry[Facts]:
    """Return what `decode` makes of the files, from the cache if they have not changed since it last ran.

    Args:
        root: The folder that the files lie under.
        files: Every file that the result depends on.
        request: All else that the result depends on. Its repr is part of the cache file's name.
        decode: A function that passes each array to the `append` that it is given, and returns any other facts.
        facts_type: The type of those facts, which msgspec must be able to convert.
    """
    path = cache_path(root, files, request)
    with contextlib.suppress(*DAMAGE):
        return read_entry(path, facts_type)
    # The name is "<hash of the request>-<hash of the files>.bin", so older versions share its first half.
    request_digest = path.name.partition("-")[0]
    with FileLock(cache_folder("locks") / request_digest):  # so that no file is replaced while it is mapped
        with contextlib.suppress(*DAMAGE):  # another process may have written it meanwhile
            return read_entry(path, facts_type)
        with atomic_write(path) as file:
            write_entry(file, decode)
    with named_errors("read", path):
        for outdated in set(path.parent.glob(f"{request_digest}-*")) - {path}:
            discard(outdated)
        return read_entry(path, facts_type)


def cache_path(root: Path, files: Sequence[str], request: object) -> Path:
    """Return the cache file's path, which changes whenever the `request` or any of the `files` under `root` does.

    `request` is any value whose repr says how the files are decoded. The name joins two hashes. The first covers the
    request, the root, the cache format's REVISION and whether a HEIC decoder is installed. The second covers the files'
    names, sizes and times of change.
    """
    request_hash = hashlib.sha256(ascii((REVISION, str(root.resolve()), request, decoding.reads_heic())).encode())
    files_hash = hashlib.sha256()
    for file in files:
        with contextlib.suppress(OSError):  # a missing file is reported later, when decoding it fails
            status = os.stat(file)
            state = (file[len(str(root)) :], status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            files_hash.update(ascii(state).encode())
        files_hash.update(b"\n")
    return cache_folder("folders") / f"{request_hash.hexdigest()[:16]}-{files_hash.hexdigest()[:16]}.bin"


def write_entry(file: BinaryIO, decode: Callable[[Append], object]) -> None:
    """Write a cache file: the arrays, then an index in JSON, and then 8 bytes that say where the index starts.

    `decode` is called with a function that takes one array at a time. What it returns is stored in the index.
    Consecutive arrays of one shape and type form a block, which is read back as one stacked array.
    """
    blocks: list[Block] = []

    def append(array: np.ndarray) -> None:
        if not blocks or (blocks[-1].shape, blocks[-1].dtype) != (array.shape, array.dtype.str):
            file.write(bytes(-file.tell() % ALIGNMENT))
            blocks.append(Block(file.tell(), 0, array.shape, array.dtype.str))
        blocks[-1].count += 1
        file.write(np.ascontiguousarray(array).data)

    facts = decode(append)
    index_start = file.tell()
    file.write(json.dumps(msgspec.to_builtins([blocks, facts])).encode())
    file.write(index_start.to_bytes(8))


def read_entry(path: Path, facts_type: type[Facts]) -> CacheEntry[Facts]:
    """Return a cache file's memory-mapped blocks of arrays, and the other facts that it holds as a `facts_type`.

    The file holds the arrays, then an index in JSON, and then 8 bytes that say where the index starts.
    """
    content = np.memmap(path, np.uint8, "r")
    index_start = int.from_bytes(bytes(content[-8:]))
    blocks, facts = json.loads(bytes(content[index_start:-8]))
    arrays = [
        np.ndarray((block.count, *block.shape), block.dtype, content, block.start)
        for block in msgspec.convert(blocks, list[Block])
    ]
    return CacheEntry(arrays, msgspec.convert(facts, facts_type))
