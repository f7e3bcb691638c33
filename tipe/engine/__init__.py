"""Compiles a graph into plans, and runs them. This is internal: `tipe.Model` and `tipe.Trainer` are its interface.

Terms used throughout this package:

- A *job* says what to compute: which outputs, which loss and which gradients.
- A *plan* is a job compiled for one batch size, as a fixed list of kernel calls.
- The *arena* is the one block of memory that holds all of a plan's buffers.
- A *lane* is one element of a SIMD vector. The engine puts a different sample in each lane.
- A *bundle* is the samples that share a vector: 4, 8 or 16, depending on the instruction set.
"""

import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tipe.engine.plan import Job, Plan
from tipe.graph import Graph
from tipe.ops import op_of, shapes_of
from tipe.support import memory, system
from tipe.support.chunks import ceil_div
from tipe.support.memory import FLOAT_BYTES
from tipe.support.threads import get_num_threads

MAX_CACHED_PLANS = 8  # training and validation, each with a full and a last batch, and room to spare
SWEEP_BATCH = 64  # samples that `sweep` runs at a time: enough to share among threads, few enough to stay in the cache
LARGE_SAMPLE = 2**19  # elements in an activation from which one bundle is enough work, and more only take memory
WIDEST_BUNDLE = 16  # samples in a bundle, on the widest instruction set
TABLE_BYTES_PER_ELEMENT = 80  # planning builds index tables, of about ten numbers for each element of a sample
TRIAL_BATCH = 256  # the memory of a larger batch is estimated from this one, before it is planned
TRIAL_MARGIN = 4  # a batch is still planned in full if that estimate is under this many times the free memory
SUGGESTED_MEMORY_SHARE = 0.8  # of the free memory, which the batch size suggested in an error would fill
TRAINING_WEIGHT_COPIES = 4  # the weights, their gradients and the optimiser's two moments
PLAN_CACHES: "weakref.WeakSet[PlanCache]" = weakref.WeakSet()


def unlock_plan_caches() -> None:
    """Give every cache a new lock, because a forked child lacks the threads that may have held the old ones."""
    for cache in PLAN_CACHES:
        cache.lock = threading.RLock()


system.after_fork(unlock_plan_caches)


class Prepared(NamedTuple):
    """The `plan` whose transformed weights are in the arena, and the counts of their changes until then."""

    plan: Plan
    user_edits: int
    updates: int


class PlanCache:
    """Some plans and the one arena that they all run in, with the buffer that they write gradients to.

    An engine has a cache of its own, but the engines of one objective, one for each shape of batch, share theirs.

    Attributes:
        layout: The graph whose `spans` say where each weight's gradient goes.
        lock: A caller must hold this for as long as it uses a plan.
    """

    def __init__(self, layout: Graph) -> None:
        """Start without any plan or memory."""
        self.layout = layout
        self.lock = threading.RLock()
        self.arena = memory.zeros(0)
        self.plans: dict[tuple[Graph, Job, int, int], Plan] = {}  # the last two are the batch size and the threads
        self.prepared: Prepared | None = None
        PLAN_CACHES.add(self)

    @functools.cached_property
    def gradients(self) -> np.ndarray:
        """Return the flat gradient buffer, which is allocated on first use.

        It has the parameters' gradients, and then BatchNorm's batch statistics, which end at the offset
        `ends["statistic"]`. One more cache line, of `LINE` floats, holds the loss and the other sums that data-parallel
        training adds up across processes.
        """
        return memory.zeros(self.layout.ends["statistic"] + memory.LINE)

    def add(self, key: tuple[Graph, Job, int, int], plan: Plan) -> None:
        """Give a plan its memory, and keep it. If it needs a larger arena, the old one goes, with all its plans."""
        if plan.floats > len(self.arena):
            self.plans.clear()
            self.prepared = None
            self.arena = memory.zeros(0)  # so that the old arena and the new are never both held
            self.arena = memory.zeros(plan.floats)
        if len(self.plans) >= MAX_CACHED_PLANS:
            oldest_key = next(iter(self.plans))
            del self.plans[oldest_key]
        plan.bind(self.arena)
        self.plans[key] = plan


