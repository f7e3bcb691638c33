"""Aligned buffers, and how much the machine lets this process use."""

import functools
import os
from pathlib import Path

import numpy as np

from tipe.errors import LimitError

LINE = 16  # floats in a cache line, to which every buffer and tensor is aligned


def whole_lines(floats: int) -> int:
    """`floats`, rounded up to whole cache lines."""
    return -(-floats // LINE) * LINE


def zeros(floats: int) -> np.ndarray:
    """An aligned float32 buffer. Its pages cost nothing until they are used."""
    block = np.zeros(floats + LINE, np.float32)
    start = -block.ctypes.data // 4 % LINE
    return block[start : start + floats]


def cgroup_numbers(*names: str) -> list[int]:
    """The numbers in those of the container's control files that exist; none where there is no limit."""
    files = [Path("/sys/fs/cgroup", name) for name in names]
    words = [word for file in files if file.exists() for word in file.read_text().split()]
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []


@functools.cache
def capacity() -> int:
    """The bytes of memory in this machine or container."""
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *cgroup_numbers("memory.max", "memory/memory.limit_in_bytes")])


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
