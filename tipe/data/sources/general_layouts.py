"""Recognises the folder layouts that belong to no single task: class folders, tables of labels, and files of pixels.

Each recogniser takes the `Tree` of a folder's files, and returns a `LayoutMatch`, or None if its layout does not fit.
"""

import os
import re
import statistics
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np

from tipe.data.files import pixel_table
from tipe.data.files.columns import find_split_column, normalised
from tipe.data.files.sheet import Sheet, as_cell
from tipe.data.files.stored import read_file
from tipe.data.options import ReadOptions
from tipe.data.raw import Listing, split_named
from tipe.data.sources import folders, tables
from tipe.data.sources.contents import Arrays, ImageListings
from tipe.data.sources.folder_names import is_role_name, role_of, split_in
from tipe.data.sources.listing import is_image
from tipe.data.sources.pairing import paired
from tipe.data.sources.selection import option_for
from tipe.data.sources.split_lists import list_files, splits_for
from tipe.data.sources.tree import LayoutMatch, Tree, text_of
from tipe.errors import DataError
from tipe.support.system import shell_line
from tipe.support.terminal import note
from tipe.support.text import counted, listed

TABLE_SUFFIXES = (".csv", ".csv.gz", ".tsv", ".jsonl", ".xlsx")
TABLE_OF_LABELS = "a table of labels"
CLASS_FOLDERS = "class folders"
LABEL_SUFFIXES = (".txt", ".json", ".xml", ".csv", ".npy", ".npz", ".mat", ".pts", ".geojson", ".roi", ".zip", ".yaml")
# Beside a table, a folder whose name contains one of these is not taken for a class.
GENERIC_FOLDER = re.compile(r"image|img|picture|photo|jpe?g|png|data|file|mask|annot|label|^runs$", re.IGNORECASE)
FILLER_ROLES = ("", "set", "data", "dataset", "split", "files")  # as in train_set
FEWEST_CLASSES_TO_DOUBT = 4  # that have one image each


def class_folders(tree: Tree, options: ReadOptions, has_rivals: bool = False) -> LayoutMatch | None:
    """Return the match for a folder that has a sub-folder of images for each class, or None if it has not.

    Unless the user said so, there is no match if two of the sub-folders, or the only one, have names such as images,
    masks or train2017. Nor is there if the folder `has_rivals`, other layouts that fit, and the classes are unlikely.
    """
    if tree.chosen_labels:
        return None
    found = folders.ClassFolders.of(tree)
    is_wanted = bool(options.task or tree.chosen_labels is not None)
    # Classes such as test1 and test2 would be one split, so they count once.
    structural_count = len({(split_in(name), role_of(name)) for name in found.classes if is_structural_name(name)})
    if not found.classes or (structural_count >= min(2, len(found.classes)) and not is_wanted):
        return None
    if has_rivals and not options.is_for_trained_model and doubt_of_sizes(found):
        return None

    def read() -> ImageListings:
        """Return the files and labels of each split."""
        if not (is_wanted or options.is_for_trained_model):
            refuse_unlikely_classes(found, tree, options)
        listings = divided_inside_classes(found)
        return ImageListings(tree.root, divided_by_lists(listings, tree))

    evidence = f"{counted(len(found.classes), 'folder')} of images"
    used = [*found.class_of, *list_files(tree)]
    return LayoutMatch(CLASS_FOLDERS, evidence, None, used, read, "--labels folders", len(found.class_of))


def is_structural_name(folder_name: str) -> bool:
    """Return whether a folder's name says only what its files are for, as train2017 does and bullet_train does not."""
    if is_role_name(folder_name) or folder_name.lower().startswith("segmentation"):
        return True
    return bool(split_in(folder_name) and role_of(folder_name) in FILLER_ROLES)


def doubt_of_sizes(found: folders.ClassFolders) -> str | None:
    """Return a phrase if class folders would give one class, or one for each image."""
    sizes = Counter(found.class_of.values())
    if len(sizes) == 1:
        return f"its folders would give only the class {found.classes[0]!r}"
    if len(sizes) >= FEWEST_CLASSES_TO_DOUBT and statistics.median(sizes.values()) == 1:
        return f"its folders would give {len(sizes):,} classes for {sizes.total():,} images"
    return None


