"""Records any convolution as a matrix product, and chooses how that work is cut into blocks for the threads.

For each group of channels, the product is `y[rows, columns] = weight[rows, depth] @ x[depth, columns]`:
    rows: The group's output channels.
    depth: The group's input channels times the taps (the positions in a window).
    columns: The output pixels of all the images.

That matrix of x is what im2col would build, but it is never stored. The kernel reads x through a layout, which is
(the offset of each row, the offset of each column, the offset from one group to the next).
"""

import math

import numpy as np

from tipe.ops.base import Backward, Pair
from tipe.ops.convolution.formats import format_for, prepared_weights, weight_gradient_format
from tipe.ops.convolution.geometry import Geometry, strided_offsets
from tipe.ops.tape import PIECES, USUAL_CACHE, Buffer, Tape, Value, Weight, WorkAxis, best_block
from tipe.support.chunks import ceil_div

# The weight gradient has two kernels. The narrow one sums across the lanes for each weight, and the wide one
# transposes x instead. The wide one costs less for a layer with few pixels or many rows.
WIDE_BELOW_PIXELS = 64
WIDE_FROM_ROWS = 32
# The largest (rows, depth) of a block of the weight gradient, so that the block and its operands stay in L2.
LARGEST_WIDE_BLOCK = (256, 192)
LARGEST_NARROW_BLOCK = (96, 256)
FEWEST_COLUMNS_PER_SHARE = 96  # fewer would not repay a share's own copy of the weight gradient
TRANSPOSE_COST_IN_ROWS = 20  # transposing x costs a block as much as this many more rows
COPY_COST_IN_DEPTH = 12  # copying dy costs a block as much as this much more depth

# The largest block of a product. Within a block, the tiles share their operands in the cache.
MOST_BLOCK_ROWS = 512
MOST_BLOCK_COLUMNS = 256
GATHER_COST_IN_ROWS = 10  # fetching its activations costs a block as much as this many more rows
WEIGHT_COST_IN_COLUMNS = 1  # fetching its weights costs a block as much as this many more columns
# In multiplications of vectors. This takes some microseconds, and less is not worth another thread.
LEAST_WORK_PER_THREAD = 2**14
# The activations in use at one time take up L2's size divided by this. From 2 to 8, the speed is the same.
OPERAND_CACHE_DIVISOR = 8


