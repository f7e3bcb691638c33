"""Chooses which of the three methods computes a convolution."""

from collections.abc import Callable

from tipe.ops.base import Backward
from tipe.ops.convolution.depthwise import depthwise
from tipe.ops.convolution.direct import direct
from tipe.ops.convolution.geometry import Geometry
from tipe.ops.convolution.winograd import count_patches, winograd
from tipe.ops.tape import Tape

WINOGRAD_KERNEL_SIZES = ((3, 3), (5, 5))
# The costs of Winograd's method, in rough CPU cycles. A patch is the 6x6 pixels that it transforms at a time.
PRODUCT_CYCLES = 10  # for each output channel of a patch, times its input channels plus the lanes that they take up
TRANSFORM_CYCLES = 100  # for each input or output channel of a patch
WEIGHT_CYCLES = 60  # for each pair of an input and an output channel, once
# Winograd's method must be estimated at under this fraction of the direct method's time, because that rounds less.
WINOGRAD_MARGIN = 0.9


def fastest(geometry: Geometry, tape: Tape) -> Callable[..., Backward]:
    """Return the function that records this convolution: `depthwise`, `winograd` or `direct`.

    The choice depends on the shapes alone and not on any timing, so it is the same in every run.
    """
    has_one_filter_per_channel = geometry.groups == geometry.in_channels == geometry.out_channels
    if has_one_filter_per_channel and geometry.taps > 1:  # taps are the kernel height times its width
        return depthwise
    window = geometry.window
    winograd_applies = (
        geometry.groups == 1 and window.kernel in WINOGRAD_KERNEL_SIZES and window.stride == window.dilation == (1, 1)
    )
    # The margin, which is below 1, favours the direct method because that has less rounding error.
    if winograd_applies and winograd_cycles(geometry, tape) < WINOGRAD_MARGIN * direct_cycles(geometry):
        return winograd
    return direct


def winograd_cycles(geometry: Geometry, tape: Tape) -> int:
    """Return a rough estimate of the CPU cycles that an ungrouped convolution takes by Winograd's method.

    The method transforms each patch of 6x6 input pixels, multiplies it by the transformed weights, and transforms it
    back. The weights are transformed once. The formula is a heuristic. Its product counts the input channels twice: as
    they are, and as the SIMD lanes that they take up, which is at least one whole vector of `tape.lanes`.
    """
    in_channels = geometry.in_channels
    out_channels = geometry.out_channels
    product_per_patch = PRODUCT_CYCLES * out_channels * (in_channels + max(in_channels, tape.lanes))
    transforms_per_patch = TRANSFORM_CYCLES * (in_channels + out_channels)
    weight_transform = WEIGHT_CYCLES * in_channels * out_channels
    return count_patches(tape, geometry) * (product_per_patch + transforms_per_patch) + weight_transform


def direct_cycles(geometry: Geometry) -> float:
    """Return the CPU cycles that an ungrouped convolution takes by the direct method, at two multiply-adds a cycle.

    The multiply-adds are of SIMD vectors, since `geometry.images` counts bundles of images that share a vector. `taps`
    is the kernel's height times its width.
    """
    multiply_adds_per_pixel = geometry.in_channels * geometry.out_channels * geometry.taps
    return geometry.images * geometry.out_pixels * multiply_adds_per_pixel / 2
