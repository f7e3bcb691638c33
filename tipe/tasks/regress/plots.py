"""A regression's chart."""

from matplotlib.figure import Figure

from tipe.errors import ArgumentError
from tipe.evaluation import Evaluation, show_metrics
from tipe.support.canvas import drawing, short
from tipe.support.chunks import ceil_div
from tipe.support.files import PathLike
from tipe.tasks.regress.metrics import RegressionEvaluation

MOST_PANELS, MOST_POINTS = 6, 5000


def scatter(evaluation: Evaluation, path: PathLike | None = None) -> Figure:
    """Predicted against true values, for each of a regression's first six targets."""
    if not isinstance(evaluation, RegressionEvaluation):
        raise ArgumentError(f"expected the evaluation of a regression, found {evaluation!r:.80}")
    names, rows = evaluation.classes[:MOST_PANELS], slice(None, None, ceil_div(len(evaluation.labels), MOST_POINTS))
    across = min(3, len(names))
    down = ceil_div(len(names), across)
    with drawing(path, show_metrics(evaluation.metrics), max(5.5, 4 * across), 0.6 + 4 * down) as figure:
        figure.set_layout_engine("tight")
        for i, name in enumerate(names):
            axes, true = figure.add_subplot(down, across, i + 1), evaluation.labels[rows, i]
            axes.plot(*[[true.min(), true.max()]] * 2, color="grey", linewidth=1)
            axes.plot(true, evaluation.predictions[rows, i], ".", alpha=0.5, markersize=5)
            axes.set(xlabel=f"true {short(name, 30)}", ylabel=f"predicted {short(name, 30)}")
            axes.grid(alpha=0.3)
    return figure
