"""Turns a graph into plans and runs them. Internal: `tipe.Model` and `tipe.Trainer` are its interface."""

import functools
import math
import threading

import numpy as np

from tipe.engine import machine
from tipe.engine.plan import Job, Plan
from tipe.graph import Graph
from tipe.ops import shapes_of
from tipe.support import memory

KEPT_PLANS = 8


class Engine:
    """One graph's plans. They share one arena, so a caller holds `lock` for as long as it uses one."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.shapes = shapes_of(graph)
        self._widest = max((n for n in self.shapes if n not in graph.tensors), key=lambda n: math.prod(self.shapes[n]))
        self.largest = math.prod(self.shapes[self._widest])  # elements in one sample of any activation
        self.lock = threading.RLock()
        self._arena = memory.zeros(0)
        self._plans: dict[tuple[Job, int, int], Plan] = {}

    @functools.cached_property
    def gradients(self) -> np.ndarray:
        """Laid out like the graph's parameters and statistics, with one more line for the trainer's totals."""
        return memory.zeros(self.graph.ends["statistic"] + memory.LINE)

    def draft(self, job: Job, samples: int) -> Plan:
        """A plan that has no memory yet."""
        # Planning itself builds index tables, some ten numbers for each element of a sample.
        self._require(80 * self.largest, job, samples, fits=0)
        gradients = None if job.live is None else self.gradients
        return Plan(self.graph, self.shapes, job, samples, machine.get_num_threads(), gradients)

    def plan(self, job: Job, samples: int) -> Plan:
        """A plan that is ready to run, until the next is asked for."""
        key = (job, samples, machine.get_num_threads())
        if key not in self._plans:
            plan = self._fitting(job, samples)
            if plan.floats > len(self._arena):
                self._plans.clear()
                self._arena = memory.zeros(0)  # so that the old and the new are never both held
                self._arena = memory.zeros(plan.floats)
            if len(self._plans) >= KEPT_PLANS:
                del self._plans[next(iter(self._plans))]
            plan.bind(self._arena)
            self._plans[key] = plan
        return self._plans[key]

    def _fitting(self, job: Job, samples: int) -> Plan:
        """A draft, if the machine has the memory. A huge batch is judged from a small one, before it is planned."""
        trial = min(samples, 256 if self.largest < 2**20 else memory.LINE)
        plan = self.draft(job, trial)
        room = memory.capacity() - self._weight_bytes(job)
        if trial < samples and plan.floats * (samples / trial) < room:  # within four times of fitting
            plan = self.draft(job, samples)
        lanes = plan.tape.lanes
        per_group = 4 * plan.floats / plan.tape.groups
        self._require(int(per_group * -(-samples // lanes)), job, samples, fits=int(0.8 * room / per_group) * lanes)
        return plan

    def _weight_bytes(self, job: Job) -> int:
        return self.graph.values.nbytes * (1 if job.live is None else 4)  # with gradients and two moments

    def _require(self, size: int, job: Job, samples: int, fits: int) -> None:
        total = size + self._weight_bytes(job)
        if total > memory.capacity():
            largest = f"; the largest tensor is {self._widest!r}, of shape {self.shapes[self._widest]}"
            advice = f"a batch size of {fits} would fit" if fits > 0 else "no batch size fits: shrink the input"
            memory.require(total, f"a batch of {samples}", f"{largest}; {advice}")
