"""The exporters, which write each of tipe's ops as nodes of ONNX's opset 17.

An exporter takes the `Writer`, the op, and the names of the op's inputs in the tipe graph. It returns the ONNX name of
its output. tipe's axes leave out the batch, so `writer.batch_axes` is added to each.
"""

import math
from collections.abc import Callable

import numpy as np
from onnx import TensorProto, helper

from tipe.formats.onnx.export_boxes import boxes
from tipe.formats.onnx.writer import Writer
from tipe.graph import Shape
from tipe.ops import Op, activation, linear, movement, normalization, pooling, resizing, volumes
from tipe.support.records import LARGEST_FLOAT

BEFORE_FIRST_ELEMENT = -(2**62)  # the end of a backward Slice that includes element 0; -1 would mean the last
COORDINATES_NOT_IN_OPSET = ("half_pixel_symmetric", "tf_half_pixel_for_nn")

Exporter = Callable[..., str]
EXPORTERS: dict[str, Exporter] = {}


def exports(ops: str) -> Callable[[Exporter], Exporter]:
    """Return a decorator that registers a function as the exporter for `ops`: tipe's op names, separated by spaces."""

    def register(function: Exporter) -> Exporter:
        """Enter `function` in EXPORTERS under each op's name, and return it unchanged."""
        for op in ops.split():
            EXPORTERS[op] = function
        return function

    return register


@exports("Relu LeakyRelu Elu HardSwish Tanh Sigmoid Softplus Neg Abs Exp Log Sqrt Reciprocal Erf Round")
def unary(writer: Writer, op: Op, x: str) -> str:
    """Write an elementwise function that has the same name and the same attributes in ONNX."""
    return writer.emit(op.kind, writer.activation(x), **vars(op))


@exports("Add Sub Mul Div Max Min Pow PRelu MatMul")
def binary(writer: Writer, op: Op, a: str, b: str) -> str:
    """Write an op of two inputs that broadcast together, under the same name in ONNX."""
    return writer.emit(op.kind, *writer.broadcast_operands(a, b))


@exports("Greater Equal")
def comparison(writer: Writer, op: Op, a: str, b: str) -> str:
    """Write a comparison, and a Cast of its truth values to 0 and 1."""
    truth = writer.emit(op.kind, *writer.broadcast_operands(a, b))
    return writer.emit("Cast", truth, to=helper.np_dtype_to_tensor_dtype(np.dtype(writer.dtype)))


@exports("Keep")
def keep(writer: Writer, op: Op, x: str, mask: str) -> str:
    """Write a Where that gives 0 where the `mask` is 0, and otherwise `x`."""
    x, mask = writer.broadcast_operands(x, mask)
    zero = writer.scalar(0)
    return writer.emit("Where", writer.emit("Equal", mask, zero), zero, x)


@exports("Dropout Detach")
def dropout(writer: Writer, op: Op, x: str) -> str:
    """Write no node, and return the input's ONNX name, for an op that does nothing in inference."""
    return writer.activation(x)


@exports("Clip")
def clip(writer: Writer, op: activation.Clip, x: str) -> str:
    """Write a Clip. A bound that is None becomes the empty name, by which ONNX leaves out an input."""
    x = writer.activation(x)
    low = "" if op.low is None else writer.scalar(op.low)
    high = "" if op.high is None else writer.scalar(op.high)
    return writer.emit("Clip", x, low, high)


@exports("HardSigmoid")
def hard_sigmoid(writer: Writer, op: activation.HardSigmoid, x: str) -> str:
    """Write a hard sigmoid as clip(alpha * x + beta, 0, 1).

    ONNX's own operator is avoided, since OpenCV mistakes a HardSigmoid that gates another tensor for a HardSwish.
    """
    scaled = writer.emit("Mul", writer.activation(x), writer.scalar(op.alpha))
    shifted = writer.emit("Add", scaled, writer.scalar(op.beta))
    return writer.emit("Clip", shifted, writer.scalar(0), writer.scalar(1))


@exports("Silu")
def silu(writer: Writer, op: Op, x: str) -> str:
    """Write SiLU, which opset 17 lacks, as x * sigmoid(x)."""
    return writer.emit("Mul", writer.activation(x), writer.emit("Sigmoid", writer.activation(x)))


