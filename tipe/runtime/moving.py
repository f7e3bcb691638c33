"""The part of the lowering that makes calls and buffers, and moves elements from one layout to another."""

import math
from typing import Any

import numpy as np

from tipe.graph import Shape
from tipe.ops.tape import Buffer
from tipe.runtime.calls import PLAIN, Instruction, Operand, axis_order, channels_last, in_storage_order
from tipe.runtime.source import constants
from tipe.support import memory
from tipe.support.chunks import ceil_div


class Mover:
    """Collects the calls for `images` samples at a time. `name` is the node that is being lowered."""

    def __init__(self, images: int) -> None:
        self.images, self.name = images, "input"
        self.calls: list[Instruction] = []

    def tensor(self, shape: Shape, layout: tuple[int, int] = PLAIN, zero: int | None = None) -> Operand:
        count = self.images * math.prod(shape)
        return Operand(shape, Buffer(count if zero is None else ceil_div(count, 4)), layout, zero)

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
        **layer: Any,
    ) -> Operand:
        """`work` is for each element of `y`, which this returns."""
        scratch, arguments = layer.pop("scratch", 0), {"x": x.data, "other": other.data if other else None, "y": y.data}
        self.calls.append(Instruction(self.name, kernel, layer, arguments, items, work * self.images * y.size, scratch))
        return y

    def constant(self, array: np.ndarray, layout: tuple[int, int] = PLAIN) -> Operand:
        """With room for a vector that is loaded from its last element."""
        data = memory.zeros(array.size + constants()["BLOCK"])
        data[: array.size] = in_storage_order(array, layout)
        return Operand(array.shape, data, layout)

    def laid_out(self, x: Operand, layout: tuple[int, int], own: bool = True) -> Operand:
        """`x` in a layout. A constant stays one only if each sample need not have its `own` copy."""
        if isinstance(x.data, np.ndarray) and not own:
            return self.constant(x.data[x.places()], layout)
        if x.layout == layout and isinstance(x.data, Buffer):
            return x
        return self.gather(x, x.places(), layout)

    def as_picture(self, x: Operand) -> Operand:
        return self.laid_out(x, channels_last(x.shape))

    def with_axes(self, x: Operand) -> tuple[Operand, list[int]]:
        """`x`, stored as some order of its own axes; and that order."""
        rank = len(x.shape)
        x = self.laid_out(x, x.layout if x.layout == channels_last(x.shape) else PLAIN)
        return x, axis_order(rank, x.layout != PLAIN)

    def gather(self, x: Operand, index: np.ndarray, layout: tuple[int, int], fill: float = 0) -> Operand:
        """The tensor whose elements are those stored at `index` in `x`, or `fill` for -1."""
        y = self.tensor(index.shape, layout)
        sizes = [*index.shape] if layout == PLAIN else [y.size // math.prod(layout), *index.shape[-2:], layout[0]]
        lengths = {math.prod(sizes[i:]) for i in range(len(sizes) + 1)} | {math.prod(index.shape[-2:]), *layout}
        self.gather_into(y, x, in_storage_order(index, layout), lengths, fill)
        return y

    def gather_into(
        self, y: Operand, x: Operand, index: np.ndarray, lengths: set[int], fill: float = 0, **place: int
    ) -> None:
        """Of the `lengths` that the flat `index` can be cut into rows of, take the one with the smallest table."""
        tables = [found for length in sorted(lengths) if not index.size % length and (found := factored(index, length))]
        rows, columns = min(tables, key=lambda found: len(found[0]) + (len(found[1]) if is_scattered(found[1]) else 0))
        table = np.concatenate([rows, columns] if is_scattered(columns) else [rows]).astype(np.int32)
        sizes = {"rows": len(rows), "length": len(columns), "y_image": y.size, "y_row": len(columns)} | place
        source: dict[str, Any] = {
            "table": table,
            "x_image": x.stride,
            "x_step": int(not is_scattered(columns)),
            "p": fill,
        }
        self.call("gather", y, x, items=self.images * len(rows), work=4, **sizes, **source)


def factored(index: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray] | None:
    """`index` as the sum of an entry for each row of `length` and one for each column, if it is that. -1 stays -1."""
    matrix = index.reshape(-1, length)
    sample = matrix[(matrix >= 0).any(axis=1).argmax()]
    start = np.where(sample < 0, sample.max(), sample).argmin()
    rows, columns = matrix[:, start], np.where(sample < 0, -1, sample - sample[start])
    made = np.where((rows[:, None] < 0) | (columns < 0), -1, rows[:, None] + columns)
    return (rows, columns) if np.array_equal(made, matrix) else None


def is_scattered(columns: np.ndarray) -> bool:
    return not np.array_equal(columns, np.arange(len(columns)))


def strides(shape: Shape, a: Shape, b: Shape) -> list[tuple[int, int, int]]:
    """For operands that broadcast to `shape`: (size, stride in a, stride in b) of each axis, merged if they can be."""
    axes: list[tuple[int, int, int]] = []
    a_step = b_step = 1
    for size, in_a, in_b in zip(shape[::-1], a[::-1], b[::-1], strict=True):
        steps = (a_step if in_a > 1 else 0, b_step if in_b > 1 else 0)
        if size > 1 and axes and steps == (axes[0][0] * axes[0][1], axes[0][0] * axes[0][2]):
            axes[0] = (axes[0][0] * size, *axes[0][1:])
        elif size > 1:
            axes.insert(0, (size, *steps))
        a_step, b_step = a_step * in_a, b_step * in_b
    return axes
