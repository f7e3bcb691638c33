"""Reads many files on all the cores, and keeps those that fail from stopping the rest."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tipe.data.images.decoding import DAMAGE
from tipe.support.terminal import bar
from tipe.support.text import printable
from tipe.support.threads import mapped

BATCH = 16  # files in one thread's task
MOST_LARGE = 4  # files that are read at once, if each takes much memory


class Failure(NamedTuple):
    file: str
    reason: str


def in_parallel(
    function: Callable[[Any], Any], files: Sequence[Any], title: str, are_large: bool = False
) -> Iterator[Any]:
    """`function` of each file, or else a Failure; in order."""

    def attempt(file: Any) -> Any:
        try:
            return function(file)
        except DAMAGE as error:
            return Failure(str(file), getattr(error, "strerror", None) or str(error).strip())

    size, most = (1, MOST_LARGE) if are_large else (BATCH, None)
    batches = (files[start : start + size] for start in range(0, len(files), size))
    with bar(len(files), title, unit=" images", delay=0.5) as progress:
        for results in mapped(lambda part: list(map(attempt, part)), batches, most):
            yield from results
            progress.update(len(results))


def complaint(failures: Sequence[Failure], count: int, outcome: str = "") -> str:
    lines = [f"\n  {printable(file)}: {printable(reason)}" for file, reason in failures]
    return f"{len(failures):,} of {count:,} images cannot be read{outcome}:{''.join(lines)}"
