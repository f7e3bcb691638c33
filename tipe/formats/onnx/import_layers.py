"""Converters for ONNX's convolutions, pools, reductions, matrix products and dropout.

A converter takes the node's inputs in order and its attributes by their ONNX names. It adds tipe layers to the
`translation`, and returns their output. `translation.py` explains the types of values.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from tipe.formats.onnx.import_maths import add_binary_op
from tipe.formats.onnx.translation import (
    Computed,
    Constant,
    Operand,
    Setting,
    Translation,
    Unsupported,
    Value,
    constant_array,
    constant_integers,
    constant_number,
    converts,
    require_computed,
)
from tipe.graph import Shape
from tipe.ops import OPS, Op
from tipe.ops.activation import Dropout
from tipe.ops.base import Pair, need
from tipe.ops.linear import Conv, ConvTranspose, Dense, MatMul
from tipe.ops.movement import Mean, Sum, Transpose
from tipe.ops.pooling import AveragePool, MaxPool
from tipe.ops.volumes import AveragePoolNd, ConvNd, MaxPoolNd
from tipe.ops.window import same_padding

AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")

Padding = tuple[int, int, int, int]  # top, left, bottom, right


class WindowAttributes(NamedTuple):
    """The ONNX attributes of a convolution or a pool. An empty tuple stands for the default."""

    kernel_shape: Shape
    strides: Shape
    dilations: Shape
    pads: Shape
    auto_pad: str


class Window2d(NamedTuple):
    """The window of a convolution or a pool as tipe's ops take it: in two dimensions, with explicit padding."""

    kernel: Pair
    stride: Pair
    padding: Padding
    dilation: Pair


class ExplicitWindow(NamedTuple):
    """A window with an entry for each of its axes, and with the padding before each axis and then that after each."""

    kernel: Shape
    stride: Shape
    padding: Shape
    dilation: Shape


def explicit(attributes: WindowAttributes, sizes: Shape) -> ExplicitWindow:
    """Return a window with ONNX's defaults filled in, and any `auto_pad` worked out for an input of those `sizes`."""
    axes = len(attributes.kernel_shape)
    stride = attributes.strides or (1,) * axes
    dilation = attributes.dilations or (1,) * axes
    padding = attributes.pads or (0,) * 2 * axes
    if attributes.auto_pad == "VALID":
        padding = (0,) * 2 * axes
    elif attributes.auto_pad != "NOTSET":
        padding = same_padding(sizes, attributes.kernel_shape, stride, dilation)
        if attributes.auto_pad == "SAME_LOWER":  # an odd pixel goes to the start
            padding = padding[axes:] + padding[:axes]
    return ExplicitWindow(attributes.kernel_shape, stride, padding, dilation)


def takes_nd_op(translation: Translation, x: Computed, axes: int) -> bool:
    """Return whether a window of so many axes becomes a 1-D or 3-D op, which takes one signal or volume a sample."""
    return axes in (1, 3) and translation.rank(require_computed(x)) == axes + 2 and math.prod(x.shape[: -axes - 1]) == 1


def add_nd_op(translation: Translation, x: Computed, op: Op, axes: int, weights: Sequence[str] = ()) -> Computed:
    """Add a 1-D or 3-D convolution or pool. In an import without a batch axis, `x` has a first axis of size 1."""
    leading = x.shape[: -axes - 1]
    y = translation.add(op, translation.reshape(x, x.shape[-axes - 1 :]), *weights)
    return translation.reshape(y, (*leading, *y.shape))


def as_pair(sizes: Shape, fill: int = 1) -> Pair:
    """Return the last two `sizes` as (height, width), with `fill` in front for any that are missing."""
    height, width = (fill, fill, *sizes)[-2:]
    return height, width


def add_windowed_op(
    translation: Translation,
    x: Computed,
    attributes: WindowAttributes,
    make_op: Callable[[Window2d], Op],
    weights: Sequence[str] = (),
) -> Computed:
    """Add a convolution or a pool on `x`, and return its output. A 1-D one runs in 2-D, at a height of 1.

    Args:
        translation: The import in progress.
        x: The input.
        attributes: The window as ONNX describes it. Any `auto_pad` is turned into explicit padding.
        make_op: A function from the 2-D window to the tipe op.
        weights: The names of the stored weight and bias, if the op has them.
    """
    axis_count = len(attributes.kernel_shape)
    if axis_count not in (1, 2):
        raise Unsupported(
            f"its window has {axis_count} axes, which only a Conv or a pool on a batch of volumes may have"
        )
    rank = translation.rank(require_computed(x))
    need(rank == axis_count + 2, f"a window with {axis_count} axes does not fit its input")
    window = explicit(attributes, x.shape[-axis_count:])
    kernel, stride, dilation = map(as_pair, (window.kernel, window.stride, window.dilation))
    pads = window.padding
    if axis_count == 1:
        x = translation.reshape(x, (*x.shape[:-1], 1, x.shape[-1]))
        pads = (0, pads[0], 0, pads[1])
    y = translation.add(make_op(Window2d(kernel, stride, cast(Padding, pads), dilation)), x, *weights)
    if axis_count == 1:
        y = translation.reshape(y, (*y.shape[:-2], y.shape[-1]))
    return y


