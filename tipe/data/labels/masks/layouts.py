"""Recognises a folder of images with masks, and works out which mask goes with which image.

Each `match_...` function recognises one layout, and returns None if the folder does not have it.
"""

import json
import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tipe.data.dataset import Dataset
from tipe.data.labels.masks.pairs import COLOUR, Names, Pair, Pairs
from tipe.data.options import ReadOptions
from tipe.data.raw import natural_sort_key, nfc_normalized, split_named
from tipe.data.sources.listing import entries, has_images, images_under
from tipe.data.sources.tree import (
    IMAGE_FOLDER_NAMES,
    MASK_FOLDER_NAMES,
    Layout,
    LayoutMatch,
    Tree,
    note_left_out,
    text_of,
)
from tipe.errors import DataError
from tipe.support.terminal import note
from tipe.support.text import counted

ROLE_WORDS = "masks?|labels?|seg|segmentation|gt|anno|annotation|images?|img|sat"
# What may differ between the names of an image and its mask: such a word at either end, a second suffix as in
# 7.jpg.png, or nnU-Net's channel number.
AFFIX = re.compile(
    rf"^({ROLE_WORDS})[-_ .]?(?=\d)|^({ROLE_WORDS})[-_ .]|[-_ .]({ROLE_WORDS})$|\.(png|jpe?g|tiff?)$|_0000$"
)
BACKGROUND = "background"
OUTLINE_FORMATS = ("coco", "labelme", "yolo")  # the names of readers in `tipe.data.files.annotations`

FilesByName = dict[str, list[str]]


class FolderPair(NamedTuple):
    """A folder of `images`, and the folder of their `masks`."""

    images: Path
    masks: Path


def segmentation_match(
    name: str, list_pairs: Callable[[], Pairs], evidence: str, used_files: list[str], options: ReadOptions
) -> LayoutMatch:
    """Return a match for the task `segment`. Only if it is chosen and read does it call `list_pairs`.

    A match is one way to read a folder. `name` and `evidence` tell the user what was recognised and why, and
    `used_files` are the files that it accounts for. `list_pairs` returns each image file with its mask.
    """

    def read() -> Mapping[str, Dataset]:
        """Decode the images and masks, and return a data set for each split."""
        from tipe.data.labels.masks.reading import from_files  # Pillow takes time to import

        return from_files(list_pairs(), options)

    return LayoutMatch(name, evidence, "segment", used_files, read)


def match_mask_folders(tree: Tree, options: ReadOptions) -> LayoutMatch | None:
    """Recognise the folders images/ and masks/, also as Pascal VOC, CVAT, labelme and nnU-Net name them.

    The folder of masks may have a sub-folder for each class.

    `tree` lists the folder's files. Return None if it has no such folders.
    """
    # `tree.only` is set if the user named one label file. No other labels are then looked for.
    if tree.only:
        return None
    folders = folder_pairs_by_split(tree.root)
    if not folders:
        return None
    names, name_files = read_class_names(tree)
    prefixes = tuple(os.path.join(folder, "") for pair in folders.values() for folder in pair)
    images_and_masks = [file for file in tree.files if file.startswith(prefixes)]
    # Pascal VOC lists each split's images under ImageSets/. `others` are the files that are not images, and `steps`
    # are the names of the folders on a file's path.
    split_lists = [file for file in tree.others if "ImageSets" in tree.steps(file)]
    first_pair = next(iter(folders.values()))
    evidence = " and ".join(f"{folder.relative_to(tree.root)}/" for folder in first_pair)
    list_pairs = partial(pairs_in_folders, tree, folders, names, name_files)
    used_files = images_and_masks + name_files + split_lists
    return segmentation_match("folders of masks", list_pairs, evidence, used_files, options)


