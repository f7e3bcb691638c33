"""What layers are applied to while a model is being built, and what they have in common."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, dataclass_transform

import numpy as np

from tipe.data.arrays import as_array
from tipe.errors import ArgumentError, ShapeError, instance, one_of, whole
from tipe.graph import Shape, Tensor, check_shape
from tipe.ops import Builder, Op, activation, arithmetic, linear, movement
from tipe.support.memory import require
from tipe.support.records import adds_fields


class Net(Builder):
    """A graph being built from layers. It names them and draws their first weights."""

    def __init__(self, seed: int = 0) -> None:
        super().__init__()
        self.random = np.random.default_rng(seed)
        self.prefix = ""
        self._counts: Counter[str] = Counter()

    def title(self, stem: str, name: str | None = None) -> str:
        if name is None:
            self._counts[self.prefix + stem] += 1
            name = f"{stem}{self._counts[self.prefix + stem]}"
        return self.unique(self.prefix + name)

    def draw(self, name: str, shape: Shape, bound: float) -> np.ndarray:
        """Uniform values in [-bound, bound)."""
        check_shape(shape, repr(name))
        require(8 * Tensor(shape, "parameter").size, f"initialising {name!r}")
        values = self.random.random(shape, np.float32)
        values -= 0.5
        values *= 2 * bound
        return values

    def weights(self, layer: str, shape: Shape, init: str, bias: bool) -> list[str]:
        """A linear layer's weight, by He's or Glorot's rule, and its bias."""
        fan_in, fan_out = math.prod(shape[1:]), shape[0] * math.prod(shape[2:])
        return self._drawn(layer, shape, shape[0], fan_in, fan_out, init, bias)

    def transposed_weights(
        self, layer: str, shape: Shape, op: linear.ConvTranspose, init: str, bias: bool
    ) -> list[str]:
        """At a stride, an output gets only some of the taps."""
        fan_in = shape[0] / op.groups * max(1, math.prod(shape[2:]) / math.prod(op.stride))
        return self._drawn(layer, shape, shape[1] * op.groups, fan_in, math.prod(shape[1:]), init, bias)

    def _drawn(
        self, layer: str, shape: Shape, outputs: int, fan_in: float, fan_out: float, init: str, bias: bool
    ) -> list[str]:
        instance("bias", bias, bool, "True or False (input sizes are inferred, and not given)")
        fan = fan_in if one_of("init", init, ["he", "glorot"]) == "he" else fan_in + fan_out
        # Biases of exactly zero would put blank pixels right on a ReLU's kink.
        bounds = {"weight": (shape, math.sqrt(6 / fan)), "bias": ((outputs,), 0.1 / math.sqrt(fan_in))}
        names = {f"{layer}.{part}": bounds[part] for part in (["weight", "bias"] if bias else ["weight"])}
        return [self.store(name, self.draw(name, *drawn), "parameter") for name, drawn in names.items()]


def operator(op: Callable[[], Op], reflected: bool = False) -> Callable[["Symbol", Any], "Symbol"]:
    def method(self: "Symbol", other: Any) -> "Symbol":
        name = self.net.title(op.__name__.lower())
        if isinstance(other, Symbol):
            other = other.name
        else:
            as_array([other], f"operand of {name!r}, if not a Symbol,")
            other = self.net.store(f"{name}.value", other, "constant")
        operands = (other, self.name) if reflected else (self.name, other)
        return Symbol(self.net, self.net.add(op(), *operands, name=name))

    return method


def function(op: Callable[[], Op]) -> Callable[["Symbol"], "Symbol"]:
    return lambda self: self.then(op(), name=self.net.title(op.__name__.lower()))


def reduction(op: Callable[[tuple[int, ...]], Op]) -> Callable[..., "Symbol"]:
    def method(self: "Symbol", axis: int | None = None) -> "Symbol":
        name = self.net.title(op.__name__.lower())
        return self.then(op(tuple(range(len(self.shape))) if axis is None else (self.axis(axis, name),)), name=name)

    return method


