"""Converts the labels that a source holds to class numbers, or to rows of targets."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tipe.data.arrays import as_array, as_float32, as_targets
from tipe.data.dataset import Dataset, Origin
from tipe.data.options import ReadOptions
from tipe.data.raw import RawSplit, natural_sort_key, nfc_normalized
from tipe.errors import DataError
from tipe.graph.card import LabelReading
from tipe.support.terminal import note

# Integer labels below this serve as class numbers as they are. Higher ones do only if few classes would be empty.
SMALL_LABEL_LIMIT = 256

Labelling = tuple[list[np.ndarray], Sequence[str] | None]  # each split's labels, and the names of classes or targets


class RawLabels(NamedTuple):
    """The labels of all the splits as their source has them, before a task has interpreted them.

    Attributes:
        arrays: The labels of each split, as strings or numbers.
        first: The training split, whose class names and source stand for all.
    """

    arrays: list[np.ndarray]
    first: RawSplit

    @classmethod
    def of(cls, splits: Sequence[RawSplit]) -> "RawLabels":
        """Return the checked labels of the splits, of which the training split must come first."""
        return cls([checked_labels(split) for split in splits], splits[0])

    @property
    def columns(self) -> list[np.ndarray] | None:
        """Each split's labels as (N, columns) if they are a table's named columns, and otherwise None.

        They are if the training split, `first`, has 2-D labels and has `classes`, which then holds the headings.
        """
        is_table = self.first.classes and np.ndim(self.first.labels) == 2  # type: ignore[arg-type]
        return [labels.reshape(len(labels), -1) for labels in self.arrays] if is_table else None

    def as_classes(self, task: str) -> Labelling:
        """Return each split's labels for classification, and the names of the classes if they have any.

        Strings and whole numbers become class numbers. Rows, such as one-hot or multi-label ones, become float32.

        Raises:
            DataError: If each label is one number and some are fractions, which does not suit the named `task`.
        """
        # `self.columns` has each split's labels if a table has a column for each class. `first` is the training split.
        if self.columns:
            return [as_float32(labels) for labels in self.columns], self.first.classes
        # The source has named and numbered its classes already.
        if self.first.classes is not None:
            return self.arrays, self.first.classes
        arrays = self.arrays
        if all(are_whole(labels) for labels in arrays):
            arrays = [labels.astype(np.int64) for labels in arrays]
        if all(labels.dtype.kind != "f" and labels.ndim == 1 for labels in arrays):
            # Integers that label image files, such as the folders 1/ to 5/, are class names and not class numbers.
            return number_classes(arrays, are_names=self.first.files is not None)
        if any(labels.ndim == 1 for labels in arrays):
            raise DataError(f"the labels in {self.first.source} have fractions, so the task is regress, not {task}")
        return [as_float32(labels) for labels in arrays], None

    def as_numbers(self) -> Labelling:
        """Return each split's labels as float32 targets for regression, and the targets' names if they have any.

        Class names that are numbers count too, such as those of the folders 18/ and 19.5/.
        """
        # `first` is the training split. All the splits share its class names, and errors name its source.
        first = self.first
        # `self.columns` has each split's labels if they are a table's columns, whose headings are `first.classes`.
        if self.columns:
            return [as_float32(labels) for labels in self.columns], first.classes
        arrays = self.arrays
        try:
            if first.classes is not None:  # the labels are class numbers, so look up their names
                arrays = [np.array(first.classes)[labels] for labels in arrays]
            targets = [
                as_targets(labels if labels.dtype == np.uint8 else labels.astype(np.float64)) for labels in arrays
            ]
        except ValueError as error:
            raise DataError(f"regression needs numbers, but {first.source} has names for labels ({error})") from None
        # A single target is named by its column's heading, `first.columns.target`, if the table lists image files. In a
        # table whose rows hold the pixels, the heading is one such as "label", which would be a poor name.
        if first.columns and first.files and targets[0].ndim == 1:
            return targets, first.columns.target
        return targets, None


def checked_labels(split: RawSplit) -> np.ndarray:
    """Return a split's labels as an array with, for each image, a string, a finite number or an array of numbers."""
    try:
        labels = np.asarray(split.labels)
    except ValueError:
        raise DataError(f"the labels in {split.source} are not all the same shape") from None
    if labels.shape[:1] != (len(split.images),):
        raise DataError(f"{split.source} has {len(split.images):,} images but {len(np.atleast_1d(labels)):,} labels")
    if labels.dtype.kind in "SU":
        names = np.strings.decode(labels.ravel(), errors="replace") if labels.dtype.kind == "S" else labels.ravel()
        return np.array([nfc_normalized(name) for name in names])
    labels = as_array(labels, f"labels in {split.source}")
    if not np.isfinite(labels).all():
        sample = np.argwhere(~np.isfinite(labels))[0, 0]
        raise DataError(f"the label of sample {sample} in {split.source} is not finite")
    return labels.ravel() if labels.size == len(labels) else labels


