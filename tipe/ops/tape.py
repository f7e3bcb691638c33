"""The tape on which ops record their kernel calls, and the choice of the blocks that a kernel's work is cut into.

Ops do not run. They record calls on buffers that have a size but no address. `tipe.engine` then places the buffers
in one block of memory, the arena, and runs the calls for every batch.

Terms that all of `tipe.ops` uses:
    lane: One element of a SIMD vector. Each lane holds a different sample.
    bundle: The samples that share a vector. An activation is stored as [bundle][channel][row][column][lane].
    plane: The pixels of one channel in one bundle.
    item: A piece of a kernel's work that one thread does.
    share: One of the partial sums that a weight's gradient is cut into. Shares depend on the shapes alone and are
        added in order, so the result is the same on any number of threads.
    epilogue: A residual and an activation that a kernel applies to its result before it stores that.
    dx, dy, dw: The gradients of the loss with respect to an op's input x, its output y, and its weight w.
"""

import functools
import math
from dataclasses import dataclass, field
from types import ModuleType
from typing import NamedTuple

import numpy as np

from tipe.graph import Shape
from tipe.support.chunks import ceil_div
from tipe.support.native import Clock

# How many items to aim for where the cutting decides the order of a sum, and so must not depend on the thread count.
PIECES = 64
# The bytes of L2 cache to assume where the system does not say, and for block sizes that affect a result's bits.
USUAL_CACHE = 2**20
BLOCK_SIZES_TRIED = 48  # along each axis, by `best_block`


@dataclass(eq=False)
class Buffer:
    """A piece of working memory that has a size but no address yet.

    Attributes:
        floats: Its size, in float32 values.
        over: A buffer whose memory this one may take over, if the call that writes this one is the last to use that.
    """

    floats: int
    over: "Buffer | None" = None


@dataclass(eq=False)
class Value:
    """An activation: a tensor that flows between ops, with one sample in each lane.

    Attributes:
        shape: The shape of one sample.
        data: The buffer that holds the whole batch.
        learns: Whether its gradient is needed, like PyTorch's `requires_grad`.
        gradients: A contribution to its gradient from each op that reads it. The engine adds them up.
        residual: A tensor that the op which writes this value must add to its result. See `Op.absorbs`.
        function: An activation that the op must apply after that, as (name, p, q). See `Activation.function`.
    """

    shape: Shape
    data: Buffer
    learns: bool = False
    gradients: list[Buffer] = field(default_factory=list)
    residual: "Value | None" = None
    function: tuple[str, float, float] | None = None

    @property
    def relu(self) -> bool:
        """Return whether the op that writes this value also applies a ReLU, without first adding a skip connection."""
        # `function` is the fused activation, as (name, parameter, parameter), or None.
        return self.function is not None and self.function[0] == "Relu" and not self.residual

    @property
    def epilogue(self) -> dict[str, object]:
        """Return the fused residual and activation as a kernel's keyword arguments. Either may be None.

        With them, the kernel that writes this value stores `function(result + residual)`, which saves passes over it.
        """
        return {"residual": self.residual.data if self.residual else None, "function": self.function}

    @property
    def size(self) -> int:
        """Return the number of elements in one sample."""
        return math.prod(self.shape)


@dataclass(eq=False)
class Weight:
    """A stored tensor, such as a weight, a bias or a running statistic. It is plain floats, without lanes.

    Attributes:
        shape: The tensor's shape.
        data: The tensor's values, or a buffer if they are computed from other weights.
        gradient: Where its gradient goes, or None if it is not being trained.
        gradient_is_written: Whether a recorded call already writes `gradient`, so that later ones must add to it.
    """

    shape: Shape
    data: Buffer | np.ndarray
    gradient: Buffer | np.ndarray | None = None
    gradient_is_written: bool = False

    @property
    def size(self) -> int:
        """Return the number of elements."""
        return math.prod(self.shape)

    @property
    def learns(self) -> bool:
        """Return whether training updates this tensor, which it does if the tensor was given a gradient array."""
        return self.gradient is not None


class Channels(NamedTuple):
    """A note that a kernel call treats each channel independently, and how its items divide among the channels.

    With it, `tipe.engine.chains` can run neighbouring calls a few channels at a time, while those are in the cache.

    Attributes:
        count: The number of channels.
        items: The consecutive items that belong to one channel. Items are ordered as [anything][channel][items].
        floats: The size of one channel over the whole batch.
    """

    count: int  # type: ignore[assignment]
    items: int
    floats: int


@dataclass
class Call:
    """A recorded call of a kernel.

    Attributes:
        kernel: The kernel's class.
        arguments: The keyword arguments that it will be constructed with.
        label: The layer's name, and "forward" or "backward".
        channels: How the work divides by channel, if the channels are independent.
    """

    kernel: type
    arguments: dict[str, object]
    label: tuple[str, str]
    channels: Channels | None = None

    def __post_init__(self) -> None:
        """Construct the kernel once to check its arguments' names, types and sizes, so a traceback shows the op."""
        self.kernel(**self.arguments)


