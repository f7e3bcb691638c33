"""Layers that reshape or resize their input, and those that chain, branch and join other layers.

Shapes leave out the batch, but axis numbers count it as 0. A *block* is a layer, a model, a function of a `Symbol`,
or a list of blocks.
"""

import math
from collections.abc import Sequence
from typing import ClassVar

from tipe.errors import ArgumentError, ShapeError, check_choice, check_int, check_pair, check_type
from tipe.graph import check_shape
from tipe.nn.layer import Block, Layer, apply, padding_sides
from tipe.nn.layers import Size, require_images
from tipe.nn.symbol import Symbol, reshape_op, transpose_op
from tipe.ops import arithmetic, movement, resizing


class Flatten(Layer):
    """A layer that makes each sample a vector.

    It takes (channels, height, width) to (channels * height * width,), in that order, as PyTorch does.

    Args:
        name: The layer's name. By default, a numbered one.

    Example:
        >>> tipe.Model([nn.Flatten()], (3, 4, 5)).output_shape
        (60,)
    """

    def build(self, x: Symbol, name: str) -> Symbol:
        """Add a reshape to one axis to the graph, and return its output."""
        size = math.prod(x.shape)
        return x.then(movement.Reshape((size,)), name=name)


class Reshape(Layer):
    """A layer that gives each sample a new shape, and keeps its elements in the same order.

    Args:
        shape: The new shape, without the batch. One size may be -1, and is then inferred.
        name: The layer's name. By default, a numbered one.

    Example:
        >>> tipe.Model([nn.Reshape((-1, 7, 7))], (392,)).output_shape
        (8, 7, 7)
    """

    shape: Sequence[int]

    def build(self, x: Symbol, name: str) -> Symbol:
        """Infer any size of -1, add the reshape to the graph, and return its output."""
        return x.then(reshape_op(x.shape, self.shape), name=name)


class Transpose(Layer):
    """A layer that reorders the axes, like PyTorch's `permute`.

    Args:
        order: The input's axes, in their new order. The first must be the batch, 0.
        name: The layer's name. By default, a numbered one.

    Example:
        >>> tipe.Model([nn.Transpose((0, 2, 3, 1))], (3, 32, 48)).output_shape  # moves the channels last
        (32, 48, 3)
    """

    order: Sequence[int]

    def build(self, x: Symbol, name: str) -> Symbol:
        """Add the transposition to the graph, and return its output."""
        return x.then(transpose_op(x, self.order, name), name=name)


class Pad(Layer):
    """A layer that adds pixels around images.

    It takes (channels, height, width) to (channels, top + height + bottom, left + width + right).

    Args:
        padding: The pixels to add: one number, (vertical, horizontal), or (top, left, bottom, right). This is the
            order of `Conv2d`, and not that of PyTorch's `pad`.
        mode: What fills the new pixels: "constant" is `value`, "reflect" mirrors the image about its outermost pixel,
            and "edge" repeats that pixel.
        value: The fill for the mode "constant".
        name: The layer's name. By default, a numbered one.

    Example:
        >>> tipe.Model([nn.Pad((1, 2), mode="reflect")], (3, 8, 8)).output_shape
        (3, 10, 12)
    """

    padding: Size
    mode: str = "constant"
    value: float = 0.0

    def build(self, x: Symbol, name: str) -> Symbol:
        """Add the padding to the graph, and return its output."""
        require_images(x, name)
        top, left, bottom, right = padding_sides(self.padding)
        # The axes are (channels, height, width), and the channels get no padding.
        op = movement.Pad(before=(0, top, left), after=(0, bottom, right), mode=self.mode, value=self.value)
        return x.then(op, name=name)


class Upsample(Layer):
    """A layer that enlarges images by a whole factor, like PyTorch's `Upsample(scale_factor=...)`.

    It takes (channels, height, width) to (channels, factor * height, factor * width). For other sizes, use `Resize`.
    Signals and volumes are enlarged along each of their axes too, by one factor and in the mode "nearest".

    Args:
        factor: The integer to enlarge by: one number, or (vertical, horizontal).
        mode: The interpolation, "nearest" or "bilinear".
        align_corners: Whether the centres of the corner pixels line up, rather than the images' outer edges.
            It needs the mode "bilinear".
        name: The layer's name. By default, a numbered one.

    Example:
        >>> tipe.Model([nn.Upsample(2)], (8, 7, 7)).output_shape
        (8, 14, 14)
    """

    factor: Size = 2
    mode: str = "nearest"
    align_corners: bool = False

    def build(self, x: Symbol, name: str) -> Symbol:
        """Add a `Resize` to the enlarged size to the graph, and return its output."""
        if len(x.shape) in (2, 4) and self.mode == "nearest":
            factors = (1, *[check_int("factor", self.factor)] * (len(x.shape) - 1))
            return x.then(movement.Upsample(factors), name=name)
        require_images(x, name)
        _, height, width = x.shape
        vertical_factor, horizontal_factor = check_pair("factor", self.factor)
        size = (height * vertical_factor, width * horizontal_factor)
        return Resize(size, self.mode, self.align_corners).build(x, name)


