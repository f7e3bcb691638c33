"""Works out the layout of a folder of data, and reads the folder in that layout.

A *task layout* belongs to one task, as a COCO export of boxes does. A *general layout*, such as class folders or a
table, gives labels that may be classes, tags or numbers. Each that fits gives a `LayoutMatch`, and one is chosen.
"""

import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from tipe.data.files import cifar, idx, pixel_table, sheet
from tipe.data.files.stored import UNSUPPORTED_WORKBOOK_SUFFIXES
from tipe.data.labels.kinds import LABELS
from tipe.data.options import ReadOptions
from tipe.data.raw import SPLIT_NAMES
from tipe.data.sources import general_layouts, tables
from tipe.data.sources.contents import Arrays, Contents, ImageListings
from tipe.data.sources.general_layouts import TABLE_LAYOUT_NAME, TABLE_SUFFIXES
from tipe.data.sources.listing import entries, has_images, is_image
from tipe.data.sources.tree import Layout, LayoutMatch, Tree
from tipe.data.splits import RecognisedLayout
from tipe.errors import DataError
from tipe.support.terminal import note
from tipe.support.text import listed

ANNOTATION_SUFFIXES = (".json", ".yaml", ".yml")  # of the annotation files that a user may give as the data
# Folders for label files, which lie beside the folder of the images.
LABEL_FOLDER_NAMES = ("labels", "annotations", "meta", "metadata", "csv", "splits")
TOLERATED_STRAY_IMAGES = 20  # so many may always lie outside the folders that a layout uses
FILE_GROUPS_IN_MESSAGE = 6


def read_folder(folder: Path, options: ReadOptions) -> tuple[Contents, RecognisedLayout]:
    """Return the images and labels in a folder, and the layout that they were read in.

    A layout is a way to arrange images and labels. A task layout belongs to one task, as a COCO export of boxes does.
    A general layout, such as class folders or a table, gives classes, tags or numbers. `options` are the user's
    settings for reading.

    Raises:
        DataError: If no layout fits, or if only the user can choose among those that do.
    """
    if arrays := read_idx_or_cifar(folder):
        return arrays, RecognisedLayout("IDX or CIFAR-10 files", "their names", [], folder)
    if inner := wrapped_folder(folder):
        return read_folder(inner, options)
    tree = Tree(folder)
    matches = task_matches(tree, options)
    # `cells` is set for a task whose labels fit in a table. The others, such as detection, need a task layout.
    needs_task_layout = options.task and not options.cells
    if not needs_task_layout:
        general_match = first_general_match(tree, options, matches)
        if general_match:
            matches.append(general_match)
    if not matches:
        raise no_layout_error(tree, options)
    return read_match(choose_match(matches, tree, options), tree)


def read_label_file(path: Path, options: ReadOptions) -> tuple[Contents, RecognisedLayout] | None:
    """Return the images that a table or an annotation file gives labels to, and their layout, or None if it does not.

    The images are looked for under the file's folder, or one level up if that is a folder such as annotations/.
    A layout is a way to arrange images and labels, such as a COCO export. Formats of boxes and masks are tried first,
    and then a table of classes, tags or numbers. `options` are the user's settings for reading.
    """
    is_table = path.name.lower().endswith(sheet.SUFFIXES)
    if is_table and pixel_table.holds_pixels(path):
        return None
    if not is_table and path.suffix.lower() not in ANNOTATION_SUFFIXES:
        return None
    root = path.parent
    if path.absolute().parent.name.lower() in LABEL_FOLDER_NAMES and not has_images(path.parent):
        path = path.absolute()
        root = path.parent.parent
    tree = Tree(root, only=path)  # lists every file under `root`, but takes labels only from `path`
    matches = task_matches(tree, options)
    if not matches and is_table:
        table = tables.read(path, tree)
        if table:
            matches = [general_layouts.match_for_tables([table], tree, options)]
    return read_match(choose_match(matches, tree, options), tree) if matches else None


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
    label_suffixes = (*TABLE_SUFFIXES, ".json", ".yaml", ".xml")
    has_data_files = any(name.lower().endswith(label_suffixes) or is_image(name) for name in file_names)
    return None if has_data_files and has_images(folder) else inner


def task_layouts(options: ReadOptions) -> list[Layout]:
    """Return the layouts of the task that was asked for, or else of all tasks, unless the labels are in a table.

    A layout here is a function that recognises one way to store a task's labels, such as COCO's boxes. `options.target`
    names a table's columns of labels and `options.cells` says what they hold, so either implies a table.
    """
    if not options.task and (options.target or options.cells):
        return []
    return [layout for task, labels in LABELS.items() if options.task in (None, task) for layout in labels.layouts]


def task_matches(tree: Tree, options: ReadOptions) -> list[LayoutMatch]:
    """Return a match for each task layout, such as a format of boxes or masks, that fits a folder.

    A match that uses only some of the files of another match for the same task is a piece of that one, and is dropped.

    `tree` lists the folder's images (`files`) and its other files (`others`). `options`, the user's settings for
    reading, may name the task. A match says which files the layout uses, and can read them.
    """
    if not tree.files and not tree.others:
        return []
    matches = []
    for layout in task_layouts(options):
        if match := layout(tree, options):
            matches.append(match)
    return [match for match in matches if not any(is_piece_of(match, other) for other in matches)]