def store_conv_weights(
    translation: Translation, weight: Value, bias: Value | None, kernel_shape: Shape, as_2d: bool = True
) -> tuple[Shape, list[str]]:
    """Store a convolution's weight and any bias as parameters. Return its kernel size, and the stored tensors' names.

    With `as_2d`, the weight of a 1-D convolution is stored with a height of 1. The attribute `kernel_shape`, unless it
    is empty, must agree with the weight.
    """
    kernel = constant_array(weight, "its weight").shape[2:]
    need(kernel_shape in ((), kernel), f"kernel_shape is {kernel_shape}, but the weight's is {kernel}")
    needs_height = as_2d and len(kernel) == 1
    names = [translation.store(weight, "parameter", lambda array: array[:, :, None] if needs_height else array)]
    if bias is not None:
        names.append(translation.store(bias, "parameter"))
    return kernel, names


@converts("Conv", auto_pad=AUTO_PADS)
def conv(
    translation: Translation,
    x: Computed,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Shape = (),
    group: int = 1,
    kernel_shape: Shape = (),
    pads: Shape = (),
    strides: Shape = (),
) -> Computed:
    """Convert ONNX's Conv, in one to three dimensions. Its weight and bias must be constant, and become trainable."""
    axes = constant_array(weight, "its weight").ndim - 2
    is_nd = takes_nd_op(translation, x, axes)
    kernel, weights = store_conv_weights(translation, weight, bias, kernel_shape, as_2d=not is_nd)
    attributes = WindowAttributes(kernel, strides, dilations, pads, auto_pad)
    if is_nd:
        _, stride, padding, dilation = explicit(attributes, x.shape[-axes:])
        return add_nd_op(translation, x, ConvNd(stride, padding, dilation, group), axes, weights)

    def make_op(window: Window2d) -> Op:
        """Return the convolution op for a window. It takes its kernel size from its weight."""
        return Conv(window.stride, window.padding, window.dilation, groups=group)

    return add_windowed_op(translation, x, attributes, make_op, weights)


@converts("ConvTranspose", auto_pad=AUTO_PADS)
def conv_transpose(
    translation: Translation,
    x: Computed,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Shape = (),
    group: int = 1,
    kernel_shape: Shape = (),
    output_padding: Shape = (),
    output_shape: Shape = (),
    pads: Shape = (),
    strides: Shape = (),
) -> Computed:
    """Convert ONNX's ConvTranspose, in one or two dimensions.

    The output's size may be set by `output_shape`, or to the input's size times the stride by a "SAME" `auto_pad`.
    The padding, which crops a transposed convolution's output, is then whatever gives that size.
    """
    kernel, weights = store_conv_weights(translation, weight, bias, kernel_shape)
    input_size = np.array(as_pair(require_computed(x).shape[-len(kernel) :]))

    def make_op(window: Window2d) -> Op:
        """Return the transposed convolution op for a window, with the padding that gives any requested size."""
        padding = window.padding
        extra = np.array(as_pair(output_padding, fill=0))  # rows and columns added at the bottom and the right
        if output_shape or auto_pad.startswith("SAME"):
            wanted_size = as_pair(output_shape[-len(kernel) :]) if output_shape else input_size * window.stride
            kernel_extent = (np.array(window.kernel) - 1) * window.dilation + 1
            excess = (input_size - 1) * window.stride + kernel_extent + extra - wanted_size
            if output_shape:  # an output that would be too small is extended
                extra = extra + (-excess).clip(0)
            excess = excess.clip(0)
            # The excess is cropped from both ends. SAME_UPPER takes an odd pixel from the bottom or the right.
            top, left = excess // 2 if auto_pad == "SAME_UPPER" else excess - excess // 2
            padding = (top, left, excess[0] - top, excess[1] - left)
        return ConvTranspose(window.stride, padding, window.dilation, group, tuple(extra))

    # The "SAME" padding of a plain convolution does not apply, so `make_op` starts from none.
    attributes = WindowAttributes(kernel, strides, dilations, pads, "NOTSET" if auto_pad == "NOTSET" else "VALID")
    return add_windowed_op(translation, x, attributes, make_op, weights)


