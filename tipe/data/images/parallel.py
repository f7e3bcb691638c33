"""Reads many files on all the cores, and keeps those that fail from stopping the rest."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from tipe.data.images.decoding import DAMAGE
from tipe.support.terminal import with_progress
from tipe.support.text import printable
from tipe.support.threads import parallel_map

FILES_PER_BATCH = 16  # that a thread is given at a time
MAX_LARGE_FILES = 4  # that are read at once, if each takes much memory

File = TypeVar("File")
Result = TypeVar("Result")


class Failure(NamedTuple):
    """A `file` that could not be read, and the `reason`, in words for the user."""

    file: str
    reason: str


def in_parallel(
    function: Callable[[File], Result], files: Sequence[File], title: str, are_large: bool = False
) -> Iterator[Result | Failure]:
    """Yield `function(file)` for each file in order, or a `Failure` for a bad file. The calls run on several threads.

    Args:
        function: Reads one file, and raises one of `DAMAGE` if it is bad.
        files: Paths, or anything else that `function` takes.
        title: The label of the progress bar.
        are_large: Whether each file takes so much memory that only a few may be read at once.
    """

    def attempt(file: File) -> Result | Failure:
        """Return the result for one file, or why it cannot be read."""
        try:
            return function(file)
        except DAMAGE as error:
            return Failure(str(file) or "the bytes", getattr(error, "strerror", None) or str(error).strip())

    def attempt_all(batch: Sequence[File]) -> list[Result | Failure]:
        """Return the results for one thread's batch of files."""
        return [attempt(file) for file in batch]

    batch_size = 1 if are_large else FILES_PER_BATCH
    max_batches_at_once = MAX_LARGE_FILES if are_large else None
    batches = (files[start : start + batch_size] for start in range(0, len(files), batch_size))
    results = itertools.chain.from_iterable(parallel_map(attempt_all, batches, max_batches_at_once))
    return with_progress(results, title, len(files))


def failure_message(failures: Sequence[Failure], count: int, outcome: str = "") -> str:
    """Return a message that lists which of `count` images cannot be read, and why. `outcome` ends its first line."""
    lines = [f"{len(failures):,} of {count:,} images cannot be read{outcome}:"]
    lines += [f"  {printable(file)}: {printable(reason)}" for file, reason in failures]
    return "\n".join(lines)
