"""A detector's decoding in ONNX: from its maps to finished boxes.

It gives the same rows in onnxruntime, OpenCV and OpenVINO. So all shapes are fixed, flags are the floats 0 and 1,
indices are computed in floats, and no order that matters is left to how TopK breaks ties.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from onnx import TensorProto

from tipe.formats.onnx.writer import Writer
from tipe.ops.boxes import FARTHEST, Boxes

NO_PEAK = 1e4  # subtracted from the logit of a cell that is not a peak


class Candidates(NamedTuple):
    """Names of tensors of shape (batch, 1, count), best first."""

    logits: str
    classes: str
    cells: str


def boxes(w: Writer, op: Boxes, heat: str, distances: str) -> str:
    """Write the op `Boxes`, in float32 at any precision, and return the name of its rows."""
    class_count, height, width = w.shapes[heat]
    count = min(op.count, class_count * height * width)
    logits, log_distances = (w.emit("Cast", w.value(name), to=TensorProto.FLOAT) for name in (heat, distances))

    peaks = highest_peaks(w, logits, class_count, height * width, count)
    corners = corners_of_cells(w, log_distances, height, width)
    corners = w.emit("Mul", columns_at(w, corners, peaks.cells, rows=4), floats(w, op.stride))
    is_above_floor = flags(w, "Greater", peaks.logits, floats(w, math.log(op.floor / (1 - op.floor))))
    is_kept = w.emit("Mul", is_unsuppressed(w, corners, count, op.overlap), is_above_floor)

    table = w.emit("Concat", corners, w.emit("Sigmoid", peaks.logits), peaks.classes, axis=1)
    _, order = top(w, w.emit("Mul", is_kept, floats(w, np.arange(count, 0, -1).reshape(1, 1, -1))), count)
    rows = transposed(w, columns_at(w, w.emit("Mul", table, is_kept), order, rows=6))
    w.boxes = {"maps": [w.names[heat], w.names[distances]], "settings": vars(op)}
    return w.emit("Pad", rows, w.integers([0, 0, 0, 0, op.count - count, 0])) if count < op.count else rows


def highest_peaks(w: Writer, logits: str, class_count: int, cell_count: int, count: int) -> Candidates:
    """Return the `count` highest cells among those that no neighbour in their class exceeds."""
    neighbourhood = w.emit("MaxPool", logits, kernel_shape=(3, 3), pads=(1, 1, 1, 1))
    penalty = w.emit("Mul", flags(w, "Greater", neighbourhood, logits), floats(w, NO_PEAK))
    row = w.emit("Reshape", w.emit("Sub", logits, penalty), w.integers([-1, 1, class_count * cell_count]))
    peak_logits, places = top(w, row, count)
    places = w.emit("Cast", places, to=TensorProto.FLOAT)
    classes = w.emit("Floor", w.emit("Div", w.emit("Add", places, floats(w, 0.5)), floats(w, cell_count)))
    cells = w.emit("Sub", places, w.emit("Mul", classes, floats(w, cell_count)))
    return Candidates(peak_logits, classes, w.emit("Cast", cells, to=TensorProto.INT64))


def corners_of_cells(w: Writer, log_distances: str, height: int, width: int) -> str:
    """Return each cell's left, top, right and bottom, in cells and inside the map, with shape (batch, 4, cells)."""
    cell_count = height * width
    middles = np.tile(np.indices((height, width))[::-1].reshape(1, 2, cell_count) + 0.5, (1, 2, 1))
    logs = w.emit("Reshape", log_distances, w.integers([-1, 4, cell_count]))
    distances = w.emit("Exp", w.emit("Min", logs, floats(w, FARTHEST)))
    corners = w.emit("Add", w.emit("Mul", distances, floats(w, [[[-1], [-1], [1], [1]]])), floats(w, middles))
    return w.emit("Min", w.emit("Relu", corners), floats(w, [[[width], [height], [width], [height]]]))


def is_unsuppressed(w: Writer, corners: str, count: int, most_overlap: float) -> str:
    """Return 1 for each box that no better one overlaps by an IoU of more than `most_overlap`, and else 0."""
    left, top, right, bottom = (
        w.emit("Slice", corners, w.integers([side]), w.integers([side + 1]), w.integers([1])) for side in range(4)
    )

    def shared_length(low: str, high: str) -> str:
        return w.emit(
            "Relu", w.emit("Sub", w.emit("Min", high, transposed(w, high)), w.emit("Max", low, transposed(w, low)))
        )

    intersection = w.emit("Mul", shared_length(left, right), shared_length(top, bottom))
    area = w.emit("Mul", w.emit("Sub", right, left), w.emit("Sub", bottom, top))
    union = w.emit("Sub", w.emit("Add", area, transposed(w, area)), intersection)
    overlaps = flags(w, "Greater", intersection, w.emit("Mul", union, floats(w, most_overlap)))
    # The ranks come from `left`, so that no runtime folds them into a constant of count x count.
    ranks = w.emit("Add", w.emit("Sub", left, left), floats(w, np.arange(count).reshape(1, 1, -1)))
    is_better = flags(w, "Greater", ranks, transposed(w, ranks))
    is_suppressed = w.emit("ReduceMax", w.emit("Mul", overlaps, is_better), axes=[1])
    return w.emit("Add", w.emit("Neg", is_suppressed), floats(w, 1))


def floats(w: Writer, values: ArrayLike) -> str:
    return w.constant(values, np.float32)


def flags(w: Writer, comparison: str, a: str, b: str) -> str:
    return w.emit("Cast", w.emit(comparison, a, b), to=TensorProto.FLOAT)


def top(w: Writer, x: str, count: int) -> tuple[str, str]:
    """Return the `count` largest values along the last axis, and their indices."""
    values = w.emit("TopK", x, w.integers([count]), axis=2)
    indices = w.unique(f"{values}/places")
    w.nodes[-1].output.append(indices)
    return values, indices


def columns_at(w: Writer, table: str, indices: str, rows: int) -> str:
    return w.emit("GatherElements", table, w.emit("Concat", *[indices] * rows, axis=1), axis=2)


def transposed(w: Writer, x: str) -> str:
    return w.emit("Transpose", x, perm=(0, 2, 1))
