"""Records a convolution by Winograd's method, which needs fewer multiplications for 3x3 and 5x5 kernels at stride 1.

Terms:
    patch: The 6x6 input pixels that are transformed together. They give 4x4 outputs, or 2x2 for a 5x5 kernel.
    span: How many patches a kernel takes at a time.
    band: Some whole rows of patches. The backward pass is cut into bands, each with its own partial sum (share) of dw.
    seam: The rows of dx in which two bands of one image overlap. They are added up afterwards.
"""

import math

from tipe.ops.base import Backward
from tipe.ops.convolution.geometry import Geometry
from tipe.ops.tape import PIECES, USUAL_CACHE, Buffer, Tape, Value, Weight, block_size
from tipe.support.chunks import ceil_div

PATCH_BYTES = 6 * 6 * 4  # of one channel in one lane, as float32
# The two sizes of a span, in patches times lanes. A shorter one would use each weight too little.
SHORT_SPAN = 64
LONG_SPAN = 128
SPAN_CACHE_FRACTION = 0.6  # of L2, which a span's transformed patches may take up

# These cut up the backward pass.
MOST_BLOCK_CHANNELS = 64  # input channels in a block, which holds their gradients too
THIN_BLOCK_CHANNELS = 16  # input channels in a block that is cut for many threads
PATCHES_PER_BAND = 16  # the fewest that repay a band's own copy of the weight gradient
FEWEST_ITEMS = 16  # a small layer gets thinner bands to reach this many, which costs it about 7%
PATCHES_PER_THIN_BAND = 4  # the fewest in such a band
ITEMS_PER_EXTRA_THREAD = 2  # for each thread beyond the first


def patch_output_side(tape: Tape, geometry: Geometry) -> int:
    """Return the side of the square of output pixels that one patch gives.

    A patch is the 6x6 input pixels that Winograd's method transforms together. The side is 4 for a 3x3 kernel, and 2
    for a 5x5.
    """
    return tape.kernels.winograd_side(geometry.window.kernel[0])


def count_patches(tape: Tape, geometry: Geometry) -> int:
    """Return how many patches it takes to cover one channel of all the output images.

    A patch is the 6x6 input pixels that Winograd's method transforms together. It gives a square of `side` output
    pixels. `geometry.images` counts bundles of images, which lie side by side in the SIMD lanes.
    """
    side = patch_output_side(tape, geometry)
    height, width = geometry.out_plane
    return geometry.images * ceil_div(height, side) * ceil_div(width, side)


def patches_per_span(tape: Tape, geometry: Geometry, cache_bytes: int) -> int:
    """Return how many patches a kernel takes at a time: a long span if that fits an L2 of `cache_bytes`, else short.

    A patch is the 6x6 input pixels that Winograd's method transforms together. A span is the patches that are taken at
    a time. `LONG_SPAN` and `SHORT_SPAN` count patches times SIMD lanes, since each lane holds another sample. A longer
    span makes more use of each weight that is loaded.
    """
    long_span_bytes = PATCH_BYTES * LONG_SPAN * max(geometry.in_channels, geometry.out_channels)
    span = LONG_SPAN if long_span_bytes <= SPAN_CACHE_FRACTION * cache_bytes else SHORT_SPAN
    return span // tape.lanes


