"""Chooses the random crops that a detector trains on: small ones, most of them around an object.

A step on crops costs a fraction of one on whole images, and none of it goes on padding.
A window is one input of the finished network: a whole image, or a tile. A crop is a part of a window.
"""

import math
from typing import NamedTuple

import numpy as np

from tipe.data.labels.views import View
from tipe.data.splitting import uniform_draws
from tipe.tasks.detect.loss import TARGET_CLASS, TARGET_COLUMNS
from tipe.tasks.detect.windows import Windows

BATCH = 16  # which fills the widest vector
SIDE_UNIT = 32  # a backbone halves the sides five times, so they are multiples of this
LEAST_CROP_SIDE = 192
HELD_BOXES = 0.9  # the share of each class's boxes that fit into a crop
BACKGROUND_SHARE = 0.2  # of the crops, which lie anywhere
# An epoch has as many crops as would cover the images once, within these bounds.
FEWEST_CROPS = 64
MOST_CROPS = 1600


class Crop(NamedTuple):
    """A crop before its zoom is known.

    Attributes:
        window: The number of its window.
        box: The left, top, right and bottom, in the window's pixels, of what it is to hold.
        place: Two numbers from 0 to 1: how far it lies to the right and down, within the room that the box leaves.
        variant: A number from 0 to 1, which picks its zoom or its view.
    """

    window: int
    box: np.ndarray
    place: np.ndarray
    variant: float

    def corner(self, size: np.ndarray, region: np.ndarray, zoom: float = 1) -> np.ndarray:
        """Return the x and y of the top left corner of a crop of that width and height, in the zoomed window.

        It stays inside the `region` that the image covers, or holds all of it along an axis where that is smaller.
        """
        box = zoom * self.box
        lowest = box[2:] - size
        corner = lowest + self.place * (box[:2] - lowest)
        first = zoom * region[:2]
        last = zoom * region[2:] - size
        return corner.clip(np.minimum(first, last), np.maximum(first, last))


class Crops:
    """A sampler of crops. One depends only on the seed, the epoch and its own number in that epoch.

    Objects of rare classes are drawn more often, and so are those in images with few others.

    Attributes:
        size: A crop's height and width.
        regions: For each window, the left, top, right and bottom of the part that its image covers.
        count: The number of crops in an epoch.
    """

    def __init__(self, windows: Windows, seed: int) -> None:
        """Choose the crops' size from the boxes in the `windows`, and weigh each box."""
        self.seed = seed
        _, height, width = windows.shape
        self.regions = np.array([region_of(view, width, height) for _, view in windows.views])
        targets = windows.labels.reshape(len(windows), -1, TARGET_COLUMNS)
        is_object = targets[..., TARGET_CLASS] >= 0
        self.boxes = targets[is_object]
        self.window_numbers, _ = np.nonzero(is_object)

        classes = self.boxes[:, TARGET_CLASS].astype(int)
        # The roots go half of the way to equal shares, for the classes and for the images.
        weights = 1 / np.sqrt(is_object.sum(axis=1)[self.window_numbers])
        weights /= np.sqrt(np.bincount(classes, weights)[classes])
        self.cumulative_weights = np.cumsum(weights)

        side = crop_side(self.boxes)
        self.size = (min(side, height), min(side, width))
        area = np.prod(self.regions[:, 2:] - self.regions[:, :2], axis=1).sum()
        self.count = min(max(BATCH * round(area / math.prod(self.size) / BATCH), FEWEST_CROPS), MOST_CROPS)

    def crop(self, epoch: int, number: int) -> Crop:
        """Return the crop with that `number` in an epoch."""
        draws = uniform_draws(number, 7, self.seed, 2**32 + epoch)  # 2**32 sets these apart from the seed's others
        kind, choice, variant = draws[:3]
        if kind >= BACKGROUND_SHARE and len(self.boxes):
            row = np.searchsorted(self.cumulative_weights, choice * self.cumulative_weights[-1])
            return Crop(int(self.window_numbers[row]), self.boxes[row, :4], draws[3:5], variant)
        window = int(choice * len(self.regions))
        region = self.regions[window]
        point = region[:2] + draws[5:] * (region[2:] - region[:2])
        return Crop(window, np.tile(point, 2), draws[3:5], variant)


def region_of(view: View, width: int, height: int) -> np.ndarray:
    """Return the left, top, right and bottom of the part of a window of that size which its image covers."""
    edges = np.array([0, 0, *view.size]) - (view.left, view.top, view.left, view.top)
    return edges.clip(0, (width, height, width, height))


def crop_side(boxes: np.ndarray) -> int:
    """Return a side in pixels that holds nearly all the boxes of every class."""
    sides = (boxes[:, 2:4] - boxes[:, :2]).max(axis=1)
    classes = boxes[:, TARGET_CLASS]
    needed = max((np.quantile(sides[classes == number], HELD_BOXES) for number in np.unique(classes)), default=0)
    return max(LEAST_CROP_SIDE, SIDE_UNIT * math.ceil(needed / SIDE_UNIT))
