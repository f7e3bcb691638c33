"""Ops do not run: they record kernel calls on buffers that have a size but, as yet, no address."""

import functools
import math
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from tipe.graph import Shape
from tipe.support.chunks import ceil_div
from tipe.support.native import Clock

PIECES = 64  # items for work whose cutting decides the order of a sum, and so must not follow the threads
TRIED_CUTS = 48  # of each axis, when a block is chosen
USUAL_CACHE = 2**20  # bytes of L2: where the system does not say, and for the block sizes that decide a result's bits


@dataclass(eq=False)
class Buffer:
    """A place in the arena. It may lie `over` another, if the call that writes it is the last to use that one."""

    floats: int
    over: "Buffer | None" = None


@dataclass(eq=False)
class Value:
    """An activation, in lanes."""

    shape: Shape
    data: Buffer
    learns: bool = False  # whether anything below it needs its gradient
    gradients: list[Buffer] = field(default_factory=list)  # one from each reader
    # What the op that makes it must do last, if it `absorbs` that: add a residual, and apply (function, p, q).
    residual: "Value | None" = None
    function: tuple[str, float, float] | None = None

    @property
    def relu(self) -> bool:
        """Whether a ReLU is all of that."""
        return self.function is not None and self.function[0] == "Relu" and not self.residual

    @property
    def epilogue(self) -> dict[str, Any]:
        """As a kernel's arguments."""
        return {"residual": self.residual and self.residual.data, "function": self.function}

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(eq=False)
class Weight:
    """A stored tensor, as plain floats. `gradient` is None unless it learns."""

    shape: Shape
    data: Buffer | np.ndarray
    gradient: np.ndarray | None = None
    written: bool = False  # whether a reader has put its part in `gradient`

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def learns(self) -> bool:
        return self.gradient is not None


class Channels(NamedTuple):
    """Says of a kernel that it keeps channels apart, and that its items go as [anything][channel][`items`]."""

    count: int  # type: ignore[assignment]
    items: int
    floats: int  # in one channel of a picture


@dataclass
class Call:
    """A kernel's class and arguments, and the (layer, pass) that it belongs to."""

    kernel: type
    arguments: dict[str, Any]
    label: tuple[str, str]
    channels: Channels | None = None

    def __post_init__(self) -> None:
        """Making the kernel checks its arguments' names, types and sizes, while the op is still on the stack."""
        self.kernel(**self.arguments)


class Tape:
    """The calls for one batch size. What `threads` and `cache` decide must never change a result's bits."""

    def __init__(
        self, kernels: ModuleType, samples: int, threads: int, training: bool, cache: int = USUAL_CACHE
    ) -> None:
        self.kernels = kernels
        self.lanes: int = kernels.lanes
        self.samples = samples
        self.bundles = ceil_div(samples, self.lanes)  # a bundle is the samples that share a vector, one in each lane
        self.threads, self.cache = threads, cache  # the bytes of a core's L2
        self.training = training
        self.may_pair = False  # whether products may round their operands to pairs of bfloat16
        self.clock = Clock()
        self.stream = 0  # tells one node's random numbers from another's
        self.label = ("", "")
        self.calls: list[Call] = []
        self.setup: list[Call] = []  # what depends on fixed weights alone
        self.update: list[Call] = []  # when training: what takes effect only if the step is accepted
        self._unsummed: list[tuple[Weight, Buffer, int]] = []

    def checked(self, kernel: str, **arguments: Any) -> Call:
        return Call(getattr(self.kernels, kernel), arguments, self.label)

    def call(self, kernel: str, by: Channels | None = None, /, **arguments: Any) -> None:
        self.calls.append(Call(getattr(self.kernels, kernel), arguments, self.label, by))

    def by_plane(self, shape: Shape) -> Channels | None:
        """For a kernel that keeps the channels of such pictures apart, and whose items are their planes."""
        return Channels(shape[0], 1, self.bundles * self.lanes * shape[1] * shape[2]) if len(shape) == 3 else None

    def by_pixel(self, shape: Shape) -> Channels | None:
        """Likewise, if its items are their elements."""
        return (planes := self.by_plane(shape)) and planes._replace(items=shape[1] * shape[2])

    def call_on_weights(self, kernel: str, learns: bool, **arguments: Any) -> None:
        """A call that reads only weights. Unless one of them `learns`, it is needed once for any number of batches."""
        (self.calls if learns else self.setup).append(self.checked(kernel, **arguments))

    def call_on_update(self, kernel: str, **arguments: Any) -> None:
        self.update.append(self.checked(kernel, **arguments))

    def buffer(self, size: int, over: Buffer | None = None) -> Buffer:
        """Room for `size` elements of every sample."""
        return Buffer(self.bundles * size * self.lanes, over)

    def gradient(self, x: Value, over: Buffer | None = None) -> Buffer | None:
        """Where to write this reader's part of the gradient of `x`, if that is needed."""
        if not x.learns:
            return None
        x.gradients.append(self.buffer(x.size, over))
        return x.gradients[-1]

    def weight_gradient(self, weight: Weight | None, shares: int = 1) -> Buffer | np.ndarray | None:
        """Where to write `shares` parts of a weight's gradient, if that is needed. `add_shares` adds them up."""
        if weight is None or not weight.learns:
            return None
        if shares == 1 and not weight.written:
            weight.written = True
            return weight.gradient
        parts = Buffer(shares * weight.size)
        self._unsummed.append((weight, parts, shares))
        return parts

    def add_shares(self) -> None:
        for weight, parts, shares in self._unsummed:
            self.call(
                "AddShares", parts=parts, total=weight.gradient, shares=shares, size=weight.size, add=weight.written
            )
            weight.written = True
        self._unsummed.clear()


def block_size(count: int, parts: int, unit: int = 1) -> int:
    """The multiple of `unit` that cuts `count` into at most `parts` even blocks."""
    return ceil_div(ceil_div(count, unit), max(1, parts)) * unit


class Axis(NamedTuple):
    """Of work that is cut into blocks."""

    size: int
    unit: int  # that a block's side is best a multiple of
    most: int  # in a block, for the cache's sake
    extra: float  # what each block costs besides, in steps along this axis


class Cuts(NamedTuple):
    """Some ways to cut an axis, as arrays."""

    sides: np.ndarray
    counts: np.ndarray  # of blocks
    each: np.ndarray  # the cost of one, in steps along the axis
    total: np.ndarray  # and of all

    @classmethod
    def of(cls, axis: Axis) -> "Cuts":
        units = ceil_div(axis.size, axis.unit)
        parts = np.geomspace(min(units, ceil_div(axis.size, axis.most)), units, TRIED_CUTS).round()
        sides = np.minimum(np.ceil(units / parts) * axis.unit, axis.size)
        counts = np.ceil(axis.size / sides)
        return cls(sides, counts, sides + axis.extra, axis.size + axis.extra * counts)


@functools.lru_cache(1024)
def best_block(down: Axis, across: Axis, copies: int, threads: int) -> tuple[int, int]:
    """The height and width that get so many `copies` of the work done soonest.

    Large blocks repeat less work, and small ones keep the threads busy to the end. The time is that of the rounds in
    which the threads take the blocks, and of one block more, for which they may wait on a slow core.
    """
    rows, columns = Cuts.of(down), Cuts.of(across)
    count = np.outer(rows.counts, columns.counts)
    times = np.ceil(copies * count / threads) * np.outer(rows.total, columns.total) / count
    if threads > 1:
        times += np.outer(rows.each, columns.each)
    i, j = np.unravel_index(times.argmin(), times.shape)
    return int(rows.sides[i]), int(columns.sides[j])
