"""Which tensors a list of layer names holds still."""

import fnmatch

from tipe.errors import ArgumentError, suggest
from tipe.graph import Graph
from tipe.graph.ends import head_of


def frozen_tensors(graph: Graph, patterns: list[str]) -> tuple[str, ...]:
    """The parameters and statistics of the layers that `patterns` name."""
    learned = set(graph.names("parameter") + graph.names("statistic"))
    layers = {node.name: learned.intersection(node.inputs) for node in graph.nodes}
    parts = {name: {name} for name in learned} | layers
    frozen: set[str] = set()
    for pattern in patterns:
        names = [n for n in parts if n == pattern or n.startswith(f"{pattern}.") or fnmatch.fnmatchcase(n, pattern)]
        if pattern == "backbone" and not names:
            names = list(layers.keys() - {node.name for node in head_of(graph)})
        found = set().union(*(parts[name] for name in names))
        if not found and pattern == "backbone":
            raise ArgumentError("there is no backbone to freeze: the model's only weights are its head's")
        if not found:
            choices = ["backbone", *(name for name, tensors in layers.items() if tensors)]
            raise ArgumentError(
                f"there is no layer with weights to freeze named {pattern!r}; {suggest(pattern, choices)}"
            )
        frozen |= found
    if frozen.issuperset(graph.names("parameter")):
        raise ArgumentError(
            "there is nothing to train: " + ("all is frozen" if frozen else "the model has no parameters")
        )
    return tuple(sorted(frozen))
