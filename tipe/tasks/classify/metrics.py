"""Computes a classifier's metrics: accuracy, precision, recall, calibration, and their confidence intervals."""

import math
from typing import Any

import numpy as np

from tipe.evaluation import JACKKNIFE_FOLDS, Confusion, Evaluation, Headline, TableRow, known_mean, student_t

Z_95 = 1.96  # standard errors on each side of a 95% interval
IMBALANCE_RATIO = 2  # classes are imbalanced if one has more than this many times the images of another
CALIBRATION_BINS = 10
POOR_CALIBRATION = 0.1  # a higher calibration error gets a warning, unless chance could explain it


def wilson_interval(proportion: float, trials: float) -> tuple[float, float]:
    """Return the 95% Wilson score interval for a `proportion` of successes in so many independent `trials`."""
    centre = proportion * trials + Z_95**2 / 2
    half_width = Z_95 * math.sqrt(trials * proportion * (1 - proportion) + Z_95**2 / 4)
    denominator = trials + Z_95**2
    return max(0, (centre - half_width) / denominator), min(1, (centre + half_width) / denominator)


class ClassifyEvaluation(Evaluation):
    """The evaluation of a classifier, in which `labels` and `predictions` hold a class number for each sample."""

    @property
    def _is_correct(self) -> np.ndarray:
        """Return, for each sample, whether its predicted class is its label."""
        return self.labels == self.predictions

    @property
    def interval(self) -> tuple[float, float]:
        """Return a 95% Wilson interval for the accuracy, widened if samples come in groups of near-duplicates."""
        sample_count = len(self.labels)
        # Every sample has the same weight, and the same chance of being right.
        return self._weighted_interval(np.ones(sample_count), np.full(sample_count, self.accuracy))

    def _weighted_interval(self, weights: np.ndarray, expected: np.ndarray) -> tuple[float, float]:
        """Return a 95% Wilson interval for a weighted accuracy.

        The samples of a group, such as near-duplicates, tend to be right or wrong together. So the interval is for the
        effective sample size: the number of independent samples whose accuracy would vary as much.

        Args:
            weights: Each sample's weight, at any scale.
            expected: Each sample's chance of being right, such as the overall accuracy or its class's recall.
        """
        weights = weights / weights.sum()
        accuracy = float(weights @ expected)
        # Kish's effective size is 1 / the sum of squared weights. Taken over groups it is the lower bound, and over
        # samples the upper one. `group_numbers` has each sample's group.
        squared_group_weights = np.square(np.bincount(self.group_numbers, weights))
        smallest_size = 1 / squared_group_weights.sum()
        largest_size = 1 / np.square(weights).sum()

        # Estimate the accuracy's variance with each group as one observation, and solve variance = p * (1 - p) / size.
        group_residuals = np.bincount(self.group_numbers, weights * (self._is_correct - expected))
        variance = np.square(group_residuals).sum()
        effective_size = accuracy * (1 - accuracy) / variance if variance > 1e-12 else 0
        effective_size = min(effective_size, largest_size)

        # A variance from few groups is uncertain, so the size is shrunk to widen the interval as if Student's t
        # replaced the normal quantile Z_95. The last factor is Bessel's correction. Groups of unequal weight count as
        # fewer, by Satterthwaite's approximation.
        effective_groups = round(squared_group_weights.sum() ** 2 / np.square(squared_group_weights).sum())
        if 1 < effective_groups <= JACKKNIFE_FOLDS:  # `student_t` has values only up to that count
            effective_size *= (Z_95 / student_t(effective_groups)) ** 2 * (1 - 1 / effective_groups)
        return wilson_interval(min(accuracy, 1), max(effective_size, smallest_size))

    @property
    def mean_recall(self) -> float:
        """Return the mean of the classes' recalls, which is the accuracy if every class were equally common."""
        return known_mean(self.recall)

    @property
    def calibration_error(self) -> float:
        """Return the expected calibration error (ECE).

        The samples are sorted into ten bins by their confidence. The result is the gap between a bin's mean confidence
        and its accuracy, averaged over the bins by their sizes.
        """
        summed_gaps = np.bincount(self._confidence_bins, self.confidence - self._is_correct)
        return float(np.abs(summed_gaps).sum() / len(self.labels))

    @property
    def _confidence_bins(self) -> np.ndarray:
        """Return the number of each sample's bin, by its confidence."""
        return np.nan_to_num(self.confidence * CALIBRATION_BINS).clip(0, CALIBRATION_BINS - 1).astype(int)

    @property
    def _chance_calibration_error(self) -> float:
        """Return about the calibration error that a perfectly calibrated model would show on so few samples."""
        variances = np.bincount(self._confidence_bins, (self.confidence * (1 - self.confidence)).clip(0))
        return float(np.sqrt(variances).sum() / len(self.labels))

    @property
    def summary(self) -> list[str]:
        """Return the lines that every task has, and one with the calibration error."""
        return [
            *super().summary,
            f"Calibration error (the gap between confidence and accuracy): {self.calibration_error:.3f}",
        ]

    @property
    def notes(self) -> list[str]:
        """Return the warnings that every task has, and one if the model's confidence is far from its accuracy."""
        notes = super().notes
        if self.calibration_error > max(POOR_CALIBRATION, 2 * self._chance_calibration_error):
            notes.append(
                f"the probabilities cannot be trusted: the calibration error is {self.calibration_error:.2f}. The "
                f"mean confidence is {self.confidence.mean():.0%}, and the accuracy {self.accuracy:.0%}"
            )
        return notes

    @property
    def baseline(self) -> float:
        """Return the accuracy of always predicting the commonest class."""
        return float(np.bincount(self.labels).max() / len(self.labels))

    @property
    def baseline_description(self) -> str:
        """Return a phrase for the baseline that the model is compared with: always predicting the commonest class."""
        commonest = np.bincount(self.labels).argmax()
        return f'always predicting "{self.classes[commonest]}"'

    @property
    def headline(self) -> Headline:
        """Return the accuracy, or the mean recall if the classes are imbalanced, as accuracy hides the rare ones.

        The result is the metric to report first, with its 95% interval and the score of always predicting one class.
        """
        class_sizes = np.bincount(self.labels)
        if class_sizes.max() <= IMBALANCE_RATIO * class_sizes[class_sizes > 0].min():
            return super().headline
        # The mean recall is the accuracy with each sample weighted by 1 / its class's size.
        interval = self._weighted_interval(1 / class_sizes[self.labels], self.recall[self.labels])
        baseline = 1 / np.count_nonzero(class_sizes)
        return Headline("mean_recall", self.mean_recall, interval, baseline)

    @property
    def figures(self) -> dict[str, Any]:
        """Return the results for JSON that every task has, and also the mean recall and the calibration error."""
        return super().figures | {"mean_recall": self.mean_recall, "calibration_error": self.calibration_error}

    @property
    def per_class(self) -> list[TableRow]:
        """Return a dict for each class, with its name, number of images, precision and recall."""
        class_sizes = np.bincount(self.labels, minlength=len(self.classes))
        return self.rows_of(images=class_sizes, precision=self.precision, recall=self.recall)

    @property
    def confusion(self) -> np.ndarray:
        """Return the confusion matrix, as numbers of samples by [true class, predicted class]."""
        class_count = len(self.classes)
        cells = self.labels * class_count + self.predictions
        return np.bincount(cells, minlength=class_count * class_count).reshape(class_count, class_count)

    def most_confused(self, most: int) -> Confusion:
        """Return the confusion matrix of the `most` classes that are most often a mistake's label or prediction."""
        class_count = len(self.classes)
        is_wrong = ~self._is_correct
        involved = np.concatenate([self.labels[is_wrong], self.predictions[is_wrong]])
        numbers = np.sort(np.argsort(-np.bincount(involved, minlength=class_count), kind="stable")[:most])
        # Only these rows are counted, since the whole matrix grows with the square of the classes.
        rows = [np.bincount(self.predictions[self.labels == label], minlength=class_count) for label in numbers]
        return Confusion([self.classes[number] for number in numbers], np.array(rows)[:, numbers])

    def truth(self, row: int) -> object:
        """Return the name of a sample's true class, which stays the same when other classes are added."""
        return self.classes[self.labels[row]]

    @property
    def precision(self) -> np.ndarray:
        """Return, for each class, the share of its predictions that are right; NaN if it is never predicted."""
        return self._accuracy_by_class(self.predictions)

    @property
    def recall(self) -> np.ndarray:
        """Return, for each class, the share of its samples that are predicted correctly; NaN if it has none."""
        return self._accuracy_by_class(self.labels)

    def _accuracy_by_class(self, sample_classes: np.ndarray) -> np.ndarray:
        """Return the accuracy among the samples that `sample_classes` puts in each class; NaN where there are none."""
        class_count = len(self.classes)
        correct = np.bincount(sample_classes, weights=self._is_correct, minlength=class_count)
        totals = np.bincount(sample_classes, minlength=class_count)
        with np.errstate(invalid="ignore"):
            return correct / totals

    def wrong_rows(self) -> np.ndarray:
        """Return the row numbers of the misclassified samples, the most confident first."""
        rows = np.flatnonzero(self.labels != self.predictions)
        return rows[np.argsort(-self.confidence[rows], kind="stable")]

    def mistake(self, row: int) -> TableRow:
        """Return the true and predicted class names of the sample at `row`, and the prediction's probability."""
        return {
            "label": self.classes[self.labels[row]],
            "prediction": self.classes[self.predictions[row]],
            "probability": float(self.confidence[row]),
        }

    def merit(self, class_weights: np.ndarray | None) -> tuple[float, float]:
        """Return the accuracy, with the classes weighted as the loss weights them, and its standard error.

        Training picks its best epoch by it. `class_weights` has a weight for each class, or is None for equal ones.
        """
        class_count = len(self.classes)
        # A stratum is a set of samples of equal weight: each class, or all the samples if there are no weights.
        strata = np.zeros_like(self.labels) if class_weights is None else self.labels
        sizes = np.bincount(strata, minlength=class_count)
        correct = np.bincount(strata, weights=self._is_correct, minlength=class_count)
        shares = sizes if class_weights is None else sizes * class_weights
        shares = shares / (shares.sum() or 1)
        accuracy = float(shares @ (correct / sizes.clip(1)))

        # Each stratum gets one more right and one more wrong sample, so that a perfect score on a few is still
        # uncertain.
        smoothed = (correct + 1) / (sizes + 2)
        variances = smoothed * (1 - smoothed) / (sizes + 2)
        return accuracy, math.sqrt(shares**2 @ variances)
