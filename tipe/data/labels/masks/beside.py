"""Finds masks that lie in the same folder as their images."""

import os
import re
from collections import defaultdict

import numpy as np
from PIL import Image

from tipe.data.images import decoding
from tipe.data.raw import nfc_normalized
from tipe.data.sources.listing import JPEGS
from tipe.data.sources.pairing import Partners
from tipe.data.sources.tree import Tree

# Words at the start or the end of a file's name that say which of a pair it is.
MASK_WORD = re.compile(
    r"^(masks?|labels?|seg|gt)([-_ .]|$)|[-_ .](masks?|labels?|seg|segmentation|gt|anno|annotation)$"
)
IMAGE_WORD = re.compile(r"^(images?|img)([-_ .]|$)|[-_ .](images?|img|sat)$")
MAX_FILES_CHECKED = 8  # that are looked at to confirm that the supposed masks are masks
FLAT_SHARE = 0.8  # of a mask's pixels, at least, equal their neighbours
CLASS_SHARE = 0.01  # of a mask's pixels, at least, make a value a class, and not a soft edge or noise
DRAFT_SIDE = 256  # pixels, to which a JPEG file may be reduced for that


def masks_beside(tree: Tree) -> dict[str, str]:
    """Return the mask file for each image file, if at least half have one in their own folder; otherwise nothing.

    A mask has its image's name with a word such as "mask", as 7_mask.png has. Or it is 7.png beside 7.jpg.
    """
    files_by_name = defaultdict(list)
    for file in tree.files:
        folder, name = os.path.split(nfc_normalized(file).casefold())
        stem = os.path.splitext(name)[0]
        bare_stem = IMAGE_WORD.sub("", MASK_WORD.sub("", stem))
        files_by_name[folder, bare_stem].append(file)

    mask_of = {}
    for files in files_by_name.values():
        if len(files) == 2:
            image, mask = sorted(files, key=mask_rank)
            if mask_rank(image) != mask_rank(mask):
                mask_of[image] = mask

    # Names can pair up by chance, so a few of the supposed masks are checked.
    step = 1 + len(mask_of) // MAX_FILES_CHECKED
    checked_masks = list(mask_of.values())[::step]
    are_masks = all(map(has_mask_word, checked_masks)) or all(map(has_flat_areas, checked_masks))
    # A split without any masks, such as a competition's test images, does not count against them.
    splits_with_masks = {None, "train", *map(tree.split_of, mask_of)}
    image_count = sum(tree.split_of(files[0]) in splits_with_masks for files in files_by_name.values())
    return mask_of if are_masks and 2 * len(mask_of) >= image_count else {}


def look_like_masks(partners: Partners) -> bool:
    """Return whether a few of some images' partners have flat areas, as masks do, while the images have none."""
    images = list(partners)[:: 1 + len(partners) // MAX_FILES_CHECKED]
    return all(has_flat_areas(partners[image][0]) for image in images) and not any(map(has_flat_areas, images))


def have_several_classes(files: list[str]) -> bool:
    """Return whether any of a few mask files has areas of three or more values, and so is not black and white."""
    for file in files[:: 1 + len(files) // MAX_FILES_CHECKED]:
        pixels = None if file.lower().endswith(JPEGS) else draft_pixels(file)  # JPEG's noise adds values
        if pixels is None:
            continue
        pixels = pixels.reshape(*pixels.shape[:2], -1)
        is_flat = (pixels[1:, 1:] == pixels[1:, :-1]) & (pixels[1:, 1:] == pixels[:-1, 1:])
        flat_pixels = pixels[1:, 1:][is_flat.all(axis=2)]
        stride = 1 + len(flat_pixels) // DRAFT_SIDE**2
        _, counts = np.unique(flat_pixels[::stride], axis=0, return_counts=True)
        if np.sum(counts >= CLASS_SHARE * counts.sum()) > 2:
            return True
    return False


def has_mask_word(file: str) -> bool:
    """Return whether a file's name starts or ends with a word such as "mask" or "gt"."""
    stem = os.path.splitext(os.path.basename(file).lower())[0]
    return bool(MASK_WORD.search(stem))


def mask_rank(file: str) -> tuple[bool, bool]:
    """Return a sort key that is higher for a likelier mask: one that is named as a mask, or else is no JPEG."""
    suffix = os.path.splitext(file.lower())[1]
    return has_mask_word(file), suffix not in JPEGS


def has_flat_areas(file: str) -> bool:
    """Return whether most of a file's pixels equal their left neighbours, as a mask's do.

    This tells a mask from a copy of the image in another format. An unreadable file passes, and is reported later.
    """
    pixels = draft_pixels(file)
    if pixels is None:
        return True
    return pixels.shape[1] > 1 and bool(np.mean(pixels[:, 1:] == pixels[:, :-1]) > FLAT_SHARE)


def draft_pixels(file: str) -> np.ndarray | None:
    """Return an image file's pixels, perhaps at a reduced size, or None if it cannot be read."""
    try:
        with decoding.opened(file) as image:
            image, _ = decoding.upright(image, DRAFT_SIDE)
            return np.asarray(image) if isinstance(image, Image.Image) else image.values
    except decoding.DAMAGE:
        return None
