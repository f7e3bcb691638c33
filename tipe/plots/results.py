"""Figures of a run and of an evaluation."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tipe.data.dataset import Dataset, as_dataset
from tipe.errors import ArgumentError, check_type
from tipe.evaluation import PERCENT_METRICS, Evaluation, curve_names, title_of
from tipe.model import Model
from tipe.support.canvas import drawing
from tipe.support.files import PathLike, as_path, make_folder
from tipe.tasks import Task
from tipe.tasks.guess import task_named


def curves(history: Sequence[Mapping[str, float]], path: PathLike | None = None) -> Figure:
    """Plot the loss and the task's main metric by epoch.

    Args:
        history: What `Trainer.fit` returns.
        path: An image file to write the figure to.

    Returns:
        The matplotlib figure.

    Example:
        >>> figure = tipe.plots.curves([{"epoch": 1, "loss": 0.9}, {"epoch": 2, "loss": 0.4}])
        >>> len(figure.axes)
        1
    """
    check_type("history", history, Sequence, "the list that `fit` returns")
    if not history:
        raise ArgumentError("there are no finished epochs to plot")
    if not all(isinstance(row, Mapping) and {"epoch", "loss"} <= row.keys() for row in history):
        raise ArgumentError(f"history must be the list that `fit` returns, not {history!r:.80}")
    metrics = curve_names(history)
    columns = max(1, len(metrics))
    with drawing(path, "Training curves", 4.5 * columns, 3.6) as figure:
        figure.set_layout_engine("tight")
        for axes, metric in zip(figure.subplots(1, columns, squeeze=False)[0], metrics, strict=False):
            plot_metric(axes, history, metric)
    return figure


def plot_metric(axes: Axes, history: Sequence[Mapping[str, float]], metric: str) -> None:
    """Draw one metric's curves, for the training and the validation data. A share is shown in percent."""
    title = title_of(metric)
    scale = 100 if metric in PERCENT_METRICS else 1
    epochs = [row["epoch"] for row in history]
    for label, key, colour in [("training", metric, "C0"), ("validation", f"val_{metric}", "C1")]:
        if key in history[-1]:
            values = [scale * row.get(key, math.nan) for row in history]
            axes.plot(epochs, values, "o-", markersize=3, label=label, color=colour)
    axes.set(xlabel="epoch", ylabel=f"{title} (%)" if metric in PERCENT_METRICS else title)
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    axes.grid(alpha=0.3)
    axes.legend()


def mistakes(
    evaluation: Evaluation, data: Dataset | tuple[Any, Any], path: PathLike | None = None, *, model: Model | None = None
) -> Figure:
    """Show the images that a model got most wrong. For masks and boxes, use `overlays`.

    Args:
        evaluation: What `Model.evaluate` returned.
        data: The data that it was given.
        path: An image file to write the figure to.
        model: The model. If it is given, each image has its Grad-CAM map beside it.

    Returns:
        The matplotlib figure.
    """
    task = task_of_evaluation(evaluation)
    check_type("model", model, Model | None, "a tipe.Model")
    predictor = task.bind(model.network) if model else None
    return task.presenter.gallery(predictor, evaluation, as_dataset(data, "the data"), path)


def overlays(
    evaluation: Evaluation, data: Dataset | tuple[Any, Any], model: Model, path: PathLike | None = None
) -> Figure:
    """Show the images that a model of masks or boxes does worst on, with their labels and its predictions.

    Args:
        evaluation: What `Model.evaluate` returned.
        data: The data that it was given.
        model: The model.
        path: An image file to write the figure to.

    Returns:
        The matplotlib figure.
    """
    task = task_of_evaluation(evaluation)
    check_type("model", model, Model, "a tipe.Model")
    return task.presenter.overlays(task.bind(model.network), evaluation, as_dataset(data, "the data"), path)


def report(
    evaluation: Evaluation, data: Dataset | tuple[Any, Any], folder: PathLike, *, model: Model | None = None
) -> list[str]:
    """Write the task's chart and its worst mistakes into a folder, as PNG files.

    Args:
        evaluation: What `Model.evaluate` returned.
        data: The data that it was given.
        folder: Where to write. It is made if it is missing.
        model: The model. Masks and boxes need it; for other tasks it adds Grad-CAM maps.

    Returns:
        The names of the files.
    """
    task = task_of_evaluation(evaluation)
    check_type("model", model, Model | None, "a tipe.Model")
    dataset = as_dataset(data, "the data")
    folder = as_path(folder)
    make_folder(folder)
    predictor = task.bind(model.network) if model else None
    return task.presenter.draw_results(predictor, evaluation, dataset, folder, explain=True)


def task_of_evaluation(evaluation: Evaluation) -> Task:
    """Return the task that an evaluation is of, or refuse anything that is no evaluation."""
    check_type("evaluation", evaluation, Evaluation, "what `Model.evaluate` returns")
    return task_named(evaluation.task)
