"""Computes a multi-label model's metrics: precision, recall, F1 and average precision for each label."""

import functools

import numpy as np

from tipe.evaluation import ALL_ROWS, Evaluation, RowSelection, TableRow, known_mean

THRESHOLD = 0.5  # a target above it means that the label is present. It is also the default for a probability


class MultilabelEvaluation(Evaluation):
    """The evaluation of a model that gives each image any number of labels.

    Attributes:
        labels: The targets, as (samples, labels). A negative one marks an unknown label, which is not scored.
        predictions: Whether each label is predicted, as booleans of (samples, labels).
        confidence: Each label's probability, as (samples, labels).
        accuracy: The share of single labels that are right, not of whole samples.
    """

    main_metric = "f1"
    class_metric = "f1"

    @functools.cached_property
    def _is_present(self) -> np.ndarray:
        """Return, by [sample, label], whether the ground truth has the label."""
        return self.labels > THRESHOLD

    @functools.cached_property
    def _is_known(self) -> np.ndarray:
        """Return, by [sample, label], whether the ground truth says that the label is either present or absent."""
        return self.labels >= 0  # a negative target marks an unknown label

    @functools.cached_property
    def _is_predicted(self) -> np.ndarray:
        """Return, by [sample, label], whether the model predicts the label and the ground truth is known."""
        return self.predictions & self._is_known

    def _true_positive_share(self, totals: np.ndarray, rows: RowSelection = ALL_ROWS) -> np.ndarray:
        """Return each label's true positives among the samples at `rows`, divided by its entry in `totals`."""
        true_positives = (self._is_present & self.predictions)[rows].sum(axis=0)
        with np.errstate(invalid="ignore"):
            return true_positives / totals

    @property
    def precision(self) -> np.ndarray:
        """Return, for each label, the share of its predictions that are right; NaN if it is never predicted."""
        return self._true_positive_share(self._is_predicted.sum(axis=0))

    @property
    def recall(self) -> np.ndarray:
        """Return, for each label, the share of its samples for which it is predicted; NaN if it has none."""
        return self._true_positive_share(self._is_present.sum(axis=0))

    def _f1_on(self, rows: RowSelection) -> np.ndarray:
        """Return each label's F1 score on the samples at `rows`."""
        present_counts = self._is_present[rows].sum(axis=0)
        predicted_counts = self._is_predicted[rows].sum(axis=0)
        # F1 is the true positives over the mean of the two counts.
        return self._true_positive_share((present_counts + predicted_counts) / 2, rows)

    @property
    def f1(self) -> np.ndarray:
        """Return each label's harmonic mean of precision and recall; NaN if it is neither present nor predicted."""
        return self._f1_on(ALL_ROWS)

    def score(self, rows: RowSelection = ALL_ROWS) -> float:
        """Return the macro F1, which is the mean of the labels' F1 scores, on the samples at `rows`."""
        return known_mean(self._f1_on(rows))

    def curve(self, label: int) -> tuple[np.ndarray, np.ndarray]:
        """Compute one label's precision-recall curve, from the samples for which that label is known.

        Args:
            label: The label's position in `classes`.

        Returns:
            The recalls and the precisions, as the threshold falls through each distinct probability of the label.
        """
        ranking = np.argsort(-self.confidence[:, label], kind="stable")  # `confidence` holds the probabilities
        ranking = ranking[self._is_known[ranking, label]]
        # Samples of equal probability pass a threshold together, so the curve has a point only at the last of them.
        cutoffs = np.flatnonzero(np.diff(self.confidence[ranking, label], append=-1))
        true_positives = np.cumsum(self._is_present[ranking, label])[cutoffs]
        positive_count = true_positives[-1:]  # a slice, since there may be no known sample
        with np.errstate(invalid="ignore"):
            return true_positives / positive_count, true_positives / (cutoffs + 1)

    @functools.cached_property
    def average_precision(self) -> np.ndarray:
        """Return each label's area under its precision-recall `curve`; NaN if no sample has the label."""
        areas = np.full(len(self.classes), np.nan)
        for label in range(len(self.classes)):
            recalls, precisions = self.curve(label)
            if len(recalls):
                areas[label] = np.diff(recalls, prepend=0) @ precisions
        return areas

    @property
    def metrics(self) -> dict[str, float]:
        """Return the F1 score and the average precision by name, each as the mean over the labels."""
        return {"f1": known_mean(self.f1), "average_precision": known_mean(self.average_precision)}

    @property
    def baseline(self) -> float:
        """Return the macro F1 of always predicting every label, over the labels that occur."""
        # That predictor has a recall of 1, and its precision is the label's frequency.
        frequencies = self._is_present.sum(axis=0) / self._is_known.sum(axis=0).clip(1)
        f1 = 2 * frequencies / (1 + frequencies)
        return known_mean(np.where(frequencies > 0, f1, np.nan))

    @property
    def baseline_description(self) -> str:
        """Return a phrase for the trivial predictor that the model's F1 is compared with."""
        return "always predicting every label"

    @property
    def error(self) -> float:
        """Return the standard error of the macro F1, which the base class estimates by a jackknife.

        A few samples may all score alike and so show no error. Hence a heuristic floor, of about 1 / samples.
        """
        # `group_count` is the number of independent samples, in which near-duplicates count once.
        return max(1 / (self.group_count + 2), super().error)

    @property
    def per_class(self) -> list[TableRow]:
        """Return a dict for each label: its name, number of images, precision, recall, F1 and average precision."""
        return self.rows_of(
            images=self._is_present.sum(axis=0),
            precision=self.precision,
            recall=self.recall,
            f1=self.f1,
            average_precision=self.average_precision,
        )

    def wrong_rows(self) -> np.ndarray:
        """Return the row numbers of the samples with any wrong label, the worst first.

        A sample is ranked by the largest gap between a label's probability and its truth, which is 0 or 1.
        """
        rows = np.flatnonzero((self._is_present != self._is_predicted).any(axis=1))
        # `confidence` holds each label's probability. A label whose truth is unknown has no error.
        probability_errors = np.abs(self.confidence - self._is_present) * self._is_known
        worst_errors = probability_errors[rows].max(axis=1, initial=0)
        return rows[np.argsort(-worst_errors, kind="stable")]

    def mistake(self, row: int) -> TableRow:
        """Return the names of the true labels and of the predicted labels of the sample at `row`."""
        return {
            "label": selected_names(self.classes, self._is_present[row]),
            "prediction": selected_names(self.classes, self.predictions[row]),
        }


def selected_names(names: tuple[str, ...], flags: np.ndarray) -> list[str]:
    """Return the `names` whose entry in `flags` is true."""
    return [names[i] for i in np.flatnonzero(flags)]
