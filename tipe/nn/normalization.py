"""Layers that rescale by a statistic."""

import math

import numpy as np

from tipe.errors import ArgumentError, ShapeError, instance, real, whole
from tipe.nn.layers import need_images
from tipe.nn.symbol import Layer, Symbol
from tipe.ops import arithmetic, movement, normalization


class BatchNorm(Layer, stem="bn"):
    """Batch normalisation of images or vectors, with running statistics as PyTorch keeps them."""

    eps: float = 1e-5
    momentum: float = 0.1

    def build(self, x: Symbol, name: str) -> Symbol:
        real("eps (the channels are inferred, and not given)", self.eps, 0, 1)
        parts = [("weight", 1, "parameter"), ("bias", 0, "parameter")]
        parts += [("running_mean", 0, "statistic"), ("running_var", 1, "statistic")]
        tensors = [x.net.store(f"{name}.{part}", np.full(x.shape[:1], value), role) for part, value, role in parts]
        return x.then(normalization.BatchNorm(self.eps, self.momentum), *tensors, name=name)


class LocalResponseNorm(Layer, stem="lrn"):
    """Divides by (k + alpha * the mean square of `size` neighbouring channels) ** beta."""

    size: int = 5
    alpha: float = 1e-4
    beta: float = 0.75
    k: float = 1.0

    def build(self, x: Symbol, name: str) -> Symbol:
        need_images(x, name)
        if whole("size", self.size) % 2 == 0:  # PyTorch and ONNX centre an even window differently
            raise ArgumentError(f"size must be odd, not {self.size}")
        return x.then(normalization.LocalResponseNorm(0, self.size, self.alpha, self.beta, self.k), name=name)


class LayerNorm(Layer, stem="norm"):
    """Standardises along one `axis`, and then scales and shifts each index of it. With 1, it is ConvNeXt's."""

    eps: float = 1e-5
    axis: int = -1
    affine: bool = True

    def build(self, x: Symbol, name: str) -> Symbol:
        axis = x.axis(self.axis, name)
        return with_affine(x.then(standardize(axis, self.eps), name=name), axis, self.affine, name)


class GroupNorm(Layer, stem="norm"):
    """Standardises each of `groups` groups of a sample's channels, and then scales and shifts each channel."""

    groups: int
    eps: float = 1e-5
    affine: bool = True

    def build(self, x: Symbol, name: str) -> Symbol:
        if x.shape[0] % whole("groups", self.groups):
            raise ShapeError(f"layer {name!r}: {self.groups} groups do not divide the channels of {x.shape}")
        rows = x.then(movement.Reshape((self.groups, math.prod(x.shape) // self.groups)), name=f"{name}.groups")
        y = rows.then(standardize(1, self.eps), name=name).then(movement.Reshape(x.shape), name=f"{name}.channels")
        return with_affine(y, 0, self.affine, name)


class InstanceNorm(Layer, stem="norm"):
    """Standardises each channel of each image. As in PyTorch, it learns a scale and a shift only if `affine`."""

    eps: float = 1e-5
    affine: bool = False

    def build(self, x: Symbol, name: str) -> Symbol:
        need_images(x, name)
        return GroupNorm(x.shape[0], self.eps, self.affine).build(x, name)


def standardize(axis: int, eps: float) -> normalization.Standardize:
    return normalization.Standardize(axis, real("eps (the sizes are inferred, and not given)", eps, 0, 1))


def with_affine(x: Symbol, axis: int, affine: bool, name: str) -> Symbol:
    instance("affine", affine, bool, "True or False")
    shape = (x.shape[axis], *[1] * (len(x.shape) - axis - 1))
    if not affine:
        return x
    for part, value, op in [("weight", 1, arithmetic.Mul()), ("bias", 0, arithmetic.Add())]:
        stored = x.net.store(f"{name}.{part}", np.full(shape, value), "parameter")
        x = x.then(op, stored, name=f"{name}.{op.kind.lower()}")
    return x
