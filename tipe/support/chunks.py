"""Takes an iterator's items several at a time."""

import itertools
from collections.abc import Iterator
from typing import TypeVar

from tipe.errors import TipeError

Item = TypeVar("Item")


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
