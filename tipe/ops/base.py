"""What every op is: typed attributes, a shape rule, and the kernel calls of both passes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, dataclass_transform

from tipe.errors import ShapeError
from tipe.graph import Node, Shape
from tipe.ops.tape import Buffer, Value
from tipe.support.records import adds_fields, conform

Backward = Callable[[Buffer], None]
Pair = tuple[int, int]

OPS: dict[str, type["Op"]] = {}


@dataclass_transform(frozen_default=True)
@dataclasses.dataclass(frozen=True)
class Op:
    """A subclass is a frozen dataclass of attributes. Unless abstract, its name is its name in checkpoints.

    An attribute that is added to a released op needs a default that keeps its old meaning. A default never changes.
    """

    arity: ClassVar[range] = range(1, 2)
    stored: ClassVar[dict[int, tuple[str, ...]]] = {}  # inputs that must be stored tensors, with the roles allowed

    # The output's shape, from the inputs'. Raises ShapeError if they do not fit.
    shape: ClassVar[Callable[..., Shape]]
    # record(tape, y, *inputs) puts the forward pass on the tape, and returns what puts the backward pass there.
    record: ClassVar[Callable[..., Backward]]

    def __init_subclass__(cls, abstract: bool = False) -> None:
        if adds_fields(cls):
            dataclasses.dataclass(frozen=True)(cls)
        if not abstract:
            OPS[cls.__name__] = cls

    def __post_init__(self) -> None:
        conform(self)

    @property
    def kind(self) -> str:
        return type(self).__name__

    def absorbs(self, y: Value) -> bool:
        """Whether `record` can add y's residual and apply its function. If not, they get kernels of their own."""
        return False

    def flops(self, y: Shape, *inputs: Shape) -> int:
        """The multiplications and additions of one sample's matrix products."""
        return 0


@functools.cache
def attribute_names(kind: str) -> frozenset[str]:
    op: Any = OPS[kind]
    return frozenset(field.name for field in dataclasses.fields(op))


def op_of(node: Node) -> Any:
    """The op that a node describes. An attribute that it leaves out has its default, as in files older than it."""
    need(node.op in OPS, f"there is no op {node.op!r}")
    try:
        return OPS[node.op](**node.attributes)
    except TypeError:
        expected, found = sorted(attribute_names(node.op)), sorted(node.attributes)
        raise ShapeError(f"expected the attributes {expected}, found {found}") from None


def need(condition: object, complaint: str) -> None:
    if not condition:
        raise ShapeError(complaint)


def need_axis(axis: int, shape: Shape) -> None:
    need(0 <= axis < len(shape), f"a sample of shape {shape} has no axis {axis}")
