"""Layers that normalise their input by statistics of the batch or of each sample. All keep the input's shape."""

import math

import numpy as np

from tipe.errors import ArgumentError, ShapeError, check_float, check_int, check_type
from tipe.nn.layer import Layer
from tipe.nn.layers import require_images
from tipe.nn.symbol import Symbol
from tipe.ops import arithmetic, movement, normalization


class BatchNorm(Layer, stem="bn"):
    """Batch normalisation standardises each channel over the batch, like PyTorch's `BatchNorm1d`, `2d` and `3d`.

        y = (x - mean) / sqrt(variance + eps) * weight + bias

    The input is (channels, ...) or (features,), and keeps its shape. The number of channels is inferred.
    Training uses the batch's mean and variance, and keeps running averages of them as PyTorch does. Prediction uses
    the running averages, and so does a frozen layer. `weight` starts at 1, and `bias` at 0.

    Args:
        eps: A small number added to the variance, which prevents a division by zero.
        momentum: The share of each batch in the running averages: `(1 - momentum) * running + momentum * batch`.
            Keras's momentum is 1 minus this.
        name: The layer's name. By default, a numbered one.

    Example:
        >>> model = tipe.Model([nn.Conv2d(8, 3, bias=False), nn.BatchNorm(), nn.ReLU()], (3, 32, 32))
        >>> list(model.statistics())
        ['bn1.running_mean', 'bn1.running_var']
    """

    eps: float = 1e-5
    momentum: float = 0.1

    def build(self, x: Symbol, name: str) -> Symbol:
        """Add the weight, the bias, the running statistics and the normalisation to the graph. Return the output."""
        # This catches PyTorch's BatchNorm2d(64), whose number of channels would be taken for eps here.
        check_float("eps (the channels are inferred, and not given)", self.eps, 0, 1)
        shape = x.shape[:1]  # (channels,), since shapes leave out the batch
        weight = x.net.store(f"{name}.weight", np.ones(shape), "parameter")
        bias = x.net.store(f"{name}.bias", np.zeros(shape), "parameter")
        mean = x.net.store(f"{name}.running_mean", np.zeros(shape), "statistic")
        variance = x.net.store(f"{name}.running_var", np.ones(shape), "statistic")
        return x.then(normalization.BatchNorm(self.eps, self.momentum), weight, bias, mean, variance, name=name)


class LocalResponseNorm(Layer, stem="lrn"):
    """AlexNet's local response normalisation damps each value by those of the neighbouring channels.

        y = x / (k + alpha * mean(x**2 over `size` neighbouring channels)) ** beta

    The input is (channels, height, width), and keeps its shape. The layer has no weights.

    Args:
        size: The number of channels in the window, which is centred on each channel. It must be odd.
        alpha: The factor of the mean square.
        beta: The exponent.
        k: The constant that is added.
        name: The layer's name. By default, a numbered one.
    """

    size: int = 5
    alpha: float = 1e-4
    beta: float = 0.75
    k: float = 1.0

    def build(self, x: Symbol, name: str) -> Symbol:
        """Add the normalisation over the channels to the graph, and return its output."""
        require_images(x, name)
        if check_int("size", self.size) % 2 == 0:  # PyTorch and ONNX centre an even window differently
            raise ArgumentError(f"size must be odd, not {self.size}")
        # An op's axes leave out the batch, so axis 0 is the channels.
        op = normalization.LocalResponseNorm(axis=0, size=self.size, alpha=self.alpha, beta=self.beta, bias=self.k)
        return x.then(op, name=name)


class LayerNorm(Layer, stem="norm"):
    """Layer normalisation standardises each sample along one axis.

        y = (x - mean) / sqrt(variance + eps) * weight + bias

    The input keeps its shape. `weight` and `bias` have one number for each index of the axis, whose size is inferred.
    The layer does the same in training and in prediction.

    Args:
        eps: A small number added to the variance, which prevents a division by zero.
        axis: The axis that the mean and variance are taken over, counting the batch as 0. For images, 1 normalises
            each pixel's channels, as ConvNeXt does.
        affine: Whether to learn `weight` and `bias`.
        name: The layer's name. By default, a numbered one.

    Example:
        >>> tipe.Model([nn.LayerNorm(axis=1)], (8, 16, 16)).output_shape
        (8, 16, 16)
    """

    eps: float = 1e-5
    axis: int = -1
    affine: bool = True

    def build(self, x: Symbol, name: str) -> Symbol:
        """Add the standardisation, and any scale and shift, to the graph. Return the output."""
        axis_index = x.axis(self.axis, name)  # from an axis that counts the batch to one that does not
        standardized = x.then(standardize_op(axis_index, self.eps), name=name)
        return scale_and_shift(standardized, axis_index, self.affine, name)


