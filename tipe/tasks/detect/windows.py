"""The fixed windows that a detector learns from, and their boxes as the loss takes them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tipe.augment import Warp
from tipe.data.dataset import Dataset, pick
from tipe.data.labels.boxes.dataset import KIND, BoxedImage, BoxedImages, View, views_of, window
from tipe.data.splitting import scrambled
from tipe.graph import Shape
from tipe.graph.preparation import Preparation
from tipe.support.threads import mapped
from tipe.tasks.detect.loss import IGNORED, NONE

VISIBLE = 0.5  # the share of a box that must be in the window; of less, nothing is learned
EMPTY = 0.3  # tiles without an object, for each that has one


def training_views(data: BoxedImages, record: Preparation) -> list[tuple[BoxedImage, View]]:
    """Each picture whole; or its tiles that have objects, and some of the rest."""
    views = [(boxed, view) for boxed in data.pictures for view in views_of(record, boxed.size)]
    if len(views) == len(data):
        return views
    has_boxes = np.array(
        [(targets_of(boxed, view, record, len(boxed.boxes))[:, 4] >= 0).any() for boxed, view in views]
    )
    share = EMPTY * has_boxes.sum() / max(1, (~has_boxes).sum())
    return [views[i] for i in np.flatnonzero(has_boxes | (scrambled(np.arange(len(views)), 0, 0) / 2.0**64 < share))]


def targets_of(boxed: BoxedImage, view: View, record: Preparation, most: int) -> np.ndarray:
    kinds = np.where(boxed.boxes[:, KIND], IGNORED, boxed.boxes[:, 4])
    rows = cut(np.c_[view.placed(boxed.boxes[:, :4], boxed.size), kinds], record.shape)
    rows = rows[rows[:, 4] != NONE][:most]
    return np.concatenate([rows, np.tile([0, 0, 0, 0, NONE], (most - len(rows), 1))]).astype(np.float32)


def cut(rows: np.ndarray, shape: Shape) -> np.ndarray:
    """Targets, cut to a window of that shape."""
    inside = rows[..., :4].clip(0, shape[:0:-1] * 2)
    whole, seen = (np.prod(boxes[..., 2:4] - boxes[..., :2], axis=-1) for boxes in (rows, inside))
    kinds = np.where(
        (seen <= 0) | (rows[..., 4] == NONE), NONE, np.where(seen < VISIBLE * whole, IGNORED, rows[..., 4])
    )
    return np.concatenate([inside, kinds[..., None]], axis=-1)


def moved(targets: np.ndarray, warp: Warp, shape: Shape) -> np.ndarray:
    """A turned box becomes the bounds of the ellipse in it, which fit most objects better than its corners' would."""
    rows = targets.reshape(len(targets), -1, 5)
    middles, halves = (rows[..., :2] + rows[..., 2:4]) / 2, (rows[..., 2:4] - rows[..., :2]) / 2
    middles, across, down = (warp.points(middles + halves * way, shape) for way in [(0, 0), (1, 0), (0, 1)])
    halves = np.hypot(across - middles, down - middles)
    rows = cut(np.concatenate([middles - halves, middles + halves, rows[..., 4:]], axis=-1), shape)
    return rows.astype(np.float32).reshape(targets.shape)


class Windows(Dataset):
    """They are cut when they are read. `numbers` gives each of the data's classes the network's."""

    def __init__(
        self, views: Sequence[tuple[BoxedImage, View]], record: Preparation, most: int, numbers: np.ndarray
    ) -> None:
        self.record = record
        targets = np.array([targets_of(boxed, view, record, most) for boxed, view in views])
        kinds = targets[..., 4]
        kinds[kinds >= 0] = numbers[kinds[kinds >= 0].astype(int)]
        super().__init__(views, targets.reshape(len(views), -1))

    def _hold(self, images: Any, labels: Any) -> None:
        self.views, self.labels = list(images), labels

    def _keep(self, places: np.ndarray) -> None:
        self.views, self.labels = [self.views[place] for place in places], self.labels[places]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.record.shape

    def read(self, rows: Any) -> np.ndarray:
        if not (places := pick(np.arange(len(self)), rows)).ndim:
            return window(self.views[places][0].pixels, self.views[places][1], self.record)
        return np.array(list(mapped(self.read, places))).reshape(-1, *self.shape)
