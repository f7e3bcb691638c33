"""`Symbol`: a placeholder for a batch, on which layers and operators build a graph."""

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from tipe.data.arrays import as_array
from tipe.errors import ArgumentError, ShapeError, check_int
from tipe.graph import Shape
from tipe.nn.net import Net
from tipe.ops import Op, across_batch, activation, arithmetic, linear, movement, pooling

Operand: TypeAlias = "Symbol | ArrayLike"
Axes: TypeAlias = int | Sequence[int] | None

# What does the job of some of PyTorch's methods.
INSTEAD_OF = {
    "view": "reshape, without the batch",
    "flatten": "reshape(-1)",
    "permute": "transpose",
    "unsqueeze": "x[:, None]",
    "clamp": "maximum and minimum, or nn.Clip",
    "pow": "**",
    "size": "shape, which leaves the batch out",
    "softmax": "nn.Softmax()(x)",
    "sigmoid": "nn.Sigmoid()(x)",
    "argmax": "x == x.max(axis), which is 1 at the largest",
}


class WatchedShape(tuple[int, ...]):
    """An image's shape as the user's code gets it, which tells its net when the height or the width is read.

    A number that was computed from those would be stale at another image size, so `Model.with_image_size` must know.
    """

    net: Net

    def __getitem__(self, index: Any) -> Any:
        if index not in (0, -len(self), slice(1)):  # the channels do not change
            self.net.image_size_was_read = True
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[int]:
        self.net.image_size_was_read = True
        return super().__iter__()


