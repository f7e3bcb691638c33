"""Finds labels that look wrong."""

import numpy as np

from tipe.ops.loss import dense_targets

RIDGE = 3.0  # of the linear model that judges labels, in units of a mean feature's sum of squares
SUSPICIOUS = 0.35  # by which another class's score must pass the label's own; scores are about 0 to 1


def suspect_labels(features: np.ndarray, labels: np.ndarray, classes: int) -> list[tuple[int, int, float]]:
    """(row, the class that it looks like, by what margin), the clearest first.

    Each picture is judged by a ridge regression on the embeddings of all the others, which has a closed form.
    """
    x, y = features - features.mean(axis=0, dtype=np.float64), dense_targets(labels, classes).astype(np.float64)
    gram = x.T @ x
    solved = np.linalg.solve(gram + (RIDGE * np.trace(gram) / len(gram) + 1e-9) * np.eye(len(gram)), x.T)
    leverage = (np.einsum("nd,dn->n", x, solved) + 1 / len(x)).clip(max=1 - 1e-6)
    scores = y - (y - y.mean(axis=0) - x @ (solved @ y)) / (1 - leverage[:, None])
    margins = scores.max(axis=1) - scores[np.arange(len(x)), labels]
    rows = [row for row in np.argsort(-margins, kind="stable").tolist() if margins[row] > SUSPICIOUS]
    return [(row, int(scores[row].argmax()), float(margins[row])) for row in rows]
