"""A data set as one model takes it."""

import math
from typing import Any

import numpy as np

from tipe.dataset import Dataset
from tipe.dataset.arrays import match_classes
from tipe.engine import Engine
from tipe.engine.plan import Job
from tipe.errors import DataError, ShapeError
from tipe.evaluation import Evaluation
from tipe.graph import Graph
from tipe.graph.preparation import Preparation
from tipe.model import layout
from tipe.ops.loss import Loss, dense_targets
from tipe.tasks import Task


class Images:
    """A data set's images in the layout of a graph's one input. Their shape is checked here, once."""

    def __init__(self, graph: Graph, picture: Preparation | None, data: Dataset) -> None:
        if len(graph.inputs) > 1:
            raise ShapeError(f"the model takes an array for each of its inputs {list(graph.inputs)}, but got 1")
        ((self.name, shape),), self.graph, self.data = graph.inputs.items(), graph, data
        flattened = len(data.shape) == 3 and shape == (math.prod(data.shape),)
        self.picture = (
            Preparation._of(data.shape) if flattened and not (picture and picture.shape == data.shape) else picture
        )
        self[:1]

    def __getitem__(self, rows: Any) -> np.ndarray:
        return layout.fitted(self.graph, self.name, self.data.read(rows), picture=self.picture)

    def read(self, rows: slice) -> list[np.ndarray]:
        return [self[rows]]


class Feed:
    """`images`, and `labels` in the order of the model's outputs, as `loss` takes them."""

    is_fixed = True  # whether a sample is the same in every epoch

    def __init__(self, engine: Engine, picture: Preparation | None, task: Task, data: Dataset, loss: Loss) -> None:
        self.engine, self.task, self.data = engine, task, data
        self.images = Images(engine.graph, picture, data)
        self.labels = loss._check(matched_labels(data, task), task.shape)
        self.given: tuple[str, ...] | None = None  # the tensors that `inputs` gives, if not the graph's input

    def __len__(self) -> int:
        return len(self.data)

    def inputs(self, rows: Any, epoch: int = 0) -> list[np.ndarray]:
        return [self.images[rows]]

    def batch(self, rows: np.ndarray, part: slice, epoch: int) -> tuple[list[np.ndarray], np.ndarray]:
        """The inputs of one rank's `part` of the rows, and the labels of them all."""
        return self.inputs(rows[part], epoch), self.labels[rows]

    def for_training(self, seed: int) -> "Feed":
        return self

    def for_validation(self) -> "Feed":
        return self

    def measure(self, loss: Loss, rows: range) -> dict[str, np.ndarray]:
        """An evaluation's arrays, filled in for `rows` and zero elsewhere."""
        task, engine = self.task, self.engine
        blank = task.judge(np.zeros((0, task.size), np.float32))
        predictions, confidence = (np.zeros((len(self), *array.shape[1:]), array.dtype) for array in blank)
        losses = np.zeros(len(self), np.float32)

        def read(chunk: slice) -> list[np.ndarray]:
            return [*self.inputs(chunk), dense_targets(self.labels[chunk], task.size)]

        for chunk, plan in engine.sweep(loss_job(engine, loss, given=self.given), rows, read):
            predictions[chunk], confidence[chunk] = task.judge(plan.outputs[0].reshape(-1, task.size))
            losses[chunk] = plan.losses
        return {"predictions": predictions, "confidence": confidence, "losses": losses}

    def conclude(self, loss: Loss, arrays: dict[str, np.ndarray]) -> Evaluation:
        """The evaluation, once all the rows are measured."""
        own = self.data.classes if self.data.classes and len(self.data.classes) == self.task.size else None
        names = self.engine.graph.classes or own or self.task.names
        mean = float(arrays["losses"].sum(dtype=np.float64)) / loss._mass(self.labels)
        return self.task.conclude(self.labels, loss=mean, classes=names, files=self.data.files, **arrays)

    def metrics(self, outputs: np.ndarray) -> dict[str, float]:
        """The task's figures for outputs that were computed elsewhere."""
        predictions, confidence = self.task.judge(outputs)
        rest = {"loss": math.nan, "classes": self.task.names, "confidence": confidence}
        return self.task.conclude(self.labels, predictions, **rest).metrics


def loss_job(
    engine: Engine, loss: Loss, live: frozenset[str] | None = None, given: tuple[str, ...] | None = None
) -> Job:
    """The job that gives a loss and the first output."""
    outputs = dict.fromkeys([loss._input(engine.graph, engine.shapes), engine.graph.outputs[0]])
    return Job(tuple(outputs), loss, live, given)


def matched_labels(data: Dataset, task: Task) -> np.ndarray:
    """The data's labels, with its classes matched to the model's by name."""
    known, labels = task.graph.classes, data.labels
    if not data.classes:
        return labels
    if labels.ndim == 1 and task.size == 1:  # whole numbers that were loaded as classes, or two classes as 0 and 1
        numeric = task.name == "regress" and all(name.removeprefix("-").isdecimal() for name in data.classes)
        return np.array(data.classes, float)[labels] if numeric else labels
    places = match_classes(data.classes, known or tuple(map(str, range(task.size))))
    if places is None and known:
        unknown = [name for name in data.classes if name not in known]
        raise DataError(f"the model does not know the classes {unknown!r:.300}; it has {known!r:.300}")
    if places is None or labels.ndim == 1:
        return labels if places is None else places[labels]
    if len(places) < task.size and task.name == "regress":
        raise DataError(f"the model gives {known!r:.300}, but the data has only {data.classes!r:.300}")
    columns = np.zeros((len(labels), task.size), np.float32)
    columns[:, places] = labels
    return columns
