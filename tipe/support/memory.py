"""Aligned buffers, and how much the machine lets this process use."""

import functools
import mmap
import os
from pathlib import Path
from typing import cast

import numpy as np

from tipe.errors import LimitError

LINE = 16  # floats in a cache line, to which every buffer and tensor is aligned
CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def whole_lines(floats: int) -> int:
    """`floats`, rounded up to whole cache lines."""
    return -(-floats // LINE) * LINE


def zeros(floats: int) -> np.ndarray:
    """An aligned float32 buffer. Its pages cost nothing until they are used."""
    block = np.zeros(floats + LINE, np.float32)
    start = -block.ctypes.data // 4 % LINE
    return block[start : start + floats]


def cgroup_numbers(controller: str, *names: str) -> list[list[int]]:
    """The numbers in the named control files, for this process's cgroup and each above it that sets a limit."""
    if not OWN_CGROUPS.exists():
        return []
    folders = set()
    for line in OWN_CGROUPS.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(",") or not controllers:  # version 2 has one tree for all
            own = Path(path.lstrip("/"))
            folders |= {CGROUPS / controllers / folder for folder in [own, *own.parents]}
    files = [[folder / name for name in names if os.access(folder / name, os.R_OK)] for folder in folders]
    limits = [[word for file in found for word in file.read_text().split()] for found in files]
    return [list(map(int, words)) for words in limits if words and all(word.isdigit() for word in words)]


@functools.cache
def capacity() -> int:
    """The bytes of memory in this machine or container."""
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *(limit[0] for limit in cgroup_numbers("memory", "memory.max", "memory.limit_in_bytes"))])


def require(size: int, what: str, advice: str = "") -> None:
    """Refuse `size` bytes if the machine does not have them."""
    if size > capacity():
        raise LimitError(f"{what} needs {show_bytes(size)} of memory, but there is {show_bytes(capacity())}{advice}")


def show_bytes(size: float) -> str:
    """A size for people to read."""
    for unit, scale in [("GB", 1e9), ("MB", 1e6), ("kB", 1e3)]:
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size:.0f} bytes"


def bands(shape: tuple[int, ...]) -> list[slice]:
    """The rows of a picture, in bands of about a million pixels, so that work on a large one needs little more."""
    step = max(1, 2**20 // shape[-1])
    return [slice(top, min(top + step, shape[-2])) for top in range(0, shape[-2], step)]


def copied(window: np.ndarray) -> np.ndarray:
    """If it is part of a mapped file, the pages are then given back: they would count as memory in use."""
    result, owner = np.array(window), cast(object, window)
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, mmap.mmap) and memoryview(owner).readonly and hasattr(owner, "madvise"):
        owner.madvise(mmap.MADV_DONTNEED)
    return result
