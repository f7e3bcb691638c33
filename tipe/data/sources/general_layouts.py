"""Recognises the folder layouts that belong to no single task: class folders, tables of labels, and files of pixels.

Each recogniser takes the `Tree` of a folder's files, and returns a `LayoutMatch`, or None if its layout does not fit.
"""

import os
import re
from dataclasses import replace
from pathlib import Path

from tipe.data.files import pixel_table
from tipe.data.files.stored import read_file
from tipe.data.options import ReadOptions
from tipe.data.raw import SPLIT_NAMES, Listing, split_named
from tipe.data.sources import folders, tables
from tipe.data.sources.contents import Arrays, ImageListings
from tipe.data.sources.listing import entries, has_images, sub_folders
from tipe.data.sources.tree import IMAGE_FOLDER, MASK_FOLDER, LayoutMatch, Tree, note_left_out
from tipe.errors import DataError
from tipe.support.terminal import note
from tipe.support.text import counted, listed

TABLE_SUFFIXES = (".csv", ".csv.gz", ".tsv", ".jsonl", ".xlsx")
TABLE_LAYOUT_NAME = "a table of labels"
# Beside a table, a folder whose name contains one of these is not taken for a class.
GENERIC_FOLDER = re.compile(r"image|img|picture|photo|jpe?g|png|data|file|mask|annot|label|^runs$", re.IGNORECASE)
# Words that may stand beside a split's name in the name of its folder, as in train_set.
FILLER_WORDS = ("set", "data", "dataset", "split", "files", "masks", "labels")


def class_folders(tree: Tree, options: ReadOptions) -> LayoutMatch | None:
    """Return the match for a folder that has a sub-folder of images for each class, or None if it has not.

    Unless the user gave a task, there is no match if two of the sub-folders, or the only one, have names such as
    images, masks or train2017. `tree` lists the folder's files. A match says which of them the layout uses, and has a
    function that reads them.
    """
    class_names = set()
    for split_folder in folders.split_folders(tree.root).values():
        class_names |= {folder.name for folder in sub_folders(split_folder) if has_images(folder)}
    if not class_names:
        return None
    structural_count = sum(map(is_structural_name, class_names))
    if structural_count >= min(2, len(class_names)) and not options.task:
        return None

    def read() -> ImageListings:
        """Return the files and labels of each split, without any masks among the images."""
        listings = folders.listings(tree.root)
        return ImageListings(tree.root, {name: without_masks(listing, tree) for name, listing in listings.items()})

    # `tree.steps` gives the names of the folders that a file lies in, so these are the images under a class's folder.
    # The match's task is None, since class folders fit several tasks.
    used = [file for file in tree.files if class_names.intersection(tree.steps(file))]
    return LayoutMatch("class folders", f"{counted(len(class_names), 'folder')} of images", None, used, read)


def is_structural_name(folder_name: str) -> bool:
    """Return whether a folder's name says only what its files are for, and so names no class.

    That is true of images, masks, train2017 and test_images, but not of bullet_train.
    """
    name = folder_name.lower()
    if IMAGE_FOLDER.fullmatch(name) or MASK_FOLDER.fullmatch(name):
        return True
    words = re.findall("[a-z]+", name)
    other_words = [word for word in words if word not in SPLIT_NAMES]
    names_a_split = len(other_words) < len(words)
    return names_a_split and all(word in FILLER_WORDS or IMAGE_FOLDER.fullmatch(word) for word in other_words)


def without_masks(listing: Listing, tree: Tree) -> Listing:
    """Return a split's listing without the masks that lie beside their images, and print a note if there are any.

    A listing is a split's image files and their labels. A mask such as 7_mask.png beside 7.png would otherwise be taken
    for another image of its class. `tree` lists all the files of the data set.
    """
    from tipe.data.labels.masks.beside import masks_beside  # Pillow takes time to import

    masks = set(tree.once(masks_beside).values())  # `once` caches the search, which gives each image's mask
    rows = [row for row, file in enumerate(listing.files) if file not in masks]
    if len(rows) == len(listing.files):
        return listing
    note_left_out("mask", "beside their images", [file for file in listing.files if file in masks])
    assert listing.labels is not None  # only a split without files has no labels
    return listing._replace(files=[listing.files[row] for row in rows], labels=listing.labels[rows])


