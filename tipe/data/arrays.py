"""The conversions that every way into a model shares."""

import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tipe.errors import ArgumentError, DataError, ShapeError

BATCH_TYPES = (np.dtype(np.float32), np.dtype(np.uint8))


def as_array(values: Any, what: str) -> np.ndarray:
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise DataError(f"the {what} are not all the same shape: {error}") from None
    if array.dtype.kind not in "biuf" or not array.ndim:
        raise DataError(f"the {what} must be an array of numbers, not {array.dtype} of shape {array.shape}")
    return array


def as_images(values: Any) -> np.ndarray:
    images = as_array(values, "images")
    if images.dtype.kind != "f" and images.dtype != np.uint8:
        raise DataError(
            f"the images are {images.dtype}, so their scale is unclear: "
            "convert them to uint8 (to be divided by 255) or to floats (taken as they are)"
        )
    return images


def as_float32(array: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):  # what overflows is refused later, as an infinity
        return np.ascontiguousarray(array, np.float32)


def as_floats(images: np.ndarray) -> np.ndarray:
    """A copy in float32, with bytes divided by 255."""
    return images / np.float32(255) if images.dtype == np.uint8 else images.astype(np.float32)


def as_batch(images: np.ndarray) -> np.ndarray:
    """The form that kernels read: contiguous, and uint8 or float32."""
    return np.ascontiguousarray(images) if images.dtype in BATCH_TYPES else as_float32(images)


def stacked(arrays: list[np.ndarray]) -> Any:
    """One array, or the list if their shapes differ."""
    return np.stack(arrays) if len({array.shape for array in arrays}) == 1 else arrays


def class_numbers(labels: Any, classes: int) -> np.ndarray:
    """`labels` as int64, if each is a whole number from 0 to `classes` - 1."""
    labels = as_array(labels, "labels")
    if labels.ndim != 1 and labels.shape[1:] != (1,):
        raise DataError(f"expected one class number for each image, found labels of shape {labels.shape}")
    labels = labels.reshape(-1)
    valid = (labels >= 0) & (labels < classes)
    if labels.dtype.kind == "f":
        valid &= labels == np.floor(labels)
    if not valid.all():
        sample = np.argmin(valid)
        raise DataError(
            f"the label of sample {sample} is {labels[sample]}, out of range: "
            f"with {classes} classes, labels are whole numbers from 0 to {classes - 1}"
        )
    return labels.astype(np.int64, copy=False)


def names_in(what: str, names: Any) -> tuple[str, ...] | None:
    """A list of names, or None."""
    if isinstance(names, bytes) or not isinstance(names, Iterable | None):
        raise ArgumentError(f"{what} must be a list of names, not {names!r:.80}")
    return None if names is None else tuple(map(str, names))


def match_classes(found: Sequence[str], known: Sequence[str]) -> np.ndarray | None:
    """The place of each `found` class among the `known`, or None if they are different classes.

    Classes match by name. Where one side has only numbers and the other only names, they match in order.
    """
    places = {unicodedata.normalize("NFC", name): place for place, name in enumerate(known)}
    places |= {name: place for place, name in enumerate(known)}
    if all(name in places for name in found):
        return np.array([places[name] for name in found], np.int64)
    for numbers, names in [(found, known), (known, found)]:
        unnamed = list(numbers) == [str(i) for i in range(len(numbers))]
        if unnamed and len(found) == len(known) and not any(name.isdigit() for name in names):
            return np.arange(len(found))
    return None


def visible_bytes(image: np.ndarray) -> np.ndarray:
    """One CHW image, as `visible` gives it but from 0 to 255."""
    return (255 * visible(image[None])[0]).round().astype(np.uint8)


def visible(images: np.ndarray) -> np.ndarray:
    """NCHW images between 0 and 1, with one channel or three."""
    if images.ndim not in (3, 4):
        raise ShapeError(f"only images can be drawn, not samples of shape {images.shape[1:]}")
    images = images[:, None] if images.ndim == 3 else images[:, : 3 if images.shape[1] in (3, 4) else 1]
    images = images / (255 if images.dtype == np.uint8 else 1)
    low, high = images.min(initial=0), images.max(initial=1)
    return (images - low) / (high - low)
