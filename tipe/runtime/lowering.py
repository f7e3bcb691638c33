"""Lowers a float graph: translates each of its fused steps into calls of the runtime's kernels.

Throughout, `sizes` is the dict that `Lowering.window_sizes` returns, to which a convolution adds its "groups".
Each kernel's header, in the folder c/, says what its fields mean.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from tipe.engine import arena
from tipe.engine.fusion import FOR_RUNTIME, Step, fuse
from tipe.errors import UnsupportedError
from tipe.graph import Graph, Shape
from tipe.ops import activation, arithmetic, boxes, linear, movement, normalization, pooling, resizing
from tipe.ops.boxes import FARTHEST
from tipe.ops.tape import Buffer, block_size
from tipe.ops.volumes import in_two_dimensions
from tipe.ops.window import Window
from tipe.runtime import packing
from tipe.runtime.calls import (
    ROW_MAJOR,
    Fields,
    Instruction,
    Layout,
    LoweredGraph,
    Operand,
    axis_order,
    channels_last,
    in_storage_order,
    layout_for,
)
from tipe.runtime.moving import BroadcastAxis, CallBuilder, broadcast_axes
from tipe.runtime.packing import WINOGRAD_POSITIONS
from tipe.runtime.source import constant_for, constants
from tipe.support.chunks import ceil_div
from tipe.support.memory import FLOAT_BYTES

STRIP_PIXELS = 12  # a multiple of the pixels in the convolution's register tile, on every instruction set
USUAL_ITEM_PIXELS = 48  # in a work item of a convolution
ELEMENTWISE_ITEM_SIZE = 2048  # elements in a work item of a kernel that only streams through memory
WINOGRAD_MIN_CHANNELS = 16  # Winograd's method pays once its transforms are spread over this many channels
WINOGRAD_MIN_PATCHES = 4  # and once its weights are spread over this many patches
WINOGRAD_MAX_CHANNEL_PAIRS = 256 * 256  # it stores four times the weights, and more than this would come from memory
WINOGRAD_SCRATCH_FLOATS = 2**17  # the scratch memory must stay in L2 beside the weights
# The field of the C struct that holds each attribute of a normalising op.
NORMALIZATION_FIELDS = {"epsilon": "p", "alpha": "p", "beta": "q", "bias": "r", "size": "span"}

WeightLoader = Callable[[], tuple[np.ndarray, np.ndarray]]  # returns the weight and the bias of a convolution
PackedWeights = dict[tuple[str, str], Fields]  # by (node, kernel); they are the same for any number of samples


class Lowering(CallBuilder):
    """A translator of one graph into kernel calls, for a fixed number of samples. Call `program` once to use it.

    Args:
        graph: The network.
        shapes: The shape of every tensor, without the batch axis.
        images: The number of samples that the calls process at a time.
        packed: A cache of packed weights, which lowerings of the same graph can share.

    Attributes:
        operands: The activations that have been computed so far, by name.
        rules: The fusion rules to apply first.
        methods: The method that lowers each type of op. It takes the step and its inputs other than weights, adds the
            calls, and returns the output.
    """

    def __init__(
        self, graph: Graph, shapes: dict[str, Shape], images: int = 1, packed: PackedWeights | None = None
    ) -> None:
        """Prepare to lower a graph, that is, to translate it into kernel calls that take `images` samples at a time.

        `shapes` has each tensor's shape without the batch axis. `packed` is a cache of weights that are rearranged for
        the kernels, which lowerings of one graph can share.
        """
        super().__init__(images)
        self.graph, self.shapes = in_two_dimensions(graph, shapes)
        self.packed = {} if packed is None else packed
        self.operands: dict[str, Operand] = {}
        self.rules = FOR_RUNTIME  # the rules by which neighbouring ops are fused into steps
        self.methods: dict[type, Callable[..., Operand]] = {
            linear.Linear: self.lower_linear,
            linear.ConvTranspose: self.lower_conv_transpose,
            linear.MatMul: self.lower_matmul,
            resizing.Resize: self.lower_resize,
            pooling.Pooling: self.lower_pooling,
            activation.Activation: self.lower_activation,
            arithmetic.Arithmetic: self.lower_arithmetic,
            normalization.BatchNorm: self.lower_batch_norm,
            normalization.AlongAxis: self.lower_normalization,
            movement.Reshape: lambda step, x: x.reshaped(step.op.to),
            movement.Detach: lambda step, x: x,
            movement.Rearrange: self.lower_rearrange,
            movement.Concat: self.lower_concat,
            movement.Sum: self.lower_reduction,
            boxes.Boxes: self.lower_boxes,
        }

    def program(self, outputs: Sequence[str]) -> LoweredGraph:
        """Return the kernel calls that compute the named outputs, with their buffers placed in one block of memory.

        The ops are first fused into steps. Each step's method then adds its calls, and returns its output.

        Raises:
            UnsupportedError: If the runtime has no kernel for some of the ops. The message lists them all.
        """
        steps = fuse(self.graph, self.shapes, self.rules, outputs)
        methods = self.methods_for(steps)
        self.operands = {name: self.new_tensor(shape) for name, shape in self.graph.inputs.items()}
        inputs = list(self.operands.values())

        for step, method in zip(steps, methods, strict=True):
            self.node_name = step.name  # labels the calls that the method adds
            # `stored` has the positions of the op's weights, which its method reads from the graph itself.
            operands = [self.operand(name) for i, name in enumerate(step.inputs) if i not in step.op.stored]
            self.operands[step.output] = method(step, *operands)
        self.node_name = "output"
        results = [self.to_layout(self.as_floats(self.operands[name]), ROW_MAJOR) for name in outputs]

        # All the inputs are written before the first call, so a stand-in call reserves their space from the start.
        input_arrival = Instruction("input", "", {}, {str(i): x.data for i, x in enumerate(inputs)}, items=0, work=0)
        kept = [y.data for y in results if isinstance(y.data, Buffer)]
        offsets, floats = arena.place([input_arrival, *self.calls], kept)
        floats += constants()["BLOCK"]  # spare room, so that a SIMD load at the last element stays inside the memory
        return LoweredGraph(inputs, results, self.calls, offsets, floats)

    def methods_for(self, steps: Sequence[Step]) -> list[Callable[..., Operand]]:
        """Return the method that lowers each step, or raise UnsupportedError that names every op without one.

        To lower a step (a fused op) is to add its kernel calls. The first entry of `self.methods` that fits is used.
        """
        methods = []
        unsupported = []
        for step in steps:
            matches = [method for op_type, method in self.methods.items() if isinstance(step.op, op_type)]
            if matches and not step.op.mixes_samples:
                methods.append(matches[0])
            else:
                unsupported.append(f"{step.op.kind} (layer {step.name!r})")
        if unsupported:
            raise UnsupportedError(f"the inference runtime has no kernel for {', '.join(unsupported)}")
        return methods

    def operand(self, name: str) -> Operand:
        """Return the activation of that name, or else the graph's stored tensor of that name as a constant."""
        return self.operands[name] if name in self.operands else self.constant(self.graph.array(name))

    def as_floats(self, x: Operand) -> Operand:
        """Return `x` unchanged, since every tensor here holds floats. Int8Lowering overrides this to dequantise."""
        return x

    def packed_weights(self, step: Step, kernel: str, pack: Callable[[], dict[str, np.ndarray]]) -> Fields:
        """Return a step's weights as packed for a kernel, calling `pack` only if they are not in the cache yet.

        Packed weights are rearranged into the order in which that kernel reads them. The result holds the arrays by
        their names in the kernel's C struct, such as "weights" and "bias".
        """
        key = (step.name, kernel)
        if key not in self.packed:
            self.packed[key] = pack()
        return self.packed[key]

    def window_sizes(self, x_shape: Shape, y_shape: Shape, window: Window) -> dict[str, int]:
        """Return the fields that describe a convolution or pooling: the sizes of its input, output and window.

        The fields are members of the C struct that the kernel reads. The shapes are (..., channels, height, width), of
        one sample's input and output. Any leading axes count as more images, on top of the batch size `self.images`.
        """
        top, left, bottom, right = window.padding
        return {
            "images": self.images * math.prod(x_shape[:-3]),
            "channels": x_shape[-3],
            "height": x_shape[-2],
            "width": x_shape[-1],
            "outputs": y_shape[-3],
            "out_height": y_shape[-2],
            "out_width": y_shape[-1],
            "kernel_height": window.kernel[0],
            "kernel_width": window.kernel[1],
            "stride_y": window.stride[0],
            "stride_x": window.stride[1],
            "dilation_y": window.dilation[0],
            "dilation_x": window.dilation[1],
            "top": top,
            "left": left,
            "bottom": bottom,
            "right": right,
        }

    def as_convolution(self, step: Step, x: Operand) -> tuple[Operand, WeightLoader, dict[str, int]]:
        """Describe a convolution or a dense layer as a convolution. A dense layer is a 1x1 convolution on one pixel.

        Returns:
            The input in the layout that the kernel reads, a function that loads the weight and bias (with any fused
            BatchNorm folded in), and the sizes of the input, output and window, by the kernel's names for them.
        """
        shape = self.shapes[step.output]
        if isinstance(step.op, linear.Conv):
            x = self.to_channels_last(x)
            window = step.op.window(self.shapes[step.inputs[1]])  # input 1 is the weight
            sizes = self.window_sizes(x.shape, shape, window) | {"groups": step.op.groups}
            return x, lambda: packing.folded(self.graph, step), sizes

        # A flat input may be a feature map that is still stored with its channels last. It is not copied: the weight's
        # columns are reordered to match it instead.
        x = self.to_layout(x, x.layout if len(x.shape) == 1 else ROW_MAJOR)

        def load_reordered_weights() -> tuple[np.ndarray, np.ndarray]:
            """Return the dense layer's weight, with its inputs in the storage order of `x`, and its bias."""
            weight, bias = packing.folded(self.graph, step)
            return in_storage_order(weight, x.layout).reshape(weight.shape), bias

        vectors = math.prod(shape[:-1])  # the dense layer maps the last axis, so each vector counts as an image
        sizes = self.window_sizes((vectors, x.shape[-1], 1, 1), (vectors, shape[-1], 1, 1), Window((1, 1)))
        return x, load_reordered_weights, sizes | {"groups": 1}

    def lower_linear(self, step: Step, x: Operand) -> Operand:
        """Add the calls for a convolution or a dense layer, and return its output."""
        shape = self.shapes[step.output]
        # A convolution's output has its channels last, and a dense layer's is row-major.
        y = self.new_tensor(shape, layout_for(shape, isinstance(step.op, linear.Conv)))
        x, load_weights, sizes = self.as_convolution(step, x)
        return self.convolve(step, y, x, load_weights, sizes)

    def lower_conv_transpose(self, step: Step, x: Operand) -> Operand:
        """Add the calls for a transposed convolution, and return its output.

        An output pixel's phase is its (row, column) modulo the stride. A plain convolution computes each phase as
        separate channels. A gather then interleaves those, as a pixel shuffle does, and crops the padding.
        """
        assert isinstance(step.op, linear.ConvTranspose)
        shape = self.shapes[step.output]
        *leading, channels, out_height, out_width = shape
        height, width = x.shape[-2:]
        stride_y, stride_x = step.op.stride
        groups = step.op.groups
        window = step.op.window(self.shapes[step.inputs[1]])  # input 1 is the weight
        crop_top, crop_left = window.padding[:2]

        # Pad the input at the bottom and right until the interleaved phases cover the whole output.
        bottom = max(0, ceil_div(crop_top + out_height, stride_y) - height)
        right = max(0, ceil_div(crop_left + out_width, stride_x) - width)
        phase_height = height + bottom
        phase_width = width + right
        taps_down = ceil_div(window.extent(0), stride_y)  # `extent` is the kernel's span, with its dilation
        taps_across = ceil_div(window.extent(1), stride_x)
        phase_window = Window((taps_down, taps_across), padding=(taps_down - 1, taps_across - 1, bottom, right))

        phases_shape = (*leading, channels * stride_y * stride_x, phase_height, phase_width)
        sizes = self.window_sizes(x.shape, phases_shape, phase_window) | {"groups": groups}
        load_weights = functools.partial(packing.transposed_as_plain_conv, self.graph, step)
        phases = self.new_tensor(phases_shape, channels_last(phases_shape))
        phases = self.convolve(step, phases, self.to_channels_last(x), load_weights, sizes)

        # Rearrange the elements' offsets in memory as the data should be rearranged. The gather then reads from those.
        index = phases.storage_offsets().reshape(-1, stride_y, stride_x, channels // groups, phase_height, phase_width)
        index = index.transpose(0, 3, 4, 1, 5, 2)  # [group][channel][row][row phase][column][column phase]
        index = index.reshape(*leading, channels, phase_height * stride_y, -1)
        index = index[..., crop_top : crop_top + out_height, crop_left : crop_left + out_width]
        return self.gather(phases, index, channels_last(shape))

    def convolve(
        self, step: Step, y: Operand, x: Operand, load_weights: WeightLoader, sizes: dict[str, int]
    ) -> Operand:
        """Add the calls that convolve `x` into `y`, with the step's residual and activation, and return the result.

        The sizes decide which kernel is used: the depthwise one, Winograd's or the general one. Each call says how it
        divides into `items` for the threads, and roughly how much `work` an element of the output takes.

        Args:
            step: The layer, with the residual to add to its result and the activation to apply after that, if any.
            y: The tensor to write.
            x: The input, with its channels last.
            load_weights: A function that returns the weight and bias. It is called only if the kernel's rearranged,
                or packed, copy of them is not cached.
            sizes: The sizes of the input, output and window, from `window_sizes`, and the number of "groups".
        """
        residual = self.to_layout(self.operand(step.residual), y.layout) if step.residual else None
        taps = sizes["kernel_height"] * sizes["kernel_width"]
        epilogue = activation_fields(step.activation)

        if is_depthwise(sizes):
            packed = self.packed_weights(step, "depthwise", lambda: packing.for_depthwise(*load_weights()))
            rows = sizes["images"] * sizes["out_height"]
            # This kernel cannot add a residual. If there is one, a second call adds it and applies the activation.
            kernel_epilogue = activation_fields(None) if residual else epilogue
            self.call("depthwise", y, x, items=rows, work=4 * taps, **sizes, **packed, **kernel_epilogue)
            return self.elementwise("ADD", y, residual, epilogue) if residual else y

        if suits_winograd(sizes):
            packed = self.packed_weights(step, "winograd", lambda: packing.for_winograd(*load_weights()))
            work = taps * sizes["channels"] // 2
            partition = winograd_partition(sizes)
            return self.call("winograd", y, x, residual, work=work, **sizes, **partition, **packed, **epilogue)

        x, sizes = self.apply_padding(x, sizes)  # the general kernel cannot pad
        packed = self.packed_weights(step, "conv", lambda: packing.for_conv(*load_weights(), sizes["groups"]))
        partition = conv_partition(sizes, by_channel=packed["weights"].size > self.images * x.size)
        return self.call("conv", y, x, residual, **sizes, **partition, **packed, **epilogue)

    def apply_padding(self, x: Operand, sizes: dict[str, int]) -> tuple[Operand, dict[str, int]]:
        """Add a call that writes out a convolution's zero padding, if it has any.

        `x` has its channels last, and `sizes` has the convolution's sizes and padding. If `x` is quantised, it holds
        bytes and is padded with its zero point `x.zero`, the byte that stands for 0. For floats that is None.

        Returns:
            The padded image, and the sizes of the equivalent convolution on it, which has no padding.
        """
        if not any(sizes[side] for side in ("top", "left", "bottom", "right")):
            return x, sizes
        height = sizes["height"] + sizes["top"] + sizes["bottom"]
        width = sizes["width"] + sizes["left"] + sizes["right"]
        element_bytes = FLOAT_BYTES if x.zero is None else 1
        y = self.new_tensor((*x.shape[:-2], height, width), zero=x.zero)
        fields = {
            "height": sizes["height"],
            "width": sizes["width"],
            "top": sizes["top"],
            "left": sizes["left"],
            "inner": sizes["channels"] * element_bytes,  # the bytes in a pixel
            "x_zero": x.zero or 0,
            "out_height": height,
            "out_width": width,
        }
        # Threads share the padded rows. `work` is a rough cost for each element of the output.
        self.call("pad", y, x, items=sizes["images"] * height, work=4, **fields)
        return y, sizes | {"height": height, "width": width, "top": 0, "left": 0, "bottom": 0, "right": 0}

    def lower_pooling(self, step: Step, x: Operand) -> Operand:
        """Add the call for max or average pooling, and return its output."""
        assert isinstance(step.op, pooling.Pooling)
        shape = self.shapes[step.output]
        window = step.op.window
        sizes = self.window_sizes(x.shape, shape, window)
        x = self.to_channels_last(x)
        y = self.new_tensor(shape, channels_last(shape))
        fields: Fields = {"operation": pooling_constant(step.op), **sizes, **activation_fields(step.activation)}
        rows = sizes["images"] * sizes["out_height"]
        # Threads share the output's rows. `work` is a rough cost for each element of the output.
        return self.call("pool", y, x, items=rows, work=16 * math.prod(window.kernel), **fields)

    def lower_activation(self, step: Step, x: Operand) -> Operand:
        """Add the call for an activation function that is not fused into another step, and return its output."""
        assert isinstance(step.op, activation.Activation)
        x = self.to_activation(x)  # a constant gets a copy for each sample
        y = self.new_tensor_over(x, x.shape, x.layout)
        elements = self.images * x.size
        fields: Fields = {"length": elements, "span": ELEMENTWISE_ITEM_SIZE, **activation_fields(step.op)}
        # Threads share items of "span" elements. `work` is a rough cost for each element.
        return self.call("activation", y, x, items=ceil_div(elements, ELEMENTWISE_ITEM_SIZE), work=16, **fields)

    def new_tensor_over(self, x: Operand, shape: Shape, layout: Layout) -> Operand:
        """Return a new activation that may reuse the memory of `x`, if the sizes match and nothing reads `x` later."""
        y = self.new_tensor(shape, layout)
        if isinstance(x.data, Buffer) and isinstance(y.data, Buffer):  # a constant's data is an array instead
            y.data.over = x.data  # a hint for `arena.place`, which decides
        return y

    def lower_arithmetic(self, step: Step, a: Operand, b: Operand) -> Operand:
        """Add the calls for an elementwise op on two tensors, such as Add or Mul, and return its output.

        The kernel also applies any activation that is fused into the step.
        """
        return self.elementwise(constant_for(step.op.kind), a, b, activation_fields(step.activation))

    def lower_batch_norm(self, step: Step, x: Operand) -> Operand:
        """Add the calls for a BatchNorm that is not folded into a layer, and return its output.

        They compute activation(x * gain + residual + shift). The gain and shift of each channel come from BatchNorm's
        weights and running statistics. The residual and the activation are those fused into the step, if any.
        """
        per_channel_shape = (-1,) + (1,) * (len(x.shape) - 1)
        gain, shift = packing.gain_and_shift(self.graph, step)
        no_activation = activation_fields(None)
        y = self.elementwise("MUL", x, self.constant(gain.reshape(per_channel_shape)), no_activation)
        if step.residual:
            y = self.elementwise("ADD", y, self.operand(step.residual), no_activation)
        epilogue = activation_fields(step.activation)
        return self.elementwise("ADD", y, self.constant(shift.reshape(per_channel_shape)), epilogue)

    def elementwise(self, operation: str, a: Operand, b: Operand, epilogue: Fields) -> Operand:
        """Add the calls that combine two tensors element by element, with broadcasting, and return the result.

        Args:
            operation: The name of the operation in the C enum, such as "ADD".
            a: The left operand, which the result may overwrite.
            b: The right operand.
            epilogue: The activation to apply to the result, from `activation_fields`.
        """
        shape = arithmetic.broadcast(a.shape, b.shape)
        a = with_rank(a, len(shape))
        b = with_rank(b, len(shape))
        # The result has its channels last if one of the operands is already stored in just that way.
        is_channels_last = channels_last(shape) != ROW_MAJOR and channels_last(shape) in (a.layout, b.layout)
        layout = layout_for(shape, is_channels_last)
        a = self.to_layout(a, layout_for(a.shape, is_channels_last), keep_constant=True)
        b = self.to_layout(b, layout_for(b.shape, is_channels_last), keep_constant=True)

        order = axis_order(len(shape), is_channels_last)
        # Neighbouring axes that broadcast in the same way are merged into one loop.
        axes = broadcast_axes(permuted(shape, order), permuted(a.shape, order), permuted(b.shape, order))
        if len(axes) > 2:  # the kernel has only two loops, so the broadcast has to be written out
            a = self.broadcast_to(a, shape, layout)
            b = self.broadcast_to(b, shape, layout)
            axes = [BroadcastAxis(a.size, 1, 1)]
        while len(axes) < 2:
            axes.insert(0, BroadcastAxis(1, 0, 0))
        outer, inner = axes  # each loop has a size, and a stride in `a` and in `b`, which is 0 for a broadcast

        # The kernel calls `a` "x" and `b` "other". Their strides are per sample ("image"), row and element ("step").
        # Threads share items of "span" elements.
        fields: Fields = {
            "operation": operation,
            "span": ELEMENTWISE_ITEM_SIZE,
            "rows": outer.size,
            "length": inner.size,
            "x_image": a.stride,
            "x_row": outer.a_stride,
            "x_step": inner.a_stride,
            "other_image": b.stride,
            "other_row": outer.b_stride,
            "other_step": inner.b_stride,
            **epilogue,
        }
        items = self.images * outer.size * ceil_div(inner.size, ELEMENTWISE_ITEM_SIZE)
        y = self.new_tensor_over(a, shape, layout)
        return self.call("arithmetic", y, a, b, items=items, work=16, **fields)

    def broadcast_to(self, x: Operand, shape: Shape, layout: Layout) -> Operand:
        """Return `x` repeated to fill `shape`, as a new tensor in `layout`; or `x` itself if it has that shape."""
        if x.shape == shape:
            return x
        # Broadcasting the elements' offsets in memory tells the gather where to copy each element from.
        return self.gather(x, np.broadcast_to(x.storage_offsets(), shape), layout)

    def lower_normalization(self, step: Step, x: Operand) -> Operand:
        """Add the call for an op that normalises along one axis, such as Softmax, and return its output."""
        assert isinstance(step.op, normalization.AlongAxis)
        axis = step.op.axis
        x, order = self.with_axis_order(x)  # the axes as they are stored, outermost first
        fields: Fields = {
            "operation": constant_for(step.op.kind),
            "length": x.shape[axis],
            "inner": axis_stride(x.shape, order, axis),  # the distance between neighbours along the axis
        }
        # The op's settings, such as epsilon, go in general-purpose members of the kernel's C struct, such as "p".
        for attribute, value in vars(step.op).items():
            if attribute in NORMALIZATION_FIELDS:
                fields[NORMALIZATION_FIELDS[attribute]] = value
        y = self.new_tensor(x.shape, x.layout)
        # Threads share the lines along the axis. `work` is a rough cost for each element.
        return self.call("normalize", y, x, items=self.images * x.size // x.shape[axis], work=256, **fields)

    def lower_reduction(self, step: Step, x: Operand) -> Operand:
        """Add the calls for a sum or a mean over some axes, and return its output.

        Each call reduces one run of axes that are next to each other in storage order.
        """
        assert isinstance(step.op, movement.Sum)
        x, order = self.with_axis_order(x)  # the axes as they are stored, outermost first
        is_channels_last = x.layout != ROW_MAJOR
        remaining_axes = set(step.op.axes)
        while remaining_axes:
            start = min(order.index(axis) for axis in remaining_axes)
            end = start
            while end < len(order) and order[end] in remaining_axes:
                end += 1
            reduced_axes = set(order[start:end])
            remaining_axes -= reduced_axes

            stored_shape = permuted(x.shape, order)
            outer = math.prod(stored_shape[:start])
            length = math.prod(stored_shape[start:end])
            inner = math.prod(stored_shape[end:])
            shape = tuple(1 if axis in reduced_axes else size for axis, size in enumerate(x.shape))
            y = self.new_tensor(shape, layout_for(shape, is_channels_last))
            # The kernel sums [outer][length][inner] over `length`. Threads share items of BLOCK inner elements.
            items = self.images * outer * ceil_div(inner, constants()["BLOCK"])
            # It multiplies the sums by `p`. `work` is a rough cost for each element of the output.
            scale = step.op.scale(length)  # 1 for a sum, and 1 / length for a mean
            x = self.call("reduce", y, x, items=items, work=4 * length, length=length, inner=inner, p=scale)
        return x

    def lower_resize(self, step: Step, x: Operand) -> Operand:
        """Add the calls for a resize, which interpolate linearly along one axis at a time, and return its output."""
        assert isinstance(step.op, resizing.Resize)
        x, order = self.with_axis_order(x)  # the axes as they are stored, outermost first
        is_channels_last = x.layout != ROW_MAJOR
        for axis_pass in step.op.passes(x.shape):  # one for each axis that changes; `result` is the shape after it
            y = self.new_tensor(axis_pass.result, layout_for(axis_pass.result, is_channels_last))
            inner = axis_stride(y.shape, order, axis_pass.axis)
            fields: Fields = {
                "table": axis_pass.lows,  # for each output position, the input position at or before it
                "bias": axis_pass.shares,  # and how far it lies towards the next input position
                "length": x.shape[axis_pass.axis],  # the axis's size before
                "rows": len(axis_pass.lows),  # and after
                "inner": inner,  # the distance between neighbours along the axis
            }
            x = self.call("interpolate", y, x, items=self.images * y.size // inner, work=8, **fields)
        return x

    def lower_rearrange(self, step: Step, x: Operand) -> Operand:
        """Return the output of an op that only moves elements, such as a transpose or a slice.

        Some transposes leave the data in row-major or channels-last order for the new shape, and need no kernel call.
        Anything else is a gather, which copies each element from its source.
        """
        assert isinstance(step.op, movement.Rearrange)
        # Applying the op to the elements' offsets in memory gives each output's source, or -1 for the op's fill value.
        index = step.op.arrange(x.storage_offsets())
        if index.size == x.size:
            for layout in (ROW_MAJOR, channels_last(index.shape)):
                if np.array_equal(in_storage_order(index, layout), np.arange(x.size)):
                    return Operand(index.shape, x.data, layout)
        return self.gather(x, index, layout_for(index.shape, x.layout != ROW_MAJOR), step.op.fill())

    def lower_concat(self, step: Step, *inputs: Operand) -> Operand:
        """Add a call that copies each input of a concatenation into its place in the output, and return the output."""
        assert isinstance(step.op, movement.Concat)
        shape = self.shapes[step.output]
        axis = step.op.axis
        # The output is stored with its channels last if any input already is, and row-major otherwise.
        is_channels_last = any(x.layout != ROW_MAJOR and x.layout == channels_last(x.shape) for x in inputs)
        y = self.new_tensor(shape, layout_for(shape, is_channels_last))
        stride = axis_stride(shape, axis_order(len(shape), is_channels_last), axis)

        # A "row" is the elements of `axis` and of all the axes that are stored inside it. Each row of the output is a
        # row of the first input, then a row of the second, and so on.
        offset_in_row = 0
        for x in inputs:
            x = self.to_layout(x, layout_for(x.shape, is_channels_last), keep_constant=True)
            row_length = x.shape[axis] * stride
            # Copy all of `x` in order, in rows of `row_length` (the set holds the lengths that the gather may choose
            # from). The rows start at `left` in the output, and lie `y_row` elements apart.
            self.gather_into(y, x, np.arange(x.size), {row_length}, left=offset_in_row, y_row=shape[axis] * stride)
            offset_in_row += row_length
        return y

    def lower_boxes(self, step: Step, heatmap: Operand, distances: Operand) -> Operand:
        """Add the call that decodes a detector's maps into its best boxes, and return those.

        Args:
            step: The step of a Boxes op.
            heatmap: A logit for each class and cell, as (classes, height, width).
            distances: The logarithms of the distances from each cell to its box's sides, as (4, height, width).

        Returns:
            A tensor of `op.count` rows of (left, top, right, bottom, score, class). Rows without a box are zero.
        """
        op = step.op
        assert isinstance(op, boxes.Boxes)
        heatmap = self.to_layout(heatmap, ROW_MAJOR)
        distances = self.to_layout(distances, ROW_MAJOR)
        classes, height, width = heatmap.shape
        fields: Fields = {
            "length": op.count,
            "stride_x": op.stride,  # a cell's side, in pixels
            "channels": classes,
            "height": height,
            "width": width,
            "low": math.log(op.floor / (1 - op.floor)),  # the lowest score that is kept, as a logit
            "high": FARTHEST,  # the limit on the logarithm of a distance
            "p": op.overlap,  # non-maximum suppression drops a box that overlaps a better one by more than this
            "by_channel": int(op.within_class),
        }
        y = self.new_tensor(self.shapes[step.output])
        return self.call("boxes", y, heatmap, distances, items=self.images, work=64, **fields)

    def lower_matmul(self, step: Step, a: Operand, b: Operand) -> Operand:
        """Add the calls for a product of two stacks of matrices, whose leading axes broadcast, and return it."""
        shape = self.shapes[step.output]

        def as_full_stack(x: Operand) -> Operand:
            """Return an operand in row-major order, with one matrix for each matrix of the result."""
            if x.shape[:-2] == shape[:-2]:
                return self.to_layout(x, ROW_MAJOR)
            return self.broadcast_to(x, (*shape[:-2], *x.shape[-2:]), ROW_MAJOR)

        a = as_full_stack(a)
        b = as_full_stack(b)
        y = self.new_tensor(shape)
        inner = a.shape[-1]
        items = self.images * math.prod(shape[:-1])  # threads share the rows of the results
        # `work` is a rough cost for each element of the output. The kernel multiplies [rows][inner] by [inner][length].
        return self.call("matmul", y, a, b, items=items, work=4 * inner, rows=shape[-2], inner=inner, length=shape[-1])


def with_rank(x: Operand, rank: int) -> Operand:
    """Return `x` with axes of size 1 put in front until it has `rank` axes, as broadcasting does."""
    return x.reshaped((1,) * (rank - len(x.shape)) + x.shape)


def permuted(shape: Shape, order: Sequence[int]) -> Shape:
    """Return a shape with its axes in the given order."""
    return tuple(shape[axis] for axis in order)


def axis_stride(shape: Shape, order: Sequence[int], axis: int) -> int:
    """Return the stride, in elements, along `axis` of a tensor whose axes are stored in `order`, outermost first."""
    inner_axes = order[order.index(axis) + 1 :]
    return math.prod(permuted(shape, inner_axes))


def activation_fields(op: activation.Activation | None) -> Fields:
    """Return the fields that make a kernel apply an activation to its result; or apply nothing, for None.

    The fields are members of the C struct that the kernel reads. Clip and ReLU need only "low" and "high", the bounds
    that it clamps to. Any other function is named, with its parameters "p" and "q", such as a leaky ReLU's slope.
    """
    unbounded = {"low": -math.inf, "high": math.inf}
    if op is None:
        return unbounded
    name, p, q = op.function()
    if name == "Clip":
        return {"low": p, "high": q}
    if name == "Relu":
        return {"low": 0, "high": math.inf}
    return {**unbounded, "function": constant_for(name), "p": p, "q": q}


def pooling_constant(op: pooling.Pooling) -> str:
    """Return the name of the C enum member that selects this type of pooling."""
    if isinstance(op, pooling.AveragePool):
        return "PADDED_AVERAGE" if op.count_include_pad else "AVERAGE"
    return "LARGEST"


def conv_partition(sizes: dict[str, int], by_channel: bool) -> Fields:
    """Divide a general convolution into work items, each of a span of pixels and a chunk of output channels.

    A work item is a piece of the kernel call that any thread can do independently of the others.

    Args:
        sizes: The sizes of the convolution's input, output and window. "channels" and "outputs" count channels.
        by_channel: Whether consecutive items share their output channels rather than their pixels. That suits a layer
            whose weights are larger than its input.

    Returns:
        The arguments for `CallBuilder.call`: "items" (their number), "work" (the rough cost of one output element),
        "span" (the pixels in an item) and "by_channel".
    """
    pixels = sizes["images"] * sizes["out_height"] * sizes["out_width"]
    groups = sizes["groups"]
    # Cut the pixels into near-equal spans, each a multiple of the STRIP_PIXELS that the kernel takes at a time.
    span = block_size(pixels, ceil_div(pixels, USUAL_ITEM_PIXELS + STRIP_PIXELS), STRIP_PIXELS)
    chunks_per_group = ceil_div(sizes["outputs"] // groups, constants()["CHUNK"])
    items = ceil_div(pixels, span) * groups * chunks_per_group
    work = sizes["kernel_height"] * sizes["kernel_width"] * sizes["channels"] // groups
    work *= max(1, STRIP_PIXELS // pixels)  # with few pixels, the kernel spends its time waiting for the weights
    return {"items": items, "work": work, "span": span, "by_channel": int(by_channel)}


def is_depthwise(sizes: dict[str, int]) -> bool:
    """Return True for a convolution that has one filter for each channel, and a window larger than 1x1.

    In `sizes`, "channels" and "outputs" are the numbers of input and output channels.
    """
    has_filter_per_channel = sizes["groups"] == sizes["channels"] == sizes["outputs"]
    return has_filter_per_channel and sizes["kernel_height"] * sizes["kernel_width"] > 1


def winograd_patches(sizes: dict[str, int]) -> int:
    """Return the number of 4x4 patches that cover a convolution's output for one image.

    Winograd's fast 3x3 convolution computes one such patch of output at a time.
    """
    return ceil_div(sizes["out_height"], 4) * ceil_div(sizes["out_width"], 4)


def suits_winograd(sizes: dict[str, int]) -> bool:
    """Return True if Winograd's method applies to a convolution, and is likely to be faster than the general kernel.

    It saves multiplications in a 3x3 convolution by transforming the input and the weights, which pays only with
    enough channels and enough 4x4 patches of output. The limit on inputs * outputs keeps the larger, transformed
    weights in the cache.

    The number of images is ignored, so that a sample's result does not depend on how many others run with it.
    """
    is_3x3 = sizes["kernel_height"] == sizes["kernel_width"] == 3
    is_plain = all(sizes[name] == 1 for name in ("stride_y", "stride_x", "dilation_y", "dilation_x", "groups"))
    inputs = sizes["channels"]
    outputs = sizes["outputs"]
    return (
        is_3x3
        and is_plain
        and min(inputs, outputs) >= WINOGRAD_MIN_CHANNELS
        and winograd_patches(sizes) >= WINOGRAD_MIN_PATCHES
        and inputs * outputs <= WINOGRAD_MAX_CHANNEL_PAIRS
    )


def winograd_partition(sizes: dict[str, int]) -> Fields:
    """Divide a Winograd convolution into work items, each of a span of patches and a chunk of output channels.

    A work item is a piece of the kernel call that any thread can do. A patch is 4x4 output pixels, computed from 6x6
    inputs. An item's scratch memory holds its transformed inputs and outputs, for each of those 36 positions.

    Returns:
        The arguments "items" and "scratch" of `call`, and three fields: "span" is the patches in an item, and "x_step"
        and "y_row" are the floats from one position to the next in the transformed inputs and outputs.
    """
    block = constants()["BLOCK"]  # the floats in a cache line, to which channels are padded
    chunk = constants()["CHUNK"]  # the most output channels in an item
    patches = sizes["images"] * winograd_patches(sizes)
    inputs = ceil_div(sizes["channels"], block) * block
    outputs = ceil_div(sizes["outputs"], block) * block
    outputs_per_item = min(outputs, chunk)
    chunk_count = ceil_div(outputs, chunk)

    patches_that_fit = WINOGRAD_SCRATCH_FLOATS // (WINOGRAD_POSITIONS * (inputs + outputs_per_item))
    # A heuristic: as many patches as fit the scratch budget, but at least 16. MOST_SPAN is the C kernel's limit.
    max_span = min(max(16, patches_that_fit), constants()["MOST_SPAN"])
    span_count = ceil_div(patches, max_span)
    if span_count * chunk_count % 2:  # an even number of items can be shared equally by two threads
        span_count += 1
    span = min(max_span, block_size(patches, span_count, 4))  # near-equal spans, in multiples of 4 patches

    def position_stride(channels: int) -> int:
        """Return the floats for one position: an odd number of cache lines, so that the 36 do not collide in cache."""
        lines = span * channels // block
        return (lines | 1) * block

    input_stride = position_stride(inputs)
    output_stride = position_stride(outputs_per_item)
    return {
        "items": ceil_div(patches, span) * chunk_count,
        "span": span,
        "x_step": input_stride,
        "y_row": output_stride,
        "scratch": WINOGRAD_POSITIONS * (input_stride + output_stride),
    }
