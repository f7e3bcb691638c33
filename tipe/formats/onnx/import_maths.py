"""Converters for ONNX's elementwise operators: activations, arithmetic, casts and quantisation.

A converter takes the node's inputs in order and its attributes by their ONNX names. It adds tipe layers to the
`translation`, and returns their output. `translation.py` explains the types of values.
"""

import math
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from tipe.formats.onnx.translation import (
    Computed,
    Constant,
    Operand,
    Setting,
    Translation,
    Unsupported,
    Value,
    constant_array,
    constant_number,
    converts,
    require_computed,
)
from tipe.ops import OPS
from tipe.ops.activation import Clip, Elu, Gelu, HardSigmoid, LeakyRelu, Narrow, Round, Sigmoid, Silu, Softplus, Tanh
from tipe.support.records import LARGEST_FLOAT

FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.BFLOAT16)


@converts("Abs", "Erf", "Exp", "Log", "Neg", "Reciprocal", "Round", "Sqrt")
@converts("HardSwish", "Relu", "Sigmoid", "Softplus", "Tanh")
def unary(translation: Translation, x: Computed) -> Computed:
    """Convert an elementwise function without attributes, such as Relu, to the tipe op of the same name."""
    return translation.add(OPS[translation.node.op](), x)


@converts("LeakyRelu")
def leaky_relu(translation: Translation, x: Computed, *, alpha: float = 0.01) -> Computed:
    """Convert ONNX's LeakyRelu, whose slope below zero is `alpha`."""
    return translation.add(LeakyRelu(alpha), x)


@converts("Elu")
def elu(translation: Translation, x: Computed, *, alpha: float = 1) -> Computed:
    """Convert ONNX's Elu, which is alpha * (exp(x) - 1) below zero, and x above."""
    return translation.add(Elu(alpha), x)


@converts("Selu")
def selu(translation: Translation, x: Computed, *, alpha: float = 1.6732632, gamma: float = 1.0507010) -> Computed:
    """Convert ONNX's Selu to an Elu times the fixed number `gamma`."""
    return add_binary_op(translation, "Mul", translation.add(Elu(alpha), x), gamma, "constant")


@converts("HardSigmoid")
def hard_sigmoid(translation: Translation, x: Computed, *, alpha: float = 0.2, beta: float = 0.5) -> Computed:
    """Convert ONNX's HardSigmoid, which is alpha * x + beta, clipped to lie from 0 to 1."""
    return translation.add(HardSigmoid(alpha, beta), x)


@converts("Gelu", approximate=["none", "tanh"])
def gelu(translation: Translation, x: Computed, *, approximate: str = "none") -> Computed:
    """Convert ONNX's Gelu, in its exact form or in its tanh approximation."""
    return translation.add(Gelu(approximate == "tanh"), x)


@converts("Swish")
def swish(translation: Translation, x: Computed, *, alpha: float = 1) -> Computed:
    """Convert ONNX's Swish, x * sigmoid(alpha * x). With an `alpha` of 1 it is a single Silu layer."""
    if alpha == 1:
        return translation.add(Silu(), x)
    gate = translation.add(Sigmoid(), add_binary_op(translation, "Mul", x, alpha))
    return add_binary_op(translation, "Mul", x, gate)


@converts("Mish")
def mish(translation: Translation, x: Computed) -> Computed:
    """Convert ONNX's Mish to the layers for x * tanh(softplus(x))."""
    gate = translation.add(Tanh(), translation.add(Softplus(), x))
    return add_binary_op(translation, "Mul", x, gate)


@converts("Clip")
def clip(translation: Translation, x: Computed, min: Setting | None = None, max: Setting | None = None) -> Computed:
    """Convert ONNX's Clip. Its bounds are optional, and must be constant."""
    return translation.add(Clip(clip_bound(min), clip_bound(max)), require_computed(x))


def clip_bound(value: Setting | None) -> float | None:
    """Return a bound of a Clip as a float, or None if it is absent or too large to limit any float32."""
    if value is None:
        return None
    bound = constant_number(value)
    return None if abs(bound) >= LARGEST_FLOAT else bound


