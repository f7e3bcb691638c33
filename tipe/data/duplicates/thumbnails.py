"""Small grey versions of images, made from the originals so that they do not depend on a run's image size."""

import functools
import os
import re
from collections.abc import Iterator, Sequence

import numpy as np

from tipe.data.dataset import Dataset
from tipe.support.memory import copy_and_release
from tipe.support.threads import parallel_map

SIDE = 32  # pixels
DECODED_SIDE = 4 * SIDE  # pixels that are enough to make one from
DRAFT_SIDE = 2 * SIDE  # pixels down to which a JPEG may skip detail
BATCH = 64  # images in one thread's task
PAGE_NAME = re.compile(r"(?P<path>.*)\[(?P<number>\d+)\]", re.DOTALL)


def thumbnail_batches(data: Dataset) -> Iterator[np.ndarray]:
    """Yield the thumbnails of all the images, as float32 arrays of shape (batch, SIDE, SIDE).

    If the images came from image files (the data has `files` and a `preparation`), those are decoded again, so that a
    thumbnail does not depend on how its image was resized for the model.
    """

    def batch_at(start: int) -> np.ndarray:
        rows = range(start, min(start + BATCH, len(data)))
        if data.files and data.preparation:
            return np.stack([file_thumbnail(data.files[row]) for row in rows])
        return np.stack([array_thumbnail(data.read(row)) for row in rows])

    # Without `is_uniform`, images have any size and may be very large, so only two batches are made at once.
    most_at_once = None if data.is_uniform else 2
    return parallel_map(batch_at, range(0, len(data), BATCH), most_at_once)


def array_thumbnail(image: np.ndarray) -> np.ndarray:
    """Return the grey SIDE x SIDE thumbnail of a CHW image, as float32, from the mean of its first three channels.

    For speed, a large image is first subsampled, to no less than twice DECODED_SIDE pixels a side.
    """
    step = max(1, min(image.shape[1:]) // (2 * DECODED_SIDE))
    # `copy_and_release` copies the pixels, and frees the pages that were read if the image is memory-mapped.
    return shrunk(copy_and_release(image[:3, ::step, ::step]).mean(axis=0, dtype=np.float32))


def file_thumbnail(file: str) -> np.ndarray:
    """Return the thumbnail of an image file, or of a TIFF stack's page, which is named like stack.tif[3]."""
    from tipe.data.images import decoding, preparing  # Pillow takes time to import, and arrays do without it

    page = PAGE_NAME.fullmatch(file)
    if page and not os.path.exists(file):
        file = decoding.pages_of(page["path"])[int(page["number"])]
    with decoding.opened(file) as opened:
        # Decode the image and turn it as EXIF says. For speed, a JPEG may be decoded as small as DRAFT_SIDE pixels, and
        # the image is then reduced to about DECODED_SIDE, a few times the thumbnail's side.
        image, _ = decoding.upright(opened, DRAFT_SIDE)
        return array_thumbnail(preparing.reduced_to_grey(image, DECODED_SIDE))


def shrunk(plane: np.ndarray) -> np.ndarray:
    """Resize a grey image to SIDE x SIDE, bilinearly and with antialiasing."""
    height, width = plane.shape
    return resize_weights(height) @ plane @ resize_weights(width).T


@functools.lru_cache(maxsize=256)
def resize_weights(length: int) -> np.ndarray:
    """Return the (SIDE, length) matrix that resizes a line of `length` pixels, bilinearly and with antialiasing."""
    scale = length / SIDE
    distances = np.subtract.outer((np.arange(SIDE) + 0.5) * scale, np.arange(length) + 0.5)
    weights = (1 - np.abs(distances) / max(scale, 1)).clip(0)
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


def all_thumbnail_batches(datasets: Sequence[Dataset]) -> Iterator[np.ndarray]:
    """Yield the grey thumbnails of each data set in turn, as float32 arrays of shape (batch, SIDE, SIDE)."""
    for data in datasets:
        yield from thumbnail_batches(data)
