"""What op exporters work with: the ONNX nodes and initialisers written so far."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx

from tipe.errors import FormatError
from tipe.graph import Graph, Node, Shape, levels
from tipe.ops import shapes_of


class Writer:
    def __init__(self, graph: Graph, dtype: type[np.floating], is_signed: bool) -> None:
        self.graph, self.dtype, self.shapes = graph, dtype, shapes_of(graph)
        self.is_signed, self.integer_layers = is_signed, levels.integer_layers(graph)  # the type of any bytes
        self.offset = int(graph.batched)  # of ONNX's axes from the graph's
        self.node = Node("input", "", (), ())  # the one being written
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: dict[str, tuple[np.ndarray, str]] = {}
        self.names: dict[str, str] = {}  # of the graph's tensors, in ONNX
        self.boxes: dict[str, Any] = {}  # what any boxes are decoded from, so that tipe can read the file back
        self._taken = {*graph.inputs, *graph.outputs, *graph.tensors}
        self._titles: set[str] = set()

    def unique(self, name: str) -> str:
        candidate, number = name, 1
        while candidate in self._taken:
            number += 1
            candidate = f"{name}_{number}"
        self._taken.add(candidate)
        return candidate

    def emit(self, op: str, *inputs: str, **attributes: Any) -> str:
        """Write a node, and return the name of its output."""
        name = self.unique(f"{self.node.name}/{op}" if self.node.name in self._titles else self.node.name + "/out")
        title = name if self.node.name in self._titles else self.node.name
        self._titles.add(self.node.name)
        self.nodes.append(onnx.helper.make_node(op, inputs, [name], title, **attributes))
        return name

    def publish(self, name: str, title: str, published: Collection[str]) -> None:
        """Make a tensor an output, under `title`."""
        if name in self.graph.inputs or name in published:
            name = self.emit("Identity", name)
        for node in self.nodes:
            for names in (node.input, node.output):
                names[:] = [title if old == name else old for old in names]
        self.names = {ours: title if old == name else old for ours, old in self.names.items()}

    def constant(self, values: Any, dtype: Any = None) -> str:
        name = self.unique(f"{self.node.name}/constant")
        self.initializers[name] = np.asarray(values, dtype) if dtype else self._rounded(name, values), "constant"
        return name

    def number(self, value: float) -> str:
        """A setting, kept finite and, unless it is zero, away from zero, at any precision."""
        limits = np.finfo(self.dtype)
        return self.constant(np.sign(value) * np.clip(abs(value), float(limits.smallest_subnormal), float(limits.max)))

    def integers(self, values: Sequence[int]) -> str:
        return self.constant(values, np.int64)

    def _rounded(self, name: str, values: Any) -> np.ndarray:
        with np.errstate(over="ignore"):
            array = np.asarray(values, self.dtype)
        if self.dtype is np.float16 and (np.isinf(array) & np.isfinite(values)).any():
            raise FormatError(f"{name!r} holds values too large for fp16, up to {np.abs(values).max():g}; use fp32")
        return array

    def weight(self, name: str) -> str:
        """A stored tensor, as it is."""
        if name not in self.initializers:
            self.initializers[name] = self._rounded(name, self.graph.array(name)), self.graph.tensors[name].role
        return name

    def in_bytes(self, x: str, zero: int) -> str:
        """Whole numbers from `-zero` on, as a pair of QuantizeLinear and DequantizeLinear."""
        grid = self.constant(1), self.constant(zero - 128, np.int8) if self.is_signed else self.constant(zero, np.uint8)
        return self.emit("DequantizeLinear", self.emit("QuantizeLinear", x, *grid), *grid)

    def layer_inputs(self, x: str, *weights: str) -> list[str]:
        """Those of a convolution or a dense layer, in QDQ form if it sums in integers."""
        if self.node.name not in self.integer_layers:
            return [self.value(x), *map(self.weight, weights)]
        weight, bias, scales = levels.integers(*levels.weight_and_bias(self.graph, self.node))
        kind, zero = (np.int8, 0) if self.is_signed else (np.uint8, 128)
        is_paired = any(node.op == "Quantize" and x in node.outputs for node in self.graph.nodes)
        stored = (
            self.unique(weights[0] + ".bytes"),
            self.constant(scales),
            self.constant(np.full(len(scales), zero), kind),
        )
        self.initializers[stored[0]] = (weight + np.int16(zero)).astype(kind), "parameter"
        return [
            self.value(x) if is_paired else self.in_bytes(self.value(x), self.integer_layers[self.node.name]),
            self.emit("DequantizeLinear", *stored, axis=0),
            self.emit("DequantizeLinear", self.constant(bias, np.int32), stored[1], axis=0),
        ]

    def value(self, name: str) -> str:
        """Any tensor, with the batch axis that activations have."""
        if name not in self.graph.tensors:
            return self.names[name]
        if not self.graph.batched:
            return self.weight(name)
        batch = self.emit("Shape", next(iter(self.graph.inputs)), end=1)
        return self.emit(
            "Expand", self.weight(name), self.emit("Concat", batch, self.integers(self.shapes[name]), axis=0)
        )

    def operands(self, *names: str) -> list[str]:
        """Tensors that broadcast together. Weights do so as they are; activations need the same rank."""
        rank, stored = max(len(self.shapes[name]) for name in names), self.graph.tensors
        result: list[str] = []
        for name in names:
            if name in stored and (result or not all(other in stored for other in names)):
                result.append(self.weight(name))
            else:
                shape = self.shapes[name]
                result.append(self.reshape(self.value(name), shape, (1,) * (rank - len(shape)) + shape))
        return result

    def reshape(self, x: str, old: Shape, new: Shape) -> str:
        return x if old == new else self.emit("Reshape", x, self.integers([-1] * self.offset + list(new)))
