"""Surveys and decodes the image files of a set whose images all get one shape."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from zlib_ng import zlib_ng

from tipe.data.cache import Append, cached
from tipe.data.duplicates import thumbnails
from tipe.data.images import ImageFiles, decoding, preparing
from tipe.data.images.parallel import Failure, failure_message, in_parallel
from tipe.data.options import ReadOptions
from tipe.data.raw import Listing, RawSplit
from tipe.errors import DataError
from tipe.graph.preparation import Preparation
from tipe.support.terminal import note

LARGEST_KEPT_SIDE = 128  # pixels, up to which images that share one size keep it
USUAL_SIDE = 64  # pixels, for larger images and for those of mixed sizes
FULL_SCALES = (1, 255, 65535)  # a set whose values come near one of these is taken to have it as its white


@dataclass(frozen=True)
class ImageSpec:
    """All that the user and the model say about a set's pixels. What they leave open follows from the files.

    Attributes:
        preparation: How to make the images. Its shape is ignored.
        size: The height and width, if they are fixed.
        channels: The number of channels, if that is fixed.
        finds_scale: Whether to measure the range of images with over 8 bits, if the preparation has none.
        skip_unreadable: Whether to go on without files that cannot be read.
        needs_pixels: False if the images' headers are enough.
    """

    preparation: Preparation
    size: tuple[int, int] | None
    channels: int | None
    finds_scale: bool
    skip_unreadable: bool
    needs_pixels: bool = True

    @classmethod
    def of(cls, options: ReadOptions, splits: Iterable[object] = ()) -> "ImageSpec":
        """Return what the options fix about the images' pixels: the user's settings, or else the model's.

        `splits` names each image's split. Data that is only described needs no pixels, unless they are to divide it.
        """
        # A preparation says how images are resized. Its shape, (1, 1, 1), is a dummy until the files have been seen.
        # `depth` is the number of channels, and `finds_scale` asks to measure the range of images with over 8 bits.
        preparation = options.preparation_for(1, 1, 1)
        needs_pixels = options.needs_pixels or len(set(splits)) < 2
        return cls(
            preparation, options.size, options.depth, options.finds_scale, bool(options.skip_unreadable), needs_pixels
        )


class Measurement(NamedTuple):
    """An image's header, and its least and greatest value, as ints or floats, if it has over 8 bits."""

    header: decoding.Header
    extremes: tuple[float, ...]


@dataclass(frozen=True)
class SetFormat:
    """What the files of a set have in common.

    Attributes:
        size: Their height and width, if they all have the same.
        is_grey: Whether all are grey.
        scale: The values that are to become 0 and 1, if they have over 8 bits.
    """

    size: tuple[int, int] | None
    is_grey: bool
    scale: tuple[float, float] | None

    @classmethod
    def of(cls, measurements: Iterable[Measurement]) -> "SetFormat":
        """Return what a set's images have in common, from each one's header and, if it has over 8 bits, its extremes.

        That is their size if they share one, whether all are grey, and the `scale`: the two values that become 0 and 1.
        Without a scale, the images are stored as uint8 and not as float32.
        """
        headers = set()
        extremes: list[float] = []
        for measurement in measurements:
            headers.add(measurement.header)
            extremes += measurement.extremes
        if any(header.has_fourth_band for header in headers):
            note("the TIFF files have a fourth band, which is left out; to use all four, save them as .npz")
        scale = scale_for(min(extremes), max(extremes)) if extremes else None
        has_floats = any(isinstance(value, float) for value in extremes)
        # FULL_SCALES[-1] is 65535, the white of 16 bits. An image `is_deep` if it has over 8 bits.
        if scale == (0, FULL_SCALES[-1]) and not has_floats and not all(header.is_deep for header in headers):
            scale = None  # 16-bit files among 8-bit ones are not worth float32, which makes the cache four times as big
        sizes = {header.size for header in headers}
        return cls(sizes.pop() if len(sizes) == 1 else None, all(header.is_grey for header in headers), scale)

    def preparation(self, spec: ImageSpec) -> Preparation:
        """Return the size, channels and scale to decode a set's images to, as a `Preparation`.

        The images stay grey if all are grey, and keep their size if they share a small one. Any size, channels or scale
        that the user or the model has fixed in `spec` overrides that. The scale is the two values that become 0 and 1
        in images of over 8 bits. The files' own scale is used only if `spec.finds_scale`.
        """
        keeps_size = self.size is not None and max(self.size) <= LARGEST_KEPT_SIDE
        height, width = spec.size or (self.size if self.size and keeps_size else (USUAL_SIDE, USUAL_SIDE))
        channels = spec.channels or (1 if self.is_grey else 3)
        scale = spec.preparation.scale or (self.scale if spec.finds_scale else None)
        return preparing.check(replace(spec.preparation, channels=channels, height=height, width=width, scale=scale))


