"""Weights in the forms that the runtime's kernels read."""

import numpy as np

from tipe.engine.fusion import Step
from tipe.graph import Graph, levels
from tipe.runtime.source import constants
from tipe.support import memory
from tipe.support.chunks import ceil_div

POINTS = np.array([0, 2 / 3, -2 / 3, 3 / 2, -3 / 2])  # of Winograd's method, beside infinity


def gain_and_shift(graph: Graph, norm: Step) -> tuple[np.ndarray, np.ndarray]:
    """A BatchNorm as x * gain + shift."""
    scale, shift, mean, variance = (graph.array(name).astype(np.float64) for name in norm.inputs[1:])
    with np.errstate(all="ignore"):
        gain = scale / np.sqrt(variance + vars(norm.op)["epsilon"])
    return gain, shift - mean * gain


def folded(graph: Graph, step: Step) -> tuple[np.ndarray, np.ndarray]:
    """The weight, with four axes, and the bias of a layer and any BatchNorm after it."""
    weight = graph.array(step.inputs[1])
    bias = graph.array(step.inputs[2]) if len(step.inputs) > 2 else np.zeros(len(weight), np.float32)
    weight = weight if weight.ndim == 4 else weight[:, :, None, None]
    if not step.norm:
        return weight, bias
    gain, shift = gain_and_shift(graph, step.norm)
    return weight * gain.astype(np.float32)[:, None, None, None], (bias * gain + shift).astype(np.float32)


def by_phases(graph: Graph, step: Step) -> tuple[np.ndarray, np.ndarray]:
    """A transposed convolution's weight and bias as a plain one's, with outputs as [group][row][column][channel]."""
    op, weight = vars(step.op), graph.array(step.inputs[1])
    (rows, columns), (gap_down, gap_across), groups = op["stride"], op["dilation"], op["groups"]
    height, width = (weight.shape[2] - 1) * gap_down + 1, (weight.shape[3] - 1) * gap_across + 1
    down, across, outputs = ceil_div(height, rows), ceil_div(width, columns), weight.shape[1]
    spread = np.zeros((*weight.shape[:2], down * rows, across * columns), np.float32)
    spread[:, :, :height:gap_down, :width:gap_across] = weight
    taps = spread.reshape(groups, -1, outputs, down, rows, across, columns).transpose(0, 4, 6, 2, 1, 3, 5)
    bias = graph.array(step.inputs[2]) if len(step.inputs) > 2 else np.zeros(groups * outputs, np.float32)
    biases = np.tile(bias.reshape(groups, outputs), rows * columns).ravel()
    return taps[..., ::-1, ::-1].reshape(len(biases), -1, down, across), biases


def aligned(array: np.ndarray) -> np.ndarray:
    """A flat copy that starts on a cache line."""
    result = memory.zeros(array.size)
    result.reshape(array.shape)[...] = array
    return result


def in_whole_blocks(array: np.ndarray, axis: int) -> np.ndarray:
    """With zeros after the end of one axis, up to a multiple of the block."""
    sides = [(0, -size % constants()["BLOCK"] if i == axis else 0) for i, size in enumerate(array.shape)]
    return np.pad(array, sides) if sides[axis][1] else array


def by_blocks(matrices: np.ndarray) -> np.ndarray:
    """[matrix][output][input] as [matrix][block of outputs][input][output in the block]."""
    padded = in_whole_blocks(matrices, 1)
    return padded.reshape(len(padded), -1, constants()["BLOCK"], padded.shape[2]).swapaxes(2, 3)


def for_conv(weight: np.ndarray, bias: np.ndarray, groups: int) -> dict[str, np.ndarray]:
    matrices = weight.transpose(0, 2, 3, 1).reshape(groups, len(weight) // groups, -1)
    return {"weights": aligned(by_blocks(matrices)), "bias": aligned(in_whole_blocks(bias.reshape(groups, -1), 1))}


def for_depthwise(weight: np.ndarray, bias: np.ndarray) -> dict[str, np.ndarray]:
    taps = weight.reshape(len(weight), -1).T
    return {"weights": aligned(in_whole_blocks(taps, 1)), "bias": aligned(in_whole_blocks(bias, 0))}


def with_room(array: np.ndarray) -> np.ndarray:
    """A flat copy, with room for a vector that is loaded from its last element."""
    result = memory.zeros(ceil_div(array.nbytes, 4) + constants()["BLOCK"]).view(array.dtype)
    result[: array.size] = array.ravel()
    return result


def in_fours(array: np.ndarray) -> np.ndarray:
    """Its last axis as two, with zeros at the end."""
    return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % 4)]).reshape(*array.shape[:-1], -1, 4)


def for_int8(weight: np.ndarray, bias: np.ndarray, zero: int, groups: int, is_joined: bool) -> dict[str, np.ndarray]:
    """For either integer kernel. A row of the window `is_joined` if it is one run of bytes."""
    (weight, bias, scales), (outputs, inputs, height, width) = levels.integers(weight, bias), weight.shape
    starts = bias - zero * weight.sum(axis=(1, 2, 3), dtype=np.int64)
    if groups == outputs and inputs == 1 and height * width > 1:
        packed = np.ascontiguousarray(in_fours(weight[:, 0].swapaxes(1, 2)).transpose(2, 1, 0, 3)).view("<i4")
    else:
        runs = weight.transpose(0, 2, 3, 1).reshape(outputs, -1, inputs * width if is_joined else inputs)
        size, fours = constants()["CHUNK"], in_fours(runs).reshape(groups, outputs // groups, -1, 4)
        chunks = (group[start : start + size] for group in fours for start in range(0, len(group), size))
        packed = np.concatenate([chunk.swapaxes(0, 1).ravel() for chunk in chunks])
    return {"weights": with_room(packed), "table": with_room(starts.astype(np.int32)), "bias": with_room(scales)}


def winograd_matrix() -> np.ndarray:
    """From 9 taps to 36 positions: a polynomial's values at the points, over the product of their distances."""
    distances = np.subtract.outer(POINTS, POINTS) + np.eye(len(POINTS))
    g = np.vstack([np.vander(POINTS, 3, increasing=True) / distances.prod(axis=1, keepdims=True), [0, 0, 1]])
    return np.kron(g, g)


def for_winograd(weight: np.ndarray, bias: np.ndarray) -> dict[str, np.ndarray]:
    points = (winograd_matrix() @ weight.reshape(-1, 9).T).reshape(36, *weight.shape[:2])
    size = constants()["CHUNK"]
    chunks = [by_blocks(points[:, i * size : (i + 1) * size]).ravel() for i in range(ceil_div(len(weight), size))]
    return {"weights": aligned(np.concatenate(chunks)), "bias": aligned(in_whole_blocks(bias, 0))}
