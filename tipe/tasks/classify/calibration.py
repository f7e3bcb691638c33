"""Calibrates a classifier: a temperature, offsets that make up for uneven classes, and a threshold for a recall."""

import itertools
import math
import statistics
from dataclasses import replace

import numpy as np

from tipe.evaluation import Evaluation
from tipe.graph.card import Calibration, OperatingPoint
from tipe.tasks.calibration import (
    FEWEST_CASES,
    TEMPERATURES,
    Calibrator,
    Goal,
    best_temperature,
    log_softmax,
    logs_of,
    smoothed_targets,
)
from tipe.tasks.classify.predictor import decided_classes
from tipe.tasks.feed import Measures

# Of the logarithms of the classes' sizes. 1 is right for a model whose probabilities are right. A head whose bias has
# had no time to move favours the small classes already, and needs less than 0.
STRENGTHS = np.linspace(-2, 2, 41)
SMALLEST_THRESHOLD = 1e-6  # which float32 probabilities still resolve, from either end


class ClassCalibrator(Calibrator):
    """Makes the probabilities honest, and the decisions those that the run's goal asks for."""

    def fit(self, held_out: Evaluation, goal: Goal) -> Calibration:
        """Return the temperature under which the held-out labels are likeliest, and any offsets and threshold."""
        assert held_out.probabilities is not None
        is_true = held_out.labels[:, None] == np.arange(len(held_out.classes))
        logits = logs_of(held_out.probabilities)  # which serve, since a softmax ignores a constant in each row
        offsets = None
        if goal.class_sizes and goal.recall is None and len(logits) >= FEWEST_CASES:
            offsets = balancing_offsets(logits, is_true, goal.class_sizes)
        calibration = Calibration(best_temperature(logits + (offsets or 0), is_true), offsets=offsets)
        if goal.recall is None:
            return calibration
        positive = held_out.classes.index(str(goal.positive))
        margins = (logits[:, positive] - logits[:, 1 - positive]) / calibration.temperature
        return with_threshold(calibration, margins, is_true[:, positive], positive, goal.recall)

    def remeasured(self, evaluation: Evaluation, calibration: Calibration) -> Measures:
        """Return each sample's class, probabilities and cross-entropy, had the model had that calibration.

        The probabilities go under "confidence", as they do when a classifier is measured.
        """
        assert evaluation.probabilities is not None
        logits = logs_of(evaluation.probabilities) + (calibration.offsets or 0)
        logs = log_softmax(logits / calibration.temperature)
        return {
            "predictions": decided_classes(np.exp(logs), calibration.thresholds),
            "confidence": np.exp(logs),
            "losses": -logs[np.arange(len(logs)), evaluation.labels],
        }


def balancing_offsets(logits: np.ndarray, is_true: np.ndarray, class_sizes: tuple[int, ...]) -> tuple[float, ...]:
    """Return what to add to each class's logit, for a small class to be found as often as a large one.

    This is logit adjustment. Only its strength is fitted, by the cross-entropy with every class counted equally, as a
    small class has too few held-out images for a number of its own.
    """
    sizes = np.array(class_sizes)
    log_sizes = np.log(sizes.clip(1))
    adjustment = np.where(sizes > 0, log_sizes[sizes > 0].mean() - log_sizes, 0)  # a class without images gains nothing
    weights = 1 / (is_true @ is_true.sum(axis=0))
    targets = weights[:, None] * smoothed_targets(is_true)

    def likelihood(pair: tuple[float, float]) -> float:
        temperature, strength = pair
        return (targets * log_softmax(logits / temperature + strength * adjustment)).sum()

    temperature, strength = max(itertools.product(TEMPERATURES[::4], STRENGTHS), key=likelihood)
    return tuple(np.round(temperature * strength * adjustment, 3).tolist())


def with_threshold(
    calibration: Calibration, margins: np.ndarray, is_positive: np.ndarray, positive: int, recall: float
) -> Calibration:
    """Return the calibration with the threshold that is expected to catch the share `recall` of new positive images.

    Args:
        calibration: The temperature.
        margins: Each held-out image's log-odds of the positive class, under that temperature.
        is_positive: Whether it is of that class.
        positive: The class's number, 0 or 1.
        recall: The share to catch.
    """
    if not is_positive.any():
        return calibration
    limit = math.log(1 / SMALLEST_THRESHOLD - 1)
    least = min(max(least_margin(np.sort(margins[is_positive]), recall), -limit), limit)
    threshold = 1 / (1 + math.exp(-least))
    false_alarms = float(np.mean(margins[~is_positive] >= least)) if not is_positive.all() else 0.0
    point = OperatingPoint(positive, recall, round(false_alarms, 4), int(is_positive.sum()))
    thresholds = (1 - threshold, threshold) if positive else (threshold, 1 - threshold)
    return replace(calibration, thresholds=thresholds, operating_point=point)


def least_margin(margins: np.ndarray, recall: float) -> float:
    """Return the value that the share `recall` of new margins is expected to reach, given a sorted sample of them.

    A new one falls below the k-th lowest of n with the chance k / (n + 1). Where even the lowest would miss too many,
    the margins are taken to be normally distributed, to go lower.
    """
    rank = math.floor((1 - recall) * (len(margins) + 1) + 1e-9)
    if rank:
        return float(margins[min(rank, len(margins)) - 1])
    spread = margins.std(ddof=1) * math.sqrt(1 + 1 / len(margins)) if len(margins) > 1 else 0
    return float(min(margins[0], margins.mean() - statistics.NormalDist().inv_cdf(recall) * spread))