@dataclass(frozen=True)
class SurveyFacts:
    """The `hashes` and the common `format` of a set's readable files, and why each of the `skipped` rows is not."""

    hashes: list[int]
    format: SetFormat
    skipped: list[tuple[int, str]]


def survey_listings(
    root: Path, listings: Mapping[str, Listing], spec: ImageSpec
) -> tuple[dict[str, RawSplit], ImageFiles]:
    """Look at every listed file once, for its checksum, its format and a thumbnail.

    That is enough to find near-duplicates and make the splits before the images' size is chosen. It is cached.

    Args:
        root: The folder that the files lie under.
        listings: The files and labels of each split, by its name.
        spec: What the user or the model has fixed about the images, such as their size.

    Returns:
        The splits, whose images are the thumbnails; and the files that can be read, to be decoded later.
    """
    listings = {name: with_pages(listing) for name, listing in labelled_listings(listings).items()}
    files = [file for listing in listings.values() for file in listing.files]
    write = functools.partial(write_thumbnails, files, spec.skip_unreadable)
    # `cached` calls `write` unless it has an entry for these files and this key. `entry.facts` is what that returned.
    entry = cached(root, files, ("survey", spec.skip_unreadable), write, SurveyFacts)
    # The cache stacks arrays of one shape into a block, and all thumbnails have one shape.
    (small_images,) = entry.blocks
    hashes = np.array(entry.facts.hashes, np.uint32)
    preparation = entry.facts.format.preparation(spec)
    is_readable = readable_after(entry.facts.skipped, files)

    splits = {}
    # Where the current split starts among all the files, and among the readable ones.
    first_file = 0
    first_image = 0
    for name, listing in listings.items():
        kept = np.flatnonzero(is_readable[first_file : first_file + len(listing.files)])
        if not len(kept):
            raise DataError(f"none of the images in {listing.source} can be read")
        images = slice(first_image, first_image + len(kept))
        splits[name] = RawSplit(
            source=listing.source,
            images=small_images[images],
            labels=np.asarray(listing.labels)[kept],
            classes=listing.classes,
            files=[listing.files[row] for row in kept],
            hashes=hashes[images],
            preparation=preparation,
            groups=None if listing.groups is None else listing.groups[kept],
            columns=listing.columns,
        )
        first_file += len(listing.files)
        first_image += len(kept)
    readable = [files[row] for row in np.flatnonzero(is_readable)]
    return splits, ImageFiles(root, readable, entry.facts.format.size, preparation, spec.skip_unreadable)


def decode_files(pending: ImageFiles, preparation: Preparation) -> tuple[np.ndarray, dict[str, int]]:
    """Return the files' images as one memory-mapped array, and the row of each file in it, by its name.

    The `pending` files are decoded to the size and channels of the `preparation`, unless the cache has them so. A file
    that was skipped as unreadable has no row.
    """
    files = pending.files
    skip_unreadable = pending.skip_unreadable

    def write(append: Append) -> list[tuple[int, str]]:
        skipped = []
        for row, result in enumerate(in_parallel(functools.partial(preparing.read, preparation), files, "decoding")):
            if isinstance(result, Failure):
                skipped.append((row, result.reason))
            # After a fatal failure nothing more is stored, but reading goes on so that the error lists all.
            elif skip_unreadable or not skipped:
                append(result)
        refuse_skipped(skipped, files, skip_unreadable)
        return skipped

    # `cached` calls `write` unless it has an entry for these files and settings. It stores the arrays that `write`
    # appends, and its result, whose type is the last argument, as `entry.facts`.
    entry = cached(pending.root, files, (preparation, skip_unreadable), write, list[tuple[int, str]])
    readable = np.flatnonzero(readable_after(entry.facts, files))
    # The images all have one shape, so the cache holds them as a single block.
    return entry.blocks[0], {str(files[row]): image_row for image_row, row in enumerate(readable)}


def labelled_listings(listings: Mapping[str, Listing]) -> dict[str, Listing]:
    """Return the splits' lists of files, without those that have no labels. The training split must have some."""
    for name, listing in listings.items():
        if listing.labels is None and name == "train":
            raise DataError(f"{listing.source} has no labels, so it can only be used to predict")
        if listing.labels is None:
            note(f"{listing.source} has no labels, so it is left out")
    return {name: listing for name, listing in listings.items() if listing.labels is not None}


