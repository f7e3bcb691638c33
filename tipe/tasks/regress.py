"""Numbers for each picture, in the user's own units."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tipe.evaluation import Evaluation
from tipe.graph import Graph
from tipe.ops.loss import Loss, MeanSquaredError
from tipe.support.text import amount
from tipe.tasks.base import Record, Task
from tipe.tasks.endings import unit_nodes, with_units


class RegressionEvaluation(Evaluation):
    """`labels` and `predictions` have a column for each target. `accuracy` and `confidence` are NaN."""

    task, chart = "regress", "scatter"

    def __repr__(self) -> str:
        return f"RegressionEvaluation(mae={self.mae}, rmse={self.rmse}, r2={self.r2}, loss={self.loss})"

    @functools.cached_property
    def _errors(self) -> np.ndarray:
        return np.subtract(self.predictions, self.labels, dtype=np.float64)

    @property
    def mae(self) -> float:
        """The mean absolute error."""
        return float(np.abs(self._errors).mean())

    @property
    def rmse(self) -> float:
        """The root of the mean squared error."""
        return math.sqrt(np.square(self._errors).mean())

    @property
    def _explained(self) -> np.ndarray:
        variance = self.labels.var(axis=0, dtype=np.float64)
        return 1 - np.square(self._errors).mean(axis=0) / np.where(variance, variance, np.nan)

    @property
    def r2(self) -> float:
        """The share of a target's variance that the model explains, as the mean over the targets that vary."""
        return math.nan if np.isnan(self._explained).all() else float(np.nanmean(self._explained))

    @property
    def metrics(self) -> dict[str, float]:
        return {"mae": self.mae, "rmse": self.rmse, "r2": self.r2}

    @property
    def interval(self) -> tuple[float, float]:
        error = self._jackknife(lambda rows: np.abs(self._errors[rows]).mean())
        return self._around(self.mae, error, math.inf)

    @property
    def per_class(self) -> list[dict[str, Any]]:
        mae, rmse = np.abs(self._errors).mean(axis=0), np.sqrt(np.square(self._errors).mean(axis=0))
        return self._rows("target", mae=mae, rmse=rmse, r2=self._explained)

    @property
    def notes(self) -> list[str]:
        return ["the model does no better than always giving the mean"] if self.r2 <= 0 else []

    def _wrong(self) -> np.ndarray:
        return np.argsort(-np.abs(self._errors / spread(self.labels)).mean(axis=1), kind="stable")

    def _mistake(self, row: int) -> dict[str, Any]:
        rows = {"label": self.labels[row], "prediction": self.predictions[row]}
        return {key: dict(zip(self.classes, values.tolist(), strict=True)) for key, values in rows.items()}

    def _merit(self, class_weights: np.ndarray | None) -> tuple[float, float]:
        return -self.loss, self._loss_error


class Regress(Task):
    name, loss, evaluation = "regress", MeanSquaredError(), RegressionEvaluation

    @property
    def names(self) -> tuple[str, ...]:
        return ("value",) if self.size == 1 and not self.graph.classes else super().names

    @property
    def convention(self) -> str:
        return "a value for each target, in the units of the training data"

    def adapted(self, labels: np.ndarray, outputs: Callable[[], np.ndarray]) -> Graph:
        """The network learns numbers of about 1, and two fixed layers take them to the targets' mean and spread."""
        if unit_nodes(self.graph):
            return self.graph
        mean, found = pooled(labels, self.shape).mean(axis=0, dtype=np.float64), outputs()
        known = labels[: len(found)]
        if (
            not self.ending.op
            and np.square(found - known, dtype=np.float64).mean() < np.square(mean - known).mean() / 2
        ):
            return self.graph  # it has been trained in these units already
        return with_units(self.graph, self.shapes, spread(pooled(labels, self.shape)), mean)

    def training_loss(self, loss: Loss, labels: np.ndarray) -> Loss:
        return MeanSquaredError(tuple(spread(pooled(labels, self.shape)))) if loss == self.loss else loss

    def chosen(self, outputs: np.ndarray) -> np.ndarray:
        return np.zeros(len(outputs), np.int64)

    def judge(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return outputs, np.full(len(outputs), np.nan, np.float32)

    def conclude(self, labels: np.ndarray, predictions: np.ndarray, **rest: Any) -> Evaluation:
        return RegressionEvaluation(math.nan, labels=labels, predictions=predictions, **rest)

    def records(self, outputs: np.ndarray, top: int) -> list[Record]:
        names = self.names
        return [{"values": dict(zip(names, row, strict=True))} for row in outputs.tolist()]

    @staticmethod
    def columns(record: Record) -> list[tuple[str, object]]:
        return list(record["values"].items())

    @staticmethod
    def words(record: Record) -> list[tuple[str, str]]:
        return [(name, amount(value)) for name, value in record["values"].items()]


def pooled(labels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Targets with a column for each that has units of its own. The pixels of a picture share theirs."""
    return labels if labels.shape[1] in shape else labels.reshape(-1, 1)


def spread(labels: np.ndarray) -> np.ndarray:
    """Each column's standard deviation, or 1 where it has none."""
    deviation = labels.std(axis=0, dtype=np.float64)
    return np.where(deviation > 1e-30, deviation, 1)
