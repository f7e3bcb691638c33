"""Pictures of a model's filters and of its data."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from tipe.data.dataset import Dataset, as_dataset
from tipe.errors import ShapeError, instance
from tipe.model import Model
from tipe.support.canvas import gallery, short
from tipe.support.files import PathLike
from tipe.tasks.guess import task_for


def filters(model: Model, path: PathLike | None = None) -> Figure:
    """The first layer's filters. With one channel, red is positive and blue negative."""
    instance("model", model, Model, "a tipe.Model")
    graph = model.network.graph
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
    title, images, captions = task_for(data).preview(data, augment)
    return gallery(path, title, images, list(map(short, captions)))
