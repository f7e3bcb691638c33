"""What the output of a multilabel network means."""

from typing import Any

import numpy as np

from tipe.data.arrays import dense_targets
from tipe.evaluation import Evaluation
from tipe.ops.loss import Targets
from tipe.tasks.multilabel.metrics import THRESHOLD
from tipe.tasks.predictor import Predictor


class MultilabelPredictor(Predictor):
    """A network with a probability or a logit for each label. A label applies above its threshold."""

    @property
    def convention(self) -> str:
        """A phrase on what the output holds and when a label applies, which exports carry for those who deploy them.

        The output holds probabilities if the network ends in an activation, `ending.op`, and otherwise logits.
        """
        thresholds = thresholds_of(self)
        if (thresholds != THRESHOLD).any():
            meaning = "a probability" if self.ending.op else "the logit of a probability"
            return f"{meaning} for each label, which applies above its own threshold: {thresholds.tolist()}"
        if self.ending.op:
            return f"a probability for each label; those above {THRESHOLD} apply"
        return "a logit for each label; those above 0 apply"

    def count_correct(self, outputs: np.ndarray, targets: Targets) -> float:
        """Return how many samples of a training batch count as right: its size times the share of right labels."""
        # `ending.op` names the network's final activation. Without one it is None, and the outputs are logits.
        applies = outputs > (THRESHOLD if self.ending.op else 0)
        return len(outputs) * share_correct(applies, targets["target"])

    def decode(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return whether each label applies to each sample, and its probability."""
        probabilities = outputs if self.ending.op else sigmoid(outputs)  # `ending.op`: a final activation, or None
        return probabilities > thresholds_of(self), probabilities

    def evaluation(self, labels: np.ndarray, predictions: np.ndarray, **fields: Any) -> Evaluation:
        """Return a multi-label evaluation, from the true `labels` and whether each label is predicted.

        `self.metrics` is the task's subclass of `Evaluation`, and `fields` are its other constructor arguments. Among
        them, "confidence" holds each label's probability.
        """
        labels = dense_targets(labels, self.size)  # class numbers become rows of 0 and 1
        return self.metrics(
            accuracy=share_correct(predictions, labels),
            labels=labels,
            predictions=predictions,
            probabilities=fields["confidence"],
            **fields,
        )


def thresholds_of(predictor: Predictor) -> np.ndarray:
    """Return the probability above which each label applies: those that the model stores, or else 0.5."""
    stored = predictor.graph.card.calibration.thresholds
    return np.array(stored) if stored and len(stored) == predictor.size else np.full(predictor.size, THRESHOLD)


def sigmoid(logits: np.ndarray) -> np.ndarray:
    """Return 1 / (1 + exp(-logits)), without overflow."""
    return np.exp(-np.logaddexp(0, -logits))


def share_correct(applies: np.ndarray, labels: np.ndarray) -> float:
    """Return the share of the known labels that are predicted rightly. A negative label is unknown."""
    is_known = labels >= 0
    is_correct = applies == (labels > THRESHOLD)
    return float((is_correct & is_known).sum() / max(1, is_known.sum()))
