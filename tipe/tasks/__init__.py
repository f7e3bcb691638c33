"""What a model predicts. A task is one class, which owns the loss, the metrics and the form of a prediction."""

import math

import numpy as np

from tipe.dataset import Dataset
from tipe.dataset.arrays import IGNORED
from tipe.errors import one_of
from tipe.graph import Graph, Shape
from tipe.graph.ends import ending_of, gives_picture
from tipe.ops.loss import Loss, are_distributions
from tipe.tasks.base import Task
from tipe.tasks.classify import Classify
from tipe.tasks.endings import unit_nodes
from tipe.tasks.multilabel import Multilabel
from tipe.tasks.regress import Regress
from tipe.tasks.segment import Segment

__all__ = ["TASKS", "Task", "task_for", "task_of", "task_of_targets", "task_suggested"]

TASKS: dict[str, type[Task]] = {task.name: task for task in (Classify, Multilabel, Regress, Segment)}


def task_of(graph: Graph, shapes: dict[str, Shape]) -> str:
    """The task that a model states, or else the one that its last layers suggest."""
    if graph.task:
        return graph.task
    if unit_nodes(graph) or math.prod(shapes[graph.outputs[0]]) == 1:
        return task_of_targets(graph, shapes)
    if gives_picture(graph, shapes):  # with its input's channels it is more likely to restore pictures
        (channels, *_), (classes, *_) = *graph.inputs.values(), shapes[graph.outputs[0]]
        return Segment.name if classes != channels and 1 < classes <= IGNORED else Classify.name
    return Classify.name


def task_of_targets(graph: Graph, shapes: dict[str, Shape]) -> str:
    """For a model that is known not to be a classifier."""
    return Multilabel.name if ending_of(graph, shapes).op == "Sigmoid" else Regress.name


def task_suggested(labels: np.ndarray) -> str:
    """The task that labels suggest by their values."""
    if labels.ndim == 1:
        return Regress.name if labels.dtype.kind == "f" else Classify.name
    rows = labels.reshape(len(labels), -1)
    if rows.shape[1] > 1 and are_distributions(rows).all():
        return Classify.name
    return Multilabel.name if ((rows == 0) | (rows == 1)).all() else Regress.name


def task_for(data: Dataset, loss: Loss | None, outputs: int, known: str = Classify.name) -> str:
    """The task of a model with so many `outputs` on `data`. It has been `known` for another, or the same."""
    if data.task and (one_of("task", data.task, TASKS) != Classify.name or outputs > 1):
        return data.task
    if math.prod(data.labels.shape[1:]) == 1 and outputs > 1:
        return Classify.name
    are_masks = data.labels.shape[1:] == data.shape[1:] and (loss is None or loss._task == Segment.name)
    if are_masks and (known == Segment.name or (known == Classify.name and outputs > math.prod(data.shape[1:]) > 1)):
        return Segment.name
    if known == Segment.name:  # which its shape alone may have suggested
        known = Classify.name
    if loss and loss._task and (known == Classify.name or outputs == 1):  # those two are what an untrained model says
        return loss._task
    return task_suggested(data.labels) if known == Classify.name else known
