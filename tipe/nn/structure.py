"""Layers that reshape, branch and join."""

import math
from collections.abc import Sequence

from tipe.errors import ArgumentError, ShapeError, instance, one_of, pair, whole
from tipe.graph import check_shape
from tipe.nn.layers import Size, need_images
from tipe.nn.symbol import Block, Layer, Symbol, apply, sides
from tipe.ops import arithmetic, movement, resizing


class Flatten(Layer):
    """Makes each sample a vector, in C, H, W order."""

    def build(self, x: Symbol, name: str) -> Symbol:
        return x.then(movement.Reshape((math.prod(x.shape),)), name=name)


class Reshape(Layer):
    """Gives each sample a new `shape`, in which one size may be -1."""

    shape: Sequence[int]

    def build(self, x: Symbol, name: str) -> Symbol:
        sizes = movement.Reshape(self.shape).to  # type: ignore[arg-type]
        if sizes.count(-1) == 1 and (known := -math.prod(sizes)) > 0 and math.prod(x.shape) % known == 0:
            sizes = tuple(math.prod(x.shape) // known if size == -1 else size for size in sizes)
        return x.then(movement.Reshape(sizes), name=name)


class Transpose(Layer):
    """Puts the axes in `order`, which starts with the batch, 0: (0, 2, 3, 1) moves the channels last."""

    order: Sequence[int]

    def build(self, x: Symbol, name: str) -> Symbol:
        if not isinstance(self.order, tuple | list) or list(self.order[:1]) != [0]:
            raise ArgumentError(f"order must list the axes, starting with the batch, 0; found {self.order!r}")
        return x.then(movement.Transpose(tuple(x.axis(axis, name) for axis in self.order[1:])), name=name)


class Pad(Layer):
    """Pads images as `Conv2d` does. `mode` is "constant" (with `value`), "reflect" or "edge"."""

    padding: Size
    mode: str = "constant"
    value: float = 0.0

    def build(self, x: Symbol, name: str) -> Symbol:
        need_images(x, name)
        top, left, bottom, right = sides(self.padding)
        return x.then(movement.Pad((0, top, left), (0, bottom, right), self.mode, self.value), name=name)


class Upsample(Layer):
    """Enlarges images by a whole `factor`. `mode` is "nearest" or "bilinear", as in PyTorch."""

    factor: Size = 2
    mode: str = "nearest"
    align_corners: bool = False

    def build(self, x: Symbol, name: str) -> Symbol:
        need_images(x, name)
        down, across = pair("factor", self.factor)
        return Resize((x.shape[1] * down, x.shape[2] * across), self.mode, self.align_corners).build(x, name)


class Resize(Layer):
    """Brings images to any `size`. `mode` is "bilinear" or "nearest", as in PyTorch."""

    size: Size
    mode: str = "bilinear"
    align_corners: bool = False

    def build(self, x: Symbol, name: str) -> Symbol:
        need_images(x, name)
        instance("align_corners", self.align_corners, bool, "True or False")
        check_shape(sizes := (x.shape[0], *pair("size", self.size)), f"the output of layer {name!r}")
        if one_of("mode", self.mode, ["nearest", "bilinear"]) == "bilinear":
            return x.then(resizing.Resize(sizes, "align_corners" if self.align_corners else "half_pixel"), name=name)
        if self.align_corners:
            raise ArgumentError('align_corners needs mode="bilinear"')
        if not (sizes[1] % x.shape[1] or sizes[2] % x.shape[2]):
            return x.then(movement.Upsample((1, sizes[1] // x.shape[1], sizes[2] // x.shape[2])), name=name)
        for axis in (1, 2):
            x = x.then(
                movement.Take(axis, tuple(i * x.shape[axis] // sizes[axis] for i in range(sizes[axis]))), name=name
            )
        return x


class Sequential(Layer, stem="block"):
    """Layers, functions and lists, one after another. A `name` goes in front of the names inside."""

    layers: tuple[Block, ...] = ()

    def __init__(self, *layers: Block, name: str | None = None) -> None:
        object.__setattr__(self, "layers", layers)
        super().__init__(name=name)

    def build(self, x: Symbol, name: str) -> Symbol:
        outer = x.net.prefix
        x.net.prefix = outer if self.name is None else f"{name}."
        try:
            return apply(self.layers, x)
        finally:
            x.net.prefix = outer


class Residual(Layer, stem="add"):
    """body(x) + shortcut(x). The shortcut is x itself unless one is given."""

    body: Block
    shortcut: Block = ()

    def build(self, x: Symbol, name: str) -> Symbol:
        body, shortcut = apply(self.body, x), apply(self.shortcut, x)
        if body.shape != shortcut.shape:
            raise ShapeError(f"layer {name!r}: the body gives {body.shape}, but the shortcut gives {shortcut.shape}")
        return body.then(arithmetic.Add(), shortcut.name, name=name)


class Concat(Layer):
    """Runs each branch on the input, and joins the results along `axis`. An empty branch is the input."""

    branches: tuple[Block, ...] = ()
    axis: int = 1

    def __init__(self, *branches: Block, axis: int = 1, name: str | None = None) -> None:
        object.__setattr__(self, "branches", branches)
        object.__setattr__(self, "axis", axis)
        super().__init__(name=name)

    def build(self, x: Symbol, name: str) -> Symbol:
        return join([apply(branch, x) for branch in self.branches], self.axis, name)


def concat(parts: Sequence[Symbol], axis: int = 1) -> Symbol:
    """Join symbols along `axis`."""
    return join(parts, axis, None)


def join(parts: Sequence[Symbol], axis: int, name: str | None) -> Symbol:
    if not isinstance(parts, tuple | list) or not parts or not all(isinstance(part, Symbol) for part in parts):
        raise ArgumentError(f"expected a list of symbols to join, found {parts!r:.80}")
    first, name = parts[0], name or parts[0].net.title("concat")
    return first.then(movement.Concat(first.axis(axis, name)), *(part.name for part in parts[1:]), name=name)


def split(x: Symbol, parts: int | Sequence[int], axis: int = 1) -> list[Symbol]:
    """Cut `x` along `axis` into a number of equal parts, or into parts of the listed sizes."""
    instance("x", x, Symbol, "a Symbol")
    axis = x.axis(axis, "split")
    length = x.shape[axis]
    if isinstance(parts, Sequence):
        sizes = [whole("each of parts", size) for size in parts]
    else:
        sizes = [length // whole("parts", parts)] * min(parts, length)
    if sum(sizes) != length:
        raise ShapeError(f"cannot split the {length} elements along axis {axis + 1} of {x.shape} into {parts}")
    cuts = [movement.Slice(axis, sum(sizes[:i]), size) for i, size in enumerate(sizes)]
    return [x.then(cut, name=x.net.title("split")) for cut in cuts]
