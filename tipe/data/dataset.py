"""Images with their labels."""

import copy
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

from tipe.data.arrays import as_array, as_batch, as_images, class_numbers, names_in
from tipe.data.splitting import evened, folds_of, held_by_class, held_by_group
from tipe.errors import DataError, instance, real, whole
from tipe.graph.card import LabelReading
from tipe.graph.preparation import Preparation

NO_GROUPS = "none"
FEW = 150  # images, in which chance alone often leaves a class far from its share
GROUP, NO_GROUPS = "group", "none"  # metadata, and its value if near-duplicates were not looked for
COUNTS, DIFFICULT, CROWD = 0, 1, 2  # whether an object is held against a model that misses it


class Dataset:
    """Images (NCHW; floats, or uint8 for 0 to 255), a label for each, and perhaps the names of the classes.

    A label is a class number, or else a row of targets, whose columns `classes` then names. `task` says
    what the targets are, where their values would not. `files` names each image. The images are never
    copied whole, so they may be memory-mapped.
    """

    is_uniform = True  # whether all its images have one shape

    def __init__(
        self,
        images: Any,
        labels: Any,
        classes: Iterable[str] | None = None,
        *,
        task: str | None = None,
        files: Iterable[object] | None = None,
    ) -> None:
        instance("task", task, str | None, "the name of a task")
        self.classes, self.files, self.task = names_in("classes", classes), names_in("files", files), task
        if self.classes is not None and len(set(self.classes)) != len(self.classes):
            raise DataError(f"two classes have the same name: {self.classes!r:.200}")
        self._hold(images, labels)
        if self.files is not None and len(self.files) != len(self):
            raise DataError(f"there are {len(self):,} images but {len(self.files):,} files")
        # What only a loader knows:
        self.preparation: Preparation | None = None  # how the images were made from picture files
        self.hashes: np.ndarray | None = None  # of each image's content
        self.groups: np.ndarray | None = None  # a number for each image; those that share one stay in one part
        self.has_named_groups = False  # whether the user has named them, so that they may never be divided
        self.has_stretches = False  # whether the groups are stretches of time in a clip, for want of other clips
        # For a model to read other data by.
        self.reading = LabelReading()
        self.untaught: Dataset | None = None  # the part as the user gave it, if a teacher has added to it
        self.is_predicted: np.ndarray | None = None  # whether each label is a prediction that nobody has corrected
        self.source_rows = np.arange(len(self))  # each image's row in the set that this one is a subset of
        self._depth = 0  # the splits that it has come through

    def _hold(self, images: Any, labels: Any) -> None:
        self._source, self.labels = as_images(images), as_array(labels, "labels")
        self._rows: np.ndarray | None = None
        if len(self.labels) != len(self._source):
            raise DataError(f"there are {len(self._source):,} images but {len(self.labels):,} labels")
        columns = math.prod(self.labels.shape[1:])
        are_maps = self.task and self.labels.ndim > 2 and self.labels.shape[-2:] == self.shape[-2:]
        if self.classes is not None and columns == len(self.classes) and (columns > 1 or self.task):
            self.labels = self.labels.reshape(len(self), columns)
        elif self.classes is not None and not are_maps:
            self.labels = class_numbers(self.labels, len(self.classes))
        self.all_labels = self.labels  # which its subsets keep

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
        part.hashes = None if self.hashes is None else self.hashes[places]
        part.groups = None if self.groups is None else self.groups[places]
        part.source_rows = self.source_rows[places]
        part.is_predicted = None if self.is_predicted is None else self.is_predicted[places]
        return part

    def _keep(self, places: np.ndarray) -> None:
        self._rows, self.labels = places if self._rows is None else self._rows[places], self.labels[places]

    @property
    def group_keys(self) -> np.ndarray:
        """`groups`, or else a key of its own for each image."""
        return np.arange(len(self)) if self.groups is None else self.groups

    @property
    def strata(self) -> np.ndarray:
        """What a split keeps in proportion."""
        by_class = self.labels.ndim == 1 and self.labels.dtype.kind in "biu"
        return self.labels if by_class else np.zeros(len(self), int)

    def split(self, fraction: float, seed: int = 0) -> tuple["Dataset", "Dataset"]:
        """(the rest, a seeded `fraction`).

        In a set loaded from your own files, near-copies and the images of one `group` stay together. Their part depends
        on their content, so it stays when others come and go, unless a class is left far from its share.
        Any other set gives exactly that share of each class.
        """
        real("the fraction to split off", fraction, 0, 1, "()")
        seed, strata = whole("seed", seed, 0, 2**63 - 1), self.strata
        keys, held = self.hashes if self.groups is None else self.groups, np.zeros(len(self), bool)
        if keys is not None:
            held = held_by_group(keys, strata, fraction, seed, self._depth, insists=self.groups is not None)
        is_short = not self._depth and (len(self) < FEW or not np.isin(strata, strata[held]).all())
        if keys is not None and (is_short or self.groups is not None):
            held = evened(held, keys, strata, fraction)
        if not held.any() and (self.groups is None or not (self._depth or self.has_named_groups)):
            held = held_by_class(strata, fraction, seed)
        if self.is_predicted is not None:  # such a label can be trained on, but is no ground truth
            held &= ~np.isin(self.group_keys, self.group_keys[self.is_predicted])
        return self.parted(held)

    def parted(self, held: np.ndarray) -> tuple["Dataset", "Dataset"]:
        """(the rest, those that are `held`)."""
        rest, part = self.subset(~held), self.subset(held)
        rest._depth = part._depth = self._depth + 1
        return rest, part

    def folds(self, count: int) -> list[np.ndarray]:
        """The rows of each of `count` folds, which share the classes evenly and divide no group. Some may be empty."""
        keys = self.hashes if self.groups is None and self.hashes is not None else self.group_keys
        numbers = folds_of(keys, self.strata, whole("count", count, 2))
        return [np.flatnonzero(numbers == fold) for fold in range(count)]

    def fingerprint(self) -> str:
        """Changes when any image, any label or their order does."""
        checksum = zlib_ng.crc32(np.ascontiguousarray(self.labels, np.float64).tobytes())
        step = max(1, 2**18 // math.prod(self.shape))
        for start in range(0, len(self), step):
            checksum = zlib_ng.crc32(as_batch(self.read(slice(start, start + step))).data, checksum)
        return f"{len(self)} samples of shape {self.shape}, checksum {checksum:08x}"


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
