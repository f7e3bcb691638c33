"""Functions of two elements, which broadcast as NumPy's do."""

import itertools
import math
from typing import Any, ClassVar

import numpy as np

from tipe.graph import Shape
from tipe.ops.activation import undo_relu
from tipe.ops.base import Backward, Op, need
from tipe.ops.movement import positions, sum_back
from tipe.ops.tape import Buffer, Tape, Value


def broadcast(a: Shape, b: Shape) -> Shape:
    pairs = list(itertools.zip_longest(a[::-1], b[::-1], fillvalue=1))[::-1]
    need(all(m == n or 1 in (m, n) for m, n in pairs), f"the shapes {a} and {b} differ, and do not broadcast")
    return tuple(map(max, pairs))


def layouts(shape: Shape, a: Shape, b: Shape) -> dict[str, Any]:
    """Cut `shape` into the longest rows along which each operand either advances or stands still."""
    a, b = ((1,) * (len(shape) - len(x)) + x for x in (a, b))
    split = next(i for i in range(len(shape) + 1) if all(x[i:] == shape[i:] or max(x[i:]) == 1 for x in (a, b)))

    def layout(x: Shape) -> tuple[np.ndarray, int, int]:
        length = math.prod(x[split:])
        return np.broadcast_to(positions(x[:split]), shape[:split]).ravel() * length, int(length > 1), math.prod(x)

    return {"a_layout": layout(a), "b_layout": layout(b), "length": math.prod(shape[split:])}


class Arithmetic(Op, abstract=True):
    arity: ClassVar = range(2, 3)

    def absorbs(self, y: Value) -> bool:
        return y.relu

    def shape(self, a: Shape, b: Shape) -> Shape:
        return broadcast(a, b)

    def record(self, tape: Tape, y: Value, a: Value, b: Value) -> Backward:
        common = {"function": self.kind, "bundles": tape.bundles, **layouts(y.shape, a.shape, b.shape)}
        y.data.over = a.data
        by = tape.by_pixel(y.shape) if all(x.shape[-3:-2] == y.shape[:1] for x in (a, b)) else None
        tape.call("Arithmetic", by, a=a.data, b=b.data, y=y.data, relu=y.relu, **common)

        def backward(dy: Buffer) -> None:
            dy = undo_relu(tape, y, dy)
            for x, by_b in [(a, False), (b, True)]:
                if x.learns:
                    full = dy
                    if not (self.kind == "Add" or (self.kind == "Sub" and not by_b)):
                        full = tape.buffer(y.size, over=dy)
                        tape.call("Arithmetic", by, a=a.data, b=b.data, y=full, dy=dy, by_b=by_b, **common)
                    sum_back(tape, x, full, y.shape)

        return backward


class Add(Arithmetic):
    """a + b"""


class Sub(Arithmetic):
    """a - b"""


class Mul(Arithmetic):
    """a * b"""


class Div(Arithmetic):
    """a / b"""


class Max(Arithmetic):
    """The larger of a and b."""


class Min(Arithmetic):
    """The smaller of a and b."""


class Pow(Arithmetic):
    """a ** b"""


class PRelu(Arithmetic):
    """a if a > 0, else a * b"""

    def shape(self, a: Shape, b: Shape) -> Shape:
        need(broadcast(a, b) == a, f"slopes of shape {b} do not fit the input {a}")
        return a
