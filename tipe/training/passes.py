"""`Pass`: one batch, with all that is needed to run it."""

from dataclasses import dataclass

import numpy as np

from tipe.engine import Engine
from tipe.engine.plan import Job, Plan
from tipe.support.native import Clock


@dataclass(frozen=True)
class Pass:
    """One MPI rank's share of a batch, which without MPI is all of it.

    Attributes:
        engine: The engine of the graph to run.
        job: What to compute.
        arrays: The inputs and then any targets, as contiguous float32 or uint8.
        mass: What the summed loss of the whole batch is divided by: its size, or the sum of its class weights.
        clock: The seed, the step and the first sample's place, from which all random numbers follow.
    """

    engine: Engine
    job: Job
    arrays: list[np.ndarray]
    mass: float
    clock: Clock

    @property
    def count(self) -> int:
        """The number of samples."""
        return len(self.arrays[0])

    def plan(self, job: Job) -> Plan:
        """Return a job compiled for these samples, with its setup done and its random numbers seeded."""
        plan = self.engine.prepare(self.engine.plan(job, max(1, self.count)))
        clock = plan.tape.clock
        clock.seed = self.clock.seed
        clock.step = self.clock.step
        clock.first_sample = self.clock.first_sample
        return plan
