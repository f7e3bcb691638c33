"""Each op in ONNX's opset 17: a function of (Writer, op, input names...) that returns its output's name."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from tipe.formats.onnx.export_boxes import boxes
from tipe.formats.onnx.writer import Writer
from tipe.graph import Shape
from tipe.ops import Op, activation, linear, movement, normalization, pooling, resizing
from tipe.support.records import LARGEST_FLOAT

Exporter = Callable[..., str]
EXPORTERS: dict[str, Exporter] = {}


def exports(ops: str) -> Callable[[Exporter], Exporter]:
    def register(function: Exporter) -> Exporter:
        EXPORTERS.update(dict.fromkeys(ops.split(), function))
        return function

    return register


@exports("Relu LeakyRelu Elu HardSwish Tanh Sigmoid Softplus Neg Abs Exp Log Sqrt Reciprocal Erf Round")
def same_name(w: Writer, op: Op, x: str) -> str:
    return w.emit(op.kind, w.value(x), **vars(op))


@exports("Add Sub Mul Div Max Min Pow PRelu MatMul")
def binary(w: Writer, op: Op, a: str, b: str) -> str:
    return w.emit(op.kind, *w.operands(a, b))


@exports("Dropout")
def dropout(w: Writer, op: Op, x: str) -> str:
    return w.value(x)


@exports("Clip")
def clip(w: Writer, op: activation.Clip, x: str) -> str:
    return w.emit("Clip", w.value(x), *("" if bound is None else w.number(bound) for bound in (op.low, op.high)))


@exports("HardSigmoid")
def hard_sigmoid(w: Writer, op: activation.HardSigmoid, x: str) -> str:
    """Spell it out, since OpenCV mistakes a HardSigmoid that gates another tensor for a HardSwish."""
    line = w.emit("Add", w.emit("Mul", w.value(x), w.number(op.alpha)), w.number(op.beta))
    return w.emit("Clip", line, w.number(0), w.number(1))


@exports("Silu")
def silu(w: Writer, op: Op, x: str) -> str:
    return w.emit("Mul", w.value(x), w.emit("Sigmoid", w.value(x)))


@exports("Gelu")
def gelu(w: Writer, op: activation.Gelu, x: str) -> str:
    x = w.value(x)
    if op.tanh:
        factor = w.emit("Add", w.emit("Mul", w.emit("Mul", x, x), w.number(0.044715)), w.number(1))
        gate = w.emit("Tanh", w.emit("Mul", w.emit("Mul", x, factor), w.number(math.sqrt(2 / math.pi))))
    else:
        gate = w.emit("Erf", w.emit("Div", x, w.number(math.sqrt(2))))
    return w.emit("Mul", w.emit("Mul", x, w.emit("Add", gate, w.number(1))), w.number(0.5))


@exports("Conv")
def conv(w: Writer, op: linear.Conv, x: str, *weights: str) -> str:
    window = {"kernel_shape": w.shapes[weights[0]][2:], "strides": op.stride, "pads": op.padding}
    return w.emit("Conv", *w.layer_inputs(x, *weights), **window, dilations=op.dilation, group=op.groups)


@exports("ConvTranspose")
def conv_transpose(w: Writer, op: linear.ConvTranspose, x: str, *weights: str) -> str:
    """Runtimes take less `output_padding` than the stride, so any more is spelt out."""
    settings = {"kernel_shape": w.shapes[weights[0]][2:], "strides": op.stride, "dilations": op.dilation}
    more = [extra // step for extra, step in zip(op.output_padding, op.stride, strict=True)]
    x = w.emit("Pad", w.value(x), w.integers([0] * 6 + more)) if any(more) else w.value(x)
    settings["output_padding"] = tuple(np.mod(op.output_padding, op.stride).tolist())
    return w.emit("ConvTranspose", x, *map(w.weight, weights), **settings, pads=op.padding, group=op.groups)


@exports("Narrow")
def narrow(w: Writer, op: activation.Narrow, x: str) -> str:
    y = w.emit("Cast", w.value(x), to=TensorProto.BFLOAT16 if op.brain else TensorProto.FLOAT16)
    return w.emit("Cast", y, to=helper.np_dtype_to_tensor_dtype(np.dtype(w.dtype)))


@exports("Quantize")
def quantize(w: Writer, op: activation.Quantize, x: str) -> str:
    return w.in_bytes(w.value(x), op.zero)


@exports("Dense")
def dense(w: Writer, op: Op, x: str, *weights: str) -> str:
    rows, weight, *bias = w.layer_inputs(x, *weights)
    if len(w.shapes[x]) + w.offset == 2:
        return w.emit("Gemm", rows, weight, *bias, transB=1)
    y = w.emit("MatMul", rows, w.emit("Transpose", weight, perm=(1, 0)))
    return w.emit("Add", y, *bias) if bias else y


@exports("MaxPool AveragePool")
def pool(w: Writer, op: pooling.Pooling, x: str) -> str:
    shape, window, is_max = w.shapes[x], op.window, op.kind == "MaxPool"
    plane, counts_padding = window.output(shape), getattr(op, "count_include_pad", False)
    # What the last windows overhang the padded input by; negative where they fall short of its edge.
    overhang = [(plane[i] - 1) * op.stride[i] + window.extent(i) - window.padded(shape)[i] for i in (0, 1)]
    ceil_mode, is_past = max(overhang) > 0, any(window.extent(i) > window.padded(shape)[i] for i in (0, 1))
    sizes: dict[str, Any] = {"kernel_shape": op.kernel, "strides": op.stride}
    if op.dilation == (1, 1) and not (ceil_mode and (counts_padding or is_past or min(overhang) < 0)):
        sizes |= {} if is_max else {"count_include_pad": int(counts_padding)}
        return w.emit(op.kind, w.value(x), **sizes, pads=op.padding, ceil_mode=int(ceil_mode))

    # Runtimes disagree on the remaining cases, or refuse them, so they are spelt out.
    begin, end = op.padding[:2], [op.padding[2 + i] + max(0, overhang[i]) for i in (0, 1)]
    if is_max:
        padded = w.emit("Pad", w.value(x), w.integers([0, 0, *begin, 0, 0, *end]), w.number(-LARGEST_FLOAT))
        return w.emit("MaxPool", padded, **sizes, dilations=op.dilation)
    ones = w.constant(np.ones((shape[-3], 1, *op.kernel)))
    sums = w.emit("Conv", w.value(x), ones, **sizes, dilations=op.dilation, pads=[*begin, *end], group=shape[-3])
    return w.emit("Div", sums, w.constant(np.outer(*(op.reach(shape, i, counts_padding)[:, 2] for i in (0, 1)))))


@exports("BatchNorm")
def batch_norm(w: Writer, op: normalization.BatchNorm, x: str, *tensors: str) -> str:
    shape = w.shapes[x]
    lifted = shape if w.offset else (1, *shape)
    settings = {"epsilon": op.epsilon, "momentum": 1 - op.momentum}
    y = w.emit("BatchNormalization", w.reshape(w.value(x), shape, lifted), *map(w.weight, tensors), **settings)
    return w.reshape(y, lifted, shape)


@exports("LocalResponseNorm")
def lrn(w: Writer, op: normalization.LocalResponseNorm, x: str) -> str:
    return w.emit("LRN", w.value(x), size=op.size, alpha=op.alpha, beta=op.beta, bias=op.bias)


@exports("L2Normalize")
def l2_normalize(w: Writer, op: normalization.L2Normalize, x: str) -> str:
    length = w.emit("ReduceL2", w.value(x), axes=[op.axis + w.offset])
    return w.emit("Div", w.value(x), w.emit("Clip", length, w.number(op.epsilon)))


@exports("Standardize")
def standardize(w: Writer, op: normalization.Standardize, x: str) -> str:
    order, axis = list(range(len(w.shapes[x]) + w.offset)), op.axis + w.offset
    order[axis], order[-1] = order[-1], order[axis]

    def swapped(name: str) -> str:
        return name if order == sorted(order) else w.emit("Transpose", name, perm=order)

    ones = w.constant(np.ones(w.shapes[x][op.axis]))
    return swapped(w.emit("LayerNormalization", swapped(w.value(x)), ones, epsilon=op.epsilon))


@exports("Softmax LogSoftmax")
def softmax(w: Writer, op: normalization.AlongAxis, x: str) -> str:
    return w.emit(op.kind, w.value(x), axis=op.axis + w.offset)


@exports("Reshape")
def reshape(w: Writer, op: movement.Reshape, x: str) -> str:
    if w.offset and len(op.to) == 1 and len(w.shapes[x]) > 1:
        return w.emit("Flatten", w.value(x))
    return w.reshape(w.value(x), w.shapes[x], op.to)


@exports("Transpose")
def transpose(w: Writer, op: movement.Transpose, x: str) -> str:
    order = [0] * w.offset + [axis + w.offset for axis in op.order]
    return w.value(x) if order == sorted(order) else w.emit("Transpose", w.value(x), perm=order)


@exports("Slice")
def slice_(w: Writer, op: movement.Slice, x: str) -> str:
    end = op.start + (op.count - 1) * op.step + (1 if op.step > 0 else -1)
    settings = (op.start, end if end >= 0 else -(2**62), op.axis + w.offset, op.step)
    return w.emit("Slice", w.value(x), *(w.integers([setting]) for setting in settings))


@exports("Take")
def take(w: Writer, op: movement.Take, x: str) -> str:
    return w.emit("Gather", w.value(x), w.integers(op.indices), axis=op.axis + w.offset)


@exports("Pad")
def pad(w: Writer, op: movement.Pad, x: str) -> str:
    pads = w.integers([*[0] * w.offset, *op.before, *[0] * w.offset, *op.after])
    return w.emit("Pad", w.value(x), pads, w.number(op.value), mode=op.mode)


@exports("Upsample")
def upsample(w: Writer, op: movement.Upsample, x: str) -> str:
    scales = w.constant([1] * w.offset + list(op.factors), np.float32)
    how = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return w.emit("Resize", w.value(x), "", scales, **how)


@exports("Resize")
def resize(w: Writer, op: resizing.Resize, x: str) -> str:
    """Opset 17 lacks two kinds of coordinates, and runtimes resize only pictures' sides, so the rest is spelt out."""
    shape, y, passes = w.shapes[x], w.value(x), list(op.passes(w.shapes[x]))
    scaled = np.floor(np.multiply(op.scales, shape, dtype=np.float32)).tolist() if op.scales else list(op.sizes)
    are_sides = len(shape) + w.offset == 4 and all(
        one.axis + w.offset >= 2 and one.shape != one.result for one in passes
    )
    if are_sides and op.coordinates not in ("half_pixel_symmetric", "tf_half_pixel_for_nn") and scaled == [*op.sizes]:
        how = {"mode": "linear", "coordinate_transformation_mode": op.coordinates}
        scales = op.scales or scales_for(op.sizes, shape)  # OpenCV takes no sizes that depend on the batch
        return w.emit("Resize", y, "", w.constant([1] * w.offset + list(scales), np.float32), **how)
    for one in passes:
        shares, axis = one.shares.reshape(-1, *[1] * (len(shape) - one.axis - 1)), one.axis + w.offset
        low, high = (w.emit("Gather", y, w.integers(at.tolist()), axis=axis) for at in (one.lows, one.highs))
        y = w.emit("Add", w.emit("Mul", low, w.constant(1 - shares)), w.emit("Mul", high, w.constant(shares)))
    return y


def scales_for(sizes: Shape, shape: Shape) -> list[float]:
    """Return the float32 ratios of the `sizes` to a `shape`, rounded up so that no size is floored to one less."""
    exact = np.divide(sizes, shape)
    scales = exact.astype(np.float32)
    return np.where(scales < exact, np.nextafter(scales, np.float32(np.inf)), scales).tolist()


@exports("Concat")
def concat(w: Writer, op: movement.Concat, *parts: str) -> str:
    return w.emit("Concat", *map(w.value, parts), axis=op.axis + w.offset)


@exports("Sum Mean")
def reduce(w: Writer, op: movement.Sum, x: str) -> str:
    axes = [axis + w.offset for axis in op.axes]
    if op.kind == "Sum":
        return w.emit("ReduceSum", w.value(x), w.integers(axes))
    if sorted(axes) == [2, 3] and len(w.shapes[x]) + w.offset == 4:
        return w.emit("GlobalAveragePool", w.value(x))
    return w.emit("ReduceMean", w.value(x), axes=axes)


exports("Boxes")(boxes)
