"""What `Model.evaluate` finds."""

from dataclasses import dataclass, field

import numpy as np

from tipe.errors import DataError


@dataclass(frozen=True, eq=False)
class Evaluation:
    """`accuracy` is a fraction, and NaN for regression. The arrays have an entry for each sample."""

    accuracy: float
    loss: float
    classes: tuple[str, ...] = field(repr=False)
    labels: np.ndarray = field(repr=False)
    predictions: np.ndarray = field(repr=False)
    confidence: np.ndarray = field(repr=False)  # the probability of the predicted class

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
    def _class_labels(self) -> np.ndarray:
        if self.labels.ndim != 1:
            raise DataError("per-class figures need a class number for each sample, but these labels are targets")
        return self.labels

    def _share(self, classes: np.ndarray) -> np.ndarray:
        right = np.bincount(classes, self._class_labels == self.predictions, len(self.classes))
        with np.errstate(invalid="ignore"):
            return right / np.bincount(classes, minlength=len(self.classes))
