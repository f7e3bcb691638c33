"""Pictures that are labelled by a table, which has a row for each."""

import itertools
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tipe.data.files import columns
from tipe.data.files.sheet import Sheet, is_number, predictions_error, rows_of
from tipe.data.options import CLASS, TAGS, ReadOptions
from tipe.data.raw import Listing, composed, split_named
from tipe.data.sources.finder import Finder
from tipe.data.sources.listing import is_image
from tipe.errors import DataError
from tipe.graph.card import Columns
from tipe.support.terminal import note
from tipe.support.text import counted, listed

FILE_HEADING = re.compile(r"(image|img|file|picture|photo)?[ _]?(file)?[ _]?(name|id|path)?s?", re.IGNORECASE)
SAMPLE = 2000  # rows, among which the column of file names is looked for
NAMED = 5  # of the rows or pictures that are left out


@dataclass(frozen=True)
class Table:
    """`sheet` has the columns other than that of the file `names`. `part` is the one that its own name suggests."""

    sheet: Sheet
    names: list[str]
    part: str | None


def read(path: Path, finder: Finder) -> Table | None:
    """None if no column names the finder's pictures."""
    with rows_of(path) as (rows, delimiter):
        lines, cells = list[int](), list[list[str]]()
        for line, row in rows:
            cells += [[""] * len(lines) for _ in range(len(row) - len(cells))]
            lines.append(line)
            for column, cell in itertools.zip_longest(cells, row, fillvalue=""):
                column.append(sys.intern(cell))  # type: ignore[union-attr]
    if (place := file_column(cells, path.parent, finder)) is None:
        return None
    header = header_row(cells, place, path.parent, finder)
    start = 0 if header is None else header + 1
    headings = [f"column {i + 1}" if header is None else composed(c[header]).strip() for i, c in enumerate(cells)]
    width = max(i for i, heading in enumerate(headings) if heading) + 1
    sheet = Sheet(path, delimiter, lines[start:], {})
    for i, (heading, column) in enumerate(zip(headings, cells, strict=True)):
        filled = next((row for row, cell in enumerate(column[start:]) if cell.strip()), None)
        if i >= width and filled is not None:
            raise sheet.error(filled, f"it has {column[start + filled]!r:.40} beyond the header's {width} columns")
        if heading in sheet.columns and filled is not None and sheet.columns[heading] != column[start:]:
            raise DataError(f"{path} has two columns named {heading!r}")
        if i != place and heading:
            sheet.columns[heading] = column[start:]
    if headings[:2] == ["file", "index"] and not any(map(str.strip, sheet.columns["index"])):
        raise predictions_error(path)
    in_folder = split_named(path.parent.name) if path.parent != finder.root else None
    return Table(sheet, cells[place][start:], split_named(path.name) or in_folder)


