"""Works out the layout of a folder of data, and reads the folder in that layout.

A *task layout* belongs to one task, as a COCO export of boxes does. A *general layout*, such as class folders or a
table, gives labels that may be classes, tags or numbers. Each that fits gives a `LayoutMatch`, and one is chosen.
"""

import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import Path

from tipe.data.files import cifar, idx, pixel_table, sheet
from tipe.data.files.stored import UNSUPPORTED_WORKBOOK_SUFFIXES
from tipe.data.labels.kinds import LABELS
from tipe.data.options import ReadOptions
from tipe.data.raw import SPLIT_NAMES
from tipe.data.sources import general_layouts
from tipe.data.sources.choosing import choose
from tipe.data.sources.contents import Arrays, Contents, ImageListings
from tipe.data.sources.general_layouts import TABLE_SUFFIXES
from tipe.data.sources.listing import entries, has_images, is_image
from tipe.data.sources.split_lists import split_of_list
from tipe.data.sources.tree import LayoutMatch, Tree
from tipe.data.splits import RecognisedLayout
from tipe.errors import DataError
from tipe.support.terminal import note

ANNOTATION_SUFFIXES = (".json", ".xml", ".yaml", ".yml")  # of the annotation files that a user may give as the data
# Folders for label files, which lie beside the folder of the images.
LABEL_FOLDER_NAMES = ("labels", "annotations", "meta", "metadata", "csv", "splits")
HELD_OUT_NAME = re.compile(r"(?<![a-z])(test(ing|[ab])?|val(id|idation)?)(?![a-z])", re.IGNORECASE)
SCAN_SUFFIXES = (".dcm", ".dicom", ".nii", ".nii.gz", ".nrrd", ".mha", ".czi", ".nd2", ".lif")


def read_folder(folder: Path, options: ReadOptions) -> tuple[Contents, RecognisedLayout]:
    """Return the images and labels in a folder, and the layout that they were read in.

    Raises:
        DataError: If no layout fits, or if only the user can choose among those that do.
    """
    if not (options.images or options.labels):
        if arrays := read_idx_or_cifar(folder):
            return arrays, RecognisedLayout("IDX or CIFAR-10 files", "recognised by their names", [], folder)
        if inner := wrapped_folder(folder):
            return read_folder(inner, options)
    return read_tree(Tree(folder, options.images, options.labels), options)


def read_label_file(path: Path, options: ReadOptions) -> tuple[Contents, RecognisedLayout] | None:
    """Return the images that a table or an annotation file labels, and their layout; or None for any other file.

    The images are looked for under the file's folder, or one level up if that is a folder such as annotations/.
    """
    is_table = path.name.lower().endswith(sheet.SUFFIXES)
    if pixel_table.holds_pixels(path) if is_table else path.suffix.lower() not in ANNOTATION_SUFFIXES:
        return None
    root = path.parent
    if path.absolute().parent.name.lower() in LABEL_FOLDER_NAMES and not has_images(path.parent):
        path = path.absolute()
        root = path.parent.parent
    tree = Tree(root, options.images, options.labels or [os.path.relpath(path, root)])
    return read_tree(tree, options) if tree.files or not is_table else None


def read_tree(tree: Tree, options: ReadOptions) -> tuple[Contents, RecognisedLayout]:
    """Return the images and labels among a folder's files, and the layout that they were read in."""
    matches = task_matches(tree, options)
    # `cells` is set for a task whose labels fit in a table. The others, such as detection, need a task layout.
    if options.cells or not options.task:
        matches += general_matches(tree, options, matches)
    if not matches:
        raise no_layout_error(tree, options)
    return read_match(choose(matches, tree, options), tree, options)


def read_idx_or_cifar(folder: Path) -> Arrays | None:
    """Return the data set in a folder's IDX files or CIFAR-10 batch files, or None if it has neither."""
    files = [folder / name for name in entries(folder).file_names]
    if datasets := idx.datasets_among(files):  # by the prefix of their files' names, which is "" for MNIST's
        if len(datasets) > 1 and "" not in datasets:
            choices = ", ".join(str(folder / prefix) for prefix in datasets)
            raise DataError(f"{folder} holds several data sets; name one of them: {choices}")
        prefix = min(datasets)  # the only one, or else the empty one
        return Arrays(idx.read_dataset(datasets[prefix]))
    batches = [file for file in files if cifar.BATCH_NAME.fullmatch(file.name)]
    return Arrays(cifar.read_files(batches)) if batches else None


def wrapped_folder(folder: Path) -> Path | None:
    """Return the sub-folder that holds the data set, if `folder` is only a wrapper around it, and else None.

    Unpacked archives put their data one level down, and so does torchvision (MNIST/raw).
    """
    children, file_names = entries(folder)
    raw_folders = [child for child in children if child.name == "raw" and not has_images(child)]
    candidates = raw_folders or children
    if len(candidates) != 1:
        return None
    inner = candidates[0]
    if inner.name.lower() in SPLIT_NAMES or any(map(is_image, entries(inner).file_names)):
        return None  # it is the folder of one split, or of one class
    # Labels or images beside the sub-folder are part of a data set of image files, so `folder` is then no wrapper.
    label_suffixes = (*TABLE_SUFFIXES, *ANNOTATION_SUFFIXES, "classes.txt", ".names")
    has_data_files = any(
        name.lower().endswith(label_suffixes) or is_image(name) or split_of_list(name) for name in file_names
    )
    return None if has_data_files and has_images(folder) else inner


