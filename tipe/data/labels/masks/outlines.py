"""Draws masks from the outlines in annotations. Polygons and run lengths get the pixels that pycocotools gives them."""

import re
import warnings
from typing import Any

import numpy as np
from pycocotools import mask as coco

from tipe.data.files.annotations import Annotated, Annotations, Mark
from tipe.data.files.annotations.common import IGNORED_CLASS
from tipe.data.files.annotations.shapes import Patch, Polygon, RunLengths, rectangle
from tipe.data.labels.masks.dataset import IGNORED

PACKED_RUN_LENGTHS = re.compile("(?:[P-o]{0,6}+[0-O])++")  # each number is up to seven characters
LONGEST_OUTLINE = 10_000_000  # pixels, of one object. pycocotools takes up to 100 bytes for each

Encoded = dict[str, Any]  # pycocotools' compressed run lengths


def draw_mask(item: Annotated, export: Annotations, class_numbers: dict[str, int], size: tuple[int, int]) -> np.ndarray:
    """Return a uint8 mask of class numbers, drawn from one image's annotations.

    An object without an outline fills its box.

    Args:
        item: The image's annotations.
        export: All the annotations, which say what the coordinates mean and which object is in front.
        class_numbers: The number of each class, by its name. Any other class is drawn as 0, the background.
        size: The mask's width and height.
    """
    mask = np.zeros(size[::-1], np.uint8)
    marks = item.marks if export.is_stacked else sorted(item.marks, key=box_area, reverse=True)
    for mark in marks:
        left, top, is_inside = pixels_of(mark, size, export.is_relative)
        is_inside = is_inside[max(0, -top) :, max(0, -left) :]
        window = mask[max(0, top) :, max(0, left) :][: is_inside.shape[0], : is_inside.shape[1]]
        class_number = IGNORED if mark.name == IGNORED_CLASS else class_numbers.get(mark.name, 0)
        window[is_inside[: window.shape[0], : window.shape[1]]] = class_number
    return mask


def pixels_of(mark: Mark, size: tuple[int, int], is_relative: bool) -> tuple[int, int, np.ndarray]:
    """Return the left and top of a rectangle around an object, and whether each of its pixels belongs to the object."""
    if isinstance(mark.outline, Patch):
        return mark.outline.left, mark.outline.top, mark.outline.pixels()
    if isinstance(mark.outline, RunLengths):
        return 0, 0, from_run_lengths(mark.outline, size)
    return from_polygons(mark.outline or [rectangle(mark.box)], size, is_relative)


def box_area(mark: Mark) -> float:
    """Return the area of an object's box."""
    left, top, right, bottom = mark.box
    return abs((right - left) * (bottom - top))


def decoded(encoded: Encoded) -> np.ndarray:
    """Return compressed run lengths as a uint8 mask."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of its own use of NumPy
        return coco.decode(encoded)


def from_polygons(polygons: list[Polygon], size: tuple[int, int], is_relative: bool) -> tuple[int, int, np.ndarray]:
    """Return the left and top of the box around some polygons, and whether each pixel of that box is inside them."""
    width, height = size
    corners = [np.reshape(polygon, (-1, 2)) * (size if is_relative else 1) for polygon in polygons if len(polygon) > 4]
    if sum(np.abs(points - np.roll(points, 1, axis=0)).sum() for points in corners) > LONGEST_OUTLINE:
        raise ValueError(f"an outline is over {LONGEST_OUTLINE:,} pixels long")
    if not corners:
        return 0, 0, np.zeros((0, 0), bool)
    encoded = coco.merge(coco.frPyObjects([points.ravel().tolist() for points in corners], height, width))
    left, top, box_width, box_height = coco.toBbox(encoded).astype(int)
    return left, top, decoded(encoded)[top : top + box_height, left : left + box_width] > 0


def from_run_lengths(outline: RunLengths, size: tuple[int, int]) -> np.ndarray:
    """Return whether each pixel of an image of that width and height is inside a mask.

    pycocotools trusts its input, so the lengths are checked around it.
    """
    width, height = size
    wrong_size = ValueError(f"its run lengths are not those of {width}x{height} pixels")
    if not isinstance(outline.counts, str):
        if sum(outline.counts) != width * height:
            raise wrong_size
        return decoded(coco.frPyObjects({"counts": list(outline.counts), "size": [height, width]}, height, width)) > 0
    if not PACKED_RUN_LENGTHS.fullmatch(outline.counts):
        raise ValueError("its run lengths are not in COCO's compressed form")
    try:
        pixels = decoded({"counts": outline.counts, "size": [height, width]})
    except ValueError:  # they are too long
        raise wrong_size from None
    if coco.encode(pixels)["counts"] != outline.counts.encode():  # they are too short
        raise wrong_size
    return pixels > 0
