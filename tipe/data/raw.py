"""What every reader gives: images and labels, by the part of the set that they belong to."""

import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tipe.data.arrays import as_array
from tipe.errors import DataError
from tipe.graph.card import Columns
from tipe.graph.preparation import Preparation, looks_channels_last
from tipe.support.terminal import note

MOST_CHANNELS = 16  # that instruments commonly give; a first axis longer than this is a height
SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "validation"),
    **dict.fromkeys(["test", "testing", "t10k"], "test"),
}


@dataclass(frozen=True)
class RawSplit:
    """Images and labels as a file holds them. `classes` names the labels, if the source does."""

    source: object  # for messages
    images: np.ndarray
    labels: np.ndarray | None
    classes: Sequence[str] | None = None
    files: Sequence[str] | None = None
    hashes: np.ndarray | None = None  # see `tipe.dataset.splitting`
    preparation: Preparation | None = None
    is_nchw: bool = True  # False while the channels may be last
    is_published: bool = False  # whether it is a public set, to which nobody adds
    groups: np.ndarray | None = None  # a key for each image; those that share one stay in one part
    columns: Columns | None = None  # of a table


def composed(name: str) -> str:
    """The one form of a name that macOS and Linux write differently."""
    return unicodedata.normalize("NFC", name)


def natural(name: str) -> tuple[list[Any], str]:
    """A sort key that puts 9 before 10."""
    return [int(piece) if i % 2 else piece for i, piece in enumerate(re.split("([0-9]{1,18})", name))], name


def split_named(name: str) -> str | None:
    """The part that a name such as mnist_train.csv or seg_test stands for."""
    words = {SPLIT_NAMES[word] for word in re.split("[^a-z0-9]", name.lower()) if word in SPLIT_NAMES}
    return words.pop() if len(words) == 1 else None


def four_axes(images: Any, source: object) -> np.ndarray:
    """A view of images that may be flat or lack a channel axis. Wider integers become bytes."""
    images = as_array(images, f"images in {source}")
    if not images.size:
        raise DataError(f"{source} is empty: its images have the shape {images.shape}")
    if images.dtype.kind != "f" and images.dtype != np.uint8:
        if not 0 <= images.min() <= images.max() <= 255:
            raise DataError(f"the pixels in {source} run from {images.min()} to {images.max()}, not from 0 to 255")
        images = images.astype(np.uint8) * np.uint8(255 if images.max() == 1 else 1)
    elif images.dtype.kind == "f" and not np.isfinite([images.min(), images.max()]).all():
        sample = next(i for i, image in enumerate(images) if not np.isfinite(image).all())
        raise DataError(f"sample {sample} of {source} holds NaN or an infinity")
    if images.ndim == 2 and (side := math.isqrt(images.shape[1])) ** 2 == images.shape[1]:
        images = images.reshape(-1, side, side)
    if images.ndim not in (3, 4):
        raise DataError(f"expected images of shape (N, H, W), NCHW or NHWC in {source}, found {images.shape}")
    return images[:, None] if images.ndim == 3 else images


def nchw(
    images: np.ndarray, source: object, layout: str | None = None, fits: Callable[[np.ndarray], bool] | None = None
) -> np.ndarray:
    """A view with the channels first: as `layout` says, or as a model `fits` them, or else as the sizes suggest."""
    turned, (first, middle, last) = images.transpose(0, 3, 1, 2), images.shape[1:]
    if layout is None and fits and fits(images) != fits(turned):
        layout = "NCHW" if fits(images) else "NHWC"
    if layout is None and looks_channels_last(images.shape[1:]):
        layout = "NHWC"
        if first <= MOST_CHANNELS and first != middle:
            note(
                f"the images in {source} have the shape {images.shape[1:]}, and are taken as {first}x{middle} with "
                f"{last} channel(s) last; if the channels come first, say so with --layout NCHW"
            )
    return turned if layout == "NHWC" else images


def stored_split(source: object, images: Any, labels: Any, **more: Any) -> RawSplit:
    """A part from an array whose layout is its author's choice."""
    array = as_array(images, f"images in {source}")
    return RawSplit(source, four_axes(array, source), labels, is_nchw=array.ndim != 4, **more)


class Listing(NamedTuple):
    """A part whose pictures have not been read yet."""

    source: str
    files: list[str]
    labels: np.ndarray | None
    classes: Sequence[str] | None = None
    groups: np.ndarray | None = None
    columns: Columns | None = None
