"""Records a depthwise convolution, in which each channel has one filter of its own.

One kernel serves both passes. It copies a source plane (x going forward, dy going backward) into a padded plane, and
then sums a window of that for each pixel of the target (y or dx). A tap is one position of the filter.

These tables, which are flat offsets or indices, tell the kernel what to sum:
    places: Where each pixel of the source goes in the padded plane.
    padded: The size of the padded plane.
    phases: Groups of target pixels that use the same taps, each as (the pixels, their windows' offsets, how many taps).
    taps: The taps' indices in the filter, in the order of the phases.
    steps: The offset of each of those taps within a window.
"""

import math

import numpy as np

from tipe.ops.base import Backward
from tipe.ops.convolution.geometry import Geometry, strided_offsets
from tipe.ops.tape import Buffer, Tape, Value, Weight
from tipe.support.chunks import ceil_div

# The batch is cut into at most this many shares, each with its own partial sum of dw. That is enough to keep bundles
# with their cores, and more would repeat the sums across lanes.
MOST_SHARES = 4
UNREAD_PHASE = -1  # for the input pixels that no window reads, whose gradient is zero


def depthwise(tape: Tape, geometry: Geometry, y: Value, x: Value, weight: Weight, bias: Weight | None) -> Backward:
    """Record a depthwise convolution of `x` into `y`, and return the function that records the backward pass.

    One kernel serves both passes, and its tables say which source pixels each target pixel sums. `y.epilogue` is any
    residual and activation that it also applies. `geometry.images` counts bundles of images, which lie side by side in
    the SIMD lanes. They are divided into shares, each with its own partial sum of the weight's gradient.
    """
    shares = min(geometry.images, MOST_SHARES)
    common = {"w": weight.data, "bundles": geometry.images, "channels": geometry.in_channels, "shares": shares}
    by_channel = tape.by_plane(x.shape)  # lets the engine run the calls a few channels at a time
    tape.call(
        "Depthwise",
        by_channel,
        source=x.data,
        target=y.data,
        bias=bias.data if bias else None,
        **y.epilogue,
        **common,
        **forward_tables(geometry),
    )

    def backward(dy: Buffer) -> None:
        """Record one call that computes the gradients of both x and the weight from the output's gradient `dy`."""
        dx = tape.gradient(x) or Buffer(x.data.floats)  # the kernel writes dx even if nothing needs it
        dw = tape.weight_gradient(weight, shares)
        tape.call("Depthwise", by_channel, source=dy, target=dx, x=x.data, dw=dw, **common, **backward_tables(geometry))

    return backward


def forward_tables(geometry: Geometry) -> dict[str, object]:
    """Return the depthwise kernel's tables of which input pixels each output pixel reads.

    The kernel copies a channel into a padded plane, and sums a window of that for each output pixel. A tap is one
    position of the filter, and a phase is a group of pixels that use the same taps. Here all pixels use all the taps.

    Returns:
        places: The flat offset of each input pixel in the padded plane.
        padded: The size of the padded plane.
        phases: For each phase, its output pixels, their windows' offsets, and its number of taps.
        taps: The taps' indices in the filter.
        steps: The offset of each tap within a window.
    """
    window = geometry.window
    top, left = window.padding[:2]
    first_pixel = top * geometry.padded_plane[1] + left
    window_offsets = geometry.offsets(geometry.out_plane, window.stride)
    return {
        "places": geometry.offsets(geometry.in_plane, (1, 1)) + first_pixel,
        "padded": math.prod(geometry.padded_plane),
        "phases": [(range(geometry.out_pixels), window_offsets, geometry.taps)],
        "taps": range(geometry.taps),
        "steps": geometry.offsets(window.kernel, window.dilation),
    }


def backward_tables(geometry: Geometry) -> dict[str, object]:
    """Return the depthwise kernel's tables of which pixels of dy each pixel of dx is summed from.

    Along each axis, output o reads input p through the tap at offset t if `p = o * stride + t`. So p and t must leave
    the same remainder when divided by the stride, and the two remainders (down and across) make up their phase.
    Then `o = p // stride - t // stride`. A tap is one position of the filter. The kernel copies a channel of dy, the
    output's gradient, into a padded plane, and sums a window of that for each pixel of dx, the input's gradient.

    Returns:
        places: The flat offset of each pixel of dy in the padded plane.
        padded: The size of the padded plane.
        phases: For each phase, its pixels of dx, their windows' offsets, and its number of taps.
        taps: The taps' indices in the filter, in the order of the phases.
        steps: The offset of each of those taps within a window.
    """
    window = geometry.window
    stride_down, stride_across = window.stride
    # dy is padded on top and on the left, where o would be negative.
    top = (window.extent(0) - 1) // stride_down
    left = (window.extent(1) - 1) // stride_across
    height = top + ceil_div(geometry.padded_plane[0], stride_down)
    width = left + ceil_div(geometry.padded_plane[1], stride_across)
    first_pixel = top * width + left

    def divide_by_stride(rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return, for each point of a grid in the padded input, its whole strides as an offset in dy, and its phase."""
        row_strides, row_remainders = divmod(rows, stride_down)
        column_strides, column_remainders = divmod(columns, stride_across)
        offsets = np.add.outer(row_strides * width, column_strides).ravel()
        phases = np.add.outer(row_remainders * stride_across, column_remainders).ravel()
        return offsets, phases

    # The padding is (top, left, bottom, right).
    pixel_offsets, pixel_phases = divide_by_stride(
        rows=np.arange(geometry.in_plane[0]) + window.padding[0],
        columns=np.arange(geometry.in_plane[1]) + window.padding[1],
    )
    tap_offsets, tap_phases = divide_by_stride(
        rows=np.arange(window.kernel[0]) * window.dilation[0],
        columns=np.arange(window.kernel[1]) * window.dilation[1],
    )
    pixel_phases[~np.isin(pixel_phases, tap_phases)] = UNREAD_PHASE  # no window reads these, so their gradient is 0

    phases = []
    for phase in sorted({UNREAD_PHASE, *tap_phases.tolist()}):
        pixels = np.flatnonzero(pixel_phases == phase)
        tap_count = np.sum(tap_phases == phase)
        phases.append((pixels, pixel_offsets[pixels] + first_pixel, tap_count))
    taps_by_phase = np.argsort(tap_phases, kind="stable")
    out_height, out_width = geometry.out_plane
    return {
        "places": strided_offsets((out_height, width), (out_width, 1)) + first_pixel,
        "padded": height * width,
        "phases": phases,
        "taps": taps_by_phase,
        "steps": -tap_offsets[taps_by_phase],
    }