class PixelShuffle(Layer, stem="shuffle"):
    """A layer that enlarges images by moving channels into pixels, like PyTorch's `PixelShuffle`.

    It takes (channels * factor**2, height, width) to (channels, factor * height, factor * width).

    Args:
        factor: The integer to enlarge by.
        name: The layer's name. By default, a numbered one.

    Example:
        >>> tipe.Model([nn.PixelShuffle(2)], (12, 7, 7)).output_shape
        (3, 14, 14)
    """

    factor: int

    def build(self, x: Symbol, name: str) -> Symbol:
        """Add the rearrangement to the graph, and return its output."""
        require_images(x, name)
        return x.then(movement.DepthToSpace(check_int("factor", self.factor)), name=name)


class Resize(Layer):
    """A layer that enlarges or shrinks images to a given size, like PyTorch's `interpolate(size=...)`.

    It takes (channels, height, width) to (channels, *size), without antialiasing.

    Args:
        size: The output's size: one number for a square, or (height, width).
        mode: The interpolation, "bilinear" or "nearest".
        align_corners: Whether the centres of the corner pixels line up, rather than the images' outer edges.
            It needs the mode "bilinear".
        name: The layer's name. By default, a numbered one.

    Example:
        >>> tipe.Model([nn.Resize((20, 30))], (8, 7, 7)).output_shape
        (8, 20, 30)
    """

    size: Size
    mode: str = "bilinear"
    align_corners: bool = False

    def build(self, x: Symbol, name: str) -> Symbol:
        """Add the resizing to the graph, and return its output."""
        require_images(x, name)
        check_type("align_corners", self.align_corners, bool, "True or False")
        height, width = check_pair("size", self.size)
        output_shape = (x.shape[0], height, width)
        check_shape(output_shape, f"the output of layer {name!r}")
        check_choice("mode", self.mode, ["nearest", "bilinear"])
        if self.mode == "bilinear":
            # These are ONNX's names. "half_pixel" lines up the outer edges, like PyTorch's align_corners=False.
            alignment = "align_corners" if self.align_corners else "half_pixel"
            return x.then(resizing.Resize(output_shape, alignment), name=name)
        if self.align_corners:
            raise ArgumentError('align_corners needs mode="bilinear"')
        return resize_nearest(x, height, width, name)


