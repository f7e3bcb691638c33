"""A loss that a user writes as a function of symbols."""

import json
from dataclasses import dataclass
from typing import Any

from tipe.errors import ArgumentError
from tipe.graph import Graph, Node, Shape
from tipe.nn.symbol import Net, Symbol
from tipe.ops.loss import Loss
from tipe.support.records import conform


@dataclass(frozen=True)
class Formula(Loss):
    """The mean of what a function made of the output and the target. It is held as data, so a checkpoint keeps it."""

    name: str
    nodes: str  # JSON: the nodes, the last of which gives the result, and their constants

    def __post_init__(self) -> None:
        conform(self)

    def formula(self, shapes: dict[str, Shape]) -> Graph:
        net, fields = formula_net(shapes["output"]), json.loads(self.nodes)
        for name, values in fields["constants"].items():
            net.store(name, values, "constant")
        outputs = [net.node(Node(**node)) for node in fields["nodes"]]
        return net.finish(outputs[-1:])


def formula_net(shape: Shape) -> Net:
    net = Net(0)
    net.input("output", shape)
    net.input("target", shape)
    return net


def as_loss(loss: Any, shape: Shape) -> Loss:
    """One of tipe's losses as it is; or a function, applied to symbols for outputs of `shape`."""
    if isinstance(loss, Loss):
        return loss
    if isinstance(loss, type) or not callable(loss):
        raise ArgumentError(f"loss must be one such as tipe.CrossEntropy(), or a function, not {loss!r:.80}")
    net = formula_net(shape)
    try:
        result = loss(*(Symbol(net, name) for name in net.inputs))
    except (TypeError, AttributeError) as error:
        raise ArgumentError(f"a loss is a function of two Symbols, the output and the target: {error}") from error
    if not (isinstance(result, Symbol) and result.net is net):
        raise ArgumentError(f"a loss must give a Symbol, not {result!r:.80}")
    graph = net.finish([(result * 1).name])
    if not any("output" in node.inputs for node in graph.nodes):
        raise ArgumentError("the loss does not depend on the output, so nothing could be learned from it")
    if learned := graph.names("parameter"):
        raise ArgumentError(f"a loss cannot have weights of its own, but has {learned}; put those layers in the model")
    constants = {name: graph.array(name).tolist() for name in graph.tensors}
    fields = {"nodes": list(map(vars, graph.nodes)), "constants": constants}
    return Formula(getattr(loss, "__name__", type(loss).__name__), json.dumps(fields))
