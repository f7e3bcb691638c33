"""Questions about the two ends of a graph: how it reads its input, and what lies under its output."""

import math
from typing import NamedTuple

from tipe.errors import ShapeError
from tipe.graph import Graph, Node, Shape
from tipe.graph.preparation import looks_channels_last

LINEAR = ("Dense", "Conv")
WINDOWED = ("Conv", "ConvTranspose", "MaxPool", "AveragePool")
UNITS = ("units.scale", "units.offset")  # the constants that take a network's outputs to the user's units


class Ending(NamedTuple):
    """A last `op` that turns the tensor `logits` into probabilities, or their logarithms. None if there is none."""

    op: str | None
    logits: str


def ending_of(graph: Graph, shapes: dict[str, Shape]) -> Ending:
    makers = {node.outputs[0]: node for node in graph.nodes}
    name, logarithm = graph.outputs[0], False
    while node := makers.get(name):
        name, shape = node.inputs[0], shapes[node.outputs[0]]
        if node.op in ("Softmax", "LogSoftmax") and is_over_classes(node.attributes["axis"], shape):
            return Ending("LogSoftmax" if logarithm else node.op, name)
        if node.op == "Sigmoid" and not logarithm:
            return Ending(node.op, name)
        if node.op == "Log":  # PyTorch users often write the logarithm of a softmax
            logarithm = True
        elif node.op != "Reshape":
            break
    return Ending(None, graph.outputs[0])


def is_over_classes(axis: int, shape: Shape) -> bool:
    """They are the whole output, or a picture's channels."""
    return shape[axis] == math.prod(shape) or (axis == 0 and len(shape) == 3)


def only_input(graph: Graph) -> tuple[str, Shape]:
    """Its name and shape."""
    if len(graph.inputs) > 1:
        raise ShapeError(f"the model takes an array for each of its inputs {list(graph.inputs)}, but got 1")
    return next(iter(graph.inputs.items()))


def gives_image(graph: Graph, shapes: dict[str, Shape]) -> bool:
    """Whether the first output has a pixel for each of the one input's."""
    (x, *others), y = graph.inputs.values(), shapes[graph.outputs[0]]
    return not others and len(x) == len(y) == 3 and x[1:] == y[1:] != (1, 1)


def head_of(graph: Graph) -> list[Node]:
    """The last dense layer or convolution on the way to the first output, and the nodes after it."""
    makers = {node.outputs[0]: node for node in graph.nodes}
    tail: list[Node] = []
    name = graph.outputs[0]
    while node := makers.get(name):
        tail.insert(0, node)
        if node.op in LINEAR:
            return tail
        activations = [name for name in node.inputs if name not in graph.tensors]
        are_heads = node.op == "Add" and all(name in makers and makers[name].op == "Dense" for name in activations)
        if len(activations) != 1 and not (activations and are_heads):  # a distilled model averages two
            break
        name = activations[0]
    raise ShapeError("the model has no head to replace: its output does not come from one dense layer or convolution")


def layout_of(graph: Graph) -> str:
    """Where the channels of the first input are, by where the first window over it takes them to be."""
    name, shape = next(iter(graph.inputs.items()))
    rank, unmoved = len(shape), {name}
    for node in graph.nodes:
        if unmoved.isdisjoint(node.inputs):
            continue
        if node.op in WINDOWED:
            return "NCHW"
        if node.op == "Transpose" and tuple(node.attributes["order"][-3:]) == (rank - 1, rank - 3, rank - 2):
            return "NHWC"
        if node.op == "Reshape" and shape[-1:] == (1,) and tuple(node.attributes["to"][-3:]) == (1, *shape[-3:-1]):
            return "NHWC"  # a transposition of one channel, as converters from Keras write it
        if node.op not in ("Reshape", "Transpose", "Dense"):
            unmoved.add(node.outputs[0])
    return "NHWC" if looks_channels_last(shape[-3:]) else "NCHW"


def unit_nodes(graph: Graph) -> list[str]:
    """The nodes that apply the `UNITS`. They stay in float32 at any precision, since prices do not fit in less."""
    return [node.name for node in graph.nodes if not set(UNITS).isdisjoint(node.inputs)]
