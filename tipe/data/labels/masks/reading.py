"""Pictures and their masks at full size, decoded once into a memory-mapped file in the cache."""

import contextlib
import functools
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tipe.data.cache import appended, cache_path, cached, read_index, write_index
from tipe.data.files.annotations import doubt_of_turns, is_stored
from tipe.data.files.predicted import is_prediction
from tipe.data.images import decoding
from tipe.data.images import preparing as pictures
from tipe.data.images.parallel import Failure, complaint, in_parallel
from tipe.data.images.sets import ADVICE, ImageSpec, record_for, stack_keys
from tipe.data.labels.masks import legend as masks
from tipe.data.labels.masks.dataset import MaskedImage, MaskedImages
from tipe.data.labels.masks.outlines import drawn
from tipe.data.labels.masks.pairs import Pair, Pairs
from tipe.data.options import ReadOptions
from tipe.data.raw import RawSplit
from tipe.errors import DataError
from tipe.graph.card import LabelReading
from tipe.graph.preparation import TILE, Preparation
from tipe.support.terminal import note
from tipe.support.text import counted


def from_files(found: Pairs, options: ReadOptions) -> dict[str, MaskedImages]:
    spec = ImageSpec.of(options)
    spec = replace(spec, record=replace(spec.record, resize=TILE, crop=1, digit=False), size=(1, 1))
    stacks = found.pairs
    found = found._replace(pairs=[page for pair in stacks for page in pages_of(pair)])
    files = [file for pair in found.pairs for file in (pair.picture, *pair.masks) if file] + found.sources
    path = cache_path(found.root, files, (spec, options.ignore, options.orientation, options.mask_values))
    parts = cached(path, lambda path: read_cache(path, found), lambda cache: write_cache(cache, found, spec, options))
    for part in parts.values():
        part.reading = LabelReading(None, options.ignore, options.mask_values, options.orientation)
    return parts


def pages_of(pair: Pair) -> list[Pair]:
    pictures = decoding.pages_of(pair.picture)
    masks = [decoding.pages_of(file) if file else [None] * len(pictures) for file in pair.masks]
    for file, pages in zip(pair.masks, masks, strict=True):
        if len(pages) != len(pictures):
            raise DataError(
                f"{pair.picture} has {counted(len(pictures), 'page')}, but its mask {file} has {len(pages):,}"
            )
    if pair.outlines:
        return [pair]
    return [pair._replace(picture=picture, masks=tuple(own)) for picture, *own in zip(pictures, *masks, strict=True)]


def mask_of(found: Pairs, orientation: str | None, pair: Pair) -> tuple[masks.Mask, bool]:
    """As it lies on the upright picture; and whether that is in doubt."""
    header = decoding.Header(False, (1, 1), False)
    with contextlib.suppress(*decoding.DAMAGE), decoding.opened(pair.picture) as picture:  # it is named later
        header = decoding.header_of(picture)
    if pair.outlines:
        item, is_relative = pair.outlines
        is_turned = is_stored(item.size, header, orientation) and header.orientation in decoding.SIDEWAYS
        width, height = item.size or (header.size if is_turned else header.size[::-1])
        mask = masks.Mask(drawn(item, found.names, (int(width), int(height)), is_relative), is_exact=True)
    else:
        mask = masks.layered(pair.masks) if found.is_layered else masks.read(pair.masks[0] or "")
    height, width = mask.pixels.shape[:2]
    verdict = False if mask.was_turned else is_stored((width, height), header, orientation)
    return replace(mask, pixels=decoding.turned(mask.pixels, header.orientation)) if verdict else mask, verdict is None


