"""Convolution, dense layers and matrix products."""

import math
from typing import ClassVar

import numpy as np

from tipe.graph import Shape
from tipe.ops.activation import undo_relu
from tipe.ops.arithmetic import broadcast
from tipe.ops.base import Backward, Op, Pair, need
from tipe.ops.convolution import choice
from tipe.ops.convolution.direct import Direct
from tipe.ops.convolution.geometry import Geometry
from tipe.ops.movement import positions, sum_back
from tipe.ops.tape import Buffer, Tape, Value, Weight
from tipe.ops.window import Window

LEARNED = ("parameter", "constant")


class Linear(Op, abstract=True):
    """Inputs: x, a weight whose first axis is the outputs, and perhaps a bias."""

    arity: ClassVar = range(2, 4)
    stored: ClassVar = {1: LEARNED, 2: LEARNED}

    def absorbs(self, y: Value) -> bool:
        """Only a ReLU's slope can be told from its output."""
        return y.relu or not y.learns

    def flops(self, y: Shape, *inputs: Shape) -> int:
        return 2 * math.prod(y) * math.prod(inputs[1][1:])

    def geometry(self, bundles: int, x: Shape, weight: Shape) -> Geometry:
        raise NotImplementedError

    def record(self, tape: Tape, y: Value, x: Value, weight: Weight, bias: Weight | None = None) -> Backward:
        g = self.geometry(tape.bundles, x.shape, weight.shape)
        rest = choice.fastest(g, tape)(tape, g, y, x, weight, bias)

        def backward(dy: Buffer) -> None:
            if bias and bias.learns:
                dz = tape.buffer(y.size, over=dy) if y.relu else None
                tape.call(
                    "BiasGradient",
                    tape.by_plane(y.shape) if isinstance(self, Conv) else None,
                    dy=dy,
                    db=tape.weight_gradient(bias, shares=g.images),
                    planes=g.images * g.outputs,
                    size=g.pixels,
                    y=y.data if y.relu else None,
                    dz=dz,
                )
                dy = dz or dy
            else:
                dy = undo_relu(tape, y, dy)
            if x.learns or weight.learns:
                rest(dy)

        return backward


def need_bias(bias: Shape | None, outputs: int) -> None:
    need(bias in (None, (outputs,)), f"expected a bias of shape {(outputs,)}, found {bias}")


