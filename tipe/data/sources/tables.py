"""Lists images that are labelled by a table, which has a row for each image and a column of file names."""

import itertools
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tipe.data.files import columns
from tipe.data.files.sheet import Rows, Sheet, is_number, open_rows, predictions_error
from tipe.data.files.workbook import MOST_CELLS, MOST_COLUMNS
from tipe.data.options import CLASS, TAGS, ReadOptions
from tipe.data.raw import Listing, nfc_normalized
from tipe.data.sources.finder import Finder
from tipe.data.sources.folder_names import split_in
from tipe.data.sources.listing import is_image
from tipe.errors import DataError, LimitError
from tipe.graph.card import Columns
from tipe.support.terminal import note
from tipe.support.text import counted, listed

FILE_HEADING = re.compile(r"(image|img|file|picture|photo)?[ _]?(file)?[ _]?(name|id|path)?s?", re.IGNORECASE)
ROW_NUMBER_HEADINGS = ("", "index", "unnamed: 0")
SAMPLED_ROWS = 2000  # at most, in the search for the column of file names
NAMES_IN_NOTE = 5  # the most rows or images that a note names as left out


@dataclass(frozen=True)
class Table:
    """A table of labels that names image files.

    Attributes:
        sheet: All its columns except that of the file names.
        image_names: Each row's file name, as the table spells it.
        split: The split that the table's file or folder is named for, as train.csv is, or None.
    """

    sheet: Sheet
    image_names: list[str]
    split: str | None


def read(path: Path, finder: Finder, file_column: int | None = None) -> Table | None:
    """Return the table in a file, or None if none of its columns names images that `finder` knows.

    `finder` is an index of the data set's image files. The result holds the column of file names apart from the other
    columns, with the split that the table's file or folder is named for. `file_column` is its index, if that is known.
    """
    with open_rows(path) as (rows, delimiter):
        lines, all_columns = as_columns(rows, path)
    if file_column is None or not any(finder.find(cell, path) for cell in all_columns[file_column]):
        file_column = find_file_column(all_columns, path, finder)
    if file_column is None:
        return None

    header_row = find_header_row(all_columns, file_column, path, finder)
    if header_row is None:
        first_row = 0
        headings = [f"column {index + 1}" for index in range(len(all_columns))]
    else:
        first_row = header_row + 1
        headings = [nfc_normalized(column[header_row]).strip() for column in all_columns]
    body = [column[first_row:] for column in all_columns]

    # A Sheet holds the table's columns by heading, which the loop fills in, and each row's line for error messages.
    sheet = Sheet(path, delimiter, lines[first_row:], {})
    header_width = max(index for index, heading in enumerate(headings) if heading) + 1
    for index, (heading, cells) in enumerate(zip(headings, body, strict=True)):
        filled_row = next((row for row, cell in enumerate(cells) if cell.strip()), None)
        if filled_row is not None:
            if index >= header_width:
                cell = cells[filled_row]
                raise sheet.error(filled_row, f"it has {cell!r:.40} beyond the header's {header_width} columns")
            if heading in sheet.columns and sheet.columns[heading] != cells:
                raise DataError(f"{path} has two columns named {heading!r}")
        if heading and index != file_column:
            sheet.columns[heading] = cells
    # Refuse the output of `tipe predict --csv`, which holds predictions and not labels. Its header starts with "file"
    # and "index", and the index is blank for a file that holds one image.
    has_blank_index = "index" in sheet.columns and not any(map(str.strip, sheet.columns["index"]))
    if headings[:2] == ["file", "index"] and has_blank_index:
        raise predictions_error(path)

    split = split_in(path.name) or finder.split_of(os.fspath(path))
    return Table(sheet, body[file_column], split)


