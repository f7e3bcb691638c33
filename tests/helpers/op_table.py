"""One row for each op: how to draw a case of it, and what it means in float64 NumPy.

The forward, gradient, checkpoint and ONNX tests all run from this table.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st
from ml_dtypes import bfloat16

from tipe.ops import OPS

erf = np.vectorize(math.erf)


@dataclass
class Case:
    """`reference` takes the activations, with their batch axis, and then the stored tensors."""

    op: object
    shapes: list
    reference: Callable
    weights: tuple = ()
    statistics: int = 0
    positive: bool = False  # whether the op needs positive inputs
    training: Callable | None = None  # what it computes while training, where that differs
    whole: bool = False  # whether the inputs are whole numbers, so that some are equal or 0
    constant: bool = False  # whether its gradient is 0 by definition
    for_batch: Callable | None = None  # makes the op from the batch size, if it needs that


def number(draw, low, high):
    return draw(st.integers(low, high))


def any_shape(draw, low=1, high=3):
    return tuple(draw(st.lists(st.integers(1, 5), min_size=low, max_size=high)))


def windows(x, kernel, stride, padding, dilation, plane, fill):
    """[batch, channel, tap row, tap column, row, column]"""
    far = [p * s + k * d for p, s, k, d in zip(plane, stride, kernel, dilation, strict=True)]
    x = np.pad(x, [(0, 0), (0, 0), (padding[0], far[0]), (padding[1], far[1])], constant_values=fill)
    rows, columns = (
        np.add.outer(np.arange(k) * d, np.arange(p) * s)
        for k, d, p, s in zip(kernel, dilation, plane, stride, strict=True)
    )
    return x[:, :, rows[:, None, :, None], columns[None, :, None, :]]


def convolution(
    channels, outputs, size, kernel, stride=(1, 1), padding=(0, 0, 0, 0), dilation=(1, 1), groups=1, bias=True
):
    plane = [
        (size[i] + padding[i] + padding[i + 2] - (kernel[i] - 1) * dilation[i] - 1) // stride[i] + 1 for i in (0, 1)
    ]

    def reference(x, w, b=None):
        taps = windows(x, kernel, stride, padding, dilation, plane, 0).reshape(len(x), groups, -1, math.prod(plane))
        y = (w.reshape(groups, outputs // groups, -1) @ taps).reshape(len(x), outputs, *plane)
        return y if b is None else y + b[:, None, None]

    weights = ((outputs, channels // groups, *kernel), (outputs,))[: 1 + bias]
    return Case(OPS["Conv"](stride, padding, dilation, groups), [(channels, *size)], reference, weights)


def draw_window(draw, pooling=False):
    kernel, stride, dilation = ((number(draw, 1, high), number(draw, 1, high)) for high in (4, 3, 2))
    extent = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
    padding = tuple(number(draw, 0, extent[i % 2] - 1 if pooling else 3) for i in range(4))
    size = [max(dilation[i], extent[i] - padding[i] - padding[i + 2]) + number(draw, 0, 7) for i in (0, 1)]
    return size, kernel, stride, padding, dilation


def conv(draw):
    kind, bias = draw(st.sampled_from(["any", "depthwise", "pointwise", "winograd"])), draw(st.booleans())
    if kind == "any":
        groups = number(draw, 1, 3)
        return convolution(groups * number(draw, 1, 5), groups * number(draw, 1, 14), *draw_window(draw), groups, bias)
    if kind == "depthwise":
        channels = number(draw, 1, 9)
        return convolution(channels, channels, *draw_window(draw), channels, bias)
    channels, size = (number(draw, 14, 70), number(draw, 14, 70)), (number(draw, 5, 13), number(draw, 5, 13))
    if kind == "pointwise":
        return convolution(*channels, size, (1, 1), (number(draw, 1, 2),) * 2, bias=bias)
    padding = tuple(number(draw, 0, 3) for _ in range(4))
    return convolution(*channels, size, (draw(st.sampled_from([3, 5])),) * 2, padding=padding, bias=bias)


def conv_transpose(draw):
    size, kernel, stride, _, dilation = draw_window(draw)
    groups, extra = number(draw, 1, 2), (number(draw, 0, 2), number(draw, 0, 2))
    channels, outputs = number(draw, 1, 20), number(draw, 1, 20)
    if draw(st.booleans()):
        kernel, dilation, extra = stride, (1, 1), (0, 0)
    full = [(size[i] - 1) * stride[i] + (kernel[i] - 1) * dilation[i] + 1 + extra[i] for i in (0, 1)]
    top, left, bottom, right = (min(draw(st.sampled_from([0, 0, 1, 2])), (full[i % 2] - 1) // 2) for i in range(4))

    def reference(x, w, b=None):
        y = np.zeros((len(x), groups, outputs, *full))
        for i, j in np.ndindex(kernel):
            spread = y[..., i * dilation[0] :: stride[0], j * dilation[1] :: stride[1]][..., : size[0], : size[1]]
            taps = w[:, :, i, j].reshape(groups, channels, outputs)
            spread += np.einsum("ngchw,gco->ngohw", x.reshape(len(x), groups, channels, *size), taps)
        y = y.reshape(len(x), -1, *full)[..., top : full[0] - bottom, left : full[1] - right]
        return y if b is None else y + b[:, None, None]

    weights = ((groups * channels, outputs, *kernel), (groups * outputs,))[: number(draw, 1, 2)]
    op = OPS["ConvTranspose"](stride, (top, left, bottom, right), dilation, groups, extra)
    return Case(op, [(groups * channels, *size)], reference, weights)


def resize(draw):
    shape, kind = any_shape(draw, 3), draw(st.sampled_from(["half_pixel", "align_corners", "asymmetric"]))
    sizes = (draw(st.sampled_from([shape[0], shape[0], 3])), number(draw, 1, 11), number(draw, 1, 11))

    def reference(x):
        for axis, (m, n) in enumerate(zip(shape, sizes, strict=True), 1):
            places = {"half_pixel": (np.arange(n) + 0.5) * m / n - 0.5, "asymmetric": np.arange(n) * m / n}
            matrix = [np.interp(places.get(kind, np.linspace(0, m - 1, n)), range(m), row) for row in np.eye(m)]
            x = np.moveaxis(np.moveaxis(x, axis, -1) @ np.array(matrix), -1, axis)
        return x

    return Case(OPS["Resize"](sizes, kind), [shape], reference)


def narrow(draw):
    kind = draw(st.sampled_from([np.float16, bfloat16]))

    def reference(x):  # with the gradient of the identity, as for Round
        return x.astype(np.float32).astype(kind).astype(float) + x - x.astype(np.float32)

    return Case(OPS["Narrow"](kind is bfloat16), [any_shape(draw)], reference)


def dense(draw):
    inputs, outputs = (draw(st.integers(1, 40) | st.integers(120, 600)) for _ in range(2))
    weights = ((outputs, inputs), (outputs,))[: number(draw, 1, 2)]
    return Case(OPS["Dense"](), [(*any_shape(draw, 0, 1), inputs)], lambda x, w, b=0: x @ w.T + b, weights)


def matmul(draw):
    stack, m, k, n = any_shape(draw, 0, 2), number(draw, 1, 5), number(draw, 1, 70), number(draw, 1, 20)
    a, b = (tuple(draw(st.sampled_from([size, 1])) for size in stack) for _ in range(2))
    return Case(OPS["MatMul"](), [(*a, m, k), (*b, k, n)], np.matmul)


def pool(name):
    def row(draw):
        size, kernel, stride, padding, dilation = draw_window(draw, pooling=True)
        if number(draw, 0, 3) == 0:
            size, kernel, stride, padding, dilation = [2 * n for n in size], (2, 2), (2, 2), (0, 0, 0, 0), (1, 1)
        ceil_mode, counts_padding = draw(st.booleans()), draw(st.booleans())
        if ceil_mode and dilation == (1, 1) and not any(padding):  # a window may then pass the whole input
            size = [max(1, k - s + 1) + number(draw, 0, 2) for k, s in zip(kernel, stride, strict=True)]
        plane = []
        for i in (0, 1):
            count = (size[i] + padding[i] + padding[i + 2] - (kernel[i] - 1) * dilation[i] - 1) / stride[i] + 1
            fits = ceil_mode and (math.ceil(count) - 1) * stride[i] < size[i] + padding[i]
            plane.append(math.ceil(count) if fits else math.floor(count))

        def reference(x):
            if name == "MaxPool":
                return windows(x, kernel, stride, padding, dilation, plane, -np.inf).max(axis=(2, 3))
            x = np.pad(
                x, [(0, 0), (0, 0), padding[::2], padding[1::2]], constant_values=0 if counts_padding else np.nan
            )
            return np.nanmean(windows(x, kernel, stride, (0, 0), dilation, plane, np.nan), axis=(2, 3))

        flags = [ceil_mode] + [counts_padding] * (name == "AveragePool")
        return Case(OPS[name](kernel, stride, padding, dilation, *flags), [(number(draw, 1, 4), *size)], reference)

    return row


def batch_norm(draw):
    shape = (number(draw, 1, 20), *draw(st.sampled_from([(), (3, 4), (1, 1), (7,)])))
    axes = (0, *range(2, len(shape) + 1))

    def reference(x, *tensors):
        scale, shift, mean, variance = (np.expand_dims(t, axes) for t in tensors)
        return (x - mean) / np.sqrt(variance + 0.01) * scale + shift

    def training(x, scale, shift, *running):
        return reference(x, scale, shift, *((x.mean(axes), x.var(axes)) if x[:, 0].size > 1 else running))

    return Case(OPS["BatchNorm"](0.01), [shape], reference, (shape[:1],) * 2, statistics=2, training=training)


def along_axis(name, function, *settings):
    def row(draw):
        shape = any_shape(draw)
        axis = number(draw, 0, len(shape) - 1)
        return Case(OPS[name](axis, *settings), [shape], lambda x: function(x, axis + 1))

    return row


def log_softmax(x, axis):
    return x - np.log(np.exp(x).sum(axis, keepdims=True))


def lrn(draw):
    size, beta = draw(st.sampled_from([1, 3, 5])), draw(st.sampled_from([0.75, 0.6]))

    def reference(x):
        squares = np.pad(x * x, [(0, 0), (size // 2, size // 2), (0, 0), (0, 0)])
        return x / (2 + 0.5 / size * sum(squares[:, i : i + x.shape[1]] for i in range(size))) ** beta

    return Case(OPS["LocalResponseNorm"](0, size, 0.5, beta, 2), [(number(draw, 1, 9), 2, 3)], reference)


def unary(name, function, *settings, **options):
    return lambda draw: Case(OPS[name](*settings), [any_shape(draw)], function, **options)


def gelu(draw):
    if draw(st.booleans()):
        return unary("Gelu", lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))), True)(draw)
    return unary("Gelu", lambda x: x / 2 * (1 + erf(x / 2**0.5)))(draw)


def binary(name, function, **options):
    def row(draw):
        shape = any_shape(draw, 1, 4)
        a, b = (tuple(draw(st.sampled_from([size, size, 1])) for size in shape) for _ in range(2))
        a = shape if name == "PRelu" else a
        if draw(st.booleans()):
            return Case(OPS[name](), [a], function, (b[number(draw, 0, len(b)) :],), **options)
        return Case(OPS[name](), [a, b], function, **options)

    return row


def reshape(draw):
    shape = any_shape(draw)
    to = draw(st.sampled_from([(math.prod(shape),), (1, *shape[::-1])]))
    return Case(OPS["Reshape"](to), [shape], lambda x: x.reshape(-1, *to))


def transpose(draw):
    shape = any_shape(draw, 1, 5)
    order = draw(st.permutations(range(len(shape))))
    return Case(OPS["Transpose"](order), [shape], lambda x: x.transpose(0, *(axis + 1 for axis in order)))


def slice_(draw):
    shape, step = any_shape(draw), draw(st.sampled_from([1, 2, -1, -2]))
    axis = number(draw, 0, len(shape) - 1)
    start = number(draw, 0, shape[axis] - 1)
    count = number(draw, 1, len(range(shape[axis])[start::step]))
    lead = (slice(None),) * (axis + 1)
    return Case(OPS["Slice"](axis, start, count, step), [shape], lambda x: x[*lead, start::step][*lead, :count])


def take(draw):
    shape = any_shape(draw)
    axis = number(draw, 0, len(shape) - 1)
    indices = draw(st.lists(st.integers(0, shape[axis] - 1), min_size=1, max_size=7))
    return Case(OPS["Take"](axis, indices), [shape], lambda x: x.take(indices, axis + 1))


def pad(draw):
    shape, mode = any_shape(draw), draw(st.sampled_from(["constant", "reflect", "edge"]))
    before, after = ([number(draw, 0, size - 1) for size in shape] for _ in range(2))
    options = {"constant_values": 1.5} if mode == "constant" else {}
    sides = [(0, 0), *zip(before, after, strict=True)]
    return Case(OPS["Pad"](before, after, mode, 1.5), [shape], lambda x: np.pad(x, sides, mode, **options))


def upsample(draw):
    factors = (1, number(draw, 1, 3), number(draw, 1, 3))
    return Case(OPS["Upsample"](factors), [any_shape(draw, 3)], lambda x: np.kron(x, np.ones(factors)))


def concat(draw):
    shape = any_shape(draw)
    axis = number(draw, 0, len(shape) - 1)
    shapes = [(*shape[:axis], size, *shape[axis + 1 :]) for size in any_shape(draw)]
    if draw(st.booleans()):
        return Case(OPS["Concat"](axis), shapes, lambda *parts: np.concatenate(parts, axis + 1))

    def with_weight(*parts):
        return np.concatenate([*parts[:-1], np.broadcast_to(parts[-1], (len(parts[0]), *shape))], axis + 1)

    return Case(OPS["Concat"](axis), shapes, with_weight, (shape,))


def reduction(name, function):
    def row(draw):
        shape = any_shape(draw)
        subsets = [c for n in range(len(shape)) for c in itertools.combinations(range(len(shape)), n + 1)]
        axes = draw(st.sampled_from(subsets))
        return Case(OPS[name](axes), [shape], lambda x: function(x, tuple(axis + 1 for axis in axes), keepdims=True))

    return row


def draw_window_nd(draw, pooling=False):
    axes = draw(st.sampled_from([1, 3]))
    kernel, stride, dilation = (tuple(number(draw, 1, high) for _ in range(axes)) for high in (3, 3, 2))
    extent = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
    padding = tuple(number(draw, 0, extent[i % axes] // 2 if pooling else 2) for i in range(2 * axes))
    size = [extent[i] + number(draw, 0, 4) for i in range(axes)]
    return size, kernel, stride, padding, dilation


def taps_nd(x, kernel, stride, padding, dilation, fill, ceil_mode=False):
    """[batch, channel, *output, *kernel]. What a window reads past the padding, in ceil mode, is NaN."""
    axes = len(kernel)
    sizes = x.shape[2:]
    x = np.pad(x, [(0, 0), (0, 0), *zip(padding[:axes], padding[axes:], strict=True)], constant_values=fill)
    for i, (k, s, d) in enumerate(zip(kernel, stride, dilation, strict=True)):
        count = (x.shape[2 + i] - (k - 1) * d - 1) / s + 1
        fits = ceil_mode and (math.ceil(count) - 1) * s < sizes[i] + padding[i]
        places = np.add.outer(np.arange(math.ceil(count) if fits else math.floor(count)) * s, np.arange(k) * d)
        x = np.pad(x, [(0, s * (axis == 2 + i)) for axis in range(x.ndim)], constant_values=np.nan)
        x = np.moveaxis(x.take(places, 2 + i), 3 + i, -1)
    return x


def conv_nd(draw):
    size, kernel, *window = draw_window_nd(draw)
    groups, channels, outputs = number(draw, 1, 3), number(draw, 1, 5), number(draw, 1, 9)

    def reference(x, w, b=None):
        taps = taps_nd(x, kernel, *window, 0)
        flat = taps.reshape(len(x), groups, channels, -1, math.prod(kernel))
        y = np.einsum("ngcpk,gock->ngop", flat, w.reshape(groups, outputs, channels, -1))
        y = y.reshape(len(x), groups * outputs, -1) + (0 if b is None else b[:, None])
        return y.reshape(len(x), -1, *taps.shape[2 : 2 + len(kernel)])

    weights = ((groups * outputs, channels, *kernel), (groups * outputs,))[: number(draw, 1, 2)]
    return Case(OPS["ConvNd"](*window, groups), [(groups * channels, *size)], reference, weights)


def pool_nd(name):
    def row(draw):
        size, kernel, *window = draw_window_nd(draw, pooling=True)
        ceil_mode, counts_padding = draw(st.booleans()), name == "AveragePoolNd" and draw(st.booleans())

        def reference(x):
            taps = taps_nd(x, kernel, *window, 0 if counts_padding else np.nan, ceil_mode)
            return (np.nanmax if name == "MaxPoolNd" else np.nanmean)(taps, tuple(range(-len(kernel), 0)))

        flags = [ceil_mode] + [counts_padding] * (name == "AveragePoolNd")
        return Case(OPS[name](*window, kernel, *flags), [(number(draw, 1, 4), *size)], reference)

    return row


def depth_to_space(draw):
    factor, (channels, height, width) = number(draw, 1, 3), any_shape(draw, 3)

    def reference(x):
        y = np.zeros((len(x), channels, height * factor, width * factor))
        for i, j in np.ndindex(factor, factor):
            y[:, :, i::factor, j::factor] = x[:, i * factor + j :: factor**2]
        return y

    return Case(OPS["DepthToSpace"](factor), [(channels * factor**2, height, width)], reference)


def batch_sum(draw):
    mean = draw(st.booleans())
    return unary("BatchSum", lambda x: np.broadcast_to(x.mean(0) if mean else x.sum(0), x.shape), mean)(draw)


def pairwise(draw):
    return Case(None, [(number(draw, 1, 70),)] * 2, lambda a, b: a @ b.T, for_batch=OPS["Pairwise"])


def scramble(key):
    """SplitMix64."""
    key = key + np.uint64(0x9E3779B97F4A7C15)
    key = (key ^ key >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    key = (key ^ key >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return key ^ key >> np.uint64(31)


def noise(draw):
    """For seed 0, the first step and the second node. test_objectives.py covers the numbers' distribution."""
    shape, normal = any_shape(draw), draw(st.booleans())

    def reference(x):
        node_key = scramble(scramble(scramble(np.zeros(1, np.uint64))) + np.uint64(2))
        keys = scramble(node_key + np.arange(len(x), dtype=np.uint64))[:, None]
        bits = keys.astype(np.uint32) + np.arange(2 * math.prod(shape), dtype=np.uint32) * np.uint32(0x9E3779B9)
        bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B) + (keys >> np.uint64(32)).astype(np.uint32)
        uniform = ((bits ^ bits >> 13) * np.uint32(0xC2B2AE35) >> 9) / 2**23
        first, second = uniform[:, ::2], uniform[:, 1::2]
        return (np.sqrt(-2 * np.log1p(-first)) * np.sin(np.pi * (second - 0.5)) if normal else first).reshape(
            -1, *shape
        )

    return Case(OPS["Noise"](shape, normal), [(1,)], reference, constant=True)


