"""Temperature scaling for a classifier."""

import numpy as np

from tipe.evaluation import Evaluation
from tipe.graph.card import Calibration
from tipe.tasks.calibration import Calibrator, best_temperature, log_softmax, logs_of
from tipe.tasks.feed import Measures


class TemperatureCalibrator(Calibrator):
    """Fits the one number that all the logits are divided by. It changes no prediction."""

    def fit(self, held_out: Evaluation) -> Calibration:
        """Return the temperature, or divisor of the logits, under which the held-out labels are likeliest."""
        assert held_out.probabilities is not None
        is_true = held_out.labels[:, None] == np.arange(len(held_out.classes))
        # Log-probabilities serve as logits, since a softmax ignores a constant in each row.
        return Calibration(best_temperature(logs_of(held_out.probabilities), is_true))

    def remeasured(self, evaluation: Evaluation, calibration: Calibration) -> Measures:
        """Return each sample's class probabilities and cross-entropy, had the logits been divided by the temperature.

        The probabilities go under "confidence", as they do when a classifier is measured.
        """
        assert evaluation.probabilities is not None
        logs = log_softmax(logs_of(evaluation.probabilities) / calibration.temperature)
        return {"confidence": np.exp(logs), "losses": -logs[np.arange(len(logs)), evaluation.labels]}
