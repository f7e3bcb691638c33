"""Pictures that keep their own shapes, decoded once into a memory-mapped file in the cache."""

import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from tipe.data.cache import appended, cache_path, cached, read_index, write_index
from tipe.data.images import decoding
from tipe.data.images import preparing as pictures
from tipe.data.images.parallel import Failure, complaint, in_parallel
from tipe.data.images.sets import ADVICE, ImageSpec, record_for
from tipe.errors import DataError
from tipe.graph.preparation import TILE, Preparation
from tipe.support.terminal import note

KEPT_SIDE = 1024  # pixels, under which no picture is shrunk


class Whole(NamedTuple):
    """CHW `pixels`, which may be fewer than the `header` says."""

    pixels: np.ndarray
    header: decoding.Header
    hash: int


def headers_of(files: list[str]) -> list[Any]:
    """A Failure for each that cannot be read."""

    def header_of(file: str) -> decoding.Header:
        with decoding.opened(file) as picture:
            return decoding.header_of(picture)

    return list(in_parallel(header_of, files, "measuring"))


def decode_whole(
    root: Path, files: list[str], headers: list[Any], spec: ImageSpec, least: float
) -> tuple[Preparation, list[Whole | None]]:
    """None stands for one that is skipped. Large ones are shrunk, but by no more than the factor `least`."""
    spec = replace(spec, size=(1, 1))
    path = cache_path(root, files, (spec, least, "whole"))
    content, (fields, entries, notes) = cached(path, read_index, lambda f: write_cache(f, files, headers, spec, least))
    for text in notes:
        note(text)
    record = Preparation(**fields)

    def whole(header: decoding.Header, key: int, shape: list[int], start: int) -> Whole:
        return Whole(np.ndarray(shape, record.dtype, content, start), header, key)

    return record, [entry and whole(header, *entry) for entry, header in zip(entries, headers, strict=True)]


def write_cache(cache: BinaryIO, files: list[str], headers: list[Any], spec: ImageSpec, least: float) -> None:
    record = replace(record_for(files, spec), resize=TILE, crop=1, digit=False)
    sizes = {file: header.size for file, header in zip(files, headers, strict=True) if not isinstance(header, Failure)}

    def read(file: str) -> tuple[int, np.ndarray]:
        height, width = sizes.get(file, (1, 1))
        zoom = max(least, KEPT_SIDE / max(height, width))
        smaller = replace(record, resize="stretch", height=math.ceil(zoom * height), width=math.ceil(zoom * width))
        return pictures.read_with_hash(smaller if zoom < 1 else record, file)

    entries, failures = list[Any](), list[Failure]()
    for found in in_parallel(
        read, files, "decoding", are_large=any(math.prod(size) > 2**20 for size in sizes.values())
    ):
        failures += [found] if isinstance(found, Failure) else []
        entries.append(None if isinstance(found, Failure) else [found[0], found[1].shape, appended(cache, found[1])])
    if failures and not spec.skip_unreadable:
        raise DataError(complaint(failures, len(files), ADVICE))
    write_index(
        cache, [asdict(record), entries, [complaint(failures, len(files), ", and are left out")] if failures else []]
    )