def write_cache(cache: BinaryIO, found: Pairs, spec: ImageSpec, options: ReadOptions) -> None:
    """The arrays, JSON that says where they are, and where that starts. The masks are read twice."""
    pairs, read_mask = found.pairs, functools.partial(mask_of, found, options.orientation)
    mask_files = [next(filter(None, pair.masks), None) or pair.outlines[0].source for pair in pairs]
    survey, failures, entries, doubts = masks.Survey(), list[Failure](), list[Any](), list[str]()
    for pair, file, result in zip(
        pairs, mask_files, in_parallel(read_mask, pairs, "reading masks", are_large=True), strict=True
    ):
        if isinstance(result, Failure):
            failures.append(result._replace(file=str(file)))
        else:
            survey.add(result[0])
            doubts += [pair.picture] if result[1] else []
    if failures and not (spec.skip_unreadable and survey.pixels):
        raise DataError(complaint(failures, len(pairs), "" if spec.skip_unreadable else ADVICE))
    legend, picture_files = masks.legend_for(survey, options, found.root, found.names), [pair.picture for pair in pairs]
    record, unread = record_for(picture_files, spec), {file for file, _ in failures}
    results = in_parallel(
        functools.partial(pictures.read_with_hash, pictures.check(record)), picture_files, "decoding", are_large=True
    )
    for pair, mask_file, result in zip(pairs, mask_files, results, strict=True):
        if isinstance(result, Failure) or str(mask_file) in unread:
            failures += [result] if isinstance(result, Failure) else []
            entries.append(None)
            continue
        (key, picture), mask = result, legend.applied(read_mask(pair)[0])
        if mask.shape != picture.shape[1:]:
            sizes = ["{1}x{0}".format(*array.shape[-2:]) for array in (mask, picture)]
            raise DataError(
                f"the mask {mask_file} has {sizes[0]} pixels, but its picture {pair.picture} has {sizes[1]}"
            )
        entries.append([key, picture.shape, appended(cache, picture), appended(cache, mask)])
    if failures and not spec.skip_unreadable:
        raise DataError(complaint(failures, len(pairs), ADVICE))
    notes = [*legend.notes, *doubt_of_turns(doubts, "masks")]
    notes += [complaint(failures, 2 * len(entries), ", and are left out")] if failures else []
    write_index(cache, [asdict(record), legend.classes, entries, notes])


def read_cache(path: Path, found: Pairs) -> dict[str, MaskedImages]:
    content, (fields, classes, entries, notes) = read_index(path)
    record, parts = Preparation(**fields), {}
    has_stacks = any(isinstance(pair.picture, decoding.Page) for pair in found.pairs)

    def scene(shape: list[int], picture: int, mask: int) -> MaskedImage:
        return MaskedImage(
            np.ndarray(shape, record.dtype, content, picture), np.ndarray(shape[1:], np.uint8, content, mask)
        )

    for name in dict.fromkeys(str(pair.part) for pair in found.pairs):
        pairs = [(pair, entry) for pair, entry in zip(found.pairs, entries, strict=True) if entry and pair.part == name]
        kept = [(pair.picture, entry) for pair, entry in pairs]
        if not kept:
            raise DataError(f"none of the {name} pictures in {found.root} can be read with its mask")
        part = parts[name] = MaskedImages.of(
            [scene(*entry[1:]) for _, entry in kept], classes, [file for file, _ in kept]
        )
        part.preparation, part.hashes = record, np.array([entry[0] for _, entry in kept], np.uint32)
        part.is_predicted = np.array([any(map(is_prediction, filter(None, pair.masks))) for pair, _ in pairs])
        part.groups = stack_keys([file for file, _ in kept]) if has_stacks else None
    for text in notes:
        note(text)
    return parts


def from_arrays(parts: Mapping[str, RawSplit], options: ReadOptions) -> dict[str, MaskedImages]:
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
    legend = masks.legend_for(survey, options, next(iter(parts.values())).source, {})
    for text in legend.notes:
        note(text)
    for name, part in parts.items():
        sets[name] = MaskedImages.of(
            list(map(MaskedImage, part.images, map(legend.applied, found[name]))), legend.classes
        )
        sets[name].hashes, sets[name].reading = part.hashes, LabelReading(ignore=options.ignore)
    return sets
