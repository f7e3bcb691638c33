"""Defines what a graph is lowered to: kernel calls, and the tensors that they read and write."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tipe.graph import Shape
from tipe.ops.movement import positions
from tipe.ops.tape import Buffer
from tipe.runtime.source import combined_source, constants, layer_type

# How a tensor is stored, as (channels, pixels). Read in row-major order, its elements make up images of that size,
# and each image is stored with its channels last. A layout is independent of the shape, so a reshape moves nothing.
Layout = tuple[int, int]
ROW_MAJOR: Layout = (1, 1)  # with one channel or one pixel, the elements are simply in order

# Values for the C struct `layer`, by field name. The field decides the type: a number, an array for a pointer, or a
# string that names a member of a C enum.
Fields = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Operand:
    """A tensor that a kernel reads or writes.

    Attributes:
        shape: The shape of one sample.
        data: A Buffer for an activation, which holds one sample after another; or an array for a constant, which all
            the samples share.
        layout: The order in which the elements are stored.
        zero: The zero point of a quantised tensor, whose bytes each hold a value plus this. None for floats.
    """

    shape: Shape
    data: Buffer | np.ndarray
    layout: Layout = ROW_MAJOR
    zero: int | None = None

    @property
    def size(self) -> int:
        """Return the number of elements in one sample."""
        return math.prod(self.shape)

    @property
    def stride(self) -> int:
        """Return the number of elements from one sample to the next, which is 0 for a constant.

        All the samples share a constant's array, whereas an activation's Buffer holds one sample after another.
        """
        return self.size if isinstance(self.data, Buffer) else 0

    def storage_offsets(self) -> np.ndarray:
        """Return an array of the tensor's shape that holds the offset at which each element is stored.

        The layout (channels, pixels) means that the elements, read in row-major order, make up images of that size,
        each of which is stored with its channels last.
        """
        channels, pixels = self.layout
        images = self.size // (channels * pixels)
        return positions((images, pixels, channels)).swapaxes(1, 2).reshape(self.shape)

    def reshaped(self, shape: Shape) -> "Operand":
        """Return the same data with another shape, without moving anything."""
        return replace(self, shape=shape)


def channels_last(shape: Shape) -> Layout:
    """Return the layout that stores a (..., channels, height, width) tensor with its channels last.

    Convolutions and pooling read and write this layout. The pair (channels, pixels) means that each image of that size
    is stored as [pixel][channel]. The result is ROW_MAJOR if storing the channels last would move nothing.
    """
    if len(shape) < 3:
        return ROW_MAJOR
    channels = shape[-3]
    pixels = shape[-2] * shape[-1]
    return ROW_MAJOR if channels == 1 or pixels == 1 else (channels, pixels)


def layout_for(shape: Shape, is_channels_last: bool) -> Layout:
    """Return the channels-last layout of a shape if that is asked for, or else ROW_MAJOR."""
    return channels_last(shape) if is_channels_last else ROW_MAJOR


def axis_order(rank: int, is_channels_last: bool) -> list[int]:
    """Return a tensor's axes in storage order, outermost first. For rank 3, that is [0, 1, 2] or else [1, 2, 0]."""
    if is_channels_last:
        return [*range(rank - 3), rank - 2, rank - 1, rank - 3]
    return list(range(rank))


def in_storage_order(array: np.ndarray, layout: Layout) -> np.ndarray:
    """Return an array's elements flattened, in the order in which a tensor of that layout stores them.

    The layout (channels, pixels) reads the array as [image][channel][pixel], and stores it as [image][pixel][channel].
    """
    return array.reshape(-1, *layout).swapaxes(1, 2).ravel()


@dataclass(eq=False)
class Instruction:
    """One call of one of the runtime's kernels.

    Attributes:
        name: The name of the graph's node that the call belongs to.
        kernel: The name of the C function, which is also that of its header.
        layer: The values for the C struct `layer`, by field name.
        arguments: The kernel's input "x", its optional second input "other", and its output "y".
        items: The number of work items, which threads can share.
        work: Roughly how many multiplications or moves all the items take together.
        scratch: The floats of scratch memory that each thread needs.
    """

    name: str
    kernel: str
    layer: Fields
    arguments: dict[str, Buffer | np.ndarray | None]
    items: int
    work: int
    scratch: int = 0

    def __post_init__(self) -> None:
        """Raise KeyError for a field or an enum member that the C files lack, so that it fails here and not in C."""
        # `self.layer` has values for the C struct that the kernel reads. A string in it names an enum member.
        field_names = layer_type().names or ()
        for name, value in self.layer.items():
            is_unknown_member = isinstance(value, str) and value not in constants()
            if name not in field_names or is_unknown_member:
                raise KeyError(f"the runtime's layer cannot hold {name}={value!r}")


@dataclass
class LoweredGraph:
    """The kernel calls that compute a graph's outputs for a fixed number of samples.

    Attributes:
        inputs: The tensors that the caller fills.
        outputs: The results, as row-major floats.
        calls: The kernel calls, in running order.
        offsets: The offset of each buffer in the arena, in floats.
        floats: The size of the arena.
    """

    inputs: list[Operand]
    outputs: list[Operand]
    calls: list[Instruction]
    offsets: dict[Buffer, int] = field(default_factory=dict)
    floats: int = 0

    @property
    def source(self) -> str:
        """Return the C source of the kernels and activation functions that the calls use."""
        kernels = [call.kernel for call in self.calls]
        # "function" names the activation that a call applies to its result, if it has one.
        functions = [call.layer.get("function", "IDENTITY") for call in self.calls]
        return combined_source(kernels, functions)

    @property
    def scratch(self) -> int:
        """Return the floats of scratch memory that one thread needs, which is the most that any call needs."""
        return max((call.scratch for call in self.calls), default=0)
