"""Cutting a count or an iterator into chunks."""

import itertools
from collections.abc import Iterator
from typing import TypeVar

from tipe.errors import TipeError

Item = TypeVar("Item")


def ceil_div(count: int, size: int) -> int:
    """How many chunks of `size` it takes to cover `count`."""
    return -(-count // size)


def chunks(items: Iterator[Item], size: int) -> Iterator[list[Item]]:
    """What came before an error is still given out, and the error then raised."""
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
