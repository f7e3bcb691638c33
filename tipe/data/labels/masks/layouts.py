"""The layouts of pictures with masks. Each finds which mask goes with which picture."""

import json
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tipe.data.labels.masks.pairs import COLOUR, Names, Pair, Pairs
from tipe.data.options import ReadOptions
from tipe.data.raw import composed, natural, split_named
from tipe.data.sources.listing import entries, has_images, images_under
from tipe.data.sources.tree import IMAGE_FOLDER_NAMES, MASK_FOLDER_NAMES, Layout, LayoutMatch, Tree, left_out, text_of
from tipe.errors import DataError
from tipe.support.terminal import note
from tipe.support.text import counted

ROLES = "masks?|labels?|seg|segmentation|gt|anno|annotation|images?|img|sat"
AFFIX = re.compile(rf"^({ROLES})[-_ .]?(?=\d)|^({ROLES})[-_ .]|[-_ .]({ROLES})$|\.(png|jpe?g|tiff?)$|_0000$")
GROUND = "background"

Folders = dict[str, tuple[Path, Path]]  # by part: of pictures, and of masks


def match(name: str, find: Callable[[], Pairs], evidence: str, used: list[str], options: ReadOptions) -> LayoutMatch:
    def read() -> Any:
        from tipe.data.labels.masks.reading import from_files  # Pillow takes time to import

        return from_files(find(), options)

    return LayoutMatch(name, evidence, "segment", used, read)


def mask_folders(tree: Tree, options: ReadOptions) -> LayoutMatch | None:
    """images/ and masks/, also as Pascal VOC, CVAT, labelme and nnU-Net name them; perhaps with class folders."""
    if tree.only or not (folders := folders_in(tree.root)):
        return None
    tops = tuple(os.path.join(folder, "") for both in folders.values() for folder in both)
    lists = [file for file in tree.others if "ImageSets" in tree.steps(file)]
    names, sources = names_in(tree)

    def find() -> Pairs:
        for part, folder in by_split(tree.root).items():
            if part not in folders:
                note(f"{folder} has no masks, so it is left out")
        layers = sorted({layer for both in folders.values() for layer in layers_in(*both)}, key=natural)
        pairs = [pair._replace(part=part) for part, both in folders.items() for pair in paired(*both, layers)]
        if len(folders) == 1:
            parts = tree.splits_for([pair.picture for pair in pairs], "segmentation")
            pairs = [pair._replace(part=part) for pair, part in zip(pairs, parts, strict=True) if part]
        if layers:
            return Pairs(tree.root, pairs, {name: i for i, name in enumerate([GROUND, *layers])}, [], is_layered=True)
        return Pairs(tree.root, pairs, names, sources)

    evidence = " and ".join(f"{folder.relative_to(tree.root)}/" for folder in next(iter(folders.values())))
    return match(
        "folders of masks", find, evidence, [f for f in tree.files if f.startswith(tops)] + sources + lists, options
    )


def masks_beside(tree: Tree, options: ReadOptions) -> LayoutMatch | None:
    from tipe.data.labels.masks import beside as mask_files

    if tree.only or not (found := tree.once(mask_files.masks_beside)):
        return None

    def find() -> Pairs:
        left_out("picture", "without a mask", sorted(set(tree.files) - {*found, *found.values()}))
        parts = tree.splits_for(list(found), "segmentation")
        return Pairs(
            tree.root, [Pair(f, (found[f],), p) for f, p in zip(found, parts, strict=True) if p], *names_in(tree)
        )

    evidence = " with ".join(map(os.path.basename, next(iter(found.items()))))
    return match(
        "masks beside their pictures",
        find,
        f"{counted(len(found), 'pair')}, such as {evidence}",
        [*found, *found.values()],
        options,
    )._replace(yields_to_table=True)


def outlines(format: str, tree: Tree, options: ReadOptions) -> LayoutMatch | None:
    """Unless the task is given, only labelme's polygons: the others come with boxes."""
    from tipe.data.files import annotations

    found = tree.once(getattr(annotations, format)) if options.task or format == "labelme" else None
    if not found or not (count := sum(bool(mark.outline) for mark in found.marks)):
        return None
    if count < len(found.marks) and not options.task:
        return None

    def find() -> Pairs:
        items = annotations.placed(found, tree, "segmentation")
        classes = [name for name in found.class_names if name.strip("_") != GROUND]
        pairs = [Pair(str(item.picture), (), item.part, (item, found.is_relative)) for item in items]
        return Pairs(tree.root, pairs, {name: i for i, name in enumerate([GROUND, *classes])}, found.files)

    return match(
        f"{found.format} outlines",
        find,
        f"{counted(count, 'outline')} in {counted(len(found.files), 'file')}",
        found.used,
        options,
    )


