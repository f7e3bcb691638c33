"""Makes edited copies of a graph: with a new head, another final activation, input normalisation or flip averaging.

The *head* is the last dense layer or convolution. The *ending* is the softmax, sigmoid or the like that follows it.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from tipe.errors import ArgumentError, ShapeError, suggest
from tipe.graph import Graph, Node, nodes_needed_for
from tipe.graph.ends import ending_of, head_of, only_input, rescaling_nodes
from tipe.network.building import traced
from tipe.nn.layer import Block
from tipe.nn.layers import Normalize
from tipe.nn.net import Net
from tipe.nn.symbol import Symbol
from tipe.ops import OPS, Builder, Op, op_of, shapes_of
from tipe.ops.activation import Activation
from tipe.ops.arithmetic import Add, Mul
from tipe.ops.movement import Mean, Reshape, Slice


def replace_head(graph: Graph, classes: int, seed: int) -> Graph:
    """Return a copy of `graph` with a new head of `classes` outputs, whose random weights are drawn from `seed`.

    The head is the last dense layer or convolution. Any final softmax or sigmoid is kept. The class names are dropped.
    """
    net = net_without_head(graph, seed)
    old_head, *after_head = head_of(graph)
    old_weight_shape = shapes_of(graph)[old_head.inputs[1]]  # a layer's inputs are its data, weight and bias
    name = net.unique("head")
    weights = net.weights(name, (classes, *old_weight_shape[1:]), "glorot", bias=True)
    x = net.node(dataclasses.replace(old_head, name=name, inputs=(old_head.inputs[0], *weights), outputs=(name,)))
    if len(net.shapes[x]) == 3:  # a convolutional head, as in SqueezeNet, averages over the image
        x = net.add(Mean((1, 2)), x, name=f"{name}.pool")
    if net.shapes[x] != (classes,):
        x = net.add(Reshape((classes,)), x, name=f"{name}.flatten")
    for node in ending_nodes(after_head):
        op = op_of(node)
        if not isinstance(op, Activation):
            op = OPS[node.op]()  # a softmax gets its default axis, since the logits are a vector
        x = net.add(op, x, name=node.name)
    return net.finish([x], **graph.details | {"classes": None})


def net_without_head(graph: Graph, seed: int) -> Net:
    """Return a builder that holds a copy of all that comes before a graph's head. New weights are drawn from `seed`."""
    if len(graph.outputs) > 1:
        raise ShapeError(f"only a model with one output can be given a new head, but this has {graph.outputs}")
    head = head_of(graph)
    dropped = {node.name for node in head}
    backbone = nodes_needed_for([node for node in graph.nodes if node.name not in dropped], head[0].inputs[:1])

    net = Net(seed)
    for name, shape in graph.inputs.items():
        net.input(name, shape)
    backbone_tensors = [name for node in backbone for name in node.inputs if name in graph.tensors]
    net.copy_tensors(graph, dict.fromkeys(backbone_tensors))
    for node in backbone:
        net.node(node)
    return net


def with_head_of_layers(graph: Graph, layers: Block, seed: int) -> Graph:
    """Return a copy of `graph` with a user's layers, named "head.NAME", in place of its head and all after that."""
    net = net_without_head(graph, seed)
    with net.inside("head"):
        outputs = traced(layers, [Symbol(net, head_of(graph)[0].inputs[0])])
    card = graph.card.without_fit()
    card = dataclasses.replace(card, depends_on_size=card.depends_on_size or net.image_size_was_read)
    return net.finish(outputs, **graph.details | {"classes": None, "task": None, "card": card})


def output_of_layer(graph: Graph, layer: object) -> str:
    """Return the name of the tensor that a layer gives. A group of layers, such as "stage1", gives that of its last."""
    for node in reversed(graph.nodes):
        if node.name == layer or node.name.startswith(f"{layer}."):
            return node.outputs[0]
    raise ArgumentError(f"there is no layer named {layer!r}; {suggest(layer, [node.name for node in graph.nodes])}")


