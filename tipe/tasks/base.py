"""What every task answers for."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from tipe.evaluation import Evaluation
from tipe.graph import Graph, Shape
from tipe.graph.ends import ending_of
from tipe.ops.loss import Loss

Record = dict[str, Any]


class Task:
    """What one model's first output means. Its methods take that output, with a flat row for each sample."""

    name: ClassVar[str]
    loss: ClassVar[Loss]  # the default
    evaluation: ClassVar[type[Evaluation]]  # which has the metrics, what "best" means, and the plots

    def __init__(self, graph: Graph, shapes: dict[str, Shape]) -> None:
        self.graph, self.shapes = graph, shapes
        self.shape = shapes[graph.outputs[0]]
        self.size = self.count = math.prod(self.shape)  # elements in the output, and things that have names
        self.ending = ending_of(graph, shapes)

    @property
    def names(self) -> tuple[str, ...]:
        """Of the outputs."""
        return self.graph.classes or tuple(map(str, range(self.size)))

    @property
    def convention(self) -> str:
        """What the output holds, for those who deploy the model."""
        raise NotImplementedError

    def adapted(self, labels: np.ndarray, outputs: Callable[[], np.ndarray]) -> Graph:
        """The graph, or a copy with the last layers that the task needs. `outputs` gives those of the first samples."""
        return self.graph

    def training_loss(self, loss: Loss, labels: np.ndarray) -> Loss:
        """`loss`, as the adapted graph should be trained with it."""
        return loss

    def hits(self, outputs: np.ndarray, labels: np.ndarray) -> float:
        """How many samples are right, for the running accuracy; NaN where that has no meaning."""
        return math.nan

    def chosen(self, outputs: np.ndarray) -> np.ndarray:
        """The output of each sample that an explanation is about."""
        return outputs.argmax(axis=1)

    def judge(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """An evaluation's `predictions` and `confidence`."""
        raise NotImplementedError

    def conclude(self, labels: np.ndarray, predictions: np.ndarray, **rest: Any) -> Evaluation:
        """The evaluation, from all the samples' arrays."""
        raise NotImplementedError

    def records(self, outputs: np.ndarray, top: int) -> list[Record]:
        """Predictions, as `tipe predict --json` prints them."""
        raise NotImplementedError

    @staticmethod
    def columns(record: Record) -> list[tuple[str, object]]:
        """A record as a row of CSV: each cell with its heading."""
        raise NotImplementedError

    @staticmethod
    def words(record: Record) -> list[tuple[str, str]]:
        """A record as a row of a table for people."""
        raise NotImplementedError


def largest(rows: np.ndarray, count: int) -> np.ndarray:
    """The places of each row's `count` largest values, in falling order. Only those are sorted."""
    if count >= rows.shape[1]:
        return np.argsort(-rows, axis=1, kind="stable")
    places = np.argpartition(-rows, count - 1, axis=1)[:, :count]
    first, missed = rows.argmax(axis=1), np.arange(len(rows))
    missed = missed[(places != first[:, None]).all(axis=1)]  # among many equals, the first must win, as in `eval`
    places[missed, 0] = first[missed]
    places.sort(axis=1)
    return np.take_along_axis(places, np.argsort(-np.take_along_axis(rows, places, 1), axis=1, kind="stable"), 1)


def ranked(names: tuple[str, ...], chances: np.ndarray, count: int) -> list[list[Record]]:
    """The likeliest names of each row, with their probabilities."""
    places = largest(chances, count)
    rows = zip(places.tolist(), np.take_along_axis(chances, places, 1).tolist(), strict=True)
    return [[{"label": names[i], "probability": p} for i, p in zip(*row, strict=True)] for row in rows]
