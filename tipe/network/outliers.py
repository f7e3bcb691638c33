"""Quantises a network whose images may hold a few extreme values, such as a sensor's hot pixels.

A range that covers those leaves too few of the 256 levels for everything else. But rare bright pixels may also be what
the network looks for. So it is calibrated both with and without them, and the more faithful result is kept.
"""

import numpy as np

from tipe.data.arrays import as_floats
from tipe.data.dataset import Dataset
from tipe.graph import Graph
from tipe.network import Images, Network, quantizing

TAIL_SHARE = 0.005  # of the values, at each end, which may be outliers
OUTLIER_DISTANCE = 2  # times the range of the other values, by which an outlier must lie outside that range
SAMPLED_VALUES = 2000  # of each image
COMPARED_IMAGES = 64


def quantized(network: Network, images: Images) -> Graph:
    """Return the network's graph in int8, calibrated on the `images`.

    If they hold outlying values, it is also calibrated on clipped copies, and the graph with the lower error is kept.
    Extreme values, such as hot pixels, leave few levels for the rest, but they may also be what the network looks for.
    """
    plain = quantizing.quantized(network, images)
    limits = limits_without_outliers(images.data)
    if not limits:
        return plain
    clipped = np.concatenate([as_floats(images.data.read([row])).clip(*limits) for row in range(len(images))])
    robust = quantizing.quantized(network, Images(network, Dataset(clipped, np.zeros(len(clipped)))))
    return min(plain, robust, key=lambda graph: typical_error(graph, network, images))


def limits_without_outliers(data: Dataset) -> tuple[float, float] | None:
    """Return the (low, high) limits at which to clip outlying pixel values, or None if the images have no outliers.

    The limits are the range of the central 99% of the values, widened at each end by up to half of that range. An
    outlier lies outside the central range by over OUTLIER_DISTANCE times its width. Both rules are heuristics.
    """
    samples = []
    extremes = []
    for row in range(len(data)):
        values = as_floats(data.read(row)).ravel()
        start = row % 7  # so that not every image is sampled at the same pixels
        step = 1 + values.size // SAMPLED_VALUES
        samples.append(values[start::step])
        extremes += [values.min(), values.max()]
    low, high = np.quantile(np.concatenate(samples), [TAIL_SHARE, 1 - TAIL_SHARE]).tolist()
    spread = high - low
    margin = OUTLIER_DISTANCE * spread
    if not spread or (min(extremes) >= low - margin and max(extremes) <= high + margin):
        return None
    return max(min(extremes), low - spread / 2), min(max(extremes), high + spread / 2)


def typical_error(graph: Graph, network: Network, images: Images) -> float:
    """Return the mean absolute difference between a quantised graph's outputs and the float network's.

    Each image's error is capped at the usual spread of the float outputs, so that no single image decides the result.
    That spread is the mean absolute distance of an image's outputs from the median outputs, for the median image.
    """
    count = min(COMPARED_IMAGES, len(images))
    # `raw_outputs` has a detector's maps in place of its decoded boxes, so that outputs compare value by value.
    expected = network.outputs(network.graph.raw_outputs[:1], count, images.read)[0].reshape(count, -1)
    actual = Network(graph).outputs(graph.raw_outputs[:1], count, images.read)[0].reshape(count, -1)
    usual_spread = np.median(np.abs(expected - np.median(expected, axis=0)).mean(axis=1))
    image_errors = np.abs(actual - expected).mean(axis=1)
    return float(np.minimum(image_errors, usual_spread).mean())
