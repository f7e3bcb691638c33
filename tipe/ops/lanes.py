"""Moves between whole pictures, one in each lane, and the parts of a few pictures, which fill the lanes together.

Part (i, j) of sample s lies in lane (s * down + i) * across + j. A plan adds these ops by itself; no graph has them.
"""

import math

import numpy as np

from tipe.graph import Shape
from tipe.ops.base import Backward, Op, Pair
from tipe.ops.tape import Buffer, Tape, Value


class AcrossLanes(Op, abstract=True):
    """Each lane of each pixel of the output is one lane of one pixel of the input, or `fill`."""

    grid: Pair  # the parts, down and across

    def sources(self, tape: Tape, x: Shape, y: Shape) -> tuple[np.ndarray, np.ndarray]:
        """The pixel, or -1, and the lane that it comes from, each as [row][column][lane]."""
        raise NotImplementedError

    def fill(self) -> float:
        return 0

    def part_of_lane(self, tape: Tape) -> tuple[np.ndarray, ...]:
        """The sample, row and column. Idle lanes repeat the last live one."""
        lanes = np.minimum(np.arange(tape.lanes), tape.samples - 1)
        return np.unravel_index(lanes, (tape.lanes, *self.grid))

    def record(self, tape: Tape, y: Value, x: Value) -> Backward:
        pixels, lanes = (
            np.broadcast_to(a, (*y.shape[1:], tape.lanes)).ravel() for a in self.sources(tape, x.shape, y.shape)
        )
        targets, own = np.divmod(np.arange(len(pixels)), tape.lanes)
        there, live = pixels >= 0, (pixels >= 0) & (own < tape.samples)
        shuffle(tape, x, y, pixels[there], lanes[there], targets[there], own[there], self.fill())

        def backward(dy: Buffer) -> None:
            dx = Value(x.shape, tape.gradient(x) or tape.buffer(x.size))
            shuffle(tape, Value(y.shape, dy), dx, targets[live], own[live], pixels[live], lanes[live], 0)

        return backward


def shuffle(tape: Tape, x: Value, y: Value, *moves: np.ndarray | float) -> None:
    """`moves` are (from pixel, from lane, to pixel, to lane), and the fill. Those between two pixels make one term."""
    *places, fill = moves
    pixels, lanes, targets, own = map(np.asarray, places)
    size, target_size = math.prod(x.shape[1:]), math.prod(y.shape[1:])
    pairs, terms = np.unique(targets * size + pixels, return_inverse=True)
    patterns = np.full((len(pairs), tape.lanes), -1, np.int8)
    patterns[terms, own] = lanes
    kinds, numbers = np.unique(patterns.view(f"V{tape.lanes}").ravel(), return_inverse=True)
    tape.call(
        "Shuffle",
        tape.by_plane(x.shape),
        x=x.data,
        y=y.data,
        planes=x.shape[0],
        size=size,
        starts=np.searchsorted(pairs // size, np.arange(target_size + 1)),
        sources=pairs % size,
        kinds=numbers,
        patterns=kinds.view(np.int8).reshape(-1, tape.lanes),
        fill=fill,
    )


class Cut(AcrossLanes, abstract=True):
    """From whole pictures to their parts."""

    def sources(self, tape: Tape, x: Shape, y: Shape) -> tuple[np.ndarray, np.ndarray]:
        (sample, down, across), (rows, columns) = self.part_of_lane(tape), np.indices(y[1:])[..., None]
        return (down * y[1] + rows) * x[2] + across * y[2] + columns, sample


class Join(AcrossLanes, abstract=True):
    """From the parts to whole pictures."""

    def sources(self, tape: Tape, x: Shape, y: Shape) -> tuple[np.ndarray, np.ndarray]:
        (rows, columns), sample = np.indices(y[1:])[..., None], np.minimum(np.arange(tape.lanes), tape.samples - 1)
        (down, rows), (across, columns) = np.divmod(rows, x[1]), np.divmod(columns, x[2])
        return rows * x[2] + columns, (sample * self.grid[0] + down) * self.grid[1] + across


class Surround(AcrossLanes, abstract=True):
    """Pads each part with its neighbours' pixels, or with `value` at the picture's own edges."""

    corner: Pair  # the padding on top and on the left
    value: float

    def fill(self) -> float:
        return self.value

    def sources(self, tape: Tape, x: Shape, y: Shape) -> tuple[np.ndarray, np.ndarray]:
        (sample, down, across), (rows, columns) = self.part_of_lane(tape), np.indices(y[1:])[..., None]
        down, rows = np.divmod(down * x[1] + rows - self.corner[0], x[1])
        across, columns = np.divmod(across * x[2] + columns - self.corner[1], x[2])
        inside = (down >= 0) & (down < self.grid[0]) & (across >= 0) & (across < self.grid[1])
        return np.where(inside, rows * x[2] + columns, -1), (sample * self.grid[0] + down) * self.grid[1] + across
