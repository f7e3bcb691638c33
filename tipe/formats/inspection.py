"""A read-only view of any model file, whether or not it can be imported. `tipe.inspect` returns one."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tipe.errors import ArgumentError, check_type, suggest
from tipe.formats import drawing
from tipe.formats.onnx import InputShape
from tipe.formats.tensor_info import TensorInfo
from tipe.graph import Node
from tipe.graph.preparation import Preparation
from tipe.model import Model
from tipe.network.summary import layer_table
from tipe.ops import shapes_of


@dataclass(eq=False, repr=False)
class Inspection:
    """A read-only view of a model file's graph, weights and metadata, as `tipe.inspect` returns it.

    Attributes:
        format: "tipe", "classic", "safetensors" or "onnx".
        version: The .tipe format's version, the classic format's magic number, or the ONNX opset. 0 for safetensors.
        inputs: The name, shape and dtype of each input.
        outputs: The name, shape and dtype of each output.
        nodes: The nodes in topological order, each with a `name`, `op`, `inputs`, `outputs` and `attributes`.
        stored: The tensors whose values are in the file, by name.
        parameters: The number of learned values. ONNX does not mark those, so there it counts all stored weights.
        weight_bytes: The size of the stored tensors, in bytes.
        metadata: The file's metadata, as strings by name.
        classes: The class names, if the file has any.
        shapes: The shapes of the activations by name, where they are known.
        task: The name of the model's task, if it is known.
        preparation: How an image becomes the model's input, if that is known.
        run: A checkpoint's training settings and progress. None for any other file.

    Example:
        >>> tipe.save(tipe.Model([nn.Flatten(), nn.Dense(3, name="head")], (1, 8, 8)), "model.tipe")
        >>> inspection = tipe.inspect("model.tipe")
        >>> inspection.outputs[0].shape
        ('batch', 3)
        >>> inspection.tensor("head.weight").shape
        (3, 64)
    """

    format: str
    version: int
    inputs: Sequence[TensorInfo]
    outputs: Sequence[TensorInfo]
    nodes: Sequence[Node]
    stored: dict[str, TensorInfo]
    parameters: int
    weight_bytes: int
    metadata: dict[str, str]
    classes: tuple[str, ...] | None = None
    shapes: dict[str, tuple[int | str, ...]] = field(default_factory=dict)
    task: str | None = None
    preparation: Preparation | None = None
    run: dict[str, Any] | None = None

    def __repr__(self) -> str:
        return f"Inspection({self.format}, {len(self.nodes):,} nodes, {self.parameters:,} parameters)"

    @property
    def ops(self) -> dict[str, int]:
        """Return the number of nodes of each op, the commonest first."""
        return dict(Counter(node.op for node in self.nodes).most_common())

    @property
    def edges(self) -> list[tuple[str, str, str]]:
        """Return the names (node that writes, node that reads, tensor) for each tensor that passes between nodes."""
        producers = {name: node.name for node in self.nodes for name in node.outputs if name}
        edges = []
        for node in self.nodes:
            for name in self.inputs_of(node):
                if name in producers:
                    edges.append((producers[name], node.name, name))
        return edges

    def node(self, name: str) -> Node:
        """Look up a node by its name.

        Args:
            name: The name of one of `nodes`.

        Returns:
            The node.

        Raises:
            ArgumentError: No node has that name.
        """
        check_type("name", name, str, "a node's name")
        for node in self.nodes:
            if node.name == name:
                return node
        raise ArgumentError(f"there is no node named {name!r}; {suggest(name, [node.name for node in self.nodes])}")

    def nodes_of(self, op: str) -> list[Node]:
        """List the nodes that run one op.

        Args:
            op: The op's name, such as "Conv". The keys of `ops` are the ones that the file has.

        Returns:
            The nodes in topological order, or an empty list.
        """
        check_type("op", op, str, "an op's name")
        return [node for node in self.nodes if node.op == op]

    def tensor(self, name: str) -> np.ndarray:
        """Read the values of a stored tensor.

        Args:
            name: A key of `stored`.

        Returns:
            A copy of the values, as float32.

        Raises:
            ArgumentError: No stored tensor has that name, or it does not hold real numbers.
        """
        if not isinstance(name, str) or name not in self.stored:
            raise ArgumentError(f"there is no stored tensor named {name!r}; {suggest(name, self.stored)}")
        return self._array(name).astype(np.float32)

    def weights(self, node: Node | str) -> dict[str, np.ndarray]:
        """Read the stored tensors that a node takes as inputs.

        Args:
            node: A node, or its name.

        Returns:
            A float32 copy of each tensor, by name.
        """
        node = node if isinstance(node, Node) else self.node(node)
        return {name: self.tensor(name) for name in node.inputs if name in self.stored}

    def unsupported(self, input_shape: InputShape | None = None) -> list[str]:
        """List everything that would keep `tipe.load` from importing the file.

        Args:
            input_shape: The sizes that an ONNX file leaves open, as for `tipe.load`.

        Returns:
            A message for each problem. The list is empty if the file can be loaded.
        """
        # Only an ONNX file can be inspected without being loaded, and its subclass overrides this.
        return []

    def layers(self) -> str | None:
        """Return a table of the layers, with their shapes, parameters and FLOPs; or None for an ONNX file.

        The subclass for files that are loaded as a model overrides this to make the table.
        """
        return None

    def dot(self) -> str:
        """Return the graph in Graphviz's DOT language."""
        return drawing.dot(self)

    def ascii(self) -> str:
        """Return the graph drawn as text for a terminal, with one line for each node."""
        return drawing.ascii_art(self)

    def inputs_of(self, node: Node) -> list[str]:
        """List the tensors that a node reads.

        Args:
            node: One of `nodes`.

        Returns:
            The tensors' names, each once.
        """
        return list(dict.fromkeys(node.inputs))

    def _array(self, name: str) -> np.ndarray:
        """Return a stored tensor's values in the type that the file gives them. Each subclass implements this."""
        raise NotImplementedError


class GraphInspection(Inspection):
    """The view of a .tipe, .safetensors or classic file, made from the `model` that was loaded from it."""

    def __init__(self, format: str, version: int, model: Model, run: dict[str, Any] | None = None) -> None:
        """Describe a loaded `model`, given its file's `format` and `version` and any training state (`run`) in it."""
        graph = model.network.graph
        self._graph = graph
        # A graph's shapes leave out the batch axis, which is shown here. `graph.tensors` are the stored tensors.
        batch_axis: tuple[int | str, ...] = ("batch",) if graph.batched else ()
        shapes = {name: (*batch_axis, *shape) for name, shape in shapes_of(graph).items() if name not in graph.tensors}
        stored = {name: TensorInfo(name, tensor.shape) for name, tensor in graph.tensors.items()}
        super().__init__(
            format=format,
            version=version,
            inputs=[TensorInfo(name, shapes[name]) for name in graph.inputs],
            outputs=[TensorInfo(name, shapes[name]) for name in graph.outputs],
            nodes=graph.nodes,
            stored=stored,
            parameters=sum(stored[name].size for name in graph.names("parameter")),
            weight_bytes=4 * sum(tensor.size for tensor in stored.values()),
            metadata=graph.card.to_metadata(),
            classes=graph.classes,
            shapes=shapes,
            task=model.task,
            preparation=model.preparation,
            run=run,
        )

    def layers(self) -> str:
        """Return a table of the layers, with their shapes, parameters and FLOPs."""
        return layer_table(self._graph, shapes_of(self._graph))

    def _array(self, name: str) -> np.ndarray:
        """Return a view of a stored tensor's values in the loaded graph."""
        return self._graph.array(name)
