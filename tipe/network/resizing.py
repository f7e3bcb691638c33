"""Copies a graph so that it takes images of another size.

Convolutions take any size, but exporters write fixed sizes into pools, reshapes, slices and resizes. Those are updated.
"""

import math
from dataclasses import replace

from tipe.errors import ShapeError
from tipe.graph import Graph, Node, Shape, class_counts
from tipe.graph.ends import WINDOWED
from tipe.graph.preparation import Preparation
from tipe.network.building import Blueprint, rebuilt
from tipe.ops import Builder, op_of, shapes_of
from tipe.ops.movement import Slice, Take
from tipe.ops.pooling import Pooling

# For the input and each feature map so far: its (height, width) in the old graph, and what that becomes in the new.
SizeMap = dict[Shape, Shape]


def resized(
    graph: Graph, shapes: dict[str, Shape], old: Preparation, new: Preparation, blueprint: Blueprint | None = None
) -> Graph:
    """Return a copy of `graph`, with the same weights, that takes images of another size.

    Args:
        graph: A graph with one input.
        shapes: The shape of each of its tensors.
        old: The preparation that it has: how an image becomes its input, including the size.
        new: The preparation that the copy is to have.
        blueprint: The code that built it, if that is at hand. It is needed if that code read the images' size.

    Raises:
        ShapeError: If a layer works only at the old size, or the number of class outputs would change.
    """
    (input_shape,) = graph.inputs.values()
    try:
        if len(input_shape) >= 3:
            input_shape = (*input_shape[:-3], *new.laid_out)  # channels, height and width, in the input's order
        elif new != old:
            raise ShapeError(f"its input is flat, of shape {input_shape}")
        if not graph.card.depends_on_size or new.shape == old.shape:
            result = with_refitted_nodes(graph, shapes, input_shape, {old.shape[1:]: new.shape[1:]})
        elif blueprint:
            result = rebuilt(graph, blueprint, input_shape)
        else:
            raise ShapeError(
                "its code computed something from x.shape, which a saved or edited model cannot redo. Build it anew "
                "for that size, and give it these weights with load_state_dict(model.state_dict())"
            )
        counts = class_counts(result.nodes, shapes_of(result), result.outputs[0])
        if graph.classes and len(graph.classes) not in counts:
            raise ShapeError("the number of its outputs would change")
    except ShapeError as error:
        raise ShapeError(
            f"the model is made for {old.height}x{old.width}, and cannot take {new.height}x{new.width}: {error}"
        ) from None
    result.preparation = new
    return result


def with_refitted_nodes(graph: Graph, shapes: dict[str, Shape], input_shape: Shape, new_sizes: SizeMap) -> Graph:
    """Return a copy of `graph` for another `input_shape`, with the sizes in its nodes' attributes updated.

    `new_sizes` has the input's new (height, width) by its old one. Those of the feature maps are added to it.
    """
    builder = Builder()
    builder.input(next(iter(graph.inputs)), input_shape)
    builder.copy_tensors(graph)
    for node in graph.nodes:
        old_input = shapes[node.inputs[0]]
        new_input = builder.shapes[node.inputs[0]]
        old_output = shapes[node.outputs[0]]
        if node.op in ("Resize", "Upsample") and len(old_input) == 3:
            node = refitted_resize(node, old_input, new_input, old_output, new_sizes)
        output = builder.node(refitted(node, old_input, new_input, new_sizes))
        if len(old_output) == 3 and node.op in WINDOWED:
            new_sizes.setdefault(old_output[1:], builder.shapes[output][1:])
    return builder.finish(graph.outputs, **graph.details)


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
        if changes["to"] is None:
            raise ShapeError(
                f"layer {node.name!r} reshapes {old_input} to {op.to}, which leaves open what {new_input} becomes"
            )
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


def new_reshape_target(old_target: Shape, old_input: Shape, new_input: Shape, new_sizes: SizeMap) -> Shape | None:
    """Return the shape that a Reshape to `old_target` must give for `new_input`, or None if that is unclear.

    An axis that changes size may be kept, or be merged with its neighbours. It may be split only to restore the pixels
    of an earlier feature map, whose new (height, width) `new_sizes` gives by its old one.
    """
    keeps_pixel_axes = len(old_input) >= 3 and old_target[-2:] == old_input[-2:]  # as a channel shuffle does
    if keeps_pixel_axes and old_input[:-2] == new_input[:-2]:
        return (*old_target[:-2], *new_input[-2:])
    changed = [axis for axis, size in enumerate(old_input) if size != new_input[axis]]
    homes = [axis_that_holds(old_input, axis, old_target) for axis in changed]
    if None not in homes:
        target = list(old_target)
        for axis, home in zip(changed, homes, strict=True):
            assert home is not None
            target[home] = target[home] // old_input[axis] * new_input[axis]
        return tuple(target)
    for start in range(len(old_target) - 1) if len(changed) == 1 else ():
        plane = old_target[start : start + 2]
        restored = (*old_target[:start], *new_sizes.get(plane, plane), *old_target[start + 2 :])
        if math.prod(restored) == math.prod(new_input):
            return restored
    return None


def axis_that_holds(shape: Shape, axis: int, target: Shape) -> int | None:
    """Return the axis of a reshape's `target` that holds all of one `axis` of its input, or None if that is split."""
    before = math.prod(shape[:axis])
    for home, size in enumerate(target):
        target_before = math.prod(target[:home])
        if before % target_before == 0 and target_before * size % (before * shape[axis]) == 0:
            return home
    return None
