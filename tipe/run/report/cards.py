"""The report's cards, as HTML. A card is one or more images, each of which a click enlarges, above a caption."""

import base64
import contextlib
import io
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from tipe.data import Dataset
from tipe.data.arrays import visible_bytes
from tipe.data.images import decoding, preparing
from tipe.evaluation import show, title_of
from tipe.run.report.facts import Facts
from tipe.support.text import escaped
from tipe.tasks.presenter import Illustration

PLAIN_SIDE = 384  # the most pixels a side of an image with nothing drawn on it
LOSSLESS_SIDE = 64  # up to which an image is stored as PNG, since JPEG's blocks would show
JPEG_QUALITY = 80
MOST_CHARACTERS = 300  # of one value in a caption
# The words before a value in a caption, by the value's key. Any other key is shown by its title.
CAPTION_PREFIXES = {"prediction": "predicted", "looks_like": "looks like", "probability": "confidence"}
UNCAPTIONED_KEYS = ("index", "file", "split", "margin")


def card_grid(cards: Iterable[str], css_class: str = "") -> str:
    """Return cards in a grid."""
    return f'<div class="cards {css_class}">{"".join(cards)}</div>'


def plain_card(split: Dataset, details: Facts) -> str:
    """Return the card of the image at `details["index"]` in a split, with nothing drawn over it."""
    return card(Illustration({"": original_image(split, details["index"])}), details)


def original_image(split: Dataset, row: int) -> np.ndarray:
    """Return a CHW image, at most PLAIN_SIDE each way. One that was resized is read from its file again."""
    if split.files and split.preparation and split.origin.was_resized and split.is_uniform:
        with contextlib.suppress(*decoding.DAMAGE), decoding.opened(split.files[row]) as opened:  # it may have gone
            size = decoding.header_of(opened).size
            zoom = min(1, PLAIN_SIDE / max(size))
            height, width = (max(1, round(zoom * side)) for side in size)
            whole = replace(split.preparation, height=height, width=width, resize="stretch", crop=1.0, digit=False)
            return preparing.decoded(whole, opened)
    image = split.read(row)
    if image.ndim != 3:
        return image
    # Skipping pixels is a cheap way to bring a large image down to about twice the final size.
    stride = max(1, max(image.shape[1:]) // (2 * PLAIN_SIDE))
    small = preparing.as_pil_image(visible_bytes(image[:, ::stride, ::stride]))
    small.thumbnail((PLAIN_SIDE, PLAIN_SIDE))
    return np.atleast_3d(np.asarray(small)).transpose(2, 0, 1)


def card(illustration: Illustration, details: Facts) -> str:
    """Return a figure with an illustration's panels, above a caption that ends with the image's split and name.

    `details` has the image's "index", "file" and "split"; and values for the caption, such as its "label".
    """
    lines = []
    for key, value in details.items():
        if key not in UNCAPTIONED_KEYS:
            lines.append(f"{CAPTION_PREFIXES.get(key, title_of(key))}: {show(key, value)[:MOST_CHARACTERS]}")
    if illustration.remark:
        lines.append(illustration.remark)
    name = details["file"] or f"image {details['index']:,}"
    caption = "".join(f"<span>{escaped(line)}</span>" for line in lines)
    caption += f"<small>{details['split']}: <bdi>{escaped(name).replace('/', '/<wbr>')}</bdi></small>"
    # A sample with another number of axes, such as a signal, is no image.
    panels = "".join(panel(title, image) for title, image in illustration.panels.items() if image.ndim == 3)
    return f'<figure><div class="panels">{panels}</div><figcaption>{caption}</figcaption></figure>'


def panel(title: str, image: np.ndarray) -> str:
    """Return a CHW image under its title. It is the summary of a <details>, which fills the screen while it is open."""
    _, height, width = image.shape
    content = io.BytesIO()
    image_format = "png" if max(height, width) <= LOSSLESS_SIDE else "jpeg"
    preparing.as_pil_image(visible_bytes(image)).convert("RGB").save(content, image_format, quality=JPEG_QUALITY)
    source = f"data:image/{image_format};base64,{base64.b64encode(content.getvalue()).decode()}"
    heading = f"<small>{title}</small>" if title else ""
    tag = f'<img alt="Enlarge or close this image" src="{source}">'
    return f'<div>{heading}<details style="--aspect:{width}/{height}"><summary>{tag}</summary></details></div>'
