"""Reads tables that have a row for each image, with its pixels and perhaps a label, such as MNIST as CSV.

Each pixel has a column, or else all of an image's pixels are *packed* into one cell, as in "0 12 255 ...".
"""

import itertools
import math
import re
import statistics
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tipe.data.files import columns
from tipe.data.files.columns import SHAPE_HEADINGS, bare_heading
from tipe.data.files.idx import corrected_if_emnist
from tipe.data.files.sheet import Row, Rows, Sheet, is_number, open_rows
from tipe.data.options import CLASS, ReadOptions
from tipe.data.raw import RawSplit, natural_sort_key, stored_split
from tipe.data.sources.listing import is_image
from tipe.errors import DataError
from tipe.graph.card import Columns

# A "y" does not prove that its row is a header: it may be a label itself, in a data set of letters.
LABEL_HEADINGS = (*columns.LABEL_HEADINGS, "y")
PACKED_HEADINGS = ("pixels", "image", "data")
MIN_PIXELS = 16  # a table of labels seldom has so many numbered columns, or so many numbers in a cell
PACKED_PIXELS = re.compile(rf"[\s\[]*([-+.\deE]+,?\s+){{{MIN_PIXELS - 1}}}[-+.,\deE\s]+\]?\s*")
MAX_TITLE_CELLS = 3
TOP_ROWS = 20  # among which are any titles, the header and the first image
MAX_LIKELY_CLASS_NUMBER = 99


class ColumnRoles(NamedTuple):
    """What the columns of a table of pixels are for.

    Attributes:
        has_header: Whether the first row holds headings, and not an image.
        label: The index of the label's column, if there is one.
        pixels: The indices of the pixels' columns, in the order of the pixels.
    """

    has_header: bool
    label: int | None
    pixels: list[int]


def holds_pixels(path: Path) -> bool:
    """Return whether a table's rows hold the pixels of images, and not the names of image files."""
    with open_rows(path) as (rows, _):
        top_rows = list(itertools.islice(rows, TOP_ROWS))
    first_rows = list(itertools.dropwhile(is_title, top_rows))[:2]
    # Kaggle's masks are numbers in one cell too.
    if not first_rows or any(bare_heading(cell[:40]) in SHAPE_HEADINGS for cell in top_rows[0][1][:TOP_ROWS]):
        return False
    _, cells = first_rows[-1]  # the first may be a header
    if packed_column(cells) is not None:
        return True
    return sum(map(is_number, cells)) >= MIN_PIXELS and not any(is_image(cell.strip()) for cell in cells)


def read(path: Path, options: ReadOptions) -> dict[str, RawSplit]:
    """Return the splits in a table of pixels by name. Without a column of splits, all its rows are "train".

    Each row is one image. `options`, the user's settings for reading, may give the image size and the label's column.
    """
    with open_rows(path) as (rows, delimiter):
        table_rows = with_column_per_pixel(itertools.dropwhile(is_title, rows))
        splits = parse_table(path, delimiter, table_rows, options)
    # The EMNIST data set, which is known by its file name, stores its images transposed.
    return {name: corrected_if_emnist(split, path.name) for name, split in splits.items()}


def is_title(row: Row) -> bool:
    """Return whether a row is a title above the table: a few cells of text that are neither a header nor an image."""
    _, cells = row
    if sum(map(bool, cells)) > MAX_TITLE_CELLS:
        return False
    # A table that packs all of an image's pixels into one cell has rows as short as a title. Its header is known by a
    # heading such as "pixels", and its other rows by a leading number or by the packed cell.
    is_header = any(cell.strip().lower() in PACKED_HEADINGS for cell in cells)
    return not (is_header or is_number(cells[0]) or packed_column(cells) is not None)


def packed_column(cells: list[str]) -> int | None:
    """Return the index of the first cell that holds all the pixels of an image, or None if no cell does."""
    for index, cell in enumerate(cells):
        if len(cell) > MIN_PIXELS and PACKED_PIXELS.fullmatch(cell):  # the length is only a quick first test
            return index
    return None