class Conv(Linear):
    """2-D convolution over the last three axes. `padding` is top, left, bottom, right."""

    stride: Pair = (1, 1)
    padding: tuple[int, int, int, int] = (0, 0, 0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1

    def window(self, weight: Shape) -> Window:
        return Window((weight[2], weight[3]), self.stride, self.padding, self.dilation)

    def shape(self, x: Shape, weight: Shape, bias: Shape | None = None) -> Shape:
        need(len(x) >= 3, f"expected images of shape (channels, height, width), found {x}")
        need(len(weight) == 4, f"expected a weight with 4 axes, found {weight}")
        need(
            self.groups >= 1 and x[-3] % self.groups == 0 and weight[0] % self.groups == 0,
            f"groups={self.groups} must divide the {x[-3]} channels of the input {x} and the {weight[0]} of the output",
        )
        need(weight[1] * self.groups == x[-3], f"a weight of shape {weight} does not fit the input {x}")
        need_bias(bias, weight[0])
        return (*x[:-3], weight[0], *self.window(weight).output(x))

    def geometry(self, bundles: int, x: Shape, weight: Shape) -> Geometry:
        return Geometry(bundles * math.prod(x[:-3]), x[-3], weight[0], self.groups, (x[-2], x[-1]), self.window(weight))


class ConvTranspose(Op):
    """The adjoint of a convolution, whose weight it has. `output_padding` adds rows and columns at the far ends."""

    arity: ClassVar = range(2, 4)
    stored: ClassVar = {1: LEARNED, 2: LEARNED}

    stride: Pair = (1, 1)
    padding: tuple[int, int, int, int] = (0, 0, 0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1
    output_padding: Pair = (0, 0)

    def window(self, weight: Shape) -> Window:
        return Window((weight[2], weight[3]), self.stride, self.padding, self.dilation)

    def shape(self, x: Shape, weight: Shape, bias: Shape | None = None) -> Shape:
        need(len(x) >= 3, f"expected images of shape (channels, height, width), found {x}")
        need(len(weight) == 4 and weight[0] == x[-3], f"a weight of shape {weight} does not fit the input {x}")
        need(self.groups >= 1 and x[-3] % self.groups == 0, f"groups={self.groups} must divide the channels of {x}")
        need(min(self.output_padding) >= 0, f"output_padding must not be negative, but is {self.output_padding}")
        need_bias(bias, weight[1] * self.groups)
        window = self.window(weight)
        plane = tuple(
            (x[i - 2] - 1) * self.stride[i] + window.extent(i) + self.output_padding[i] - sum(self.padding[i::2])
            for i in (0, 1)
        )
        window.output(plane)  # which checks the settings
        return (*x[:-3], weight[1] * self.groups, *plane)

    def flops(self, y: Shape, *inputs: Shape) -> int:
        return 2 * math.prod(inputs[0]) * math.prod(inputs[1][1:])

    def record(self, tape: Tape, y: Value, x: Value, weight: Weight, bias: Weight | None = None) -> Backward:
        images, (outputs, height, width) = tape.bundles * math.prod(x.shape[:-3]), y.shape[-3:]
        sizes = (outputs, x.shape[-3], self.groups, (height, width), self.window(weight.shape))
        products = Direct(tape, Geometry(images, *sizes, (x.shape[-2], x.shape[-1])), weight)
        products.adjoint(x.data, y.data, bias)

        def backward(dy: Buffer) -> None:
            if bias and bias.learns:
                db = tape.weight_gradient(bias, shares=images)
                tape.call("BiasGradient", dy=dy, db=db, planes=images * outputs, size=height * width)
            framed = products.forward(dy, tape.gradient(x))
            if weight.learns:
                products.weight_gradient(framed, x.data)

        return backward


class Dense(Linear):
    """x @ weight.T + bias, over the last axis: a convolution on a single pixel."""

    def shape(self, x: Shape, weight: Shape, bias: Shape | None = None) -> Shape:
        need(len(weight) == 2 and x[-1:] == weight[1:], f"a weight of shape {weight} does not fit the input {x}")
        need_bias(bias, weight[0])
        return (*x[:-1], weight[0])

    def geometry(self, bundles: int, x: Shape, weight: Shape) -> Geometry:
        return Geometry(bundles * math.prod(x[:-1]), x[-1], weight[0], 1, (1, 1), Window((1, 1)))


class MatMul(Op):
    """The matrix product of two activations, over their last two axes. Earlier axes broadcast."""

    arity: ClassVar = range(2, 3)

    def shape(self, a: Shape, b: Shape) -> Shape:
        need(len(a) >= 2 and len(b) >= 2 and a[-1] == b[-2], f"cannot multiply matrices of shapes {a} and {b}")
        return (*broadcast(a[:-2], b[:-2]), a[-2], b[-1])

    def flops(self, y: Shape, *inputs: Shape) -> int:
        return 2 * math.prod(y) * inputs[0][-1]

    def record(self, tape: Tape, y: Value, a: Value, b: Value) -> Backward:
        stack, (rows, depth), columns = y.shape[:-2], a.shape[-2:], b.shape[-1]

        def layout(x: Value, transposed: bool) -> tuple[np.ndarray, int, int]:
            starts = np.broadcast_to(positions(x.shape[:-2]), stack).ravel() * math.prod(x.shape[-2:])
            starts = np.add.outer(np.arange(tape.bundles) * x.size, starts).ravel()
            return (starts, 1, x.shape[-1]) if transposed else (starts, x.shape[-1], 1)

        def multiply(left: Value, right: Value, c: Buffer, flip: tuple[bool, bool], sizes: Shape) -> None:
            tape.call(
                "LaneProduct",
                a=left.data,
                a_layout=layout(left, flip[0]),
                b=right.data,
                b_layout=layout(right, flip[1]),
                c=c,
                **dict(zip(("rows", "columns", "depth"), sizes, strict=True)),
            )

        multiply(a, b, y.data, (False, False), (rows, columns, depth))

        def backward(dy: Buffer) -> None:
            slope = Value(y.shape, dy)
            for x, left, right, flip, inner in [
                (a, slope, b, (False, True), columns),
                (b, a, slope, (True, False), rows),
            ]:
                if x.learns:
                    full = (*stack, *x.shape[-2:])
                    dx = tape.buffer(math.prod(full))
                    multiply(left, right, dx, flip, (*x.shape[-2:], inner))
                    sum_back(tape, x, dx, full)

        return backward
