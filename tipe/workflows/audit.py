"""Keeps a figure honest about test pictures that are near-copies of training pictures."""

from dataclasses import replace

import numpy as np

from tipe.dataset import Dataset
from tipe.evaluation import Evaluation
from tipe.tasks.feed import Feed
from tipe.workflows.folds import Arrays


def twins(train: Dataset, test: Dataset) -> np.ndarray:
    """For each test picture, the row of a training picture in its group, or -1."""
    ours, theirs = (part.hashes if part.groups is None else part.groups for part in (train, test))
    if ours is None or theirs is None or train is test:
        return np.full(len(test), -1)
    places = dict(zip(ours.tolist(), range(len(ours)), strict=True))
    return np.array([places.get(key, -1) for key in theirs.tolist()])


def evaluation_of(feed: Feed, arrays: Arrays, is_leaked: np.ndarray) -> Evaluation:
    """Of all the samples and, if only some have leaked, of the rest."""
    result, rows = feed.conclude(arrays), np.flatnonzero(~is_leaked)
    if not 0 < len(rows) < len(is_leaked):
        return result
    rest = feed.task.feed(feed.data.subset(rows), feed.loss)
    return replace(result, without_copies=rest.conclude({name: array[rows] for name, array in arrays.items()}))
