"""A data set's parts, and how what the readers give becomes them."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tipe.data.dataset import Dataset
from tipe.data.options import ReadOptions
from tipe.data.raw import RawSplit, nchw
from tipe.data.splitting import keys_of
from tipe.errors import DataError
from tipe.network import Network
from tipe.support.terminal import note
from tipe.support.text import html_table, paragraph, show_shape
from tipe.tasks.guess import task_for

TEST_FRACTION = 0.2


class RecognisedLayout(NamedTuple):
    """A folder's layout, the evidence for it, and the files that it leaves `unused`."""

    name: str
    evidence: str
    unused: list[str]
    root: Path

    def after_reading(self, parts: Iterable[Dataset]) -> "RecognisedLayout":
        read = {re.sub(r"\[\d+\]$", "", file) for part in parts for file in part.files or ()}
        return self._replace(unused=[file for file in self.unused if file not in read])


@dataclass(frozen=True)
class Data:
    """A data set's parts. `validation` is None unless the source has one; `train.split` makes one."""

    train: Dataset
    test: Dataset
    validation: Dataset | None = None
    unsplit: Dataset | None = None  # all of a source that had no parts, and that `test` was split from
    layout: "RecognisedLayout | None" = None  # of a folder
    root: Path | None = None  # the folder that the image files lie under

    def _repr_html_(self) -> str:
        kind = task_for(self.train).describe(list(self.parts.values()))
        return paragraph(f"Images of {show_shape(self.train.shape)}, {kind}; the task is {self.task}") + html_table(
            self.rows
        )

    @property
    def rows(self) -> list[list[str]]:
        """A table of `counts`, and of the parts' sizes."""
        counts, last = self.counts, "total" if task_for(self.train).evaluation.unit == "images" else "images"
        columns = [[*counts[name], len(part)] for name, part in self.parts.items()]
        names = [*(self.classes or () if counts["train"] else ()), last]
        return [
            ["class", *counts],
            *([name, *(f"{n:,}" for n in row)] for name, *row in zip(names, *columns, strict=True)),
        ]

    @property
    def classes(self) -> tuple[str, ...] | None:
        """The name of each class or target, where the source has names."""
        return self.train.classes

    @property
    def task(self) -> str:
        """The task that was asked for, or else the one that the labels suggest."""
        return task_for(self.train).name

    @property
    def target(self) -> tuple[str, ...] | None:
        """The columns that the labels were read from, if the source is a table."""
        columns = self.train.reading.columns
        return columns.target if columns else None

    @property
    def parts(self) -> dict[str, Dataset]:
        """Those that there are, by name: "all" (`unsplit`), "train", "validation" and "test"."""
        parts = {"all": self.unsplit, "train": self.train, "validation": self.validation, "test": self.test}
        return {name: part for name, part in parts.items() if part is not None}

    @property
    def counts(self) -> dict[str, list[int]]:
        """For each part, the images of each of `classes`; or, in masks, the pixels."""
        return {name: task_for(self.train).counts(part) for name, part in self.parts.items()}


def arranged(parts: Mapping[str, RawSplit], options: ReadOptions) -> dict[str, RawSplit]:
    """Parts that are stored as arrays, with their channels first and their hashes."""
    picture, result = options.preparation, {}
    fits = (lambda images: images.shape[1:] == picture.shape) if picture else None
    for name, part in parts.items():
        images = part.images if part.is_nchw else nchw(part.images, part.source, options.layout, fits)
        is_fixed = part.is_published and len(parts) > 1
        result[name] = replace(part, images=images, hashes=None if is_fixed else keys_of(images))
    return result


def labelled_splits(parts: Mapping[str, RawSplit], options: ReadOptions) -> dict[str, RawSplit]:
    """Those that have labels, the training part first."""
    labelled = {name: part for name, part in parts.items() if part.labels is not None}
    for name in parts.keys() - labelled.keys():
        if name == "train" or not labelled:
            raise DataError(f"{parts[name].source} has images but no labels, so it can only be used to predict")
        note(f"{parts[name].source} has no labels, so it is left out")
    labelled = dict(sorted(labelled.items(), key=lambda item: item[0] != "train"))
    first = next(iter(labelled.values()))
    for part in labelled.values():
        differ = part.images.shape[1:] != first.images.shape[1:] and not (options.image_size or options.channels)
        if differ or part.images.dtype.kind != first.images.dtype.kind:
            kinds = [f"{p.source} has {p.images.dtype} images of shape {p.images.shape[1:]}" for p in (first, part)]
            raise DataError(", but ".join(kinds))
    groups = {name: part.groups for name, part in labelled.items() if part.groups is not None}
    for name in sorted(groups.keys() - {"train"}):
        if shared := len(np.intersect1d(groups[name], groups.get("train", []))):
            note(f"the data's own train and {name} parts have {shared:,} groups in common")
    return labelled


def with_test_split(sets: Mapping[str, Dataset], seed: int, network: Network | None = None) -> Data:
    """Without a test part, the validation part serves as one, or else one is split off.

    What a `network` has been trained on is kept out of that, if anything else is left.
    """
    if len(sets) == 1:
        (whole,) = sets.values()
        train, test = whole.split(TEST_FRACTION, seed)
        if (columns := whole.reading.columns) and columns.group and not len(test):
            raise DataError(f"no {columns.group} can be held out for testing and leave every class to train on")
        if network and not network.trained_on.is_unknown:
            is_held = np.isin(whole.source_rows, test.source_rows)
            is_fair = is_held & ~near(whole, network.may_have_seen(whole))
            if 0 < is_fair.sum() < is_held.sum():
                train, test = whole.parted(is_fair)
        return Data(train, test, unsplit=whole)
    if "train" not in sets:
        raise DataError(f"the data has no training part, but only {' and '.join(sets)}")
    return Data(
        sets["train"], sets.get("test") or sets["validation"], sets.get("validation") if "test" in sets else None
    )


def near(data: Dataset, marked: np.ndarray) -> np.ndarray:
    """Which images are marked, or are in a group with one that is."""
    return np.isin(data.group_keys, data.group_keys[marked])
