"""Pictures of a run, a model and its data. Each is drawn without a display, and written to `path`."""

import contextlib
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tipe.dataset import Dataset, as_dataset, shuffled
from tipe.errors import ArgumentError, ShapeError, instance, one_of
from tipe.evaluation import Evaluation
from tipe.model import Model
from tipe.support.files import PathLike, as_path, replacing
from tipe.support.text import printable

__all__ = ["confusion", "curves", "filters", "mistakes", "preview"]

MOST_CLASSES = 30  # in a confusion matrix
WIDER_FONTS = ("Noto Sans CJK JP", "WenQuanYi Zen Hei", "Droid Sans Fallback", "Arial Unicode MS")


@contextlib.contextmanager
def drawing(path: PathLike, title: str, width: float, height: float) -> Iterator[Any]:
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.font_manager import get_font_names

    kind = one_of("picture format", as_path(path).suffix.lower(), [".png", ".svg", ".pdf", ".jpg"])
    fonts = ["DejaVu Sans", *(font for font in WIDER_FONTS if font in get_font_names())]
    style: Any = {"text.parse_math": False, "text.usetex": False, "font.family": fonts}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure((width, height), dpi=110)
        figure.suptitle(title, y=1 - 0.12 / height)
        yield figure
        with replacing(path) as file:
            figure.savefig(file, format=kind[1:])


def short(name: object, length: int = 14) -> str:
    text = printable(name)
    return text if len(text) <= length else f"{text[: length // 2]}…{text[length // 2 + 1 - length :]}"


def curves(history: Sequence[Mapping[str, float]], path: PathLike) -> None:
    """Loss and accuracy by epoch, from what `fit` returns."""
    instance("history", history, Sequence, "the list that `fit` returns")
    if not history:
        raise ArgumentError("there are no finished epochs to plot")
    with drawing(path, "Training curves", 9, 3.6) as figure:
        figure.set_layout_engine("tight")
        for axes, key, scale in zip(figure.subplots(1, 2), ["loss", "accuracy"], [1, 100], strict=True):
            for label, name in [("training", key), ("validation", f"val_{key}")]:
                if name in history[0]:
                    values = [scale * row[name] for row in history]
                    axes.plot([row["epoch"] for row in history], values, "o-", markersize=3, label=label)
            axes.set(xlabel="epoch", ylabel=key + " (%)" * (key == "accuracy"))
            axes.locator_params(axis="x", integer=True, min_n_ticks=1)
            axes.grid(alpha=0.3)
            axes.legend()


def confusion(evaluation: Evaluation, path: PathLike) -> None:
    """Counts by true and predicted class. Of more than 30 classes, the 30 with the most mistakes are shown."""
    instance("evaluation", evaluation, Evaluation, "what `Model.evaluate` returns")
    labels, predictions, total = evaluation._class_labels, evaluation.predictions, len(evaluation.classes)
    wrong = np.concatenate([labels, predictions])[np.tile(labels != predictions, 2)]
    shown = np.sort(np.argsort(-np.bincount(wrong, minlength=total), kind="stable")[:MOST_CLASSES])
    counts = np.array([np.bincount(predictions[labels == label], minlength=total)[shown] for label in shown])
    names, right = [short(evaluation.classes[i], 20) for i in shown], np.eye(len(shown), dtype=bool)
    title = f"Confusion matrix, {evaluation.accuracy:.2%} right" + f" ({len(shown)} of {total} classes)" * (
        total > len(shown)
    )
    side = 3 + 0.36 * len(shown)
    with drawing(path, title, max(side, 5), side) as figure:
        figure.set_layout_engine("tight")
        axes = figure.subplots()
        for colours, hidden in [("Blues", ~right), ("Reds", right | (counts == 0))]:  # mistakes get their own scale
            axes.imshow(np.ma.array(counts, mask=hidden), cmap=colours, vmin=0, vmax=2 * counts[~hidden].max(initial=1))
        for row, column in np.argwhere(counts):
            axes.text(column, row, counts[row, column], ha="center", va="center", fontsize=8)
        slanted = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if max(map(len, names)) > 3 else {}
        axes.set_xticks(range(len(names)), names, **slanted)
        axes.set_yticks(range(len(names)), names)
        axes.set(xlabel="predicted", ylabel="true")


