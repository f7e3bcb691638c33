"""Reads many files on all the cores, and keeps those that fail from stopping the rest."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from tipe.engine.machine import get_num_threads
from tipe.readers.decoding import DAMAGE
from tipe.support.terminal import bar
from tipe.support.text import printable

BATCH = 32  # files in one thread's task


class Failure(NamedTuple):
    file: str
    reason: str


def in_parallel(
    function: Callable[[Any], Any], files: Sequence[Any], title: str, are_large: bool = False
) -> Iterator[Any]:
    """`function` of each file, or else a Failure; in order. Large ones are read singly, to spare memory."""

    def attempt(file: Any) -> Any:
        try:
            return function(file)
        except DAMAGE as error:
            return Failure(str(file), getattr(error, "strerror", None) or str(error).strip())

    threads, batches = get_num_threads(), (files[start : start + BATCH] for start in range(0, len(files), BATCH))
    with ThreadPoolExecutor(threads) as pool, bar(len(files), title, unit=" images", delay=0.5) as progress:
        if are_large:
            for file in files:
                yield attempt(file)
                progress.update()
            return
        while wave := list(itertools.islice(batches, 2 * threads)):
            for results in pool.map(lambda part: list(map(attempt, part)), wave):
                yield from results
                progress.update(len(results))


def complaint(failures: Sequence[Failure], count: int, outcome: str = "") -> str:
    lines = [f"\n  {printable(file)}: {printable(reason)}" for file, reason in failures]
    return f"{len(failures):,} of {count:,} images cannot be read{outcome}:{''.join(lines)}"
