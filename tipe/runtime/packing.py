"""Rearranges, or packs, a layer's weights into the order in which the runtime's kernels read them.

Two sizes come from the C headers. A *block* is the BLOCK output channels that are stored side by side, so that they
load as vectors. A *chunk* is the CHUNK output channels that one work item computes.

Unless a function says otherwise, a weight has PyTorch's shape: (outputs, inputs per group, height, width).
"""

import numpy as np

from tipe.engine.fusion import Step
from tipe.graph import Graph, levels
from tipe.ops.linear import ConvTranspose
from tipe.ops.normalization import BatchNorm
from tipe.runtime.source import constants
from tipe.support import memory
from tipe.support.chunks import ceil_div

WINOGRAD_POINTS = np.array([0, 2 / 3, -2 / 3, 3 / 2, -3 / 2])  # where it interpolates, apart from infinity
WINOGRAD_POSITIONS = 36  # in a 6x6 patch of input, from which a 3x3 kernel gives 4x4 outputs


def gain_and_shift(graph: Graph, norm: Step) -> tuple[np.ndarray, np.ndarray]:
    """Return the gain and shift of each channel, in float64, for which a BatchNorm step computes x * gain + shift."""
    assert isinstance(norm.op, BatchNorm)
    # A BatchNorm's inputs are x and then these four stored tensors.
    scale, shift, mean, variance = (graph.array(name).astype(np.float64) for name in norm.inputs[1:])
    with np.errstate(all="ignore"):
        gain = scale / np.sqrt(variance + norm.op.epsilon)
    return gain, shift - mean * gain


def bias_or_zeros(graph: Graph, step: Step, outputs: int) -> np.ndarray:
    """Return a layer's bias, or a zero for each of its `outputs` if it has none.

    The layer's `step.inputs` name its input, its weight and, optionally, its bias.
    """
    return graph.array(step.inputs[2]) if len(step.inputs) > 2 else np.zeros(outputs, np.float32)


def folded(graph: Graph, step: Step) -> tuple[np.ndarray, np.ndarray]:
    """Return the weight and bias of a convolution or dense layer, with any fused BatchNorm folded into them.

    A dense layer's weight is returned as that of a 1x1 convolution, with four axes.
    """
    weight = graph.array(step.inputs[1])  # the inputs are x, the weight and any bias
    bias = bias_or_zeros(graph, step, len(weight))
    if weight.ndim != 4:
        weight = weight[:, :, None, None]
    if not step.norm:
        return weight, bias
    gain, shift = gain_and_shift(graph, step.norm)
    folded_weight = weight * gain.astype(np.float32)[:, None, None, None]
    folded_bias = (bias * gain + shift).astype(np.float32)
    return folded_weight, folded_bias


def transposed_as_plain_conv(graph: Graph, step: Step) -> tuple[np.ndarray, np.ndarray]:
    """Return the weight and bias of a plain convolution that does the work of a transposed one.

    An output pixel's phase is its (row, column) modulo the stride. The plain convolution has stride 1, and computes
    each phase as separate channels, in the order [group][row phase][column phase][channel].
    """
    assert isinstance(step.op, ConvTranspose)
    stride_y, stride_x = step.op.stride
    dilation_y, dilation_x = step.op.dilation
    groups = step.op.groups
    weight = graph.array(step.inputs[1])  # the inputs are x, the weight and any bias
    inputs, outputs_per_group, kernel_height, kernel_width = weight.shape

    # Write the dilation out as zeros, and pad the kernel to a multiple of the stride.
    dilated_height = (kernel_height - 1) * dilation_y + 1
    dilated_width = (kernel_width - 1) * dilation_x + 1
    taps_down = ceil_div(dilated_height, stride_y)
    taps_across = ceil_div(dilated_width, stride_x)
    dilated = np.zeros((inputs, outputs_per_group, taps_down * stride_y, taps_across * stride_x), np.float32)
    dilated[:, :, :dilated_height:dilation_y, :dilated_width:dilation_x] = weight

    split = dilated.reshape(groups, -1, outputs_per_group, taps_down, stride_y, taps_across, stride_x)
    by_phase = split.transpose(0, 4, 6, 2, 1, 3, 5)  # [group][row phase][column phase][output][input][down][across]
    flipped = by_phase[..., ::-1, ::-1]  # a transposed convolution applies its taps in reverse order

    bias = bias_or_zeros(graph, step, groups * outputs_per_group)
    bias_by_phase = np.tile(bias.reshape(groups, outputs_per_group), stride_y * stride_x).ravel()
    return flipped.reshape(len(bias_by_phase), -1, taps_down, taps_across), bias_by_phase


