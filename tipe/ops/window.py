"""The sliding window that convolution and pooling share."""

from dataclasses import dataclass

from tipe.graph import MAX_ELEMENTS, Shape
from tipe.ops.base import Pair, need


@dataclass(frozen=True)
class Window:
    """`padding` is top, left, bottom, right."""

    kernel: Pair
    stride: Pair = (1, 1)
    padding: tuple[int, int, int, int] = (0, 0, 0, 0)
    dilation: Pair = (1, 1)
    ceil_mode: bool = False

    def extent(self, axis: int) -> int:
        """The pixels from a window's first tap to its last."""
        return (self.kernel[axis] - 1) * self.dilation[axis] + 1

    def padded(self, shape: Shape) -> Pair:
        top, left, bottom, right = self.padding
        return shape[-2] + top + bottom, shape[-1] + left + right

    def output(self, shape: Shape) -> Pair:
        """How many windows fit down and across the last two axes."""
        for name in ("kernel", "stride", "dilation"):
            sizes = getattr(self, name)
            need(min(sizes) >= 1 and max(sizes) <= MAX_ELEMENTS, f"{name} must be at least 1, not {sizes}")
        need(min(self.padding) >= 0, f"padding must not be negative, but is {self.padding}")
        padded = self.padded(shape)
        need(padded[0] * padded[1] <= MAX_ELEMENTS, f"padding of {self.padding} is too large")
        need(
            all(self.extent(i) - padded[i] < (self.stride[i] if self.ceil_mode else 1) for i in (0, 1)),
            f"a {self.extent(0)}x{self.extent(1)} window is larger than its input {shape}"
            + (f", padded to {padded[0]}x{padded[1]}" if any(self.padding) else ""),
        )
        counts = []
        for axis in (0, 1):
            steps, left_over = divmod(padded[axis] - self.extent(axis), self.stride[axis])
            starts_inside = (steps + 1) * self.stride[axis] < shape[axis - 2] + self.padding[axis]
            counts.append(steps + 1 + bool(self.ceil_mode and left_over and starts_inside))
        return counts[0], counts[1]


def same_padding(plane: Shape, kernel: Shape, stride: Shape, dilation: Shape) -> tuple[int, int, int, int]:
    """The padding that gives ceil(size / stride) windows, with any odd pixel at the bottom or right."""
    down, across = (
        max(0, (size - 1) // step * step + (taps - 1) * gap + 1 - size)
        for size, taps, step, gap in zip(plane, kernel, stride, dilation, strict=True)
    )
    return down // 2, across // 2, down - down // 2, across - across // 2
