"""Reads the text files, such as train.txt, in which a set lists the images of each split."""

import os
from collections.abc import Iterable, Mapping, Sequence

from tipe.data.raw import SPLIT_NAMES
from tipe.data.sources.finder import Finder
from tipe.data.sources.tree import Tree, note_left_out, text_of

SPLIT_BY_LIST_NAME = {f"{name}.txt": split for name, split in (SPLIT_NAMES | {"trainval": "train"}).items()}
LIST_FOLDERS = ("imagesets", "meta", "splits", "lists", "annotations")  # besides the root


def list_files(tree: Tree, task_folder: str = "") -> dict[str, str]:
    """Return the file that lists each split's images. `task_folder` is the task's folder in VOC's ImageSets."""
    files = {}
    for file in sorted(tree.others, key=len, reverse=True):  # the shortest path comes last, and wins
        split = SPLIT_BY_LIST_NAME.get(os.path.basename(file).lower())
        folders = tree.steps(file)
        if split and (not folders or folders[-1].lower() in (task_folder, *LIST_FOLDERS)):
            files[split] = file
    return files


def splits_for(tree: Tree, images: Sequence[str], task_folder: str = "") -> list[str | None]:
    """Return the name of each image's split: that of the list which it is in, or else that of its folders, or "train".

    If there is a list for training, an image that is in no list gets None, with a note.
    """
    files = list_files(tree, task_folder)
    finder = Finder(tree.root, list(images))
    split_by_image = resolved({split: images_listed_in(file, finder) for split, file in files.items()})
    if "train" not in split_by_image.values():
        return [split_by_image.get(image) or tree.split_of(image) or "train" for image in images]
    unlisted = [image for image in images if image not in split_by_image]
    note_left_out("image", f"in none of the lists beside {files['train']}", unlisted)
    return [split_by_image.get(image) for image in images]


def resolved(images_by_split: Mapping[str, Iterable[str]]) -> dict[str, str]:
    """Return each image's split, where some may be in several.

    An image that is held out is never trained on. But a split that has all the training images, as in a sample set that
    tests on what it trains on, holds nothing out.
    """
    train = dict.fromkeys(images_by_split.get("train", ()), "train")
    split_by_image = dict(train)
    for split in ("validation", "test"):
        held_out = dict.fromkeys(images_by_split.get(split, ()), split)
        has_all = train.keys() <= held_out.keys()
        split_by_image |= {image: split for image in held_out if not (has_all and image in train)}
    return split_by_image


def images_listed_in(list_file: str, finder: Finder) -> list[str]:
    """Return the existing images that a text file names, each by a whole line or by a line's first word."""
    lines = [line.strip() for line in text_of(list_file).splitlines() if line.strip()]
    images = finder.images_for(list_file, lines)
    first_words = [line.split()[0] for line, image in zip(lines, images, strict=True) if not image and " " in line]
    return list(filter(None, [*images, *finder.images_for(list_file, first_words)]))
