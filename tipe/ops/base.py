"""The base class of all ops, their registry, and the checks that their shape rules share."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, dataclass_transform

from tipe.errors import ShapeError
from tipe.graph import Node, Shape
from tipe.ops.tape import Buffer, Value
from tipe.support.records import adds_fields, conform

# A function that records an op's backward pass, given the buffer that holds the gradient of the op's output.
Backward = Callable[[Buffer], None]
Pair = tuple[int, int]  # (down, across)

OPS: dict[str, type["Op"]] = {}  # every op that a graph may hold, by its class name


@dataclass_transform(frozen_default=True)
@dataclasses.dataclass(frozen=True)
class Op:
    """An operation in a graph, which has typed attributes, a shape rule, and kernel calls for both passes.

    A subclass becomes a frozen dataclass whose fields are the attributes. Checkpoints store the names of the class and
    of its fields. A field that is added to a released op therefore needs a default that keeps the op's old meaning,
    and a default never changes.

    Attributes:
        arity: The numbers of inputs that the op accepts.
        stored: For each input position that must be a stored tensor (a weight, say), the roles that it may have.
        without_gradient: The input positions that no gradient flows back to.
        shape: The method `shape(*input_shapes)` returns the output's shape, or raises ShapeError if they do not fit.
        record: The method `record(tape, y, *inputs)` records the forward pass, which writes the output `y`. It returns
            the function that records the backward pass.
    """

    arity: ClassVar[range] = range(1, 2)
    stored: ClassVar[dict[int, tuple[str, ...]]] = {}
    without_gradient: ClassVar[tuple[int, ...]] = ()

    # These methods are declared as attributes because their parameters differ from op to op.
    shape: ClassVar[Callable[..., Shape]]
    record: ClassVar[Callable[..., Backward]]

    def __init_subclass__(cls, abstract: bool = False) -> None:
        """Make the subclass a frozen dataclass, and register it in `OPS` unless it is `abstract`.

        `OPS` holds the ops that a graph may name. A subclass without fields of its own keeps its parent's dataclass.
        """
        if adds_fields(cls):
            dataclasses.dataclass(frozen=True)(cls)
        if not abstract:
            OPS[cls.__name__] = cls

    def __post_init__(self) -> None:
        """Convert each attribute to its annotated type, or raise ArgumentError."""
        conform(self)

    @property
    def kind(self) -> str:
        """Return the op's name in graphs and checkpoints, which is its class name."""
        return type(self).__name__

    @property
    def mixes_samples(self) -> bool:
        """Return whether a sample's output depends on the other samples of its batch, even outside training."""
        return False

    @property
    def statistics_kept_up(self) -> tuple[int, ...]:
        """Return the input positions of the running statistics that the op updates in training."""
        return ()

    def absorbs(self, y: Value) -> bool:
        """Return whether the op's kernel can also add the tensor `y.residual` and apply the activation `y.function`.

        `y` is the op's output, on which the engine notes the steps that it would like to fuse into the op. If the op
        cannot take them, as by default, the engine records a separate kernel for each.
        """
        return False

    def flops(self, y: Shape, *inputs: Shape) -> int:
        """Return the multiplications plus additions in the op's matrix products, for one sample of output shape `y`.

        `inputs` are the shapes of the op's inputs. The default is 0, for an op that has no matrix product.
        """
        return 0


@functools.cache
def attribute_names(op_name: str) -> frozenset[str]:
    """Return the names of the attributes of the op that is registered as `op_name`."""
    return frozenset(field.name for field in dataclasses.fields(OPS[op_name]))


def op_of(node: Node) -> Any:
    """Return the op that a graph's node describes, by its class name (`node.op`) and its fields (`node.attributes`).

    An attribute that the node leaves out gets its default, so files that are older than the attribute still load.
    The result is typed `Any` because callers know its subclass from `node.op`, which a type checker cannot follow.

    Raises:
        ShapeError: There is no such op, or an attribute is unknown, or a required one is missing.
    """
    need(node.op in OPS, f"there is no op {node.op!r}")
    try:
        return OPS[node.op](**node.attributes)
    except TypeError:
        expected = sorted(attribute_names(node.op))
        raise ShapeError(f"expected the attributes {expected}, found {sorted(node.attributes)}") from None


def no_backward(dy: Buffer) -> None:
    """Record nothing, as the backward pass of an op whose inputs get no gradient."""


def need(condition: object, message: str) -> None:
    """Raise a ShapeError with `message` unless `condition` is true."""
    if not condition:
        raise ShapeError(message)


def need_axis(axis: int, shape: Shape) -> None:
    """Raise a ShapeError unless `shape` has that `axis`. Negative axes are refused."""
    need(0 <= axis < len(shape), f"a sample of shape {shape} has no axis {axis}")
