"""Reads boxes from CSV, TSV and .xlsx tables that have a row for each box.

A row without coordinates stands for an image without objects. Headings are compared in lower case, and with only their
letters and digits.
"""

import contextlib
import re
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from tipe.data.files import sheet
from tipe.data.files.annotations.common import CORNERS, Annotated, Annotations, Mark, class_name, finite_floats, parsing
from tipe.data.files.columns import SPLIT_BY_WORD, normalised
from tipe.data.sources.tree import Tree, split_in
from tipe.errors import DataError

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
CLASS_HEADINGS = ("class", "label", "classname", "labelname", "category", "name")
PREDICTION_HEADINGS = ["file", "index", "label", "score"]  # how the header that `tipe predict --csv` writes starts
HEADER_SEARCH_ROWS = 20  # titles may come before the header
MAX_RELATIVE_COORDINATE = 1.01  # if none is larger, the coordinates are fractions of the image's sides


class BoxColumns(NamedTuple):
    """The headings of a table of boxes.

    Attributes:
        headings: All of them, in order.
        file: The column of image names.
        box: The four columns of coordinates.
        label: The column of class names, if there is one.
        image_size: The columns of the image's width and height. Empty if there are none.
    """

    headings: list[str]
    file: str
    box: tuple[str, ...]
    label: str | None
    image_size: tuple[str, ...]


def box_table(tree: Tree) -> Annotations | None:
    """Return the annotations in a folder's tables of boxes, or None if it has no such tables."""
    items = []
    files = []
    for file in tree.label_files(".csv", ".tsv", ".xlsx"):
        if file_items := read_table(file, tree):
            items += file_items
            files.append(file)
    if not items:
        return None
    # If no coordinate is much above 1, they are fractions of the image's sides, and not pixels.
    is_relative = all(max(mark.box) <= MAX_RELATIVE_COORDINATE for item in items for mark in item.marks)
    return Annotations("a table of boxes", items, files, is_relative=is_relative)


def read_table(file: str, tree: Tree) -> list[Annotated]:
    """Return the annotations of each image that a table names, or an empty list if it is not a table of boxes.

    The table has a row for each box. A row without coordinates stands for an image without objects. `tree` lists the
    files of the data set's folder, among which the images are looked up.
    """
    item_by_name: dict[str, Annotated] = {}
    with contextlib.ExitStack() as stack:
        try:
            rows, delimiter = stack.enter_context(sheet.open_rows(Path(file)))
            columns = find_header(rows)
        except DataError:  # the reader of tables of labels reports what is wrong with the file
            return []
        if columns is None:
            return []
        if columns.headings[:4] == PREDICTION_HEADINGS:  # `tipe predict --csv` wrote it, so it is no ground truth
            raise sheet.predictions_error(file)
        for line, cells in rows:
            row = dict.fromkeys(columns.headings, "")  # for the cells that a short row lacks
            row.update(zip(columns.headings, map(str.strip, cells), strict=False))
            with parsing(f"{file}, line {line},", "as a box"):
                name = row[columns.file]
                if name not in item_by_name:
                    split = split_of_row(row) or split_in(Path(file).stem)
                    size = numbers_in_row(row, columns.image_size, delimiter)
                    image = tree.image_for(file, name or "?")  # an empty name would look for the table's name
                    item_by_name[name] = Annotated(f"{name} in {file}", image, [], size, split)
                if mark := mark_in_row(row, columns, delimiter):
                    item_by_name[name].marks.append(mark)
    return list(item_by_name.values())


def find_header(rows: sheet.Rows) -> BoxColumns | None:
    """Consume rows up to the first that has a box's four headings, and return its columns.

    Return None if no row near the top has them, or if that row has no heading for the image's name.
    """
    for _, cells in islice(rows, HEADER_SEARCH_ROWS):
        headings = [re.sub(r"[\W_]", "", normalised(cell)) for cell in cells]
        box = next((names for names in BOX_HEADINGS if set(names) <= set(headings)), None)
        if box is None:
            continue
        other_headings = set(headings) - set(box)
        image_size = next((names for names in IMAGE_SIZE_HEADINGS if set(names) <= other_headings), ())
        file = next((name for name in FILE_HEADINGS if name in headings), None)
        label = next((name for name in CLASS_HEADINGS if name in headings), None)
        return BoxColumns(headings, file, box, label, image_size) if file else None
    return None


def split_of_row(row: dict[str, str]) -> str | None:
    """Return the split that a row names in its column "split", or else in its column "set"; or None.

    A word that names no split is a ValueError under "split", but gives None under "set".
    """
    if not row.get("split"):
        return SPLIT_BY_WORD.get(normalised(row.get("set", "")))
    split = SPLIT_BY_WORD.get(normalised(row["split"]))
    if split is None:
        raise ValueError(f"its split is {row['split']!r}, and not train, val or test")
    return split


def mark_in_row(row: dict[str, str], columns: BoxColumns, delimiter: str) -> Mark | None:
    """Return the object in a row, or None if its coordinates are blank. Without a column of classes it is "object".

    `row` holds the cells by heading. `columns` says which headings hold the box and the class. The table's `delimiter`
    decides whether a comma may be a decimal mark. The result's box is (left, top, right, bottom).
    """
    box = numbers_in_row(row, columns.box, delimiter)
    if not box:
        return None
    if columns.box in CORNER_AND_SIZE_HEADINGS:
        left, top, width, height = box
        box = (left, top, left + width, top + height)
    return Mark(class_name(row[columns.label]) if columns.label else "object", box)


def numbers_in_row(row: dict[str, str], headings: tuple[str, ...], delimiter: str) -> tuple[float, ...]:
    """Return a row's numbers under those headings, or an empty tuple if all those cells are blank.

    A comma in them is a decimal mark, unless commas are the table's delimiter.
    """
    cells = [row[heading] for heading in headings]
    if not any(cells):
        return ()
    has_decimal_comma = delimiter != "," and any("," in cell for cell in cells)
    decimal_mark = "," if has_decimal_comma else "."
    return finite_floats(sheet.parse_number(cell, decimal_mark) for cell in cells)