def aligned_copy(array: np.ndarray) -> np.ndarray:
    """Return a flat float32 copy of an array. The copy is aligned to a cache line."""
    result = memory.zeros(array.size)
    result.reshape(array.shape)[...] = array
    return result


def padded_copy(array: np.ndarray) -> np.ndarray:
    """Return a flat, aligned copy of the same dtype, with zeros after it so that a vector can load from any element."""
    floats = ceil_div(array.nbytes, memory.FLOAT_BYTES) + constants()["BLOCK"]  # BLOCK floats fill the widest vector
    result = memory.zeros(floats).view(array.dtype)
    result[: array.size] = array.ravel()
    return result


def pad_to_multiple(array: np.ndarray, axis: int, multiple: int) -> np.ndarray:
    """Return an array with zeros appended along one axis, until the length of that axis divides by `multiple`."""
    missing = -array.shape[axis] % multiple
    if not missing:
        return array
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, missing)
    return np.pad(array, widths)


def pad_to_blocks(array: np.ndarray, axis: int) -> np.ndarray:
    """Return an array with zeros appended along its axis of output channels, up to a whole number of blocks.

    A block is the BLOCK output channels that are stored side by side, so that a kernel loads them as SIMD vectors.
    """
    return pad_to_multiple(array, axis, constants()["BLOCK"])


def by_output_blocks(matrices: np.ndarray) -> np.ndarray:
    """Rearrange [matrix][output][input] as [matrix][block of outputs][input][output in the block], padding with 0.

    A block is BLOCK output channels. With those side by side, a kernel loads one input's weights as SIMD vectors.
    """
    padded = pad_to_blocks(matrices, 1)
    count, _, inputs = padded.shape
    return padded.reshape(count, -1, constants()["BLOCK"], inputs).swapaxes(2, 3)


def in_fours(array: np.ndarray) -> np.ndarray:
    """Split an array's last axis into groups of four, padding with zeros. The int8 kernels sum four bytes at once."""
    return pad_to_multiple(array, -1, 4).reshape(*array.shape[:-1], -1, 4)