def mistakes(evaluation: Evaluation, data: Dataset | tuple[Any, Any], path: PathLike) -> None:
    """The images of `data` that the model got wrong most confidently."""
    instance("evaluation", evaluation, Evaluation, "what `Model.evaluate` returns")
    data, labels = as_dataset(data, "the data"), evaluation._class_labels
    if len(data) != len(labels):
        raise ArgumentError(f"the evaluation is of {len(labels):,} images, but the data has {len(data):,}")
    wrong = np.flatnonzero(labels != evaluation.predictions)
    rows = wrong[np.argsort(-evaluation.confidence[wrong], kind="stable")[:24]]
    names = [short(name, 11) for name in evaluation.classes]
    captions = [
        f"is {names[labels[i]]}\nsaid {names[evaluation.predictions[i]]} ({evaluation.confidence[i]:.0%})" for i in rows
    ]
    title = f"The most confident of {len(wrong):,} mistakes" if len(wrong) else "No mistakes"
    gallery(path, title, visible(data.read(rows)), captions)


def filters(model: Model, path: PathLike) -> None:
    """The first layer's filters. With one channel, red is positive and blue negative."""
    instance("model", model, Model, "a tipe.Model")
    graph = model._graph
    node = next((node for node in graph.nodes if node.op in ("Conv", "Dense")), None)
    if node is None:
        raise ShapeError("the model has no convolution or dense layer to show")
    weights, shape = graph.array(node.inputs[1])[:64], next(iter(graph.inputs.values()))
    if node.op == "Dense":
        weights = (
            weights.reshape(-1, *shape)
            if len(shape) == 3 and weights[0].size == math.prod(shape)
            else weights[:, None, None]
        )
    weights = weights if weights.shape[1] == 3 else weights[:, :1]
    scaled = 0.5 + 0.5 * weights / (np.abs(weights).max(axis=(1, 2, 3), keepdims=True) + 1e-12)
    gallery(path, f"Filters of {short(node.name, 40)}", scaled, [], "RdBu_r")


def preview(data: Dataset | tuple[Any, Any], path: PathLike, augment: Any = None) -> None:
    """Some of the images with their classes, as training sees them after an `Augment`."""
    data = as_dataset(data, "the data")
    rows = shuffled(len(data), 0, 0)[:32]
    images = data.read(rows).reshape(len(rows), *(1, *data.shape)[-3:])
    captions = (
        [short(data.classes[i] if data.classes else i) for i in data.labels[rows]] if data.labels.ndim == 1 else []
    )
    gallery(
        path,
        "Training images" + ", augmented" * bool(augment),
        visible(augment(images) if augment else images),
        captions,
    )


def visible(images: np.ndarray) -> np.ndarray:
    """NCHW images between 0 and 1, with one channel or three."""
    if images.ndim not in (3, 4):
        raise ShapeError(f"only images can be drawn, not samples of shape {images.shape[1:]}")
    images = images[:, None] if images.ndim == 3 else images[:, : 3 if images.shape[1] in (3, 4) else 1]
    images = images / (255 if images.dtype == np.uint8 else 1)
    low, high = images.min(initial=0), images.max(initial=1)
    return (images - low) / (high - low)


def gallery(path: PathLike, title: str, images: np.ndarray, captions: Sequence[str], colours: str = "gray") -> None:
    """A grid in one set of axes, which draws several times faster than one for each image."""
    columns = min(8, max(4, len(images)))
    rows, height = (
        max(1, -(-len(images) // columns)),
        1.1 + 0.16 * max((c.count("\n") + 1 for c in captions), default=0),
    )
    with drawing(path, title, 1.2 * columns, height * rows + 0.5) as figure:
        axes = figure.add_axes((0, 0, 1, 1))
        axes.set_axis_off()
        for i, image in enumerate(images):
            x, y = 1.2 * (i % columns) + 0.6, height * (i // columns) + 1
            up, side = (0.5 * size / max(image.shape[1:]) for size in image.shape[1:])
            pixels = image[0] if len(image) == 1 else image.transpose(1, 2, 0)
            axes.imshow(pixels, cmap=colours, vmin=0, vmax=1, extent=(x - side, x + side, y + up, y - up))
            if captions:
                axes.text(x, y + up + 0.04, captions[i], ha="center", va="top", fontsize=7.5)
        axes.set(xlim=(0, 1.2 * columns), ylim=(height * rows + 0.5, 0))
