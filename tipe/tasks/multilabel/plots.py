"""The chart of several labels."""

import numpy as np
from matplotlib.figure import Figure

from tipe.errors import ArgumentError
from tipe.evaluation import Evaluation, show, show_metrics
from tipe.support.canvas import drawing, short
from tipe.support.files import PathLike
from tipe.tasks.multilabel.metrics import MultilabelEvaluation

MOST_CURVES = 10  # that matplotlib has colours for


def precision_recall(evaluation: Evaluation, path: PathLike | None = None) -> Figure:
    """Each label's precision against its recall. Of more than 10 labels, the 10 that do worst are shown."""
    if not isinstance(evaluation, MultilabelEvaluation):
        raise ArgumentError(f"expected the evaluation of a multi-label model, found {evaluation!r:.80}")
    scores = evaluation.average_precision
    with drawing(path, f"Precision and recall: {show_metrics(evaluation.metrics)}", 7.5, 4.5) as figure:
        figure.set_layout_engine("tight")
        axes, shown = figure.subplots(), np.sort(np.argsort(scores)[:MOST_CURVES])
        lines = [axes.step(*evaluation.curve(label), where="pre")[0] for label in shown]
        names = [f"{short(evaluation.classes[i], 20)}: {show('recall', float(scores[i]))}" for i in shown]
        axes.legend(lines, names, title="average precision", loc="center left", bbox_to_anchor=(1, 0.5))
        axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1.02), ylim=(0, 1.02))
        axes.grid(alpha=0.3)
    return figure
