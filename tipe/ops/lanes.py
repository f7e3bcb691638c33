"""Ops that cut a few large images into parts, so that they fill all the SIMD lanes, and that join them again.

Normally each lane of a vector holds one whole image. With fewer images than lanes, each image is cut into a grid of
equal parts, and each lane holds one part. Part (row, column) of a sample lies in lane
`(sample * grid_rows + row) * grid_columns + column`.

`tipe.engine.cutting` adds these ops to a plan. No graph holds them, so they are declared abstract.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tipe.graph import Shape
from tipe.ops.base import Backward, Op, Pair
from tipe.ops.tape import Buffer, Tape, Value

NO_LANE = -1  # in place of a source lane: nothing is copied


class LaneMove(NamedTuple):
    """A copy of some pixels that rearranges the lanes of all of them in the same way.

    Lane i of the output's pixel `target_pixels[k]` gets lane `source_lanes[i]` of the input's pixel `source_pixels[k]`.
    It gets nothing where that is `NO_LANE`. Pixels are flat indices within one channel.
    """

    source_pixels: np.ndarray
    target_pixels: np.ndarray
    source_lanes: np.ndarray

    def inverse(self, live_lanes: int) -> "LaneMove":
        """Return the move that copies the first `live_lanes` lanes back to where they came from, as gradients go.

        A move copies pixels and reorders their SIMD lanes: output lane i gets input lane `source_lanes[i]`, or nothing
        if that is `NO_LANE`. Lanes from `live_lanes` on are idle, so they send nothing back.
        """
        filled_lanes = np.flatnonzero(self.source_lanes[:live_lanes] != NO_LANE)
        inverse_lanes = np.full_like(self.source_lanes, NO_LANE)
        inverse_lanes[self.source_lanes[filled_lanes]] = filled_lanes
        return LaneMove(self.target_pixels, self.source_pixels, inverse_lanes)


def pixel_indices(shape: Shape, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the flat index of each pixel in both `rows` and `columns`, within one channel of a CHW `shape`."""
    width = shape[2]
    return np.add.outer(rows * width, columns).ravel()


def record_shuffle(tape: Tape, x: Value, y: Value, moves: Iterable[LaneMove], fill: float) -> None:
    """Record one kernel call that makes all the `moves` from `x` to `y`, in every channel.

    A pixel is a SIMD vector. A move is (source pixels, target pixels, the source lane of each target lane), with
    pixels as flat indices within a channel. A lane that several moves write gets their sum, and one that no move
    writes gets `fill`.
    """
    source_pixels, target_pixels, lane_patterns = zip(*moves, strict=True)
    targets = np.concatenate(target_pixels)
    move_numbers = np.repeat(np.arange(len(lane_patterns)), [len(pixels) for pixels in target_pixels])
    # The kernel takes the copies sorted by their target pixel, with a table of where each pixel's copies start.
    by_target = np.argsort(targets, kind="stable")
    starts = np.cumsum(np.bincount(targets + 1, minlength=math.prod(y.shape[1:]) + 1))
    tape.call(
        "Shuffle",
        tape.by_plane(x.shape),  # lets the engine run the call a few channels at a time
        x=x.data,
        y=y.data,
        planes=x.shape[0],
        size=math.prod(x.shape[1:]),
        starts=starts,
        sources=np.concatenate(source_pixels)[by_target],
        kinds=move_numbers[by_target],  # each copy's row of `patterns`
        patterns=np.array(lane_patterns),
        fill=fill,
    )


def live_lane_numbers(tape: Tape) -> np.ndarray:
    """Return each lane's number, except that an idle lane gets that of the last lane in use, which it repeats.

    A lane is one element of a SIMD vector. The batch fits one vector, and uses its first `tape.samples` lanes.
    """
    return np.minimum(np.arange(tape.lanes), tape.samples - 1)


