"""Ops for convolutions, dense layers and matrix products."""

import math
from typing import ClassVar

import numpy as np

from tipe.graph import Shape
from tipe.ops.activation import backward_through_relu
from tipe.ops.arithmetic import broadcast
from tipe.ops.base import Backward, Op, Pair, need
from tipe.ops.convolution import choice
from tipe.ops.convolution.direct import DirectConvolution
from tipe.ops.convolution.geometry import Geometry
from tipe.ops.movement import add_broadcast_gradient, positions
from tipe.ops.tape import Buffer, Tape, Value, Weight
from tipe.ops.window import Window

WEIGHT_ROLES = ("parameter", "constant")  # what a stored tensor must be to serve as a weight or a bias


class Linear(Op, abstract=True):
    """An op that runs as a convolution, which is the base of `Conv` and `Dense`.

    Its inputs are x, a weight whose first axis is the output channels, and optionally a bias.
    """

    arity: ClassVar = range(2, 4)
    stored: ClassVar = {1: WEIGHT_ROLES, 2: WEIGHT_ROLES}

    def absorbs(self, y: Value) -> bool:
        """Return whether this op's kernel can also add the residual and apply the activation that its output `y` needs.

        It always can if `y` needs no gradient (`y.learns` is false). Otherwise it can only apply a ReLU with no
        residual (`y.relu`), because the activation's input is not stored, and only a ReLU's derivative follows from its
        output.
        """
        return y.relu or not y.learns

    def flops(self, y: Shape, *inputs: Shape) -> int:
        """Return one sample's FLOPs: a multiplication and an addition for each output and each weight of its filter.

        `y` is the output's shape. `inputs` are the shapes of x, the weight (output channels first) and any bias.
        """
        weight = inputs[1]
        return 2 * math.prod(y) * math.prod(weight[1:])

    def geometry(self, bundles: int, x: Shape, weight: Shape) -> Geometry:
        """Return the sizes of the convolution that computes this op, for a batch of that many `bundles`.

        Each subclass defines it. A bundle is a group of samples that share a SIMD vector, one in each lane.
        """
        raise NotImplementedError

    def record(self, tape: Tape, y: Value, x: Value, weight: Weight, bias: Weight | None = None) -> Backward:
        """Record the convolution by the fastest method, and return the function that records the backward pass.

        A tensor `learns` if it needs a gradient, and `y.relu` says that the kernel also applies a ReLU.
        `geometry.images` counts bundles of images, which lie side by side in the SIMD lanes. Each gives a partial sum
        (a share) of the bias's gradient, and the tape adds those up.
        """
        geometry = self.geometry(tape.bundles, x.shape, weight.shape)
        method = choice.fastest(geometry, tape)
        convolution_backward = method(tape, geometry, y, x, weight, bias)

        def backward(dy: Buffer) -> None:
            """Record the gradients of the bias, the weight and x, as far as they are needed."""
            if bias and bias.learns:
                # With a fused ReLU, the bias's kernel also writes dz, the gradient before the ReLU, which saves a pass
                # over dy. `over` lets dz reuse dy's memory.
                dz = tape.buffer(y.size, over=dy) if y.relu else None
                tape.call(
                    "BiasGradient",
                    # This lets the engine run the call a few channels at a time. A dense layer's output is not CHW.
                    tape.by_plane(y.shape) if isinstance(self, Conv) else None,
                    dy=dy,
                    db=tape.weight_gradient(bias, shares=geometry.images),
                    planes=geometry.images * geometry.out_channels,
                    size=geometry.out_pixels,
                    y=y.data if y.relu else None,
                    dz=dz,
                )
                dy = dz or dy
            else:
                dy = backward_through_relu(tape, y, dy)
            if x.learns or weight.learns:
                convolution_backward(dy)

        return backward


def check_bias(bias: Shape | None, out_channels: int) -> None:
    """Raise a ShapeError if there is a bias and it does not have one value for each output channel."""
    need(bias in (None, (out_channels,)), f"expected a bias of shape {(out_channels,)}, found {bias}")


