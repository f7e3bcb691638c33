"""The sizes of one convolution, and the offsets at which its windows lie in memory."""

import math
from dataclasses import dataclass

import numpy as np

from tipe.ops.base import Pair
from tipe.ops.window import Window


@dataclass(frozen=True)
class Geometry:
    """The sizes of one convolution over a whole batch.

    Attributes:
        images: The number of images. An image here is a bundle of samples, side by side in the SIMD lanes.
        in_channels: The input's channels, over all groups.
        out_channels: The output's channels, over all groups.
        groups: The number of groups that the channels are divided into.
        in_plane: The input's height and width, without padding.
        window: The kernel size, stride, padding and dilation.
        windows_used: The output's height and width, if it may be fewer than all the windows that fit. A transposed
            convolution with `output_padding` needs that.
    """

    images: int
    in_channels: int
    out_channels: int
    groups: int
    in_plane: Pair
    window: Window
    windows_used: Pair | None = None

    @property
    def out_plane(self) -> Pair:
        """Return the output's height and width.

        That is how many windows fit the input, unless `windows_used` sets fewer, as a transposed convolution may.
        """
        return self.windows_used or self.window.output(self.in_plane)

    @property
    def out_pixels(self) -> int:
        """Return the number of pixels in one channel of the output."""
        return math.prod(self.out_plane)

    @property
    def taps(self) -> int:
        """Return the number of positions that a window reads in one channel, such as 9 for a 3x3 kernel."""
        return math.prod(self.window.kernel)

    @property
    def padded_plane(self) -> Pair:
        """Return the input's height and width with its padding."""
        return self.window.padded(self.in_plane)

    def offsets(self, counts: Pair, steps: Pair) -> np.ndarray:
        """Return the flat offsets, in a padded input plane, of a grid of points that starts at the top left corner.

        The grid has `counts` points down and across, which are `steps` pixels apart. A plane is one channel, stored row
        by row. Kernels use such grids to find where the windows start, and which pixels lie within one.
        """
        padded_width = self.padded_plane[1]
        return strided_offsets((counts[0], steps[0] * padded_width), (counts[1], steps[1]))


def strided_offsets(*axes: tuple[int, int]) -> np.ndarray:
    """Return the offset of each element of a strided array, in row-major order. Each axis is (count, stride).

    For example, `strided_offsets((2, 10), (3, 1))` is `[0, 1, 2, 10, 11, 12]`.
    """
    offsets = np.zeros(1, np.intp)
    for count, stride in axes:
        offsets = np.add.outer(offsets, np.arange(count) * stride).ravel()
    return offsets
