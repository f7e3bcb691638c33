"""Runs a segmentation model on an image of any size, by blending the logits of overlapping tiles."""

import functools
import math
from collections.abc import Iterator

import numpy as np

from tipe.network import Network
from tipe.support import memory
from tipe.tasks.segment.zooming import resized, resized_rows, zoomed_size
from tipe.tasks.tiling import blended_bands


def logits_of(network: Network, outputs: np.ndarray) -> np.ndarray:
    """Return a network's `outputs` as logits of (samples, classes, height, width), whatever activation it ends in.

    A network with a single channel scores the second of two classes, so a channel for the first is put in front.
    """
    outputs = outputs.reshape(-1, *network.output_shape)
    activation = network.ending.op
    if network.output_shape[0] == 1:
        first_class = 1 - outputs if activation else 0 * outputs  # the remaining probability, or a logit of 0
        outputs = np.concatenate([first_class, outputs], axis=1)
    if activation in ("Softmax", "Sigmoid"):
        return np.log(outputs.clip(1e-30))
    return outputs


def zoom_of(network: Network) -> float:
    """Return what an image is scaled by before the network is run on its tiles."""
    return network.graph.preparation.zoom if network.graph.preparation else 1


def logit_bands(network: Network, image: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Segment a CHW image from the top down, yielding each band of rows as soon as no later tile overlaps it.

    Returns:
        An iterator over slices of the image's rows, each with their blended logits as (classes, rows, width).

    Raises:
        ShapeError: The image has another number of channels than the model takes.
    """
    class_count = max(2, network.output_shape[0])  # a single channel stands for two classes
    as_logits = functools.partial(logits_of, network)
    plane = image.shape[1:]
    size = zoomed_size(plane, zoom_of(network))
    if size == plane:
        return blended_bands(network, image, as_logits, class_count)
    # The logits are enlarged, and not the mask, so that its outlines are smooth.
    memory.require(memory.FLOAT_BYTES * class_count * math.prod(size), "so large an image")
    logits = np.empty((class_count, *size), np.float32)
    for rows, band in blended_bands(network, resized(image, size), as_logits, class_count):
        logits[:, rows] = band
    return ((rows, resized_rows(logits, plane, rows)) for rows in memory.bands((class_count, *plane)))


def mask_of(network: Network, image: np.ndarray) -> np.ndarray:
    """Return the predicted class of each pixel of a CHW image of any size, as (height, width) bytes."""
    mask = np.empty(image.shape[1:], np.uint8)
    for rows, logits in logit_bands(network, image):
        mask[rows] = logits.argmax(axis=0)
    return mask


def shares_of(mask: np.ndarray, names: tuple[str, ...]) -> dict[str, float]:
    """Return the share of a mask's pixels that each class covers, by the class's name."""
    return {name: int(np.count_nonzero(mask == number)) / mask.size for number, name in enumerate(names)}
