"""Functions that examine the two ends of a graph: how it reads its input, and which layers make its output.

The *head* is the last dense layer or convolution. The *ending* is a last softmax or sigmoid, if there is one.
Arguments called `shapes` hold the shape of every tensor in the graph, by name and without the batch.
"""

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

from tipe.errors import ShapeError
from tipe.graph import Graph, Node, Shape
from tipe.graph.preparation import looks_channels_last

LINEAR = ("Dense", "Conv")  # the ops that a head can be, and that can be quantised
WINDOWED = ("Conv", "ConvTranspose", "MaxPool", "AveragePool")  # the ops that slide a window over an NCHW image
UNITS = ("units.scale", "units.offset")  # the constants that rescale a regression's outputs to the user's units
READING = "read_points"  # begins the names of the last layers, if they turn heat maps into coordinates


class Ending(NamedTuple):
    """A graph's last step from logits to probabilities, or to their logarithms.

    Attributes:
        op: "Softmax", "LogSoftmax" or "Sigmoid", or None if the graph has no such step.
        logits: The name of the tensor that goes into that step, or else of the graph's first output.
    """

    op: str | None
    logits: str


def producers_of(graph: Graph) -> dict[str, Node]:
    """Return the node that computes each tensor, by the tensor's name."""
    return {node.outputs[0]: node for node in graph.nodes}


def ending_of(graph: Graph, shapes: dict[str, Shape]) -> Ending:
    """Return the softmax or sigmoid that the graph's first output comes from, and the name of the logits beneath it."""
    return ending_at(graph.outputs[0], graph.nodes, shapes)


def ending_at(output: str, nodes: Iterable[Node], shapes: dict[str, Shape]) -> Ending:
    """Return the softmax or sigmoid among `nodes` that a tensor comes from, and the name of the logits beneath it.

    Reshapes after it are ignored. A softmax that is followed by a logarithm, as PyTorch users often write it, counts
    as a LogSoftmax. If there is no such step, the result is (None, `output`).
    `shapes` has every tensor's shape by its name, without the batch axis.
    """
    producers = {node.outputs[0]: node for node in nodes}
    name = output
    passed_a_logarithm = False
    while name in producers:
        node = producers[name]
        output_shape = shapes[name]
        name = node.inputs[0]
        if node.op in ("Softmax", "LogSoftmax") and is_class_axis(node.attributes["axis"], output_shape):
            return Ending("LogSoftmax" if passed_a_logarithm else node.op, name)
        if node.op == "Sigmoid" and not passed_a_logarithm:
            return Ending(node.op, name)
        if node.op == "Log":
            passed_a_logarithm = True
        elif node.op != "Reshape":
            break
    return Ending(None, output)


def is_class_axis(axis: int, shape: Shape) -> bool:
    """Return whether an output's axis holds the classes: it has all of the elements, or is an image's channels.

    Both `axis` and `shape` leave out the batch axis, so an image's shape is (channels, height, width).
    """
    has_all_elements = shape[axis] == math.prod(shape)
    is_channels = axis == 0 and len(shape) == 3
    return has_all_elements or is_channels


def only_input(graph: Graph) -> tuple[str, Shape]:
    """Return the name and shape of the graph's input, or raise a ShapeError if it has several."""
    if len(graph.inputs) > 1:
        raise ShapeError(f"the model takes an array for each of its inputs {list(graph.inputs)}, but got 1")
    return next(iter(graph.inputs.items()))


def has_per_pixel_output(graph: Graph, shapes: dict[str, Shape]) -> bool:
    """Return whether the graph takes one image, and its first output has the same height and width, other than 1x1.

    `shapes` has every tensor's shape by its name, without the batch axis. Images are taken to be CHW.
    """
    input_shape, *other_inputs = graph.inputs.values()
    output_shape = shapes[graph.outputs[0]]
    if other_inputs or len(input_shape) != 3 or len(output_shape) != 3:
        return False
    return input_shape[1:] == output_shape[1:] and output_shape[1:] != (1, 1)


def head_of(graph: Graph) -> list[Node]:
    """Return the last dense layer or convolution on the way to the first output, followed by the nodes after it.

    Raises:
        ShapeError: The output does not come from a single such layer.
    """
    producers = producers_of(graph)
    head: list[Node] = []
    name = graph.outputs[0]
    while name in producers:
        node = producers[name]
        head.insert(0, node)
        if node.op in LINEAR:
            return head
        activations = [tensor for tensor in node.inputs if tensor not in graph.tensors]  # not stored, as weights are
        if not activations:
            break
        # A distilled model averages two dense heads, and the first of them is taken. Any other join has no one head.
        all_from_dense = all(tensor in producers and producers[tensor].op == "Dense" for tensor in activations)
        adds_heads = node.op == "Add" and all_from_dense
        if len(activations) > 1 and not adds_heads:
            break
        name = activations[0]
    raise ShapeError("the model has no head to replace: its output does not come from one dense layer or convolution")


def layout_of(graph: Graph) -> str:
    """Return the layout of the graph's first input, "NCHW" or "NHWC".

    Convolutions and pooling take their channels first. So the input is NCHW if it reaches one with its axes unmoved,
    and NHWC if its last axis is moved to the front before that. If neither happens, the input's shape decides.
    """
    input_name, shape = next(iter(graph.inputs.items()))
    in_input_layout = {input_name}
    for node in graph.nodes:
        if in_input_layout.isdisjoint(node.inputs):
            continue
        if node.op in WINDOWED:
            return "NCHW"
        if moves_channels_first(node, shape):
            return "NHWC"
        if node.op not in ("Reshape", "Transpose", "Dense"):  # after these, the axes are no longer the input's
            in_input_layout.add(node.outputs[0])
    return "NHWC" if looks_channels_last(shape[-3:]) else "NCHW"


def moves_channels_first(node: Node, input_shape: Shape) -> bool:
    """Return whether a node turns an input of (height, width, channels) into (channels, height, width)."""
    if node.op == "Transpose":
        rank = len(input_shape)
        # `order` lists the input's axes in their new order, as for `np.transpose`.
        return tuple(node.attributes["order"][-3:]) == (rank - 1, rank - 3, rank - 2)
    if node.op == "Reshape" and input_shape[-1:] == (1,):
        # Converters from Keras write the transposition of a single channel as a reshape.
        return tuple(node.attributes["to"][-3:]) == (1, *input_shape[-3:-1])
    return False


def rescaling_nodes(graph: Graph) -> list[str]:
    """Return the names of the nodes that rescale a regression's outputs to the user's units.

    They are known by the constants that they read, which UNITS names.
    """
    return [node.name for node in graph.nodes if any(name in UNITS for name in node.inputs)]


def float32_nodes(graph: Graph) -> list[str]:
    """Return the names of the last nodes that stay in float32 at any precision, as prices and coordinates need."""
    reading = itertools.takewhile(lambda node: node.name.startswith(f"{READING}."), reversed(graph.nodes))
    return rescaling_nodes(graph) + [node.name for node in reading][::-1]
