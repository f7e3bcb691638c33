"""Data in Python objects: a DataFrame, (paths, labels), or a torch-style Dataset. Neither library is imported."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tipe.data.files.sheet import SEVERAL, Sheet, as_cell
from tipe.data.options import TAGS, ReadOptions
from tipe.data.raw import Listing, RawSplit, stored_split
from tipe.data.sources import tables
from tipe.data.sources.finder import Finder
from tipe.data.sources.listing import is_image
from tipe.errors import ArgumentError, DataError
from tipe.support.text import listed


def columns_of(source: Any) -> dict[str, list[Any]] | None:
    """Those of a DataFrame, or of (paths, labels)."""
    if hasattr(source, "columns"):
        return {str(name): list(source[name]) for name in source.columns}
    if not (isinstance(source, tuple | list) and len(source) == 2 and all(isinstance(x, Iterable) for x in source)):
        return None
    paths, labels = source
    if isinstance(paths, str) or not isinstance(next(iter(paths), None), str | os.PathLike):
        return None
    paths, labels = list(paths), labels.tolist() if hasattr(labels, "tolist") else list(labels)
    if len(paths) != len(labels):
        raise DataError(f"there are {len(paths):,} paths but {len(labels):,} labels")
    are_rows = all(isinstance(row, SEVERAL) and len(row) and not any(isinstance(x, str) for x in row) for row in labels)
    if are_rows and len(set(map(len, labels))) == 1:
        return {"file": paths} | {str(i): list(column) for i, column in enumerate(zip(*labels, strict=True))}
    return {"file": paths, "label": labels}


def listings(columns: Mapping[str, list[Any]], options: ReadOptions) -> tuple[Path, dict[str, Listing]]:
    """The folder that the pictures lie under, and the parts. The columns mean what they would in a CSV file."""
    cells = {name: list(map(as_cell, values)) for name, values in columns.items()}
    paths = {
        name: [os.path.abspath(os.path.expanduser(c)) if is_image(c) else c for c in cells[name]] for name in cells
    }
    found = {name: [path for path in paths[name] if is_image(path) and os.path.isfile(path)] for name in cells}
    if not any(found.values()):
        raise DataError(
            f"no column holds the paths of picture files, from {os.getcwd()}; there are {listed(list(cells))}"
        )
    name = max(found, key=lambda name: len(found[name]))
    finder = Finder(Path(os.path.commonpath(list(map(os.path.dirname, found[name])))), found[name])
    del cells[name]
    labels = [columns[heading] for heading in options.target or cells if heading in cells]
    if not options.cells and any(isinstance(value, SEVERAL) for column in labels for value in column):
        options = replace(options, cells=TAGS)
    if list(cells) == [str(i) for i in range(len(cells))]:  # rows of targets
        options = replace(options, target=options.target or tuple(cells))
    sheet = Sheet(Path("the table"), ",", range(len(paths[name])), cells)
    return finder.root, tables.listings([tables.Table(sheet, paths[name], None)], finder, options)


def is_indexed(source: Any) -> bool:
    is_plain = isinstance(source, str | bytes | Mapping | np.ndarray)
    return hasattr(source, "__len__") and hasattr(source, "__getitem__") and not is_plain


def split_of_items(source: Any, options: ReadOptions) -> RawSplit:
    """Each item is read once, as (image, label). A PIL image is prepared as a picture file is."""
    from PIL import Image

    from tipe.data.images import preparing as pictures
    from tipe.data.images.sets import LARGEST_KEPT, USUAL_SIDE

    images, labels, record = [], [], None
    for index in range(len(source)):
        if not (isinstance(item := source[index], tuple | list) and len(item) == 2):
            raise ArgumentError(f"each item of the data must be (image, label), but item {index} is {item!r:.80}")
        image, label = item
        if isinstance(image, Image.Image):
            own = (image.height, image.width) if max(image.size) <= LARGEST_KEPT else (USUAL_SIDE, USUAL_SIDE)
            channels = options.depth or (1 if image.mode in ("1", "L") else 3)
            record = record or pictures.check(options.preparation_for(channels, *(options.size or own)))
            image = pictures.read(record, image)
        images.append(np.asarray(image))
        labels.append(np.asarray(label))
    names = getattr(source, "classes", None)
    classes = list(map(str, names)) if isinstance(names, list | tuple) else None
    part = stored_split("the data", images, labels, classes=classes)
    return replace(part, preparation=record, is_nchw=True) if record else part
