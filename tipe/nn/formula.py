"""Custom losses, which a user writes as a function of two symbols: the model's output and the target.

The function is traced once into a small graph, its *formula*. That is data rather than code, so a checkpoint can
store it.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass

from tipe.errors import ArgumentError
from tipe.graph import Graph, Node, Shape
from tipe.nn.symbol import Net, Symbol
from tipe.ops.loss import Loss
from tipe.support.records import conform


@dataclass(frozen=True)
class Formula(Loss):
    """A loss that was traced from a user's function. Its value is the mean of what the function returned.

    Attributes:
        name: The function's name.
        nodes: JSON of the traced graph: its "nodes", the last of which gives the result, and their "constants".
    """

    name: str
    nodes: str

    def __post_init__(self) -> None:
        """Check each field against its annotated type, and convert it to that plain Python type."""
        conform(self)

    def formula(self, shapes: dict[str, Shape]) -> Graph:
        """Rebuild the loss's graph from the JSON, for an output and a target of the shape `shapes["output"]`.

        `self.nodes` is JSON of a user's traced loss function: its nodes in the order in which they run, and their
        constants. The last node gives the result, whose mean is the loss.
        """
        net = net_for_loss(shapes["output"])
        stored = json.loads(self.nodes)
        for name, values in stored["constants"].items():
            net.store(name, values, "constant")
        outputs = [net.node(Node(**node)) for node in stored["nodes"]]
        return net.finish(outputs[-1:])


def net_for_loss(shape: Shape) -> Net:
    """Return an empty graph builder with the two inputs of a loss, "output" and "target", both of `shape`."""
    net = Net(seed=0)  # the seed only initialises weights, which a loss may not have
    net.input("output", shape)
    net.input("target", shape)
    return net


def as_loss(loss: object, shape: Shape) -> Loss:
    """Return a user's `loss=` argument as a `Loss`: one of tipe's unchanged, or a function traced into a `Formula`.

    Args:
        loss: A `Loss`, or a function of the output and the target.
        shape: The shape of the model's output for one sample.

    Raises:
        ArgumentError: `loss` is neither, or is a function that cannot serve as a loss.
    """
    if isinstance(loss, Loss):
        return loss
    if isinstance(loss, type) or not callable(loss):
        raise ArgumentError(f"loss must be one such as tipe.CrossEntropy(), or a function, not {loss!r:.80}")
    graph = trace_loss(loss, shape)
    # The traced graph is kept as JSON, so that a checkpoint can store the loss without any code.
    stored = {
        "nodes": [vars(node) for node in graph.nodes],
        "constants": {name: graph.array(name).tolist() for name in graph.tensors},
    }
    function_name = getattr(loss, "__name__", type(loss).__name__)
    return Formula(function_name, json.dumps(stored))


def trace_loss(function: Callable[[Symbol, Symbol], object], shape: Shape) -> Graph:
    """Call a loss function on symbols of `shape`, and return its graph, which uses the output and has no weights.

    A symbol is a placeholder for a tensor, and each operation on it adds a node to `net`. An ArgumentError is raised if
    the function cannot serve as a loss.
    """
    net = net_for_loss(shape)
    try:
        result = function(Symbol(net, "output"), Symbol(net, "target"))
    except (TypeError, AttributeError) as error:
        raise ArgumentError(f"a loss is a function of two Symbols, the output and the target: {error}") from error
    if not (isinstance(result, Symbol) and result.net is net):
        raise ArgumentError(f"a loss must give a Symbol, not {result!r:.80}")
    last = result * 1  # so that the graph ends in a node, even if the function returned one of its arguments
    graph = net.finish([last.name])
    if not any("output" in node.inputs for node in graph.nodes):
        raise ArgumentError("the loss does not depend on the output, so nothing could be learned from it")
    weights = graph.names("parameter")
    if weights:
        raise ArgumentError(f"a loss cannot have weights of its own, but has {weights}; put those layers in the model")
    return graph
