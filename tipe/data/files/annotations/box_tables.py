"""Reads boxes from CSV, TSV and .xlsx tables that have a row for each box.

The table is read as one of labels is, and then its columns are told by their headings. A row without coordinates stands
for an image without objects.
"""

import contextlib
from collections.abc import Collection, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from tipe.data.files import columns, sheet
from tipe.data.files.annotations.common import (
    CORNERS,
    LARGEST_COORDINATE,
    Annotated,
    Annotations,
    Mark,
    parsing,
    stated_size,
)
from tipe.data.files.columns import MISSING_NUMBERS, bare_heading, normalised
from tipe.data.files.sheet import Sheet
from tipe.data.raw import clean_name
from tipe.data.sources import tables
from tipe.data.sources.tree import Tree
from tipe.errors import DataError
from tipe.support.text import listed

# The usual headings for a box's left, top, width and height.
CORNER_AND_SIZE_HEADINGS = [
    ("x", "y", "w", "h"),
    ("x", "y", "width", "height"),
    ("xmin", "ymin", "w", "h"),
    ("xmin", "ymin", "width", "height"),
    ("left", "top", "w", "h"),
    ("left", "top", "width", "height"),
    ("bboxx", "bboxy", "bboxwidth", "bboxheight"),
]
BOX_HEADINGS = CORNERS + CORNER_AND_SIZE_HEADINGS
IMAGE_SIZE_HEADINGS = [("imagewidth", "imageheight"), ("width", "height")]
FILE_HEADINGS = ("filename", "file", "image", "imagename", "imageid", "imagepath", "filepath", "path")
CLASS_HEADINGS = ("class", "label", "classname", "labelname", "category", "name", "classid", "labels", "classes")
PREDICTION_HEADINGS = ["file", "index", "label", "score"]  # how the header that `tipe predict --csv` writes starts
HEADER_SEARCH_ROWS = 20  # titles may come before the header
LARGEST_FRACTION = 1.01  # if no coordinate is larger, they are fractions of the image's sides


def box_table(tree: Tree) -> Annotations | None:
    """Return the annotations in a folder's tables of boxes, or None if it has no such tables."""
    items = []
    files = []
    for file in tree.label_files(".csv", ".tsv", ".xlsx"):
        headings = [] if Path(file).name.startswith("~$") else headings_of_boxes(file)  # the first is Excel's lock
        if headings:
            items += items_in(file, headings, tree)
            files.append(file)
    if not items:
        return None
    is_relative = all(max(mark.box) <= LARGEST_FRACTION for item in items for mark in item.marks)
    return Annotations("a table of boxes", items, files, is_relative=is_relative, manifests=tuple(files))


def first_among(choices: Sequence[tuple[str, ...]], headings: Collection[str]) -> tuple[str, ...]:
    """Return the first of the `choices` all of whose names are among the `headings`, or an empty tuple."""
    return next((names for names in choices if set(names) <= set(headings)), ())


def headings_of_boxes(file: str) -> list[str]:
    """Return the bare headings of a table that has a box's four near its top, and otherwise an empty list."""
    # The reader of tables of labels reports what is wrong with any other file.
    with contextlib.suppress(DataError), sheet.open_rows(Path(file)) as (rows, _):
        for _, cells in islice(rows, HEADER_SEARCH_ROWS):
            headings = list(map(bare_heading, cells))
            if first_among(BOX_HEADINGS, headings):
                return headings
    return []


