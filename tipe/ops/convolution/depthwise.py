"""The method for one filter in each channel, and its tables."""

import math
from typing import Any

import numpy as np

from tipe.ops.base import Backward
from tipe.ops.convolution.geometry import Geometry, grid
from tipe.ops.tape import Buffer, Tape, Value, Weight
from tipe.support.chunks import ceil_div

DEPTHWISE_SHARES = 4  # enough to keep bundles with their cores; more would repeat the sums across lanes


def depthwise(tape: Tape, g: Geometry, y: Value, x: Value, weight: Weight, bias: Weight | None) -> Backward:
    """One filter for each channel."""
    shares = min(g.images, DEPTHWISE_SHARES)
    common = {"w": weight.data, "bundles": g.images, "channels": g.inputs, "shares": shares}
    by = tape.by_plane(x.shape)
    tape.call(
        "Depthwise", by, source=x.data, target=y.data, bias=bias and bias.data, **y.epilogue, **common, **reads(g)
    )

    def backward(dy: Buffer) -> None:
        dx, dw = tape.gradient(x) or Buffer(x.data.floats), tape.weight_gradient(weight, shares)
        tape.call("Depthwise", by, source=dy, target=dx, x=x.data, dw=dw, **common, **readers(g))

    return backward


def reads(g: Geometry) -> dict[str, Any]:
    """The depthwise kernel's tables for the pixels of x that each pixel of y reads."""
    w = g.window
    return {
        "places": g.offsets(g.plane, (1, 1)) + w.padding[0] * g.padded[1] + w.padding[1],
        "padded": math.prod(g.padded),
        "phases": [(range(g.pixels), g.offsets(g.out_plane, w.stride), g.taps)],
        "taps": range(g.taps),
        "steps": g.offsets(w.kernel, w.dilation),
    }


def readers(g: Geometry) -> dict[str, Any]:
    """The tables for the pixels of y that read each pixel of x: through the taps of its own phase of the stride."""
    w = g.window
    top, left = ((w.extent(axis) - 1) // w.stride[axis] for axis in (0, 1))
    height, width = top + ceil_div(g.padded[0], w.stride[0]), left + ceil_div(g.padded[1], w.stride[1])

    def in_strides(rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A grid of points in the padded x, as whole strides and the phase left over."""
        (down, below), (across, beside) = divmod(rows, w.stride[0]), divmod(columns, w.stride[1])
        return np.add.outer(down * width, across).ravel(), np.add.outer(below * w.stride[1], beside).ravel()

    windows, pixel_phases = in_strides(*(np.arange(g.plane[axis]) + w.padding[axis] for axis in (0, 1)))
    steps, tap_phases = in_strides(*(np.arange(w.kernel[axis]) * w.dilation[axis] for axis in (0, 1)))
    pixel_phases[~np.isin(pixel_phases, tap_phases)] = -1  # read by nothing
    phases = sorted({-1, *tap_phases.tolist()})
    members = [(np.flatnonzero(pixel_phases == phase), np.sum(tap_phases == phase)) for phase in phases]
    corner, taps = top * width + left, np.argsort(tap_phases, kind="stable")
    return {
        "places": grid((g.out_plane[0], width), (g.out_plane[1], 1)) + corner,
        "padded": height * width,
        "phases": [(pixels, windows[pixels] + corner, count) for pixels, count in members],
        "taps": taps,
        "steps": -steps[taps],
    }