def with_column_per_pixel(rows: Rows) -> Rows:
    """Yield a table's rows with one column for each pixel.

    Some tables pack all of an image's pixels into one cell. That cell is removed, and its pixels are appended to the
    row. If such a table has no header it gets one, which calls the first of the other columns "label".
    """
    first_rows = list(itertools.islice(rows, 2))
    sample_cells = first_rows[-1][1] if first_rows else []  # the first row may be a header
    packed = packed_column(sample_cells)
    if packed is None:
        yield from itertools.chain(first_rows, rows)
        return

    def pixel_cells(cells: list[str]) -> list[str]:
        """Return the pixels in a row's packed cell, or none if the row is too short to have that cell."""
        text = cells[packed] if packed < len(cells) else ""
        return text.replace(",", " ").strip().strip("[]").split()

    def other_cells(cells: list[str]) -> list[str]:
        """Return a row without its packed cell."""
        return cells[:packed] + cells[packed + 1 :]

    first_line, first_cells = first_rows[0]
    if packed_column(first_cells) is None:  # the first row has no pixels, so it is a header
        headings = first_cells
        del first_rows[0]
    else:
        label_column = 1 if packed == 0 else 0
        headings = ["label" if index == label_column else "" for index in range(len(first_cells))]
    pixel_headings = [f"pixel {index}" for index in range(len(pixel_cells(sample_cells)))]
    yield first_line, other_cells(headings) + pixel_headings
    for line, cells in itertools.chain(first_rows, rows):
        yield line, other_cells(cells) + pixel_cells(cells)


def parse_table(path: Path, delimiter: str, rows: Rows, options: ReadOptions) -> dict[str, RawSplit]:
    """Return the splits, by name, in rows that have a column for each pixel. The first row may be a header.

    Args:
        path: The table's file, for messages.
        delimiter: The file's delimiter, which hints at the decimal mark of numeric labels.
        rows: Each row's line number and cells.
        options: The user's settings for reading. Without `has_splits`, no column of splits is looked for.
    """
    first_line, first_cells = next(rows, (0, []))
    if not first_cells:
        advice = "a table of labels must name images beside it, and `predict` takes their folder instead"
        raise DataError(f"{path} holds no rows of pixels; {advice}")
    while not first_cells[-1].strip():
        first_cells.pop()
    roles = column_roles(first_cells, options, f"{path}, line {first_line}")
    other_columns = {}  # the index of each column that holds no pixel, by its heading
    for index in sorted(set(range(len(first_cells))) - set(roles.pixels)):
        heading = first_cells[index].strip() if roles.has_header else "label"
        other_columns[heading] = index

    image_rows = rows if roles.has_header else itertools.chain([(first_line, first_cells)], rows)
    image_rows = checked_widths(image_rows, len(first_cells), first_line, path)
    pixels, sheet = read_rows(image_rows, roles.pixels, other_columns, path, delimiter)

    # Columns that the user or the model names take precedence over the label's column that was guessed.
    requested = columns.requested_columns(list(other_columns), options, path)
    if not requested.target:
        target = tuple(heading for heading, index in other_columns.items() if index == roles.label)
        requested = Columns(target, requested.group)
    data = labelled_split(as_images(pixels, options, path), sheet, requested, options)

    # If the label was only guessed to come first, check that it is not a pixel, with the real label at the end.
    label_is_assumed_first = roles.label == 0 and first_cells[0].strip().lower() not in LABEL_HEADINGS
    if label_is_assumed_first and len(other_columns) == 1 and labels_seem_last(data, pixels):
        raise DataError(f"{path}: it seems that the labels come last. Add a header that names their column `label`")
    return divide_into_splits(data, sheet, requested.target) if options.has_splits else {"train": data}


