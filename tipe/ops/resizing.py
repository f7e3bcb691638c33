"""Linear interpolation."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tipe.graph import Shape
from tipe.ops.base import Backward, Op, need
from tipe.ops.movement import replaced
from tipe.ops.tape import Buffer, Tape, Value

# By ONNX's names: where output pixel i lies in the input, for an axis that goes from m to n pixels at scale s.
COORDINATES: dict[str, Callable[[np.ndarray, int, int, float], np.ndarray]] = {
    "asymmetric": lambda i, m, n, s: i / s,
    "half_pixel": lambda i, m, n, s: (i + 0.5) / s - 0.5,
    "half_pixel_symmetric": lambda i, m, n, s: m / 2 * (1 - n / (s * m)) + (i + 0.5) / s - 0.5,
    "pytorch_half_pixel": lambda i, m, n, s: (i + 0.5) / s - 0.5 if n > 1 else np.zeros(1),
    "tf_half_pixel_for_nn": lambda i, m, n, s: (i + 0.5) / s,
    "align_corners": lambda i, m, n, s: i * (m - 1) / max(n - 1, 1),
}


class Pass(NamedTuple):
    """Along `axis` of a tensor of `shape`, each new element lies `shares` of the way from `lows` to the next."""

    shape: Shape
    axis: int
    lows: np.ndarray
    shares: np.ndarray

    @property
    def result(self) -> Shape:
        return replaced(self.shape, self.axis, len(self.lows))

    @property
    def highs(self) -> np.ndarray:
        return np.minimum(self.lows + 1, self.shape[self.axis] - 1)


class Resize(Op):
    """To the shape `sizes`. `scales` are those that `coordinates` uses, if not the ratios of the sizes."""

    sizes: tuple[int, ...]
    coordinates: str = "half_pixel"
    scales: tuple[float, ...] | None = None

    def shape(self, x: Shape) -> Shape:
        need(self.coordinates in COORDINATES, f"coordinates must be one of {', '.join(COORDINATES)}")
        need(len(self.sizes) == len(x) == len(self.scales or x), f"expected a size for each axis of {x}")
        need(min(self.scales or [1]) > 0, f"scales must be above 0, not {self.scales}")
        return self.sizes

    def passes(self, x: Shape) -> Iterator[Pass]:
        """One for each axis that changes. Those that shrink go first, so no result outgrows both ends."""
        for axis in sorted(range(len(x)), key=lambda axis: (self.sizes[axis] > x[axis], -axis)):
            m, n = x[axis], self.sizes[axis]
            if (scale := self.scales[axis] if self.scales else n / m) != 1 or m != n:
                places = COORDINATES[self.coordinates](np.arange(n), m, n, scale).clip(0, m - 1)
                yield (one := Pass(x, axis, places.astype(np.int32), (places % 1).astype(np.float32)))
                x = one.result

    def record(self, tape: Tape, y: Value, x: Value) -> Backward:
        passes, y.data = list(self.passes(x.shape)), x.data
        for one in passes:
            y.data = blend(tape, y.data, one, is_forward=True)

        def backward(dy: Buffer) -> None:
            for one in reversed(passes):
                dy = blend(tape, dy, one, is_forward=False)
            x.gradients.append(dy)

        return backward


def blend(tape: Tape, x: Buffer, one: Pass, is_forward: bool) -> Buffer:
    old, new = np.stack([one.lows, one.highs], 1).ravel(), np.arange(len(one.lows)).repeat(2)
    weights, axis = np.stack([1 - one.shares, one.shares], 1).ravel(), one.axis
    sources, targets, before, after = (
        (old, new, one.shape, one.result) if is_forward else (new, old, one.result, one.shape)
    )
    order, y = np.argsort(targets, kind="stable"), tape.buffer(math.prod(after))
    tape.call(
        "Blend",
        x=x,
        y=y,
        lines=tape.bundles * math.prod(before[:axis]),
        length=before[axis],
        inner=math.prod(before[axis + 1 :]),
        starts=np.searchsorted(targets[order], np.arange(after[axis] + 1)),
        sources=sources[order],
        weights=weights[order],
    )
    return y
