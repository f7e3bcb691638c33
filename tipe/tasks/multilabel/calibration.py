"""A temperature for all the labels, and a threshold for each."""

import numpy as np

from tipe.evaluation import Evaluation
from tipe.graph.card import Calibration
from tipe.tasks.calibration import Calibrator, Goal, best_temperature, logs_of
from tipe.tasks.feed import Measures
from tipe.tasks.multilabel.metrics import THRESHOLD
from tipe.tasks.multilabel.predictor import sigmoid
from tipe.tasks.multilabel.thresholds import best_threshold


class ThresholdCalibrator(Calibrator):
    """Fits the temperature by likelihood, and then each label's threshold by its F1."""

    def fit(self, held_out: Evaluation, goal: Goal) -> Calibration:
        """Return one temperature for all the logits, and then each label's threshold for the best F1.

        `held_out` evaluates images that the model was not trained on. Its `confidence` holds probabilities and its
        `labels` targets, both by [image, label]. A negative target marks an unknown label, which is left out.
        """
        logits = logits_of(held_out.confidence)
        is_true = held_out.labels > THRESHOLD
        is_known = held_out.labels >= 0
        # Each known label is a case with two answers: it applies, with its logit, or it does not, with 0.
        answers = np.stack([logits[is_known], np.zeros(is_known.sum())], axis=1)
        temperature = best_temperature(answers, np.stack([is_true[is_known], ~is_true[is_known]], axis=1))
        thresholds = []
        for label, rows in enumerate(is_known.T):
            thresholds.append(best_threshold(logits[rows, label] / temperature, is_true[rows, label]))
        return Calibration(temperature, tuple(thresholds))

    def remeasured(self, evaluation: Evaluation, calibration: Calibration) -> Measures:
        """Return each sample's predictions, probabilities and loss, had the model had that temperature and thresholds.

        The evaluation's `confidence` holds probabilities by [image, label]. A negative label is unknown, and adds no
        loss.
        """
        logits = logits_of(evaluation.confidence) / calibration.temperature
        labels = evaluation.labels
        cross_entropies = np.where(labels >= 0, np.logaddexp(0, logits) - labels * logits, 0)
        return {
            "predictions": sigmoid(logits) > np.array(calibration.thresholds),
            "confidence": sigmoid(logits),
            "losses": cross_entropies.mean(axis=1),
        }


def logits_of(probabilities: np.ndarray) -> np.ndarray:
    """Return the inverse of the sigmoid. It is finite even for probabilities that were rounded to 0 or 1."""
    return logs_of(probabilities) - logs_of((1 - probabilities).clip(1e-7))
