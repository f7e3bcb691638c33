"""Reads the text files, such as train.txt, in which a set lists the images of each split."""

import itertools
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from tipe.data.raw import SPLIT_NAMES
from tipe.data.sources.finder import Finder
from tipe.data.sources.folder_names import role_of, split_in
from tipe.data.sources.tree import Tree, note_left_out, text_of

LIST_ROLES = ("", "list", "images", "files", "ids", "set", "split")  # the rest of a list's name, as in test_list.txt
LIST_FOLDERS = ("imagesets", "meta", "splits", "lists", "annotations")  # besides the root


def split_of_list(file: str) -> str | None:
    """Return the split whose images a file lists by its name, as train.txt, test_list.txt and TestImages.txt do."""
    stem, suffix = os.path.splitext(os.path.basename(file).lower())
    is_fold = any(map(str.isdigit, stem)) and stem not in SPLIT_NAMES  # train1.txt is one of several
    return split_in(stem) if suffix == ".txt" and not is_fold and role_of(stem) in LIST_ROLES else None


def list_files(tree: Tree, task_folder: str = "") -> dict[str, str]:
    """Return the split of each file that lists one's images. `task_folder` is the task's folder in VOC's ImageSets.

    A folder may hold several sets, such as VOC2007 and VOC2012, each with its own lists.
    """
    list_folders = (task_folder, *LIST_FOLDERS)
    files = {}
    for file in sorted(tree.others, key=len, reverse=True):  # the shortest path comes last, and wins
        folders = [name.lower() for name in tree.steps(file)]
        if folders and folders[-1] not in list_folders:
            continue
        if split := split_of_list(file):
            owner = tuple(itertools.takewhile(lambda name: name not in list_folders, folders))
            files[owner, split] = file
    return {file: split for (_, split), file in files.items()}


def splits_for(tree: Tree, images: Sequence[str], task_folder: str = "") -> list[str | None]:
    """Return the name of each image's split: that of the list which it is in, or else that of its folders, or "train".

    If there is a list for training, an image that is in no list gets None, with a note.
    """
    files = list_files(tree, task_folder)
    finder = Finder(tree.root, list(images))
    images_by_split: dict[str, list[str]] = defaultdict(list)
    for file, split in files.items():
        images_by_split[split] += images_listed_in(file, finder)
    split_by_image = resolved(images_by_split)
    if "train" not in split_by_image.values():
        return [split_by_image.get(image) or tree.split_of(image) or "train" for image in images]
    unlisted = [image for image in images if image not in split_by_image]
    train_list = next(file for file, split in files.items() if split == "train")
    note_left_out("image", f"in none of the lists beside {train_list}", unlisted)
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