class Symbol:
    """A batch of activations that does not exist yet.

    It supports `+ - * / ** @`, unary minus, `abs` and slicing, and has `exp`, `log`, `sqrt`, `maximum` and `minimum`.
    `sum` and `mean` run over one axis or a whole sample, and leave those axes at size 1.
    """

    __array_ufunc__ = None  # so that `array * symbol` comes here

    def __init__(self, net: Net, name: str) -> None:
        self.net, self.name = net, name

    @property
    def shape(self) -> Shape:
        """The shape of one sample."""
        return self.net.shapes[self.name]

    def __repr__(self) -> str:
        return f"Symbol({self.name!r}, {self.shape})"

    def then(self, op: Op, *others: str, name: str) -> "Symbol":
        return Symbol(self.net, self.net.add(op, self.name, *others, name=name))

    def axis(self, axis: int, layer: str) -> int:
        """An axis counted with the batch, as in PyTorch, as the graph counts it."""
        rank = len(self.shape)
        if not 1 <= abs(whole("axis", axis, -99)) <= rank:
            raise ShapeError(f"layer {layer!r}: axis {axis} is the batch, or is not in a batch of {self.shape}")
        return axis - 1 if axis > 0 else rank + axis

    __add__, __radd__ = operator(arithmetic.Add), operator(arithmetic.Add, True)
    __sub__, __rsub__ = operator(arithmetic.Sub), operator(arithmetic.Sub, True)
    __mul__, __rmul__ = operator(arithmetic.Mul), operator(arithmetic.Mul, True)
    __truediv__, __rtruediv__ = operator(arithmetic.Div), operator(arithmetic.Div, True)
    __matmul__, __rmatmul__ = operator(linear.MatMul), operator(linear.MatMul, True)
    __pow__, __rpow__ = operator(arithmetic.Pow), operator(arithmetic.Pow, True)
    maximum, minimum = operator(arithmetic.Max), operator(arithmetic.Min)
    abs = __abs__ = function(activation.Abs)
    exp, log, sqrt = function(activation.Exp), function(activation.Log), function(activation.Sqrt)
    sum, mean = reduction(movement.Sum), reduction(movement.Mean)

    def __neg__(self) -> "Symbol":
        return self * -1

    def __getitem__(self, key: Any) -> "Symbol":
        slices = key if isinstance(key, tuple) else (key,)
        if (
            not all(isinstance(s, slice) for s in slices)
            or slices[0] != slice(None)
            or len(slices) > len(self.shape) + 1
        ):
            raise ShapeError(f"index a batch of {self.shape} with slices that keep the batch whole, as in x[:, :8]")
        x = self
        for axis, part in enumerate(slices[1:]):
            try:
                kept = range(x.shape[axis])[part]
            except (TypeError, ValueError) as error:
                raise ArgumentError(f"cannot slice a symbol with {part}: {error}") from None
            if kept != range(x.shape[axis]):
                x = x.then(movement.Slice(axis, kept.start, len(kept), kept.step), name=x.net.title("slice"))
        return x


@dataclass_transform(frozen_default=True)
@dataclass(frozen=True)
class Layer:
    """A description of a step in a network. Each use of it, as `layer(x)`, gets weights of its own."""

    name: str | None = field(default=None, kw_only=True)

    _stem = ""  # of automatic names

    def __init_subclass__(cls, stem: str = "") -> None:
        if adds_fields(cls):
            dataclass(frozen=True, init="__init__" not in vars(cls))(cls)
        cls._stem = stem or cls.__name__.lower()

    def __call__(self, x: Symbol) -> Any:
        if not isinstance(x, Symbol):
            raise ArgumentError(
                f"{type(self).__name__} is applied to one Symbol while a Model is built, not to {type(x).__name__}; "
                "to run on images, use Model.predict"
            )
        instance("name", self.name, str | None, "a string")
        name = x.net.title(self._stem, self.name)
        try:
            return self.build(x, name)
        except ArgumentError as error:
            raise ArgumentError(f"layer {name!r}: {error}") from None

    def build(self, x: Symbol, name: str) -> Any:
        raise NotImplementedError


Block = Callable[..., Any] | Sequence[Any]


def apply(block: Block, *inputs: Symbol) -> Any:
    """Run a layer, a function of symbols, or a (nested) list of them, on `inputs`."""
    if isinstance(block, list | tuple):
        result: Any = inputs if len(inputs) > 1 else inputs[0]
        for part in block:
            spread = isinstance(result, tuple | list) and not isinstance(part, Layer)
            result = apply(part, *result) if spread else apply(part, result)
        return result
    if isinstance(block, type) or not callable(block):
        hint = f"; write {block.__name__}()" if isinstance(block, type) else ""
        raise ArgumentError(f"expected a layer, a function or a list of them, found {block!r:.80}{hint}")
    return block(*inputs)


def sides(value: Any) -> tuple[int, int, int, int]:
    """Padding as (top, left, bottom, right), from one number, two or four."""
    sizes = tuple(value) if isinstance(value, tuple | list) else (value,)
    if len(sizes) not in (1, 2, 4):
        raise ArgumentError(f"padding must be one number, two, or four (top, left, bottom, right), not {value!r}")
    top, left, bottom, right = (whole("padding", size, 0) for size in sizes * (4 // len(sizes)))
    return top, left, bottom, right
