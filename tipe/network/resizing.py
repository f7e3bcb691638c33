"""Copies a graph so that it takes images of another size.

Convolutions take any size, but exporters write fixed sizes into pools, reshapes, slices and resizes. Those are updated.
"""

import math
from dataclasses import replace

from tipe.errors import ShapeError
from tipe.graph import Graph, Node, Shape, class_counts
from tipe.graph.ends import WINDOWED
from tipe.graph.preparation import Preparation
from tipe.ops import Builder, op_of
from tipe.ops.movement import Slice, Take
from tipe.ops.pooling import Pooling

# For the input and each feature map so far: its (height, width) in the old graph, and what that becomes in the new.
SizeMap = dict[Shape, Shape]


def resized(graph: Graph, shapes: dict[str, Shape], old: Preparation, new: Preparation) -> Graph:
    """Return a copy of `graph`, with the same weights, that takes images of another size.

    Args:
        graph: A graph with one input.
        shapes: The shape of each of its tensors.
        old: The preparation that it has: how an image becomes its input, including the size.
        new: The preparation that the copy is to have.

    Raises:
        ShapeError: If a layer works only at the old size, or the number of class outputs would change.
    """
    ((input_name, input_shape),) = graph.inputs.items()
    builder = Builder()
    try:
        if len(input_shape) >= 3:
            input_shape = (*input_shape[:-3], *new.laid_out)  # channels, height and width, in the input's order
        elif new != old:
            raise ShapeError(f"its input is flat, of shape {input_shape}")
        builder.input(input_name, input_shape)
        builder.copy_tensors(graph)
        # The new (height, width) of the input and of each feature map so far, by its old one.
        new_sizes: SizeMap = {old.shape[1:]: new.shape[1:]}
        for node in graph.nodes:
            old_input = shapes[node.inputs[0]]
            new_input = builder.shapes[node.inputs[0]]
            old_output = shapes[node.outputs[0]]
            if node.op in ("Resize", "Upsample") and len(old_input) == 3:
                node = refitted_resize(node, old_input, new_input, old_output, new_sizes)
            output = builder.node(refitted(node, old_input, new_input, new_sizes))
            if len(old_output) == 3 and node.op in WINDOWED:
                new_sizes.setdefault(old_output[1:], builder.shapes[output][1:])
        if graph.classes and len(graph.classes) not in class_counts(builder.nodes, builder.shapes, graph.outputs[0]):
            raise ShapeError("the number of its outputs would change")
    except ShapeError as error:
        raise ShapeError(
            f"the model is made for {old.height}x{old.width}, and cannot take {new.height}x{new.width}: {error}"
        ) from None
    return builder.finish(graph.outputs, **graph.details | {"preparation": new})


def refitted(node: Node, old_input: Shape, new_input: Shape, new_sizes: SizeMap) -> Node:
    """Return `node` with the sizes in its attributes updated, as its first input's shape changes to `new_input`.

    This covers a global pool, a reshape, a U-Net's crop, and a slice of a whole axis, such as a flip.
    Shapes leave out the batch axis. `new_sizes` maps each earlier feature map's old (height, width) to its new one.

    Raises:
        ShapeError: If the node picks some of the pixels along an axis whose length changes.
    """
    if old_input == new_input:
        return node
    op = op_of(node)
    cropped_length = unet_crop_length(op, old_input, new_sizes) if isinstance(op, Slice) else None
    changes: dict[str, object] = {}
    if isinstance(op, Pooling) and op.kernel == old_input[-2:] and not any(op.padding):  # a global pool
        changes["kernel"] = new_input[-2:]
    elif node.op == "Reshape":
        changes["to"] = new_reshape_target(op.to, old_input, new_input, new_sizes)
    elif cropped_length:
        changes["count"] = cropped_length
    elif isinstance(op, Slice | Take) and old_input[op.axis] != new_input[op.axis]:
        takes_whole_axis = isinstance(op, Slice) and op.count == old_input[op.axis] and abs(op.step) == 1
        if not takes_whole_axis:
            raise ShapeError(f"layer {node.name!r} picks pixels by their places")
        # A slice of a whole axis starts at 0, or at the last element if it is a flip.
        changes["start"] = 0 if node.attributes["start"] == 0 else new_input[op.axis] - 1
        changes["count"] = new_input[op.axis]
    return replace(node, attributes={**node.attributes, **changes})


def unet_crop_length(op: Slice, old_input: Shape, new_sizes: SizeMap) -> int | None:
    """Return how many rows or columns a U-Net's crop must keep at the new image size, or None for any other slice.

    A U-Net cuts off the one row or column by which an upsampled feature map exceeds an earlier one. So the new length
    is that earlier map's, which `new_sizes` gives by its old (height, width).
    """
    if len(old_input) != 3 or op.axis == 0:  # the shape is (C, H, W), so axis 0 holds the channels
        return None
    drops_last_line = op.start == 0 and op.step == 1 and op.count == old_input[op.axis] - 1
    if not drops_last_line:
        return None
    side = op.axis - 1  # 0 for the height, and 1 for the width
    new_lengths = {old_size[side]: new_size[side] for old_size, new_size in new_sizes.items()}
    return new_lengths.get(op.count)


def refitted_resize(node: Node, old_input: Shape, new_input: Shape, old_output: Shape, new_sizes: SizeMap) -> Node:
    """Return a Resize or Upsample node that is updated for the CHW shape `new_input`.

    If it enlarged to the (height, width) of an earlier feature map, it enlarges to that map's entry in `new_sizes`.
    Otherwise it keeps its scale factors. `old_input` and `old_output` are its CHW shapes at the old image size.
    A Resize states the shape of its output, and an Upsample a whole factor for each axis.
    """
    output_size = new_sizes.get(old_output[1:])
    if not output_size:
        output_size = tuple(round(old_output[axis] * new_input[axis] / old_input[axis]) for axis in (1, 2))
    if node.op == "Resize":
        return replace(node, attributes={**node.attributes, "sizes": (old_output[0], *output_size), "scales": None})
    height, width = output_size
    factors = (old_output[0] // old_input[0], max(1, height // new_input[1]), max(1, width // new_input[2]))
    return replace(node, attributes={"factors": factors})


def new_reshape_target(old_target: Shape, old_input: Shape, new_input: Shape, new_sizes: SizeMap) -> Shape:
    """Return the shape that a Reshape to `old_target` must give once its input's shape is `new_input`.

    `new_sizes` maps the old (height, width) of each earlier feature map to its new one.
    """
    keeps_pixel_axes = len(old_input) >= 3 and old_target[-2:] == old_input[-2:]  # as a channel shuffle does
    if keeps_pixel_axes:
        return (*old_target[:-2], *new_input[-2:])
    if len(old_target) == 3 and old_target[1:] in new_sizes:  # it may restore the axes of an earlier feature map
        restored = (old_target[0], *new_sizes[old_target[1:]])
        if math.prod(restored) == math.prod(new_input):
            return restored
    # Otherwise assume that the Reshape flattens the pixels into its last axis, so that only that axis changes.
    return (*old_target[:-1], math.prod(new_input) // math.prod(old_target[:-1]))
