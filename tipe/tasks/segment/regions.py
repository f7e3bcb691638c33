"""The connected regions of each class in a set's masks, as objects with boxes."""

import numpy as np

from tipe.data.labels.masks.dataset import IGNORED, MaskedImages
from tipe.data.splitting import connected_components
from tipe.support.memory import copied
from tipe.tasks.mirroring import LabelledObject

MOST_MASKS = 200
MOST_SIDE = 96  # pixels that a mask is reduced to
LARGEST_REGIONS = 8  # of each mask
LEAST_PIXELS = 9


def regions_of(data: MaskedImages) -> list[LabelledObject]:
    """Return the largest regions of each mask, but for those of the first class, which is the background."""
    objects = []
    for row in range(0, len(data), 1 + len(data) // MOST_MASKS):
        scene = data.items[row]
        step = 1 + (max(scene.mask.shape) - 1) // MOST_SIDE
        mask = copied(scene.mask[::step, ::step])
        regions = region_numbers(mask)
        sizes = np.bincount(regions[(mask != 0) & (mask != IGNORED)], minlength=1)
        for region in np.argsort(-sizes, kind="stable")[:LARGEST_REGIONS]:
            if sizes[region] >= LEAST_PIXELS:
                rows, columns = np.nonzero(regions == region)
                corners = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
                box = corners * step / np.tile(scene.mask.shape[::-1], 2)
                objects.append(LabelledObject(scene.picture, box, int(mask.flat[region]), int(data.group_keys[row])))
    return objects


def region_numbers(mask: np.ndarray) -> np.ndarray:
    """Return, for each pixel, the flat index of the first pixel in its connected region of one class."""
    pixels = np.arange(mask.size).reshape(mask.shape)
    across = np.stack([pixels[:, :-1], pixels[:, 1:]], axis=-1)[mask[:, :-1] == mask[:, 1:]]
    down = np.stack([pixels[:-1], pixels[1:]], axis=-1)[mask[:-1] == mask[1:]]
    return connected_components(mask.size, np.concatenate([across, down])).reshape(mask.shape)
