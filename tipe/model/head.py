"""The ends of a classifier: where its logits are, and copies of it with other ends."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

from tipe.errors import ShapeError
from tipe.graph import Graph, Node, Shape, needed_for
from tipe.model.layout import channels_last
from tipe.nn.layers import Normalize
from tipe.nn.symbol import Net, Symbol
from tipe.ops import OPS, op_of, shapes_of
from tipe.ops.arithmetic import Add, Mul
from tipe.ops.loss import BinaryCrossEntropy, CrossEntropy, Loss
from tipe.ops.movement import Mean, Reshape, Slice


def scores_of(graph: Graph, shapes: dict[str, Shape], loss: Loss) -> str:
    """The tensor that `loss` is taken on: the first output, or what lies under its trailing softmax."""
    makers = {node.outputs[0]: node for node in graph.nodes}
    scores = name = graph.outputs[0]
    while node := makers.get(name):
        name, shape = node.inputs[0], shapes[node.outputs[0]]
        if node.op in loss._under and (
            "axis" not in node.attributes or shape[node.attributes["axis"]] == math.prod(shape)
        ):
            return name
        # PyTorch users often write the logarithm of a softmax.
        if node.op != "Reshape" and not (node.op == "Log" and "Softmax" in loss._under):
            break
    return scores


def head_of(graph: Graph) -> list[Node]:
    """The last dense layer or convolution on the way to the first output, and the nodes after it."""
    makers = {node.outputs[0]: node for node in graph.nodes}
    tail: list[Node] = []
    name = graph.outputs[0]
    while node := makers.get(name):
        tail.insert(0, node)
        if node.op in ("Dense", "Conv"):
            return tail
        activations = [name for name in node.inputs if name not in graph.tensors]
        if len(activations) != 1:
            break
        name = activations[0]
    raise ShapeError("the model has no head to replace: its output does not come from one dense layer or convolution")


def copy_tensors(net: Net, graph: Graph, names: Iterable[str]) -> None:
    for name in names:
        net.store(name, graph.array(name), graph.tensors[name].role)


def replace_head(graph: Graph, classes: int, seed: int) -> Graph:
    """A copy of `graph` that ends in `classes` fresh logits, and in its old softmax if it had one."""
    if len(graph.outputs) > 1:
        raise ShapeError(f"only a model with one output can be given a new head, but this has {graph.outputs}")
    (old, *tail), shapes = head_of(graph), shapes_of(graph)
    net = Net(seed)
    for name, shape in graph.inputs.items():
        net.input(name, shape)
    dropped = {node.name for node in [old, *tail]}
    nodes = needed_for([node for node in graph.nodes if node.name not in dropped], old.inputs[:1])
    copy_tensors(net, graph, dict.fromkeys(name for node in nodes for name in node.inputs if name in graph.tensors))
    for node in nodes:
        net.node(node)

    name = net.unique("head")
    weights = net.weights(name, (classes, *shapes[old.inputs[1]][1:]), "glorot", bias=True)
    x = net.node(dataclasses.replace(old, name=name, inputs=(old.inputs[0], *weights), outputs=(name,)))
    if len(net.shapes[x]) == 3:  # a convolutional head, as in SqueezeNet, averages over the image
        x = net.add(Mean((1, 2)), x, name=f"{name}.pool")
    if net.shapes[x] != (classes,):
        x = net.add(Reshape((classes,)), x, name=f"{name}.flatten")
    for node in tail:
        if node.op in ("Softmax", "LogSoftmax"):
            x = net.add(OPS[node.op](), x, name=node.name)
    return net.finish([x], batched=graph.batched, metadata=graph.metadata)


def normalized(graph: Graph, mean: Any, std: Any) -> Graph:
    """A copy of `graph` with a Normalize layer after its input."""
    ((name, shape),), net = graph.inputs.items(), Net(0)
    x = Symbol(net, net.input(name, shape))
    taken = [*graph.tensors, *(node.name for node in graph.nodes), *(node.outputs[0] for node in graph.nodes)]
    title = "normalize"
    while any(other.startswith(title) for other in taken):
        title += "_"
    first = Normalize(mean, std, axis=-1 if channels_last(shape) else -min(3, len(shape)), name=title)(x)._name
    copy_tensors(net, graph, graph.tensors)
    for node in graph.nodes:
        net.node(dataclasses.replace(node, inputs=tuple(first if read == name else read for read in node.inputs)))
    return net.finish(graph.outputs, batched=graph.batched, classes=graph.classes, metadata=graph.metadata)


def flip_averaged(graph: Graph) -> Graph:
    """A copy of `graph` whose logits are the mean of those for an image and for its mirror image."""
    ((image, shape),), shapes, net = graph.inputs.items(), shapes_of(graph), Net(0)
    given = [shapes[name] for name in graph.outputs]
    if len(shape) != 3 or len(given) > 1 or math.prod(given[0]) not in given[0]:
        raise ShapeError(f"averaging over flips needs a classifier of images, but this takes {shape} and gives {given}")
    logits = scores_of(graph, shapes, CrossEntropy())
    logits = scores_of(graph, shapes, BinaryCrossEntropy()) if logits == graph.outputs[0] else logits
    body = needed_for(graph.nodes, [logits])
    net.input(image, shape)
    copy_tensors(net, graph, graph.tensors)

    def run(nodes: list[Node], names: dict[str, str], prefix: str = "") -> None:
        """Add `nodes`, reading through `names`, and note there what their outputs are called."""
        for node in nodes:
            inputs = [names.get(name, name) for name in node.inputs]
            names[node.outputs[0]] = net.add(op_of(node), *inputs, name=prefix + node.name)

    axis = 1 if channels_last(shape) else 2
    plain = {image: image}
    run(body, plain)
    mirrored = {image: net.add(Slice(axis, shape[axis] - 1, shape[axis], -1), image, name="flip")}
    run(body, mirrored, "flip.")
    total = net.add(Add(), plain[logits], mirrored[logits], name="flip.sum")
    plain[logits] = net.add(Mul(), total, net.store("flip.half", 0.5, "constant"), name="flip.mean")
    run([node for node in graph.nodes if node.outputs[0] not in mirrored], plain)
    return net.finish([plain[graph.outputs[0]]], batched=graph.batched, classes=graph.classes, metadata=graph.metadata)
