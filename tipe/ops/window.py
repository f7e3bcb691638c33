"""The sliding window that convolution and pooling share.

A tap is one of the positions that a window reads. An `axis` is 0 for the height and 1 for the width.
"""

from dataclasses import dataclass

from tipe.graph import MAX_ELEMENTS, Shape
from tipe.ops.base import Pair, need


@dataclass(frozen=True)
class Window:
    """A window that slides over the last two axes of a tensor.

    Attributes:
        kernel: The number of taps, down and across.
        stride: The pixels from one position of the window to the next.
        padding: The pixels that are added around the input: (top, left, bottom, right).
        dilation: The pixels from one tap to the next.
        ceil_mode: Whether a last window that overhangs the padded input counts too, as in PyTorch's pooling.
    """

    kernel: Pair
    stride: Pair = (1, 1)
    padding: tuple[int, int, int, int] = (0, 0, 0, 0)
    dilation: Pair = (1, 1)
    ceil_mode: bool = False

    def extent(self, axis: int) -> int:
        """Return how many pixels the window spans along an axis, from its first tap to its last.

        A tap is a position that the window reads. `axis` is 0 for the height and 1 for the width.
        """
        return (self.kernel[axis] - 1) * self.dilation[axis] + 1

    def padded(self, shape: Shape) -> Pair:
        """Return the height and width of an input of that `shape`, with the padding added."""
        top, left, bottom, right = self.padding
        return shape[-2] + top + bottom, shape[-1] + left + right

    def output(self, shape: Shape) -> Pair:
        """Return the output's height and width, which are how many windows fit down and across an input of `shape`.

        Raises:
            ShapeError: A setting is out of range, or not even one window fits.
        """
        self._check(shape)
        return self._count_windows(shape, 0), self._count_windows(shape, 1)

    def _check(self, shape: Shape) -> None:
        """Raise a ShapeError if a setting is out of range, or if the window is too large for an input of `shape`."""
        for name, sizes in [("kernel", self.kernel), ("stride", self.stride), ("dilation", self.dilation)]:
            need(min(sizes) >= 1 and max(sizes) <= MAX_ELEMENTS, f"{name} must be at least 1, not {sizes}")
        need(min(self.padding) >= 0, f"padding must not be negative, but is {self.padding}")
        padded = self.padded(shape)
        need(padded[0] * padded[1] <= MAX_ELEMENTS, f"padding of {self.padding} is too large")
        # `extent` is the window's span with its dilation. Axis 0 is the height, and 1 the width.
        too_large = f"a {self.extent(0)}x{self.extent(1)} window is larger than its input {shape}"
        if any(self.padding):
            too_large += f", padded to {padded[0]}x{padded[1]}"
        for axis in (0, 1):
            # With ceil_mode, as in PyTorch's pooling, a window may hang over the edge by less than a stride.
            allowed_overhang = self.stride[axis] - 1 if self.ceil_mode else 0
            need(self.extent(axis) <= padded[axis] + allowed_overhang, too_large)

    def _count_windows(self, shape: Shape, axis: int) -> int:
        """Return how many windows fit along one axis of an input of `shape`.

        `axis` is 0 for the height or 1 for the width, which are the last two of `shape`. `padding[axis]` is the padding
        before the input, and `extent` is the window's span with its dilation.
        """
        steps, pixels_left_over = divmod(self.padded(shape)[axis] - self.extent(axis), self.stride[axis])
        count = steps + 1
        # ceil_mode adds a window for the pixels that are left over, unless it would start past the input's end.
        next_start = count * self.stride[axis] - self.padding[axis]
        if self.ceil_mode and pixels_left_over and next_start < shape[axis - 2]:
            count += 1
        return count


def same_padding(sizes: Shape, kernel: Shape, stride: Shape, dilation: Shape) -> Shape:
    """Return the padding that gives `ceil(size / stride)` windows along each axis of an input of those `sizes`.

    It lists the amounts before each axis and then those after, so for an image it is (top, left, bottom, right). If the
    padding of an axis is odd, its end gets more.
    """
    totals = []
    for size, taps, step, gap in zip(sizes, kernel, stride, dilation, strict=True):
        last_window_start = (size - 1) // step * step
        extent = (taps - 1) * gap + 1
        totals.append(max(0, last_window_start + extent - size))
    return (*(total // 2 for total in totals), *(total - total // 2 for total in totals))
