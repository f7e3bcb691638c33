"""Pictures of a model's filters and of its data."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from tipe.dataset import Dataset, as_dataset
from tipe.dataset.arrays import visible
from tipe.dataset.scenes import Scenes
from tipe.dataset.splitting import shuffled
from tipe.errors import ShapeError, instance
from tipe.model import Model
from tipe.plots.canvas import gallery, short
from tipe.plots.masks import patch_preview
from tipe.support.files import PathLike
from tipe.support.text import amount


def filters(model: Model, path: PathLike | None = None) -> Figure:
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
    return gallery(path, f"Filters of {short(node.name, 40)}", scaled, [], "RdBu_r")


def preview(data: Dataset | tuple[Any, Any], path: PathLike | None = None, augment: Any = None) -> Figure:
    """Some of the images with their labels, as training sees them after an `Augment`."""
    data = as_dataset(data, "the data")
    instance("augment", augment, Callable | None, "a tipe.Augment")
    if isinstance(data, Scenes):
        return patch_preview(data, path, augment)
    rows = shuffled(len(data), 0, 0)[:32]
    images = data.read(rows).reshape(len(rows), *(1, *data.shape)[-3:])
    captions = [short(label_text(label, data)) for label in data.labels[rows]]
    title = "Training images, augmented" if augment else "Training images"
    return gallery(path, title, visible(augment(images) if augment else images), captions)


def label_text(label: np.ndarray, data: Dataset) -> str:
    names = data.classes or [str(i) for i in range(label.size)]
    if label.ndim == 0 and label.dtype.kind != "f":
        return data.classes[label] if data.classes else str(label)
    if label.ndim == 1 and data.task != "regress" and np.isin(label, (0, 1)).all():
        return ", ".join(names[i] for i in np.flatnonzero(label))
    return ", ".join(map(amount, label.ravel()[:4].tolist()))