def pairs_in_folders(tree: Tree, folders: dict[str, FolderPair], names: Names, name_files: list[str]) -> Pairs:
    """Return the images and masks in each split's `folders`.

    The classes have the `names` that were read from `name_files`, unless the masks lie in a sub-folder for each class.
    """
    for split, folder in split_folders(tree.root).items():
        if split not in folders:
            note(f"{folder} has no masks, so it is left out")
    classes = sorted({name for pair in folders.values() for name in class_folder_names(pair)}, key=natural_sort_key)
    pairs = []
    for split, folder_pair in folders.items():
        pairs += [pair._replace(part=split) for pair in pair_by_name(folder_pair, classes)]
    # The folders give no splits, but lists such as train.txt may.
    if len(folders) == 1:
        pairs = with_splits(pairs, tree)
    if classes:
        # Layered means that an image has a separate mask file for each class.
        return Pairs(tree.root, pairs, numbered_after_background(classes), [], is_layered=True)
    return Pairs(tree.root, pairs, names, name_files)


def with_splits(pairs: list[Pair], tree: Tree) -> list[Pair]:
    """Return the pairs, each with its split from a list such as train.txt or from its folder. Drop any with none.

    A pair is an image file with its mask, and `part` names its split. Pascal VOC's lists are in ImageSets/Segmentation.
    """
    splits = tree.splits_for([pair.image_file for pair in pairs], "segmentation")
    return [pair._replace(part=split) for pair, split in zip(pairs, splits, strict=True) if split]


def numbered_after_background(classes: list[str]) -> Names:
    """Return a number for each class, counting from 1, with the background as 0."""
    return {name: number for number, name in enumerate([BACKGROUND, *classes])}


def match_masks_beside(tree: Tree, options: ReadOptions) -> LayoutMatch | None:
    """Recognise masks that lie in the same folder as their images, such as 7_mask.png beside 7.png.

    `tree` lists the folder's files. Return a match, which can read the folder that way, or None without such masks.
    """
    from tipe.data.labels.masks.beside import masks_beside

    # `tree.only` is set if the user named one label file. No other labels are then looked for.
    if tree.only:
        return None
    mask_of = tree.once(masks_beside)  # each image file's mask file; `once` caches `masks_beside(tree)`
    if not mask_of:
        return None
    used_files = [*mask_of, *mask_of.values()]

    def list_pairs() -> Pairs:
        """Return the images with their masks, and note any image that has none."""
        note_left_out("image", "without a mask", sorted(set(tree.files) - set(used_files)))
        pairs = with_splits([Pair(image, (mask,)) for image, mask in mask_of.items()], tree)
        names, name_files = read_class_names(tree)
        return Pairs(tree.root, pairs, names, name_files)

    image, mask = next(iter(mask_of.items()))
    evidence = f"{counted(len(mask_of), 'pair')}, such as {os.path.basename(image)} with {os.path.basename(mask)}"
    match = segmentation_match("masks beside their images", list_pairs, evidence, used_files, options)
    # A table of labels in the same folder is preferred to this match.
    return match._replace(yields_to_table=True)


def match_outlines(format_name: str, tree: Tree, options: ReadOptions) -> LayoutMatch | None:
    """Recognise annotations in the format `format_name`, such as "labelme", with outlines to draw masks from.

    Unless the user gave the task, only labelme files in which every object has an outline match. The other formats
    come with boxes, and so are taken for detection.

    `tree` lists the folder's files. A mark is one annotated object, and its outline is polygons or COCO's run-length
    encoding. Return None if nothing matches.
    """
    from tipe.data.files import annotations

    if not options.task and format_name != "labelme":
        return None
    # `annotations` has a reader named after each format, and `once` caches what that finds in the tree.
    export = tree.once(getattr(annotations, format_name))
    if not export:
        return None
    outline_count = sum(bool(mark.outline) for mark in export.marks)
    if not outline_count or (outline_count < len(export.marks) and not options.task):
        return None

    def list_pairs() -> Pairs:
        """Return the images with the annotations that their masks are to be drawn from."""
        # An item for each annotated image, with its split as `part`. Pascal VOC lists those in ImageSets/Segmentation.
        items = annotations.placed(export, tree, "segmentation")
        classes = [name for name in export.class_names if name.strip("_") != BACKGROUND]
        pairs = [Pair(str(item.image_file), (), item.part, outlines=(item, export.is_relative)) for item in items]
        return Pairs(tree.root, pairs, numbered_after_background(classes), export.files)

    evidence = f"{counted(outline_count, 'outline')} in {counted(len(export.files), 'file')}"
    return segmentation_match(f"{export.format} outlines", list_pairs, evidence, export.used, options)