def image_shape_for(value_count: int, options: ReadOptions) -> tuple[int, int, int] | None:
    """Return the channels, height and width of an image with so many values, or None if no shape fits.

    The size that was asked for is tried first, and then a square. A square has several channels only if those were
    asked for. `options.size` is the (height, width) that the user or the model asks for, and `options.depth` the
    number of channels. Either may be None.
    """
    if value_count <= 1:
        return None
    channel_counts = [options.depth, 1] if options.depth else [1, 3]
    for channels in channel_counts:
        if options.size and channels * math.prod(options.size) == value_count:
            return channels, *options.size
        side = math.isqrt(value_count // channels)
        if channels in (1, options.depth) and channels * side * side == value_count:
            return channels, side, side
    return None


def column_roles(first_cells: list[str], options: ReadOptions, location: str) -> ColumnRoles:
    """Return which columns hold the pixels and the label, judging by a table's first row.

    If no heading names a label, the number of columns decides. The first column is the label if the columns make an
    image only without it (785 is 1 + 28x28), or if without it they make an image of the size that was asked for.
    `location` is the row's file and line, for the error.
    """
    names = [cell.strip().lower() for cell in first_cells]
    has_header = is_header(names)
    if has_header:
        label, pixels = columns_in_header(names)
    else:
        label = None
        pixels = list(range(len(names)))

    shape_with_first = image_shape_for(len(pixels), options)
    shape_without_first = image_shape_for(len(pixels) - 1, options)
    # The shapes are (channels, height, width), and `options.size` is the (height, width) that was asked for.
    if label is None and shape_without_first and (not shape_with_first or shape_without_first[1:] == options.size):
        label = pixels.pop(0)
    elif not shape_with_first:
        noun = "columns named alike" if has_header else "columns"
        raise DataError(
            f"{location}: expected a square image's pixels and perhaps a label (784 or 785 columns for 28x28), but "
            f"found {len(pixels)} {noun} in a row that starts with {first_cells[0]!r:.40}. "
            "Give any other shape as --image-size HxW, with --channels 3 for colour"
        )
    return ColumnRoles(has_header, label, pixels)


def is_header(cells: list[str]) -> bool:
    """Return whether a first row, stripped and in lower case, holds headings and not an image.

    It does if it is mostly words, has a heading such as "label", or numbers its columns as pandas does. Column numbers
    count only if they run past 255, since they could otherwise be pixel values.
    """
    last_number = int(cells[-1]) if cells[-1].isdecimal() else 0
    # Pandas numbers its columns 0, 1, 2 and so on, so check that the last 256 cells count up by one.
    if last_number > 255 and cells[-256:] == list(map(str, range(last_number - 255, last_number + 1))):
        return True
    word_count = sum(not is_number(cell) for cell in cells)
    return word_count > max(1, len(cells) / 2) or not set(cells).isdisjoint(columns.LABEL_HEADINGS)


def columns_in_header(headings: list[str]) -> tuple[int | None, list[int]]:
    """Return the index of the label's column, or None, and the indices of the pixels' columns in the pixels' order.

    The pixels' headings differ only in their numbers, as pixel0 and pixel1 or 1x1 and 1x2 do. Columns of row numbers
    and of splits are ignored. If just one other column remains, and it comes before the pixels, it is the label.
    Otherwise the label is the first column with a heading such as "label".
    """
    patterns = [re.sub(r"\d+", "0", heading) for heading in headings]
    pixel_pattern = statistics.mode(patterns)
    pixels = []
    others = []
    for index, heading in enumerate(headings):
        if patterns[index] == pixel_pattern:
            pixels.append(index)
        elif heading not in columns.ROW_ID_HEADINGS and heading not in columns.SPLIT_HEADINGS:
            others.append(index)
    pixels.sort(key=lambda index: natural_sort_key(headings[index]))

    if len(others) == 1 and others[0] < min(pixels):
        return others[0], pixels
    label = next((index for index in others if headings[index] in LABEL_HEADINGS), None)
    return label, pixels


def checked_widths(rows: Iterable[Row], width: int, first_line: int, path: Path) -> Rows:
    """Yield the rows without surplus blank cells at their ends. Each must then be as wide as the table's first line."""
    for line, cells in rows:
        while len(cells) > width and not cells[-1].strip():
            cells.pop()
        if len(cells) != width:
            raise DataError(f"{path}, line {line}: it has {len(cells)} values, but line {first_line} has {width}")
        yield line, cells


def read_rows(
    rows: Iterable[Row], pixel_columns: list[int], other_columns: dict[str, int], path: Path, delimiter: str
) -> tuple[np.ndarray, Sheet]:
    """Return a table's pixels, of shape (images, values), and a sheet of its `other_columns` (indices by heading).

    The pixels are uint8 if any is above 1, and else float32. A table may not have both fractions and values above 1.
    """
    images = []
    lines = []
    cells_by_heading: dict[str, list[str]] = {heading: [] for heading in other_columns}
    line_with_fraction = 0  # the first such line, or 0 while there is none
    line_above_one = 0
    for line, cells in rows:
        values = parse_pixels(cells, pixel_columns, f"{path}, line {line}")
        as_bytes = values.astype(np.uint8)
        has_fraction = not (as_bytes == values).all()
        images.append(values if has_fraction else as_bytes)
        if not line_with_fraction and has_fraction:
            line_with_fraction = line
        if not line_above_one and values.max() > 1:
            line_above_one = line
        if line_with_fraction and line_above_one:
            raise DataError(
                f"{path}: line {line_with_fraction} has a fractional pixel and line {line_above_one} one above 1; "
                "pixels must be whole numbers from 0 to 255, or all lie between 0 and 1"
            )
        lines.append(line)
        for heading, index in other_columns.items():
            cells_by_heading[heading].append(cells[index])
    if not images:
        raise DataError(f"{path} is empty: it has only a header")
    pixels = np.stack(images)
    if not line_above_one:
        pixels = pixels.astype(np.float32)
    return pixels, Sheet(path, delimiter, lines, cells_by_heading)


def parse_pixels(cells: list[str], pixel_columns: list[int], location: str) -> np.ndarray:
    """Return one row's pixels as float32. Any that is not a number from 0 to 255 is an error at that `location`."""
    try:
        values = np.array([cells[index] for index in pixel_columns], np.float32)
    except ValueError:
        values = np.array([parse_pixel(cells[index]) for index in pixel_columns], np.float32)
    is_valid = (values >= 0) & (values <= 255)
    if not is_valid.all():
        column = pixel_columns[is_valid.argmin()]
        raise DataError(f"{location}, column {column + 1}: expected a pixel from 0 to 255, found {cells[column]!r:.40}")
    return values


def parse_pixel(cell: str) -> float:
    """Return the number in a cell, or NaN. No pixel reaches a thousand, so a comma is a decimal mark."""
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return math.nan


def as_images(pixels: np.ndarray, options: ReadOptions, path: Path) -> np.ndarray:
    """Return flat rows of pixels as NCHW images.

    A row may hold its colours plane by plane (NCHW) or pixel by pixel (NHWC). `options.layout` must say which.
    `path` is the table's file, for that error.
    """
    # `column_roles` has already checked that a shape fits, so the zeros are never used.
    channels, height, width = image_shape_for(pixels.shape[1], options) or (0, 0, 0)
    readings = {
        "NCHW": pixels.reshape(-1, channels, height, width),
        "NHWC": pixels.reshape(-1, height, width, channels).transpose(0, 3, 1, 2),
    }
    if channels > 1 and not options.layout:
        raise DataError(
            f"{path} does not say how its colours are ordered. Give --layout NCHW if a row has all the reds first, or "
            "--layout NHWC if it has red, green and blue for each pixel in turn"
        )
    return readings[options.layout or "NCHW"]


def labelled_split(images: np.ndarray, sheet: Sheet, requested: Columns, options: ReadOptions) -> RawSplit:
    """Return a split of the NCHW `images`, with any labels and groups that a sheet's `requested` columns hold.

    `sheet` has a row for each image. `requested.target` names its columns of labels, and `requested.group` the column
    whose equal cells keep images in one split. `options.cells` says whether the task needs classes, tags or numbers. If
    the task is not known, a single column is read as classes.
    """
    split = replace(stored_split(sheet.path, images, None), is_nchw=True)
    if not requested.target:
        return split
    cell_type = options.cells
    if not cell_type and len(requested.target) == 1:
        cell_type = CLASS
    labels = columns.read_labels(sheet, requested.target, cell_type)
    if not labels.known.all():
        raise sheet.error(int(labels.known.argmin()), "the label is missing")
    groups = columns.group_keys(sheet, requested.group) if requested.group else None
    # `labels.names` names the model's outputs. For a single column of numbers it is just the heading, such as "label",
    # which would be a poor name.
    names = None if labels.names == requested.target[:1] else labels.names
    return replace(split, labels=labels.values, classes=names, groups=groups, columns=requested)


def labels_seem_last(split: RawSplit, pixels: np.ndarray) -> bool:
    """Return whether a table whose first column was read as the labels seems to have them in its last column.

    This is a heuristic for grey images. Adjacent pixels are alike, whereas a label is unlike the pixel beside it. So
    the last column must hold small whole numbers, and differ from its neighbour over twice as much as the first column
    differs from the second. `split.labels` is the first column, and `pixels` is all the others.
    """
    first_column = np.asarray(split.labels).ravel()
    # The test needs labels that are numbers without class names, and images with one channel.
    if first_column.dtype.kind not in "if" or split.classes or split.images.shape[1] > 1:
        return False
    last_column = pixels[:, -1]
    if last_column.max() > MAX_LIKELY_CLASS_NUMBER or (last_column % 1).any():
        return False
    step_after_first = np.abs(first_column - pixels[:, 0]).mean()
    step_before_last = np.abs(np.diff(pixels[:, -2:].astype(float))).mean()
    return 2 * step_after_first < step_before_last


def divide_into_splits(data: RawSplit, sheet: Sheet, targets: tuple[str, ...]) -> dict[str, RawSplit]:
    """Return a table's images by the split that its column of splits puts them in, or all as "train" without one.

    `sheet` has a row for each image in `data`. `targets` are the headings of its labels, which are never taken for the
    column of splits.
    """
    heading, row_splits = columns.find_split_column(sheet, targets)
    if not row_splits:
        return {"train": data}
    columns.check_splits(sheet, heading, row_splits, range(len(sheet.lines)))
    split_names = np.array(row_splits, str)
    return {name: select_rows(data, split_names == name) for name in np.unique(split_names).tolist()}


def select_rows(split: RawSplit, is_selected: np.ndarray) -> RawSplit:
    """Return a split with only the images, labels and groups that a boolean mask selects."""
    labels = None if split.labels is None else split.labels[is_selected]
    groups = None if split.groups is None else split.groups[is_selected]
    return replace(split, images=split.images[is_selected], labels=labels, groups=groups)
