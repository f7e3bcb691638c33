"""Runs a segmentation model on an image of any size, by blending the logits of overlapping tiles.

A tile has the network's input size. One row of tiles is held at a time, so memory grows only with the image's width.
"""

import functools
from collections.abc import Iterator

import numpy as np

from tipe.data.arrays import as_batch
from tipe.errors import ShapeError
from tipe.network import Network
from tipe.support import memory
from tipe.support.chunks import tile_starts
from tipe.support.memory import copy_and_release

# The tiles that are run at once stay within both limits, but there is always at least one.
MOST_PIXELS_PER_BATCH = 2**18
MOST_TILES_PER_BATCH = 64
BYTES_PER_LOGIT = 12  # up to three float32 copies of a row of tiles exist at once


def blending_weights(image_length: int, tile_length: int) -> list[tuple[int, np.ndarray]]:
    """Return each tile's start along one axis of an image, and a weight for each of its pixels along that axis.

    A tile has the least context at its edges, so there its weight fades out in favour of its neighbour's. At every
    pixel, the weights of the tiles that cover it add up to 1.
    """
    positions = np.arange(tile_length)
    distances_to_edge = np.minimum(positions, positions[::-1]) + 0.5
    ramp = distances_to_edge**2
    starts = tile_starts(image_length, tile_length)

    totals = np.zeros(max(image_length, tile_length))
    for start in starts:
        totals[start : start + tile_length] += ramp
    return [(start, (ramp / totals[start : start + tile_length]).astype(np.float32)) for start in starts]


def logits_of(network: Network, outputs: np.ndarray) -> np.ndarray:
    """Return a network's `outputs` as logits of (samples, classes, height, width), whatever activation it ends in.

    A network with a single channel scores the second of two classes, so a channel for the first is put in front.
    """
    outputs = outputs.reshape(-1, *network.output_shape)
    activation = network.ending.op
    if network.output_shape[0] == 1:
        first_class = 1 - outputs if activation else 0 * outputs  # the remaining probability, or a logit of 0
        outputs = np.concatenate([first_class, outputs], axis=1)
    if activation in ("Softmax", "Sigmoid"):
        return np.log(outputs.clip(1e-30))
    return outputs


def tile_logits(network: Network, image: np.ndarray, corners: list[tuple[int, int]]) -> Iterator[np.ndarray]:
    """Yield the CHW logits of the tile at each (top, left) corner of a CHW image, running the tiles in batches.

    An image that is smaller than a tile is padded by mirroring it at its bottom and right edges.
    """
    _, height, width = network.output_shape
    batch_size = min(max(1, MOST_PIXELS_PER_BATCH // (height * width)), MOST_TILES_PER_BATCH)
    for first in range(0, len(corners), batch_size):
        batch_corners = corners[first : first + batch_size]
        tiles = np.stack(
            [copy_and_release(image[:, top : top + height, left : left + width]) for top, left in batch_corners]
        )
        padding = [(0, 0), (0, 0), (0, height - tiles.shape[2]), (0, width - tiles.shape[3])]
        tiles = as_batch(np.pad(tiles, padding, "symmetric"))
        # `first_output` runs the network. It takes its inputs from a function, which it calls with slices of the tiles.
        read_rows = functools.partial(network.batch, [tiles])
        yield from logits_of(network, network.first_output(len(tiles), read_rows))


def logit_bands(network: Network, image: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Segment a CHW image from the top down, yielding each band of rows as soon as no later tile overlaps it.

    Yields:
        A slice of the image's rows, and their blended logits as (classes, rows, width).

    Raises:
        ShapeError: The image has another number of channels than the model takes.
    """
    channels, tile_height, tile_width = network.input_shape
    image_channels, image_height, image_width = image.shape
    if image_channels != channels:
        raise ShapeError(f"the model takes images of {channels} channel(s), not {image_channels}")

    tile_rows = blending_weights(image_height, tile_height)  # each tile's start, and its pixels' weights
    tile_columns = blending_weights(image_width, tile_width)
    corners = [(top, left) for top, _ in tile_rows for left, _ in tile_columns]
    logits_by_tile = tile_logits(network, image, corners)
    next_tops = [top for top, _ in tile_rows[1:]] + [image_height]

    class_count = max(2, network.output_shape[0])  # a single channel stands for two classes
    memory.require(BYTES_PER_LOGIT * class_count * tile_height * image_width, "segmenting so wide an image")
    # The weighted sum of the logits so far, for the image's rows that the current row of tiles covers.
    blended = np.zeros((class_count, tile_height, max(image_width, tile_width)), np.float32)
    for (top, row_weights), next_top in zip(tile_rows, next_tops, strict=True):
        for left, column_weights in tile_columns:
            blended[:, :, left : left + tile_width] += next(logits_by_tile) * np.outer(row_weights, column_weights)
        band_height = next_top - top
        yield slice(top, next_top), blended[:, :band_height, :image_width]
        # Move the unfinished rows to the top, and fill the rest with zeros for the next row of tiles.
        blended = np.concatenate([blended[:, band_height:], np.zeros_like(blended[:, :band_height])], axis=1)


def mask_of(network: Network, image: np.ndarray) -> np.ndarray:
    """Return the predicted class of each pixel of a CHW image of any size, as (height, width) bytes."""
    mask = np.empty(image.shape[1:], np.uint8)
    for rows, logits in logit_bands(network, image):
        mask[rows] = logits.argmax(axis=0)
    return mask


def shares_of(mask: np.ndarray, names: tuple[str, ...]) -> dict[str, float]:
    """Return the share of a mask's pixels that each class covers, by the class's name."""
    return {name: int(np.count_nonzero(mask == number)) / mask.size for number, name in enumerate(names)}