def label_tables(tree: Tree, options: ReadOptions) -> LayoutMatch | None:
    """Return the match for a folder whose tables name its images, or None if it has no such tables.

    Class folders take precedence over tables, unless the user or the model asks for a column: `options.target` and
    `options.group` are the user's, and `options.remembered` those that the model was trained with. `tree` lists the
    folder's files. A match says which of them the layout uses, and has a function that reads them.

    Raises:
        DataError: If several tables name the images but are not one for each split, or if tables are the only
            possible labels and none names the images.
    """
    folder = tree.root
    paths = candidate_tables(tree)
    if not paths or not tree.files:
        return None
    if has_class_folders(folder) and not (options.target or options.group or options.remembered):
        note(f"the folders are taken as the classes; to take the labels from {paths[0]}, give that as the data")
        return None

    usable = []
    for path in paths:
        if pixel_table.holds_pixels(path):
            continue
        if table := tables.read(path, tree):
            usable.append(table)
    if not usable:
        if not has_class_folders(folder) and not all(map(pixel_table.holds_pixels, paths)):
            raise DataError(f"no column of {paths[0]} names the images in {folder}, such as {tree.files[:1]}")
        return None

    # A table's `split` is the one that it is named for. Beside a train.csv, tables that name no split are ignored.
    if any(table.split == "train" for table in usable):
        usable = [table for table in usable if table.split]
    splits = {table.split for table in usable if table.split}
    if len(usable) > 1 and len(splits) < len(usable):
        choices = ", ".join(str(table.sheet.path) for table in usable)
        raise DataError(f"{folder} holds several tables that name its images; give one of them: {choices}")
    return match_for_tables(usable, tree, options)


def label_tables_if_valid(tree: Tree, options: ReadOptions) -> LayoutMatch | None:
    """Return what `label_tables` does, but None where it would raise a DataError.

    `label_tables` recognises a folder whose labels are in tables, such as CSV files, that name its images. This version
    is for a folder that also has boxes or masks, where a table may be only notes and must not stop the reading.
    """
    try:
        return label_tables(tree, options)
    except DataError:
        return None


def candidate_tables(tree: Tree) -> list[Path]:
    """Return the tables in a folder and one level below it, without Kaggle's sample submissions and Excel's locks."""
    # `tree.steps` lists the sub-folders that a file lies in. Excel's lock files start with "~$".
    paths = [Path(file) for file in tree.label_files(*TABLE_SUFFIXES) if len(tree.steps(file)) < 2]
    return [path for path in paths if "submission" not in path.name.lower() and not path.name.startswith("~$")]


def match_for_tables(chosen_tables: list[tables.Table], tree: Tree, options: ReadOptions) -> LayoutMatch:
    """Return the match that takes the labels of a folder's images from those tables.

    The match holds the layout's name, the evidence for it, its task (None, since a table fits several), the files that
    it uses, and a function that reads them. `tree` lists the folder's files, and `options` are the user's settings.
    """

    def read() -> ImageListings:
        """Return the files and labels of each split."""
        return ImageListings(tree.root, tables.listings(chosen_tables, tree, options))

    # These must equal the strings in `tree`, which come from os.path.join and so keep a "./" that a Path drops.
    paths = [os.path.join(table.sheet.path.parent, table.sheet.path.name) for table in chosen_tables]
    return LayoutMatch(TABLE_LAYOUT_NAME, listed(paths), None, paths, read)


def has_class_folders(folder: Path) -> bool:
    """Return whether a folder, or its train split's, has two or more folders of images that are named like classes."""
    children = entries(folder).folders
    train_folders = [child for child in children if split_named(child.name) == "train" and entries(child).folders]
    if train_folders:
        children = entries(train_folders[0]).folders
    # Names such as images, data or train say nothing of a class.
    candidates = [child for child in children if not GENERIC_FOLDER.search(child.name) and not split_named(child.name)]
    return sum(map(has_images, candidates)) > 1


def pixel_files(tree: Tree, options: ReadOptions) -> LayoutMatch | None:
    """Return the match for a folder whose tables or .npz files hold the pixels themselves, or None.

    It must have a single such file, or files that are named for splits, as train.csv and test.csv are. It must have no
    images in sub-folders. `tree.files` lists the folder's images, and `tree.steps` gives the sub-folders that a file
    lies in. A match says which files the layout uses, and has a function that reads them.
    """
    files = [file for file in tree.label_files(*TABLE_SUFFIXES, ".npz") if not tree.steps(file)]
    if not files or any(map(tree.steps, tree.files)):
        return None
    file_by_split: dict[str, str] = {}
    for file in files:
        split = split_named(os.path.basename(file))
        if not split:
            continue
        if split in file_by_split:
            both = f"{Path(file_by_split[split]).name} and {Path(file).name}"
            raise DataError(f"{tree.root} holds both {both}; name one of them")
        file_by_split[split] = file

    def read() -> Arrays:
        """Return the splits in the only file, or else one split from each file that is named for one."""
        if len(files) == 1:
            return Arrays(read_file(Path(files[0]), options))
        one_split_options = replace(options, has_splits=False)  # the file's name gives the split, and no column
        splits = {}
        for name, file in file_by_split.items():
            splits_in_file = read_file(Path(file), one_split_options)
            splits[name] = next(iter(splits_in_file.values()))
        return Arrays(splits)

    used = files if len(files) == 1 else list(file_by_split.values())
    return LayoutMatch("files of pixels", listed(used), None, used, read) if used else None
