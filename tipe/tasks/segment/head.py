"""Models that segment, made from others."""

import dataclasses

from tipe import nn
from tipe.errors import ShapeError
from tipe.graph import Graph, Node
from tipe.graph.ends import ending_of
from tipe.network.pooling import stage_ends
from tipe.nn.symbol import Net, Symbol
from tipe.ops import op_of, shapes_of
from tipe.ops.linear import ConvTranspose
from tipe.ops.resizing import Resize

WIDTHS = (16, 16, 32, 64, 128)  # of the decoder's stages, from the full size down
CONVOLUTIONS, AFTER_THEM = ("Conv", "ConvTranspose"), ("Resize", "Upsample", "Add")  # in a head
DECODER = "decoder."  # in front of the names of its layers


def with_classes(graph: Graph, classes: int, seed: int) -> Graph:
    """A copy with new last convolutions, and any sums and resizing that came after the old ones."""
    makers, shapes, net = {node.outputs[0]: node for node in graph.nodes}, shapes_of(graph), Net.of(graph)
    net.random = Net(seed).random

    def renewed(name: str) -> str:
        if not (node := makers.get(name)) or node.op not in CONVOLUTIONS + AFTER_THEM:
            raise ShapeError(
                f"the model has no head to replace: its output does not come from convolutions, but {name!r}"
            )
        op, head, x = op_of(node), net.unique("head"), node.inputs[0]
        if node.op in CONVOLUTIONS:
            op, channels, kernel = dataclasses.replace(op, groups=1), shapes[x][0], shapes[node.inputs[1]][2:]
            if isinstance(op, ConvTranspose):
                return net.add(
                    op, x, *net.transposed_weights(head, (channels, classes, *kernel), op, "glorot", True), name=head
                )
            return net.add(op, x, *net.weights(head, (classes, channels, *kernel), "glorot", True), name=head)
        parts = [renewed(part) for part in node.inputs if part not in graph.tensors]  # which leaves a bias out
        op = dataclasses.replace(op, sizes=(classes, *op.sizes[1:])) if isinstance(op, Resize) else op
        return net.add(op, *parts, name=f"head.{node.op.lower()}") if len(parts) == len(node.inputs) else parts[0]

    return net.finish([renewed(ending_of(graph, shapes).logits)], **graph.details | {"classes": None})


def last_convolutions(graph: Graph) -> list[Node]:
    """Those that `with_classes` replaces. There are none in a classifier."""
    makers, found, names = {node.outputs[0]: node for node in graph.nodes}, [], list(graph.outputs[:1])
    for name in names:
        if (node := makers.get(name)) and node.op in CONVOLUTIONS:
            found.append(node)
        elif node and node.op in (*AFTER_THEM, "Softmax", "LogSoftmax", "Sigmoid"):
            names += node.inputs
    return found


def unet_over(graph: Graph, classes: int, seed: int) -> Graph:
    """A U-Net whose encoder is a classifier, without its head."""
    net, (name, shape) = Net.of(graph), next(iter(graph.inputs.items()))
    net.random, net.prefix = Net(seed).random, DECODER
    if len(ends := stage_ends(graph, net.shapes)) < 2:
        raise ShapeError("the model cannot serve as a U-Net's encoder: it does not halve its pictures")
    *skips, x = (Symbol(net, stage) for stage in ends[: len(WIDTHS)])
    skips = skips if skips[0].shape[1:] == shape[1:] else [Symbol(net, name), *skips]
    for skip, width in reversed(list(zip(skips, WIDTHS, strict=False))):
        x = nn.Resize(skip.shape[1:])(nn.Conv2d(width, 1, bias=False)(x))
        x = nn.Sequential([nn.Conv2d(width, 3, padding=1, bias=False), nn.BatchNorm(), nn.ReLU()] * 2)(
            nn.concat([x, skip])
        )
    y = nn.Conv2d(classes, 1, init="glorot", name="head")(x)
    return net.finish([y.name], **graph.details | {"classes": None})
