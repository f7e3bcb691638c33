"""Builds a detector from any classifier, by adding a light feature pyramid and a head to its last stages.

Terms:
    neck: The feature pyramid, which merges the later stages of the backbone into one feature map.
    heat map: The head's logit, for each class and cell of that map, that an object's centre lies in the cell.
    sides: The head's logarithms of the distances, in cells, from each cell to its box's four sides.
    tower: The convolution block between the neck and one of those two outputs.
"""

import math
from dataclasses import replace

from tipe import nn
from tipe.errors import ShapeError
from tipe.graph import Graph, Node, Shape, detection_maps, nodes_needed_for
from tipe.network.pooling import stage_ends
from tipe.nn.net import Net
from tipe.nn.symbol import Symbol
from tipe.ops.boxes import Boxes

STRIDE = 8  # input pixels for each cell of the head's maps, unless objects lie too close together for that
NECK_CHANNELS = 64
NECK_PREFIX = "neck."  # in front of the names of the pyramid's layers
COARSEST_STRIDE = 32  # of the pyramid's levels
INITIAL_PROBABILITY = 0.02  # of an object in each cell, for a new head
INITIAL_WEIGHT_SCALE = 0.1  # of a new head's last convolutions, so that their outputs start near their biases


def conv_block(channels: int, kernel: int = 3, stride: int = 1) -> nn.Layer:
    """Return a padded convolution with `channels` outputs, followed by BatchNorm and ReLU."""
    return nn.Sequential(nn.Conv2d(channels, kernel, stride, kernel // 2, bias=False), nn.BatchNorm(), nn.ReLU())


# The backbone of a run without pretrained weights. Each row halves the image.
BACKBONE = (
    conv_block(16, stride=2),
    [conv_block(24, stride=2), conv_block(24)],
    [conv_block(48, stride=2), conv_block(48)],
    [conv_block(64, stride=2), conv_block(64)],
    [conv_block(96, stride=2), conv_block(96)],
)


def input_height(graph: Graph) -> int:
    """Return the height in pixels of the graph's first input."""
    _, height, _ = next(iter(graph.inputs.values()))
    return height


def pyramid_levels(graph: Graph, shapes: dict[str, Shape], stride: int) -> list[str]:
    """Return the names of the backbone's feature maps that feed the feature pyramid, the largest first.

    A stage is a run of layers whose feature maps have one size. One map is taken from each stage
    from about that `stride` to COARSEST_STRIDE, or else from the last stage. It is the stage's last map, unless the
    stage has residual sums: then it is the last sum, or the ReLU on it, which has fewer channels than the maps after
    it.

    Raises:
        ShapeError: The model has no convolutions.
    """
    stages = stage_ends(graph, shapes)
    if not stages:
        raise ShapeError("the model cannot serve as a detector's backbone: it has no convolutions")

    last_sum_of_size = {}
    relu_after = {}
    for node in nodes_needed_for(graph.nodes, graph.outputs[:1]):
        output = node.outputs[0]
        if is_residual_sum(node, graph, shapes):
            last_sum_of_size[shapes[output][1:]] = output
        if node.op == "Relu":
            relu_after[node.inputs[0]] = output

    levels = []
    for stage in stages:
        level = last_sum_of_size.get(shapes[stage][1:], stage)
        levels.append(relu_after.get(level, level))
    # The ratio is a level's stride, which rounding of the sides can put a little under `stride`.
    coarse_levels = [level for level in levels if input_height(graph) / shapes[level][1] > 0.75 * stride]
    return coarse_levels[: (COARSEST_STRIDE // stride).bit_length()] or levels[-1:]


def is_residual_sum(node: Node, graph: Graph, shapes: dict[str, Shape]) -> bool:
    """Return True for a node that adds two feature maps, as opposed to adding a stored bias or adding vectors."""
    return node.op == "Add" and graph.tensors.keys().isdisjoint(node.inputs) and len(shapes[node.outputs[0]]) == 3


def detector_over(graph: Graph, class_count: int, seed: int, stride: int = STRIDE) -> Graph:
    """Return a detector for `class_count` classes that is built on `graph`, with new weights drawn from `seed`.

    A classifier loses its head, and gets a pyramid and a detection head. A graph that is already a detector only gets
    a new last convolution for its heat map.

    The head makes two maps. The heat map has a logit for each class and cell, that an object's centre lies there.
    "sides" has the logarithms of each cell's distances to its box's four sides. A tower is the convolution block before
    either, and the last node decodes both into boxes.
    """
    net = Net.of(graph)  # a builder that starts as a copy of the graph
    net.random = Net(seed).random
    old_maps = detection_maps(graph.nodes, graph.outputs[0])  # the two maps' names, if it is a detector already
    if old_maps:
        old_heat, sides = old_maps
        old_convolution = next(node for node in graph.nodes if node.outputs == (old_heat,))
        heat_tower = Symbol(net, old_convolution.inputs[0])
        decoder = replace(Boxes(**graph.nodes[-1].attributes), within_class=True)
    else:
        net.prefix = NECK_PREFIX  # starts the new layers' names; the neck is what lies between backbone and head
        features = feature_pyramid([Symbol(net, name) for name in pyramid_levels(graph, net.shapes, stride)])
        heat_tower = conv_block(NECK_CHANNELS)(features)
        sides_tower = conv_block(NECK_CHANNELS)(features)
        sides = add_output_convolution(sides_tower, 4, "sides", bias=0)
        decoder = Boxes(stride=round(input_height(graph) / features.shape[1]), within_class=True)

    initial_logit = math.log(INITIAL_PROBABILITY / (1 - INITIAL_PROBABILITY))
    heat = add_output_convolution(heat_tower, class_count, "head", bias=initial_logit)
    boxes = net.add(decoder, heat, sides, name="boxes")
    # `details` is the graph's metadata, such as its task. The old class names no longer apply.
    return net.finish([boxes], **graph.details | {"classes": None})


def feature_pyramid(levels: list[Symbol]) -> Symbol:
    """Merge feature maps, given largest first, into one of the largest size, top-down as an FPN does."""
    *finer_levels, coarsest = levels
    merged = conv_block(NECK_CHANNELS)(lateral(coarsest))
    for level in reversed(finer_levels):
        merged = conv_block(NECK_CHANNELS)(lateral(level) + upsampled(merged, level.shape[1:]))
    return merged


def lateral(level: Symbol) -> Symbol:
    """Return one of the backbone's feature maps with the neck's number of channels.

    It is normalised first, since a few of a backbone's channels can be a hundred times as large as the rest.
    """
    return nn.Sequential(nn.BatchNorm(), conv_block(NECK_CHANNELS, kernel=1))(level)


def upsampled(features: Symbol, size: Shape) -> Symbol:
    """Return a feature map enlarged to `size`, a height and a width: by Upsample if that is double, else by Resize."""
    _, height, width = features.shape
    if size == (2 * height, 2 * width):
        return nn.Upsample(2)(features)
    return nn.Resize(size)(features)


def add_output_convolution(tower: Symbol, channels: int, name: str, bias: float) -> str:
    """Add a 1x1 convolution whose outputs start near `bias` on top of `tower`, and return its output's name.

    `tower` is the feature map that it takes. Its weights are scaled down, so that the bias dominates at first.
    """
    output = nn.Conv2d(channels, 1, init="glorot", name=name)(tower).name
    tower.net.arrays[f"{output}.bias"][:] = bias
    tower.net.arrays[f"{output}.weight"] *= INITIAL_WEIGHT_SCALE
    return output


def with_box_limit(graph: Graph, count: int) -> Graph:
    """Return a copy of a detector that gives up to `count` boxes for each input."""
    net = Net.of(graph)
    boxes_node = graph.nodes[-1]  # which decodes the detector's maps into boxes
    decoder = replace(Boxes(**boxes_node.attributes), count=count)
    boxes = net.add(decoder, *boxes_node.inputs, name="boxes")
    return net.finish([boxes], **graph.details)