@exports("Gelu")
def gelu(writer: Writer, op: activation.Gelu, x: str) -> str:
    """Write GELU, which opset 17 lacks, as x * (gate + 1) / 2.

    The gate is erf(x / sqrt(2)), or in the approximate form tanh(sqrt(2 / pi) * x * (1 + 0.044715 * x * x)).
    """
    x = writer.activation(x)
    if op.tanh:
        scaled_square = writer.emit("Mul", writer.emit("Mul", x, x), writer.scalar(0.044715))
        cubic = writer.emit("Mul", x, writer.emit("Add", scaled_square, writer.scalar(1)))
        gate = writer.emit("Tanh", writer.emit("Mul", cubic, writer.scalar(math.sqrt(2 / math.pi))))
    else:
        gate = writer.emit("Erf", writer.emit("Div", x, writer.scalar(math.sqrt(2))))
    doubled = writer.emit("Mul", x, writer.emit("Add", gate, writer.scalar(1)))
    return writer.emit("Mul", doubled, writer.scalar(0.5))


@exports("Conv ConvNd")
def conv(writer: Writer, op: linear.Conv | volumes.ConvNd, x: str, *weights: str) -> str:
    """Write a convolution, in float or quantised form. `weights` names its weight and any bias."""
    return writer.emit(
        "Conv",
        *writer.layer_inputs(x, *weights),
        kernel_shape=writer.shapes[weights[0]][2:],
        strides=op.stride,
        pads=op.padding,
        dilations=op.dilation,
        group=op.groups,
    )


@exports("ConvTranspose")
def conv_transpose(writer: Writer, op: linear.ConvTranspose, x: str, *weights: str) -> str:
    """Write a transposed convolution. `weights` names its weight and any bias.

    Runtimes need `output_padding` to be less than the stride. So each whole stride of it is written as one more row
    or column of zeros at the end of the input.
    """
    extra_input, output_padding = np.divmod(op.output_padding, op.stride)
    x = writer.activation(x)
    if extra_input.any():
        # ONNX's pads are the amounts before each of the axes N, C, H and W, and then those after each.
        x = writer.emit("Pad", x, writer.integers([0, 0, 0, 0, 0, 0, *extra_input]))
    return writer.emit(
        "ConvTranspose",
        x,
        *map(writer.weight, weights),
        kernel_shape=writer.shapes[weights[0]][2:],
        strides=op.stride,
        dilations=op.dilation,
        output_padding=output_padding.tolist(),
        pads=op.padding,
        group=op.groups,
    )


@exports("Narrow")
def narrow(writer: Writer, op: activation.Narrow, x: str) -> str:
    """Write a rounding to float16 or bfloat16, as a Cast to that type and a Cast back.

    `op.brain` chooses bfloat16. The cast back is to the export's own float type.
    """
    narrow_type = TensorProto.BFLOAT16 if op.brain else TensorProto.FLOAT16
    rounded = writer.emit("Cast", writer.activation(x), to=narrow_type)
    return writer.emit("Cast", rounded, to=helper.np_dtype_to_tensor_dtype(np.dtype(writer.dtype)))


@exports("Quantize")
def quantize(writer: Writer, op: activation.Quantize, x: str) -> str:
    """Write a rounding to 256 whole numbers, as a QuantizeLinear and a DequantizeLinear.

    They run from `-op.zero` to `255 - op.zero`, where `op.zero` is the zero point: the byte that stands for 0.
    """
    return writer.quantize_dequantize(writer.activation(x), op.zero)


@exports("Dense")
def dense(writer: Writer, op: Op, x: str, *weights: str) -> str:
    """Write a dense layer: a Gemm if its input is a matrix, and otherwise a MatMul with an Add for any bias.

    `weights` names its weight, of shape (outputs, inputs), and any bias. `writer.shapes` leave out the batch axis.
    """
    onnx_input, weight, *bias = writer.layer_inputs(x, *weights)
    if len(writer.shapes[x]) + writer.batch_axes == 2:
        return writer.emit("Gemm", onnx_input, weight, *bias, transB=1)
    product = writer.emit("MatMul", onnx_input, writer.emit("Transpose", weight, perm=(1, 0)))
    return writer.emit("Add", product, *bias) if bias else product


