"""A program's arrays in the small form in which they are downloaded. module/weights.js restores them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tipe.runtime.calls import Instruction, LoweredGraph
from tipe.runtime.packing import winograd_matrix
from tipe.runtime.source import constants

NARROW = {"fp16": (np.float16, 1), "int8": (np.int8, 127)}  # the type, and what an output's largest weight becomes


class Piece(NamedTuple):
    """The part of an `array` that starts at byte `offset`."""

    array: np.ndarray
    offset: int
    values: np.ndarray
    scales: np.ndarray | None = None  # for `values` of [block of outputs][input][output in the block]
    is_taps: bool = False  # whether they are 3x3 filters, of which the array has Winograd's 36 positions

    def fields(self) -> dict[str, Any]:
        scales = 0 if self.scales is None else self.scales.size
        form = {"type": self.values.dtype.name, "count": self.values.size, "scales": scales, "isTaps": self.is_taps}
        return {"offset": self.offset, **form}

    def stored(self) -> bytes:
        return b"".join(part.tobytes() for part in (self.values, self.scales) if part is not None)


def pieces(program: LoweredGraph, precision: str) -> Iterator[Piece]:
    """Only the weights of dense layers and full convolutions are narrowed: the rest is little.

    The program is left with the weights that the module will have, so that it can be tried.
    """
    for call in program.calls:
        for field, array in [*call.layer.items(), *call.arguments.items()]:
            if not isinstance(array, np.ndarray):
                continue
            if field == "weights" and call.kernel == "winograd":
                yield from winograd_pieces(call, array, precision)
            elif field == "weights" and call.kernel == "conv":
                layer = call.layer
                depth = layer["kernel_height"] * layer["kernel_width"] * layer["channels"] // layer["groups"]
                yield Piece(array, 0, *narrowed(array, depth, precision))
            else:
                yield Piece(array, 0, array)


def winograd_pieces(call: Instruction, array: np.ndarray, precision: str) -> Iterator[Piece]:
    """The filters are a quarter of the size of their transforms, and rounding them does less harm."""
    matrix, inputs = winograd_matrix(), call.layer["channels"]
    for start in range(0, array.size, size := 36 * constants()["CHUNK"] * inputs):
        points = array[start : start + size].reshape(36, -1)
        taps = (np.linalg.pinv(matrix) @ points).astype(np.float32)
        yield Piece(array, 4 * start, *narrowed(taps, inputs, precision), is_taps=True)
        points[...] = matrix @ taps


def narrowed(weights: np.ndarray, depth: int, precision: str) -> tuple[np.ndarray, np.ndarray | None]:
    """Narrow values, and a scale for each output's `depth` of them. `weights` become the product of the two."""
    if precision not in NARROW:
        return weights, None
    (kind, largest), blocks = NARROW[precision], weights.reshape(-1, depth, constants()["BLOCK"])
    scales = (np.abs(blocks).max(axis=1, keepdims=True) / largest).clip(1e-30)
    values = (np.rint(blocks / scales) if kind is np.int8 else blocks / scales).astype(kind)
    blocks[...] = values * scales
    return values, scales
