"""How a classifier did."""

import math
from typing import Any

import numpy as np

from tipe.evaluation import Evaluation

Z = 1.96  # standard errors on each side of a 95% interval


class ClassifyEvaluation(Evaluation):
    """`labels` and `predictions` are class numbers."""

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's."""
        count, p = len(self.labels), self.accuracy
        middle, half = p * count + Z**2 / 2, Z * math.sqrt(count * p * (1 - p) + Z**2 / 4)
        return max(0, (middle - half) / (count + Z**2)), min(1, (middle + half) / (count + Z**2))

    @property
    def per_class(self) -> list[dict[str, Any]]:
        counts = np.bincount(self.labels, minlength=len(self.classes))
        return self.rows_of("class", images=counts, precision=self.precision, recall=self.recall)

    @property
    def confusion(self) -> np.ndarray:
        size = len(self.classes)
        return np.bincount(self.labels * size + self.predictions, minlength=size * size).reshape(size, size)

    @property
    def precision(self) -> np.ndarray:
        """For each class, the share of its predictions that are right; NaN if it is never predicted."""
        return self._share(self.predictions)

    @property
    def recall(self) -> np.ndarray:
        """For each class, the share of its samples that are found; NaN if it has none."""
        return self._share(self.labels)

    def _share(self, classes: np.ndarray) -> np.ndarray:
        right, size = self.labels == self.predictions, len(self.classes)
        with np.errstate(invalid="ignore"):
            return np.bincount(classes, right, size) / np.bincount(classes, minlength=size)

    def wrong_rows(self) -> np.ndarray:
        rows = np.flatnonzero(self.labels != self.predictions)
        return rows[np.argsort(-self.confidence[rows], kind="stable")]

    def mistake(self, row: int) -> dict[str, Any]:
        label, prediction = self.classes[self.labels[row]], self.classes[self.predictions[row]]
        return {"label": label, "prediction": prediction, "probability": float(self.confidence[row])}

    def merit(self, class_weights: np.ndarray | None) -> tuple[float, float]:
        """Accuracy, weighted as the loss is."""
        size, right = len(self.classes), self.labels == self.predictions
        strata = np.zeros_like(self.labels) if class_weights is None else self.labels
        counts, hits = np.bincount(strata, minlength=size), np.bincount(strata, right, size)
        shares = counts * (1 if class_weights is None else class_weights)
        shares = shares / (shares.sum() or 1)
        p = (hits + 1) / (counts + 2)  # so that a perfect score on a few samples is still uncertain
        return float(shares @ (hits / counts.clip(1))), math.sqrt(shares**2 @ (p * (1 - p) / (counts + 2)))
