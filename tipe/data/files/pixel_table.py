"""CSV files with a row for each image: its pixels, and perhaps a label."""

import itertools
import math
import re
import statistics
from dataclasses import replace
from pathlib import Path

import numpy as np

from tipe.data.files import columns
from tipe.data.files.idx import upright
from tipe.data.files.sheet import Rows, Sheet, is_number, rows_of
from tipe.data.options import CLASS, ReadOptions
from tipe.data.raw import RawSplit, natural, stored_split
from tipe.data.sources.listing import is_image
from tipe.errors import DataError
from tipe.graph.card import Columns
from tipe.support.terminal import note

LABELS = (*columns.LABELS, "y")  # of which the last may also be a label itself, as in a set of letters
MANY_PIXELS = 16  # a table of labels seldom has so many numbered columns, or numbers in a cell
PACKED = re.compile(rf"[\s\[]*([-+.\deE]+,?\s+){{{MANY_PIXELS - 1}}}[-+.,\deE\s]+\]?\s*")


def holds_pixels(path: Path) -> bool:
    """Rather than the names of pictures."""
    with rows_of(path) as (rows, _):
        first = [cells for _, cells in itertools.islice(itertools.dropwhile(is_title, rows), 2)]
    if not first or packed_column(first[-1]) is not None:
        return bool(first)
    return sum(map(is_number, first[-1])) >= MANY_PIXELS and not any(is_image(cell.strip()) for cell in first[-1])


def read(path: Path, options: ReadOptions) -> dict[str, RawSplit]:
    with rows_of(path) as (rows, delimiter):
        parts = parse(path, delimiter, unpacked(itertools.dropwhile(is_title, rows)), options)
    return {name: upright(part, path.name) for name, part in parts.items()}


def is_title(row: tuple[int, list[str]]) -> bool:
    cells = row[1]
    is_header = any(cell.strip().lower() in ("pixels", "image", "data") for cell in cells)
    return sum(map(bool, cells)) < 4 and not (is_number(cells[0]) or is_header or packed_column(cells) is not None)


def packed_column(cells: list[str]) -> int | None:
    return next((i for i, cell in enumerate(cells) if len(cell) > MANY_PIXELS and PACKED.fullmatch(cell)), None)


def unpacked(rows: Rows) -> Rows:
    """Where one cell holds all the pixels, they get a column each."""
    first = list(itertools.islice(rows, 2))
    place = packed_column(first[-1][1]) if first else None
    if place is None:
        yield from itertools.chain(first, rows)
        return

    def pixels(cells: list[str]) -> list[str]:
        return "".join(cells[place : place + 1]).replace(",", " ").strip().strip("[]").split()

    numbered = [f"pixel {i}" for i in range(len(pixels(first[-1][1])))]
    if packed_column(first[0][1]) is not None:
        label = 1 if place == 0 else 0
        first.insert(0, (first[0][0], ["label" if i == label else "" for i in range(len(first[0][1]))]))
    for number, (line, cells) in enumerate(itertools.chain(first, rows)):
        yield line, [*cells[:place], *cells[place + 1 :], *(pixels(cells) if number else numbered)]