def file_column(cells: list[list[str]], folder: Path, finder: Finder) -> int | None:
    """The one that names the most pictures. Bare numbers fit by chance, so they must name many, and count less."""

    def score(column: list[str]) -> float:
        sample = set(column[:: 1 + len(column) // SAMPLE])
        found = [cell for cell in sample if finder.find(cell, folder)]
        if any(not is_number(cell) for cell in found):
            return len(found)
        if 2 * len(found) < min(len(column) // (1 + len(column) // SAMPLE), len(finder.files)):
            return 0
        return len(found) / (4 if columns.plain(column[0]) in ("", "index", "unnamed: 0") else 2)

    scores = list(map(score, cells))
    return scores.index(max(scores)) if any(scores) else None


def header_row(cells: list[list[str]], place: int, folder: Path, finder: Finder) -> int | None:
    """Above the first row that names a picture may lie titles, the header, and rows whose pictures are missing."""
    names = cells[place]
    first = next(row for row, name in enumerate(names) if finder.find(name, folder))
    above = [row for row in range(first) if sum(bool(column[row].strip()) for column in cells) >= min(2, len(cells))]
    above = [row for row in above if not (is_image(names[row].strip()) or is_number(names[row]))]
    usual = [row for row in above if names[row].strip() and FILE_HEADING.fullmatch(names[row].strip())]
    others = [(column, set(column[first:])) for i, column in enumerate(cells) if i != place]
    unlike = [row for row in above if not any(c[row] in below or is_number(c[row]) for c, below in others if c[row])]
    return max(usual or unlike, default=None)


def listings(tables: Sequence[Table], finder: Finder, options: ReadOptions) -> dict[str, Listing]:
    """The parts, from one table or from one for each part."""
    table = joined(tables)
    sheet = table.sheet
    asked = columns.asked_columns(list(sheet.columns), options, sheet.path)
    parts_name, parts = columns.splits_column(sheet, asked.target)
    own = [table.part for table in tables for _ in table.names]
    files = files_of(tables, parts or own, finder)
    rows = np.flatnonzero([file is not None for file in files])
    if missing := [name.strip() or "(no name)" for name, file in zip(table.names, files, strict=True) if file is None]:
        note(f"{counted(len(missing), 'row')} of {sheet.path} without a picture, left out: {listed(missing, NAMED)}")
    columns.check_splits(sheet, parts_name, parts, rows)
    named = set(files)
    if unnamed := [os.path.relpath(file, finder.root) for file in finder.files if file not in named]:
        note(f"{counted(len(unnamed), 'picture')} without a row in {sheet.path}, left out: {listed(unnamed, NAMED)}")

    sheet, paths = sheet.at(rows), [str(files[row]) for row in rows]
    free = [name for name in sheet.columns if name not in (asked.group, parts_name)]
    if not (target := asked.target or tuple(columns.targets_among(sheet, free, options))):
        raise DataError(f"{sheet.path} names pictures, but has no column of labels")
    labels = columns.labels_in(sheet, target, options.cells, may_mix=options.cells == CLASS)
    has_columns = [set(target) <= table.sheet.columns.keys() for table in tables for _ in table.names]
    known = labels.known & np.array(has_columns)[rows]
    if blank := [os.path.basename(path) for path in itertools.compress(paths, ~known)]:
        note(f"{counted(len(blank), 'row')} of {sheet.path} without a label, left out: {listed(blank, NAMED)}")
    kept = without_repeats(sheet, paths, labels, known, options.cells == TAGS)
    if not kept.size:
        raise DataError(f"no row of {sheet.path} has both a picture and a label")

    groups = columns.group_keys(sheet.at(kept), asked.group) if asked.group else None
    if not parts and len(tables) == 1:  # the pictures' folders may be named for parts
        parts = [finder.split_of(file or "") or "" for file in files]
        parts = parts if "train" in parts and all(parts[row] for row in rows) else None
    places = np.array(parts or [name or "train" for name in own])[rows[kept]]
    result = {}
    for name in sorted(set(places.tolist())):
        inside, source = places == name, f"the {name} part of {sheet.path}" if len(set(places)) > 1 else sheet.path
        listing = Listing(str(source), [paths[row] for row in kept[inside]], labels.values[kept[inside]], labels.names)
        result[name] = listing._replace(
            groups=None if groups is None else groups[inside], columns=Columns(target, asked.group)
        )
    return result


def joined(tables: Sequence[Table]) -> Table:
    """One table's rows under another's, with blanks where it lacks a column."""
    if len(tables) == 1:
        return tables[0]
    sheets = [table.sheet for table in tables]
    names = dict.fromkeys(name for sheet in sheets for name in sheet.columns)
    cells = {n: [cell for sheet in sheets for cell in sheet.columns.get(n, [""] * len(sheet.lines))] for n in names}
    lines = [f"{line} of {sheet.path}" for sheet in sheets for line in sheet.lines]
    sheet = replace(sheets[0], path=Path(os.path.commonpath([s.path for s in sheets])), lines=lines, columns=cells)
    return Table(sheet, [name for table in tables for name in table.names], None)


def files_of(tables: Sequence[Table], parts: Sequence[str | None], finder: Finder) -> list[str | None]:
    files: list[str | None] = []
    for table in tables:
        folder = table.sheet.path.parent
        for row, name in enumerate(table.names):
            found = finder.find(name, folder, parts[len(files)]) if name.strip() else []
            if len(found) > 1:
                raise table.sheet.error(
                    row, f"{name!r:.80} may be {found[0]} or {found[1]}; give its folder and suffix"
                )
            files.append(found[0] if found else None)
    return files


def without_repeats(
    sheet: Sheet, paths: list[str], labels: columns.Labels, known: np.ndarray, adds: bool
) -> np.ndarray:
    """The first row of each picture. A later one must agree with it, unless it `adds` its labels to that."""
    first: dict[str, int] = {}
    for row in np.flatnonzero(known).tolist():
        if (earlier := first.setdefault(paths[row], row)) == row:
            continue
        if adds:
            labels.values[earlier] = np.maximum(labels.values[earlier], labels.values[row])
        elif np.any(labels.values[earlier] != labels.values[row]):
            advice = "if a picture can have several, give --task multilabel"
            raise sheet.error(row, f"{paths[row]} has another label on line {sheet.lines[earlier]}; {advice}")
    if len(first) < known.sum() and not adds:
        note(f"{known.sum() - len(first):,} repeated rows of {sheet.path} are left out")
    return np.array(list(first.values()), np.int64)
