"""Plots a classifier's confusion matrix."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tipe.errors import ArgumentError
from tipe.evaluation import Evaluation
from tipe.support.canvas import drawing, shorten
from tipe.support.files import PathLike
from tipe.tasks.classify.metrics import ClassifyEvaluation

MOST_CLASSES = 30
LONGEST_UPRIGHT_NAME = 3  # characters. If any name is longer, the names under the columns are slanted


def confusion(evaluation: Evaluation, path: PathLike | None = None) -> Figure:
    """Plot a classifier's confusion matrix, with a row for each true class and a column for each predicted one.

    Of more than 30 classes, the 30 that are involved in the most mistakes are shown.

    Args:
        evaluation: The result of `evaluate` for a classifier.
        path: A .png, .jpg, .svg or .pdf file to write the plot to. By default, nothing is written.

    Returns:
        The matplotlib figure, which a notebook displays.

    Raises:
        ArgumentError: The evaluation is not a classifier's, or `path` has another suffix.
    """
    if not isinstance(evaluation, ClassifyEvaluation):
        raise ArgumentError(f"evaluation must be what a classifier's `evaluate` returns, not {evaluation!r:.80}")
    class_count = len(evaluation.classes)
    shown_classes, counts = evaluation.most_confused(MOST_CLASSES)
    title = f"Confusion matrix, accuracy {evaluation.accuracy:.2%}"
    if class_count > len(shown_classes):
        title += f" ({len(shown_classes)} of {class_count} classes)"
    inches = 3 + 0.36 * len(shown_classes)
    with drawing(path, title, max(inches, 5), inches) as figure:
        figure.set_layout_engine("tight")
        draw_matrix(figure.subplots(), counts, [shorten(name, 20) for name in shown_classes])
    return figure


def draw_matrix(axes: Axes, counts: np.ndarray, names: list[str]) -> None:
    """Draw a confusion matrix on `axes`, with the diagonal in blue and the mistakes in red.

    `counts` is by [true class, predicted class], and `names` names those classes.
    """
    is_diagonal = np.eye(len(names), dtype=bool)
    is_mistake = ~is_diagonal & (counts != 0)
    for colour_map, is_drawn in [("Blues", is_diagonal), ("Reds", is_mistake)]:  # mistakes get their own scale
        largest = counts[is_drawn].max(initial=1)
        # Only the paler half of each colour map is used, so that the counts stay legible.
        axes.imshow(np.ma.array(counts, mask=~is_drawn), cmap=colour_map, vmin=0, vmax=2 * largest)
    for row, column in np.argwhere(counts):
        axes.text(column, row, counts[row, column], ha="center", va="center", fontsize=8)

    ticks = range(len(names))
    if max(map(len, names)) > LONGEST_UPRIGHT_NAME:
        axes.set_xticks(ticks, names, rotation=45, ha="right", rotation_mode="anchor")
    else:
        axes.set_xticks(ticks, names)
    axes.set_yticks(ticks, names)
    axes.set(xlabel="predicted", ylabel="true")
