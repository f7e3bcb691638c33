"""Any number of labels for each picture."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tipe.evaluation import Evaluation
from tipe.graph import Graph
from tipe.ops.loss import BinaryCrossEntropy, dense_targets
from tipe.support.text import percent
from tipe.tasks.base import Record, Task, ranked
from tipe.tasks.endings import with_sigmoid

THRESHOLD = 0.5


class MultilabelEvaluation(Evaluation):
    """`labels`, `predictions` and `confidence` have a column for each label. `accuracy` counts labels, not samples."""

    task, chart = "multilabel", "precision_recall"

    def __repr__(self) -> str:
        return f"MultilabelEvaluation(f1={self.metrics['f1']}, loss={self.loss})"

    @functools.cached_property
    def _truth(self) -> np.ndarray:
        return self.labels > THRESHOLD

    def _ratio(self, total: np.ndarray, rows: Any = slice(None)) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return (self._truth & self.predictions)[rows].sum(axis=0) / total

    @property
    def precision(self) -> np.ndarray:
        return self._ratio(self.predictions.sum(axis=0))

    @property
    def recall(self) -> np.ndarray:
        return self._ratio(self._truth.sum(axis=0))

    def _f1(self, rows: Any) -> np.ndarray:
        return self._ratio((self._truth[rows].sum(axis=0) + self.predictions[rows].sum(axis=0)) / 2, rows)

    @property
    def f1(self) -> np.ndarray:
        """For each label, the harmonic mean of precision and recall; NaN if it is neither present nor predicted."""
        return self._f1(slice(None))

    def curve(self, label: int) -> tuple[np.ndarray, np.ndarray]:
        """A label's recall and precision, as the threshold falls through each of its probabilities."""
        order = np.argsort(-self.confidence[:, label], kind="stable")
        ends = np.flatnonzero(np.diff(self.confidence[order, label], append=-1))  # equal ones pass together
        found = np.cumsum(self._truth[order, label])[ends]
        with np.errstate(invalid="ignore"):
            return found / found[-1], found / (ends + 1)

    @functools.cached_property
    def average_precision(self) -> np.ndarray:
        """For each label, the mean of the precisions at which its samples are found; NaN if it has none."""
        curves = map(self.curve, range(len(self.classes)))
        return np.array([np.diff(recall, prepend=0) @ precision for recall, precision in curves])

    @property
    def metrics(self) -> dict[str, float]:
        return {"f1": known_mean(self.f1), "average_precision": known_mean(self.average_precision)}

    @property
    def interval(self) -> tuple[float, float]:
        return self._around(*self._merit(None))

    @property
    def per_class(self) -> list[dict[str, Any]]:
        figures = {name: getattr(self, name) for name in ("precision", "recall", "f1", "average_precision")}
        return self._rows("class", images=self._truth.sum(axis=0), **figures)

    def _wrong(self) -> np.ndarray:
        rows = np.flatnonzero((self._truth != self.predictions).any(axis=1))
        return rows[np.argsort(-np.abs(self.confidence - self._truth)[rows].max(axis=1, initial=0), kind="stable")]

    def _mistake(self, row: int) -> dict[str, Any]:
        return {
            "label": named(self.classes, self._truth[row]),
            "prediction": named(self.classes, self.predictions[row]),
        }

    def _merit(self, class_weights: np.ndarray | None) -> tuple[float, float]:
        error = self._jackknife(lambda rows: known_mean(self._f1(rows)))
        return known_mean(self.f1), max(1 / (len(self.labels) + 2), error)  # never surer than one sample's worth


class Multilabel(Task):
    name, loss, evaluation = "multilabel", BinaryCrossEntropy(), MultilabelEvaluation

    @property
    def convention(self) -> str:
        kind, threshold = ("a probability", THRESHOLD) if self.ending.op else ("a logit", 0)
        return f"{kind} for each label; those above {threshold} apply"

    def adapted(self, labels: np.ndarray, outputs: Callable[[], np.ndarray]) -> Graph:
        return self.graph if self.ending.op == "Sigmoid" else with_sigmoid(self.graph, self.shapes)

    def hits(self, outputs: np.ndarray, labels: np.ndarray) -> float:
        found = outputs > (THRESHOLD if self.ending.op else 0)
        return np.count_nonzero(found == (dense_targets(labels, self.size) > THRESHOLD)) / self.size

    def judge(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        chances = outputs if self.ending.op else np.exp(-np.logaddexp(0, -outputs))
        return chances > THRESHOLD, chances

    def conclude(self, labels: np.ndarray, predictions: np.ndarray, **rest: Any) -> Evaluation:
        labels = dense_targets(labels, self.size)
        accuracy = float(np.mean(predictions == (labels > THRESHOLD)))
        return MultilabelEvaluation(accuracy, labels=labels, predictions=predictions, **rest)

    def records(self, outputs: np.ndarray, top: int) -> list[Record]:
        names, (found, chances) = self.names, self.judge(outputs)
        rows = zip(found, ranked(names, chances, top), strict=True)
        return [{"labels": named(names, flags), "top": best} for flags, best in rows]

    @staticmethod
    def columns(record: Record) -> list[tuple[str, object]]:
        best = [(f"{key}{n}", value) for n, choice in enumerate(record["top"], 1) for key, value in choice.items()]
        return [("labels", "; ".join(record["labels"])), *best]

    @staticmethod
    def words(record: Record) -> list[tuple[str, str]]:
        best = ", ".join(f"{choice['label']} {percent(choice['probability'])}" for choice in record["top"])
        return [("labels", ", ".join(record["labels"]) or "-"), ("likeliest", best)]


def named(names: tuple[str, ...], flags: np.ndarray) -> list[str]:
    return [names[i] for i in np.flatnonzero(flags)]


def known_mean(values: np.ndarray) -> float:
    return math.nan if np.isnan(values).all() else float(np.nanmean(values))