def shape_of(count: int, options: ReadOptions) -> tuple[int, int, int] | None:
    """Channels, height and width: the size that was given if it has so many pixels, or else a square."""
    for channels in [options.depth, 1] if options.depth else [1, 3]:
        side = math.isqrt(count // channels)
        for size in filter(None, [options.size, (side, side) if channels in (1, options.depth) else None]):
            if count > 1 and channels * math.prod(size) == count:
                return channels, *size
    return None


def layout_of(where: str, first: list[str], options: ReadOptions) -> tuple[bool, int | None, list[int]]:
    """From the first row: whether it is a header, the label's column, and the pixels' columns in order."""
    names = [cell.strip().lower() for cell in first]
    last = int(names[-1]) if names[-1].isdecimal() else 0
    counts = last > 255 and names[-256:] == list(map(str, range(last - 255, last + 1)))  # as pandas writes
    words = sum(not is_number(name) for name in names)
    header = counts or words > max(1, len(names) / 2) or not set(names).isdisjoint(columns.LABELS)
    pixels, label = list(range(len(names))), None
    if header:  # pixels have names that differ only in their numbers, such as pixel0 or 1x1
        forms = [re.sub(r"\d+", "0", name) for name in names]
        usual = statistics.mode(forms)
        pixels = sorted((i for i in pixels if forms[i] == usual), key=lambda i: natural(names[i]))
        unused = (*columns.ROW_NUMBERS, *columns.SPLIT_HEADINGS)
        others = [i for i, name in enumerate(names) if forms[i] != usual and name not in unused]
        label = next((i for i in others if names[i] in LABELS or (others == [i] and i < min(pixels))), None)
    whole, rest = (shape_of(count, options) for count in (len(pixels), len(pixels) - 1))
    if label is None and rest and (not whole or rest[1:] == options.size):
        label = pixels.pop(0)
    if not shape_of(len(pixels), options):
        raise DataError(
            f"{where}: expected a square image's pixels and perhaps a label (784 or 785 columns for 28x28), but found "
            f"{len(pixels)} {'columns named alike' if header else 'columns'} in a row that starts with {first[0]!r:.40}"
            ". Give any other shape as --image-size HxW, with --channels 3 for colour"
        )
    return header, label, pixels


def parse(path: Path, delimiter: str, rows: Rows, options: ReadOptions) -> dict[str, RawSplit]:
    start, first = next(rows, (0, []))
    if not first:
        advice = "a table of labels must name pictures beside it, and `predict` takes their folder instead"
        raise DataError(f"{path} holds no rows of pixels; {advice}")
    while not first[-1].strip():
        first.pop()
    header, label, pixels = layout_of(f"{path}, line {start}", first, options)
    others = {first[i].strip() if header else "label": i for i in sorted(set(range(len(first))) - set(pixels))}
    images, lines, cells_by_name = [], [], {name: list[str]() for name in others}
    fraction = large = 0  # the first lines that have such a pixel
    for line, cells in itertools.chain([] if header else [(start, first)], rows):
        while len(cells) > len(first) and not cells[-1].strip():
            cells.pop()
        if len(cells) != len(first):
            raise DataError(f"{path}, line {line}: it has {len(cells)} values, but line {start} has {len(first)}")
        values = row_pixels(cells, pixels, f"{path}, line {line}")
        whole = values.astype(np.uint8)
        images.append(whole if (whole == values).all() else values)
        fraction, large = fraction or (line if images[-1] is values else 0), large or (line if values.max() > 1 else 0)
        if fraction and large:
            raise DataError(
                f"{path}: line {fraction} has a fractional pixel and line {large} one above 1; "
                "pixels must be whole numbers from 0 to 255, or all lie between 0 and 1"
            )
        lines.append(line)
        for name, place in others.items():
            cells_by_name[name].append(cells[place])
    if not images:
        raise DataError(f"{path} is empty: it has only a header")
    stack, sheet = np.stack(images), Sheet(path, delimiter, lines, cells_by_name)
    asked = columns.asked_columns(list(others), options, path)
    asked = Columns(asked.target or tuple(name for name, place in others.items() if place == label), asked.group)
    found = labelled(sheet, shaped(stack if large else stack.astype(np.float32), options, path), asked, options)
    if label == 0 and first[0].strip().lower() not in LABELS and len(others) == 1 and seems_last(found, stack):
        raise DataError(f"{path}: it seems that the labels come last. Add a header that names their column `label`")
    heading, parts = columns.splits_column(sheet, asked.target) if options.has_splits else (None, None)
    columns.check_splits(sheet, heading, parts, range(len(lines)))
    places = np.array(parts or ["train"], str)
    return {name: rows_at(found, places == name) if parts else found for name in np.unique(places).tolist()}


def labelled(sheet: Sheet, images: np.ndarray, asked: Columns, options: ReadOptions) -> RawSplit:
    part = replace(stored_split(sheet.path, images, None), is_nchw=True)
    if not asked.target:
        return part
    labels = columns.labels_in(sheet, asked.target, options.cells or (CLASS if len(asked.target) == 1 else None))
    if not labels.known.all():
        raise sheet.error(int(labels.known.argmin()), "the label is missing")
    groups = columns.group_keys(sheet, asked.group) if asked.group else None
    names = None if labels.names == asked.target[:1] else labels.names  # "label" would be no name for a value
    return replace(part, labels=labels.values, classes=names, groups=groups, columns=asked)


def rows_at(part: RawSplit, rows: np.ndarray) -> RawSplit:
    arrays = {name: getattr(part, name) for name in ("images", "labels", "groups")}
    return replace(part, **{name: array[rows] for name, array in arrays.items() if array is not None})


def shaped(rows: np.ndarray, options: ReadOptions, path: Path) -> np.ndarray:
    """NCHW. Colours may follow one another by pixel or by plane; only one reading makes neighbours alike."""
    channels, height, width = shape_of(rows.shape[1], options) or (0, 0, 0)
    readings = {
        "NCHW": rows.reshape(-1, channels, height, width),
        "NHWC": rows.reshape(-1, height, width, channels).transpose(0, 3, 1, 2),
    }
    if options.layout or channels == 1:
        return readings[options.layout or "NCHW"]

    def roughness(name: str) -> float:
        return sum(np.abs(np.diff(readings[name][:100].astype(np.float32), axis=axis)).sum() for axis in (2, 3))

    layout = min(readings, key=roughness)
    note(f"the colours in {path} seem to be laid out as {layout}; --layout overrides that")
    return readings[layout]


def seems_last(part: RawSplit, pixels: np.ndarray) -> bool:
    """Whether the first column is close to its neighbour, as a pixel is, and the last is not."""
    labels = np.asarray(part.labels).ravel()
    if labels.dtype.kind not in "if" or part.classes or part.images.shape[1] > 1:
        return False
    if pixels[:, -1].max() > 99 or (pixels[:, -1] % 1).any():
        return False
    return 2 * np.abs(labels - pixels[:, 0]).mean() < np.abs(np.diff(pixels[:, -2:].astype(float))).mean()


def row_pixels(cells: list[str], pixels: list[int], where: str) -> np.ndarray:
    """No pixel has thousands, so a comma in one is decimal."""
    try:
        values = np.array([cells[i] for i in pixels], np.float32)
    except ValueError:
        values = np.array([pixel(cells[i]) for i in pixels], np.float32)
    valid = (values >= 0) & (values <= 255)
    if not valid.all():
        column = pixels[valid.argmin()]
        raise DataError(f"{where}, column {column + 1}: expected a pixel from 0 to 255, found {cells[column]!r:.40}")
    return values


def pixel(cell: str) -> float:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return math.nan
