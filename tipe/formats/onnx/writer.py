"""The `Writer`, which collects the ONNX nodes and initialisers that the op exporters write.

tipe's shapes and axes leave out the batch axis, while ONNX's include it. An *initialiser* is ONNX's stored tensor.
*QDQ form* is how ONNX expresses int8: float layers whose inputs pass through QuantizeLinear and DequantizeLinear nodes,
which a runtime fuses into integer kernels.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike

from tipe.errors import FormatError
from tipe.graph import Graph, Node, Shape, levels
from tipe.ops import shapes_of


class Initializer(NamedTuple):
    """A tensor to store in the file, and its role in tipe: "parameter", "statistic" or "constant"."""

    array: np.ndarray
    role: str


class Writer:
    """An ONNX graph that is being written from a tipe graph. Its methods take and return the names of tensors.

    Attributes:
        graph: The tipe graph.
        shapes: The shape of each of its tensors, without the batch axis.
        dtype: The float type in which the current node is written.
        is_signed: Whether quantised tensors are written as int8, and not as uint8.
        integer_layers: The zero point of the input of each quantised layer, by the layer's name.
        batch_axes: 1 if the graph has a batch axis, and else 0. Adding it to a tipe axis gives ONNX's axis.
        node: The tipe node that is being written.
        nodes: The ONNX nodes so far.
        initializers: The ONNX initialisers so far, by name.
        onnx_names: What each activation of the tipe graph is called in ONNX.
        box_decoding: For a detector, the maps and settings that its boxes come from, so that tipe can read it back.
    """

    def __init__(self, graph: Graph, dtype: type[np.floating], is_signed: bool) -> None:
        """Start an empty export of `graph`. Floats get `dtype`; quantised values int8 if `is_signed`, else uint8."""
        self.graph = graph
        self.shapes = shapes_of(graph)
        self.dtype = dtype
        self.is_signed = is_signed
        self.integer_layers = levels.integer_layers(graph)  # each quantised layer's input zero point, by its name
        self.batch_axes = int(graph.batched)
        self.node = Node("input", "", (), ())  # the tipe node being written; a placeholder until the first
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: dict[str, Initializer] = {}
        self.onnx_names: dict[str, str] = {}  # each activation's name in ONNX, by its name in tipe
        self.box_decoding: dict[str, object] = {}  # how a detector's maps become boxes, for tipe to read back
        self._used_tensor_names = {*graph.inputs, *graph.outputs, *graph.tensors}
        self._used_node_names: set[str] = set()

    def unique(self, name: str) -> str:
        """Reserve and return an unused tensor name: `name` itself, or else `name_2`, `name_3` and so on."""
        candidate = name
        number = 1
        while candidate in self._used_tensor_names:
            number += 1
            candidate = f"{name}_{number}"
        self._used_tensor_names.add(candidate)
        return candidate

    def emit(self, op: str, *inputs: str, **attributes: Any) -> str:
        """Write an ONNX node with one output, and return that output's name.

        `self.node` is the tipe layer that is being written. Its first ONNX node gets the layer's name, and any later
        ones are called "layer/Op".
        """
        layer_name = self.node.name
        if layer_name in self._used_node_names:
            output = self.unique(f"{layer_name}/{op}")
            node_name = output
        else:
            output = self.unique(f"{layer_name}/out")
            node_name = layer_name
            self._used_node_names.add(layer_name)
        self.nodes.append(onnx.helper.make_node(op, inputs, [output], node_name, **attributes))
        return output

    def rename_as_output(self, name: str, output_name: str, earlier_outputs: Collection[str]) -> None:
        """Rename the ONNX tensor `name` to `output_name` in every node, so that it can be declared as an output.

        An input, or one of the `earlier_outputs`, must keep its name. So an Identity node copies it first.
        """
        if name in self.graph.inputs or name in earlier_outputs:
            name = self.emit("Identity", name)
        for node in self.nodes:
            for names in (node.input, node.output):
                names[:] = [output_name if old == name else old for old in names]
        for tipe_name, onnx_name in self.onnx_names.items():
            if onnx_name == name:
                self.onnx_names[tipe_name] = output_name

    def constant(self, values: ArrayLike, dtype: DTypeLike | None = None) -> str:
        """Store `values` as a new initialiser, in `dtype` or else in the float type `self.dtype`. Return its name."""
        name = self.unique(f"{self.node.name}/constant")
        array = np.asarray(values, dtype) if dtype else self._as_floats(name, values)
        self.initializers[name] = Initializer(array, "constant")
        return name

    def scalar(self, value: float) -> str:
        """Store a number, such as an epsilon, as a scalar initialiser of the float type `self.dtype`. Return its name.

        Its magnitude is clipped to that type's range, so that in fp16 it neither overflows nor rounds to zero.
        """
        limits = np.finfo(self.dtype)
        magnitude = np.clip(abs(value), float(limits.smallest_subnormal), float(limits.max))
        return self.constant(np.sign(value) * magnitude)

    def integers(self, values: Sequence[int]) -> str:
        """Store a list of sizes, axes or indices as an int64 initialiser, and return its name."""
        return self.constant(values, np.int64)

    def _as_floats(self, name: str, values: ArrayLike) -> np.ndarray:
        """Return the `values` of the tensor `name` as floats of `self.dtype`. Raise FormatError if fp16 overflows."""
        with np.errstate(over="ignore"):
            array = np.asarray(values, self.dtype)
        if self.dtype is np.float16 and (np.isinf(array) & np.isfinite(values)).any():
            raise FormatError(f"{name!r} holds values too large for fp16, up to {np.abs(values).max():g}; use fp32")
        return array

    def weight(self, name: str) -> str:
        """Store one of the graph's tensors as an initialiser, unless it is stored already, and return its name."""
        if name not in self.initializers:
            array = self._as_floats(name, self.graph.array(name))
            self.initializers[name] = Initializer(array, self.graph.tensors[name].role)
        return name

    def quantize_dequantize(self, x: str, zero: int) -> str:
        """Write a QuantizeLinear and a DequantizeLinear with a scale of 1, and return the name of the result.

        Together they round the ONNX tensor `x` to whole numbers from `-zero` to `255 - zero`. `zero` is the zero point:
        the unsigned byte that stands for 0. In a file of signed bytes it is 128 less.
        """
        scale = self.constant(1)
        zero_point = self.constant(zero - 128, np.int8) if self.is_signed else self.constant(zero, np.uint8)
        quantized = self.emit("QuantizeLinear", x, scale, zero_point)
        return self.emit("DequantizeLinear", quantized, scale, zero_point)

    def layer_inputs(self, x: str, *weights: str) -> list[str]:
        """Return the ONNX names of the input, the weight and any bias of the current convolution or dense layer.

        `x` and `weights` are their names in the tipe graph. A quantised layer gets each from a DequantizeLinear node,
        which a runtime fuses into an integer kernel. Its weight is stored in bytes and its bias in int32, with a scale
        for each output channel. `integer_layers` has the zero point of each such layer's input.
        """
        if self.node.name not in self.integer_layers:
            return [self.activation(x), *map(self.weight, weights)]
        # The weight and the bias as whole multiples of each output channel's scale.
        weight, bias, scales = levels.integers(*levels.weight_and_bias(self.graph, self.node))
        byte_type = np.int8 if self.is_signed else np.uint8
        weight_zero = 0 if self.is_signed else 128
        bytes_name = self.unique(weights[0] + ".bytes")
        scales_name = self.constant(scales)
        zeros_name = self.constant(np.full(len(scales), weight_zero), byte_type)
        self.initializers[bytes_name] = Initializer((weight + np.int16(weight_zero)).astype(byte_type), "parameter")

        onnx_input = self.activation(x)
        follows_quantize = any(node.op == "Quantize" and x in node.outputs for node in self.graph.nodes)
        # A runtime fuses the layer only if a QuantizeLinear and a DequantizeLinear come right before it. If a pool or a
        # reshape lies between them and the layer, they are written again.
        if not follows_quantize:
            onnx_input = self.quantize_dequantize(onnx_input, self.integer_layers[self.node.name])
        return [
            onnx_input,
            self.emit("DequantizeLinear", bytes_name, scales_name, zeros_name, axis=0),
            self.emit("DequantizeLinear", self.constant(bias, np.int32), scales_name, axis=0),
        ]

    def activation(self, name: str) -> str:
        """Return the ONNX name of a tipe tensor that is used as an activation, and so needs any batch axis.

        A stored tensor, such as a weight, has no such axis. So nodes are written that repeat it for each sample.
        """
        if name not in self.graph.tensors:
            return self.onnx_names[name]
        if not self.graph.batched:
            return self.weight(name)
        batch_size = self.emit("Shape", next(iter(self.graph.inputs)), end=1)
        stored = self.weight(name)
        batch_shape = self.emit("Concat", batch_size, self.integers(self.shapes[name]), axis=0)
        return self.emit("Expand", stored, batch_shape)

    def broadcast_operands(self, *names: str) -> list[str]:
        """Return the ONNX names of tipe tensors that an op broadcasts together.

        A stored tensor, such as a weight, has no batch axis and broadcasts as it is. An activation of lower rank gets
        axes of size 1 after its batch axis, so that the batch axes line up. If all are stored, the first is repeated
        for each sample, to give the result its batch axis.
        """
        rank = max(len(self.shapes[name]) for name in names)
        are_all_stored = all(name in self.graph.tensors for name in names)
        operands = []
        for position, name in enumerate(names):
            supplies_batch = are_all_stored and position == 0
            if name in self.graph.tensors and not supplies_batch:
                operands.append(self.weight(name))
            else:
                shape = self.shapes[name]
                operands.append(self.reshape(self.activation(name), shape, (1,) * (rank - len(shape)) + shape))
        return operands

    def reshape(self, x: str, old: Shape, new: Shape) -> str:
        """Return the ONNX tensor `x` with each sample in the shape `new`. No node is written if that equals `old`."""
        if old == new:
            return x
        # `batch_axes` is 1 if the graph has a batch axis, whose size is left open as -1, and otherwise 0.
        return self.emit("Reshape", x, self.integers([-1] * self.batch_axes + list(new)))
