"""Makes probabilities mean what they say, by one factor on the head's weights. So it holds in every export."""

import contextlib
import math
from dataclasses import replace

import numpy as np

from tipe.errors import ShapeError
from tipe.graph.ends import head_of
from tipe.network import Network

TEMPERATURES = np.geomspace(1 / 8, 4, 81)
FEWEST = 10  # held-out pictures
# What may follow the head, if scaling the head's weights is to scale the logits.
SCALING = ("Reshape", "Mean", "Softmax", "LogSoftmax", "Sigmoid")


def best_temperature(logits: np.ndarray, is_true: np.ndarray) -> float:
    """The divisor of the logits, [case][answer], under which the truth is likeliest.

    As in Platt's method the truth is taken as a little uncertain, so that a few perfect answers do not give 100%.
    """
    if len(logits) < FEWEST:
        return 1.0
    doubt = 1 / (len(logits) + 2)
    targets = np.where(is_true, 1 - doubt, doubt / (logits.shape[1] - 1))
    return float(f"{max(TEMPERATURES, key=lambda divisor: (targets * log_softmax(logits / divisor)).sum()):.3g}")


def log_softmax(logits: np.ndarray) -> np.ndarray:
    logits = logits - logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def logs_of(probabilities: np.ndarray) -> np.ndarray:
    return np.log(probabilities.clip(math.exp(-80)), dtype=np.float64)


def divide_logits(network: Network, temperature: float) -> None:
    """In place, where the logits come straight from a head that shares no weights."""
    graph = network.graph
    with contextlib.suppress(ShapeError):
        head, *tail = head_of(graph)
        readers = [node for node in graph.nodes if not set(head.inputs[1:]).isdisjoint(node.inputs)]
        if readers == [head] and all(node.op in SCALING for node in tail):
            for name in head.inputs[1:]:
                graph.array(name)[...] /= temperature
            network.engine.note_update()
            graph.card = replace(graph.card, calibration=replace(graph.card.calibration, temperature=temperature))