class Tape:
    """The kernel calls that run a network on batches of one size.

    An op may use `threads` and `cache` to cut up its work, but only in ways that never change a result's bits.

    Args:
        kernels: The compiled module of kernels for this CPU's instruction set.
        samples: The batch size.
        threads: The number of threads that will run the calls.
        training: Whether the calls are for a training step.
        cache: The bytes of one core's L2 cache.
    """

    def __init__(
        self, kernels: ModuleType, samples: int, threads: int, training: bool, cache: int = USUAL_CACHE
    ) -> None:
        """Start an empty list of kernel calls for batches of `samples`. The calls are recorded now and run later."""
        self.kernels = kernels
        self.lanes: int = kernels.lanes  # the floats in a SIMD vector, each of which holds a different sample
        self.samples = samples
        self.bundles = ceil_div(samples, self.lanes)  # the groups of samples that share a vector
        self.threads = threads
        self.cache = cache  # the bytes of one core's L2 cache
        self.training = training
        self.narrow_formats: tuple[str, ...] = ()  # that products may round their operands to, fastest first
        self.clock = Clock()  # the seed and the step, from which kernels derive random numbers
        self.stream = 0  # the number of the node being recorded, which gives it random numbers of its own
        self.label = ("", "")  # the layer and the pass being recorded
        self.calls: list[Call] = []  # run for every batch
        self.setup: list[Call] = []  # depend only on fixed weights, so need not run for every batch
        self.update: list[Call] = []  # run only after a training step that did not diverge
        # The arrays that receive the batch's means and variances, as (the BatchNorm's name, array).
        self.batch_statistics: list[tuple[str, np.ndarray]] = []
        # For `add_shares` to add up: (a weight, a buffer of partial sums of its gradient, the number of those sums).
        self._pending_shares: list[tuple[Weight, Buffer, int]] = []

    def checked(self, kernel: str, **arguments: object) -> Call:
        """Return a call of the named `kernel`, with its arguments checked, without recording it.

        `Call` does the checking. `self.label` notes which layer and which pass the call belongs to.
        """
        return Call(getattr(self.kernels, kernel), arguments, self.label)

    def call(self, kernel: str, by_channel: Channels | None = None, /, **arguments: object) -> None:
        """Record a call of the named `kernel` that runs for every batch.

        If the kernel treats each channel independently, pass the result of `by_plane` or `by_pixel` as `by_channel`.
        The engine can then run neighbouring calls a few channels at a time, while those are in the cache.
        `arguments` go to the kernel's constructor. `self.label` notes which layer and pass the call belongs to.
        """
        self.calls.append(Call(getattr(self.kernels, kernel), arguments, self.label, by_channel))

    def by_plane(self, shape: Shape) -> Channels | None:
        """Describe a kernel that has one item for each plane of a CHW `shape`. Return None if the shape is not CHW.

        An item is a piece of work for one thread. A plane is one channel of a bundle, the samples that share a SIMD
        vector. Given the result, the engine can run the kernel a few channels at a time, while those are in the cache.
        `floats` is the size of one channel over the whole batch.
        """
        if len(shape) != 3:
            return None
        channels, height, width = shape
        return Channels(count=channels, items=1, floats=self.bundles * self.lanes * height * width)

    def by_pixel(self, shape: Shape) -> Channels | None:
        """Return how a kernel's work divides among the channels of a CHW `shape`, or None if the shape is not CHW.

        The kernel has one item, or piece of work for a thread, for each pixel of each channel. `by_plane` gives the
        same description with one item for each channel. Passing the result to `call` lets the engine run the kernel a
        few channels at a time, while those are in the cache.
        """
        channels = self.by_plane(shape)
        if channels is None:
            return None
        return channels._replace(items=shape[1] * shape[2])

    def call_on_weights(self, kernel: str, every_batch: bool, **arguments: object) -> None:
        """Record a call that reads only weights.

        Pass `every_batch` if those weights may change between batches. Otherwise it is a setup call, which runs once
        for any number of batches.
        """
        calls = self.calls if every_batch else self.setup
        calls.append(self.checked(kernel, **arguments))

    def call_on_update(self, kernel: str, **arguments: object) -> None:
        """Record a call that runs only once a training step is accepted, so that a diverged step changes nothing."""
        self.update.append(self.checked(kernel, **arguments))

    def buffer(self, size: int, over: Buffer | None = None) -> Buffer:
        """Return a new buffer with `size` elements for each sample. It may take `over` another buffer's memory.

        The batch is rounded up to whole bundles, each of `lanes` samples that share a SIMD vector. The buffer has no
        address yet, and gets the memory of `over` only if the call that writes it is the last to use `over`.
        """
        return Buffer(self.bundles * size * self.lanes, over)

    def gradient(self, x: Value, over: Buffer | None = None) -> Buffer | None:
        """Return a new buffer for the calling op's contribution to the gradient of `x`, or None if `x` needs none.

        The buffer is added to `x.gradients`, which the engine later sums, so the op must write it. It may reuse the
        memory of the buffer `over`, if nothing reads that afterwards.
        """
        if not x.learns:  # like PyTorch's `requires_grad`
            return None
        contribution = self.buffer(x.size, over)
        x.gradients.append(contribution)
        return contribution

    def weight_gradient(self, weight: Weight | None, shares: int = 1) -> Buffer | np.ndarray | None:
        """Return where a kernel is to write a weight's gradient, as `shares` partial sums of the weight's size each.

        A single share goes straight into `weight.gradient`, unless another op has written there. Otherwise the result
        is a temporary buffer, which `add_shares` adds up later. It is None if the weight is not being trained.

        Each share covers part of the batch, so that threads can work on one weight without writing to the same place.
        """
        if weight is None or not weight.learns:
            return None
        if shares == 1 and not weight.gradient_is_written:
            weight.gradient_is_written = True
            return weight.gradient
        partial_sums = Buffer(shares * weight.size)
        self._pending_shares.append((weight, partial_sums, shares))
        return partial_sums

    def add_shares(self) -> None:
        """Record the calls that add the partial sums handed out by `weight_gradient` into their weights' gradients."""
        for weight, partial_sums, shares in self._pending_shares:
            self.call(
                "AddShares",
                parts=partial_sums,
                total=weight.gradient,
                shares=shares,
                size=weight.size,
                add=weight.gradient_is_written,  # add to an earlier contribution, or else overwrite
            )
            weight.gradient_is_written = True
        self._pending_shares.clear()


