"""Small grey versions of images, made from the originals so that they do not depend on a run's image size."""

import functools
import os
import re
from collections.abc import Iterator, Sequence

import numpy as np

from tipe.data.dataset import Dataset
from tipe.support.memory import copied
from tipe.support.threads import mapped

SIDE = 32  # pixels
DECODED_SIDE = 4 * SIDE  # pixels that are enough to make one from
BATCH = 64  # images in one thread's task
PAGE_NAME = re.compile(r"(?P<path>.*)\[(?P<number>\d+)\]", re.DOTALL)


def thumbnail_batches(data: Dataset) -> Iterator[np.ndarray]:
    """Yield the thumbnails of all the images, as float32 arrays of shape (batch, SIDE, SIDE)."""

    def batch_at(start: int) -> np.ndarray:
        rows = range(start, min(start + BATCH, len(data)))
        if data.files and data.preparation:
            return np.stack([file_thumbnail(data.files[row]) for row in rows])
        return np.stack([array_thumbnail(data.read(row)) for row in rows])

    most_at_once = None if data.is_uniform else 2  # whole images may be very large
    return mapped(batch_at, range(0, len(data), BATCH), most_at_once)


def array_thumbnail(image: np.ndarray) -> np.ndarray:
    """Return the thumbnail of a CHW image."""
    step = max(1, min(image.shape[1:]) // (2 * DECODED_SIDE))
    return shrunk(copied(image[:3, ::step, ::step]).mean(axis=0, dtype=np.float32))


def file_thumbnail(file: str) -> np.ndarray:
    """Return the thumbnail of an image file, or of a TIFF stack's page, which is named like stack.tif[3]."""
    from tipe.data.images import decoding
    from tipe.data.images import preparing as pictures  # Pillow takes time to import, and arrays do without it

    page = PAGE_NAME.fullmatch(file)
    if page and not os.path.exists(file):
        file = decoding.Page(page["path"], int(page["number"]))
    with decoding.opened(file) as opened:
        image, _ = decoding.upright(opened, DECODED_SIDE // 2)
        if isinstance(image, decoding.Deep):
            return array_thumbnail(image.values.transpose(2, 0, 1))
        if image.has_transparency_data:
            image = pictures.on(image.convert("RGBA"), "grey")  # on which both white and black ink show
        factors = [max(1, side // DECODED_SIDE) for side in image.size]
        return shrunk(np.asarray(image.convert("L").reduce((factors[0], factors[1])), np.float32))


def shrunk(plane: np.ndarray) -> np.ndarray:
    """Resize a grey image to SIDE x SIDE, bilinearly and with antialiasing."""
    height, width = plane.shape
    return resize_weights(height) @ plane @ resize_weights(width).T


@functools.lru_cache(maxsize=256)
def resize_weights(length: int) -> np.ndarray:
    """Return the matrix that takes a line of `length` pixels to one of SIDE."""
    scale = length / SIDE
    distances = np.subtract.outer((np.arange(SIDE) + 0.5) * scale, np.arange(length) + 0.5)
    weights = (1 - np.abs(distances) / max(scale, 1)).clip(0)
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


def all_thumbnail_batches(datasets: Sequence[Dataset]) -> Iterator[np.ndarray]:
    """Yield `thumbnail_batches` of each data set in turn."""
    for data in datasets:
        yield from thumbnail_batches(data)