def ending_nodes(after_head: list[Node]) -> list[Node]:
    """Return the nodes after an old head that a new head should keep, in their order.

    Those are any softmax or log-softmax, and the elementwise activations at the very end, such as a sigmoid.
    """
    kept = []
    is_at_end = True  # only activations and reshapes lie between this node and the output
    for node in reversed(after_head):
        is_activation = isinstance(op_of(node), Activation)
        if node.op in ("Softmax", "LogSoftmax") or (is_activation and is_at_end):
            kept.append(node)
        if not is_activation and node.op != "Reshape":
            is_at_end = False
    return kept[::-1]


def copy_shared_class_weights(old: Graph, new: Graph, old_head: Node, new_head: Node) -> None:
    """Copy the old head's weights and bias into the new head, in place, for each class name that both graphs have.

    A class that only `new` has starts from the mean of the copied ones. Nothing changes if the graphs share no
    class, or if the two heads' shapes do not match.
    A head is a graph's last layer with weights. Its node's inputs are the data, the weight and any bias.
    """
    old_index_by_name = {name: index for index, name in enumerate(old.classes or ())}
    new_rows = []
    old_rows = []
    for index, name in enumerate(new.classes or ()):
        if name in old_index_by_name:
            new_rows.append(index)
            old_rows.append(old_index_by_name[name])
    class_axis = 1 if old_head.op == "ConvTranspose" else 0  # its weight is (inputs, outputs, ...)
    old_weight = old.array(old_head.inputs[1]).swapaxes(0, class_axis)
    new_weight = new.array(new_head.inputs[1]).swapaxes(0, class_axis)
    if not new_rows or old_weight.shape != (len(old_index_by_name), *new_weight.shape[1:]):
        return
    old_bias = total_bias(old, old_head, len(old_index_by_name))
    new_bias = new.array(new_head.inputs[2])
    for new_values, old_values in [(new_weight, old_weight), (new_bias, old_bias)]:
        new_values[...] = old_values[old_rows].mean(axis=0)
        new_values[new_rows] = old_values[old_rows]


def total_bias(graph: Graph, layer: Node, output_count: int) -> np.ndarray:
    """Return a layer's bias plus any stored tensor that is added to its output, or zeros if it has neither.

    Exporters often write the bias as a separate Add node.
    """
    names = list(layer.inputs[2:])  # the bias, if there is one, follows the data and the weight
    for node in graph.nodes:
        if node.op == "Add" and layer.outputs[0] in node.inputs:
            names += [name for name in node.inputs if name in graph.tensors]
    return sum((graph.array(name).ravel() for name in names), np.zeros(output_count))


def builder_at_logits(graph: Graph) -> tuple[Builder, str]:
    """Return a builder that holds a copy of `graph`, and the name of its logits, to which layers can be appended.

    The logits are the first output before any softmax or sigmoid, in that output's shape.
    `finish_with_output` ends the edit.
    """
    builder = Builder.of(graph)
    logits = ending_of(graph, builder.shapes).logits
    output_shape = builder.shapes[graph.outputs[0]]
    if builder.shapes[logits] != output_shape:
        logits = builder.add(Reshape(output_shape), logits, name="logits")
    return builder, logits


def finish_with_output(builder: Builder, output: str, graph: Graph) -> Graph:
    """Return the builder's graph, with `output` as its first output, and the other outputs and metadata of `graph`."""
    return builder.finish([output, *graph.outputs[1:]], **graph.details)


def with_ending(graph: Graph, op: Op | None) -> Graph:
    """Return a copy of `graph` that ends in `op` in place of any softmax or sigmoid. With None, it ends in logits."""
    builder, output = builder_at_logits(graph)
    if op:
        output = builder.add(op, output, name=op.kind.lower())
    return finish_with_output(builder, output, graph)


