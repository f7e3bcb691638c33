"""The three ways to compute a convolution, which to use, and how each cuts up its work."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tipe.ops.base import Backward, Pair
from tipe.ops.tape import PIECES, USUAL_CACHE, Buffer, Tape, Value, Weight, block_size, blocks
from tipe.ops.window import Window

# What Winograd's method costs beside the direct one, in rough cycles.
PRODUCT_CYCLES = 10  # for each output channel of a patch, times its input channels plus the lanes that they take up
TRANSFORM_CYCLES = 100  # for each channel of a patch, on its way in or out
WEIGHT_CYCLES = 60  # for each pair of channels, once
WINOGRAD_MARGIN = 0.9  # it must promise this much, since the direct method rounds less

# A weight gradient is `wide` if a sum across lanes for each weight would cost more than transposing x.
FEW_PIXELS, MANY_ROWS = 64, 32
# The most (rows, depth) in a block of a weight gradient, so that the block and its operands stay in L2.
WIDE_BLOCK, NARROW_BLOCK = (192, 128), (96, 256)
SHARE_COLUMNS = 96  # the fewest that repay a share's own copy of the gradient
SPLIT_ROWS = 48  # the fewest rows that repay transposing x once more

# A block of a product, within which tiles share their operands in the cache.
MOST_ROWS, FEWEST_ROWS = 512, 24
USUAL_COLUMNS, FEWEST_COLUMNS = 256, 8
OPERAND_SHARE = 8  # its activations take this part of L2 at a time. From a half to an eighth, the speed is the same

# Winograd takes some patches at a time, counted here times their lanes: fewer would use a weight too little.
FEWEST_PATCHES, MOST_PATCHES = 64, 128
PATCH_SHARE = 0.6  # of L2, for their transforms
WINOGRAD_CHANNELS = 64  # in a block of the backward pass, which has their gradients too
SHARE_PATCHES = 16  # the fewest that repay a share's own copy of the gradient
DEPTHWISE_SHARES = 4  # enough to keep bundles with their cores; more would repeat the sums across lanes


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


def fastest(g: Geometry, tape: Tape) -> Callable[..., Backward]:
    """The method to use, from the shapes alone."""
    if g.channel_groups == g.inputs == g.outputs and g.taps > 1:
        return depthwise
    w = g.window
    if g.channel_groups == 1 and w.kernel in [(3, 3), (5, 5)] and w.stride == w.dilation == (1, 1):
        pairs = g.inputs * g.outputs
        products = PRODUCT_CYCLES * g.outputs * (g.inputs + max(g.inputs, tape.lanes))
        cycles = patches(tape, g) * (products + TRANSFORM_CYCLES * (g.inputs + g.outputs)) + WEIGHT_CYCLES * pairs
        direct_cycles = g.images * g.pixels * pairs * g.taps / 2  # at two multiply-adds a cycle
        if cycles < WINOGRAD_MARGIN * direct_cycles:
            return winograd
    return direct


class Direct:
    """A convolution and its two gradients, each as one matrix product in which offset tables stand in for im2col."""

    def __init__(self, tape: Tape, g: Geometry, weight: Weight) -> None:
        self.tape, self.g, self.weight, self.area = tape, g, weight, math.prod(g.padded)
        channels, self.rows = g.inputs // g.channel_groups, g.outputs // g.channel_groups
        self.depth, self.columns = channels * g.taps, g.images * g.pixels
        self.x_layout = (
            np.add.outer(grid((channels, self.area)), g.offsets(g.window.kernel, g.window.dilation)).ravel(),
            np.add.outer(grid((g.images, g.inputs * self.area)), g.offsets(g.out_plane, g.window.stride)).ravel(),
            channels * self.area,
        )
        pixels = grid((g.images, g.outputs * g.pixels), (g.pixels, 1))
        self.y_layout = (grid((self.rows, g.pixels)), pixels, self.rows * g.pixels)
        self.pieces, self.tile = blocks(PIECES, g.channel_groups), (tape.kernels.tile_rows, tape.kernels.tile_columns)
        self.room = tape.cache // OPERAND_SHARE

    def padded_for(self, x: Buffer) -> Buffer:
        g = self.g
        return x if g.padded == g.plane else Buffer(g.images * g.inputs * self.area * self.tape.lanes)

    def frame(self, x: Buffer, framed: Buffer, crop: bool = False) -> Buffer:
        if framed is not x:
            g = self.g
            sizes = {"planes": g.images * g.inputs, "shape": g.plane, "full_shape": g.padded}
            self.tape.call("Frame", x=x, framed=framed, corner=g.window.padding[:2], crop=crop, **sizes)
        return framed

    def forward(self, x: Buffer, y: Buffer | None, bias: Weight | None = None, **epilogue: Any) -> Buffer:
        """Returns `x` with its padding. Without a `y`, that is all."""
        framed = self.frame(x, self.padded_for(x))
        if y:
            self.tape.call(
                "Product",
                a=self.weight.data,
                b=framed,
                b_layout=self.x_layout,
                c=y,
                c_layout=self.y_layout,
                channel_groups=self.g.channel_groups,
                block=cut(self.rows, self.columns, self.pieces, *self.tile),
                room=self.room,
                bias=bias and bias.data,
                **epilogue,
            )
        return framed

    def weight_gradient(self, framed: Buffer, dy: Buffer) -> None:
        tape, rows, depth, tile = self.tape, self.rows, self.depth, self.tile
        wide = self.g.pixels < FEW_PIXELS or (rows >= MANY_ROWS and depth >= tile[1] * tape.lanes)
        most_rows, most_depth = WIDE_BLOCK if wide else NARROW_BLOCK
        height = block_size(rows, blocks(rows, most_rows), tile[0])
        width = block_size(depth, blocks(depth, most_depth), tile[1] * tape.lanes if wide else tile[1])
        wanted = blocks(self.pieces, blocks(rows, height) * blocks(depth, width))
        shares = max(1, min(wanted, self.columns // SHARE_COLUMNS))
        if wanted >= 2 * shares:  # too few columns to share out, so the rows are cut finer
            height = block_size(rows, min(blocks(rows, height) * (wanted // shares), rows // SPLIT_ROWS), tile[0])
        tape.call(
            "WideWeightGradient" if wide else "NarrowWeightGradient",
            dy=dy,
            dy_layout=self.y_layout,
            x=framed,
            x_layout=self.x_layout,
            dw=tape.weight_gradient(self.weight, shares),
            channel_groups=self.g.channel_groups,
            shares=shares,
            block=(height, width),
        )

    def adjoint(self, dy: Buffer, dx: Buffer | None, bias: Weight | None = None) -> None:
        """The input gradient, which is also a transposed convolution."""
        assert dx
        tape, g, transposed, dframed = self.tape, self.g, Buffer(self.weight.size), self.padded_for(dx)
        sizes = {"matrices": g.channel_groups, "rows": self.rows, "columns": self.depth}
        tape.call_on_weights("Transpose", tape.training, x=self.weight.data, y=transposed, **sizes)
        are_apart = all(g.window.extent(axis) <= g.window.stride[axis] for axis in (0, 1))
        adds = bias is not None or not are_apart or g.pixels * g.taps < self.area
        if adds:
            tape.call("Fill", y=dframed, images=g.images, channels=g.inputs, size=self.area, bias=bias and bias.data)
        tape.call(
            "Product",
            a=transposed,
            b=dy,
            b_layout=self.y_layout,
            c=dframed,
            c_layout=self.x_layout,
            channel_groups=g.channel_groups,
            # Where windows overlap, an item must own whole planes.
            block=cut(self.depth, self.columns, self.pieces, *(self.tile if are_apart else (g.taps, g.pixels))),
            room=self.room,
            add=adds,
        )
        self.frame(dx, dframed, crop=True)


def direct(tape: Tape, g: Geometry, y: Value, x: Value, weight: Weight, bias: Weight | None) -> Backward:
    products = Direct(tape, g, weight)
    framed = products.forward(x.data, y.data, bias, **y.epilogue)

    def backward(dy: Buffer) -> None:
        if weight.learns:
            products.weight_gradient(framed, dy)
        if x.learns:
            products.adjoint(dy, tape.gradient(x))

    return backward


def cut(rows: int, columns: int, pieces: int, row_unit: int, column_unit: int) -> Pair:
    """The block that cuts a product into about `pieces`: by columns if it can, as they read different inputs."""
    down = blocks(rows, MOST_ROWS)
    across = max(1, min(max(blocks(pieces, down), columns // USUAL_COLUMNS), columns // FEWEST_COLUMNS))
    width = block_size(columns, across, column_unit)
    down = max(down, min(blocks(pieces, blocks(columns, width)), rows // FEWEST_ROWS))
    return block_size(rows, down, row_unit), width


def patches(tape: Tape, g: Geometry) -> int:
    side = tape.kernels.winograd_side(g.window.kernel[0])
    return g.images * math.prod(blocks(size, side) for size in g.out_plane)


def span_for(tape: Tape, g: Geometry, cache: int) -> int:
    fits = 36 * 4 * MOST_PATCHES * max(g.inputs, g.outputs) <= PATCH_SHARE * cache
    return (MOST_PATCHES if fits else FEWEST_PATCHES) // tape.lanes


def winograd_shares(tape: Tape, g: Geometry) -> tuple[int, Sequence[int | None]]:
    """The shares of the backward pass, and the turns that they take: whole bundles, or bands of a lone large one."""
    most = max(1, min(patches(tape, g) // SHARE_PATCHES, PIECES))
    rows = blocks(g.out_plane[0], tape.kernels.winograd_side(g.window.kernel[0]))
    bands = 2 ** int(math.log2(max(1, min(most, rows // 2))))
    return (bands, [0, 1]) if g.images == 1 and bands > 2 else (min(most, g.images), [None])


def winograd(tape: Tape, g: Geometry, y: Value, x: Value, weight: Weight, bias: Weight | None) -> Backward:
    """Fewer multiplications for 3x3 and 5x5 kernels at stride 1."""
    names = ("bundles", "inputs", "outputs", "height", "width", "top", "left", "out_height", "out_width", "kernel")
    sizes = (g.images, g.inputs, g.outputs, *g.plane, *g.window.padding[:2], *g.out_plane, g.window.kernel[0])
    u = Buffer(tape.kernels.winograd_floats(g.outputs, g.inputs))
    common = {"x": x.data, "u": u, "tiling": dict(zip(names, sizes, strict=True))}
    total, span, strip = patches(tape, g), span_for(tape, g, tape.cache), tape.kernels.tile_rows

    tape.call_on_weights("WinogradWeights", weight.learns, w=weight.data, u=u, tiling=common["tiling"])
    # Every block of outputs transforms x again, so there are no more than the threads ask for.
    block = block_size(g.outputs, min(blocks(tape.threads, blocks(total, span)), g.outputs // (2 * strip)), strip)
    tape.call("WinogradForward", bias=bias and bias.data, y=y.data, span=span, block=block, **y.epilogue, **common)

    def backward(dy: Buffer) -> None:
        shares, turns = winograd_shares(tape, g)
        # Every block of channels transforms dy again, so there are no more than the cache and the threads ask for.
        across = max(blocks(g.inputs, WINOGRAD_CHANNELS), blocks(tape.threads, shares // len(turns)))
        units = (tape.kernels.tile_columns * tape.lanes, tape.lanes)
        unit = next((unit for unit in units if g.inputs >= across * unit), 1)
        buffers = {"dy": dy, "dx": tape.gradient(x), "dw": tape.weight_gradient(weight, shares)}
        block = min(g.inputs, block_size(g.inputs, across, unit))
        span = span_for(tape, g, USUAL_CACHE)  # it decides the order of dw's sums
        for turn in turns:
            tape.call("WinogradBackward", span=span, block=block, shares=shares, turn=turn, **buffers, **common)

    return backward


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
