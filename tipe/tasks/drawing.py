"""What the tasks that draw on images share: their colours, and an image to draw on."""

import numpy as np
from PIL import Image

from tipe.data.arrays import visible_bytes
from tipe.data.images.preparing import as_pil_image
from tipe.tasks.predicting import class_colour

Colour = tuple[int, ...]  # red, green and blue, from 0 to 255

SATURATION = 0.65


def colours(count: int) -> list[Colour]:
    """Return a distinct colour for each of `count` classes."""
    return [class_colour(number, SATURATION) for number in range(count)]


def canvas_of(image: np.ndarray) -> Image.Image:
    """Return an RGB copy of a CHW image of bytes or floats."""
    return as_pil_image(image if image.dtype == np.uint8 else visible_bytes(image)).convert("RGB")


def as_planes(image: Image.Image) -> np.ndarray:
    """Return an RGB PIL image as a CHW array of bytes."""
    return np.asarray(image).transpose(2, 0, 1)
