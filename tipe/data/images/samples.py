"""Reads unlabelled input for prediction: image files, folders, archives, videos, Pillow images and data files."""

import contextlib
import functools
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import Image

from tipe.data.arrays import as_images
from tipe.data.files import sheet
from tipe.data.files.stored import read_file
from tipe.data.images import preparing
from tipe.data.images.decoding import DAMAGE, InMemory, Page, pages_of
from tipe.data.images.frames import frames_of, is_video_or_animation, timing_of
from tipe.data.images.parallel import Failure, failure_message, in_parallel
from tipe.data.images.preparing import MODE_FOR_CHANNELS
from tipe.data.options import ReadOptions
from tipe.data.raw import nchw
from tipe.data.sources.archives import is_archive, unpacked_folder
from tipe.data.sources.listing import VIDEOS, images_under, is_image
from tipe.errors import ArgumentError, DataError, ShapeError
from tipe.graph.preparation import TILE, Preparation
from tipe.support.files import PathLike, as_path, reading
from tipe.support.terminal import note, with_progress
from tipe.support.text import printable

IMAGE_SIGNATURE = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF|BM|....ftyp|II\*\0|MM\0\*", re.DOTALL)

Item = str | Image.Image  # a path, an image file that is `InMemory`, or a Pillow image
Given = PathLike | Image.Image | bytes | BinaryIO | np.ndarray
OneOrManyItems = Given | Iterable[Given]


class Sample(NamedTuple):
    """One prepared image to predict on, and where it came from.

    Attributes:
        file: The path of its file. It is empty for a Pillow image that has none.
        index: Its frame, page or row, if the file holds many images.
        image: Its CHW pixels.
        name: Its file's path inside the folder that was given, or else its file's name.
    """

    file: str
    index: int | None  # type: ignore[assignment]  # it hides tuple.index
    image: np.ndarray
    name: str

    @property
    def source(self) -> dict[str, object]:
        """The fields that identify the sample at the start of its prediction: "file", and "index" if it has one."""
        return {"file": self.file} if self.index is None else {"file": self.file, "index": self.index}


class ListedItem(NamedTuple):
    """An `item` to read, and the `folder` that it was found in, which is None if the user gave the item itself."""

    item: Item
    folder: Path | None

    @property
    def file(self) -> str:
        """The item's path, without any page number. It is empty for a Pillow image that has no file."""
        if isinstance(self.item, Page):
            return self.item.path
        if isinstance(self.item, str):
            return str(self.item)
        return str(getattr(self.item, "filename", ""))

    def sample(self, index: int | None, image: np.ndarray) -> Sample:
        """Return an `image` that was read from this item as a sample, named by its path inside the given folder.

        `index` is its frame, page or row, if the file holds many images.
        """
        name = Path(os.path.relpath(self.file, self.folder)).as_posix() if self.folder else Path(self.file).name
        return Sample(self.file, index, image, name)


def as_items(files: OneOrManyItems) -> list[Item]:
    """Return what the user gave as a list of items: paths as strings, files in memory, and Pillow images."""
    is_one = isinstance(files, str | bytes | bytearray | memoryview | np.ndarray) or hasattr(files, "read")
    several = files if isinstance(files, Iterable) and not is_one else [files]
    return [item for given in several for item in items_in(given)]


def items_in(given: Any) -> list[Item]:
    """Return the item for one thing that the user gave, or an item for each image in an array."""
    if isinstance(given, Image.Image):
        return [given]
    if isinstance(given, np.ndarray):
        return [as_8_bit_image(image) for image in chw_images(given)]
    if isinstance(given, bytes | bytearray | memoryview):
        return [InMemory("", bytes(given))]
    if hasattr(given, "read"):
        if isinstance(given, io.TextIOBase):
            raise ArgumentError('an image file must be opened in binary mode, with "rb"')
        name = getattr(given, "name", "")
        return [InMemory(name if isinstance(name, str) else "", given.read())]
    return [str(as_path(given))]


def chw_images(array: np.ndarray) -> np.ndarray:
    """Return an array of one image or a batch of them, with the channels first, last or absent, as NCHW."""
    images = as_images(array)
    if images.ndim == 3 and MODE_FOR_CHANNELS.keys().isdisjoint(images.shape[::2]):  # several grey images
        images = images[:, None]
    if not 2 <= images.ndim <= 4 or not images.size:
        raise DataError(f"expected an image or a batch of images, found an array of shape {array.shape}")
    images = nchw(images.reshape((1,) * (4 - images.ndim) + images.shape), "the array")
    if images.shape[1] not in MODE_FOR_CHANNELS:
        raise DataError(f"images have 1, 3 or 4 channels, first or last, but the array has the shape {array.shape}")
    return images


def as_8_bit_image(image: np.ndarray) -> Image.Image:
    """Return a CHW image of bytes, or of floats from 0 to 1, as a Pillow image of 8 bits."""
    if image.dtype == np.uint8:
        return preparing.as_pil_image(image)
    if not (image.min() >= 0 and image.max() <= 1):
        raise DataError(
            f"an image of floats must run from 0 to 1, not from {image.min():g} to {image.max():g}; "
            "model.predict takes any values, as they are"
        )
    return preparing.as_pil_image((255 * image).round().astype(np.uint8))


