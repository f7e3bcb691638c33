"""CSV as spreadsheets and programs write it: its rows, and the numbers in its cells."""

import contextlib
import csv
import io
import json
import math
import re
import statistics
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tipe.data.files.streams import unpacked
from tipe.errors import DataError
from tipe.support.terminal import note
from tipe.support.text import listed

SUFFIXES = (".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz", ".jsonl", ".xlsx")
DELIMITERS = "\t;|,"  # of two that fit equally, the first is taken: commas may be decimal
SAMPLE = 50  # lines
MINUS = str.maketrans("\N{MINUS SIGN}\N{EN DASH}", "--")
SPACES = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
# By the decimal mark: a number, whose thousands may be set apart by the other mark or by spaces.
NUMBERS = {
    mark: re.compile(rf"[+-]?(?=[{mark}]?\d)([1-9]\d?\d?([{other}{SPACES}]\d\d\d)+|\d*)([{mark}]\d*)?([eE][+-]?\d+)?")
    for mark, other in [(".", ","), (",", ".")]
}

BLANKS = ("None", "nan", "<NA>", "NaT")  # how missing values spell themselves
SEVERAL = (list, tuple, set, frozenset, np.ndarray)
# A name or a number.
ROW_START = re.compile(r"\.(jpe?g|png|tiff?|bmp|webp|gif|heic)\b|^[\w./\\-]*\d[\w.-]*\s*[,;|\t]", re.IGNORECASE)

Rows = Iterator[tuple[int, list[str]]]


@contextlib.contextmanager
def rows_of(path: Path) -> Iterator[tuple[Rows, str]]:
    """Each row that is not blank, with its line number; and the delimiter."""
    csv.field_size_limit(2**31 - 1)
    with unpacked(path) as file:
        text = io.TextIOWrapper(file, "utf-8-sig", newline="")
        try:
            if (suffix := path.suffix.lower()) in (".jsonl", ".xlsx"):
                values = json_rows(text, path) if suffix == ".jsonl" else workbook_rows(file, path)
                yield ((line, cells) for line, row in values if any(cells := list(map(as_cell, row)))), ","
                return
            sample = [line for _, line in zip(range(SAMPLE), text, strict=False) if line.strip()]
            delimiter = delimiter_of(sample)
            text.seek(0)
            is_spaced = delimiter == " " or any(f'{delimiter} "' in line for line in sample)
            reader = csv.reader(text, delimiter=delimiter, skipinitialspace=is_spaced)
            yield whole_rows(reader, delimiter, path), delimiter
        except UnicodeDecodeError:
            raise DataError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from None
        except csv.Error as error:
            raise DataError(f"{path} is not valid CSV: {error}") from None


def whole_rows(reader: Any, delimiter: str, path: Path) -> Rows:
    """A cell may have several lines, but not ones that are rows themselves."""
    line, width = 0, 0
    for cells in reader:
        width, start, line = width or len(cells), line + 1, reader.line_num
        inner = [text for cell in cells for text in cell.splitlines()[1:]] if line > start else []
        if any(text.count(delimiter) >= max(1, width - 1) and ROW_START.search(text) for text in inner):
            raise DataError(f"{path}, line {start}: a quote is not closed, so the rows after it would be lost")
        if any(map(str.strip, cells)):
            yield line, cells


def json_rows(lines: Iterable[str], path: Path) -> list[tuple[int, list[Any]]]:
    """The keys, and then each object's values."""
    objects = {}
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                objects[number] = {**json.loads(line)}
        except (ValueError, TypeError, RecursionError) as error:
            raise DataError(f"{path}, line {number}: it is not a JSON object ({error})") from None
    keys = list(dict.fromkeys(key for found in objects.values() for key in found))
    return [(0, keys), *((number, list(map(found.get, keys))) for number, found in objects.items())]


