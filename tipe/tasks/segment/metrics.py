"""Computes a segmentation model's metrics (IoU, precision and recall) from confusion matrices of pixels."""

from typing import Any

import numpy as np

from tipe.evaluation import ALL_ROWS, Confusion, Evaluation, RowSelection, TableRow, known_mean

# A few images cannot show how noisy a metric is. With these floors under the standard errors, two epochs that are
# this close are taken as equal.
LEAST_MIOU_ERROR = 0.002
LEAST_RELATIVE_LOSS_ERROR = 0.02  # as a share of the loss


def class_ious(confusion: np.ndarray) -> np.ndarray:
    """Return each class's intersection over union from a confusion matrix; NaN if it is never true or predicted."""
    intersections = confusion.diagonal()
    unions = confusion.sum(axis=0) + confusion.sum(axis=1) - intersections
    with np.errstate(invalid="ignore"):
        return intersections / unions


def confusion_of(true_mask: np.ndarray, predicted_mask: np.ndarray, class_count: int) -> np.ndarray:
    """Return the numbers of pixels by [true class, predicted class], without those whose label is 255 (ignored)."""
    cell_count = class_count * class_count
    cells = true_mask.astype(np.int32) * class_count + predicted_mask
    counts = np.bincount(cells.ravel(), minlength=cell_count)
    return counts[:cell_count].reshape(class_count, class_count)  # the ignored pixels fall past the last cell


class SegmentEvaluation(Evaluation):
    """The evaluation of a segmentation model. It holds counts of pixels rather than masks.

    Attributes:
        labels: The numbers of ground-truth pixels, by [image, class].
        predictions: Each image's confusion matrix, by [image, true class, predicted class].
        accuracy: The share of pixels that are right.
    """

    main_metric = "miou"
    unit = "pixels"
    class_metric = "iou"

    def score(self, rows: RowSelection = ALL_ROWS) -> float:
        """Return the mean IoU over the classes, with the pixels of the images at `rows` pooled.

        `predictions` holds a confusion matrix for each image.
        """
        return known_mean(class_ious(self.predictions[rows].sum(axis=0)))

    @property
    def confusion(self) -> np.ndarray:
        """Return the numbers of pixels in all the images, by [true class, predicted class]."""
        return self.predictions.sum(axis=0)  # `predictions` holds each image's confusion matrix

    def most_confused(self, most: int) -> Confusion:
        """Return the confusion matrix of the `most` classes that have the most wrong pixels."""
        counts = self.confusion
        wrong_pixels = counts.sum(axis=0) + counts.sum(axis=1) - 2 * counts.diagonal()
        numbers = np.sort(np.argsort(-wrong_pixels, kind="stable")[:most])
        return Confusion([self.classes[number] for number in numbers], counts[np.ix_(numbers, numbers)])

    @property
    def iou(self) -> np.ndarray:
        """Return each class's intersection over union in all the images; NaN if it is never true or predicted."""
        return class_ious(self.confusion)

    @property
    def miou(self) -> float:
        """Return the mean of the classes' IoUs, without those that are NaN."""
        return known_mean(self.iou)

    @property
    def baseline(self) -> float:
        """Return the mean IoU of predicting the commonest class for every pixel."""
        # That class's IoU is its share of the pixels, and every other class that occurs has 0.
        class_pixels = self.labels.sum(axis=0)  # `labels` counts the true pixels by [image, class]
        return float(class_pixels.max() / max(1, class_pixels.sum() * np.count_nonzero(class_pixels)))

    @property
    def baseline_description(self) -> str:
        """Return a phrase for the baseline's predictor, which names the commonest class."""
        commonest = self.labels.sum(axis=0).argmax()  # `labels` counts the true pixels by [image, class]
        return f'predicting "{self.classes[commonest]}" for every pixel'

    @property
    def precision(self) -> np.ndarray:
        """Return, for each class, the share of its predicted pixels that are right; NaN if it has none."""
        with np.errstate(invalid="ignore"):
            return self.confusion.diagonal() / self.confusion.sum(axis=0)

    @property
    def recall(self) -> np.ndarray:
        """Return, for each class, the share of its true pixels that are predicted correctly; NaN if it has none."""
        with np.errstate(invalid="ignore"):
            return self.confusion.diagonal() / self.confusion.sum(axis=1)

    @property
    def per_class(self) -> list[TableRow]:
        """Return a dict for each class, with its name, number of pixels, IoU, precision and recall."""
        class_pixels = self.labels.sum(axis=0)  # `labels` counts the true pixels by [image, class]
        return self.rows_of(pixels=class_pixels, iou=self.iou, precision=self.precision, recall=self.recall)

    def wrong_rows(self) -> np.ndarray:
        """Return the row numbers of all the images, the lowest mean IoU first."""
        image_mious = [known_mean(class_ious(confusion)) for confusion in self.predictions]
        return np.argsort(image_mious, kind="stable")

    def mistake(self, row: int) -> TableRow:
        """Return the mean IoU of the image at `row`, under the key "miou"."""
        return {"miou": known_mean(class_ious(self.predictions[row]))}  # from the image's confusion matrix

    @property
    def error(self) -> float:
        """Return the jackknife's standard error of the mean IoU, but at least LEAST_MIOU_ERROR.

        A few images cannot show how noisy the metric is, hence the floor.
        """
        return max(LEAST_MIOU_ERROR, super().error)

    @property
    def loss_error(self) -> float:
        """Return the standard error of the mean loss, but at least LEAST_RELATIVE_LOSS_ERROR times the loss.

        A few images cannot show how noisy the loss is, hence the floor.
        """
        return max(LEAST_RELATIVE_LOSS_ERROR * self.loss, super().loss_error)


def evaluation_of(confusions: np.ndarray, **other_fields: Any) -> SegmentEvaluation:
    """Return an evaluation whose accuracy, labels and predictions come from each image's confusion matrix.

    Args:
        confusions: Numbers of pixels, by [image, true class, predicted class].
        **other_fields: The rest of the fields of `Evaluation`, such as `loss` and `classes`.
    """
    correct_pixels = confusions.sum(axis=0).trace()
    accuracy = float(correct_pixels / max(1, confusions.sum()))
    return SegmentEvaluation(accuracy, labels=confusions.sum(axis=2), predictions=confusions, **other_fields)
