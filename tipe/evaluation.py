"""What `Model.evaluate` finds."""

import math
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from tipe.errors import DataError, whole
from tipe.support.text import amount, listed, percent

FOLDS = 20  # of a jackknife
# The standard errors on each side of a 95% interval, by Student's t: from two folds, three and so on.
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


def known_mean(values: np.ndarray) -> float:
    """Of those that are not NaN."""
    return math.nan if np.isnan(values).all() else float(np.nanmean(values))


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """How a model did. Each task has a subclass. The arrays, and `files`, have an entry for each sample."""

    chief: ClassVar[str] = "accuracy"  # the name of the figure that `score` gives. Unless one of SHARES, it is an error
    counted: ClassVar[str] = "images"

    accuracy: float
    loss: float
    classes: tuple[str, ...] = field(repr=False)
    labels: np.ndarray = field(repr=False)
    predictions: np.ndarray = field(repr=False)
    confidence: np.ndarray = field(repr=False)  # the probability of the predicted class
    losses: np.ndarray = field(repr=False, default_factory=lambda: np.zeros(0))
    files: tuple[str, ...] | None = field(repr=False, default=None)
    split: str | None = field(repr=False, default=None)  # the part that `tipe.evaluate` used
    task: str = field(repr=False, default="")

    def __repr__(self) -> str:
        figures = ", ".join(f"{name}={value}" for name, value in {**self.metrics, "loss": self.loss}.items())
        return f"{type(self).__name__}({figures})"

    def score(self, rows: Any = slice(None)) -> float:
        """The chief figure, on some of the samples."""
        return float(np.mean(self.labels[rows] == self.predictions[rows]))

    @property
    def metrics(self) -> dict[str, float]:
        """The task's figures, the chief one first."""
        return {self.chief: self.score()}

    @property
    def error(self) -> float:
        """The standard error of the chief figure, from its value as each fold of a jackknife is left out."""
        folds = min(FOLDS, len(self.labels))
        places = np.arange(len(self.labels)) % folds
        return (
            math.sqrt((folds - 1) * np.var([self.score(places != fold) for fold in range(folds)])) if folds > 1 else 0
        )

    @property
    def loss_error(self) -> float:
        """The standard error of the loss."""
        return float(self.losses.std(dtype=np.float64) / math.sqrt(len(self.losses)))

    @property
    def interval(self) -> tuple[float, float]:
        """A 95% interval for the chief figure, from the chance in the choice of samples. One sample says nothing."""
        folds, score = min(FOLDS, len(self.labels)), self.score()
        half = T[folds - 2] * self.error if folds > 1 else math.inf
        return max(0, score - half), min(1 if self.chief in SHARES else math.inf, score + half)

    def merit(self, class_weights: np.ndarray | None) -> tuple[float, float]:
        """What is higher in a better epoch, and its standard error."""
        return self.score() if self.chief in SHARES else -self.score(), self.error

    @property
    def per_class(self) -> list[dict[str, Any]]:
        """A row of figures for each class."""
        return []

    @property
    def notes(self) -> list[str]:
        """What the chief figure may hide."""
        missed = [row["class"] for row in self.per_class if row.get("recall") == 0]
        return [f"the model never finds {listed(missed)}: it got none of those {self.counted} right"] if missed else []

    def mistakes(self, most: int | None = None) -> list[dict[str, Any]]:
        """The samples that it got wrong, worst first: each one's `index`, `file`, `label` and `prediction`."""
        return [
            {"index": row, **({"file": self.files[row]} if self.files else {}), **self.mistake(row)}
            for row in self.wrong_rows()[: None if most is None else whole("most", most, 0)].tolist()
        ]

    def wrong_rows(self) -> np.ndarray:
        """Worst first."""
        return np.argsort(-self.losses, kind="stable")

    def mistake(self, row: int) -> dict[str, Any]:
        """By default, the label and the prediction have a number for each of the `classes`."""
        rows = {"label": self.labels[row], "prediction": self.predictions[row]}
        return {key: dict(zip(self.classes, values.tolist(), strict=True)) for key, values in rows.items()}

    def rows_of(self, title: str, **columns: np.ndarray) -> list[dict[str, Any]]:
        """For `per_class`."""
        cells = zip(self.classes, *(column.tolist() for column in columns.values()), strict=True)
        return [dict(zip([title, *columns], row, strict=True)) for row in cells]

    @property
    def confusion(self) -> np.ndarray:
        """Counts, by [true class, predicted class], in a task that has them."""
        raise DataError("per-class figures need a class number for each sample, but these labels are targets")

    precision = recall = confusion
