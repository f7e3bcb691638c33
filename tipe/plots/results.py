"""Pictures of a run and of an evaluation."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from tipe.dataset import Dataset, as_dataset
from tipe.dataset.arrays import visible
from tipe.errors import ArgumentError, ShapeError, instance
from tipe.evaluation import SHARES, TITLES, Evaluation, show, show_metrics
from tipe.model import Model
from tipe.model.insight import last_picture
from tipe.plots.canvas import drawing, gallery, short
from tipe.plots.masks import overlays
from tipe.readers.overlays import heat_map
from tipe.support.files import PathLike, as_path, make_folder
from tipe.tasks.multilabel import MultilabelEvaluation
from tipe.tasks.regress import RegressionEvaluation

MOST_CLASSES = 30  # in a confusion matrix
MOST_CURVES = 10  # that matplotlib has colours for
MOST_PANELS = 6
MOST_POINTS = 5000


def curves(history: Sequence[Mapping[str, float]], path: PathLike | None = None) -> Figure:
    """Loss and the task's chief figure by epoch, from what `fit` returns."""
    instance("history", history, Sequence, "the list that `fit` returns")
    if not history:
        raise ArgumentError("there are no finished epochs to plot")
    if not all(isinstance(row, Mapping) and {"epoch", "loss"} <= row.keys() for row in history):
        raise ArgumentError(f"history must be the list that `fit` returns, not {history!r:.80}")
    own = [name[4:] for name in history[-1] if name.startswith("val_") and name not in ("val_loss", "val_accuracy")]
    keys = ["loss", own[0] if own else "accuracy"]
    keys = [key for key in keys if np.isfinite([history[-1].get(name, math.nan) for name in (key, f"val_{key}")]).any()]
    with drawing(path, "Training curves", 4.5 * max(1, len(keys)), 3.6) as figure:
        figure.set_layout_engine("tight")
        for axes, key in zip(figure.subplots(1, max(1, len(keys)), squeeze=False)[0], keys, strict=False):
            scale, title = (100, f"{TITLES.get(key, key)} (%)") if key in SHARES else (1, TITLES.get(key, key))
            for label, name, colour in [("training", key, "C0"), ("validation", f"val_{key}", "C1")]:
                if name in history[-1]:
                    values = [scale * row.get(name, math.nan) for row in history]
                    axes.plot([row["epoch"] for row in history], values, "o-", markersize=3, label=label, color=colour)
            axes.set(xlabel="epoch", ylabel=title)
            axes.locator_params(axis="x", integer=True, min_n_ticks=1)
            axes.grid(alpha=0.3)
            axes.legend()
    return figure


def confusion(evaluation: Evaluation, path: PathLike | None = None) -> Figure:
    """Counts by true and predicted class. Of more than 30 classes, the 30 with the most mistakes are shown."""
    instance("evaluation", evaluation, Evaluation, "what `Model.evaluate` returns")
    labels, predictions, total = evaluation._class_labels, evaluation.predictions, len(evaluation.classes)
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


def scatter(evaluation: Evaluation, path: PathLike | None = None) -> Figure:
    """Predicted against true values, for each of a regression's first six targets."""
    if not isinstance(evaluation, RegressionEvaluation):
        raise ArgumentError(f"expected the evaluation of a regression, found {evaluation!r:.80}")
    names, rows = evaluation.classes[:MOST_PANELS], slice(None, None, -(-len(evaluation.labels) // MOST_POINTS))
    across = min(3, len(names))
    down = -(-len(names) // across)
    with drawing(path, show_metrics(evaluation.metrics), max(5.5, 4 * across), 0.6 + 4 * down) as figure:
        figure.set_layout_engine("tight")
        for i, name in enumerate(names):
            axes, true = figure.add_subplot(down, across, i + 1), evaluation.labels[rows, i]
            axes.plot(*[[true.min(), true.max()]] * 2, color="grey", linewidth=1)
            axes.plot(true, evaluation.predictions[rows, i], ".", alpha=0.5, markersize=5)
            axes.set(xlabel=f"true {short(name, 30)}", ylabel=f"predicted {short(name, 30)}")
            axes.grid(alpha=0.3)
    return figure


def mistakes(
    evaluation: Evaluation, data: Dataset | tuple[Any, Any], path: PathLike | None = None, *, model: Model | None = None
) -> Figure:
    """The images of `data` that the model got most wrong. Given the `model`, each has its Grad-CAM map beside it."""
    instance("evaluation", evaluation, Evaluation, "what `Model.evaluate` returns")
    instance("model", model, Model | None, "a tipe.Model")
    if evaluation.task == "segment":
        raise ArgumentError("the mistakes of a model that segments are drawn by `overlays`")
    data = as_dataset(data, "the data")
    if len(data) != len(evaluation.labels):
        raise ArgumentError(f"the evaluation is of {len(evaluation.labels):,} images, but the data has {len(data):,}")
    worst, count = evaluation.mistakes(16 if model else 24), len(evaluation._wrong())
    rows, title = (
        [mistake["index"] for mistake in worst],
        f"The worst of {count:,} mistakes" if count else "No mistakes",
    )
    images, captions = data.read(rows), list(map(caption, worst))
    if not (model and rows):
        return gallery(path, title, visible(images), captions)
    chosen = evaluation.predictions[rows] if evaluation.predictions.ndim == 1 else None  # which spares a pass
    pairs = [
        heat_map(image, heat) if heated else 255 * np.broadcast_to(visible(image[None])[0], (3, *image.shape[1:]))
        for image, heat in zip(images, model.explain(images, chosen), strict=True)
        for heated in (False, True)
    ]
    captions = [text for caption in captions for text in (caption, "where it looked")]
    return gallery(path, title, [pair / 255 for pair in pairs], captions)


def caption(mistake: dict[str, Any]) -> str:
    label, prediction = (short(show(key, mistake[key])) for key in ("label", "prediction"))
    chance = f" ({mistake['probability']:.0%})" if "probability" in mistake else ""
    return f"is {label}\nsaid {short(prediction, 11) if chance else prediction}{chance}"


def report(
    evaluation: Evaluation, data: Dataset | tuple[Any, Any], folder: PathLike, *, model: Model | None = None
) -> list[str]:
    """Write the task's pictures in a folder, and return their names. The `model` explains its mistakes if it can."""
    instance("evaluation", evaluation, Evaluation, "what `Model.evaluate` returns")
    charts = {chart.__name__: chart for chart in (confusion, precision_recall, scatter)}
    make_folder(folder := as_path(folder))
    if evaluation.chart == "overlays":
        if not model:
            raise ArgumentError("overlays are drawn by running the model, so give it as model=")
        overlays(evaluation, data, model, folder / "overlays.png")
        return ["overlays.png"]
    charts[evaluation.chart](evaluation, folder / f"{evaluation.chart}.png")
    mistakes(evaluation, data, folder / "mistakes.png", model=model if explains(model, data) else None)
    return [f"{evaluation.chart}.png", "mistakes.png"]


def explains(model: Model | None, data: Dataset | tuple[Any, Any]) -> bool:
    instance("model", model, Model | None, "a tipe.Model")
    try:
        return bool(model and len(as_dataset(data, "the data").shape) == 3 and last_picture(model._engine))
    except ShapeError:
        return False
