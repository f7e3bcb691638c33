"""The op that resizes a tensor by linear interpolation, one axis at a time."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tipe.graph import Shape
from tipe.ops.base import Backward, Op, need
from tipe.ops.movement import replaced
from tipe.ops.tape import Buffer, Tape, Value

# ONNX's coordinate transformation modes. Each gives the position in the input of the output pixels `i`, for an axis
# that is resized from `old` pixels to `new` pixels at that `scale`.
COORDINATES: dict[str, Callable[[np.ndarray, int, int, float], np.ndarray]] = {
    "asymmetric": lambda i, old, new, scale: i / scale,
    "half_pixel": lambda i, old, new, scale: (i + 0.5) / scale - 0.5,
    "half_pixel_symmetric": lambda i, old, new, scale: old / 2 * (1 - new / (scale * old)) + (i + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda i, old, new, scale: (i + 0.5) / scale - 0.5 if new > 1 else np.zeros(1),
    "tf_half_pixel_for_nn": lambda i, old, new, scale: (i + 0.5) / scale,
    "align_corners": lambda i, old, new, scale: i * (old - 1) / max(new - 1, 1),
}


class Interpolation(NamedTuple):
    """A linear interpolation along one axis: `y[i] = (1 - shares[i]) * x[lows[i]] + shares[i] * x[highs[i]]`.

    Attributes:
        shape: The input's shape.
        axis: The axis that is resized.
        lows: For each output element, the index of the input element at or before it.
        shares: For each output element, the weight of the input element after it, from 0 to 1.
    """

    shape: Shape
    axis: int
    lows: np.ndarray
    shares: np.ndarray

    @property
    def result(self) -> Shape:
        """Return the output's shape, in which the resized axis has an element for each source index in `lows`."""
        return replaced(self.shape, self.axis, len(self.lows))

    @property
    def highs(self) -> np.ndarray:
        """Return for each output element the index of the input element after it, or of the last if there is none.

        Linear interpolation blends that element with the one at `lows`, which is at or before the output's position.
        """
        return np.minimum(self.lows + 1, self.shape[self.axis] - 1)


class Resize(Op):
    """An op that resizes a tensor by linear interpolation.

    Attributes:
        sizes: The output's shape.
        coordinates: How output pixels map to positions in the input, as a key of `COORDINATES`.
        scales: The scale of each axis in that mapping. By default it is the new size divided by the old.
    """

    sizes: tuple[int, ...]
    coordinates: str = "half_pixel"
    scales: tuple[float, ...] | None = None

    def shape(self, x: Shape) -> Shape:
        """Check the attributes against the input's shape, and return the output's shape.

        `sizes` is the output's shape, `coordinates` is ONNX's name for how output pixels map to input positions, and
        `scales` optionally gives each axis's scale in that mapping.
        """
        need(self.coordinates in COORDINATES, f"coordinates must be one of {', '.join(COORDINATES)}")
        scales_fit = not self.scales or len(self.scales) == len(x)
        need(len(self.sizes) == len(x) and scales_fit, f"expected a size for each axis of {x}")
        if self.scales:
            need(min(self.scales) > 0, f"scales must be above 0, not {self.scales}")
        return self.sizes

    def passes(self, x: Shape) -> Iterator[Interpolation]:
        """Yield the interpolations that resize an input of shape `x`, one for each axis that changes.

        Axes that shrink come before those that grow, so that no intermediate result is larger than both the input and
        the output. Within each group, the last axis comes first.
        """
        axes = range(len(x) - 1, -1, -1)
        growing_axes = [axis for axis in axes if self.sizes[axis] > x[axis]]
        other_axes = [axis for axis in axes if axis not in growing_axes]
        shape = x
        for axis in other_axes + growing_axes:
            old_size = x[axis]
            new_size = self.sizes[axis]
            scale = self.scales[axis] if self.scales else new_size / old_size
            if scale == 1 and new_size == old_size:
                continue
            to_input_positions = COORDINATES[self.coordinates]  # one of ONNX's coordinate transformation modes
            positions = to_input_positions(np.arange(new_size), old_size, new_size, scale).clip(0, old_size - 1)
            # A position's whole part is the input pixel before it, and its fraction is the next pixel's weight.
            interpolation = Interpolation(shape, axis, positions.astype(np.int32), (positions % 1).astype(np.float32))
            yield interpolation
            shape = interpolation.result

    def record(self, tape: Tape, y: Value, x: Value) -> Backward:
        """Record an interpolation for each axis that changes, and return the function that records the gradient."""
        interpolations = list(self.passes(x.shape))
        resized = x.data
        for interpolation in interpolations:
            resized = record_interpolation(tape, resized, interpolation, is_forward=True)
        y.data = resized  # y takes the last result's buffer, so nothing is copied

        def backward(dy: Buffer) -> None:
            """Record the gradient of x, by taking `dy` back through the interpolations in reverse order."""
            for interpolation in reversed(interpolations):
                dy = record_interpolation(tape, dy, interpolation, is_forward=False)
            x.gradients.append(dy)  # the engine sums the contributions to x's gradient

        return backward


def record_interpolation(tape: Tape, x: Buffer, interpolation: Interpolation, is_forward: bool) -> Buffer:
    """Record an interpolation of `x` along one axis, and return the buffer that holds the result.

    Along the axis, `y[i] = (1 - shares[i]) * x[lows[i]] + shares[i] * x[highs[i]]`, with the interpolation's arrays.
    Unless `is_forward`, `x` is the gradient of the interpolation's output, and the result is that of its input.
    """
    # Each output element is a weighted sum of two terms. These arrays have an entry for each term.
    sources = np.stack([interpolation.lows, interpolation.highs], axis=1).ravel()
    targets = np.arange(len(interpolation.lows)).repeat(2)
    weights = np.stack([1 - interpolation.shares, interpolation.shares], axis=1).ravel()
    x_shape = interpolation.shape
    y_shape = interpolation.result
    if not is_forward:
        # The gradient has the same terms, with each going the other way.
        sources, targets = targets, sources
        x_shape, y_shape = y_shape, x_shape

    axis = interpolation.axis
    by_target = np.argsort(targets, kind="stable")
    y = tape.buffer(math.prod(y_shape))
    # The kernel sees x as (lines, length, inner), and output i sums the terms from starts[i] up to starts[i + 1].
    # `tape.bundles` counts the groups of samples that share a SIMD vector.
    tape.call(
        "Blend",
        x=x,
        y=y,
        lines=tape.bundles * math.prod(x_shape[:axis]),
        length=x_shape[axis],
        inner=math.prod(x_shape[axis + 1 :]),
        starts=np.searchsorted(targets[by_target], np.arange(y_shape[axis] + 1)),
        sources=sources[by_target],
        weights=weights[by_target],
    )
    return y
