"""Holds the number of threads that tipe uses, and runs Python functions on that many threads."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from tipe.errors import check_int
from tipe.support import system

Item = TypeVar("Item")
Result = TypeVar("Result")
MAX_THREADS = 1024

_chosen_threads: int | None = None


def requested_threads() -> int | None:
    """Return the thread count from `set_num_threads`, or else from `TIPE_NUM_THREADS`, or None if neither is set."""
    if _chosen_threads:
        return _chosen_threads
    text = os.environ.get("TIPE_NUM_THREADS")
    if not text:
        return None
    value = int(text) if text.strip().isdecimal() else text  # `check_int` refuses text, and quotes it in its message
    return check_int("TIPE_NUM_THREADS", value, high=MAX_THREADS)


def get_num_threads() -> int:
    """Return the number of threads that tipe computes on.

    Returns:
        The count that was given to `set_num_threads`; or else the environment variable `TIPE_NUM_THREADS`; or else
        the number of physical cores that this process may use.

    Raises:
        ArgumentError: If `TIPE_NUM_THREADS` is used, and is not a whole number from 1 to 1,024.

    Example:
        >>> tipe.get_num_threads() >= 1
        True
    """
    return requested_threads() or system.usable_cores()


def set_num_threads(threads: int | None) -> None:
    """Set the number of threads that tipe computes on, for the whole process. Results do not depend on it.

    Args:
        threads: A count from 1 to 1,024, or None to go back to the default. The default is the environment variable
            `TIPE_NUM_THREADS`, or else the number of physical cores that this process may use.

    Raises:
        ArgumentError: If `threads` is neither None nor a whole number in that range.

    Example:
        >>> tipe.set_num_threads(2)
        >>> tipe.get_num_threads()
        2
        >>> tipe.set_num_threads(None)
    """
    global _chosen_threads
    _chosen_threads = None if threads is None else check_int("the number of threads", threads, high=MAX_THREADS)


def parallel_map(
    function: Callable[[Item], Result], items: Iterable[Item], most: int | None = None
) -> Iterator[Result]:
    """Yield `function(item)` for each item, in order, computing the results on a pool of threads.

    This helps only with functions that release the GIL, as image decoders, hashes and NumPy do.

    Args:
        function: The function to apply.
        items: Its arguments, which are read as they are needed.
        most: A limit on the items in progress at once, to save memory. With a limit, there is also at most one item
            for each thread. Without one, there are two for each.
    """
    threads = get_num_threads()
    max_pending = min(most, threads) if most else 2 * threads
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) == max_pending:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