@exports("MaxPool AveragePool MaxPoolNd AveragePoolNd")
def pool(writer: Writer, op: pooling.Pooling | volumes.PoolingNd, x: str) -> str:
    """Write a max or average pool, as ONNX's own operator where runtimes agree on it, and otherwise from simpler ones.

    Runtimes refuse a dilated pool, or disagree on its result. The same holds for ceil mode, in which the last window
    hangs over the edge, in three cases: the padding counts in an average; the window is larger than the padded input;
    or the windows overhang along one axis but stop short of the edge along another.
    """
    axes = len(op.kernel)
    shape = writer.shapes[x]
    padded_size = np.add(shape[-axes:], op.padding[:axes]) + op.padding[axes:]
    extents = (np.array(op.kernel) - 1) * op.dilation + 1  # the pixels that a window spans, with its dilation
    # How far the last window reaches past the padded input. It is negative where the window stops short of the edge.
    overhangs = (np.array(op.shape(shape)[-axes:]) - 1) * op.stride + extents - padded_size
    ceil_mode = overhangs.max() > 0
    counts_padding = getattr(op, "count_include_pad", False)
    is_disputed_ceil_mode = ceil_mode and (counts_padding or (extents > padded_size).any() or overhangs.min() < 0)
    if max(op.dilation) > 1 or is_disputed_ceil_mode:
        return pool_from_simpler_ops(writer, op, x, overhangs)
    kind = op.kind.removesuffix("Nd")
    average_attributes = {} if kind == "MaxPool" else {"count_include_pad": int(counts_padding)}
    return writer.emit(
        kind,
        writer.activation(x),
        kernel_shape=op.kernel,
        strides=op.stride,
        pads=op.padding,
        ceil_mode=int(ceil_mode),
        **average_attributes,
    )


def pool_from_simpler_ops(
    writer: Writer, op: pooling.Pooling | volumes.PoolingNd, x: str, overhangs: np.ndarray
) -> str:
    """Write a pool without ONNX's ceil mode or its AveragePool, and return the name of its output.

    A max pool becomes a Pad with the lowest float, and then an unpadded MaxPool. An average pool becomes a depthwise
    convolution with ones, divided by the number of pixels that count in each window.
    `overhangs` says how far the last windows reach past the padded input along each axis. That much is padded too.
    """
    axes = len(op.kernel)
    before = op.padding[:axes]
    after = (op.padding[axes:] + overhangs.clip(0)).tolist()
    window = {"kernel_shape": op.kernel, "strides": op.stride, "dilations": op.dilation}
    if op.kind.startswith("MaxPool"):
        x = writer.activation(x)
        pads = writer.integers([0, 0, *before, 0, 0, *after])
        padded = writer.emit("Pad", x, pads, writer.scalar(-LARGEST_FLOAT))
        return writer.emit("MaxPool", padded, **window)
    channels, *sizes = writer.shapes[x][-axes - 1 :]
    ones = writer.constant(np.ones((channels, 1, *op.kernel)))
    sums = writer.emit("Conv", writer.activation(x), ones, **window, pads=[*before, *after], group=channels)
    divisors = np.ones(())
    for axis, size in enumerate(sizes):
        padding = (before[axis], 0, op.padding[axes + axis], 0)
        down = pooling.AveragePool(
            (op.kernel[axis], 1), (op.stride[axis], 1), padding, (op.dilation[axis], 1), op.ceil_mode
        )
        # `reach` has a row for each window along an axis. Column 2 is how many of its positions count in the average.
        counts = down.reach((1, size, 1), 0, getattr(op, "count_include_pad", False))[:, 2]
        divisors = np.multiply.outer(divisors, counts)
    return writer.emit("Div", sums, writer.constant(divisors))


@exports("BatchNorm")
def batch_norm(writer: Writer, op: normalization.BatchNorm, x: str, *tensors: str) -> str:
    """Write a BatchNormalization. `tensors` names its scale, bias, running mean and running variance.

    ONNX takes the channels as the second axis, so a graph without a batch axis gets one of size 1 for this node.
    """
    shape = writer.shapes[x]
    onnx_shape = shape if writer.batch_axes else (1, *shape)
    x = writer.reshape(writer.activation(x), shape, onnx_shape)
    onnx_momentum = 1 - op.momentum  # ONNX's is the weight of the old statistics
    y = writer.emit("BatchNormalization", x, *map(writer.weight, tensors), epsilon=op.epsilon, momentum=onnx_momentum)
    return writer.reshape(y, onnx_shape, shape)


@exports("LocalResponseNorm")
def lrn(writer: Writer, op: normalization.LocalResponseNorm, x: str) -> str:
    """Write a local response normalisation as ONNX's LRN."""
    return writer.emit("LRN", writer.activation(x), size=op.size, alpha=op.alpha, beta=op.beta, bias=op.bias)


