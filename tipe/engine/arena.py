"""Gives every buffer a place in one block of memory, reusing a place once its last reader has run."""

import bisect
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, Protocol

from tipe.ops.tape import Buffer
from tipe.support.memory import whole_lines


class HasBuffers(Protocol):
    """A call of either engine."""

    arguments: dict[str, Any]


def buffers(calls: Sequence[HasBuffers]) -> list[Buffer]:
    return [value for call in calls for value in call.arguments.values() if isinstance(value, Buffer)]


def place(
    calls: Sequence[HasBuffers], kept: Collection[Buffer], joined: Collection[int] = ()
) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset, and the arena's size, in floats. `kept` buffers last to the end.

    The calls at the places `joined` take turns with the next, so what they free cannot be used until that is done.
    """
    last = {buffer: time for time, call in enumerate(calls) for buffer in buffers([call])}
    last.update(dict.fromkeys(kept, len(calls)))
    ending: dict[int, dict[Buffer, None]] = defaultdict(dict)  # an ordered set for each time
    for buffer, time in last.items():
        ending[time][buffer] = None

    heap, offsets, waiting = Heap(), dict[Buffer, int](), list[Buffer]()
    for time, call in enumerate(calls):
        for buffer in buffers([call]):
            if buffer in offsets:
                continue
            if buffer.over in offsets and buffer.over in ending[time] and buffer.over.floats == buffer.floats:
                offsets[buffer] = offsets[buffer.over]
                del ending[time][buffer.over]
            else:
                offsets[buffer] = heap.take(whole_lines(buffer.floats))
        if time in joined:
            waiting += ending[time]
            continue
        for buffer in [*waiting, *ending[time]]:
            heap.give(offsets[buffer], whole_lines(buffer.floats))
        waiting.clear()
    return offsets, heap.size


class Heap:
    """Best-fit allocation in a block that grows as needed."""

    def __init__(self) -> None:
        self.size = 0
        self.gaps: list[tuple[int, int]] = []  # (start, end), in order

    def take(self, size: int) -> int:
        fitting = [(end - start, start, end) for start, end in self.gaps if end - start >= size]
        if not fitting:
            start = self.gaps.pop()[0] if self.gaps and self.gaps[-1][1] == self.size else self.size
            self.size = start + size
            return start
        _, start, end = min(fitting)
        index = self.gaps.index((start, end))
        self.gaps[index : index + 1] = [(start + size, end)] if start + size < end else []
        return start

    def give(self, start: int, size: int) -> None:
        end, index = start + size, bisect.bisect(self.gaps, (start, 0))
        if index < len(self.gaps) and self.gaps[index][0] == end:
            end = self.gaps.pop(index)[1]
        if index and self.gaps[index - 1][1] == start:
            index -= 1
            start = self.gaps.pop(index)[0]
        self.gaps.insert(index, (start, end))