class DirectConvolution:
    """A recorder of one convolution's forward pass and of its two gradients, each as one matrix product.

    The module's docstring explains rows, depth, columns and layouts.
    """

    def __init__(self, tape: Tape, geometry: Geometry, weight: Weight) -> None:
        """Work out the sizes and layouts of the matrices, and the settings that all three products share.

        For each group of channels, the convolution is `y[rows, columns] = weight[rows, depth] @ x[depth, columns]`,
        where x is the im2col matrix and `taps` is the kernel's area. The other two products are its gradients. A layout
        is the tables of offsets through which a kernel reads a tensor as such a matrix, without a copy.
        """
        self.tape = tape
        self.geometry = geometry
        self.weight = weight
        self.padded_pixels = math.prod(geometry.padded_plane)
        self.rows = geometry.out_channels // geometry.groups
        self.depth = geometry.in_channels // geometry.groups * geometry.taps
        self.columns = geometry.images * geometry.out_pixels
        self.weight_shape = (geometry.groups, self.rows, self.depth)
        self.x_layout = input_layout(geometry)
        self.y_layout = output_layout(geometry)
        self.tile = (tape.kernels.tile_rows, tape.kernels.tile_columns)  # the sums that a kernel keeps in registers
        self.operand_cache_bytes = tape.cache // OPERAND_CACHE_DIVISOR  # the part of L2 for the activations in use
        self.useful_threads = ceil_div(geometry.out_channels * self.depth * self.columns, LEAST_WORK_PER_THREAD)
        self.threads = min(tape.threads, self.useful_threads)

    def _product_block(self, rows: int, units: Pair, threads: int) -> Pair:
        """Return the height and width of the blocks to cut a product of that many `rows` into, for the `threads`.

        A block is the part of the result that a thread computes at a time. The result's columns are the output pixels
        of all the images. `units` are the numbers that the height and the width should be multiples of.
        """
        # A WorkAxis takes the result's size, the unit, the longest side of a block that fits the cache, and the cost of
        # fetching a block's operands, counted as so many extra rows or columns.
        down = WorkAxis(rows, units[0], MOST_BLOCK_ROWS, GATHER_COST_IN_ROWS)
        across = WorkAxis(self.columns, units[1], MOST_BLOCK_COLUMNS, WEIGHT_COST_IN_COLUMNS)
        return best_block(down, across, self.geometry.groups, threads)

    def _buffer_with_padding(self, x: Buffer) -> Buffer:
        """Return a new buffer of the padded input's size, or `x` itself if the convolution has no padding."""
        geometry = self.geometry
        if geometry.padded_plane == geometry.in_plane:
            return x
        # The size is in floats. Each pixel is a SIMD vector of `lanes` samples, so `geometry.images` counts groups of
        # that many images. A plane is the height and width of one channel.
        return Buffer(geometry.images * geometry.in_channels * self.padded_pixels * self.tape.lanes)

    def _copy_padded(self, x: Buffer, padded_x: Buffer, crop: bool) -> None:
        """Record a copy of `x` into `padded_x` with zeros around it or, with `crop`, from `padded_x` back into `x`.

        Nothing is recorded if they are the same buffer.
        """
        if padded_x is x:
            return
        geometry = self.geometry
        by_channel = None
        # `by_channel` lets the engine run the copy a few channels at a time, within the cache. That needs each sample
        # to be a single CHW image, so that there are as many `images` as `bundles`. Both count in groups of the samples
        # that share a SIMD vector. A plane is one channel of an image.
        if geometry.images == self.tape.bundles:
            by_channel = self.tape.by_plane((geometry.in_channels, *geometry.padded_plane))
        self.tape.call(
            "Frame",
            by_channel,
            x=x,
            framed=padded_x,
            corner=geometry.window.padding[:2],  # the padding on top and on the left
            crop=crop,
            planes=geometry.images * geometry.in_channels,
            shape=geometry.in_plane,
            full_shape=geometry.padded_plane,
        )

    def forward(self, x: Buffer, y: Buffer | None, bias: Weight | None = None, **epilogue: object) -> Buffer:
        """Record the convolution of `x` into `y`, and return the padded `x`, which `weight_gradient` needs.

        If `y` is None, only the padding is recorded. `epilogue` may give a `residual` and an activation `function`,
        with which the kernel stores `function(result + residual)`.
        """
        padded_x = self._buffer_with_padding(x)
        self._copy_padded(x, padded_x, crop=False)
        if y:
            number_format = format_for(self.tape, self.rows, self.depth, self.columns)
            weights = prepared_weights(self.tape, self.weight, self.weight_shape, number_format, is_transposed=False)
            # The kernel computes c = a @ b + bias. A layout holds the offsets by which it sees a tensor as a matrix,
            # which for x is the im2col matrix.
            self.tape.call(
                "Product",
                a=weights,
                b=padded_x,
                b_layout=self.x_layout,
                c=y,
                c_layout=self.y_layout,
                channel_groups=self.geometry.groups,
                block=self._product_block(self.rows, self.tile, self.threads),  # the part of c that a thread takes
                room=self.operand_cache_bytes,  # the bytes of b that can stay in the cache
                format=number_format,
                bias=bias.data if bias else None,
                **epilogue,
            )
        return padded_x

    def weight_gradient(self, padded_x: Buffer, dy: Buffer) -> None:
        """Record the weight's gradient, `dy @ x.T`, from the padded input and the output's gradient `dy`.

        Here x is the im2col matrix, which the kernel reads through the offsets in `x_layout`. The result has `rows` (a
        group's output channels) by `depth` (the weights of one filter).

        Each lane of a SIMD vector holds another sample. The "narrow" kernel keeps a vector of sums for each weight, and
        adds up its lanes. The "wide" one transposes x, so that a vector spans several weights, which costs less with
        few pixels or many weights.

        Threads divide the result into blocks, and the batch's pixels into shares, each with its own partial sum.
        """
        tile_rows, tile_columns = self.tile  # the sums that a kernel keeps in registers
        wide_tile_depth = tile_columns * self.tape.lanes
        has_few_pixels = self.geometry.out_pixels < WIDE_BELOW_PIXELS
        has_many_weights = self.rows >= WIDE_FROM_ROWS and self.depth >= wide_tile_depth
        if has_few_pixels or has_many_weights:
            kernel = "WideWeightGradient"
            precision = {"format": weight_gradient_format(self.tape, self.rows, self.depth, self.columns)}
            # A WorkAxis takes the result's size, the number that a block's side is a multiple of, its longest side, and
            # the cost of preparing a block's operands, counted as so many extra steps along the axis.
            down = WorkAxis(self.rows, tile_rows, LARGEST_WIDE_BLOCK[0], TRANSPOSE_COST_IN_ROWS)
            across = WorkAxis(self.depth, wide_tile_depth, LARGEST_WIDE_BLOCK[1], COPY_COST_IN_DEPTH)
        else:
            kernel = "NarrowWeightGradient"
            precision = {}  # this kernel always works in float32
            down = WorkAxis(self.rows, tile_rows, LARGEST_NARROW_BLOCK[0], GATHER_COST_IN_ROWS)
            across = WorkAxis(self.depth, tile_columns, LARGEST_NARROW_BLOCK[1], COPY_COST_IN_DEPTH)
        groups = self.geometry.groups
        shares = self._weight_gradient_shares(down, across)
        self.tape.call(
            kernel,
            dy=dy,
            dy_layout=self.y_layout,
            x=padded_x,
            x_layout=self.x_layout,
            dw=self.tape.weight_gradient(self.weight, shares),
            channel_groups=groups,
            shares=shares,
            block=best_block(down, across, shares * groups, self.threads),
            **precision,
        )

    def _weight_gradient_shares(self, down: WorkAxis, across: WorkAxis) -> int:
        """Return the number of shares: partial sums of the weight gradient, each over some of the batch's pixels.

        Threads work on one block of the weight matrix in one share at a time. A small matrix has too few blocks to
        occupy many threads, so shares are added until there are about `PIECES` such pieces of work.

        The number of shares affects rounding, so it must not depend on the thread count. The real blocks' size does.
        Blocks are therefore assumed to have half the largest sides that `down` and `across`, the matrix's two axes,
        allow. `self.columns` counts the output pixels of all the images.
        """
        blocks_down = ceil_div(down.size, down.largest_side // 2)
        blocks_across = ceil_div(across.size, across.largest_side // 2)
        wanted_shares = ceil_div(PIECES, self.geometry.groups * blocks_down * blocks_across)
        return max(1, min(wanted_shares, self.columns // FEWEST_COLUMNS_PER_SHARE))

    def input_gradient(self, dy: Buffer, dx: Buffer | None, bias: Weight | None = None) -> None:
        """Record the input's gradient, `dx = weight.T @ dy`, in which overlapping windows add up.

        This is also the forward pass of a transposed convolution, which is what `bias` is for.

        For each group, the weight is a matrix of `rows` (output channels) by `depth` (input channels times taps, the
        positions in a window). The "Product" kernel computes `c = a @ b`, and sees dy and dx as matrices through the
        offsets in their layouts. A block is the part of c that a thread takes, and a plane is one channel of an image.
        """
        assert dx
        tape = self.tape
        geometry = self.geometry
        number_format = format_for(tape, self.depth, self.rows, self.columns)
        weights = prepared_weights(tape, self.weight, self.weight_shape, number_format, is_transposed=True)

        windows_overlap = any(geometry.window.extent(axis) > geometry.window.stride[axis] for axis in (0, 1))
        if windows_overlap:
            # A block must own whole planes, so that no two threads add to one pixel. Its size decides the order in
            # which taps are added, so it must not depend on this machine's threads or cache.
            # It is chosen for an assumed machine, of `PIECES // 4` threads and `USUAL_CACHE` bytes of L2 cache.
            whole_planes = (geometry.taps, geometry.out_pixels)
            block = self._product_block(self.depth, whole_planes, threads=min(PIECES // 4, self.useful_threads))
            operand_cache_bytes = USUAL_CACHE // OPERAND_CACHE_DIVISOR
        else:
            block = self._product_block(self.depth, self.tile, self.threads)
            operand_cache_bytes = self.operand_cache_bytes

        # Unless the product alone writes each pixel exactly once, it adds to a buffer that starts as the bias or 0.
        windows_miss_pixels = geometry.out_pixels * geometry.taps < self.padded_pixels
        accumulates = bias is not None or windows_overlap or windows_miss_pixels
        padded_dx = self._buffer_with_padding(dx)
        if accumulates:
            tape.call(
                "Fill",
                y=padded_dx,
                images=geometry.images,
                channels=geometry.in_channels,
                size=self.padded_pixels,
                bias=bias.data if bias else None,
            )
        tape.call(
            "Product",
            a=weights,
            b=dy,
            b_layout=self.y_layout,
            c=padded_dx,
            c_layout=self.x_layout,
            channel_groups=geometry.groups,
            block=block,
            room=operand_cache_bytes,  # the bytes of b that can stay in the cache
            add=accumulates,
            format=number_format,
        )
        self._copy_padded(dx, padded_dx, crop=True)  # drops the padding, from padded_dx into dx


def input_layout(geometry: Geometry) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the offsets by which a kernel reads the padded input as its im2col matrix.

    They are the offset of each row (a channel and a tap), of each column (an image and a window), and between groups.

    A tap is one position within a window. The groups are those of a grouped convolution. Offsets count SIMD vectors,
    each of which holds one pixel of several samples. `strided_offsets` takes a (count, stride) for each axis.
    """
    window = geometry.window
    padded_pixels = math.prod(geometry.padded_plane)
    channels_per_group = geometry.in_channels // geometry.groups
    channel_offsets = strided_offsets((channels_per_group, padded_pixels))
    tap_offsets = geometry.offsets(window.kernel, window.dilation)
    image_offsets = strided_offsets((geometry.images, geometry.in_channels * padded_pixels))
    window_offsets = geometry.offsets(geometry.out_plane, window.stride)
    row_offsets = np.add.outer(channel_offsets, tap_offsets).ravel()
    column_offsets = np.add.outer(image_offsets, window_offsets).ravel()
    return row_offsets, column_offsets, channels_per_group * padded_pixels


def output_layout(geometry: Geometry) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the offsets by which a kernel addresses the output as a matrix.

    They are the offset of each row (a channel), of each column (an image and a pixel), and between groups.

    The groups are those of a grouped convolution. Offsets count SIMD vectors, each of which holds one pixel of several
    samples. `strided_offsets` takes a (count, stride) for each axis, and lists every element's offset.
    """
    pixels = geometry.out_pixels
    channels_per_group = geometry.out_channels // geometry.groups
    row_offsets = strided_offsets((channels_per_group, pixels))
    column_offsets = strided_offsets((geometry.images, geometry.out_channels * pixels), (pixels, 1))
    return row_offsets, column_offsets, channels_per_group * pixels


def direct(tape: Tape, geometry: Geometry, y: Value, x: Value, weight: Weight, bias: Weight | None) -> Backward:
    """Record a convolution of `x` into `y` as a matrix product, and return the function that records its gradients.

    `y.epilogue` is any residual and activation that the kernel also applies. A tensor `learns` if it needs a gradient.
    """
    convolution = DirectConvolution(tape, geometry, weight)
    padded_x = convolution.forward(x.data, y.data, bias, **y.epilogue)

    def backward(dy: Buffer) -> None:
        """Record the gradients of the weight and of x, as far as they are needed, from the output's gradient `dy`."""
        if weight.learns:
            convolution.weight_gradient(padded_x, dy)
        if x.learns:
            convolution.input_gradient(dy, tape.gradient(x))

    return backward
