"""`restore`: puts what a .tipe file holds back into the trainers and models that the user has built again."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tipe import checkpoint
from tipe.checkpoint import Checkpoint
from tipe.errors import ArgumentError, FormatError, ShapeError
from tipe.formats.several import graph_of, members_of
from tipe.graph import Graph
from tipe.graph.joined import name_in, parts_of
from tipe.model import Model
from tipe.nn.functions import Parameter
from tipe.ops.loss import ObjectiveMean
from tipe.support import memory
from tipe.support.files import PathLike
from tipe.support.text import listed
from tipe.training.session import check_resumable
from tipe.training.state import read_run
from tipe.training.trainer import Trainer

Change = Callable[[], None]  # made only once all have been checked


def restore(target: Trainer | Model | Mapping[str, Any] | list[Any], path: PathLike) -> None:
    """Load a .tipe file into trainers and models that exist already, in place. If anything does not fit, none changes.

    A trainer gets its weights, its optimiser's state and settings, its history and its place in the run, so it goes on
    exactly as the saved one would have. Its objective and its other functions stay those that you gave it.

    Args:
        target: What was saved, built again: a `Trainer`, a `Model`, or a dict or a list of these. It may leave some
            out.
        path: A file that `tipe.save`, `Trainer.save` or `fit` wrote.

    Raises:
        ShapeError: A model is not the one in the file. The message names the first difference.
        FormatError: The file lacks one of the names, or has no run for a trainer.

    Example:
        >>> model = tipe.Model([nn.Dense(1)], (2,))
        >>> trainer = tipe.Trainer(model, objective=lambda x: model(x) ** 2)
        >>> tipe.save({"first": trainer}, "run.tipe")
        >>> loss = trainer.step(np.ones((4, 2)))
        >>> tipe.restore({"first": trainer}, "run.tipe")
        >>> trainer.step(np.ones((4, 2))) == loss
        True
    """
    saved = checkpoint.read(path, with_slots=True)
    changes: list[Change] = []
    for name, member in members_of(target).items():
        changes += weight_changes(member.model if isinstance(member, Trainer) else member, name, saved, path)
        if isinstance(member, Trainer):
            changes.append(state_change(member, name, saved, path))
    for change in changes:
        change()


def weight_changes(models: Any, name: str, saved: Checkpoint, path: PathLike) -> list[Change]:
    """Check that the file's part of that `name` is the given models, and return the changes that load each of them."""
    graph_of(models)  # which refuses anything else
    if not isinstance(models, Model | Parameter):
        members = members_of(models).items()
        return [change for key, item in members for change in weight_changes(item, name_in(name, key), saved, path)]
    parts = parts_of(saved.graph)
    if name not in parts:
        has = "one model, without a name" if list(parts) == [""] else listed(list(parts))
        raise FormatError(f"{path} has no {f'part {name!r}' if name else 'single model'}: it holds {has}")
    graph = models.network.graph if isinstance(models, Model) else models.graph
    check_same_model(graph, parts[name], f"{name!r} in {path}" if name else str(path))
    return [functools.partial(load_weights, models, parts[name])]


def check_same_model(graph: Graph, saved: Graph, source: str) -> None:
    """Raise a ShapeError unless a saved graph is this one, perhaps with the last layers that `fit` adds."""
    for name in dict.fromkeys([*graph.learned, *saved.learned]):
        ours, theirs = (side.tensors[name].shape if name in side.tensors else "none" for side in (graph, saved))
        if ours != theirs:
            raise ShapeError(f"{name!r} has the shape {ours} in the model, but {theirs} in {source}")
    for number, node in enumerate(graph.nodes):
        if saved.nodes[number : number + 1] != (node,):
            raise ShapeError(f"the model's layer {node.name!r} is not the same in {source}")
    if graph.inputs != saved.inputs:
        raise ShapeError(f"the model takes {graph.inputs}, but the one in {source} takes {saved.inputs}")


def load_weights(item: Model | Parameter, saved: Graph) -> None:
    """Give a model or a parameter the weights of a saved graph, and a model its constants and metadata too."""
    graph = item.network.graph if isinstance(item, Model) else item.graph
    for name in graph.learned:
        graph.array(name)[...] = saved.array(name)
    graph.note_update()
    if not isinstance(item, Model):
        return
    for field, value in saved.details.items():
        setattr(graph, field, value)
    if graph.nodes != saved.nodes or not np.array_equal(graph.constants, saved.constants):
        item.network.extend(saved)


def state_change(trainer: Trainer, name: str, saved: Checkpoint, path: PathLike) -> Change:
    """Check that the file has a run of that `name` which suits the trainer, and return the change that resumes it."""
    run = saved.run or {}
    with checkpoint.reporting_corruption(path):
        run = run.get("trainers", {}).get(name) if name else run
    if not run:
        raise FormatError(f"{path} holds weights but no run{f' for {name!r}' if name else ''}; restore the model alone")
    settings, progress = read_run(run, path)
    session = trainer.session
    check_resumable(settings, saved.slots, session.functions, path)
    if isinstance(settings.loss, ObjectiveMean) != isinstance(session.settings.loss, ObjectiveMean):
        raise ArgumentError(f"of this trainer and the one in {path}, one has an objective and the other a loss")
    if type(settings.optimizer) is not type(session.settings.optimizer):
        raise ArgumentError(
            f"{path} was trained with {settings.optimizer}, but the trainer has {session.settings.optimizer}"
        )

    graph = session.stepper.graph
    slots = {slot: memory.zeros(graph.ends["parameter"]) for slot in settings.slots}
    for slot, flat in slots.items():
        for tensor in graph.names("parameter"):
            graph.padded(tensor, flat)[:] = saved.graph.padded(name_in(name, tensor), saved.slots[slot])
    return functools.partial(trainer.take_over, settings, progress, slots)
