"""Reads images and their masks at full size, from files or from arrays."""

import contextlib
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tipe.data.cache import Append, cached
from tipe.data.dataset import Origin
from tipe.data.files.annotations import doubt_of_turns, is_stored
from tipe.data.files.predicted import is_prediction
from tipe.data.images import decoding
from tipe.data.images.parallel import Failure, in_parallel
from tipe.data.images.sets import ImageSpec, readable_after, refuse_skipped, stack_keys
from tipe.data.images.whole import LARGE_IMAGE, WholeImage, decode_whole
from tipe.data.labels.masks import legend as masks
from tipe.data.labels.masks.dataset import MaskedImage, MaskedImages
from tipe.data.labels.masks.outlines import draw_mask
from tipe.data.labels.masks.pairs import Pair, Pairs
from tipe.data.options import ReadOptions
from tipe.data.raw import RawSplit
from tipe.errors import DataError
from tipe.graph.card import LabelReading
from tipe.support.terminal import note
from tipe.support.text import counted


class DecodedPair(NamedTuple):
    """The files of an image and its mask, with what they hold."""

    pair: Pair
    image: WholeImage
    mask: np.ndarray


@dataclass(frozen=True)
class MaskFacts:
    """The `classes` of a set's masks, the `notes` for the user, and why each of the `skipped` rows cannot be read."""

    classes: list[str]
    notes: list[str]
    skipped: list[tuple[int, str]]


def from_files(listing: Pairs, options: ReadOptions) -> dict[str, MaskedImages]:
    """Return a data set for each split of the listed images and masks.

    Images keep their full size, and masks become class numbers. Each page of a multi-page TIFF file is an image, and
    the pages of one file share a group, so that they stay in one split. A pair's `part` names its split.
    """
    listing = listing._replace(pairs=[page for pair in listing.pairs for page in pages_of(pair)])
    image_files = [pair.image_file for pair in listing.pairs]
    spec = ImageSpec.of(options, [pair.part for pair in listing.pairs])
    # A `least_zoom` of 1 forbids shrinking large images. `preparation` records how they were decoded.
    preparation, images = decode_whole(listing.root, image_files, spec, least_zoom=1)
    are_large = any(math.prod(image.size) > LARGE_IMAGE for image in images if image)
    classes, mask_arrays = decode_masks(listing, options, are_large)
    decoded = [
        DecodedPair(pair, image, mask)
        for pair, image, mask in zip(listing.pairs, images, mask_arrays, strict=True)
        if image is not None and mask is not None
    ]
    for one in decoded:
        check_same_size(one)

    has_stacks = any(isinstance(file, decoding.Page) for file in image_files)
    splits = {}
    for name in dict.fromkeys(str(pair.part) for pair in listing.pairs):
        members = [one for one in decoded if one.pair.part == name]
        if not members:
            raise DataError(f"none of the {name} images in {listing.root} can be read with its mask")
        files = [one.pair.image_file for one in members]
        origin = Origin(
            preparation=preparation,
            # A model keeps these settings, to read later masks alike. Its `columns` are None: there is no table.
            reading=LabelReading(None, options.ignore, options.mask_values, options.orientation),
            hashes=np.array([one.image.hash for one in members], np.uint32),
            groups=stack_keys(files) if has_stacks else None,
            # Masks that `tipe predict` wrote and nobody corrected are kept out of held-out splits.
            is_predicted=np.array([any(map(is_prediction, one.pair.masks)) for one in members]),
        )
        items = [MaskedImage(one.image.pixels, one.mask) for one in members]
        splits[name] = MaskedImages.of(items, classes, files, origin)
    return splits


def check_same_size(decoded: DecodedPair) -> None:
    """Refuse a mask that is not as large as its image."""
    height, width = decoded.mask.shape
    if (width, height) != decoded.image.size:
        image_width, image_height = decoded.image.size
        raise DataError(
            f"the mask {mask_file(decoded.pair)} has {width}x{height} pixels, "
            f"but its image {decoded.pair.image_file} has {image_width}x{image_height}"
        )


