"""A run's split, kept in its folder, so that resuming never depends on how a later release would split the data."""

from pathlib import Path

import numpy as np

from tipe.data import Data, Dataset
from tipe.data.splits import near
from tipe.errors import DataError
from tipe.network import Network
from tipe.run import folder as run_folder

TRAIN, VALIDATION, TEST, UNUSED = range(4)


def divided_images(source: Data) -> Dataset:
    """Return the images that a run divides: all of a source without splits, or else its training split."""
    return source.unsplit or source.train


def checksums_of(data: Dataset) -> np.ndarray:
    """Return what the images are known by. Those of a published set have no hashes, and never change their order."""
    return np.arange(len(data)) if data.hashes is None else data.hashes


def write(path: Path, source: Data, data: Data) -> None:
    """Store where each image that was divided went, and its group. `data` holds the run's splits of the `source`."""
    images = divided_images(source)
    divided = {
        TEST: data.test if source.unsplit else None,
        VALIDATION: None if source.validation else data.validation,
        TRAIN: data.train.untaught or data.train,  # last, since with folds it is the test split too
    }
    splits = np.full(len(images), UNUSED, np.uint8)
    for code, split in divided.items():
        if split:
            splits[np.isin(images.source_rows, split.source_rows)] = code
    groups = {} if images.groups is None else {"groups": images.groups}
    run_folder.write_arrays(path, {"checksums": checksums_of(images), "splits": splits, **groups})


def read(path: Path, source: Data, has_folds: bool) -> Data:
    """Return the splits that `write` stored, made of the `source`'s images, which may have been renamed since."""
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
    rows = np.empty(len(now), np.int64)
    rows[np.argsort(before, kind="stable")] = np.argsort(now, kind="stable")
    images = images.subset(rows)
    images.groups = stored.get("groups")
    train, validation, test = (images.subset(stored["splits"] == code) for code in (TRAIN, VALIDATION, TEST))
    if not source.unsplit:
        return Data(train, source.test, source.validation or validation or None, root=source.root)
    return Data(train, train if has_folds else test, validation or None, images, root=source.root)


def from_model(source: Data, network: Network) -> Data:
    """Return splits for a run of format 3 or earlier, which stored none, from its model's record of its images.

    The model goes on with every image that it may have been trained on, and is tested only on the rest.
    """
    images = divided_images(source)
    may_have_seen = network.may_have_seen(images)
    if network.trained_on.is_complete and not may_have_seen.any():
        raise DataError("this run was started on different training data: it was trained on none of these images")
    train = images.subset(may_have_seen)
    test = images.subset(~near(images, may_have_seen)) if source.unsplit else source.test
    return Data(train, test, source.validation, source.unsplit, root=source.root)
