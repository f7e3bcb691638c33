"""Which tensors a list of layer names holds still, or slows down."""

import fnmatch
from collections.abc import Mapping

from tipe.errors import ArgumentError, suggest
from tipe.graph import Graph
from tipe.graph.ends import head_of


def tensors_named(graph: Graph, pattern: str) -> set[str]:
    """The parameters and statistics that a layer's or tensor's name, a prefix, a glob or "backbone" stands for."""
    learned = set(graph.learned)
    layers = {node.name: learned.intersection(node.inputs) for node in graph.nodes}
    parts = {name: {name} for name in learned} | layers
    names = [n for n in parts if n == pattern or n.startswith(f"{pattern}.") or fnmatch.fnmatchcase(n, pattern)]
    if pattern == "backbone" and not names:
        names = list(layers.keys() - {node.name for node in head_of(graph)})
    found = set[str]().union(*(parts[name] for name in names))
    if not found and pattern == "backbone":
        raise ArgumentError("there is no backbone: the model's only weights are its head's")
    if not found:
        choices = ["backbone", *(name for name, tensors in layers.items() if tensors)]
        raise ArgumentError(f"there is no layer with weights named {pattern!r}; {suggest(pattern, choices)}")
    return found


def frozen_tensors(graph: Graph, patterns: list[str]) -> tuple[str, ...]:
    frozen = set[str]().union(*(tensors_named(graph, pattern) for pattern in patterns))
    if frozen.issuperset(graph.names("parameter")):
        raise ArgumentError(
            "there is nothing to train: " + ("all is frozen" if frozen else "the model has no parameters")
        )
    return tuple(sorted(frozen))


def tensor_rates(graph: Graph, rates: Mapping[str, float]) -> tuple[tuple[str, float], ...]:
    """Each parameter's factor. Where patterns overlap, the last one counts."""
    factors = {name: factor for pattern, factor in rates.items() for name in tensors_named(graph, str(pattern))}
    return tuple((name, factors[name]) for name in graph.names("parameter") if name in factors)
