"""Losses that are graphs: a user's function of the output and the target, and a sum of losses over several outputs.

A function is traced once into a small graph, its *formula*. That is data rather than code, so a checkpoint can store
it.
"""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from tipe.data.arrays import as_float32
from tipe.errors import ArgumentError, DataError, ShapeError, check_float
from tipe.graph import Graph, Node, Shape
from tipe.graph.ends import ending_at
from tipe.nn.losses import CallableLoss, with_shape
from tipe.nn.net import Net
from tipe.nn.symbol import Symbol
from tipe.ops import op_of
from tipe.ops.builder import differentiated
from tipe.ops.loss import Loss, Targets
from tipe.support.records import conform, conform_field


@dataclass(frozen=True)
class Formula(CallableLoss):
    """A loss that was traced from a user's function. Its value is the mean of what the function returned.

    Attributes:
        name: The function's name.
        nodes: JSON of the traced graph: its "nodes", the last of which gives the result, and their "constants".
        target_shape: The shape of one sample's target, if that is not the output's.
    """

    has_kernel: ClassVar = False

    name: str
    nodes: str
    target_shape: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        """Check each field against its annotated type, and convert it to that plain Python type."""
        conform(self)

    def target_shapes(self, shape: Shape) -> dict[str, Shape]:
        """Return the shape of one sample's "target", for an output of that `shape`."""
        return {"target": shape if self.target_shape is None else self.target_shape}

    def checked(self, labels: ArrayLike, shape: Shape) -> np.ndarray:
        """Check that the labels fit the target's shape, and return them as class numbers or as flat rows."""
        return super().checked(labels, self.target_shapes(shape)["target"])

    def between(self, output: Symbol, target: Symbol) -> Symbol:
        """Add the stored nodes to the symbols' graph, and return the mean of each sample's result."""
        net = output.net
        stored = json.loads(self.nodes)
        names = {"output": output.name, "target": target.name}
        for name, values in stored["constants"].items():
            names[name] = net.store(name, values, "constant")
        for node in (Node(**fields) for fields in stored["nodes"]):
            result = net.add(op_of(node), *(names[name] for name in node.inputs), name=node.name)
            names[node.outputs[0]] = result
        return Symbol(net, result).mean()


@dataclass(frozen=True)
class Combined(Loss):
    """The weighted sum of a loss for each of a model's outputs. Its labels are a list, with an array for each output.

    Attributes:
        losses: The loss of each output.
        weights: What each is multiplied by.
        shapes: The shape of each output.
    """

    losses: tuple[CallableLoss, ...]
    weights: tuple[float, ...]
    shapes: tuple[Shape, ...]

    def __post_init__(self) -> None:
        """Check that there is a loss that can be called on symbols, and a weight, for each output."""
        object.__setattr__(self, "losses", tuple(self.losses))
        conform_field(self, "weights")
        conform_field(self, "shapes")
        for what, values in [("loss", self.losses), ("loss_weights", self.weights)]:
            if len(values) != len(self.shapes):
                raise ArgumentError(f"the model has {len(self.shapes)} output(s), but {what} has {len(values)} entries")
        for weight in self.weights:
            check_float("each of loss_weights", weight)
        if not all(isinstance(loss, CallableLoss) for loss in self.losses):
            raise ArgumentError(f"some of {self.losses} cannot be one of several losses")

    def outputs(self, graph: Graph, shapes: dict[str, Shape]) -> dict[str, str]:
        """Return the tensor that each loss reads, as "output1", "output2" and so on: an output, or its logits."""
        names = {}
        for number, (loss, output) in enumerate(zip(self.losses, graph.outputs, strict=True), 1):
            ending = ending_at(output, graph.nodes, shapes)
            names[f"output{number}"] = ending.logits if ending.op in loss.under else output
        return names

    def target_shapes(self, shape: Shape) -> dict[str, Shape]:
        """Return the shape of each loss's target, as "target1", "target2" and so on."""
        pairs = enumerate(zip(self.losses, self.shapes, strict=True), 1)
        return {f"target{number}": loss.target_shapes(output)["target"] for number, (loss, output) in pairs}

    def checked(self, labels: Any, shape: Shape) -> np.ndarray:
        """Check each output's labels, and return all of a sample's targets end to end, as one flat row."""
        if len(labels) != len(self.losses):
            raise DataError(f"expected labels for each of the {len(self.losses)} outputs, found {len(labels)} array(s)")
        rows = []
        for number, (loss, array, output) in enumerate(zip(self.losses, labels, self.shapes, strict=True), 1):
            try:
                rows.append(loss.targets(loss.checked(array, output), math.prod(output))["target"])
            except (DataError, ShapeError) as error:
                raise type(error)(f"output {number}: {error}") from None
        return np.concatenate(rows, axis=1)

    def targets(self, labels: np.ndarray, size: int) -> Targets:
        """Cut the rows that `checked` gave into each loss's targets."""
        shapes = self.target_shapes(())
        ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
        return dict(zip(shapes, map(as_float32, np.split(labels, ends[:-1], axis=1)), strict=True))

    def formula(self, shapes: dict[str, Shape]) -> Graph:
        """Return the graph of the weighted sum, whose inputs are the outputs and the targets of those `shapes`."""
        net = Net()
        symbols = {name: Symbol(net, net.input(name, shape)) for name, shape in shapes.items()}
        terms = []
        for number, (loss, weight, shape) in enumerate(zip(self.losses, self.weights, self.shapes, strict=True), 1):
            value = loss.between(with_shape(symbols[f"output{number}"], shape), symbols[f"target{number}"])
            terms.append(weight * with_shape(value, (1,)))
        return net.finish([sum(terms[1:], terms[0]).name])