def refuse_unlikely_classes(found: folders.ClassFolders, tree: Tree, options: ReadOptions) -> None:
    """Raise a DataError if class folders would leave label files unused, or if the classes are in doubt.

    They are if there is one, or one for each image, or if the folders inside them could as well be the classes.
    """
    images = list(found.class_of)
    refuse_other_labels_in_lists(found, tree)
    label_files = tree.label_files(*LABEL_SUFFIXES)
    partners: dict[str, list[str]] = paired(tree, images, label_files) if 2 * len(label_files) > len(images) else {}
    problem = None if options.model and len(found.classes) == 1 else doubt_of_sizes(found)  # a model may be tested so
    if shared := found.shared_inner_folders():
        problem = f"each of {listed(found.classes)} is divided into the same folders ({listed(shared)})"
    if 2 * len(partners) > len(images):
        example = next(iter(partners.values()))[0]
        problem = f"{len(partners):,} of its images have a label file, such as {example}, in no format that tipe reads"
    if not problem:
        return
    raise DataError(
        f"{tree.root} is not read as class folders, since {problem}. It has {tree.description()}. "
        "Name the images and their labels with --images and --labels; or, if the folders are the classes, give "
        "--labels folders"
    )


def refuse_other_labels_in_lists(found: folders.ClassFolders, tree: Tree) -> None:
    """Raise a DataError if lists have lines such as "site1/7.jpg 3", whose labels vary within a class folder."""
    class_of = found.class_of
    for file in list_files(tree):
        rows = [line.split() for line in text_of(file).splitlines()]
        rows = [row for row in rows if len(row) == 2 and is_image(row[0])]
        label_by_class: dict[str, str] = {}
        for image, (_, label) in zip(tree.images_for(file, [row[0] for row in rows]), rows, strict=True):
            if image in class_of and label_by_class.setdefault(class_of[image], label) != label:
                raise DataError(
                    f"{file} gives other labels than the folders do. Say which:\n"
                    f"  {option_for('--labels', tree, list(list_files(tree)))}\n  --labels folders"
                )


def divided_inside_classes(found: folders.ClassFolders) -> dict[str, Listing]:
    """Return the listings of class folders, in the splits of folders such as cat/train and cat/test if it has those."""
    listings = found.listings()
    if list(listings) != ["train"]:
        return listings
    whole = listings["train"]
    split_by_folder = {}
    for folder, file in {os.path.dirname(file): file for file in whole.files}.items():
        names = [name for name in found.inner_folders(file) if role_of(name) in FILLER_ROLES]
        split_by_folder[folder] = next(filter(None, map(split_in, names)), "train")
    splits = np.array([split_by_folder[os.path.dirname(file)] for file in whole.files], object)
    if len(set(splits)) < 2:
        return listings
    return {name: whole.subset(np.flatnonzero(splits == name)) for name in sorted(set(splits))}


def divided_by_lists(listings: dict[str, Listing], tree: Tree) -> dict[str, Listing]:
    """Return a set that has no splits yet in those of its lists, such as train.txt, if it has any."""
    if list(listings) != ["train"] or not list_files(tree):
        return listings
    splits = np.array(splits_for(tree, listings["train"].files), object)
    return {name: listings["train"].subset(np.flatnonzero(splits == name)) for name in sorted(set(splits) - {None})}


def label_tables(tree: Tree, options: ReadOptions, taken: Collection[str] = ()) -> LayoutMatch | None:
    """Return the match for a folder whose tables name its images, or None if it has no such tables.

    Files that are `taken` by another layout are no candidates.

    Raises:
        DataError: If several tables name the images but are not one for each split, or if tables are the only
            possible labels and none names the images.
    """
    paths = [path for path in candidate_tables(tree) if path not in taken and not pixel_table.holds_pixels(Path(path))]
    if not paths or not tree.files:
        return None
    usable = {path: table for path in paths if (table := tables.read(Path(path), tree))}
    if taken:
        usable = {path: table for path, table in usable.items() if not names_masks(table, tree, taken)}
    if not usable:
        if tree.chosen_labels or not has_class_folders(tree):
            raise DataError(f"no column of {paths[0]} names the images in {tree.root}, such as {tree.files[:1]}")
        return None

    # A table's `split` is the one that it is named for. Beside a train.csv, tables that name no split are ignored.
    if not tree.chosen_labels and any(table.split == "train" for table in usable.values()):
        usable = {path: table for path, table in usable.items() if table.split}
    splits = {table.split for table in usable.values() if table.split}
    if not tree.chosen_labels and len(usable) > 1 and len(splits) < len(usable):
        choices = "\n".join(f"  {option_for('--labels', tree, [path])}" for path in usable)
        raise DataError(f"{tree.root} holds several tables that name its images. Say which:\n{choices}")
    has_training_images = any(tree.split_of(file) == "train" for file in tree.files)
    is_held_out = all(table.split in ("validation", "test") for table in usable.values())
    if is_held_out and has_training_images and not (tree.is_chosen or options.model or has_class_folders(tree)):
        every_table = shell_line(["--labels", f"*{os.path.splitext(min(usable))[1]}"])
        raise DataError(
            f"{min(usable)} labels only held-out images, and not those for training. Name the tables of both, as "
            f"{every_table} does; or split these alone, with {option_for('--labels', tree, list(usable))}"
        )
    return match_for_tables(list(usable.values()), list(usable), tree, options)


