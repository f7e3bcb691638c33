"""Finds training images whose labels look wrong, by a ridge regression on their pretrained features."""

import numpy as np

from tipe.data.splitting import shuffled
from tipe.network.ridge import MOST_ROWS, Ridge
from tipe.support.chunks import ceil_div

RIDGE_PENALTY = 0.3
SUSPICIOUS_MARGIN = 0.2  # by which another class's score must pass the label's. Scores run from about 0 to 1
SMALLEST_CLASS = 3  # images. In a class of one or two, too few others can support an image's label


def suspect_labels(blocks: list[np.ndarray], targets: np.ndarray, weights: np.ndarray) -> list[tuple[int, int, float]]:
    """Return the images that look like another class than their label's, the clearest case first.

    This is a heuristic. A regression that is fitted to all the other images scores each class for an image. It is
    fitted with the `weights`, which is fair to rare classes, and without them, which is fair to common ones. Both fits
    must prefer the same other class. Images of a class that is smaller than SMALLEST_CLASS are never suspected.

    Args:
        blocks: The images' features, as one or more arrays of (images, features).
        targets: The one-hot labels, as (images, classes).
        weights: A weight for each image, which balances the classes.

    Returns:
        For each suspect, its row, the class that it looks like, and that class's lead over the label in score.
    """
    weighted_leads = leads_over_label(blocks, targets, weights)
    unweighted_leads = leads_over_label(blocks, targets, np.ones(len(targets)))
    leads = np.minimum(weighted_leads, unweighted_leads)
    margins = leads.max(axis=1)
    class_sizes = targets @ targets.sum(axis=0)  # of each image's class
    margins[class_sizes < SMALLEST_CLASS] = 0

    suspects = []
    for row in np.argsort(-margins, kind="stable").tolist():
        if margins[row] > SUSPICIOUS_MARGIN:
            suspects.append((row, int(leads[row].argmax()), float(margins[row])))
    return suspects


def leads_over_label(blocks: list[np.ndarray], targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return each class's score minus the labelled class's, by [image, class].

    The scores are the leave-one-out predictions of a ridge regression from the feature `blocks` to the one-hot
    `targets`. Its cost is cubic in the images, so a large set is fitted in random chunks of up to MOST_ROWS.
    """
    scores = np.zeros(targets.shape)
    chunk_count = ceil_div(len(targets), MOST_ROWS)
    # The two zeros are a seed and an epoch, so the order is always the same.
    for rows in np.array_split(shuffled(len(targets), 0, 0), chunk_count):
        chunk_blocks = [block[rows] for block in blocks]
        groups = rows  # each image is a group by itself, so only that image is left out
        ridge = Ridge(chunk_blocks, targets[rows], weights[rows], groups, RIDGE_PENALTY)
        mean_target = np.average(targets[rows], axis=0, weights=weights[rows])  # which the regression subtracts
        scores[rows] = ridge.predictions + mean_target
    label_scores = (scores * targets).sum(axis=1, keepdims=True)
    return scores - label_scores
