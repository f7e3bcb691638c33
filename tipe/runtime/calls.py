"""What a graph is lowered to: kernel calls, on places in one arena."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tipe.graph import Shape
from tipe.ops.movement import positions
from tipe.ops.tape import Buffer
from tipe.runtime.source import constants, layer_type, pasted

PLAIN = (1, 1)


@dataclass(frozen=True, eq=False)
class Operand:
    """An activation, with a sample after another; or an array, which is the same for all.

    `layout` is (channels, pixels): read in order, the elements are pictures of that size, which are stored with
    their channels last. A reshape thus moves nothing. With one channel or one pixel, they are simply in order.
    """

    shape: Shape
    data: Buffer | np.ndarray
    layout: tuple[int, int] = PLAIN
    zero: int | None = None  # if it holds whole numbers as bytes, which are so much more

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def stride(self) -> int:
        """From one sample to the next."""
        return self.size if isinstance(self.data, Buffer) else 0

    def places(self) -> np.ndarray:
        """Where each element is stored."""
        channels, pixels = self.layout
        return positions((self.size // (channels * pixels), pixels, channels)).swapaxes(1, 2).reshape(self.shape)

    def reshaped(self, shape: Shape) -> "Operand":
        return replace(self, shape=shape)


def channels_last(shape: Shape) -> tuple[int, int]:
    """The layout that convolutions and pools take and give."""
    channels, pixels = (shape[-3], shape[-2] * shape[-1]) if len(shape) >= 3 else PLAIN
    return PLAIN if 1 in (channels, pixels) else (channels, pixels)


def axis_order(rank: int, is_last: bool) -> list[int]:
    """A tensor's axes as they are stored: in their own order, or with the channels last."""
    return [*range(rank - 3), rank - 2, rank - 1, rank - 3] if is_last else [*range(rank)]


def in_storage_order(array: np.ndarray, layout: tuple[int, int]) -> np.ndarray:
    """An array's elements as a tensor of that layout stores them."""
    return array.reshape(-1, *layout).swapaxes(1, 2).ravel()


@dataclass(eq=False)
class Instruction:
    """A kernel, on its `arguments` x, other and y. `layer` has fields of the C struct; a string is an enum's member."""

    name: str  # of the graph's node
    kernel: str
    layer: dict[str, Any]
    arguments: dict[str, Buffer | np.ndarray | None]
    items: int
    work: int  # roughly, the multiplications or moves in all of them
    scratch: int = 0  # floats

    def __post_init__(self) -> None:
        """A wrong field or member fails here, and not when C reads it."""
        for name, value in self.layer.items():
            if name not in (layer_type().names or ()) or (isinstance(value, str) and value not in constants()):
                raise KeyError(f"the runtime's layer cannot hold {name}={value!r}")


@dataclass
class LoweredGraph:
    """The calls for some samples at a time. `offsets` places every buffer in an arena of `floats`."""

    inputs: list[Operand]
    outputs: list[Operand]
    calls: list[Instruction]
    offsets: dict[Buffer, int] = field(default_factory=dict)
    floats: int = 0

    @property
    def source(self) -> str:
        """The C of its kernels."""
        return pasted((call.kernel for call in self.calls), (c.layer.get("function", "IDENTITY") for c in self.calls))

    @property
    def scratch(self) -> int:
        return max((call.scratch for call in self.calls), default=0)
