"""The connected regions of each class in a set's masks, as objects with boxes."""

import numpy as np

from tipe.data.labels.masks.dataset import IGNORED, MaskedImages
from tipe.data.splitting import connected_components
from tipe.support.memory import copy_and_release
from tipe.tasks.mirroring import LabelledObject

MOST_MASKS = 200
MOST_SIDE = 96  # pixels that a mask is reduced to
LARGEST_REGIONS = 8  # of each mask
LEAST_PIXELS = 9


def regions_of(data: MaskedImages) -> list[LabelledObject]:
    """Return the largest regions of each mask, but for those of the first class, which is the background.

    A region is a connected area of one class. The regions are used to check whether flipping an image would turn one
    class into another, as with left and right arrows. For that, up to MOST_MASKS masks, shrunk to at most MOST_SIDE
    pixels a side, are enough. Each region comes with its image, its box, its class and its image's group of
    near-duplicates.
    """
    objects = []
    for row in range(0, len(data), 1 + len(data) // MOST_MASKS):
        item = data.items[row]
        step = 1 + (max(item.mask.shape) - 1) // MOST_SIDE
        mask = copy_and_release(item.mask[::step, ::step])
        regions = region_numbers(mask)  # a region's number is the flat index of its first pixel
        sizes = np.bincount(regions[(mask != 0) & (mask != IGNORED)], minlength=1)
        for region in np.argsort(-sizes, kind="stable")[:LARGEST_REGIONS]:
            if sizes[region] >= LEAST_PIXELS:
                rows, columns = np.nonzero(regions == region)
                corners = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
                box = corners * step / np.tile(item.mask.shape[::-1], 2)  # as shares of the width and height
                objects.append(LabelledObject(item.pixels, box, int(mask.flat[region]), int(data.group_keys[row])))
    return objects


def region_numbers(mask: np.ndarray) -> np.ndarray:
    """Return, for each pixel, the flat index of the first pixel in its connected region of one class."""
    pixels = np.arange(mask.size).reshape(mask.shape)
    # The pairs of neighbouring pixels that have the same class, which are the edges of a graph.
    across = np.stack([pixels[:, :-1], pixels[:, 1:]], axis=-1)[mask[:, :-1] == mask[:, 1:]]
    down = np.stack([pixels[:-1], pixels[1:]], axis=-1)[mask[:-1] == mask[1:]]
    return connected_components(mask.size, np.concatenate([across, down])).reshape(mask.shape)
