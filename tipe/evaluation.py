"""What `Model.evaluate` finds."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from tipe.errors import DataError, whole
from tipe.support.text import amount, html_table, listed, paragraph, percent

JACKKNIFE_FOLDS = 20
# The standard errors on each side of a 95% interval, by Student's t: from two folds, three and so on.
T = (12.71, 4.3, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23, 2.2, 2.18, 2.16, 2.14, 2.13, 2.12, 2.11, 2.1, 2.09)
TITLES = {"f1": "F1", "mae": "MAE", "rmse": "RMSE", "r2": "R²", "average_precision": "average precision"}
TITLES |= {"miou": "mean IoU", "iou": "IoU", "mean_recall": "mean recall"}
TITLES |= {"map50": "mAP50", "map": "mAP50-95", "ap50": "AP50", "ap": "AP50-95", "count_mae": "count error"}
SHARES = (
    "accuracy",
    "precision",
    "recall",
    "f1",
    "average_precision",
    "probability",
    "miou",
    "iou",
    "mean_recall",
    "map50",
    "map",
    "ap50",
    "ap",
)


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


def metric_rows(rows: list[dict[str, Any]]) -> list[list[str]]:
    """The cells of a table, under their headings."""
    return [[TITLES.get(name, name) for name in rows[0]], *([show(*cell) for cell in row.items()] for row in rows)]


def curve_names(history: Sequence[Mapping[str, float]]) -> list[str]:
    """The figures of a history that are worth a curve: the loss, and the task's chief one."""
    own = [name[4:] for name in history[-1] if name.startswith("val_") and name not in ("val_loss", "val_accuracy")]
    names = ["loss", own[0] if own else "accuracy"]
    return [n for n in names if np.isfinite([history[-1].get(key, math.nan) for key in (n, f"val_{n}")]).any()]


def known_mean(values: np.ndarray) -> float:
    """Of those that are not NaN."""
    return math.nan if np.isnan(values).all() else float(np.nanmean(values))


class Headline(NamedTuple):
    """The figure that a result is told by, with its 95% interval, and what the trivial answer gets."""

    name: str
    value: float
    interval: tuple[float, float]
    baseline: float


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """How a model did. Each task has a subclass. The arrays, and `files`, have an entry for each sample."""

    main_metric: ClassVar[str] = (
        "accuracy"  # the name of the figure that `score` gives. Unless one of SHARES, it is an error
    )
    unit: ClassVar[str] = "images"  # of the counts of each class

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
    probabilities: np.ndarray | None = field(repr=False, default=None)  # of each class or label
    groups: np.ndarray | None = field(repr=False, default=None)  # samples that share one count as one in an interval
    folds: int | None = field(repr=False, default=None)  # if it is a cross-validation
    without_copies: "Evaluation | None" = field(repr=False, default=None)  # of those with no near-copy in training

    def __repr__(self) -> str:
        figures = ", ".join(f"{name}={value}" for name, value in {**self.metrics, "loss": self.loss}.items())
        return f"{type(self).__name__}({figures})"

    def score(self, rows: Any = slice(None)) -> float:
        """The chief figure, on some of the samples."""
        return float(np.mean(self.labels[rows] == self.predictions[rows]))

    @property
    def metrics(self) -> dict[str, float]:
        """The task's figures, the chief one first."""
        return {self.main_metric: self.score()}

    @property
    def figures(self) -> dict[str, Any]:
        """All of them, as JSON has them."""
        found = {"accuracy": self.accuracy, **self.metrics, "baseline": self.baseline, "interval": self.interval}
        clean = {"without_copies": self.without_copies.figures} if self.without_copies else {}
        return found | {"loss": self.loss, "images": len(self.labels), "groups": self.group_count} | clean

    @property
    def baseline(self) -> float:
        """The chief figure of the `trivial` answer."""
        return math.nan

    @property
    def trivial(self) -> str:
        """The best answer that needs no picture, in words."""
        return "always giving the same answer"

    @property
    def headline(self) -> Headline:
        return Headline(self.main_metric, self.score(), self.interval, self.baseline)

    @functools.cached_property
    def group_numbers(self) -> np.ndarray:
        return np.arange(len(self.labels)) if self.groups is None else np.unique(self.groups, return_inverse=True)[1]

    @property
    def group_count(self) -> int:
        return int(self.group_numbers.max(initial=-1)) + 1

    @property
    def summary(self) -> list[str]:
        """Sentences on how far the headline can be trusted."""
        name, _, ends, baseline = self.headline
        low, high = (show(name, float(end)) for end in ends)
        title, count = TITLES.get(name, name), len(self.labels)
        counting = f", counting {self.group_count:,} groups of like images" if self.group_count < count else ""
        lines = [f"The true {title} is likely between {low} and {high} (95% interval{counting})."]
        if not math.isnan(baseline):
            lines.append(f"{self.trivial[0].upper()}{self.trivial[1:]} gets {show(name, baseline)}.")
        if clean := self.without_copies:
            lines.append(
                f"{count - len(clean.labels):,} of the {count:,} images have a near-copy in training. "
                f"On the other {len(clean.labels):,}: {show_metrics(clean.shown)}."
            )
        return lines

    @property
    def shown(self) -> dict[str, float]:
        """The metrics, behind the headline."""
        return {self.headline.name: self.headline.value} | self.metrics

    def _repr_html_(self) -> str:
        lines = [f"{show_metrics(self.shown)}, on {len(self.labels):,} images.", *self.summary, *self.notes]
        return "".join(map(paragraph, lines)) + (html_table(metric_rows(self.per_class)) if self.per_class else "")

    @property
    def error(self) -> float:
        """The standard error of the chief figure, from its value as each fold of a jackknife is left out."""
        folds = min(JACKKNIFE_FOLDS, self.group_count)
        places = self.group_numbers % folds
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
        folds, score = min(JACKKNIFE_FOLDS, self.group_count), self.score()
        half = T[folds - 2] * self.error if folds > 1 else math.inf
        return max(0, score - half), min(1 if self.main_metric in SHARES else math.inf, score + half)

    def merit(self, class_weights: np.ndarray | None) -> tuple[float, float]:
        """What is higher in a better epoch, and its standard error."""
        return self.score() if self.main_metric in SHARES else -self.score(), self.error

    @property
    def per_class(self) -> list[dict[str, Any]]:
        """A row of figures for each class."""
        return []

    @property
    def notes(self) -> list[str]:
        """What the chief figure may hide."""
        missed = [row["class"] for row in self.per_class if row.get("recall") == 0]
        notes = [f"the model never finds {listed(missed)}: it got none of those {self.unit} right"] if missed else []
        name, value, (low, high), baseline = self.headline
        title = TITLES.get(name, name)
        if low <= baseline if name in SHARES else high >= baseline:
            is_worse = value <= baseline if name in SHARES else value >= baseline
            notes.append(
                f"the model {'does' if is_worse else 'may do'} no better than guessing: its {title} is "
                f"{show(name, value)}, and {self.trivial} gets {show(name, baseline)}"
            )
        if (clean := self.without_copies) and abs(clean.score() - self.score()) > self.error:
            notes.append(f"near-copies of training images change the figure: without them, {show_metrics(clean.shown)}")
        return notes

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
