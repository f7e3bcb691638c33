"""Each label's threshold, chosen on pictures that the model did not learn."""

import numpy as np

from tipe.tasks.multilabel.metrics import THRESHOLD

CHOICES = sorted(np.arange(5, 96, 5) / 100, key=lambda choice: abs(choice - THRESHOLD))
BLUR = 0.25  # of a logit: a threshold just beside one picture's probability gains nothing by it
FEWEST = 5  # pictures with the label, and without it
GAIN = 0.01  # of F1, for which a threshold leaves the usual one


def best_threshold(logits: np.ndarray, is_true: np.ndarray) -> float:
    def f1(threshold: float) -> float:
        found = np.exp(-np.logaddexp(0, (np.log(threshold / (1 - threshold)) - logits) / BLUR))
        return float(2 * found[is_true].sum() / (found.sum() + is_true.sum()))

    if min(is_true.sum(), (~is_true).sum()) < FEWEST:
        return THRESHOLD
    best = max(map(f1, CHOICES))
    return next(float(choice) for choice in CHOICES if f1(choice) >= best - GAIN)
