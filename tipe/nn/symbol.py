"""The machinery that turns layers into a graph.

A model is built by tracing. Each layer is called once on a `Symbol`, a placeholder that has a shape but no values,
and adds its nodes and weights to the `Net` that the symbol belongs to. A *block* is anything that can be traced:
a layer, a function of symbols, or a list of blocks.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, dataclass_transform

import numpy as np
from numpy.typing import ArrayLike

from tipe.data.arrays import as_array
from tipe.errors import ArgumentError, ShapeError, check_choice, check_int, check_type
from tipe.graph import Shape, Tensor, check_shape
from tipe.ops import Builder, Op, activation, arithmetic, linear, movement
from tipe.support.memory import require
from tipe.support.records import adds_fields

Block: TypeAlias = Callable[..., object] | Sequence["Block"]
Operand: TypeAlias = "Symbol | ArrayLike"


class Net(Builder):
    """A graph builder that also names layers and initialises their weights.

    Attributes:
        random: The generator that the initial weights are drawn from.
        prefix: The text that goes before each new layer's name, such as "stage1." inside a named `Sequential`.
    """

    def __init__(self, seed: int = 0) -> None:
        """Start an empty graph, whose initial weights will be drawn with that `seed`."""
        super().__init__()
        self.random = np.random.default_rng(seed)
        self.prefix = ""  # goes before each new layer's name, such as "stage1."
        self._stem_counts: Counter[str] = Counter()  # numbers automatic names, such as "conv1" and "conv2"

    def title(self, stem: str, name: str | None = None) -> str:
        """Return an unused name for a new layer, with the current prefix before it.

        Args:
            stem: The start of an automatic name. "conv" gives "conv1", "conv2" and so on, counted for each prefix.
            name: The name that the user chose, if any, which is used instead of an automatic one.
        """
        if name is None:
            self._stem_counts[self.prefix + stem] += 1
            name = f"{stem}{self._stem_counts[self.prefix + stem]}"
        return self.unique(self.prefix + name)

    def draw(self, name: str, shape: Shape, bound: float) -> np.ndarray:
        """Return a float32 array of uniform random values in [-bound, bound). `name` is for error messages."""
        check_shape(shape, repr(name))
        # This raises unless the machine has memory for two float32 copies: this array, and the finished graph's.
        require(8 * Tensor(shape, "parameter").size, f"initialising {name!r}")
        values = self.random.random(shape, np.float32)
        values -= 0.5
        values *= 2 * bound
        return values

    def weights(self, layer: str, shape: Shape, init: str, bias: bool) -> list[str]:
        """Add the initial weight and bias of a dense layer or a convolution, and return their names.

        Args:
            layer: The layer's name. The tensors are named "<layer>.weight" and "<layer>.bias".
            shape: The weight's shape, as (outputs, inputs per group, *kernel).
            init: The initialisation, "he" or "glorot".
            bias: Whether to add a bias.
        """
        outputs = shape[0]
        fan_in = math.prod(shape[1:])
        fan_out = outputs * math.prod(shape[2:])
        return self._add_weights(layer, shape, outputs, fan_in, fan_out, init, bias)

    def transposed_weights(
        self, layer: str, shape: Shape, op: linear.ConvTranspose, init: str, bias: bool
    ) -> list[str]:
        """Add the initial weight and bias of the transposed convolution `op`, and return their names.

        `shape` is (inputs, outputs per group, *kernel). `layer` starts the tensors' names, `init` is "he" or "glorot",
        and `bias` is whether to add a bias.
        """
        outputs = shape[1] * op.groups
        # With a stride, each output pixel is reached by only some of the kernel's taps.
        taps_per_output = max(1, math.prod(shape[2:]) / math.prod(op.stride))
        fan_in = shape[0] / op.groups * taps_per_output
        fan_out = math.prod(shape[1:])
        return self._add_weights(layer, shape, outputs, fan_in, fan_out, init, bias)

    def _add_weights(
        self, layer: str, shape: Shape, outputs: int, fan_in: float, fan_out: float, init: str, bias: bool
    ) -> list[str]:
        """Add a He or Glorot uniform weight and, if `bias`, a small random bias for each output. Return their names.

        `layer` starts the tensors' names, `shape` is the weight's, and `outputs` is the length of the bias.
        """
        # PyTorch's Linear(784, 10), written as Dense(784, 10), would put a size in `bias`.
        check_type("bias", bias, bool, "True or False (input sizes are inferred, and not given)")
        check_choice("init", init, ["he", "glorot"])
        fan = fan_in if init == "he" else fan_in + fan_out
        names = [self._add_parameter(f"{layer}.weight", shape, math.sqrt(6 / fan))]
        if bias:
            # Biases of exactly zero would put blank pixels right on a ReLU's kink.
            names.append(self._add_parameter(f"{layer}.bias", (outputs,), 0.1 / math.sqrt(fan_in)))
        return names

    def _add_parameter(self, name: str, shape: Shape, bound: float) -> str:
        """Add a trainable tensor of uniform random values in [-bound, bound), and return its name."""
        return self.store(name, self.draw(name, shape, bound), "parameter")


class Symbol:
    """A placeholder for a batch of activations, which has a shape but no values.

    `tipe.Model` passes one to each function among its layers while it builds the network. Applying a layer or an
    operator to a symbol adds that step to the network, and returns a new symbol.

    A symbol supports `+ - * / ** @`, unary minus, `abs` and slicing, and has the methods `exp`, `log`, `sqrt`,
    `maximum`, `minimum`, `sum` and `mean`. The other operand may be a symbol, a number or an array. An array is a
    constant without a batch axis, and broadcasts against each sample.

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
        return self.net.shapes[self.name]

    def __repr__(self) -> str:
        return f"Symbol({self.name!r}, {self.shape})"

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

    def _binary(self, op_class: Callable[[], Op], other: Operand, reflected: bool = False) -> "Symbol":
        """Add a node for `self op other`, or for `other op self` if `reflected`, and return its output.

        A number or an array is stored in the graph as a constant.
        """
        name = self._name_for(op_class)
        if isinstance(other, Symbol):
            other_name = other.name
        else:
            as_array([other], f"operand of {name!r}, if not a Symbol,")  # raises unless it is numeric
            other_name = self.net.store(f"{name}.value", other, "constant")
        operands = (other_name, self.name) if reflected else (self.name, other_name)
        return Symbol(self.net, self.net.add(op_class(), *operands, name=name))

    def _reduce(self, op_class: Callable[[tuple[int, ...]], Op], axis: int | None) -> "Symbol":
        """Add a node that reduces one axis, or with None every axis but the batch, and return its output."""
        name = self._name_for(op_class)
        axes = tuple(range(len(self.shape))) if axis is None else (self.axis(axis, name),)
        return self.then(op_class(axes), name=name)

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
        return self._binary(linear.MatMul, other)

    def __rmatmul__(self, other: Operand) -> "Symbol":
        return self._binary(linear.MatMul, other, reflected=True)

    def __pow__(self, other: Operand) -> "Symbol":
        return self._binary(arithmetic.Pow, other)

    def __rpow__(self, other: Operand) -> "Symbol":
        return self._binary(arithmetic.Pow, other, reflected=True)

    def __neg__(self) -> "Symbol":
        return self * -1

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

    def sum(self, axis: int | None = None) -> "Symbol":
        """Sum each sample over one axis, or over all of its axes.

        Args:
            axis: The axis, counting the batch as 0. None is every axis but the batch.

        Returns:
            A symbol in which the summed axes have size 1, as with PyTorch's `keepdim=True`.
        """
        return self._reduce(movement.Sum, axis)

    def mean(self, axis: int | None = None) -> "Symbol":
        """Average each sample over one axis, or over all of its axes.

        Args:
            axis: The axis, counting the batch as 0. None is every axis but the batch.

        Returns:
            A symbol in which the averaged axes have size 1, as with PyTorch's `keepdim=True`.
        """
        return self._reduce(movement.Mean, axis)

    def __getitem__(self, key: slice | tuple[slice, ...]) -> "Symbol":
        """Return a slice of each sample, as in `x[:, :8]`. Every index must be a slice, and the first must be `:`."""
        slices = key if isinstance(key, tuple) else (key,)
        are_slices = all(isinstance(index, slice) for index in slices)
        if not are_slices or slices[0] != slice(None) or len(slices) > len(self.shape) + 1:
            raise ShapeError(f"index a batch of {self.shape} with slices that keep the batch whole, as in x[:, :8]")
        x = self
        for axis, axis_slice in enumerate(slices[1:]):
            all_indices = range(x.shape[axis])
            try:
                kept = all_indices[axis_slice]
            except (TypeError, ValueError) as error:
                raise ArgumentError(f"cannot slice a symbol with {axis_slice}: {error}") from None
            if kept != all_indices:
                x = x.then(movement.Slice(axis, kept.start, len(kept), kept.step), name=x.net.title("slice"))
        return x


