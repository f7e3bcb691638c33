"""Predictions, from whichever is faster for their number: the runtime or the training engine."""

import math

import numpy as np

from tipe.engine import Engine, machine
from tipe.engine.plan import Job
from tipe.ops.tape import blocks
from tipe.runtime.session import Reader, Session

# The engine does a bundle of samples in about the time that the runtime takes for this share of them.
BREAK_EVEN = 0.85  # measured: 0.78 to 0.98, from mnist_cnn to ResNet-18
# The runtime's lanes are half idle too in a net as narrow as lenet5, whose activations are all under this size.
NARROW, NARROW_BREAK_EVEN = 2**13, 0.6


class Runner:
    def __init__(self, engine: Engine) -> None:
        self.engine, self.session = engine, Session(engine)

    def suits_runtime(self, count: int) -> bool:
        """Whether so many samples would leave too many of the engine's lanes idle."""
        if count < 2 or self.session.lacks_ops:
            return count == 1 and not self.session.lacks_ops
        lanes = machine.kernels().lanes
        share = NARROW_BREAK_EVEN if self.engine.largest < NARROW else BREAK_EVEN
        return count < share * blocks(count, lanes) * lanes

    def outputs(self, names: tuple[str, ...], count: int, read: Reader) -> list[np.ndarray]:
        """Those tensors, for `count` samples."""
        if self.suits_runtime(count) and (results := self.session.run(names, count, read)):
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
