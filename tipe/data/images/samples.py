"""Unlabelled input for a model: picture files, folders of them, PIL images, and the images in data files."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from tipe.data.files import sheet
from tipe.data.files.stored import read_file
from tipe.data.images import preparing as pictures
from tipe.data.images.decoding import DAMAGE, Page, pages_of
from tipe.data.images.frames import frames_of, is_moving
from tipe.data.images.parallel import Failure, complaint, in_parallel
from tipe.data.options import ReadOptions
from tipe.data.raw import nchw
from tipe.data.sources.archives import is_archive, unpacked_folder
from tipe.data.sources.listing import VIDEOS, images_under, is_image
from tipe.errors import DataError, ShapeError
from tipe.graph.preparation import TILE, Preparation
from tipe.support.files import as_path, reading
from tipe.support.terminal import note

IMAGE_START = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF|BM|....ftyp|II\*\0|MM\0\*", re.DOTALL)
Item = str | Image.Image


class Sample(NamedTuple):
    file: str
    index: int | None  # type: ignore[assignment]  # its place, in a file that holds many
    image: np.ndarray
    name: str  # its path inside the folder that was given, or else its file's name

    @property
    def source(self) -> dict[str, Any]:
        """The start of its record."""
        return {"file": self.file} if self.index is None else {"file": self.file, "index": self.index}


def as_items(files: Any) -> list[Item]:
    """Names and PIL images, from one or from several."""
    files = files if isinstance(files, Iterable) and not isinstance(files, str) else [files]
    return [file if isinstance(file, Image.Image) else str(as_path(file)) for file in files]


def read_images(record: Preparation, items: list[Item]) -> Iterator[np.ndarray | Failure]:
    read = functools.partial(pictures.read, pictures.check(record))
    return in_parallel(read, items, "reading", are_large=record.resize == TILE)


def samples(files: Any, record: Callable[[], Preparation], fits: Callable[[np.ndarray], bool]) -> Iterator[Sample]:
    """The images, prepared as `record` says. Stored ones are left alone if they fit.

    A bad picture in a folder gets a note. One that was asked for by name is an error, once the rest are done.
    """
    items = [
        (page, found is item, root)
        for item in as_items(files)
        for root, inside in [unfolded(item)]
        for found in inside
        for page in paged(found)
    ]
    single = [holds_image(item) for item, *_ in items]
    wanted = [item for (item, *_), is_single in zip(items, single, strict=True) if is_single]
    decoded, failures, is_error = read_images(record(), wanted) if wanted else iter([]), [], False
    for (item, is_named, root), is_single in zip(items, single, strict=True):
        name = (
            item.path
            if isinstance(item, Page)
            else item
            if isinstance(item, str)
            else str(getattr(item, "filename", ""))
        )
        if is_single:
            found: Iterable[tuple[int | None, Any]] = [(item.number if isinstance(item, Page) else None, next(decoded))]
        else:
            found = enumerate(
                moving_images(name, record()) if is_moving(name) else stored_images(Path(name), record, fits)
            )
        for index, image in found:
            if isinstance(image, Failure):
                failures.append(image)
                is_error = is_error or is_named
            else:
                yield Sample(
                    name, index, image, Path(os.path.relpath(name, root)).as_posix() if root else Path(name).name
                )
    if is_error or 0 < len(failures) == len(items):
        raise DataError(complaint(failures, len(items)))
    if failures:
        note(complaint(failures, len(items), ", and are left out"))


def paged(item: Item) -> Sequence[Item]:
    return pages_of(item) if isinstance(item, str) else [item]


def moving_images(file: str, record: Preparation) -> Iterator[np.ndarray | Failure]:
    try:
        yield from (pictures.decoded(pictures.check(record), frame) for frame in frames_of(file))
    except DAMAGE as error:
        yield Failure(file, getattr(error, "strerror", None) or str(error))


def stored_images(path: Path, record: Callable[[], Preparation], fits: Callable[[np.ndarray], bool]) -> np.ndarray:
    options = ReadOptions(has_splits=False)
    with contextlib.suppress(ShapeError):  # from a model that takes no pictures
        options = replace(options, preparation=record())
    parts = read_file(path, options)
    part = parts.get("test") or next(iter(parts.values()))
    images = part.images if part.is_nchw else nchw(part.images, path, fits=fits)
    return images if fits(images) else pictures.prepared_array(record(), images, path)


def unfolded(item: Item) -> tuple[Path | None, list[Any]]:
    """Return a folder, or an archive's copy, with the files in it; or None with any other item."""
    if not isinstance(item, str) or not (Path(item).is_dir() or is_archive(Path(item))):
        return None, [item]
    folder = Path(item) if Path(item).is_dir() else unpacked_folder(Path(item))
    if not (files := images_under(folder, also=VIDEOS)) and folder == Path(item):
        raise DataError(f"{item} holds no pictures")
    return (folder, files) if files else (None, [item])  # which may be CIFAR-10


def holds_image(item: Item) -> bool:
    if isinstance(item, str) and is_moving(item):
        return False
    if not isinstance(item, str) or is_image(item):
        return True
    with reading(item) as stream:
        return bool(IMAGE_START.match(stream.read(8))) and not item.lower().endswith(sheet.SUFFIXES)
