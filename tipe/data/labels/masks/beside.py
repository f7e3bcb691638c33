"""Tells masks that lie among their pictures."""

import os
import re
from collections import defaultdict

import numpy as np
from PIL import Image

from tipe.data.images import decoding
from tipe.data.raw import composed
from tipe.data.sources.listing import JPEGS
from tipe.data.sources.tree import Tree

MASK_WORD = re.compile(r"^(masks?|labels?|seg|gt)[-_ .]|[-_ .](masks?|labels?|seg|segmentation|gt|anno|annotation)$")
IMAGE_WORD = re.compile(r"^(images?|img)[-_ .]|[-_ .](images?|img|sat)$")
TRIED, FLAT = 8, 0.8  # files; and the share of a mask's pixels that equal their neighbours


def masks_beside(tree: Tree) -> dict[str, str]:
    """Each picture's mask, if most have one in their own folder: 7_mask.png, or 7.png beside 7.jpg."""
    named = defaultdict(list)
    for file in tree.files:
        folder, name = os.path.split(composed(file).casefold())
        named[folder, IMAGE_WORD.sub("", MASK_WORD.sub("", os.path.splitext(name)[0]))].append(file)

    def likeness(file: str) -> tuple[bool, bool]:
        stem, suffix = os.path.splitext(os.path.basename(file).lower())
        return bool(MASK_WORD.search(stem)), suffix not in JPEGS

    twos = (sorted(files, key=likeness) for files in named.values() if len(files) == 2)
    pairs = {picture: mask for picture, mask in twos if likeness(picture) != likeness(mask)}
    sample = list(pairs.values())[:: 1 + len(pairs) // TRIED]
    are_masks = all(likeness(mask)[0] for mask in sample) or all(map(is_flat, sample))
    return pairs if 2 * len(pairs) >= len(named) and are_masks else {}


def is_flat(file: str) -> bool:
    """As a photo in another format is not."""
    try:
        with decoding.opened(file) as picture:
            pixels = np.asarray(picture) if isinstance(picture, Image.Image) else picture.values
    except decoding.DAMAGE:
        return True
    return pixels.shape[1] > 1 and bool(np.mean(pixels[:, 1:] == pixels[:, :-1]) > FLAT)
