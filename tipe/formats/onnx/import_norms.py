"""Converters for ONNX's normalisation operators, and for softmax.

A converter takes the node's inputs in order and its attributes by their ONNX names. It adds tipe layers to the
`translation`, and returns their output. `translation.py` explains the types of values.
"""

import math

import numpy as np

from tipe.formats.onnx.import_maths import add_binary_op
from tipe.formats.onnx.translation import (
    Computed,
    Constant,
    Translation,
    Unsupported,
    Value,
    constant_array,
    converts,
)
from tipe.graph import Shape
from tipe.ops import OPS
from tipe.ops.activation import Abs
from tipe.ops.arithmetic import Div, Max
from tipe.ops.base import need
from tipe.ops.movement import Sum, Transpose
from tipe.ops.normalization import BatchNorm, L2Normalize, LocalResponseNorm, Standardize

SMALLEST_NORM = 1e-30  # keeps a vector of zeros from being divided by zero


@converts("BatchNormalization", spatial=[1], training_mode=[0])
def batch_norm(
    translation: Translation,
    x: Computed,
    *tensors: Value,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Computed:
    """Convert ONNX's BatchNormalization in inference mode. `tensors` are its scale, bias, mean and variance.

    `spatial` is always 1 and `training_mode` 0, since other values are refused before this is called.
    """
    if translation.opset < 14 and any(translation.node.outputs[1:]):
        raise Unsupported("with several outputs it is in training mode, and uses the batch's statistics")
    roles = ("parameter", "parameter", "statistic", "statistic")
    stored = [translation.store(tensor, role) for tensor, role in zip(tensors, roles, strict=True)]
    # ONNX's momentum is the weight of the old statistics. tipe's, like PyTorch's, is that of the new batch.
    # An invalid momentum is replaced by PyTorch's default.
    op = BatchNorm(epsilon, round(1 - momentum, 6) if 0 <= momentum <= 1 else 0.1)
    if translation.sample_axis(x, 1) == 0:  # tipe's axes leave out the batch, so the channels usually come first
        return translation.add(op, x, *stored)
    # A model that is imported without a batch axis keeps all of ONNX's axes, so its channels are the second axis.
    # tipe's op takes them first.
    swap = Transpose((1, 0, *range(2, len(x.shape))))
    channels_first = translation.add(swap, x)
    return translation.add(swap, translation.add(op, channels_first, *stored))


@converts("LRN")
def lrn(
    translation: Translation, x: Computed, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1
) -> Computed:
    """Convert ONNX's LRN: local response normalisation over `size` neighbouring channels, as in AlexNet."""
    channel_axis = translation.sample_axis(x, 1)
    return translation.add(LocalResponseNorm(channel_axis, size, alpha, beta, bias), x)


@converts("LpNormalization", p=[1, 2])
def lp_normalization(translation: Translation, x: Computed, *, axis: int = -1, p: int = 2) -> Computed:
    """Convert ONNX's LpNormalization, which divides `x` by its L1 or L2 norm along `axis`."""
    axis = translation.sample_axis(x, axis)
    if p == 2:
        return translation.add(L2Normalize(axis, SMALLEST_NORM), x)
    norm = translation.add(Sum((axis,)), translation.add(Abs(), x))
    nonzero_norm = translation.add(Max(), norm, translation.store(SMALLEST_NORM, "constant"))
    return translation.add(Div(), x, nonzero_norm)


@converts("Softmax", "LogSoftmax")
def softmax(translation: Translation, x: Computed, *, axis: int | None = None) -> Computed:
    """Convert ONNX's Softmax or LogSoftmax.

    From opset 13 it works along one axis, by default the last. Before that, it works over all the axes from `axis` on
    together, and the default is 1.
    """
    merges_later_axes = translation.opset < 13
    if axis is None:
        axis = 1 if merges_later_axes else -1
    axis = translation.sample_axis(x, axis)
    shape = x.shape
    if merges_later_axes:
        x = translation.reshape(x, (*shape[:axis], math.prod(shape[axis:])))
    y = translation.add(OPS[translation.node.op](axis), x)  # type: ignore[call-arg]
    return translation.reshape(y, shape)


def add_standardization(translation: Translation, x: Computed, leading_shape: Shape, epsilon: float) -> Computed:
    """Add layers that give each slice of `x` a mean of 0 and a variance of 1. Return the result, in the shape of `x`.

    The slices come from reshaping each sample to (*leading_shape, -1). So (channels,) gives an instance norm.
    """
    slice_size = math.prod(x.shape) // math.prod(leading_shape)
    slices = translation.reshape(x, (*leading_shape, slice_size))
    standardized = translation.add(Standardize(len(leading_shape), epsilon), slices)
    return translation.reshape(standardized, x.shape)


def add_affine(translation: Translation, x: Computed, scale: Value | None, shift: Value | None) -> Computed:
    """Add the layers for a norm's trainable `x * scale + shift`, and return the result.

    A `scale` or `shift` of None is left out. So is a scale of ones that tipe's exporter marked as constant, which only
    fills an input that ONNX requires. The role "parameter" stores a tensor as trainable.
    """
    is_filler = isinstance(scale, Constant) and scale.role == "constant" and np.all(scale.array == 1)
    if scale is not None and not is_filler:
        x = add_binary_op(translation, "Mul", x, scale, "parameter")
    if shift is not None:
        x = add_binary_op(translation, "Add", x, shift, "parameter")
    return x


def per_channel(vector: Constant | None, rank: int) -> Constant | None:
    """Return a vector reshaped to broadcast along the channels of an NC... tensor with `rank` axes. None stays None."""
    if vector is None:
        return None
    return Constant(vector.name, constant_array(vector).reshape(-1, *[1] * (rank - 2)), vector.role)


@converts("LayerNormalization")
def layer_norm(
    translation: Translation,
    x: Computed,
    scale: Value,
    shift: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Computed:
    """Convert ONNX's LayerNormalization, which standardises over the axes from `axis` on, then scales and shifts.

    `stash_type`, the precision of the mean and variance, is ignored: tipe computes in float32.
    """
    first_axis = translation.sample_axis(x, axis)
    y = add_standardization(translation, x, x.shape[:first_axis], epsilon)
    return add_affine(translation, y, scale, shift)


@converts("InstanceNormalization")
def instance_norm(
    translation: Translation, x: Computed, scale: Constant, shift: Constant, *, epsilon: float = 1e-5
) -> Computed:
    """Convert ONNX's InstanceNormalization, which standardises each channel of each sample, then scales and shifts.

    PyTorch exports a GroupNorm as a Reshape and this operator with ones and zeros, and applies the real scale and shift
    afterwards. Those ones and zeros are left out, so that they do not become trainable.
    """
    channel_axis = translation.sample_axis(x, 1)
    y = add_standardization(translation, x, x.shape[: channel_axis + 1], epsilon)
    recent_nodes = translation.builder.nodes[-4:]  # the standardisation added up to three
    follows_reshape = any(node.op == "Reshape" and node.outputs[0] == x.name for node in recent_nodes)
    if follows_reshape and np.all(constant_array(scale) == 1) and not constant_array(shift).any():
        return y
    rank = translation.rank(x)
    return add_affine(translation, y, per_channel(scale, rank), per_channel(shift, rank))


@converts("GroupNormalization")
def group_norm(
    translation: Translation,
    x: Computed,
    scale: Constant,
    shift: Constant,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Computed:
    """Convert ONNX's GroupNormalization, which standardises each group of channels, then scales and shifts.

    `stash_type`, the precision of the mean and variance, is ignored: tipe computes in float32.
    """
    channel_axis = translation.sample_axis(x, 1)
    channels = x.shape[channel_axis]
    need(num_groups > 0 and channels % num_groups == 0, f"{num_groups} groups do not divide {channels} channels")
    if translation.opset < 21:  # the scale and the shift then have a value for each group, not for each channel
        group_size = channels // num_groups
        scale = Constant(scale.name, constant_array(scale).repeat(group_size), scale.role)
        shift = Constant(shift.name, constant_array(shift).repeat(group_size), shift.role)
    y = add_standardization(translation, x, (*x.shape[:channel_axis], num_groups), epsilon)
    rank = translation.rank(x)
    return add_affine(translation, y, per_channel(scale, rank), per_channel(shift, rank))
