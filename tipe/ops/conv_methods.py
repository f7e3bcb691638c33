"""The three ways to compute a convolution, which to use, and how each cuts up its work."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tipe.ops.base import Backward, Pair
from tipe.ops.tape import PIECES, Buffer, Tape, Value, Weight, block_size, blocks
from tipe.ops.window import Window


@dataclass(frozen=True)
class Geometry:
    """One convolution. An image here is a group of samples, side by side in the lanes."""

    images: int
    inputs: int
    outputs: int
    channel_groups: int
    plane: Pair
    window: Window

    @property
    def out_plane(self) -> Pair:
        return self.window.output(self.plane)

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


def fastest(g: Geometry, lanes: int) -> Callable[..., Backward]:
    """The method to use, from the shapes alone."""
    if g.channel_groups == g.inputs == g.outputs and g.taps > 1:
        return depthwise
    w = g.window
    if g.channel_groups == 1 and w.kernel in [(3, 3), (5, 5)] and w.stride == w.dilation == (1, 1):
        # Cycles, roughly, at two multiply-adds each: products, transforms of patches, and of weights.
        pairs = g.inputs * g.outputs
        per_patch = 20 * g.outputs * (g.inputs + max(g.inputs, lanes)) / 2 + 100 * (g.inputs + g.outputs)
        if g.images * patches(g) * per_patch + 60 * pairs < 0.9 * g.images * g.pixels * pairs * g.taps / 2:
            return winograd
    return direct


def direct(tape: Tape, g: Geometry, y: Value, x: Value, weight: Weight, bias: Weight | None) -> Backward:
    """One matrix product, in which offset tables stand in for im2col."""
    area, channels, rows = math.prod(g.padded), g.inputs // g.channel_groups, g.outputs // g.channel_groups
    depth, columns = channels * g.taps, g.images * g.pixels
    x_layout = (
        np.add.outer(grid((channels, area)), g.offsets(g.window.kernel, g.window.dilation)).ravel(),
        np.add.outer(grid((g.images, g.inputs * area)), g.offsets(g.out_plane, g.window.stride)).ravel(),
        channels * area,
    )
    y_layout = (grid((rows, g.pixels)), grid((g.images, g.outputs * g.pixels), (g.pixels, 1)), rows * g.pixels)
    frame = {"planes": g.images * g.inputs, "shape": g.plane, "full_shape": g.padded, "corner": g.window.padding[:2]}
    pieces = blocks(PIECES, g.channel_groups)

    framed = x.data
    if g.padded != g.plane:
        framed = Buffer(g.images * g.inputs * area * tape.lanes)
        tape.call("Frame", x=x.data, framed=framed, **frame)
    tape.call(
        "Product",
        a=weight.data,
        b=framed,
        b_layout=x_layout,
        c=y.data,
        c_layout=y_layout,
        channel_groups=g.channel_groups,
        block=cut(rows, columns, pieces, 6, 4),
        bias=bias and bias.data,
        relu=y.relu,
    )

    def weight_gradient(dy: Buffer) -> None:
        wide = g.pixels < 64 or (rows >= 32 and depth >= 4 * tape.lanes)
        block = (block_size(rows, blocks(rows, 192), 6), block_size(depth, blocks(depth, 128), 4 * tape.lanes))
        if not wide:
            block = (block_size(rows, blocks(rows, 96), 6), block_size(depth, blocks(depth, 256), 4))
        wanted = blocks(pieces, blocks(rows, block[0]) * blocks(depth, block[1]))
        shares = max(1, min(wanted, columns // 96))
        if wanted >= 2 * shares:
            block = (block_size(rows, min(blocks(rows, block[0]) * (wanted // shares), rows // 48), 6), block[1])
        tape.call(
            "WideWeightGradient" if wide else "NarrowWeightGradient",
            dy=dy,
            dy_layout=y_layout,
            x=framed,
            x_layout=x_layout,
            dw=tape.weight_gradient(weight, shares),
            channel_groups=g.channel_groups,
            shares=shares,
            block=block,
        )

    def input_gradient(dy: Buffer) -> None:
        transposed, dx = Buffer(weight.size), tape.gradient(x)
        dframed = dx if framed is x.data else Buffer(framed.floats)
        tape.call("Transpose", x=weight.data, y=transposed, matrices=g.channel_groups, rows=rows, columns=depth)
        one_to_one = g.taps == 1 and g.pixels == area
        if not one_to_one:
            tape.call("Clear", y=dframed, count=g.images * g.inputs * area)
        tape.call(
            "Product",
            a=transposed,
            b=dy,
            b_layout=y_layout,
            c=dframed,
            c_layout=x_layout,
            channel_groups=g.channel_groups,
            # Windows overlap, so an item must own whole planes.
            block=cut(depth, columns, pieces, *((6, 4) if g.taps == 1 else (g.taps, g.pixels))),
            add=not one_to_one,
        )
        if dframed is not dx:
            tape.call("Frame", x=dx, framed=dframed, crop=True, **frame)

    def backward(dy: Buffer) -> None:
        if weight.learns:
            weight_gradient(dy)
        if x.learns:
            input_gradient(dy)

    return backward


def cut(rows: int, columns: int, pieces: int, row_unit: int, column_unit: int) -> Pair:
    """The block that cuts a product into about `pieces`: by columns if it can, as they read different inputs."""
    down = blocks(rows, 512)
    across = max(1, min(max(blocks(pieces, down), columns // 256), columns // 8))
    width = block_size(columns, across, column_unit)
    down = max(down, min(blocks(pieces, blocks(columns, width)), rows // 24))
    return block_size(rows, down, row_unit), width


def patches(g: Geometry) -> int:
    return math.prod(blocks(size, 7 - g.window.kernel[0]) for size in g.out_plane)


def winograd(tape: Tape, g: Geometry, y: Value, x: Value, weight: Weight, bias: Weight | None) -> Backward:
    """Fewer multiplications for 3x3 and 5x5 kernels at stride 1."""
    names = ("groups", "inputs", "outputs", "height", "width", "top", "left", "out_height", "out_width", "kernel")
    sizes = (g.images, g.inputs, g.outputs, *g.plane, *g.window.padding[:2], *g.out_plane, g.window.kernel[0])
    u = Buffer(tape.kernels.winograd_floats(g.outputs, g.inputs))
    common = {"x": x.data, "u": u, "tiling": dict(zip(names, sizes, strict=True))}
    total = g.images * patches(g)
    span = min(8, tape.kernels.winograd_span)  # patches at a time: more outgrow L2, fewer use a weight too little

    tape.call_on_weights("WinogradWeights", w=weight.data, u=u, tiling=common["tiling"])
    down = max(blocks(g.outputs, 66), min(blocks(2 * tape.threads, blocks(total, span)), g.outputs // 12))
    block = block_size(g.outputs, down, 6)
    tape.call("WinogradForward", bias=bias and bias.data, y=y.data, span=span, block=block, relu=y.relu, **common)

    def backward(dy: Buffer) -> None:
        shares = max(1, min(g.images, total // 16, PIECES))
        # Every block of channels transforms dy again, so there are no more than the cache and the threads ask for.
        across = max(blocks(g.inputs, 64), blocks(tape.threads, shares))
        unit = next(unit for unit in (4 * tape.lanes, tape.lanes, 1) if g.inputs >= across * unit or unit == 1)
        dx, dw = tape.gradient(x), tape.weight_gradient(weight, shares)
        block = min(g.inputs, block_size(g.inputs, across, unit))
        tape.call("WinogradBackward", dy=dy, dx=dx, dw=dw, span=span, block=block, shares=shares, **common)

    return backward


def depthwise(tape: Tape, g: Geometry, y: Value, x: Value, weight: Weight, bias: Weight | None) -> Backward:
    """One filter for each channel."""
    shares = min(g.images, 4)  # so that groups stay with their cores; more would repeat the sums across lanes
    common = {"w": weight.data, "groups": g.images, "channels": g.inputs, "shares": shares}
    tape.call("Depthwise", source=x.data, target=y.data, bias=bias and bias.data, relu=y.relu, **common, **reads(g))

    def backward(dy: Buffer) -> None:
        dx, dw = tape.gradient(x) or Buffer(x.data.floats), tape.weight_gradient(weight, shares)
        tape.call("Depthwise", source=dy, target=dx, x=x.data, dw=dw, **common, **readers(g))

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
    height, width = top + blocks(g.padded[0], w.stride[0]), left + blocks(g.padded[1], w.stride[1])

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
