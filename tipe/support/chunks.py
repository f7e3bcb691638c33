"""Divides a count, an image's side or an iterator into chunks."""

import itertools
from collections.abc import Iterator
from typing import TypeVar

from tipe.errors import TipeError

Item = TypeVar("Item")
TILE_OVERLAP = 4  # neighbouring tiles share at least a quarter of their side


def ceil_div(count: int, size: int) -> int:
    """Return count / size rounded up, which is the number of chunks of `size` that it takes to cover `count`."""
    return -(-count // size)


def tile_starts(size: int, tile: int) -> list[int]:
    """Return where each overlapping tile of `tile` pixels starts, along an axis of `size` pixels.

    The tiles are spread evenly from edge to edge. If one tile covers the axis, the result is [0].
    """
    last_start = max(0, size - tile)
    longest_step = tile - tile // TILE_OVERLAP  # neighbours share at least 1 / TILE_OVERLAP of a tile
    steps = ceil_div(last_start, longest_step)
    return [number * last_start // max(1, steps) for number in range(steps + 1)]


def chunks(items: Iterator[Item], size: int) -> Iterator[list[Item]]:
    """Yield an iterator's items in lists of `size`. The last list may be shorter.

    If the iterator raises a TipeError, the items that came before it are still yielded, and the error is raised next.
    """
    while True:
        chunk: list[Item] = []
        try:
            chunk.extend(itertools.islice(items, size))
        except TipeError:
            if chunk:
                yield chunk
            raise
        if not chunk:
            return
        yield chunk
