"""Winograd's method, and how it cuts up its work."""

import math
from collections.abc import Sequence

from tipe.ops.base import Backward
from tipe.ops.convolution.geometry import Geometry
from tipe.ops.tape import PIECES, USUAL_CACHE, Buffer, Tape, Value, Weight, block_size, blocks

# Winograd takes some patches at a time, counted here times their lanes: fewer would use a weight too little.
FEWEST_PATCHES, MOST_PATCHES = 64, 128
PATCH_SHARE = 0.6  # of L2, for their transforms
WINOGRAD_CHANNELS = 64  # in a block of the backward pass, which has their gradients too
SHARE_PATCHES = 16  # the fewest that repay a share's own copy of the gradient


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
