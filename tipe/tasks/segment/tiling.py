"""Runs a model that segments on a picture of any size, a band of tiles at a time."""

import functools
from collections.abc import Iterator

import numpy as np

from tipe.data.arrays import as_batch
from tipe.errors import ShapeError
from tipe.network import Network
from tipe.support import memory
from tipe.support.chunks import ceil_div
from tipe.support.memory import copied

OVERLAP = 4  # neighbours share at least a quarter of a tile
TOGETHER_PIXELS, MOST_TOGETHER = 2**18, 64  # in the tiles that are run at once


def starts(size: int, tile: int) -> list[int]:
    """Evenly spread, from one edge to the other."""
    count = 1 + ceil_div(max(0, size - tile), tile - tile // OVERLAP)
    return [i * max(0, size - tile) // max(1, count - 1) for i in range(count)]


def fade(size: int, tile: int) -> list[tuple[int, np.ndarray]]:
    """Each tile's start and weights along an axis. A tile sees least at its edges, so there it fades into the next."""
    ramp = (np.minimum(np.arange(tile), np.arange(tile)[::-1]) + 0.5) ** 2
    total = np.zeros(max(size, tile))
    for start in starts(size, tile):
        total[start : start + tile] += ramp
    return [(start, (ramp / total[start : start + tile]).astype(np.float32)) for start in starts(size, tile)]


def logits_of(network: Network, outputs: np.ndarray) -> np.ndarray:
    """[sample][class][row][column], whatever the network ends in."""
    outputs, ending = outputs.reshape(-1, *network.output_shape), network.ending.op
    if network.output_shape[0] == 1:
        outputs = np.concatenate([1 - outputs if ending else 0 * outputs, outputs], axis=1)
    return np.log(outputs.clip(1e-30)) if ending in ("Softmax", "Sigmoid") else outputs


def tile_logits(network: Network, picture: np.ndarray, corners: list[tuple[int, int]]) -> Iterator[np.ndarray]:
    """A picture that is smaller than a tile is mirrored at its far edges."""
    _, height, width = network.output_shape
    together = min(max(1, TOGETHER_PIXELS // (height * width)), MOST_TOGETHER)
    for first in range(0, len(corners), together):
        tiles = np.stack(
            [copied(picture[:, y : y + height, x : x + width]) for y, x in corners[first : first + together]]
        )
        tiles = as_batch(
            np.pad(tiles, [(0, 0), (0, 0), (0, height - tiles.shape[2]), (0, width - tiles.shape[3])], "symmetric")
        )
        yield from logits_of(network, network.first_output(len(tiles), functools.partial(network.batch, [tiles])))


def logit_bands(network: Network, picture: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Rows of a CHW picture with their logits, from the top down, as soon as no later tile reaches them."""
    (channels, height, width), (_, down, across) = network.input_shape, picture.shape
    if len(picture) != channels:
        raise ShapeError(f"the model takes pictures of {channels} channel(s), not {len(picture)}")
    rows, columns = fade(down, height), fade(across, width)
    tiles = tile_logits(network, picture, [(top, left) for top, _ in rows for left, _ in columns])
    count = max(2, network.output_shape[0])
    memory.require(12 * count * height * across, "segmenting so wide a picture")
    sums = np.zeros((count, height, max(across, width)), np.float32)
    for (top, row_weights), end in zip(rows, [*(start for start, _ in rows[1:]), down], strict=True):
        for left, weights in columns:
            sums[:, :, left : left + width] += next(tiles) * np.outer(row_weights, weights)
        yield slice(top, end), sums[:, : end - top, :across]
        sums = np.concatenate([sums[:, end - top :], np.zeros_like(sums[:, : end - top])], axis=1)


def mask_of(network: Network, picture: np.ndarray) -> np.ndarray:
    mask = np.empty(picture.shape[1:], np.uint8)
    for rows, logits in logit_bands(network, picture):
        mask[rows] = logits.argmax(axis=0)
    return mask


def shares_of(mask: np.ndarray, names: tuple[str, ...]) -> dict[str, float]:
    return {name: int(np.count_nonzero(mask == number)) / mask.size for number, name in enumerate(names)}