def pages_of(pair: Pair) -> list[Pair]:
    """Return a pair for each page of a TIFF stack and of its masks' stacks, or else the pair itself.

    A pair is an image file with its mask file, or with several. A stack is a multi-page file. A
    pair whose mask is to be drawn from `outlines` is never divided.
    """
    image_pages = decoding.pages_of(pair.image_file)
    mask_pages = [decoding.pages_of(file) for file in pair.masks]
    for file, pages in zip(pair.masks, mask_pages, strict=True):
        if len(pages) != len(image_pages):
            has = counted(len(image_pages), "page")
            raise DataError(f"{pair.image_file} has {has}, but its mask {file} has {len(pages):,}")
    if pair.outlines:
        return [pair]
    rows = zip(image_pages, *mask_pages, strict=True)
    return [pair._replace(image_file=image, masks=tuple(page_masks)) for image, *page_masks in rows]


def mask_file(pair: Pair) -> str:
    """Return the file that a pair's mask comes from, for messages.

    That is its first mask file. A mask that is drawn from polygons has none, and `outlines[0]` holds its annotations.
    """
    return str(pair.masks[0] if pair.masks else pair.outlines[0].source)


def decode_masks(listing: Pairs, options: ReadOptions, are_large: bool) -> tuple[list[str], list[np.ndarray | None]]:
    """Return the classes, and each pair's mask of class numbers, or None if it was skipped.

    A pair is an image file with its mask. The result is cached, with the notes for the user, which are shown each time.
    """
    # The cache entry depends on these files and on the `request`. The images are among them, since their EXIF data may
    # turn the masks. `sources` are the other files that were read, such as annotations or a list of classes.
    files = [file for pair in listing.pairs for file in (pair.image_file, *pair.masks)] + listing.sources
    request = (
        "masks",
        options.ignore,
        options.orientation,
        options.mask_values,
        bool(options.skip_unreadable),
        listing.names,
    )
    entry = cached(listing.root, files, request, functools.partial(write_masks, listing, options, are_large), MaskFacts)
    for text in entry.facts.notes:
        note(text)
    arrays = iter(entry.arrays)
    is_readable = readable_after(entry.facts.skipped, [mask_file(pair) for pair in listing.pairs])
    return entry.facts.classes, [next(arrays) if is_read else None for is_read in is_readable]


def write_masks(listing: Pairs, options: ReadOptions, are_large: bool, append: Append) -> MaskFacts:
    """Convert each readable mask to class numbers, and pass it to `append`, which writes it to the cache.

    The files are read twice: first to survey their pixel values, from which a legend maps values to classes. The result
    has the classes' names, the notes for the user, and the row and reason of each mask that was skipped.
    """
    read_mask = functools.partial(upright_mask, listing, options.orientation)
    survey = masks.Survey()
    readable = []
    skipped = []
    doubtful_images = []
    for row, result in enumerate(in_parallel(read_mask, listing.pairs, "reading masks", are_large)):
        if isinstance(result, Failure):
            skipped.append((row, result.reason))
            continue
        mask, turn_is_in_doubt = result  # in doubt if it is unknown whether the image's EXIF rotation applies to it
        survey.add(mask)
        readable.append(listing.pairs[row])
        if turn_is_in_doubt:
            doubtful_images.append(listing.pairs[row].image_file)
    refuse_skipped(skipped, [mask_file(pair) for pair in listing.pairs], bool(options.skip_unreadable))

    legend = masks.legend_for(survey, options, listing.root, listing.names)
    for numbers in in_parallel(
        lambda pair: legend.applied(read_mask(pair)[0]), readable, "converting masks", are_large
    ):
        if isinstance(numbers, Failure):
            raise DataError(f"a mask in {listing.root} changed while it was read: {numbers.reason}")
        append(numbers)
    return MaskFacts(list(legend.classes), [*legend.notes, *doubt_of_turns(doubtful_images, "masks")], skipped)


