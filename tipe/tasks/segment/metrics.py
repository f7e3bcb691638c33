"""How a model that segments did."""

from typing import Any

import numpy as np

from tipe.evaluation import Evaluation, known_mean

# A few pictures cannot show how much chance there is in a figure, so two epochs this close are taken as equal.
LEAST_ERROR, LEAST_LOSS_ERROR = 0.002, 0.02


def ious(confusion: np.ndarray) -> np.ndarray:
    right = confusion.diagonal()
    with np.errstate(invalid="ignore"):
        return right / (confusion.sum(axis=0) + confusion.sum(axis=1) - right)


def confusion_of(masks: np.ndarray, found: np.ndarray, classes: int) -> np.ndarray:
    counts = np.bincount((masks.astype(np.int32) * classes + found).ravel(), minlength=classes * classes)
    return counts[: classes * classes].reshape(classes, classes)  # the ignored pixels come after those


class SegmentEvaluation(Evaluation):
    """It counts pixels. `labels` has each picture's by class, and `predictions` by [true class, predicted class]."""

    main_metric, unit = "miou", "pixels"

    @property
    def confusion(self) -> np.ndarray:
        return self.predictions.sum(axis=0)

    @property
    def iou(self) -> np.ndarray:
        """For each class, its intersection over its union in all the pictures; NaN if it is nowhere."""
        return ious(self.confusion)

    @property
    def miou(self) -> float:
        """The mean of `iou`."""
        return known_mean(self.iou)

    @property
    def baseline(self) -> float:
        pixels = self.labels.sum(axis=0)
        return float(pixels.max() / max(1, pixels.sum() * np.count_nonzero(pixels)))

    @property
    def trivial(self) -> str:
        return f'marking every pixel as "{self.classes[self.labels.sum(axis=0).argmax()]}"'

    @property
    def precision(self) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return self.confusion.diagonal() / self.confusion.sum(axis=0)

    @property
    def recall(self) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return self.confusion.diagonal() / self.confusion.sum(axis=1)

    @property
    def per_class(self) -> list[dict[str, Any]]:
        figures = {name: getattr(self, name) for name in ("iou", "precision", "recall")}
        return self.rows_of("class", pixels=self.labels.sum(axis=0), **figures)

    def wrong_rows(self) -> np.ndarray:
        return np.argsort([known_mean(ious(confusion)) for confusion in self.predictions], kind="stable")

    def mistake(self, row: int) -> dict[str, Any]:
        return {"miou": known_mean(ious(self.predictions[row]))}

    def score(self, rows: Any = slice(None)) -> float:
        return known_mean(ious(self.predictions[rows].sum(axis=0)))

    @property
    def error(self) -> float:
        return max(LEAST_ERROR, super().error)

    @property
    def loss_error(self) -> float:
        return max(LEAST_LOSS_ERROR * self.loss, super().loss_error)


def evaluation_of(confusions: np.ndarray, **rest: Any) -> SegmentEvaluation:
    """From each picture's confusion matrix."""
    accuracy = float(confusions.sum(axis=0).trace() / max(1, confusions.sum()))
    return SegmentEvaluation(accuracy, labels=confusions.sum(axis=2), predictions=confusions, **rest)