def workbook_rows(file: BinaryIO, path: Path) -> list[tuple[int, Any]]:
    """Those of the first sheet that has any, with each formula's last result."""
    import openpyxl

    try:
        with warnings.catch_warnings(action="ignore"):  # of styles
            sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
            for one in sheets:
                one.reset_dimensions()  # which some programs state wrongly
            filled = {
                one.title: rows for one in sheets if (rows := list(enumerate(one.iter_rows(values_only=True), 1)))
            }
    except Exception as error:  # of many kinds, from the archive and from its XML
        raise DataError(f"{path} is not a workbook that can be read: {error}") from None
    if len(filled) > 1:
        note(f"{path} has the sheets {listed(list(filled))}, of which the first is read")
    return next(iter(filled.values()), [])


def as_cell(value: Any) -> str:
    """A value of Python's as CSV would hold it. A list is several labels."""
    if isinstance(value, SEVERAL):
        return "".join(f"{item};" for item in map(str, value))
    return "" if not isinstance(value, str) and str(value) in BLANKS else str(value)


def delimiter_of(lines: list[str]) -> str:
    """The one that cuts the most lines into the same number of cells. Spaces serve only where nothing else does."""
    unquoted = re.sub('"[^"]*"', "", "".join(lines)).splitlines()

    def fit(delimiter: str) -> int:
        counts = [count for line in unquoted if (count := line.count(delimiter))]
        return counts.count(statistics.mode(counts)) if counts else 0

    best = max(DELIMITERS, key=fit)
    return best if 2 * fit(best) >= fit(" ") or not is_pair(unquoted[-1]) else " "


def is_pair(line: str) -> bool:
    return len(line.split()) > 1 and set(line).isdisjoint(DELIMITERS)


def number(cell: str, mark: str = ".") -> float:
    """NaN if it is none."""
    if not NUMBERS[mark].fullmatch(cell := cell.strip().translate(MINUS)):
        return math.nan
    return float(re.sub(f"[^-+eE0-9{mark}]", "", cell).replace(mark, ".") or "nan")


def is_number(cell: str) -> bool:
    return not (math.isnan(number(cell)) and math.isnan(number(cell, ",")))


@dataclass(frozen=True)
class Sheet:
    """Columns of text by their headings, and the line that each row is on."""

    path: Path
    delimiter: str
    lines: Sequence[object]
    columns: dict[str, list[str]]

    def at(self, rows: np.ndarray) -> "Sheet":
        """Some of its rows, in rising order."""
        if len(rows) == len(self.lines):
            return self
        columns = {name: [cells[row] for row in rows] for name, cells in self.columns.items()}
        return replace(self, lines=[self.lines[row] for row in rows], columns=columns)

    def error(self, row: int, text: str) -> DataError:
        return DataError(f"{self.path}, line {self.lines[row]}: {text}")

    def numbers(self, name: str) -> np.ndarray:
        """A column, with the one decimal mark that suits it. NaN stands for a cell that is no number."""
        cells = self.columns[name]
        points, commas = ({cell: number(cell, mark) for cell in set(cells)} for mark in ".,")
        misfits = [sum(map(math.isnan, found.values())) for found in (points, commas)]
        doubtful = [cell for cell in points if abs(points[cell] - commas[cell]) > 0] if len(set(misfits)) == 1 else []
        usual = "," if self.delimiter == ";" else "."
        if odd := [cell for cell in doubtful if usual not in cell]:
            cell = min(odd, key=cells.index)
            advice = "save the numbers without thousands separators, or with other than three decimals"
            raise self.error(cells.index(cell), f"{cell!r} may be {points[cell]:g} or {commas[cell]:g}; {advice}")
        chosen = commas if (misfits[1], usual == ".") < (misfits[0], usual == ",") else points
        return np.array([chosen[cell] for cell in cells])


def predictions_error(path: object) -> DataError:
    """Return the error for a table that has the columns of `tipe predict --csv`."""
    return DataError(
        f"{path} holds the predictions of `tipe predict`, which are no ground truth. "
        "Once you have checked its labels, delete its column `index` to say so"
    )
