"""Reads the rows of an .xlsx workbook, within limits on its size."""

import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from tipe.errors import DataError, LimitError, TipeError
from tipe.support.terminal import note
from tipe.support.text import listed

MOST_BYTES = 100_000_000  # of a workbook's unpacked XML, which is about half a million rows of labels
MOST_ROWS = 1_048_576  # as in Excel
MOST_COLUMNS = 10_000  # of a workbook, or of any table of labels
MOST_CELLS = 50_000_000  # likewise
# A cell with a formula and no saved result. One whose result is an empty text has t="str".
UNCOMPUTED = re.compile(rb"""<c r="(\w+)"(?![^>]*t="str")[^>]*><f[ >][^<]*+(</f>)?(<v ?/>|<v></v>)?</c>""")


def workbook_rows(file: BinaryIO, path: Path) -> Iterator[tuple[int, Sequence[object]]]:
    """Yield the numbered rows of the first sheet that has any value. A formula gives its saved result."""
    import openpyxl

    try:
        check_contents(file, path)
        with warnings.catch_warnings(action="ignore"):  # openpyxl warns about styles
            sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
            filled = [sheet for sheet in sheets if any(filled_rows(sheet, path))]
        if len(filled) > 1:
            note(f"{path} has the sheets {listed([sheet.title for sheet in filled])}, of which the first is read")
        for sheet in filled[:1]:
            yield from filled_rows(sheet, path)
    except TipeError:
        raise
    except Exception as error:  # the zip archive and its XML raise many types
        raise DataError(f"{path} is not a workbook that can be read: {error}") from None


def check_contents(file: BinaryIO, path: Path) -> None:
    """Refuse a workbook that is too large, or that a program has written with formulas but without their results."""
    with zipfile.ZipFile(file) as archive:
        parts = [part for part in archive.infolist() if part.filename.endswith((".xml", ".rels"))]
        if sum(part.file_size for part in parts) > MOST_BYTES:
            raise LimitError(
                f"{path} unpacks to over {MOST_BYTES // 10**6} MB, which is the limit; save it as CSV UTF-8"
            )
        for part in parts:
            if "worksheets/" in part.filename and (cell := UNCOMPUTED.search(archive.read(part))):
                raise DataError(
                    f"the cell {cell[1].decode()} of {path} has a formula but no result; "
                    "open the workbook in a spreadsheet program, and save it"
                )


def filled_rows(sheet: Any, path: Path) -> Iterator[tuple[int, Sequence[object]]]:
    """Yield the number and the values of each row that has any, without the empty cells at its end."""
    sheet.reset_dimensions()  # some programs state them wrongly
    cell_count = 0
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        if number > MOST_ROWS:
            raise LimitError(f"{path} has a cell past row {MOST_ROWS:,}, which is the limit")
        if not values:
            continue
        cell_count += len(values)
        filled = list(itertools.dropwhile(lambda value: value is None, reversed(values)))[::-1]
        if len(filled) > MOST_COLUMNS or cell_count > MOST_CELLS:
            raise LimitError(f"{path}, row {number}: the limit is {MOST_COLUMNS:,} columns, and {MOST_CELLS:,} cells")
        if filled:
            yield number, filled
