"""Makes a drawn digit look like MNIST's: light on black, scaled into 20 pixels, with its mass centred in 28."""

import numpy as np
from PIL import Image, ImageFilter

from tipe.graph.preparation import DIGIT_BOX, DIGIT_FIELD

WORKING_SIDE = 5 * DIGIT_BOX  # pixels: the size at which strokes are measured and thickened
PAPER_SIDE = 24  # pixels: the size at which the paper's brightness is estimated
PAPER_FILTER_SIZE = 9  # pixels at that size; anything narrower is ink
MIN_INK_CONTRAST = 16  # grey levels above the paper, under which a page is blank
FAINTEST_INK = 0.25  # of the strongest ink; anything fainter is paper or JPEG noise
STROKE_THRESHOLD = 0.4  # of the strongest ink, above which a pixel counts towards a stroke's width
THINNEST_STROKE = 0.075  # of the digit's size; a thinner stroke is thickened
USUAL_STROKE = 0.11  # of the digit's size: the width that it is thickened to


def as_digit(page: Image.Image) -> Image.Image:
    """Return a 28x28 image in MNIST's style, from a grey image of one digit, dark on light or light on dark.

    Raises:
        ValueError: If the page is blank.
    """
    pixels = np.asarray(page)
    is_on_dark_paper = has_dark_border(pixels)
    is_like_mnist = page.size == (DIGIT_FIELD, DIGIT_FIELD) and (is_on_dark_paper or not pixels.any())
    if is_like_mnist:
        return page
    ink = ink_of(page if is_on_dark_paper else Image.fromarray(255 - pixels))
    # Crop to the ink, and thicken thin strokes at a large size, WORKING_SIDE. Then, as in MNIST, fit the digit into
    # 20x20 pixels (DIGIT_BOX) and centre it in 28x28 (DIGIT_FIELD).
    rows = inked_range(ink.sum(axis=1))
    columns = inked_range(ink.sum(axis=0))
    strokes = thickened(scaled(Image.fromarray(ink[rows, columns]), WORKING_SIDE))
    digit = np.asarray(scaled(strokes, DIGIT_BOX), np.float32)
    return centred_by_mass(digit.clip(0) * (255 / digit.max()))  # resizing can overshoot below 0


def has_dark_border(pixels: np.ndarray) -> bool:
    """Return whether the median of a grey image's outermost pixels is nearer to its darkest than to its lightest."""
    border = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
    middle_level = (int(pixels.min()) + int(pixels.max())) / 2
    return bool(np.median(border) < middle_level)


def centred_by_mass(digit: np.ndarray) -> Image.Image:
    """Return a black 28x28 image with the `digit`, in floats from 0 to 255, centred by its centre of mass."""
    height, width = digit.shape
    centre_x = np.average(np.arange(width), weights=digit.sum(axis=0))
    centre_y = np.average(np.arange(height), weights=digit.sum(axis=1))
    corner = (round(DIGIT_FIELD / 2 - centre_x), round(DIGIT_FIELD / 2 - centre_y))
    canvas = Image.new("L", (DIGIT_FIELD, DIGIT_FIELD))
    canvas.paste(Image.fromarray(digit.round().astype(np.uint8)), corner)
    return canvas


def ink_of(page: Image.Image) -> np.ndarray:
    """Return the light ink on a dark page as uint8, with the paper, which may be unevenly lit, made 0."""
    small_page = page.resize((PAPER_SIDE, PAPER_SIDE), Image.Resampling.BOX)
    # Eroding and then dilating removes the strokes and leaves the lighting.
    paper = small_page.filter(ImageFilter.MinFilter(PAPER_FILTER_SIZE)).filter(ImageFilter.MaxFilter(PAPER_FILTER_SIZE))
    ink = np.asarray(page, np.float32) - np.asarray(paper.resize(page.size, Image.Resampling.BILINEAR))
    if ink.max() < MIN_INK_CONTRAST:
        raise ValueError("there is no digit on it: the page is blank")
    ink /= ink.max()
    return np.where(ink > FAINTEST_INK, 255 * ink, 0).astype(np.uint8)


def inked_range(ink_per_line: np.ndarray) -> slice:
    """Return the rows or columns that the digit covers, without stray specks, from the sum of the ink in each.

    The range holds the middle 98% of the ink, and is widened at each end as far as the next blank line.
    """
    first, last = np.searchsorted(np.cumsum(ink_per_line), np.array([0.01, 0.99]) * ink_per_line.sum())
    blank_lines = np.flatnonzero(np.pad(ink_per_line, 1) == 0) - 1  # with one just outside each edge
    return slice(blank_lines[blank_lines < first].max() + 1, blank_lines[blank_lines > last].min())


def scaled(image: Image.Image, side: int) -> Image.Image:
    """Return an image as floats, resized in proportion so that its longer side has `side` pixels."""
    longer_side = max(image.size)
    width = max(1, round(image.width * side / longer_side))
    height = max(1, round(image.height * side / longer_side))
    return image.convert("F").resize((width, height), Image.Resampling.LANCZOS)


def thickened(image: Image.Image) -> Image.Image:
    """Return a light digit on black with its strokes dilated to the usual width, if they are too thin.

    A pen's line is far thinner than MNIST's strokes, and would fade away when the digit is shrunk. The image's longer
    side is WORKING_SIDE pixels, and THINNEST_STROKE and USUAL_STROKE are widths as fractions of that.
    """
    pixels = np.asarray(image)
    is_ink = np.pad(pixels, 1) > STROKE_THRESHOLD * pixels.max()
    edge_count = np.count_nonzero(is_ink[1:] != is_ink[:-1]) + np.count_nonzero(is_ink[:, 1:] != is_ink[:, :-1])
    # Pixel edges follow a slanted outline as a staircase, which is on average 4 / pi times too long.
    perimeter = edge_count * np.pi / 4
    # A long stroke's area is its width times its length, and its perimeter is twice its length.
    stroke_width = 2 * is_ink.sum() / perimeter
    if stroke_width >= THINNEST_STROKE * WORKING_SIDE:
        return image
    radius = round((USUAL_STROKE * WORKING_SIDE - stroke_width) / 2)
    with_room_to_grow = np.pad(is_ink.astype(np.uint8) * 255, radius - 1)
    return Image.fromarray(with_room_to_grow).filter(ImageFilter.MaxFilter(2 * radius + 1))
