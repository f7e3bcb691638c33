"""The sizes of one convolution, and where its windows lie."""

import math
from dataclasses import dataclass

import numpy as np

from tipe.ops.base import Pair
from tipe.ops.window import Window


@dataclass(frozen=True)
class Geometry:
    """One convolution. An image here is a bundle of samples, side by side in the lanes."""

    images: int
    inputs: int
    outputs: int
    channel_groups: int
    plane: Pair
    window: Window
    used: Pair | None = None  # the windows down and across, if not all that fit

    @property
    def out_plane(self) -> Pair:
        return self.used or self.window.output(self.plane)

    @property
    def pixels(self) -> int:
        return math.prod(self.out_plane)

    @property
    def taps(self) -> int:
        return math.prod(self.window.kernel)

    @property
    def padded(self) -> Pair:
        return self.window.padded(self.plane)

    def offsets(self, counts: Pair, steps: Pair) -> np.ndarray:
        """Where a grid of points lies in the padded plane."""
        return grid((counts[0], steps[0] * self.padded[1]), (counts[1], steps[1]))


def grid(*axes: tuple[int, int]) -> np.ndarray:
    """Every sum of one multiple of each stride, for axes given as (count, stride)."""
    offsets = np.zeros(1, np.intp)
    for count, stride in axes:
        offsets = np.add.outer(offsets, np.arange(count) * stride).ravel()
    return offsets
