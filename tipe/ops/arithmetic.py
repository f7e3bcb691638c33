"""Ops that combine two tensors element by element, with NumPy's broadcasting."""

import itertools
import math
from typing import ClassVar

import numpy as np

from tipe.graph import Shape
from tipe.ops.activation import backward_through_relu
from tipe.ops.base import Backward, Op, need
from tipe.ops.movement import add_broadcast_gradient, positions, with_rank
from tipe.ops.tape import Buffer, Tape, Value


def broadcast(a: Shape, b: Shape) -> Shape:
    """Return the shape that `a` and `b` broadcast to, or raise ShapeError if there is none."""
    sizes_from_last_axis = list(itertools.zip_longest(reversed(a), reversed(b), fillvalue=1))
    are_compatible = all(a_size == b_size or 1 in (a_size, b_size) for a_size, b_size in sizes_from_last_axis)
    need(are_compatible, f"the shapes {a} and {b} differ, and do not broadcast")
    return tuple(max(sizes) for sizes in reversed(sizes_from_last_axis))


def row_arguments(output: Shape, a: Shape, b: Shape) -> dict[str, object]:
    """Return the arguments that tell the kernel "Arithmetic" how operands of shapes `a` and `b` broadcast to `output`.

    The kernel goes through the output in rows, each of which spans some trailing axes. The rows are the longest along
    which each operand is either contiguous or a single repeated value.
    """
    a = with_rank(a, len(output))  # puts axes of size 1 in front
    b = with_rank(b, len(output))

    def can_start_rows(axis: int) -> bool:
        """Return whether, from `axis` on, each operand has either the output's sizes or only sizes of 1."""
        return all(operand[axis:] == output[axis:] or max(operand[axis:]) == 1 for operand in (a, b))

    row_axis = next(axis for axis in range(len(output) + 1) if can_start_rows(axis))

    def layout(operand: Shape) -> tuple[np.ndarray, int, int]:
        """Return where each output row starts in the operand, the step along a row (0 or 1), and the operand's size."""
        row_length = math.prod(operand[row_axis:])
        # `positions(shape)` is an array of that shape in which each element holds its own flat index.
        row_numbers = np.broadcast_to(positions(operand[:row_axis]), output[:row_axis]).ravel()
        step = 1 if row_length > 1 else 0
        return row_numbers * row_length, step, math.prod(operand)

    return {"a_layout": layout(a), "b_layout": layout(b), "length": math.prod(output[row_axis:])}


class Arithmetic(Op, abstract=True):
    """An op that combines two tensors element by element. All subclasses share the kernel "Arithmetic"."""

    arity: ClassVar = range(2, 3)

    def absorbs(self, y: Value) -> bool:
        """Return whether the kernel can itself apply the later ops that the engine offers to fuse into the output `y`.

        The engine may offer an activation, the addition of a residual, or both. This kernel can apply only a ReLU, and
        `y.relu` is true if the offer is a ReLU alone.
        """
        return y.relu

    def shape(self, a: Shape, b: Shape) -> Shape:
        """Return the shape that the two operands broadcast to."""
        return broadcast(a, b)

    def record(self, tape: Tape, y: Value, a: Value, b: Value) -> Backward:
        """Record `y = op(a, b)`, and return the function that records the backward pass.

        The op is the subclass that `self.kind` names, such as "Add". With `y.relu`, the kernel also applies a ReLU. An
        operand `learns` if it needs a gradient. `tape.bundles` counts the groups of samples that share a SIMD vector.
        """
        common = {"function": self.kind, "bundles": tape.bundles, **row_arguments(y.shape, a.shape, b.shape)}
        # `by_channel` lets the engine run the call a few channels at a time, which it cannot if an operand is broadcast
        # across the channels. Shapes leave out the batch, so for images both slices hold the channel count. `by_pixel`
        # gives None for an output that is not CHW.
        both_have_all_channels = all(operand.shape[-3:-2] == y.shape[:1] for operand in (a, b))
        by_channel = tape.by_pixel(y.shape) if both_have_all_channels else None
        y.data.over = a.data  # in place, if nothing reads a later
        tape.call("Arithmetic", by_channel, a=a.data, b=b.data, y=y.data, relu=y.relu, **common)

        def record_gradient(operand: Value, dy: Buffer, is_b: bool) -> None:
            """Record the gradient of one operand, from the output's gradient `dy`."""
            derivative_is_one = self.kind == "Add" or (self.kind == "Sub" and not is_b)
            if derivative_is_one:
                gradient = dy
            else:
                # Given dy, the same kernel writes dy times the derivative by a or, with `by_b`, by b.
                gradient = tape.buffer(y.size, over=dy)
                tape.call("Arithmetic", by_channel, a=a.data, b=b.data, y=gradient, dy=dy, by_b=is_b, **common)
            add_broadcast_gradient(tape, operand, gradient, y.shape)

        def backward(dy: Buffer) -> None:
            """Record the gradient of each operand that needs one, from the output's gradient `dy`."""
            dy = backward_through_relu(tape, y, dy)
            if a.learns:
                record_gradient(a, dy, is_b=False)
            if b.learns:
                record_gradient(b, dy, is_b=True)

        return backward


class Add(Arithmetic):
    """An op that computes `a + b`."""


class Sub(Arithmetic):
    """An op that computes `a - b`."""


class Mul(Arithmetic):
    """An op that computes `a * b`."""


class Div(Arithmetic):
    """An op that computes `a / b`."""


class Max(Arithmetic):
    """An op that takes the larger of a and b."""


class Min(Arithmetic):
    """An op that takes the smaller of a and b."""


class Pow(Arithmetic):
    """An op that computes `a ** b`."""


class Greater(Arithmetic):
    """An op that gives 1 where `a > b`, and otherwise 0."""

    without_gradient: ClassVar = (0, 1)


class Equal(Arithmetic):
    """An op that gives 1 where `a == b`, and otherwise 0."""

    without_gradient: ClassVar = (0, 1)


class Keep(Arithmetic):
    """An op that gives a where b is not 0, and otherwise 0. Unlike a product, it also drops a NaN or an infinity."""

    without_gradient: ClassVar = (1,)


class PRelu(Arithmetic):
    """An op that computes `a if a > 0 else a * b`, where b holds the slopes."""

    def shape(self, a: Shape, b: Shape) -> Shape:
        """Check that the slopes `b` broadcast to the input `a`, and return the input's shape."""
        need(broadcast(a, b) == a, f"slopes of shape {b} do not fit the input {a}")
        return a
