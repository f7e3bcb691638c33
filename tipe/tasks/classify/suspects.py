"""Finds labels that look wrong."""

import numpy as np

from tipe.data.splitting import shuffled
from tipe.network.ridge import MOST_ROWS, Ridge
from tipe.support.chunks import ceil_div

PENALTY = 0.3
SUSPICIOUS = 0.2  # by which another class's score must pass the label's own; scores are about 0 to 1


def suspect_labels(blocks: list[np.ndarray], targets: np.ndarray, weights: np.ndarray) -> list[tuple[int, int, float]]:
    """(row, the class that it looks like, by what margin), the clearest first.

    Each picture is judged twice by all the others, its near-copies too, and both verdicts must agree. With the
    `weights`, being rare is not held against a class; without them, being common is not.
    """
    scores = np.zeros((2, *targets.shape))
    for rows in np.array_split(shuffled(len(targets), 0, 0), ceil_div(len(targets), MOST_ROWS)):
        for found, own in zip(scores, (weights[rows], np.ones(len(rows))), strict=True):
            ridge = Ridge([block[rows] for block in blocks], targets[rows], own, rows, PENALTY)
            found[rows] = ridge.predictions + np.average(targets[rows], 0, own)
    leads = (scores - (scores * targets).sum(axis=2, keepdims=True)).min(axis=0)
    margins = leads.max(axis=1)
    margins[targets @ targets.sum(axis=0) < 3] = 0  # nothing speaks for a class of one or two
    found = [row for row in np.argsort(-margins, kind="stable").tolist() if margins[row] > SUSPICIOUS]
    return [(row, int(leads[row].argmax()), float(margins[row])) for row in found]
