"""The method for any convolution, and how it cuts up its work."""

import math
from typing import Any

import numpy as np

from tipe.ops.base import Backward, Pair
from tipe.ops.convolution.geometry import Geometry, grid
from tipe.ops.tape import PIECES, USUAL_CACHE, Axis, Buffer, Tape, Value, Weight, best_block
from tipe.support.chunks import ceil_div

# A weight gradient is `wide` if a sum across lanes for each weight would cost more than transposing x.
FEW_PIXELS, MANY_ROWS = 64, 32
# The most (rows, depth) in a block of a weight gradient, so that the block and its operands stay in L2.
WIDE_BLOCK, NARROW_BLOCK = (256, 192), (96, 256)
SHARE_COLUMNS = 96  # the fewest that repay a share's own copy of the gradient
TURN_ROWS, COPY_DEPTH = 20, 12  # what transposing x and copying dy cost a block, as so many more rows, and depth

# A block of a product, within which tiles share their operands in the cache.
MOST_ROWS, MOST_COLUMNS = 512, 256
GATHER_ROWS, WEIGHT_COLUMNS = 10, 1  # what fetching its activations and its weights cost, likewise
LEAST_WORK = 2**14  # multiplications of vectors, some microseconds' worth: less is not worth another thread
LEAST_PAIRED = 16  # rows and depth. A thinner product waits for memory, so bfloat16 would round it for no gain
OPERAND_SHARE = 8  # its activations take this part of L2 at a time. From a half to an eighth, the speed is the same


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
        self.tile, self.room = (tape.kernels.tile_rows, tape.kernels.tile_columns), tape.cache // OPERAND_SHARE
        self.most_threads = ceil_div(g.outputs * self.depth * self.columns, LEAST_WORK)
        self.threads = min(tape.threads, self.most_threads)
        self.in_pairs = tape.may_pair and all(n >= LEAST_PAIRED and n % 2 == 0 for n in (self.rows, self.depth))

    def operand(self, weights: Buffer | np.ndarray) -> Buffer | np.ndarray:
        """The weights as a product takes them."""
        if not self.in_pairs:
            return weights
        tape, size = self.tape, self.weight.size
        pairs = Buffer(ceil_div(size, 2 * tape.lanes) * tape.lanes)
        tape.call_on_weights("PairUp", tape.training, w=weights, y=pairs, size=size)
        return pairs

    def block(self, rows: int, units: Pair, threads: int) -> Pair:
        down = Axis(rows, units[0], MOST_ROWS, GATHER_ROWS)
        across = Axis(self.columns, units[1], MOST_COLUMNS, WEIGHT_COLUMNS)
        return best_block(down, across, self.g.channel_groups, threads)

    def padded_for(self, x: Buffer) -> Buffer:
        g = self.g
        return x if g.padded == g.plane else Buffer(g.images * g.inputs * self.area * self.tape.lanes)

    def frame(self, x: Buffer, framed: Buffer, crop: bool = False) -> Buffer:
        if framed is not x:
            g = self.g
            sizes = {"planes": g.images * g.inputs, "shape": g.plane, "full_shape": g.padded}
            by = self.tape.by_plane((g.inputs, *g.padded)) if g.images == self.tape.bundles else None
            self.tape.call("Frame", by, x=x, framed=framed, corner=g.window.padding[:2], crop=crop, **sizes)
        return framed

    def forward(self, x: Buffer, y: Buffer | None, bias: Weight | None = None, **epilogue: Any) -> Buffer:
        """Returns `x` with its padding. Without a `y`, that is all."""
        framed = self.frame(x, self.padded_for(x))
        if y:
            self.tape.call(
                "Product",
                a=self.operand(self.weight.data),
                b=framed,
                b_layout=self.x_layout,
                c=y,
                c_layout=self.y_layout,
                channel_groups=self.g.channel_groups,
                block=self.block(self.rows, self.tile, self.threads),
                room=self.room,
                in_pairs=self.in_pairs,
                bias=bias and bias.data,
                **epilogue,
            )
        return framed

    def weight_gradient(self, framed: Buffer, dy: Buffer) -> None:
        tape, rows, depth, tile = self.tape, self.rows, self.depth, self.tile
        wide = self.g.pixels < FEW_PIXELS or (rows >= MANY_ROWS and depth >= tile[1] * tape.lanes)
        most_rows, most_depth = WIDE_BLOCK if wide else NARROW_BLOCK
        down = Axis(rows, tile[0], most_rows, TURN_ROWS if wide else GATHER_ROWS)
        across = Axis(depth, tile[1] * tape.lanes if wide else tile[1], most_depth, COPY_DEPTH)
        wanted = ceil_div(
            PIECES, self.g.channel_groups * ceil_div(rows, most_rows // 2) * ceil_div(depth, most_depth // 2)
        )
        shares = max(1, min(wanted, self.columns // SHARE_COLUMNS))
        tape.call(
            "WideWeightGradient" if wide else "NarrowWeightGradient",
            dy=dy,
            dy_layout=self.y_layout,
            x=framed,
            x_layout=self.x_layout,
            dw=tape.weight_gradient(self.weight, shares),
            channel_groups=self.g.channel_groups,
            shares=shares,
            block=best_block(down, across, shares * self.g.channel_groups, self.threads),
            **({"in_pairs": self.in_pairs} if wide else {}),
        )

    def adjoint(self, dy: Buffer, dx: Buffer | None, bias: Weight | None = None) -> None:
        """The input gradient, which is also a transposed convolution."""
        assert dx
        tape, g, transposed, dframed = self.tape, self.g, Buffer(self.weight.size), self.padded_for(dx)
        sizes = {"matrices": g.channel_groups, "rows": self.rows, "columns": self.depth}
        tape.call_on_weights("Transpose", tape.training, x=self.weight.data, y=transposed, **sizes)
        are_apart = all(g.window.extent(axis) <= g.window.stride[axis] for axis in (0, 1))
        adds = bias is not None or not are_apart or g.pixels * g.taps < self.area
        if are_apart:
            block, room = self.block(self.depth, self.tile, self.threads), self.room
        else:  # an item must own whole planes, and its size decides the order in which taps are added
            block = self.block(self.depth, (g.taps, g.pixels), min(PIECES // 4, self.most_threads))
            room = USUAL_CACHE // OPERAND_SHARE
        if adds:
            tape.call("Fill", y=dframed, images=g.images, channels=g.inputs, size=self.area, bias=bias and bias.data)
        tape.call(
            "Product",
            a=self.operand(transposed),
            b=dy,
            b_layout=self.y_layout,
            c=dframed,
            c_layout=self.x_layout,
            channel_groups=g.channel_groups,
            block=block,
            room=room,
            add=adds,
            in_pairs=self.in_pairs,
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
