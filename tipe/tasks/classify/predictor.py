"""What a classifier's output means."""

from typing import Any

import numpy as np

from tipe.data.arrays import class_numbers_of
from tipe.evaluation import Evaluation
from tipe.ops.loss import Targets
from tipe.tasks.predictor import Predictor

MEANINGS = {"Softmax": "a probability", "LogSoftmax": "a log-probability", "Sigmoid": "a probability of its own"}


class ClassifyPredictor(Predictor):
    """A network with a score for each class, of which the largest wins."""

    @property
    def convention(self) -> str:
        """A phrase on what the output holds, which exports carry. It depends on any last softmax or sigmoid."""
        meaning = MEANINGS[self.ending.op] if self.ending.op else "a logit"
        return f"{meaning} for each class; the largest wins"

    def count_correct(self, outputs: np.ndarray, targets: Targets) -> float:
        """Return how many samples of a training batch have their largest output where their one-hot target peaks."""
        return float(np.count_nonzero(outputs.argmax(axis=1) == targets["target"].argmax(axis=1)))

    def decode(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each sample's class number, and its probabilities of all the classes."""
        return outputs.argmax(axis=1), class_probabilities(self, outputs).astype(np.float32)

    def evaluation(self, labels: np.ndarray, predictions: np.ndarray, **fields: Any) -> Evaluation:
        """Return a classifier's evaluation, from the true `labels` and the predicted class numbers.

        The labels are class numbers, or a row of probabilities each. `self.metrics` is the task's subclass of
        `Evaluation`, and `fields` are its other constructor arguments. Among them, "confidence" arrives with the
        probabilities of all the classes, and is reduced to that of the predicted one.
        """
        labels = class_numbers_of(labels)
        probabilities = fields.pop("confidence")
        return self.metrics(
            accuracy=float(np.mean(predictions == labels)),
            labels=labels,
            predictions=predictions,
            probabilities=probabilities,
            confidence=probabilities.max(axis=1),
            **fields,
        )


def class_probabilities(predictor: Predictor, outputs: np.ndarray) -> np.ndarray:
    """Return the softmax of the outputs, unless the network ends in a softmax or a sigmoid already."""
    if predictor.ending.op in ("Softmax", "Sigmoid"):
        return outputs
    with np.errstate(invalid="ignore"):
        weights = np.exp(outputs - outputs.max(axis=1, keepdims=True), dtype=np.float64)
    return weights / weights.sum(axis=1, keepdims=True)
