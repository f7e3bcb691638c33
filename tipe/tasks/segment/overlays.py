"""Masks as files, and laid over their pictures."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin

from tipe.data.files.predicted import PNG_KEY, mark_of_pixels, refuse_if_corrected
from tipe.support.files import make_folder, replacing
from tipe.support.memory import bands
from tipe.tasks.predicting import class_colour

OPACITY = 0.4


def colours(classes: Sequence[str]) -> np.ndarray:
    """RGB bytes for each class: black for the first, and the others' own if they are named for them."""
    found = [(0, 0, 0)]
    for number, name in enumerate(classes[1:]):
        made = class_colour(number, 0.9)
        is_own = re.fullmatch("#[0-9a-f]{6}", name) and len({name[1:3], name[3:5], name[5:]}) > 1
        found.append(tuple(bytes.fromhex(name[1:]) if is_own else made))  # type: ignore[arg-type]
    return np.array(found, np.uint8)


def tinted(picture: np.ndarray, mask: np.ndarray, palette: np.ndarray) -> np.ndarray:
    """HWC bytes from a CHW picture. The first class, and what is ignored, stay as they are."""
    pixels = picture[: 3 if len(picture) > 2 else 1].transpose(1, 2, 0)
    pixels = pixels if pixels.dtype == np.uint8 else (255 * pixels).clip(0, 255)
    is_marked = ((mask > 0) & (mask < len(palette)))[..., None]
    return np.where(is_marked, (1 - OPACITY) * pixels + OPACITY * palette.take(mask, 0, mode="clip"), pixels).astype(
        np.uint8
    )


def write_mask(path: Path, mask: np.ndarray, classes: Sequence[str]) -> None:
    """Its bytes are the class numbers, which a palette shows. Of two classes, the second is white."""
    image = Image.fromarray(mask)
    image.putpalette(colours(classes).tobytes() if len(classes) > 2 else bytes([0, 0, 0, 255, 255, 255]))
    write_png(path, image)


def write_overlay(path: Path, picture: np.ndarray, mask: np.ndarray, classes: Sequence[str]) -> None:
    image, palette = Image.new("RGB", (mask.shape[1], mask.shape[0])), colours(classes)
    for rows in bands(mask.shape):
        image.paste(Image.fromarray(tinted(picture[:, rows], mask[rows], palette)), (0, rows.start))
    write_png(path, image)


def write_png(path: Path, image: Image.Image) -> None:
    """A mask that someone has drawn or corrected may have the same name, and is never replaced."""
    refuse_if_corrected(path)
    make_folder(path.parent)
    notes = PngImagePlugin.PngInfo()
    notes.add_text(PNG_KEY, mark_of_pixels(image))
    with replacing(path) as file:
        image.save(file, "PNG", pnginfo=notes, compress_level=1)
