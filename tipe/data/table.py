"""CSV files with a row for each square grey image: perhaps a label, and the pixels."""

import csv
import io
import itertools
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tipe.data.idx import upright
from tipe.data.parts import Part, nchw
from tipe.data.streams import unpacked
from tipe.errors import DataError

SUFFIXES = (".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz")
LABELS = ("label", "labels", "class", "target", "digit", "category", "y")
ROW_NUMBERS = ("", "id", "imageid", "index", "unnamed: 0")

Rows = Iterator[tuple[int, list[str]]]


def read(path: Path) -> Part:
    with unpacked(path) as file:
        try:
            return upright(parse(path, rows_of(io.TextIOWrapper(file, "utf-8-sig", newline=""))), path.name)
        except UnicodeDecodeError:
            raise DataError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from None
        except csv.Error as error:
            raise DataError(f"{path} is not valid CSV: {error}") from None


def rows_of(text: io.TextIOWrapper) -> Rows:
    """Each row that is not blank, with its line number, and without empty cells at its end."""
    delimiter = max(",;\t|", key=text.read(2**16).count)
    text.seek(0)
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        while cells and not cells[-1].strip():
            cells.pop()
        if cells:
            yield reader.line_num, cells


def number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return math.nan


def is_square(count: int) -> bool:
    return count > 1 and math.isqrt(count) ** 2 == count


def columns(path: Path, line: int, first: list[str]) -> tuple[bool, int | None, list[int]]:
    """From the first row: whether it is a header, the label's column, and the pixels' columns."""
    names = [cell.strip().lower() for cell in first]
    counts = [number(name) for name in names[1:]] == list(range(1, len(names))) and len(names) > 256  # as pandas writes
    words = sum(math.isnan(number(name)) for name in names)
    header = counts or words > max(1, len(names) / 2) or not set(names).isdisjoint(LABELS[:-1])
    pixels = [i for i, name in enumerate(names) if not (header and name in ROW_NUMBERS)]
    label = next((i for i in pixels if header and names[i] in LABELS), None)
    if label is None and is_square(len(pixels) - 1):
        label = pixels[0]
    pixels = [i for i in pixels if i != label]
    if not is_square(len(pixels)):
        raise DataError(
            f"{path}, line {line}: expected a square image's pixels and perhaps a label (784 or 785 columns "
            f"for 28x28) or a header for them, but found {len(first)}, starting with {first[0]!r:.40}"
        )
    return header, label, pixels


def parse(path: Path, rows: Rows) -> Part:
    start, first = next(rows, (0, []))
    if not first:
        raise DataError(f"{path} is empty")
    header, label, pixels = columns(path, start, first)
    images, labels = [], []
    fraction = large = 0  # the first lines that have such a pixel
    for line, cells in itertools.chain([] if header else [(start, first)], rows):
        if len(cells) != len(first):
            raise DataError(f"{path}, line {line}: it has {len(cells)} values, but line {start} has {len(first)}")
        values = row_pixels(cells, pixels, f"{path}, line {line}")
        whole = values.astype(np.uint8)
        images.append(whole if (whole == values).all() else values)
        fraction, large = fraction or line * (images[-1] is values), large or line * (values.max() > 1)
        if fraction and large:
            raise DataError(
                f"{path}: line {fraction} has a fractional pixel and line {large} one above 1; "
                "pixels must be whole numbers from 0 to 255, or all lie between 0 and 1"
            )
        if label is not None:
            labels.append(cells[label].strip())
            numeric = [not math.isnan(number(text)) for text in (labels[0], labels[-1])]
            if not labels[-1] or numeric[0] != numeric[1] or (numeric[1] and number(labels[-1]) % 1):
                raise DataError(
                    f"{path}, line {line}: the label is {labels[-1]!r:.40}; labels are all whole numbers or all names"
                )
    if not images:
        raise DataError(f"{path} is empty: it has only a header")
    stack = np.stack(images)
    if label == 0 and first[0].strip().lower() not in LABELS and len(set(labels)) == 1 < len(set(stack[:, -1])):
        raise DataError(f"{path}: its first column never changes. If the labels come last, head that column `label`")
    if labels and not math.isnan(number(labels[0])):
        return Part(path, nchw(stack, path), np.array([number(text) for text in labels]))
    return Part(path, nchw(stack, path), np.array(labels) if labels else None)


def row_pixels(cells: list[str], pixels: list[int], where: str) -> np.ndarray:
    try:
        values = np.array([cells[i] for i in pixels], np.float32)
    except ValueError:
        values = np.array([number(cells[i]) for i in pixels], np.float32)
    valid = (values >= 0) & (values <= 255)
    if not valid.all():
        column = pixels[valid.argmin()]
        raise DataError(f"{where}, column {column + 1}: expected a pixel from 0 to 255, found {cells[column]!r:.40}")
    return values
