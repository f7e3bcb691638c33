"""Converters for elementwise operators."""

import functools
import math
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto

from tipe.formats.onnx.translation import Flow, Known, Translation, Unsupported, constant, converts, flow, number
from tipe.ops import OPS
from tipe.ops.activation import Clip, Elu, Gelu, HardSigmoid, LeakyRelu, Narrow, Round, Sigmoid, Silu, Softplus, Tanh
from tipe.support.records import LARGEST_FLOAT

FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.BFLOAT16)
SAME_NAME = "Abs Erf Exp HardSwish Log Neg Reciprocal Relu Round Sigmoid Softplus Sqrt Tanh"


@converts(*SAME_NAME.split())
def function(t: Translation, x: Flow) -> Flow:
    return t.add(OPS[t.node.op](), x)


@converts("LeakyRelu")
def leaky_relu(t: Translation, x: Flow, *, alpha: float = 0.01) -> Flow:
    return t.add(LeakyRelu(alpha), x)


@converts("Elu")
def elu(t: Translation, x: Flow, *, alpha: float = 1) -> Flow:
    return t.add(Elu(alpha), x)


@converts("Selu")
def selu(t: Translation, x: Flow, *, alpha: float = 1.6732632, gamma: float = 1.0507010) -> Flow:
    return combine(t, "Mul", t.add(Elu(alpha), x), gamma, "constant")


@converts("HardSigmoid")
def hard_sigmoid(t: Translation, x: Flow, *, alpha: float = 0.2, beta: float = 0.5) -> Flow:
    return t.add(HardSigmoid(alpha, beta), x)


@converts("Gelu", approximate=["none", "tanh"])
def gelu(t: Translation, x: Flow, *, approximate: str = "none") -> Flow:
    return t.add(Gelu(approximate == "tanh"), x)


@converts("Swish")
def swish(t: Translation, x: Flow, *, alpha: float = 1) -> Flow:
    return t.add(Silu(), x) if alpha == 1 else combine(t, "Mul", x, t.add(Sigmoid(), combine(t, "Mul", x, alpha)))


@converts("Mish")
def mish(t: Translation, x: Flow) -> Flow:
    return combine(t, "Mul", x, t.add(Tanh(), t.add(Softplus(), x)))


@converts("Clip")
def clip(t: Translation, x: Flow, min: Any = None, max: Any = None) -> Flow:
    low, high = (None if b is None or abs(number(b)) >= LARGEST_FLOAT else number(b) for b in (min, max))
    return t.add(Clip(low, high), flow(x))


def combine(t: Translation, op: str, a: Any, b: Any, role: str | None = None) -> Flow:
    """An elementwise op on two tensors, of which one at least is computed.

    A known operand is a weight if it is a bias or a scale after a learned layer. Before any, it is
    input normalisation; and a lone number is part of a formula, such as the 3 and 6 of a hard-swish.
    """
    x, other = (a, b) if isinstance(a, Flow) else (b, a)
    if role is None and isinstance(other, Known) and op in ("Add", "Mul"):
        lone_bias = op == "Add" and x.awaits_bias and other.array.ndim and math.prod(x.shape) == 1
        role = "parameter" if (x.learned and other.array.size > 1) or lone_bias else None
    rank = max(t.rank(a), t.rank(b))
    return t.add(OPS[op](), *(t.operand(value, rank, role or "constant") for value in (a, b)))


@converts("Add", "Sub", "Mul", "Div", "Pow", "PRelu")
def binary(t: Translation, a: Any, b: Any) -> Flow:
    return combine(t, t.node.op, a, b, "parameter" if t.node.op == "PRelu" else None)


@converts("Sum", "Mean", "Max", "Min")
def variadic(t: Translation, *inputs: Any) -> Flow:
    op = t.node.op if t.node.op in ("Max", "Min") else "Add"
    y = functools.reduce(functools.partial(combine, t, op), sorted(inputs, key=lambda x: not isinstance(x, Flow)))
    return combine(t, "Div", y, len(inputs)) if t.node.op == "Mean" else y


@converts("Cast", moves=True)
def cast(t: Translation, x: Flow, *, to: int, saturate: int = 1, round_mode: str = "up") -> Flow:
    if to not in FLOATS:  # the other two attributes concern only 8-bit floats
        raise Unsupported(f"to={TensorProto.DataType.Name(to)}: computed tensors are floats")
    if to in (TensorProto.FLOAT16, TensorProto.BFLOAT16):
        x = t.add(Narrow(brain=to == TensorProto.BFLOAT16), x)
    return replace(x, integer=False)


def along(rank: int, value: Any, axis: int) -> np.ndarray:
    """A quantiser's scale or zero point, shaped to broadcast."""
    array = constant(0 if value is None else value).astype(np.float32)
    return array.reshape(()) if array.size == 1 else array.reshape(-1, *[1] * (rank - 1 - axis % rank))


@converts("QuantizeLinear", block_size=[0], output_dtype=[0, TensorProto.INT8, TensorProto.UINT8], precision=[0, 1])
def quantize(
    t: Translation,
    x: Any,
    scale: Any,
    zero: Any = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Flow | np.ndarray:
    kind = constant(zero).dtype if zero else np.dtype(np.int8 if output_dtype == TensorProto.INT8 else np.uint8)
    if kind.kind not in "iu":
        raise Unsupported(f"it quantises to {kind}")
    scale, zero, limits = along(t.rank(x), scale, axis), along(t.rank(x), zero, axis), np.iinfo(kind)
    if not isinstance(x, Flow):
        return np.clip(np.rint(constant(x) / scale) + zero, limits.min, limits.max).astype(kind)
    y = combine(t, "Add", t.add(Round(), combine(t, "Div", x, scale)), zero)
    return replace(t.add(Clip(limits.min, limits.max), y), integer=True)


@converts("DequantizeLinear", block_size=[0], output_dtype=[0, *FLOATS], moves=True)
def dequantize(
    t: Translation, x: Any, scale: Any, zero: Any = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Flow | np.ndarray:
    scale, zero = along(t.rank(x), scale, axis), along(t.rank(x), zero, axis)
    if not isinstance(x, Flow):
        return (constant(x).astype(np.float32) - zero) * scale
    return combine(t, "Mul", combine(t, "Sub", x, zero), scale)
