"""Lists image files with their masks, before any of them is read."""

import os
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from tipe.data.labels.masks.class_names import Names, name_files, numbered_after_background, read_class_names
from tipe.data.raw import natural_sort_key, nfc_normalized
from tipe.data.sources.folder_names import LABEL_ROLE, is_role_name, role_of, split_in
from tipe.data.sources.pairing import Partners
from tipe.data.sources.split_lists import splits_for
from tipe.data.sources.tree import Tree, note_left_out
from tipe.errors import DataError
from tipe.support.terminal import note


class Pair(NamedTuple):
    """An image file, and where its mask comes from.

    Attributes:
        image_file: The image's file.
        masks: Its mask files. It is empty with `outlines`.
        part: The name of the image's split.
        layers: The class number that each of the `masks` marks in white. It is empty if one file has all the classes.
        outlines: If the mask is to be drawn, the image's `Annotated` and the `Annotations` that this is one of.
    """

    image_file: str
    masks: tuple[str, ...]
    part: str | None = "train"
    layers: tuple[int, ...] = ()
    outlines: Any = None


class Pairs(NamedTuple):
    """All the images and masks of a set.

    Attributes:
        root: The folder that they lie under.
        pairs: Each image with its mask.
        names: The value of each class in the masks, by its name. It is empty if the set names no classes.
        sources: The other files that were read, such as annotations or a list of classes.
    """

    root: Path
    pairs: list[Pair]
    names: Names
    sources: list[str]


def pairs_of_files(tree: Tree, images: list[str], masks: list[str], partners: Partners) -> Pairs:
    """Return the `images` that have `partners` among the `masks`, each in its split, and note the other files."""
    if not partners:
        examples = " and ".join(tree.relative(files[0]) for files in (images, masks) if files)
        raise DataError(f"no mask in {tree.root} is named like an image: there are {examples}")
    for first, second, *_ in partners.clashes:
        raise DataError(f"{first} and {second} have the same name, and so the same mask; choose with --images")
    note_unpaired(tree, images, masks, partners)

    class_of = classes_of_layers(tree, partners)
    names = (
        numbered_after_background(sorted(set(class_of.values()), key=natural_sort_key))
        if class_of
        else read_class_names(tree)
    )
    pairs = []
    for (image, files), split in zip(partners.items(), splits_for(tree, list(partners), "segmentation"), strict=True):
        files = sorted(files, key=lambda file: names.get(class_of[file], 0)) if class_of else files
        layers = tuple(names.get(class_of[file], 0) for file in files) if class_of else ()
        if len(files) > max(1, len(set(layers))) and not partners.by_folder:
            raise DataError(
                f"{files[0]} and {files[1]} have the same name, but an image needs exactly one mask; "
                "choose with --labels"
            )
        if split:
            pairs.append(Pair(image, tuple(files), split, layers))
    return Pairs(tree.root, pairs, names, [] if class_of else name_files(tree))


def note_unpaired(tree: Tree, images: list[str], masks: list[str], partners: Partners) -> None:
    """Name the files that have no partner. Refuse nnU-Net's further channels, which would be lost."""
    unpaired = [image for image in images if image not in partners]
    for image in unpaired:
        stem, suffix = os.path.splitext(image)
        if stem.endswith("_0001") and f"{stem[:-1]}0{suffix}" in partners and "imagesTr" in tree.steps(image):
            raise DataError(f"{image} is a further channel of its case; tipe reads one image file for each")
    splits_with_masks = set(map(tree.split_of, partners))
    for split in sorted(set(filter(None, map(tree.split_of, unpaired))) - splits_with_masks):
        note(f"the {split} split of {tree.root} has no masks, so it is left out")
    note_left_out(
        "image", "without a mask", [file for file in unpaired if tree.split_of(file) in {None, *splits_with_masks}]
    )
    used = {mask for files in partners.values() for mask in files}
    note_left_out("mask", "without an image", [mask for mask in masks if mask not in used])


def classes_of_layers(tree: Tree, partners: Partners) -> dict[str, str]:
    """Return the class that each mask file marks, or nothing if each file has all of its image's classes.

    Masks in a folder of their image's name are one object each. A folder that the images do not have is a class, if it
    is inside a folder such as masks/, or if there are several; but not if its masks have several classes themselves.
    """
    from tipe.data.labels.masks.beside import have_several_classes  # Pillow takes time to import

    masks = [mask for files in partners.values() for mask in files]
    if partners.by_folder and len(masks) > len(partners):
        return dict.fromkeys(masks, "object")
    image_folders = {name for image in partners for name in tree.steps(image)}
    class_of = {}
    is_inside_masks = False
    for mask in masks:
        steps = tree.steps(mask)
        own = [name for name in steps if name not in image_folders and not split_in(name) and not is_role_name(name)]
        if not own or partners.by_folder:
            return {}
        class_of[mask] = nfc_normalized(own[-1])
        is_inside_masks |= any(LABEL_ROLE.fullmatch(role_of(name)) for name in steps[: steps.index(own[-1])])
    if not is_inside_masks and len(masks) == len(partners):
        return {}
    masks_by_class = defaultdict(list)
    for mask, name in class_of.items():
        masks_by_class[name].append(mask)
    return {} if any(map(have_several_classes, masks_by_class.values())) else class_of
