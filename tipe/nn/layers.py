"""Layers with weights or windows. Input sizes are inferred, and axes count the batch as 0."""

import functools
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from tipe.data.arrays import as_array, as_float32
from tipe.errors import ArgumentError, ShapeError, pair, real, whole
from tipe.nn.symbol import Layer, Symbol, sides
from tipe.ops import Op, activation, arithmetic, linear, movement, pooling
from tipe.ops.base import Pair
from tipe.ops.window import same_padding
from tipe.support.records import LARGEST_FLOAT
from tipe.support.terminal import note

Kind = TypeVar("Kind", bound=Layer)
Size = int | Sequence[int]


def need_images(x: Symbol, layer: str) -> None:
    if len(x.shape) != 3:
        raise ShapeError(f"layer {layer!r} needs images of shape (channels, height, width), but gets {x.shape}")


def any_number(name: str, value: object) -> float:
    return real(name, value, -LARGEST_FLOAT, LARGEST_FLOAT)


def along(x: Symbol, axis: int, layer: str) -> tuple[int, ...]:
    """The shape of something that varies along one axis of `x` and broadcasts over the others."""
    axis = x.axis(axis, layer)
    return (x.shape[axis], *[1] * (len(x.shape) - axis - 1))


class Dense(Layer):
    """A fully connected layer over the last axis. `init` is "he" or "glorot"."""

    features: int
    bias: bool = True
    init: str = "he"

    def build(self, x: Symbol, name: str) -> Symbol:
        if len(x.shape) not in (1, 2):
            raise ShapeError(f"layer {name!r} needs vectors, but gets {x.shape}; put nn.Flatten() before it")
        weights = x.net.weights(name, (whole("features", self.features), x.shape[-1]), self.init, self.bias)
        return x.then(linear.Dense(), *weights, name=name)


def noting_positions(kind: type[Kind]) -> type[Kind]:
    """Has a layer's constructor note how many of its arguments were not named."""
    init = kind.__init__

    @functools.wraps(init)
    def noting(self: Kind, *unnamed: Any, **named: Any) -> None:
        init(self, *unnamed, **named)
        object.__setattr__(self, "_unnamed", len(unnamed))

    kind.__init__ = noting  # type: ignore[method-assign, assignment]
    return kind


