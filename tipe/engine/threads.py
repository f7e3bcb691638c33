"""Shares out work that lets go of the GIL, as decoders, hashes and NumPy do."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from tipe.engine.machine import get_num_threads


def mapped(function: Callable[[Any], Any], items: Iterable[Any], most: int | None = None) -> Iterator[Any]:
    """As `map`, with at `most` so many items in hand at a time: by default, two for each thread."""
    threads = get_num_threads()
    most = min(most, threads) if most else 2 * threads
    with ThreadPoolExecutor(threads) as pool:
        waiting: deque[Future[Any]] = deque()
        for item in items:
            waiting.append(pool.submit(function, item))
            if len(waiting) == most:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
