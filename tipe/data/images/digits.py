"""Lays a drawn digit out as MNIST's are: light on black, in a box of 20 pixels, with its mass centred in 28."""

import numpy as np
from PIL import Image, ImageFilter

from tipe.graph.preparation import DIGIT_BOX as BOX
from tipe.graph.preparation import DIGIT_FIELD as FIELD

WORKING = 5 * BOX  # the size at which strokes are measured and thickened
FAINT = 0.25  # of the strongest ink; anything fainter is paper or JPEG noise
THINNEST, USUAL = 0.075, 0.11  # stroke widths, as shares of the digit's size


def as_digit(page: Image.Image) -> Image.Image:
    """From a grey picture of one digit, dark on light or light on dark."""
    pixels = np.asarray(page)
    dark_paper = np.median(np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])) < (
        (int(pixels.min()) + int(pixels.max())) / 2
    )
    if page.size == (FIELD, FIELD) and (dark_paper or not pixels.any()):
        return page
    ink = ink_of(page if dark_paper else Image.fromarray(255 - pixels))
    ink = ink[extent(ink.sum(axis=1)), extent(ink.sum(axis=0))]
    digit = np.asarray(scaled(thickened(scaled(Image.fromarray(ink), WORKING)), BOX), np.float32)
    digit = digit.clip(0) * (255 / digit.max())
    field = Image.new("L", (FIELD, FIELD))
    left, top = (FIELD / 2 - np.average(np.arange(len(mass)), weights=mass) for mass in (digit.sum(0), digit.sum(1)))
    field.paste(Image.fromarray(digit.round().astype(np.uint8)), (round(left), round(top)))
    return field


def ink_of(page: Image.Image) -> np.ndarray:
    """Light ink, from 0 to 255, above paper that may be unevenly lit."""
    paper = (
        page.resize((24, 24), Image.Resampling.BOX).filter(ImageFilter.MinFilter(9)).filter(ImageFilter.MaxFilter(9))
    )
    ink = np.asarray(page, np.float32) - np.asarray(paper.resize(page.size, Image.Resampling.BILINEAR))
    if ink.max() < 16:
        raise ValueError("there is no digit on it: the page is blank")
    ink /= ink.max()
    return np.where(ink > FAINT, 255 * ink, 0).astype(np.uint8)


def extent(mass: np.ndarray) -> slice:
    """The unbroken stretches that hold nearly all the ink, which leaves out stray specks."""
    first, last = np.searchsorted(np.cumsum(mass), np.array([0.01, 0.99]) * mass.sum())
    gaps = np.flatnonzero(np.pad(mass, 1) == 0) - 1
    return slice(gaps[gaps < first].max() + 1, gaps[gaps > last].min())


def scaled(image: Image.Image, side: int) -> Image.Image:
    width, height = (max(1, round(size * side / max(image.size))) for size in image.size)
    return image.convert("F").resize((width, height), Image.Resampling.LANCZOS)


def thickened(image: Image.Image) -> Image.Image:
    """A pen's line is far thinner than MNIST's strokes, and would fade away."""
    ink = np.pad(np.asarray(image), 1) > 0.4 * np.asarray(image).max()
    outline = np.count_nonzero(ink[1:] != ink[:-1]) + np.count_nonzero(ink[:, 1:] != ink[:, :-1])
    width = 2 * ink.sum() / (outline * np.pi / 4)  # a slanted outline is counted in steps
    if width >= THINNEST * WORKING:
        return image
    radius = round((USUAL * WORKING - width) / 2)
    return Image.fromarray(np.pad(ink.astype(np.uint8) * 255, radius - 1)).filter(ImageFilter.MaxFilter(2 * radius + 1))