@noting_positions
class Conv2d(Layer, stem="conv"):
    """A convolution. `padding` is one number, (vertical, horizontal), (top, left, bottom, right) or "same"."""

    channels: int
    kernel_size: Size
    stride: Size = 1
    padding: Size | str = 0
    dilation: Size = 1
    groups: int = 1
    bias: bool = True
    init: str = "he"

    def _warn_of_torch_order(self, inputs: int, kernel: Pair, stride: Pair, name: str) -> None:
        """PyTorch's (inputs, outputs, kernel) start with the input's channels, and make a rare window here."""
        usual = kernel[0] in (1, 2, 3, 4, 5, 7) and (stride[0] <= 2 or stride == kernel)
        if vars(self)["_unnamed"] >= 3 and self.channels == inputs and not usual:
            note(
                f"layer {name!r} gives {self.channels} channel(s) from a {kernel[0]}x{kernel[1]} kernel at stride "
                f"{self.stride}, but its numbers look like PyTorch's order. tipe infers the input's channels: write "
                f"Conv2d({self.kernel_size}, {self.stride}). If it is what you meant, write stride={self.stride}"
            )

    def build(self, x: Symbol, name: str) -> Symbol:
        need_images(x, name)
        kernel, stride, dilation = (pair(n, getattr(self, n)) for n in ("kernel_size", "stride", "dilation"))
        self._warn_of_torch_order(x.shape[0], kernel, stride, name)
        same = isinstance(self.padding, str) and self.padding == "same"
        padding = same_padding(x.shape[1:], kernel, stride, dilation) if same else sides(self.padding)
        shape = (whole("channels", self.channels), max(1, x.shape[0] // whole("groups", self.groups)), *kernel)
        weights = x.net.weights(name, shape, self.init, self.bias)
        return x.then(linear.Conv(stride, padding, dilation, self.groups), *weights, name=name)


class ConvTranspose2d(Layer, stem="up"):
    """A transposed convolution, which enlarges by `stride`. `output_padding` adds pixels at the bottom and right."""

    channels: int
    kernel_size: Size
    stride: Size = 1
    padding: Size = 0
    output_padding: Size = 0
    dilation: Size = 1
    groups: int = 1
    bias: bool = True
    init: str = "he"

    def build(self, x: Symbol, name: str) -> Symbol:
        need_images(x, name)
        kernel, stride, dilation = (pair(n, getattr(self, n)) for n in ("kernel_size", "stride", "dilation"))
        if whole("channels", self.channels) % whole("groups", self.groups):
            raise ShapeError(f"layer {name!r}: groups={self.groups} must divide its {self.channels} channels")
        op = linear.ConvTranspose(stride, sides(self.padding), dilation, self.groups, sides(self.output_padding)[:2])
        shape = (x.shape[0], self.channels // self.groups, *kernel)
        return x.then(op, *x.net.transposed_weights(name, shape, op, self.init, self.bias), name=name)


class MaxPool2d(Layer, stem="pool"):
    """The largest value in each window. `stride` defaults to the window."""

    kernel_size: Size
    stride: Size | None = None
    padding: Size = 0
    dilation: Size = 1
    ceil_mode: bool = False

    def build(self, x: Symbol, name: str) -> Symbol:
        op = pooling.MaxPool(*window(self, x, name), pair("dilation", self.dilation), self.ceil_mode)
        return x.then(op, name=name)


class AvgPool2d(Layer, stem="pool"):
    """The mean of each window. `stride` defaults to the window."""

    kernel_size: Size
    stride: Size | None = None
    padding: Size = 0
    ceil_mode: bool = False
    count_include_pad: bool = True

    def build(self, x: Symbol, name: str) -> Symbol:
        op = pooling.AveragePool(*window(self, x, name), (1, 1), self.ceil_mode, self.count_include_pad)
        return x.then(op, name=name)


def window(pool: MaxPool2d | AvgPool2d, x: Symbol, name: str) -> tuple[Pair, Pair, tuple[int, int, int, int]]:
    need_images(x, name)
    kernel = pair("kernel_size", pool.kernel_size)
    return kernel, kernel if pool.stride is None else pair("stride", pool.stride), sides(pool.padding)


class GlobalAvgPool2d(Layer, stem="pool"):
    """The mean of each channel, as (channels, 1, 1)."""

    def build(self, x: Symbol, name: str) -> Symbol:
        need_images(x, name)
        return x.then(movement.Mean((1, 2)), name=name)


class GlobalMaxPool2d(Layer, stem="pool"):
    """The largest value of each channel, as (channels, 1, 1)."""

    def build(self, x: Symbol, name: str) -> Symbol:
        need_images(x, name)
        return x.then(pooling.MaxPool((x.shape[1], x.shape[2]), (1, 1)), name=name)


class Normalize(Layer):
    """(x - mean) / std with fixed numbers, one or one for each channel. It travels with the model."""

    mean: float | Sequence[float]
    std: float | Sequence[float]
    axis: int = 1

    def build(self, x: Symbol, name: str) -> Symbol:
        shape = along(x, self.axis, name)
        steps: list[tuple[str, Op]] = [("mean", arithmetic.Sub()), ("std", arithmetic.Div())]
        for part, op in steps:
            values = as_float32(as_array(np.ravel(getattr(self, part)), part))
            if values.size not in (1, shape[0]) or not np.isfinite(values).all() or (part == "std" and 0 in values):
                raise ArgumentError(
                    f"{part} is {values}, but the input has {shape[0]} channel(s): "
                    "give one finite number, or one for each, and no std of 0"
                )
            stored = x.net.store(f"{name}.{part}", values.reshape(-1, *shape[1:]), "constant")
            x = x.then(op, stored, name=name if part == "std" else f"{name}.centre")
        return x


class Bias(Layer):
    """Adds a learned number for each index of `axis` or, with None, for each element."""

    axis: int | None = 1

    def build(self, x: Symbol, name: str) -> Symbol:
        shape = x.shape if self.axis is None else along(x, self.axis, name)
        return x.then(arithmetic.Add(), x.net.store(f"{name}.bias", np.zeros(shape), "parameter"), name=name)


class Scale(Layer):
    """Multiplies by a learned number for each index of `axis` or, with None, for each element."""

    axis: int | None = 1
    value: float = 1.0

    def build(self, x: Symbol, name: str) -> Symbol:
        values = np.full(x.shape if self.axis is None else along(x, self.axis, name), any_number("value", self.value))
        return x.then(arithmetic.Mul(), x.net.store(f"{name}.weight", values, "parameter"), name=name)


class PReLU(Layer):
    """A leaky ReLU that learns a slope for each channel."""

    slope: float = 0.25

    def build(self, x: Symbol, name: str) -> Symbol:
        slopes = np.full(along(x, 1, name), any_number("slope", self.slope))
        return x.then(arithmetic.PRelu(), x.net.store(f"{name}.weight", slopes, "parameter"), name=name)


class Dropout(Layer):
    """While training, zeroes elements with probability `p` and scales up the rest."""

    p: float = 0.5

    def build(self, x: Symbol, name: str) -> Symbol:
        return x.then(activation.Dropout(self.p), name=name)
