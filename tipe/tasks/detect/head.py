"""Builds a detector from any classifier, by adding a light feature pyramid and a head to its last stages.

Terms:
    neck: The feature pyramid, which merges the later stages of the backbone into one feature map.
    heat map: The head's logit, for each class and cell of that map, that an object's centre lies in the cell.
    sides: The head's logarithms of the distances, in cells, from each cell to its box's four sides.
    tower: The convolution block between the neck and one of those two outputs.
"""

import math
from dataclasses import replace

from tipe.graph import Graph, detection_maps
from tipe.nn.net import Net
from tipe.nn.symbol import Symbol
from tipe.ops.boxes import Boxes
from tipe.tasks.pyramid import (
    NECK_PREFIX,
    add_output_convolution,
    conv_block,
    feature_pyramid,
    input_height,
    pyramid_levels,
)

STRIDE = 8  # input pixels for each cell of the head's maps, unless objects lie too close together for that
NECK_CHANNELS = 64
INITIAL_PROBABILITY = 0.02  # of an object in each cell, for a new head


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
        levels = [Symbol(net, name) for name in pyramid_levels(graph, net.shapes, stride)]
        features = feature_pyramid(levels, NECK_CHANNELS)
        heat_tower = conv_block(NECK_CHANNELS)(features)
        sides_tower = conv_block(NECK_CHANNELS)(features)
        sides = add_output_convolution(sides_tower, 4, "sides", bias=0)
        decoder = Boxes(stride=round(input_height(graph) / features.shape[1]), within_class=True)

    initial_logit = math.log(INITIAL_PROBABILITY / (1 - INITIAL_PROBABILITY))
    heat = add_output_convolution(heat_tower, class_count, "head", bias=initial_logit)
    boxes = net.add(decoder, heat, sides, name="boxes")
    # `details` is the graph's metadata, such as its task. The old class names no longer apply.
    return net.finish([boxes], **graph.details | {"classes": None})


def with_box_limit(graph: Graph, count: int) -> Graph:
    """Return a copy of a detector that gives up to `count` boxes for each input."""
    net = Net.of(graph)
    boxes_node = graph.nodes[-1]  # which decodes the detector's maps into boxes
    decoder = replace(Boxes(**boxes_node.attributes), count=count)
    boxes = net.add(decoder, *boxes_node.inputs, name="boxes")
    return net.finish([boxes], **graph.details)
