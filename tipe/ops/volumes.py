"""Ops that slide a window over one axis or three: convolution and pooling of signals and of volumes.

They have no kernels of their own. Before a graph is compiled, `in_two_dimensions` rewrites each as the 2-D op and some
movements, so they run on the same tiles in training, in prediction and in C.

A window has an entry for each axis, and `padding` lists the amounts before each axis and then those after each.
"""

import math
from dataclasses import replace
from typing import ClassVar

import numpy as np

from tipe.graph import Graph, Node, Shape
from tipe.ops.base import Op, need, op_of
from tipe.ops.builder import Builder
from tipe.ops.linear import WEIGHT_ROLES, Conv
from tipe.ops.movement import Pad, Reshape, Take, Transpose
from tipe.ops.pooling import AveragePool, MaxPool, Pooling
from tipe.ops.window import Window


class Rewriting:
    """The 2-D ops that stand for one `node`, which are added to a `builder` one after another."""

    def __init__(self, builder: Builder, node: Node) -> None:
        """Start at the node's first input."""
        self.builder = builder
        self.node = node
        self.last = node.inputs[0]

    def add(self, op: Op, *weights: str) -> None:
        """Apply an op to the result so far."""
        self.last = self.builder.add(op, self.last, *weights, name=f"{self.node.name}/{op.kind.lower()}")

    def end(self, shape: Shape) -> None:
        """Give the result the node's own name and output `shape`."""
        self.builder.node(Node(self.node.name, "Reshape", (self.last,), self.node.outputs, {"to": shape}))


class WindowNd(Op, abstract=True):
    """An op whose input is (channels, length) or (channels, depth, height, width)."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    def check_axes(self, x: Shape, kernel: Shape) -> None:
        """Raise a ShapeError unless the input and the settings all have the kernel's one or three axes."""
        axes = len(kernel)
        need(axes in (1, 3) and len(x) == axes + 1, f"a window of {kernel} does not fit the input {x}")
        counts = (len(self.stride), len(self.dilation), len(self.padding))
        need(counts == (axes, axes, 2 * axes), f"expected a stride, a dilation and padding for {axes} axes")

    def plane_window(self, kernel: Shape) -> Window:
        """Return the window over the last two axes. A signal is taken as an image of one row."""
        if len(kernel) == 1:
            before, after = self.padding
            return Window((1, kernel[0]), (1, self.stride[0]), (0, before, 0, after), (1, self.dilation[0]))
        _, top, left, _, bottom, right = self.padding
        stride = (self.stride[1], self.stride[2])
        return Window((kernel[1], kernel[2]), stride, (top, left, bottom, right), (self.dilation[1], self.dilation[2]))

    def depth_window(self, kernel: Shape) -> Window:
        """Return the window over a volume's depth, as one that slides down an image whose rows are whole planes."""
        front, _, _, back, _, _ = self.padding
        return Window((kernel[0], 1), (self.stride[0], 1), (front, 0, back, 0), (self.dilation[0], 1))

    def rewrite(self, chain: Rewriting, x: Shape, *weights: Shape) -> None:
        """Add the 2-D ops that compute the same elements in the same order, from an input of shape `x`."""
        raise NotImplementedError


class ConvNd(WindowNd):
    """A 1-D or 3-D convolution. The weight's shape is (out_channels, in_channels / groups, *kernel), as in PyTorch."""

    arity: ClassVar = range(2, 4)
    stored: ClassVar = {1: WEIGHT_ROLES, 2: WEIGHT_ROLES}

    groups: int = 1

    def plane_op(self, kernel: Shape) -> Conv:
        """Return the convolution over the last two axes."""
        window = self.plane_window(kernel)
        return Conv(window.stride, window.padding, window.dilation, self.groups)

    def shape(self, x: Shape, weight: Shape, bias: Shape | None = None) -> Shape:
        """Check that the input, the weight and the bias fit each other, and return the output's shape."""
        kernel = weight[2:]
        self.check_axes(x, kernel)
        need(weight[1] * self.groups == x[0], f"a weight of shape {weight} in {self.groups} group(s) does not fit {x}")
        plane = (1, *x[1:])[-2:]
        plane_weight = (*weight[:2], *self.plane_window(kernel).kernel)
        channels, height, width = self.plane_op(kernel).shape((x[0], *plane), plane_weight, bias)
        if len(kernel) == 1:
            return channels, width
        depth, _ = self.depth_window(kernel).output((x[1], 1))
        return channels, depth, height, width

    def flops(self, y: Shape, *inputs: Shape) -> int:
        """Return one sample's FLOPs: a multiplication and an addition for each output and each weight of its filter."""
        return 2 * math.prod(y) * math.prod(inputs[1][1:])

    def rewrite(self, chain: Rewriting, x: Shape, *weights: Shape) -> None:
        """Add a 2-D convolution with the same weights.

        For each plane of a volume's output, the planes that it reads are gathered as more input channels. The weight
        needs no copy, since (out, in, depth, height, width) lies in memory as (out, in * depth, height, width) does.
        """
        out_channels, in_channels = weights[0][:2]
        kernel = weights[0][2:]
        _, plane_weight, *bias = chain.node.inputs
        plane_channels = in_channels * math.prod(kernel[:-2])
        reshape_tensor(chain.builder, plane_weight, (out_channels, plane_channels, *self.plane_window(kernel).kernel))
        if len(kernel) == 1:
            chain.add(Reshape((x[0], 1, x[1])))
            chain.add(self.plane_op(kernel), plane_weight, *bias)
            return
        channels, depth, height, width = x
        window = self.depth_window(kernel)
        front, _, back, _ = window.padding
        if front or back:
            chain.add(Pad((0, front, 0, 0), (0, back, 0, 0)))
        padded_depth = front + depth + back
        out_depth, _ = window.output((depth, 1))
        plane, channel, tap = np.ogrid[:out_depth, :channels, : kernel[0]]
        sources = channel * padded_depth + plane * self.stride[0] + tap * self.dilation[0]
        chain.add(Reshape((channels * padded_depth, height, width)))
        chain.add(Take(0, tuple(sources.ravel().tolist())))
        chain.add(Reshape((out_depth, channels * kernel[0], height, width)))
        chain.add(self.plane_op(kernel), plane_weight, *bias)
        chain.add(Transpose((1, 0, 2, 3)))


