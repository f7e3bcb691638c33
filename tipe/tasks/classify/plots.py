"""A classifier's chart."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from tipe.errors import ArgumentError
from tipe.evaluation import Evaluation
from tipe.support.canvas import drawing, short
from tipe.support.files import PathLike
from tipe.tasks.classify.metrics import ClassifyEvaluation

MOST_CLASSES = 30


def confusion(evaluation: Evaluation, path: PathLike | None = None) -> Figure:
    """Counts by true and predicted class. Of more than 30 classes, the 30 with the most mistakes are shown."""
    if not isinstance(evaluation, ClassifyEvaluation):
        raise ArgumentError(f"evaluation must be what a classifier's `evaluate` returns, not {evaluation!r:.80}")
    labels, predictions, total = evaluation.labels, evaluation.predictions, len(evaluation.classes)
    wrong = np.concatenate([labels, predictions])[np.tile(labels != predictions, 2)]
    shown = np.sort(np.argsort(-np.bincount(wrong, minlength=total), kind="stable")[:MOST_CLASSES])
    counts = np.array([np.bincount(predictions[labels == label], minlength=total)[shown] for label in shown])
    names, right = [short(evaluation.classes[i], 20) for i in shown], np.eye(len(shown), dtype=bool)
    title = f"Confusion matrix, {evaluation.accuracy:.2%} right"
    if total > len(shown):
        title += f" ({len(shown)} of {total} classes)"
    side = 3 + 0.36 * len(shown)
    with drawing(path, title, max(side, 5), side) as figure:
        figure.set_layout_engine("tight")
        axes = figure.subplots()
        for colours, hidden in [("Blues", ~right), ("Reds", right | (counts == 0))]:  # mistakes get their own scale
            axes.imshow(np.ma.array(counts, mask=hidden), cmap=colours, vmin=0, vmax=2 * counts[~hidden].max(initial=1))
        for row, column in np.argwhere(counts):
            axes.text(column, row, counts[row, column], ha="center", va="center", fontsize=8)
        slanted: Any = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if max(map(len, names)) > 3 else {}
        axes.set_xticks(range(len(names)), names, **slanted)
        axes.set_yticks(range(len(names)), names)
        axes.set(xlabel="predicted", ylabel="true")
    return figure
