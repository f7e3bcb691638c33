"""Figures of a model's filters and of its data."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from tipe.data.dataset import Dataset, as_dataset
from tipe.data.labels.guess import task_of_dataset
from tipe.errors import ShapeError, check_type
from tipe.graph.ends import LINEAR
from tipe.model import Model
from tipe.support.canvas import gallery, shorten
from tipe.support.files import PathLike
from tipe.tasks import TASKS

MOST_FILTERS = 64


def filters(model: Model, path: PathLike | None = None) -> Figure:
    """Show the filters of a model's first convolution or dense layer. With one channel, red is positive.

    Args:
        model: The model.
        path: An image file to write the figure to.

    Returns:
        The matplotlib figure.
    """
    check_type("model", model, Model, "a tipe.Model")
    graph = model.network.graph
    layer = next((node for node in graph.nodes if node.op in LINEAR), None)
    if layer is None:
        raise ShapeError("the model has no convolution or dense layer to show")
    # A layer's second input is its weight tensor, which has one filter for each output.
    weights = graph.array(layer.inputs[1])[:MOST_FILTERS]
    if layer.op == "Dense":
        input_shape = model.network.input_shape
        # Weights with one value for each input pixel are shown as an image, and any others as a single row.
        sees_the_image = len(input_shape) == 3 and weights[0].size == math.prod(input_shape)
        weights = weights.reshape(-1, *input_shape) if sees_the_image else weights[:, None, None]
    # Filters that are not RGB show only their first input channel.
    if weights.shape[1] != 3:
        weights = weights[:, :1]
    # Each filter is scaled to fit 0 to 1, with a weight of zero at 0.5.
    scaled = 0.5 + 0.5 * weights / (np.abs(weights).max(axis=(1, 2, 3), keepdims=True) + 1e-12)
    return gallery(path, f"Filters of {shorten(layer.name, 40)}", scaled, [], "RdBu_r")


def preview(data: Dataset | tuple[Any, Any], path: PathLike | None = None, augment: Any = None) -> Figure:
    """Show some of a data set's images with their labels, as training sees them.

    Args:
        data: A `Dataset`, or (images, labels).
        path: An image file to write the figure to.
        augment: An `Augment` to apply to them.

    Returns:
        The matplotlib figure.
    """
    dataset = as_dataset(data, "the data")
    check_type("augment", augment, Callable | None, "a tipe.Augment")
    title, images, captions = TASKS[task_of_dataset(dataset)].presenter.preview(dataset, augment)
    return gallery(path, title, images, [shorten(caption) for caption in captions])
