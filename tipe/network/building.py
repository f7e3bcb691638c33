"""Builds a graph from a user's layers, and uses a finished one as a block of another."""

import copy
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tipe.errors import ArgumentError, ShapeError
from tipe.graph import Graph, Shape
from tipe.graph.card import ModelCard
from tipe.graph.trained_on import TrainedOn
from tipe.nn.layer import Block, apply
from tipe.nn.net import Net
from tipe.nn.symbol import Symbol
from tipe.ops import Builder


@dataclass(frozen=True)
class Blueprint:
    """The user's `layers` that a graph was built from, and its `node_count` before `fit` added any last layers."""

    layers: Block
    node_count: int


def build_graph(layers: Block, shapes: Sequence[Shape], seed: int) -> Graph:
    """Apply the layers to a symbol for each input shape, and return the graph. `seed` decides the first weights.

    A model among the layers passes on what it knows: the images that it was trained on, and how it prepares an image.
    """
    net = Net(seed)
    names = ["input"] if len(shapes) == 1 else [f"input{number}" for number in range(1, len(shapes) + 1)]
    inputs = [Symbol(net, net.input(name, shape)) for name, shape in zip(names, shapes, strict=True)]
    outputs = traced(layers, inputs)
    records = [graph.card.trained_on for graph in net.used_graphs if graph.card.trained_on]
    card = ModelCard(
        trained_on=functools.reduce(TrainedOn.joined, records) if records else None,
        depends_on_size=net.image_size_was_read or any(graph.card.depends_on_size for graph in net.used_graphs),
    )
    return net.finish(outputs, preparation=net.first_graph.preparation if net.first_graph else None, card=card)


def traced(layers: Block, inputs: Sequence[Symbol]) -> list[str]:
    """Apply the layers to the symbols, and return the names of their outputs."""
    net = inputs[0].net
    with net.tracing():
        result = apply(layers, *inputs)
        outputs = result if isinstance(result, tuple | list) else [result]
        if not all(isinstance(output, Symbol) and output.net is net for output in outputs):
            raise ArgumentError(f"the layers must give one or more of this model's symbols, not {result!r:.80}")
        return [output.name for output in outputs]


def rebuilt(graph: Graph, blueprint: Blueprint, input_shape: Shape) -> Graph:
    """Return a copy of a graph for another input shape, by running the code that built it again.

    Raises:
        ShapeError: The layers do not take that shape, or would need other weights for it.
    """
    fresh = build_graph(blueprint.layers, [input_shape], seed=0)
    builder = Builder.of(fresh)
    if len(graph.nodes) > blueprint.node_count and fresh.outputs[0] != graph.nodes[blueprint.node_count].inputs[0]:
        raise ShapeError("its last layers would change")
    for node in graph.nodes[blueprint.node_count :]:
        builder.copy_tensors(graph, [name for name in node.inputs if name in graph.tensors])
        builder.node(node)
    outputs = graph.outputs if len(graph.nodes) > blueprint.node_count else fresh.outputs
    result = copy.deepcopy(builder.finish(outputs, **graph.details))
    for name in dict.fromkeys([*graph.learned, *result.learned]):
        if graph.tensors.get(name) != result.tensors.get(name):
            raise ShapeError(f"its weight {name!r} would change shape")
        result.array(name)[...] = graph.array(name)
    return result


def with_raw_outputs(graph: Graph) -> Graph:
    """Return the graph or, for a detector, one with the same weights that gives the maps its boxes are decoded from."""
    return graph if graph.raw_outputs == graph.outputs else view_of(graph, graph.raw_outputs)


def view_of(graph: Graph, outputs: Sequence[str]) -> Graph:
    """Return a graph that shares this one's weights and gives those tensors. It has no task and no classes."""
    builder = Builder()
    for name, shape in graph.inputs.items():
        builder.input(name, shape)
    builder.share_tensors(graph)
    for node in graph.nodes:
        builder.node(node)
    card = replace(graph.card.without_fit(), cross_validated=None)
    return builder.finish(outputs, batched=graph.batched, preparation=graph.preparation, card=card)
