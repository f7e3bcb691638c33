"""Builds segmentation models: a U-Net on a classifier, or a new head on a model that already segments."""

import dataclasses

from tipe import nn
from tipe.errors import ShapeError
from tipe.graph import Graph, Node, Shape
from tipe.graph.ends import ending_of
from tipe.network.pooling import stage_ends
from tipe.nn.net import Net
from tipe.nn.symbol import Symbol
from tipe.ops import op_of, shapes_of
from tipe.ops.linear import ConvTranspose
from tipe.ops.resizing import Resize

DECODER_CHANNELS = (16, 16, 32, 64, 128)  # of the decoder's stages, from the full size down
DECODER = "decoder."  # in front of the names of the decoder's layers

# A head is the last convolutions, and any of these ops between them and the logits.
CONVOLUTIONS = ("Conv", "ConvTranspose")
TRAILING_OPS = ("Resize", "Upsample", "Add")
FINAL_ACTIVATIONS = ("Softmax", "LogSoftmax", "Sigmoid")  # which may follow the logits


def with_classes(graph: Graph, class_count: int, seed: int) -> Graph:
    """Return a copy of a segmentation model with a new head for `class_count` classes, which gives logits.

    The last convolutions get new weights, drawn from `seed`. Any sums and resizing that followed them are rebuilt.

    Raises:
        ShapeError: The model's output does not come from convolutions.
    """
    producers = {node.outputs[0]: node for node in graph.nodes}
    shapes = shapes_of(graph)
    net = Net.of(graph)  # a builder that starts as a copy of the graph
    net.random = Net(seed).random

    def rebuild(name: str) -> str:
        """Add to `net` a version of the head's tensor `name` with a channel for each class, and return its name."""
        node = producers.get(name)
        if node is None or node.op not in CONVOLUTIONS + TRAILING_OPS:
            raise ShapeError(
                f"the model has no head to replace: its output does not come from convolutions, but {name!r}"
            )
        if node.op in CONVOLUTIONS:
            return add_class_convolution(net, node, shapes, class_count)

        # `graph.tensors` holds the stored tensors, such as weights, as opposed to activations.
        new_inputs = [rebuild(source) for source in node.inputs if source not in graph.tensors]
        if len(new_inputs) < len(node.inputs):
            return new_inputs[0]  # the node added a stored bias, and the new convolution has one of its own
        op = op_of(node)
        if isinstance(op, Resize):
            op = dataclasses.replace(op, sizes=(class_count, *op.sizes[1:]))  # its sizes start with the channels
        return net.add(op, *new_inputs, name=f"head.{node.op.lower()}")

    logits = rebuild(ending_of(graph, shapes).logits)
    # The new graph keeps the old one's metadata, `details`, except for the class names, which no longer apply.
    return net.finish([logits], **graph.details | {"classes": None})


def add_class_convolution(net: Net, old_node: Node, shapes: dict[str, Shape], class_count: int) -> str:
    """Add to `net` a replacement for the convolution `old_node`, and return its output's name.

    It has the same input and geometry, but is ungrouped, and has new weights and `class_count` output channels.
    """
    name = net.unique("head")
    op = dataclasses.replace(op_of(old_node), groups=1)
    features, old_weight = old_node.inputs[:2]
    channels = shapes[features][0]  # `shapes` has no batch axis
    kernel_size = shapes[old_weight][2:]
    if isinstance(op, ConvTranspose):
        weights = net.transposed_weights(name, (channels, class_count, *kernel_size), op, init="glorot", bias=True)
    else:
        weights = net.weights(name, (class_count, channels, *kernel_size), init="glorot", bias=True)
    return net.add(op, features, *weights, name=name)


def last_convolutions(graph: Graph) -> list[Node]:
    """Return the convolutions that make a segmentation model's logits, which `with_classes` replaces.

    The list is empty for a classifier.
    """
    producers = {node.outputs[0]: node for node in graph.nodes}
    convolutions = []
    pending_tensors = list(graph.outputs[:1])
    while pending_tensors:
        node = producers.get(pending_tensors.pop(0))
        if node is None:
            continue
        if node.op in CONVOLUTIONS:
            convolutions.append(node)
        elif node.op in TRAILING_OPS + FINAL_ACTIVATIONS:
            pending_tensors += node.inputs
    return convolutions


def unet_over(graph: Graph, class_count: int, seed: int) -> Graph:
    """Return a U-Net for `class_count` classes, whose encoder is up to five stages of the classifier `graph`.

    The decoder's weights are drawn from `seed`.

    Raises:
        ShapeError: The classifier has feature maps of fewer than two sizes.
    """
    net = Net.of(graph)  # a builder that starts as a copy of the graph
    net.random = Net(seed).random
    net.prefix = DECODER  # in front of the names of the new layers
    stages = stage_ends(graph, net.shapes)  # the last feature map of each size, the largest first
    if len(stages) < 2:
        raise ShapeError("the model cannot serve as a U-Net's encoder: it does not halve its images")

    # A Symbol is a handle on one of the builder's tensors, to which layers can be applied.
    *skips, features = [Symbol(net, stage) for stage in stages[: len(DECODER_CHANNELS)]]
    input_name, input_shape = next(iter(graph.inputs.items()))
    if skips[0].shape[1:] != input_shape[1:]:
        skips.insert(0, Symbol(net, input_name))  # no stage has the full size, so the image is that skip connection
    for level in reversed(range(len(skips))):
        features = decoder_stage(features, skips[level], DECODER_CHANNELS[level])
    logits = nn.Conv2d(class_count, 1, init="glorot", name="head")(features)
    # The new graph keeps the old one's metadata, `details`, except for the class names, which no longer apply.
    return net.finish([logits.name], **graph.details | {"classes": None})


def decoder_stage(features: Symbol, skip: Symbol, channels: int) -> Symbol:
    """Enlarge `features` to the size of the `skip` connection, join the two, and apply two 3x3 convolution blocks."""
    narrowed = nn.Conv2d(channels, 1, bias=False)(features)
    enlarged = nn.Resize(skip.shape[1:])(narrowed)
    blocks = [[nn.Conv2d(channels, 3, padding=1, bias=False), nn.BatchNorm(), nn.ReLU()] for _ in range(2)]
    return nn.Sequential(blocks)(nn.concat([enlarged, skip]))
