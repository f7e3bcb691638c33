"""CSV files with a row for each square grey image: perhaps a label, and the pixels."""

import csv
import io
import itertools
import math
import re
import statistics
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tipe.errors import DataError
from tipe.readers.idx import upright
from tipe.readers.parts import Part, natural, stored_part
from tipe.readers.streams import unpacked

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
    """Each row that is not blank, with its line number."""
    delimiter = max(",;\t|", key=text.read(2**16).count)
    text.seek(0)
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        if any(map(str.strip, cells)):
            yield reader.line_num, cells


def number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return math.nan


def is_square(count: int) -> bool:
    return count > 1 and math.isqrt(count) ** 2 == count


def is_title(row: tuple[int, list[str]]) -> bool:
    return sum(map(bool, row[1])) < 4 and math.isnan(number(row[1][0]))


def columns(where: str, first: list[str]) -> tuple[bool, int | None, list[int]]:
    """From the first row: whether it is a header, the label's column, and the pixels' columns in order."""
    names = [cell.strip().lower() for cell in first]
    last = int(names[-1]) if names[-1].isdecimal() else 0
    counts = last > 255 and names[-256:] == list(map(str, range(last - 255, last + 1)))  # as pandas writes
    words = sum(math.isnan(number(name)) for name in names)
    header = counts or words > max(1, len(names) / 2) or not set(names).isdisjoint(LABELS[:-1])
    pixels, label = list(range(len(names))), None
    if header:  # pixels have names that differ only in their numbers, such as pixel0 or 1x1
        forms = [re.sub(r"\d+", "0", name) for name in names]
        usual = statistics.mode(forms)
        pixels = sorted((i for i in pixels if forms[i] == usual), key=lambda i: natural(names[i]))
        others = [i for i, name in enumerate(names) if forms[i] != usual and name not in ROW_NUMBERS]
        label = next((i for i in others if names[i] in LABELS or others == [0]), None)
    if label is None and is_square(len(pixels) - 1):
        label = pixels.pop(0)
    if not is_square(len(pixels)):
        raise DataError(
            f"{where}: expected a square image's pixels and perhaps a label (784 or 785 columns for 28x28), but found "
            f"{len(pixels)} {'columns named alike' if header else 'columns'} in a row that starts with {first[0]!r:.40}"
        )
    return header, label, pixels


def parse(path: Path, rows: Rows) -> Part:
    start, first = next(itertools.dropwhile(is_title, rows), (0, []))
    if not first:
        raise DataError(f"{path} holds no rows of pixels")
    while not first[-1].strip():
        first.pop()
    header, label, pixels = columns(f"{path}, line {start}", first)
    images, labels = [], {}
    fraction = large = 0  # the first lines that have such a pixel
    for line, cells in itertools.chain([] if header else [(start, first)], rows):
        while len(cells) > len(first) and not cells[-1].strip():
            cells.pop()
        if len(cells) != len(first):
            raise DataError(f"{path}, line {line}: it has {len(cells)} values, but line {start} has {len(first)}")
        values = row_pixels(cells, pixels, f"{path}, line {line}")
        whole = values.astype(np.uint8)
        images.append(whole if (whole == values).all() else values)
        if not fraction and images[-1] is values:
            fraction = line
        if not large and values.max() > 1:
            large = line
        if fraction and large:
            raise DataError(
                f"{path}: line {fraction} has a fractional pixel and line {large} one above 1; "
                "pixels must be whole numbers from 0 to 255, or all lie between 0 and 1"
            )
        if label is not None:
            labels[line] = cells[label].strip()
    if not images:
        raise DataError(f"{path} is empty: it has only a header")
    stack, found = np.stack(images), checked_labels(path, labels) if labels else None
    if found is not None and first[0].strip().lower() not in LABELS and label == 0 and seems_last(found, stack):
        raise DataError(f"{path}: it seems that the labels come last. Add a header that names their column `label`")
    return stored_part(path, stack if large else stack.astype(np.float32), found)


def seems_last(labels: np.ndarray, pixels: np.ndarray) -> bool:
    """Whether the first column is close to its neighbour, as a pixel is, and the last is not."""
    if labels.dtype.kind not in "if" or pixels[:, -1].max() > 99 or (pixels[:, -1] % 1).any():
        return False
    return 2 * np.abs(labels - pixels[:, 0]).mean() < np.abs(np.diff(pixels[:, -2:].astype(float))).mean()


def checked_labels(path: Path, labels: dict[int, str]) -> np.ndarray:
    """Numbers if most are, and otherwise names. They are integers only if none is written with a point."""
    numbers = np.array([number(text) for text in labels.values()])
    numeric = np.isnan(numbers).mean() <= 0.5
    for line, text in labels.items():
        if not (math.isfinite(number(text)) if numeric else text):
            expected = "a number, as on most lines" if numeric else "a name"
            raise DataError(f"{path}, line {line}: the label is {text!r:.40}, not {expected}")
    if not numeric:
        return np.array(list(labels.values()))
    return numbers.astype(np.int64) if all(re.fullmatch(r"[+-]?\d{1,15}", t) for t in labels.values()) else numbers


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
