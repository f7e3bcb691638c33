"""Ops whose result for one sample depends on the other samples of its batch."""

from typing import ClassVar

from tipe.graph import Shape
from tipe.ops.base import Backward, Op, need
from tipe.ops.linear import Dense
from tipe.ops.tape import Buffer, Tape, Value, Weight


class AcrossBatch(Op, abstract=True):
    """An op that reads the whole batch. Unless a subclass says otherwise, it gives every sample the same result."""

    @property
    def mixes_samples(self) -> bool:
        """Return True."""
        return True

    def shape(self, x: Shape) -> Shape:
        """Return the output's shape, which is the input's."""
        return x


class BatchSum(AcrossBatch):
    """An op that sums each element over the samples or, with `mean`, averages it."""

    mean: bool = False

    def record(self, tape: Tape, y: Value, x: Value) -> Backward:
        """Record the sum, and return the function that records the backward pass, which sums `dy` in the same way."""
        common = {"samples": tape.samples, "size": x.size, "scale": 1 / tape.samples if self.mean else 1}
        tape.call("BatchSum", x=x.data, y=y.data, **common)
        return lambda dy: tape.call("BatchSum", x=dy, y=tape.gradient(x), is_backward=True, **common)


class BatchMax(AcrossBatch):
    """An op that takes each element's largest value over the samples. The first that has it gets the gradient."""

    def record(self, tape: Tape, y: Value, x: Value) -> Backward:
        """Record the maximum, and return the function that records the backward pass."""
        common = {"x": x.data, "samples": tape.samples, "size": x.size}
        tape.call("BatchMax", y=y.data, **common)
        return lambda dy: tape.call("BatchMax", dy=dy, y=tape.gradient(x), **common)


class Pairwise(AcrossBatch):
    """An op that gives the dot product of each sample of a with every sample of b, in a batch of just `samples`.

    It is a dense layer on a, whose weight has a row for each sample of b.
    """

    arity: ClassVar = range(2, 3)

    samples: int

    def shape(self, a: Shape, b: Shape) -> Shape:  # type: ignore[override]
        """Check that the samples of both inputs are vectors of one length, and return the shape of a's products."""
        need(len(a) == 1 and a == b, f"expected vectors of one length, found {a} and {b}")
        return (self.samples,)

    def flops(self, y: Shape, *inputs: Shape) -> int:
        """Return one sample's FLOPs: a multiplication and an addition for each term of each product."""
        return 2 * self.samples * inputs[0][0]

    def record(self, tape: Tape, y: Value, a: Value, b: Value) -> Backward:
        """Record the products, and return the function that records the backward pass."""
        need(tape.samples == self.samples, f"pairwise is made for a batch of {self.samples}, not of {tape.samples}")
        # A weight is plain floats, so b is taken out of the SIMD lanes. The rows of idle lanes follow, and are not
        # read.
        rows = tape.buffer(b.size)
        tape.call("Transpose", x=b.data, y=rows, matrices=tape.bundles, rows=b.size, columns=tape.lanes)
        row_gradients = tape.buffer(b.size) if b.learns else None
        dense_backward = Dense().record(tape, y, a, Weight((self.samples, b.size), rows, row_gradients))

        def backward(dy: Buffer) -> None:
            """Record the dense layer's gradients, and put that of its weight back into the lanes, as b's."""
            if row_gradients:  # idle lanes must get zeros
                tape.call("Fill", y=row_gradients, images=tape.bundles, channels=1, size=b.size)
            dense_backward(dy)
            if row_gradients:
                tape.add_shares()
                sizes = {"matrices": tape.bundles, "rows": tape.lanes, "columns": b.size}
                tape.call("Transpose", x=row_gradients, y=tape.gradient(b), **sizes)

        return backward
