"""Ops that apply a function to each element of a tensor, and those that draw random numbers."""

import math
from typing import ClassVar

from tipe.graph import Shape
from tipe.ops.base import Backward, Op, need, no_backward
from tipe.ops.tape import Buffer, Tape, Value

# The kernel rounds x by adding and subtracting this factor times x's power of two. Each exponent is the number of
# mantissa bits that the narrower type has fewer than float32.
FLOAT16_ROUNDING_FACTOR = 1.5 * 2**13
BFLOAT16_ROUNDING_FACTOR = 1.5 * 2**16
LARGEST_FLOAT16 = 65504
LARGEST_BFLOAT16 = 2.0**128 - 2.0**120


class Activation(Op, abstract=True):
    """An op that applies one function to each element. All subclasses share the kernel "Activation"."""

    def shape(self, x: Shape) -> Shape:
        """Return the output's shape, which is the input's."""
        return x

    def function(self) -> tuple[str, float, float]:
        """Return the name by which the shared activation kernel knows this function, and two numbers that it takes.

        By default these are the op's name, and its `alpha` and `beta`, such as a leaky ReLU's slope. A number that the
        op lacks is 0.
        """
        return self.kind, getattr(self, "alpha", 0), getattr(self, "beta", 0)

    def record(self, tape: Tape, y: Value, x: Value) -> Backward:
        """Record `y = function(x)`, and return the function that records the backward pass.

        One kernel serves every activation, given its name and two parameters, p and q, such as a clip's bounds. Given
        `dy`, it computes the gradient instead. `count` is in SIMD vectors, each of which holds one element of a bundle
        of samples. `by_channel` lets the engine run neighbouring calls a few channels at a time, while those are in the
        cache.
        """
        function, p, q = self.function()
        # A ReLU's derivative follows from its output, which is kept anyway, so its input need not be kept too.
        saved_for_backward = y.data if function == "Relu" else x.data
        common = {"function": function, "p": p, "q": q, "count": tape.bundles * x.size}
        by_channel = tape.by_pixel(x.shape)
        y.data.over = x.data  # in place, if nothing reads x later
        tape.call("Activation", by_channel, x=x.data, y=y.data, **common)

        def backward(dy: Buffer) -> None:
            """Record the gradient of x, which is the output's gradient `dy` times the function's derivative."""
            dx = tape.gradient(x, over=dy)
            tape.call("Activation", by_channel, x=saved_for_backward, dy=dy, y=dx, **common)

        return backward


def backward_through_relu(tape: Tape, y: Value, dy: Buffer) -> Buffer:
    """Record the backward pass of the ReLU that is fused into the output `y`, and return the gradient of its input.

    `dy` is the gradient of `y`. `y.relu` says whether the op that wrote `y` also applied a ReLU to it. If it did not,
    `dy` itself is returned.
    """
    if not y.relu:
        return dy
    dz = tape.buffer(y.size, over=dy)  # may reuse dy's memory
    # Given dy, the kernel writes the gradient. The ReLU's output stands in for its input: both are positive together.
    # `count` is in SIMD vectors, each with one element of a bundle of samples. `by_pixel` lets the engine run the call
    # a few channels at a time.
    tape.call("Activation", tape.by_pixel(y.shape), function="Relu", x=y.data, dy=dy, y=dz, count=tape.bundles * y.size)
    return dz


class Relu(Activation):
    """An op that computes `max(x, 0)`."""


class LeakyRelu(Activation):
    """An op that computes `x if x > 0 else alpha * x`."""

    alpha: float = 0.01


class Clip(Activation):
    """An op that computes `min(max(x, low), high)`. A bound of None does not apply."""

    low: float | None = None
    high: float | None = None

    def function(self) -> tuple[str, float, float]:
        """Return the kernel's name for the function and the two bounds, with an infinity for a missing one."""
        low = -math.inf if self.low is None else self.low
        high = math.inf if self.high is None else self.high
        return "Clip", low, high


class Elu(Activation):
    """An op that computes `x if x > 0 else alpha * (exp(x) - 1)`."""

    alpha: float = 1.0


class Gelu(Activation):
    """An op that multiplies x by the normal distribution function of x or, with `tanh`, by its tanh approximation."""

    tanh: bool = False

    def function(self) -> tuple[str, float, float]:
        """Return the kernel's name for the exact or the approximate GELU, and two unused parameters.

        Every activation gives its kernel a name and two numbers. `self.tanh` chooses the tanh approximation.
        """
        name = "GeluTanh" if self.tanh else "Gelu"
        return name, 0, 0


class HardSigmoid(Activation):
    """An op that computes `clip(alpha * x + beta, 0, 1)`."""

    alpha: float = 1 / 6
    beta: float = 0.5


