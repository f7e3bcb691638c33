"""A light pyramid and head, over the last stages of any classifier."""

import math
from dataclasses import replace

from tipe import nn
from tipe.errors import ShapeError
from tipe.graph import Graph, Node, Shape, maps_under, needed_for
from tipe.network.pooling import stage_ends
from tipe.nn.symbol import Net, Symbol
from tipe.ops.boxes import Boxes

STRIDE, WIDTH = 8, 64  # of the maps, in pixels; and their channels
PRIOR = 0.02  # the chance of an object that a new head starts with
NECK = "neck."  # in front of the names of the pyramid's layers


def unit(channels: int, kernel: int = 3, stride: int = 1) -> nn.Layer:
    return nn.Sequential(nn.Conv2d(channels, kernel, stride, kernel // 2, bias=False), nn.BatchNorm(), nn.ReLU())


# For a run without pretrained weights.
BACKBONE = (unit(16, 3, 2), *([unit(width, 3, 2), unit(width)] for width in (24, 48, 64, 96)))


def levels(graph: Graph, shapes: dict[str, Shape]) -> list[str]:
    """Three stages from the stride on. Each ends at its last residual sum, which is narrower than what follows."""
    (_, height, _), nodes = next(iter(graph.inputs.values())), needed_for(graph.nodes, graph.outputs[:1])
    sums = {shapes[node.outputs[0]][1:]: node.outputs[0] for node in nodes if is_residual(node, graph, shapes)}
    relus = {node.inputs[0]: node.outputs[0] for node in nodes if node.op == "Relu"}
    if not (ends := stage_ends(graph, shapes)):
        raise ShapeError("the model cannot serve as a detector's backbone: it has no convolutions")
    ends = [relus.get(name := sums.get(shapes[end][1:], end), name) for end in ends]
    return [end for end in ends if height / shapes[end][1] > 0.75 * STRIDE][:3] or ends[-1:]


def is_residual(node: Node, graph: Graph, shapes: dict[str, Shape]) -> bool:
    return node.op == "Add" and graph.tensors.keys().isdisjoint(node.inputs) and len(shapes[node.outputs[0]]) == 3


def detector_over(graph: Graph, classes: int, seed: int) -> Graph:
    """From a classifier, without its head; or from a detector, without its last convolution for the classes."""
    net = Net.of(graph)
    net.random = Net(seed).random
    if maps := maps_under(graph.nodes, graph.outputs[0]):
        tower = Symbol(net, next(node for node in graph.nodes if node.outputs == maps[:1]).inputs[0])
        op, sides = Boxes(**graph.nodes[-1].attributes), maps[1]
    else:
        net.prefix, x = NECK, None
        for level in (Symbol(net, name) for name in reversed(levels(graph, net.shapes))):
            lateral = unit(WIDTH, 1)(level)
            x = unit(WIDTH)(lateral if x is None else lateral + enlarged(x, lateral.shape[1:]))
        assert x
        tower, sides = unit(WIDTH)(x), nn.Conv2d(4, 1, init="glorot", name="sides")(unit(WIDTH)(x)).name
        op = Boxes(round(next(iter(graph.inputs.values()))[1] / x.shape[1]))
        net.arrays[f"{sides}.bias"][:] = 0
        net.arrays[f"{sides}.weight"] *= 0.1
    heat = nn.Conv2d(classes, 1, init="glorot", name="head")(tower).name
    net.arrays[f"{heat}.bias"][:] = math.log(PRIOR / (1 - PRIOR))
    net.arrays[f"{heat}.weight"] *= 0.1
    return net.finish([net.add(op, heat, sides, name="boxes")], **graph.details | {"classes": None})


def enlarged(x: Symbol, plane: Shape) -> Symbol:
    return (nn.Upsample(2) if plane == (2 * x.shape[1], 2 * x.shape[2]) else nn.Resize(plane))(x)


def with_count(graph: Graph, count: int) -> Graph:
    """A copy that gives so many boxes."""
    net, last = Net.of(graph), graph.nodes[-1]
    return net.finish(
        [net.add(replace(Boxes(**last.attributes), count=count), *last.inputs, name="boxes")], **graph.details
    )
