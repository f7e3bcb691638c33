"""Packs a program's arrays into the small form in which they are downloaded. module/weights.js restores them.

To "narrow" weights is to store them as float16 or int8, with a float32 scale for each output channel. The Winograd
kernel computes a 3x3 convolution from filters whose 9 values, the "taps", have been transformed into 36.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tipe.runtime.calls import Instruction, LoweredGraph
from tipe.runtime.packing import winograd_matrix
from tipe.runtime.source import constants

# For each precision, the stored type and the value that an output channel's largest weight is scaled to.
NARROW_TYPES = {"fp16": (np.float16, 1), "int8": (np.int8, 127)}
MIN_SCALE = 1e-30  # so that a channel whose weights are all zero is not divided by zero
WINOGRAD_POSITIONS = 36


class Piece(NamedTuple):
    """The stored form of one of a program's arrays, or of a stretch of one.

    Attributes:
        array: The array that the piece is restored into.
        offset: Where in that array it starts, in bytes.
        values: The numbers that are stored.
        scales: If the values are narrowed, each output channel's scale. The values are then in the order
            [block of outputs][input][output in the block].
        is_taps: Whether the values are 3x3 filters, of which the array holds the Winograd transforms.
    """

    array: np.ndarray
    offset: int
    values: np.ndarray
    scales: np.ndarray | None = None
    is_taps: bool = False

    def to_json(self) -> dict[str, object]:
        """Return the description that weights.js needs to decode this piece's bytes.

        "offset" is where the restored values start in their array, in bytes. "scales" counts the float32 scales that
        follow the values. "isTaps" marks 3x3 filters that must be given Winograd's transform.
        """
        return {
            "offset": self.offset,
            "type": self.values.dtype.name,
            "count": self.values.size,
            "scales": 0 if self.scales is None else self.scales.size,
            "isTaps": self.is_taps,
        }

    def to_bytes(self) -> bytes:
        """Return the bytes that are downloaded: the values, and then any scales.

        Weights that are stored as float16 or int8 have a float32 scale for each output channel. Other values have none.
        """
        if self.scales is None:
            return self.values.tobytes()
        return self.values.tobytes() + self.scales.tobytes()


def pack_arrays(program: LoweredGraph, precision: str) -> Iterator[Piece]:
    """Yield the pieces that store all of a program's arrays at `precision`, which is "fp32", "fp16" or "int8".

    A program is a model as a list of kernel calls, and a piece is the downloaded form of an array or of a part of one.
    Only the weights of dense layers and full convolutions lose precision, since the other arrays are small. Those
    weights are also rounded in place, so that running the program afterwards tests what the browser will compute.
    """
    for call in program.calls:
        # Arrays are among a call's settings (`layer`), as weights are, or among its operands, as a constant input is.
        for field, array in [*call.layer.items(), *call.arguments.items()]:
            if not isinstance(array, np.ndarray):
                continue
            if field == "weights" and call.kernel == "winograd":
                yield from winograd_pieces(call, array, precision)
            elif field == "weights" and call.kernel == "conv":  # which runs dense layers too
                layer = call.layer
                fan_in = layer["kernel_height"] * layer["kernel_width"] * layer["channels"] // layer["groups"]
                values, scales = narrow_in_place(array, fan_in, precision)
                yield Piece(array, 0, values, scales)
            else:
                yield Piece(array, 0, array)


def winograd_pieces(call: Instruction, array: np.ndarray, precision: str) -> Iterator[Piece]:
    """Yield a Winograd convolution's weights for download, with a piece for each chunk of CHUNK output channels.

    Winograd's algorithm transforms each 3x3 filter's 9 values, its "taps", into 36 "positions". The pieces hold the
    taps, which are a quarter of the size, and suffer less from rounding to `precision`: "fp32", "fp16" or "int8".

    `call` is the convolution's kernel call. `array` holds the transformed filters, and is overwritten with the
    transforms of the rounded taps. It is flat, in the order [chunk][position][block of outputs][input][output in the
    block], where a block is the output channels that the kernel loads side by side.
    """
    transform = winograd_matrix()
    in_channels = call.layer["channels"]
    chunk_size = WINOGRAD_POSITIONS * constants()["CHUNK"] * in_channels
    for start in range(0, array.size, chunk_size):
        transformed = array[start : start + chunk_size].reshape(WINOGRAD_POSITIONS, -1)
        # The transform is a 36x9 matrix, so its pseudo-inverse recovers the taps.
        taps = (np.linalg.pinv(transform) @ transformed).astype(np.float32)
        values, scales = narrow_in_place(taps, in_channels, precision)
        yield Piece(array, 4 * start, values, scales, is_taps=True)  # the offset is in bytes
        transformed[...] = transform @ taps


def narrow_in_place(weights: np.ndarray, fan_in: int, precision: str) -> tuple[np.ndarray, np.ndarray | None]:
    """Return weights as (float16 or int8 values, scales), and overwrite `weights` with the product of the two.

    Args:
        weights: Float32 weights, in the order [block of outputs][input][output in the block].
        fan_in: The number of inputs of each output. That many weights share a scale.
        precision: "fp16" or "int8". For any other, the result is the unchanged weights and None.
    """
    if precision not in NARROW_TYPES:
        return weights, None
    dtype, largest_value = NARROW_TYPES[precision]
    # The kernels take output channels in blocks of BLOCK, whose weights are interleaved.
    blocks = weights.reshape(-1, fan_in, constants()["BLOCK"])
    scales = (np.abs(blocks).max(axis=1, keepdims=True) / largest_value).clip(MIN_SCALE)
    scaled = blocks / scales
    if dtype is np.int8:
        scaled = np.rint(scaled)
    values = scaled.astype(dtype)
    blocks[...] = values * scales
    return values, scales
