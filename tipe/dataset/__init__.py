"""Images with their labels, and the conversions that every way into a model shares."""

import copy
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

from tipe.errors import DataError, instance, real, whole


class Dataset:
    """Images (NCHW; floats, or uint8 for 0 to 255), a label for each, and perhaps the names of the classes.

    Labels are class numbers or, for the other losses, targets. The images are never copied whole,
    so they may be memory-mapped.
    """

    def __init__(self, images: Any, labels: Any, classes: Iterable[str] | None = None) -> None:
        instance("classes", classes, Iterable | None, "a list of names")
        self._source = as_images(images)
        self._rows: np.ndarray | None = None
        self.labels = as_array(labels, "labels")
        self.classes = None if classes is None else tuple(map(str, classes))
        if len(self._source) != len(self.labels):
            raise DataError(f"there are {len(self._source):,} images but {len(self.labels):,} labels")
        if self.classes is not None:
            if len(set(self.classes)) != len(self.classes):
                raise DataError(f"two classes have the same name: {self.classes!r:.200}")
            self.labels = class_numbers(self.labels, len(self.classes))

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        return f"Dataset({len(self):,} images of shape {self.shape})"

    @property
    def images(self) -> np.ndarray:
        """All the images. For a part of a larger set this is a copy; `read` gives a few at a time."""
        return self._source if self._rows is None else self._source[self._rows]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one image."""
        return self._source.shape[1:]

    def read(self, rows: Any) -> np.ndarray:
        """The images at an index, a slice or an array of indices."""
        return pick(self._source, rows) if self._rows is None else self._source[pick(self._rows, rows)]

    def subset(self, rows: Any) -> "Dataset":
        """The samples at a slice or an array of indices, without a copy of their images."""
        part = copy.copy(self)
        places = np.atleast_1d(pick(np.arange(len(self)), rows))
        part._rows, part.labels = places if self._rows is None else self._rows[places], self.labels[places]
        return part

    def split(self, fraction: float, seed: int = 0) -> tuple["Dataset", "Dataset"]:
        """(the rest, a seeded `fraction` of each class). A class of two or more is in both parts."""
        real("the fraction to split off", fraction, 0, 1, "()")
        by_class = self.labels.ndim == 1 and self.labels.dtype.kind in "biu"
        strata = self.labels if by_class else np.zeros(len(self), int)
        order, held = np.argsort(strata, kind="stable"), np.zeros(len(self), bool)
        starts = [0, *np.flatnonzero(np.diff(strata[order])) + 1]
        for start, members in zip(starts, np.split(order, starts[1:]), strict=True):
            share = round(fraction * (start + len(members))) - round(fraction * start)  # so that the total is exact
            count = min(len(members) - 1, max(1, share))
            held[members[shuffled(len(members), whole("seed", seed, 0, 2**63 - 1), -1)[:count]]] = True
        return self.subset(np.flatnonzero(~held)), self.subset(np.flatnonzero(held))

    def _fingerprint(self) -> str:
        """Changes when any image, any label or their order does."""
        checksum = zlib_ng.crc32(np.ascontiguousarray(self.labels, np.float64).tobytes())
        step = max(1, 2**18 // math.prod(self.shape))
        for start in range(0, len(self), step):
            checksum = zlib_ng.crc32(as_batch(self.read(slice(start, start + step))).data, checksum)
        return f"{len(self)} samples of shape {self.shape}, checksum {checksum:08x}"


def pick(array: np.ndarray, rows: Any) -> np.ndarray:
    try:
        return array[rows]
    except (IndexError, TypeError) as error:
        raise DataError(f"cannot take those rows of {len(array):,}: {error}") from None


def as_dataset(data: Any, what: str) -> Dataset:
    """A Dataset with something in it, from one or from (images, labels)."""
    if isinstance(data, tuple | list) and len(data) == 2:
        data = Dataset(*data)
    if not isinstance(data, Dataset):
        hint = "; pass its .train or .test" if hasattr(data, "train") else ""
        raise DataError(f"{what} must be a Dataset or (images, labels), not {type(data).__name__}{hint}")
    if not len(data):
        raise DataError(f"{what} is empty")
    return data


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


def as_batch(images: np.ndarray) -> np.ndarray:
    """The form that kernels read: contiguous, and uint8 or float32."""
    return np.ascontiguousarray(images) if images.dtype in (np.uint8, np.float32) else as_float32(images)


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


def match_classes(found: Sequence[str], known: Sequence[str]) -> np.ndarray | None:
    """The place of each `found` class among the `known`, or None if they are different classes.

    Classes match by name. Where one side has only numbers and the other only names, they match in order.
    """
    places = {name: place for place, name in enumerate(known)}
    if all(name in places for name in found):
        return np.array([places[name] for name in found], np.int64)
    for numbers, names in [(found, known), (known, found)]:
        unnamed = list(numbers) == [str(i) for i in range(len(numbers))]
        if unnamed and len(found) == len(known) and not any(name.isdigit() for name in names):
            return np.arange(len(found))
    return None


def shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    """A permutation that no NumPy release can change: the order of SplitMix64's outputs."""

    def scramble(x: np.ndarray) -> np.ndarray:
        x = x * np.uint64(0x9E3779B97F4A7C15) + np.uint64(1)
        x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        return x ^ (x >> np.uint64(31))

    key = scramble(scramble(np.array([seed], np.uint64)) + np.uint64(epoch + 1))
    return np.argsort(scramble(key + np.arange(count, dtype=np.uint64)))  # a bijection, so there are no ties
