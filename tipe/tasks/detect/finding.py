"""Runs a detector on a picture of any size."""

import functools
from collections.abc import Iterator

import numpy as np

from tipe.data.labels.boxes.dataset import View, views_of, window
from tipe.graph.preparation import Preparation
from tipe.network import Network
from tipe.tasks.detect.metrics import overlaps

TOGETHER = 8  # tiles
SEAM = 8  # pixels on each side of the line between two tiles, in which both may find an object
DOUBLE = 0.4  # the overlap from which two such boxes are one object

Outputs = Iterator[tuple[list[View], list[np.ndarray]]]


def tile_outputs(
    network: Network, names: tuple[str, ...], picture: np.ndarray, views: list[View], record: Preparation
) -> Outputs:
    for start in range(0, len(views), TOGETHER):
        some = views[start : start + TOGETHER]
        tiles = np.stack([window(picture, view, record) for view in some])
        yield some, network.outputs(names, len(some), functools.partial(network.batch, [tiles]))


def joined(rows: np.ndarray, views: list[View], record: Preparation, size: tuple[int, int]) -> np.ndarray:
    """Each tile's boxes as the picture's, best first. A box belongs to the tile where it is farthest from an edge."""
    lefts, tops = (np.unique([view[axis] for view in views]) for axis in (1, 2))
    found, is_near = [], []
    for boxes, view in zip(rows, views, strict=True):
        boxes = boxes[boxes[:, 4] > 0].astype(np.float64)
        middles = (boxes[:, :2] + boxes[:, 2:4]) / 2 + (view.left, view.top)
        depth = np.minimum(
            depth_in(middles[:, 0], view.left, lefts, record.width),
            depth_in(middles[:, 1], view.top, tops, record.height),
        )
        boxes[:, :4] = view.restored(boxes[:, :4], size)
        is_own = (depth > -SEAM) & (boxes[:, 2:4] > boxes[:, :2]).all(axis=1)
        found.append(boxes[is_own])
        is_near.append(depth[is_own] < 2 * SEAM)
    boxes, tiles = np.concatenate(found), np.repeat(np.arange(len(found)), list(map(len, found)))
    order = np.argsort(-boxes[:, 4], kind="stable")
    boxes, tiles, near = boxes[order], tiles[order], np.flatnonzero(np.concatenate(is_near)[order])
    is_kept = np.ones(len(boxes), bool)
    for place, row in enumerate(near):
        later = near[place + 1 :]
        if is_kept[row]:
            later = later[tiles[later] != tiles[row]]
            is_kept[later[overlaps(boxes[[row]], boxes[later])[0] > DOUBLE]] = False
    return boxes[is_kept]


def depth_in(places: np.ndarray, start: int, starts: np.ndarray, side: int) -> np.ndarray:
    """How far they lie inside the stretch of an axis that is nearest to this tile's middle."""
    lines = np.concatenate([[-np.inf], (starts[1:] + starts[:-1] + side) / 2, [np.inf]])
    number = np.searchsorted(starts, start)
    return np.minimum(places - lines[number], lines[number + 1] - places)


def boxes_in(
    network: Network, picture: np.ndarray, record: Preparation, size: tuple[int, int]
) -> tuple[np.ndarray, float]:
    """Rows of corners in pixels of `size`, score and class; and the highest score that the limit may have dropped."""
    views = views_of(record, size)
    rows = np.concatenate(
        [found for _, (found,) in tile_outputs(network, network.graph.outputs[:1], picture, views, record)]
    )
    last = rows[:, -1 - rows.shape[1] // 10, 4]  # suppression has made some room since the limit was reached
    return joined(rows, views, record, size), float(last.max())
