"""A data set's parts, and how what the readers give becomes them."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tipe.data.labels import labelling, warn_of_spellings
from tipe.dataset import Dataset
from tipe.dataset.scenes import Scenes
from tipe.errors import DataError
from tipe.readers.parts import Part
from tipe.tasks import task_suggested

TEST_FRACTION = 0.2


@dataclass(frozen=True)
class Data:
    """A data set's parts. `validation` is None unless the source has one; `train.split` makes one."""

    train: Dataset
    test: Dataset
    validation: Dataset | None = None
    unsplit: Dataset | None = None  # all of a source that had no parts, and that `test` was split from

    @property
    def classes(self) -> tuple[str, ...] | None:
        """The name of each class or target, where the source has names."""
        return self.train.classes

    @property
    def task(self) -> str:
        """The task that was asked for, or else the one that the labels suggest."""
        return self.train.task or task_suggested(self.train.labels)

    @property
    def target(self) -> tuple[str, ...] | None:
        """The columns that the labels were read from, if the source is a table."""
        return self.train._columns and self.train._columns[0]

    @property
    def parts(self) -> dict[str, Dataset]:
        """Those that there are, by name: "all" (`unsplit`), "train", "validation" and "test"."""
        parts = {"all": self.unsplit, "train": self.train, "validation": self.validation, "test": self.test}
        return {name: part for name, part in parts.items() if part is not None}

    @property
    def counts(self) -> dict[str, list[int]]:
        """For each part, the images of each of `classes`; or, in masks, the pixels."""
        if isinstance(self.train, Scenes):
            return {name: part.counts.tolist() for name, part in self.parts.items() if isinstance(part, Scenes)}
        size = 0 if self.task == "regress" else len(self.classes or ())

        def count(labels: np.ndarray) -> list[int]:
            return (np.bincount(labels, minlength=size) if labels.ndim == 1 else (labels > 0.5).sum(axis=0)).tolist()

        return {name: count(part.labels) if size else [] for name, part in self.parts.items()}


def assemble(parts: Mapping[str, Part], seed: int, task: str | None, whole_numbers: str, former: bool = False) -> Data:
    labelled = {name: part for name, part in parts.items() if part.labels is not None}
    for name in parts.keys() - labelled.keys():
        if name == "train" or not labelled:
            raise DataError(f"{parts[name].source} has images but no labels, so it can only be used to predict")
        warnings.warn(f"{parts[name].source} has no labels, so it is left out", stacklevel=3)
    labelled = dict(sorted(labelled.items(), key=lambda item: item[0] != "train"))
    first = next(iter(labelled.values()))
    for part in labelled.values():
        if (part.images.shape[1:], part.images.dtype.kind) != (first.images.shape[1:], first.images.dtype.kind):
            kinds = [f"{p.source} has {p.images.dtype} images of shape {p.images.shape[1:]}" for p in (first, part)]
            raise DataError(", but ".join(kinds))
    labels, classes, task = labelling(list(labelled.values()), task, whole_numbers, former)
    warn_of_spellings(classes or ())
    if first.columns and first.files and not classes and labels[0].ndim == 1:  # one column to regress
        classes, task = first.columns.target, task or "regress"
    sets = {}
    for (name, part), numbers in zip(labelled.items(), labels, strict=True):
        try:
            sets[name] = Dataset(part.images, numbers, classes, task=task, files=part.files)
        except DataError as error:
            raise DataError(f"{part.source}: {error}") from None
        sets[name].preparation, sets[name]._keys = part.preparation, part.keys
        sets[name]._groups, sets[name]._columns = part.groups, part.columns
    warn_of_shared_groups(labelled)
    return with_test_part(sets, seed, first.source)


def with_test_part(sets: Mapping[str, Dataset], seed: int, source: object) -> Data:
    """Without a test part, the validation part serves as one, or else one is split off."""
    if len(sets) == 1:
        (whole,) = sets.values()
        train, test = whole.split(TEST_FRACTION, seed)
        if whole._columns and whole._columns[1] and not len(test):
            raise DataError(f"no {whole._columns[1]} can be held out for testing and leave every class to train on")
        return Data(train, test, unsplit=whole)
    if "train" not in sets:
        raise DataError(f"there is no training part beside {source}")
    return Data(
        sets["train"], sets.get("test") or sets["validation"], sets.get("validation") if "test" in sets else None
    )


def warn_of_shared_groups(parts: Mapping[str, Part]) -> None:
    groups = {name: part.groups for name, part in parts.items() if part.groups is not None}
    for name in sorted(groups.keys() - {"train"}):
        if shared := len(np.intersect1d(groups[name], groups.get("train", []))):
            warnings.warn(f"the data's own train and {name} parts have {shared:,} groups in common", stacklevel=4)