class AcrossLanes(Op, abstract=True):
    """An op in which each lane of each output pixel is a copy of one lane of one input pixel, or a fill value.

    Attributes:
        grid: The number of parts that an image is cut into, down and across.
    """

    grid: Pair

    def moves(self, tape: Tape, x: Shape, y: Shape) -> Iterator[LaneMove]:
        """Yield the copies that make an output of shape `y` from an input of shape `x`. Each subclass defines them.

        A pixel is a SIMD vector, whose lanes hold different images or parts of images. A move copies some pixels, and
        says for each output lane which input lane it takes.
        """
        raise NotImplementedError

    def fill(self) -> float:
        """Return the value of the output's SIMD lanes that nothing is copied to. An op that pads overrides it."""
        return 0

    def part_in_each_lane(self, tape: Tape) -> tuple[np.ndarray, ...]:
        """Return three arrays that give the sample, the grid row and the grid column of the part in each lane.

        To fill the SIMD lanes, each image is cut into a grid of parts, and each lane holds one part. The parts lie in
        the order (sample, row, column), and an idle lane repeats the last one in use. `tape.lanes` serves only as an
        upper bound on the number of samples.
        """
        return np.unravel_index(live_lane_numbers(tape), (tape.lanes, *self.grid))

    def lane_of_part(self, sample: np.ndarray, row: np.ndarray | int, column: np.ndarray | int) -> np.ndarray:
        """Return the lane that holds each sample's part at that `row` and `column` of the grid.

        To fill the SIMD lanes, each image is cut into a grid of parts, and each lane holds one part.
        """
        grid_rows, grid_columns = self.grid
        return (sample * grid_rows + row) * grid_columns + column

    def parts(self, image_shape: Shape, part_shape: Shape) -> Iterator[tuple[int, int, np.ndarray]]:
        """Yield each part's row and column in the grid, and the flat indices of its pixels in the whole image.

        The image is cut into `self.grid` (rows, columns) equal parts. Both shapes are CHW, and the indices are within
        one channel.
        """
        _, height, width = part_shape
        for row, column in np.ndindex(self.grid):
            pixel_rows = row * height + np.arange(height)
            pixel_columns = column * width + np.arange(width)
            yield row, column, pixel_indices(image_shape, pixel_rows, pixel_columns)

    def record(self, tape: Tape, y: Value, x: Value) -> Backward:
        """Record the copies from `x` to `y`, and return the function that records the backward pass.

        The copies move pixels between SIMD lanes, to cut images into a part for each lane, to pad the parts, or to join
        them. The subclass's `moves` says which, and its `fill` is the value where nothing is copied.
        """
        moves = list(self.moves(tape, x.shape, y.shape))
        live_lanes = tape.samples  # the lanes in use; the engine sets this anew for each op, so it is read now
        record_shuffle(tape, x, y, moves, self.fill())

        def backward(dy: Buffer) -> None:
            """Record the copies that take the output's gradient `dy` back to the input's pixels and lanes."""
            dx = tape.gradient(x) or tape.buffer(x.size)  # a scratch buffer, if x needs no gradient
            inverse_moves = [move.inverse(live_lanes) for move in moves]
            record_shuffle(tape, Value(y.shape, dy), Value(x.shape, dx), inverse_moves, fill=0)

        return backward


class Cut(AcrossLanes, abstract=True):
    """An op that cuts whole images, one in each lane, into parts, one in each lane."""

    def moves(self, tape: Tape, x: Shape, y: Shape) -> Iterator[LaneMove]:
        """Yield a move for each place in the grid, from images of shape `x` to the lanes that hold that part.

        The input has a whole image in each SIMD lane. The output has one part of an image, of shape `y`, in each. A
        move is (source pixels, target pixels, the source lane of each target lane), where `NO_LANE` copies nothing.
        """
        samples, grid_rows, grid_columns = self.part_in_each_lane(tape)
        for row, column, image_pixels in self.parts(x, y):
            holds_this_part = (grid_rows == row) & (grid_columns == column)
            source_lanes = np.where(holds_this_part, samples, NO_LANE)
            yield LaneMove(image_pixels, np.arange(len(image_pixels)), source_lanes)


class Join(AcrossLanes, abstract=True):
    """An op that joins parts, one in each lane, into whole images, one in each lane."""

    def moves(self, tape: Tape, x: Shape, y: Shape) -> Iterator[LaneMove]:
        """Yield a move for each place in the grid, from the lanes that hold that part to images of shape `y`.

        The input has one part of an image, of shape `x`, in each SIMD lane. The output has a whole image in each. A
        move is (source pixels, target pixels, the source lane of each target lane).
        """
        samples = live_lane_numbers(tape)
        for row, column, image_pixels in self.parts(y, x):
            source_lanes = self.lane_of_part(samples, row, column)
            yield LaneMove(np.arange(len(image_pixels)), image_pixels, source_lanes)


class Surround(AcrossLanes, abstract=True):
    """An op that pads each part with its neighbours' pixels, so that a sliding window can cross between parts.

    Attributes:
        corner: The padding on top and on the left. The rest follows from the output's shape.
        value: What is padded with at the edges of the whole image, where a part has no neighbour.
    """

    corner: Pair
    value: float

    def fill(self) -> float:
        """Return the value that pads a part of an image on any side where it has no neighbouring part."""
        return self.value

    def moves(self, tape: Tape, x: Shape, y: Shape) -> Iterator[LaneMove]:
        """Yield nine moves into padded parts of shape `y`: one from the part itself, and one from each neighbour.

        To fill the SIMD lanes, each image is cut into a grid of parts, and each lane holds one part. `x` is the CHW
        shape of a part, and `self.corner` is the padding on its top and left. A move copies pixels from the lane that
        holds the neighbour, or copies nothing (`NO_LANE`) at the edge of the whole image.
        """
        samples, grid_rows, grid_columns = self.part_in_each_lane(tape)
        top, left = self.corner
        # For each output row: the part that it comes from (-1 above, 0 this one, 1 below), and its row in that part.
        part_down, source_rows = np.divmod(np.arange(y[1]) - top, x[1])
        part_across, source_columns = np.divmod(np.arange(y[2]) - left, x[2])
        for down, across in itertools.product((-1, 0, 1), repeat=2):
            rows = np.flatnonzero(part_down == down)
            columns = np.flatnonzero(part_across == across)
            neighbour_rows = grid_rows + down
            neighbour_columns = grid_columns + across
            row_exists = (neighbour_rows >= 0) & (neighbour_rows < self.grid[0])
            column_exists = (neighbour_columns >= 0) & (neighbour_columns < self.grid[1])
            neighbour_lanes = self.lane_of_part(samples, neighbour_rows, neighbour_columns)
            yield LaneMove(
                source_pixels=pixel_indices(x, source_rows[rows], source_columns[columns]),
                target_pixels=pixel_indices(y, rows, columns),
                source_lanes=np.where(row_exists & column_exists, neighbour_lanes, NO_LANE),
            )
