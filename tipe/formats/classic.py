"""Reads and writes the classic format, with the magic number 1013, which docs/format-1013.md specifies.

It is the format of "the original", the C program from which tipe descends. A network is one chain of convolution,
dense and pooling layers on square images. A tensor's "width" is an image's side or a vector's length, and its "depth"
is an image's number of channels, or 1 for a vector.
"""

import math
import struct
from collections import deque
from dataclasses import replace
from typing import NoReturn

import numpy as np

from tipe.errors import CorruptError, FormatError, LimitError, ShapeError, TruncatedError, VersionError
from tipe.graph import MAX_NODES, Graph, Node, Shape
from tipe.graph.card import ClassicFields, ModelCard
from tipe.ops import Builder, Op, op_of, shapes_of
from tipe.ops.activation import Clip, LeakyRelu, Neg, Sigmoid, Tanh
from tipe.ops.arithmetic import Add
from tipe.ops.base import need
from tipe.ops.linear import Conv, Dense
from tipe.ops.movement import Reshape, Slice
from tipe.ops.normalization import Softmax
from tipe.ops.pooling import AveragePool, MaxPool, Pooling
from tipe.support.files import PathLike, atomic_write, reading

MAGIC = 1013
# The original's other magic numbers, which are recognised only to be refused by name.
OTHER_MAGICS = {
    **dict.fromkeys((1010, 1011, 1012), "an older layout, which the original program no longer reads either"),
    2023: "a file of the original's separate program for dense networks",
}
HE_INITIALISATION = 3  # written for a model that did not come from a classic file

# The codes of the layer types.
CONVOLUTION = 0
DENSE = 1
POOLING = 2

# The codes of the pooling types.
AVERAGE_POOLING = 1
MAX_POOLING = 2

# The codes of the activation functions, and the ops that compute each.
IDENTITY = 1
SOFTMAX = 5
ACTIVATIONS: dict[int, list[Op]] = {
    2: [Tanh()],
    3: [Sigmoid()],
    4: [Clip(0, 15)],
    SOFTMAX: [Neg(), Softmax()],
    6: [LeakyRelu(float(np.float32(0.2))), Clip(None, 15)],
    IDENTITY: [],
}


def recognises(start: bytes) -> bool:
    """Return whether a file's first bytes are a magic number of the classic format: that of tipe's predecessor in C.

    OTHER_MAGICS are recognised too, although tipe cannot read those variants, so that the error can name them.
    """
    return int.from_bytes(start[:4], "little") in (MAGIC, *OTHER_MAGICS)


def read(path: PathLike) -> Graph:
    """Return the graph, with its weights, from a file in the classic format: that of tipe's predecessor in C."""
    with reading(path) as file:
        reader = Reader(path, file.read())
    try:
        return reader.read_graph()
    except ShapeError as error:
        raise CorruptError(f"{path} is corrupt: {error}") from None


