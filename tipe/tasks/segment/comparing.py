"""Lays true and predicted masks over their images, as arrays of RGB bytes."""

from typing import NamedTuple

import numpy as np

from tipe.augment import Augment, Warp
from tipe.data.dataset import Dataset
from tipe.data.labels.masks.dataset import IGNORED, MaskedImages
from tipe.support.memory import copy_and_release
from tipe.tasks.predictor import Predictor
from tipe.tasks.segment.feed import MaskFeed, move_masks
from tipe.tasks.segment.loss import DiceCrossEntropy
from tipe.tasks.segment.overlays import colours, tinted
from tipe.tasks.segment.patches import Patches
from tipe.tasks.segment.tiling import mask_of, zoom_of
from tipe.tasks.segment.zooming import resized, resized_mask, thicknesses_of, zoom_for, zoomed_size

PREVIEWED_PATCHES = 16
PREVIEWED_SIDE = 128
RED_WHERE_WRONG = np.array([(0, 0, 0), (255, 0, 0)], np.uint8)


class Comparison(NamedTuple):
    """The middle of a CHW `image`, with its `true_mask` and its `predicted_mask` in the network's class numbers."""

    image: np.ndarray
    true_mask: np.ndarray
    predicted_mask: np.ndarray

    @classmethod
    def of(cls, predictor: Predictor, data: Dataset, row: int, side: int) -> "Comparison":
        """Run the network on the middle `side` x `side` pixels, as it sees them, of one of the data's images."""
        feed = MaskFeed(predictor, data, DiceCrossEntropy())  # only to read the masks; the loss is not used
        middle = feed.data.items[row].middle(round(side / zoom_of(predictor.network)))
        image = copy_and_release(middle.pixels)
        size = zoomed_size(middle.mask.shape, zoom_of(predictor.network))
        # `network_classes` turns the data's class numbers into the network's.
        masks = (feed.network_classes[middle.mask], mask_of(predictor.network, image))
        return cls(resized(image, size), *(resized_mask(mask, size) for mask in masks))

    def differences(self) -> np.ndarray:
        """Return the image as HWC bytes, tinted red where the prediction is wrong."""
        is_wrong = (self.predicted_mask != self.true_mask) & (self.true_mask != IGNORED)  # unlabelled pixels never are
        return tinted(self.image, is_wrong.astype(np.uint8), RED_WHERE_WRONG)


def previewed_patches(data: MaskedImages, augment: object) -> list[np.ndarray]:
    """Return some training patches as CHW images from 0 to 1, each followed by itself under its mask.

    "Under its mask" means tinted with its classes' colours. The patches are augmented only if `augment` is an
    `Augment`, since any other function could not move the masks too.
    """
    zoom = zoom_for(thicknesses_of(data), min(data.shape[1:]), PREVIEWED_SIDE)  # as in a run without options
    size = tuple(min(PREVIEWED_SIDE, side) for side in zoomed_size(data.shape[1:], zoom))
    images, masks = Patches(data, size, zoom=zoom).batch(0, range(PREVIEWED_PATCHES))
    if isinstance(augment, Augment):
        warp = Warp.at(augment, seed=0, step=0)  # one set of random moves, for the images and the masks alike
        images = warp.images(images)
        masks = move_masks(masks.astype(np.float32), masks.shape[1:], warp).astype(np.uint8)
    palette = colours(data.classes or ())
    panels = []
    for image, mask in zip(images, masks, strict=True):
        panels += [tinted(image, np.zeros_like(mask), palette), tinted(image, mask, palette)]
    return [panel.transpose(2, 0, 1) / 255 for panel in panels]
