"""Convolution and pooling of signals, (channels, length), and of volumes, (channels, depth, height, width).

`BatchNorm`, `GroupNorm`, `InstanceNorm` and `LayerNorm` take these shapes as they are.
"""

from typing import ClassVar

from tipe.errors import ArgumentError, ShapeError, check_int
from tipe.graph import Shape
from tipe.nn.layer import Layer
from tipe.nn.layers import Size, counts_positional_arguments, warn_of_torch_order
from tipe.nn.symbol import Symbol
from tipe.ops import movement, volumes
from tipe.ops.window import same_padding

SHAPES = {1: "(channels, length)", 3: "(channels, depth, height, width)"}


class WindowLayer(Layer):
    """The base of layers whose window slides over one axis or three."""

    axes: ClassVar[int]

    def check_input(self, x: Symbol, name: str) -> None:
        """Raise a ShapeError unless each sample of `x` has channels and then the layer's axes."""
        if len(x.shape) != 1 + self.axes:
            raise ShapeError(f"layer {name!r} needs samples of shape {SHAPES[self.axes]}, but gets {x.shape}")

    def for_each_axis(self, argument: str, value: object) -> Shape:
        """Return an argument that is one positive number, or one for each axis, as a tuple with one for each."""
        sizes = value if isinstance(value, tuple | list) else [value] * self.axes
        if len(sizes) != self.axes:
            raise ArgumentError(f"{argument} must be one number, or one for each of {self.axes} axes, not {value!r}")
        return tuple(check_int(argument, size) for size in sizes)

    def both_ends(self, padding: object) -> Shape:
        """Return padding as the amounts before each axis and then those after, given one, one for each axis, or all."""
        sizes = list(padding) if isinstance(padding, tuple | list) else [padding]
        if len(sizes) not in (1, self.axes, 2 * self.axes):
            raise ArgumentError(f"padding must be one number, one for each axis, or one for each end, not {padding!r}")
        return tuple(check_int("padding", size, 0) for size in sizes * (2 * self.axes // len(sizes)))


@counts_positional_arguments
class Convolution(WindowLayer):
    """What `Conv1d` and `Conv3d` share."""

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
        self.check_input(x, name)
        kernel = self.for_each_axis("kernel_size", self.kernel_size)
        stride = self.for_each_axis("stride", self.stride)
        dilation = self.for_each_axis("dilation", self.dilation)
        warn_of_torch_order(self, x.shape[0], kernel, stride, name)
        if isinstance(self.padding, str) and self.padding == "same":
            padding = same_padding(x.shape[1:], kernel, stride, dilation)
        else:
            padding = self.both_ends(self.padding)
        # At least 1, so that with too many groups it is the op that explains the mistake.
        inputs_per_group = max(1, x.shape[0] // check_int("groups", self.groups))
        weight_shape = (check_int("channels", self.channels), inputs_per_group, *kernel)
        weights = x.net.weights(name, weight_shape, self.init, self.bias)
        return x.then(volumes.ConvNd(stride, padding, dilation, self.groups), *weights, name=name)


class Conv1d(Convolution, stem="conv"):
    """A 1D convolution, which takes (inputs, length) to (channels, new length), where

        new length = (length + left + right - dilation * (kernel_size - 1) - 1) // stride + 1

    The weight has the shape (channels, inputs // groups, kernel_size). The input's channels are inferred, so PyTorch's
    `Conv1d(1, 16, 3)` is `Conv1d(16, 3)` here.

    Args:
        channels: The number of output channels.
        kernel_size: The length of the kernel.
        stride: The step between windows.
        padding: The zeros added at the ends: one number, or (left, right), which may make it causal. "same" pads so
            that the output has ceil(length / stride) elements.
        dilation: The spacing of the kernel's taps.
        groups: The number of groups of channels that are convolved separately.
        bias: Whether to add a learned bias to each output channel.
        init: How the weight is initialised: "he" or "glorot", both uniform.
        name: The layer's name. By default, a numbered one.

    Example:
        >>> tipe.Model([nn.Conv1d(16, 5, stride=2, padding=2)], (3, 100)).output_shape
        (16, 50)
    """

    axes: ClassVar = 1


class Conv3d(Convolution, stem="conv"):
    """A 3D convolution, which takes (inputs, depth, height, width) to (channels, new depth, new height, new width).

    Each new size follows as in `Conv2d`. The weight has the shape (channels, inputs // groups, *kernel_size). The
    input's channels are inferred, so PyTorch's `Conv3d(1, 16, 3)` is `Conv3d(16, 3)` here.

    Args:
        channels: The number of output channels.
        kernel_size: The size of the kernel: one number, or (depth, height, width).
        stride: The step between windows: one number, or three.
        padding: The zeros added around the input: one number, three, or six (those before each axis, and then those
            after). "same" pads so that each size becomes ceil(size / stride).
        dilation: The spacing of the kernel's taps: one number, or three.
        groups: The number of groups of channels that are convolved separately.
        bias: Whether to add a learned bias to each output channel.
        init: How the weight is initialised: "he" or "glorot", both uniform.
        name: The layer's name. By default, a numbered one.

    Example:
        >>> tipe.Model([nn.Conv3d(8, 3, padding=1)], (1, 16, 32, 32)).output_shape
        (8, 16, 32, 32)
    """

    axes: ClassVar = 3


class MaxPooling(WindowLayer):
    """What `MaxPool1d` and `MaxPool3d` share."""

    kernel_size: Size
    stride: Size | None = None
    padding: Size = 0
    dilation: Size = 1
    ceil_mode: bool = False

    def build(self, x: Symbol, name: str) -> Symbol:
        """Add the max pooling to the graph, and return its output."""
        self.check_input(x, name)
        kernel = self.for_each_axis("kernel_size", self.kernel_size)
        stride = kernel if self.stride is None else self.for_each_axis("stride", self.stride)
        dilation = self.for_each_axis("dilation", self.dilation)
        op = volumes.MaxPoolNd(stride, self.both_ends(self.padding), dilation, kernel, self.ceil_mode)
        return x.then(op, name=name)


class AveragePooling(WindowLayer):
    """What `AvgPool1d` and `AvgPool3d` share."""

    kernel_size: Size
    stride: Size | None = None
    padding: Size = 0
    ceil_mode: bool = False
    count_include_pad: bool = True

    def build(self, x: Symbol, name: str) -> Symbol:
        """Add the average pooling to the graph, and return its output."""
        self.check_input(x, name)
        kernel = self.for_each_axis("kernel_size", self.kernel_size)
        stride = kernel if self.stride is None else self.for_each_axis("stride", self.stride)
        padding = self.both_ends(self.padding)
        op = volumes.AveragePoolNd(stride, padding, (1,) * self.axes, kernel, self.ceil_mode, self.count_include_pad)
        return x.then(op, name=name)


class GlobalAveragePooling(WindowLayer):
    """What `GlobalAvgPool1d` and `GlobalAvgPool3d` share."""

    def build(self, x: Symbol, name: str) -> Symbol:
        """Add a mean over all the axes but the channels to the graph, and return its output."""
        self.check_input(x, name)
        return x.then(movement.Mean(tuple(range(1, len(x.shape)))), name=name)


class GlobalMaxPooling(WindowLayer):
    """What `GlobalMaxPool1d` and `GlobalMaxPool3d` share."""

    def build(self, x: Symbol, name: str) -> Symbol:
        """Add a max pooling whose window is the whole sample to the graph, and return its output."""
        self.check_input(x, name)
        ones = (1,) * self.axes
        return x.then(volumes.MaxPoolNd(ones, (0,) * 2 * self.axes, ones, x.shape[1:]), name=name)


class MaxPool1d(MaxPooling, stem="pool"):
    """A pooling layer that takes the largest value in each window of each channel of a signal.

    It takes (channels, length) to new sizes that follow as in `MaxPool2d`.

    Args:
        kernel_size: The size of the window.
        stride: The step between windows. By default, `kernel_size`.
        padding: The elements added at the ends, which never count as the largest. It is given as for `Conv1d`.
        dilation: The spacing of the window's elements.
        ceil_mode: Whether to round the output's size up, which keeps a last window that overhangs the edge.
        name: The layer's name. By default, a numbered one.
    """

    axes: ClassVar = 1


class AvgPool1d(AveragePooling, stem="pool"):
    """A pooling layer that takes the mean of each window of each channel of a signal.

    It takes (channels, length) to new sizes that follow as in `AvgPool2d`.

    Args:
        kernel_size: The size of the window.
        stride: The step between windows. By default, `kernel_size`.
        padding: The zeros added at the ends. It is given as for `Conv1d`.
        ceil_mode: Whether to round the output's size up, which keeps a last window that overhangs the edge.
        count_include_pad: Whether the padding's zeros count towards the mean.
        name: The layer's name. By default, a numbered one.
    """

    axes: ClassVar = 1


class GlobalAvgPool1d(GlobalAveragePooling, stem="pool"):
    """A pooling layer that takes the mean of each whole channel, from (channels, length) to (channels, 1).

    Args:
        name: The layer's name. By default, a numbered one.
    """

    axes: ClassVar = 1


class GlobalMaxPool1d(GlobalMaxPooling, stem="pool"):
    """A pooling layer that takes each whole channel's maximum, from (channels, length) to (channels, 1).

    Args:
        name: The layer's name. By default, a numbered one.
    """

    axes: ClassVar = 1


class MaxPool3d(MaxPooling, stem="pool"):
    """A pooling layer that takes the largest value in each window of each channel of a volume.

    It takes (channels, depth, height, width) to new sizes that follow as in `MaxPool2d`.

    Args:
        kernel_size: The size of the window: one number, or three.
        stride: The step between windows: one number, or three. By default, `kernel_size`.
        padding: The elements added at the ends, which never count as the largest. It is given as for `Conv3d`.
        dilation: The spacing of the window's elements: one number, or three.
        ceil_mode: Whether to round the output's size up, which keeps a last window that overhangs the edge.
        name: The layer's name. By default, a numbered one.
    """

    axes: ClassVar = 3


class AvgPool3d(AveragePooling, stem="pool"):
    """A pooling layer that takes the mean of each window of each channel of a volume.

    It takes (channels, depth, height, width) to new sizes that follow as in `AvgPool2d`.

    Args:
        kernel_size: The size of the window: one number, or three.
        stride: The step between windows: one number, or three. By default, `kernel_size`.
        padding: The zeros added at the ends. It is given as for `Conv3d`.
        ceil_mode: Whether to round the output's size up, which keeps a last window that overhangs the edge.
        count_include_pad: Whether the padding's zeros count towards the mean.
        name: The layer's name. By default, a numbered one.
    """

    axes: ClassVar = 3


class GlobalAvgPool3d(GlobalAveragePooling, stem="pool"):
    """A pooling layer that takes the mean of each whole channel.

    It takes (channels, depth, height, width) to (channels, 1, 1, 1).

    Args:
        name: The layer's name. By default, a numbered one.
    """

    axes: ClassVar = 3


class GlobalMaxPool3d(GlobalMaxPooling, stem="pool"):
    """A pooling layer that takes each whole channel's maximum.

    It takes (channels, depth, height, width) to (channels, 1, 1, 1).

    Args:
        name: The layer's name. By default, a numbered one.
    """

    axes: ClassVar = 3