@exports("L2Normalize")
def l2_normalize(writer: Writer, op: normalization.L2Normalize, x: str) -> str:
    """Write an L2 normalisation along one axis, as x / max(norm(x), epsilon)."""
    norm = writer.emit("ReduceL2", writer.activation(x), axes=[op.axis + writer.batch_axes])
    return writer.emit("Div", writer.activation(x), writer.emit("Clip", norm, writer.scalar(op.epsilon)))


@exports("Standardize")
def standardize(writer: Writer, op: normalization.Standardize, x: str) -> str:
    """Write a standardisation along one axis, to mean 0 and variance 1, as a LayerNormalization with a scale of ones.

    That operator works on the last axis. So any other axis is swapped with the last one before it, and back after it.
    """
    ones = writer.constant(np.ones(writer.shapes[x][op.axis]))
    axis = op.axis + writer.batch_axes
    order = list(range(len(writer.shapes[x]) + writer.batch_axes))
    order[axis], order[-1] = order[-1], order[axis]
    swapped = transposed(writer, writer.activation(x), order)
    return transposed(writer, writer.emit("LayerNormalization", swapped, ones, epsilon=op.epsilon), order)


def transposed(writer: Writer, x: str, order: list[int]) -> str:
    """Return the ONNX tensor `x` with its axes in the given `order`. No node is written if they are so already."""
    return x if order == sorted(order) else writer.emit("Transpose", x, perm=order)


@exports("Softmax LogSoftmax")
def softmax(writer: Writer, op: normalization.AlongAxis, x: str) -> str:
    """Write a Softmax or a LogSoftmax along the op's axis.

    tipe's axes leave out the batch axis, so `writer.batch_axes`, which is 1 or 0, is added.
    """
    return writer.emit(op.kind, writer.activation(x), axis=op.axis + writer.batch_axes)


@exports("Reshape")
def reshape(writer: Writer, op: movement.Reshape, x: str) -> str:
    """Write a reshape of each sample: a Flatten if it makes a batch of vectors, and otherwise a Reshape."""
    if writer.batch_axes and len(op.to) == 1 and len(writer.shapes[x]) > 1:
        return writer.emit("Flatten", writer.activation(x))
    return writer.reshape(writer.activation(x), writer.shapes[x], op.to)


@exports("Transpose")
def transpose(writer: Writer, op: movement.Transpose, x: str) -> str:
    """Write a Transpose of each sample's axes, which leaves any batch axis first."""
    order = [0] * writer.batch_axes + [axis + writer.batch_axes for axis in op.order]
    return transposed(writer, writer.activation(x), order)


@exports("Slice")
def slice_(writer: Writer, op: movement.Slice, x: str) -> str:
    """Write a Slice along one axis. tipe's op has a start, a count and a step, while ONNX needs an exclusive end."""
    last = op.start + (op.count - 1) * op.step
    end = last + 1 if op.step > 0 else last - 1
    if end < 0:
        end = BEFORE_FIRST_ELEMENT  # a very negative number, since ONNX would read -1 as the last element
    settings = (op.start, end, op.axis + writer.batch_axes, op.step)
    return writer.emit("Slice", writer.activation(x), *(writer.integers([setting]) for setting in settings))


@exports("Take")
def take(writer: Writer, op: movement.Take, x: str) -> str:
    """Write a choice of fixed indices along one axis as a Gather.

    tipe's axes leave out the batch axis, so `writer.batch_axes`, which is 1 or 0, is added.
    """
    return writer.emit("Gather", writer.activation(x), writer.integers(op.indices), axis=op.axis + writer.batch_axes)


@exports("Pad")
def pad(writer: Writer, op: movement.Pad, x: str) -> str:
    """Write a Pad, which leaves any batch axis as it is."""
    batch_padding = [0] * writer.batch_axes
    pads = writer.integers([*batch_padding, *op.before, *batch_padding, *op.after])
    return writer.emit("Pad", writer.activation(x), pads, writer.scalar(op.value), mode=op.mode)


@exports("Upsample")
def upsample(writer: Writer, op: movement.Upsample, x: str) -> str:
    """Write an upsampling that repeats each element a whole number of times, as a nearest-neighbour Resize."""
    scales = writer.constant([1] * writer.batch_axes + list(op.factors), np.float32)
    return writer.emit(
        "Resize",
        writer.activation(x),
        "",  # no region of interest
        scales,
        mode="nearest",
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
    )


@exports("DepthToSpace")
def depth_to_space(writer: Writer, op: movement.DepthToSpace, x: str) -> str:
    """Write a pixel shuffle as a DepthToSpace in the mode "CRD", which is PyTorch's order."""
    return writer.emit("DepthToSpace", writer.activation(x), blocksize=op.factor, mode="CRD")


