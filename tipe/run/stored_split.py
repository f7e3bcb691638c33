"""A run's split, kept in its folder, so that resuming never depends on how a later release would split the data."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from tipe.data import Data, Dataset
from tipe.errors import DataError
from tipe.network import Network
from tipe.run import folder as run_folder

TRAIN, VALIDATION, TEST, UNUSED = range(4)


def divided_images(source: Data) -> Dataset:
    """Return the images that a run divides: all of a source without splits, or else its training split."""
    return source.unsplit or source.train


def checksums_of(data: Dataset) -> np.ndarray:
    """Return a number that identifies each image, by which a resumed run finds it again: its content's checksum.

    A published set such as MNIST has no checksums, but never changes its order, so its row numbers serve.
    """
    return np.arange(len(data)) if data.hashes is None else data.hashes


def as_arrays(source: Data, data: Data) -> dict[str, np.ndarray]:
    """Return the arrays that record how a run split its data, so that it can be resumed with the same splits.

    `source` is the data as it was read, and `data` has the run's splits of it. Only the images that the run divided
    itself are recorded: all of a source without splits, or else its training split. The arrays give each image's
    checksum, the code of its split and, if related images are grouped, its group's number.
    """
    images = divided_images(source)
    # A split that came with the source is None here, since the run did not make it.
    divided = {
        TEST: data.test if source.unsplit else None,
        VALIDATION: None if source.validation else data.validation,
        TRAIN: data.train,  # last, since with folds it is the test split too
    }
    splits = np.full(len(images), UNUSED, np.uint8)
    for code, split in divided.items():
        if split:
            splits[np.isin(images.source_rows, split.source_rows)] = code
    groups = {} if images.groups is None else {"groups": images.groups}
    return {"checksums": checksums_of(images), "splits": splits, **groups}


def read(path: Path, source: Data, has_folds: bool) -> Data:
    """Return the data divided into the splits that a run stored at `path`, in the arrays that `as_arrays` makes.

    `source` is the data as it was read again. Its images are matched by checksum, so they may have been renamed.
    `source.unsplit` is set if the data came without splits. If such a run is cross-validated (`has_folds`), it holds
    out no test split, and its `test` is its `train`.
    """
    stored = run_folder.read_arrays(path)
    images = divided_images(source)
    before = stored["checksums"]
    now = checksums_of(images)
    if not np.array_equal(np.sort(before), np.sort(now)):
        raise DataError(
            f"this run was started on different training data: it had {len(before):,} images, and now has "
            f"{len(now):,}, of which {np.count_nonzero(~np.isin(now, before)):,} are new. To train its model on other "
            "data, start a new run from it"
        )
    # For each stored image, its row now. This puts the images back in their old order.
    rows = np.empty(len(now), np.int64)
    rows[np.argsort(before, kind="stable")] = np.argsort(now, kind="stable")
    images = images.subset(rows)
    images = images.with_origin(replace(images.origin, groups=stored.get("groups")))
    train, validation, test = (images.subset(stored["splits"] == code) for code in (TRAIN, VALIDATION, TEST))
    if not source.unsplit:
        return Data(train, source.test, source.validation or validation or None, root=source.root)
    return Data(train, train if has_folds else test, validation or None, images, root=source.root)


def from_model(source: Data, network: Network) -> Data:
    """Rebuild the splits of a run whose checkpoint is too old to have stored them (file format 3 or earlier).

    The network keeps checksums of its training images in `trained_on`, though that list may be incomplete. Every image
    that it may have seen goes into the training split. If `source`, the data as it was read, has no test split of its
    own (`unsplit` is set), the test split is the other images, without those in a group with a training image.
    """
    images = divided_images(source)
    may_have_seen = network.may_have_seen(images)
    if network.trained_on.is_complete and not may_have_seen.any():
        raise DataError("this run was started on different training data: it was trained on none of these images")
    train = images.subset(may_have_seen)
    test = images.subset(~images.in_group_with(may_have_seen)) if source.unsplit else source.test
    return Data(train, test, source.validation, source.unsplit, root=source.root)
