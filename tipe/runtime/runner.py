"""Predictions, from whichever is faster for their number: the runtime or the training engine."""

import math
from collections.abc import Callable

import numpy as np

from tipe.engine import Engine, machine
from tipe.engine.plan import Job
from tipe.runtime.session import Session

Reader = Callable[[slice], list[np.ndarray]]  # gives some rows of each input, as kernels take them

# The engine does a bundle of samples in about the time that the runtime takes for this share of them.
BREAK_EVEN = 0.7


class Runner:
    def __init__(self, engine: Engine) -> None:
        self.engine, self.session = engine, Session(engine)

    def suits_runtime(self, count: int) -> bool:
        """Whether so many samples would leave too many of the engine's lanes idle."""
        if count < 2 or self.session.lacks_ops:
            return count == 1 and not self.session.lacks_ops
        lanes = machine.kernels().lanes
        return count < BREAK_EVEN * -(-count // lanes) * lanes

    def outputs(self, names: tuple[str, ...], count: int, read: Reader) -> list[np.ndarray]:
        """Those tensors, for `count` samples."""
        if self.suits_runtime(count) and (results := self.session.run(names, read(slice(count)))):
            return results
        read(slice(0))  # which checks the shapes, even of no samples
        results = [np.empty((count, *self.engine.shapes[name]), np.float32) for name in names]
        for rows, plan in self.engine.sweep(Job(names), range(count), read):
            for result, output in zip(results, plan.outputs, strict=True):
                result[rows] = output
        return results

    def first_output(self, count: int, read: Reader) -> np.ndarray:
        """With a flat row for each sample."""
        (output,) = self.outputs(self.engine.graph.outputs[:1], count, read)
        return output.reshape(count, math.prod(output.shape[1:]))