# These are random, or read the whole batch. Only the engine runs them, and no export can hold them.
NOT_EXPORTED = {"Noise", "BatchSum", "BatchMax", "Pairwise"}

TABLE = {
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "Resize": resize,
    "Narrow": narrow,
    "Dense": dense,
    "MatMul": matmul,
    "MaxPool": pool("MaxPool"),
    "AveragePool": pool("AveragePool"),
    "BatchNorm": batch_norm,
    "Softmax": along_axis("Softmax", lambda x, axis: np.exp(log_softmax(x, axis))),
    "LogSoftmax": along_axis("LogSoftmax", log_softmax),
    "L2Normalize": along_axis(
        "L2Normalize", lambda x, axis: x / np.maximum(np.linalg.norm(x, axis=axis, keepdims=True), 0.5), 0.5
    ),
    "Standardize": along_axis(
        "Standardize", lambda x, a: (x - x.mean(a, keepdims=True)) / np.sqrt(x.var(a, keepdims=True) + 0.1), 0.1
    ),
    "LocalResponseNorm": lrn,
    "Relu": unary("Relu", lambda x: np.maximum(x, 0)),
    "LeakyRelu": unary("LeakyRelu", lambda x: np.maximum(x, 0.2 * x), 0.2),
    "Clip": unary("Clip", lambda x: np.clip(x, -0.5, 1), -0.5, 1),
    "Elu": unary("Elu", lambda x: np.where(x > 0, x, 0.7 * np.expm1(x)), 0.7),
    "Gelu": gelu,
    "HardSigmoid": unary("HardSigmoid", lambda x: np.clip(0.2 * x + 0.4, 0, 1), 0.2, 0.4),
    "HardSwish": unary("HardSwish", lambda x: x * np.clip(x + 3, 0, 6) / 6),
    "Tanh": unary("Tanh", np.tanh),
    "Sigmoid": unary("Sigmoid", lambda x: 1 / (1 + np.exp(-x))),
    "Silu": unary("Silu", lambda x: x / (1 + np.exp(-x))),
    "Softplus": unary("Softplus", lambda x: np.logaddexp(x, 0)),
    "Neg": unary("Neg", np.negative),
    "Abs": unary("Abs", np.abs),
    "Exp": unary("Exp", np.exp),
    "Log": unary("Log", np.log, positive=True),
    "Sqrt": unary("Sqrt", np.sqrt, positive=True),
    "Reciprocal": unary("Reciprocal", np.reciprocal, positive=True),
    "Erf": unary("Erf", erf),
    # Its gradient is by definition that of the identity, which this has too, for a small step from float32 inputs.
    "Round": unary("Round", lambda x: np.rint(x) + x - x.astype(np.float32)),
    "Quantize": unary("Quantize", lambda x: np.clip(np.rint(x) + x - x.astype(np.float32), -100, 155), 100),
    "Dropout": unary("Dropout", lambda x: x, 0.0),  # test_kernels.py covers the random part
    "Add": binary("Add", np.add),
    "Sub": binary("Sub", np.subtract),
    "Mul": binary("Mul", np.multiply),
    "Div": binary("Div", np.divide, positive=True),
    "Max": binary("Max", np.maximum),
    "Min": binary("Min", np.minimum),
    "Pow": binary("Pow", np.power, positive=True),
    "PRelu": binary("PRelu", lambda x, slope: np.where(x > 0, x, slope * x)),
    "Reshape": reshape,
    "Transpose": transpose,
    "Slice": slice_,
    "Take": take,
    "Pad": pad,
    "Upsample": upsample,
    "Concat": concat,
    "Sum": reduction("Sum", np.sum),
    "Mean": reduction("Mean", np.mean),
    "ConvNd": conv_nd,
    "MaxPoolNd": pool_nd("MaxPoolNd"),
    "AveragePoolNd": pool_nd("AveragePoolNd"),
    "DepthToSpace": depth_to_space,
    "Detach": unary("Detach", lambda x: x, constant=True),
    "Greater": binary("Greater", lambda a, b: 1.0 * (a > b), whole=True, constant=True),
    "Equal": binary("Equal", lambda a, b: 1.0 * (a == b), whole=True, constant=True),
    "Keep": binary("Keep", lambda a, b: np.where(np.rint(b), a, 0), whole=True),
    "Noise": noise,
    "BatchSum": batch_sum,
    "BatchMax": unary("BatchMax", lambda x: np.broadcast_to(x.max(0), x.shape)),
    "Pairwise": pairwise,
}
