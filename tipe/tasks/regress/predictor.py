"""What the output of a regression network means."""

from typing import Any

import numpy as np

from tipe.data.arrays import FEWEST_FLAT_PIXELS
from tipe.data.dataset import Dataset
from tipe.evaluation import Evaluation
from tipe.tasks.predictor import Predictor


class RegressionPredictor(Predictor):
    """A network with a value for each target."""

    @property
    def names(self) -> tuple[str, ...]:
        """The name of each target, or else its number. A single target without a name is called "value"."""
        return ("value",) if self.size == 1 and not self.graph.classes else super().names

    def evaluation(self, labels: np.ndarray, predictions: np.ndarray, **fields: Any) -> Evaluation:
        """Return the evaluation of the `predictions`. Many values without names are judged as one map or signal."""
        if self.size >= FEWEST_FLAT_PIXELS and not self.graph.classes:
            fields["classes"] = ()
        return super().evaluation(labels, predictions, **fields)

    def matched_labels(self, data: Dataset) -> np.ndarray:
        """Return the data's labels as regression targets, in the order of the network's `size` outputs.

        A column of whole numbers may have been read as class names, with `labels` indexing `data.classes`. For a
        network with one output, those names become numbers again.
        """
        are_numbers = data.classes and all(name.removeprefix("-").isdecimal() for name in data.classes)
        if are_numbers and data.labels.ndim == 1 and self.size == 1:
            return np.array(data.classes, float)[data.labels]
        return super().matched_labels(data)  # which puts named columns in the order of the outputs
