"""Holds the result of `Model.evaluate`, and formats its metrics for people to read.

Terms:
    main metric: The one number that a task is scored by, such as the accuracy or the MAE.
    baseline: A metric's value for a trivial predictor that ignores the image.
    headline: The metric that is reported first. It is the main metric, unless that would mislead.
    group: Samples that are not independent, such as near-duplicates. A group counts once in an interval.
    jackknife: An estimate of a metric's standard error, from how it varies as each fold of the samples is left out.
"""

import functools
import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from tipe.errors import DataError, check_int
from tipe.support.text import html_table, listed, paragraph, percent, show_number

RowSelection = slice | np.ndarray  # a slice of the samples, their row numbers, or a boolean for each
TableRow = dict[str, Any]  # cells by column name: text, numbers, or lists and dicts of them
ALL_ROWS = slice(None)

JACKKNIFE_FOLDS = 20
# Student's t for a two-sided 95% interval, from 2 observations up to JACKKNIFE_FOLDS.
STUDENT_T = (
    12.71, 4.3, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23, 2.2, 2.18, 2.16, 2.14, 2.13, 2.12, 2.11, 2.1, 2.09,
)  # fmt: skip
# What people see in place of a metric's key. A key that is not listed is shown as it is.
TITLES = {
    "f1": "F1",
    "mae": "MAE",
    "rmse": "RMSE",
    "r2": "R²",
    "average_precision": "average precision",
    "miou": "mean IoU",
    "iou": "IoU",
    "mean_recall": "mean recall",
    "map50": "mAP50",
    "map": "mAP50-95",
    "ap50": "AP50",
    "ap": "AP50-95",
    "count_mae": "count error",
    "psnr": "PSNR",
    "error": "mean error",
    "median_error": "median error",
    "pck": "PCK",
    "calibration_error": "calibration error",
}
# The metrics that run from 0 to 1, where higher is better. They are shown as percentages.
PERCENT_METRICS = (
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
    "pck",
    "visibility",
)
HIGHER_IS_BETTER = (*PERCENT_METRICS, "psnr", "r2")  # any other main metric is an error
RELATIVE_LOSS_ERROR = 0.01  # the share of a loss that is taken as its standard error when epochs are compared
NO_CLASS_NUMBERS = "per-class metrics need a class number for each sample, but these labels are targets"


def title_of(name: str) -> str:
    """Return the title that a metric is shown under, such as "mean IoU" for "miou"."""
    return TITLES.get(name, name)


def show(name: str, value: object) -> str:
    """Return a metric or a table cell as text. A float is a percentage if `name` is in PERCENT_METRICS.

    A dict is a regression's number for each target, and a list is the names of an image's labels.
    """
    if isinstance(value, dict):
        return ", ".join(map(show_number, value.values()))
    if isinstance(value, list):
        return ", ".join(value) or "none"
    if isinstance(value, float):
        # A metric of one of several outputs has that output's name before it, as in "digit.accuracy".
        return percent(value) if name.rpartition(".")[2] in PERCENT_METRICS else show_number(value)
    if isinstance(value, int):
        return f"{value:,}"
    return str(value)


def show_metrics(metrics: dict[str, float]) -> str:
    """Return metrics as one line, such as "mean recall 50.00%, accuracy 80.00%"."""
    return ", ".join(f"{title_of(name)} {show(name, value)}" for name, value in metrics.items())


def metric_rows(rows: list[TableRow]) -> list[list[str]]:
    """Return a table as text: a row of headings, and then the formatted cells of each of `rows`."""
    table = [[title_of(name) for name in rows[0]]]
    for row in rows:
        table.append([show(name, value) for name, value in row.items()])
    return table


def curve_names(history: Sequence[Mapping[str, float]]) -> list[str]:
    """Return the names of the metrics to plot from a training history: "loss", and the task's main metric.

    A metric is left out if the last epoch has no finite value of it, in training or in validation.
    """
    last_epoch = history[-1]
    validated = [key.removeprefix("val_") for key in last_epoch if key.startswith("val_")]
    task_metrics = [name for name in validated if name not in ("loss", "accuracy")]
    main_metric = task_metrics[0] if task_metrics else "accuracy"  # an epoch lists the main metric first

    names = []
    for name in ("loss", main_metric):
        values = [last_epoch.get(name, math.nan), last_epoch.get(f"val_{name}", math.nan)]
        if np.isfinite(values).any():
            names.append(name)
    return names