def block_size(count: int, blocks: int, unit: int = 1) -> int:
    """Return the smallest multiple of `unit` that cuts `count` elements into at most that many `blocks`."""
    units = ceil_div(count, unit)
    return ceil_div(units, max(1, blocks)) * unit


class WorkAxis(NamedTuple):
    """One axis of a matrix of work that is to be cut into blocks.

    Attributes:
        size: The length of the axis.
        unit: The number that a block's side should be a multiple of.
        largest_side: The longest side with which a block still fits the cache.
        overhead: The fixed cost of a block, expressed as so many more steps along this axis.
    """

    size: int
    unit: int
    largest_side: int
    overhead: float


class CandidateCuts(NamedTuple):
    """Some ways to cut one axis into blocks. Each array has an entry for each way, and costs are steps along the axis.

    Attributes:
        sides: The side of a block.
        counts: The number of blocks.
        block_costs: The cost of one block.
        total_costs: The cost of all the blocks.
    """

    sides: np.ndarray
    counts: np.ndarray
    block_costs: np.ndarray
    total_costs: np.ndarray

    @classmethod
    def of(cls, axis: WorkAxis) -> "CandidateCuts":
        """Return cuts that range geometrically from the largest blocks that fit the cache to blocks of one unit.

        `axis` is one side of a matrix of work. A block's side is a multiple of `axis.unit`, and `axis.largest_side` is
        the longest that fits the cache. A block costs its side plus a fixed `axis.overhead`. Each array of the result
        has an entry for each candidate.
        """
        units = ceil_div(axis.size, axis.unit)
        fewest_blocks = min(units, ceil_div(axis.size, axis.largest_side))
        wanted_counts = np.geomspace(fewest_blocks, units, BLOCK_SIZES_TRIED).round()
        sides = np.minimum(np.ceil(units / wanted_counts) * axis.unit, axis.size)
        counts = np.ceil(axis.size / sides)
        return cls(sides, counts, block_costs=sides + axis.overhead, total_costs=axis.size + axis.overhead * counts)


@functools.lru_cache(1024)
def best_block(down: WorkAxis, across: WorkAxis, copies: int, threads: int) -> tuple[int, int]:
    """Return the height and width of the blocks with which the `threads` finish `copies` matrices of work soonest.

    Large blocks have less overhead, and small ones keep the threads busy to the end. The estimated time is that of the
    rounds in which the threads take the blocks, plus that of one more block, for which they may wait on a slow core.

    `down` and `across` give the size of a matrix along each axis, and the limits and fixed cost of a block there.
    """
    rows = CandidateCuts.of(down)
    columns = CandidateCuts.of(across)
    # These tables have an entry for each pair of a block height and a block width.
    blocks = np.outer(rows.counts, columns.counts)
    rounds = np.ceil(copies * blocks / threads)
    times = rounds * np.outer(rows.total_costs, columns.total_costs) / blocks
    if threads > 1:
        times += np.outer(rows.block_costs, columns.block_costs)
    best_row, best_column = np.unravel_index(times.argmin(), times.shape)
    return int(rows.sides[best_row]), int(columns.sides[best_column])
