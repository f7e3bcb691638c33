"""A read-only view of any model file, whether or not it can be imported."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tipe.errors import ArgumentError, instance, suggest
from tipe.formats import drawing
from tipe.graph import Node
from tipe.graph.preparation import Preparation
from tipe.model import Model
from tipe.network.summary import layer_table
from tipe.ops import shapes_of


@dataclass(frozen=True)
class TensorInfo:
    """A named tensor. A size that is left open is a name, and `shape` is None where the file does not say."""

    name: str
    shape: tuple[int | str, ...] | None
    dtype: str = "float32"

    @property
    def size(self) -> int:
        """The number of elements, counting an open size as 1."""
        return math.prod(size for size in self.shape or () if isinstance(size, int))


@dataclass(eq=False, repr=False)
class Inspection:
    """What `tipe.inspect` finds. `nodes` are in topological order, and `stored` lists the tensors in the file."""

    format: str  # "tipe", "classic", "safetensors" or "onnx"
    version: int  # the format's version, its magic number, or the opset
    inputs: Sequence[TensorInfo]
    outputs: Sequence[TensorInfo]
    nodes: Sequence[Node]
    stored: dict[str, TensorInfo]
    parameters: int  # numbers that are learned; in ONNX, which does not say, all the stored weights
    weight_bytes: int
    metadata: dict[str, str]
    classes: tuple[str, ...] | None = None
    shapes: dict[str, tuple[int | str, ...]] = field(default_factory=dict)  # of activations, where known
    task: str | None = None
    preparation: Preparation | None = None
    run: dict[str, Any] | None = None  # a checkpoint's settings and progress

    def __repr__(self) -> str:
        return f"Inspection({self.format}, {len(self.nodes):,} nodes, {self.parameters:,} parameters)"

    @property
    def ops(self) -> dict[str, int]:
        """How many nodes there are of each op, the commonest first."""
        return dict(Counter(node.op for node in self.nodes).most_common())

    @property
    def edges(self) -> list[tuple[str, str, str]]:
        """(node that writes, node that reads, tensor), for each tensor that passes between nodes."""
        makers = {name: node.name for node in self.nodes for name in node.outputs if name}
        return [
            (makers[name], node.name, name) for node in self.nodes for name in self.inputs_of(node) if name in makers
        ]

    def node(self, name: str) -> Node:
        """The node of that name."""
        instance("name", name, str, "a node's name")
        for node in self.nodes:
            if node.name == name:
                return node
        raise ArgumentError(f"there is no node named {name!r}; {suggest(name, [node.name for node in self.nodes])}")

    def nodes_of(self, op: str) -> list[Node]:
        """The nodes of one op type."""
        instance("op", op, str, "an op's name")
        return [node for node in self.nodes if node.op == op]

    def tensor(self, name: str) -> np.ndarray:
        """A stored tensor, as float32."""
        if not isinstance(name, str) or name not in self.stored:
            raise ArgumentError(f"there is no stored tensor named {name!r}; {suggest(name, self.stored)}")
        return self._array(name).astype(np.float32)

    def weights(self, node: Node | str) -> dict[str, np.ndarray]:
        """The stored tensors that a node reads."""
        node = node if isinstance(node, Node) else self.node(node)
        return {name: self.tensor(name) for name in node.inputs if name in self.stored}

    def unsupported(self, input_shape: Any = None) -> list[str]:
        """All that would keep `tipe.load` from importing the file."""
        return []

    def layers(self) -> str | None:
        """A table of the layers, with their shapes, parameters and FLOPs. None for an ONNX file."""
        return None

    def dot(self) -> str:
        """The graph, for Graphviz."""
        return drawing.dot(self)

    def ascii(self) -> str:
        """The graph, for the terminal."""
        return drawing.ascii_art(self)

    def inputs_of(self, node: Node) -> list[str]:
        return list(dict.fromkeys(node.inputs))

    def _array(self, name: str) -> np.ndarray:
        raise NotImplementedError


class GraphInspection(Inspection):
    """Of a .tipe, .safetensors or classic file."""

    def __init__(self, format: str, version: int, model: Model, run: dict[str, Any] | None = None) -> None:
        graph = self._graph = model.network.graph
        batch: tuple[int | str, ...] = ("batch",) if graph.batched else ()
        shapes = {name: (*batch, *shape) for name, shape in shapes_of(graph).items() if name not in graph.tensors}
        inputs, outputs = (
            [TensorInfo(name, shapes[name]) for name in names] for names in (graph.inputs, graph.outputs)
        )
        stored = {name: TensorInfo(name, tensor.shape) for name, tensor in graph.tensors.items()}
        parameters = sum(stored[name].size for name in graph.names("parameter"))
        size = 4 * sum(value.size for value in stored.values())
        super().__init__(
            format, version, inputs, outputs, graph.nodes, stored, parameters, size, graph.card.to_metadata()
        )
        self.classes, self.shapes, self.run = graph.classes, shapes, run
        self.task, self.preparation = model.task, model.preparation

    def layers(self) -> str:
        return layer_table(self._graph, shapes_of(self._graph))

    def _array(self, name: str) -> np.ndarray:
        return self._graph.array(name)
