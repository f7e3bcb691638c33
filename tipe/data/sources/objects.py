"""Reads data from Python objects: a pandas DataFrame, a pair (paths, labels), or a PyTorch-style Dataset.

The objects are recognised by their attributes, so neither pandas nor PyTorch is imported.
"""

import itertools
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Protocol, TypeGuard, cast

import numpy as np

from tipe.data.files.sheet import COLLECTION_TYPES, Sheet, as_cell
from tipe.data.options import TAGS, ReadOptions
from tipe.data.raw import RawSplit, stored_split
from tipe.data.sources import tables
from tipe.data.sources.contents import ImageListings
from tipe.data.sources.finder import Finder
from tipe.data.sources.listing import is_image
from tipe.errors import ArgumentError, DataError
from tipe.support.text import listed

TRIED_ITEMS = 24  # which are read twice. A flip of half the images then goes unnoticed once in 16 million times


class DataFrameLike(Protocol):
    """A table whose columns can be looked up by name, as a pandas DataFrame's can."""

    columns: Iterable[object]

    def __getitem__(self, name: object) -> Iterable[object]: ...


class IndexedDataset(Protocol):
    """A collection with a length and numbered items, as a PyTorch Dataset is."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> object: ...


def columns_of(source: object) -> dict[str, list[object]] | None:
    """Return a DataFrame or a pair (paths, labels) as columns by their headings, or None for any other source.

    A pair gives the columns "file" and "label". If its labels are equally long rows of numbers, it gives "file", "0",
    "1" and so on.
    """
    if hasattr(source, "columns"):
        frame = cast(DataFrameLike, source)
        return {str(name): list(frame[name]) for name in frame.columns}
    if not isinstance(source, tuple | list) or len(source) != 2:
        return None
    if not all(isinstance(half, Iterable) for half in source):
        return None
    paths, labels = source
    if isinstance(paths, str):
        return None
    first_path = next(iter(paths), None)
    if not isinstance(first_path, str | os.PathLike):
        return None

    paths = list(paths)
    labels = labels.tolist() if hasattr(labels, "tolist") else list(labels)
    if len(paths) != len(labels):
        raise DataError(f"there are {len(paths):,} paths but {len(labels):,} labels")
    if all(map(is_row_of_numbers, labels)) and len(set(map(len, labels))) == 1:
        label_columns = zip(*labels, strict=True)
        return {"file": paths} | {str(index): list(column) for index, column in enumerate(label_columns)}
    return {"file": paths, "label": labels}


def is_row_of_numbers(label: object) -> bool:
    """Return whether a label is a non-empty list, tuple, set or array that holds no strings."""
    return isinstance(label, COLLECTION_TYPES) and len(label) > 0 and not any(isinstance(item, str) for item in label)


def listings(columns: Mapping[str, list[object]], options: ReadOptions) -> ImageListings:
    """Return each split's image files and labels, from a table that is given as lists of Python values by heading.

    The values are turned into text, and read as a CSV file's cells are. The column with the most paths of existing
    images names the files. Relative paths start at the working directory.

    `options` are the user's settings for reading. `options.target` names the columns of labels, and `options.cells`
    says what those hold. If it is None and some labels are lists, they are taken for TAGS: several classes for one
    image.
    """
    cells = {heading: list(map(as_cell, values)) for heading, values in columns.items()}
    paths = {heading: list(map(absolute_if_image, column)) for heading, column in cells.items()}
    existing = {}
    for heading, column in paths.items():
        existing[heading] = [path for path in column if is_image(path) and os.path.isfile(path)]
    if not any(existing.values()):
        raise DataError(
            f"no column holds the paths of image files, from {os.getcwd()}; there are {listed(list(cells))}"
        )
    file_heading = max(existing, key=lambda heading: len(existing[heading]))
    files = existing[file_heading]
    root = Path(os.path.commonpath([os.path.dirname(file) for file in files]))
    del cells[file_heading]

    label_columns = [columns[heading] for heading in options.target or cells if heading in cells]
    if not options.cells and any(isinstance(value, COLLECTION_TYPES) for column in label_columns for value in column):
        options = replace(options, cells=TAGS)
    has_numbered_columns = list(cells) == [str(index) for index in range(len(cells))]
    if has_numbered_columns and not options.target:  # they come from rows of numbers, so all of them are targets
        options = replace(options, target=tuple(cells))

    image_names = paths[file_heading]
    # There is no file, so messages call it "the table", and give a row's index in place of its line.
    sheet = Sheet(Path("the table"), ",", range(len(image_names)), cells)
    table = tables.Table(sheet, image_names, None)
    return ImageListings(root, tables.listings([table], Finder(root, files), options))


def absolute_if_image(cell: str) -> str:
    """Return a cell that names an image file as an absolute path, with ~ expanded, and any other cell unchanged."""
    return os.path.abspath(os.path.expanduser(cell)) if is_image(cell) else cell


def is_indexed_dataset(source: object) -> TypeGuard[IndexedDataset]:
    """Return whether a source has a length and items, as a PyTorch Dataset has, and is no string, dict or array."""
    if isinstance(source, str | bytes | Mapping | np.ndarray):
        return False
    return hasattr(source, "__len__") and hasattr(source, "__getitem__")


def refuse_random_items(source: IndexedDataset) -> None:
    """Raise a DataError if one of the first items of a PyTorch-style Dataset differs from one reading to the next."""
    for index in itertools.islice(itertools.cycle(range(len(source))), TRIED_ITEMS):
        first, second = (cast(tuple[object, object], source[index]) for _ in range(2))
        if not all(np.array_equal(a, b) for a, b in zip(map(np.asarray, first), map(np.asarray, second), strict=True)):
            raise DataError(
                f"item {index} of the Dataset changes each time it is read, but loading reads it once, which would "
                "freeze its random transforms. Give the Dataset straight to Trainer.fit, which reads it in each epoch; "
                "or take those transforms out, and let tipe augment"
            )


def read_indexed_dataset(source: IndexedDataset, options: ReadOptions) -> RawSplit:
    """Return all the (image, label) items of a PyTorch-style Dataset as arrays. Each item is read once.

    A Dataset with random transforms is refused, because that one reading would freeze them.

    PIL images are resized to `options.size` and converted to `options.depth` channels, which the user or the model asks
    for. Where those are None, the first image decides. The Dataset's attribute `classes`, if any, names the classes.
    """
    from PIL import Image

    from tipe.data.images import preparing
    from tipe.data.images.sets import LARGEST_KEPT_SIDE, USUAL_SIDE

    images = []
    labels = []
    preparation = None  # how PIL images are resized and converted, which the first of them decides
    for index in range(len(source)):
        item = source[index]
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise ArgumentError(f"each item of the data must be (image, label), but item {index} is {item!r:.80}")
        image, label = item
        if isinstance(image, Image.Image):
            if preparation is None:
                # By default a small image keeps its size, and a larger one is resized to a square of USUAL_SIDE.
                is_small = max(image.size) <= LARGEST_KEPT_SIDE
                default_size = (image.height, image.width) if is_small else (USUAL_SIDE, USUAL_SIDE)
                default_channels = 1 if image.mode in ("1", "L") else 3
                height, width = options.size or default_size
                preparation = preparing.check(options.preparation_for(options.depth or default_channels, height, width))
            image = preparing.read(preparation, image)
        images.append(np.asarray(image))
        labels.append(np.asarray(label))
    refuse_random_items(source)
    class_names = getattr(source, "classes", None)
    classes = list(map(str, class_names)) if isinstance(class_names, list | tuple) else None
    split = stored_split("the data", images, labels, classes=classes)
    return replace(split, preparation=preparation, is_nchw=True) if preparation else split
