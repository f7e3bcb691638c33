"""Assigns every buffer an offset in one block of memory, the arena, and reuses a buffer's space after its last use."""

import bisect
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from tipe.ops.tape import Buffer
from tipe.support.memory import whole_lines


class HasBuffers(Protocol):
    """A kernel call, of the engine or of the inference runtime, whose arguments may include buffers."""

    @property
    def arguments(self) -> Mapping[str, object]:
        """Return the kernel's arguments, by name."""


def buffers(calls: Sequence[HasBuffers]) -> list[Buffer]:
    """Return the buffers that the calls read or write, in order and with repeats."""
    return [value for call in calls for value in call.arguments.values() if isinstance(value, Buffer)]


def place(
    calls: Sequence[HasBuffers], kept: Collection[Buffer], interleaved: Collection[int] = ()
) -> tuple[dict[Buffer, int], int]:
    """Give the calls' buffers offsets in one block, the arena, so that two overlap only if never in use together.

    Args:
        calls: The kernel calls, in the order in which they run.
        kept: The buffers that must last to the end, such as outputs.
        interleaved: The indices of the calls that take turns with the next call, a few channels at a time. The space
            that such a call frees cannot be reused until the next call is done too.

    Returns:
        Each buffer's offset, and the size of the arena. Both are counted in floats.
    """
    freed_after = buffers_by_last_use(calls, kept)
    heap = Heap()
    offsets: dict[Buffer, int] = {}
    to_free: list[Buffer] = []
    for index, call in enumerate(calls):
        ending_here = freed_after[index]
        for buffer in buffers([call]):
            if buffer in offsets:
                continue
            source = buffer.over  # an input that this buffer may overwrite in place, if nothing reads it later
            if source in offsets and source in ending_here and source.floats == buffer.floats:
                offsets[buffer] = offsets[source]
                ending_here.remove(source)
            else:
                # Sizes are rounded up to whole cache lines, so that every buffer starts on one.
                offsets[buffer] = heap.allocate(whole_lines(buffer.floats))
        to_free += ending_here
        if index not in interleaved:
            for buffer in to_free:
                heap.free(offsets[buffer], whole_lines(buffer.floats))
            to_free.clear()
    return offsets, heap.size


def buffers_by_last_use(calls: Sequence[HasBuffers], kept: Collection[Buffer]) -> defaultdict[int, list[Buffer]]:
    """Return, for the index of each call, the buffers that no later call uses. `kept` buffers outlast every call."""
    last_use: dict[Buffer, int] = {}
    for index, call in enumerate(calls):
        for buffer in buffers([call]):
            last_use[buffer] = index
    for buffer in kept:
        last_use[buffer] = len(calls)

    by_index: defaultdict[int, list[Buffer]] = defaultdict(list)
    for buffer, index in last_use.items():
        by_index[index].append(buffer)
    return by_index


class Heap:
    """A best-fit allocator of offsets in a block that grows as needed. It holds no memory itself.

    Attributes:
        size: The length of the block so far.
        gaps: The (start, end) of each free range, in ascending order.
    """

    def __init__(self) -> None:
        self.size = 0
        self.gaps: list[tuple[int, int]] = []

    def allocate(self, size: int) -> int:
        """Reserve a range of `size` in the smallest gap that fits, or else at the block's end, and return its start."""
        # `gaps` has the (start, end) of each free range, in ascending order. `self.size` is the block's length.
        fitting = [(end - start, start, end) for start, end in self.gaps if end - start >= size]
        if not fitting:
            start = self.size
            if self.gaps and self.gaps[-1][1] == self.size:  # a gap at the very end can be extended
                start, _ = self.gaps.pop()
            self.size = start + size
            return start

        _, start, end = min(fitting)
        index = self.gaps.index((start, end))
        if start + size < end:
            self.gaps[index] = (start + size, end)
        else:
            del self.gaps[index]
        return start

    def free(self, start: int, size: int) -> None:
        """Release a range, and merge it with any gap that touches it on either side."""
        end = start + size
        index = bisect.bisect(self.gaps, (start, 0))  # `gaps` has the free (start, end) ranges, in ascending order
        if index < len(self.gaps) and self.gaps[index][0] == end:
            _, end = self.gaps.pop(index)
        if index > 0 and self.gaps[index - 1][1] == start:
            index -= 1
            start, _ = self.gaps.pop(index)
        self.gaps.insert(index, (start, end))