def with_pages(listing: Listing) -> Listing:
    """Return the listing with a row for each page of a TIFF stack. The pages share the stack's label and group.

    A listing holds one split's files and labels, and a stack is a multi-page file. A group is a set of images that are
    kept together when the data is split for training and testing.
    """
    pages = [decoding.pages_of(file) for file in listing.files]
    rows = np.repeat(np.arange(len(pages)), [len(stack) for stack in pages])
    if len(rows) == len(pages):
        return listing
    note(f"{listing.source} has TIFF stacks; each page is an image, and a stack stays in one split")
    groups = stack_keys(listing.files) if listing.groups is None else listing.groups
    files = [page for stack in pages for page in stack]
    return listing._replace(files=files, labels=np.asarray(listing.labels)[rows], groups=groups[rows])


def stack_keys(files: Sequence[str]) -> np.ndarray:
    """Return a number for each file, by which all the pages of a multi-page TIFF are kept in one split.

    It is a checksum of the file's name and its folder's name.
    """
    return np.array([zlib_ng.crc32(ascii(Path(file).parts[-2:]).encode()) for file in files], np.uint32)


def write_thumbnails(files: list[str], skip_unreadable: bool, append: Append) -> SurveyFacts:
    """Pass the thumbnail of each readable file to `append`, and return what else was learned of the files.

    This fills the cache that the search for near-duplicates reads. The result has the files' checksums, the format that
    they share, and the row and reason of each unreadable one, which is an error unless `skip_unreadable`.
    """

    def look_at(file: str) -> tuple[np.ndarray, int, Measurement]:
        with decoding.opened(file) as image:
            header = decoding.header_of(image)
            upright, _ = decoding.upright(image, thumbnails.DRAFT_SIDE)
            thumbnail = thumbnails.array_thumbnail(preparing.reduced_to_grey(upright, thumbnails.DECODED_SIDE))
            return thumbnail, decoding.checksum_of(image, file), Measurement(header, extremes_of(upright))

    hashes = []
    measurements = set()
    skipped = []
    for row, result in enumerate(in_parallel(look_at, files, "reading")):
        if isinstance(result, Failure):
            skipped.append((row, result.reason))
            continue
        thumbnail, checksum, measurement = result
        append(thumbnail[None])
        hashes.append(checksum)
        measurements.add(measurement)
    refuse_skipped(skipped, files, skip_unreadable)
    return SurveyFacts(hashes, SetFormat.of(measurements), skipped)


def measure(image: decoding.Opened) -> Measurement:
    """Return the header of an image that has just been opened, and the range of its values if it has over 8 bits."""
    header = decoding.header_of(image)
    return Measurement(header, extremes_of(decoding.upright(image)[0]) if header.is_deep else ())


def extremes_of(image: decoding.Opened) -> tuple[float, ...]:
    """Return the least and the greatest value of a decoded image with over 8 bits, and nothing for any other."""
    return (image.values.min().item(), image.values.max().item()) if isinstance(image, decoding.DeepImage) else ()


def scale_for(low: float, high: float) -> tuple[float, float]:
    """Return the values that become 0 and 1, for a set whose values run from `low` to `high`.

    The first is 0, unless `low` is negative or is over half of `high`, as with temperatures in kelvin.
    """
    if low < high and not 0 <= low <= high / 2:
        return low, high
    # A maximum in the upper half of a usual range, such as 0 to 255, is rounded up to that range's end.
    white = next((full for full in FULL_SCALES if full / 2 < high <= full), high)
    return (0, white) if high > 0 else (low, 1)  # the latter is for a constant set, whose range must not be empty


def refuse_skipped(skipped: list[tuple[int, str]], files: Sequence[str], skip_unreadable: bool) -> None:
    """Raise an error that names the unreadable files, unless they may be skipped and some others remain.

    `skipped` holds each such file's index in `files`, and the reason.
    """
    if skipped and (not skip_unreadable or len(skipped) == len(files)):
        advice = "" if skip_unreadable else " (--skip-unreadable leaves them out)"
        raise DataError(
            failure_message([Failure(str(files[row]), reason) for row, reason in skipped], len(files), advice)
        )


def readable_after(skipped: list[tuple[int, str]], files: Sequence[str]) -> np.ndarray:
    """Return whether each file could be read, and name those that could not in a note.

    `skipped` holds each unreadable file's index in `files`, and the reason.
    """
    if skipped:
        failures = [Failure(str(files[row]), reason) for row, reason in skipped]
        note(failure_message(failures, len(files), ", and are left out"))
    return ~np.isin(np.arange(len(files)), [row for row, _ in skipped])
