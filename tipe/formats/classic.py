"""The classic format, magic number 1013. docs/format-1013.md specifies it."""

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
from tipe.support.files import PathLike, reading, replacing

MAGIC = 1013
OTHER_MAGICS = {
    **dict.fromkeys((1010, 1011, 1012), "an older layout, which the original program no longer reads either"),
    2023: "a file of the original's separate program for dense networks",
}
CONVOLUTION, DENSE, POOLING = range(3)
IDENTITY, SOFTMAX = 1, 5
ACTIVATIONS: dict[int, list[Op]] = {
    2: [Tanh()],
    3: [Sigmoid()],
    4: [Clip(0, 15)],
    SOFTMAX: [Neg(), Softmax()],
    6: [LeakyRelu(float(np.float32(0.2))), Clip(None, 15)],
    IDENTITY: [],  # last, since it matches anything
}


def recognises(start: bytes) -> bool:
    return int.from_bytes(start[:4], "little") in (MAGIC, *OTHER_MAGICS)


def read(path: PathLike) -> Graph:
    with reading(path) as file:
        reader = Reader(path, file.read())
    try:
        return reader.graph()
    except ShapeError as error:
        raise CorruptError(f"{path} is corrupt: {error}") from None


class Reader:
    def __init__(self, path: PathLike, data: bytes) -> None:
        self.path, self.data, self.position = path, data, 0
        self.builder = Builder()

    def take(self, dtype: str, *shape: int) -> np.ndarray:
        start, self.position = self.position, self.position + 4 * math.prod(shape)
        if self.position > len(self.data):
            raise TruncatedError(
                f"{self.path} is truncated: it has {len(self.data):,} bytes, but needs at least {self.position:,}"
            )
        return np.frombuffer(self.data, dtype, math.prod(shape), start).reshape(shape)

    def numbers(self, count: int) -> list[int]:
        return self.take("<u4", count).tolist()

    def graph(self) -> Graph:
        (magic,) = self.numbers(1)
        if magic != MAGIC:
            raise VersionError(f"{self.path} has the magic number {magic}, not {MAGIC}: it is {OTHER_MAGICS[magic]}")
        count, initialisation, dropout = self.numbers(3)
        if count > MAX_NODES:
            raise LimitError(f"{self.path} declares {count:,} layers; the limit is {MAX_NODES:,}")
        need(count >= 2, "it has no layers")
        sizes, kinds = self.take("<u4", count, 2).tolist(), self.numbers(count - 1)
        need(all(map(all, sizes)), "an activation has a width or depth of 0")
        x = self.builder.input("input", (sizes[0][1], sizes[0][0], sizes[0][0]))
        for number, (kind, (width, depth)) in enumerate(zip(kinds, sizes[1:], strict=True), 1):
            need(kind <= POOLING, f"layer {number} is of the unknown type {kind}")
            need(kind == DENSE or len(self.builder.shapes[x]) == 3, f"layer {number} needs an image, but gets a vector")
            x = [self.convolution, self.dense, self.pooling][kind](x, number, width)
            found, declared = self.builder.shapes[x], (depth, width, width)
            need(found == ((width,) if (kind, depth) == (DENSE, 1) else declared), f"layer {number} gives {found}")
        need(self.position == len(self.data), f"{len(self.data) - self.position:,} bytes follow its last layer")
        return self.builder.finish([x], card=ModelCard(classic=ClassicFields(initialisation, dropout)))

    def convolution(self, x: str, number: int, width: int) -> str:
        activation, flatten, kernel, inputs, outputs, stride, padding = self.numbers(7)
        name, add, store = f"conv{number}", self.builder.add, self.builder.store
        need(kernel and stride and inputs and outputs and not flatten, f"{name} has impossible settings")
        bias, weight = self.take("<f4", outputs, width, width), self.take("<f4", inputs, outputs, kernel, kernel)
        # The original reads only the first `seen` rows and columns, and takes the rest as zero.
        full, seen = self.builder.shapes[x][1], (width - 1) * stride + kernel - 2 * padding
        if seen < full and padding:
            for axis in (1, 2):
                x = add(Slice(axis, 0, seen), x, name=f"{name}.crop")
        weights = store(f"{name}.weight", weight.swapaxes(0, 1), "parameter")
        x = add(Conv((stride, stride), (padding,) * 4), x, weights, name=name)
        need(self.builder.shapes[x] == bias.shape, f"{name} gives {self.builder.shapes[x]}, not {bias.shape}")
        return self.activate(
            add(Add(), x, store(f"{name}.bias", bias, "parameter"), name=f"{name}.add"), name, activation
        )

    def dense(self, x: str, number: int, width: int) -> str:
        activation, flatten, inputs, outputs = self.numbers(4)
        name, shape = f"dense{number}", self.builder.shapes[x]
        need(inputs and outputs and flatten == (len(shape) == 3), f"{name} has impossible settings")
        bias, weight = self.take("<f4", outputs), self.take("<f4", inputs, outputs)
        if flatten:
            x = self.builder.add(Reshape((math.prod(shape),)), x, name=f"{name}.flatten")
        tensors = [self.builder.store(f"{name}.{n}", a, "parameter") for n, a in [("weight", weight.T), ("bias", bias)]]
        return self.activate(self.builder.add(Dense(), x, *tensors, name=name), name, activation)

    def pooling(self, x: str, number: int, width: int) -> str:
        flatten, kind, stride, padding = self.numbers(4)
        need(kind in (1, 2) and not flatten, f"pool{number} has impossible settings")
        kernel = pooling_window(self.builder.shapes[x][1], width, stride, padding)
        window = {"kernel": (kernel, kernel), "stride": (stride, stride), "padding": (padding,) * 4}
        op = MaxPool(**window) if kind == 2 else AveragePool(**window, count_include_pad=False)  # type: ignore[arg-type]
        return self.builder.add(op, x, name=f"pool{number}")

    def activate(self, x: str, layer: str, code: int) -> str:
        need(code in ACTIVATIONS, f"{layer} has the unknown activation {code}")
        need(code != SOFTMAX or len(self.builder.shapes[x]) == 1, f"{layer} is a convolution with a softmax")
        for op in ACTIVATIONS[code]:
            x = self.builder.add(op, x, name=f"{layer}.{op.kind.lower()}")
        return x