class HardSwish(Activation):
    """An op that computes `x * clip(x / 6 + 1 / 2, 0, 1)`."""


class Tanh(Activation):
    """An op that computes `tanh(x)`."""


class Sigmoid(Activation):
    """An op that computes `1 / (1 + exp(-x))`."""


class Silu(Activation):
    """An op that computes `x * sigmoid(x)`."""


class Softplus(Activation):
    """An op that computes `log(1 + exp(x))`."""


class Neg(Activation):
    """An op that computes `-x`."""


class Abs(Activation):
    """An op that computes `abs(x)`."""


class Exp(Activation):
    """An op that computes `exp(x)`."""


class Log(Activation):
    """An op that computes the natural logarithm."""


class Sqrt(Activation):
    """An op that computes the square root."""


class Reciprocal(Activation):
    """An op that computes `1 / x`."""


class Erf(Activation):
    """An op that computes the error function."""


class Round(Activation):
    """An op that rounds to the nearest integer, with halves going to the even one. The gradient passes unchanged."""


class Narrow(Activation):
    """An op that rounds to the nearest float16 or, with `brain`, bfloat16. The gradient passes unchanged."""

    brain: bool = False

    def function(self) -> tuple[str, float, float]:
        """Return the activation kernel's name for rounding to 16 bits, the rounding factor, and the largest value.

        The 16-bit type is bfloat16 if `self.brain`, and otherwise float16. The kernel adds and then subtracts a large
        number, the factor times 2 ** (x's exponent), so that float32's own rounding drops the bits that the type lacks.
        """
        if self.brain:
            return "Narrow", BFLOAT16_ROUNDING_FACTOR, LARGEST_BFLOAT16
        return "Narrow", FLOAT16_ROUNDING_FACTOR, LARGEST_FLOAT16


class Quantize(Activation):
    """An op that rounds to the nearest integer from `-zero` to `255 - zero`, where `zero` is the zero point.

    The inference runtime stores the result in a byte. The gradient is that of `Clip` with the same bounds.
    """

    zero: int = 0

    def shape(self, x: Shape) -> Shape:
        """Check that the zero point (the byte that stands for 0) is from 0 to 255, and return the input's shape."""
        need(0 <= self.zero <= 255, f"zero must be a byte, not {self.zero}")
        return x

    def function(self) -> tuple[str, float, float]:
        """Return the activation kernel's name for this function, and the lowest and the highest result.

        The op rounds to the nearest integer, and clips it so that adding the zero point, `self.zero`, gives 0 to 255.
        """
        return "Quantize", -self.zero, 255 - self.zero


class Dropout(Op):
    """An op that zeroes each element with probability `rate`, and scales up the rest.

    It runs only in training. Any other plan leaves it out.
    """

    rate: float = 0.5

    def shape(self, x: Shape) -> Shape:
        """Check the dropout rate, and return the input's shape."""
        need(0 <= self.rate < 1, f"the rate must be at least 0 and below 1, not {self.rate}")
        return x

    def record(self, tape: Tape, y: Value, x: Value) -> Backward:
        """Record `y = dropout(x)`, and return the function that records the backward pass."""
        # The mask is not stored. Both passes generate the same one from these arguments. The clock holds the seed and
        # the training step, and the stream is this node's number, which gives it random numbers of its own.
        mask = {"clock": tape.clock, "stream": tape.stream, "samples": tape.samples, "size": x.size, "rate": self.rate}
        y.data.over = x.data  # in place, if nothing reads x later
        tape.call("Dropout", x=x.data, y=y.data, **mask)

        def backward(dy: Buffer) -> None:
            """Record the gradient of x, which is the output's gradient `dy` under the same mask."""
            tape.call("Dropout", x=dy, y=tape.gradient(x, over=dy), **mask)

        return backward


class Noise(Op):
    """An op that draws new random numbers of the shape `sizes` for each sample, in training and in prediction.

    They are standard normal or, without `normal`, uniform in [0, 1). The op's input only ties it to the batch.
    """

    without_gradient: ClassVar = (0,)

    sizes: tuple[int, ...]
    normal: bool = True

    def shape(self, x: Shape) -> Shape:
        """Return the shape of one sample's numbers, which does not depend on the input."""
        return self.sizes

    def record(self, tape: Tape, y: Value, x: Value) -> Backward:
        """Record the drawing of the numbers, which follow from the seed, the step, the node and the sample."""
        source = {"clock": tape.clock, "stream": tape.stream, "samples": tape.samples}
        tape.call("Noise", y=y.data, size=y.size, is_normal=self.normal, **source)
        return no_backward
