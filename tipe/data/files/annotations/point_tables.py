"""Reads keypoints from CSV, TSV and .xlsx tables that have a row for each image, and the columns NAME_x and NAME_y."""

import contextlib
import re
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tipe.data.files import columns, sheet
from tipe.data.files.annotations.box_tables import (
    HEADER_SEARCH_ROWS,
    LARGEST_FRACTION,
    headings_of_boxes,
    numbers_under,
)
from tipe.data.files.annotations.common import Annotated, Annotations, Keypoint, Mark
from tipe.data.files.sheet import Sheet
from tipe.data.raw import clean_name
from tipe.data.sources import tables
from tipe.data.sources.tree import Tree
from tipe.errors import DataError

POINT_HEADING = re.compile(r"(?P<name>\S.*?)[_. -](?P<role>x|y|v|visible|visibility)", re.IGNORECASE)


class PointColumns(NamedTuple):
    """A point's `name`, and the headings of its columns. In that of any `visibility`, 0 or false means hidden."""

    name: str
    x: str
    y: str
    visibility: str | None


def point_table(tree: Tree, is_wanted: bool) -> Annotations | None:
    """Return the keypoints in a folder's tables, or None if it has no such tables.

    Unless keypoints are what `is_wanted`, a table with a column such as `label` is left to be read for that.
    """
    items = []
    files = []
    names = []
    notes = []
    for file in tree.label_files(".csv", ".tsv", ".xlsx") if tree.files else ():
        if Path(file).name.startswith("~$") or not has_point_headings(file) or headings_of_boxes(file):
            continue
        table = tables.read(Path(file), tree)
        points = point_columns(list(table.sheet.columns)) if table else []
        if not table or not points:
            continue
        if is_wanted or set(map(columns.bare_heading, table.sheet.columns)).isdisjoint(columns.LABEL_HEADINGS):
            items += items_in(table, points, tree)
            notes += [f"{file} has no partner for the column {heading!r}" for heading in lone_headings(table, points)]
            names += [point.name for point in points]
            files.append(file)
    if not items:
        return None
    is_relative = all(max(mark.box) <= LARGEST_FRACTION for item in items for mark in item.marks)
    return Annotations(
        "a table of keypoints",
        items,
        files,
        is_relative=is_relative,
        manifests=tuple(files),
        notes=tuple(notes),
        declared_points=tuple(names),
    )


def has_point_headings(file: str) -> bool:
    """Return whether a table has the headings of a point near its top."""
    # The reader of tables of labels reports what is wrong with any other file.
    with contextlib.suppress(DataError), sheet.open_rows(Path(file)) as (rows, _):
        return any(point_columns(cells) for _, cells in islice(rows, HEADER_SEARCH_ROWS))
    return False


def point_columns(headings: list[str]) -> list[PointColumns]:
    """Return the columns of each point that has both an x and a y among the `headings`."""
    by_name: dict[str, dict[str, str]] = {}
    for heading in headings:
        if match := POINT_HEADING.fullmatch(heading.strip()):
            by_name.setdefault(clean_name(match["name"]), {})[match["role"][0].lower()] = heading
    return [
        PointColumns(name, roles["x"], roles["y"], roles.get("v"))
        for name, roles in by_name.items()
        if name and {"x", "y"} <= roles.keys()
    ]


def lone_headings(table: tables.Table, points: list[PointColumns]) -> list[str]:
    """Return the headings that look like a point's, but are not read, as NAME_x is not without NAME_y."""
    used = {heading for point in points for heading in point[1:]}
    return [heading for heading in table.sheet.columns if POINT_HEADING.fullmatch(heading) and heading not in used]


def items_in(table: tables.Table, points: list[PointColumns], tree: Tree) -> list[Annotated]:
    """Return the annotations of each image that a table names. Each different row for one image is a subject."""
    split_heading, row_splits = columns.find_split_column(table.sheet, ())
    splits = row_splits or [table.split] * len(table.image_names)
    images = tables.find_images([table], splits, tree)
    rows = np.flatnonzero([image is not None for image in images])
    columns.check_splits(table.sheet, split_heading, row_splits, rows)

    file = table.sheet.path
    missing = dict.fromkeys(name for name, image in zip(table.image_names, images, strict=True) if not image)
    items = [Annotated(f"{name.strip() or '(no name)'} in {file}", None, []) for name in missing]
    item_by_image: dict[str | None, Annotated] = {}
    for row, visible in zip(rows, points_under(table.sheet.subset(rows), points), strict=True):
        new_item = Annotated(f"{table.image_names[row]} in {file}", images[row], [], part=splits[row])
        item = item_by_image.setdefault(images[row], new_item)
        if item.part != splits[row]:
            raise table.sheet.error(int(row), f"{images[row]} is for {splits[row]} here, but for {item.part} before")
        if visible and Mark.of_subject(visible) not in item.marks[:2]:  # two are enough to refuse the image
            item.marks.append(Mark.of_subject(visible))
    return [*items, *item_by_image.values()]


def points_under(table: Sheet, points: list[PointColumns]) -> list[list[Keypoint]]:
    """Return the visible points in each row of a table. A point with blank cells is not visible."""
    visible: list[list[Keypoint]] = [[] for _ in table.lines]
    for point in points:
        for row, (x, y) in enumerate(numbers_under(table, [point.x, point.y]).tolist()):
            is_hidden = point.visibility and columns.parse_flag(table.columns[point.visibility][row]) == 0
            if not (np.isnan(x) or is_hidden):
                visible[row].append(Keypoint(point.name, x, y))
    return visible
