"""Ops for max pooling and average pooling over the last two axes.

A tap is one of the positions that a window reads. An `axis` is 0 for the height and 1 for the width.
"""

import math

import numpy as np

from tipe.graph import Shape
from tipe.ops.base import Backward, Op, Pair, need
from tipe.ops.tape import Buffer, Tape, Value
from tipe.ops.window import Window


class Pooling(Op, abstract=True):
    """An op that reduces each position of a sliding window to one value. `Window` describes its attributes."""

    kernel: Pair
    stride: Pair
    padding: tuple[int, int, int, int] = (0, 0, 0, 0)
    dilation: Pair = (1, 1)
    ceil_mode: bool = False

    @property
    def window(self) -> Window:
        """Return the sliding window that the op's attributes describe."""
        return Window(self.kernel, self.stride, self.padding, self.dilation, self.ceil_mode)

    def shape(self, x: Shape) -> Shape:
        """Check that every window reads at least one pixel of the input, and return the output's shape."""
        need(len(x) >= 3, f"expected images of shape (channels, height, width), found {x}")
        out_plane = self.window.output(x)
        for axis, size in enumerate(x[-2:]):
            # The padding is (top, left, bottom, right), so this is the larger of the axis's two ends.
            padding = max(self.padding[axis], self.padding[axis + 2])
            fits_in_padding = self.window.extent(axis) <= padding  # the extent is its span, with dilation
            could_step_over_input = padding > 0 and self.dilation[axis] > size
            need(
                not (fits_in_padding or could_step_over_input),
                f"with padding {self.padding}, a {self.kernel} window could miss the input {x} altogether",
            )
        return (*x[:-2], *out_plane)

    def reach(self, x: Shape, axis: int, count_padding: bool) -> np.ndarray:
        """Return which pixels each window reads along one axis of an input of shape `x`.

        Args:
            x: The input's shape.
            axis: 0 for the height, or 1 for the width.
            count_padding: Whether taps that fall on padding count in an average's divisor.

        Returns:
            A row for each window: the first pixel that it reads inside the input, how many pixels it reads there,
            and its length for averaging. An average divides by the product of its two axes' lengths.
        """
        # A tap is a position that a window reads. The padding is (top, left, bottom, right).
        size = x[axis - 2]  # the height and the width are the last two axes
        dilation = self.dilation[axis]
        window_count = self.window.output(x)[axis]
        window_starts = np.arange(window_count) * self.stride[axis] - self.padding[axis]

        def taps_before(pixel: int) -> np.ndarray:
            """Return how many taps of each window lie before that `pixel` of the input."""
            taps_rounded_up = -((window_starts - pixel) // dilation)
            return np.clip(taps_rounded_up, 0, self.kernel[axis])

        first_pixels = window_starts + taps_before(0) * dilation
        pixel_counts = taps_before(size) - taps_before(0)
        end_of_padding = size + self.padding[axis + 2]
        divisors = taps_before(end_of_padding) if count_padding else pixel_counts
        return np.stack([first_pixels, pixel_counts, divisors], axis=1)

    def kernel_arguments(self, tape: Tape, x: Shape, count_padding: bool = False) -> dict[str, object]:
        """Return the arguments that tell every pooling kernel where the windows lie in an input of shape `x`.

        `x` leaves out the batch axis. The batch is stored as `tape.bundles` bundles, each with one sample in every lane
        of a SIMD vector. `planes` counts the 2-D maps to pool: one for each channel of each bundle.
        `rows` and `columns` give each window's first pixel, its number of pixels and its factor of an average's
        divisor. With `count_padding`, that divisor includes the padding.
        """
        return {
            "planes": tape.bundles * math.prod(x[:-2]),
            "shape": x[-2:],
            "rows": self.reach(x, 0, count_padding),
            "columns": self.reach(x, 1, count_padding),
            "dilation": self.dilation,
        }


class MaxPool(Pooling):
    """An op that takes the largest value in each window."""

    def absorbs(self, y: Value) -> bool:
        """Return whether the pooling kernel can also apply the ops that follow it, which the engine has noted on `y`.

        It can fuse only a lone ReLU. `y.relu` is true for that, and false if a residual is to be added too.
        """
        return y.relu

    def record(self, tape: Tape, y: Value, x: Value) -> Backward:
        """Record the pooling of `x` into `y`, and return the function that records the backward pass.

        With `y.relu`, the kernel also applies a ReLU. `x.learns` says whether x needs a gradient. `by_channel` lets the
        engine run neighbouring calls a few channels at a time, while those are in the cache.
        """
        # Only the backward pass needs to know where each maximum was.
        winners = tape.buffer(y.size) if x.learns else None
        common = {"winners": winners, **self.kernel_arguments(tape, x.shape)}
        by_channel = tape.by_plane(x.shape)
        tape.call("MaxPool", by_channel, x=x.data, y=y.data, relu=y.relu, **common)

        def backward(dy: Buffer) -> None:
            """Record the gradient of x, in which each value of `dy` goes to the pixel that held the maximum."""
            # A backward kernel keeps the forward one's argument names: it reads `y` and writes `x`.
            tape.call("MaxPoolBackward", by_channel, x=tape.gradient(x), y=dy, **common)

        return backward


class AveragePool(Pooling):
    """An op that takes the mean of each window. With `count_include_pad`, padding counts in the mean as zeros."""

    count_include_pad: bool = True

    def record(self, tape: Tape, y: Value, x: Value) -> Backward:
        """Record the pooling of `x` into `y`, and return the function that records the backward pass.

        To record is to add a kernel call to the `tape`, which the engine runs later. `tape.gradient(x)` is the buffer
        for x's gradient.
        """
        common = self.kernel_arguments(tape, x.shape, self.count_include_pad)
        tape.call("AveragePool", x=x.data, y=y.data, **common)

        def backward(dy: Buffer) -> None:
            """Record the gradient of x, in which each value of `dy` is spread evenly over its window."""
            # A backward kernel keeps the forward one's argument names: it reads `y` and writes `x`.
            tape.call("AveragePoolBackward", x=tape.gradient(x), y=dy, **common)

        return backward
