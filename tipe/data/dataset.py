"""`Dataset`: images with their labels."""

import copy
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from zlib_ng import zlib_ng

from tipe.data.arrays import as_array, as_batch, as_images, class_numbers, names_in
from tipe.data.splitting import folds_of, held_by_class, held_by_group, rebalanced
from tipe.errors import DataError, check_float, check_int, check_type
from tipe.graph.card import LabelReading
from tipe.graph.preparation import Preparation

SMALL_SET = 150  # images, under which chance alone often leaves a class far from its share of a split
FINGERPRINT_BLOCK = 2**18  # values that are read at once

Rows = int | slice | ArrayLike  # one row, a slice, row numbers, or a boolean for each row


@dataclass(frozen=True, eq=False)
class Origin:
    """What a loader knows about a data set beyond its images and labels. Each array has an entry for each image.

    Attributes:
        preparation: How the images were made from image files.
        reading: How the labels were read.
        hashes: A checksum of each image's content. A published set such as MNIST has none.
        groups: A number for each image. Images that share one stay in one split.
        is_predicted: Whether each label is a prediction of tipe's that nobody has corrected.
        has_named_groups: Whether the user named the groups, so that they may never be divided.
        has_stretches: Whether the groups are stretches of time in a clip, because there are no other clips.
        was_resized: Whether some of the image files have another size than the images.
    """

    preparation: Preparation | None = None
    reading: LabelReading = field(default_factory=LabelReading)
    hashes: np.ndarray | None = None
    groups: np.ndarray | None = None
    is_predicted: np.ndarray | None = None
    has_named_groups: bool = False
    has_stretches: bool = False
    was_resized: bool = False

    def subset(self, rows: np.ndarray) -> "Origin":
        """Return the origin of the images at those row numbers."""
        return replace(
            self,
            hashes=None if self.hashes is None else self.hashes[rows],
            groups=None if self.groups is None else self.groups[rows],
            is_predicted=None if self.is_predicted is None else self.is_predicted[rows],
        )


