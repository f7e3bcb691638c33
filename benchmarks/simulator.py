"""Times each kernel's items on one core, and replays a step on any number of cores, as the pool would share it out.

Other programs only ever add to a time, so each is the least of several.
"""

import heapq
import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from unittest import mock

import numpy as np

from tipe import _pool
from tipe.engine import machine
from tipe.engine.plan import Stage
from tipe.ops.tape import Buffer, Call
from tipe.support import memory
from tipe.support.chunks import ceil_div
from tipe.support.threads import set_num_threads

SPLIT_WORDS = 6  # for each core: the most that a kernel is timed in


@dataclass
class Timed:
    """A kernel. `cuts` bound the parts of its items, and `rounds` has their seconds."""

    name: tuple[str, str]  # its kind, with all that could be chained as one; and its layer and pass
    grain: int
    cuts: np.ndarray
    places: dict[int, int]  # its arrays' bytes, by address
    rounds: list[np.ndarray] = field(default_factory=list)

    def replay(self, speeds: Sequence[float], hand_over: float) -> float:
        """Its seconds on cores of those speeds. A hand-over costs as much again for each doubling of the threads."""
        items, ends = int(self.cuts[-1]), np.append(0, np.min(self.rounds, axis=0).cumsum())
        if (crew := min(len(speeds), ceil_div(items, self.grain))) <= 1:
            return ends[-1]
        stretches = [range(items * i // crew, items * (i + 1) // crew) for i in range(crew)]
        clocks, now = [(0.0, me) for me in range(crew)], 0.0
        while clocks:
            now, me = heapq.heappop(clocks)
            owner = next((i % crew for i in range(me, me + crew) if stretches[i % crew]), None)
            if owner is not None:
                left = stretches[owner]
                count = max(len(left) // _pool.claim, self.grain)
                taken, stretches[owner] = (
                    (left[:count], left[count:]) if owner == me else (left[-count:], left[:-count])
                )
                start, end = np.interp([taken.start, taken.stop], self.cuts, ends)
                heapq.heappush(clocks, (now + (end - start) / speeds[me], me))
        return now + hand_over * math.log2(crew)


def places(stage: Stage, calls: list[Call]) -> dict[int, int]:
    values = [stage.views[v] if isinstance(v, Buffer) else v for call in calls for v in call.arguments.values()]
    arrays = [v for v in values if isinstance(v, np.ndarray) and v.dtype == np.float32]
    most = (min if calls[0].kernel.__name__ == "Copy" else max)(v.nbytes for v in arrays)  # it touches only one part
    return {v.ctypes.data: min(v.nbytes, most) for v in arrays}


class Trace:
    """The kernels of a step that is planned for so many `threads`."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.stages: dict[Stage, tuple[list[Timed], _pool.Program]] = {}

    def record(self, step: Callable[[], object]) -> None:
        set_num_threads(self.threads)
        with mock.patch.object(Stage, "run", lambda stage: self.run(stage)):
            step()

    def run(self, stage: Stage) -> None:
        if stage not in self.stages:
            kernels, parts = [], []
            for kernel, calls in zip(stage.program.kernels, stage.groups, strict=True):
                count = max(1, min(kernel.items // kernel.grain, SPLIT_WORDS * self.threads))
                cuts = kernel.items * np.arange(count + 1) // count
                name = "Chain" if calls[0].channels else type(kernel).__name__, " ".join(calls[0].label)
                kernels.append(Timed(name, kernel.grain, cuts, places(stage, calls)))
                parts += [_pool.ItemRange(kernel, *pair) for pair in itertools.pairwise(cuts)]
            self.stages[stage] = kernels, _pool.Program(parts)
        kernels, program = self.stages[stage]
        machine.run(program, 1, seconds := np.zeros(len(program.kernels)))
        for kernel in kernels:
            own, seconds = np.split(seconds, [len(kernel.cuts) - 1])
            kernel.rounds.append(own)

    @property
    def kernels(self) -> list[Timed]:
        """Those of every step, which the first step's setting up is not."""
        return [kernel for kernels, _ in self.stages.values() for kernel in kernels if len(kernel.rounds) > 1]


@dataclass
class Processor:
    hand_over: float  # seconds, between two threads
    bandwidth: float  # bytes a second, for all the cores together
    cache: float  # bytes that they share

    def traffic(self, kernels: list[Timed]) -> Iterator[int]:
        """Each kernel's bytes to or from memory: its arrays that are no longer among those used last."""
        cached: dict[int, int] = {}
        for kernel in kernels:
            yield sum(size for place, size in kernel.places.items() if cached.pop(place, 0) < size)
            cached |= kernel.places
            while sum(cached.values()) > self.cache:
                del cached[next(iter(cached))]

    def seconds(self, trace: Trace, speeds: Sequence[float]) -> dict[tuple[str, str], float]:
        """By name. No kernel is faster than its traffic."""
        kernels, found = trace.kernels, dict[tuple[str, str], float]()
        for kernel, size in zip(kernels, list(self.traffic(kernels * 2))[len(kernels) :], strict=True):
            seconds = max(kernel.replay(speeds, self.hand_over), size / self.bandwidth)
            found[kernel.name] = found.get(kernel.name, 0) + seconds
        return found


def hand_over(count: int = 256, times: int = 200) -> float:
    """What a kernel of two short items takes on two threads, beyond half its time on one."""
    kernels = machine.kernels()
    x, y = (memory.zeros(2 * count * kernels.lanes) for _ in range(2))
    program = _pool.Program([kernels.Chain([(kernels.Activation("Exp", x, y, 2 * count), 2, count)], 1)] * times)

    def median(threads: int) -> float:
        runs = [np.zeros(times) for _ in range(50)]
        for seconds in runs:
            machine.run(program, threads, seconds)
        return float(np.median(runs))

    return statistics.median(median(2) - median(1) / 2 for _ in range(5))