class Reader:
    """A parser that goes through a classic file's bytes in order, and builds a graph from its layers.

    In its methods, `x` is the name of the tensor that a layer reads, and `number` counts the layers from 1.
    """

    def __init__(self, path: PathLike, data: bytes) -> None:
        self.path = path
        self.data = data
        self.position = 0
        self.builder = Builder()

    def read_array(self, dtype: str, *shape: int) -> np.ndarray:
        """Return the file's next values as an array of `shape`, and move past them. `dtype` must be 4 bytes wide."""
        start = self.position
        count = math.prod(shape)
        self.position += 4 * count
        if self.position > len(self.data):
            raise TruncatedError(
                f"{self.path} is truncated: it has {len(self.data):,} bytes, but needs at least {self.position:,}"
            )
        return np.frombuffer(self.data, dtype, count, start).reshape(shape)

    def read_integers(self, count: int) -> list[int]:
        """Return the file's next `count` fields, which are uint32, and move past them."""
        return self.read_array("<u4", count).tolist()

    def read_graph(self) -> Graph:
        """Parse the whole file and return its graph, checking each layer's output against the declared size.

        After the header come a (width, depth) for each tensor, a type for each layer, and then the layers. Images are
        square, with their channels as the depth. A vector has its length as the width, and a depth of 1.
        """
        (magic,) = self.read_integers(1)
        if magic != MAGIC:
            raise VersionError(f"{self.path} has the magic number {magic}, not {MAGIC}: it is {OTHER_MAGICS[magic]}")
        tensor_count, initialisation, dropout = self.read_integers(3)  # the input, and each layer's output
        if tensor_count > MAX_NODES:
            raise LimitError(f"{self.path} declares {tensor_count:,} layers; the limit is {MAX_NODES:,}")
        need(tensor_count >= 2, "it has no layers")
        sizes = self.read_array("<u4", tensor_count, 2).tolist()
        layer_types = self.read_integers(tensor_count - 1)
        need(all(width and depth for width, depth in sizes), "an activation has a width or depth of 0")

        input_width, input_depth = sizes[0]
        x = self.builder.input("input", (input_depth, input_width, input_width))
        for number, layer_type in enumerate(layer_types, 1):
            width, depth = sizes[number]
            x = self.read_layer(x, number, layer_type, width)
            shape = self.builder.shapes[x]
            declared_shape = (width,) if layer_type == DENSE and depth == 1 else (depth, width, width)
            need(shape == declared_shape, f"layer {number} gives {shape}")
        need(self.position == len(self.data), f"{len(self.data) - self.position:,} bytes follow its last layer")
        # These two fields have no effect in tipe, and are kept only so that saving gives the same bytes.
        return self.builder.finish([x], card=ModelCard(classic=ClassicFields(initialisation, dropout)))

    def read_layer(self, x: str, number: int, layer_type: int, out_width: int) -> str:
        """Read the next layer, of any type, apply it to the tensor `x`, and return its output's name.

        `number` counts the layers from 1. `out_width` is the side of the output image, as the file's header declares
        it.
        """
        need(layer_type <= POOLING, f"layer {number} is of the unknown type {layer_type}")
        if layer_type == DENSE:
            return self.read_dense(x, number)
        need(len(self.builder.shapes[x]) == 3, f"layer {number} needs an image, but gets a vector")
        if layer_type == CONVOLUTION:
            return self.read_convolution(x, number, out_width)
        return self.read_pooling(x, number, out_width)

    def read_convolution(self, x: str, number: int, out_width: int) -> str:
        """Read a convolution and its activation, apply them to the tensor `x`, and return the output's name.

        `number` counts the layers from 1, and `out_width` is the side of the square output, as the header declares it.
        The format has a bias for every output pixel, so the bias becomes an Add node of its own.
        """
        activation, flatten, kernel, in_channels, out_channels, stride, padding = self.read_integers(7)
        name = f"conv{number}"
        need(kernel and stride and in_channels and out_channels and not flatten, f"{name} has impossible settings")
        bias = self.read_array("<f4", out_channels, out_width, out_width)
        weight = self.read_array("<f4", in_channels, out_channels, kernel, kernel)

        builder = self.builder
        in_width = builder.shapes[x][1]
        used_width = convolution_reach(out_width, kernel, stride, padding)
        # The format takes the input as zero from `used_width` on. Cropping it lets the padding supply those zeros.
        if used_width < in_width and padding:
            for axis in (1, 2):
                x = builder.add(Slice(axis, 0, used_width), x, name=f"{name}.crop")
        weight_name = builder.store(f"{name}.weight", weight.swapaxes(0, 1), "parameter")
        x = builder.add(Conv((stride, stride), (padding,) * 4), x, weight_name, name=name)
        need(builder.shapes[x] == bias.shape, f"{name} gives {builder.shapes[x]}, not {bias.shape}")
        bias_name = builder.store(f"{name}.bias", bias, "parameter")
        x = builder.add(Add(), x, bias_name, name=f"{name}.add")
        return self.add_activation(x, name, activation)

    def read_dense(self, x: str, number: int) -> str:
        """Read a dense layer and its activation, apply them to the tensor `x`, and return the output's name.

        `number` counts the layers from 1. The file's `flatten` must be 1 if `x` is an image, and 0 if it is a vector.
        """
        activation, flatten, in_features, out_features = self.read_integers(4)
        name = f"dense{number}"
        in_shape = self.builder.shapes[x]
        reads_an_image = len(in_shape) == 3
        need(in_features and out_features and flatten == reads_an_image, f"{name} has impossible settings")
        bias = self.read_array("<f4", out_features)
        weight = self.read_array("<f4", in_features, out_features)

        if flatten:
            x = self.builder.add(Reshape((math.prod(in_shape),)), x, name=f"{name}.flatten")
        weight_name = self.builder.store(f"{name}.weight", weight.T, "parameter")
        bias_name = self.builder.store(f"{name}.bias", bias, "parameter")
        x = self.builder.add(Dense(), x, weight_name, bias_name, name=name)
        return self.add_activation(x, name, activation)

    def read_pooling(self, x: str, number: int, out_width: int) -> str:
        """Read a max or average pooling layer, apply it to the tensor `x`, and return the output's name.

        `number` counts the layers from 1. The file stores no window size, so that is derived from `out_width`, the side
        of the square output.
        """
        flatten, pooling_type, stride, padding = self.read_integers(4)
        need(pooling_type in (AVERAGE_POOLING, MAX_POOLING) and not flatten, f"pool{number} has impossible settings")
        kernel = pooling_window(self.builder.shapes[x][1], out_width, stride, padding)
        op: Pooling
        if pooling_type == MAX_POOLING:
            op = MaxPool((kernel, kernel), (stride, stride), (padding,) * 4)
        else:
            op = AveragePool((kernel, kernel), (stride, stride), (padding,) * 4, count_include_pad=False)
        return self.builder.add(op, x, name=f"pool{number}")

    def add_activation(self, x: str, layer_name: str, code: int) -> str:
        """Apply the activation function that has this `code` to the tensor `x`, and return the output's name.

        `code` is the file's number for the function, which may take several ops. They are named after `layer_name`.
        """
        need(code in ACTIVATIONS, f"{layer_name} has the unknown activation {code}")
        need(code != SOFTMAX or len(self.builder.shapes[x]) == 1, f"{layer_name} is a convolution with a softmax")
        for op in ACTIVATIONS[code]:
            x = self.builder.add(op, x, name=f"{layer_name}.{op.kind.lower()}")
        return x


