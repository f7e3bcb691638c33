"""Reads CSV, JSON Lines and .xlsx tables as cells of text, and parses the numbers in those cells.

Spreadsheets and programs write CSV in many dialects, so the delimiter and the *decimal mark* (the point in 1.5, or
the comma in 1,5) are worked out from the content.
"""

import contextlib
import csv
import io
import json
import math
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np

from tipe.data.files.streams import open_decompressed
from tipe.data.files.workbook import workbook_rows
from tipe.errors import DataError

SUFFIXES = (".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz", ".jsonl", ".xlsx")
DELIMITERS = "\t;|,"  # of two that fit equally well the first is taken, because commas may be decimal marks
SAMPLED_LINES = 50  # from which the delimiter is worked out

TO_ASCII_MINUS = str.maketrans("\N{MINUS SIGN}\N{EN DASH}", "--")
THOUSANDS_SEPARATORS = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
# By the decimal mark. The other of the two marks may separate thousands too.
NUMBER_PATTERNS = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?\d)"  # a sign, and at least one digit to come
        rf"([1-9]\d?\d?([{other_mark}{THOUSANDS_SEPARATORS}]\d\d\d)+|\d*)"  # the integer, grouped in threes or not
        rf"([{mark}]\d*)?([eE][+-]?\d+)?"  # the fraction and the exponent
    )
    for mark, other_mark in [(".", ","), (",", ".")]
}

ERROR_VALUES = ("#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!")
MISSING_VALUE_TEXTS = ("None", "nan", "<NA>", "NaT")  # what `str` makes of missing values in Python, NumPy and pandas
COLLECTION_TYPES = (list, tuple, set, frozenset, np.ndarray)  # a value of such a type is several labels
# Matches a line that looks like a row of a table: it names an image file, or its first cell has a digit.
LOOKS_LIKE_ROW = re.compile(r"\.(jpe?g|png|tiff?|bmp|webp|gif|heic)\b|^[\w./\\-]*\d[\w.-]*\s*[,;|\t]", re.IGNORECASE)

Row = tuple[int, list[str]]  # the line number, and the cells
Rows = Iterator[Row]
ValueRow = tuple[int, Sequence[object]]  # the line number, and values that are not text yet


@contextlib.contextmanager
def open_rows(path: Path) -> Iterator[tuple[Rows, str]]:
    """Open a table, and yield an iterator over its non-blank rows together with its delimiter.

    Each row is its line number and its cells as text. The delimiter of JSON Lines and .xlsx is given as a comma.
    """
    csv.field_size_limit(2**31 - 1)  # one cell may hold all the pixels of an image
    suffix = path.suffix.lower()
    with open_decompressed(path) as file:
        text = io.TextIOWrapper(file, "utf-8-sig", newline="")
        try:
            if suffix == ".jsonl":
                yield as_text_rows(json_rows(text, path)), ","
            elif suffix == ".xlsx":
                yield as_text_rows(workbook_rows(file, path)), ","
            else:
                sample = [line for line in islice(text, SAMPLED_LINES) if line.strip()]
                delimiter = guess_delimiter(sample)
                text.seek(0)
                # Spaces after a delimiter must be skipped if they align columns, or if they would hide an opening
                # quote.
                has_padding = delimiter == " " or any(f'{delimiter} "' in line for line in sample)
                yield csv_rows(text, delimiter, has_padding, path), delimiter
        except UnicodeDecodeError:
            raise DataError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from None
        except csv.Error as error:
            raise DataError(f"{path} is not valid CSV: {error}") from None


def csv_rows(lines: Iterable[str], delimiter: str, has_padding: bool, path: Path) -> Rows:
    """Yield each non-blank row of CSV text, with the number of the line that it ends on.

    A quoted cell may span several lines. But if one of those looks like a row itself, a quote was left open and is
    swallowing rows, so a DataError is raised. If `has_padding`, spaces that follow a delimiter are skipped.
    """
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=has_padding)
    last_line = 0
    width = 0
    for cells in reader:
        width = width or len(cells)  # the number of cells in the first row
        first_line = last_line + 1
        last_line = reader.line_num
        if last_line > first_line:
            continuations = [text for cell in cells for text in cell.splitlines()[1:]]
            delimiters_in_a_row = max(1, width - 1)
            if any(
                text.count(delimiter) >= delimiters_in_a_row and LOOKS_LIKE_ROW.search(text) for text in continuations
            ):
                raise DataError(f"{path}, line {first_line}: a quote is not closed, so the rows after it would be lost")
        if any(map(str.strip, cells)):
            yield last_line, cells


def json_rows(lines: Iterable[str], path: Path) -> list[ValueRow]:
    """Return JSON Lines as rows: a header of all the keys as line 0, and then each object's values in that order."""
    objects_by_line = {}
    for line_number, line in enumerate(lines, 1):
        try:
            if line.strip():
                objects_by_line[line_number] = {**json.loads(line)}  # a TypeError for anything but an object
        except (ValueError, TypeError, RecursionError) as error:
            raise DataError(f"{path}, line {line_number}: it is not a JSON object ({error})") from None
    keys = list(dict.fromkeys(key for entry in objects_by_line.values() for key in entry))
    rows: list[ValueRow] = [(0, keys)]
    for line_number, entry in objects_by_line.items():
        rows.append((line_number, [entry.get(key) for key in keys]))
    return rows