def resize_nearest(x: Symbol, height: int, width: int, name: str) -> Symbol:
    """Resize images by nearest neighbour. As in PyTorch, output pixel i is input pixel `i * old size // new size`."""
    _, old_height, old_width = x.shape
    if height % old_height == 0 and width % old_width == 0:  # whole factors only repeat each pixel
        factors = (1, height // old_height, width // old_width)
        return x.then(movement.Upsample(factors), name=name)
    rows = tuple(i * old_height // height for i in range(height))
    columns = tuple(i * old_width // width for i in range(width))
    x = x.then(movement.Take(1, rows), name=name)  # like np.take, on the axes (channels, height, width)
    return x.then(movement.Take(2, columns), name=name)


class Sequential(Layer, stem="block"):
    """A layer that applies other layers one after another.

    A plain list does the same in a `Model`. Use this to call a chain on a symbol, or to name a group of layers.

    Args:
        *layers: Layers, functions of symbols, and lists of them.
        name: A prefix for the names of the layers inside: "stem" makes "conv1" into "stem.conv1". By default, none.

    Example:
        >>> stem = nn.Sequential(nn.Conv2d(8, 3), nn.ReLU(), name="stem")
        >>> list(tipe.Model([stem], (3, 32, 32)).parameters())
        ['stem.conv1.weight', 'stem.conv1.bias']
    """

    names_its_parts: ClassVar = False  # but for one that is given a name

    layers: tuple[Block, ...] = ()

    def __init__(self, *layers: Block, name: str | None = None) -> None:
        """Keep the `layers` to apply in order. A `name` becomes the prefix of their names."""
        object.__setattr__(self, "layers", layers)  # the dataclass is frozen
        super().__init__(name=name)

    def build(self, x: Symbol, name: str) -> Symbol:
        """Apply the layers in order, with this one's name as their prefix if it was given one."""
        if self.name is None:
            return apply(self.layers, x)
        with x.net.inside(name):
            return apply(self.layers, x)


class Residual(Layer, stem="add"):
    """A residual connection: `y = body(x) + shortcut(x)`. Both branches must give the same shape.

    Args:
        body: The main branch: a layer, a function of a symbol, or a list of them.
        shortcut: The other branch, such as a 1x1 convolution that matches the body's shape. By default, `x` itself.
        name: The name of the addition. By default, a numbered one.

    Example:
        >>> body = [nn.Conv2d(8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 3, padding=1)]
        >>> tipe.Model([nn.Residual(body), nn.ReLU()], (8, 16, 16)).output_shape
        (8, 16, 16)
    """

    names_its_parts: ClassVar = False

    body: Block
    shortcut: Block = ()

    def build(self, x: Symbol, name: str) -> Symbol:
        """Apply both branches to `x`, and return their sum.

        The default shortcut is an empty list of layers, which gives `x` itself.
        """
        body = apply(self.body, x)
        shortcut = apply(self.shortcut, x)
        if body.shape != shortcut.shape:
            raise ShapeError(f"layer {name!r}: the body gives {body.shape}, but the shortcut gives {shortcut.shape}")
        return body.then(arithmetic.Add(), shortcut.name, name=name)


class Concat(Layer):
    """A layer that runs several branches on its input and concatenates their outputs, as an Inception block does.

    Args:
        *branches: Each is a layer, a function of a symbol, or a list of them. An empty list is the input itself.
        axis: The axis to concatenate along, counting the batch as 0. The outputs' other sizes must be equal.
        name: The name of the concatenation. By default, a numbered one.

    Example:
        >>> tipe.Model([nn.Concat([], nn.Conv2d(8, 1), nn.Conv2d(8, 3, padding=1))], (3, 16, 16)).output_shape
        (19, 16, 16)
    """

    names_its_parts: ClassVar = False

    branches: tuple[Block, ...] = ()
    axis: int = 1

    def __init__(self, *branches: Block, axis: int = 1, name: str | None = None) -> None:
        """Keep the `branches` to run on the input, and the `axis` (counting the batch) to join their outputs along."""
        object.__setattr__(self, "branches", branches)  # the dataclass is frozen
        object.__setattr__(self, "axis", axis)
        super().__init__(name=name)

    def build(self, x: Symbol, name: str) -> Symbol:
        """Apply each branch to `x`, and return the concatenation of their outputs."""
        outputs = [apply(branch, x) for branch in self.branches]
        return add_concat_node(outputs, self.axis, name)


def concat(parts: Sequence[Symbol], axis: int = 1) -> Symbol:
    """Concatenate symbols, like `torch.cat`.

    Args:
        parts: A list or tuple of symbols, whose shapes differ only along `axis`.
        axis: The axis to concatenate along, counting the batch as 0. The default is the channels.

    Returns:
        The concatenated symbol.

    Example:
        >>> tipe.Model(lambda x: nn.concat([x, -x]), (3, 8, 8)).output_shape
        (6, 8, 8)
    """
    return add_concat_node(parts, axis, None)


def add_concat_node(parts: Sequence[Symbol], axis: int, name: str | None) -> Symbol:
    """Add a node that concatenates symbols, under `name` or else an automatic name, and return its output.

    A symbol stands for a tensor of the graph being built. `axis` counts the batch, and `first.axis` converts it to one
    that does not. An automatic name is "concat1", "concat2" and so on.
    """
    if not isinstance(parts, tuple | list) or not parts or not all(isinstance(part, Symbol) for part in parts):
        raise ArgumentError(f"expected a list of symbols to join, found {parts!r:.80}")
    first = parts[0]
    name = name or first.net.title("concat")
    other_names = [first.operand(part, name).name for part in parts[1:]]
    return first.then(movement.Concat(first.axis(axis, name)), *other_names, name=name)


def split(x: Symbol, parts: int | Sequence[int], axis: int = 1) -> list[Symbol]:
    """Cut a symbol into pieces along one axis.

    Args:
        x: The symbol to cut.
        parts: The number of equal pieces, or a list of the pieces' sizes.
        axis: The axis to cut along, counting the batch as 0. The default is the channels.

    Returns:
        The pieces, in order.

    Raises:
        ShapeError: The number does not divide the axis's size, or the listed sizes do not add up to it.

    Example:
        >>> def glu(x):
        ...     value, gate = nn.split(x, 2)
        ...     return value * nn.Sigmoid()(gate)
        >>> tipe.Model(glu, (16, 8, 8)).output_shape
        (8, 8, 8)
    """
    check_type("x", x, Symbol, "a Symbol")
    axis_index = x.axis(axis, "split")  # an index into x.shape, which leaves out the batch
    length = x.shape[axis_index]
    if isinstance(parts, Sequence):
        sizes = [check_int("each of parts", size) for size in parts]
    else:
        equal_size = length // check_int("parts", parts)
        sizes = [equal_size] * min(parts, length)  # so that a huge count is refused without making a huge list
    if sum(sizes) != length:
        raise ShapeError(f"cannot split the {length} elements along axis {axis_index + 1} of {x.shape} into {parts}")
    pieces = []
    start = 0
    for size in sizes:
        pieces.append(x.then(movement.Slice(axis_index, start, size), name=x.net.title("split")))
        start += size
    return pieces