class Engine:
    """The compiler of one graph's plans.

    Attributes:
        graph: The graph that the plans compute.
        cache: The plans, and their memory.
        shapes: The shape of every tensor, by name, without the batch axis.
        largest: The number of elements in one sample of the largest activation.
        batch_wide_layers: The names of the layers whose result for a sample depends on the rest of its batch.
    """

    def __init__(self, graph: Graph, cache: PlanCache | None = None) -> None:
        """Check the graph's shapes. Its plans go into `cache`, or else into a new one."""
        self.graph = graph
        self.cache = cache or PlanCache(graph)
        self.shapes = shapes_of(graph)
        activations = [name for name in self.shapes if name not in graph.tensors]
        self._largest_name = max(activations, key=lambda name: math.prod(self.shapes[name]))
        self.largest = math.prod(self.shapes[self._largest_name])
        self.batch_wide_layers = [node.name for node in graph.nodes if op_of(node).mixes_samples]

    @property
    def lock(self) -> threading.RLock:
        """The plans share one arena, so a caller must hold this lock for as long as it uses one."""
        return self.cache.lock

    def prepare(self, plan: Plan) -> Plan:
        """Run a plan's one-off setup stage, unless its results are still valid, and return the plan.

        The setup transforms the weights that the plan does not train, for instance by folding a BatchNorm into them.
        It writes to the arena, the memory that all plans share. It is therefore repeated if another plan has been
        prepared since, or if the weights have changed.
        """
        user_edits = self.graph.count_user_edits() if plan.tape.setup else 0  # without setup calls, skip the checksum
        state = Prepared(plan, user_edits, self.graph.count_updates())
        if state != self.cache.prepared:
            self.cache.prepared = None  # in case the setup is interrupted
            plan.stages["setup"].run()
            self.cache.prepared = state
        return plan

    def keep_prepared(self) -> None:
        """Take the last setup as still valid, after an update of only the weights that its plan trains."""
        if self.cache.prepared:
            self.cache.prepared = self.cache.prepared._replace(updates=self.graph.count_updates())

    def draft(self, job: Job, samples: int) -> Plan:
        """Compile a job for a batch of `samples`, into a plan that has no memory yet: it can be measured, not run."""
        # Compiling itself needs memory, for index tables that grow with the largest activation.
        # A smaller batch would not shrink them, so `fitting_batch=0` makes the error suggest none.
        self._require_memory(TABLE_BYTES_PER_ELEMENT * self.largest, job, samples, fitting_batch=0)
        # `live` names the weights to train, if any.
        gradients = {name: self.cache.layout.padded(name, self.cache.gradients) for name in job.live or ()}
        return Plan(self.graph, self.shapes, job, samples, get_num_threads(), gradients)

    def plan(self, job: Job, samples: int) -> Plan:
        """Return the kernel calls for a job on a batch of `samples`, as a plan that is valid until the next call.

        Raises:
            LimitError: If the batch does not fit in memory.
        """
        key = (self.graph, job, samples, get_num_threads())
        if key not in self.cache.plans:
            self.cache.add(key, self._draft_within_memory(job, samples))
        return self.cache.plans[key]

    def sweep(self, job: Job, rows: range, read: Callable[[slice], list[np.ndarray]]) -> Iterator[tuple[slice, Plan]]:
        """Run a job on many samples, one batch at a time, so that memory does not grow with their number.

        A graph with a layer that reads the whole batch gets all the samples at once.

        Args:
            job: What to compute.
            rows: The indices of the samples.
            read: A function that returns the inputs, and then any targets, for a slice of those indices.

        Yields:
            Each batch's slice, and the plan that holds its results until the next batch is run.
        """
        # `largest` counts the elements in one sample's largest activation. Large samples get a batch that just fills
        # the widest SIMD vector, which holds one value from each of WIDEST_BUNDLE samples.
        batch_size = SWEEP_BATCH if self.largest < LARGE_SAMPLE else WIDEST_BUNDLE
        if self.batch_wide_layers:
            batch_size = max(1, len(rows))
        plan = None
        with self.lock:
            for start in rows[::batch_size]:
                stop = min(start + batch_size, rows.stop)
                batch = slice(start, stop)
                if plan is None or plan.samples != stop - start:
                    plan = self.prepare(self.plan(job, stop - start))
                plan.tape.clock.first_sample = start  # so that each sample gets noise of its own
                plan.run(read(batch), range(start, stop))
                yield batch, plan

    def _draft_within_memory(self, job: Job, samples: int) -> Plan:
        """Return a draft plan for a batch of `samples`, or raise LimitError if the machine lacks the memory to run it.

        A draft is a compiled job that has no memory yet, but knows how many `floats` it needs. The needs of a huge
        batch are first estimated from a small trial batch, so that a hopeless one is never planned.
        """
        # `largest` counts the elements of a sample's largest activation. WIDEST_BUNDLE samples fill any SIMD vector.
        trial_samples = min(samples, TRIAL_BATCH if self.largest < LARGE_SAMPLE else WIDEST_BUNDLE)
        if self.batch_wide_layers:  # these may be made for one batch size
            trial_samples = samples
        plan = self.draft(job, trial_samples)
        free_bytes = memory.capacity() - self._weight_bytes(job)
        if trial_samples < samples:
            estimated_bytes = FLOAT_BYTES * plan.floats * (samples / trial_samples)
            if estimated_bytes < TRIAL_MARGIN * free_bytes:  # the margin is over 1, as the estimate may be too high
                plan = self.draft(job, samples)

        # Memory grows by the bundle, which is the `lanes` samples that share a SIMD vector.
        lanes = plan.tape.lanes
        bytes_per_bundle = FLOAT_BYTES * plan.floats / plan.tape.bundles
        needed_bytes = int(bytes_per_bundle * ceil_div(samples, lanes))
        fitting_batch = int(SUGGESTED_MEMORY_SHARE * free_bytes / bytes_per_bundle) * lanes
        self._require_memory(needed_bytes, job, samples, fitting_batch)
        return plan

    def _weight_bytes(self, job: Job) -> int:
        """Return the bytes that the weights take, with their gradients and optimiser state if the job trains."""
        copies = 1 if job.live is None else TRAINING_WEIGHT_COPIES  # `live` names the weights to train, if any
        return copies * self.graph.nbytes

    def _require_memory(self, needed_bytes: int, job: Job, samples: int, fitting_batch: int) -> None:
        """Raise LimitError if `needed_bytes` do not fit in memory beside the weights.

        The message names the largest tensor, and suggests the batch size `fitting_batch` if that is positive.
        """
        total_bytes = needed_bytes + self._weight_bytes(job)
        if total_bytes <= memory.capacity():
            return
        largest = f"the largest tensor is {self._largest_name!r}, of shape {self.shapes[self._largest_name]}"
        if fitting_batch > 0:
            advice = f"a batch size of {fitting_batch} would fit"
        else:
            advice = "no batch size fits: shrink the input"
        memory.require(total_bytes, f"a batch of {samples}", f"; {largest}; {advice}")