class GroupNorm(Layer, stem="norm"):
    """Group normalisation standardises each sample over groups of its channels.

        y = (x - mean) / sqrt(variance + eps) * weight + bias

    The input is (channels, ...), and keeps its shape. The mean and variance are taken over all the channels and pixels
    of a group, while `weight` and `bias` have one number for each channel. The layer does the same in training and in
    prediction, whatever the batch size.

    Args:
        groups: The number of groups. It must divide the number of channels, which is inferred.
        eps: A small number added to the variance, which prevents a division by zero.
        affine: Whether to learn `weight` and `bias`.
        name: The layer's name. By default, a numbered one.

    Example:
        >>> tipe.Model([nn.GroupNorm(4)], (32, 8, 8)).output_shape
        (32, 8, 8)
    """

    groups: int
    eps: float = 1e-5
    affine: bool = True

    def build(self, x: Symbol, name: str) -> Symbol:
        """Reshape `x` to one row for each group, standardise the rows, reshape back, and add any scale and shift.

        Shapes and axes leave out the batch, so `x.shape[0]` is the channels. `x.then(op)` adds a node to the graph.
        """
        if x.shape[0] % check_int("groups", self.groups):
            raise ShapeError(f"layer {name!r}: {self.groups} groups do not divide the channels of {x.shape}")
        group_size = math.prod(x.shape) // self.groups
        rows = x.then(movement.Reshape((self.groups, group_size)), name=f"{name}.groups")
        rows = rows.then(standardize_op(1, self.eps), name=name)
        standardized = rows.then(movement.Reshape(x.shape), name=f"{name}.channels")
        return scale_and_shift(standardized, 0, self.affine, name)


class InstanceNorm(Layer, stem="norm"):
    """Instance normalisation standardises each channel of each sample, like PyTorch's `InstanceNorm1d` to `3d`.

        y = (x - mean) / sqrt(variance + eps)

    The input is (channels, ...), and keeps its shape. The mean and variance are taken over all the axes after the
    channels, both in training and in prediction.

    Args:
        eps: A small number added to the variance, which prevents a division by zero.
        affine: Whether to learn a scale and a shift for each channel. As in PyTorch, the default is not to.
        name: The layer's name. By default, a numbered one.
    """

    eps: float = 1e-5
    affine: bool = False

    def build(self, x: Symbol, name: str) -> Symbol:
        """Add a `GroupNorm` with one group for each channel to the graph, and return its output."""
        if len(x.shape) < 2:
            raise ShapeError(f"layer {name!r} needs channels and at least one more axis, but gets {x.shape}")
        return GroupNorm(x.shape[0], self.eps, self.affine).build(x, name)


def standardize_op(axis_index: int, eps: float) -> normalization.Standardize:
    """Return the op that gives a mean of 0 and a variance of 1 along an axis, which does not count the batch."""
    eps = check_float("eps (the sizes are inferred, and not given)", eps, 0, 1)  # catches PyTorch's LayerNorm(64)
    return normalization.Standardize(axis_index, eps)


def scale_and_shift(x: Symbol, axis_index: int, affine: bool, name: str) -> Symbol:
    """Return `x * weight + bias` if `affine`, and otherwise `x`.

    The learned weight and bias start at 1 and 0, and vary along `axis_index`, which does not count the batch.
    """
    check_type("affine", affine, bool, "True or False")
    later_axes = len(x.shape) - axis_index - 1
    shape = (x.shape[axis_index],) + (1,) * later_axes
    if not affine:
        return x
    weight = x.net.store(f"{name}.weight", np.ones(shape), "parameter")
    scaled = x.then(arithmetic.Mul(), weight, name=f"{name}.mul")
    bias = x.net.store(f"{name}.bias", np.zeros(shape), "parameter")
    return scaled.then(arithmetic.Add(), bias, name=f"{name}.add")
