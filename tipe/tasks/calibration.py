"""Makes a model's probabilities mean what they say, and fits the thresholds of its decisions.

The temperature and the offsets go into the head's weights, so they hold in every export.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from tipe.errors import ShapeError
from tipe.evaluation import Evaluation
from tipe.graph.card import Calibration
from tipe.graph.ends import head_of
from tipe.network import Network
from tipe.tasks.feed import Measures

TEMPERATURES = np.geomspace(1 / 8, 4, 81)
FEWEST_CASES = 10  # that a temperature is fitted on
SMALLEST_PROBABILITY = math.exp(-80)
# What may follow the head, if scaling the head's weights is to scale the logits.
SCALE_KEEPING_OPS = ("Reshape", "Mean", "Softmax", "LogSoftmax", "Sigmoid")


@dataclass(frozen=True)
class Goal:
    """What a run's decisions are to achieve.

    Attributes:
        class_sizes: The number of training images for each of the network's classes, if those are to be made up for.
        recall: The share of the `positive` class that is to be caught.
        positive: That class's name.
    """

    class_sizes: tuple[int, ...] | None = None
    recall: float | None = None
    positive: str | None = None


class Calibrator:
    """Fits a task's `Calibration` on held-out predictions."""

    def fit(self, held_out: Evaluation, goal: Goal) -> Calibration:
        """Return the temperature or thresholds that suit a model's predictions on images that it was not trained on."""
        raise NotImplementedError

    def remeasured(self, evaluation: Evaluation, calibration: Calibration) -> Measures:
        """Return the per-sample arrays of an evaluation that a calibration would change, by name, with new values.

        This scores a calibration without running the model again.
        """
        raise NotImplementedError


def best_temperature(logits: np.ndarray, is_true: np.ndarray) -> float:
    """Return the temperature, a divisor of the logits, that gives the lowest cross-entropy; or 1 with too few cases.

    Both arrays are (cases, classes), where a case is one decision, such as an image's class. `is_true` is one-hot.
    """
    if len(logits) < FEWEST_CASES:
        return 1.0
    targets = smoothed_targets(is_true)
    best = max(TEMPERATURES, key=lambda temperature: (targets * log_softmax(logits / temperature)).sum())
    return float(f"{best:.3g}")


def smoothed_targets(is_true: np.ndarray) -> np.ndarray:
    """Return one-hot rows, smoothed as in Platt scaling so that a few right predictions do not lead to 100%."""
    count, class_count = is_true.shape
    doubt = 1 / (count + 2)
    return np.where(is_true, 1 - doubt, doubt / (class_count - 1))


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """Return the logarithm of each row's softmax."""
    logits = logits - logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def logs_of(probabilities: np.ndarray) -> np.ndarray:
    """Return the logarithms of probabilities in float64. They are finite even for a probability of 0."""
    return np.log(probabilities.clip(SMALLEST_PROBABILITY), dtype=np.float64)


def calibrate(network: Network, calibration: Calibration) -> None:
    """Apply a calibration to a network, in place.

    If the temperature cannot go into the weights, the thresholds are moved so that they make the same decisions.

    The calibration has a temperature to divide the logits by, and probability thresholds; either may be None. What was
    applied is recorded in the graph's card, the metadata that is saved with the model.
    """
    if calibration.temperature is not None and not correct_logits(network, calibration):
        thresholds = calibration.thresholds
        if thresholds is not None:
            # Multiplying a logit by the temperature raises its odds to that power.
            odds = (np.array(thresholds) / (1 - np.array(thresholds)).clip(1e-9)) ** calibration.temperature
            thresholds = tuple((odds / (1 + odds)).tolist())
        calibration = replace(calibration, temperature=None, thresholds=thresholds, offsets=None)
    network.graph.card = replace(network.graph.card, calibration=calibration)


def correct_logits(network: Network, calibration: Calibration) -> bool:
    """Put the offsets and the temperature into the head's weights. Return False, changing nothing, if impossible."""
    graph = network.graph
    try:
        head, *tail = head_of(graph)  # the last dense layer or convolution, and the nodes after it
    except ShapeError:
        return False
    weights = head.inputs[1:]  # its weight and any bias, which follow its input
    users = [node for node in graph.nodes if not set(weights).isdisjoint(node.inputs)]
    # Shared weights would change another layer too, and an op that is not linear would distort the scaling.
    if users != [head] or not all(node.op in SCALE_KEEPING_OPS for node in tail):
        return False
    if calibration.offsets:
        if len(weights) < 2:  # there is no bias to hold them
            return False
        graph.array(weights[1])[...] += calibration.offsets
    for name in weights:
        graph.array(name)[...] /= calibration.temperature
    network.graph.note_update()
    return True