class Dataset:
    """Images, a label for each, and perhaps the names of the classes.

    The images are never copied whole, so they may be memory-mapped.

    Args:
        images: An array of shape (N, C, H, W). Floats are taken as they are, and uint8 is divided by 255.
        labels: For each image a class number, or a row of targets.
        classes: The name of each class, or of each column of targets.
        task: What the labels are for, such as "regress", where their values would leave doubt.
        files: A name for each image, which reports show.
        origin: What a loader knows about the images. Only tipe's own loaders give it.

    Example:
        >>> data = tipe.data.Dataset(np.zeros((10, 1, 8, 8), np.uint8), [0, 1] * 5, ["cat", "dog"])
        >>> train, validation = data.split(0.2)
        >>> len(train), len(validation)
        (8, 2)
    """

    is_uniform = True  # whether all the images have one shape

    def __init__(
        self,
        images: Any,
        labels: Any,
        classes: Iterable[str] | None = None,
        *,
        task: str | None = None,
        files: Iterable[object] | None = None,
        origin: Origin | None = None,
    ) -> None:
        """Check and store the samples.

        `classes` names the classes or target columns, and `files` the images. `task` says what the labels are for.
        `origin` is what a loader knows besides, such as the images' checksums and their groups of near-duplicates.
        """
        self.task: str | None = check_type("task", task, str | None, "the name of a task")
        self.classes = names_in("classes", classes)
        self.files = names_in("files", files)
        self.origin: Origin = check_type("origin", origin, Origin | None, "an Origin") or Origin()
        if self.classes is not None and len(set(self.classes)) != len(self.classes):
            raise DataError(f"two classes have the same name: {self.classes!r:.200}")
        self._hold(images, labels)
        if self.files is not None and len(self.files) != len(self):
            raise DataError(f"there are {len(self):,} images but {len(self.files):,} files")
        self.source_rows = np.arange(len(self))  # each image's row in the set that this one is a subset of
        self._depth = 0  # how many calls of `split`, one on the result of another, led to this set

    def _hold(self, images: Any, labels: Any) -> None:
        """Check and store the images and the labels. A subclass that holds them in another form overrides this.

        If there are class names, labels with a value for each class are reshaped to (samples, classes), and labels with
        a value for each pixel stay as they are. Any others must be class numbers.
        """
        self._source = as_images(images)
        self._rows: np.ndarray | None = None  # of `_source`, if this is a subset
        self.labels = as_array(labels, "labels")
        if len(self.labels) != len(self._source):
            raise DataError(f"there are {len(self._source):,} images but {len(self.labels):,} labels")
        columns = math.prod(self.labels.shape[1:])
        are_maps = self.task and self.labels.ndim > 2 and self.labels.shape[-2:] == self.shape[-2:]
        # A single column is taken as class numbers, unless the task is stated: it may then be one named target.
        if self.classes is not None and columns == len(self.classes) and (columns > 1 or self.task):
            self.labels = self.labels.reshape(len(self), columns)
        elif self.classes is not None and not are_maps:
            self.labels = class_numbers(self.labels, len(self.classes))
        self.all_labels = self.labels  # a subset narrows `labels`, but keeps these labels of the whole set

    def _keep(self, rows: np.ndarray) -> None:
        """Narrow a fresh copy of a set down to those row numbers, for `subset`.

        The images are not copied: `_rows` records which of the stored ones belong to the set.
        """
        self._rows = rows if self._rows is None else self._rows[rows]
        self.labels = self.labels[rows]

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        return f"Dataset({len(self):,} images of shape {self.shape})"

    @property
    def images(self) -> np.ndarray:
        """All the images. For a subset of a larger set this is a copy; `read` gives a few at a time."""
        return self._source if self._rows is None else self._source[self._rows]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one image."""
        return self._source.shape[1:]

    @property
    def preparation(self) -> Preparation | None:
        """How the images were made from image files, if they were."""
        return self.origin.preparation

    @property
    def reading(self) -> LabelReading:
        """The settings that the labels were read with, such as a table's columns. A model keeps them for new data."""
        return self.origin.reading

    @property
    def hashes(self) -> np.ndarray | None:
        """A checksum of each image's content, if the set was loaded from the user's own data."""
        return self.origin.hashes

    @property
    def groups(self) -> np.ndarray | None:
        """A number for each image, which near-duplicates share. None if no images belong together."""
        return self.origin.groups

    @property
    def group_keys(self) -> np.ndarray:
        """Each image's group number, which near-duplicates share. Without `groups`, every image has its own."""
        return np.arange(len(self)) if self.groups is None else self.groups

    @property
    def strata(self) -> np.ndarray:
        """What a split keeps in proportion: each image's class, or 0 for all if the labels are no class numbers."""
        are_class_numbers = self.labels.ndim == 1 and self.labels.dtype.kind in "biu"
        return self.labels if are_class_numbers else np.zeros(len(self), int)

    def read(self, rows: Rows) -> np.ndarray:
        """Return some of the images.

        Args:
            rows: A row number, which gives one image; or a slice or a list of row numbers, which give a batch.

        Returns:
            The images, in the type that they are stored in.
        """
        # A subset shares the whole set's array, and `_rows` holds its own row numbers in that.
        return pick(self._source, rows) if self._rows is None else self._source[pick(self._rows, rows)]

    def subset(self, rows: Rows) -> Self:
        """Return some of the samples as a data set, without copying their images.

        Args:
            rows: A slice, a list of row numbers, or a boolean for each sample.

        Returns:
            A data set with the same classes.
        """
        numbers = np.atleast_1d(pick(np.arange(len(self)), rows))
        if numbers.ndim > 1:
            raise DataError(f"expected a slice or a list of rows, found {rows!r:.80}")
        subset = copy.copy(self)
        subset._keep(numbers)
        subset.files = self.files and tuple(self.files[number] for number in numbers)
        subset.origin = self.origin.subset(numbers)
        subset.source_rows = self.source_rows[numbers]
        return subset

    def split(self, fraction: float, seed: int = 0) -> tuple[Self, Self]:
        """Hold out a share of the samples, to validate or test on.

        In a set that was loaded from your own files, near-duplicates and the images of one `group` stay together.
        Where they go depends on their content, so it stays the same when other images come and go, unless a class is
        left far from its share. Any other set gives exactly that share of each class.

        Args:
            fraction: The share to hold out, between 0 and 1.
            seed: Decides which samples those are.

        Returns:
            The samples that remain, and those that are held out.
        """
        check_float("the fraction to split off", fraction, 0, 1, "()")
        seed = check_int("seed", seed, 0, 2**63 - 1)
        # `strata` is each sample's class. Samples with the same key stay together: it is their group's number, or else
        # their image's checksum. `_depth` counts the earlier splits that led to this set.
        strata = self.strata
        has_groups = self.groups is not None
        keys = self.groups if has_groups else self.hashes
        is_held = np.zeros(len(self), bool)
        if keys is not None:
            # Each key is held out at random. With `insists`, one group is held out even if chance picks none.
            is_held = held_by_group(keys, strata, fraction, seed, self._depth, insists=has_groups)
            misses_a_class = not np.isin(strata, strata[is_held]).all()
            # Chance may leave a class far from its share. Without groups, only a first split is corrected for that.
            if has_groups or (not self._depth and (len(self) < SMALL_SET or misses_a_class)):
                is_held = rebalanced(is_held, keys, strata, fraction)
        # As a last resort, a first split may divide near-duplicates, but never a group that the user named.
        may_divide_groups = not (has_groups and (self._depth or self.origin.has_named_groups))
        if not is_held.any() and may_divide_groups:
            is_held = held_by_class(strata, fraction, seed)
        if self.origin.is_predicted is not None:  # labels that a model wrote are no ground truth to test on
            is_held &= ~self.in_group_with(self.origin.is_predicted)
        return self.divided(is_held)

    def divided(self, is_held: np.ndarray) -> tuple[Self, Self]:
        """Return the samples for which `is_held` is False, and those for which it is True.

        Both count one more split in `_depth`, so that splitting them again makes independent random draws.
        """
        rest = self.subset(~is_held)
        held = self.subset(is_held)
        rest._depth = held._depth = self._depth + 1
        return rest, held

    def in_group_with(self, is_marked: np.ndarray) -> np.ndarray:
        """Return whether each image is marked, or shares its group with one that is.

        A group is a set of images that must stay in one split, such as near-duplicates.
        """
        return np.isin(self.group_keys, self.group_keys[is_marked])

    def folds(self, count: int) -> list[np.ndarray]:
        """Divide the samples into folds, which share the classes evenly and keep each group whole.

        Args:
            count: The number of folds, at least 2.

        Returns:
            The row numbers of each fold. A fold is empty if there are too few groups.
        """
        # Samples with the same key share a fold. Without groups, the key is the image's checksum, or else its row.
        keys = self.hashes if self.groups is None and self.hashes is not None else self.group_keys
        numbers = folds_of(keys, self.strata, check_int("count", count, 2))
        return [np.flatnonzero(numbers == fold) for fold in range(count)]

    def fingerprint(self) -> str:
        """Return a text that changes when any image, any label or their order does.

        A checkpoint stores it, so that resuming can tell whether the data is still the same.
        """
        checksum = zlib_ng.crc32(np.ascontiguousarray(self.labels, np.float64).tobytes())
        step = max(1, FINGERPRINT_BLOCK // math.prod(self.shape))
        for start in range(0, len(self), step):
            checksum = zlib_ng.crc32(as_batch(self.read(slice(start, start + step))).data, checksum)
        return f"{len(self)} samples of shape {self.shape}, checksum {checksum:08x}"

    def with_task(self, task: str | None) -> Self:
        """Return a shallow copy whose `task`, which says what the labels are for (such as "classify"), is replaced."""
        data = copy.copy(self)
        data.task = task
        return data

    def with_origin(self, origin: Origin) -> Self:
        """Return the same samples with another `origin`: the loader's record of their checksums, groups and so on."""
        data = copy.copy(self)
        data.origin = origin
        return data

    def with_images(self, images: np.ndarray, rows: np.ndarray) -> Self:
        """Return the same samples with the images `images[rows]`, which are not copied."""
        data = copy.copy(self)
        are_consecutive = len(rows) and (np.diff(rows) == 1).all()
        # A slice is a view. Scattered rows would be a copy, so their numbers are kept and looked up when read.
        data._source = images[rows[0] : rows[-1] + 1] if are_consecutive else images
        data._rows = None if are_consecutive else rows
        return data

    def renumbered(self) -> Self:
        """Return the same samples as a set of their own, whose subsets' `source_rows` count from its first image.

        `source_rows` holds each image's row in the set that it was taken from. A run stores its split by them.
        """
        data = copy.copy(self)
        data.source_rows = np.arange(len(self))
        return data


def pick(array: np.ndarray, rows: Any) -> np.ndarray:
    """Return `array[rows]`, or raise a DataError if that is no valid index."""
    try:
        return array[rows]
    except (IndexError, TypeError, ValueError) as error:
        raise DataError(f"cannot take those rows of {len(array):,}: {error}") from None


def as_dataset(data: object, what: str) -> Dataset:
    """Return a Dataset that is not empty, from one or from (images, labels). Errors call it `what`."""
    if isinstance(data, tuple | list) and len(data) == 2:
        data = Dataset(*data)
    if not isinstance(data, Dataset):
        hint = "; pass its .train or .test" if hasattr(data, "train") else ""
        raise DataError(f"{what} must be a Dataset or (images, labels), not {type(data).__name__}{hint}")
    if not len(data):
        raise DataError(f"{what} is empty")
    return data
