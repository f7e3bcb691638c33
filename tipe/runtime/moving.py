"""Provides the base of the lowering: it creates buffers and kernel calls, and moves tensors between layouts."""

import math
from typing import Any, NamedTuple

import numpy as np

from tipe.graph import Shape
from tipe.ops.tape import Buffer
from tipe.runtime.calls import (
    ROW_MAJOR,
    Fields,
    Instruction,
    Layout,
    Operand,
    axis_order,
    channels_last,
    in_storage_order,
    layout_for,
)
from tipe.runtime.source import constants
from tipe.support import memory
from tipe.support.chunks import ceil_div


class CallBuilder:
    """A growing list of kernel calls, with methods that add the calls that rearrange a tensor's elements.

    Attributes:
        images: The number of samples that the calls process at a time.
        node_name: The graph node that is being lowered. New calls are labelled with it.
        calls: The calls so far, in running order.
    """

    def __init__(self, images: int) -> None:
        """Start an empty list of kernel calls, each of which will process `images` samples at a time."""
        self.images = images
        self.node_name = "input"  # the graph node that new calls are labelled with
        self.calls: list[Instruction] = []

    def new_tensor(self, shape: Shape, layout: Layout = ROW_MAJOR, zero: int | None = None) -> Operand:
        """Return a new activation with room for every sample. It holds floats, or bytes if it has a `zero` point.

        `shape` is that of one sample, and `layout` the order of its elements in memory. The zero point of a quantised
        tensor is the byte that stands for 0. Only a size is recorded here, in floats; the memory is assigned later.
        """
        elements = self.images * math.prod(shape)
        floats = elements if zero is None else ceil_div(elements, memory.FLOAT_BYTES)
        return Operand(shape, Buffer(floats), layout, zero)

    def call(
        self,
        kernel: str,
        y: Operand,
        x: Operand,
        other: Operand | None = None,
        /,
        *,
        items: int,
        work: int = 1,
        scratch: int = 0,
        **fields: Any,
    ) -> Operand:
        """Append a kernel call that computes `y` from `x`, and return `y`.

        Args:
            kernel: The name of the C kernel.
            y: The output.
            x: The input.
            other: A second input, such as a residual.
            items: The number of work items, which threads can share.
            work: Roughly how many multiplications or moves each element of `y` takes.
            scratch: The floats of scratch memory that each thread needs.
            **fields: The kernel's sizes and weights, by their names in the C struct `layer` through which it gets them.
        """
        arguments = {"x": x.data, "other": other.data if other else None, "y": y.data}
        total_work = work * self.images * y.size
        self.calls.append(Instruction(self.node_name, kernel, fields, arguments, items, total_work, scratch))
        return y

    def constant(self, array: np.ndarray, layout: Layout = ROW_MAJOR) -> Operand:
        """Return a copy of an array as a constant operand, padded so that a vector can be loaded from any element.

        A constant is a kernel's input that all the samples share. Its elements are stored in the order of `layout`.
        """
        data = memory.zeros(array.size + constants()["BLOCK"])  # BLOCK is the floats in the widest SIMD vector
        data[: array.size] = in_storage_order(array, layout)
        return Operand(array.shape, data, layout)

    def to_layout(self, x: Operand, layout: Layout, keep_constant: bool = False) -> Operand:
        """Return `x` stored in `layout`, adding a call that moves its elements if that is needed.

        A layout is an order of the elements in memory: row-major or channels last. A constant, whose data is an array
        that all the samples share, becomes an activation, whose data is a Buffer with a copy for each sample. With
        `keep_constant`, it stays a constant instead, and is reordered right away.
        """
        if isinstance(x.data, np.ndarray) and keep_constant:
            return self.constant(x.data[x.storage_offsets()], layout)
        if x.layout == layout and isinstance(x.data, Buffer):
            return x
        return self.gather(x, x.storage_offsets(), layout)

    def to_activation(self, x: Operand) -> Operand:
        """Return `x` with data of its own for each sample: a constant is copied, and an activation is left alone."""
        return self.to_layout(x, x.layout)  # this copies a constant even if its layout is the same

    def to_channels_last(self, x: Operand) -> Operand:
        """Return `x` as an activation with its channels last, which is what convolutions and pooling read."""
        return self.to_layout(x, channels_last(x.shape))

    def with_axis_order(self, x: Operand) -> tuple[Operand, list[int]]:
        """Return `x` stored as a permutation of its axes, and that permutation, outermost axis first.

        The result is either row-major or channels last. A reshape moves no data, so after one the storage order may
        be neither of those for the new shape. Such a tensor is moved to row-major order.
        """
        # `layout_for` gives channels last if its second argument is true, and otherwise row-major.
        x = self.to_layout(x, layout_for(x.shape, x.layout == channels_last(x.shape)))
        return x, axis_order(len(x.shape), x.layout != ROW_MAJOR)

    def gather(self, x: Operand, index: np.ndarray, layout: Layout, fill: float = 0) -> Operand:
        """Add a call that copies chosen elements of `x` into a new tensor, and return that tensor.

        Args:
            x: The source.
            index: An array of the result's shape, with each element's storage offset in `x`, or -1 for `fill`.
            layout: How to store the result: ROW_MAJOR, or (channels, pixels) for images with their channels last.
            fill: The value of the elements that have no source, such as padding.
        """
        y = self.new_tensor(index.shape, layout)
        if layout == ROW_MAJOR:
            stored_shape = list(index.shape)
        else:
            channels, pixels = layout
            stored_shape = [y.size // (channels * pixels), *index.shape[-2:], channels]
        # `gather_into` saves memory by cutting the flat index into rows, and storing only an offset for each row and
        # for each column. That works only for some row lengths, so it gets several to try: the size of each run of last
        # axes as they are stored, the size of an image plane, and the layout's two numbers.
        row_lengths = {math.prod(stored_shape[axis:]) for axis in range(len(stored_shape) + 1)}
        row_lengths |= {math.prod(index.shape[-2:]), *layout}
        self.gather_into(y, x, in_storage_order(index, layout), row_lengths, fill)
        return y

    def gather_into(
        self, y: Operand, x: Operand, index: np.ndarray, row_lengths: set[int], fill: float = 0, **placement: int
    ) -> None:
        """Add a call that copies chosen elements of `x` into the existing tensor `y`.

        The kernel reads the index as a matrix, from a table with an offset for each row and one for each column.

        Args:
            y: The destination.
            x: The source.
            index: A flat array with the storage offset in `x` of each element to write, or -1 for `fill`.
            row_lengths: The lengths of row to try. Of those that work, the one with the smallest table is used.
            fill: The value of the elements that have no source.
            **placement: To fill only some of `y`: `left` is the offset of the first row in it, and `y_row` the
                distance from one row to the next.
        """
        candidates = []
        for row_length in sorted(row_lengths):
            factored = factor_index(index, row_length)
            if factored is not None:
                candidates.append(factored)
        best = min(candidates, key=lambda candidate: len(candidate.table()))

        fields: Fields = {
            "rows": len(best.rows),
            "length": len(best.columns),
            "y_image": y.size,  # the elements from one sample to the next in y
            "y_row": len(best.columns),
            **placement,
            "table": best.table().astype(np.int32),
            "x_image": x.stride,  # and in x
            "x_step": int(best.has_contiguous_rows()),  # 1 if the table has only the rows' offsets
            "p": fill,  # the kernel's general-purpose float parameter
        }
        # Each row of each sample is an item of work for a thread. `work` is a rough cost of copying one element.
        self.call("gather", y, x, items=self.images * len(best.rows), work=4, **fields)


class FactoredIndex(NamedTuple):
    """A matrix of offsets whose entry [i, j] is rows[i] + columns[j], or -1 if either of those is negative."""

    rows: np.ndarray
    columns: np.ndarray

    def has_contiguous_rows(self) -> bool:
        """Return True if the columns' offsets are 0, 1, 2 and so on, so that each row can be copied in one piece."""
        return np.array_equal(self.columns, np.arange(len(self.columns)))

    def table(self) -> np.ndarray:
        """Return the gather kernel's table: the rows' offsets, and then the columns' unless the rows are contiguous.

        The kernel copies element [i, j] of its result from the offset rows[i] + columns[j].
        """
        if self.has_contiguous_rows():
            return self.rows
        return np.concatenate([self.rows, self.columns])


def factor_index(index: np.ndarray, row_length: int) -> FactoredIndex | None:
    """Express a flat index, cut into rows of `row_length`, as an offset for each row plus an offset for each column.

    An entry of -1 has no source, and must stay -1. Return None if the index cannot be expressed in that way.
    """
    if index.size % row_length:
        return None
    matrix = index.reshape(-1, row_length)

    # Guess the columns' offsets from the first row that has any source, measured from that row's smallest entry.
    row_has_source = (matrix >= 0).any(axis=1)
    reference_row = matrix[row_has_source.argmax()]
    has_no_source = reference_row < 0
    origin_column = np.where(has_no_source, reference_row.max(), reference_row).argmin()
    rows = matrix[:, origin_column]
    columns = np.where(has_no_source, -1, reference_row - reference_row[origin_column])

    rebuilt = np.where((rows[:, None] < 0) | (columns < 0), -1, rows[:, None] + columns)
    return FactoredIndex(rows, columns) if np.array_equal(rebuilt, matrix) else None


class BroadcastAxis(NamedTuple):
    """One loop of an elementwise op on two operands. A stride is in elements, and 0 where its operand is broadcast."""

    size: int
    a_stride: int
    b_stride: int


def broadcast_axes(shape: Shape, a_shape: Shape, b_shape: Shape) -> list[BroadcastAxis]:
    """Return the nested loops, outermost first, that walk two row-major operands as they broadcast to `shape`.

    The three shapes have the same rank. Axes of size 1 are dropped, and neighbouring axes merged where possible.
    """
    axes: list[BroadcastAxis] = []
    a_inner_elements = 1
    b_inner_elements = 1
    for size, a_size, b_size in zip(shape[::-1], a_shape[::-1], b_shape[::-1], strict=True):
        a_stride = a_inner_elements if a_size > 1 else 0
        b_stride = b_inner_elements if b_size > 1 else 0
        a_inner_elements *= a_size
        b_inner_elements *= b_size
        if size <= 1:
            continue
        inner = axes[0] if axes else None
        if inner and a_stride == inner.size * inner.a_stride and b_stride == inner.size * inner.b_stride:
            axes[0] = inner._replace(size=inner.size * size)
        else:
            axes.insert(0, BroadcastAxis(size, a_stride, b_stride))
    return axes
