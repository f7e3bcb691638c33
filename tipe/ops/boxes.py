"""The op that decodes a detector's output maps into boxes. Only the inference runtime has a kernel for it."""

import math
from typing import ClassVar

from tipe.errors import ShapeError
from tipe.graph import Shape
from tipe.ops.base import Backward, Op, need
from tipe.ops.tape import Tape, Value

MOST_BOXES = 4096  # limited because non-maximum suppression compares every pair of boxes
MOST_HEAT_MAP_ELEMENTS = 2**24
FARTHEST = 8.0  # the largest logarithm of a distance from a cell's centre to a side of its box


class Boxes(Op):
    """An op that turns the peaks of a heat map into boxes, and applies non-maximum suppression.

    The first input is the heat map, with a logit for each class and cell. The second holds the logarithms of the
    distances, in cells, from each cell's centre to the four sides of its box.

    The output has `count` rows of (left, top, right, bottom, score, class). Rows without a box are zero.

    Attributes:
        stride: The side of a cell, in pixels of the image.
        count: How many of the highest peaks are taken.
        overlap: A box is dropped if a better one overlaps it by more than this.
        floor: Only peaks that score above this are taken.
        within_class: Whether only a better box of its own class can drop a box.
    """

    arity: ClassVar = range(2, 3)

    stride: int = 8
    count: int = 300
    overlap: float = 0.6
    floor: float = 0.01
    within_class: bool = False

    def shape(self, heat: Shape, distances: Shape) -> Shape:
        """Check the shapes of the two maps and the settings, and return the output's shape, (count, 6).

        `heat` is (classes, height, width), and `distances` has a channel for each side of a box. An output row is
        (left, top, right, bottom, score, class). `stride` is a cell's side in pixels, `count` is the most boxes to
        give, and `floor` is the score that a box must exceed.
        """
        need(len(heat) == 3 and distances == (4, *heat[1:]), f"maps of shapes {heat} and {distances} do not fit")
        need(math.prod(heat) <= MOST_HEAT_MAP_ELEMENTS, f"a map of shape {heat} has too many cells")
        need(self.stride > 0 and 0 < self.count <= MOST_BOXES and 0 < self.floor < 1, "its settings are out of range")
        return (self.count, 6)

    def record(self, tape: Tape, y: Value, *inputs: Value) -> Backward:
        """Raise a ShapeError, because the training engine cannot decode boxes. Only the inference runtime can.

        Other ops record their training kernels here. A detector is trained on this op's inputs instead: its maps of
        class scores and of distances to the sides of boxes.
        """
        raise ShapeError("finished boxes have no gradient; a detector trains on its maps")