def read_images(preparation: Preparation, items: list[Item]) -> Iterator[np.ndarray | Failure]:
    """Yield each item as a prepared CHW image, or a `Failure` if it cannot be read. They are read in parallel.

    `preparation` gives the size and channels. Images that are to be tiled keep their full size, so few are read at
    once.
    """
    read = functools.partial(preparing.read, preparing.check(preparation))
    return in_parallel(read, items, "reading", are_large=preparation.resize == TILE)


def samples(
    files: OneOrManyItems, get_preparation: Callable[[], Preparation], fits: Callable[[np.ndarray], bool]
) -> Iterator[Sample]:
    """Yield every image in `files`, prepared for a model. An unreadable image in a folder is left out with a note.

    Args:
        files: Image files, folders, archives, videos, data files such as .npz, Pillow images, the bytes of image
            files, open ones, or arrays.
        get_preparation: Returns how to prepare an image. It is called only when needed, because it raises a ShapeError
            for a model that takes no images.
        fits: Returns whether the model accepts a batch as it is. The arrays in a data file are then left unchanged.

    Raises:
        DataError: After the other images, if a file that the user named cannot be read, or if none can.
    """
    entries = list_items(files)
    are_single = [is_single_image(entry.item) for entry in entries]
    single_items = [entry.item for entry, is_single in zip(entries, are_single, strict=True) if is_single]
    # Still images are read ahead in parallel, and the loop below takes them in the same order.
    single_images = read_images(get_preparation(), single_items) if single_items else iter([])

    failures = []
    a_named_file_failed = False
    for entry, is_single in zip(entries, are_single, strict=True):
        indexed_images: Iterable[tuple[int | None, np.ndarray | Failure]]
        if is_single:
            page_number = entry.item.number if isinstance(entry.item, Page) else None
            indexed_images = [(page_number, next(single_images))]
        elif is_video_or_animation(entry.file):
            indexed_images = enumerate(prepared_frames(entry.file, get_preparation()))
        else:
            indexed_images = enumerate(images_in_data_file(Path(entry.file), get_preparation, fits))
        for index, image in indexed_images:
            if isinstance(image, Failure):
                failures.append(image)
                a_named_file_failed |= entry.folder is None
            else:
                yield entry.sample(index, image)

    if not failures:
        return
    if a_named_file_failed or len(failures) == len(entries):
        raise DataError(failure_message(failures, len(entries)))
    note(failure_message(failures, len(entries), ", and are left out"))


def list_items(files: OneOrManyItems) -> list[ListedItem]:
    """Return all that is to be read, with folders and archives expanded to their files, and TIFF stacks to pages."""
    entries = []
    for given in as_items(files):
        folder, items = folder_and_contents(given)
        for item in items:
            pages: Sequence[Item] = pages_of(item) if isinstance(item, str) else [item]
            entries += [ListedItem(page, folder) for page in pages]
    return entries


def folder_and_contents(item: Item) -> tuple[Path | None, Sequence[Item]]:
    """Return a folder, or an archive's unpacked copy, with its images and videos; or else (None, [item])."""
    if isinstance(item, Image.Image | InMemory):
        return None, [item]
    path = Path(item)
    if path.is_dir():
        folder = path
    elif is_archive(path):
        folder = unpacked_folder(path)
    else:
        return None, [item]
    files = images_under(folder, also=VIDEOS)
    if files:
        return folder, files
    if folder == path:
        raise DataError(f"{item} holds no images")
    return None, [item]  # an archive without image files may be a data file, as CIFAR-10 is


def is_single_image(item: Item) -> bool:
    """Return whether an item is one still image, by its suffix or its first bytes, and not a video or a data file."""
    if isinstance(item, Image.Image | InMemory):
        return True
    if is_video_or_animation(item):
        return False
    if is_image(item):
        return True
    with reading(item) as stream:
        starts_like_an_image = bool(IMAGE_SIGNATURE.match(stream.read(8)))
    return starts_like_an_image and not item.lower().endswith(sheet.SUFFIXES)  # a table's heading may be "BMI"


def prepared_frames(file: str, preparation: Preparation) -> Iterator[np.ndarray | Failure]:
    """Yield each frame of a video or an animation as a prepared CHW image. If the file is bad, end with a `Failure`."""
    try:
        frame_count = timing_of(file).frame_count if file.lower().endswith(VIDEOS) else None
        for frame in with_progress(frames_of(file), printable(os.path.basename(file)), frame_count, "frames"):
            yield preparing.decoded(preparing.check(preparation), frame)
    except DAMAGE as error:
        yield Failure(file, getattr(error, "strerror", None) or str(error))


def images_in_data_file(
    path: Path, get_preparation: Callable[[], Preparation], fits: Callable[[np.ndarray], bool]
) -> np.ndarray:
    """Return the NCHW images in a data file, such as .npz, IDX or CSV: its test split, or else its first.

    They are resized by the model's preparation only if `fits` says that the model does not accept them as they are.

    `get_preparation` returns the size, channels and way of resizing that the model's images have.
    """
    options = ReadOptions(has_splits=False)  # a table is read whole, even if a column names each row's split
    with contextlib.suppress(ShapeError):  # from a model that takes no images
        options = replace(options, preparation=get_preparation())
    splits = read_file(path, options)
    split = splits.get("test") or next(iter(splits.values()))
    images = split.images if split.is_nchw else nchw(split.images, path, fits=fits)
    return images if fits(images) else preparing.prepared_array(get_preparation(), images, path)
