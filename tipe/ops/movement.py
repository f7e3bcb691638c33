"""Ops that move elements or add them up: reshaping, transposing, slicing, padding, joining, sums and means.

Most need no kernel of their own. NumPy applies the op to an array of indices, to find which element goes where, and
the kernel "Gather" then follows that table.
"""

import math
from typing import ClassVar, Literal, cast

import numpy as np

from tipe.graph import MAX_NODES, Shape
from tipe.ops.base import Backward, Op, need, need_axis, no_backward
from tipe.ops.tape import Buffer, Channels, Tape, Value


def positions(shape: Shape) -> np.ndarray:
    """Return an array of that `shape` in which each element holds its own flat index."""
    return np.arange(math.prod(shape)).reshape(shape)


def replaced(shape: Shape, axis: int, size: int) -> Shape:
    """Return `shape` with the size of one `axis` changed to `size`."""
    return (*shape[:axis], size, *shape[axis + 1 :])


def with_rank(shape: Shape, rank: int) -> Shape:
    """Return `shape` with axes of size 1 put in front until it has `rank` axes, as broadcasting does."""
    return (1,) * (rank - len(shape)) + shape


def record_gather(
    tape: Tape, x: Buffer, y: Buffer | None, sources: np.ndarray, targets: np.ndarray, length: int = 1, **options: float
) -> None:
    """Record a call that sets `y[t]` to the sum of `x[sources[i]]` over every i with `targets[i] == t`.

    `sources` and `targets` are flat indices within one sample, which count stretches of `length` elements. The
    `options` are `scale`, which multiplies each sum, and `fill`, which is the value of an element that is no target.
    """
    assert y is not None  # the type allows None only because callers pass on the result of `tape.gradient`
    floats_per_stretch = length * tape.bundles * tape.lanes  # the batch is rounded up to whole SIMD vectors
    # The kernel takes the sources sorted by their target, with a table of where each target's sources start.
    by_target = np.argsort(targets.ravel(), kind="stable")
    sources_per_target = np.bincount(targets.ravel(), minlength=y.floats // floats_per_stretch)
    tape.call(
        "Gather",
        x=x,
        x_size=x.floats // floats_per_stretch,
        y=y,
        bundles=tape.bundles,
        starts=np.concatenate([[0], np.cumsum(sources_per_target)]),
        sources=sources.ravel()[by_target],
        length=length,
        **options,
    )


def add_broadcast_gradient(tape: Tape, x: Value, gradient: Buffer, broadcast_shape: Shape) -> None:
    """Add a contribution to the gradient of `x`, which an op read after broadcasting it to `broadcast_shape`.

    `gradient` has that larger shape, and is summed over the axes along which `x` was repeated.
    """
    if x.size == math.prod(broadcast_shape):
        x.gradients.append(gradient)  # nothing was repeated; the engine sums this list later
    else:
        record_sum(tape, gradient, tape.gradient(x), broadcast_shape, x.shape)


def record_sum(tape: Tape, x: Buffer, y: Buffer | None, x_shape: Shape, y_shape: Shape, scale: float = 1) -> None:
    """Record `y = scale * sum(x)`, over the axes that `y_shape` lacks or has at size 1.

    If a sum's terms are contiguous, the kernel "SumRuns" takes them as one run of `length` elements. Other sums follow
    a table of indices. Shapes have no batch axis: an element is a SIMD vector of several samples, and the batch has
    `tape.bundles` such groups of samples.
    """
    length = contiguous_sum_length(x_shape, y_shape)
    if length:
        by_channel = channels_of_sum(tape, x_shape, y_shape)
        tape.call("SumRuns", by_channel, x=x, y=y, runs=tape.bundles * math.prod(y_shape), length=length, scale=scale)
    else:
        targets = np.broadcast_to(positions(y_shape), x_shape)
        record_gather(tape, x, y, positions(x_shape), targets, scale=scale)


def contiguous_sum_length(x_shape: Shape, y_shape: Shape) -> int | None:
    """Return how many elements each sum adds up, when a tensor of `x_shape` is summed to `y_shape`.

    Return None unless those elements are contiguous. They are if only trailing axes are summed, as an image's pixels.
    """
    y_shape = with_rank(y_shape, len(x_shape))
    summed_axes = [axis for axis, size in enumerate(x_shape) if y_shape[axis] != size]
    first_summed = min(summed_axes, default=len(x_shape))
    if math.prod(y_shape[first_summed:]) != 1:
        return None
    return math.prod(x_shape[first_summed:])


def channels_of_sum(tape: Tape, x_shape: Shape, y_shape: Shape) -> Channels | None:
    """Return a note that a sum treats each channel by itself, if it sums (C, H, W) to (C, 1, 1); or else None.

    Given that note, the engine can run this kernel call and those before and after it on a few channels at a time,
    while those are in the cache. `tape.by_plane` makes the note for a kernel that takes one channel at a time.
    """
    sums_each_channel = y_shape == (*x_shape[:1], 1, 1)
    return tape.by_plane(x_shape) if sums_each_channel else None


class Reshape(Op):
    """An op that gives each sample the shape `to`, with its elements in the same order."""

    to: tuple[int, ...]

    def shape(self, x: Shape) -> Shape:
        """Check that the number of elements stays the same, and return the new shape."""
        need(math.prod(self.to) == math.prod(x), f"cannot reshape {x} to {self.to}")
        return self.to

    def record(self, tape: Tape, y: Value, x: Value) -> Backward:
        """Make `y` share the buffer of `x`, and return a backward pass that hands the gradient on. No kernel runs."""
        y.data = x.data
        return x.gradients.append  # called with y's gradient, which becomes a contribution to x's


class Detach(Op):
    """An op that passes its input on unchanged, but lets no gradient back."""

    without_gradient: ClassVar = (0,)

    def shape(self, x: Shape) -> Shape:
        """Return the output's shape, which is the input's."""
        return x

    def record(self, tape: Tape, y: Value, x: Value) -> Backward:
        """Make `y` share the buffer of `x`. No kernel runs."""
        y.data = x.data
        return no_backward


class Rearrange(Op, abstract=True):
    """An op in which each element of the output is a copy of one element of the input, or a fill value."""

    def arrange(self, index: np.ndarray) -> np.ndarray:
        """Return the op applied to `index`, an array of the input's shape that numbers its elements.

        The result thus says where each output element comes from. It has -1 where the fill value goes.
        """
        raise NotImplementedError

    def fill(self) -> float:
        """Return the value of the output elements that are not copied from the input."""
        return 0

    def last_moved_axis(self) -> int:
        """Return the last axis along which the op moves anything. What follows it is copied in whole stretches."""
        raise NotImplementedError

    def record(self, tape: Tape, y: Value, x: Value) -> Backward:
        """Record the copies from `x` to `y`, and return the function that records the backward pass."""
        moved_axes = x.shape[: self.last_moved_axis() + 1]
        length = x.size // math.prod(moved_axes)
        stretches = positions(moved_axes + (1,) * (len(x.shape) - len(moved_axes)))
        # The subclass's `arrange` applies the op to an array of flat indices. It gives -1 where the fill value goes.
        source_of_each_output = self.arrange(stretches).ravel()
        y_indices = np.flatnonzero(source_of_each_output >= 0)
        x_indices = source_of_each_output[y_indices]
        record_gather(tape, x.data, y.data, x_indices, y_indices, length, fill=self.fill())

        def backward(dy: Buffer) -> None:
            """Record the gradient of each input element, which is the sum of `dy` over its copies."""
            record_gather(tape, dy, tape.gradient(x), y_indices, x_indices, length)

        return backward


class Transpose(Rearrange):
    """An op that permutes the axes: axis i of the output is axis `order[i]` of the input."""

    order: tuple[int, ...]

    def shape(self, x: Shape) -> Shape:
        """Check that `order` names each axis once, and return the permuted shape."""
        need(sorted(self.order) == list(range(len(x))), f"{self.order} is not an order of the axes of {x}")
        return tuple(x[axis] for axis in self.order)

    def arrange(self, index: np.ndarray) -> np.ndarray:
        """Return the input's element numbers, `index`, with the axes permuted.

        `index` has the input's shape, so the result says which input element each output element is a copy of.
        """
        return index.transpose(self.order)

    def last_moved_axis(self) -> int:
        """Return the last axis that does not stay in its place."""
        return max((axis for axis, source in enumerate(self.order) if axis != source), default=0)


class Slice(Rearrange):
    """An op that takes `count` elements along an `axis`, from `start` and `step` apart. The step may be negative."""

    axis: int
    start: int
    count: int
    step: int = 1

    def shape(self, x: Shape) -> Shape:
        """Check that the slice is not empty and lies within the input, and return the output's shape.

        The slice takes `count` elements along `axis`, from `start` and `step` apart. The step may be negative.
        """
        need_axis(self.axis, x)
        last = self.start + (self.count - 1) * self.step
        lies_inside = 0 <= self.start < x[self.axis] and 0 <= last < x[self.axis]
        need(self.step != 0 and self.count > 0 and lies_inside, f"the slice misses {x}")
        return replaced(x, self.axis, self.count)

    def arrange(self, index: np.ndarray) -> np.ndarray:
        """Return the slice of the input's element numbers, `index`.

        `index` has the input's shape, so the result says which input element each output element is a copy of.
        """
        return index.take(self.start + np.arange(self.count) * self.step, self.axis)

    def last_moved_axis(self) -> int:
        """Return the axis that is sliced."""
        return self.axis


class Take(Rearrange):
    """An op that takes the elements at `indices` along an `axis`, as `np.take` does."""

    axis: int
    indices: tuple[int, ...]

    def shape(self, x: Shape) -> Shape:
        """Check that every index lies within the input, and return the output's shape."""
        need_axis(self.axis, x)
        need(all(0 <= i < x[self.axis] for i in self.indices), f"an index lies outside {x}")
        return replaced(x, self.axis, len(self.indices))

    def arrange(self, index: np.ndarray) -> np.ndarray:
        """Return the chosen ones of the input's element numbers, `index`.

        `index` has the input's shape, so the result says which input element each output element is a copy of.
        """
        return index.take(self.indices, self.axis)

    def last_moved_axis(self) -> int:
        """Return the axis along which the elements are chosen."""
        return self.axis


class Pad(Rearrange):
    """An op that adds `before[axis]` and `after[axis]` elements at the two ends of each axis.

    `mode` is "constant" (which pads with `value`), "reflect" or "edge", as in `np.pad`.
    """

    before: tuple[int, ...]
    after: tuple[int, ...]
    mode: str = "constant"
    value: float = 0.0

    def shape(self, x: Shape) -> Shape:
        """Check the mode and the amounts of padding, and return the padded shape."""
        need(self.mode in ("constant", "reflect", "edge"), f"mode must be constant, reflect or edge, not {self.mode!r}")
        need(len(self.before) == len(self.after) == len(x), f"expected padding for each axis of {x}")
        need(min(self.before + self.after, default=-1) >= 0, "padding must not be negative")
        axes = list(zip(x, self.before, self.after, strict=True))
        if self.mode == "reflect":
            need(all(size > max(before, after) for size, before, after in axes), f"cannot reflect so much of {x}")
        return tuple(before + size + after for size, before, after in axes)

    def arrange(self, index: np.ndarray) -> np.ndarray:
        """Return the input's element numbers, `index`, padded. Constant padding is marked by -1.

        `index` has the input's shape, so the result says which input element each output element is a copy of.
        """
        widths = list(zip(self.before, self.after, strict=True))
        mode = cast(Literal["constant", "reflect", "edge"], self.mode)
        # NumPy's constant padding is 0, which the shift by one turns into -1.
        return np.pad(index + 1, widths, mode) - 1

    def fill(self) -> float:
        """Return the value of constant padding."""
        return self.value

    def last_moved_axis(self) -> int:
        """Return the last axis that is padded."""
        return max((axis for axis in range(len(self.before)) if self.before[axis] or self.after[axis]), default=0)


class Upsample(Rearrange):
    """An op that repeats each element `factors[axis]` times along each axis: nearest-neighbour upsampling."""

    factors: tuple[int, ...]

    def shape(self, x: Shape) -> Shape:
        """Check that there is a factor for each axis, and return the enlarged shape."""
        need(len(self.factors) == len(x), f"expected a factor for each axis of {x}")
        return tuple(size * factor for size, factor in zip(x, self.factors, strict=True))

    def arrange(self, index: np.ndarray) -> np.ndarray:
        """Return the input's element numbers, `index`, each repeated along every axis by that axis's factor.

        `index` has the input's shape, so the result says which input element each output element is a copy of.
        """
        for axis, factor in enumerate(self.factors):
            index = index.repeat(factor, axis)
        return index

    def last_moved_axis(self) -> int:
        """Return the last axis along which elements are repeated."""
        return max((axis for axis, factor in enumerate(self.factors) if factor != 1), default=0)


class DepthToSpace(Rearrange):
    """An op that moves each `factor` squared channels of an image into a block of pixels, as PixelShuffle does."""

    factor: int

    def shape(self, x: Shape) -> Shape:
        """Check that the channels divide into such blocks, and return the enlarged shape."""
        fits = len(x) == 3 and self.factor >= 1 and x[0] % self.factor**2 == 0
        need(fits, f"expected images whose channels are a multiple of {self.factor} squared, found {x}")
        return x[0] // self.factor**2, x[1] * self.factor, x[2] * self.factor

    def arrange(self, index: np.ndarray) -> np.ndarray:
        """Return the input's element numbers, `index`, each in the place that it moves to."""
        blocks = index.reshape(-1, self.factor, self.factor, *index.shape[1:])
        return blocks.transpose(0, 3, 1, 4, 2).reshape(self.shape(index.shape))

    def last_moved_axis(self) -> int:
        """Return the axis of the columns."""
        return 2


class Concat(Op):
    """An op that joins any number of inputs along an `axis`."""

    arity: ClassVar = range(1, MAX_NODES)

    axis: int = 0

    def shape(self, *inputs: Shape) -> Shape:
        """Check that the inputs agree on every other axis, and return the joined shape."""
        for x in inputs:
            need_axis(self.axis, x)
        joined_size = sum(x[self.axis] for x in inputs)
        shapes = {replaced(x, self.axis, joined_size) for x in inputs}
        need(len(shapes) == 1, f"the shapes {', '.join(map(str, inputs))} differ on more than the axis that is joined")
        return shapes.pop()

    def record(self, tape: Tape, y: Value, *inputs: Value) -> Backward:
        """Record a copy of each input into `y`, and return the function that records the backward pass."""
        # Each tensor is seen as rows, one for each index of the axes before the joined one. An output row is then the
        # inputs' rows end to end. A layout is (the first element of a row that is copied, the length of a whole row).
        rows = math.prod(y.shape[: self.axis])
        copies = []
        start = 0
        for x in inputs:
            length = x.size // rows
            input_layout = (0, length)
            output_layout = (start, y.size // rows)
            # Shapes have no batch axis. An element is a SIMD vector of several samples, and the batch has
            # `tape.bundles` such groups of samples, one after another, each with its own rows.
            sizes = {"rows": tape.bundles * rows, "length": length}
            tape.call("Copy", x=x.data, x_layout=input_layout, y=y.data, y_layout=output_layout, **sizes)
            copies.append((x, input_layout, output_layout, sizes))
            start += length

        def backward(dy: Buffer) -> None:
            """Record the gradient of each input that needs one, which is a copy of its slice of `dy`."""
            for x, input_layout, output_layout, sizes in copies:
                if x.learns:  # like PyTorch's `requires_grad`
                    tape.call("Copy", x=dy, x_layout=output_layout, y=tape.gradient(x), y_layout=input_layout, **sizes)

        return backward


class Sum(Op):
    """An op that sums over `axes`. They stay in the shape at size 1, as with `keepdims=True`."""

    axes: tuple[int, ...]

    def shape(self, x: Shape) -> Shape:
        """Check that the axes exist and are distinct, and return the shape with each of them at size 1."""
        need(self.axes and len(set(self.axes)) == len(self.axes), f"expected distinct axes, found {self.axes}")
        for axis in self.axes:
            need_axis(axis, x)
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(x))

    def scale(self, terms: int) -> float:
        """Return the factor that multiplies a sum of that many `terms`. `Mean` overrides it."""
        return 1

    def record(self, tape: Tape, y: Value, x: Value) -> Backward:
        """Record `y = scale * sum(x)`, and return the function that records the backward pass.

        The scale is 1 for a sum, and one over the number of terms for a mean. If a sum's terms are contiguous, the
        kernel "SumRuns" takes them as one run of `length` elements. Other sums follow a table of indices. Shapes have
        no batch axis: an element is a SIMD vector of several samples, and the batch has `tape.bundles` such groups of
        samples.
        """
        scale = self.scale(x.size // y.size)
        record_sum(tape, x.data, y.data, x.shape, y.shape, scale)

        def backward(dy: Buffer) -> None:
            """Record the gradient of x, which is `scale * dy` repeated along the summed axes."""
            dx = tape.gradient(x)
            length = contiguous_sum_length(x.shape, y.shape)
            if length:
                by_channel = channels_of_sum(tape, x.shape, y.shape)
                runs = tape.bundles * y.size
                # Going backward, the kernel reads `y` and writes `x`.
                tape.call("SumRuns", by_channel, x=dx, y=dy, is_backward=True, runs=runs, length=length, scale=scale)
            else:
                sources = np.broadcast_to(positions(y.shape), x.shape)
                record_gather(tape, dy, dx, sources, positions(x.shape), scale=scale)

        return backward


class Mean(Sum):
    """An op that averages over `axes`. They stay in the shape at size 1, as with `keepdims=True`."""

    def scale(self, terms: int) -> float:
        """Return the factor that turns a sum of that many `terms` into their mean."""
        return 1 / terms
