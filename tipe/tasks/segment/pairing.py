"""Finds a set's folders of pictures and of masks, and which mask goes with which picture."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from tipe.errors import DataError
from tipe.readers.listing import entries, has_pictures, pictures_under
from tipe.readers.parts import composed, part_named
from tipe.support.terminal import note
from tipe.support.text import listed

PICTURE_FOLDERS = ("images", "image", "imgs", "img", "pictures", "jpegimages")
MASK_FOLDERS = ("masks", "mask", "labels", "label", "annotations", "gt", "segmentationclass")
WORDS = "masks?|labels?|seg|segmentation|gt|anno|annotation|images?|img|sat"
AFFIX = re.compile(rf"^({WORDS})[-_ .]?(?=\d)|^({WORDS})[-_ .]|[-_ .]({WORDS})$|\.(png|jpe?g|tiff?)$")
NAMED = 5  # of the files that are left out

Folders = dict[str, tuple[Path, Path]]  # by part: of pictures, and of masks


class Pairs(NamedTuple):
    """The files of a set to segment: by part, each picture with its mask."""

    root: Path
    parts: dict[str, list[tuple[str, str]]]


def side_by_side(folder: Path) -> tuple[Path, Path] | None:
    children = {child.name.lower(): child for child in entries(folder)[0]}
    found = [
        [children[n] for n in names if n in children and has_pictures(children[n])]
        for names in (PICTURE_FOLDERS, MASK_FOLDERS)
    ]
    return (found[0][0], found[1][0]) if all(found) else None


def by_part(folder: Path) -> dict[str, Path]:
    return {part: child for child in entries(folder)[0] if (part := part_named(child.name))}


def folders_in(root: Path) -> Folders:
    """As images/ and masks/, train/images/ and train/masks/, or images/train/ and masks/train/."""
    if not (both := side_by_side(root)):
        return {part: both for part, folder in by_part(root).items() if (both := side_by_side(folder))}
    pictures, masks = map(by_part, both)
    if "train" not in pictures.keys() & masks.keys():
        return {"train": both}
    return {part: (folder, masks[part]) for part, folder in pictures.items() if part in masks}


def names_in(folder: Path, is_bare: bool) -> dict[str, list[str]]:
    """The files by their paths without suffix; if `is_bare`, also without such words as `_mask`."""
    names: dict[str, list[str]] = {}
    for file in pictures_under(folder):
        inner, stem = os.path.split(composed(os.path.splitext(os.path.relpath(file, folder))[0]).casefold())
        names.setdefault(os.path.join(inner, AFFIX.sub("", stem) if is_bare else stem), []).append(file)
    return names


def paired(picture_folder: Path, mask_folder: Path) -> list[tuple[str, str]]:
    choices = [(names_in(picture_folder, is_bare), names_in(mask_folder, is_bare)) for is_bare in (False, True)]
    pictures, masks = max(choices, key=lambda both: len(both[0].keys() & both[1].keys()))
    if not (names := [name for name in pictures if name in masks]):
        examples = " and ".join(os.path.basename(next(iter(files.values()))[0]) for files in (pictures, masks))
        raise DataError(f"no mask in {mask_folder} is named like a picture in {picture_folder}: there are {examples}")
    for files in (side[name] for name in names for side in (pictures, masks) if len(side[name]) > 1):
        raise DataError(f"{files[0]} and {files[1]} have the same name, but a picture needs exactly one mask")
    for own, other, what in [
        (pictures, masks, "picture(s) without a mask"),
        (masks, pictures, "mask(s) without a picture"),
    ]:
        if alone := [file for name, files in own.items() if name not in other for file in files]:
            note(f"{len(alone):,} {what}, left out: {listed(alone, NAMED)}")
    return [(pictures[name][0], masks[name][0]) for name in names]


def pairs_in(root: Path, folders: Folders) -> Pairs:
    for part, folder in by_part(root).items():
        if part not in folders:
            note(f"{folder} has no masks, so it is left out")
    return Pairs(root, {part: paired(*both) for part, both in folders.items()})