def names_masks(table: tables.Table, tree: Tree, taken: Collection[str]) -> bool:
    """Return whether a table has a second column of image files that another layout has `taken`, as an index has."""
    for cells in table.sheet.columns.values():
        name = next(filter(is_image, cells), None)
        if name and name not in table.image_names and any(file in taken for file in tree.find(name, table.sheet.path)):
            return True
    return False


def tagged_images(tree: Tree, options: ReadOptions) -> LayoutMatch | None:
    """Return the match for an annotation tool's export that gives classes to whole images and marks no object."""
    if not tree.others:
        return None
    from tipe.data.files import annotations  # Pillow takes time to import

    for export in tree.once(annotations.exports_in):
        if any(item.tags for item in export.items) and (options.cells or not export.marks):
            items = annotations.placed(export, tree, "")
            cells = {"label": [as_cell(item.tags if len(item.tags) > 1 else "".join(item.tags)) for item in items]}
            cells["split"] = [str(item.part) for item in items]
            sheet = Sheet(Path(export.files[0]), ",", [item.source for item in items], cells)
            table = tables.Table(sheet, [os.path.abspath(str(item.image_file)) for item in items], None)
            return match_for_tables([table], export.files, tree, options)
    return None


def candidate_tables(tree: Tree) -> list[str]:
    """Return the tables that the user named; or else those in the folder and one level below it.

    Kaggle's sample submissions and Excel's locks are none.
    """
    if tree.chosen_labels:
        return tree.label_files(*TABLE_SUFFIXES) or [
            file for file in tree.label_files(".txt") if len(tree.chosen_labels) <= 3
        ]
    files = [file for file in tree.label_files(*TABLE_SUFFIXES) if len(tree.steps(file)) < 2]
    return [file for file in files if not re.search(r"submission|^~\$", os.path.basename(file).lower())]


def match_for_tables(chosen: list[tables.Table], files: list[str], tree: Tree, options: ReadOptions) -> LayoutMatch:
    """Return the match that takes the labels of a folder's images from some tables, which were read from `files`."""

    def read() -> ImageListings:
        """Return the files and labels of each split."""
        return ImageListings(tree.root, divided_by_lists(tables.listings(chosen, tree, options), tree))

    count = sum(len(set(table.image_names)) for table in chosen)
    evidence = listed([tree.relative(file) for file in files])
    option = option_for("--labels", tree, files)
    return LayoutMatch(TABLE_OF_LABELS, evidence, None, files, read, option, count, has_manifest=True)


def has_class_folders(tree: Tree) -> bool:
    """Return whether there are two or more folders of images that are named like classes."""
    names = folders.ClassFolders.of(tree).classes
    return sum(not GENERIC_FOLDER.search(name) and not split_named(name) for name in names) > 1


def table_or_folders(table: LayoutMatch, tree: Tree, options: ReadOptions) -> list[LayoutMatch]:
    """Return the readings of a folder that has a table of labels, and perhaps class folders too.

    The folders are read if the table is about few of the images, or only repeats their folders' names. If a column was
    asked for, the table is read. Otherwise both are returned.
    """
    by_folders = class_folders(tree, options)
    asks_for_column = options.target or options.group or options.remembered
    if asks_for_column or not by_folders or not has_class_folders(tree):
        return [table]
    is_small = 2 * table.image_count < by_folders.image_count
    if is_small or all(repeats_folders(file, tree) for file in table.used):
        table_splits = {split_in(os.path.basename(file)) for file in table.used} - {None}
        if len(table_splits) > 1 and len(folders.ClassFolders.of(tree).split_folders) == 1:
            return [table]  # only the tables say which images are held out
        note(f"the folders are taken as the classes; {table.option} takes the labels from that table")
        return [by_folders]
    return [table, by_folders]


def repeats_folders(file: str, tree: Tree) -> bool:
    """Return whether a table has a column with the name of each image's class folder, and none that states splits."""
    table = tables.read(Path(file), tree) if file.lower().endswith(TABLE_SUFFIXES) else None
    if not table or find_split_column(table.sheet, ())[0]:
        return False
    class_of = folders.ClassFolders.of(tree).class_of
    found = (tree.find(name, table.sheet.path, table.split) for name in table.image_names)
    names = [{normalised(class_of.get(image, "")) for image in images} for images in found]
    return any(
        all(not its_names or normalised(cell) in its_names for cell, its_names in zip(cells, names, strict=True))
        for cells in table.sheet.columns.values()
    )


def pixel_files(tree: Tree, options: ReadOptions) -> LayoutMatch | None:
    """Return the match for a folder whose tables or .npz files hold the pixels themselves, or None.

    It must have a single such file, or files that are named for splits, as train.csv and test.csv are. It must have no
    images in sub-folders.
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
    return (
        LayoutMatch("files of pixels", listed([tree.relative(file) for file in used]), None, used, read)
        if used
        else None
    )
