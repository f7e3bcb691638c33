"""How a classifier did."""

import math
from typing import Any

import numpy as np

from tipe.evaluation import JACKKNIFE_FOLDS, Evaluation, Headline, T, known_mean

Z = 1.96  # standard errors on each side of a 95% interval
UNEVEN = 2  # times as many pictures in one class as in another
BINS = 10  # of probabilities, for the calibration error


def wilson(share: float, count: float) -> tuple[float, float]:
    middle, half = share * count + Z**2 / 2, Z * math.sqrt(count * share * (1 - share) + Z**2 / 4)
    return max(0, (middle - half) / (count + Z**2)), min(1, (middle + half) / (count + Z**2))


class ClassifyEvaluation(Evaluation):
    """`labels` and `predictions` are class numbers."""

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval for the accuracy."""
        return self._interval(np.ones(len(self.labels)), np.full(len(self.labels), self.accuracy))

    def _interval(self, weights: np.ndarray, means: np.ndarray) -> tuple[float, float]:
        """For as many independent pictures as would vary as much: from one for each group to one for each picture."""
        weights, groups = weights / weights.sum(), self.group_numbers
        share = float(weights @ means)
        squares = np.square(np.bincount(groups, weights))
        fewest, most = 1 / squares.sum(), 1 / np.square(weights).sum()
        variance = np.square(np.bincount(groups, weights * ((self.labels == self.predictions) - means))).sum()
        count = min(share * (1 - share) / variance if variance > 1e-12 else 0, most)
        # A few groups tell little of how groups vary. This is Satterthwaite's count of those that matter.
        if 1 < (telling := round(squares.sum() ** 2 / np.square(squares).sum())) <= JACKKNIFE_FOLDS:
            count *= (Z / T[telling - 2]) ** 2 * (1 - 1 / telling)
        return wilson(min(share, 1), max(count, fewest))

    @property
    def mean_recall(self) -> float:
        """The accuracy if every class were as common."""
        return known_mean(self.recall)

    @property
    def calibration_error(self) -> float:
        """How far the predicted class's probability is from the share that is right, over ten bands of it."""
        bands = np.nan_to_num(self.confidence * BINS).clip(0, BINS - 1).astype(int)
        return float(np.abs(np.bincount(bands, self.confidence - (self.labels == self.predictions))).sum() / len(bands))

    @property
    def baseline(self) -> float:
        return float(np.bincount(self.labels).max() / len(self.labels))

    @property
    def trivial(self) -> str:
        return f'always saying "{self.classes[np.bincount(self.labels).argmax()]}"'

    @property
    def headline(self) -> Headline:
        """Where the classes are uneven, the accuracy would hide the rare ones."""
        counts = np.bincount(self.labels)
        if counts.max() <= UNEVEN * counts[counts > 0].min():
            return super().headline
        interval = self._interval(1 / counts[self.labels], self.recall[self.labels])
        return Headline("mean_recall", self.mean_recall, interval, 1 / np.count_nonzero(counts))

    @property
    def figures(self) -> dict[str, Any]:
        return super().figures | {"mean_recall": self.mean_recall, "calibration_error": self.calibration_error}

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
