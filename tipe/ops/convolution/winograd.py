"""Winograd's method, and how it cuts up its work."""

import math

from tipe.ops.base import Backward
from tipe.ops.convolution.geometry import Geometry
from tipe.ops.tape import PIECES, USUAL_CACHE, Buffer, Tape, Value, Weight, block_size
from tipe.support.chunks import ceil_div

# Winograd takes some patches at a time, counted here times their lanes: fewer would use a weight too little.
FEWEST_PATCHES, MOST_PATCHES = 64, 128
PATCH_SHARE = 0.6  # of L2, for their transforms
WINOGRAD_CHANNELS = 64  # in a block of the backward pass, which has their gradients too
THIN_BLOCK = 16  # and in one that is cut for many threads
SHARE_PATCHES = 16  # the fewest that repay a share's own copy of the gradient
FEWEST_ITEMS = 16  # in the backward pass. A small layer gets thinner shares to reach it, which costs it about 7%
THIN_SHARE = 4  # the fewest patches in those
ITEMS = 2  # for each thread beyond the first


def patches(tape: Tape, g: Geometry) -> int:
    side = tape.kernels.winograd_side(g.window.kernel[0])
    return g.images * math.prod(ceil_div(size, side) for size in g.out_plane)


def span_for(tape: Tape, g: Geometry, cache: int) -> int:
    fits = 36 * 4 * MOST_PATCHES * max(g.inputs, g.outputs) <= PATCH_SHARE * cache
    return (MOST_PATCHES if fits else FEWEST_PATCHES) // tape.lanes


def winograd_shares(tape: Tape, g: Geometry) -> int:
    """Of the backward pass: bands of whole rows of patches. A power of two divides most counts of threads."""
    rows = g.images * ceil_div(g.out_plane[0], tape.kernels.winograd_side(g.window.kernel[0]))
    across, total = ceil_div(g.inputs, THIN_BLOCK), patches(tape, g)
    cheap = min(total // SHARE_PATCHES, PIECES // across)
    needed = min(total // THIN_SHARE, FEWEST_ITEMS // across)
    return 2 ** int(math.log2(min(max(1, cheap, needed), rows)))


def winograd(tape: Tape, g: Geometry, y: Value, x: Value, weight: Weight, bias: Weight | None) -> Backward:
    """Fewer multiplications for 3x3 and 5x5 kernels at stride 1."""
    names = ("bundles", "inputs", "outputs", "height", "width", "top", "left", "out_height", "out_width", "kernel")
    sizes = (g.images, g.inputs, g.outputs, *g.plane, *g.window.padding[:2], *g.out_plane, g.window.kernel[0])
    u = Buffer(tape.kernels.winograd_floats(g.outputs, g.inputs))
    common = {"x": x.data, "u": u, "tiling": dict(zip(names, sizes, strict=True))}
    total, span, strip = patches(tape, g), span_for(tape, g, tape.cache), tape.kernels.tile_rows

    tape.call_on_weights("WinogradWeights", weight.learns, w=weight.data, u=u, tiling=common["tiling"])
    # Every block of outputs transforms x again, so there are no more than the threads ask for.
    block = block_size(g.outputs, min(ceil_div(tape.threads, ceil_div(total, span)), g.outputs // (2 * strip)), strip)
    tape.call("WinogradForward", bias=bias and bias.data, y=y.data, span=span, block=block, **y.epilogue, **common)

    def backward(dy: Buffer) -> None:
        shares = winograd_shares(tape, g)
        # Every block of channels transforms dy again, so there are no more than the cache and the threads ask for.
        wanted = min(ceil_div(ITEMS * (tape.threads - 1), shares), ceil_div(g.inputs, tape.lanes))
        across = max(ceil_div(g.inputs, WINOGRAD_CHANNELS), wanted, ceil_div(tape.threads, shares))
        units = (tape.kernels.tile_columns * tape.lanes, tape.lanes)
        unit = next((unit for unit in units if g.inputs >= across * unit), 1)
        block = min(g.inputs, block_size(g.inputs, across, unit))
        span = span_for(tape, g, USUAL_CACHE)  # it decides the order of dw's sums
        dx, has_seams = tape.gradient(x), x.learns and g.images % shares > 0
        seams = Buffer(shares * g.inputs * (g.window.kernel[0] - 1) * g.plane[1] * tape.lanes) if has_seams else None
        bands = {"dx": dx, "seams": seams, "shares": shares, **common}
        tape.call("WinogradBackward", span=span, block=block, dy=dy, dw=tape.weight_gradient(weight, shares), **bands)
        if seams:
            tape.call("WinogradSeams", tape.by_plane(x.shape), **bands)

    return backward
