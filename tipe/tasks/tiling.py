"""Runs a network that gives a map for an image on one of any size, by blending the maps of overlapping tiles.

A tile has the network's input size. One row of tiles is held at a time, so memory grows only with the image's width.
"""

import functools
import math
from collections.abc import Callable, Iterator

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
BYTES_PER_VALUE = 12  # up to three float32 copies of a row of tiles exist at once

MapMaker = Callable[[np.ndarray], np.ndarray]  # from a flat row of outputs for each tile, to their NCHW maps


def blending_weights(image_length: int, tile_length: int, scale: int) -> list[tuple[int, np.ndarray]]:
    """Return each tile's start along one axis of an image, and a weight for each pixel of its map along that axis.

    A map is `scale` times as long as its tile. A tile has the least context at its edges, so there its weight fades out
    in favour of its neighbour's. At every pixel, the weights of the maps that cover it add up to 1.
    """
    positions = np.arange(scale * tile_length)
    distances_to_edge = np.minimum(positions, positions[::-1]) + 0.5
    ramp = distances_to_edge**2
    spans = {
        start: slice(scale * start, scale * (start + tile_length)) for start in tile_starts(image_length, tile_length)
    }

    totals = np.zeros(scale * max(image_length, tile_length))
    for span in spans.values():
        totals[span] += ramp
    return [(start, (ramp / totals[span]).astype(np.float32)) for start, span in spans.items()]


def tile_maps(
    network: Network, image: np.ndarray, corners: list[tuple[int, int]], as_maps: MapMaker
) -> Iterator[np.ndarray]:
    """Yield the CHW map of the tile at each (top, left) corner of a CHW image, running the tiles in batches.

    An image that is smaller than a tile is padded by mirroring it at its bottom and right edges.
    """
    _, height, width = network.input_shape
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
        yield from as_maps(network.first_output(len(tiles), read_rows))


def blended_bands(
    network: Network, image: np.ndarray, as_maps: MapMaker, channels: int, scale: int = 1
) -> Iterator[tuple[slice, np.ndarray]]:
    """Run a network over a CHW image from the top down, yielding each band of rows once no later tile overlaps it.

    Args:
        network: It takes CHW tiles.
        image: The image, of any size.
        as_maps: Turns the network's outputs into the maps to blend.
        channels: The number of channels of a map.
        scale: How many times as high and as wide a map is as its tile.

    Yields:
        A slice of the whole map's rows, and their blended values as (channels, rows, width).

    Raises:
        ShapeError: The image has another number of channels than the model takes.
    """
    tile_channels, tile_height, tile_width = network.input_shape
    image_channels, image_height, image_width = image.shape
    if image_channels != tile_channels:
        raise ShapeError(f"the model takes images of {tile_channels} channel(s), not {image_channels}")

    tile_rows = blending_weights(image_height, tile_height, scale)  # each tile's start, and its pixels' weights
    tile_columns = blending_weights(image_width, tile_width, scale)
    corners = [(top, left) for top, _ in tile_rows for left, _ in tile_columns]
    maps = tile_maps(network, image, corners, as_maps)
    next_tops = [top for top, _ in tile_rows[1:]] + [image_height]

    shape = (channels, scale * tile_height, scale * max(image_width, tile_width))
    memory.require(BYTES_PER_VALUE * math.prod(shape), "so wide an image")
    # The weighted sum of the maps so far, for the rows that the current row of tiles covers.
    blended = np.zeros(shape, np.float32)
    for (top, row_weights), next_top in zip(tile_rows, next_tops, strict=True):
        for left, column_weights in tile_columns:
            blended[:, :, scale * left : scale * (left + tile_width)] += next(maps) * np.outer(
                row_weights, column_weights
            )
        band_height = scale * (next_top - top)
        yield slice(scale * top, scale * next_top), blended[:, :band_height, : scale * image_width]
        # Move the unfinished rows to the top, and fill the rest with zeros for the next row of tiles.
        blended = np.concatenate([blended[:, band_height:], np.zeros_like(blended[:, :band_height])], axis=1)
