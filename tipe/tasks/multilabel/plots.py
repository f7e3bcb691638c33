"""Plots a multi-label model's precision-recall curves."""

import numpy as np
from matplotlib.figure import Figure

from tipe.errors import ArgumentError
from tipe.evaluation import Evaluation, show, show_metrics
from tipe.support.canvas import drawing, shorten
from tipe.support.files import PathLike
from tipe.tasks.multilabel.metrics import MultilabelEvaluation

MOST_CURVES = 10  # matplotlib has this many colours


def precision_recall(evaluation: Evaluation, path: PathLike | None = None) -> Figure:
    """Plot a precision-recall curve for each label of a multi-label model.

    Of more than 10 labels, the 10 with the lowest average precision are shown.

    Args:
        evaluation: The result of `evaluate` for a multi-label model.
        path: A .png, .jpg, .svg or .pdf file to write the plot to. By default, nothing is written.

    Returns:
        The matplotlib figure, which a notebook displays.

    Raises:
        ArgumentError: The evaluation is not a multi-label model's, or `path` has another suffix.
    """
    if not isinstance(evaluation, MultilabelEvaluation):
        raise ArgumentError(f"expected the evaluation of a multi-label model, found {evaluation!r:.80}")
    average_precisions = evaluation.average_precision
    shown_labels = np.sort(np.argsort(average_precisions)[:MOST_CURVES])

    with drawing(path, f"Precision and recall: {show_metrics(evaluation.metrics)}", 7.5, 4.5) as figure:
        figure.set_layout_engine("tight")
        axes = figure.subplots()
        lines = []
        captions = []
        for label in shown_labels:
            recalls, precisions = evaluation.curve(label)
            lines += axes.step(recalls, precisions, where="pre")
            score = show("average_precision", float(average_precisions[label]))
            captions.append(f"{shorten(evaluation.classes[label], 20)}: {score}")
        axes.legend(lines, captions, title="average precision", loc="center left", bbox_to_anchor=(1, 0.5))
        axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1.02), ylim=(0, 1.02))
        axes.grid(alpha=0.3)
    return figure