def known_mean(values: np.ndarray) -> float:
    """Return the mean of the values that are not NaN. If all are NaN, return NaN without a warning."""
    return math.nan if np.isnan(values).all() else float(np.nanmean(values))


def student_t(count: int) -> float:
    """Return the half-width of a 95% interval, in standard errors, for a `count` of 2 to 20 observations."""
    return STUDENT_T[count - 2]  # the table starts at 2 observations


class Headline(NamedTuple):
    """The metric that an evaluation reports first.

    Attributes:
        name: The metric's key, such as "accuracy".
        value: The model's score.
        interval: The low and high ends of a 95% confidence interval for `value`.
        baseline: The score of a trivial predictor, or NaN if the task has none.
    """

    name: str
    value: float
    interval: tuple[float, float]
    baseline: float


class Confusion(NamedTuple):
    """A confusion matrix for some `classes`: the `counts` by [true class, predicted class]."""

    classes: list[str]
    counts: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """A model's predictions on a data set, and the metrics that follow from them.

    `Model.evaluate` and `tipe.evaluate` return one. Each task has a subclass, which adds that task's metrics and says
    how the arrays are shaped. Every array, and `files`, has one entry for each sample.

    Attributes:
        accuracy: The share of correct predictions, or NaN in a task that has no accuracy.
        loss: The loss over the whole data set.
        classes: The names of the classes, labels or regression targets.
        labels: The ground truth.
        predictions: What the model predicted.
        confidence: For a classifier, the probability of the predicted class.
        losses: Each sample's loss.
        files: Each sample's file, or None if the images did not come from files.
        split: The name of the split that `tipe.evaluate` used, or None.
        task: The task's name, such as "classify".
        probabilities: The probability of each class or label, or None in a task that has none.
        groups: Each sample's group number, or None. The samples of a group count as one in an interval.
        folds: The number of folds if this is a cross-validation, and otherwise None.
        without_copies: The evaluation of only the samples that have no near-duplicate in the training data, or None.

    Example:
        >>> model = tipe.Model([nn.Flatten(), nn.Dense(2)], input_shape=(1, 4, 4))
        >>> data = tipe.data.Dataset(np.zeros((4, 1, 4, 4), np.float32), [0, 1, 0, 1])
        >>> evaluation = model.evaluate(data)
        >>> evaluation.metrics
        {'accuracy': 0.5}
        >>> evaluation.confusion.shape
        (2, 2)
        >>> len(evaluation.mistakes())
        2
    """

    # The name of the metric that `score` returns. Outside HIGHER_IS_BETTER, it is an error.
    main_metric: ClassVar[str] = "accuracy"
    unit: ClassVar[str] = "images"  # what is counted for each class
    row_noun: ClassVar[str] = "class"  # what each of `classes` is
    class_metric: ClassVar[str] = "recall"  # the column of `per_class` that tells how weak a class is

    accuracy: float
    loss: float
    classes: tuple[str, ...] = field(repr=False)
    labels: np.ndarray = field(repr=False)
    predictions: np.ndarray = field(repr=False)
    confidence: np.ndarray = field(repr=False)
    losses: np.ndarray = field(repr=False, default_factory=lambda: np.zeros(0))
    files: tuple[str, ...] | None = field(repr=False, default=None)
    split: str | None = field(repr=False, default=None)
    task: str = field(repr=False, default="")
    probabilities: np.ndarray | None = field(repr=False, default=None)
    groups: np.ndarray | None = field(repr=False, default=None)
    folds: int | None = field(repr=False, default=None)
    without_copies: "Evaluation | None" = field(repr=False, default=None)

    def __repr__(self) -> str:
        values = {**self.metrics, "loss": self.loss}
        arguments = ", ".join(f"{name}={value}" for name, value in values.items())
        return f"{type(self).__name__}({arguments})"

    def _repr_html_(self) -> str:
        """Return the HTML that a notebook shows: the metrics, the summary, the notes and the per-class table."""
        lines = [f"{show_metrics(self.shown)}, on {len(self.labels):,} images.", *self.summary, *self.notes]
        html = "".join(map(paragraph, lines))
        if self.per_class:
            html += html_table(metric_rows(self.per_class))
        return html

    def score(self, rows: RowSelection = ALL_ROWS) -> float:
        """Compute the task's main metric on some of the samples.

        Args:
            rows: A slice, an array of row numbers, or a boolean for each sample. By default, all the samples.

        Returns:
            The value of the metric that `main_metric` names, which by default is the accuracy.
        """
        return float(np.mean(self.labels[rows] == self.predictions[rows]))

    @property
    def metrics(self) -> dict[str, float]:
        """Return the task's metrics by name, with the main metric first."""
        return {self.main_metric: self.score()}

    @property
    def shown(self) -> dict[str, float]:
        """Return the metrics in the order in which they are printed: the headline, and then the rest.

        The headline is the task's main metric, or another one where that would mislead, as with imbalanced classes.
        """
        return {self.headline.name: self.headline.value} | self.metrics

    @property
    def figures(self) -> dict[str, Any]:
        """Return what `--json` and results.json hold: the metrics, baseline, interval, loss and sample counts.

        "without_copies" holds the same for only the samples that have no near-duplicate in the training data.
        """
        results: dict[str, Any] = {
            "accuracy": self.accuracy,
            **self.metrics,
            "baseline": self.baseline,
            "interval": self.interval,
            "loss": self.loss,
            "images": len(self.labels),
            "groups": self.group_count,
        }
        if self.without_copies:
            results["without_copies"] = self.without_copies.figures
        return results

    @property
    def baseline(self) -> float:
        """Return the main metric of the best predictor that ignores the image, or NaN if the task has none."""
        return math.nan

    @property
    def baseline_description(self) -> str:
        """Return a phrase for the best predictor that ignores the image, such as 'always predicting "cat"'."""
        return "the same prediction for every image"

    @property
    def headline(self) -> Headline:
        """Return the metric to report first, with its interval and baseline. By default it is the main metric.

        The main metric is the one that `score` computes. The baseline is its value for a predictor that ignores the
        image.
        """
        return Headline(self.main_metric, self.score(), self.interval, self.baseline)

    @functools.cached_property
    def group_numbers(self) -> np.ndarray:
        """Return each sample's group, numbered from 0 without gaps. Without `groups`, each sample is a group.

        A group is a set of samples that are not independent, such as near-duplicates.
        """
        if self.groups is None:
            return np.arange(len(self.labels))
        _, numbers = np.unique(self.groups, return_inverse=True)
        return numbers

    @property
    def group_count(self) -> int:
        """Return the number of independent groups of samples. Near-duplicates, for example, make one group."""
        return int(self.group_numbers.max(initial=-1)) + 1

    @property
    def error(self) -> float:
        """Return the standard error of the main metric, by a jackknife over folds of whole groups.

        A group is a set of dependent samples, such as near-duplicates. The error is 0 if there is only one group.
        """
        fold_count = min(JACKKNIFE_FOLDS, self.group_count)
        if fold_count <= 1:
            return 0
        sample_folds = self.group_numbers % fold_count
        scores = [self.score(sample_folds != left_out) for left_out in range(fold_count)]
        return math.sqrt((fold_count - 1) * np.var(scores))

    @property
    def loss_error(self) -> float:
        """Return the standard error of the mean loss."""
        return float(self.losses.std(dtype=np.float64) / math.sqrt(len(self.losses)))

    @property
    def interval(self) -> tuple[float, float]:
        """Return the ends of a 95% confidence interval for the main metric.

        It allows for the luck of which samples are in the test set, but not for that of training. Dependent samples,
        such as near-duplicates, count as one group. With a single group, the interval is the metric's whole range.
        """
        fold_count = min(JACKKNIFE_FOLDS, self.group_count)  # those of the jackknife that gives `error`
        score = self.score()
        half_width = student_t(fold_count) * self.error if fold_count > 1 else math.inf
        highest = 1 if self.main_metric in PERCENT_METRICS else math.inf  # a share, or else an error of any size
        return max(0, score - half_width), min(highest, score + half_width)

    def merit(self, class_weights: np.ndarray | None) -> tuple[float, float]:
        """Compute the value by which training picks its best epoch.

        Args:
            class_weights: The loss's weight for each class, or None. Only a classifier's evaluation uses them.

        Returns:
            A value that is higher for a better model, and its standard error. By default the value is the main
            metric, negated if lower is better.
        """
        value = self.score() if self.main_metric in HIGHER_IS_BETTER else -self.score()
        return value, self.error

    @property
    def summary(self) -> list[str]:
        """Return lines on how far to trust the headline: its interval, its baseline, and any near-duplicates.

        The headline is the metric that is reported first, and its baseline is the score of a predictor that ignores the
        image. `without_copies` evaluates only the samples that have no near-duplicate in the training data.
        """
        name, _, interval, baseline = self.headline
        title = title_of(name)
        low, high = (show(name, float(end)) for end in interval)
        image_count = len(self.labels)

        method = "95% interval"
        if self.group_count < image_count:
            method += f", from {self.group_count:,} independent groups of images"
        lines = [f"The true {title} is likely between {low} and {high} ({method})."]
        if not math.isnan(baseline):
            lines.append(f"Baseline {title} ({self.baseline_description}): {show(name, baseline)}")
        if self.without_copies:
            unseen_count = len(self.without_copies.labels)
            lines.append(
                f"Training had near-duplicates of {image_count - unseen_count:,} of the {image_count:,} images. "
                f"On the other {unseen_count:,}: {show_metrics(self.without_copies.shown)}."
            )
        return lines

    @property
    def notes(self) -> list[str]:
        """Return warnings of what the headline, the metric that is reported first, may hide.

        They tell of classes with a recall of 0, of an interval that reaches the baseline, and of near-duplicates of
        training images that move the main metric by more than its standard error.
        """
        notes = []
        missed_classes = [row[self.row_noun] for row in self.per_class if row.get("recall") == 0]
        if missed_classes:
            notes.append(f"the model never finds {listed(missed_classes)}: it got none of those {self.unit} right")

        name, value, (low, high), baseline = self.headline
        if name in HIGHER_IS_BETTER:
            is_no_better = value <= baseline
            may_be_no_better = low <= baseline
        else:
            is_no_better = value >= baseline
            may_be_no_better = high >= baseline
        if may_be_no_better:
            verb = "does" if is_no_better else "may do"
            title = title_of(name)
            notes.append(
                f"the model {verb} no better than guessing: its {title} is {show(name, value)}, "
                f"and the baseline {title} ({self.baseline_description}) is {show(name, baseline)}"
                + ("" if is_no_better else ", but so few independent images leave room for chance")
            )

        unseen = self.without_copies  # the evaluation without those near-duplicates, or None
        if unseen and abs(unseen.score() - self.score()) > self.error:
            notes.append(
                f"near-duplicates of training images change the score: without them, {show_metrics(unseen.shown)}"
            )
        return notes

    def mistakes(self, most: int | None = None) -> list[TableRow]:
        """List the samples that the model got wrong, worst first.

        Args:
            most: The greatest number of samples to list. By default, there is no limit.

        Returns:
            A dict for each sample, with its "index" in the data, its "file" if it has one, and what went wrong.
            That is its "label" and "prediction" in most tasks, its "miou" in segmentation, the numbers of
            "missed" objects and "false alarms" in detection, and the worst "point" with its "distance" for keypoints.

        Raises:
            ArgumentError: `most` is not a whole number of 0 or more.
        """
        limit = None if most is None else check_int("most", most, 0)
        mistakes = []
        for row in self.wrong_rows()[:limit].tolist():
            source: TableRow = {"index": row}
            if self.files:
                source["file"] = self.files[row]
            mistakes.append(source | self.mistake(row))
        return mistakes

    def wrong_rows(self) -> np.ndarray:
        """Return the row numbers of the mistakes, worst first. By default that is every sample, by falling loss."""
        return np.argsort(-self.losses, kind="stable")

    def mistake(self, row: int) -> TableRow:
        """Describe what went wrong with one sample, for `mistakes`.

        Args:
            row: The sample's row number.

        Returns:
            By default, its "label" and its "prediction", each a dict with a number for each name in `classes`.
        """
        return {
            "label": dict(zip(self.classes, self.labels[row].tolist(), strict=True)),
            "prediction": dict(zip(self.classes, self.predictions[row].tolist(), strict=True)),
        }

    @property
    def per_class(self) -> list[TableRow]:
        """Return a dict of metrics for each class, or an empty list in a task that has no such metrics."""
        return []

    def _strengths(self, rows: list[TableRow]) -> np.ndarray:
        """Return a number for each row of `per_class` that is lowest for the weakest, and NaN for an untested one."""
        values = np.array([row.get(self.class_metric, math.nan) for row in rows], float)
        return values if self.class_metric in HIGHER_IS_BETTER else -values

    def weakest_of(self, rows: list[TableRow]) -> int | None:
        """Return the number of the row that scores worst, or None if none scores worse than another.

        Args:
            rows: Some or all of the rows of `per_class`.
        """
        strengths = self._strengths(rows)
        return int(np.nanargmin(strengths)) if len(set(strengths[~np.isnan(strengths)])) > 1 else None

    def weakest_rows(self, most: int) -> list[TableRow]:
        """Return the rows of `per_class` that score worst, in their usual order.

        Args:
            most: The greatest number of rows.
        """
        rows = self.per_class
        return [rows[number] for number in np.sort(np.argsort(self._strengths(rows), kind="stable")[:most])]

    def most_confused(self, most: int) -> Confusion | None:
        """Return the confusion matrix of the classes that are in the most mistakes, or None if the task has none.

        Args:
            most: The greatest number of classes.
        """
        return None

    def truth(self, row: int) -> object:
        """Return one sample's label as plain values, which are equal in every run that has the same label.

        Args:
            row: The sample's row number.
        """
        return self.classes, zlib.crc32(self.labels[row].tobytes())

    def rows_of(self, **columns: np.ndarray) -> list[TableRow]:
        """Turn columns of per-class values into the table that `per_class` returns.

        Args:
            **columns: The columns after that of the names, by their headings, each with a value for every class.

        Returns:
            A dict for each class, from heading to value.
        """
        headings = [self.row_noun, *columns]
        values = [column.tolist() for column in columns.values()]
        return [dict(zip(headings, cells, strict=True)) for cells in zip(self.classes, *values, strict=True)]

    @property
    def confusion(self) -> np.ndarray:
        """Return the confusion matrix, as counts by [true class, predicted class].

        Raises:
            DataError: The task has no confusion matrix.
        """
        raise DataError(NO_CLASS_NUMBERS)

    @property
    def precision(self) -> np.ndarray:
        """Return each class's precision: the share of its predictions that are right.

        Raises:
            DataError: The task has no classes.
        """
        raise DataError(NO_CLASS_NUMBERS)

    @property
    def recall(self) -> np.ndarray:
        """Return each class's recall: the share of its true instances that the model finds.

        Raises:
            DataError: The task has no classes.
        """
        raise DataError(NO_CLASS_NUMBERS)


