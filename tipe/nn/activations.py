"""Layers without weights that keep their input's shape."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar

from tipe.nn.symbol import Layer, Symbol
from tipe.ops import Op, activation, normalization


class Plain(Layer):
    """A layer whose fields are its op's attributes, in order."""

    _op: ClassVar[Callable[..., Op]]

    def __init_subclass__(cls, op: Callable[..., Op] | None = None) -> None:
        super().__init_subclass__()
        cls._op = op or cls._op

    def build(self, x: Symbol, name: str) -> Symbol:
        settings = {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if not field.kw_only}
        if "axis" in settings:
            settings["axis"] = x.axis(settings["axis"], name)
        return x.then(type(self)._op(*settings.values()), name=name)


class ReLU(Plain, op=activation.Relu):
    """max(x, 0)"""


class LeakyReLU(Plain, op=activation.LeakyRelu):
    """x if x > 0, else slope * x"""

    slope: float = 0.01


class Clip(Plain, op=activation.Clip):
    """Keeps x between `low` and `high`; None is no bound. `Clip(0, 6)` is ReLU6."""

    low: float | None = None
    high: float | None = None


class ELU(Plain, op=activation.Elu):
    """x if x > 0, else alpha * (exp(x) - 1)"""

    alpha: float = 1.0


class GELU(Plain, op=activation.Gelu):
    """The Gaussian error linear unit, or its `tanh` approximation."""

    tanh: bool = False


class SiLU(Plain, op=activation.Silu):
    """x * sigmoid(x)"""


class Tanh(Plain, op=activation.Tanh):
    """The hyperbolic tangent."""


class Sigmoid(Plain, op=activation.Sigmoid):
    """1 / (1 + exp(-x))"""


class HardSigmoid(Plain, op=activation.HardSigmoid):
    """alpha * x + beta, clipped to [0, 1]"""

    alpha: float = 1 / 6
    beta: float = 0.5


class HardSwish(Plain, op=activation.HardSwish):
    """x * HardSigmoid()(x)"""


class Softmax(Plain, op=normalization.Softmax):
    """Probabilities along `axis`."""

    axis: int = 1


class LogSoftmax(Plain, op=normalization.LogSoftmax):
    """Log-probabilities along `axis`."""

    axis: int = 1


class L2Normalize(Plain, op=normalization.L2Normalize):
    """Scales to unit length along `axis`."""

    axis: int = 1
    eps: float = 1e-12
