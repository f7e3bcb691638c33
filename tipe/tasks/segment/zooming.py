"""Chooses the scale at which a set is segmented, and brings pixels and logits to another scale.

A patch must be large enough to show what an object is, and the thinnest class must stay some pixels thick.
"""

import math

import numpy as np

from tipe.data.labels.masks.dataset import IGNORED, MaskedImages
from tipe.data.labels.views import View, window
from tipe.graph.preparation import Preparation
from tipe.support.memory import bands

MOST_MASKS = 100  # that are measured
PATCH_THICKNESSES = 4  # that a patch is to span, of the thickest class
LEAST_THICKNESS = 5  # pixels that the thinnest class keeps
LEAST_ZOOM = 1 / 8


def thicknesses_of(data: MaskedImages) -> tuple[float, ...]:
    """Return how thick each class's regions are, in pixels: twice their area over their outline's length.

    That is the width of a stripe, and about the radius of a disc. A class without an outline is left out.
    """
    areas = np.zeros(IGNORED + 1)
    outlines = np.zeros(IGNORED + 1)
    for item in data.items[:: 1 + len(data) // MOST_MASKS]:
        areas += item.counts
        for _, band in item.mask_bands():
            for first, second in [(band[1:], band[:-1]), (band[:, 1:], band[:, :-1])]:
                is_edge = first != second
                outlines += np.bincount(np.concatenate([first[is_edge], second[is_edge]]), minlength=IGNORED + 1)
    has_outline = outlines[:IGNORED] > 0
    return tuple((2 * areas[:IGNORED][has_outline] / outlines[:IGNORED][has_outline]).tolist())


def zoom_for(thicknesses: tuple[float, ...], image_side: int, patch_side: int) -> float:
    """Return the power of two, at most 1, to scale images of that shorter side by, for classes of those thicknesses."""
    if len(thicknesses) < 2:
        return 1.0
    *objects, _ = sorted(thicknesses)  # the thickest of all is taken for the background
    wanted = patch_side / (PATCH_THICKNESSES * objects[-1])
    least = max(LEAST_THICKNESS / objects[0], patch_side / image_side, LEAST_ZOOM)
    return min(1.0, 2.0 ** max(round(math.log2(wanted)), math.ceil(math.log2(least))))


def zoomed_size(plane: tuple[int, ...], zoom: float) -> tuple[int, int]:
    """Return the height and width of a `plane` after scaling."""
    height, width = plane
    return max(1, round(height * zoom)), max(1, round(width * zoom))


def resized_rows(image: np.ndarray, size: tuple[int, ...], rows: slice) -> np.ndarray:
    """Return some rows of a CHW image or map, as if it had been resized to that height and width bilinearly."""
    height, width = size
    band = Preparation(len(image), rows.stop - rows.start, width)
    return window(image, View((width, height), 0, rows.start), band)


def resized(image: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Return a CHW image at that height and width. It is read in bands, so a large one needs little memory."""
    return np.concatenate([resized_rows(image, size, rows) for rows in bands((len(image), *size))], axis=1)


def resized_mask(mask: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Return a mask at that height and width, with the class at the middle of each new pixel."""
    rows, columns = ((np.arange(new) + 0.5) * old / new for old, new in zip(mask.shape, size, strict=True))
    return mask[np.ix_(rows.astype(int), columns.astype(int))]
