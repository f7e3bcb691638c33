"""Functions of one element, and dropout."""

from tipe.graph import Shape
from tipe.ops.base import Backward, Op, need
from tipe.ops.tape import Buffer, Tape, Value

INFINITY = float("inf")


class Activation(Op, abstract=True):
    def shape(self, x: Shape) -> Shape:
        return x

    def function(self) -> tuple[str, float, float]:
        """The kernel's name for it, and its two settings."""
        return self.kind, getattr(self, "alpha", 0), getattr(self, "beta", 0)

    def record(self, tape: Tape, y: Value, x: Value) -> Backward:
        function, p, q = self.function()
        # A ReLU's output tells its slope as well as its input does, and is kept anyway.
        kept = y.data if function == "Relu" else x.data
        common = {"function": function, "p": p, "q": q, "count": tape.bundles * x.size}
        y.data.over = x.data
        tape.call("Activation", by := tape.by_pixel(x.shape), x=x.data, y=y.data, **common)
        return lambda dy: tape.call("Activation", by, x=kept, dy=dy, y=tape.gradient(x, over=dy), **common)


def undo_relu(tape: Tape, y: Value, dy: Buffer) -> Buffer:
    """The gradient below the ReLU that is fused into `y`, if there is one."""
    if not y.relu:
        return dy
    dz = tape.buffer(y.size, over=dy)
    tape.call("Activation", tape.by_pixel(y.shape), function="Relu", x=y.data, dy=dy, y=dz, count=tape.bundles * y.size)
    return dz


class Relu(Activation):
    """max(x, 0)"""


class LeakyRelu(Activation):
    """x if x > 0, else alpha * x"""

    alpha: float = 0.01


class Clip(Activation):
    """min(max(x, low), high), where None is no bound."""

    low: float | None = None
    high: float | None = None

    def function(self) -> tuple[str, float, float]:
        return "Clip", -INFINITY if self.low is None else self.low, INFINITY if self.high is None else self.high


class Elu(Activation):
    """x if x > 0, else alpha * (exp(x) - 1)"""

    alpha: float = 1.0


class Gelu(Activation):
    """x times the normal distribution function of x, or its `tanh` approximation."""

    tanh: bool = False

    def function(self) -> tuple[str, float, float]:
        return "GeluTanh" if self.tanh else "Gelu", 0, 0


class HardSigmoid(Activation):
    """alpha * x + beta, clipped to [0, 1]"""

    alpha: float = 1 / 6
    beta: float = 0.5


class HardSwish(Activation):
    """x times x / 6 + 1 / 2 clipped to [0, 1]"""


class Tanh(Activation):
    """tanh(x)"""


class Sigmoid(Activation):
    """1 / (1 + exp(-x))"""


class Silu(Activation):
    """x * sigmoid(x)"""


class Softplus(Activation):
    """log(1 + exp(x))"""


class Neg(Activation):
    """-x"""


class Abs(Activation):
    """|x|"""


class Exp(Activation):
    """exp(x)"""


class Log(Activation):
    """The natural logarithm."""


class Sqrt(Activation):
    """The square root."""


class Reciprocal(Activation):
    """1 / x"""


class Erf(Activation):
    """The error function."""


class Round(Activation):
    """The nearest whole number, halves going to the even one. The gradient passes straight through."""


class Narrow(Activation):
    """The nearest float16 or, with `brain`, bfloat16. The gradient passes straight through."""

    brain: bool = False

    def function(self) -> tuple[str, float, float]:
        return ("Narrow", 1.5 * 2**16, 2.0**128 - 2.0**120) if self.brain else ("Narrow", 1.5 * 2**13, 65504)


class Quantize(Activation):
    """The nearest whole number from -zero to 255 - zero, which the runtime stores in a byte. It has Clip's gradient."""

    zero: int = 0

    def shape(self, x: Shape) -> Shape:
        need(0 <= self.zero <= 255, f"zero must be a byte, not {self.zero}")
        return x

    def function(self) -> tuple[str, float, float]:
        return "Quantize", -self.zero, 255 - self.zero


class Dropout(Op):
    """While training, zeroes elements at `rate` and scales up the rest. The planner drops it otherwise."""

    rate: float = 0.5

    def shape(self, x: Shape) -> Shape:
        need(0 <= self.rate < 1, f"the rate must be at least 0 and below 1, not {self.rate}")
        return x

    def record(self, tape: Tape, y: Value, x: Value) -> Backward:
        mask = {"clock": tape.clock, "stream": tape.stream, "samples": tape.samples, "size": x.size, "rate": self.rate}
        y.data.over = x.data
        tape.call("Dropout", x=x.data, y=y.data, **mask)
        return lambda dy: tape.call("Dropout", x=dy, y=tape.gradient(x, over=dy), **mask)
