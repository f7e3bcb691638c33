"""Makes graphs a node at a time, and checks finished ones, by the same shape rules."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Self

import numpy as np

from tipe.errors import LimitError, ShapeError, TipeError
from tipe.graph import MAX_NODES, ROLES, Graph, Node, Shape, Tensor, check_shape, needed_for
from tipe.ops.base import Op, need, op_of


class Builder:
    """A graph in the making. Everything is checked as it is added, so no kernel meets an impossible shape."""

    def __init__(self) -> None:
        self.inputs: dict[str, Shape] = {}
        self.nodes: list[Node] = []
        self.tensors: dict[str, Tensor] = {}
        self.arrays: dict[str, np.ndarray] = {}
        self.shapes: dict[str, Shape] = {}
        self._node_names: set[str] = set()

    @classmethod
    def of(cls, graph: Graph) -> Self:
        """A builder that holds all of a graph, which it has checked from end to end."""
        builder = cls()
        for name, shape in graph.inputs.items():
            builder.input(name, shape)
        builder.copy_tensors(graph)
        for node in graph.nodes:
            builder.node(node)
        builder.check_outputs(graph.outputs)
        return builder

    def copy_tensors(self, graph: Graph, names: Iterable[str] | None = None) -> None:
        for name in graph.tensors if names is None else names:
            self.arrays[self.tensor(name, graph.tensors[name])] = graph.array(name)

    def unique(self, name: str) -> str:
        """`name`, numbered if it is taken."""
        candidate, number = name, 1
        while candidate in self.shapes or candidate in self._node_names:
            number += 1
            candidate = f"{name}_{number}"
        return candidate

    def _declare(self, name: str, shape: Shape, what: str) -> str:
        need(name and name not in self.shapes, f"the name {name!r} is empty, or is used twice")
        check_shape(shape, what)
        self.shapes[name] = shape
        return name

    def input(self, name: str, shape: Shape) -> str:
        self.inputs[name] = shape
        return self._declare(name, shape, f"the input {name!r}")

    def tensor(self, name: str, tensor: Tensor) -> str:
        need(tensor.role in ROLES, f"the tensor {name!r} has the unknown role {tensor.role!r}")
        self.tensors[name] = tensor
        return self._declare(name, tensor.shape, f"the tensor {name!r}")

    def store(self, name: str, array: Any, role: str) -> str:
        """Add a tensor with its value, under `name` or one like it."""
        name = self.unique(name)
        self.arrays[name] = np.asarray(array, np.float32)
        return self.tensor(name, Tensor(self.arrays[name].shape, role))

    def add(self, op: Op, *inputs: str, name: str, output: str | None = None) -> str:
        """Add a node under `name` or one like it, and return the name of its output."""
        name = self.unique(name)
        return self.node(Node(name, op.kind, inputs, (self.unique(output or name),), dict(vars(op))))

    def node(self, node: Node) -> str:
        if len(self.nodes) >= MAX_NODES:
            raise LimitError(f"the network has more than {MAX_NODES:,} nodes, which is the limit")
        try:
            need(node.name not in self._node_names, "another layer has the same name")
            op = op_of(node)
            need(len(node.inputs) in op.arity and len(node.outputs) == 1, "wrong number of inputs or outputs")
            for position, name in enumerate(node.inputs):
                need(name in self.shapes, f"its input {name!r} does not exist, or comes later")
                role = self.tensors[name].role if name in self.tensors else None
                if position in op.stored:
                    need(role in op.stored[position], f"{name!r} must be a stored {' or '.join(op.stored[position])}")
                else:
                    need(role != "statistic", f"{name!r} is a running statistic")
            self._declare(node.outputs[0], op.shape(*(self.shapes[name] for name in node.inputs)), "its output")
        except TipeError as error:
            raise type(error)(f"layer {node.name!r} ({node.op}): {error}") from None
        self.nodes.append(replace(node, attributes=dict(vars(op))))  # with the defaults, and tuples for lists
        self._node_names.add(node.name)
        return node.outputs[0]

    def rename(self, old: str, new: str) -> None:
        """Give a node's output another name."""

        def renamed(names: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(new if name == old else name for name in names)

        self.nodes = [replace(node, inputs=renamed(node.inputs), outputs=renamed(node.outputs)) for node in self.nodes]
        self.shapes[new] = self.shapes.pop(old)

    def check_outputs(self, outputs: Iterable[str]) -> None:
        need(self.inputs and outputs, "a network needs an input and an output")
        for name in outputs:
            if name not in self.shapes or name in self.tensors:
                raise ShapeError(f"the output {name!r} is not computed from the input")

    def finish(self, outputs: Iterable[str], **details: Any) -> Graph:
        """The graph of what `outputs` depend on."""
        outputs = tuple(outputs)
        self.check_outputs(outputs)
        nodes = needed_for(self.nodes, outputs)
        used = {name for node in nodes for name in node.inputs}
        tensors = {name: tensor for name, tensor in self.tensors.items() if name in used}
        graph = Graph(self.inputs, nodes, outputs, tensors, **details)
        for name in tensors:
            graph.array(name)[...] = self.arrays[name]
        return graph


def shapes_of(graph: Graph) -> dict[str, Shape]:
    """The shape of every tensor of a graph."""
    return Builder.of(graph).shapes