def upright_mask(listing: Pairs, orientation: str | None, pair: Pair) -> tuple[masks.Mask, bool]:
    """Return a pair's mask as it lies on the upright image, and whether it is in doubt that it was turned rightly.

    Upright means turned as the image's EXIF orientation says. `orientation` is the user's setting of whether the masks
    were made on the "upright" or the "stored" pixels. The mask is drawn from the pair's outlines, or merged from its
    layers, or read from one file.
    """
    # This stand-in turns nothing. It is used if the image cannot be read, which is reported when images are decoded.
    header = decoding.Header(is_grey=False, size=(1, 1), is_deep=False)
    with contextlib.suppress(*decoding.DAMAGE), decoding.opened(pair.image_file) as image:
        header = decoding.header_of(image)
    if pair.outlines:
        item, export = pair.outlines
        # The mask is drawn at the (width, height) that the labels state, or else at the image's. `header.size` is the
        # upright (height, width), which is the stored (width, height) if EXIF turns the image sideways.
        is_sideways = is_stored(item.size, header, orientation) and header.orientation in decoding.SIDEWAYS
        width, height = item.size or (header.size if is_sideways else header.size[::-1])
        if sorted([width, height]) != sorted(header.size):
            raise ValueError(
                f"it states {width:g}x{height:g} pixels, but its image has {header.size[1]}x{header.size[0]}"
            )
        mask = masks.Mask(draw_mask(item, export, listing.names, (int(width), int(height))), is_exact=True)
    elif pair.layers:
        mask = masks.merge_class_masks(pair.masks, pair.layers)
    else:
        mask = masks.read(pair.masks[0])
    height, width = mask.pixels.shape[:2]
    # `is_stored` says whether the mask was made on the stored pixels. It gives None if neither the sizes nor the user
    # decide, and the mask is then left as it is.
    needs_turning = False if mask.was_turned else is_stored((width, height), header, orientation)
    if needs_turning:
        mask = replace(mask, pixels=decoding.turned(mask.pixels, header.orientation))
    return mask, needs_turning is None


def from_arrays(splits: Mapping[str, RawSplit], options: ReadOptions) -> dict[str, MaskedImages]:
    """Return a data set for each split whose images and masks are arrays.

    The values in all the masks are surveyed first, to make one legend that maps them to class numbers.
    """
    masks_by_split = {name: masks_in(split) for name, split in splits.items()}
    survey = masks.Survey()
    for split_masks in masks_by_split.values():
        for mask in split_masks:
            survey.add(mask)
    legend = masks.legend_for(survey, options, next(iter(splits.values())).source, {})
    for text in legend.notes:
        note(text)

    datasets = {}
    for name, split in splits.items():
        items = list(map(MaskedImage, split.images, map(legend.applied, masks_by_split[name])))
        reading = LabelReading(ignore=options.ignore, mask_values=options.mask_values)
        origin = Origin(reading=reading, hashes=split.hashes)
        datasets[name] = MaskedImages.of(items, legend.classes, origin=origin)
    return datasets


def masks_in(split: RawSplit) -> list[masks.Mask]:
    """Return the masks in a split's array of labels, which may have further axes of length 1."""
    labels = np.asarray(split.labels)
    count, _, height, width = split.images.shape
    shape = (count, height, width)
    if labels.dtype.kind not in "biuf" or labels.squeeze().shape != tuple(size for size in shape if size > 1):
        raise DataError(f"to segment, {split.source} needs masks of {shape}; or give a folder with images/ and masks/")
    try:
        return [masks.of_array(mask) for mask in labels.reshape(shape)]
    except ValueError as error:
        raise DataError(f"a mask in {split.source} cannot be used: {error}") from None
