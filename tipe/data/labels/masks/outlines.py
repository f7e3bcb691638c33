"""Draws masks from the outlines in annotations: polygons, or COCO's run-length encoding (RLE)."""

from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from tipe.data.files.annotations import Annotated

MAX_COORDINATE = 2**20  # to which a polygon's corners are clipped

# COCO's compressed RLE writes a number as characters of six bits each, the lowest digit first.
FIRST_CHARACTER = ord("0")
DIGIT_BITS = 5
DIGIT_MASK = 0b011111
SIGN_BIT = 0b010000  # in a number's last character
CONTINUES_BIT = 0b100000


def draw_mask(item: Annotated, class_numbers: dict[str, int], size: tuple[int, int], is_relative: bool) -> np.ndarray:
    """Return a uint8 mask of class numbers, drawn from one image's annotations.

    A later object covers an earlier one. An object without an outline fills its box.

    Args:
        item: The image's annotations.
        class_numbers: The number of each class, by its name. Any other class is drawn as 0, the background.
        size: The mask's width and height.
        is_relative: Whether coordinates are in fractions of the image's sides, and not in pixels.
    """
    mask = Image.new("L", size)
    scale = size if is_relative else (1, 1)
    for mark in item.marks:
        class_number = class_numbers.get(mark.name, 0)
        # An outline is COCO's run-length encoding, in a dict, or else a list of polygons.
        if isinstance(mark.outline, dict):
            mask.paste(class_number, mask=Image.fromarray(from_run_lengths(mark.outline, size)))
            continue
        left, top, right, bottom = mark.box
        polygons = mark.outline or [(left, top, right, top, right, bottom, left, bottom)]
        for polygon in polygons:
            fill_polygon(mask, np.reshape(polygon, (-1, 2)) * scale, class_number)
    return np.asarray(mask)


def fill_polygon(mask: Image.Image, corners: np.ndarray, class_number: int) -> None:
    """Fill a polygon in the mask, given its corners as rows of x and y. One with under three corners draws nothing."""
    # Pillow fills every pixel that an edge touches, so each corner is moved half a pixel inwards.
    inwards = np.sign(corners.mean(axis=0) - corners)
    corners = np.floor(corners + 0.5 * inwards).clip(-1, MAX_COORDINATE)
    if len(corners) > 2:
        ImageDraw.Draw(mask).polygon(corners.ravel().tolist(), class_number)


def from_run_lengths(outline: dict[str, Any], size: tuple[int, int]) -> np.ndarray:
    """Return a boolean (H, W) mask from a COCO RLE object, for an image whose `size` is (W, H).

    Its "counts" are the lengths of runs outside and inside the object in turn, going down each column.
    """
    width, height = size
    lengths = outline["counts"]
    if isinstance(lengths, str):
        lengths = decompress_run_lengths(lengths)
    if sum(lengths) != width * height or min(lengths) < 0:
        raise ValueError(f"its run lengths are not those of {width}x{height} pixels")
    run_is_inside = np.arange(len(lengths)) % 2 == 1
    columns = run_is_inside.repeat(lengths).reshape(width, height)
    return np.ascontiguousarray(columns.T)


def decompress_run_lengths(text: str) -> list[int]:
    """Return the run lengths in a string of COCO's compressed RLE.

    Each character holds five bits of a signed number, and a sixth that says whether more follow. From the fourth run
    on, the number is the difference from the run two before.
    """
    lengths: list[int] = []
    number = 0
    shift = 0
    for character in text:
        bits = ord(character) - FIRST_CHARACTER
        number |= (bits & DIGIT_MASK) << shift
        shift += DIGIT_BITS
        if bits & CONTINUES_BIT:
            continue
        if bits & SIGN_BIT:
            number -= 1 << shift
        if len(lengths) > 2:
            number += lengths[-2]
        lengths.append(number)
        number = 0
        shift = 0
    return lengths