def add_binary_op(translation: Translation, op: str, a: Operand, b: Operand, role: str | None = None) -> Computed:
    """Add an elementwise op, such as "Add", on two tensors that broadcast together, and return its output.

    At least one of `a` and `b` must be an activation. A constant is stored with the given `role`. Without a role, it
    becomes a trainable "parameter" if it looks like a bias or a scale, and a fixed "constant" otherwise.
    """
    if role is None:
        activation = a if isinstance(a, Computed) else b
        other = b if isinstance(a, Computed) else a
        role = "parameter" if is_bias_or_scale(op, activation, other) else "constant"
    rank = max(translation.rank(a), translation.rank(b))
    return translation.add(OPS[op](), translation.operand(a, rank, role), translation.operand(b, rank, role))


def is_bias_or_scale(op: str, activation: Operand, other: Operand) -> bool:
    """Return True if `other`, which `op` adds to or multiplies with an activation, looks like a trainable weight.

    It does if it is a constant of several elements that comes after a layer with weights. Before any such layer, it is
    input normalisation. A lone number belongs to a formula, like the 3 and the 6 of a hard-swish, unless it is the
    missing bias of a layer with one output.
    """
    if op not in ("Add", "Mul") or not isinstance(activation, Computed) or not isinstance(other, Constant):
        return False
    if activation.follows_parameters and other.array.size > 1:
        return True
    # `awaits_bias` means that the activation comes straight from a convolution or dense layer that has no bias.
    return op == "Add" and activation.awaits_bias and other.array.ndim > 0 and math.prod(activation.shape) == 1


@converts("Add", "Sub", "Mul", "Div", "Pow", "PRelu")
def binary(translation: Translation, a: Value, b: Value) -> Computed:
    """Convert an elementwise ONNX operator of two inputs to the tipe op of the same name.

    A PRelu's constant slope is stored as a trainable "parameter". For the other operators, None lets `add_binary_op`
    judge whether a constant is trainable.
    """
    op = translation.node.op
    return add_binary_op(translation, op, a, b, "parameter" if op == "PRelu" else None)


@converts("Greater", "Less", "Equal", "GreaterOrEqual", "LessOrEqual")
def comparison(translation: Translation, a: Value, b: Value) -> Computed:
    """Convert a comparison. Its truth values are held as 0 and 1, with the mark of integers until a Cast."""
    op = translation.node.op
    if op.startswith("Less"):
        a, b = b, a
    result = add_binary_op(translation, "Equal" if op == "Equal" else "Greater", a, b, "constant")
    if op.endswith("OrEqual"):
        result = add_binary_op(translation, "Add", result, add_binary_op(translation, "Equal", a, b, "constant"))
    return replace(result, is_integer=True)


@converts("Where", takes_integers=True)
def where(translation: Translation, condition: Value, a: Value, b: Value) -> Computed:
    """Convert ONNX's Where, as the sum of `a` kept where the condition holds and `b` kept where it does not."""
    if any(isinstance(x, Computed) and x.is_integer for x in (a, b)):
        raise Unsupported("it chooses among integers")
    opposite: Operand
    if isinstance(condition, Computed):
        opposite = add_binary_op(translation, "Equal", condition, 0, "constant")
    else:
        opposite = ~constant_array(condition)
    return add_binary_op(
        translation, "Add", kept(translation, a, condition), kept(translation, b, opposite), "constant"
    )


def kept(translation: Translation, x: Operand, mask: Operand) -> Operand:
    """Return `x` where the `mask` is not 0, and 0 elsewhere: by a new layer, or at once if both are constants."""
    if isinstance(x, Computed) or isinstance(mask, Computed):
        return add_binary_op(translation, "Keep", x, mask, "constant")
    return np.where(constant_array(mask), constant_array(x), 0)


@converts("Sum", "Mean", "Max", "Min")
def variadic(translation: Translation, *inputs: Value) -> Computed:
    """Convert ONNX's elementwise Sum, Mean, Max or Min of any number of inputs to a chain of binary ops.

    A `Computed` is an activation: a tensor that depends on the model's input, and so is no constant.
    """
    onnx_op = translation.node.op
    binary_op = onnx_op if onnx_op in ("Max", "Min") else "Add"
    # Activations go first, since every binary op needs at least one.
    first, *others = sorted(inputs, key=lambda x: not isinstance(x, Computed))
    y = require_computed(first)
    for other in others:
        y = add_binary_op(translation, binary_op, y, other)
    if onnx_op == "Mean":
        y = add_binary_op(translation, "Div", y, len(inputs))
    return y


