"""Boxes on their pictures."""

from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from tipe.data.arrays import visible_bytes
from tipe.data.images.preparing import as_pil_image
from tipe.support.text import printable
from tipe.tasks.predicting import class_colour

Colour = tuple[int, ...]


def colours(count: int) -> list[Colour]:
    return [class_colour(number, 0.65) for number in range(count)]


def drawn(
    picture: np.ndarray,
    size: tuple[int, ...],
    boxes: Iterable[tuple[Sequence[float], Colour, str]],
    side: int | None = None,
) -> Image.Image:
    """A CHW picture, perhaps made to fit a `side`, with boxes in the pixels of that `size`, each with any caption."""
    pixels = picture if picture.dtype == np.uint8 else visible_bytes(picture)
    image = as_pil_image(pixels).convert("RGB")
    if side:
        image = image.resize([max(1, round(side * own / max(size))) for own in size], Image.Resampling.BILINEAR)
    pen, scale = ImageDraw.Draw(image), np.tile(np.divide(image.size, size), 2)
    width = min(max(2, max(image.size) // 400), 4)
    font = ImageFont.load_default(5 * width + 1)
    for box, colour, caption in boxes:
        left, top, right, bottom = (np.asarray(box[:4]) * scale).tolist()
        pen.rectangle((left, top, right, bottom), outline=colour, width=width)
        if caption and right - left > 12 * width:
            place = pen.textbbox((left + width, top), printable(caption), font)
            pen.rectangle((left, top, place[2] + width, place[3] + 1), fill=colour)
            pen.text((left + width, top), printable(caption), "black", font)
    return image


def as_planes(image: Image.Image) -> np.ndarray:
    return np.asarray(image).transpose(2, 0, 1)