def is_one_hot(labels: np.ndarray) -> bool:
    """Return whether the labels are rows of zeros with a single 1 in each."""
    return labels.ndim == 2 and bool(np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all())


def are_whole(labels: np.ndarray) -> bool:
    """Return whether each label is one whole number, even if it is stored as a float."""
    return labels.ndim == 1 and labels.dtype.kind != "U" and bool((labels == np.rint(labels)).all())


def number_classes(labels_by_split: list[np.ndarray], are_names: bool) -> tuple[list[np.ndarray], Sequence[str]]:
    """Return each split's class numbers and the names of the classes, from labels that are strings or integers.

    Integers from 0 up stay as they are, if all are below SMALL_LABEL_LIMIT or they use over about half of the numbers
    up to the largest. That is a heuristic against many empty classes. Other labels are sorted as names, with 9 before
    10, and numbered.

    Args:
        labels_by_split: An array of shape (N,) for each split.
        are_names: Whether integers are only names, as they are for image files and folders. Ratings from 1 to 5 then
            make five classes, and not six.
    """
    if not are_names and all(labels.dtype.kind == "i" for labels in labels_by_split):
        values = np.unique(np.concatenate(labels_by_split))
        if values[0] >= 0 and values[-1] < max(SMALL_LABEL_LIMIT, 2 * len(values)):
            return labels_by_split, [str(number) for number in range(values[-1] + 1)]
    names_by_split = [labels.astype(str).tolist() for labels in labels_by_split]
    classes = sorted(set().union(*names_by_split), key=natural_sort_key)
    number_of = {name: number for number, name in enumerate(classes)}
    return [np.array([number_of[name] for name in names]) for names in names_by_split], classes


def warn_of_spellings(classes: Sequence[str]) -> None:
    """Warn the user of class names that differ only in case or in the space around them."""
    first_spellings: dict[str, str] = {}
    for name in classes:
        first = first_spellings.setdefault(name.strip().casefold(), name)
        if first != name:
            note(f"{first!r} and {name!r} differ only in case or in the space around them, but are kept as two classes")


def as_datasets(
    splits: Mapping[str, RawSplit],
    labels: list[np.ndarray],
    classes: Sequence[str] | None,
    task: str,
    options: ReadOptions,
) -> dict[str, Dataset]:
    """Return a `Dataset` for each split, with the converted `labels`, which are in the same order as the splits.

    Images that were stored as arrays are brought to any size and channels that the `options` ask for.

    `classes` names the classes or targets, and `task` is what the labels were converted for.
    """
    warn_of_spellings(classes or ())
    datasets = {}
    for (name, split), split_labels in zip(splits.items(), labels, strict=True):
        images = split.images
        preparation = split.preparation
        # A preparation says how an image is resized and converted. Only image files have one already, and they are
        # resized when they are decoded.
        if not preparation and (options.image_size or options.channels):
            from tipe.data.images.preparing import prepared_array  # arrays otherwise do without Pillow

            # `depth` is the channels that the user or the model asks for. `digit=False` turns off MNIST-style centring.
            shape = (options.depth or images.shape[1], *(options.image_size or images.shape[2:]))
            preparation = replace(options.preparation_for(*shape), digit=False)
            images = prepared_array(preparation, images, split.source)
        # How the data was read, and each image's checksum and group. A group's images stay in one split.
        origin = Origin(
            preparation=preparation,
            reading=LabelReading(split.columns),
            hashes=split.hashes,
            groups=split.groups,
            has_named_groups=bool(split.columns and split.columns.group),
        )
        # Integer labels imply classification. Floats could suit several tasks, so the Dataset is told which.
        stated_task = task if split_labels.dtype.kind == "f" else None
        try:
            datasets[name] = Dataset(images, split_labels, classes, task=stated_task, files=split.files, origin=origin)
        except DataError as error:
            raise DataError(f"{split.source}: {error}") from None
    return datasets
