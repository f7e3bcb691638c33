"""Writes predicted masks as PNG files, both alone and as coloured overlays on their images."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin

from tipe.data.files.predicted import PNG_KEY, mark_of_pixels, refuse_if_corrected
from tipe.support.files import atomic_write, make_folder
from tipe.support.memory import bands
from tipe.tasks.predicting import class_colour

OPACITY = 0.4  # of a class's colour in an overlay
SATURATION = 0.9
BLACK = (0, 0, 0)
WHITE = (255, 255, 255)


def colours(classes: Sequence[str]) -> np.ndarray:
    """Return a palette with a row of RGB bytes for each class name.

    The first class, the background, is black. A class with a name like "#ff8000" gets that colour, unless it is a
    grey. Any other class gets a colour by its position.
    """
    palette: list[tuple[int, ...]] = [BLACK]
    for number, name in enumerate(classes[1:]):
        palette.append(colour_in_name(name) or class_colour(number, SATURATION))
    return np.array(palette, np.uint8)


def colour_in_name(name: str) -> tuple[int, ...] | None:
    """Return the RGB bytes of a class name such as "#ff8000", or None for a grey or for any other name."""
    if not re.fullmatch("#[0-9a-f]{6}", name):
        return None
    red, green, blue = bytes.fromhex(name[1:])
    return None if red == green == blue else (red, green, blue)


def tinted(image: np.ndarray, mask: np.ndarray, palette: np.ndarray) -> np.ndarray:
    """Return an image as HWC RGB bytes, with each pixel blended with the colour of its class.

    Pixels of class 0, and ignored ones, whose numbers lie past the palette, are left as they are.

    Args:
        image: The CHW pixels, as bytes or as floats from 0 to 1. One of fewer than three channels is shown in grey.
        mask: The class numbers, as (height, width).
        palette: A row of RGB bytes for each class.
    """
    shown_channels = 3 if len(image) >= 3 else 1
    pixels = image[:shown_channels].transpose(1, 2, 0)
    if pixels.dtype != np.uint8:
        pixels = (255 * pixels).clip(0, 255)
    class_colours = palette.take(mask, axis=0, mode="clip")
    blended = (1 - OPACITY) * pixels + OPACITY * class_colours
    is_tinted = (mask > 0) & (mask < len(palette))
    return np.where(is_tinted[..., None], blended, pixels).astype(np.uint8)


def write_mask(path: Path, mask: np.ndarray, classes: Sequence[str]) -> None:
    """Write a mask as a palette PNG whose pixel values are the class numbers. Two classes show as black and white."""
    png = Image.fromarray(mask)
    palette = colours(classes).tobytes() if len(classes) > 2 else bytes(BLACK + WHITE)
    png.putpalette(palette)
    write_png(path, png)


def write_overlay(path: Path, image: np.ndarray, mask: np.ndarray, classes: Sequence[str]) -> None:
    """Write a PNG of a CHW image that is tinted with the colours of its mask's classes."""
    height, width = mask.shape
    overlay = Image.new("RGB", (width, height))
    palette = colours(classes)
    for rows in bands(mask.shape):  # a band of rows at a time, so that a large image needs little more memory
        band = tinted(image[:, rows], mask[rows], palette)
        overlay.paste(Image.fromarray(band), (0, rows.start))
    write_png(path, overlay)


def write_png(path: Path, image: Image.Image) -> None:
    """Write a PNG with a checksum in its metadata, by which tipe later knows it for an unedited prediction.

    Raises:
        FileError: `path` holds a file that someone has drawn or corrected. Such a file is never replaced.
    """
    refuse_if_corrected(path)
    make_folder(path.parent)
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text(PNG_KEY, mark_of_pixels(image))
    with atomic_write(path) as file:
        image.save(file, "PNG", pnginfo=metadata, compress_level=1)