@exports("Resize")
def resize(writer: Writer, op: resizing.Resize, x: str) -> str:
    """Write a linear resize: as ONNX's Resize where that is dependable, and otherwise as a blend of two Gathers."""
    shape = writer.shapes[x]
    y = writer.activation(x)
    # `op.sizes` is a sample's new shape, `op.scales` any stated factor for each axis, and `op.coordinates` ONNX's
    # `coordinate_transformation_mode`.
    if suits_onnx_resize(op, shape, writer.batch_axes):
        # Scales are written, since ONNX's sizes would include the batch size, which OpenCV needs to be fixed.
        scales = op.scales or scales_for(op.sizes, shape)
        scales_name = writer.constant([1] * writer.batch_axes + list(scales), np.float32)
        return writer.emit("Resize", y, "", scales_name, mode="linear", coordinate_transformation_mode=op.coordinates)
    for axis_pass in op.passes(shape):  # one for each axis that changes
        # Along this axis, new element i blends the old elements `lows[i]` and `highs[i]`, with weight `shares[i]` on
        # the latter.
        axis = axis_pass.axis + writer.batch_axes
        later_axis_count = len(shape) - axis_pass.axis - 1
        shares = axis_pass.shares.reshape(-1, *[1] * later_axis_count)
        low = writer.emit("Gather", y, writer.integers(axis_pass.lows.tolist()), axis=axis)
        high = writer.emit("Gather", y, writer.integers(axis_pass.highs.tolist()), axis=axis)
        weighted_low = writer.emit("Mul", low, writer.constant(1 - shares))
        weighted_high = writer.emit("Mul", high, writer.constant(shares))
        y = writer.emit("Add", weighted_low, weighted_high)
    return y


def suits_onnx_resize(op: resizing.Resize, shape: Shape, batch_axes: int) -> bool:
    """Return True if ONNX's Resize can do `op` on samples of the given `shape`.

    Runtimes resize only the height and width of NCHW images, and opset 17 lacks two of the coordinate modes.
    Any scales that the op states must also give its sizes, once they are floored as ONNX does.
    `batch_axes` is 1 if the ONNX tensor has a batch axis before `shape`, and otherwise 0.
    """
    if len(shape) + batch_axes != 4 or op.coordinates in COORDINATES_NOT_IN_OPSET:
        return False
    # A pass interpolates one axis, and turns its `shape` into the shape `result`. A scale near 1 can move the pixels
    # and yet keep the size. Such a pass is not left to ONNX's Resize either.
    for axis_pass in op.passes(shape):
        is_height_or_width = axis_pass.axis + batch_axes >= 2
        if not is_height_or_width or axis_pass.shape == axis_pass.result:
            return False
    if not op.scales:
        return True
    return np.floor(np.multiply(op.scales, shape, dtype=np.float32)).tolist() == list(op.sizes)


def scales_for(sizes: Shape, shape: Shape) -> list[float]:
    """Return the float32 ratios of the `sizes` to a `shape`, rounded up so that no size is floored to one less."""
    exact = np.divide(sizes, shape)
    scales = exact.astype(np.float32)
    return np.where(scales < exact, np.nextafter(scales, np.float32(np.inf)), scales).tolist()


@exports("Concat")
def concat(writer: Writer, op: movement.Concat, *inputs: str) -> str:
    """Write a Concat of the `inputs` along the op's axis.

    tipe's axes leave out the batch axis, so `writer.batch_axes`, which is 1 or 0, is added.
    """
    return writer.emit("Concat", *map(writer.activation, inputs), axis=op.axis + writer.batch_axes)


@exports("Sum Mean")
def reduce(writer: Writer, op: movement.Sum, x: str) -> str:
    """Write a sum or a mean over some axes, which stay at size 1. A mean over an image is a GlobalAveragePool."""
    axes = [axis + writer.batch_axes for axis in op.axes]
    # In opset 17, ReduceSum takes its axes as an input, and ReduceMean as an attribute.
    if op.kind == "Sum":
        return writer.emit("ReduceSum", writer.activation(x), writer.integers(axes))
    # These are the height and width of an NCHW tensor. `writer.shapes` leave out the batch axis.
    if sorted(axes) == [2, 3] and len(writer.shapes[x]) + writer.batch_axes == 4:
        return writer.emit("GlobalAveragePool", writer.activation(x))
    return writer.emit("ReduceMean", writer.activation(x), axes=axes)


EXPORTERS["Boxes"] = boxes
