"""Finds a backbone's stages, and builds a classifier head on the pooled features of several of them.

A *stage* is a run of layers whose feature maps have one height and width. The usual head sees only the *embedding*,
which is the pooled last stage. But small defects and textures show in the earlier stages.
"""

from dataclasses import replace

import numpy as np

from tipe import nn
from tipe.graph import Graph, Shape, nodes_needed_for
from tipe.graph.ends import head_of
from tipe.nn.net import Net
from tipe.nn.symbol import Symbol
from tipe.ops import shapes_of
from tipe.ops.arithmetic import Div, Sub
from tipe.ops.movement import Concat
from tipe.support.chunks import ceil_div

EARLY_STRIDE = 8  # layers count as early until the image's side has been reduced by this factor
POOLED = "pooled."  # starts the name of every layer between the backbone and the head
JOINED = POOLED + "joined"  # starts the names of those layers that come after the pools


def stage_ends(graph: Graph, shapes: dict[str, Shape]) -> list[str]:
    """Return the name of the last feature map of each stage, from the largest stage to the smallest.

    A stage starts where a convolution or a max pool gives a new height and width, both above 1.
    `shapes` has every tensor's shape by its name, without the batch axis, so a feature map's is (C, H, W).
    """
    last_by_size: dict[Shape, str] = {}
    for node in nodes_needed_for(graph.nodes, graph.outputs[:1]):
        shape = shapes[node.outputs[0]]
        size = shape[1:]
        is_feature_map = len(shape) == 3 and min(size) > 1
        if is_feature_map and (size in last_by_size or node.op in ("Conv", "MaxPool")):
            last_by_size[size] = node.outputs[0]
    return [last_by_size[size] for size in sorted(last_by_size, reverse=True)]


def early_tensors(graph: Graph, shapes: dict[str, Shape]) -> list[str]:
    """Return the names of the parameters before the first convolution whose output is at stride 8 or more.

    These layers are worth freezing: they find edges and textures in any image, and take longest to train.
    The list is empty if no convolution reaches that stride with more than one row of pixels left.
    """
    input_height = next((shapes[node.inputs[0]][-2] for node in graph.nodes if node.op == "Conv"), 0)
    reduced_height = ceil_div(input_height, EARLY_STRIDE)
    parameters: list[str] = []
    for node in graph.nodes:
        if node.op == "Conv" and 1 < shapes[node.outputs[0]][-2] <= reduced_height:
            return parameters
        for name in node.inputs:
            if name in graph.tensors and graph.tensors[name].role == "parameter":
                parameters.append(name)
    return []


def embedding_of(graph: Graph) -> str:
    """Return the name of the backbone's final features: what the head took before `with_pools` added any layers.

    The head is the last dense layer or convolution. `with_pools` may put layers before it that join the features to
    those of earlier stages and standardise them. Their names start with JOINED, and the first reads the features.
    """
    head = head_of(graph)[0]
    first_reader = next((node for node in graph.nodes if node.name.startswith(JOINED)), head)
    return first_reader.inputs[0]


def pool_names(graph: Graph, stages: int, peaks: bool) -> tuple[str, ...]:
    """Return the names of the feature vectors that a head on the last `stages` stages takes.

    A stage is a run of layers whose feature maps have one size, and the embedding is the last stage's pooled output.
    The embedding comes first. Each earlier stage adds its average pool, and with `peaks` its max pool too.
    The number in a name counts stages from the end: "pooled.mean2" is the average of the second last.
    """
    pool_types = ("mean", "peak") if peaks else ("mean",)
    names = [embedding_of(graph)]
    for stage_from_end in range(2, stages + 1):
        names += [f"{POOLED}{pool_type}{stage_from_end}" for pool_type in pool_types]
    return tuple(names)


