"""Tells what a file of arrays is, and hands it to its reader."""

from pathlib import Path

from tipe.data.files import cifar, idx, npz, sheet
from tipe.data.files import pixel_table as table
from tipe.data.files.streams import unpacked
from tipe.data.options import ReadOptions
from tipe.data.raw import RawSplit
from tipe.errors import DataError

WORKBOOKS = (".xls", ".ods", ".numbers")


def read_file(path: Path, options: ReadOptions) -> dict[str, RawSplit]:
    if cifar.NAME.fullmatch(path.name):
        return cifar.read_files([path])
    if path.suffix.lower() in WORKBOOKS:
        raise DataError(f"{path} is a workbook; save it as .xlsx, or its sheet as CSV UTF-8")
    with unpacked(path) as file:
        start = file.read(512)
    if start.startswith(b"PK\3\4") and path.suffix.lower() != ".xlsx":
        return npz.read(path)
    if idx.recognises(start):
        return {"train": idx.read(path, idx.labels_of(path))}
    if start[257:262] == b"ustar":
        return cifar.read_archive(path)
    if path.name.lower().endswith(sheet.SUFFIXES):
        return table.read(path, options)
    raise DataError(f"{path} is not a data file: expected IDX, .npz, .csv, CIFAR-10, pictures, or a zip or tar archive")