@dataclass(frozen=True, eq=False, repr=False)
class LossEvaluation(Evaluation):
    """An evaluation that goes by the loss: of an objective, or of a model with labels for several outputs.

    It has no `labels` or `predictions` of its own. Index it by an output's number to get that output's evaluation.

    Attributes:
        logged: The mean of each value that an objective logs, or each output's metrics as "OUTPUT.METRIC".
        outputs: The evaluation of each of a model's outputs.
    """

    main_metric = "loss"

    logged: dict[str, float] = field(default_factory=dict)
    outputs: tuple[Evaluation, ...] = ()

    @classmethod
    def of(cls, losses: np.ndarray, logged: dict[str, float], outputs: Sequence[Evaluation] = ()) -> "LossEvaluation":
        """Return the evaluation that has these `losses`, one for each sample."""
        unknown = np.full(len(losses), np.nan, np.float32)
        loss = float(losses.mean(dtype=np.float64))
        return cls(math.nan, loss, (), unknown, unknown, unknown, losses, logged=logged, outputs=tuple(outputs))

    def __getitem__(self, output: int) -> Evaluation:
        return self.outputs[output]

    def score(self, rows: RowSelection = ALL_ROWS) -> float:
        """Return the mean loss of the samples at `rows`."""
        return float(self.losses[rows].mean(dtype=np.float64))

    @property
    def metrics(self) -> dict[str, float]:
        """Return the values that an objective logs, or each output's metrics."""
        return dict(self.logged)

    def merit(self, class_weights: np.ndarray | None) -> tuple[float, float]:
        """Return the negated loss, by which the best epoch is picked, and 1% of its size as its standard error."""
        return -self.loss, RELATIVE_LOSS_ERROR * abs(self.loss)

    def mistake(self, row: int) -> TableRow:
        """Return one sample's loss, for `mistakes`."""
        return {"loss": float(self.losses[row])}
