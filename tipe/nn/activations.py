"""Layers without weights that keep their input's shape."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar

from tipe.nn.symbol import Layer, Symbol
from tipe.ops import Op, activation, normalization


class Plain(Layer):
    """A layer whose fields are its op's attributes, in order."""

    _op: ClassVar[Callable[..., Op]]

    def _build(self, x: Symbol, name: str) -> Symbol:
        settings = {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if not field.kw_only}
        if "axis" in settings:
            settings["axis"] = x._axis(settings["axis"], name)
        return x._then(type(self)._op(*settings.values()), name=name)


class ReLU(Plain):
    """max(x, 0)"""

    _op = activation.Relu


class LeakyReLU(Plain):
    """x if x > 0, else slope * x"""

    _op = activation.LeakyRelu
    slope: float = 0.01


class Clip(Plain):
    """Keeps x between `low` and `high`; None is no bound. `Clip(0, 6)` is ReLU6."""

    _op = activation.Clip
    low: float | None = None
    high: float | None = None


class ELU(Plain):
    """x if x > 0, else alpha * (exp(x) - 1)"""

    _op = activation.Elu
    alpha: float = 1.0


class GELU(Plain):
    """The Gaussian error linear unit, or its `tanh` approximation."""

    _op = activation.Gelu
    tanh: bool = False


class SiLU(Plain):
    """x * sigmoid(x)"""

    _op = activation.Silu


class Tanh(Plain):
    """The hyperbolic tangent."""

    _op = activation.Tanh


class Sigmoid(Plain):
    """1 / (1 + exp(-x))"""

    _op = activation.Sigmoid


class HardSigmoid(Plain):
    """alpha * x + beta, clipped to [0, 1]"""

    _op = activation.HardSigmoid
    alpha: float = 1 / 6
    beta: float = 0.5


class HardSwish(Plain):
    """x * HardSigmoid()(x)"""

    _op = activation.HardSwish


class Softmax(Plain):
    """Probabilities along `axis`."""

    _op = normalization.Softmax
    axis: int = 1


class LogSoftmax(Plain):
    """Log-probabilities along `axis`."""

    _op = normalization.LogSoftmax
    axis: int = 1


class L2Normalize(Plain):
    """Scales to unit length along `axis`."""

    _op = normalization.L2Normalize
    axis: int = 1
    eps: float = 1e-12
