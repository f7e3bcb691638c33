"""Works out the format of a file that stores images as arrays, and calls the reader of that format."""

from pathlib import Path

from tipe.data.files import cifar, idx, npz, pixel_table, sheet
from tipe.data.files.streams import open_decompressed
from tipe.data.options import ReadOptions
from tipe.data.raw import RawSplit
from tipe.errors import DataError

UNSUPPORTED_WORKBOOK_SUFFIXES = (".xls", ".ods", ".numbers")


def read_file(path: Path, options: ReadOptions) -> dict[str, RawSplit]:
    """Return the splits, by name, in an IDX file, an .npz file, a table of pixels, or CIFAR-10's batch or archive.

    Tables and CIFAR-10's batches are known by their names, and the other formats by their first bytes.
    `options`, the user's settings for reading, matter only for a table: they give its image size and columns.
    """
    if cifar.BATCH_NAME.fullmatch(path.name):
        return cifar.read_files([path])
    if path.suffix.lower() in UNSUPPORTED_WORKBOOK_SUFFIXES:
        raise DataError(f"{path} is a workbook; save it as .xlsx, or its sheet as CSV UTF-8")
    with open_decompressed(path) as file:
        start = file.read(512)
    is_zip = start.startswith(b"PK\3\4")
    if is_zip and path.suffix.lower() != ".xlsx":  # both .npz and .xlsx files are zip archives
        return npz.read(path)
    if idx.is_idx(start):
        return {"train": idx.read_split(path, idx.labels_file_for(path))}
    is_tar = start[257:262] == b"ustar"
    if is_tar:
        return cifar.read_archive(path)
    if path.name.lower().endswith(sheet.SUFFIXES):
        return pixel_table.read(path, options)
    raise DataError(f"{path} is not a data file: expected IDX, .npz, .csv, CIFAR-10, images, or a zip or tar archive")
