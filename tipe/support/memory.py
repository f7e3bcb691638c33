"""Allocates aligned buffers, checks sizes against the machine's memory, and keeps work on large images small."""

import mmap

import numpy as np

from tipe.errors import LimitError
from tipe.support import system
from tipe.support.chunks import ceil_div

FLOAT_BYTES = 4  # in a float32
LINE = 16  # floats in a cache line, to which every buffer and tensor is aligned
BAND_PIXELS = 2**20


def whole_lines(floats: int) -> int:
    """Return a number of floats, rounded up to fill whole cache lines."""
    return ceil_div(floats, LINE) * LINE


def zeros(floats: int) -> np.ndarray:
    """Return a flat float32 array of zeros that starts on a cache line. Its pages cost nothing until they are used."""
    block = np.zeros(floats + LINE, np.float32)  # LINE is the floats in a cache line
    floats_to_next_line = (-block.ctypes.data // FLOAT_BYTES) % LINE
    return block[floats_to_next_line : floats_to_next_line + floats]


def capacity() -> int:
    """Return the total bytes of memory that the machine, or this process's container, has."""
    return system.memory_bytes()


def require(size: int, what: str, advice: str = "") -> None:
    """Raise LimitError if `size` bytes are more than the machine's total memory.

    Args:
        size: The number of bytes that are needed.
        what: The subject of the message, such as "a batch of 64".
        advice: Text to append to the message, with its own leading punctuation.
    """
    if size > capacity():
        raise LimitError(f"{what} needs {show_bytes(size)} of memory, but there is {show_bytes(capacity())}{advice}")


def show_bytes(size: float) -> str:
    """Return a number of bytes as text in decimal units, such as "1.5 GB" or "12 bytes"."""
    for unit, scale in [("GB", 1e9), ("MB", 1e6), ("kB", 1e3)]:
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size:.0f} bytes"


def bands(shape: tuple[int, ...]) -> list[slice]:
    """Return slices that split the rows of a (..., height, width) image into bands of about a million pixels.

    Working on one band at a time keeps the temporary arrays small, however large the image is.
    """
    height, width = shape[-2:]
    band_height = max(1, BAND_PIXELS // width)
    return [slice(top, min(top + band_height, height)) for top in range(0, height, band_height)]


def copy_and_release(window: np.ndarray) -> np.ndarray:
    """Return a copy of an array. If it is a view of a read-only memory-mapped file, release that file's pages too.

    Pages that have been read would otherwise count as memory in use.
    """
    copy = np.array(window)
    owner: object = window
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, mmap.mmap) and memoryview(owner).readonly and hasattr(owner, "madvise"):
        owner.madvise(mmap.MADV_DONTNEED)
    return copy
