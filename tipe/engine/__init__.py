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

import numpy as np
from zlib_ng import zlib_ng

from tipe.engine.plan import Job, Plan
from tipe.graph import Graph
from tipe.ops import shapes_of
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
ENGINES: "weakref.WeakSet[Engine]" = weakref.WeakSet()


def unlock_engines() -> None:
    """Give every engine a new lock, because a forked child lacks the threads that may have held the old ones."""
    for engine in ENGINES:
        engine.lock = threading.RLock()


system.after_fork(unlock_engines)


class Engine:
    """A cache of one graph's plans, which also tracks changes to the graph's weights.

    Attributes:
        graph: The graph that the plans compute.
        shapes: The shape of every tensor, by name, without the batch axis.
        largest: The number of elements in one sample of the largest activation.
        lock: The plans share one arena, so a caller must hold this for as long as it uses one.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.shapes = shapes_of(graph)
        activations = [name for name in self.shapes if name not in graph.tensors]
        self._largest_name = max(activations, key=lambda name: math.prod(self.shapes[name]))
        self.largest = math.prod(self.shapes[self._largest_name])
        self.lock = threading.RLock()
        ENGINES.add(self)
        self._arena = memory.zeros(0)
        self._plans: dict[tuple[Job, int, int], Plan] = {}  # by job, batch size and thread count
        # The plan whose transformed weights are in the arena, and the count of user edits when they were put there.
        self._prepared: tuple[Plan, int] | None = None
        self._checksum: int | None = None
        self._edit_count = 0
        self._update_count = 0
        self._lent_weights: weakref.ref[np.ndarray] | None = None

    def extended(self, graph: Graph) -> "Engine":
        """Return an engine for `graph`, which is a copy of this engine's graph with different last layers.

        If the learned tensors are at the same offsets in both graphs, the new graph takes over this one's weight
        buffer, so that any views of the weights that a user holds stay valid.

        The learned tensors are the parameters and BatchNorm's statistics. A graph keeps them in one flat buffer,
        `values`, and `spans` has each one's slice of it.
        """
        engine = Engine(graph)
        if all(graph.spans.get(name) == self.graph.spans[name] for name in self.graph.learned):
            graph.values = self.graph.values
            engine._lent_weights = self._lent_weights  # so that it notices edits through those views
        return engine

    @functools.cached_property
    def gradients(self) -> np.ndarray:
        """Return the flat gradient buffer, which is allocated on first use.

        It is laid out like the graph's weight buffer: the parameters, and then BatchNorm's statistics, which end at the
        offset `ends["statistic"]`. One more cache line, of `LINE` floats, holds the loss and the other sums that
        data-parallel training adds up across processes.
        """
        return memory.zeros(self.graph.ends["statistic"] + memory.LINE)

    def lend(self) -> np.ndarray:
        """Return the graph's flat weight buffer, as an array that a user may write to.

        The engine watches the weights for edits for as long as this array, or any view of it, is alive.
        """
        weights = self._lent_weights() if self._lent_weights else None
        if weights is None:
            # Going through a memoryview makes this array the base of its views, so that they keep it alive.
            weights = np.asarray(self.graph.values.data)
            self._lent_weights = weakref.ref(weights)
        return weights

    def count_user_edits(self) -> int:
        """Return a count that rises when a user has written to the weights.

        A user can do so only through the array that `lend` hands out, to which `_lent_weights` is a weak reference. A
        write is detected by a checksum of the weights. It is computed on each call while that array is alive, and on
        the first call after its death.
        """
        if self._lent_weights:
            if self._lent_weights() is None:  # the weak reference is dead: the user has dropped every view
                self._lent_weights = None
            checksum = zlib_ng.crc32(self.graph.values.data)
            if checksum != self._checksum:
                self._checksum = checksum
                self._edit_count += 1
        return self._edit_count

    def revision(self) -> tuple[int, int]:
        """Return a value that changes whenever the weights do, whether a user or tipe changed them."""
        return self.count_user_edits(), self._update_count

    def note_update(self) -> None:
        """Record that tipe itself has changed the weights, as an optimiser step does.

        This changes `revision`, so that caches which were built from the old weights are rebuilt.
        """
        self._update_count += 1
        self._checksum = None  # it was that of the old weights

    def prepare(self, plan: Plan) -> Plan:
        """Run a plan's one-off setup stage, unless its results are still valid, and return the plan.

        The setup transforms the weights that the plan does not train, for instance by folding a BatchNorm into them.
        It writes to the arena, the memory that all plans share. It is therefore repeated if another plan has been
        prepared since, or if a user has edited the weights.
        """
        edit_count = self.count_user_edits() if plan.tape.setup else 0  # without setup calls, skip the checksum
        state = (plan, edit_count)
        if state != self._prepared:
            self._prepared = None  # in case the setup is interrupted
            plan.stages["setup"].run()
            self._prepared = state
        return plan

    def draft(self, job: Job, samples: int) -> Plan:
        """Compile a job for a batch of `samples`, into a plan that has no memory yet: it can be measured, not run."""
        # Compiling itself needs memory, for index tables that grow with the largest activation.
        # A smaller batch would not shrink them, so `fitting_batch=0` makes the error suggest none.
        self._require_memory(TABLE_BYTES_PER_ELEMENT * self.largest, job, samples, fitting_batch=0)
        gradients = None if job.live is None else self.gradients  # `live` names the weights to train, if any
        return Plan(self.graph, self.shapes, job, samples, get_num_threads(), gradients)

    def plan(self, job: Job, samples: int) -> Plan:
        """Return the kernel calls for a job on a batch of `samples`, as a plan that is valid until the next call.

        Plans are cached, and all keep their buffers in one block of memory, the arena. If a new plan needs a larger
        arena, the old one is dropped, with all the plans in it.

        Raises:
            LimitError: If the batch does not fit in memory.
        """
        key = (job, samples, get_num_threads())
        if key not in self._plans:
            plan = self._draft_within_memory(job, samples)
            if plan.floats > len(self._arena):
                self._plans.clear()
                self._prepared = None
                self._arena = memory.zeros(0)  # so that the old arena and the new are never both held
                self._arena = memory.zeros(plan.floats)
            if len(self._plans) >= MAX_CACHED_PLANS:
                oldest_key = next(iter(self._plans))
                del self._plans[oldest_key]
            plan.bind(self._arena)
            self._plans[key] = plan
        return self._plans[key]

    def sweep(self, job: Job, rows: range, read: Callable[[slice], list[np.ndarray]]) -> Iterator[tuple[slice, Plan]]:
        """Run a job on many samples, one batch at a time, so that memory does not grow with their number.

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
        plan = None
        with self.lock:
            for start in rows[::batch_size]:
                stop = min(start + batch_size, rows.stop)
                batch = slice(start, stop)
                if plan is None or plan.samples != stop - start:
                    plan = self.prepare(self.plan(job, stop - start))
                plan.run(read(batch), range(start, stop))
                yield batch, plan

    def _draft_within_memory(self, job: Job, samples: int) -> Plan:
        """Return a draft plan for a batch of `samples`, or raise LimitError if the machine lacks the memory to run it.

        A draft is a compiled job that has no memory yet, but knows how many `floats` it needs. The needs of a huge
        batch are first estimated from a small trial batch, so that a hopeless one is never planned.
        """
        # `largest` counts the elements of a sample's largest activation. WIDEST_BUNDLE samples fill any SIMD vector.
        trial_samples = min(samples, TRIAL_BATCH if self.largest < LARGE_SAMPLE else WIDEST_BUNDLE)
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
