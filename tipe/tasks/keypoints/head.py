"""Builds a keypoint model from any classifier: a feature pyramid, a heat map for each point, and its reading.

A heat map has a logit for each cell of the image. With one more logit, 0 for "not visible", their softmax is the
probability of each place. The reading is made of ordinary ops, so every export gives finished points.
"""

import numpy as np

from tipe import nn
from tipe.errors import ShapeError
from tipe.graph import Graph, Node
from tipe.graph.ends import READING
from tipe.graph.preparation import Preparation
from tipe.network import Network, resizing
from tipe.nn.net import Net
from tipe.nn.symbol import Symbol
from tipe.ops import shapes_of
from tipe.tasks.pyramid import NECK_PREFIX, add_output_convolution, feature_pyramid, input_height, pyramid_levels

STRIDE = 4  # input pixels for each cell of a heat map
NECK_CHANNELS = 48
INITIAL_LOGIT = -8  # of every cell of a new head, at which a crop is about as likely to show a point as not
READ_RADIUS = 3  # cells on each side of a heat map's peak, whose weighted middle is the point
LARGEST_EXPONENT = 80  # float32 holds e to the power of 88
OUTPUT = "points"
OUTPUT_COLUMNS = 3  # x, y and score


def gives_points(network: Network) -> bool:
    """Return whether a network states the task `keypoints`, and has a heat map for each row of its output."""
    graph = network.graph
    layer = heat_layer(graph) if graph.task == "keypoints" else None
    if not layer:
        return False
    heat_shape = network.shapes[layer.outputs[0]]
    return len(heat_shape) == 3 and network.output_shape == (heat_shape[0], OUTPUT_COLUMNS)


def heat_layer(graph: Graph) -> Node | None:
    """Return the convolution that makes a keypoint model's heat maps, which is its last."""
    return next((node for node in reversed(graph.nodes) if node.op == "Conv"), None)


def heat_of(graph: Graph) -> str:
    """Return the name of a keypoint model's heat maps."""
    layer = heat_layer(graph)
    if not layer:
        raise ShapeError("the model has no heat maps of keypoints")
    return layer.outputs[0]


def stride_of(graph: Graph, heat_height: int) -> int:
    """Return the input pixels for each cell of a heat map with so many rows."""
    return round(input_height(graph) / heat_height)


def keypoint_model_over(graph: Graph, point_count: int, seed: int, stride: int) -> Graph:
    """Return a model for `point_count` points that is built on `graph`, with new weights drawn from `seed`.

    A classifier loses its head, and gets a pyramid. A keypoint model only gets a new last convolution.
    """
    net = Net.of(graph)
    net.random = Net(seed).random
    old_layer = heat_layer(graph)
    if graph.task == "keypoints" and old_layer:
        features = Symbol(net, old_layer.inputs[0])
    else:
        net.prefix = NECK_PREFIX
        levels = [Symbol(net, name) for name in pyramid_levels(graph, net.shapes, stride)]
        features = feature_pyramid(levels, NECK_CHANNELS)
    heat = add_output_convolution(features, point_count, "head", bias=INITIAL_LOGIT)
    return with_reading(net.finish([heat], **graph.details | {"classes": None}))


def with_reading(heat_graph: Graph) -> Graph:
    """Return a graph that gives heat maps with the layers after it that turn those into points."""
    net = Net.of(heat_graph)
    heat = Symbol(net, heat_graph.outputs[0])
    with net.tracing(), net.inside(READING):
        points = read_points(heat, stride_of(heat_graph, heat.shape[1]))
    net.rename(points.name, OUTPUT)
    return net.finish([OUTPUT], **heat_graph.details)


def read_points(heat: Symbol, stride: int) -> Symbol:
    """Return a row of x, y and score for each of the heat maps, in the input's pixels.

    A point is the weighted middle of the cells around its map's peak. Its score is the probability of those cells.
    """
    count, height, width = heat.shape
    rows = nn.constant(np.arange(height).reshape(1, height, 1))
    columns = nn.constant(np.arange(width).reshape(1, 1, width))

    row_maxima = heat.max(axis=3)
    peak = row_maxima.max(axis=2)
    peak_row = ((row_maxima == peak) * rows).max(axis=2)
    in_peak_row = (heat * within(rows - peak_row, 0)).sum(axis=2)
    peak_column = ((in_peak_row == peak) * columns).max(axis=3)

    odds = (heat - peak).exp()
    near_odds = odds * within(rows - peak_row, READ_RADIUS) * within(columns - peak_column, READ_RADIUS)
    by_column = near_odds.sum(axis=2)
    by_row = near_odds.sum(axis=3)
    near_total = by_row.sum(axis=2)
    x = ((by_column * columns).sum(axis=3) / near_total + 0.5) * stride
    y = ((by_row * rows).sum(axis=2) / near_total + 0.5) * stride
    hidden_odds = (-peak).minimum(LARGEST_EXPONENT).exp()
    score = near_total / (odds.sum(axis=(2, 3)) + hidden_odds)
    return nn.concat([column.reshape(count, 1) for column in (x, y, score)], axis=2)


def within(offset: Symbol, radius: int) -> Symbol:
    """Return 1 where a whole number's magnitude is at most the `radius`, and otherwise 0."""
    return nn.Clip(0, 1)(radius + 1 - abs(offset))


def resized(network: Network, old: Preparation, new: Preparation) -> Graph:
    """Return a copy of a keypoint model's graph for another input size, with its reading made anew for that."""
    graph = network.graph
    heat_graph = Net.of(graph).finish([heat_of(graph)], **graph.details)
    return with_reading(resizing.resized(heat_graph, shapes_of(heat_graph), old, new))
