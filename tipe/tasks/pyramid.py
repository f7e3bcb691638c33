"""A light feature pyramid, or *neck*, which merges the later stages of any classifier into one feature map."""

from tipe import nn
from tipe.errors import ShapeError
from tipe.graph import Graph, Node, Shape, nodes_needed_for
from tipe.network.pooling import stage_ends
from tipe.nn.symbol import Symbol

NECK_PREFIX = "neck."  # in front of the names of the pyramid's layers
COARSEST_STRIDE = 32  # of the pyramid's levels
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
        raise ShapeError("the model cannot serve as a backbone: it has no convolutions")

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


def feature_pyramid(levels: list[Symbol], channels: int) -> Symbol:
    """Merge feature maps, given largest first, into one of the largest size, top-down as an FPN does."""
    *finer_levels, coarsest = levels
    merged = conv_block(channels)(lateral(coarsest, channels))
    for level in reversed(finer_levels):
        merged = conv_block(channels)(lateral(level, channels) + upsampled(merged, level.shape[1:]))
    return merged


def lateral(level: Symbol, channels: int) -> Symbol:
    """Return one of the backbone's feature maps with the neck's number of channels.

    It is normalised first, since a few of a backbone's channels can be a hundred times as large as the rest.
    """
    return nn.Sequential(nn.BatchNorm(), conv_block(channels, kernel=1))(level)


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
