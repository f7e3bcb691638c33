"""A set's picture files, decoded once into a memory-mapped file in the cache."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from zlib_ng import zlib_ng

from tipe.data.cache import cache_path, cached, read_index, write_index
from tipe.data.images import decoding
from tipe.data.images import preparing as pictures
from tipe.data.images.parallel import Failure, complaint, in_parallel
from tipe.data.images.preparing import read_with_hash
from tipe.data.options import ReadOptions
from tipe.data.raw import Listing, RawSplit
from tipe.errors import DataError
from tipe.graph.preparation import Preparation
from tipe.support.terminal import note

USUAL_SIDE = 64  # for pictures of mixed sizes, or larger than LARGEST_KEPT
LARGEST_KEPT = 128
FULL_SCALES = (1, 255, 65535)  # a set that comes near one of these is taken to have it as its white
ADVICE = " (--skip-unreadable leaves them out)"


@dataclass(frozen=True)
class ImageSpec:
    """All that decides a set's pixels. `record` has all but the shape, which is the pictures' own unless given."""

    record: Preparation
    size: tuple[int, int] | None
    channels: int | None
    finds_scale: bool  # if the record has none
    skip_unreadable: bool

    @classmethod
    def of(cls, options: ReadOptions) -> "ImageSpec":
        record = options.preparation_for(1, 1, 1)
        return cls(record, options.size, options.depth, options.finds_scale, options.skip_unreadable)


class Cached(NamedTuple):
    """The good files' images and hashes; how they were made; and why the others, by their place, were skipped."""

    pixels: np.ndarray
    hashes: np.ndarray
    record: Preparation
    skipped: dict[int, str]


def decode(root: Path, listings: Mapping[str, Listing], spec: ImageSpec) -> dict[str, RawSplit]:
    """The listings' pictures, which lie under `root`."""
    for name in [name for name, listing in listings.items() if listing.labels is None]:
        if name == "train":
            raise DataError(f"{listings[name].source} has no labels, so it can only be used to predict")
        note(f"{listings[name].source} has no labels, so it is left out")
    listings = {name: listing for name, listing in listings.items() if listing.labels is not None}
    listings = {name: with_pages(listing) for name, listing in listings.items()}
    files = [file for listing in listings.values() for file in listing.files]
    path = cache_path(root, files, spec)
    pixels, hashes, record, skipped = cached(path, read_cache, lambda cache: write_cache(cache, files, spec))
    if skipped:
        note(complaint([Failure(files[row], why) for row, why in skipped.items()], len(files), ", and are left out"))
    owners = np.repeat(list(listings), [len(listing.files) for listing in listings.values()])
    is_kept, rows, parts = ~np.isin(np.arange(len(files)), list(skipped)), slice(0, 0), {}
    for name, (source, names, labels, classes, groups, columns) in listings.items():
        if not len(kept := np.flatnonzero(is_kept[owners == name])):
            raise DataError(f"none of the pictures in {source} can be read")
        rows = slice(rows.stop, rows.stop + len(kept))
        part = RawSplit(source, pixels[rows], np.asarray(labels)[kept], classes, [names[i] for i in kept], hashes[rows])
        parts[name] = replace(
            part, preparation=record, groups=None if groups is None else groups[kept], columns=columns
        )
    return parts


def with_pages(listing: Listing) -> Listing:
    """Each page of a stack has the stack's label, and they stay in one part."""
    pages = list(map(decoding.pages_of, listing.files))
    if len(rows := np.repeat(np.arange(len(pages)), list(map(len, pages)))) == len(pages):
        return listing
    note(f"{listing.source} has TIFF stacks; each page is a picture, and a stack stays in one part")
    groups = stack_keys(listing.files) if listing.groups is None else listing.groups
    return listing._replace(
        files=[page for found in pages for page in found], labels=np.asarray(listing.labels)[rows], groups=groups[rows]
    )


def stack_keys(files: Sequence[str]) -> np.ndarray:
    return np.array([zlib_ng.crc32(ascii(Path(file).parts[-2:]).encode()) for file in files], np.uint32)


def write_cache(cache: BinaryIO, files: list[str], spec: ImageSpec) -> None:
    record, hashes, skipped = pictures.check(record_for(files, spec)), [], {}
    for place, found in enumerate(in_parallel(functools.partial(read_with_hash, record), files, "decoding")):
        if isinstance(found, Failure):
            skipped[place] = found.reason
        elif spec.skip_unreadable or not skipped:
            hashes.append(found[0])
            cache.write(found[1].tobytes())
    if skipped and (not spec.skip_unreadable or len(skipped) == len(files)):
        failures = [Failure(files[place], reason) for place, reason in skipped.items()]
        raise DataError(complaint(failures, len(files), "" if spec.skip_unreadable else ADVICE))
    write_index(cache, [hashes, asdict(record), list(skipped.items())])


def read_cache(path: Path) -> Cached:
    content, (hashes, fields, skipped) = read_index(path)
    record = Preparation(**fields)
    pixels = content[: len(hashes) * math.prod(record.shape) * record.dtype.itemsize].view(record.dtype)
    return Cached(pixels.reshape(-1, *record.shape), np.array(hashes, np.uint32), record, dict(skipped))


def record_for(files: list[str], spec: ImageSpec) -> Preparation:
    """Grey if every picture is, of their own size if they share a small one, and on one scale if any is deep."""
    size, channels, scale = spec.size, spec.channels, spec.record.scale
    needs_scale = spec.finds_scale and not scale
    if not size or not channels or needs_scale:
        headers, low, high, has_floats = set(), np.inf, -np.inf, False
        for found in in_parallel(functools.partial(measure, needs_scale), files, "measuring"):
            if not isinstance(found, Failure):
                headers.add(found[0])
                for end in found[1]:
                    low, high, has_floats = min(low, end), max(high, end), has_floats or isinstance(end, float)
        sizes = {header.size for header in headers}
        channels = channels or (1 if all(header.is_grey for header in headers) else 3)
        size = size or (min(sizes) if len(sizes) == 1 and max(min(sizes)) <= LARGEST_KEPT else (USUAL_SIDE,) * 2)
        if low <= high:
            scale = scale_for(low, high)
            if scale == (0, FULL_SCALES[-1]) and not (has_floats or all(header.is_deep for header in headers)):
                scale = None  # a few 16-bit files among ordinary ones are not worth four times the cache
    return replace(spec.record, channels=channels, height=size[0], width=size[1], scale=scale)


def measure(needs_scale: bool, file: str) -> tuple[decoding.Header, list[float]]:
    """A picture's header, and a deep one's least and greatest value."""
    with decoding.opened(file) as picture:
        header = decoding.header_of(picture)
        if needs_scale and header.is_deep and isinstance(deep := decoding.upright(picture)[0], decoding.Deep):
            return header, [deep.values.min().item(), deep.values.max().item()]
    return header, []


def scale_for(low: float, high: float) -> tuple[float, float]:
    """From 0, unless the values are negative or lie far above it, as temperatures in kelvin do."""
    if low < high and not 0 <= low <= high / 2:
        return low, high
    full = next((full for full in FULL_SCALES if full / 2 < high <= full), high)
    return (0, full) if high > 0 else (low, 1)
