"""Writes several models and trainers to one .tipe file, each as a named part."""

from collections.abc import Mapping
from typing import Any

from tipe import checkpoint
from tipe.checkpoint import Contents
from tipe.errors import ArgumentError, DivergedError
from tipe.graph import Graph
from tipe.graph.joined import JoinedGraph, name_in
from tipe.model import Model
from tipe.nn.functions import Parameter
from tipe.support.files import PathLike


class Saved:
    """The base of what has a state of its own to save, beside its models. That is `Trainer`."""

    def contents(self) -> Contents | None:
        """Return what to write, or None if another process writes it."""
        raise NotImplementedError


def members_of(group: Any) -> dict[str, Any]:
    """Return the items of a dict by their keys, those of a list by "0", "1" and so on, or a lone item under ""."""
    if not isinstance(group, Mapping | tuple | list):
        return {"": group}
    members = dict(group) if isinstance(group, Mapping) else {str(index): item for index, item in enumerate(group)}
    if not members or not all(isinstance(name, str) and name and "." not in name for name in members):
        raise ArgumentError(f"expected some models, under names without a dot, found {group!r:.80}")
    return members


def graph_of(models: Any) -> Graph:
    """Return a model's graph; or the joined graph of a list or a dict of models and parameters, or of one parameter."""
    if isinstance(models, Model):
        return models.network.graph
    if isinstance(models, Parameter):
        return JoinedGraph({"": models.graph})
    if not isinstance(models, Mapping | tuple | list):
        raise ArgumentError(f"expected a tipe.Model, or a list or a dict of them, found {type(models).__name__}")
    return JoinedGraph({name: graph_of(item) for name, item in members_of(models).items()})


def contents_of(item: Any) -> Contents | None:
    """Return what to write of a trainer, a model or a parameter, or of a list or a dict of these."""
    if isinstance(item, Saved):
        return item.contents()
    if not isinstance(item, Mapping | tuple | list):
        return Contents(graph_of(item))
    parts = {}
    runs = {}
    slots: dict[str, dict[str, Any]] = {}
    for name, member in members_of(item).items():
        contents = member.contents() if isinstance(member, Saved) else Contents(graph_of(member))
        if contents is None:
            return None
        parts[name] = contents.graph
        if contents.run:
            runs[name] = contents.run
        for slot, arrays in contents.slots.items():
            slots.setdefault(slot, {}).update({name_in(name, tensor): array for tensor, array in arrays.items()})
    return Contents(JoinedGraph(parts), {"trainers": runs} if runs else None, slots)


def save_together(item: Any, path: PathLike) -> None:
    """Write a trainer, or a list or a dict of trainers, models and parameters, to one .tipe file, atomically."""
    contents = contents_of(item)
    if contents:
        if not contents.graph.is_finite():
            raise DivergedError(f"the model has weights that are NaN or infinite, so {path} is not written")
        checkpoint.write(path, contents)
