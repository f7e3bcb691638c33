"""What `Model.evaluate` finds."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from tipe.errors import DataError, whole
from tipe.support.text import amount, listed, percent

Z = 1.96  # standard errors on each side of a 95% interval
FOLDS = 20  # of a jackknife
# Student's t takes the place of Z where the error is itself judged from few folds: from two, three and so on.
T = (12.71, 4.3, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23, 2.2, 2.18, 2.16, 2.14, 2.13, 2.12, 2.11, 2.1, 2.09)
TITLES = {"f1": "F1", "mae": "MAE", "rmse": "RMSE", "r2": "R²", "average_precision": "average precision"}
TITLES |= {"miou": "mean IoU", "iou": "IoU"}
SHARES = ("accuracy", "precision", "recall", "f1", "average_precision", "probability", "miou", "iou")


def show(name: str, value: Any) -> str:
    """A figure of an evaluation, for people to read."""
    if isinstance(value, dict):
        return ", ".join(map(amount, value.values()))
    if isinstance(value, list):
        return ", ".join(value) or "none"
    if isinstance(value, float):
        return percent(value) if name in SHARES else amount(value)
    return f"{value:,}" if isinstance(value, int) else str(value)


def show_metrics(metrics: dict[str, float]) -> str:
    return ", ".join(f"{TITLES.get(name, name)} {show(name, value)}" for name, value in metrics.items())


@dataclass(frozen=True, eq=False)
class Evaluation:
    """How a classifier did. Other tasks give a subclass. The arrays, and `files`, have an entry for each sample."""

    task: ClassVar[str] = "classify"
    chart: ClassVar[str] = "confusion"  # the function of `tipe.plots` that shows it
    _counted: ClassVar[str] = "images"

    accuracy: float
    loss: float
    classes: tuple[str, ...] = field(repr=False)
    labels: np.ndarray = field(repr=False)
    predictions: np.ndarray = field(repr=False)
    confidence: np.ndarray = field(repr=False)  # the probability of the predicted class
    losses: np.ndarray = field(repr=False, default_factory=lambda: np.zeros(0))
    files: tuple[str, ...] | None = field(repr=False, default=None)
    split: str | None = field(repr=False, default=None)  # the part that `tipe.evaluate` used

    @property
    def metrics(self) -> dict[str, float]:
        """The task's figures, the chief one first."""
        return {"accuracy": self.accuracy}

    @property
    def interval(self) -> tuple[float, float]:
        """A 95% interval for the chief figure, from the chance in the choice of samples. Here it is Wilson's."""
        count, p = len(self.labels), self.accuracy
        middle, half = p * count + Z**2 / 2, Z * math.sqrt(count * p * (1 - p) + Z**2 / 4)
        return max(0, (middle - half) / (count + Z**2)), min(1, (middle + half) / (count + Z**2))

    @property
    def per_class(self) -> list[dict[str, Any]]:
        """A row of figures for each class."""
        counts = np.bincount(self._class_labels, minlength=len(self.classes))
        return self._rows("class", images=counts, precision=self.precision, recall=self.recall)

    @property
    def confusion(self) -> np.ndarray:
        """Counts, by [true class, predicted class]."""
        size = len(self.classes)
        return np.bincount(self._class_labels * size + self.predictions, minlength=size * size).reshape(size, size)

    @property
    def precision(self) -> np.ndarray:
        """For each class, the share of its predictions that are right; NaN if it is never predicted."""
        return self._share(self.predictions)

    @property
    def recall(self) -> np.ndarray:
        """For each class, the share of its samples that are found; NaN if it has none."""
        return self._share(self._class_labels)

    @property
    def notes(self) -> list[str]:
        """What the chief figure may hide."""
        missed = [name for name, recall in zip(self.classes, self.recall, strict=True) if recall == 0]
        return [f"the model never finds {listed(missed)}: it got none of those {self._counted} right"] if missed else []

    def mistakes(self, most: int | None = None) -> list[dict[str, Any]]:
        """The samples that it got wrong, worst first: each one's `index`, `file`, `label` and `prediction`."""
        return [
            {"index": row, **({"file": self.files[row]} if self.files else {}), **self._mistake(row)}
            for row in self._wrong()[: None if most is None else whole("most", most, 0)].tolist()
        ]

    def _wrong(self) -> np.ndarray:
        rows = np.flatnonzero(self._class_labels != self.predictions)
        return rows[np.argsort(-self.confidence[rows], kind="stable")]

    def _mistake(self, row: int) -> dict[str, Any]:
        label, prediction = self.classes[self.labels[row]], self.classes[self.predictions[row]]
        return {"label": label, "prediction": prediction, "probability": float(self.confidence[row])}

    def _merit(self, class_weights: np.ndarray | None) -> tuple[float, float]:
        """What makes one epoch better than another, and its standard error: here accuracy, weighted as the loss is."""
        size, right = len(self.classes), self.labels == self.predictions
        strata = np.zeros_like(self.labels) if class_weights is None else self.labels
        counts, hits = np.bincount(strata, minlength=size), np.bincount(strata, right, size)
        shares = counts * (1 if class_weights is None else class_weights)
        shares = shares / (shares.sum() or 1)
        p = (hits + 1) / (counts + 2)  # so that a perfect score on a few samples is still uncertain
        return float(shares @ (hits / counts.clip(1))), math.sqrt(shares**2 @ (p * (1 - p) / (counts + 2)))

    @property
    def _loss_error(self) -> float:
        return float(self.losses.std(dtype=np.float64) / math.sqrt(len(self.losses)))

    def _jackknife(self, figure: Callable[[np.ndarray], float]) -> float:
        """The standard error of a figure, from its value on the rows that are left as each fold is taken out."""
        folds = min(FOLDS, len(self.labels))
        places = np.arange(len(self.labels)) % folds
        return math.sqrt((folds - 1) * np.var([figure(places != fold) for fold in range(folds)])) if folds > 1 else 0

    def _around(self, figure: float, error: float, most: float = 1) -> tuple[float, float]:
        """The 95% interval, from a jackknife's `error`. One sample says nothing."""
        folds = min(FOLDS, len(self.labels))
        half = T[folds - 2] * error if folds > 1 else math.inf
        return max(0, figure - half), min(most, figure + half)

    def _rows(self, title: str, **columns: np.ndarray) -> list[dict[str, Any]]:
        cells = zip(self.classes, *(column.tolist() for column in columns.values()), strict=True)
        return [dict(zip([title, *columns], row, strict=True)) for row in cells]

    @property
    def _class_labels(self) -> np.ndarray:
        if self.labels.ndim != 1:
            raise DataError("per-class figures need a class number for each sample, but these labels are targets")
        return self.labels

    def _share(self, classes: np.ndarray) -> np.ndarray:
        right = self._class_labels == self.predictions
        with np.errstate(invalid="ignore"):
            return np.bincount(classes, right, len(self.classes)) / np.bincount(classes, minlength=len(self.classes))