def pooling_window(width: int, out_width: int, stride: int, padding: int) -> int:
    return 2 * padding + width + stride - out_width * stride


def write(path: PathLike, graph: Graph) -> None:
    parts = ClassicWriter(path, graph).parts()
    with replacing(path) as file:
        file.writelines(parts)


def numbers(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}I", *values)


class ClassicWriter:
    """Reads a chain of nodes back into classic layers, or names the first that has no exact equal."""

    def __init__(self, path: PathLike, graph: Graph) -> None:
        self.path, self.graph, self.shapes = path, graph, shapes_of(graph)
        self.nodes = deque(node for node in graph.nodes if node.op != "Dropout")  # which does nothing to a prediction

    def refuse(self, node: Node | None, reason: str) -> NoReturn:
        where = f"layer {node.name!r} ({node.op})" if node else "this model"
        raise FormatError(f"cannot write {self.path}: the classic format cannot express {where}: {reason}")

    def parts(self) -> list[bytes]:
        x, shape = next(iter(self.graph.inputs.items()))
        if len(self.graph.inputs) > 1 or len(shape) != 3 or shape[1] != shape[2] or not self.graph.batched:
            self.refuse(None, "its input must be one batch of square images")
        for node in self.graph.nodes:
            if [name for name in node.inputs if name not in self.graph.tensors] != [x]:
                self.refuse(node, "it has no branches")
            x = node.outputs[0]
        if self.graph.outputs != (x,) or not self.nodes:
            self.refuse(None, "it must have layers, and one output")

        sizes, kinds, layers = [shape[1], shape[0]], [], []
        while self.nodes:
            if self.nodes[0].op in ("MaxPool", "AveragePool"):
                kind, (fields, after) = POOLING, self.pooling(shape)
            elif self.nodes[0].op in ("Conv", "Slice"):
                kind, (fields, after) = CONVOLUTION, self.convolution(shape)
            else:
                kind, (fields, after) = DENSE, self.dense(shape)
            shape = after
            sizes += [shape[0], 1] if kind == DENSE else [shape[1], shape[0]]
            kinds.append(kind)
            layers.append(fields)
        kept = self.graph.card.classic or ClassicFields(initialisation=3, dropout=0)
        initialisation, dropout = kept.initialisation % 2**32, kept.dropout % 2**32
        return [numbers(MAGIC, len(kinds) + 1, initialisation, dropout, *sizes, *kinds), *layers]

    def same(self, node: Node, what: str, values: Shape) -> int:
        if len(set(values)) != 1:
            self.refuse(node, f"its {what} must be the same in every direction, but is {values}")
        return values[0]

    def pooling(self, shape: Shape) -> tuple[bytes, Shape]:
        node = self.nodes.popleft()
        op: Pooling = op_of(node)
        kernel, stride, padding = (self.same(node, n, getattr(op, n)) for n in ("kernel", "stride", "padding"))
        out = self.shapes[node.outputs[0]]
        if len(shape) != 3 or op.dilation != (1, 1) or (padding and getattr(op, "count_include_pad", False)):
            self.refuse(node, "its pooling has no dilation, and does not count padding")
        if kernel != (derived := pooling_window(shape[1], out[1], stride, padding)):
            self.refuse(node, f"it would derive a window of {derived} from these sizes, not {kernel}")
        return numbers(0, 2 if node.op == "MaxPool" else 1, stride, padding), out

    def convolution(self, shape: Shape) -> tuple[bytes, Shape]:
        crops = []
        while self.nodes[0].op == "Slice" and len(self.nodes) > 1:
            crops.append(self.nodes.popleft())
        node = self.nodes.popleft()
        if node.op != "Conv" or any((c.attributes["start"], c.attributes["step"]) != (0, 1) for c in crops):
            self.refuse([*crops, node][0], "it has no such layer")
        op, weight, out = op_of(node), self.graph.array(node.inputs[1]), self.shapes[node.outputs[0]]
        kernel = self.same(node, "kernel", weight.shape[2:])
        stride, padding = self.same(node, "stride", op.stride), self.same(node, "padding", op.padding)
        if len(out) != 3 or op.groups != 1 or op.dilation != (1, 1):
            self.refuse(node, "its convolution has no groups and no dilation")
        given, seen = self.shapes[node.inputs[0]], (out[1] - 1) * stride + kernel - 2 * padding
        # Rows past `seen` matter only if a window reaches them, which takes padding.
        if given != ((shape[0], seen, seen) if padding else shape):
            self.refuse(node, f"with this stride and padding, it would read only {seen} rows and columns of {given}")
        bias = self.bias(node, out)
        code = self.activation(out)
        fields = numbers(code, 0, kernel, shape[0], out[0], stride, padding)
        return fields + bias.tobytes() + weight.swapaxes(0, 1).tobytes(), out

    def dense(self, shape: Shape) -> tuple[bytes, Shape]:
        while self.nodes[0].op == "Reshape" and len(self.nodes) > 1:
            self.nodes.popleft()
        node = self.nodes.popleft()
        out = self.shapes[node.outputs[0]]
        if node.op != "Dense" or len(out) != 1:
            known = (
                "its ReLU is clipped at 15, as nn.Clip(0, 15) is" if node.op == "Relu" else "it has no such layer here"
            )
            self.refuse(node, known)
        weight, bias = self.graph.array(node.inputs[1]), self.bias(node, out)
        if self.nodes and self.nodes[0].op == "Softmax":  # the format's softmax negates its input, so undo that
            self.nodes.popleft()
            code, weight, bias = SOFTMAX, -weight, -bias
        else:
            code = self.activation(out)
        return numbers(code, len(shape) == 3, math.prod(shape), out[0]) + bias.tobytes() + weight.T.tobytes(), out

    def bias(self, node: Node, out: Shape) -> np.ndarray:
        """One value for each position: the layer's own bias, or that of an Add after it."""
        bias = np.zeros((), np.float32)
        if len(node.inputs) == 3:
            bias = self.graph.array(node.inputs[2]).reshape(-1, *[1] * (len(out) - 1))
        elif self.nodes and self.nodes[0].op == "Add" and self.shapes[self.nodes[0].outputs[0]] == out:
            bias = self.graph.array(next(name for name in self.nodes.popleft().inputs if name in self.graph.tensors))
        return np.broadcast_to(bias, out)

    def activation(self, out: Shape) -> int:
        def rounded(node: Node) -> Op:
            return op_of(replace(node, attributes={"alpha": float(np.float32(node.attributes["alpha"]))}))

        ahead = [rounded(node) if node.op == "LeakyRelu" else op_of(node) for node in list(self.nodes)[:2]]
        code = next(c for c, ops in ACTIVATIONS.items() if ahead[: len(ops)] == ops and (c != SOFTMAX or len(out) == 1))
        for _ in ACTIVATIONS[code]:
            self.nodes.popleft()
        return code