def is_piece_of(match: LayoutMatch, other: LayoutMatch) -> bool:
    """Return whether a match is for the same task as the `other`, and uses a proper subset of its files.

    A match is one way to read a folder, such as by a format of boxes. Its `used` lists the files that it accounts for.
    """
    return match.task == other.task and set(match.used) < set(other.used)


def first_general_match(tree: Tree, options: ReadOptions, rivals: list[LayoutMatch]) -> LayoutMatch | None:
    """Return the match of the first general layout that fits a folder: tables of labels, pixel files or class folders.

    A layout is a way to arrange images and labels, and a general one belongs to no single task. Its match can read the
    folder that way. The result is None if none fits.

    Args:
        tree: All the files under the folder.
        options: The user's settings for reading.
        rivals: The matches of formats of boxes or masks. A table in such a folder may hold notes and not labels. So
        tables are tried only if every rival has `yields_to_table`, and an invalid table is then ignored.
    """
    layouts: list[Layout]
    if not rivals:
        layouts = [general_layouts.label_tables, general_layouts.pixel_files, general_layouts.class_folders]
    elif all(rival.yields_to_table for rival in rivals):
        layouts = [general_layouts.label_tables_if_valid, general_layouts.class_folders]
    else:
        layouts = [general_layouts.class_folders]
    for layout in layouts:
        if match := layout(tree, options):
            return match
    return None


def choose_match(matches: list[LayoutMatch], tree: Tree, options: ReadOptions) -> LayoutMatch:
    """Return the match to read a folder by, and print a note about each of the others.

    Each match is one way to read the folder that `tree` lists. A match whose `task` is None, as for class folders or a
    table of labels, is preferred, and the caller must put it last in `matches`. Without one, the first match is taken.

    Raises:
        DataError: If the matches are for different tasks, or the chosen one would leave most of the images unused.
    """
    with_task = [match for match in matches if match.task]
    if len({match.task for match in with_task}) > 1:
        readings = "; and ".join(f"{match.name} ({match.evidence}), for --task {match.task}" for match in with_task)
        raise DataError(f"{tree.root} can be read in several ways: as {readings}. Say which")
    best = matches[-1] if matches[-1].task is None else matches[0]
    for other in matches:
        if other is best:
            continue
        if other.task == best.task:
            advice = "give that file, or move the other away"
        else:
            advice = f"--task {other.task} reads that"
        note(f"{tree.root} is read as {best.name}. It also has {other.name} ({other.evidence}); {advice}")
    # A table says itself which images it means, and a user who names the task accepts unused images.
    if best.name != TABLE_LAYOUT_NAME and not options.task:
        refuse_many_strays(best, tree)
    return best


def refuse_many_strays(match: LayoutMatch, tree: Tree) -> None:
    """Raise a DataError if a match leaves so many stray images that it probably fits only a part of the data.

    A match is one way to read the folder, and `match.used` are the files that it accounts for. A stray is one of the
    folder's images (`tree.files`) in a sub-folder with no used file, unless it lies in a folder that is named for a
    split, such as an unlabelled test/.
    """
    used_folders = {os.path.dirname(file) for file in match.used}
    strays = [file for file in tree.files if os.path.dirname(file) not in used_folders and not tree.split_of(file)]
    if len(strays) > max(len(match.used), TOLERATED_STRAY_IMAGES):
        raise DataError(
            f"{tree.root} looks like {match.name} ({match.evidence}), but that leaves {len(strays):,} images unused, "
            f"such as {strays[0]}. Give the folder of the set itself; or --task, to go on without them"
        )


def read_match(match: LayoutMatch, tree: Tree) -> tuple[Contents, RecognisedLayout]:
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
    unused = [file for file in [*tree.files, *tree.others] if file not in used]
    return contents, RecognisedLayout(match.name, match.evidence, unused, tree.root)


def no_layout_error(tree: Tree, options: ReadOptions) -> DataError:
    """Return the error for a folder that fits no layout, which says what was expected and what the folder has."""
    if options.task and not options.cells:  # a task whose labels do not fit in a table, such as detection
        requirement = LABELS[options.task].requirement
        return DataError(f"to {options.task}, {tree.root} needs {requirement}. It has {describe_files(tree)}")
    if workbooks := tree.label_files(*UNSUPPORTED_WORKBOOK_SUFFIXES):
        return DataError(f"if {workbooks[0]} holds the labels, save it as .xlsx, or its sheet as CSV UTF-8")
    return DataError(
        f"{tree.root} holds no data set: expected a sub-folder of images for each class; images with a table of "
        f"labels, with boxes or with masks; or IDX, CSV or CIFAR-10 files. It has {describe_files(tree)}"
    )


def describe_files(tree: Tree) -> str:
    """Return a summary of a folder's most numerous files, such as "120 of train/images/*.jpg, 1 of ./*.txt"."""
    counts: Counter[str] = Counter()
    for file in [*tree.files, *tree.others]:  # the images, and all the other files
        top_folders = "/".join(tree.steps(file)[:2]) or "."  # the first two folders below the root
        counts[f"{top_folders}/*{Path(file).suffix.lower()}"] += 1
    groups = [f"{count:,} of {pattern}" for pattern, count in counts.most_common()]
    return listed(groups, FILE_GROUPS_IN_MESSAGE) or "no files"