class Symbol:
    """A placeholder for a batch of activations, which has a shape but no values.

    A function among a model's layers gets one, and so does a loss or an objective. Applying a layer, a model or an
    operator to a symbol adds that step to the graph, and returns a new symbol.

    A symbol supports `+ - * / ** @`, unary minus, `abs` and slicing. A comparison gives 0 or 1 for each element, and
    `& | ~` combine such results. The other operand may be a symbol, a number or an array. An array is a constant
    without a batch axis. Broadcasting is within each sample, so a symbol of one number a sample fits any other.

    A symbol has no values, so Python's `if` cannot test it. Use `nn.where`.

    Attributes:
        net: The graph that is being built.
        name: The name of the tensor that the symbol stands for.

    Example:
        >>> def centred_red(x):
        ...     red = x[:, :1]
        ...     return red - red.mean()
        >>> tipe.Model(centred_red, (3, 8, 8)).output_shape
        (1, 8, 8)
    """

    __array_ufunc__ = None  # makes NumPy leave `array * symbol` to `__rmul__`

    def __init__(self, net: Net, name: str) -> None:
        self.net = net
        self.name = name

    @property
    def shape(self) -> Shape:
        """The shape of one sample, without the batch axis."""
        shape = self.net.shapes[self.name]
        frame: Any = inspect.currentframe()
        is_for_user = not frame.f_back.f_globals.get("__name__", "").startswith("tipe.")
        if not is_for_user or len(shape) < 2:
            return shape
        watched = WatchedShape(shape)
        watched.net = self.net
        return watched

    def __repr__(self) -> str:
        return f"Symbol({self.name!r}, {self.shape})"

    def __bool__(self) -> NoReturn:
        raise ArgumentError(
            f"{self!r} has no values while the graph is built, so `if`, `and`, `or`, `max` and `min` cannot test it; "
            "use nn.where(condition, a, b), `&`, `|` or .maximum"
        )

    def __float__(self) -> NoReturn:
        raise ArgumentError(f"{self!r} has no values while the graph is built; to log one, return it in a dict")

    def __array__(self, *arguments: object, **options: object) -> NoReturn:
        raise ArgumentError(f"{self!r} has no values for NumPy; use its own methods, or the functions of tipe.nn")

    if not TYPE_CHECKING:  # which would then take any name for an attribute

        def __getattr__(self, name: str) -> NoReturn:
            hint = f"; use {INSTEAD_OF[name]}" if name in INSTEAD_OF else ""
            raise AttributeError(f"a Symbol has no {name!r}{hint}")

    def __len__(self) -> int:
        self.net.batch_size_was_read = True
        return self.net.batch_size("len() of a symbol")

    def __iter__(self) -> NoReturn:
        raise ArgumentError(f"{self!r} is one symbol, and cannot be unpacked or looped over; nn.split cuts one up")

    def then(self, op: Op, *others: str, name: str) -> "Symbol":
        """Add a node that applies an operation to this symbol. Layers use this in their `build`.

        Args:
            op: The operation, from `tipe.ops`.
            *others: The names of the operation's further inputs, such as its weights.
            name: The node's name, which gets a number if it is taken.

        Returns:
            The node's output.
        """
        return Symbol(self.net, self.net.add(op, self.name, *others, name=name))

    def axis(self, axis: int, layer: str) -> int:
        """Convert an axis number that counts the batch, as in PyTorch, to an index into `shape`.

        Args:
            axis: The axis, where 1 is the channels and -1 is the last.
            layer: The layer's name, for the error message.

        Returns:
            The index, which is never negative.

        Raises:
            ShapeError: The axis is the batch, or is out of range.
        """
        rank = len(self.shape)
        check_int("axis", axis, -99)  # checks that it is an integer; the real range is checked next
        if not 1 <= abs(int(axis)) <= rank:
            raise ShapeError(f"layer {layer!r}: axis {axis} is the batch, or is not in a batch of {self.shape}")
        return axis - 1 if axis > 0 else rank + axis

    def _name_for(self, op_class: Callable[..., Op]) -> str:
        """Return an automatic name for a node of that class, such as "add1"."""
        return self.net.title(op_class.__name__.lower())

    def _unary(self, op_class: Callable[[], Op]) -> "Symbol":
        """Add a node that takes only this symbol, and return its output."""
        return self.then(op_class(), name=self._name_for(op_class))

    def operand(self, value: Operand, name: str) -> "Symbol":
        """Return a value as a symbol of this one's graph. Layers and functions use this for their other operands.

        Args:
            value: A symbol, or a number or an array, which is stored as a constant.
            name: The name of the node that is to read it.

        Returns:
            The symbol.
        """
        if isinstance(value, Symbol):
            if value.net is not self.net:
                raise ArgumentError(f"{value!r} belongs to another model or objective, and cannot be used in {name!r}")
            return value
        as_array([value], f"operand of {name!r}, if not a Symbol,")  # raises unless it is numeric
        if isinstance(value, np.ndarray) and self.net.open_uses:
            refuse_attribute(value, self.net.open_uses[-1].layer)
        return Symbol(self.net, self.net.store(f"{name}.value", value, "constant"))

    def _binary(self, op_class: Callable[[], Op], other: Operand, reflected: bool = False) -> "Symbol":
        """Add a node for `self op other`, or for `other op self` if `reflected`, and return its output."""
        name = self._name_for(op_class)
        other = self.operand(other, name)
        first, second = (other, self) if reflected else (self, other)
        return first.then(op_class(), second.name, name=name)

    def _reduce(self, axis: Axes, within_sample: Callable[[tuple[int, ...]], "Symbol"], across: Op) -> "Symbol":
        """Reduce over some axes: by `within_sample` for those of a sample, and by the op `across` for the batch."""
        if axis is None:
            return within_sample(tuple(range(len(self.shape)))) if self.shape else self
        axes: list[Any] = list(axis) if isinstance(axis, tuple | list) else [axis]
        has_batch = [check_int("axis", number, -99) in (0, -len(self.shape) - 1) for number in axes]
        indices = [
            self.axis(number, "a reduction") for number, is_batch in zip(axes, has_batch, strict=True) if not is_batch
        ]
        if not axes or len(set(indices)) + any(has_batch) != len(axes):
            raise ShapeError(f"expected distinct axes of a batch of {self.shape} to reduce over, found {axis}")
        result = within_sample(tuple(sorted(indices))) if indices else self
        return result.then(across, name=self._name_for(type(across))) if any(has_batch) else result

    def __add__(self, other: Operand) -> "Symbol":
        return self._binary(arithmetic.Add, other)

    def __radd__(self, other: Operand) -> "Symbol":
        return self._binary(arithmetic.Add, other, reflected=True)

    def __sub__(self, other: Operand) -> "Symbol":
        return self._binary(arithmetic.Sub, other)

    def __rsub__(self, other: Operand) -> "Symbol":
        return self._binary(arithmetic.Sub, other, reflected=True)

    def __mul__(self, other: Operand) -> "Symbol":
        return self._binary(arithmetic.Mul, other)

    def __rmul__(self, other: Operand) -> "Symbol":
        return self._binary(arithmetic.Mul, other, reflected=True)

    def __truediv__(self, other: Operand) -> "Symbol":
        return self._binary(arithmetic.Div, other)

    def __rtruediv__(self, other: Operand) -> "Symbol":
        return self._binary(arithmetic.Div, other, reflected=True)

    def __matmul__(self, other: Operand) -> "Symbol":
        name = self._name_for(linear.MatMul)
        right = self.operand(other, name)
        if len(self.shape) == 1 and len(right.shape) == 2:  # each sample is a row, as in `x @ weight`
            return self.reshape(1, -1).then(linear.MatMul(), right.name, name=name).reshape(-1)
        return self.then(linear.MatMul(), right.name, name=name)

    def __rmatmul__(self, other: Operand) -> "Symbol":
        return self._binary(linear.MatMul, other, reflected=True)

    def __pow__(self, other: Operand) -> "Symbol":
        if isinstance(other, int | float) and other == 2:  # a product is many times as fast
            return self * self
        return self._binary(arithmetic.Pow, other)

    def __rpow__(self, other: Operand) -> "Symbol":
        return self._binary(arithmetic.Pow, other, reflected=True)

    def __neg__(self) -> "Symbol":
        return self * -1

    def __gt__(self, other: Operand) -> "Symbol":
        return self._binary(arithmetic.Greater, other)

    def __lt__(self, other: Operand) -> "Symbol":
        return self._binary(arithmetic.Greater, other, reflected=True)

    def __ge__(self, other: Operand) -> "Symbol":
        return (self > other) + (self == other)

    def __le__(self, other: Operand) -> "Symbol":
        return (self < other) + (self == other)

    def __eq__(self, other: Operand) -> "Symbol":  # type: ignore[override]
        return self._binary(arithmetic.Equal, other)

    def __ne__(self, other: Operand) -> "Symbol":  # type: ignore[override]
        return 1 - (self == other)

    __hash__ = object.__hash__

    def __invert__(self) -> "Symbol":
        return self == 0

    def __and__(self, other: Operand) -> "Symbol":
        return self * other

    def __or__(self, other: Operand) -> "Symbol":
        return self.maximum(other)

    def maximum(self, other: Operand) -> "Symbol":
        """Take the larger of two values, element by element.

        Args:
            other: A symbol, a number or an array, which broadcasts with this symbol.

        Returns:
            A symbol of the broadcast shape.
        """
        return self._binary(arithmetic.Max, other)

    def minimum(self, other: Operand) -> "Symbol":
        """Take the smaller of two values, element by element.

        Args:
            other: A symbol, a number or an array, which broadcasts with this symbol.

        Returns:
            A symbol of the broadcast shape.
        """
        return self._binary(arithmetic.Min, other)

    def abs(self) -> "Symbol":
        """Return the absolute value of each element."""
        return self._unary(activation.Abs)

    __abs__ = abs

    def exp(self) -> "Symbol":
        """Return e to the power of each element."""
        return self._unary(activation.Exp)

    def log(self) -> "Symbol":
        """Return the natural logarithm of each element."""
        return self._unary(activation.Log)

    def sqrt(self) -> "Symbol":
        """Return the square root of each element."""
        return self._unary(activation.Sqrt)

    def detach(self) -> "Symbol":
        """Return the same values, through which no gradient flows back."""
        return self._unary(movement.Detach)

    def reshape(self, *shape: int | Sequence[int]) -> "Symbol":
        """Give each sample a new shape, and keep its elements in the same order.

        Args:
            *shape: The new shape, without the batch, as one tuple or as separate sizes. One size may be -1.

        Returns:
            A symbol of that shape.
        """
        sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape
        if self.net.batch_size_was_read and len(sizes) > 1 and sizes[0] == len(self):
            raise ShapeError(f"reshape takes the shape of one sample, so leave the batch size out of {tuple(sizes)}")
        return self.then(reshape_op(self.shape, sizes), name=self._name_for(movement.Reshape))

    def transpose(self, *axes: int | Sequence[int]) -> "Symbol":
        """Swap two axes, as PyTorch's `transpose` does; or reorder them all, as NumPy's does.

        Args:
            *axes: The two axes to swap, or all the axes in their new order. The batch is 0, and must stay first.

        Returns:
            A symbol with the axes in their new order.
        """
        name = self._name_for(movement.Transpose)
        order: Any = axes[0] if len(axes) == 1 and isinstance(axes[0], tuple | list) else axes
        if len(order) == 2 and 0 not in order:
            first, second = (self.axis(axis, name) for axis in order)
            swapped = {first: second, second: first}
            return self.then(movement.Transpose(tuple(swapped.get(i, i) for i in range(len(self.shape)))), name=name)
        return self.then(transpose_op(self, order, name), name=name)

    def sum(self, axis: Axes = None) -> "Symbol":
        """Sum over some axes.

        Args:
            axis: An axis or several, counting the batch as 0. None is every axis but the batch.

        Returns:
            A symbol in which the summed axes have size 1, as with PyTorch's `keepdim=True`. A sum over the batch is
            the same for every sample.
        """
        return self._reduce(axis, functools.partial(self._over, movement.Sum), across_batch.BatchSum())

    def mean(self, axis: Axes = None) -> "Symbol":
        """Average over some axes.

        Args:
            axis: An axis or several, counting the batch as 0. None is every axis but the batch.

        Returns:
            A symbol in which the averaged axes have size 1, as with PyTorch's `keepdim=True`. A mean over the batch is
            the same for every sample.
        """
        return self._reduce(axis, functools.partial(self._over, movement.Mean), across_batch.BatchSum(mean=True))

    def max(self, axis: Axes = None) -> "Symbol":
        """Take the largest value over some axes. Of several equal ones, the first gets the gradient.

        Args:
            axis: An axis or several, counting the batch as 0. None is every axis but the batch.

        Returns:
            A symbol in which those axes have size 1, as with PyTorch's `amax(keepdim=True)`.
        """
        return self._reduce(axis, self._max_over, across_batch.BatchMax())

    def min(self, axis: Axes = None) -> "Symbol":
        """Take the smallest value over some axes. Of several equal ones, the first gets the gradient.

        Args:
            axis: An axis or several, counting the batch as 0. None is every axis but the batch.

        Returns:
            A symbol in which those axes have size 1, as with PyTorch's `amin(keepdim=True)`.
        """
        return -(-self).max(axis)

    def _over(self, op_class: Callable[[tuple[int, ...]], Op], indices: tuple[int, ...]) -> "Symbol":
        """Add a node that sums or averages over those indices of `shape`, and return its output."""
        return self.then(op_class(indices), name=self._name_for(op_class))

    def _max_over(self, indices: tuple[int, ...]) -> "Symbol":
        """Return the maximum over those indices of `shape`. They are moved to the end, and pooled as one window."""
        kept = [index for index in range(len(self.shape)) if index not in indices]
        x = self
        if kept != list(range(len(kept))):
            x = x.transpose(0, *(index + 1 for index in (*kept, *indices)))
        window = math.prod(self.shape[index] for index in indices)
        rows = x.reshape(-1, 1, window)
        maxima = rows.then(pooling.MaxPool((1, window), (1, 1)), name=self.net.title("max"))
        return maxima.reshape([1 if index in indices else size for index, size in enumerate(self.shape)])

    def __getitem__(self, key: Any) -> "Symbol":
        """Index each sample, as in `x[:, :8]`, `x[:, 0]`, `x[..., ::-1]` or `x[:, None]`. The batch stays whole."""
        indices = list(key) if isinstance(key, tuple) else [key]
        indices = [int(index) if isinstance(index, np.integer) else index for index in indices]
        refusal = f"index a batch of {self.shape} with slices or numbers that keep the batch whole, as in x[:, :8]"
        if not all(index is None or index is ... or isinstance(index, slice | int) for index in indices):
            raise ShapeError(
                f"{refusal}. To choose by a condition, use nn.where. To look up a row for each class number, write "
                "(labels == np.arange(rows)) @ table"
            )
        unindexed = 1 + len(self.shape) - sum(isinstance(index, slice | int) for index in indices)
        place = indices.index(...) if ... in indices else len(indices)
        indices[place : place + 1] = [slice(None)] * unindexed
        if unindexed < 0 or indices[0] != slice(None) or ... in indices:
            raise ShapeError(refusal)

        x = self
        shape = []
        axes = iter(range(len(self.shape)))
        for index in indices[1:]:
            if index is None:
                shape.append(1)
                continue
            axis = next(axes)
            whole = range(self.shape[axis])
            try:
                kept = whole[index] if isinstance(index, slice) else range(whole[index], whole[index] + 1)
            except (TypeError, ValueError, IndexError) as error:
                raise ArgumentError(f"cannot index a batch of {self.shape} with {index}: {error}") from None
            if kept != whole:
                x = x.then(movement.Slice(axis, kept.start, len(kept), kept.step), name=x.net.title("slice"))
            if isinstance(index, slice):
                shape.append(len(kept))
        return x if x.shape == tuple(shape) else x.reshape(shape)


