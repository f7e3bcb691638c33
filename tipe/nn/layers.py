"""Dense, convolution, pooling and dropout layers, and those that scale or shift each channel.

Input sizes are inferred. Shapes leave out the batch, but axis numbers count it as 0, so the channels are axis 1.
"""

import functools
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from tipe.data.arrays import as_array, as_float32
from tipe.errors import ArgumentError, ShapeError, check_float, check_int, check_pair
from tipe.graph import Shape
from tipe.nn.layer import Layer, padding_sides
from tipe.nn.symbol import Symbol
from tipe.ops import activation, arithmetic, linear, movement, pooling
from tipe.ops.base import Pair
from tipe.ops.window import same_padding
from tipe.support.records import LARGEST_FLOAT
from tipe.support.terminal import note

LayerT = TypeVar("LayerT", bound=Layer)
Size = int | Sequence[int]

USUAL_KERNEL_SIZES = (1, 2, 3, 4, 5, 7)


def require_images(x: Symbol, layer: str) -> None:
    """Raise a ShapeError that names `layer`, unless each sample of `x` is (channels, height, width)."""
    if len(x.shape) != 3:
        raise ShapeError(f"layer {layer!r} needs images of shape (channels, height, width), but gets {x.shape}")


def finite_number(name: str, value: object) -> float:
    """Return the argument `name` as a float, or raise an ArgumentError if it is not a finite number."""
    return check_float(name, value, -LARGEST_FLOAT, LARGEST_FLOAT)


def shape_along(x: Symbol, axis: int, layer: str) -> Shape:
    """Return the shape of a tensor that varies along one axis of `x` and broadcasts over the others.

    For images and axis 1, that is (channels, 1, 1). The batch is axis 0 for `axis`, but `x.shape` and the result leave
    it out. `layer` is for error messages.
    """
    index = x.axis(axis, layer)  # the axis's index in `x.shape`
    later_axes = len(x.shape) - index - 1
    return (x.shape[index],) + (1,) * later_axes


class Dense(Layer):
    """A fully connected layer, like PyTorch's `Linear`: `y = x @ weight.T + bias`.

    It acts on the last axis, and takes (inputs,) to (features,), or (rows, inputs) to (rows, features). The weight
    has the shape (features, inputs). For images, put `Flatten` before it.

    Args:
        features: The number of outputs. The number of inputs is inferred.
        bias: Whether to add a learned bias.
        init: How the weight is initialised: "he" is uniform within ±sqrt(6 / fan_in), and "glorot" is uniform
            within ±sqrt(6 / (fan_in + fan_out)).
        name: The layer's name. By default, a numbered one.

    Example:
        >>> model = tipe.Model([nn.Flatten(), nn.Dense(10)], (1, 28, 28))
        >>> model.output_shape
        (10,)
        >>> model.parameters()["dense1.weight"].shape
        (10, 784)
    """

    features: int
    bias: bool = True
    init: str = "he"

    def build(self, x: Symbol, name: str) -> Symbol:
        """Add the weight, the bias and the matrix product to the graph, and return the output.

        `x.shape` leaves out the batch. `weights` are the names of the new weight and, if `self.bias`, of the bias.
        """
        if len(x.shape) not in (1, 2):
            raise ShapeError(f"layer {name!r} needs vectors, but gets {x.shape}; put nn.Flatten() before it")
        weight_shape = (check_int("features", self.features), x.shape[-1])
        weights = x.net.weights(name, weight_shape, self.init, self.bias)
        return x.then(linear.Dense(), *weights, name=name)


def counts_positional_arguments(layer_class: type[LayerT]) -> type[LayerT]:
    """Make a layer's constructor store how many positional arguments it got, as `_positional_count`.

    A convolution uses the count to recognise arguments that were written in PyTorch's order.
    """
    original_init = layer_class.__init__

    @functools.wraps(original_init)
    def counting_init(self: LayerT, *args: object, **kwargs: object) -> None:
        original_init(self, *args, **kwargs)  # type: ignore[arg-type]
        object.__setattr__(self, "_positional_count", len(args))  # the dataclass is frozen

    layer_class.__init__ = counting_init  # type: ignore[method-assign, assignment]
    return layer_class


