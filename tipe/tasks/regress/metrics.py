"""How a regression did."""

import functools
import math
from typing import Any

import numpy as np

from tipe.evaluation import Evaluation, known_mean

TIE = 0.01  # of the loss, as its standard error between two epochs


class RegressionEvaluation(Evaluation):
    """`labels` and `predictions` have a column for each target. `accuracy` and `confidence` are NaN."""

    main_metric = "mae"

    @functools.cached_property
    def _errors(self) -> np.ndarray:
        return np.subtract(self.predictions, self.labels, dtype=np.float64)

    @property
    def mae(self) -> float:
        """The mean absolute error."""
        return self.score()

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
        return known_mean(self._explained)

    @property
    def metrics(self) -> dict[str, float]:
        return {"mae": self.mae, "rmse": self.rmse, "r2": self.r2}

    def score(self, rows: Any = slice(None)) -> float:
        return float(np.abs(self._errors[rows]).mean())

    @property
    def per_class(self) -> list[dict[str, Any]]:
        mae, rmse = np.abs(self._errors).mean(axis=0), np.sqrt(np.square(self._errors).mean(axis=0))
        return self.rows_of("target", mae=mae, rmse=rmse, r2=self._explained)

    @property
    def baseline(self) -> float:
        return float(np.abs(self.labels - np.median(self.labels, axis=0)).mean(dtype=np.float64))

    @property
    def trivial(self) -> str:
        return "always giving the median"

    @property
    def notes(self) -> list[str]:
        return ["the model does no better than always giving the mean"] if self.r2 <= 0 else super().notes

    def wrong_rows(self) -> np.ndarray:
        return np.argsort(-np.abs(self._errors / spread(self.labels)).mean(axis=1), kind="stable")

    def merit(self, class_weights: np.ndarray | None) -> tuple[float, float]:
        """Every epoch is tried on the same pictures, so their losses differ by far less chance than either has."""
        return -self.loss, TIE * self.loss


def spread(labels: np.ndarray) -> np.ndarray:
    """Each column's standard deviation, or 1 where it has none."""
    deviation = labels.std(axis=0, dtype=np.float64)
    return np.where(deviation > 1e-30, deviation, 1)
