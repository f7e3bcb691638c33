"""Activation functions, and other layers that have no weights and keep their input's shape."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar

from tipe.nn.layer import Layer
from tipe.nn.symbol import Symbol
from tipe.ops import Op, activation, normalization


class OpLayer(Layer):
    """The base of layers that are a single op without weights.

    A subclass names its op with the class keyword `op=`, and declares the op's attributes as fields, in the op's order.
    """

    _op: ClassVar[Callable[..., Op]]

    def __init_subclass__(cls, op: Callable[..., Op] | None = None) -> None:
        """Store the op that `build` will add, as in `class ReLU(OpLayer, op=Relu)`, or else keep the parent's."""
        super().__init_subclass__()
        cls._op = op or cls._op

    def build(self, x: Symbol, name: str) -> Symbol:
        """Add the op to the graph, with this layer's fields as its attributes, and return its output."""
        positional_fields = [field.name for field in dataclasses.fields(self) if not field.kw_only]  # all but `name`
        attributes = {field: getattr(self, field) for field in positional_fields}
        if "axis" in attributes:
            attributes["axis"] = x.axis(attributes["axis"], name)  # an op's axes do not count the batch
        # `_op` is the op class that the subclass named. The layer declares its fields in that op's order.
        op = type(self)._op(*attributes.values())
        return x.then(op, name=name)


class ReLU(OpLayer, op=activation.Relu):
    """The rectified linear unit computes `y = max(x, 0)`.

    It acts on each element, and keeps the input's shape.

    Args:
        name: The layer's name. By default, a numbered one.

    Example:
        >>> tipe.Model([nn.ReLU()], (3,)).predict(np.array([[-2.0, 0.5, 3.0]])).tolist()
        [[0.0, 0.5, 3.0]]
    """


class LeakyReLU(OpLayer, op=activation.LeakyRelu):
    """The leaky ReLU computes `y = x if x > 0 else slope * x`.

    It acts on each element, and keeps the input's shape. `PReLU` learns its slope instead.

    Args:
        slope: The slope for negative inputs, which PyTorch calls `negative_slope`.
        name: The layer's name. By default, a numbered one.
    """

    slope: float = 0.01


class Clip(OpLayer, op=activation.Clip):
    """A layer that clamps its input to a range: `y = min(max(x, low), high)`.

    It acts on each element, and keeps the input's shape. `Clip(0, 6)` is ReLU6.

    Args:
        low: The smallest output, or None for no lower bound.
        high: The largest output, or None for no upper bound.
        name: The layer's name. By default, a numbered one.

    Example:
        >>> tipe.Model([nn.Clip(0, 6)], (3,)).predict(np.array([[-2.0, 3.0, 9.0]])).tolist()
        [[0.0, 3.0, 6.0]]
    """

    low: float | None = None
    high: float | None = None


class ELU(OpLayer, op=activation.Elu):
    """The exponential linear unit computes `y = x if x > 0 else alpha * (exp(x) - 1)`.

    It acts on each element, and keeps the input's shape.

    Args:
        alpha: The scale of the negative side. Very negative inputs give almost `-alpha`.
        name: The layer's name. By default, a numbered one.
    """

    alpha: float = 1.0


class GELU(OpLayer, op=activation.Gelu):
    """The Gaussian error linear unit computes `y = x * (1 + erf(x / sqrt(2))) / 2`.

    It acts on each element, and keeps the input's shape.

    Args:
        tanh: Whether to use the approximation `x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))) / 2`, which is
            PyTorch's `approximate="tanh"`.
        name: The layer's name. By default, a numbered one.
    """

    tanh: bool = False


class SiLU(OpLayer, op=activation.Silu):
    """The sigmoid linear unit, also called swish, computes `y = x * sigmoid(x)`.

    It acts on each element, and keeps the input's shape.

    Args:
        name: The layer's name. By default, a numbered one.
    """


class Tanh(OpLayer, op=activation.Tanh):
    """The hyperbolic tangent computes `y = tanh(x)`, which lies between -1 and 1.

    It acts on each element, and keeps the input's shape.

    Args:
        name: The layer's name. By default, a numbered one.
    """


class Sigmoid(OpLayer, op=activation.Sigmoid):
    """The logistic sigmoid computes `y = 1 / (1 + exp(-x))`, which lies between 0 and 1.

    It acts on each element, and keeps the input's shape.

    Args:
        name: The layer's name. By default, a numbered one.
    """


class HardSigmoid(OpLayer, op=activation.HardSigmoid):
    """A piecewise linear approximation of the sigmoid: `y = clip(alpha * x + beta, 0, 1)`.

    It acts on each element, and keeps the input's shape. The defaults give PyTorch's `Hardsigmoid`.

    Args:
        alpha: The slope of the middle piece.
        beta: The output at x = 0.
        name: The layer's name. By default, a numbered one.
    """

    alpha: float = 1 / 6
    beta: float = 0.5


class HardSwish(OpLayer, op=activation.HardSwish):
    """MobileNetV3's approximation of `SiLU` computes `y = x * clip(x / 6 + 1 / 2, 0, 1)`.

    It acts on each element, and keeps the input's shape.

    Args:
        name: The layer's name. By default, a numbered one.
    """


class Softmax(OpLayer, op=normalization.Softmax):
    """A layer that turns logits into probabilities along one axis: `y = exp(x) / sum(exp(x))`.

    It keeps the input's shape. A classifier trains with or without a last softmax, because tipe's losses use the logits
    beneath it.

    Args:
        axis: The axis along which the outputs sum to 1, counting the batch as 0. The default is the classes of a
            vector, or the channels of an image.
        name: The layer's name. By default, a numbered one.

    Example:
        >>> tipe.Model([nn.Softmax()], (2,)).predict(np.array([[3.0, 3.0]])).round(3).tolist()
        [[0.5, 0.5]]
    """

    axis: int = 1


class LogSoftmax(OpLayer, op=normalization.LogSoftmax):
    """A layer that turns logits into log-probabilities along one axis: `y = x - log(sum(exp(x)))`.

    It keeps the input's shape.

    Args:
        axis: The axis of the classes, counting the batch as 0.
        name: The layer's name. By default, a numbered one.
    """

    axis: int = 1


class L2Normalize(OpLayer, op=normalization.L2Normalize):
    """A layer that scales vectors to unit length along one axis: `y = x / max(sqrt(sum(x**2)), eps)`.

    It keeps the input's shape, and is PyTorch's `functional.normalize`.

    Args:
        axis: The axis along which the length is taken, counting the batch as 0.
        eps: The smallest length to divide by, which prevents a division by zero.
        name: The layer's name. By default, a numbered one.
    """

    axis: int = 1
    eps: float = 1e-12
