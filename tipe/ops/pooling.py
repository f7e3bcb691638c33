"""Max and average pooling over the last two axes."""

import math
from typing import Any

import numpy as np

from tipe.graph import Shape
from tipe.ops.base import Backward, Op, Pair, need
from tipe.ops.tape import Tape, Value
from tipe.ops.window import Window


class Pooling(Op, abstract=True):
    """`padding` is top, left, bottom, right."""

    kernel: Pair
    stride: Pair
    padding: tuple[int, int, int, int] = (0, 0, 0, 0)
    dilation: Pair = (1, 1)
    ceil_mode: bool = False

    @property
    def window(self) -> Window:
        return Window(self.kernel, self.stride, self.padding, self.dilation, self.ceil_mode)

    def shape(self, x: Shape) -> Shape:
        need(len(x) >= 3, f"expected images of shape (channels, height, width), found {x}")
        plane = self.window.output(x)
        for axis in (0, 1):
            padding = max(self.padding[axis::2])
            need(
                padding < self.window.extent(axis) and (not padding or self.dilation[axis] <= x[axis - 2]),
                f"with padding {self.padding}, a {self.kernel} window could miss the input {x} altogether",
            )
        return (*x[:-2], *plane)

    def reach(self, x: Shape, axis: int, count_padding: bool) -> np.ndarray:
        """For each window along an axis: its first pixel inside the input, how many, and what divides their sum."""
        size, taps, step = x[axis - 2], self.kernel[axis], self.dilation[axis]
        starts = np.arange(self.window.output(x)[axis]) * self.stride[axis] - self.padding[axis]

        def taps_before(edge: int) -> np.ndarray:
            return np.clip(-((starts - edge) // step), 0, taps)

        count = taps_before(size) - taps_before(0)
        divisor = taps_before(size + self.padding[axis + 2]) if count_padding else count
        return np.stack([starts + taps_before(0) * step, count, divisor], axis=1)

    def geometry(self, tape: Tape, x: Shape, count_padding: bool = False) -> dict[str, Any]:
        return {
            "planes": tape.bundles * math.prod(x[:-2]),
            "shape": x[-2:],
            "rows": self.reach(x, 0, count_padding),
            "columns": self.reach(x, 1, count_padding),
            "dilation": self.dilation,
        }


class MaxPool(Pooling):
    def absorbs(self, y: Value) -> bool:
        return y.relu

    def record(self, tape: Tape, y: Value, x: Value) -> Backward:
        common = {"winners": tape.buffer(y.size) if x.learns else None, **self.geometry(tape, x.shape)}
        tape.call("MaxPool", tape.by_plane(x.shape), x=x.data, y=y.data, relu=y.relu, **common)
        return lambda dy: tape.call("MaxPoolBackward", tape.by_plane(x.shape), x=tape.gradient(x), y=dy, **common)


class AveragePool(Pooling):
    count_include_pad: bool = True

    def record(self, tape: Tape, y: Value, x: Value) -> Backward:
        common = self.geometry(tape, x.shape, self.count_include_pad)
        tape.call("AveragePool", x=x.data, y=y.data, **common)
        return lambda dy: tape.call("AveragePoolBackward", x=tape.gradient(x), y=dy, **common)
