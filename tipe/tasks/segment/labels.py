"""Pictures and their masks at full size, decoded once into a memory-mapped file in the cache."""

import functools
import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tipe.dataset import IGNORE
from tipe.errors import DataError
from tipe.graph.preparation import TILE, Preparation
from tipe.readers import pictures
from tipe.readers.caching import cache_path, cached
from tipe.readers.options import ReadOptions
from tipe.readers.parallel import Failure, complaint, in_parallel
from tipe.readers.parts import Part
from tipe.readers.picture_sets import ADVICE, ImageSpec, record_for
from tipe.support.terminal import note
from tipe.tasks.segment import masks
from tipe.tasks.segment.pairing import Pairs
from tipe.tasks.segment.scenes import Scene, Scenes

ALIGNMENT = 64  # bytes, at a multiple of which each array starts


def from_files(pairs: Pairs, options: ReadOptions) -> dict[str, Scenes]:
    spec, ignore = ImageSpec.of(options), options.ignore
    spec = replace(spec, record=replace(spec.record, resize=TILE, crop=1, digit=False), size=(1, 1))
    files = [file for part in pairs.parts.values() for pair in part for file in pair]
    path = cache_path(pairs.root, files, (spec, ignore))
    parts = cached(path, lambda path: read_cache(path, pairs), lambda cache: write_cache(cache, pairs, spec, ignore))
    for part in parts.values():
        part.metadata[IGNORE] = ignore
    return parts


def write_cache(cache: BinaryIO, pairs: Pairs, spec: ImageSpec, ignore: str | None) -> None:
    """The arrays, JSON that says where they are, and where that starts. The masks are read twice."""
    picture_files, mask_files = zip(*(pair for part in pairs.parts.values() for pair in part), strict=True)
    survey, failures, entries = masks.Survey(), list[Failure](), list[Any]()
    for mask in in_parallel(masks.read, mask_files, "reading masks", are_large=True):
        if isinstance(mask, Failure):
            failures.append(mask)
        else:
            survey.add(mask)
    if failures and not (spec.skip_unreadable and survey.pixels):
        raise DataError(complaint(failures, len(mask_files), "" if spec.skip_unreadable else ADVICE))
    legend, record = masks.legend_for(survey, ignore, pairs.root), record_for(list(picture_files), spec)

    def place(array: np.ndarray) -> int:
        cache.write(bytes(-cache.tell() % ALIGNMENT))
        start = cache.tell()
        cache.write(array.data)
        return start

    read, unread = functools.partial(pictures.read_with_hash, pictures.check(record)), {file for file, _ in failures}
    results = in_parallel(read, picture_files, "decoding", are_large=True)
    for picture_file, mask_file, found in zip(picture_files, mask_files, results, strict=True):
        if isinstance(found, Failure) or mask_file in unread:
            failures += [found] if isinstance(found, Failure) else []
            entries.append(None)
            continue
        (key, picture), mask = found, legend.applied(masks.read(mask_file))
        if mask.shape != picture.shape[1:]:
            sizes = ["{1}x{0}".format(*array.shape[-2:]) for array in (mask, picture)]
            raise DataError(
                f"the mask {mask_file} has {sizes[0]} pixels, but its picture {picture_file} has {sizes[1]}"
            )
        entries.append([key, picture.shape, place(picture), place(mask)])
    if failures and not spec.skip_unreadable:
        raise DataError(complaint(failures, len(picture_files), ADVICE))
    notes = [*legend.notes, *([complaint(failures, 2 * len(entries), ", and are left out")] if failures else [])]
    start = cache.tell()
    cache.write(json.dumps([asdict(record), legend.classes, entries, notes]).encode() + start.to_bytes(8))


def read_cache(path: Path, pairs: Pairs) -> dict[str, Scenes]:
    content = np.memmap(path, np.uint8, "r")
    fields, classes, entries, notes = json.loads(bytes(content[int.from_bytes(bytes(content[-8:])) : -8]))
    record, entries, parts = Preparation(**fields), iter(entries), {}

    def scene(shape: list[int], picture: int, mask: int) -> Scene:
        kind = np.dtype(np.float32 if record.scale else np.uint8)
        return Scene(np.ndarray(shape, kind, content, picture), np.ndarray(shape[1:], np.uint8, content, mask))

    for name, part in pairs.parts.items():
        kept = [(file, entry) for (file, _), entry in zip(part, entries, strict=False) if entry]
        if not kept:
            raise DataError(f"none of the {name} pictures in {pairs.root} can be read with its mask")
        parts[name] = Scenes.of([scene(*entry[1:]) for _, entry in kept], classes, [file for file, _ in kept])
        parts[name].preparation, parts[name].hashes = record, np.array([entry[0] for _, entry in kept], np.uint32)
    for text in notes:
        note(text)
    return parts


def from_arrays(parts: Mapping[str, Part], ignore: str | None) -> dict[str, Scenes]:
    survey, found, sets = masks.Survey(), dict[str, list[masks.Mask]](), {}
    for name, part in parts.items():
        labels, (count, _, *plane) = np.asarray(part.labels), part.images.shape
        if labels.dtype.kind not in "biuf" or [n for n in labels.shape if n > 1] != [
            n for n in (count, *plane) if n > 1
        ]:
            raise DataError(
                f"to segment, {part.source} needs masks of {(count, *plane)}; or give a folder with images/ and masks/"
            )
        try:
            found[name] = list(map(masks.of_array, labels.reshape(count, *plane)))
        except ValueError as error:
            raise DataError(f"a mask in {part.source} cannot be used: {error}") from None
        for mask in found[name]:
            survey.add(mask)
    legend = masks.legend_for(survey, ignore, next(iter(parts.values())).source)
    for text in legend.notes:
        note(text)
    for name, part in parts.items():
        sets[name] = Scenes.of(list(map(Scene, part.images, map(legend.applied, found[name]))), legend.classes)
        sets[name].hashes, sets[name].metadata[IGNORE] = part.hashes, ignore
    return sets
