"""Turns a graph into plans and runs them. Internal: `tipe.Model` and `tipe.Trainer` are its interface."""

import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterator

import numpy as np
from zlib_ng import zlib_ng

from tipe.engine.plan import Job, Plan
from tipe.graph import Graph
from tipe.ops import shapes_of
from tipe.support import memory, system
from tipe.support.chunks import ceil_div
from tipe.support.threads import get_num_threads

KEPT_PLANS = 8  # training and validation, each with a full and a last batch, and room to spare
CHUNK = 64  # samples that `sweep` runs at a time: enough to share among threads, few enough to stay in the cache
LARGE_SAMPLE = 2**19  # elements in an activation from which one bundle is work enough, and more only take memory
WIDEST_BUNDLE = 16  # samples
TABLE_BYTES = 80  # planning builds index tables, of some ten numbers for each element of a sample
TRIAL_BATCH = 256  # a larger one is judged from this, before it is planned
TRIAL_MARGIN = 4  # times too large that it may seem, and still be planned in full
ENGINES: "weakref.WeakSet[Engine]" = weakref.WeakSet()


def unlock_engines() -> None:
    """A forked child has none of the threads that held these locks."""
    for engine in ENGINES:
        engine.lock = threading.RLock()


system.after_fork(unlock_engines)


class Engine:
    """One graph's plans. They share one arena, so a caller holds `lock` for as long as it uses one."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.shapes = shapes_of(graph)
        self._widest = max((n for n in self.shapes if n not in graph.tensors), key=lambda n: math.prod(self.shapes[n]))
        self.largest = math.prod(self.shapes[self._widest])  # elements in one sample of any activation
        self.lock = threading.RLock()
        ENGINES.add(self)
        self._arena = memory.zeros(0)
        self._plans: dict[tuple[Job, int, int], Plan] = {}
        self._prepared: tuple[Plan, int] | None = None  # whose fixed weights are in the arena, after how many edits
        self._checksum: int | None = None
        self._edits = self.updates = 0
        self._loan: weakref.ref[np.ndarray] | None = None

    def extended(self, graph: Graph) -> "Engine":
        """An engine for a copy of the graph with other last layers. Views of the weights stay live."""
        engine = Engine(graph)
        if all(graph.spans.get(name) == self.graph.spans[name] for name in self.graph.learned):
            graph.values, engine._loan = self.graph.values, self._loan
        return engine

    @functools.cached_property
    def gradients(self) -> np.ndarray:
        """Laid out like the graph's parameters and statistics, with one more line for the trainer's totals."""
        return memory.zeros(self.graph.ends["statistic"] + memory.LINE)

    def lend(self) -> np.ndarray:
        """The graph's values, for a user who may write to them for as long as any view of this array lives."""
        loan = self._loan() if self._loan else None
        if loan is None:
            loan = np.asarray(self.graph.values.data)  # through a buffer, so that its views keep it alive
            self._loan = weakref.ref(loan)
        return loan

    def edits(self) -> int:
        """A count that rises when a user has written to the weights. Only lent ones need to be looked at."""
        if self._loan:
            self._loan = self._loan if self._loan() is not None else None
            if (checksum := zlib_ng.crc32(self.graph.values.data)) != self._checksum:
                self._checksum, self._edits = checksum, self._edits + 1
        return self._edits

    def revision(self) -> tuple[int, int]:
        """Changes when the weights have, in any way."""
        return self.edits(), self.updates

    def note_update(self) -> None:
        self.updates, self._checksum = self.updates + 1, None

    def prepare(self, plan: Plan) -> Plan:
        """Fold and transform the plan's fixed weights, unless the arena still holds them as they are."""
        state = (plan, self.edits() if plan.tape.setup else 0)
        if state != self._prepared:
            self._prepared = None
            plan.stages["setup"].run()
            self._prepared = state
        return plan

    def draft(self, job: Job, samples: int) -> Plan:
        """A plan that has no memory yet."""
        self._require(TABLE_BYTES * self.largest, job, samples, fits=0)
        gradients = None if job.live is None else self.gradients
        return Plan(self.graph, self.shapes, job, samples, get_num_threads(), gradients)

    def plan(self, job: Job, samples: int) -> Plan:
        """A plan that is ready to run, until the next is asked for."""
        key = (job, samples, get_num_threads())
        if key not in self._plans:
            plan = self._fitting(job, samples)
            if plan.floats > len(self._arena):
                self._plans.clear()
                self._prepared = None
                self._arena = memory.zeros(0)  # so that the old and the new are never both held
                self._arena = memory.zeros(plan.floats)
            if len(self._plans) >= KEPT_PLANS:
                del self._plans[next(iter(self._plans))]
            plan.bind(self._arena)
            self._plans[key] = plan
        return self._plans[key]

    def sweep(self, job: Job, rows: range, read: Callable[[slice], list[np.ndarray]]) -> Iterator[tuple[slice, Plan]]:
        """Run the samples in `rows` a chunk at a time, in memory that does not grow with them."""
        size, plan = CHUNK if self.largest < LARGE_SAMPLE else WIDEST_BUNDLE, None
        with self.lock:
            for start in rows[::size]:
                chunk = slice(start, min(start + size, rows.stop))
                if plan is None or plan.samples != chunk.stop - start:
                    plan = self.prepare(self.plan(job, chunk.stop - start))
                plan.run(read(chunk), range(start, chunk.stop))
                yield chunk, plan

    def _fitting(self, job: Job, samples: int) -> Plan:
        """A draft, if the machine has the memory. A huge batch is judged from a small one, before it is planned."""
        trial = min(samples, TRIAL_BATCH if self.largest < LARGE_SAMPLE else WIDEST_BUNDLE)
        plan = self.draft(job, trial)
        room = memory.capacity() - self._weight_bytes(job)
        if trial < samples and 4 * plan.floats * (samples / trial) < TRIAL_MARGIN * room:
            plan = self.draft(job, samples)
        lanes = plan.tape.lanes
        per_bundle = 4 * plan.floats / plan.tape.bundles
        self._require(
            int(per_bundle * ceil_div(samples, lanes)), job, samples, fits=int(0.8 * room / per_bundle) * lanes
        )
        return plan

    def _weight_bytes(self, job: Job) -> int:
        return self.graph.nbytes * (1 if job.live is None else 4)  # with gradients and two moments

    def _require(self, size: int, job: Job, samples: int, fits: int) -> None:
        total = size + self._weight_bytes(job)
        if total > memory.capacity():
            largest = f"; the largest tensor is {self._widest!r}, of shape {self.shapes[self._widest]}"
            advice = f"a batch size of {fits} would fit" if fits > 0 else "no batch size fits: shrink the input"
            memory.require(total, f"a batch of {samples}", f"{largest}; {advice}")