def count_bands(tape: Tape, geometry: Geometry) -> int:
    """Return how many bands of whole rows of patches the backward pass is cut into, for threads to work on.

    A patch is the 6x6 input pixels that Winograd's method transforms together. The number of bands decides the order of
    the weight gradient's sums, so it does not depend on the thread count. It is a power of two, which most thread
    counts divide evenly.

    The rest is a heuristic. An item of work is one band by one block of channels, and the aim is `PIECES` items. But
    each band fills its own copy of the weight gradient, which pays only with `PATCHES_PER_BAND` patches or more. If
    that leaves under `FEWEST_ITEMS` items, thinner bands are allowed.
    """
    patches = count_patches(tape, geometry)
    patch_rows = geometry.images * ceil_div(geometry.out_plane[0], patch_output_side(tape, geometry))
    channel_blocks = ceil_div(geometry.in_channels, THIN_BLOCK_CHANNELS)
    efficient_bands = min(patches // PATCHES_PER_BAND, PIECES // channel_blocks)
    thin_bands = min(patches // PATCHES_PER_THIN_BAND, FEWEST_ITEMS // channel_blocks)
    bands = min(max(1, efficient_bands, thin_bands), patch_rows)
    return 2 ** int(math.log2(bands))


def forward_block_channels(tape: Tape, geometry: Geometry, span: int) -> int:
    """Return how many output channels go in one block of the forward pass, which takes `span` patches at a time.

    Every block transforms the input again, so there are no more blocks than it takes to give each thread some work.

    A patch is the 6x6 input pixels that Winograd's method transforms together. A thread takes one span of patches by
    one block of channels. A block is a multiple of `tile_rows`, the channels whose sums a kernel keeps in registers.
    """
    tile_rows = tape.kernels.tile_rows
    spans = ceil_div(count_patches(tape, geometry), span)
    blocks_for_threads = ceil_div(tape.threads, spans)
    most_blocks = geometry.out_channels // (2 * tile_rows)  # of at least two register tiles each
    return block_size(geometry.out_channels, min(blocks_for_threads, most_blocks), tile_rows)


def backward_block_channels(tape: Tape, geometry: Geometry, bands: int) -> int:
    """Return how many input channels go in one block of the backward pass, which is cut into that many `bands`.

    Every block transforms the output's gradient again, so there are no more blocks than the cache and the threads need.

    A band is a horizontal strip of the batch's images. An item, one thread's piece of work, is one band by one block. A
    register tile is the sums that a kernel keeps in registers, and is `tile_columns` SIMD vectors wide.
    """
    channels = geometry.in_channels
    blocks_for_cache = ceil_div(channels, MOST_BLOCK_CHANNELS)
    blocks_for_threads = ceil_div(tape.threads, bands)
    # Spare items even out the threads' loads, but are not worth blocks with fewer channels than a vector has lanes.
    wanted_items = ITEMS_PER_EXTRA_THREAD * (tape.threads - 1)
    blocks_for_balance = min(ceil_div(wanted_items, bands), ceil_div(channels, tape.lanes))
    blocks = max(blocks_for_cache, blocks_for_threads, blocks_for_balance)

    # A block is whole register tiles if there are enough channels for that, or else whole vectors.
    tile_channels = tape.kernels.tile_columns * tape.lanes
    if channels >= blocks * tile_channels:
        unit = tile_channels
    elif channels >= blocks * tape.lanes:
        unit = tape.lanes
    else:
        unit = 1
    return min(channels, block_size(channels, blocks, unit))


def kernel_tiling(geometry: Geometry) -> dict[str, int]:
    """Return the convolution's sizes in the form that every Winograd kernel takes as its `tiling` argument."""
    height, width = geometry.in_plane
    top, left = geometry.window.padding[:2]
    out_height, out_width = geometry.out_plane
    return {
        "bundles": geometry.images,  # the groups of images that share a SIMD vector
        "inputs": geometry.in_channels,
        "outputs": geometry.out_channels,
        "height": height,
        "width": width,
        "top": top,
        "left": left,
        "out_height": out_height,
        "out_width": out_width,
        "kernel": geometry.window.kernel[0],  # its side, since it is square
    }


def winograd(tape: Tape, geometry: Geometry, y: Value, x: Value, weight: Weight, bias: Weight | None) -> Backward:
    """Record a convolution of `x` into `y` by Winograd's method, and return the function that records its gradients.

    The input is transformed in patches of 6x6 pixels, `span` of them at a time, and a thread takes a `block` of
    channels. `y.epilogue` is any residual and activation that the kernel also applies. A tensor `learns` if it needs a
    gradient.

    For the backward pass, the rows of all the images are cut into bands. Each band has its own partial sum (share) of
    the weight's gradient. Where two bands of one image overlap in dx, those rows go to `seams` and are added
    afterwards.
    """
    tiling = kernel_tiling(geometry)
    transformed_weight = Buffer(tape.kernels.winograd_floats(geometry.out_channels, geometry.in_channels))
    # The weight's Winograd transform, `u`, is computed anew for each batch only if the weight is being trained.
    tape.call_on_weights(
        "WinogradWeights", every_batch=weight.learns, w=weight.data, u=transformed_weight, tiling=tiling
    )

    common = {"x": x.data, "u": transformed_weight, "tiling": tiling}
    span = patches_per_span(tape, geometry, tape.cache)
    tape.call(
        "WinogradForward",
        bias=bias.data if bias else None,
        y=y.data,
        span=span,
        block=forward_block_channels(tape, geometry, span),
        **y.epilogue,
        **common,
    )

    def backward(dy: Buffer) -> None:
        """Record one call for the gradients of x and the weight, and another if bands overlap in the gradient of x."""
        bands = count_bands(tape, geometry)
        dx = tape.gradient(x)
        seams = None
        bands_cut_images = geometry.images % bands > 0
        if x.learns and bands_cut_images:
            seam_rows = geometry.window.kernel[0] - 1
            seams = Buffer(bands * geometry.in_channels * seam_rows * geometry.in_plane[1] * tape.lanes)
        band_arguments = {"dx": dx, "seams": seams, "shares": bands, **common}
        tape.call(
            "WinogradBackward",
            # The span decides the order of dw's sums, so it must not depend on this machine's cache.
            span=patches_per_span(tape, geometry, USUAL_CACHE),
            block=backward_block_channels(tape, geometry, bands),
            dy=dy,
            dw=tape.weight_gradient(weight, bands),
            **band_arguments,
        )
        if seams:  # `by_plane` lets the engine run the call a few channels at a time
            tape.call("WinogradSeams", tape.by_plane(x.shape), **band_arguments)

    return backward