class PoolingNd(WindowNd, abstract=True):
    """A 1-D or 3-D pooling. A volume is pooled within each plane, and then over its depth."""

    kernel: tuple[int, ...]
    ceil_mode: bool = False

    def in_window(self, window: Window) -> Pooling:
        """Return the 2-D pooling of this kind, over that `window`."""
        raise NotImplementedError

    def shape(self, x: Shape) -> Shape:
        """Check that every window reads some of the input, and return the output's shape."""
        self.check_axes(x, self.kernel)
        plane_pool = self.in_window(self.plane_window(self.kernel))
        if len(self.kernel) == 1:
            return x[0], plane_pool.shape((x[0], 1, x[1]))[-1]
        _, depth, _ = self.in_window(self.depth_window(self.kernel)).shape((*x[:2], 1))
        return x[0], depth, *plane_pool.shape(x)[2:]

    def rewrite(self, chain: Rewriting, x: Shape, *weights: Shape) -> None:
        """Add the one or two 2-D poolings."""
        plane_pool = self.in_window(self.plane_window(self.kernel))
        if len(self.kernel) == 1:
            chain.add(Reshape((x[0], 1, x[1])))
            chain.add(plane_pool)
            return
        chain.add(plane_pool)
        channels, depth, height, width = plane_pool.shape(x)
        chain.add(Reshape((channels, depth, height * width)))
        chain.add(self.in_window(self.depth_window(self.kernel)))


class MaxPoolNd(PoolingNd):
    """An op that takes the largest value in each window of a signal or a volume."""

    def in_window(self, window: Window) -> Pooling:
        """Return the 2-D max pooling over that `window`."""
        return MaxPool(window.kernel, window.stride, window.padding, window.dilation, self.ceil_mode)


class AveragePoolNd(PoolingNd):
    """An op that takes the mean of each window of a signal or a volume. With `count_include_pad`, padding counts."""

    count_include_pad: bool = True

    def in_window(self, window: Window) -> Pooling:
        """Return the 2-D average pooling over that `window`."""
        sizes = (window.kernel, window.stride, window.padding, window.dilation)
        return AveragePool(*sizes, self.ceil_mode, self.count_include_pad)


def reshape_tensor(builder: Builder, name: str, shape: Shape) -> None:
    """Change the shape in which the builder's graph sees a stored tensor."""
    builder.tensors[name] = replace(builder.tensors[name], shape=shape)
    builder.shapes[name] = shape
    if name in builder.arrays:
        builder.arrays[name] = builder.arrays[name].reshape(shape)


def in_two_dimensions(graph: Graph, shapes: dict[str, Shape]) -> tuple[Graph, dict[str, Shape]]:
    """Return a graph with the same weights and activations but only 2-D windows, and the shapes of its tensors.

    Each of the old activations is among its outputs, so that a plan can ask for any.
    """
    if not any(node.op.endswith("Nd") for node in graph.nodes):
        return graph, shapes
    builder = Builder()
    for name, shape in graph.inputs.items():
        builder.input(name, shape)
    builder.share_tensors(graph)
    for node in graph.nodes:
        op = op_of(node)
        if not isinstance(op, WindowNd):
            builder.node(node)
            continue
        chain = Rewriting(builder, node)
        op.rewrite(chain, *(shapes[name] for name in node.inputs))
        chain.end(shapes[node.outputs[0]])
    return builder.finish([node.outputs[0] for node in graph.nodes]), builder.shapes