@converts("MaxPool", "AveragePool", auto_pad=AUTO_PADS)
def pool(
    translation: Translation,
    x: Computed,
    *,
    kernel_shape: Shape,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Shape = (),
    pads: Shape = (),
    storage_order: int = 0,
    strides: Shape = (),
) -> Computed:
    """Convert ONNX's MaxPool or AveragePool, in one to three dimensions.

    `storage_order` is ignored. It concerns only MaxPool's indices, which are refused if anything reads them.
    """
    attributes = WindowAttributes(kernel_shape, strides, dilations, pads, auto_pad)
    axes = len(kernel_shape)
    if takes_nd_op(translation, x, axes):
        kernel, *settings = explicit(attributes, x.shape[-axes:])
        arguments: list[Any] = [*settings, kernel, bool(ceil_mode)]
        if translation.node.op == "MaxPool":
            return add_nd_op(translation, x, MaxPoolNd(*arguments), axes)
        arguments.append(bool(count_include_pad))
        return add_nd_op(translation, x, AveragePoolNd(*arguments), axes)

    def make_op(window: Window2d) -> Op:
        """Return the max or average pooling op for a window, according to the node's operator."""
        if translation.node.op == "MaxPool":
            return MaxPool(*window, ceil_mode=bool(ceil_mode))
        return AveragePool(*window, ceil_mode=bool(ceil_mode), count_include_pad=bool(count_include_pad))

    return add_windowed_op(translation, x, attributes, make_op)


def spatial_axes(translation: Translation, x: Computed) -> list[int]:
    """Return the axes after ONNX's batch and channel axes, as indices into `x.shape`, which omits any batch axis."""
    return [translation.sample_axis(x, axis) for axis in range(2, translation.rank(x))]


@converts("GlobalAveragePool")
def global_average_pool(translation: Translation, x: Computed) -> Computed:
    """Convert ONNX's GlobalAveragePool to a mean over the spatial axes, which stay at size 1."""
    return translation.add(Mean(tuple(spatial_axes(translation, x))), x)


@converts("GlobalMaxPool")
def global_max_pool(translation: Translation, x: Computed) -> Computed:
    """Convert ONNX's GlobalMaxPool to a maximum over the spatial axes, which stay at size 1."""
    return add_max_over_axes(translation, x, spatial_axes(translation, x))


def add_max_over_axes(translation: Translation, x: Computed, axes: list[int]) -> Computed:
    """Add layers for the maximum of `x` over some `axes` of a sample, which stay at size 1. Return the result.

    tipe has no such reduction. So the axes are moved to the end and merged, and one MaxPool window covers them.
    `x.shape` and `axes` leave out the batch axis, which the graph has only if `translation.batched`.
    """
    output_shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    kept_axes_first = sorted(range(len(x.shape)), key=lambda axis: axis in axes)
    if kept_axes_first != sorted(kept_axes_first):
        x = translation.add(Transpose(tuple(kept_axes_first)), x)
    output_count = math.prod(output_shape)
    window_length = math.prod(x.shape) // output_count
    rows_shape: Shape = (output_count, 1, window_length)
    if not translation.batched:
        rows_shape = (1, *rows_shape)  # in place of the batch axis: an export to ONNX's MaxPool needs four axes
    maxima = translation.add(MaxPool((1, window_length), (1, 1)), translation.reshape(x, rows_shape))
    return translation.reshape(maxima, output_shape)


