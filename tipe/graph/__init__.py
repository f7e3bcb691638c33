"""The one description of a network, whatever it was written in or read from."""

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tipe.errors import LimitError, ShapeError
from tipe.graph.card import ModelCard
from tipe.graph.preparation import Preparation
from tipe.support import memory

Shape = tuple[int, ...]

MAX_NODES = 100_000
MAX_RANK = 8
MAX_ELEMENTS = 2**31 - 1
ROLES = ("parameter", "statistic", "constant")


@dataclass(frozen=True)
class Tensor:
    """A stored array: a `parameter` is learned, a `statistic` is a running average, a `constant` is fixed."""

    shape: Shape
    role: str

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)


@dataclass(frozen=True)
class Node:
    """One operation, which reads and writes tensors by name."""

    name: str
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)


class Graph:
    """Nodes in running order. Parameters and statistics lie in the flat buffer `values`, and the rest in `constants`.

    Shapes and axes leave out the batch. A graph that is not `batched` has no batch axis at all,
    and runs as a single sample. `task` and `preparation` are None until training or a file states them.
    """

    def __init__(
        self,
        inputs: Mapping[str, Shape],
        nodes: Iterable[Node],
        outputs: Iterable[str],
        tensors: Mapping[str, Tensor],
        *,
        batched: bool = True,
        classes: Iterable[str] | None = None,
        task: str | None = None,
        preparation: Preparation | None = None,
        card: ModelCard | None = None,
    ) -> None:
        self.inputs = dict(inputs)
        self.nodes = tuple(nodes)
        self.outputs = tuple(outputs)
        self.tensors = dict(tensors)
        self.batched = batched
        self.classes = None if classes is None else tuple(classes)
        self.task = task
        self.preparation = preparation
        self.card = card or ModelCard()

        # Parameters come first and statistics next, so that each kind is one stretch.
        self.spans: dict[str, slice] = {}
        self.ends: dict[str, int] = {}
        for role in ROLES:
            end = self.ends["parameter"] if role == "statistic" else 0
            for name in self.names(role):
                self.spans[name] = slice(end, end + memory.whole_lines(self.tensors[name].size))
                end = self.spans[name].stop
            self.ends[role] = end
        memory.require(self.nbytes, "holding the model's weights")
        self.values, self.constants = memory.zeros(self.ends["statistic"]), memory.zeros(self.ends["constant"])

    @property
    def nbytes(self) -> int:
        return 4 * (self.ends["statistic"] + self.ends["constant"])

    @property
    def details(self) -> dict[str, Any]:
        """All but the nodes and tensors, as arguments for a graph that is made from this one."""
        return {name: getattr(self, name) for name in ("batched", "classes", "task", "preparation", "card")}

    def is_finite(self) -> bool:
        """Whether no parameter or statistic is NaN or infinite."""
        return bool(np.isfinite([self.values.min(initial=0), self.values.max(initial=0)]).all())

    def names(self, role: str) -> list[str]:
        """The stored tensors that have a role."""
        return [name for name, tensor in self.tensors.items() if tensor.role == role]

    @property
    def raw_outputs(self) -> tuple[str, ...]:
        """The outputs, with the maps in the place of finished boxes."""
        return tuple(raw for name in self.outputs for raw in maps_under(self.nodes, name) or [name])

    @functools.cached_property
    def is_quantized(self) -> bool:
        return any(node.op == "Quantize" for node in self.nodes)

    @property
    def learned(self) -> list[str]:
        """The tensors that training may change."""
        return self.names("parameter") + self.names("statistic")

    def padded(self, name: str, flat: np.ndarray | None = None) -> np.ndarray:
        """One tensor's whole cache lines in its own buffer, or in another that is laid out like `values`."""
        if flat is None:
            flat = self.constants if self.tensors[name].role == "constant" else self.values
        return flat[self.spans[name]]

    def array(self, name: str, flat: np.ndarray | None = None) -> np.ndarray:
        """The same in the tensor's shape."""
        return self.padded(name, flat)[: self.tensors[name].size].reshape(self.tensors[name].shape)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Graph":
        twin = Graph(self.inputs, self.nodes, self.outputs, self.tensors, **self.details)
        twin.values[:], twin.constants[:] = self.values, self.constants
        return twin


def needed_for(nodes: Iterable[Node], outputs: Iterable[str], given: Iterable[str] = ()) -> list[Node]:
    """The nodes, in their order, that `outputs` depend on, if the `given` tensors need not be computed."""
    wanted, given, kept = set(outputs), set(given), []
    for node in reversed(list(nodes)):
        if wanted.intersection(node.outputs) - given:
            wanted.update(node.inputs)
            kept.append(node)
    return kept[::-1]


def class_counts(nodes: Iterable[Node], shapes: Mapping[str, Shape], output: str) -> list[int]:
    """How many classes an output may stand for: one for each element or, in a picture or under boxes, each channel."""
    if maps := maps_under(nodes, output):
        return [shapes[maps[0]][0]]
    shape = shapes[output]
    return [math.prod(shape), *(shape[:1] if len(shape) == 3 else ())]


def maps_under(nodes: Iterable[Node], output: str) -> tuple[str, ...]:
    """The maps that an output is decoded from, if it is finished boxes. Only they have gradients."""
    return next((node.inputs for node in nodes if node.op == "Boxes" and output in node.outputs), ())


def check_shape(shape: Shape, what: str) -> None:
    """Refuse a shape that is empty or past the limits."""
    if len(shape) > MAX_RANK:
        raise LimitError(f"{what} has {len(shape)} axes; the limit is {MAX_RANK}")
    if any(size < 1 for size in shape):
        raise ShapeError(f"{what} has the shape {shape}, which holds nothing")
    if math.prod(shape) > MAX_ELEMENTS:
        raise LimitError(f"{what} has the shape {shape}; the limit is {MAX_ELEMENTS:,} elements")
