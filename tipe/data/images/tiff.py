"""Finds the images in a TIFF file, by tifffile's series and axes, and reads those that Pillow cannot.

A TIFF file is a chain of *directories*, each of which describes a plane of pixels. An image is one plane, or one for
each of its channels. Every other axis, such as depth or time, gives further images.
"""

import contextlib
import logging
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

import numpy as np
from PIL import Image

if TYPE_CHECKING:
    import tifffile

ORIENTATION_TAG = 0x0112
SIDE_IMAGES = ("thumbnail", "label", "macro", "overview")  # the series that a slide scanner adds


class Plane(NamedTuple):
    """The number of a `directory`, and a `position` among the planes behind it, of which a huge stack has many."""

    directory: int
    position: int = 0


Planes = tuple[Plane, ...]  # of one image


class TiffPixels(NamedTuple):
    """An image's `values`, of shape (H, W, C), and the tags that say how to read them."""

    values: np.ndarray
    orientation: int | None
    photometric: int


@contextlib.contextmanager
def parsed(stream: BinaryIO) -> Iterator["tifffile.TiffFile"]:
    """Open a TIFF file, but no other that its metadata names. Whatever goes wrong in the block is a ValueError."""
    import tifffile

    logging.getLogger("tifffile").setLevel(logging.CRITICAL)
    stream.seek(0)
    try:
        with tifffile.TiffFile(stream, name="the file", _multifile=False) as tiff:
            yield tiff
    except Exception as error:  # tifffile and its codecs raise many types
        raise ValueError(f"it is a TIFF file that cannot be read: {error}") from None


def images_in(stream: BinaryIO) -> list[Planes]:
    """Return the planes of each image in a file. Thumbnails, masks and a pyramid's smaller levels are none."""
    with parsed(stream) as tiff:
        if not tiff.pages.is_multipage and not tiff.pages.first.description:
            return [(Plane(0),)]
        wanted = [
            series
            for series in tiff.series
            if not (series.keyframe.is_reduced or series.keyframe.is_mask or series.name.lower() in SIDE_IMAGES)
        ]
        return sorted(image for series in wanted or tiff.series[:1] for image in images_of(series)) or [(Plane(0),)]


def images_of(series: "tifffile.TiffPageSeries") -> list[Planes]:
    """Return the planes of each image in one series."""
    first = series.keyframe
    count = series.size // first.size
    if count * first.nbytes > series.parent.filehandle.size and count > len(series):  # type: ignore[union-attr]
        raise ValueError(f"it is too short for its {count:,} planes")
    if series.is_truncated or count > len(series):
        planes: list[Plane | None] = [Plane(first.index, position) for position in range(count)]
    else:
        planes = [None if page is None else Plane(page.index) for page in series]
    depth = next((depth for depth in range(len(series.shape)) if math.prod(series.shape[:depth]) == count), 0)
    axes = series.axes[:depth]
    if "Y" in axes or "X" in axes:
        raise ValueError(f"its axes are {series.axes}, but the channels of a grey TIFF file must come before Y and X")
    numbers: np.ndarray = np.arange(len(planes))
    if "C" in axes and first.samplesperpixel == 1:
        numbers = np.moveaxis(numbers.reshape(series.shape[:depth]), axes.index("C"), -1)
        numbers = numbers.reshape(-1, numbers.shape[-1])
    images = [[planes[number] for number in np.atleast_1d(row)] for row in numbers]
    return [tuple(filter(None, image)) for image in images if None not in image]


def read(stream: BinaryIO, planes: Planes) -> TiffPixels:
    """Decode one image with tifffile, which keeps every bit."""
    channels = []
    with parsed(stream) as tiff:
        for plane in planes:
            page = tiff.pages[plane.directory].aspage()
            pixel_limit = 2 * (Image.MAX_IMAGE_PIXELS or np.inf)  # at which Pillow refuses a decompression bomb
            if page.imagelength * page.imagewidth > pixel_limit:
                raise ValueError(f"{page.imagewidth:,} by {page.imagelength:,} pixels are too many")
            if plane.position:
                start = page.dataoffsets[0] + plane.position * page.nbytes
                dtype = tiff.byteorder + np.dtype(page.dtype).char
                values = tiff.filehandle.read_array(dtype, page.size, start).reshape(page.shape)
            else:
                values = page.asarray()
            # tifffile calls the axis of a plane's own channels "S", for samples.
            channels.append(np.moveaxis(values, 0, -1) if page.axes.startswith("S") else np.atleast_3d(values))
        return TiffPixels(np.concatenate(channels, axis=-1), page.tags.valueof(ORIENTATION_TAG), page.photometric)
