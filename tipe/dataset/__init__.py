"""Images with their labels."""

import copy
import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

from tipe.dataset.arrays import as_array, as_batch, as_images, class_numbers
from tipe.dataset.splitting import held_by_class, held_by_group, held_by_key
from tipe.errors import DataError, instance, real, whole
from tipe.graph.preparation import Preparation


class Dataset:
    """Images (NCHW; floats, or uint8 for 0 to 255), a label for each, and perhaps the names of the classes.

    A label is a class number, or else a row of targets, whose columns `classes` then names. `task` says
    what the targets are, where their values would not. `files` names each image. The images are never
    copied whole, so they may be memory-mapped.
    """

    def __init__(
        self,
        images: Any,
        labels: Any,
        classes: Iterable[str] | None = None,
        *,
        task: str | None = None,
        files: Iterable[object] | None = None,
    ) -> None:
        instance("classes", classes, Iterable | None, "a list of names")
        instance("files", files, Iterable | None, "a list of names")
        instance("task", task, str | None, "the name of a task")
        self._source = as_images(images)
        self._rows: np.ndarray | None = None
        self.labels = as_array(labels, "labels")
        self.classes = None if classes is None else tuple(map(str, classes))
        self.task = task
        self.files = None if files is None else tuple(map(str, files))
        self._forget_origin()
        for what, items in [("labels", self.labels), ("files", self.files)]:
            if items is not None and len(items) != len(self._source):
                raise DataError(f"there are {len(self._source):,} images but {len(items):,} {what}")
        if self.classes is not None and task != "segment":
            self._check_classes(self.classes)

    def _forget_origin(self) -> None:
        self.preparation: Preparation | None = None  # how the images were made, if from picture files
        self._keys: np.ndarray | None = None  # of each image's content, where a loader has worked them out
        self._groups: np.ndarray | None = None  # likewise, of what must stay in one part
        self._columns: tuple[tuple[str, ...], str | None] | None = None  # of a table: the labels', and the groups'
        self._ignore: str | None = None  # the masks' value that the user had left out
        self._depth = 0  # the splits that it has come through
        self._former: Callable[[], Dataset] | None = None  # what the same calls gave in the release of format 1

    def _check_classes(self, classes: tuple[str, ...]) -> None:
        if len(set(classes)) != len(classes):
            raise DataError(f"two classes have the same name: {classes!r:.200}")
        columns = math.prod(self.labels.shape[1:])
        if columns == len(classes) and (columns > 1 or self.task not in (None, "classify")):
            self.labels = self.labels.reshape(len(self), columns)
        else:
            self.labels, self.task = class_numbers(self.labels, len(classes)), self.task or "classify"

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
        if places.ndim > 1:
            raise DataError(f"expected a slice or a list of rows, found {rows!r:.80}")
        part._keep(places)
        part.files = self.files and tuple(self.files[place] for place in places)
        part._keys = None if self._keys is None else self._keys[places]
        part._groups = None if self._groups is None else self._groups[places]
        part._former = self._former and partial(former_subset, self._former, rows)
        return part

    def _keep(self, places: np.ndarray) -> None:
        self._rows, self.labels = places if self._rows is None else self._rows[places], self.labels[places]

    def _strata(self) -> np.ndarray:
        """What a split keeps in proportion."""
        by_class = self.labels.ndim == 1 and self.labels.dtype.kind in "biu"
        return self.labels if by_class else np.zeros(len(self), int)

    def split(self, fraction: float, seed: int = 0) -> tuple["Dataset", "Dataset"]:
        """(the rest, a seeded `fraction`).

        In a set loaded from your own files, an image's part depends on its content alone, so it stays there
        when others come and go. Any other set, and one too small for that, gives exactly that share of each class.
        A set that was loaded with a `group` is split between groups.
        """
        real("the fraction to split off", fraction, 0, 1, "()")
        seed = whole("seed", seed, 0, 2**63 - 1)
        strata = self._strata()
        held = None if self._keys is None else held_by_key(self._keys, strata, fraction, seed, self._depth)
        if self._groups is not None:
            held = held_by_group(self._groups, strata, fraction, seed, self._depth)
        elif held is None or not held.any():
            held = held_by_class(strata, fraction, seed)
        parts = self.subset(np.flatnonzero(~held)), self.subset(np.flatnonzero(held))
        for side, part in enumerate(parts):
            part._depth += 1
            part._former = self._former and partial(former_split, self._former, fraction, seed, side)
        return parts

    def _fingerprint(self) -> str:
        """Changes when any image, any label or their order does."""
        checksum = zlib_ng.crc32(np.ascontiguousarray(self.labels, np.float64).tobytes())
        step = max(1, 2**18 // math.prod(self.shape))
        for start in range(0, len(self), step):
            checksum = zlib_ng.crc32(as_batch(self.read(slice(start, start + step))).data, checksum)
        return f"{len(self)} samples of shape {self.shape}, checksum {checksum:08x}"


def former_subset(former: Callable[[], Dataset], rows: Any) -> Dataset:
    return former().subset(rows)


def former_split(former: Callable[[], Dataset], fraction: float, seed: int, side: int) -> Dataset:
    return former().split(fraction, seed)[side]


def pick(array: np.ndarray, rows: Any) -> np.ndarray:
    try:
        return array[rows]
    except (IndexError, TypeError, ValueError) as error:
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
