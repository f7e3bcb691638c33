"""Unlabelled input for a model: picture files, folders of them, PIL images, and the images in data files."""

import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from tipe.errors import DataError
from tipe.graph.preparation import Preparation
from tipe.readers import pictures
from tipe.readers.listing import is_picture, pictures_under
from tipe.readers.parts import nchw
from tipe.readers.stored import read_file
from tipe.support.files import as_path, reading

PICTURE_STARTS = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"RIFF", b"BM")
Item = str | Image.Image


class Sample(NamedTuple):
    file: str
    index: int | None  # type: ignore[assignment]  # its place, in a file that holds many
    image: np.ndarray


def as_items(files: Any) -> list[Item]:
    """Names and PIL images, from one or from several."""
    files = files if isinstance(files, Iterable) and not isinstance(files, str) else [files]
    return [file if isinstance(file, Image.Image) else str(as_path(file)) for file in files]


def read_pictures(record: Preparation, items: list[Item]) -> Iterator[np.ndarray]:
    return pictures.in_parallel(functools.partial(pictures.read, pictures.check(record)), items, "reading")


def samples(files: Any, record: Callable[[], Preparation], fits: Callable[[np.ndarray], bool]) -> Iterator[Sample]:
    """The images, prepared as `record` says. Stored ones are left alone if they fit."""
    items = [found for item in as_items(files) for found in unfolded(item)]
    single = list(map(holds_picture, items))
    wanted = [item for item, is_single in zip(items, single, strict=True) if is_single]
    decoded = read_pictures(record(), wanted) if wanted else iter([])
    for item, is_single in zip(items, single, strict=True):
        name = item if isinstance(item, str) else str(getattr(item, "filename", ""))
        if is_single:
            yield Sample(name, None, next(decoded))
            continue
        parts = read_file(Path(name))
        part = parts.get("test") or next(iter(parts.values()))
        images = part.images if part.is_nchw else nchw(part.images, name, fits=fits)
        images = images if fits(images) else pictures.prepared_array(record(), images, name)
        yield from (Sample(name, index, image) for index, image in enumerate(images))


def unfolded(item: Item) -> list[Any]:
    if not (isinstance(item, str) and Path(item).is_dir()):
        return [item]
    if not (files := pictures_under(Path(item))):
        raise DataError(f"{item} holds no pictures")
    return files


def holds_picture(item: Item) -> bool:
    if not isinstance(item, str) or is_picture(item):
        return True
    with reading(item) as stream:
        return stream.read(4).startswith(PICTURE_STARTS)