def normalized(graph: Graph, mean: float | Sequence[float], std: float | Sequence[float], layout: str) -> Graph:
    """Return a copy of `graph` that first computes (input - mean) / std, in a Normalize layer.

    `mean` and `std` are numbers, or have one for each channel. `layout`, "NCHW" or "NHWC", says where the channels are.
    """
    input_name, shape = only_input(graph)
    net = Net()
    image = Symbol(net, net.input(input_name, shape))  # calling a layer on a Symbol adds that layer to `net`
    used_names = [*graph.tensors, *(node.name for node in graph.nodes), *(node.outputs[0] for node in graph.nodes)]
    layer_name = "normalize"  # lengthened until no existing name starts with it
    while any(name.startswith(layer_name) for name in used_names):
        layer_name += "_"
    channel_axis = -1 if layout == "NHWC" else -min(3, len(shape))  # the C of CHW, or axis 0 if there are fewer axes
    normalized_name = Normalize(mean, std, axis=channel_axis, name=layer_name)(image).name
    net.copy_tensors(graph)
    for node in graph.nodes:
        inputs = tuple(normalized_name if name == input_name else name for name in node.inputs)
        net.node(dataclasses.replace(node, inputs=inputs))
    return net.finish(graph.outputs, **graph.details)


def flip_averaged(graph: Graph, layout: str) -> Graph:
    """Return a copy of `graph` whose logits are the mean of those for an image and for its left-right mirror image.

    This is test-time augmentation inside the graph. Both passes share the weights. What follows the logits runs once:
    a softmax, or the nodes that scale a regression's outputs to the user's units.
    `layout`, "NCHW" or "NHWC", says which axis is the width.
    """
    image, shape = only_input(graph)
    shapes = shapes_of(graph)
    output_shapes = [shapes[name] for name in graph.outputs]
    # One axis holds all the values, as in (10,) or (10, 1, 1). Shapes leave out the batch axis.
    gives_one_vector = len(output_shapes) == 1 and math.prod(output_shapes[0]) in output_shapes[0]
    if len(shape) != 3 or not gives_one_vector:
        raise ShapeError(
            f"averaging over flips needs a classifier of images, but this takes {shape} and gives {output_shapes}"
        )
    unit_scaling = [node for node in graph.nodes if node.name in rescaling_nodes(graph)]
    logits = unit_scaling[0].inputs[0] if unit_scaling else ending_of(graph, shapes).logits
    body = nodes_needed_for(graph.nodes, [logits])
    net = Net()
    net.input(image, shape)
    net.copy_tensors(graph)

    plain_names = {image: image}
    copy_nodes(net, body, plain_names)
    width_axis = 1 if layout == "NHWC" else 2
    width = shape[width_axis]
    # The slice starts at the last column, and takes `width` columns in steps of -1.
    mirrored_names = {image: net.add(Slice(width_axis, width - 1, width, -1), image, name="flip")}
    copy_nodes(net, body, mirrored_names, prefix="flip.")

    total = net.add(Add(), plain_names[logits], mirrored_names[logits], name="flip.sum")
    plain_names[logits] = net.add(Mul(), total, net.store("flip.half", 0.5, "constant"), name="flip.mean")
    after_logits = [node for node in graph.nodes if node.outputs[0] not in mirrored_names]
    copy_nodes(net, after_logits, plain_names)
    return net.finish([plain_names[graph.outputs[0]]], **graph.details)


def copy_nodes(net: Net, nodes: list[Node], new_names: dict[str, str], prefix: str = "") -> None:
    """Add a copy of each of the `nodes` to `net`, with `prefix` in front of its name.

    `new_names` maps the original tensors' names to the copies'. Inputs are looked up in it, and outputs are added.
    """
    for node in nodes:
        inputs = [new_names.get(name, name) for name in node.inputs]
        new_names[node.outputs[0]] = net.add(op_of(node), *inputs, name=prefix + node.name)
