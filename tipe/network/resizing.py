"""A copy of a graph for pictures of another size."""

import math
from dataclasses import replace

from tipe.errors import ShapeError
from tipe.graph import Graph, Node, Shape, class_counts
from tipe.graph.ends import WINDOWED
from tipe.graph.preparation import Preparation
from tipe.ops import Builder, op_of
from tipe.ops.movement import Slice, Take
from tipe.ops.pooling import Pooling


def resized(graph: Graph, shapes: dict[str, Shape], old: Preparation, new: Preparation) -> Graph:
    ((name, shape),), builder = graph.inputs.items(), Builder()
    try:
        if len(shape) < 3 and new != old:
            raise ShapeError(f"its input is flat, of shape {shape}")
        builder.input(name, (*shape[:-3], *new.laid_out) if len(shape) >= 3 else shape)
        builder.copy_tensors(graph)
        planes: dict[Shape, Shape] = {old.shape[1:]: new.shape[1:]}  # what each height and width has become
        for node in graph.nodes:
            before, after = shapes[node.inputs[0]], builder.shapes[node.inputs[0]]
            if node.op in ("Resize", "Upsample") and len(before) == 3:
                node = refitted_resize(node, before, after, shapes[node.outputs[0]], planes)
            y = builder.node(refitted(node, before, after, planes))
            if len(shapes[y]) == 3 and node.op in WINDOWED:
                planes.setdefault(shapes[y][1:], builder.shapes[y][1:])
        if graph.classes and len(graph.classes) not in class_counts(builder.nodes, builder.shapes, graph.outputs[0]):
            raise ShapeError("the number of its outputs would change")
    except ShapeError as error:
        sizes = f"{old.height}x{old.width}, and cannot take {new.height}x{new.width}"
        raise ShapeError(f"the model is made for {sizes}: {error}") from None
    return builder.finish(graph.outputs, **graph.details | {"preparation": new})


def refitted(node: Node, before: Shape, after: Shape, planes: dict[Shape, Shape]) -> Node:
    """Exporters write sizes into some nodes. This one's first input changes its shape from `before` to `after`."""
    op, changes = op_of(node), dict[str, object]()
    if before == after:
        return node
    if isinstance(op, Pooling) and op.kernel == before[-2:] and not any(op.padding):  # a global pool
        changes["kernel"] = after[-2:]
    elif node.op == "Reshape":
        changes["to"] = reshaped(op.to, before, after, planes)
    elif isinstance(op, Slice) and (side := trimmed_side(op, before, planes)):
        changes["count"] = side
    elif isinstance(op, Slice | Take) and before[op.axis] != after[op.axis]:
        whole = isinstance(op, Slice) and (op.count, abs(op.step)) == (before[op.axis], 1)
        if not whole:
            raise ShapeError(f"layer {node.name!r} picks pixels by their places")
        changes = {"start": 0 if node.attributes["start"] == 0 else after[op.axis] - 1, "count": after[op.axis]}
    return replace(node, attributes={**node.attributes, **changes})


def trimmed_side(op: Slice, before: Shape, planes: dict[Shape, Shape]) -> int | None:
    """A U-Net cuts off the one row or column by which an enlarged picture exceeds an earlier one."""
    if len(before) != 3 or not op.axis or (op.start, op.step, op.count) != (0, 1, before[op.axis] - 1):
        return None
    return {old[op.axis - 1]: new[op.axis - 1] for old, new in planes.items()}.get(op.count)


def refitted_resize(node: Node, before: Shape, after: Shape, result: Shape, planes: dict[Shape, Shape]) -> Node:
    """It enlarges to the size of an earlier picture, if it did so before; or else by the same factor."""
    plane = (
        planes.get(result[1:]) or tuple(round(n * new / m) for m, new, n in zip(before, after, result, strict=True))[1:]
    )
    if node.op == "Resize":
        return replace(node, attributes={**node.attributes, "sizes": (result[0], *plane), "scales": None})
    factors = (result[0] // before[0], *(max(1, n // m) for m, n in zip(after[1:], plane, strict=True)))
    return replace(node, attributes={"factors": factors})


def reshaped(to: Shape, before: Shape, after: Shape, planes: dict[Shape, Shape]) -> Shape:
    """A reshape keeps the pixels' axes, as a shuffle of channels does; or restores them; or merges them."""
    if len(before) >= 3 and to[-2:] == before[-2:]:
        return (*to[:-2], *after[-2:])
    if len(to) == 3 and to[1:] in planes and to[0] * math.prod(planes[to[1:]]) == math.prod(after):
        return (to[0], *planes[to[1:]])
    return (*to[:-1], math.prod(after) // math.prod(to[:-1]))
