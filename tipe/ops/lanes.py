"""Moves between whole pictures, one in each lane, and the parts of a few pictures, which fill the lanes together.

Part (i, j) of sample s lies in lane (s * down + i) * across + j. A plan adds these ops by itself; no graph has them.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tipe.graph import Shape
from tipe.ops.base import Backward, Op, Pair
from tipe.ops.tape import Buffer, Tape, Value


class Move(NamedTuple):
    """Lane i of each of the `targets` gets lane `lanes[i]` of its source pixel, or nothing where that is -1."""

    sources: np.ndarray
    targets: np.ndarray
    lanes: np.ndarray

    def undone(self, live: int) -> "Move":
        """The way back, from the first `live` lanes."""
        back, (own,) = np.full_like(self.lanes, -1), np.nonzero(self.lanes[:live] >= 0)
        back[self.lanes[own]] = own
        return Move(self.targets, self.sources, back)


def pixels(shape: Shape, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return np.add.outer(rows * shape[2], columns).ravel()


def shuffle(tape: Tape, x: Value, y: Value, moves: Iterable[Move], fill: float) -> None:
    sources, targets, patterns = zip(*moves, strict=True)
    places = np.concatenate(targets)
    order = np.argsort(places, kind="stable")
    tape.call(
        "Shuffle",
        tape.by_plane(x.shape),
        x=x.data,
        y=y.data,
        planes=x.shape[0],
        size=math.prod(x.shape[1:]),
        starts=np.cumsum(np.bincount(places + 1, minlength=math.prod(y.shape[1:]) + 1)),
        sources=np.concatenate(sources)[order],
        kinds=np.repeat(np.arange(len(patterns)), list(map(len, targets)))[order],
        patterns=np.array(patterns),
        fill=fill,
    )


class AcrossLanes(Op, abstract=True):
    """Each lane of each pixel of the output is one lane of one pixel of the input, or `fill`."""

    grid: Pair  # the parts, down and across

    def moves(self, tape: Tape, x: Shape, y: Shape) -> Iterator[Move]:
        raise NotImplementedError

    def fill(self) -> float:
        return 0

    def part_of_lane(self, tape: Tape) -> tuple[np.ndarray, ...]:
        """The sample, row and column. Idle lanes repeat the last live one."""
        return np.unravel_index(np.minimum(np.arange(tape.lanes), tape.samples - 1), (tape.lanes, *self.grid))

    def lane_of_part(self, sample: np.ndarray, down: np.ndarray | int, across: np.ndarray | int) -> np.ndarray:
        return (sample * self.grid[0] + down) * self.grid[1] + across

    def parts(self, whole: Shape, part: Shape) -> Iterator[tuple[int, int, np.ndarray]]:
        """Each part's row and column, and its pixels in the whole picture."""
        for i, j in np.ndindex(self.grid):
            yield i, j, pixels(whole, i * part[1] + np.arange(part[1]), j * part[2] + np.arange(part[2]))

    def record(self, tape: Tape, y: Value, x: Value) -> Backward:
        moves, live = list(self.moves(tape, x.shape, y.shape)), tape.samples
        shuffle(tape, x, y, moves, self.fill())

        def backward(dy: Buffer) -> None:
            dx = Value(x.shape, tape.gradient(x) or tape.buffer(x.size))
            shuffle(tape, Value(y.shape, dy), dx, [move.undone(live) for move in moves], 0)

        return backward


class Cut(AcrossLanes, abstract=True):
    """From whole pictures to their parts."""

    def moves(self, tape: Tape, x: Shape, y: Shape) -> Iterator[Move]:
        sample, down, across = self.part_of_lane(tape)
        for i, j, area in self.parts(x, y):
            yield Move(area, np.arange(len(area)), np.where((down == i) & (across == j), sample, -1))


class Join(AcrossLanes, abstract=True):
    """From the parts to whole pictures."""

    def moves(self, tape: Tape, x: Shape, y: Shape) -> Iterator[Move]:
        sample = np.minimum(np.arange(tape.lanes), tape.samples - 1)
        for i, j, area in self.parts(y, x):
            yield Move(np.arange(len(area)), area, self.lane_of_part(sample, i, j))


class Surround(AcrossLanes, abstract=True):
    """Pads each part with its neighbours' pixels, or with `value` at the picture's own edges."""

    corner: Pair  # the padding on top and on the left
    value: float

    def fill(self) -> float:
        return self.value

    def moves(self, tape: Tape, x: Shape, y: Shape) -> Iterator[Move]:
        sample, down, across = self.part_of_lane(tape)
        (below, rows), (beside, columns) = (np.divmod(np.arange(y[1 + i]) - self.corner[i], x[1 + i]) for i in (0, 1))
        for i, j in itertools.product((-1, 0, 1), repeat=2):  # the part itself, and its eight neighbours
            exists = (down + i >= 0) & (down + i < self.grid[0]) & (across + j >= 0) & (across + j < self.grid[1])
            yield Move(
                pixels(x, rows[below == i], columns[beside == j]),
                pixels(y, np.flatnonzero(below == i), np.flatnonzero(beside == j)),
                np.where(exists, self.lane_of_part(sample, down + i, across + j), -1),
            )
