"""Keeps a metric honest: no image is scored that the model was trained on, or whose label nobody has checked."""

from dataclasses import replace

import numpy as np

from tipe.data.dataset import Dataset
from tipe.evaluation import Evaluation
from tipe.network import Network
from tipe.run.folds import Arrays
from tipe.support.terminal import note
from tipe.support.text import counted
from tipe.tasks.feed import Feed


def twins(train: Dataset, test: Dataset) -> np.ndarray:
    """For each test picture, the row of a training picture in its group, or -1."""
    ours, theirs = (part.hashes if part.groups is None else part.groups for part in (train, test))
    if ours is None or theirs is None or train is test:
        return np.full(len(test), -1)
    places = dict(zip(ours.tolist(), range(len(ours)), strict=True))
    return np.array([places.get(key, -1) for key in theirs.tolist()], np.int64)


def is_trained_on(test: Dataset, network: Network, train: Dataset | None = None) -> np.ndarray:
    """Return whether each image is one that the network was trained on, or is in the `train` split too."""
    is_seen = network.has_seen(test)
    if is_seen.any():  # then a record that is incomplete casts doubt on the others
        is_seen = network.may_have_seen(test)
    if train and train.hashes is not None and test.hashes is not None:
        is_seen |= np.isin(test.hashes, train.hashes)
    return is_seen


def scorable(test: Dataset, is_seen: np.ndarray) -> Dataset:
    """Return the images that can test a model: those that it has not seen, and whose labels are a person's."""
    is_predicted = np.zeros(len(test), bool) if test.is_predicted is None else test.is_predicted
    is_kept = ~is_seen & ~is_predicted
    if is_kept.all():
        return test
    if is_kept.any() and is_seen.any():
        note(f"{counted(int(is_seen.sum()), 'image')} not scored, as the model or its teacher was trained on them")
    if is_kept.any() and is_predicted.any():
        note(f"{counted(int(is_predicted.sum()), 'image')} left out of the metric, as tipe predicted their labels")
    return test.subset(is_kept)


def evaluation_of(feed: Feed, arrays: Arrays, is_leaked: np.ndarray) -> Evaluation:
    """Of all the samples and, if only some have leaked, of the rest."""
    result, rows = feed.conclude(arrays), np.flatnonzero(~is_leaked)
    if not 0 < len(rows) < len(is_leaked):
        return result
    rest = feed.task.feed(feed.data.subset(rows), feed.loss)
    return replace(result, without_copies=rest.conclude({name: array[rows] for name, array in arrays.items()}))
