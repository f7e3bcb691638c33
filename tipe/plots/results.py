"""Pictures of a run and of an evaluation."""

import importlib
import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from tipe.data.arrays import visible
from tipe.data.dataset import Dataset, as_dataset
from tipe.errors import ArgumentError, ShapeError, instance
from tipe.evaluation import SHARES, TITLES, Evaluation, curve_names, show
from tipe.model import Model
from tipe.network.insight import last_feature_map
from tipe.support.canvas import drawing, gallery
from tipe.support.files import PathLike, as_path, make_folder
from tipe.support.text import printable
from tipe.tasks.guess import task_named
from tipe.tasks.predicting import heat_map

CAPTION_WIDTH, CAPTION_LINES = 19, 5  # characters under a picture, and lines for one answer


def curves(history: Sequence[Mapping[str, float]], path: PathLike | None = None) -> Figure:
    """Loss and the task's chief figure by epoch, from what `fit` returns."""
    instance("history", history, Sequence, "the list that `fit` returns")
    if not history:
        raise ArgumentError("there are no finished epochs to plot")
    if not all(isinstance(row, Mapping) and {"epoch", "loss"} <= row.keys() for row in history):
        raise ArgumentError(f"history must be the list that `fit` returns, not {history!r:.80}")
    keys = curve_names(history)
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


def mistakes(
    evaluation: Evaluation, data: Dataset | tuple[Any, Any], path: PathLike | None = None, *, model: Model | None = None
) -> Figure:
    """The images of `data` that the model got most wrong. Given the `model`, each has its Grad-CAM map beside it."""
    instance("evaluation", evaluation, Evaluation, "what `Model.evaluate` returns")
    instance("model", model, Model | None, "a tipe.Model")
    if not task_named(evaluation.task).has_linear_head:
        raise ArgumentError(f"the mistakes of the task {evaluation.task} are drawn on their pictures, by `report`")
    data = as_dataset(data, "the data")
    if len(data) != len(evaluation.labels):
        raise ArgumentError(f"the evaluation is of {len(evaluation.labels):,} images, but the data has {len(data):,}")
    worst, count = evaluation.mistakes(16 if model else 24), len(evaluation.wrong_rows())
    rows = [mistake["index"] for mistake in worst]
    title = f"The worst of {count:,} mistakes" if count else "No mistakes"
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


def overlays(
    evaluation: Evaluation, data: Dataset | tuple[Any, Any], model: Model, path: PathLike | None = None
) -> Figure:
    """The pictures that a model does worst on: under their own labels, under its answers, and where the two differ."""
    instance("evaluation", evaluation, Evaluation, "what `Model.evaluate` returns")
    instance("model", model, Model, "a tipe.Model")
    return task_named(evaluation.task)(model.network).overlays(evaluation, as_dataset(data, "the data"), path)


def caption(mistake: dict[str, Any]) -> str:
    chance = f" ({mistake['probability']:.0%})" if "probability" in mistake else ""
    lines = [f"is {show('label', mistake['label'])}", f"said {show('prediction', mistake['prediction'])}{chance}"]
    return "\n".join(textwrap.fill(printable(line), CAPTION_WIDTH, max_lines=CAPTION_LINES) for line in lines)


def report(
    evaluation: Evaluation, data: Dataset | tuple[Any, Any], folder: PathLike, *, model: Model | None = None
) -> list[str]:
    """Write the task's pictures in a folder, and return their names. The `model` explains its mistakes if it can."""
    instance("evaluation", evaluation, Evaluation, "what `Model.evaluate` returns")
    instance("model", model, Model | None, "a tipe.Model")
    task, data, folder = task_named(evaluation.task), as_dataset(data, "the data"), as_path(folder)
    make_folder(folder)
    if not (model or task.has_linear_head):
        raise ArgumentError("overlays are drawn by running the model, so give it as model=")
    names = [f"{task.chart}.png"] if task.chart else []
    if task.chart:
        getattr(importlib.import_module(f"{task.__module__}.plots"), task.chart)(evaluation, folder / names[0])
    if model and not task.has_linear_head:
        overlays(evaluation, data, model, folder / "overlays.png")
        return [*names, "overlays.png"]
    mistakes(evaluation, data, folder / "mistakes.png", model=model if model and explains(model, data) else None)
    return [*names, "mistakes.png"]


def explains(model: Model, data: Dataset) -> bool:
    try:
        return len(data.shape) == 3 and bool(last_feature_map(model.network.engine))
    except ShapeError:
        return False