def convolution_reach(out_width: int, kernel: int, stride: int, padding: int) -> int:
    """Return how many rows and columns of its input a convolution in the classic format reads.

    The classic format is that of tipe's predecessor in C. Its convolution subtracts the padding of both sides from the
    span of its windows, and treats any input beyond that as zero. `out_width` is the side of its square output.
    """
    return (out_width - 1) * stride + kernel - 2 * padding


def pooling_window(in_width: int, out_width: int, stride: int, padding: int) -> int:
    """Return the side of a pooling window, which the format does not store but derives from the other sizes."""
    return 2 * padding + in_width + stride - out_width * stride


def write(path: PathLike, graph: Graph) -> None:
    """Write a graph as a classic file, atomically. Raise FormatError if the format cannot express it exactly.

    The classic format is that of the C program from which tipe descends: one chain of layers on square images.
    """
    blocks = ClassicWriter(path, graph).encode()
    with atomic_write(path) as file:
        file.writelines(blocks)


def pack_integers(*values: int) -> bytes:
    """Return the values as little-endian uint32."""
    return struct.pack(f"<{len(values)}I", *values)


class ClassicWriter:
    """An encoder that groups a chain of nodes into classic layers, or names the first that has no exact equivalent.

    `pending` holds the nodes that are still to be encoded. Each `take_` method removes some from its front.
    """

    def __init__(self, path: PathLike, graph: Graph) -> None:
        self.path = path
        self.graph = graph
        self.shapes = shapes_of(graph)
        self.pending = deque(node for node in graph.nodes if node.op != "Dropout")  # it does nothing to a prediction

    def refuse(self, node: Node | None, reason: str) -> NoReturn:
        """Raise a FormatError that says why the format cannot express `node`, or the whole model if that is None."""
        where = f"layer {node.name!r} ({node.op})" if node else "this model"
        raise FormatError(f"cannot write {self.path}: the classic format cannot express {where}: {reason}")

    def check_is_chain(self) -> None:
        """Raise FormatError unless the graph is one chain of layers, from a batch of square images to one output."""
        x, shape = next(iter(self.graph.inputs.items()))
        if len(self.graph.inputs) > 1 or len(shape) != 3 or shape[1] != shape[2] or not self.graph.batched:
            self.refuse(None, "its input must be one batch of square images")
        for node in self.graph.nodes:
            # Apart from its weights, each node must read only the output of the one before.
            activations = [name for name in node.inputs if name not in self.graph.tensors]
            if activations != [x]:
                self.refuse(node, "it has no branches")
            x = node.outputs[0]
        if self.graph.outputs != (x,) or not self.pending:
            self.refuse(None, "it must have layers, and one output")

    def encode(self) -> list[bytes]:
        """Return the file's bytes in blocks: the header, and then each layer.

        `pending` holds the nodes that are still to be encoded, and each `take_` method removes one layer's from its
        front. An image's width and depth are its side and its channels. A vector's are its length and 1.
        """
        self.check_is_chain()
        shape = next(iter(self.graph.inputs.values()))
        sizes = [shape[1], shape[0]]  # the width and depth of the input, and then of each layer's output
        layer_types = []
        layers = []
        while self.pending:
            if self.pending[0].op in ("MaxPool", "AveragePool"):
                layer_type = POOLING
                layer, shape = self.take_pooling(shape)
            elif self.pending[0].op in ("Conv", "Slice"):  # a Slice may crop a convolution's input
                layer_type = CONVOLUTION
                layer, shape = self.take_convolution(shape)
            else:
                layer_type = DENSE
                layer, shape = self.take_dense(shape)
            sizes += [shape[0], 1] if layer_type == DENSE else [shape[1], shape[0]]
            layer_types.append(layer_type)
            layers.append(layer)

        # These two header fields have no effect in tipe. A model that came from a classic file keeps its own.
        fields = self.graph.card.classic or ClassicFields(initialisation=HE_INITIALISATION, dropout=0)
        initialisation = fields.initialisation % 2**32
        dropout = fields.dropout % 2**32
        header = pack_integers(MAGIC, len(layers) + 1, initialisation, dropout, *sizes, *layer_types)
        return [header, *layers]

    def single_value(self, node: Node, setting: str, values: Shape) -> int:
        """Return the value that a node's `setting`, such as its stride, has in every direction; or refuse the node."""
        if len(set(values)) != 1:
            self.refuse(node, f"its {setting} must be the same in every direction, but is {values}")
        return values[0]

    def take_pooling(self, in_shape: Shape) -> tuple[bytes, Shape]:
        """Encode the next node as a pooling layer, and return the layer's bytes and its output's shape.

        The node is removed from `pending`, and `in_shape` is its input's (channels, height, width). The format stores
        no window size, so the one that a reader would derive from the other sizes must be the node's.
        """
        node = self.pending.popleft()
        op: Pooling = op_of(node)
        kernel = self.single_value(node, "kernel", op.kernel)
        stride = self.single_value(node, "stride", op.stride)
        padding = self.single_value(node, "padding", op.padding)
        out_shape = self.shapes[node.outputs[0]]
        counts_padding = padding and isinstance(op, AveragePool) and op.count_include_pad
        if len(in_shape) != 3 or op.dilation != (1, 1) or counts_padding:
            self.refuse(node, "its pooling has no dilation, and does not count padding")
        derived_kernel = pooling_window(in_shape[1], out_shape[1], stride, padding)
        if kernel != derived_kernel:
            self.refuse(node, f"it would derive a window of {derived_kernel} from these sizes, not {kernel}")
        pooling_type = MAX_POOLING if node.op == "MaxPool" else AVERAGE_POOLING
        flatten = 0  # a field that is 1 only for a dense layer that reads an image
        return pack_integers(flatten, pooling_type, stride, padding), out_shape

    def take_convolution(self, in_shape: Shape) -> tuple[bytes, Shape]:
        """Encode the next convolution, with any crops before it and the bias and activation after it.

        Those nodes are removed from the front of `pending`. `in_shape` is the (channels, height, width) before any
        crop. The format's convolution takes its input as zero from row and column `used_width` on, so with padding the
        graph must crop to exactly that. Its weights are stored as (inputs, outputs, rows, columns).

        Returns:
            The layer's bytes, and its output's shape.
        """
        crops = []
        while self.pending[0].op == "Slice" and len(self.pending) > 1:
            crops.append(self.pending.popleft())
        node = self.pending.popleft()
        crops_only_the_end = all(crop.attributes["start"] == 0 and crop.attributes["step"] == 1 for crop in crops)
        if node.op != "Conv" or not crops_only_the_end:
            self.refuse(crops[0] if crops else node, "it has no such layer")

        op: Conv = op_of(node)
        weight = self.graph.array(node.inputs[1])
        out_shape = self.shapes[node.outputs[0]]
        kernel = self.single_value(node, "kernel", weight.shape[2:])
        stride = self.single_value(node, "stride", op.stride)
        padding = self.single_value(node, "padding", op.padding)
        if len(out_shape) != 3 or op.groups != 1 or op.dilation != (1, 1):
            self.refuse(node, "its convolution has no groups and no dilation")

        # Without padding, no window reaches past `used_width`, so the input must be uncropped. With padding, the last
        # windows do, and must find zeros there.
        cropped_shape = self.shapes[node.inputs[0]]
        used_width = convolution_reach(out_shape[1], kernel, stride, padding)
        required_shape = (in_shape[0], used_width, used_width) if padding else in_shape
        if cropped_shape != required_shape:
            self.refuse(
                node,
                f"with this stride and padding, it would read only {used_width} rows and columns of {cropped_shape}",
            )

        bias = self.take_bias(node, out_shape)
        activation = self.take_activation(out_shape)
        flatten = 0  # a field that is 1 only for a dense layer that reads an image
        fields = pack_integers(activation, flatten, kernel, in_shape[0], out_shape[0], stride, padding)
        return fields + bias.tobytes() + weight.swapaxes(0, 1).tobytes(), out_shape

    def take_dense(self, in_shape: Shape) -> tuple[bytes, Shape]:
        """Encode the next dense layer, with any reshapes before it and the bias and activation after it.

        Those nodes are removed from the front of `pending`. `in_shape` is the shape before any reshape, since the
        format's layer flattens an image itself. Its weights are stored as (inputs, outputs).

        Returns:
            The layer's bytes, and its output's shape.
        """
        while self.pending[0].op == "Reshape" and len(self.pending) > 1:
            self.pending.popleft()
        node = self.pending.popleft()
        out_shape = self.shapes[node.outputs[0]]
        # Any node that is not a convolution or a pool ends up here. In the messages, "it" is the format.
        if node.op == "Relu":
            self.refuse(node, "its ReLU is clipped at 15, as nn.Clip(0, 15) is")
        if node.op != "Dense" or len(out_shape) != 1:
            self.refuse(node, "it has no such layer here")

        weight = self.graph.array(node.inputs[1])
        bias = self.take_bias(node, out_shape)
        if self.pending and self.pending[0].op == "Softmax":
            # The format's softmax negates its input. Negating the layer cancels that.
            self.pending.popleft()
            activation = SOFTMAX
            weight = -weight
            bias = -bias
        else:
            activation = self.take_activation(out_shape)
        flatten = len(in_shape) == 3
        fields = pack_integers(activation, flatten, math.prod(in_shape), out_shape[0])
        return fields + bias.tobytes() + weight.T.tobytes(), out_shape

    def take_bias(self, node: Node, out_shape: Shape) -> np.ndarray:
        """Return a layer's bias broadcast to `out_shape`: the node's own, or that of an Add after it, or zeros.

        `node` is a convolution or a dense layer, whose inputs are x, the weight and perhaps a bias. An Add that is used
        is removed from `pending`, the nodes that are still to be encoded.
        """
        if len(node.inputs) == 3:
            spatial_axes = [1] * (len(out_shape) - 1)
            bias = self.graph.array(node.inputs[2]).reshape(-1, *spatial_axes)
        elif self.pending and self.pending[0].op == "Add" and self.shapes[self.pending[0].outputs[0]] == out_shape:
            add = self.pending.popleft()
            bias_name = next(name for name in add.inputs if name in self.graph.tensors)
            bias = self.graph.array(bias_name)
        else:
            bias = np.zeros((), np.float32)
        return np.broadcast_to(bias, out_shape)

    def take_activation(self, out_shape: Shape) -> int:
        """Remove the next nodes if they make one of the format's activations, and return its code; or else IDENTITY."""
        # `pending` holds the nodes that are still to be encoded. No activation takes more than two of them.
        next_ops = [comparable_op(node) for node in list(self.pending)[:2]]
        for code, ops in ACTIVATIONS.items():
            if code == SOFTMAX and len(out_shape) != 1:  # only a dense layer may have one
                continue
            if ops and next_ops[: len(ops)] == ops:
                for _ in ops:
                    self.pending.popleft()
                return code
        return IDENTITY


def comparable_op(node: Node) -> Op:
    """Return a node's op in a form that `==` can compare with ACTIVATIONS, the ops of the format's activations.

    Only a LeakyRelu changes: its slope is rounded to float32, as the slope in that table is.
    """
    if node.op == "LeakyRelu":
        node = replace(node, attributes={"alpha": float(np.float32(node.attributes["alpha"]))})
    return op_of(node)
