"""Lowers a quantised graph, using int8 kernels for the layers that can sum in integers.

An *integer layer* is a convolution or dense layer whose input is the bytes from a Quantize op, and whose weights are
rounded. Everything between two integer layers is computed in floats. An integer layer does as much of that as it can
before it stores its result.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tipe.engine import fusion
from tipe.engine.fusion import FusionPass, Merge, Rounding, Step
from tipe.graph import Graph, Shape, levels
from tipe.ops.activation import Quantize
from tipe.ops.arithmetic import Mul
from tipe.ops.linear import Conv, Linear
from tipe.ops.movement import Reshape
from tipe.ops.pooling import MaxPool
from tipe.runtime import packing
from tipe.runtime.calls import ROW_MAJOR, Fields, Layout, Operand, channels_last, in_storage_order, layout_for
from tipe.runtime.lowering import Lowering, PackedWeights, activation_fields, conv_partition, is_depthwise

# The activations that an int8 kernel applies itself. None stands for no activation, or one that only clamps.
FUSED_FUNCTIONS = (None, "HARD_SWISH", "SILU", "GELU")
FEW_CHANNELS = 64  # with fewer than this, the quantize kernel takes a whole row of pixels at a time, not one pixel


class Int8Lowering(Lowering):
    """A Lowering that also handles quantised graphs. It lowers a float graph just as its base class does.

    Attributes:
        input_zero_points: The zero point of each integer layer's input, by the name of the layer.
    """

    def __init__(
        self, graph: Graph, shapes: dict[str, Shape], images: int = 1, packed: PackedWeights | None = None
    ) -> None:
        """Set up the translation of a graph into kernel calls, adding int8 fusion rules and kernels to the float ones.

        `images` is the batch size, and `packed` an optional cache of weights that are already rearranged for the
        kernels.
        """
        super().__init__(graph, shapes, images, packed)
        # For each layer that can sum in integers, the byte that stands for 0 in its input.
        self.input_zero_points = levels.integer_layers(graph)
        # Fusion rules run in order, and the inherited list starts with `fusion.FIRST`. An int8 kernel rounds and
        # rescales its sums, then applies a residual and an activation (which `later_rules` fuse), and quantises last.
        # So the rules must fuse them in that order.
        later_rules = self.rules[len(fusion.FIRST) :]
        self.rules = [
            *fusion.FIRST,
            self.fuse_scaling_into_quantize,
            self.fuse_rounding_into_layer,
            *later_rules,
            self.fuse_quantize_with_producer,
        ]
        wrapped_methods = {op_type: self.with_int8_support(method) for op_type, method in self.methods.items()}
        # The first entry that fits an op's type lowers it. Quantize is a subclass of Activation, so it must come first.
        self.methods = {Quantize: self.lower_quantize} | wrapped_methods

    def is_integer_layer(self, step: Step) -> bool:
        """Return True for a convolution or dense layer that can sum in integers. A folded BatchNorm rules that out.

        `input_zero_points` lists the layers whose input and weights are both quantised. `step.norm` is the BatchNorm.
        """
        return isinstance(step.op, Linear) and step.name in self.input_zero_points and not step.norm

    def is_channel_scaling(self, step: Step) -> bool:
        """Return True for a step that multiplies its input by a stored factor for each channel or feature."""
        # The factors must be the second operand, and one of the graph's stored tensors rather than an activation.
        if not isinstance(step.op, Mul) or step.inputs[1] not in self.graph.tensors:
            return False
        input_shape = self.shapes[step.inputs[0]]
        factor_shape = self.shapes[step.inputs[1]]
        per_feature = input_shape[-1:]
        per_channel = (*input_shape[-3:-2], 1, 1)
        return factor_shape in (per_feature, per_channel) and input_shape == self.shapes[step.output]

    def can_apply_factors(self, layer: Step, factors: str | None) -> bool:
        """Return True if `layer` is an integer layer, and any tensor named `factors` runs along its output channels.

        An integer layer is a convolution or dense layer that sums in integers. Its kernel can multiply the result by a
        factor for each output, from a tensor of shape (channels, 1, 1) or (features,).
        """
        if not self.is_integer_layer(layer):
            return False
        per_output_rank = 3 if isinstance(layer.op, Conv) else 1
        return not factors or len(self.shapes[factors]) == per_output_rank

    def fuse_scaling_into_quantize(self, state: FusionPass, step: Step) -> Merge | None:
        """Fuse a per-channel scaling into the Quantize that follows it.

        Return the scaling's step, to remove, and the step that replaces the Quantize `step`; or None if the rule does
        not apply. The new step keeps the factors' name and the zero point (the byte that stands for 0) in `quantize`.
        """
        if not isinstance(step.op, Quantize):
            return None
        scaling = state.fusable_producer(step.inputs[0], Mul)
        if not scaling or not self.is_channel_scaling(scaling):
            return None
        x, factors = scaling.inputs
        return Merge(scaling, replace(step, inputs=(x,), quantize=Rounding(step.op.zero, factors)))

    def fuse_rounding_into_layer(self, state: FusionPass, step: Step) -> Merge | None:
        """Fuse three steps into one: an integer layer, a Quantize of its output, and a per-channel scaling of that.

        An integer layer is a convolution or dense layer that sums in integers. `step` is the scaling, the last of the
        three. Return the layer's step, to remove, and the step that replaces `step`; or None if the rule does not
        apply. The new step's field `rounding` tells its kernel to round the result as the Quantize would, with the same
        zero point (the byte that stands for 0), and then to multiply by the factors. A layer can do that only once.
        """
        if not self.is_channel_scaling(step):
            return None
        rounded, factors = step.inputs
        quantize = state.fusable_producer(rounded, Quantize)
        # A Quantize step's field `quantize` is set if a scaling before it was fused into it, which would be lost here.
        if not quantize or quantize.quantize:
            return None
        layer = state.fusable_producer(quantize.inputs[0], Linear)
        if not layer or not self.can_apply_factors(layer, factors) or layer.rounding:
            return None
        assert isinstance(quantize.op, Quantize)
        del state.producers[quantize.output]  # a Merge removes only one earlier step
        return Merge(layer, replace(layer, output=step.output, rounding=Rounding(quantize.op.zero, factors)))

    def fuse_quantize_with_producer(self, state: FusionPass, step: Step) -> Merge | None:
        """Fuse a Quantize with the step that computes its input, if nothing else reads that input.

        An integer layer (one that sums in integers) takes the Quantize in, and stores bytes directly. Or the Quantize
        takes in a product of an image with a gate for each channel, as in a squeeze-and-excitation block.

        Return the earlier step, to remove, and the step that replaces `step`; or None if the rule does not apply.
        """
        producer = state.producers.get(step.inputs[0])
        if not isinstance(step.op, Quantize) or not producer or state.reader_counts[producer.output] != 1:
            return None
        # This has the zero point (the byte that stands for 0), and any per-channel factors to multiply by first.
        rounding = step.quantize or Rounding(step.op.zero)
        if self.can_apply_factors(producer, rounding.factors) and not producer.quantize:
            return Merge(producer, replace(producer, output=step.output, quantize=rounding))

        shape = self.shapes[step.output]
        if len(shape) != 3 or not isinstance(producer.op, Mul) or producer.activation:
            return None
        per_channel = (shape[0], 1, 1)
        is_gated_image = [self.shapes[name] for name in producer.inputs] == [shape, per_channel]
        if is_gated_image and (not rounding.factors or self.shapes[rounding.factors] == per_channel):
            return Merge(producer, replace(step, inputs=producer.inputs))
        return None

    def with_int8_support(self, float_method: Callable[..., Operand]) -> Callable[..., Operand]:
        """Wrap a method that lowers an op in floats, so that it also accepts quantised inputs.

        To lower a step (a fused op) is to add its kernel calls and return its output. An operand whose zero point
        `zero` is not None holds quantised bytes.
        """

        def lower(step: Step, *operands: Operand) -> Operand:
            """Lower a step with an int8 kernel if there is one; or else dequantise its inputs and use floats."""
            if self.is_integer_layer(step):
                return self.lower_integer_layer(step, *operands)
            if isinstance(step.op, MaxPool) and operands[0].zero is not None and not step.activation:
                return self.lower_byte_max_pooling(step, step.op, *operands)
            if step.residual:  # the float method looks the residual up by name, so replace it there
                self.operands[step.residual] = self.as_floats(self.operand(step.residual))
            if isinstance(step.op, Reshape):  # it moves nothing, so bytes can stay bytes
                return float_method(step, *operands)
            return float_method(step, *map(self.as_floats, operands))

        return lower

    def as_floats(self, x: Operand) -> Operand:
        """Return `x` as floats, adding a call that dequantises it if it holds bytes.

        `x.zero` is the zero point, the byte that stands for 0. It is None if `x` holds floats already.
        """
        if x.zero is None:
            return x
        y = self.new_tensor(x.shape, x.layout)
        return self.call("dequantize", y, x, items=self.images * x.size, x_zero=x.zero)

    def gather(self, x: Operand, index: np.ndarray, layout: Layout, fill: float = 0) -> Operand:
        """Add calls that copy chosen elements of `x` into a new tensor, which is stored in `layout`, and return it.

        `index` has the result's shape, and holds each element's storage offset in `x`, or -1 for the value `fill`.
        The kernel moves only floats. If `x` holds bytes, and so has a zero point `x.zero`, they are converted to floats
        and back.
        """
        y = super().gather(self.as_floats(x), index, layout, fill)
        return y if x.zero is None else self.as_bytes(y, Rounding(x.zero))

    def lower_quantize(self, step: Step, x: Operand, gate: Operand | None = None) -> Operand:
        """Add the calls for a Quantize of `x`, or of `x` times a `gate` for each channel, and return the bytes.

        A gate is an activation that scales each sample's channels, as in a squeeze-and-excitation block. The op's
        `zero` is the zero point, the byte that stands for 0. If a multiplication by stored per-channel factors is fused
        into the step, `step.quantize` has that zero point and the factors' name.
        """
        assert isinstance(step.op, Quantize)
        if gate:
            gate = self.to_layout(self.as_floats(gate), ROW_MAJOR)
        return self.as_bytes(self.as_floats(x), step.quantize or Rounding(step.op.zero), gate)

    def as_bytes(self, x: Operand, rounding: Rounding, gate: Operand | None = None) -> Operand:
        """Add a call that quantises the floats `x`, and return the bytes.

        The kernel works on rows that all use the same factors, so `x` is first stored in a layout that has such rows.

        Args:
            x: The tensor to quantise.
            rounding: The zero point (the byte that stands for 0), and the name of any stored factors, one for each
                channel or feature, to multiply by before rounding.
            gate: An activation with a number for each sample and channel, to multiply by as well.
        """
        factors = self.graph.array(rounding.factors) if rounding.factors else None
        if gate or (factors is not None and factors.ndim == 3):  # an image, with a multiplier for each channel
            x = self.to_channels_last(x)
            channels, _, width = x.shape[-3:]
            # A row is one pixel's channels or, if those are too few to keep the kernel busy, a whole row of pixels.
            row_length = channels * width if channels < FEW_CHANNELS and not gate else channels
        elif factors is not None and len(x.shape) == 1:  # a vector, which may be a flattened channels-last image
            x = self.to_activation(x)
            factors = in_storage_order(factors, x.layout)
            row_length = x.size
        else:  # there are no factors, or they run along the last axis
            x = self.to_layout(x, x.layout if factors is None else ROW_MAJOR)
            row_length = math.prod(x.shape[-1:])

        fields: Fields = {"y_zero": rounding.zero, "length": row_length, "rows": x.size // row_length}
        if factors is not None:
            fields["gains"] = packing.padded_copy(np.resize(factors, row_length))  # repeated to fill a row
        y = self.new_tensor(x.shape, x.layout, rounding.zero)
        # Threads share the rows (`items`) of the whole batch of `self.images`. `work` is a rough cost for each element.
        return self.call("quantize", y, x, gate, items=self.images * x.size // row_length, work=8, **fields)

    def lower_integer_layer(self, step: Step, x: Operand) -> Operand:
        """Add the calls for a convolution or dense layer that sums in integers, and return its output.

        The output holds bytes if a Quantize is fused into the step, as `step.quantize`, and floats otherwise. A tensor
        of bytes has a zero point, `zero`, which is the byte that stands for 0. For floats that is None.
        """
        if step.activation and activation_fields(step.activation).get("function") not in FUSED_FUNCTIONS:
            # The kernel lacks this activation, so it and any Quantize after it get calls of their own.
            y = self.lower_integer_layer(replace(step, activation=None, quantize=None), x)
            y = self.lower_activation(replace(step, op=step.activation), y)
            return self.as_bytes(y, step.quantize) if step.quantize else y

        input_zero = self.input_zero_points[step.name]
        if x.zero is None:
            x = self.as_bytes(x, Rounding(input_zero))
        # A dense layer runs as a 1x1 convolution. `sizes` has the dimensions of the input, output and window, by name.
        x, load_weights, sizes = self.as_convolution(step, x)
        x, sizes = self.apply_padding(x, sizes)  # the int8 kernels cannot pad

        shape = self.shapes[step.output]
        layout = layout_for(shape, isinstance(step.op, Conv))
        y = self.new_tensor(shape, layout, step.quantize.zero if step.quantize else None)
        residual = None
        if step.residual:
            residual = self.to_layout(self.as_floats(self.operand(step.residual)), layout)

        # `partition` divides the call into items that threads can share, and estimates the work for each output.
        if is_depthwise(sizes):
            kernel = "depthwise_int8"
            partition = {"items": sizes["images"] * sizes["out_height"], "work": 32}
        else:
            kernel = "conv_int8"
            weight_count = math.prod(self.shapes[step.inputs[1]])  # input 1 is the weight
            # If the weights are larger than the input, consecutive items share their output channels, and so weights.
            partition = conv_partition(sizes, by_channel=weight_count > self.images * x.size)
        # Without groups or dilation, the channels-last input under one row of the window is one unbroken run of bytes.
        has_contiguous_rows = sizes["groups"] == 1 and sizes["dilation_x"] == 1
        packed = self.packed_weights(
            step, kernel, lambda: packing.for_int8(*load_weights(), input_zero, sizes["groups"], has_contiguous_rows)
        )
        return self.call(kernel, y, x, residual, **sizes, **partition, **packed, **self.integer_epilogue(step))

    def integer_epilogue(self, step: Step) -> Fields:
        """Return the fields that make an int8 kernel apply a step's fused activation, rounding and final Quantize.

        The fields are members of the C struct that the kernel reads. With `step.rounding`, the kernel rounds its result
        to a byte's range and multiplies by "steps", each channel's quantisation step size, before any residual and
        activation. With `step.quantize`, it finally multiplies by any per-channel "gains" and stores bytes. Each `zero`
        is the byte that stands for 0, and `factors` is the name of a stored tensor.
        """
        fields = activation_fields(step.activation)
        if step.rounding:
            assert step.rounding.factors is not None
            fields["step_zero"] = step.rounding.zero
            fields["steps"] = packing.padded_copy(self.graph.array(step.rounding.factors))
        if step.quantize:
            fields["y_zero"] = step.quantize.zero
            fields["gives_bytes"] = 1
            if step.quantize.factors:
                fields["gains"] = packing.padded_copy(self.graph.array(step.quantize.factors))
        return fields

    def lower_byte_max_pooling(self, step: Step, op: MaxPool, x: Operand) -> Operand:
        """Add the call for max pooling of a quantised tensor, and return its output: bytes with the same zero point.

        The zero point, `x.zero`, is the byte that stands for 0. Quantising keeps the order of values, so the bytes can
        be compared as they are.
        """
        shape = self.shapes[step.output]
        sizes = self.window_sizes(x.shape, shape, op.window)
        y = self.new_tensor(shape, channels_last(shape), x.zero)
        pixels = self.images * y.size // sizes["outputs"]
        # Threads share the output's pixels. `work` is a rough cost for each element of the output.
        return self.call("pool_int8", y, self.to_channels_last(x), items=pixels, work=8, **sizes)
