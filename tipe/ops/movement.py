"""Ops that move or add up elements. NumPy works out, on indices, which goes where; one kernel does it."""

import itertools
import math
from typing import Any, ClassVar

import numpy as np

from tipe.graph import MAX_NODES, Shape
from tipe.ops.base import Backward, Op, need, need_axis
from tipe.ops.tape import Buffer, Channels, Tape, Value


def positions(shape: Shape) -> np.ndarray:
    """Each element's own index."""
    return np.arange(math.prod(shape)).reshape(shape)


def move(tape: Tape, x: Buffer, y: Buffer | None, sources: np.ndarray, targets: np.ndarray, **options: Any) -> None:
    """Add up x[sources[i]] in y[targets[i]]."""
    assert y is not None
    x_size, y_size = (buffer.floats // (tape.bundles * tape.lanes) for buffer in (x, y))
    counts = np.bincount(targets.ravel(), minlength=y_size)
    tape.call(
        "Gather",
        x=x,
        x_size=x_size,
        y=y,
        bundles=tape.bundles,
        starts=np.concatenate([[0], np.cumsum(counts)]),
        sources=sources.ravel()[np.argsort(targets.ravel(), kind="stable")],
        **options,
    )


def sum_back(tape: Tape, x: Value, slope: Buffer, shape: Shape) -> None:
    """Give `x` its gradient from `slope`, that of `x` broadcast to `shape`."""
    if x.size == math.prod(shape):
        x.gradients.append(slope)
    else:
        reduce(tape, slope, tape.gradient(x), shape, x.shape)


def reduce(tape: Tape, x: Buffer, y: Buffer | None, shape: Shape, kept: Shape, scale: float = 1) -> None:
    """Add up a tensor of `shape` along the axes that `kept` has at size 1, or lacks."""
    if length := run_length(shape, kept):
        runs = tape.bundles * math.prod(kept)
        tape.call("SumRuns", by_channel(tape, shape, kept), x=x, y=y, runs=runs, length=length, scale=scale)
    else:
        move(tape, x, y, positions(shape), np.broadcast_to(positions(kept), shape), scale=scale)


def run_length(shape: Shape, kept: Shape) -> int | None:
    """If only the last axes are added up, as a picture's pixels are: how many elements they have."""
    kept = (1,) * (len(shape) - len(kept)) + kept
    split = next((axis for axis, size in enumerate(shape) if kept[axis] != size), len(shape))
    return math.prod(shape[split:]) if math.prod(kept[split:]) == 1 else None


def by_channel(tape: Tape, shape: Shape, kept: Shape) -> Channels | None:
    return tape.by_plane(shape) if kept == (*shape[:1], 1, 1) else None


def replaced(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


class Reshape(Op):
    to: tuple[int, ...]

    def shape(self, x: Shape) -> Shape:
        need(math.prod(self.to) == math.prod(x), f"cannot reshape {x} to {self.to}")
        return self.to

    def record(self, tape: Tape, y: Value, x: Value) -> Backward:
        y.data = x.data
        return x.gradients.append


class Rearrange(Op, abstract=True):
    """Each element of the output is one of the input, or `fill`."""

    def arrange(self, index: np.ndarray) -> np.ndarray:
        """Do the op to an array of indices, with -1 for `fill`."""
        raise NotImplementedError

    def fill(self) -> float:
        return 0

    def record(self, tape: Tape, y: Value, x: Value) -> Backward:
        index = self.arrange(positions(x.shape)).ravel()
        targets = np.flatnonzero(index >= 0)
        move(tape, x.data, y.data, index[targets], targets, fill=self.fill())
        return lambda dy: move(tape, dy, tape.gradient(x), targets, index[targets])


class Transpose(Rearrange):
    order: tuple[int, ...]

    def shape(self, x: Shape) -> Shape:
        need(sorted(self.order) == list(range(len(x))), f"{self.order} is not an order of the axes of {x}")
        return tuple(x[axis] for axis in self.order)

    def arrange(self, index: np.ndarray) -> np.ndarray:
        return index.transpose(self.order)


class Slice(Rearrange):
    """`count` elements along an axis, `step` apart."""

    axis: int
    start: int
    count: int
    step: int = 1

    def shape(self, x: Shape) -> Shape:
        need_axis(self.axis, x)
        ends = (self.start, self.start + (self.count - 1) * self.step)
        need(self.step and self.count > 0 and min(ends) >= 0 and max(ends) < x[self.axis], f"the slice misses {x}")
        return replaced(x, self.axis, self.count)

    def arrange(self, index: np.ndarray) -> np.ndarray:
        return index.take(self.start + np.arange(self.count) * self.step, self.axis)


class Take(Rearrange):
    """The listed elements along an axis."""

    axis: int
    indices: tuple[int, ...]

    def shape(self, x: Shape) -> Shape:
        need_axis(self.axis, x)
        need(all(0 <= i < x[self.axis] for i in self.indices), f"an index lies outside {x}")
        return replaced(x, self.axis, len(self.indices))

    def arrange(self, index: np.ndarray) -> np.ndarray:
        return index.take(self.indices, self.axis)


class Pad(Rearrange):
    before: tuple[int, ...]
    after: tuple[int, ...]
    mode: str = "constant"
    value: float = 0.0

    def shape(self, x: Shape) -> Shape:
        need(self.mode in ("constant", "reflect", "edge"), f"mode must be constant, reflect or edge, not {self.mode!r}")
        need(len(self.before) == len(self.after) == len(x), f"expected padding for each axis of {x}")
        need(min(self.before + self.after, default=-1) >= 0, "padding must not be negative")
        sides = list(zip(x, self.before, self.after, strict=True))
        need(self.mode != "reflect" or all(n > max(a, b) for n, a, b in sides), f"cannot reflect so much of {x}")
        return tuple(map(sum, sides))

    def arrange(self, index: np.ndarray) -> np.ndarray:
        mode: Any = self.mode
        return np.pad(index + 1, list(zip(self.before, self.after, strict=True)), mode) - 1

    def fill(self) -> float:
        return self.value


class Upsample(Rearrange):
    """Repeat each element `factors[axis]` times along each axis."""

    factors: tuple[int, ...]

    def shape(self, x: Shape) -> Shape:
        need(len(self.factors) == len(x), f"expected a factor for each axis of {x}")
        return tuple(size * factor for size, factor in zip(x, self.factors, strict=True))

    def arrange(self, index: np.ndarray) -> np.ndarray:
        for axis, factor in enumerate(self.factors):
            index = index.repeat(factor, axis)
        return index


class Concat(Op):
    arity: ClassVar = range(1, MAX_NODES)

    axis: int = 0

    def shape(self, *parts: Shape) -> Shape:
        for part in parts:
            need_axis(self.axis, part)
        shapes = {replaced(part, self.axis, sum(part[self.axis] for part in parts)) for part in parts}
        need(len(shapes) == 1, f"the shapes {', '.join(map(str, parts))} differ on more than the axis that is joined")
        return shapes.pop()

    def record(self, tape: Tape, y: Value, *parts: Value) -> Backward:
        before = math.prod(y.shape[: self.axis])
        lengths = [part.size // before for part in parts]
        stretches = [
            (part, (0, length), (start, y.size // before), {"rows": tape.bundles * before, "length": length})
            for part, length, start in zip(parts, lengths, itertools.accumulate(lengths, initial=0), strict=False)
        ]
        for part, own, joined, sizes in stretches:
            tape.call("Copy", x=part.data, x_layout=own, y=y.data, y_layout=joined, **sizes)

        def backward(dy: Buffer) -> None:
            for part, own, joined, sizes in stretches:
                if part.learns:
                    tape.call("Copy", x=dy, x_layout=joined, y=tape.gradient(part), y_layout=own, **sizes)

        return backward


class Sum(Op):
    """The sum over `axes`, which stay, at size 1."""

    axes: tuple[int, ...]

    def shape(self, x: Shape) -> Shape:
        need(self.axes and len(set(self.axes)) == len(self.axes), f"expected distinct axes, found {self.axes}")
        for axis in self.axes:
            need_axis(axis, x)
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(x))

    def scale(self, terms: int) -> float:
        return 1

    def record(self, tape: Tape, y: Value, x: Value) -> Backward:
        scale = self.scale(x.size // y.size)
        reduce(tape, x.data, y.data, x.shape, y.shape, scale)

        def backward(dy: Buffer) -> None:
            dx = tape.gradient(x)
            if length := run_length(x.shape, y.shape):
                sizes = {"runs": tape.bundles * y.size, "length": length, "scale": scale}
                tape.call("SumRuns", by_channel(tape, x.shape, y.shape), x=dx, y=dy, is_backward=True, **sizes)
            else:
                move(tape, dy, dx, np.broadcast_to(positions(y.shape), x.shape), positions(x.shape), scale=scale)

        return backward


class Mean(Sum):
    """The mean over `axes`, which stay, at size 1."""

    def scale(self, terms: int) -> float:
        return 1 / terms