def warn_of_torch_order(layer: Any, input_channels: int, kernel: Shape, stride: Shape, name: str) -> None:
    """Warn if a convolution's arguments look like PyTorch's (in_channels, out_channels, kernel_size).

    tipe reads them as (channels, kernel_size, stride). So, as a heuristic, the mistake is suspected if three were
    positional, `channels` equals the input's channels, and the kernel or the stride is unusual.
    """
    is_usual = kernel[0] in USUAL_KERNEL_SIZES and (stride[0] <= 2 or stride == kernel)
    # The decorator `counts_positional_arguments` stores how many positional arguments the constructor got.
    stride_was_positional = vars(layer)["_positional_count"] >= 3
    if stride_was_positional and layer.channels == input_channels and not is_usual:
        note(
            f"layer {name!r} gives {layer.channels} channel(s) from a {'x'.join(map(str, kernel))} kernel at stride "
            f"{layer.stride}, but its numbers look like PyTorch's order. tipe infers the input's channels: write "
            f"{type(layer).__name__}({layer.kernel_size}, {layer.stride}). If it is what you meant, write "
            f"stride={layer.stride}"
        )


@counts_positional_arguments
class Conv2d(Layer, stem="conv"):
    """A 2D convolution (strictly a cross-correlation, as in PyTorch).

    It takes (inputs, height, width) to (channels, new height, new width), where

        new height = (height + top + bottom - dilation * (kernel_size - 1) - 1) // stride + 1

    and likewise for the width. The weight has the shape (channels, inputs // groups, kernel height, kernel width).

    The input's channels are inferred, so PyTorch's `Conv2d(1, 16, 3)` is `Conv2d(16, 3)` here. You get a warning if
    the numbers look like PyTorch's.

    Args:
        channels: The number of output channels.
        kernel_size: The size of the kernel: one number, or (height, width).
        stride: The step between windows: one number, or (vertical, horizontal).
        padding: The zeros added around the input: one number, (vertical, horizontal), or (top, left, bottom, right).
            "same" pads so that the output has ceil(size / stride) pixels, with any odd pixel at the bottom or right.
        dilation: The spacing of the kernel's taps: one number, or (vertical, horizontal).
        groups: The number of groups of channels that are convolved separately. It must divide both the input's and
            the output's channels. One group for each input channel makes a depthwise convolution.
        bias: Whether to add a learned bias to each output channel.
        init: How the weight is initialised: "he" or "glorot", both uniform.
        name: The layer's name. By default, a numbered one.

    Example:
        >>> tipe.Model([nn.Conv2d(16, 3)], (3, 32, 32)).output_shape
        (16, 30, 30)
        >>> tipe.Model([nn.Conv2d(16, 3, stride=2, padding="same")], (3, 32, 32)).output_shape
        (16, 16, 16)
    """

    channels: int
    kernel_size: Size
    stride: Size = 1
    padding: Size | str = 0
    dilation: Size = 1
    groups: int = 1
    bias: bool = True
    init: str = "he"

    def build(self, x: Symbol, name: str) -> Symbol:
        """Add the weight, the bias and the convolution to the graph, and return the output."""
        require_images(x, name)
        input_channels = x.shape[0]  # shapes leave out the batch
        kernel = check_pair("kernel_size", self.kernel_size)
        stride = check_pair("stride", self.stride)
        dilation = check_pair("dilation", self.dilation)
        warn_of_torch_order(self, input_channels, kernel, stride, name)
        if isinstance(self.padding, str) and self.padding == "same":
            padding = padding_sides(same_padding(x.shape[1:], kernel, stride, dilation))
        else:
            padding = padding_sides(self.padding)
        channels = check_int("channels", self.channels)
        # At least 1, so that with too many groups it is the op that explains the mistake.
        inputs_per_group = max(1, input_channels // check_int("groups", self.groups))
        # This stores a weight of that shape, initialised as `init` says, and any bias, and returns their names.
        weights = x.net.weights(name, (channels, inputs_per_group, *kernel), self.init, self.bias)
        return x.then(linear.Conv(stride, padding, dilation, self.groups), *weights, name=name)


class ConvTranspose2d(Layer, stem="up"):
    """A 2D transposed convolution, which is a learned upsampling by `stride`.

    It takes (inputs, height, width) to (channels, new height, new width), where

        new height = (height - 1) * stride - top - bottom + dilation * (kernel_size - 1) + output_padding + 1

    and likewise for the width. The weight has the shape (inputs, channels // groups, kernel height, kernel width).

    Args:
        channels: The number of output channels. The input's are inferred.
        kernel_size: The size of the kernel: one number, or (height, width).
        stride: The factor by which the image is enlarged: one number, or (vertical, horizontal).
        padding: The pixels cut from the output's edges: one number, (vertical, horizontal), or
            (top, left, bottom, right).
        output_padding: The pixels added at the output's bottom and right: one number, or (bottom, right).
        dilation: The spacing of the kernel's taps: one number, or (vertical, horizontal).
        groups: The number of groups of channels that are convolved separately. It must divide both the input's and
            the output's channels.
        bias: Whether to add a learned bias to each output channel.
        init: How the weight is initialised: "he" or "glorot", both uniform.
        name: The layer's name. By default, a numbered one.

    Example:
        >>> tipe.Model([nn.ConvTranspose2d(8, 2, stride=2)], (16, 7, 7)).output_shape
        (8, 14, 14)
    """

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
        """Add the weight, the bias and the transposed convolution to the graph, and return the output."""
        require_images(x, name)
        kernel = check_pair("kernel_size", self.kernel_size)
        stride = check_pair("stride", self.stride)
        dilation = check_pair("dilation", self.dilation)
        if check_int("channels", self.channels) % check_int("groups", self.groups):
            raise ShapeError(f"layer {name!r}: groups={self.groups} must divide its {self.channels} channels")
        padding = padding_sides(self.padding)
        output_padding = padding_sides(self.output_padding)[:2]  # (vertical, horizontal): added at the bottom and right
        op = linear.ConvTranspose(stride, padding, dilation, self.groups, output_padding)
        weight_shape = (x.shape[0], self.channels // self.groups, *kernel)  # x.shape[0] is the input's channels
        weights = x.net.transposed_weights(name, weight_shape, op, self.init, self.bias)
        return x.then(op, *weights, name=name)


class MaxPool2d(Layer, stem="pool"):
    """A pooling layer that takes the largest value in each window of each channel.

    It takes (channels, height, width) to (channels, new height, new width), where

        new height = (height + top + bottom - dilation * (kernel_size - 1) - 1) // stride + 1

    and likewise for the width.

    Args:
        kernel_size: The size of the window: one number, or (height, width).
        stride: The step between windows: one number, or (vertical, horizontal). By default, `kernel_size`.
        padding: The pixels added around the input, which never count as the largest: one number,
            (vertical, horizontal), or (top, left, bottom, right).
        dilation: The spacing of the window's pixels: one number, or (vertical, horizontal).
        ceil_mode: Whether to round the output's size up, which keeps a last window that overhangs the edge.
        name: The layer's name. By default, a numbered one.

    Example:
        >>> tipe.Model([nn.MaxPool2d(2)], (8, 7, 7)).output_shape
        (8, 3, 3)
        >>> tipe.Model([nn.MaxPool2d(2, ceil_mode=True)], (8, 7, 7)).output_shape
        (8, 4, 4)
    """

    kernel_size: Size
    stride: Size | None = None
    padding: Size = 0
    dilation: Size = 1
    ceil_mode: bool = False

    def build(self, x: Symbol, name: str) -> Symbol:
        """Add the max pooling to the graph, and return its output."""
        require_images(x, name)
        kernel, stride, padding = pooling_window(self)
        dilation = check_pair("dilation", self.dilation)
        return x.then(pooling.MaxPool(kernel, stride, padding, dilation, self.ceil_mode), name=name)


class AvgPool2d(Layer, stem="pool"):
    """A pooling layer that takes the mean of each window of each channel.

    It takes (channels, height, width) to (channels, new height, new width), where

        new height = (height + top + bottom - kernel_size) // stride + 1

    and likewise for the width.

    Args:
        kernel_size: The size of the window: one number, or (height, width).
        stride: The step between windows: one number, or (vertical, horizontal). By default, `kernel_size`.
        padding: The zeros added around the input: one number, (vertical, horizontal), or (top, left, bottom, right).
        ceil_mode: Whether to round the output's size up, which keeps a last window that overhangs the edge.
        count_include_pad: Whether the padding's zeros count towards the mean.
        name: The layer's name. By default, a numbered one.

    Example:
        >>> tipe.Model([nn.AvgPool2d(2)], (8, 32, 32)).output_shape
        (8, 16, 16)
    """

    kernel_size: Size
    stride: Size | None = None
    padding: Size = 0
    ceil_mode: bool = False
    count_include_pad: bool = True

    def build(self, x: Symbol, name: str) -> Symbol:
        """Add the average pooling to the graph, and return its output."""
        require_images(x, name)
        kernel, stride, padding = pooling_window(self)
        dilation = (1, 1)
        op = pooling.AveragePool(kernel, stride, padding, dilation, self.ceil_mode, self.count_include_pad)
        return x.then(op, name=name)


def pooling_window(layer: MaxPool2d | AvgPool2d) -> tuple[Pair, Pair, tuple[int, int, int, int]]:
    """Check a pooling layer's arguments, and return its kernel, stride and (top, left, bottom, right) padding."""
    kernel = check_pair("kernel_size", layer.kernel_size)
    stride = kernel if layer.stride is None else check_pair("stride", layer.stride)
    return kernel, stride, padding_sides(layer.padding)


class GlobalAvgPool2d(Layer, stem="pool"):
    """A pooling layer that takes the mean of each whole channel, like PyTorch's `AdaptiveAvgPool2d(1)`.

    It takes (channels, height, width) to (channels, 1, 1). Put `Flatten` between it and a `Dense`.

    Args:
        name: The layer's name. By default, a numbered one.

    Example:
        >>> tipe.Model([nn.GlobalAvgPool2d(), nn.Flatten()], (64, 7, 7)).output_shape
        (64,)
    """

    def build(self, x: Symbol, name: str) -> Symbol:
        """Add a mean over the height and width to the graph, and return its output."""
        require_images(x, name)
        return x.then(movement.Mean((1, 2)), name=name)  # an op's axes leave out the batch


class GlobalMaxPool2d(Layer, stem="pool"):
    """A pooling layer that takes the largest value of each whole channel, like PyTorch's `AdaptiveMaxPool2d(1)`.

    It takes (channels, height, width) to (channels, 1, 1). Put `Flatten` between it and a `Dense`.

    Args:
        name: The layer's name. By default, a numbered one.
    """

    def build(self, x: Symbol, name: str) -> Symbol:
        """Add a max pooling whose window is the whole image to the graph, and return its output."""
        require_images(x, name)
        _, height, width = x.shape
        return x.then(pooling.MaxPool(kernel=(height, width), stride=(1, 1)), name=name)


class Normalize(Layer):
    """A layer that standardises its input with fixed numbers: `y = (x - mean) / std`.

    It does the job of torchvision's `Normalize` transform, but is part of the model, so it is saved and exported
    with it. It learns nothing, and keeps the input's shape.

    Args:
        mean: The value to subtract: one number, or one for each channel.
        std: The value to divide by: one number, or one for each channel. It must not be 0.
        axis: The axis of the channels, counting the batch as 0.
        name: The layer's name. By default, a numbered one.

    Example:
        >>> model = tipe.Model([nn.Normalize(mean=[1, 2], std=0.5)], (2,))
        >>> model.predict(np.array([[2.0, 2.0]])).tolist()
        [[2.0, 0.0]]
    """

    mean: float | Sequence[float]
    std: float | Sequence[float]
    axis: int = 1

    def build(self, x: Symbol, name: str) -> Symbol:
        """Add the two constants, the subtraction and the division to the graph, and return the output."""
        shape = shape_along(x, self.axis, name)  # such as (channels, 1, 1)
        mean = x.net.store(f"{name}.mean", self._checked_values("mean", shape), "constant")
        centred = x.then(arithmetic.Sub(), mean, name=f"{name}.centre")
        std = x.net.store(f"{name}.std", self._checked_values("std", shape), "constant")
        return centred.then(arithmetic.Div(), std, name=name)

    def _checked_values(self, argument: str, shape: Shape) -> np.ndarray:
        """Check the layer's "mean" or "std", as `argument` says, and return it as float32 that broadcasts to `shape`.

        `shape` is (channels, 1, ...).
        """
        channels = shape[0]
        values = as_float32(as_array(np.ravel(getattr(self, argument)), argument))
        divides_by_zero = argument == "std" and 0 in values
        if values.size not in (1, channels) or not np.isfinite(values).all() or divides_by_zero:
            raise ArgumentError(
                f"{argument} is {values}, but the input has {channels} channel(s): "
                "give one finite number, or one for each, and no std of 0"
            )
        return values.reshape(-1, *shape[1:])


class Bias(Layer):
    """A layer that adds a learned bias, which starts at zero: `y = x + bias`. It keeps the input's shape.

    Args:
        axis: The axis along which the bias varies, counting the batch as 0. The default gives one number for each
            channel. None gives one for each element of a sample, as in a position embedding.
        name: The layer's name. By default, a numbered one.
    """

    axis: int | None = 1

    def build(self, x: Symbol, name: str) -> Symbol:
        """Add the bias and the addition to the graph, and return the output."""
        # Without an `axis`, each element of a sample has its own bias. With one, each index along that axis has, so the
        # shape is such as (channels, 1, 1).
        shape = x.shape if self.axis is None else shape_along(x, self.axis, name)
        bias = x.net.store(f"{name}.bias", np.zeros(shape), "parameter")
        return x.then(arithmetic.Add(), bias, name=name)


class Scale(Layer):
    """A layer that multiplies by a learned weight, like LayerScale: `y = x * weight`. It keeps the input's shape.

    Args:
        axis: The axis along which the weight varies, counting the batch as 0. The default gives one number for each
            channel. None gives one for each element of a sample.
        value: The weight's initial value.
        name: The layer's name. By default, a numbered one.
    """

    axis: int | None = 1
    value: float = 1.0

    def build(self, x: Symbol, name: str) -> Symbol:
        """Add the weight and the multiplication to the graph, and return the output."""
        # Without an `axis`, each element of a sample has its own factor. With one, each index along that axis has, so
        # the shape is such as (channels, 1, 1).
        shape = x.shape if self.axis is None else shape_along(x, self.axis, name)
        initial_values = np.full(shape, finite_number("value", self.value))
        weight = x.net.store(f"{name}.weight", initial_values, "parameter")
        return x.then(arithmetic.Mul(), weight, name=name)


class PReLU(Layer):
    """A leaky ReLU that learns a slope for each channel: `y = x if x > 0 else slope * x`.

    It keeps the input's shape.

    Args:
        slope: The initial slope for negative inputs, between -1 and 1. The number of channels is inferred.
        name: The layer's name. By default, a numbered one.
    """

    slope: float = 0.25

    def build(self, x: Symbol, name: str) -> Symbol:
        """Add the slopes and the activation to the graph, and return the output."""
        # There is a slope for each channel, which is axis 1 counting the batch.
        # This catches PyTorch's PReLU(32), whose number of channels would be taken for the slope here.
        slope = check_float("slope (the channels are inferred, and not given)", self.slope, -1, 1, "()")
        initial_slopes = np.full(shape_along(x, 1, name), slope)
        slopes = x.net.store(f"{name}.weight", initial_slopes, "parameter")
        return x.then(arithmetic.PRelu(), slopes, name=name)


class Dropout(Layer):
    """A layer that, in training, zeroes random elements and multiplies the others by 1 / (1 - p).

    In prediction and evaluation, it passes its input on unchanged.

    Args:
        p: The probability that an element is zeroed. It must be at least 0, and below 1.
        name: The layer's name. By default, a numbered one.
    """

    p: float = 0.5

    def build(self, x: Symbol, name: str) -> Symbol:
        """Add the dropout to the graph, and return its output."""
        return x.then(activation.Dropout(self.p), name=name)