def reshape_op(old_shape: Shape, new_shape: Any) -> movement.Reshape:
    """Return the op that takes a sample to `new_shape`, in which one size may be -1, to be inferred."""
    sizes = movement.Reshape(new_shape).to  # making the op checks that the shape is a list of integers
    elements = math.prod(old_shape)
    known = math.prod(size for size in sizes if size != -1)
    if sizes.count(-1) == 1 and known > 0 and elements % known == 0:  # otherwise, the op reports the mismatch
        sizes = tuple(elements // known if size == -1 else size for size in sizes)
    return movement.Reshape(sizes)


def transpose_op(x: Symbol, order: Any, layer: str) -> movement.Transpose:
    """Return the op that puts the axes of `x` in an `order` that counts the batch. `layer` is for error messages."""
    if not isinstance(order, tuple | list) or list(order[:1]) != [0]:
        raise ArgumentError(
            f"order must list the axes, starting with the batch, 0; found {order!r}. "
            "For the products of all pairs of samples, use nn.pairwise"
        )
    return movement.Transpose(tuple(x.axis(axis, layer) for axis in order[1:]))


def refuse_attribute(array: np.ndarray, layer: object) -> None:
    """Raise an ArgumentError if an array is an attribute of a layer, or a view of one, since it would never train."""
    for name, value in [*vars(type(layer)).items(), *vars(layer).items()]:
        if isinstance(value, np.ndarray) and np.may_share_memory(array, value):
            raise ArgumentError(
                f"the array self.{name} would never be trained. Write nn.parameter(self.{name}) to train it, or "
                f"nn.constant(self.{name}) to keep it fixed"
            )