class Conv(Linear):
    """A 2-D convolution over the last three axes. `padding` is (top, left, bottom, right).

    The weight's shape is (out_channels, in_channels / groups, height, width), as in PyTorch.
    """

    stride: Pair = (1, 1)
    padding: tuple[int, int, int, int] = (0, 0, 0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1

    def window(self, weight: Shape) -> Window:
        """Return the sliding window, whose kernel size comes from the weight's shape."""
        # The weight's last two axes are the kernel's height and width.
        return Window((weight[2], weight[3]), self.stride, self.padding, self.dilation)

    def shape(self, x: Shape, weight: Shape, bias: Shape | None = None) -> Shape:
        """Check that the input, the weight and the bias fit each other, and return the output's shape.

        `x` is (..., channels, height, width), and `weight` is (out_channels, in_channels / groups, height, width).
        """
        need(len(x) >= 3, f"expected images of shape (channels, height, width), found {x}")
        need(len(weight) == 4, f"expected a weight with 4 axes, found {weight}")
        in_channels = x[-3]
        out_channels = weight[0]
        need(
            self.groups >= 1 and in_channels % self.groups == 0 and out_channels % self.groups == 0,
            f"groups={self.groups} must divide the {in_channels} channels of the input {x} "
            f"and the {out_channels} of the output",
        )
        need(weight[1] * self.groups == in_channels, f"a weight of shape {weight} does not fit the input {x}")
        check_bias(bias, out_channels)
        return (*x[:-3], out_channels, *self.window(weight).output(x))

    def geometry(self, bundles: int, x: Shape, weight: Shape) -> Geometry:
        """Return the convolution's sizes. Any axes of `x` before the channels count as more images.

        A bundle is a group of samples that share a SIMD vector, one in each lane. It counts as one image. `x` is (...,
        channels, height, width), and the weight's first axis is the output channels.
        """
        return Geometry(
            images=bundles * math.prod(x[:-3]),
            in_channels=x[-3],
            out_channels=weight[0],
            groups=self.groups,
            in_plane=(x[-2], x[-1]),
            window=self.window(weight),
        )


class ConvTranspose(Op):
    """A transposed 2-D convolution, which is the input gradient of a convolution with the same weight and settings.

    Its inputs are x, a weight of shape (in_channels, out_channels / groups, height, width), and optionally a bias.
    `padding` is (top, left, bottom, right). `output_padding` adds rows at the bottom and columns on the right.
    """

    arity: ClassVar = range(2, 4)
    stored: ClassVar = {1: WEIGHT_ROLES, 2: WEIGHT_ROLES}

    stride: Pair = (1, 1)
    padding: tuple[int, int, int, int] = (0, 0, 0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1
    output_padding: Pair = (0, 0)

    def window(self, weight: Shape) -> Window:
        """Return the window that slides over this op's output. Its kernel size comes from the weight's shape."""
        # The weight's last two axes are the kernel's height and width.
        return Window((weight[2], weight[3]), self.stride, self.padding, self.dilation)

    def shape(self, x: Shape, weight: Shape, bias: Shape | None = None) -> Shape:
        """Check that the input, the weight and the bias fit each other, and return the output's shape.

        `x` is (..., channels, height, width), and `weight` is (in_channels, out_channels / groups, height, width).
        """
        need(len(x) >= 3, f"expected images of shape (channels, height, width), found {x}")
        need(len(weight) == 4 and weight[0] == x[-3], f"a weight of shape {weight} does not fit the input {x}")
        need(self.groups >= 1 and x[-3] % self.groups == 0, f"groups={self.groups} must divide the channels of {x}")
        need(min(self.output_padding) >= 0, f"output_padding must not be negative, but is {self.output_padding}")
        out_channels = weight[1] * self.groups
        check_bias(bias, out_channels)
        window = self.window(weight)
        top, left, bottom, right = self.padding
        height = (x[-2] - 1) * self.stride[0] + window.extent(0) + self.output_padding[0] - top - bottom
        width = (x[-1] - 1) * self.stride[1] + window.extent(1) + self.output_padding[1] - left - right
        window.output((height, width))  # called for its checks of the settings
        return (*x[:-3], out_channels, height, width)

    def flops(self, y: Shape, *inputs: Shape) -> int:
        """Return one sample's FLOPs: a multiplication and an addition for each input and each weight of its filter.

        `inputs` are the shapes of x, the weight (input channels first) and any bias. The output's, `y`, is not needed.
        """
        x, weight = inputs[:2]
        return 2 * math.prod(x) * math.prod(weight[1:])

    def record(self, tape: Tape, y: Value, x: Value, weight: Weight, bias: Weight | None = None) -> Backward:
        """Record the transposed convolution, and return the function that records the backward pass.

        Both passes use the ordinary convolution from y to x, with its forward and backward passes exchanged.

        A tensor `learns` if it needs a gradient. `images` counts bundles, the groups of samples that share a SIMD
        vector. Each gives a partial sum (a share) of the bias's gradient.
        """
        images = tape.bundles * math.prod(x.shape[:-3])
        channels, height, width = y.shape[-3:]
        from_y_to_x = Geometry(
            images=images,
            in_channels=channels,
            out_channels=x.shape[-3],
            groups=self.groups,
            in_plane=(height, width),
            window=self.window(weight.shape),
            windows_used=(x.shape[-2], x.shape[-1]),  # with output_padding, more windows than this may fit
        )
        convolution = DirectConvolution(tape, from_y_to_x, weight)
        convolution.input_gradient(dy=x.data, dx=y.data, bias=bias)

        def backward(dy: Buffer) -> None:
            """Record the gradients of the bias, x and the weight, as far as they are needed."""
            if bias and bias.learns:
                db = tape.weight_gradient(bias, shares=images)
                tape.call("BiasGradient", dy=dy, db=db, planes=images * channels, size=height * width)
            # The gradient of x is the ordinary convolution of dy. If x needs none, `tape.gradient` gives None, and this
            # call only pads dy for the weight's gradient.
            padded_dy = convolution.forward(x=dy, y=tape.gradient(x))
            if weight.learns:
                convolution.weight_gradient(padded_x=padded_dy, dy=x.data)

        return backward


class Dense(Linear):
    """An op that computes `x @ weight.T + bias` over the last axis. It runs as a convolution on a single pixel."""

    def shape(self, x: Shape, weight: Shape, bias: Shape | None = None) -> Shape:
        """Check that the input, the weight and the bias fit each other, and return the output's shape.

        `weight` is (outputs, inputs), and acts on the last axis of `x`.
        """
        need(len(weight) == 2 and x[-1:] == weight[1:], f"a weight of shape {weight} does not fit the input {x}")
        check_bias(bias, weight[0])
        return (*x[:-1], weight[0])

    def geometry(self, bundles: int, x: Shape, weight: Shape) -> Geometry:
        """Return the sizes of a 1x1 convolution that treats each vector of features as an image of one pixel.

        A bundle is a group of samples that share a SIMD vector, one in each lane. `weight` is (outputs, inputs), and
        acts on the last axis of `x`.
        """
        return Geometry(
            images=bundles * math.prod(x[:-1]),
            in_channels=x[-1],
            out_channels=weight[0],
            groups=1,
            in_plane=(1, 1),
            window=Window((1, 1)),
        )


class MatMul(Op):
    """An op that multiplies two activations as matrices, over their last two axes. Earlier axes broadcast."""

    arity: ClassVar = range(2, 3)

    def shape(self, a: Shape, b: Shape) -> Shape:
        """Check that the matrices can be multiplied, and return the shape of `a @ b`."""
        need(len(a) >= 2 and len(b) >= 2 and a[-1] == b[-2], f"cannot multiply matrices of shapes {a} and {b}")
        return (*broadcast(a[:-2], b[:-2]), a[-2], b[-1])

    def flops(self, y: Shape, *inputs: Shape) -> int:
        """Return one sample's FLOPs: a multiplication and an addition for each term of each output.

        `y` is the shape of `a @ b`, and `inputs` are the shapes of a and b.
        """
        terms = inputs[0][-1]
        return 2 * math.prod(y) * terms

    def record(self, tape: Tape, y: Value, a: Value, b: Value) -> Backward:
        """Record `y = a @ b`, and return the function that records the backward pass."""
        stack = y.shape[:-2]  # the leading axes, which both operands broadcast to
        record_matmul(tape, a, b, y.data, stack)

        def backward(dy: Buffer) -> None:
            """Record `da = dy @ b.T` and `db = a.T @ dy`, each summed over the axes that it was broadcast along."""
            output_gradient = Value(y.shape, dy)
            if a.learns:  # like PyTorch's `requires_grad`
                broadcast_shape = (*stack, *a.shape[-2:])
                da = tape.buffer(math.prod(broadcast_shape))
                record_matmul(tape, output_gradient, b, da, stack, transpose_right=True)
                add_broadcast_gradient(tape, a, da, broadcast_shape)
            if b.learns:
                broadcast_shape = (*stack, *b.shape[-2:])
                db = tape.buffer(math.prod(broadcast_shape))
                record_matmul(tape, a, output_gradient, db, stack, transpose_left=True)
                add_broadcast_gradient(tape, b, db, broadcast_shape)

        return backward


def record_matmul(
    tape: Tape,
    left: Value,
    right: Value,
    result: Buffer,
    stack: Shape,
    transpose_left: bool = False,
    transpose_right: bool = False,
) -> None:
    """Record `result = left @ right`, where either operand may be transposed first.

    `stack` is the shape that the operands' leading axes, all but the last two, broadcast to.
    """
    rows, depth = left.shape[-2:]
    if transpose_left:
        rows, depth = depth, rows
    columns = right.shape[-2] if transpose_right else right.shape[-1]
    tape.call(
        "LaneProduct",  # multiplies the matrices of each sample, one sample in each SIMD lane
        a=left.data,
        a_layout=matrix_layout(tape, left, stack, transpose_left),  # where each matrix starts, and its strides
        b=right.data,
        b_layout=matrix_layout(tape, right, stack, transpose_right),
        c=result,
        rows=rows,
        columns=columns,
        depth=depth,
    )


def matrix_layout(tape: Tape, x: Value, stack: Shape, transposed: bool) -> tuple[np.ndarray, int, int]:
    """Return where each matrix of `x` starts, the stride between its rows, and the stride between its columns.

    There is a start for each bundle of the batch and each index of `stack`, which the leading axes of `x` broadcast to.

    A bundle is the samples that share a SIMD vector, and offsets count such vectors. `transposed` exchanges the two
    strides, so that a kernel reads the transpose without a copy.
    """
    height, width = x.shape[-2:]
    matrix_numbers = np.broadcast_to(positions(x.shape[:-2]), stack).ravel()  # `positions` numbers them in order
    bundle_starts = np.arange(tape.bundles) * x.size
    starts = np.add.outer(bundle_starts, matrix_numbers * (height * width)).ravel()
    if transposed:
        return starts, 1, width
    return starts, width, 1
