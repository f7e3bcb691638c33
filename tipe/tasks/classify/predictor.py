"""What a classifier's output means."""

from typing import Any

import numpy as np

from tipe.data.arrays import class_numbers_of
from tipe.evaluation import Evaluation
from tipe.ops.loss import Targets
from tipe.tasks.predictor import Predictor

MEANINGS = {"Softmax": "a probability", "LogSoftmax": "a log-probability", "Sigmoid": "a probability of its own"}


class ClassifyPredictor(Predictor):
    """A network with a score for each class, of which the largest wins, unless it has a threshold for a recall."""

    @property
    def thresholds(self) -> tuple[float, ...] | None:
        """The probability from which each of two classes wins, if they were chosen for a recall."""
        calibration = self.graph.card.calibration
        point = calibration.operating_point
        is_valid = point and point.positive in (0, 1) and self.size == len(calibration.thresholds or ()) == 2
        return calibration.thresholds if is_valid else None

    @property
    def convention(self) -> str:
        """A phrase on what the output holds, which exports carry. It depends on any last softmax or sigmoid."""
        meaning = MEANINGS[self.ending.op] if self.ending.op else "a logit"
        point = self.graph.card.calibration.operating_point
        if not (self.thresholds and point):
            return f"{meaning} for each class; the largest wins"
        softmax = "" if self.ending.op == "Softmax" else ", after a softmax,"
        return (
            f"{meaning} for each class. Class {point.positive} wins if its probability{softmax} is "
            f"{self.thresholds[point.positive]:.6g} or more, which is to catch {100 * point.recall:g}% of it, with "
            f"false alarms on {point.false_alarms:.1%} of the other"
        )

    def count_correct(self, outputs: np.ndarray, targets: Targets) -> float:
        """Return how many samples of a training batch have their largest output where their one-hot target peaks."""
        return float(np.count_nonzero(outputs.argmax(axis=1) == targets["target"].argmax(axis=1)))

    def decode(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each sample's class number, and its probabilities of all the classes."""
        probabilities = class_probabilities(self, outputs)
        classes = decided_classes(probabilities, self.thresholds) if self.thresholds else outputs.argmax(axis=1)
        return classes, probabilities.astype(np.float32)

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
            confidence=probabilities[np.arange(len(predictions)), predictions],
            **fields,
        )


def decided_classes(probabilities: np.ndarray, thresholds: tuple[float, ...] | None) -> np.ndarray:
    """Return each row's class: the one that is furthest above its threshold, or without any the likeliest."""
    return (probabilities - (thresholds or 0)).argmax(axis=1)


def class_probabilities(predictor: Predictor, outputs: np.ndarray) -> np.ndarray:
    """Return the softmax of the outputs, unless the network ends in a softmax or a sigmoid already."""
    if predictor.ending.op in ("Softmax", "Sigmoid"):
        return outputs
    with np.errstate(invalid="ignore"):
        weights = np.exp(outputs - outputs.max(axis=1, keepdims=True), dtype=np.float64)
    return weights / weights.sum(axis=1, keepdims=True)
