"""Masks from polygons, and from COCO's run lengths."""

from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from tipe.data.files.annotations import Annotated


def drawn(item: Annotated, numbers: dict[str, int], size: tuple[int, int], is_relative: bool) -> np.ndarray:
    """A mask of that width and height. A later object covers an earlier one; one without an outline fills its box."""
    mask, scale = Image.new("L", size), size if is_relative else (1, 1)
    for name, (left, top, right, bottom), _, outline in item.marks:
        if isinstance(outline, dict):
            mask.paste(numbers.get(name, 0), mask=Image.fromarray(from_run_lengths(outline, size)))
            continue
        for polygon in outline or [(left, top, right, top, right, bottom, left, bottom)]:
            points = np.reshape(polygon, (-1, 2)) * scale
            # Pillow fills every pixel that an edge touches, so each corner is taken half a pixel inwards.
            points = np.floor(points + 0.5 * np.sign(points.mean(axis=0) - points)).clip(-1, 2**20)
            if len(points) > 2:
                ImageDraw.Draw(mask).polygon(points.ravel().tolist(), numbers.get(name, 0))
    return np.asarray(mask)


def from_run_lengths(outline: dict[str, Any], size: tuple[int, int]) -> np.ndarray:
    """Runs of outside and inside in turn, down each column."""
    counts = unpacked(outline["counts"]) if isinstance(outline["counts"], str) else outline["counts"]
    if sum(counts) != size[0] * size[1] or min(counts) < 0:
        raise ValueError(f"its run lengths are not those of {size[0]}x{size[1]} pixels")
    return np.ascontiguousarray((np.arange(len(counts)) % 2 == 1).repeat(counts).reshape(size).T)


def unpacked(text: str) -> list[int]:
    """A character has five bits of a signed number, and a sixth if more follow. Runs past the third are differences."""
    counts, value, shift = list[int](), 0, 0
    for bits in (ord(character) - 48 for character in text):
        value, shift = value | (bits & 31) << shift, shift + 5
        if not bits & 32:
            counts.append(value - (1 << shift if bits & 16 else 0) + (counts[-2] if len(counts) > 2 else 0))
            value = shift = 0
    return counts
