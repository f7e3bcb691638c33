"""Keeps a metric honest: no image is scored that the model was trained on, or whose label nobody has checked."""

from dataclasses import replace

import numpy as np

from tipe.data.dataset import Dataset
from tipe.evaluation import Evaluation
from tipe.network import Network
from tipe.support.terminal import note
from tipe.support.text import counted
from tipe.tasks import TASKS
from tipe.tasks.feed import Feed, Measures

ONLY_TWINS = "every test image has a near-duplicate in training, so the metric is too high"
ONLY_PREDICTIONS = (
    "the labels are tipe's own predictions, which nobody has corrected, so they cannot test a model. Check them in an "
    "annotation tool, and save each one there"
)


def twins(train: Dataset, test: Dataset) -> np.ndarray:
    """Return, for each test image, the row of a training image that is a near-duplicate of it; or else -1."""
    # Near-duplicates share a group number. Without groups, only exact copies are found, by their checksums.
    train_keys = train.hashes if train.groups is None else train.groups
    test_keys = test.hashes if test.groups is None else test.groups
    if train_keys is None or test_keys is None or train is test:
        return np.full(len(test), -1)
    rows_by_key = {key: row for row, key in enumerate(train_keys.tolist())}
    return np.array([rows_by_key.get(key, -1) for key in test_keys.tolist()], np.int64)


def is_trained_on(test: Dataset, network: Network, train: Dataset | None = None) -> np.ndarray:
    """Return whether each image is one that the network was trained on, or is in the `train` split too.

    A network keeps checksums of its training images, but the list may be incomplete. `has_seen` marks the images on it,
    and `may_have_seen` also those that it cannot rule out.
    """
    is_seen = network.has_seen(test)
    if is_seen.any():  # the sets overlap, so images that an incomplete list cannot rule out are suspect too
        is_seen = network.may_have_seen(test)
    if train and train.hashes is not None and test.hashes is not None:
        is_seen |= np.isin(test.hashes, train.hashes)
    return is_seen


def scorable(test: Dataset, is_seen: np.ndarray | None = None) -> Dataset:
    """Return `test` without the images that cannot test a model, and print how many are left out.

    Those are the images that it was trained on, which `is_seen` marks, and the images whose labels are tipe's own
    uncorrected predictions, which `origin.is_predicted` marks.
    """
    none = np.zeros(len(test), bool)
    is_seen = none if is_seen is None else is_seen
    is_predicted = none if test.origin.is_predicted is None else test.origin.is_predicted
    is_kept = ~is_seen & ~is_predicted
    if is_kept.all():
        return test
    if is_kept.any() and is_seen.any():
        note(f"{counted(int(is_seen.sum()), 'image')} not scored, to leave out copies of training images")
    if is_kept.any() and is_predicted.any():
        note(f"{counted(int(is_predicted.sum()), 'image')} left out of the metric, as tipe predicted their labels")
    return test.subset(is_kept)


def is_alone_in_its_class(data: Dataset) -> np.ndarray:
    """Return, for each image, whether all the images of its class are in one group.

    A group is a set of related images, such as near-duplicates, which cross-validation keeps in one fold. So such a
    class is never trained on when it is tested. `strata` has each image's class, and `group_keys` its group.
    """
    classes, _ = np.unique(np.column_stack([data.strata, data.group_keys]), axis=0).T
    numbers, group_counts = np.unique(classes, return_counts=True)
    return np.isin(data.strata, numbers[group_counts == 1])


def evaluation_on(is_included: np.ndarray, feed: Feed, measures: Measures) -> Evaluation:
    """Return the evaluation of some of a feed's samples, given the measures of all of them.

    `is_included` has a bool for each sample. A feed pairs a model with its data, and `measures` are the named arrays
    that it gave, with an entry for each sample. The model is not run again.
    """
    subset = TASKS[feed.predictor.task].objective.feed(feed.predictor, feed.data.subset(is_included), feed.loss)
    return subset.evaluation({name: array[is_included] for name, array in measures.items()})


def evaluation_of(feed: Feed, measures: Measures, has_twin: np.ndarray) -> Evaluation:
    """Return the evaluation of a feed's samples from their `measures`: named arrays, with an entry for each sample.

    `has_twin` marks the samples with a near-duplicate in the training data. If only some have one, the result's
    `without_copies` is the evaluation of the others.
    """
    result = feed.evaluation(measures)
    if has_twin.all() or not has_twin.any():
        return result
    return replace(result, without_copies=evaluation_on(~has_twin, feed, measures))
