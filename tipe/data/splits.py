"""`Data`: the training, validation and test splits of a data set."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tipe.data.dataset import Dataset
from tipe.data.labels.guess import task_of_dataset
from tipe.data.labels.kinds import LABELS
from tipe.errors import DataError
from tipe.graph.trained_on import TrainedOn
from tipe.support.text import html_table, paragraph, show_shape

TEST_FRACTION = 0.2


class RecognisedLayout(NamedTuple):
    """The `name` of the layout that a folder was read in, the `evidence` for it, and the files that are `unused`."""

    name: str
    evidence: str
    unused: list[str]
    root: Path

    def after_reading(self, splits: Iterable[Dataset]) -> "RecognisedLayout":
        """Return a copy whose `unused`, the folder's files that were not read, omits the image files of the `splits`.

        A page of a TIFF file, which is named like stack.tif[3], counts as a use of that file.
        """
        used = {re.sub(r"\[\d+\]$", "", file) for split in splits for file in split.files or ()}  # stack.tif[3]
        return self._replace(unused=[file for file in self.unused if file not in used])


@dataclass(frozen=True)
class Data:
    """The splits of a data set, as `tipe.data.load` gives them.

    Attributes:
        train: The training split.
        test: The test split.
        validation: The validation split, if the source has one. `train.split(0.1)` makes one.
        unsplit: All the images, if the source had no splits and `test` was held out of it.
        layout: How the folder was read, if the source was one.
        root: The folder that the image files lie under.
    """

    train: Dataset
    test: Dataset
    validation: Dataset | None = None
    unsplit: Dataset | None = None
    layout: RecognisedLayout | None = None
    root: Path | None = None

    def _repr_html_(self) -> str:
        """Return a summary and a table of the splits' counts, which a notebook shows."""
        summary = f"{self.image_description.capitalize()}, {self.description}; the task is {self.task}"
        return paragraph(summary) + html_table(self.rows)

    @property
    def classes(self) -> tuple[str, ...] | None:
        """The name of each class or target, if the source has names."""
        return self.train.classes

    @property
    def task(self) -> str:
        """The task that was asked for, or else the one that the labels suggest."""
        return task_of_dataset(self.train)

    @property
    def target(self) -> tuple[str, ...] | None:
        """The columns that the labels were read from, if the source is a table."""
        columns = self.train.reading.columns
        return columns.target if columns else None

    @property
    def parts(self) -> dict[str, Dataset]:
        """The splits that exist, by name: "all", "train", "validation" and "test".

        "all" is the whole source, and is there only if it had no splits of its own.
        """
        splits = {"all": self.unsplit, "train": self.train, "validation": self.validation, "test": self.test}
        return {name: split for name, split in splits.items() if split is not None}

    @property
    def counts(self) -> dict[str, list[int]]:
        """For each split, each class's number of images; or of pixels in segmentation, or of boxes in detection."""
        return {name: LABELS[self.task].counts(split) for name, split in self.parts.items()}

    @property
    def image_description(self) -> str:
        """A phrase about the images, such as "images of 1x28x28" or "images resized to 3x64x64"."""
        return f"images {'resized to' if self.train.origin.was_resized else 'of'} {show_shape(self.train.shape)}"

    @property
    def description(self) -> str:
        """A phrase about the labels, such as "in 10 classes"."""
        return LABELS[self.task].describe(list(self.parts.values()))

    @property
    def rows(self) -> list[list[str]]:
        """The cells of a table with a column for each split: a heading, the `counts`, and the number of images."""
        counts = self.counts
        rows = [["class", *counts]]
        # There are no counts for regression, and so no row for each class.
        for number, name in enumerate(self.classes or () if counts["train"] else ()):
            rows.append([name, *(f"{column[number]:,}" for column in counts.values())])
        # If the rows above count pixels or boxes, the number of images is not their total.
        last = "total" if LABELS[self.task].counts_images else "images"
        rows.append([last, *(f"{len(split):,}" for split in self.parts.values())])
        return rows

    def map(self, change: Callable[[Dataset], Dataset]) -> "Data":
        """Return the data with `change` applied to each of its splits."""
        return replace(
            self,
            train=change(self.train),
            test=change(self.test),
            validation=None if self.validation is None else change(self.validation),
            unsplit=None if self.unsplit is None else change(self.unsplit),
        )


def with_test_split(splits: Mapping[str, Dataset], seed: int, trained_on: TrainedOn | None) -> Data:
    """Return a data set's splits as `Data`, which always has a test split.

    From a single split, some images are held out for testing. If there are just a training and a validation split, the
    validation split becomes the test split.

    Args:
        splits: The source's own splits, by name.
        seed: Decides which images are held out.
        trained_on: An existing model's training images. They stay out of a new test split, unless it would be empty.
    """
    if len(splits) == 1:
        (unsplit,) = splits.values()
        return Data(*held_out(unsplit, seed, trained_on), unsplit=unsplit)
    if "train" not in splits:
        raise DataError(f"the data has no training split, but only {' and '.join(splits)}")
    if "test" not in splits:
        return Data(splits["train"], splits["validation"])
    return Data(splits["train"], splits["test"], splits.get("validation"))


def held_out(unsplit: Dataset, seed: int, trained_on: TrainedOn | None) -> tuple[Dataset, Dataset]:
    """Return the training and the test split of a source that has neither.

    `trained_on` records the checksums of an existing model's training images. Those and their near-duplicates are moved
    from the test split to the training split, unless that would leave nothing to test on.
    """
    train, test = unsplit.split(TEST_FRACTION, seed)
    columns = unsplit.reading.columns
    # `columns.group` is the table's column, such as "patient", whose rows must stay together.
    if columns and columns.group and not len(test):
        raise DataError(f"no {columns.group} can be held out for testing and leave every class to train on")
    if trained_on is None or trained_on.is_unknown or unsplit.hashes is None:
        return train, test
    # `source_rows` has each image's index in the original data, and `hashes` its checksum. `divided` returns the images
    # for which its argument is False, and then those for which it is True.
    is_held = np.isin(unsplit.source_rows, test.source_rows)
    is_unseen = is_held & ~unsplit.in_group_with(trained_on.may_include(unsplit.hashes))
    return unsplit.divided(is_unseen) if 0 < is_unseen.sum() < is_held.sum() else (train, test)
