"""Chooses the probability threshold of each label of a multi-label model, on images that it was not trained on."""

import numpy as np

from tipe.tasks.multilabel.metrics import THRESHOLD

# From 0.05 to 0.95, the nearest to the default first.
CANDIDATES = sorted(np.arange(5, 96, 5) / 100, key=lambda candidate: abs(candidate - THRESHOLD))
SOFTNESS = 0.25  # in logits. A threshold that lies just beside one image's probability gains nothing by it
FEWEST_IMAGES = 5  # that must have the label, and that must lack it, for its threshold to be tuned
F1_TOLERANCE = 0.01  # a threshold moves away from the default only to gain more F1 than this


def best_threshold(logits: np.ndarray, is_true: np.ndarray) -> float:
    """Return the threshold nearest to 0.5 whose F1 is within F1_TOLERANCE of the best, or 0.5 given too few images.

    Args:
        logits: One label's logit for each image.
        is_true: Whether each image has that label.
    """
    if min(is_true.sum(), (~is_true).sum()) < FEWEST_IMAGES:
        return THRESHOLD
    scores = {float(candidate): soft_f1(logits, is_true, candidate) for candidate in CANDIDATES}
    good_enough = max(scores.values()) - F1_TOLERANCE
    # The candidates are sorted with the nearest to 0.5 first.
    return next(threshold for threshold, score in scores.items() if score >= good_enough)


def soft_f1(logits: np.ndarray, is_true: np.ndarray, threshold: float) -> float:
    """Return the F1 score at a probability `threshold`, where an image close to it counts as partly predicted."""
    threshold_logit = np.log(threshold / (1 - threshold))
    shortfalls = (threshold_logit - logits) / SOFTNESS
    predicted = np.exp(-np.logaddexp(0, shortfalls))  # sigmoid(-shortfalls), in a form that cannot overflow
    return float(2 * predicted[is_true].sum() / (predicted.sum() + is_true.sum()))
