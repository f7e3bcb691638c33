"""Draws bounding boxes, with captions, on images."""

from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from tipe.support.text import printable
from tipe.tasks.drawing import Colour, canvas_of

NARROWEST_CAPTIONED_BOX = 12  # line widths


def draw_boxes(
    image: np.ndarray,
    size: tuple[int, ...],
    boxes: Iterable[tuple[Sequence[float], Colour, str]],
    side: int | None = None,
) -> Image.Image:
    """Return an RGB copy of an image with boxes drawn on it.

    Args:
        image: The CHW pixels, as bytes or floats.
        size: The width and height that the boxes' coordinates refer to. The array may be stored at another size.
        boxes: For each box, its corners (left, top, right, bottom), colour and caption. The caption may be empty, and
            is left off a narrow box.
        side: The length in pixels of the result's longer side. By default, the array's size is kept.
    """
    canvas = canvas_of(image)
    if side:
        fitted_size = [max(1, round(side * length / max(size))) for length in size]
        canvas = canvas.resize(fitted_size, Image.Resampling.BILINEAR)

    pen = ImageDraw.Draw(canvas)
    corner_scales = np.tile(np.divide(canvas.size, size), 2)
    line_width = min(max(2, max(canvas.size) // 400), 4)
    font = ImageFont.load_default(5 * line_width + 1)
    for box, colour, caption in boxes:
        left, top, right, bottom = (np.asarray(box[:4]) * corner_scales).tolist()
        pen.rectangle((left, top, right, bottom), outline=colour, width=line_width)
        if caption and right - left > NARROWEST_CAPTIONED_BOX * line_width:
            text = printable(caption)
            text_origin = (left + line_width, top)
            _, _, text_right, text_bottom = pen.textbbox(text_origin, text, font)
            pen.rectangle((left, top, text_right + line_width, text_bottom + 1), fill=colour)
            pen.text(text_origin, text, "black", font)
    return canvas
