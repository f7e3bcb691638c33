"""Converters for operators with weights, windows or statistics."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tipe.formats.onnx.import_maths import combine
from tipe.formats.onnx.translation import (
    Flow,
    Known,
    Translation,
    Unsupported,
    constant,
    converts,
    flow,
    integers,
    number,
)
from tipe.graph import Shape
from tipe.ops import OPS, Op
from tipe.ops.activation import Dropout
from tipe.ops.base import need
from tipe.ops.linear import Conv, ConvTranspose, Dense, MatMul
from tipe.ops.movement import Mean, Sum, Transpose
from tipe.ops.pooling import AveragePool, MaxPool
from tipe.ops.window import same_padding

AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def windowed(t: Translation, x: Flow, kernel: Shape, make: Callable[..., Op], *weights: str, **attributes: Any) -> Flow:
    """Apply `make(kernel, stride, padding, dilation)`, with a 1-D window as a 2-D one of height 1."""
    axes = len(kernel)
    if axes not in (1, 2):
        raise Unsupported(f"its window has {axes} axes; only 1 and 2 are supported")
    need(t.rank(flow(x)) == axes + 2, f"a window with {axes} axes does not fit its input")
    pads = attributes["pads"] or (0,) * 2 * axes
    kernel, stride, dilation = (
        (1, 1, *(s or ()))[-2:] for s in (kernel, attributes["strides"], attributes["dilations"])
    )
    if axes == 1:
        x, pads = t.reshape(x, (*x.shape[:-1], 1, x.shape[-1])), (0, pads[0], 0, pads[1])
    if attributes["auto_pad"] == "VALID":
        pads = (0, 0, 0, 0)
    elif attributes["auto_pad"] != "NOTSET":
        pads = same_padding(x.shape[-2:], kernel, stride, dilation)
        pads = pads if attributes["auto_pad"] == "SAME_UPPER" else pads[2:] + pads[:2]
    y = t.add(make(kernel, stride, pads, dilation), x, *weights)
    return y if axes == 2 else t.reshape(y, (*y.shape[:-2], y.shape[-1]))


def filters(t: Translation, weight: Any, bias: Any, kernel_shape: Shape) -> tuple[Shape, list[Any]]:
    """A convolution's kernel size, and its stored tensors. One of a single axis gets a height of 1."""
    kernel = constant(weight, "its weight").shape[2:]
    need(kernel_shape in ((), kernel), f"kernel_shape is {kernel_shape}, but the weight's is {kernel}")
    weights = [t.store(weight, "parameter", lambda w: w[:, :, None] if w.ndim == 3 else w)]
    return kernel, weights if bias is None else [*weights, t.store(bias, "parameter")]


@converts("Conv", auto_pad=AUTO_PADS)
def conv(
    t: Translation,
    x: Flow,
    weight: Any,
    bias: Any = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Shape = (),
    group: int = 1,
    kernel_shape: Shape = (),
    pads: Shape = (),
    strides: Shape = (),
) -> Flow:
    kernel, weights = filters(t, weight, bias, kernel_shape)
    window = {"auto_pad": auto_pad, "dilations": dilations, "pads": pads, "strides": strides}
    return windowed(t, x, kernel, lambda _, *sizes: Conv(*sizes, groups=group), *weights, **window)  # type: ignore[misc]


@converts("ConvTranspose", auto_pad=AUTO_PADS)
def conv_transpose(
    t: Translation,
    x: Flow,
    weight: Any,
    bias: Any = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Shape = (),
    group: int = 1,
    kernel_shape: Shape = (),
    output_padding: Shape = (),
    output_shape: Shape = (),
    pads: Shape = (),
    strides: Shape = (),
) -> Flow:
    kernel, weights = filters(t, weight, bias, kernel_shape)
    plane = np.array((1, *flow(x).shape[-len(kernel) :])[-2:])

    def make(taps: Shape, stride: Any, padding: Any, dilation: Any) -> Op:
        extra = np.array((0, 0, *output_padding)[-2:])
        if output_shape or auto_pad.startswith("SAME"):  # the padding is then what is left over
            wanted = (1, *output_shape[-len(kernel) :])[-2:] if output_shape else plane * stride
            total = (plane - 1) * stride + (np.array(taps) - 1) * dilation + 1 + extra - wanted
            if output_shape:
                extra = extra + (-total).clip(0)
            total = total.clip(0)
            first = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            padding = (*first, *(total - first))
        return ConvTranspose(stride, padding, dilation, group, tuple(extra))

    given = "VALID" if auto_pad != "NOTSET" else auto_pad
    return windowed(t, x, kernel, make, *weights, auto_pad=given, dilations=dilations, pads=pads, strides=strides)


@converts("MaxPool", "AveragePool", auto_pad=AUTO_PADS)
def pool(
    t: Translation,
    x: Flow,
    *,
    kernel_shape: Shape,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Shape = (),
    pads: Shape = (),
    storage_order: int = 0,  # concerns only the indices, which are refused if anything reads them
    strides: Shape = (),
) -> Flow:
    def make(*sizes: Any) -> Op:
        if t.node.op == "MaxPool":
            return MaxPool(*sizes, ceil_mode=bool(ceil_mode))  # type: ignore[misc]
        return AveragePool(*sizes, ceil_mode=bool(ceil_mode), count_include_pad=bool(count_include_pad))  # type: ignore[misc]

    return windowed(t, x, kernel_shape, make, auto_pad=auto_pad, dilations=dilations, pads=pads, strides=strides)