@converts("Cast", takes_integers=True)
def cast(translation: Translation, x: Computed, *, to: int, saturate: int = 1, round_mode: str = "up") -> Computed:
    """Convert ONNX's Cast to a float type. Any other type is refused.

    Activations stay float32, so a cast to 16 bits only rounds their values, and any other adds no layer.
    `saturate` and `round_mode` concern only 8-bit floats, and are ignored.
    """
    if to not in FLOAT_TYPES:
        raise Unsupported(f"to={TensorProto.DataType.Name(to)}: computed tensors are floats")
    if to in (TensorProto.FLOAT16, TensorProto.BFLOAT16):
        x = translation.add(Narrow(brain=to == TensorProto.BFLOAT16), x)
    # tipe holds integers as floats with this mark, which forbids arithmetic on them. The cast lifts that.
    return replace(x, is_integer=False)


def broadcastable_along(value: Value | None, axis: int, rank: int) -> np.ndarray:
    """Return a quantiser's scale or zero point as float32, shaped to lie along `axis` of a tensor with `rank` axes.

    A single value becomes a scalar, and a missing one (None) becomes 0.
    """
    array = constant_array(0 if value is None else value).astype(np.float32)
    if array.size == 1:
        return array.reshape(())
    later_axis_count = rank - 1 - axis % rank
    return array.reshape(-1, *[1] * later_axis_count)


@converts("QuantizeLinear", block_size=[0], output_dtype=[0, TensorProto.INT8, TensorProto.UINT8], precision=[0, 1])
def quantize(
    translation: Translation,
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Computed | np.ndarray:
    """Convert ONNX's QuantizeLinear: round(x / scale) + zero_point, clipped to the range of an integer type.

    A constant `x` is quantised at once, and returned as an array. An activation gets float layers with the same result.

    A `scale` or `zero_point` with several values lies along `axis`. The type is the zero point's, or else
    `output_dtype`, or else uint8. `block_size`, `precision` and `saturate` change nothing at the values and types that
    are accepted.
    """
    if zero_point:
        dtype = constant_array(zero_point).dtype
    else:
        dtype = np.dtype(np.int8 if output_dtype == TensorProto.INT8 else np.uint8)
    if dtype.kind not in "iu":
        raise Unsupported(f"it quantises to {dtype}")
    scales = broadcastable_along(scale, axis, translation.rank(x))
    zeros = broadcastable_along(zero_point, axis, translation.rank(x))
    limits = np.iinfo(dtype)
    if not isinstance(x, Computed):
        return np.clip(np.rint(constant_array(x) / scales) + zeros, limits.min, limits.max).astype(dtype)
    rounded = translation.add(Round(), add_binary_op(translation, "Div", x, scales))
    shifted = add_binary_op(translation, "Add", rounded, zeros)
    # The values are held as floats. `is_integer` notes that ONNX would hold them as integers.
    return replace(translation.add(Clip(limits.min, limits.max), shifted), is_integer=True)


@converts("DequantizeLinear", block_size=[0], output_dtype=[0, *FLOAT_TYPES], takes_integers=True)
def dequantize(
    translation: Translation,
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Computed | np.ndarray:
    """Convert ONNX's DequantizeLinear: (x - zero_point) * scale.

    A constant `x`, such as a quantised weight, is computed at once and returned as a float32 array.

    A `scale` or `zero_point` with several values lies along `axis`. `block_size` is always 0, and `output_dtype` is
    ignored, since tipe computes in float32.
    """
    scales = broadcastable_along(scale, axis, translation.rank(x))
    zeros = broadcastable_along(zero_point, axis, translation.rank(x))
    if not isinstance(x, Computed):
        return (constant_array(x).astype(np.float32) - zeros) * scales
    return add_binary_op(translation, "Mul", add_binary_op(translation, "Sub", x, zeros), scales)
