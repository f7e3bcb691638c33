"""Writes a detector's decoding in ONNX: from its heat map and its distance map to finished boxes.

A *cell* is one pixel of those maps. For each cell, the heat map has a logit for each class, and the distance map has
the logarithms of the distances to its box's four sides. A *peak* is a cell that none of its eight neighbours exceeds.

The nodes give the same rows in onnxruntime, OpenCV and OpenVINO. So all shapes are fixed, flags are the floats 0 and 1,
indices are computed in floats, and no order that matters is left to how TopK breaks ties.
Every function here writes nodes, and takes and returns tensors by their names.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from onnx import TensorProto

from tipe.formats.onnx.writer import Writer
from tipe.ops.boxes import FARTHEST, Boxes

NON_PEAK_PENALTY = 1e4  # subtracted from the logit of a cell that is not a peak


class Candidates(NamedTuple):
    """The best peaks of a heat map, as the names of tensors of shape (batch, 1, count), best first.

    Attributes:
        logits: Each peak's logit.
        classes: Its class number, as a float.
        cells: Its cell's index in the flattened map, as an int64.
    """

    logits: str
    classes: str
    cells: str


def boxes(writer: Writer, op: Boxes, heat: str, distances: str) -> str:
    """Write the ONNX nodes that decode a detector's boxes, and return the name of their output.

    They compute in float32, whatever the export's precision. The output has the shape (batch, op.count, 6). A row is a
    box's left, top, right and bottom in pixels, its score and its class. The best box comes first. Boxes that score too
    low or overlap a better one are rows of zeros at the end.

    Args:
        writer: The export in progress.
        op: The settings of the decoding. `stride` is the side of a cell (a pixel of the maps) in the image, `floor` is
            the score that a box must exceed, and `overlap` is the largest IoU that it may have with a better one.
        heat: The name of the class logits, of (classes, height, width).
        distances: The name of the log distances to the boxes' sides, of (4, height, width).
    """
    class_count, height, width = writer.shapes[heat]
    count = min(op.count, class_count * height * width)
    logits = writer.emit("Cast", writer.activation(heat), to=TensorProto.FLOAT)
    log_distances = writer.emit("Cast", writer.activation(distances), to=TensorProto.FLOAT)

    peaks = highest_peaks(writer, logits, class_count, height * width, count)
    all_corners = corners_of_cells(writer, log_distances, height, width)
    peak_corners = columns_at(writer, all_corners, peaks.cells, row_count=4)
    corners = writer.emit("Mul", peak_corners, floats(writer, op.stride))
    lowest_logit = math.log(op.floor / (1 - op.floor))
    is_above_floor = is_greater(writer, peaks.logits, floats(writer, lowest_logit))
    is_kept = writer.emit("Mul", is_unsuppressed(writer, op, corners, peaks.classes, count), is_above_floor)

    table = writer.emit("Concat", corners, writer.emit("Sigmoid", peaks.logits), peaks.classes, axis=1)
    # Sorting by falling priorities, which are 0 for dropped boxes, moves the kept ones to the front in their order.
    priorities = floats(writer, np.arange(count, 0, -1).reshape(1, 1, -1))
    _, order = top_k(writer, writer.emit("Mul", is_kept, priorities), count)
    kept_table = writer.emit("Mul", table, is_kept)
    rows = transposed(writer, columns_at(writer, kept_table, order, row_count=6))
    # This goes into the file's metadata, so that tipe's importer can put one Boxes op in place of all these nodes.
    writer.box_decoding = {"maps": [writer.onnx_names[heat], writer.onnx_names[distances]], "settings": vars(op)}
    # The maps have fewer candidates than the output has rows, so rows of zeros are added.
    if count < op.count:
        rows = writer.emit("Pad", rows, writer.integers([0, 0, 0, 0, op.count - count, 0]))
    return rows


def highest_peaks(writer: Writer, logits: str, class_count: int, cell_count: int, count: int) -> Candidates:
    """Write the search for a heat map's `count` highest cells, among those that no neighbour in their class exceeds.

    `logits` names the map, of shape (batch, class_count, height, width), and a cell is one of its `cell_count` pixels.
    The result names the peaks' logits, classes and cell indices, each of shape (batch, 1, count) with the best first.
    """
    neighbourhood_max = writer.emit("MaxPool", logits, kernel_shape=(3, 3), pads=(1, 1, 1, 1))
    # A large penalty sends every cell that is not a peak to the end of the ranking.
    penalty = writer.emit("Mul", is_greater(writer, neighbourhood_max, logits), floats(writer, NON_PEAK_PENALTY))
    penalised = writer.emit("Sub", logits, penalty)
    flattened = writer.emit("Reshape", penalised, writer.integers([-1, 1, class_count * cell_count]))
    peak_logits, indices = top_k(writer, flattened, count)

    # This is divmod(index, cell_count) in floats. The added half keeps a rounding error from changing the quotient.
    indices = writer.emit("Cast", indices, to=TensorProto.FLOAT)
    nudged = writer.emit("Add", indices, floats(writer, 0.5))
    classes = writer.emit("Floor", writer.emit("Div", nudged, floats(writer, cell_count)))
    cells = writer.emit("Sub", indices, writer.emit("Mul", classes, floats(writer, cell_count)))
    return Candidates(peak_logits, classes, writer.emit("Cast", cells, to=TensorProto.INT64))


def corners_of_cells(writer: Writer, log_distances: str, height: int, width: int) -> str:
    """Write the box that each cell predicts, from the logarithms of the distances from its centre to the four sides.

    The result has the shape (batch, 4, cells): left, top, right and bottom, in units of cells, and clipped to the map.

    A cell is one pixel of the map `log_distances`, whose shape is (batch, 4, height, width). The logarithms are capped
    at FARTHEST.
    """
    cell_count = height * width
    centres_xy = np.indices((height, width))[::-1].reshape(1, 2, cell_count) + 0.5
    centres_xyxy = np.tile(centres_xy, (1, 2, 1))
    flattened = writer.emit("Reshape", log_distances, writer.integers([-1, 4, cell_count]))
    distances = writer.emit("Exp", writer.emit("Min", flattened, floats(writer, FARTHEST)))
    offsets = writer.emit("Mul", distances, floats(writer, [[[-1], [-1], [1], [1]]]))
    corners = writer.emit("Add", offsets, floats(writer, centres_xyxy))
    return writer.emit("Min", writer.emit("Relu", corners), floats(writer, [[[width], [height], [width], [height]]]))


def is_unsuppressed(writer: Writer, op: Boxes, corners: str, classes: str, count: int) -> str:
    """Write non-maximum suppression: 1 for a box that no better one overlaps by an IoU above `op.overlap`, else 0.

    `corners` has the shape (batch, 4, count), with the best box first. `classes` and the result are (batch, 1, count).
    All pairs are compared at once, so a box that is itself suppressed can still suppress another.
    """
    left, top, right, bottom = (
        writer.emit("Slice", corners, writer.integers([side]), writer.integers([side + 1]), writer.integers([1]))
        for side in range(4)
    )
    shared_width = pairwise_overlap(writer, left, right)
    shared_height = pairwise_overlap(writer, top, bottom)
    intersection = writer.emit("Mul", shared_width, shared_height)
    area = writer.emit("Mul", writer.emit("Sub", right, left), writer.emit("Sub", bottom, top))
    union = writer.emit("Sub", writer.emit("Add", area, transposed(writer, area)), intersection)
    overlaps = is_greater(writer, intersection, writer.emit("Mul", union, floats(writer, op.overlap)))
    if op.within_class:
        class_gaps = writer.emit("Sub", classes, transposed(writer, classes))
        is_same_class = is_greater(writer, floats(writer, 0.5), writer.emit("Mul", class_gaps, class_gaps))
        overlaps = writer.emit("Mul", overlaps, is_same_class)
    # The ranks are made to depend on `left`, so that no runtime folds them into a constant of count x count.
    zeros = writer.emit("Sub", left, left)
    ranks = writer.emit("Add", zeros, floats(writer, np.arange(count).reshape(1, 1, -1)))
    row_is_better = is_greater(writer, ranks, transposed(writer, ranks))
    is_suppressed = writer.emit("ReduceMax", writer.emit("Mul", overlaps, row_is_better), axes=[1])
    return writer.emit("Add", writer.emit("Neg", is_suppressed), floats(writer, 1))


def pairwise_overlap(writer: Writer, starts: str, ends: str) -> str:
    """Write the ONNX nodes for the length by which each pair of intervals overlaps, and return the result's name.

    `starts` and `ends` name tensors of (batch, 1, count). The result has the shape (batch, count, count).
    """
    earlier_end = writer.emit("Min", ends, transposed(writer, ends))
    later_start = writer.emit("Max", starts, transposed(writer, starts))
    return writer.emit("Relu", writer.emit("Sub", earlier_end, later_start))


def floats(writer: Writer, values: ArrayLike) -> str:
    """Store `values` as a float32 constant, whatever the export's precision, and return its name."""
    return writer.constant(values, np.float32)


def is_greater(writer: Writer, a: str, b: str) -> str:
    """Write the comparison a > b, with the floats 1 and 0 for true and false, and return the result's name."""
    return writer.emit("Cast", writer.emit("Greater", a, b), to=TensorProto.FLOAT)


def top_k(writer: Writer, x: str, count: int) -> tuple[str, str]:
    """Write a TopK along the last of three axes. Return the names of the `count` largest values and their indices."""
    values = writer.emit("TopK", x, writer.integers([count]), axis=2)
    indices = writer.unique(f"{values}/places")
    writer.nodes[-1].output.append(indices)  # `emit` gives a node only one output
    return values, indices


def columns_at(writer: Writer, table: str, indices: str, row_count: int) -> str:
    """Write a gather of columns from a `table` of (batch, row_count, columns), at `indices` of (batch, 1, count)."""
    indices_for_each_row = writer.emit("Concat", *[indices] * row_count, axis=1)
    return writer.emit("GatherElements", table, indices_for_each_row, axis=2)


def transposed(writer: Writer, x: str) -> str:
    """Write a swap of the last two of a tensor's three axes, and return the result's name."""
    return writer.emit("Transpose", x, perm=(0, 2, 1))
