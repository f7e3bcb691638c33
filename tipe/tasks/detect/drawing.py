"""Draws bounding boxes, with captions, on images."""

from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from tipe.support.text import printable
from tipe.tasks.drawing import Colour, canvas_of

MOST_CAPTIONS = 100  # past which they would hide the image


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
        boxes: For each box, its corners (left, top, right, bottom), colour and caption. The caption may be empty. In
            a crowded image, all are left off.
        side: The length in pixels of the result's longer side. By default, the array's size is kept.
    """
    canvas = canvas_of(image)
    if side:
        fitted_size = [max(1, round(side * length / max(size))) for length in size]
        canvas = canvas.resize(fitted_size, Image.Resampling.BILINEAR)

    pen = ImageDraw.Draw(canvas)
    corner_scales = np.tile(np.divide(canvas.size, size), 2)
    line_width = min(max(2, max(canvas.size) // 400), 4)
    font = ImageFont.load_default(6 * line_width + 1)
    captions = []
    for box, colour, caption in boxes:
        left, top, right, bottom = (np.asarray(box[:4]) * corner_scales).tolist()
        pen.rectangle((left, top, right, bottom), outline=colour, width=line_width)
        if caption:
            captions.append((left, top, colour, f" {printable(caption)} "))
    if len(captions) > MOST_CAPTIONS:
        return canvas
    # The captions come last, so that no line crosses one. Each stands on its box, but stays inside the image.
    for left, top, colour, text in captions:
        _, _, width, height = pen.textbbox((0, 0), text, font)
        x = max(0, min(left, canvas.width - width))
        y = max(0, top - height)
        pen.rectangle((x, y, x + width, y + height), fill=colour)
        pen.text((x, y), text, "black", font)
    return canvas
