"""From the labels that a source holds to class numbers, or to rows of targets."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tipe.data.arrays import as_array, as_float32
from tipe.data.dataset import Dataset
from tipe.data.options import ReadOptions
from tipe.data.raw import RawSplit, composed, natural
from tipe.errors import DataError
from tipe.graph.card import LabelReading
from tipe.support.terminal import note

MOST_UNUSED = 256  # labels are class numbers as they stand unless that would leave many classes empty

Labelling = tuple[list[np.ndarray], Sequence[str] | None]  # each part's labels, and the names of classes or targets


class RawLabels(NamedTuple):
    """Each part's labels as its source has them, before a task has read them. `first` is the training part."""

    arrays: list[np.ndarray]
    first: RawSplit

    @classmethod
    def of(cls, parts: Sequence[RawSplit]) -> "RawLabels":
        return cls(list(map(plain_labels, parts)), parts[0])

    @property
    def columns(self) -> list[np.ndarray] | None:
        """The same as rows, if they are a table's columns, which `first.classes` names."""
        is_table = self.first.classes and np.ndim(self.first.labels) == 2  # type: ignore[arg-type]
        return [found.reshape(len(found), -1) for found in self.arrays] if is_table else None

    def as_classes(self, task: str) -> Labelling:
        """Class numbers from names or whole numbers. Rows stay as they are."""
        if self.first.classes is not None:
            return list(map(as_float32, self.columns)) if self.columns else self.arrays, self.first.classes
        arrays = [found.astype(np.int64) for found in self.arrays] if all(map(are_whole, self.arrays)) else self.arrays
        if all(found.dtype.kind != "f" and found.ndim == 1 for found in arrays):
            return numbered(arrays, are_names=self.first.files is not None)
        if any(found.ndim == 1 for found in arrays):
            raise DataError(f"the labels in {self.first.source} have fractions, so the task is regress, not {task}")
        return list(map(as_float32, arrays)), None

    def as_numbers(self) -> Labelling:
        """Also from names, such as those of the folders 18/ and 19.5/."""
        first = self.first
        if self.columns:
            return list(map(as_float32, self.columns)), first.classes
        try:
            named = [found if first.classes is None else np.array(first.classes)[found] for found in self.arrays]
            values = [as_float32(found.astype(np.float64)) for found in named]
        except ValueError as error:
            raise DataError(f"regression needs numbers, but {first.source} has names for labels ({error})") from None
        return values, first.columns.target if first.columns and first.files and values[0].ndim == 1 else None


def plain_labels(part: RawSplit) -> np.ndarray:
    """Names or finite numbers: one for each image, or an array of them."""
    try:
        labels = np.asarray(part.labels)
    except ValueError:
        raise DataError(f"the labels in {part.source} are not all the same shape") from None
    if labels.shape[:1] != (len(part.images),):
        raise DataError(f"{part.source} has {len(part.images):,} images but {len(np.atleast_1d(labels)):,} labels")
    if labels.dtype.kind in "SU":
        names = np.strings.decode(labels.ravel(), errors="replace") if labels.dtype.kind == "S" else labels.ravel()
        return np.array(list(map(composed, names)))
    labels = as_array(labels, f"labels in {part.source}")
    if not np.isfinite(labels).all():
        raise DataError(f"the label of sample {np.argwhere(~np.isfinite(labels))[0, 0]} in {part.source} is not finite")
    return labels.ravel() if labels.size == len(labels) else labels


def is_one_hot(labels: np.ndarray) -> bool:
    return labels.ndim == 2 and bool(np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all())


def are_whole(labels: np.ndarray) -> bool:
    return labels.ndim == 1 and labels.dtype.kind != "U" and bool((labels == np.rint(labels)).all())


def numbered(labels: list[np.ndarray], are_names: bool) -> tuple[list[np.ndarray], Sequence[str]]:
    """Each part's class numbers, and the classes. Stored labels that can serve as class numbers stay as they are.

    Those of picture files `are_names`, as folders' are: ratings from 1 to 5 are five classes.
    """
    if not are_names and all(part.dtype.kind == "i" for part in labels):
        found = np.unique(np.concatenate(labels))
        if found[0] >= 0 and found[-1] < max(MOST_UNUSED, 2 * len(found)):
            return labels, [str(number) for number in range(found[-1] + 1)]
    names = [part.astype(str).tolist() for part in labels]
    places = {name: place for place, name in enumerate(sorted(set().union(*names), key=natural))}
    return [np.array([places[name] for name in part]) for part in names], list(places)


def warn_of_spellings(classes: Sequence[str]) -> None:
    first: dict[str, str] = {}
    for name in classes:
        if (other := first.setdefault(name.strip().casefold(), name)) != name:
            why = "differ only in case or in the space around them"
            note(f"{other!r} and {name!r} {why}, but are kept as two classes")


def as_datasets(
    parts: Mapping[str, RawSplit],
    labels: list[np.ndarray],
    classes: Sequence[str] | None,
    task: str,
    options: ReadOptions,
) -> dict[str, Dataset]:
    """Images that were stored as arrays are brought to any size and channels that were asked for."""
    warn_of_spellings(classes or ())
    sets = {}
    for (name, part), numbers in zip(parts.items(), labels, strict=True):
        images, record = part.images, part.preparation
        if not record and (options.image_size or options.channels):
            from tipe.data.images.preparing import prepared_array  # arrays otherwise do without Pillow

            shape = (options.depth or images.shape[1], *(options.image_size or images.shape[2:]))
            record = replace(options.preparation_for(*shape), digit=False)
            images = prepared_array(record, images, part.source)
        try:
            data = Dataset(images, numbers, classes, task=task if numbers.dtype.kind == "f" else None, files=part.files)
        except DataError as error:
            raise DataError(f"{part.source}: {error}") from None
        data.preparation, data.hashes, data.groups = record, part.hashes, part.groups
        data.has_named_groups = bool(part.columns and part.columns.group)
        data.reading = LabelReading(part.columns)
        sets[name] = data
    return sets
