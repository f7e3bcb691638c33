"""Converters for operators that rescale by a statistic."""

import math
from typing import Any

import numpy as np

from tipe.formats.onnx.import_maths import combine
from tipe.formats.onnx.translation import Flow, Known, Translation, Unsupported, constant, converts, flow
from tipe.ops import OPS
from tipe.ops.activation import Abs
from tipe.ops.arithmetic import Div, Max
from tipe.ops.base import need
from tipe.ops.movement import Sum, Transpose
from tipe.ops.normalization import BatchNorm, L2Normalize, LocalResponseNorm, Standardize


@converts("BatchNormalization", spatial=[1], training_mode=[0])
def batch_norm(
    t: Translation,
    x: Flow,
    *tensors: Any,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Flow:
    if t.opset < 14 and any(t.node.outputs[1:]):
        raise Unsupported("with several outputs it is in training mode, and uses the batch's statistics")
    roles = ("parameter", "parameter", "statistic", "statistic")
    stored = [t.store(tensor, role) for tensor, role in zip(tensors, roles, strict=True)]
    op = BatchNorm(epsilon, round(1 - momentum, 6) if 0 <= momentum <= 1 else 0.1)
    if t.axis(x, 1) == 0:
        return t.add(op, x, *stored)
    swap = Transpose((1, 0, *range(2, len(x.shape))))
    return t.add(swap, t.add(op, t.add(swap, x), *stored))


@converts("LRN")
def lrn(t: Translation, x: Flow, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1) -> Flow:
    return t.add(LocalResponseNorm(t.axis(x, 1), size, alpha, beta, bias), x)


@converts("LpNormalization", p=[1, 2])
def lp_normalization(t: Translation, x: Flow, *, axis: int = -1, p: int = 2) -> Flow:
    if p == 2:
        return t.add(L2Normalize(t.axis(x, axis), 1e-30), x)
    length = t.add(Sum((t.axis(x, axis),)), t.add(Abs(), x))
    return t.add(Div(), x, t.add(Max(), length, t.store(1e-30, "constant")))


@converts("Softmax", "LogSoftmax")
def softmax(t: Translation, x: Flow, *, axis: int | None = None) -> Flow:
    axis, shape = t.axis(x, axis if axis is not None else -1 if t.opset >= 13 else 1), x.shape
    if t.opset < 13:  # it then took in all the axes from `axis` on
        x = t.reshape(x, (*shape[:axis], math.prod(shape[axis:])))
    return t.reshape(t.add(OPS[t.node.op](axis), x), shape)  # type: ignore[call-arg]


def standardized(t: Translation, x: Flow, lines: tuple[int, ...], epsilon: float) -> Flow:
    """Over all that is left of a sample once it is cut into `lines`."""
    rows = t.reshape(x, (*lines, math.prod(x.shape) // math.prod(lines)))
    return t.reshape(t.add(Standardize(len(lines), epsilon), rows), x.shape)


def affine(t: Translation, x: Flow, scale: Any, shift: Any, shape: tuple[int, ...] | None = None) -> Flow:
    """With both brought to a `shape`, if one is given. A scale of ones that is noted as constant is left out."""
    for op, value in [("Mul", scale), ("Add", shift)]:
        if shape and value:
            value = Known(value.name, constant(value).reshape(shape), value.role)
        is_idle = op == "Mul" and isinstance(value, Known) and value.role == "constant" and np.all(value.array == 1)
        x = x if value is None or is_idle else combine(t, op, x, value, "parameter")
    return x


@converts("LayerNormalization")
def layer_norm(
    t: Translation,
    x: Flow,
    scale: Any,
    shift: Any = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Flow:
    return affine(t, standardized(t, x, flow(x).shape[: t.axis(x, axis)], epsilon), scale, shift)


@converts("InstanceNormalization")
def instance_norm(t: Translation, x: Flow, scale: Any, shift: Any, *, epsilon: float = 1e-5) -> Flow:
    y, per_channel = standardized(t, x, flow(x).shape[: t.axis(x, 1) + 1], epsilon), (-1, *[1] * (t.rank(x) - 2))
    is_reshaped = any(node.op == "Reshape" and node.outputs[0] == x.name for node in t.builder.nodes[-4:])
    if is_reshaped and np.all(constant(scale) == 1) and not constant(shift).any():
        return y  # it is how PyTorch writes a GroupNorm, whose own scale and shift follow
    return affine(t, y, scale, shift, per_channel)


@converts("GroupNormalization")
def group_norm(
    t: Translation, x: Flow, scale: Any, shift: Any, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Flow:
    *lead, channels = flow(x).shape[: t.axis(x, 1) + 1]
    need(num_groups > 0 and channels % num_groups == 0, f"{num_groups} groups do not divide {channels} channels")
    if t.opset < 21:  # they were then given for each group
        scale, shift = (Known(v.name, constant(v).repeat(channels // num_groups), v.role) for v in (scale, shift))
    return affine(t, standardized(t, x, (*lead, num_groups), epsilon), scale, shift, (-1, *[1] * (t.rank(x) - 2)))