def with_pools(graph: Graph, stages: int, peaks: bool, standards: tuple[np.ndarray, np.ndarray] | None = None) -> Graph:
    """Return a copy of a classifier with a new dense head, all zeros, on the pooled features of several stages.

    A stage is a run of layers whose feature maps have one size. The usual head sees only the embedding, which is the
    pooled last stage, but small defects and textures show in earlier ones.

    Args:
        graph: A classifier with a dense head.
        stages: How many stages the head sees, counted from the last. 1 is the embedding alone.
        peaks: Whether the earlier stages are max-pooled as well as averaged.
        standards: A mean and a deviation for each joined feature, by which the head's input is standardised.
    """
    head, *after_head = head_of(graph)
    features = embedding_of(graph)
    backbone = nodes_needed_for(graph.nodes, [features])
    net = Net()
    for name, shape in graph.inputs.items():
        net.input(name, shape)
    kept_tensors = [name for node in backbone + after_head for name in node.inputs if name in graph.tensors]
    net.copy_tensors(graph, dict.fromkeys(kept_tensors))
    for node in backbone:
        net.node(node)

    # The first of the names is the embedding's, which needs no new pool.
    pools = add_pools(net, stage_ends(graph, shapes_of(graph)), pool_names(graph, stages, peaks)[1:])
    if pools:
        features = net.add(Concat(0), features, *pools, name=JOINED)
    if standards:
        mean, deviation = standards
        features = net.add(Sub(), features, net.store(f"{JOINED}.mean", mean, "constant"), name=f"{JOINED}.sub")
        features = net.add(Div(), features, net.store(f"{JOINED}.std", deviation, "constant"), name=f"{JOINED}.div")

    output_count = graph.tensors[head.inputs[1]].shape[0]  # the weight, of (outputs, features)
    weight = net.store(f"{head.name}.weight", np.zeros((output_count, *net.shapes[features])), "parameter")
    bias = net.store(f"{head.name}.bias", np.zeros(output_count), "parameter")
    net.node(replace(head, inputs=(features, weight, bias)))
    for node in after_head:
        net.node(node)
    return net.finish(graph.outputs, **graph.details)


def add_pools(net: Net, stage_outputs: list[str], names: tuple[str, ...]) -> list[str]:
    """Add a global pool and a Flatten to `net` for each name such as "pooled.mean2", and return their outputs.

    A name says which type of pool it is, and its last digit picks one of the `stage_outputs`, counting from the end.
    Those are the names of the backbone's last feature map of each size, from the largest to the smallest.
    """
    outputs = []
    for name in names:
        pool_class = nn.GlobalAvgPool2d if "mean" in name else nn.GlobalMaxPool2d
        stage_from_end = int(name[-1])
        pooled = pool_class(name=f"{name}.pool")(Symbol(net, stage_outputs[-stage_from_end]))
        outputs.append(nn.Flatten(name=name)(pooled).name)
    return outputs


def without_standards(graph: Graph) -> Graph:
    """Return a graph with the same outputs, in which the standardisation before the head is folded into the head.

    The layers that `with_pools` adds right before a dense head have names that start with JOINED. The graph is changed
    only if those are just a Sub of the mean and a Div by the deviation, with no Concat of earlier stages' features.

    The copy loses `card.familiarity`, its detector of unfamiliar images, which was fitted to the standardised features.
    """
    ops_before_head = [node.op for node in graph.nodes if node.name.startswith(JOINED)]
    if ops_before_head != ["Sub", "Div"]:
        return graph
    folded = with_pools(graph, 1, peaks=False)  # the same backbone, with a plain head of zeros
    weight, bias = map(graph.array, head_of(graph)[0].inputs[1:])  # a dense layer's inputs: data, weight, bias
    weight = weight / graph.array(f"{JOINED}.std").astype(np.float64)
    weight_name, bias_name = head_of(folded)[0].inputs[1:]
    folded.array(weight_name)[...] = weight
    folded.array(bias_name)[...] = bias - weight @ graph.array(f"{JOINED}.mean")
    folded.card = replace(folded.card, familiarity=None)
    return folded