@dataclass_transform(frozen_default=True)
@dataclass(frozen=True)
class Layer:
    """The base class of layers. A layer is an immutable description of one step in a network.

    A layer holds no weights. Each use of it, in a list or as `layer(x)`, adds a separate set to the model.

    To write a layer, subclass this, declare its arguments as annotated fields, and override `build`. The subclass
    becomes a frozen dataclass. Its automatic names start with its class name in lower case, or with the class
    keyword `stem`: `class Conv2d(Layer, stem="conv")` gives "conv1", "conv2" and so on.

    Args:
        name: The layer's name in summaries, in `freeze=` and in its weights' names. By default, a numbered one.

    Example:
        >>> class Swish(nn.Layer):
        ...     beta: float = 1.0
        ...     def build(self, x, name):
        ...         return x * nn.Sigmoid()(self.beta * x)
        >>> tipe.Model([nn.Dense(4), Swish(1.5)], (8,)).output_shape
        (4,)
    """

    name: str | None = field(default=None, kw_only=True)

    _stem = ""  # the start of automatic names

    def __init_subclass__(cls, stem: str = "") -> None:
        """Make a subclass that declares fields into a frozen dataclass, and set the stem of its automatic names.

        The stem "conv" names layers "conv1", "conv2" and so on. By default it is the class name in lower case.
        """
        if adds_fields(cls):
            has_constructor = "__init__" in vars(cls)
            dataclass(frozen=True, init=not has_constructor)(cls)
        cls._stem = stem or cls.__name__.lower()

    def __call__(self, x: Symbol) -> Symbol:
        """Add this layer, with new weights, to the model that is being built.

        Args:
            x: The layer's input. To run a finished model on arrays, use `Model.predict`.

        Returns:
            The layer's output.

        Raises:
            ArgumentError: `x` is not a `Symbol`, or one of the layer's arguments is invalid.
            ShapeError: The layer does not fit the shape of `x`.
        """
        if not isinstance(x, Symbol):
            raise ArgumentError(
                f"{type(self).__name__} is applied to one Symbol while a Model is built, not to {type(x).__name__}; "
                "to run on images, use Model.predict"
            )
        check_type("name", self.name, str | None, "a string")
        name = x.net.title(self._stem, self.name)  # the user's name or a numbered one ("conv2"), made unique
        try:
            return self.build(x, name)
        except ArgumentError as error:
            raise ArgumentError(f"layer {name!r}: {error}") from None

    def build(self, x: Symbol, name: str) -> Symbol:
        """Add the layer's nodes and weights to the graph. Subclasses override this, and `layer(x)` calls it.

        Args:
            x: The layer's input.
            name: The unique name of this use of the layer, for its nodes and weights.

        Returns:
            The layer's output.
        """
        raise NotImplementedError