LAYOUTS: tuple[Layout, ...] = (
    match_mask_folders,
    match_masks_beside,
    *(partial(match_outlines, format_name) for format_name in OUTLINE_FORMATS),
)


def read_class_names(tree: Tree) -> tuple[Names, list[str]]:
    """Return each class's value in the masks, and the file that says so, in a list. Both are empty without one.

    The file is CVAT's labelmap.txt, labelme's class_names.txt or nnU-Net's dataset.json.
    """
    file = tree.named("labelmap.txt", "class_names.txt", "dataset.json")
    if not file:
        return {}, []
    text = text_of(file)
    try:
        names = names_in_json(text) if file.endswith(".json") else names_in_lines(text)
    except (ValueError, TypeError, AttributeError) as error:
        raise DataError(f"{file} does not name the masks' values as its tool does: {error}") from None
    return names, [file]


def names_in_json(text: str) -> Names:
    """Return the classes in nnU-Net's dataset.json, whose "labels" are either {"liver": 1} or {"1": "liver"}."""
    names = {}
    for key, value in json.loads(text).get("labels", {}).items():
        if key.isdecimal() and isinstance(value, str):
            names[value] = int(key)
        else:
            names[key] = int(value)
    return names


def names_in_lines(text: str) -> Names:
    """Return the classes in a text with one to a line: CVAT's "name:red,green,blue", or labelme's names in order.

    Each name maps to its value in the masks: its position, or COLOUR + 0xRRGGBB, where COLOUR marks it as a colour.
    """
    lines = [nfc_normalized(line).strip() for line in text.splitlines() if line.strip() and not line.startswith("#")]
    if not all(":" in line for line in lines):
        classes = [BACKGROUND if line == "_background_" else line for line in lines]
        return {name: number for number, name in enumerate(classes)}
    names = {}
    for line in lines:
        name, colour = line.split(":")[:2]
        rgb = bytes(int(level) for level in colour.split(","))
        names[name] = COLOUR + int.from_bytes(rgb)
    return names


def folder_pair_in(parent: Path) -> FolderPair | None:
    """Return the sub-folders of `parent` that are named for images and for masks, or None unless it has both."""
    children = entries(parent)[0]  # the sub-folders, without the files
    image_folder = first_folder_named(children, IMAGE_FOLDER_NAMES)
    mask_folder = first_folder_named(children, MASK_FOLDER_NAMES)
    return FolderPair(image_folder, mask_folder) if image_folder and mask_folder else None


def first_folder_named(folders: list[Path], patterns: tuple[str, ...]) -> Path | None:
    """Return the folder with images in it whose name matches the earliest of the `patterns`, or None if none does."""
    for pattern in patterns:
        for folder in folders:
            if re.fullmatch(pattern, folder.name.lower()) and has_images(folder):
                return folder
    return None


def split_folders(parent: Path) -> dict[str, Path]:
    """Return the sub-folders of `parent` that are named for a split, such as train/ or val/, by the split's name."""
    folders = {}
    for child in entries(parent)[0]:  # the sub-folders, without the files
        split = split_named(child.name)
        if split:
            folders[split] = child
    return folders


def folder_pairs_by_split(root: Path) -> dict[str, FolderPair]:
    """Return each split's folders of images and of masks. A set without splits has only "train".

    They are images/ and masks/; train/images/ and train/masks/; images/train/ and masks/train/; or nnU-Net's.
    """
    top_pair = folder_pair_in(root)
    if not top_pair:
        pairs = {split: folder_pair_in(folder) for split, folder in split_folders(root).items()}
        return {split: pair for split, pair in pairs.items() if pair}
    nnunet_test = FolderPair(root / "imagesTs", root / "labelsTs")
    if has_images(nnunet_test.images) and has_images(nnunet_test.masks):
        return {"train": top_pair, "test": nnunet_test}
    image_folders = split_folders(top_pair.images)
    mask_folders = split_folders(top_pair.masks)
    if "train" not in image_folders or "train" not in mask_folders:
        return {"train": top_pair}
    return {
        split: FolderPair(folder, mask_folders[split])
        for split, folder in image_folders.items()
        if split in mask_folders
    }


