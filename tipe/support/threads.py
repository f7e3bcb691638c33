"""How many threads tipe uses, and Python's share of the work on them."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from tipe.errors import whole
from tipe.support import system

MAX_THREADS = 1024

_chosen_threads: int | None = None


def requested_threads() -> int | None:
    """The thread count that the user has asked for, if any."""
    text = os.environ.get("TIPE_NUM_THREADS")
    if _chosen_threads or not text:
        return _chosen_threads
    return whole("TIPE_NUM_THREADS", int(text) if text.strip().isdecimal() else text, high=MAX_THREADS)


def get_num_threads() -> int:
    """The threads that kernels run on: from `set_num_threads`, `TIPE_NUM_THREADS`, or the cores available."""
    return requested_threads() or system.usable_cores()


def set_num_threads(threads: int | None) -> None:
    """Set the threads that kernels run on, or go back to the default with None. Results do not depend on it."""
    global _chosen_threads
    _chosen_threads = None if threads is None else whole("the number of threads", threads, high=MAX_THREADS)


def mapped(function: Callable[[Any], Any], items: Iterable[Any], most: int | None = None) -> Iterator[Any]:
    """`map` on the threads, in order. It holds two items for each at a time, or one each and no more than `most`.

    It is for functions that let go of the GIL, as decoders, hashes and NumPy do.
    """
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