def items_in(file: str, headings: list[str], tree: Tree) -> list[Annotated]:
    """Return the annotations of each image that a table with those bare `headings` names."""
    if headings[:4] == PREDICTION_HEADINGS:
        raise sheet.predictions_error(file)
    file_column = next((headings.index(name) for name in FILE_HEADINGS if name in headings), None)
    table = tables.read(Path(file), tree, file_column)
    if not table:
        raise DataError(
            f"{file} has boxes, but no column of it names the images in {tree.root}, such as {tree.files[:1]}"
        )
    split_heading, row_splits = columns.find_split_column(table.sheet, ())
    images = tables.find_images([table], row_splits or [table.split] * len(table.image_names), tree)
    rows = np.flatnonzero([image is not None for image in images])
    columns.check_splits(table.sheet, split_heading, row_splits, rows)

    by_bare_heading = {bare_heading(heading): heading for heading in table.sheet.columns}
    box_names = first_among(BOX_HEADINGS, by_bare_heading)
    if not box_names:
        raise DataError(f"{file} has the headings of a box, but not in the row above its images")
    size_names = first_among(IMAGE_SIZE_HEADINGS, by_bare_heading.keys() - box_names)
    other_headings = [by_bare_heading[name] for name in by_bare_heading if name not in (*box_names, *size_names)]
    part = table.sheet.subset(rows)
    boxes = numbers_under(part, [by_bare_heading[name] for name in box_names])
    sizes = np.nan_to_num(numbers_under(part, [by_bare_heading[name] for name in size_names]))
    if box_names in CORNER_AND_SIZE_HEADINGS:
        boxes[:, 2:] += boxes[:, :2]
    classes = classes_in(part, [heading for heading in other_headings if heading != split_heading])

    missing = dict.fromkeys(name for name, image in zip(table.image_names, images, strict=True) if not image)
    items = [Annotated(f"{name.strip() or '(no name)'} in {file}", None, []) for name in missing]
    item_by_image: dict[str | None, Annotated] = {}
    for index, row in enumerate(rows):
        split = row_splits[row] if row_splits else table.split
        if images[row] not in item_by_image:
            with parsing(f"{file}, line {part.lines[index]},", "as a box"):
                size = stated_size(*sizes[index].tolist()) if size_names else None
            item_by_image[images[row]] = Annotated(f"{table.image_names[row]} in {file}", images[row], [], size, split)
        item = item_by_image[images[row]]
        if item.part != split:
            raise part.error(index, f"{images[row]} is for {split} here, but for {item.part} on an earlier line")
        if not np.isnan(boxes[index, 0]):
            if not classes[index] or classes[index] in sheet.ERROR_VALUES:
                raise part.error(index, "the box has no class")
            mark = Mark(classes[index], tuple(boxes[index].tolist()))
            item.marks.append(mark)
    # A repeated row counts once, as in a table of labels.
    return [*items, *(item._replace(marks=list(dict.fromkeys(item.marks))) for item in item_by_image.values())]


def numbers_under(table: Sheet, headings: list[str]) -> np.ndarray:
    """Return those columns as rows of numbers. A row must have all of them, or none, and is then NaN."""
    values = np.array([table.numbers(heading) for heading in headings]).T.reshape(len(table.lines), len(headings))
    is_valid = np.abs(values) <= LARGEST_COORDINATE
    for row, column in np.argwhere(~is_valid).tolist():
        cell = table.columns[headings[column]][row]
        if is_valid[row].any() or normalised(cell) not in MISSING_NUMBERS or cell.strip() in sheet.ERROR_VALUES:
            raise table.error(
                row, f"{headings[column]} is {cell!r:.40}, not a number of at most {LARGEST_COORDINATE:,}"
            )
    return values


def classes_in(table: Sheet, headings: list[str]) -> list[str]:
    """Return each row's class, from the one of those columns that is named for it. Without any, it is "object"."""
    by_bare_heading = {bare_heading(heading): heading for heading in headings}
    heading = next((by_bare_heading[name] for name in CLASS_HEADINGS if name in by_bare_heading), None)
    if heading:
        return list(map(clean_name, table.columns[heading]))
    with_words = [heading for heading in headings if columns.has_words(table.columns[heading])]
    if with_words:
        raise DataError(
            f"{table.path} has no column `class`. Give that heading to the column of classes, or add one; "
            f"the classes may be in {listed(with_words)}"
        )
    return ["object"] * len(table.lines)
