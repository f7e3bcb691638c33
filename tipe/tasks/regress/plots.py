"""Plots a regression's predictions against the true values."""

from matplotlib.figure import Figure

from tipe.errors import ArgumentError
from tipe.evaluation import Evaluation, show_metrics
from tipe.support.canvas import drawing, shorten
from tipe.support.chunks import ceil_div
from tipe.support.files import PathLike
from tipe.tasks.regress.metrics import RegressionEvaluation

MOST_PANELS = 6
PANELS_PER_ROW = 3
MOST_POINTS = 5000  # in a panel


def scatter(evaluation: Evaluation, path: PathLike | None = None) -> Figure:
    """Plot predicted against true values, with a panel for each of a regression's first six targets.

    A grey diagonal marks perfect predictions. Of more than 5,000 samples, an evenly spaced selection is shown.

    Args:
        evaluation: The result of `evaluate` for a regression.
        path: A .png, .jpg, .svg or .pdf file to write the plot to. By default, nothing is written.

    Returns:
        The matplotlib figure, which a notebook displays.

    Raises:
        ArgumentError: The evaluation is not a regression's, or `path` has another suffix.
    """
    if not isinstance(evaluation, RegressionEvaluation):
        raise ArgumentError(f"expected the evaluation of a regression, found {evaluation!r:.80}")
    names = evaluation.classes[:MOST_PANELS] or ("first element",)
    sample_step = ceil_div(len(evaluation.labels), MOST_POINTS)
    column_count = min(PANELS_PER_ROW, len(names))
    row_count = ceil_div(len(names), column_count)
    width = max(5.5, 4 * column_count)  # inches
    height = 0.6 + 4 * row_count

    with drawing(path, show_metrics(evaluation.metrics), width, height) as figure:
        figure.set_layout_engine("tight")
        for target, name in enumerate(names):
            true_values = evaluation.labels[::sample_step, target]
            predicted_values = evaluation.predictions[::sample_step, target]
            diagonal = [true_values.min(), true_values.max()]
            axes = figure.add_subplot(row_count, column_count, target + 1)
            axes.plot(diagonal, diagonal, color="grey", linewidth=1)
            axes.plot(true_values, predicted_values, ".", alpha=0.5, markersize=5)
            axes.set(xlabel=f"true {shorten(name, 30)}", ylabel=f"predicted {shorten(name, 30)}")
            axes.grid(alpha=0.3)
    return figure
