"""Copies of a graph with the last layers that a task needs."""

import numpy as np

from tipe.graph import Graph, Shape
from tipe.graph.ends import ending_of
from tipe.ops import Builder
from tipe.ops.activation import Sigmoid
from tipe.ops.arithmetic import Add, Mul
from tipe.ops.movement import Reshape

UNITS = ("units.scale", "units.offset")  # the constants that take a regression's outputs to the user's units


def bare(graph: Graph, shapes: dict[str, Shape]) -> tuple[Builder, str]:
    """A builder that holds the graph, and its first output without any softmax or sigmoid."""
    builder, logits, shape = Builder.of(graph), ending_of(graph, shapes).logits, shapes[graph.outputs[0]]
    return builder, logits if shapes[logits] == shape else builder.add(Reshape(shape), logits, name="logits")


def finished(builder: Builder, output: str, graph: Graph) -> Graph:
    return builder.finish([output, *graph.outputs[1:]], **graph.details)


def with_sigmoid(graph: Graph, shapes: dict[str, Shape]) -> Graph:
    builder, logits = bare(graph, shapes)
    return finished(builder, builder.add(Sigmoid(), logits, name="sigmoid"), graph)


def with_units(graph: Graph, shapes: dict[str, Shape], scale: np.ndarray, offset: np.ndarray) -> Graph:
    builder, x = bare(graph, shapes)
    for name, op, values in zip(UNITS, (Mul(), Add()), (scale, offset), strict=True):
        stored = builder.store(name, values.reshape(shapes[graph.outputs[0]] if values.size > 1 else ()), "constant")
        x = builder.add(op, x, stored, name=f"units.{op.kind.lower()}")
    return finished(builder, x, graph)


def unit_nodes(graph: Graph) -> list[str]:
    """The nodes that `with_units` added. They stay in float32 at any precision, since prices do not fit in less."""
    return [node.name for node in graph.nodes if not set(UNITS).isdisjoint(node.inputs)]