@converts("GlobalAveragePool")
def global_average_pool(t: Translation, x: Flow) -> Flow:
    return t.add(Mean(tuple(t.axis(x, axis) for axis in range(2, t.rank(x)))), x)


@converts("GlobalMaxPool")
def global_max_pool(t: Translation, x: Flow) -> Flow:
    return largest(t, x, [t.axis(x, axis) for axis in range(2, t.rank(x))])


def largest(t: Translation, x: Flow, axes: list[int]) -> Flow:
    """The maximum over `axes`, which stay at size 1, as a pool over them."""
    result = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    order = sorted(range(len(x.shape)), key=lambda axis: axis in axes)
    if order != sorted(order):
        x = t.add(Transpose(tuple(order)), x)
    length = math.prod(x.shape) // math.prod(result)
    rows = (math.prod(result), 1, length) if t.batched else (1, math.prod(result), 1, length)  # as ONNX needs it
    return t.reshape(t.add(MaxPool((1, length), (1, 1)), t.reshape(x, rows)), result)


@converts("ReduceMean", "ReduceSum", "ReduceMax", "ReduceL2")
def reduce(t: Translation, x: Flow, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Flow:
    listed = integers(axes) or (() if noop_with_empty_axes else range(t.rank(flow(x))))
    reduced = sorted({t.axis(x, axis) for axis in listed})
    if t.node.op == "ReduceL2":
        x = t.add(OPS["Mul"](), x, x)
    if reduced and t.node.op == "ReduceMax":
        x = largest(t, x, reduced)
    elif reduced:
        x = t.add((Mean if t.node.op == "ReduceMean" else Sum)(tuple(reduced)), x)
    if t.node.op == "ReduceL2":
        x = t.add(OPS["Sqrt"](), x)
    return x if keepdims else t.reshape(x, tuple(size for axis, size in enumerate(x.shape) if axis not in reduced))


@converts("MatMul")
def matmul(t: Translation, a: Any, b: Any) -> Flow:
    if isinstance(b, Known) and b.array.ndim == 2:
        t.axis(a, -1)
        return t.add(Dense(), a, t.store(b, "parameter", np.transpose))
    # A vector on the left is a row, and one on the right a column; that axis is dropped afterwards.
    row, column = t.rank(a) == 1, t.rank(b) == 1
    rank = max(t.rank(a), t.rank(b), 2)
    t.keep_apart(all(t.rank(x) >= 3 for x in (a, b) if isinstance(x, Flow)))
    if row:
        a = t.reshape(a, (1, *a.shape)) if isinstance(a, Flow) else constant(a)[None]
    if column:
        b = t.reshape(b, (*b.shape, 1)) if isinstance(b, Flow) else constant(b)[:, None]
    y = t.add(MatMul(), t.operand(a, rank, "parameter"), t.operand(b, rank, "parameter"))
    rows, columns = () if row else y.shape[-2:-1], () if column else y.shape[-1:]
    return t.reshape(y, (*y.shape[:-2], *rows, *columns))


@converts("Gemm")
def gemm(
    t: Translation,
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Flow:
    def turned(x: Any, turn: int) -> Any:
        if not turn or t.rank(x) < 2:
            return x
        if isinstance(x, Flow):
            return t.add(Transpose((*range(len(x.shape) - 2), t.axis(x, -1), t.axis(x, -2))), x)
        return Known(x.name, constant(x).swapaxes(-1, -2), x.role)

    def scaled(x: Any, factor: float) -> Any:
        if factor != 1 and isinstance(x, Flow):
            return combine(t, "Mul", x, factor)
        return x if factor == 1 else Known(x.name, factor * constant(x).astype(np.float32), x.role)

    need(t.rank(b) == 2 and (t.rank(a) == 2 or t.opset >= 29), "its inputs must be matrices")
    a, b, c = turned(a, transA), scaled(turned(b, transB), alpha), scaled(c, beta) if c and beta else None
    if isinstance(b, Known) and isinstance(c, Known) and c.array.shape in [b.array.shape[1:], (1, b.array.shape[1])]:
        t.axis(a, -1)
        return t.add(Dense(), a, t.store(b, "parameter", np.transpose), t.store(c, "parameter", np.ravel))
    y = matmul(t, a, b) if isinstance(a, Flow) or isinstance(b, Flow) else constant(a) @ constant(b)
    return y if c is None else combine(t, "Add", y, c)


@converts("Dropout")
def dropout(t: Translation, x: Flow, ratio: Any = None, training_mode: Any = None, *, seed: int = 0) -> Flow:
    rate = 0.5 if ratio is None else number(ratio)
    if training_mode is not None and number(training_mode) and rate:
        raise Unsupported("training_mode makes its prediction random")
    return t.add(Dropout(rate), flow(x))