def class_folder_names(folders: FolderPair) -> list[str]:
    """Return the names of the masks' sub-folders if each stands for a class, and otherwise an empty list.

    They are taken for classes unless the images have a sub-folder of the same name. `entries(...)[0]` lists a folder's
    sub-folders.
    """
    image_sub_folders = {child.name for child in entries(folders.images)[0] if has_images(child)}
    mask_sub_folders = {child.name for child in entries(folders.masks)[0] if has_images(child)}
    return [] if image_sub_folders & mask_sub_folders else list(mask_sub_folders)


def files_by_name(folder: Path, strips_affixes: bool) -> FilesByName:
    """Return the image files under a folder, if it exists, by their relative path in lower case and without suffix.

    With `strips_affixes`, the names also lose such words as `_mask`.
    """
    if not folder.is_dir():
        return {}
    files: FilesByName = {}
    for file in images_under(folder):
        path_without_suffix = os.path.splitext(os.path.relpath(file, folder))[0]
        sub_folder, stem = os.path.split(nfc_normalized(path_without_suffix).casefold())
        if strips_affixes:
            stem = AFFIX.sub("", stem)
        files.setdefault(os.path.join(sub_folder, stem), []).append(file)
    return files


def best_naming(image_folder: Path, mask_folders: list[Path]) -> tuple[FilesByName, list[FilesByName]]:
    """Return the images and each folder's masks by name, without affixes such as `_mask` if that pairs more files."""
    namings = []
    match_counts = []
    for strips_affixes in (False, True):
        images = files_by_name(image_folder, strips_affixes)
        masks_by_folder = [files_by_name(folder, strips_affixes) for folder in mask_folders]
        namings.append((images, masks_by_folder))
        match_counts.append(sum(len(images.keys() & masks.keys()) for masks in masks_by_folder))
    return namings[match_counts.index(max(match_counts))]


def pair_by_name(folders: FolderPair, classes: list[str]) -> list[Pair]:
    """Return each image with the mask of the same name, and note the files that have no partner.

    If `classes` are given, each has a sub-folder of masks, and an image gets a file or None for each of them.
    """
    mask_folders = [folders.masks / name for name in classes] or [folders.masks]
    images, masks_by_folder = best_naming(folders.images, mask_folders)
    paired_names = [name for name in images if any(name in masks for masks in masks_by_folder)]
    if not paired_names:
        examples = " and ".join(os.path.basename(images_under(folder, quietly=True)[0]) for folder in folders)
        raise DataError(f"no mask in {folders.masks} is named like an image in {folders.images}: there are {examples}")
    has_second_channel = any(re.fullmatch(r".*_0001", name) for name in images)  # as nnU-Net names it
    if has_second_channel and folders.images.name.lower() == "imagestr":
        raise DataError(f"{folders.images} has a file for each channel; tipe reads one image for each case")
    check_names_are_unique(paired_names, [images, *masks_by_folder])

    unpaired_images = [file for name in images.keys() - paired_names for file in images[name]]
    unpaired_masks = []
    for masks in masks_by_folder:
        for name in masks.keys() - images.keys():
            unpaired_masks += masks[name]
    note_left_out("image", "without a mask", unpaired_images)
    note_left_out("mask", "without an image", unpaired_masks)

    pairs = []
    for name in paired_names:
        mask_files = tuple(masks[name][0] if name in masks else None for masks in masks_by_folder)
        pairs.append(Pair(images[name][0], mask_files))
    return pairs


def check_names_are_unique(names: list[str], files_by_folder: list[FilesByName]) -> None:
    """Raise a DataError if two files in one folder go by one of the `names`, as 7.png and 7.jpg would."""
    for name in names:
        for files in files_by_folder:
            if len(files.get(name, ())) > 1:
                first, second = files[name][:2]
                raise DataError(f"{first} and {second} have the same name, but an image needs exactly one mask")