def as_text_rows(rows: Iterable[ValueRow]) -> Rows:
    """Yield rows of Python values as rows of text, without the empty ones."""
    for line_number, values in rows:
        cells = list(map(as_cell, values))
        if any(cells):
            yield line_number, cells


def as_cell(value: object) -> str:
    """Return a Python value as the text of a CSV cell. A missing value becomes "", and ["a", "b"] becomes "a;b;"."""
    if isinstance(value, COLLECTION_TYPES):
        return "".join(f"{item};" for item in map(str, value))
    if not isinstance(value, str) and str(value) in MISSING_VALUE_TEXTS:
        return ""
    return str(value)


def guess_delimiter(lines: list[str]) -> str:
    """Return the delimiter that cuts the most lines into the same number of cells.

    Spaces also occur within cells. So, as a heuristic, a space is chosen only if it fits over twice as many lines as
    the best of the DELIMITERS, and the last line holds none of those.
    """
    unquoted_lines = re.sub('"[^"]*"', "", "".join(lines)).splitlines()  # a delimiter inside quotes is only text

    def agreeing_lines(delimiter: str) -> int:
        """Return how many lines hold the delimiter its most common number of times, other than zero."""
        counts = [line.count(delimiter) for line in unquoted_lines if delimiter in line]
        return counts.count(statistics.mode(counts)) if counts else 0

    best = max(DELIMITERS, key=agreeing_lines)
    if agreeing_lines(" ") > 2 * agreeing_lines(best) and is_space_separated(unquoted_lines[-1]):
        return " "
    return best


def is_space_separated(line: str) -> bool:
    """Return whether a line has several words, and no delimiter other than spaces."""
    return len(line.split()) > 1 and set(line).isdisjoint(DELIMITERS)


def parse_number(cell: str, decimal_mark: str = ".") -> float:
    """Return the number in a cell, which may have thousands separators, or NaN if the cell is not a number."""
    text = cell.strip().translate(TO_ASCII_MINUS)
    if not NUMBER_PATTERNS[decimal_mark].fullmatch(text):
        return math.nan
    without_separators = re.sub(f"[^-+eE0-9{decimal_mark}]", "", text)
    return float(without_separators.replace(decimal_mark, ".") or "nan")


def is_number(cell: str) -> bool:
    """Return whether a cell is a number, with either a point or a comma as its decimal mark."""
    return not (math.isnan(parse_number(cell)) and math.isnan(parse_number(cell, ",")))


@dataclass(frozen=True)
class Sheet:
    """A table in memory, as columns of text.

    Attributes:
        path: The table's file, for messages.
        delimiter: The file's delimiter, which hints at its decimal mark.
        lines: Where each row is in the file, for messages. Usually that is a line number.
        columns: Each column's cells, by its heading.
    """

    path: Path
    delimiter: str
    lines: Sequence[object]
    columns: dict[str, list[str]]

    def subset(self, rows: np.ndarray) -> "Sheet":
        """Return a sheet with only those rows, whose indices must be distinct and in rising order."""
        if len(rows) == len(self.lines):
            return self
        columns = {name: [cells[row] for row in rows] for name, cells in self.columns.items()}
        return replace(self, lines=[self.lines[row] for row in rows], columns=columns)

    def error(self, row: int, text: str) -> DataError:
        """Return an error whose message is `text`, after the file and the line of that row."""
        return DataError(f"{self.path}, line {self.lines[row]}: {text}")

    def numbers(self, heading: str) -> np.ndarray:
        """Return a column as floats, with NaN for each cell that is not a number.

        The whole column is read with one decimal mark: the one with which more of its distinct cells are numbers. A
        tie goes to the mark that is usual with the delimiter, which is a comma with semicolons, and else a point.

        Raises:
            DataError: If there is a tie, and a cell with the unusual mark, such as "1,234", can be read both ways.
        """
        cells = self.columns[heading]
        with_point = {cell: parse_number(cell, ".") for cell in set(cells)}
        with_comma = {cell: parse_number(cell, ",") for cell in with_point}
        point_failures = sum(map(math.isnan, with_point.values()))
        comma_failures = sum(map(math.isnan, with_comma.values()))
        if point_failures != comma_failures:
            mark = "," if comma_failures < point_failures else "."
        else:
            mark = "," if self.delimiter == ";" else "."
            # Unlike `!=`, this comparison is False if either reading is NaN.
            ambiguous = [
                cell for cell in with_point if abs(with_point[cell] - with_comma[cell]) > 0 and mark not in cell
            ]
            if ambiguous:
                cell = min(ambiguous, key=cells.index)
                advice = "save the numbers without thousands separators, or with other than three decimals"
                problem = f"{cell!r} may be {with_point[cell]:g} or {with_comma[cell]:g}"
                raise self.error(cells.index(cell), f"{problem}; {advice}")
        values = with_comma if mark == "," else with_point
        return np.array([values[cell] for cell in cells])


def predictions_error(path: str | Path) -> DataError:
    """Return the error for a table that has the columns of `tipe predict --csv`.

    Such a table would train or test a model on a model's own guesses. It is recognised by its column `index`.
    """
    return DataError(
        f"{path} holds the predictions of `tipe predict`, which are no ground truth. "
        "Once you have checked its labels, delete its column `index` to say so"
    )
