"""Decodes the image files of a set whose images keep their own shapes, as those with masks or boxes do."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tipe.data.cache import Append, cached
from tipe.data.images import decoding, preparing
from tipe.data.images.parallel import Failure, in_parallel
from tipe.data.images.sets import ImageSpec, Measurement, SetFormat, measure, readable_after, refuse_skipped
from tipe.graph.preparation import TILE, Preparation

KEPT_SIDE = 1024  # pixels of the longer side, under which no image is shrunk
LARGE_IMAGE = 2**20  # pixels, from which only a few images are decoded at once


class WholeImage(NamedTuple):
    """An image's CHW `pixels`, its upright `size` as width and height, which may be larger, and its `hash`."""

    pixels: np.ndarray
    size: tuple[int, int]
    hash: int


@dataclass(frozen=True)
class WholeFacts:
    """The `preparation`; the `sizes` and `hashes` of the readable files; and why each of the `skipped` rows is not."""

    preparation: Preparation
    sizes: list[tuple[int, int]]
    hashes: list[int]
    skipped: list[tuple[int, str]]


def headers_of(files: list[str]) -> list[decoding.Header | Failure]:
    """Return each image file's header, with its size and EXIF orientation, or else why it cannot be read."""

    def header_of(file: str) -> decoding.Header:
        with decoding.opened(file) as image:
            return decoding.header_of(image)

    return list(in_parallel(header_of, files, "measuring"))


def decode_whole(
    root: Path, files: list[str], spec: ImageSpec, least_zoom: float
) -> tuple[Preparation, list[WholeImage | None]]:
    """Return how the files were decoded, and each one's image, or None if it was skipped.

    A large image is shrunk to a longer side of KEPT_SIDE, or to `least_zoom` times its size if that is larger. So with
    a `least_zoom` of 1, none is shrunk.

    The images keep their proportions, and are cached. `spec` gives their channels and range of values, and says whether
    unreadable files may be skipped. `root` is the folder that the files lie under.
    """
    # Decoding with TILE does not resize. `spec` is part of the cache's key, so the settings that do not matter here
    # get fixed values, and runs with different input sizes share one entry.
    spec = replace(spec, preparation=replace(spec.preparation, resize=TILE, crop=1, digit=False), size=(1, 1))
    if not spec.needs_pixels:
        return blank_images(files, spec, least_zoom)
    entry = cached(
        root,
        files,
        ("whole", spec, least_zoom),
        lambda append: write_images(files, spec, least_zoom, append),
        WholeFacts,
    )
    facts = entry.facts
    images = map(WholeImage, entry.arrays, facts.sizes, facts.hashes)
    return facts.preparation, [next(images) if is_read else None for is_read in readable_after(facts.skipped, files)]


def measurements_of(files: list[str]) -> list[Measurement | Failure]:
    """Return each image file's header and, if it has over 8 bits, its range; or else why it cannot be read."""

    def measure_file(file: str) -> Measurement:
        with decoding.opened(file) as image:
            return measure(image)

    return list(in_parallel(measure_file, files, "measuring"))


def stored_preparation(preparation: Preparation, size: tuple[int, int], least_zoom: float) -> Preparation:
    """Return how an image of that height and width is decoded, which is shrunk if it is large."""
    height, width = size
    zoom = max(least_zoom, KEPT_SIDE / max(height, width))
    if zoom >= 1:
        return preparation
    return replace(preparation, resize="stretch", height=math.ceil(zoom * height), width=math.ceil(zoom * width))


def blank_images(files: list[str], spec: ImageSpec, least_zoom: float) -> tuple[Preparation, list[WholeImage | None]]:
    """Return what `decode_whole` does, from the files' headers alone. The pixels are zeros, and take no memory."""
    results = measurements_of(files)
    skipped = [(row, result.reason) for row, result in enumerate(results) if isinstance(result, Failure)]
    refuse_skipped(skipped, files, spec.skip_unreadable)
    readable_after(skipped, files)
    preparation = SetFormat.of(result for result in results if not isinstance(result, Failure)).preparation(spec)

    def blank(size: tuple[int, int]) -> WholeImage:
        stored = stored_preparation(preparation, size, least_zoom)
        shape = (preparation.channels, *size) if stored is preparation else stored.shape
        return WholeImage(np.broadcast_to(np.zeros((), preparation.dtype), shape), (size[1], size[0]), 0)

    return preparation, [None if isinstance(result, Failure) else blank(result.header.size) for result in results]


def write_images(files: list[str], spec: ImageSpec, least_zoom: float, append: Append) -> WholeFacts:
    """Pass the pixels of each readable file to `append`, and return what else was learned of the files.

    `append` writes one image to the cache. A first pass measures the channels and range of values, which `spec` may
    override. The second decodes each image, and shrinks a large one to a longer side of KEPT_SIDE, or to `least_zoom`
    times its size if that is larger.
    """
    measured = [result for result in measurements_of(files) if not isinstance(result, Failure)]
    preparation = SetFormat.of(measured).preparation(spec)

    def read(file: str) -> WholeImage:
        with decoding.opened(file) as image:
            height, width = decoding.header_of(image).size
            pixels = preparing.decoded(stored_preparation(preparation, (height, width), least_zoom), image)
            return WholeImage(pixels, (width, height), decoding.checksum_of(image, file))

    facts = WholeFacts(preparation, [], [], [])
    are_large = any(math.prod(measurement.header.size) > LARGE_IMAGE for measurement in measured)
    for row, result in enumerate(in_parallel(read, files, "decoding", are_large)):
        if isinstance(result, Failure):
            facts.skipped.append((row, result.reason))
        else:
            append(result.pixels)
            facts.sizes.append(result.size)
            facts.hashes.append(result.hash)
    refuse_skipped(facts.skipped, files, spec.skip_unreadable)
    return facts