LAYOUTS: tuple[Layout, ...] = (
    mask_folders,
    masks_beside,
    *(partial(outlines, name) for name in ("coco", "labelme", "yolo")),
)


def names_in(tree: Tree) -> tuple[Names, list[str]]:
    """From CVAT's labelmap.txt, labelme's class_names.txt or nnU-Net's dataset.json."""
    if not (file := tree.named("labelmap.txt", "class_names.txt", "dataset.json")):
        return {}, []
    text = text_of(file)
    lines = [composed(line).strip() for line in text.splitlines() if line.strip() and not line.startswith("#")]
    try:
        if file.endswith(".json"):
            labels = json.loads(text).get("labels", {})
            pairs = [
                (value, name) if name.isdecimal() and isinstance(value, str) else (name, value)
                for name, value in labels.items()
            ]
            return {name: int(value) for name, value in pairs}, [file]
        if not all(":" in line for line in lines):
            return {GROUND if name == "_background_" else name: i for i, name in enumerate(lines)}, [file]
        colours = {line.split(":")[0]: bytes(map(int, line.split(":")[1].split(","))) for line in lines}
        return {name: COLOUR + int.from_bytes(colour) for name, colour in colours.items()}, [file]
    except (ValueError, TypeError, AttributeError) as error:
        raise DataError(f"{file} does not name the masks' values as its tool does: {error}") from None


def side_by_side(folder: Path) -> tuple[Path, Path] | None:
    children = entries(folder)[0]
    found = [
        [child for name in names for child in children if re.fullmatch(name, child.name.lower()) and has_images(child)]
        for names in (IMAGE_FOLDER_NAMES, MASK_FOLDER_NAMES)
    ]
    return (found[0][0], found[1][0]) if all(found) else None


def by_split(folder: Path) -> dict[str, Path]:
    return {part: child for child in entries(folder)[0] if (part := split_named(child.name))}


def folders_in(root: Path) -> Folders:
    """As images/ and masks/, train/images/ and train/masks/, or images/train/ and masks/train/."""
    if not (both := side_by_side(root)):
        return {part: both for part, folder in by_split(root).items() if (both := side_by_side(folder))}
    if has_images(root / "imagesTs") and has_images(root / "labelsTs"):
        return {"train": both, "test": (root / "imagesTs", root / "labelsTs")}
    pictures, masks = map(by_split, both)
    if "train" not in pictures.keys() & masks.keys():
        return {"train": both}
    return {part: (folder, masks[part]) for part, folder in pictures.items() if part in masks}


def files_in(folder: Path, is_bare: bool) -> dict[str, list[str]]:
    """By their paths without suffix; if `is_bare`, also without such words as `_mask`."""
    names: dict[str, list[str]] = {}
    for file in images_under(folder):
        inner, stem = os.path.split(composed(os.path.splitext(os.path.relpath(file, folder))[0]).casefold())
        names.setdefault(os.path.join(inner, AFFIX.sub("", stem) if is_bare else stem), []).append(file)
    return names


def layers_in(picture_folder: Path, mask_folder: Path) -> list[str]:
    """The folders of masks that stand for classes, since the pictures have no such folders."""
    names = [
        {child.name for child in entries(folder)[0] if has_images(child)} for folder in (picture_folder, mask_folder)
    ]
    return [] if names[0] & names[1] else list(names[1])


def paired(picture_folder: Path, mask_folder: Path, layers: list[str]) -> list[Pair]:
    folders = [mask_folder / layer for layer in layers] or [mask_folder]
    choices = [
        [files_in(f, is_bare) if f.is_dir() else {} for f in (picture_folder, *folders)] for is_bare in (False, True)
    ]
    pictures, *masks = max(choices, key=lambda found: sum(len(found[0].keys() & other.keys()) for other in found[1:]))
    if not (names := [name for name in pictures if any(name in found for found in masks)]):
        examples = " and ".join(
            os.path.basename(images_under(f, quietly=True)[0]) for f in (picture_folder, mask_folder)
        )
        raise DataError(f"no mask in {mask_folder} is named like a picture in {picture_folder}: there are {examples}")
    if any(re.fullmatch(r".*_0001", name) for name in pictures) and picture_folder.name.lower() == "imagestr":
        raise DataError(f"{picture_folder} has a file for each channel; tipe reads one picture for each case")
    if twins := [side[name] for name in names for side in (pictures, *masks) if len(side.get(name, ())) > 1]:
        raise DataError(f"{twins[0][0]} and {twins[0][1]} have the same name, but a picture needs exactly one mask")
    left_out("picture", "without a mask", [file for name in pictures.keys() - names for file in pictures[name]])
    left_out(
        "mask",
        "without a picture",
        [f for found in masks for name in found.keys() - pictures.keys() for f in found[name]],
    )
    return [
        Pair(pictures[name][0], tuple(found[name][0] if name in found else None for found in masks)) for name in names
    ]