@converts("ReduceMean", "ReduceSum", "ReduceMax", "ReduceL2")
def reduce(
    translation: Translation,
    x: Computed,
    axes: Setting | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Computed:
    """Convert ONNX's ReduceMean, ReduceSum, ReduceMax or ReduceL2.

    Without `axes`, it reduces over all of them, or over none if `noop_with_empty_axes` is set.
    """
    op = translation.node.op
    onnx_axes = constant_integers(axes)
    if not onnx_axes and not noop_with_empty_axes:
        onnx_axes = tuple(range(translation.rank(require_computed(x))))
    # `sample_axis` turns an ONNX axis into an index into `x.shape`, which leaves out any batch axis.
    reduced_axes = sorted({translation.sample_axis(x, axis) for axis in onnx_axes})
    if op == "ReduceL2":
        x = translation.add(OPS["Mul"](), x, x)
    if reduced_axes and op == "ReduceMax":
        x = add_max_over_axes(translation, x, reduced_axes)
    elif reduced_axes:
        reduction = Mean if op == "ReduceMean" else Sum
        x = translation.add(reduction(tuple(reduced_axes)), x)
    if op == "ReduceL2":
        x = translation.add(OPS["Sqrt"](), x)
    if keepdims:
        return x
    return translation.reshape(x, tuple(size for axis, size in enumerate(x.shape) if axis not in reduced_axes))


def add_dense(translation: Translation, x: Operand, matrix: Constant, bias: Constant | None = None) -> Computed:
    """Add a dense layer for `x @ matrix + bias`, and return its output. `matrix` has the shape (inputs, outputs)."""
    translation.sample_axis(x, -1)  # raises if the product would sum over the batch axis
    weights = [translation.store(matrix, "parameter", np.transpose)]
    if bias is not None:
        weights.append(translation.store(bias, "parameter", np.ravel))
    return translation.add(Dense(), require_computed(x), *weights)


@converts("MatMul")
def matmul(translation: Translation, a: Operand, b: Operand) -> Computed:
    """Convert ONNX's MatMul, which is NumPy's `a @ b`. If `b` is a constant matrix, it becomes a dense layer."""
    if isinstance(b, Constant) and b.array.ndim == 2:
        return add_dense(translation, a, b)
    # A vector on the left acts as a row, and one on the right as a column. The added axis is dropped afterwards.
    a_is_vector = translation.rank(a) == 1
    b_is_vector = translation.rank(b) == 1
    rank = max(translation.rank(a), translation.rank(b), 2)
    # The product is over the last two axes, so it would mix the samples of an activation (a `Computed`) with fewer than
    # three. The import then starts again, and treats the whole tensor as one sample.
    translation.require_separate_samples(all(translation.rank(x) >= 3 for x in (a, b) if isinstance(x, Computed)))
    if a_is_vector:
        a = translation.reshape(a, (1, *a.shape)) if isinstance(a, Computed) else constant_array(a)[None]
    if b_is_vector:
        b = translation.reshape(b, (*b.shape, 1)) if isinstance(b, Computed) else constant_array(b)[:, None]
    # A constant on either side is stored as a trainable weight.
    left = translation.operand(a, rank, "parameter")
    right = translation.operand(b, rank, "parameter")
    y = translation.add(MatMul(), left, right)
    rows = () if a_is_vector else y.shape[-2:-1]
    columns = () if b_is_vector else y.shape[-1:]
    return translation.reshape(y, (*y.shape[:-2], *rows, *columns))


def transposed_matrix(translation: Translation, x: Value) -> Value:
    """Return `x` with its last two axes swapped: by a new layer for an activation, and at once for a constant.

    A tensor with fewer than two axes is returned as it is.
    """
    if translation.rank(x) < 2:
        return x
    if isinstance(x, Computed):
        # `x.shape` leaves out any batch axis. `sample_axis` numbers an ONNX axis that way, and raises for the batch.
        order = (*range(len(x.shape) - 2), translation.sample_axis(x, -1), translation.sample_axis(x, -2))
        return translation.add(Transpose(order), x)
    x = cast(Constant, x)
    return Constant(x.name, constant_array(x).swapaxes(-1, -2), x.role)


def scaled(translation: Translation, x: Value, factor: float) -> Value:
    """Return `x` times `factor`: by a new layer for an activation, and at once for a constant."""
    if factor == 1:
        return x
    if isinstance(x, Computed):
        return add_binary_op(translation, "Mul", x, factor)
    x = cast(Constant, x)
    return Constant(x.name, factor * constant_array(x).astype(np.float32), x.role)


@converts("Gemm")
def gemm(
    translation: Translation,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Computed | np.ndarray:
    """Convert ONNX's Gemm: alpha * a @ b + beta * c, where `transA` and `transB` first transpose `a` and `b`.

    In the usual case `b` is a constant weight and `c` a constant bias, and it becomes a single dense layer.
    """
    # From opset 29 on, ONNX lets `a` have any rank from 1 up.
    are_matrices = translation.rank(b) == 2 and (translation.rank(a) == 2 or translation.opset >= 29)
    need(are_matrices, "its inputs must be matrices")
    if transA:
        a = transposed_matrix(translation, a)
    if transB:
        b = transposed_matrix(translation, b)
    b = scaled(translation, b, alpha)
    c = scaled(translation, c, beta) if c and beta else None
    if isinstance(b, Constant) and isinstance(c, Constant):
        output_count = b.array.shape[1]
        if c.array.shape in [(output_count,), (1, output_count)]:
            return add_dense(translation, a, b, bias=c)
    product: Computed | np.ndarray
    if isinstance(a, Computed) or isinstance(b, Computed):
        product = matmul(translation, a, b)
    else:
        product = constant_array(a) @ constant_array(b)
    return product if c is None else add_binary_op(translation, "Add", product, c)


@converts("Dropout")
def dropout(
    translation: Translation,
    x: Computed,
    ratio: Setting | None = None,
    training_mode: Setting | None = None,
    *,
    seed: int = 0,
) -> Computed:
    """Convert ONNX's Dropout to a layer that acts only in training. Its `seed` is ignored.

    A true `training_mode` would make it drop values in prediction too, and is refused unless the ratio is 0.
    """
    probability = 0.5 if ratio is None else constant_number(ratio)
    if training_mode is not None and constant_number(training_mode) and probability:
        raise Unsupported("training_mode makes its prediction random")
    return translation.add(Dropout(probability), require_computed(x))
