"""Draws the images that a model got most wrong, for a task with a row of numbers for each image."""

import textwrap
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from tipe.data.arrays import visible
from tipe.data.dataset import Dataset
from tipe.errors import ArgumentError, ShapeError
from tipe.evaluation import Evaluation, show
from tipe.network import Images
from tipe.network.insight import grad_cam, last_feature_map
from tipe.support.canvas import gallery
from tipe.support.files import PathLike
from tipe.support.text import printable
from tipe.tasks.predicting import heat_map
from tipe.tasks.predictor import Predictor

SHOWN = 24
SHOWN_WITH_MAPS = 16
CAPTION_WIDTH = 19  # characters
CAPTION_LINES = 5  # for the label, and as many for the prediction


def can_explain(predictor: Predictor, data: Dataset) -> bool:
    """Return whether Grad-CAM maps can be made: the samples must be images, and the network convolutional."""
    try:
        return len(data.shape) == 3 and bool(last_feature_map(predictor.network.engine))
    except ShapeError:
        return False


def mistakes_gallery(
    predictor: Predictor | None, evaluation: Evaluation, data: Dataset, path: PathLike | None
) -> Figure:
    """Return a figure of the worst mistakes, each beside its Grad-CAM map if there is a `predictor`.

    `data` is the data set that was evaluated, in the same order. The figure is also saved to `path`, if one is given.
    """
    if len(data) != len(evaluation.labels):
        raise ArgumentError(f"the evaluation is of {len(evaluation.labels):,} images, but the data has {len(data):,}")
    worst = evaluation.mistakes(SHOWN_WITH_MAPS if predictor else SHOWN)
    count = len(evaluation.wrong_rows())
    title = f"The worst of {count:,} mistakes" if count else "No mistakes"
    rows = [mistake["index"] for mistake in worst]
    images = data.read(rows)
    if not (predictor and rows):
        return gallery(path, title, visible(images), [caption(mistake) for mistake in worst])

    network = predictor.network
    inputs = Images.of(network, images)
    if evaluation.predictions.ndim == 1:  # class numbers, which spare a forward pass
        explained = evaluation.predictions[rows]
    else:
        explained = predictor.outputs_to_explain(network.first_output(len(inputs), inputs.read))
    panels = []
    captions = []
    for mistake, image, heat in zip(worst, images, grad_cam(network.engine, explained, inputs), strict=True):
        # The image as three channels from 0 to 1, and then the same under its map.
        panels += [np.broadcast_to(visible(image[None])[0], (3, *image.shape[1:])), heat_map(image, heat) / 255]
        captions += [caption(mistake), "where it looked"]
    return gallery(path, title, panels, captions)


def caption(mistake: dict[str, Any]) -> str:
    """Return a mistake's label and prediction as a few short lines.

    `mistake` is an item of `Evaluation.mistakes`. Only a classifier's has a "probability".
    """
    confidence = f" ({mistake['probability']:.0%})" if "probability" in mistake else ""
    lines = [
        f"label: {show('label', mistake['label'])}",
        f"predicted: {show('prediction', mistake['prediction'])}{confidence}",
    ]
    return "\n".join(textwrap.fill(printable(line), CAPTION_WIDTH, max_lines=CAPTION_LINES) for line in lines)
