"""Lays true and predicted masks over their images, as arrays of RGB bytes."""

import numpy as np

from tipe.augment import Augment, Warp
from tipe.data.dataset import Dataset
from tipe.data.labels.masks.dataset import IGNORED, MaskedImages
from tipe.support.memory import copy_and_release
from tipe.support.text import show_shape
from tipe.tasks.predictor import Predictor
from tipe.tasks.presenter import Illustration
from tipe.tasks.segment.feed import MaskFeed, move_masks
from tipe.tasks.segment.loss import DiceCrossEntropy
from tipe.tasks.segment.overlays import colours, tinted
from tipe.tasks.segment.patches import Patches
from tipe.tasks.segment.tiling import mask_of, zoom_of
from tipe.tasks.segment.zooming import resized, resized_mask, thicknesses_of, zoom_for, zoomed_size

PREVIEWED_PATCHES = 16
PREVIEWED_SIDE = 128
LARGEST_COMPARED_SIDE = 1024  # in the pixels that the network sees
SHOWN_SIDE = 768
RED_WHERE_WRONG = np.array([(0, 0, 0), (255, 0, 0)], np.uint8)


def compared(predictor: Predictor, data: Dataset, row: int) -> Illustration:
    """Run the network on one of the data's images, and return its truth, its prediction and their differences.

    Of a very large image only the middle is shown, since thin regions would vanish if it were scaled down.
    """
    feed = MaskFeed(predictor, data, DiceCrossEntropy())  # only to read the masks; the loss is not used
    whole = feed.data.items[row]
    middle = whole.middle(round(LARGEST_COMPARED_SIDE / zoom_of(predictor.network)))
    pixels = copy_and_release(middle.pixels)
    size = zoomed_size(middle.mask.shape, min(1, SHOWN_SIDE / max(middle.mask.shape)))
    image = resized(pixels, size)
    truth = resized_mask(feed.network_classes[middle.mask], size)  # in the network's class numbers
    prediction = resized_mask(mask_of(predictor.network, pixels), size)
    is_wrong = (prediction != truth) & (truth != IGNORED)

    palette = colours(predictor.names)
    panels = {
        "truth": tinted(image, truth, palette),
        "prediction": tinted(image, prediction, palette),
        "differences": tinted(image, is_wrong.astype(np.uint8), RED_WHERE_WRONG),
    }
    remark = ""
    if middle.mask.shape != whole.mask.shape:
        shown_size, whole_size = (show_shape(one.mask.shape[::-1]) for one in (middle, whole))
        remark = f"the middle {shown_size} of {whole_size} pixels"
    return Illustration({title: panel.transpose(2, 0, 1) for title, panel in panels.items()}, remark)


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