def as_loss(loss: object, shape: Shape, target_shape: Shape | None = None) -> Loss:
    """Return a user's `loss=` argument as a `Loss`: one of tipe's unchanged, or a function traced into a `Formula`.

    Args:
        loss: A `Loss`, or a function of the output and the target.
        shape: The shape of the model's output for one sample.
        target_shape: The shape in which a function gets one sample's target, if that is not `shape`.

    Raises:
        ArgumentError: `loss` is neither, or is a function that cannot serve as a loss.
    """
    if isinstance(loss, Loss):
        return loss
    if isinstance(loss, type) or not callable(loss):
        raise ArgumentError(f"loss must be one such as tipe.CrossEntropy(), or a function, not {loss!r:.80}")
    graph = trace_loss(loss, shape, shape if target_shape is None else target_shape)
    # The traced graph is kept as JSON, so that a checkpoint can store the loss without any code.
    stored = {
        "nodes": [vars(node) for node in graph.nodes],
        "constants": {name: graph.array(name).tolist() for name in graph.tensors},
    }
    return Formula(name_of(loss), json.dumps(stored), target_shape)


def name_of(function: object) -> str:
    """Return the name of a user's function, or that of its class if it is some other callable."""
    return getattr(function, "__name__", type(function).__name__)


def trace_loss(function: Callable[[Symbol, Symbol], object], shape: Shape, target_shape: Shape) -> Graph:
    """Call a loss function on symbols of those shapes, and return its graph, which uses the output and has no weights.

    An ArgumentError is raised if the function cannot serve as a loss.
    """
    net = Net()
    output = Symbol(net, net.input("output", shape))
    target = Symbol(net, net.input("target", target_shape))
    try:
        with net.tracing():
            result = function(output, target)
    except (TypeError, AttributeError) as error:
        raise ArgumentError(f"a loss is a function of two Symbols, the output and the target: {error}") from error
    if not (isinstance(result, Symbol) and result.net is net):
        raise ArgumentError(f"a loss must give a Symbol, not {result!r:.80}")
    last = result * 1  # so that the graph ends in a node, even if the function returned one of its arguments
    graph = net.finish([last.name])
    if "output" not in differentiated(graph, graph.outputs):
        raise ArgumentError("the loss does not depend on the output, so nothing could be learned from it")
    if graph.learned:
        raise ArgumentError(
            f"a loss cannot have weights of its own, but has {graph.learned!r:.200}; put those layers in the model, or "
            "write an objective, which may call any model"
        )
    return graph
