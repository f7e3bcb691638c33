"""The op that turns a detector's maps into finished boxes. Only the inference runtime has a kernel for it."""

from typing import ClassVar

from tipe.errors import ShapeError
from tipe.graph import Shape
from tipe.ops.base import Backward, Op, need
from tipe.ops.tape import Tape, Value

MOST_BOXES = 4096  # suppression compares every pair
FARTHEST = 8.0  # the greatest logarithm of a distance


class Boxes(Op):
    """Inputs: a logit for each class and cell; and the logarithms of the cells from each one's middle to four sides.

    It gives the `count` best peaks above `floor` as rows of left, top, right, bottom, score and class. One is dropped
    if a better one overlaps it by more than `overlap`, so that no object counts in two classes. Zeros fill the rest.
    """

    arity: ClassVar = range(2, 3)

    stride: int = 8
    count: int = 300
    overlap: float = 0.6
    floor: float = 0.01

    def shape(self, heat: Shape, distances: Shape) -> Shape:
        need(len(heat) == 3 and distances == (4, *heat[1:]), f"maps of shapes {heat} and {distances} do not fit")
        need(heat[0] * heat[1] * heat[2] <= 2**24, f"a map of shape {heat} has too many cells")
        need(self.stride > 0 and 0 < self.count <= MOST_BOXES and 0 < self.floor < 1, "its settings are out of range")
        return (self.count, 6)

    def record(self, tape: Tape, y: Value, *inputs: Value) -> Backward:
        raise ShapeError("finished boxes have no gradient; a detector learns from its maps")