def for_conv(weight: np.ndarray, bias: np.ndarray, groups: int) -> dict[str, np.ndarray]:
    """Return the general convolution kernel's arguments "weights" and "bias".

    `weight` is (outputs, inputs per group, height, width). It is put in the order in which the kernel reads it:
    [group][block of outputs][row][column][input][output in the block]. A block is the output channels that load
    together as SIMD vectors, and the last one is padded with zeros.
    """
    matrices = weight.transpose(0, 2, 3, 1).reshape(groups, len(weight) // groups, -1)
    return {
        "weights": aligned_copy(by_output_blocks(matrices)),
        "bias": aligned_copy(pad_to_blocks(bias.reshape(groups, -1), 1)),
    }


def for_depthwise(weight: np.ndarray, bias: np.ndarray) -> dict[str, np.ndarray]:
    """Return the depthwise kernel's arguments: "weights", in the order [row][column][channel], and "bias".

    `weight` is (channels, 1, height, width). The channels are padded with zeros to fill whole SIMD vectors.
    """
    by_tap = weight.reshape(len(weight), -1).T
    return {"weights": aligned_copy(pad_to_blocks(by_tap, 1)), "bias": aligned_copy(pad_to_blocks(bias, 0))}


def for_int8(
    weight: np.ndarray, bias: np.ndarray, zero: int, groups: int, has_contiguous_rows: bool
) -> dict[str, np.ndarray]:
    """Return an int8 convolution's weights as integers, in the order in which its kernel reads them.

    The kernels multiply and sum four bytes at once, so the weights are grouped in fours: four rows of the window in a
    depthwise convolution, and four consecutive inputs in any other.

    Args:
        weight: Floats of shape (outputs, inputs per group, height, width), each a whole multiple of its output's scale.
        bias: The bias as floats.
        zero: The zero point of the input, which is the byte that stands for 0.
        groups: The convolution's number of groups.
        has_contiguous_rows: Whether the input under one row of the window is one unbroken run of bytes.

    Returns:
        The kernel's arguments "weights" (the integers), "table" (the int32 that each output's sum starts from) and
        "bias" (which for these kernels holds each output's scale).
    """
    outputs, inputs, height, width = weight.shape
    int_weight, int_bias, scales = levels.integers(weight, bias)
    # Every input byte is too large by the zero point, so each sum starts lower by what that will add.
    initial_sums = int_bias - zero * int_weight.sum(axis=(1, 2, 3), dtype=np.int64)

    is_depthwise = groups == outputs and inputs == 1 and height * width > 1
    if is_depthwise:
        columns = in_fours(int_weight[:, 0].swapaxes(1, 2))  # [channel][column][four rows][row]
        packed = np.ascontiguousarray(columns.transpose(2, 1, 0, 3)).view("<i4")  # [four rows][column][channel]
    else:
        run_length = inputs * width if has_contiguous_rows else inputs
        runs = int_weight.transpose(0, 2, 3, 1).reshape(outputs, -1, run_length)
        chunk_size = constants()["CHUNK"]  # the output channels that a thread computes at a time
        chunks = []
        for group in in_fours(runs).reshape(groups, outputs // groups, -1, 4):
            for start in range(0, len(group), chunk_size):
                chunk = group[start : start + chunk_size]
                chunks.append(chunk.swapaxes(0, 1).ravel())  # [four inputs][output][input]
        packed = np.concatenate(chunks)
    return {
        "weights": padded_copy(packed),
        "table": padded_copy(initial_sums.astype(np.int32)),
        "bias": padded_copy(scales),
    }


def winograd_matrix() -> np.ndarray:
    """Return the 36x9 matrix that transforms a flattened 3x3 kernel for Winograd's F(4x4, 3x3) convolution.

    Along one axis, the three taps are a polynomial's coefficients. The transform evaluates it at each interpolation
    point, and divides by the product of that point's differences from the others.
    """
    # The identity matrix puts 1 in place of each point's difference from itself.
    differences = np.subtract.outer(WINOGRAD_POINTS, WINOGRAD_POINTS) + np.eye(len(WINOGRAD_POINTS))
    at_finite_points = np.vander(WINOGRAD_POINTS, 3, increasing=True) / differences.prod(axis=1, keepdims=True)
    at_infinity = [0, 0, 1]  # there, a polynomial's value is taken to be its leading coefficient
    along_one_axis = np.vstack([at_finite_points, at_infinity])
    return np.kron(along_one_axis, along_one_axis)


def for_winograd(weight: np.ndarray, bias: np.ndarray) -> dict[str, np.ndarray]:
    """Return the Winograd kernel's arguments "weights" and "bias", from the weight of a 3x3 convolution.

    The weights are transformed, and in the order [chunk][position][block of outputs][input][output in the block].
    A chunk is the output channels that a thread computes at a time, and a block those that load together as SIMD
    vectors. A position is one of the 36 elements of a transformed 6x6 patch.
    """
    outputs, inputs = weight.shape[:2]
    transformed = (winograd_matrix() @ weight.reshape(-1, 9).T).reshape(WINOGRAD_POSITIONS, outputs, inputs)
    chunk_size = constants()["CHUNK"]
    chunks = [
        by_output_blocks(transformed[:, start : start + chunk_size]).ravel() for start in range(0, outputs, chunk_size)
    ]
    return {"weights": aligned_copy(np.concatenate(chunks)), "bias": aligned_copy(pad_to_blocks(bias, 0))}
