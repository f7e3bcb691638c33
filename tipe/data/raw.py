"""What the readers of data files return for each split, and helpers for the names and arrays that they meet."""

import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike

from tipe.data.arrays import as_array
from tipe.errors import DataError
from tipe.graph.card import Columns
from tipe.graph.preparation import Preparation, looks_channels_last
from tipe.support.terminal import note

MAX_CHANNELS = 16  # that instruments commonly give; a first axis longer than this is a height
# The split that a word in the name of a file or folder stands for.
SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "test": "test",
    "testing": "test",
    "t10k": "test",
}
INVISIBLE = re.compile("[\0\N{ZERO WIDTH SPACE}\N{ZERO WIDTH NO-BREAK SPACE}\N{WORD JOINER}]")


@dataclass(frozen=True)
class RawSplit:
    """A split's images and labels as its source holds them, before a task has interpreted the labels.

    Attributes:
        source: What messages call the split, such as its file's path.
        images: An array with four axes.
        labels: A label for each image, or None if the source has none.
        classes: The names of the classes or of the label columns, if the source has names.
        files: Each image's file, if the images came from image files.
        hashes: A checksum of each image's content, such as `tipe.data.splitting.image_checksums` gives.
        preparation: How the images are made from their files.
        is_nchw: False while the channels may still be last.
        is_published: Whether the split is from a public set, to which nobody adds images.
        groups: A number for each image. Images that share one stay in one split.
        columns: The columns that were read, if the source is a table.
    """

    source: object
    images: np.ndarray
    labels: np.ndarray | None
    classes: Sequence[str] | None = None
    files: Sequence[str] | None = None
    hashes: np.ndarray | None = None
    preparation: Preparation | None = None
    is_nchw: bool = True
    is_published: bool = False
    groups: np.ndarray | None = None
    columns: Columns | None = None


class Listing(NamedTuple):
    """A split whose image `files` have not been read yet. The other fields mean what they do in `RawSplit`."""

    source: str
    files: list[str]
    labels: np.ndarray | None
    classes: Sequence[str] | None = None
    groups: np.ndarray | None = None
    columns: Columns | None = None

    def subset(self, rows: Sequence[int] | np.ndarray) -> "Listing":
        """Return the listing with only those rows."""
        return self._replace(
            files=[self.files[row] for row in rows],
            labels=None if self.labels is None else self.labels[rows],
            groups=None if self.groups is None else self.groups[rows],
        )


def nfc_normalized(name: str) -> str:
    """Return a name in Unicode's composed form (NFC), since macOS and Linux store accents differently."""
    return unicodedata.normalize("NFC", name)


def clean_name(name: str) -> str:
    """Return a class's name in Unicode NFC, with plain single spaces between its words and none around them."""
    return " ".join(INVISIBLE.sub("", nfc_normalized(name)).split())


def natural_sort_key(name: str) -> tuple[list[int | str], str]:
    """Return a sort key that compares runs of digits as numbers, so that 9.png comes before 10.png.

    The name itself breaks ties, as between 7.png and 07.png. A run of over 18 digits counts as several numbers.
    """
    pieces = re.split("([0-9]{1,18})", name)  # text and digits in turn
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], name


def split_named(name: str) -> str | None:
    """Return the split, such as "train", that is a word of a file or folder name such as mnist_train.csv.

    The result is None if the name mentions no split, or several.
    """
    words = re.split("[^a-z0-9]", name.lower())
    splits = {SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES}
    return splits.pop() if len(splits) == 1 else None


def checked_pixels(images: np.ndarray, source: object) -> np.ndarray:
    """Return images as uint8 or as finite floats, or raise a DataError that names their `source`.

    Other integers must lie from 0 to 255, and become uint8. If they are all 0 or 1, then 1 is white and becomes 255.
    """
    if not images.size:
        raise DataError(f"{source} is empty: its images have the shape {images.shape}")
    if images.dtype == np.uint8:
        return images
    low = images.min()
    high = images.max()
    if images.dtype.kind == "f":
        if not np.isfinite([low, high]).all():
            sample = next(row for row, image in enumerate(images) if not np.isfinite(image).all())
            raise DataError(f"sample {sample} of {source} holds NaN or an infinity")
        return images
    if low < 0 or high > 255:
        raise DataError(f"the pixels in {source} run from {low} to {high}, not from 0 to 255")
    return images.astype(np.uint8) * np.uint8(255 if high == 1 else 1)


def with_four_axes(images: np.ndarray, source: object) -> np.ndarray:
    """Return a view of the images with four axes, or raise a DataError that names `source`, where they came from.

    (N, H, W) becomes (N, 1, H, W). So does (N, H * W), if its rows can be square images.
    """
    if images.ndim == 2:
        side = math.isqrt(images.shape[1])
        if side**2 == images.shape[1]:
            images = images.reshape(-1, side, side)
    if images.ndim not in (3, 4):
        raise DataError(f"expected images of shape (N, H, W), NCHW or NHWC in {source}, found {images.shape}")
    return images[:, None] if images.ndim == 3 else images


def nchw(
    images: np.ndarray, source: object, layout: str | None = None, fits: Callable[[np.ndarray], bool] | None = None
) -> np.ndarray:
    """Return an NCHW view of images that are NCHW or NHWC.

    Args:
        images: An array with four axes.
        source: Where the images came from, for a warning.
        layout: "NCHW" or "NHWC", if the user said which.
        fits: Returns whether a model accepts a batch. If there is no `layout` and the model accepts only one of the two
            orders, that order is taken. Failing that, the order is guessed from the sizes of the axes.
    """
    transposed = images.transpose(0, 3, 1, 2)
    if layout is None and fits and fits(images) != fits(transposed):
        layout = "NCHW" if fits(images) else "NHWC"
    if layout is None and looks_channels_last(images.shape[1:]):
        layout = "NHWC"
        height, width, channels = images.shape[1:]
        could_be_channels_first = height <= MAX_CHANNELS and height != width
        if could_be_channels_first:
            note(
                f"the images in {source} have the shape {images.shape[1:]}, and are taken as {height}x{width} with "
                f"{channels} channel(s) last; if the channels come first, say so with --layout NCHW"
            )
    return transposed if layout == "NHWC" else images


def stored_split(
    source: object,
    images: object,
    labels: ArrayLike | None,
    *,
    classes: Sequence[str] | None = None,
    is_published: bool = False,
) -> RawSplit:
    """Return a data split from an array of images, which may be flattened squares, (N, H, W), NCHW or NHWC.

    The pixels are checked. An array with four axes may have its channels first or last, so it gets `is_nchw=False`, and
    the function `nchw` settles the order later.

    `source` is what messages call the split. `is_published` marks a public set such as MNIST, which never gains images
    and so needs no checksums to keep each image in its split.
    """
    array = as_array(images, f"images in {source}")
    pixels = with_four_axes(checked_pixels(array, source), source)
    unchecked_labels = cast(np.ndarray | None, labels)  # they are checked and converted once the task is known
    return RawSplit(source, pixels, unchecked_labels, classes, is_nchw=array.ndim != 4, is_published=is_published)
