"""Runs a detector on an image of any size, tile by tile, and merges the tiles' boxes.

Terms:
    box: A row of left, top, right, bottom, score and class. A score of 0 marks a row of padding.
    tile: The pixels of one `View` of the image, at the network's input size. An image that fits whole is one tile.
    seam: The line midway through the overlap of two neighbouring tiles.
    territory: The part of a tile that lies within its seams, where no other tile's centre is nearer.
"""

import functools
from collections.abc import Iterator

import numpy as np

from tipe.data.labels.views import View, views_of, window
from tipe.graph.preparation import Preparation
from tipe.network import Network
from tipe.tasks.detect.metrics import SCORE, pairwise_iou

CLASS = 5  # the column of a box's class
TILES_PER_BATCH = 8
SEAM_MARGIN = 8  # pixels on each side of a seam, in which both tiles may report an object
DUPLICATE_IOU = 0.4  # two tiles' boxes near a seam that overlap by more than this are one object


def tile_outputs(
    network: Network, names: tuple[str, ...], image: np.ndarray, views: list[View], preparation: Preparation
) -> Iterator[tuple[list[View], list[np.ndarray]]]:
    """Run the network on the `views` of a CHW image, a batch at a time.

    A view is where one tile lies in the scaled image. `preparation` gives the tiles' size, and how they are cut.

    Yields:
        A batch's views, and the network's tensor for each of `names`, with a row for each of those views.
    """
    for start in range(0, len(views), TILES_PER_BATCH):
        batch_views = views[start : start + TILES_PER_BATCH]
        tiles = np.stack([window(image, view, preparation) for view in batch_views])
        # `network.outputs` fetches its inputs through a function, which is given a slice of the tiles.
        read_rows = functools.partial(network.batch, [tiles])
        yield batch_views, network.outputs(names, len(batch_views), read_rows)


def merge_tiles(
    tile_boxes: np.ndarray, views: list[View], preparation: Preparation, size: tuple[int, int]
) -> np.ndarray:
    """Merge the boxes of overlapping tiles into one list for the whole image, best first.

    A tile keeps only the boxes whose centres lie in its territory, or up to SEAM_MARGIN pixels outside it. Any other
    box is seen better by a neighbour, in which it lies farther from the edge. Duplicates along the seams are then
    removed.

    A seam is the line midway through the overlap of two tiles, and a tile's territory is the part within its seams. A
    box is a row of left, top, right, bottom, score and class, in which a score of 0 marks padding.

    Args:
        tile_boxes: The network's boxes, as (tiles, boxes, 6), in each tile's own pixels.
        views: Where each tile lies in the image.
        preparation: The model's preparation, which gives the tiles' width and height.
        size: The width and height of the original image, in whose pixels the result is.
    """
    tile_lefts = np.unique([view.left for view in views])
    tile_tops = np.unique([view.top for view in views])
    kept_boxes = []
    kept_depths = []
    tile_numbers = []
    for tile_number, (padded_boxes, view) in enumerate(zip(tile_boxes, views, strict=True)):
        boxes = padded_boxes[padded_boxes[:, SCORE] > 0].astype(np.float64)
        centres = (boxes[:, :2] + boxes[:, 2:4]) / 2 + (view.left, view.top)
        depths = np.minimum(
            depth_in_territory(centres[:, 0], view.left, tile_lefts, preparation.width),
            depth_in_territory(centres[:, 1], view.top, tile_tops, preparation.height),
        )
        boxes[:, :4] = view.restored(boxes[:, :4], size)
        has_area = (boxes[:, 2:4] > boxes[:, :2]).all(axis=1)
        is_kept = (depths > -SEAM_MARGIN) & has_area
        kept_boxes.append(boxes[is_kept])
        kept_depths.append(depths[is_kept])
        tile_numbers.append(np.full(np.count_nonzero(is_kept), tile_number))

    boxes = np.concatenate(kept_boxes)
    # A depth is how far a box's centre lies inside the territory. As a heuristic, duplicates are sought up to twice the
    # margin from a seam.
    is_near_seam = np.concatenate(kept_depths) < 2 * SEAM_MARGIN
    best_first = np.argsort(-boxes[:, SCORE], kind="stable")
    return without_duplicates(boxes[best_first], np.concatenate(tile_numbers)[best_first], is_near_seam[best_first])


def without_duplicates(boxes: np.ndarray, tile_numbers: np.ndarray, is_near_seam: np.ndarray) -> np.ndarray:
    """Return the `boxes`, which come best first, after non-maximum suppression across the seams.

    A box near a seam is dropped if a better one of its class there, from another tile, overlaps it by more than
    DUPLICATE_IOU.

    A seam is the line midway through the overlap of two tiles. `tile_numbers` has the tile that found each box.
    """
    is_kept = np.ones(len(boxes), bool)
    seam_rows = np.flatnonzero(is_near_seam)
    for position, row in enumerate(seam_rows):
        if not is_kept[row]:
            continue
        worse_rows = seam_rows[position + 1 :]
        is_rival = (tile_numbers[worse_rows] != tile_numbers[row]) & (boxes[worse_rows, CLASS] == boxes[row, CLASS])
        rival_rows = worse_rows[is_rival]
        ious = pairwise_iou(boxes[[row]], boxes[rival_rows])[0]
        is_kept[rival_rows[ious > DUPLICATE_IOU]] = False
    return boxes[is_kept]


def depth_in_territory(positions: np.ndarray, tile_start: int, all_starts: np.ndarray, tile_length: int) -> np.ndarray:
    """Return how many pixels each position lies inside one tile's territory, along one axis; negative if outside.

    A tile's territory ends at its seams, which lie midway through its overlaps with its neighbours.

    Args:
        positions: Coordinates along the axis, in the scaled image that the tiles are cut from.
        tile_start: Where this tile starts.
        all_starts: Where the tiles start, sorted and without repeats.
        tile_length: The length of a tile along the axis.
    """
    seams = (all_starts[1:] + all_starts[:-1] + tile_length) / 2
    borders = np.concatenate([[-np.inf], seams, [np.inf]])
    tile_number = np.searchsorted(all_starts, tile_start)
    return np.minimum(positions - borders[tile_number], borders[tile_number + 1] - positions)


def boxes_in(
    network: Network, image: np.ndarray, preparation: Preparation, size: tuple[int, int]
) -> tuple[np.ndarray, float]:
    """Detect the objects in a CHW image whose original width and height are `size`.

    `preparation` says whether the image is run whole or in tiles. A box is a row of left, top, right, bottom, score and
    class.

    Returns:
        The boxes, best first and in the pixels of `size`; and an estimate of the highest score that was lost to the
        network's limit on boxes in a tile, which is 0 if no tile came near that limit.
    """
    views = views_of(preparation, size)
    batches = tile_outputs(network, network.graph.outputs[:1], image, views, preparation)
    tile_boxes = np.concatenate([outputs[0] for _, outputs in batches])

    # A tile's rows are sorted by falling score. The network keeps `limit` boxes, and then non-maximum suppression drops
    # some and fills the end with zeros, so even a full tile's last row may be empty. As a heuristic, the score a tenth
    # of the way from the end stands for that of the best box that the limit cut off.
    limit = tile_boxes.shape[1]
    scores_near_limit = tile_boxes[:, -1 - limit // 10, SCORE]
    return merge_tiles(tile_boxes, views, preparation, size), float(scores_near_limit.max())
