"""Cross-validation: every picture is tested once, by a model that has learned from the other folds."""

from collections.abc import Callable

import numpy as np

from tipe.data.dataset import Dataset
from tipe.errors import DataError

Arrays = dict[str, np.ndarray]  # a feed's measures, with an entry for each sample


def out_of_fold(data: Dataset, count: int, measure: Callable[[int, Dataset, Dataset], Arrays]) -> Arrays:
    """`measure` is given a fold's number, from 1, the rest of the data, and the fold."""
    folds, merged = [rows for rows in data.folds(count) if len(rows)], Arrays()
    if len(folds) < 2:
        raise DataError("cross-validation needs at least two groups of pictures, but these are all of one")
    for number, rows in enumerate(folds, 1):
        for name, array in measure(number, *data.parted(np.isin(np.arange(len(data)), rows))).items():
            merged.setdefault(name, np.zeros((len(data), *array.shape[1:]), array.dtype))[rows] = array
    return merged
