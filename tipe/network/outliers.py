"""Quantises a network whose images may hold a few extreme values, such as a sensor's hot pixels.

A range that covers those leaves too few of the 256 levels for everything else. But rare bright pixels may also be what
the network looks for. So it is calibrated both with and without them, and the more faithful result is kept.
"""

import numpy as np

from tipe.data.arrays import as_floats
from tipe.data.dataset import Dataset
from tipe.graph import Graph
from tipe.network import Images, Network, quantizing

TAIL = 0.005  # of the values, at each end, which may be outliers
REACH = 2  # times the range of the others, by which a value must lie outside that range
SAMPLED_VALUES = 2000  # of each image
COMPARED = 64  # images


def quantized(network: Network, images: Images) -> Graph:
    """Return the network's graph in int8, calibrated on the `images`."""
    plain = quantizing.quantized(network, images)
    limits = limits_without_outliers(images.data)
    if not limits:
        return plain
    clipped = np.concatenate([as_floats(images.data.read([row])).clip(*limits) for row in range(len(images))])
    robust = quantizing.quantized(network, Images(network, Dataset(clipped, np.zeros(len(clipped)))))
    return min(plain, robust, key=lambda graph: typical_error(graph, network, images))


def limits_without_outliers(data: Dataset) -> tuple[float, float] | None:
    """Return the range of all but the outlying values, or None if there are none."""
    samples = []
    extremes = []
    for row in range(len(data)):
        values = as_floats(data.read(row)).ravel()
        samples.append(values[row % 7 :: 1 + values.size // SAMPLED_VALUES])
        extremes += [values.min(), values.max()]
    low, high = np.quantile(np.concatenate(samples), [TAIL, 1 - TAIL]).tolist()
    spread = high - low
    if not spread or (min(extremes) >= low - REACH * spread and max(extremes) <= high + REACH * spread):
        return None
    return max(min(extremes), low - spread / 2), min(max(extremes), high + spread / 2)


def typical_error(graph: Graph, network: Network, images: Images) -> float:
    """Return how far a graph's outputs are from the network's. No one image can count for more than the rest."""
    count = min(COMPARED, len(images))
    expected = network.outputs(network.graph.raw_outputs[:1], count, images.read)[0].reshape(count, -1)
    actual = Network(graph).outputs(graph.raw_outputs[:1], count, images.read)[0].reshape(count, -1)
    usual_spread = np.median(np.abs(expected - np.median(expected, axis=0)).mean(axis=1))
    return float(np.minimum(np.abs(actual - expected).mean(axis=1), usual_spread).mean())
