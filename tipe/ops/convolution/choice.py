"""Which of the three methods computes a convolution."""

from collections.abc import Callable

from tipe.ops.base import Backward
from tipe.ops.convolution.depthwise import depthwise
from tipe.ops.convolution.direct import direct
from tipe.ops.convolution.geometry import Geometry
from tipe.ops.convolution.winograd import patches, winograd
from tipe.ops.tape import Tape

# What Winograd's method costs beside the direct one, in rough cycles.
PRODUCT_CYCLES = 10  # for each output channel of a patch, times its input channels plus the lanes that they take up
TRANSFORM_CYCLES = 100  # for each channel of a patch, on its way in or out
WEIGHT_CYCLES = 60  # for each pair of channels, once
WINOGRAD_MARGIN = 0.9  # it must promise this much, since the direct method rounds less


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
