"""Aligned buffers, and how much the machine lets this process use."""

import mmap
from typing import cast

import numpy as np

from tipe.errors import LimitError
from tipe.support import system
from tipe.support.chunks import ceil_div

LINE = 16  # floats in a cache line, to which every buffer and tensor is aligned


def whole_lines(floats: int) -> int:
    """`floats`, rounded up to whole cache lines."""
    return ceil_div(floats, LINE) * LINE


def zeros(floats: int) -> np.ndarray:
    """An aligned float32 buffer. Its pages cost nothing until they are used."""
    block = np.zeros(floats + LINE, np.float32)
    start = -block.ctypes.data // 4 % LINE
    return block[start : start + floats]


def capacity() -> int:
    return system.memory_bytes()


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