def as_columns(rows: Rows, path: Path) -> tuple[list[int], list[list[str]]]:
    """Return each row's line number, and the cells column by column. Short rows are padded with blanks."""
    lines: list[int] = []
    all_columns: list[list[str]] = []
    for line, cells in rows:
        if max(len(cells), len(all_columns)) * (len(lines) + 1) > MOST_CELLS or len(cells) > MOST_COLUMNS:
            raise LimitError(f"{path}, line {line}: the limit is {MOST_COLUMNS:,} columns, and {MOST_CELLS:,} cells")
        while len(all_columns) < len(cells):
            all_columns.append([""] * len(lines))
        lines.append(line)
        cells = cells + [""] * (len(all_columns) - len(cells))
        for column, cell in zip(all_columns, cells, strict=True):
            column.append(sys.intern(cell))  # labels repeat, so equal cells share their memory
    return lines, all_columns


def find_file_column(all_columns: list[list[str]], table: Path, finder: Finder) -> int | None:
    """Return the index of the column that names the most images, or None if no column names any.

    `finder` looks names up among the data set's images. Relative paths start beside the file of the `table`.
    """
    scores = [file_column_score(cells, table, finder) for cells in all_columns]
    return scores.index(max(scores)) if any(scores) else None


def file_column_score(cells: list[str], table: Path, finder: Finder) -> float:
    """Return a heuristic score for a column being that of the file names: how many of its sampled cells name an image.

    Bare numbers match names such as 7.jpg by chance. So if all the matches are numbers, the score is 0 unless there are
    half as many as the sampled rows or the images, whichever are fewer. Each then counts a half, or a quarter under a
    heading that suggests row numbers.

    `cells` is the whole column, with any heading first. `finder` looks names up among the data set's images, and
    `table` is the table's file.
    """
    stride = 1 + len(cells) // SAMPLED_ROWS
    matches = [cell for cell in set(cells[::stride]) if finder.find(cell, table)]
    if not all(map(is_number, matches)):
        return len(matches)
    possible_matches = min(len(cells) // stride, len(finder.files))
    if 2 * len(matches) < possible_matches:
        return 0
    weight = 0.25 if columns.normalised(cells[0]) in ROW_NUMBER_HEADINGS else 0.5
    return weight * len(matches)


def find_header_row(all_columns: list[list[str]], file_column: int, table: Path, finder: Finder) -> int | None:
    """Return the index of the row that holds the headings, or None if the table has no header.

    Above the first row that names an image may lie titles, the header, and rows whose images are missing. The header is
    the last of those with a usual heading for file names, such as "image_id". Failing that, it is the last whose other
    cells are neither numbers nor values that recur further down.

    Args:
        all_columns: The table's cells, column by column.
        file_column: The index of the column of file names.
        table: The table's file.
        finder: An index of the data set's images, in which names are looked up.
    """
    names = all_columns[file_column]
    first_image_row = next(row for row, name in enumerate(names) if finder.find(name, table))
    candidates = []
    for row in range(first_image_row):
        filled_count = sum(bool(column[row].strip()) for column in all_columns)
        is_title = filled_count < min(2, len(all_columns))
        is_missing_image = is_image(names[row].strip()) or is_number(names[row])
        if not is_title and not is_missing_image:
            candidates.append(row)

    for row in reversed(candidates):
        heading = names[row].strip()
        if heading and FILE_HEADING.fullmatch(heading):
            return row

    other_columns = [column for index, column in enumerate(all_columns) if index != file_column]
    values_below = [set(column[first_image_row:]) for column in other_columns]
    for row in reversed(candidates):
        cells = [column[row] for column in other_columns]
        recurs_below = any(cell and cell in values for cell, values in zip(cells, values_below, strict=True))
        if not recurs_below and not any(map(is_number, cells)):
            return row
    return None


def listings(tables: Sequence[Table], finder: Finder, options: ReadOptions) -> dict[str, Listing]:
    """Return each split's image files and labels, by the split's name, from one table or from a table for each split.

    A row's split comes from a column of splits, or else from the images' folders if there is one table, or else from
    the table's name. Rows without an image or a label are left out, with a note, and so are images without a row.

    Args:
        tables: The tables, each with its column of file names set apart as `image_names`.
        finder: An index of the data set's images, in which those names are looked up.
        options: The user's settings for reading. They may name the columns of labels and of groups, and `cells` says
            whether the task needs one class for each image (CLASS), several (TAGS) or numbers.
    """
    table = concatenated(tables)
    # `requested.target` has the headings of the label columns, if known. `requested.group` is that of a column, such as
    # a patient's id, whose equal values must stay in one split.
    requested = columns.requested_columns(list(table.sheet.columns), options, table.sheet.path)
    split_heading, row_splits = columns.find_split_column(table.sheet, requested.target)
    table_splits = [one.split for one in tables for _ in one.image_names]

    files = find_images(tables, row_splits or table_splits, finder)
    rows = np.flatnonzero([file is not None for file in files])
    note_rows_without_image(table, files)
    columns.check_splits(table.sheet, split_heading, row_splits, rows)
    note_images_without_row(table, files, finder)

    # From here on, `sheet`, `paths` and `labels` hold only the `rows` that have an image.
    sheet = table.sheet.subset(rows)
    paths = [str(files[row]) for row in rows]
    free_headings = [heading for heading in sheet.columns if heading not in (requested.group, split_heading)]
    if not requested.target:
        columns.refuse_shapes(sheet, has_repeats=len(set(paths)) < len(paths))
    target = requested.target or tuple(columns.guess_targets(sheet, free_headings, options))
    if not target:
        raise DataError(f"{sheet.path} names images, but has no column of labels")
    # `allows_mixed` takes a column of both numbers and words, such as 1, 2 and 3a, as class names.
    labels = columns.read_labels(sheet, target, options.cells, allows_mixed=options.cells == CLASS)
    # `labels.known` says which rows have a label. It is cleared for the rows of a table without the label columns, such
    # as an unlabelled test.csv, since `concatenated` only padded those with blanks.
    table_has_target = [set(target) <= one.sheet.columns.keys() for one in tables for _ in one.image_names]
    labels = labels._replace(known=labels.known & np.array(table_has_target)[rows])
    # Indices into `sheet`, one for each labelled image. `rows[kept]` are the same rows in the whole table.
    kept = labelled_rows(sheet, paths, labels, merges_repeats=options.cells == TAGS)
    groups = columns.group_keys(sheet.subset(kept), requested.group) if requested.group else None

    if not row_splits and len(tables) == 1:
        row_splits = splits_by_folder(files, finder)
    if not row_splits:
        row_splits = [split or "train" for split in table_splits]
    kept_splits = np.array(row_splits)[rows[kept]]
    split_names = sorted(set(kept_splits.tolist()))
    train_values = labels.values[kept[kept_splits == "train"]]
    splits = {}
    for name in split_names:
        is_in_split = kept_splits == name
        values = labels.values[kept[is_in_split]]
        splits[name] = Listing(
            source=f"the {name} split of {sheet.path}" if len(split_names) > 1 else str(sheet.path),
            files=[paths[row] for row in kept[is_in_split]],
            labels=None if name != "train" and is_withheld(values, train_values) else values,
            classes=labels.names,
            groups=None if groups is None else groups[is_in_split],
            columns=Columns(target, requested.group),
        )
    return splits


def is_withheld(labels: np.ndarray, train_labels: np.ndarray) -> bool:
    """Return whether a split's labels are all -1 while no training label is, as a public test set's often are."""
    return labels.dtype.kind == "i" and bool((labels == -1).all()) and not (train_labels == -1).any()


def concatenated(tables: Sequence[Table]) -> Table:
    """Return one table with the rows of all the tables in turn. A table that lacks a column gets blanks in it.

    A table has its `image_names`, a `sheet` of its other columns, and the name of its split, which the result lacks. A
    sheet's `path` and `lines` say where its rows came from, for error messages.
    """
    if len(tables) == 1:
        return tables[0]
    sheets = [table.sheet for table in tables]
    cells_by_heading: dict[str, list[str]] = {heading: [] for sheet in sheets for heading in sheet.columns}
    for sheet in sheets:
        blanks = [""] * len(sheet.lines)
        for heading, cells in cells_by_heading.items():
            cells.extend(sheet.columns.get(heading, blanks))
    lines = [f"{line} of {sheet.path}" for sheet in sheets for line in sheet.lines]
    common_folder = Path(os.path.commonpath([sheet.path for sheet in sheets]))
    joined = replace(sheets[0], path=common_folder, lines=lines, columns=cells_by_heading)
    return Table(joined, [name for table in tables for name in table.image_names], None)


def find_images(tables: Sequence[Table], row_splits: Sequence[str | None], finder: Finder) -> list[str | None]:
    """Return the path of the image for each row of the tables in turn, or None where it is missing.

    `row_splits` has each of those rows' split, which decides between images with one name. A name that still fits
    several images is a DataError.
    """
    files: list[str | None] = []
    for table in tables:
        for row, name in enumerate(table.image_names):
            split = row_splits[len(files)]  # `len(files)` is the row's index among those of all the tables
            matches = finder.find(name, table.sheet.path, split) if name.strip() else []
            if len(matches) > 1:
                problem = f"{name!r:.80} may be {matches[0]} or {matches[1]}"
                raise table.sheet.error(row, f"{problem}; give its folder and suffix")
            files.append(matches[0] if matches else None)
    return files


def note_rows_without_image(table: Table, files: list[str | None]) -> None:
    """Print a note that names the table's rows whose image was not found, if there are any.

    `files` has the path of each row's image, or None where it is missing.
    """
    names = [name.strip() or "(no name)" for name, file in zip(table.image_names, files, strict=True) if file is None]
    if names:
        examples = listed(names, NAMES_IN_NOTE)
        note(f"{counted(len(names), 'row')} of {table.sheet.path} without an image, left out: {examples}")


def note_images_without_row(table: Table, files: list[str | None], finder: Finder) -> None:
    """Print a note that names the finder's images which are not among a table's `files`, if there are any."""
    listed_files = set(files)
    names = [os.path.relpath(file, finder.root) for file in finder.files if file not in listed_files]
    if names:
        examples = listed(names, NAMES_IN_NOTE)
        note(f"{counted(len(names), 'image')} without a row in {table.sheet.path}, left out: {examples}")


def labelled_rows(sheet: Sheet, paths: list[str], labels: columns.TableLabels, merges_repeats: bool) -> np.ndarray:
    """Return the index of each image's first row that has a label, and print notes about the rows that are left out.

    Args:
        sheet: The table, for messages.
        paths: Each row's image.
        labels: Each row's label in `values`, and whether the row has one in `known`.
        merges_repeats: Whether labels are rows of 0/1 flags, and a later row for an image adds its flags to the first
            row's, in place. Otherwise it must have the same label as the first.
    """
    unlabelled = [os.path.basename(path) for path in itertools.compress(paths, ~labels.known)]
    if unlabelled:
        examples = listed(unlabelled, NAMES_IN_NOTE)
        note(f"{counted(len(unlabelled), 'row')} of {sheet.path} without a label, left out: {examples}")

    first_rows: dict[str, int] = {}
    for row in np.flatnonzero(labels.known).tolist():
        first_row = first_rows.setdefault(paths[row], row)
        if first_row == row:
            continue
        if merges_repeats:
            labels.values[first_row] = np.maximum(labels.values[first_row], labels.values[row])
        elif np.any(labels.values[first_row] != labels.values[row]):
            advice = "if an image can have several, give --task multilabel"
            raise sheet.error(row, f"{paths[row]} has another label on line {sheet.lines[first_row]}; {advice}")
    if not first_rows:
        raise DataError(f"no row of {sheet.path} has both an image and a label")
    repeat_count = labels.known.sum() - len(first_rows)
    if repeat_count and not merges_repeats:
        note(f"{repeat_count:,} repeated rows of {sheet.path} are left out")
    return np.array(list(first_rows.values()), np.int64)


def splits_by_folder(files: list[str | None], finder: Finder) -> list[str | None] | None:
    """Return the split that each image's folders are named for, with "" for a missing image.

    An image in no such folder is for training. Return None if no image is in a folder for any other split.
    """
    splits: list[str | None] = [finder.split_of(file) or "train" if file else "" for file in files]
    return splits if "train" in splits and set(splits) - {"train", ""} else None
