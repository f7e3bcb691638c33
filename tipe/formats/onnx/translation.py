"""What operator converters work with: the values that flow between ONNX nodes, and the graph being built."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from tipe.graph import Node, Shape
from tipe.ops import Builder, Op
from tipe.ops.base import need
from tipe.ops.movement import Reshape

# Shape chains are worked out at these batch sizes, and the file's own. What comes out the same does not depend on it.
LARGE_BATCHES = (1009, 1013)


class Unsupported(Exception):
    """This node cannot be imported, for the reason given."""


class MixesSamples(Exception):
    """The first axis is not a batch after all."""


@dataclass(frozen=True)
class Flow:
    """A tensor computed from the input."""

    name: str
    shape: Shape  # without the batch
    learned: bool = False  # whether a layer with weights comes before it
    awaits_bias: bool = False  # whether it comes straight from a linear layer that has none
    integer: bool = False  # whether ONNX would hold it as integers
    is_flat: bool = False  # whether ONNX has merged it with its batch of one, as only Gather may take it


@dataclass(frozen=True, eq=False)
class Known:
    """A tensor whose value is known at import. `role` is what a tipe export noted of it."""

    name: str
    array: np.ndarray
    role: str = ""


@dataclass(frozen=True, eq=False)
class PerBatch:
    """A tensor, such as a shape, that is known for each of the trial batch sizes."""

    arrays: tuple[np.ndarray, ...]
    each: Known | None = None  # a batch of one, if this is a stored tensor repeated for each sample


@dataclass(frozen=True)
class Converter:
    """A function of (Translation, inputs..., attributes...). An attribute that it does not name is refused."""

    function: Callable[..., Any]
    only: dict[str, Collection[Any]]  # the values that it accepts for some attributes
    moves: bool  # whether it only moves values about, and so is right for integers too


CONVERTERS: dict[str, Converter] = {}


def converts(*ops: str, moves: bool = False, **only: Collection[Any]) -> Callable[[Callable[..., Any]], Any]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        CONVERTERS.update(dict.fromkeys(ops, Converter(function, only, moves)))
        return function

    return register


class Translation:
    """If `batched`, the first axis of every Flow is left out; `batch` is its size, where the file fixes one."""

    def __init__(self, opset: int, batched: bool, batch: int | None) -> None:
        self.opset, self.batched, self.batch = opset, batched, batch
        self.trials = (*LARGE_BATCHES, batch or 1)
        self.builder = Builder()
        self.tied: dict[str, None] = {}  # the parameters that several layers share
        self.node = Node("", "", (), ())  # the one being converted
        self._stored: dict[tuple[object, ...], str] = {}

    def add(self, op: Op, *inputs: Flow | str) -> Flow:
        names = [x.name if isinstance(x, Flow) else x for x in inputs]
        name = self.builder.add(op, *names, name=self.node.name, output=self.node.outputs[0] or self.node.name)
        tensors = self.builder.tensors
        learned = any(x.learned if isinstance(x, Flow) else tensors[x].role == "parameter" for x in inputs)
        return Flow(
            name, self.builder.shapes[name], learned, op.kind in ("Conv", "ConvTranspose", "Dense") and len(inputs) == 2
        )

    def store(self, value: Any, role: str, change: Callable[[np.ndarray], np.ndarray] = np.asarray) -> str:
        """A known tensor as a stored one, after a `change` of layout.

        Exporters merge tensors that happen to be equal, as new biases, scales and statistics are. So a layer gets its
        own copy of one that has a single value, unless it shares its weight too. Others stay shared.
        """
        array = np.asarray(change(constant(value)), np.float32)
        if not isinstance(value, Known):
            return self.builder.store(f"{self.node.name}.value", array, role)
        if role != "statistic" and value.role in ("parameter", "constant"):
            role = value.role
        is_plain = role == "parameter" and not value.role and array.ndim > 0 and not np.ptp(array)
        is_bias = self.node.op in ("Conv", "ConvTranspose", "Gemm") and value.name not in self.node.inputs[1:2]
        owner = self.node.inputs[1] if is_bias else self.node.name
        key = (value.name, role, array.shape, owner if is_plain or role == "statistic" else None)
        if key not in self._stored or not np.array_equal(self.builder.arrays[self._stored[key]], array):
            self._stored[key] = self.builder.store(value.name, array, role)
        elif role == "parameter" and not value.role:
            self.tied[value.name] = None
        return self._stored[key]

    def operand(self, value: Any, rank: int, role: str = "constant") -> Flow | str:
        """Either kind of tensor, as an operand that broadcasts to `rank` axes."""
        if isinstance(value, Flow):
            self.keep_apart(self.rank(value) == rank)
            return value
        if isinstance(value, PerBatch) and value.each:
            value = value.each
        if self.batched and constant(value).ndim == rank:
            self.keep_apart(len(constant(value)) == 1)
            return self.store(value, role, lambda array: array[0])
        return self.store(value, role)

    def keep_apart(self, condition: object) -> None:
        """Samples stay independent only if `condition` holds."""
        if self.batched and not condition:
            raise MixesSamples

    def rank(self, value: Any) -> int:
        if isinstance(value, PerBatch):
            return value.arrays[0].ndim
        return len(value.shape) + self.batched if isinstance(value, Flow) else constant(value).ndim

    def axis(self, x: Flow, axis: int) -> int:
        """An ONNX axis as the graph counts it."""
        rank = self.rank(flow(x))
        need(-rank <= axis < rank, f"axis {axis} is not among the {rank} of its input")
        self.keep_apart(axis % rank)
        return int(axis % rank - self.batched)

    def shapes(self, x: Flow) -> list[Shape]:
        """The whole ONNX shape of `x`, at each trial batch size."""
        return [(batch, *x.shape) if self.batched else x.shape for batch in self.trials]

    def per_sample(self, shapes: list[Shape]) -> Shape:
        """The inverse of `shapes`."""
        if self.batched:
            self.keep_apart([shape[:1] for shape in shapes] == [(batch,) for batch in self.trials])
            self.keep_apart(len({shape[1:] for shape in shapes}) == 1)
        return shapes[0][self.batched :]

    def sizes(self, value: Any, rank: int = 0) -> list[Shape]:
        """A list of sizes at each trial batch size. If it has `rank` or more, a fixed batch size is set free."""
        if isinstance(value, PerBatch):
            return [tuple(map(int, array)) for array in value.arrays]
        sizes = integers(value)
        has_batch = self.batched and sizes[:1] == (self.batch,) and len(sizes) >= rank
        return [(batch, *sizes[1:]) if has_batch else sizes for batch in self.trials]

    def reshape(self, x: Flow, shape: Shape) -> Flow:
        self.keep_apart(math.prod(shape) == math.prod(flow(x).shape))
        return x if shape == x.shape else self.add(Reshape(shape), x)


def flow(value: Any) -> Flow:
    if not isinstance(value, Flow):
        raise Unsupported("its first input is constant while another is computed")
    return value


def constant(value: Any, what: str = "a weight or setting") -> np.ndarray:
    """The value of an attribute, or of an input that must be known at import."""
    if isinstance(value, PerBatch):
        raise MixesSamples
    if isinstance(value, Flow):
        raise Unsupported(f"{what} is computed from the input, but must be constant")
    return value.array if isinstance(value, Known) else np.asarray(value)


def integers(value: Any) -> tuple[int, ...]:
    return () if value is None else tuple(map(int, constant(value).ravel()))


def number(value: Any) -> float:
    return float(constant(value).item())
