"""From a graph's fused steps to the runtime's calls."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tipe.engine import arena
from tipe.engine.fusion import FOR_RUNTIME, Step, fuse
from tipe.errors import UnsupportedError
from tipe.graph import Graph, Shape
from tipe.ops import activation, arithmetic, boxes, linear, movement, normalization, pooling, resizing
from tipe.ops.boxes import FARTHEST
from tipe.ops.tape import Buffer, block_size
from tipe.ops.window import Window
from tipe.runtime import packing
from tipe.runtime.calls import PLAIN, Instruction, LoweredGraph, Operand, axis_order, channels_last, in_storage_order
from tipe.runtime.moving import Mover, strides
from tipe.runtime.source import constant_for, constants
from tipe.support.chunks import ceil_div

STRIP = 12  # pixels: a multiple of every tile's, on any instruction set
USUAL_SPAN = 48  # pixels in an item of a convolution
ELEMENTS = 2048  # in an item of a kernel that only streams
# Winograd's method pays once its transforms are spread over this many channels, and its weights over this many patches.
WINOGRAD_CHANNELS, WINOGRAD_PATCHES = 16, 4
WINOGRAD_WEIGHTS = 256 * 256  # pairs of channels; it stores four times the numbers, and more would come from memory
WINOGRAD_SCRATCH = 2**17  # floats, which must stay in L2 beside the weights

Weights = Callable[[], tuple[np.ndarray, np.ndarray]]  # gives the weight and the bias of a convolution
Packed = dict[tuple[str, str], dict[str, Any]]  # by node and kernel, and the same for any number of samples


class Lowering(Mover):
    """`methods` has a function for each kind of op, of the step and its inputs, that returns its output."""

    def __init__(self, graph: Graph, shapes: dict[str, Shape], images: int = 1, packed: Packed | None = None) -> None:
        super().__init__(images)
        self.graph, self.shapes, self.packed = graph, shapes, {} if packed is None else packed
        self.values: dict[str, Operand] = {}
        self.rules = FOR_RUNTIME
        self.methods: dict[type, Callable[..., Operand]] = {
            linear.Linear: self.linear,
            linear.ConvTranspose: self.conv_transpose,
            linear.MatMul: self.matmul,
            resizing.Resize: self.resize,
            pooling.Pooling: self.pool,
            activation.Activation: self.activation,
            arithmetic.Arithmetic: self.arithmetic,
            normalization.BatchNorm: self.batch_norm,
            normalization.AlongAxis: self.normalize,
            movement.Reshape: lambda step, x: x.reshaped(step.op.to),
            movement.Rearrange: self.rearrange,
            movement.Concat: self.concat,
            movement.Sum: self.reduce,
            boxes.Boxes: self.boxes,
        }

    def program(self, outputs: Sequence[str]) -> LoweredGraph:
        """Raises UnsupportedError, with every op that the runtime lacks."""
        steps = fuse(self.graph, self.shapes, self.rules, outputs)
        methods = [next((m for kind, m in self.methods.items() if isinstance(step.op, kind)), None) for step in steps]
        if lacking := [
            f"{step.op.kind} (layer {step.name!r})" for step, m in zip(steps, methods, strict=True) if not m
        ]:
            raise UnsupportedError(f"the inference runtime has no kernel for {', '.join(lacking)}")
        inputs = self.values = {name: self.tensor(shape) for name, shape in self.graph.inputs.items()}
        program = LoweredGraph(list(inputs.values()), [], self.calls)
        for step, method in zip(steps, filter(None, methods), strict=True):
            self.name = step.name
            operands = [self.value(name) for i, name in enumerate(step.inputs) if i not in step.op.stored]
            self.values[step.output] = method(step, *operands)
        self.name = "output"
        program.outputs = [self.laid_out(self.as_floats(self.values[name]), PLAIN) for name in outputs]
        arrival = Instruction("input", "", {}, {str(i): x.data for i, x in enumerate(program.inputs)}, 0, 0)
        kept = [y.data for y in program.outputs if isinstance(y.data, Buffer)]
        program.offsets, floats = arena.place([arrival, *self.calls], kept)
        program.floats = floats + constants()["BLOCK"]
        return program

    def value(self, name: str) -> Operand:
        return self.values[name] if name in self.values else self.constant(self.graph.array(name))

    def as_floats(self, x: Operand) -> Operand:
        return x

    def weights(self, step: Step, kernel: str, pack: Callable[[], dict[str, np.ndarray]]) -> dict[str, Any]:
        if (step.name, kernel) not in self.packed:
            self.packed[step.name, kernel] = pack()
        return self.packed[step.name, kernel]

    def linear_parts(self, step: Step, x: Operand) -> tuple[Operand, Weights, dict[str, int]]:
        """A dense layer or a convolution as the second: its input, what gives its weight and bias, and its sizes."""
        op, shape = step.op, self.shapes[step.output]
        if isinstance(op, linear.Conv):
            x, window = self.as_picture(x), op.window(self.shapes[step.inputs[1]])
            return (
                x,
                lambda: packing.folded(self.graph, step),
                self.sizes(x.shape, shape, window) | {"groups": op.groups},
            )
        x = self.laid_out(x, x.layout if len(x.shape) == 1 else PLAIN)

        def reordered() -> tuple[np.ndarray, np.ndarray]:
            """A flattened picture stays as it is stored, and the weights follow it."""
            weight, bias = packing.folded(self.graph, step)
            return in_storage_order(weight, x.layout).reshape(weight.shape), bias

        stack = math.prod(shape[:-1])
        return (
            x,
            reordered,
            self.sizes((stack, x.shape[-1], 1, 1), (stack, shape[-1], 1, 1), Window((1, 1))) | {"groups": 1},
        )

    def sizes(self, x: Shape, y: Shape, window: Window) -> dict[str, int]:
        names = "channels height width outputs out_height out_width kernel_height kernel_width stride_y stride_x "
        names += "dilation_y dilation_x top left bottom right"
        values = (*x[-3:], *y[-3:], *window.kernel, *window.stride, *window.dilation, *window.padding)
        return {"images": self.images * math.prod(x[:-3]), **dict(zip(names.split(), values, strict=True))}

    def linear(self, step: Step, x: Operand) -> Operand:
        shape = self.shapes[step.output]
        y = self.tensor(shape, channels_last(shape) if isinstance(step.op, linear.Conv) else PLAIN)
        return self.convolve(step, y, *self.linear_parts(step, x))

    def conv_transpose(self, step: Step, x: Operand) -> Operand:
        """A convolution that gives each phase of the stride as channels of its own, which are then interleaved."""
        assert isinstance(step.op, linear.ConvTranspose)
        shape, stride, window = self.shapes[step.output], step.op.stride, step.op.window(self.shapes[step.inputs[1]])
        down, across = (ceil_div(window.extent(axis), stride[axis]) for axis in (0, 1))
        ends = [shape[axis - 2] + window.padding[axis] for axis in (0, 1)]
        bottom, right = (max(0, ceil_div(ends[axis], stride[axis]) - x.shape[axis - 2]) for axis in (0, 1))
        plane, groups = (x.shape[-2] + bottom, x.shape[-1] + right), step.op.groups
        deep = (*shape[:-3], shape[-3] * math.prod(stride), *plane)
        sizes = self.sizes(x.shape, deep, Window((down, across), padding=(down - 1, across - 1, bottom, right)))
        weights = functools.partial(packing.by_phases, self.graph, step)
        y = self.tensor(deep, channels_last(deep))
        y = self.convolve(step, y, self.as_picture(x), weights, sizes | {"groups": groups})
        index = y.places().reshape(-1, *stride, shape[-3] // groups, *plane).transpose(0, 3, 4, 1, 5, 2)
        index = index.reshape(*shape[:-2], plane[0] * stride[0], -1)
        return self.gather(
            y, index[..., window.padding[0] : ends[0], window.padding[1] : ends[1]], channels_last(shape)
        )

    def convolve(self, step: Step, y: Operand, x: Operand, weights: Weights, sizes: dict[str, int]) -> Operand:
        residual = self.laid_out(self.value(step.residual), y.layout) if step.residual else None
        taps, last = sizes["kernel_height"] * sizes["kernel_width"], epilogue(step)
        if is_depthwise(sizes):
            packed = self.weights(step, "depthwise", lambda: packing.for_depthwise(*weights()))
            rows, own = sizes["images"] * sizes["out_height"], epilogue(None) if residual else last
            self.call("depthwise", y, x, items=rows, work=4 * taps, **sizes, **packed, **own)
            return self.combine("ADD", y, residual, last) if residual else y
        if suits_winograd(sizes):
            packed = self.weights(step, "winograd", lambda: packing.for_winograd(*weights()))
            cuts = winograd_cuts(sizes) | {"work": taps * sizes["channels"] // 2}
            return self.call("winograd", y, x, residual, **sizes, **cuts, **packed, **last)
        x, sizes = self.padded(x, sizes)
        packed = self.weights(step, "conv", lambda: packing.for_conv(*weights(), sizes["groups"]))
        cuts = conv_cuts(sizes, packed["weights"].size > self.images * x.size)
        return self.call("conv", y, x, residual, **sizes, **cuts, **packed, **last)

    def padded(self, x: Operand, sizes: dict[str, int]) -> tuple[Operand, dict[str, int]]:
        """The picture with its padding, and the sizes of the convolution on that."""
        if not any(sizes[side] for side in ("top", "left", "bottom", "right")):
            return x, sizes
        height = sizes["height"] + sizes["top"] + sizes["bottom"]
        width = sizes["width"] + sizes["left"] + sizes["right"]
        own = {name: sizes[name] for name in ("height", "width", "top", "left")}
        own |= {"inner": sizes["channels"] * (4 if x.zero is None else 1), "x_zero": x.zero or 0}
        y = self.tensor((*x.shape[:-2], height, width), zero=x.zero)
        self.call("pad", y, x, items=sizes["images"] * height, work=4, **own, out_height=height, out_width=width)
        return y, sizes | {"height": height, "width": width, "top": 0, "left": 0, "bottom": 0, "right": 0}

    def pool(self, step: Step, x: Operand) -> Operand:
        assert isinstance(step.op, pooling.Pooling)
        shape, window = self.shapes[step.output], step.op.window
        sizes, y = self.sizes(x.shape, shape, window), self.tensor(shape, channels_last(shape))
        cuts = {"items": sizes["images"] * shape[-2], "work": 16 * math.prod(window.kernel)}
        return self.call(
            "pool", y, self.as_picture(x), operation=pooling_kind(step.op), **cuts, **sizes, **epilogue(step)
        )

    def activation(self, step: Step, x: Operand) -> Operand:
        assert isinstance(step.op, activation.Activation)
        x, count = self.laid_out(x, x.layout), self.images * x.size
        y = self.in_place(x.shape, x)
        cuts = {"items": ceil_div(count, ELEMENTS), "work": 16, "length": count, "span": ELEMENTS}
        return self.call("activation", y, x, **cuts, **function_fields(step.op))

    def in_place(self, shape: Shape, x: Operand, layout: tuple[int, int] | None = None) -> Operand:
        """A result that may take the place of `x`."""
        y = self.tensor(shape, layout or x.layout)
        if isinstance(x.data, Buffer) and isinstance(y.data, Buffer):
            y.data.over = x.data
        return y

    def arithmetic(self, step: Step, a: Operand, b: Operand) -> Operand:
        return self.combine(constant_for(step.op.kind), a, b, epilogue(step))

    def batch_norm(self, step: Step, x: Operand) -> Operand:
        along = (-1, *[1] * (len(x.shape) - 1))
        gain, shift = (self.constant(array.reshape(along)) for array in packing.gain_and_shift(self.graph, step))
        x = self.combine("MUL", x, gain, epilogue(None))
        x = self.combine("ADD", x, self.value(step.residual), epilogue(None)) if step.residual else x
        return self.combine("ADD", x, shift, epilogue(step))

    def combine(self, operation: str, a: Operand, b: Operand, last: dict[str, Any]) -> Operand:
        shape, layout, a, b, sizes = self.aligned(a, b)
        items = self.images * sizes["rows"] * ceil_div(sizes["length"], ELEMENTS)
        y = self.in_place(shape, a, layout)
        return self.call(
            "arithmetic", y, a, b, items=items, work=16, operation=operation, span=ELEMENTS, **sizes, **last
        )

    def aligned(self, a: Operand, b: Operand) -> tuple[Shape, tuple[int, int], Operand, Operand, dict[str, int]]:
        """The result's shape and layout, both operands stored to match, and their strides along two axes."""
        shape = arithmetic.broadcast(a.shape, b.shape)
        a, b = (x.reshaped((1,) * (len(shape) - len(x.shape)) + x.shape) for x in (a, b))
        is_last = channels_last(shape) in [x.layout for x in (a, b) if x.layout != PLAIN]
        order = axis_order(len(shape), is_last)
        layout = channels_last(shape) if is_last else PLAIN
        a, b = (self.laid_out(x, channels_last(x.shape) if is_last else PLAIN, own=False) for x in (a, b))
        axes = strides(*(tuple(sizes[axis] for axis in order) for sizes in (shape, a.shape, b.shape)))
        if len(axes) > 2:
            a, b = (
                x if x.shape == shape else self.gather(x, np.broadcast_to(x.places(), shape), layout) for x in (a, b)
            )
            axes = [(a.size, 1, 1)]
        (rows, a_row, b_row), (length, a_step, b_step) = [(1, 0, 0), (1, 0, 0), *axes][-2:]
        sizes = {"rows": rows, "length": length, "x_image": a.stride, "x_row": a_row, "x_step": a_step}
        return shape, layout, a, b, sizes | {"other_image": b.stride, "other_row": b_row, "other_step": b_step}

    def normalize(self, step: Step, x: Operand) -> Operand:
        (x, order), op = self.with_axes(x), vars(step.op)
        inner = math.prod(x.shape[axis] for axis in order[order.index(op["axis"]) + 1 :])
        names = {"epsilon": "p", "alpha": "p", "beta": "q", "bias": "r", "size": "span"}
        settings = {names[name]: value for name, value in op.items() if name in names}
        lines = {"length": x.shape[op["axis"]], "inner": inner, "items": self.images * x.size // x.shape[op["axis"]]}
        y = self.tensor(x.shape, x.layout)
        return self.call("normalize", y, x, work=256, operation=constant_for(step.op.kind), **lines, **settings)

    def reduce(self, step: Step, x: Operand) -> Operand:
        """A call for each run of axes that are stored side by side."""
        assert isinstance(step.op, movement.Sum)
        (x, order), axes = self.with_axes(x), set(step.op.axes)
        while axes:
            start = end = min(map(order.index, axes))
            while end < len(order) and order[end] in axes:
                end += 1
            rows, length, inner = (
                math.prod(x.shape[a] for a in part) for part in (order[:start], order[start:end], order[end:])
            )
            axes -= set(order[start:end])
            shape = tuple(1 if axis in order[start:end] else size for axis, size in enumerate(x.shape))
            y = self.tensor(shape, PLAIN if order == sorted(order) else channels_last(shape))
            items = self.images * rows * ceil_div(inner, constants()["BLOCK"])
            x = self.call(
                "reduce", y, x, items=items, work=4 * length, length=length, inner=inner, p=step.op.scale(length)
            )
        return x

    def resize(self, step: Step, x: Operand) -> Operand:
        assert isinstance(step.op, resizing.Resize)
        x, order = self.with_axes(x)
        for one in step.op.passes(x.shape):
            y = self.tensor(one.result, PLAIN if order == sorted(order) else channels_last(one.result))
            inner = math.prod(y.shape[axis] for axis in order[order.index(one.axis) + 1 :])
            sizes = {"length": x.shape[one.axis], "rows": len(one.lows), "inner": inner}
            items = self.images * y.size // inner
            x = self.call("interpolate", y, x, items=items, work=8, table=one.lows, bias=one.shares, **sizes)
        return x

    def rearrange(self, step: Step, x: Operand) -> Operand:
        assert isinstance(step.op, movement.Rearrange)
        index = step.op.arrange(x.places())
        for layout in (PLAIN, channels_last(index.shape)):  # some transpositions only give the storage another name
            if index.size == x.size and np.array_equal(in_storage_order(index, layout), np.arange(x.size)):
                return Operand(index.shape, x.data, layout)
        return self.gather(x, index, PLAIN if x.layout == PLAIN else channels_last(index.shape), step.op.fill())

    def concat(self, step: Step, *parts: Operand) -> Operand:
        shape, axis = self.shapes[step.output], vars(step.op)["axis"]
        is_last = any(part.layout == channels_last(part.shape) != PLAIN for part in parts)
        y = self.tensor(shape, channels_last(shape) if is_last else PLAIN)
        order = axis_order(len(shape), is_last)
        inner, left = math.prod(shape[other] for other in order[order.index(axis) + 1 :]), 0
        for part in parts:
            part, length = (
                self.laid_out(part, channels_last(part.shape) if is_last else PLAIN, own=False),
                part.shape[axis] * inner,
            )
            self.gather_into(y, part, np.arange(part.size), {length}, left=left, y_row=shape[axis] * inner)
            left += length
        return y

    def boxes(self, step: Step, heat: Operand, distances: Operand) -> Operand:
        op, maps = vars(step.op), (self.laid_out(x, PLAIN) for x in (heat, distances))
        sizes = dict(zip(("channels", "height", "width"), heat.shape, strict=True))
        limits = {"low": math.log(op["floor"] / (1 - op["floor"])), "high": FARTHEST, "p": op["overlap"]}
        y = self.tensor(self.shapes[step.output])
        return self.call(
            "boxes", y, *maps, items=self.images, work=64, length=op["count"], stride_x=op["stride"], **sizes, **limits
        )

    def matmul(self, step: Step, a: Operand, b: Operand) -> Operand:
        shape = self.shapes[step.output]
        a, b = (
            self.laid_out(x, PLAIN)
            if x.shape[:-2] == shape[:-2]
            else self.gather(x, np.broadcast_to(x.places(), (*shape[:-2], *x.shape[-2:])), PLAIN)
            for x in (a, b)
        )
        sizes = {"rows": shape[-2], "inner": a.shape[-1], "length": shape[-1]}
        items = self.images * math.prod(shape[:-1])
        return self.call("matmul", self.tensor(shape), a, b, items=items, work=4 * a.shape[-1], **sizes)


def function_fields(op: activation.Activation | None) -> dict[str, Any]:
    """A clamp, where that is all that the function is."""
    name, p, q = op.function() if op else ("Clip", -math.inf, math.inf)
    if name in ("Clip", "Relu"):
        return {"low": p, "high": q} if name == "Clip" else {"low": 0, "high": math.inf}
    return {"low": -math.inf, "high": math.inf, "function": constant_for(name), "p": p, "q": q}


def epilogue(step: Step | None) -> dict[str, Any]:
    return function_fields(step.activation if step else None)


def pooling_kind(op: pooling.Pooling) -> str:
    if isinstance(op, pooling.AveragePool):
        return "PADDED_AVERAGE" if op.count_include_pad else "AVERAGE"
    return "LARGEST"


def conv_cuts(sizes: dict[str, int], by_channel: bool) -> dict[str, Any]:
    pixels, groups = sizes["images"] * sizes["out_height"] * sizes["out_width"], sizes["groups"]
    span = block_size(pixels, ceil_div(pixels, USUAL_SPAN + STRIP), STRIP)
    items = ceil_div(pixels, span) * groups * ceil_div(sizes["outputs"] // groups, constants()["CHUNK"])
    work = sizes["kernel_height"] * sizes["kernel_width"] * sizes["channels"] // groups
    work *= max(1, STRIP // pixels)  # few pixels wait for their weights
    return {"items": items, "work": work, "span": span, "by_channel": int(by_channel)}


def is_depthwise(sizes: dict[str, int]) -> bool:
    return (
        sizes["groups"] == sizes["channels"] == sizes["outputs"] and sizes["kernel_height"] * sizes["kernel_width"] > 1
    )


def patches(sizes: dict[str, int]) -> int:
    return ceil_div(sizes["out_height"], 4) * ceil_div(sizes["out_width"], 4)


def suits_winograd(sizes: dict[str, int]) -> bool:
    """It is judged on one sample, so that a sample's bits do not depend on the others that are run with it."""
    window = [
        sizes[name] for name in ("kernel_height", "kernel_width", "stride_y", "stride_x", "dilation_y", "dilation_x")
    ]
    inputs, outputs = sizes["channels"], sizes["outputs"]
    pays = min(inputs, outputs) >= WINOGRAD_CHANNELS and patches(sizes) >= WINOGRAD_PATCHES
    return window == [3, 3, 1, 1, 1, 1] and sizes["groups"] == 1 and pays and inputs * outputs <= WINOGRAD_WEIGHTS


def winograd_cuts(sizes: dict[str, int]) -> dict[str, int]:
    block, chunk, count = constants()["BLOCK"], constants()["CHUNK"], sizes["images"] * patches(sizes)
    inputs, outputs = (block_size(sizes[name], 1, block) for name in ("channels", "outputs"))
    most = min(max(16, WINOGRAD_SCRATCH // (36 * (inputs + min(outputs, chunk)))), constants()["MOST_SPAN"])
    # An even number of items, for two threads.
    parts = block_size(ceil_div(count, most), 1, 1 + ceil_div(outputs, chunk) % 2)
    span = min(most, block_size(count, parts, 4))
    # An odd number of cache lines from one position to the next, so that the 36 do not collide.
    x_step, y_row = ((span * channels // block | 1) * block for channels in (inputs, min(outputs, chunk)))
    items = ceil_div(count, span) * ceil_div(outputs, chunk)
    return {"items": items, "span": span, "x_step": x_step, "y_row": y_row, "scratch": 36 * (x_step + y_row)}
