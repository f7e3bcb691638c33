"""Builds graphs one node at a time. The same shape rules also check a finished graph, such as one from a file."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from tipe.errors import LimitError, ShapeError, TipeError
from tipe.graph import MAX_NODES, ROLES, Graph, Node, Shape, Tensor, check_shape, nodes_needed_for
from tipe.graph.storage import Place
from tipe.ops.base import Op, need, op_of


class Builder:
    """A graph under construction. Everything is checked as it is added, so no kernel meets an impossible shape.

    Attributes:
        inputs: The shape of each of the graph's inputs, by name.
        nodes: The nodes, in the order in which they run.
        tensors: The shape and role of each stored tensor (a parameter, constant or running statistic), by name.
        arrays: The value of each stored tensor, by name, but for those that are shared.
        shared: The place of each learned tensor that belongs to another graph, by name.
        shapes: The shape of every input, stored tensor and node output, by name.
    """

    def __init__(self) -> None:
        """Start an empty graph. Its stored tensors (weights, constants, statistics) keep their values in `arrays`."""
        self.inputs: dict[str, Shape] = {}
        self.nodes: list[Node] = []
        self.tensors: dict[str, Tensor] = {}
        self.arrays: dict[str, np.ndarray] = {}
        self.shared: dict[str, Place] = {}
        self.shapes: dict[str, Shape] = {}
        self._node_names: set[str] = set()

    @classmethod
    def of(cls, graph: Graph) -> Self:
        """Return a builder that holds all of `graph`. Building it checks the whole graph."""
        builder = cls()
        for name, shape in graph.inputs.items():
            builder.input(name, shape)
        builder.copy_tensors(graph)
        for node in graph.nodes:
            builder.node(node)
        builder.check_outputs(graph.outputs)
        return builder

    def copy_tensors(self, graph: Graph, names: Iterable[str] | None = None) -> None:
        """Add the stored tensors of `graph` that have those `names`, or by default all of them, with their values.

        A stored tensor is one whose values the graph holds: a parameter, a constant or a running statistic.
        """
        if names is None:
            names = graph.tensors
        for name in names:
            self.tensor(name, graph.tensors[name])
            self.arrays[name] = graph.array(name)

    def share_tensors(self, graph: Graph) -> None:
        """Add the stored tensors of `graph`. The learned ones stay that graph's, so both see any change to them."""
        self.copy_tensors(graph, graph.names("constant"))
        for name, place in graph.places.items():
            self.shared[self.tensor(name, graph.tensors[name])] = place

    def unique(self, name: str) -> str:
        """Return `name` if no tensor or node has it, or else the first free one of `name_2`, `name_3` and so on."""
        candidate = name
        number = 1
        while candidate in self.shapes or candidate in self._node_names:  # `shapes` has every tensor, by name
            number += 1
            candidate = f"{name}_{number}"
        return candidate

    def _declare(self, name: str, shape: Shape, description: str) -> str:
        """Check and note a new tensor's name and shape, and return the name. Errors call the tensor `description`."""
        need(name and name not in self.shapes, f"the name {name!r} is empty, or is used twice")
        check_shape(shape, description)
        self.shapes[name] = shape
        return name

    def input(self, name: str, shape: Shape) -> str:
        """Add an input to the graph, with the `shape` of one sample, and return its name."""
        self.inputs[name] = shape
        return self._declare(name, shape, f"the input {name!r}")

    def tensor(self, name: str, tensor: Tensor) -> str:
        """Add a stored tensor under exactly `name`, and return the name. The caller puts its value in `arrays`.

        `tensor` gives only its shape and its role: "parameter", "statistic" or "constant".
        """
        need(tensor.role in ROLES, f"the tensor {name!r} has the unknown role {tensor.role!r}")
        self.tensors[name] = tensor
        return self._declare(name, tensor.shape, f"the tensor {name!r}")

    def store(self, name: str, array: ArrayLike, role: str) -> str:
        """Add a stored tensor with the value `array`, and return its name, which is `name` made unique.

        `role` is "parameter" if it is trained, "statistic" if it is a running average, or "constant" if it is fixed.
        """
        name = self.unique(name)
        self.arrays[name] = np.asarray(array, np.float32)
        return self.tensor(name, Tensor(self.arrays[name].shape, role))

    def add(self, op: Op, *inputs: str, name: str, output: str | None = None) -> str:
        """Add a node that applies `op` to the tensors named `inputs`, and return the name of its output.

        The node is called `name`, and its output is called `output` or else after the node. Both are made unique.
        """
        name = self.unique(name)
        output = self.unique(output or name)
        # A node holds its op as data: the class name, and the fields as attributes.
        return self.node(Node(name, op.kind, inputs, (output,), dict(vars(op))))

    def node(self, node: Node) -> str:
        """Check a node and add it with exactly the names that it has, and return the name of its output.

        Raises:
            LimitError: The graph has too many nodes.
            TipeError: The node is not valid here. The message names the layer.
        """
        if len(self.nodes) >= MAX_NODES:
            raise LimitError(f"the network has more than {MAX_NODES:,} nodes, which is the limit")
        try:
            need(node.name not in self._node_names, "another layer has the same name")
            op = op_of(node)
            # `arity` is the range of input counts that the op accepts.
            need(len(node.inputs) in op.arity and len(node.outputs) == 1, "wrong number of inputs or outputs")
            self._check_inputs(op, node.inputs)
            input_shapes = [self.shapes[name] for name in node.inputs]
            self._declare(node.outputs[0], op.shape(*input_shapes), "its output")
        except TipeError as error:
            raise type(error)(f"layer {node.name!r} ({node.op}): {error}") from None
        # Unlike the node's attributes, the op's include the defaults, and have tuples in place of lists.
        self.nodes.append(replace(node, attributes=dict(vars(op))))
        self._node_names.add(node.name)
        return node.outputs[0]

    def _check_inputs(self, op: Op, inputs: Iterable[str]) -> None:
        """Raise a ShapeError unless each of the `inputs` exists, and has a role that `op` allows in its position.

        A tensor whose values the graph holds has a role: "parameter", "constant" or "statistic". An activation has
        none. `op.stored` maps each position that must be such a tensor (a weight, say) to the roles allowed there.
        Other positions take anything but a running statistic.
        """
        for position, name in enumerate(inputs):
            need(name in self.shapes, f"its input {name!r} does not exist, or comes later")
            role = self.tensors[name].role if name in self.tensors else None
            if position in op.stored:
                allowed_roles = op.stored[position]
                need(role in allowed_roles, f"{name!r} must be a stored {' or '.join(allowed_roles)}")
            else:
                need(role != "statistic", f"{name!r} is a running statistic")

    def rename(self, old: str, new: str) -> None:
        """Rename the node output `old` to `new`, in the node that writes it and in all that read it."""

        def renamed(names: tuple[str, ...]) -> tuple[str, ...]:
            """Return `names` with the new name in place of the old."""
            return tuple(new if name == old else name for name in names)

        self.nodes = [replace(node, inputs=renamed(node.inputs), outputs=renamed(node.outputs)) for node in self.nodes]
        self.shapes[new] = self.shapes.pop(old)

    def check_outputs(self, outputs: Iterable[str]) -> None:
        """Raise a ShapeError if the graph has no input or no output, or if an output is unknown or a stored tensor."""
        need(self.inputs and outputs, "a network needs an input and an output")
        for name in outputs:
            # `shapes` has every tensor, and `tensors` only the stored ones: weights, constants and statistics.
            if name not in self.shapes or name in self.tensors:
                raise ShapeError(f"the output {name!r} is not computed from the input")

    def finish(self, outputs: Iterable[str], **details: Any) -> Graph:
        """Return the finished graph, with only the nodes and stored tensors that `outputs` depend on.

        `details` are passed on to `Graph`, such as `classes` and `task`.
        """
        outputs = tuple(outputs)
        self.check_outputs(outputs)
        nodes = nodes_needed_for(self.nodes, outputs)
        used_names = {name for node in nodes for name in node.inputs}
        tensors = {name: tensor for name, tensor in self.tensors.items() if name in used_names}
        graph = Graph(self.inputs, nodes, outputs, tensors, **details, shared=self.shared)
        for name in tensors.keys() - self.shared.keys():
            graph.array(name)[...] = self.arrays[name]  # the graph has its own storage, of which this is a view
        return graph


def differentiated(graph: Graph, outputs: Collection[str]) -> set[str]:
    """Return the names of the tensors that the gradient of `outputs` flows back to."""
    names = set(outputs)
    for node in reversed(nodes_needed_for(graph.nodes, outputs)):
        if node.outputs[0] in names:
            blocked = op_of(node).without_gradient
            names.update(name for position, name in enumerate(node.inputs) if position not in blocked)
    return names


def trained_by(graph: Graph, outputs: Collection[str]) -> set[str]:
    """Return the names of the learned tensors that training changes, for a loss that is computed from `outputs`.

    Those are the parameters that the loss has a gradient for, and the statistics that a layer on the way keeps up.
    """
    nodes = nodes_needed_for(graph.nodes, outputs)
    statistics = {node.inputs[position] for node in nodes for position in op_of(node).statistics_kept_up}
    return differentiated(graph, outputs).intersection(graph.names("parameter")) | statistics


def shapes_of(graph: Graph) -> dict[str, Shape]:
    """Return the shape of every input, stored tensor and node output of a graph, by name."""
    return Builder.of(graph).shapes
