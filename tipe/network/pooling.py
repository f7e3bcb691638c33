"""A backbone's stages, and a head that sees several of them: small defects and textures live in the earlier ones."""

from dataclasses import replace

import numpy as np

from tipe import nn
from tipe.graph import Graph, Shape, needed_for
from tipe.graph.ends import head_of
from tipe.nn.symbol import Net, Symbol
from tipe.ops import shapes_of
from tipe.ops.arithmetic import Div, Sub
from tipe.ops.movement import Concat
from tipe.support.chunks import ceil_div

KEPT_REDUCTION = 8  # layers are early until the picture's side has been reduced so many times
POOLED = "pooled."  # in front of the names of the layers between the backbone and the head
JOINED = POOLED + "joined"  # and of those among them that come after the pools


def stage_ends(graph: Graph, shapes: dict[str, Shape]) -> list[str]:
    """The last activation of each size that a classifier's convolutions make, from the largest down."""
    last: dict[Shape, str] = {}
    for node in needed_for(graph.nodes, graph.outputs[:1]):
        shape = shapes[node.outputs[0]]
        if len(shape) == 3 and min(shape[1:]) > 1 and (shape[1:] in last or node.op in ("Conv", "MaxPool")):
            last[shape[1:]] = node.outputs[0]
    return [last[plane] for plane in sorted(last, reverse=True)]


def early_tensors(graph: Graph, shapes: dict[str, Shape]) -> list[str]:
    """Those of the first stages, which find edges and textures in any photo, and take longest to train."""
    found: list[str] = []
    height = next((shapes[node.inputs[0]][-2] for node in graph.nodes if node.op == "Conv"), 0)
    for node in graph.nodes:
        if node.op == "Conv" and 1 < shapes[node.outputs[0]][-2] <= ceil_div(height, KEPT_REDUCTION):
            return found
        found += [name for name in node.inputs if name in graph.tensors and graph.tensors[name].role == "parameter"]
    return []


def embedding_of(graph: Graph) -> str:
    """The backbone's own features, which its first head took."""
    return next((node for node in graph.nodes if node.name.startswith(JOINED)), head_of(graph)[0]).inputs[0]


def pool_names(graph: Graph, stages: int, peaks: bool) -> tuple[str, ...]:
    """What a head on the last `stages` takes: the embedding, and each earlier stage's mean and perhaps its peak."""
    kinds = ("mean", "peak") if peaks else ("mean",)
    return (embedding_of(graph), *(f"{POOLED}{kind}{back}" for back in range(2, stages + 1) for kind in kinds))


def with_pools(graph: Graph, stages: int, peaks: bool, standards: tuple[np.ndarray, np.ndarray] | None = None) -> Graph:
    """A copy whose dense head is zero, and takes those pools, less a mean and over a deviation."""
    (head, *tail), net = head_of(graph), Net()
    for name, shape in graph.inputs.items():
        net.input(name, shape)
    body = needed_for(graph.nodes, [embedding_of(graph)])
    net.copy_tensors(
        graph, dict.fromkeys(name for node in body + tail for name in node.inputs if name in graph.tensors)
    )
    for node in body:
        net.node(node)
    ends, parts = stage_ends(graph, shapes_of(graph)), []
    for name in pool_names(graph, stages, peaks)[1:]:
        pool = nn.GlobalAvgPool2d if "mean" in name else nn.GlobalMaxPool2d
        parts.append(nn.Flatten(name=name)(pool(name=f"{name}.pool")(Symbol(net, ends[-int(name[-1])]))).name)
    x = embedding_of(graph)
    if parts:
        x = net.add(Concat(0), x, *parts, name=JOINED)
    for op, part, values in zip((Sub(), Div()), ("mean", "std"), standards or (), strict=False):
        x = net.add(op, x, net.store(f"{JOINED}.{part}", values, "constant"), name=f"{JOINED}.{op.kind.lower()}")
    count = graph.tensors[head.inputs[1]].shape[0]
    weight = net.store(f"{head.name}.weight", np.zeros((count, *net.shapes[x])), "parameter")
    net.node(replace(head, inputs=(x, weight, net.store(f"{head.name}.bias", np.zeros(count), "parameter"))))
    for node in tail:
        net.node(node)
    return net.finish(graph.outputs, **graph.details)


def without_standards(graph: Graph) -> Graph:
    """The same function, in which a head on the last stage alone has taken the mean and the deviation in."""
    if [node.op for node in graph.nodes if node.name.startswith(JOINED)] != ["Sub", "Div"]:
        return graph
    plain, (weight, bias) = with_pools(graph, 1, peaks=False), map(graph.array, head_of(graph)[0].inputs[1:])
    weight = weight / graph.array(f"{JOINED}.std").astype(np.float64)
    for name, values in zip(
        head_of(plain)[0].inputs[1:], (weight, bias - weight @ graph.array(f"{JOINED}.mean")), strict=True
    ):
        plain.array(name)[...] = values
    plain.card = replace(plain.card, familiarity=None)
    return plain
