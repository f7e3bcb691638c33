"""Copies of a graph with other ends."""

import dataclasses
import math
from typing import Any

import numpy as np

from tipe.errors import ShapeError
from tipe.graph import Graph, Node, needed_for
from tipe.graph.ends import ending_of, head_of, only_input, unit_nodes
from tipe.nn.layers import Normalize
from tipe.nn.symbol import Net, Symbol
from tipe.ops import OPS, Builder, Op, op_of, shapes_of
from tipe.ops.activation import Activation
from tipe.ops.arithmetic import Add, Mul
from tipe.ops.movement import Mean, Reshape, Slice


def replace_head(graph: Graph, classes: int, seed: int) -> Graph:
    """A copy of `graph` that ends in `classes` fresh logits, and in its old softmax or sigmoid if it had one."""
    if len(graph.outputs) > 1:
        raise ShapeError(f"only a model with one output can be given a new head, but this has {graph.outputs}")
    (old, *tail), shapes = head_of(graph), shapes_of(graph)
    net = Net(seed)
    for name, shape in graph.inputs.items():
        net.input(name, shape)
    dropped = {node.name for node in [old, *tail]}
    nodes = needed_for([node for node in graph.nodes if node.name not in dropped], old.inputs[:1])
    net.copy_tensors(graph, dict.fromkeys(name for node in nodes for name in node.inputs if name in graph.tensors))
    for node in nodes:
        net.node(node)

    name = net.unique("head")
    weights = net.weights(name, (classes, *shapes[old.inputs[1]][1:]), "glorot", bias=True)
    x = net.node(dataclasses.replace(old, name=name, inputs=(old.inputs[0], *weights), outputs=(name,)))
    if len(net.shapes[x]) == 3:  # a convolutional head, as in SqueezeNet, averages over the image
        x = net.add(Mean((1, 2)), x, name=f"{name}.pool")
    if net.shapes[x] != (classes,):
        x = net.add(Reshape((classes,)), x, name=f"{name}.flatten")
    for node in ending_in(tail):
        x = net.add(op_of(node) if isinstance(op_of(node), Activation) else OPS[node.op](), x, name=node.name)
    return net.finish([x], **graph.details | {"classes": None})


def carry_classes(old: Graph, new: Graph, before: Node, after: Node) -> None:
    """Give the new head `after` the weights of the old one for each class that both name.

    A new class starts from their mean.
    """
    places = {name: place for place, name in enumerate(old.classes or ())}
    kept = [(place, places[name]) for place, name in enumerate(new.classes or ()) if name in places]
    axis = 1 if before.op == "ConvTranspose" else 0
    known, weights = (graph.array(head.inputs[1]).swapaxes(0, axis) for graph, head in [(old, before), (new, after)])
    if not kept or known.shape != (len(places), *weights.shape[1:]):
        return
    rows, old_rows = map(list, zip(*kept, strict=True))
    # Exporters often write the bias as a sum of its own.
    sums = [node for node in old.nodes if node.op == "Add" and before.outputs[0] in node.inputs]
    biases = [*before.inputs[2:], *(name for node in sums for name in node.inputs if name in old.tensors)]
    bias = sum((old.array(name).ravel() for name in biases), np.zeros(len(places)))
    for array, values in [(weights, known), (new.array(after.inputs[2]), bias)]:
        array[...] = values[old_rows].mean(axis=0)
        array[rows] = values[old_rows]


def bare(graph: Graph) -> tuple[Builder, str]:
    """A builder that holds the graph, and its first output without any softmax or sigmoid."""
    builder = Builder.of(graph)
    logits, shape = ending_of(graph, builder.shapes).logits, builder.shapes[graph.outputs[0]]
    return builder, logits if builder.shapes[logits] == shape else builder.add(Reshape(shape), logits, name="logits")


def finished(builder: Builder, output: str, graph: Graph) -> Graph:
    """What the builder holds, with `output` in place of the first of `graph`'s."""
    return builder.finish([output, *graph.outputs[1:]], **graph.details)


def with_ending(graph: Graph, op: Op | None) -> Graph:
    """A copy that ends in `op`, or in logits."""
    builder, logits = bare(graph)
    return finished(builder, builder.add(op, logits, name=op.kind.lower()) if op else logits, graph)


def ending_in(tail: list[Node]) -> list[Node]:
    """Of the nodes after a head: any softmax, and the functions of one element at the very end, such as a sigmoid."""
    kept, at_end = [], True
    for node in reversed(tail):
        is_function = isinstance(op_of(node), Activation)
        if node.op in ("Softmax", "LogSoftmax") or (is_function and at_end):
            kept.append(node)
        at_end = at_end and (is_function or node.op == "Reshape")
    return kept[::-1]


def normalized(graph: Graph, mean: Any, std: Any, layout: str) -> Graph:
    """A copy of `graph` with a Normalize layer after its input."""
    (name, shape), net = only_input(graph), Net()
    x = Symbol(net, net.input(name, shape))
    taken = [*graph.tensors, *(node.name for node in graph.nodes), *(node.outputs[0] for node in graph.nodes)]
    title = "normalize"
    while any(other.startswith(title) for other in taken):
        title += "_"
    first = Normalize(mean, std, axis=-1 if layout == "NHWC" else -min(3, len(shape)), name=title)(x).name
    net.copy_tensors(graph)
    for node in graph.nodes:
        net.node(dataclasses.replace(node, inputs=tuple(first if read == name else read for read in node.inputs)))
    return net.finish(graph.outputs, **graph.details)


def flip_averaged(graph: Graph, layout: str) -> Graph:
    """A copy of `graph` whose logits are the mean of those for an image and for its mirror image."""
    (image, shape), shapes, net = only_input(graph), shapes_of(graph), Net()
    given = [shapes[name] for name in graph.outputs]
    if len(shape) != 3 or len(given) > 1 or math.prod(given[0]) not in given[0]:
        raise ShapeError(f"averaging over flips needs a classifier of images, but this takes {shape} and gives {given}")
    units = [node for node in graph.nodes if node.name in unit_nodes(graph)]  # they stay last, and single
    logits = units[0].inputs[0] if units else ending_of(graph, shapes).logits
    body = needed_for(graph.nodes, [logits])
    net.input(image, shape)
    net.copy_tensors(graph)

    def run(nodes: list[Node], names: dict[str, str], prefix: str = "") -> None:
        """Add `nodes`, reading through `names`, and note there what their outputs are called."""
        for node in nodes:
            inputs = [names.get(name, name) for name in node.inputs]
            names[node.outputs[0]] = net.add(op_of(node), *inputs, name=prefix + node.name)

    axis = 1 if layout == "NHWC" else 2
    plain = {image: image}
    run(body, plain)
    mirrored = {image: net.add(Slice(axis, shape[axis] - 1, shape[axis], -1), image, name="flip")}
    run(body, mirrored, "flip.")
    total = net.add(Add(), plain[logits], mirrored[logits], name="flip.sum")
    plain[logits] = net.add(Mul(), total, net.store("flip.half", 0.5, "constant"), name="flip.mean")
    run([node for node in graph.nodes if node.outputs[0] not in mirrored], plain)
    return net.finish([plain[graph.outputs[0]]], **graph.details)