def task_matches(tree: Tree, options: ReadOptions) -> list[LayoutMatch]:
    """Return the matches of the layouts for the task that was asked for, or else for any task.

    There are none if the labels must be in a table, since the user has named a column or the model was trained on one.
    """
    if not options.task and (options.target or options.cells):
        return []
    layouts = [layout for task, labels in LABELS.items() if options.task in (None, task) for layout in labels.layouts]
    return [match for layout in layouts for match in layout(tree, options)]


def general_matches(tree: Tree, options: ReadOptions, rivals: list[LayoutMatch]) -> list[LayoutMatch]:
    """Return the matches of the general layouts: a table of labels, files of pixels, or class folders.

    The `rivals` are the matches of boxes or masks. A table beside those may hold only notes, so it is tried only if
    every rival yields to one, and an invalid table is then passed over.
    """
    table = None
    if not rivals:
        table = general_layouts.tagged_images(tree, options) or general_layouts.label_tables(tree, options)
    elif all(rival.yields_to_table or not rival.is_certain for rival in rivals):
        with contextlib.suppress(DataError):
            table = general_layouts.label_tables(tree, options, {file for rival in rivals for file in rival.used})
    if table:
        return general_layouts.table_or_folders(table, tree, options)
    match = None if rivals else general_layouts.pixel_files(tree, options)
    match = match or general_layouts.class_folders(tree, options, has_rivals=bool(rivals))
    return [match] if match else []


def read_match(match: LayoutMatch, tree: Tree, options: ReadOptions) -> tuple[Contents, RecognisedLayout]:
    """Read a folder by a match, and return its contents with a description of the layout and the unused files.

    A match is one way to read the folder that `tree` lists, such as by class folders or as a COCO export.
    """
    result = match.read()
    contents: Contents
    if isinstance(result, Mapping):  # finished data sets by split, as formats of boxes and masks give
        contents = {name: split.with_task(match.task) for name, split in result.items()}
    else:
        contents = result
    used = set(match.used)
    # Listings only name the image files (`tree.files`), which count as unused until they have been decoded.
    if isinstance(contents, ImageListings):
        used.difference_update(tree.files)
    unused = [file for file in [*tree.all_images, *tree.others] if file not in used]
    splits = contents.listings if isinstance(contents, ImageListings) else contents
    if not isinstance(splits, Arrays) and len(splits) == 1 and not options.is_for_trained_model:
        note_unfollowed_splits([*tree.files, *(file for file in tree.others if file not in used)], tree)
    return contents, RecognisedLayout(match.name, match.evidence, unused, tree.root)


def note_unfollowed_splits(files: list[str], tree: Tree) -> None:
    """Print a note if a set that was read without splits has `files` whose names suggest that it has some."""
    files = [file for file in files if not tree.split_of(file)]
    for_training = any("train" in os.path.basename(file).lower() for file in files)
    held_out = [file for file in files if HELD_OUT_NAME.search(os.path.basename(file))]
    if for_training and held_out:
        note(
            f"{held_out[0]} suggests that the set has splits of its own, in a form that tipe does not follow, so its "
            "test images may be trained on. To keep them, list the images in train.txt and test.txt"
        )


def no_layout_error(tree: Tree, options: ReadOptions) -> DataError:
    """Return the error for a folder that fits no layout, which says what was expected and what the folder has."""
    has = f"It has {tree.description()}"
    scans = [file for file in tree.others if file.lower().endswith(SCAN_SUFFIXES)]
    if scans and not tree.files:
        return DataError(
            f"tipe does not read files such as {scans[0]}; convert them to PNG or TIFF, which may have 16 bits"
        )
    if workbooks := tree.label_files(*UNSUPPORTED_WORKBOOK_SUFFIXES):
        return DataError(f"if {workbooks[0]} holds the labels, save it as .xlsx, or its sheet as CSV UTF-8")
    if options.task and not options.cells:  # a task whose labels do not fit in a table, such as detection
        return DataError(f"for --task {options.task}, {tree.root} needs {LABELS[options.task].requirement}. {has}")
    if tree.chosen_labels:
        return DataError(
            f"{tree.chosen_labels[0]} is in no format of labels that tipe reads, or names none of the images. {has}"
        )
    top_folders = {tree.steps(file)[:1] for file in tree.files}
    if len(top_folders) == 1 and len({tree.steps(file)[:2] for file in tree.files}) > 1:
        has += f". If the folders in {''.join(*top_folders)} are the classes, give --labels folders"
    return DataError(
        f"{tree.root} holds no data set: expected a sub-folder of images for each class; images with a table of "
        f"labels, with boxes or with masks; or IDX, CSV or CIFAR-10 files. {has}. "
        "--images and --labels say which are which"
    )
