"""Finds the tensors that a user's layer patterns stand for, to freeze them or to scale their learning rate.

A pattern is the name of a layer or a tensor, a dotted prefix of such names ("layer1" for "layer1.0.conv1"), a glob, or
"backbone", which stands for every layer before the head.
"""

import fnmatch
from collections.abc import Mapping

from tipe.errors import ArgumentError, suggest
from tipe.graph import Graph
from tipe.graph.ends import head_of


def name_matches(name: str, pattern: str) -> bool:
    """Return whether `pattern` is the whole of `name`, a prefix of it that ends at a dot, or a glob that fits it."""
    return name == pattern or name.startswith(f"{pattern}.") or fnmatch.fnmatchcase(name, pattern)


def tensors_named(graph: Graph, pattern: str) -> set[str]:
    """Return the names of the parameters and running statistics that one pattern selects.

    A pattern that matches a layer selects all of that layer's tensors. "backbone" selects every layer but the head,
    unless the model has something of that name.

    Raises:
        ArgumentError: The pattern selects no tensor.
    """
    learned = set(graph.learned)
    tensors_by_layer = {node.name: learned.intersection(node.inputs) for node in graph.nodes}
    tensors_by_name = {name: {name} for name in learned} | tensors_by_layer
    matching_names = [name for name in tensors_by_name if name_matches(name, pattern)]
    if pattern == "backbone" and not matching_names and graph.outputs:  # several models have no one head
        head_layers = {node.name for node in head_of(graph)}
        matching_names = [name for name in tensors_by_layer if name not in head_layers]

    selected: set[str] = set()
    for name in matching_names:
        selected |= tensors_by_name[name]
    if selected:
        return selected
    if pattern == "backbone" and graph.outputs:
        raise ArgumentError("there is no backbone: the model's only weights are its head's")
    choices = ["backbone", *(name for name, tensors in tensors_by_layer.items() if tensors)]
    raise ArgumentError(f"there is no layer with weights named {pattern!r}; {suggest(pattern, choices)}")


def frozen_tensors(graph: Graph, patterns: list[str]) -> tuple[str, ...]:
    """Return the sorted names of the tensors that the patterns freeze.

    Raises:
        ArgumentError: A pattern selects nothing, or no parameter would be left to train.
    """
    frozen: set[str] = set()
    for pattern in patterns:
        frozen |= tensors_named(graph, pattern)
    if frozen.issuperset(graph.names("parameter")):
        reason = "all is frozen" if frozen else "the model has no parameters"
        raise ArgumentError(f"there is nothing to train: {reason}")
    return tuple(sorted(frozen))


def learning_rate_factors(graph: Graph, rates: Mapping[str, float]) -> tuple[tuple[str, float], ...]:
    """Return (name, factor on the learning rate) for each parameter that a pattern selects, in the graph's order.

    `rates` maps patterns to factors. Where patterns overlap, the last one counts.
    """
    factors = {}
    for pattern, factor in rates.items():
        for name in tensors_named(graph, str(pattern)):
            factors[graph.places[name]] = factor  # by its place, since a tensor that models share has several names
    places = {name: graph.places[name] for name in graph.names("parameter")}
    return tuple((name, factors[place]) for name, place in places.items() if place in factors)