def apply(block: Block, *inputs: Symbol) -> Any:
    """Apply a layer, a function of symbols, or a nested list of them, to `inputs`.

    The items of a list run in order, each on the result of the one before. If that result is several symbols,
    a function or a list receives them as separate arguments. An empty list returns its input.

    Returns:
        Whatever the last layer or function returned, unchecked: usually a symbol, or a list or tuple of them.
    """
    if isinstance(block, list | tuple):
        result: Any = inputs if len(inputs) > 1 else inputs[0]
        for step in block:
            if isinstance(result, tuple | list) and not isinstance(step, Layer):
                result = apply(step, *result)
            else:
                result = apply(step, result)
        return result
    if isinstance(block, type) or not callable(block):
        hint = f"; write {block.__name__}()" if isinstance(block, type) else ""
        raise ArgumentError(f"expected a layer, a function or a list of them, found {block!r:.80}{hint}")
    return block(*inputs)


def padding_sides(padding: object) -> tuple[int, int, int, int]:
    """Return padding as (top, left, bottom, right), given one number, (vertical, horizontal), or all four."""
    sizes = tuple(padding) if isinstance(padding, tuple | list) else (padding,)
    if len(sizes) not in (1, 2, 4):
        raise ArgumentError(f"padding must be one number, two, or four (top, left, bottom, right), not {padding!r}")
    four_sizes = sizes * (4 // len(sizes))  # (vertical, horizontal) twice is (top, left, bottom, right)
    top, left, bottom, right = (check_int("padding", size, 0) for size in four_sizes)
    return top, left, bottom, right
