"""Joins near-duplicates into groups, which a split keeps whole."""

import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tipe.data.dataset import Dataset
from tipe.data.duplicates import names
from tipe.data.duplicates.similarity import similar_pairs
from tipe.data.raw import natural_sort_key
from tipe.data.splitting import connected_components, image_checksums, members_of

# Scores of `match_scores`. Under the first, different digits and solar cells begin to be joined.
MATCH_SCORE = 10
# Enough in a set most of whose images have such a match, as objects were then evidently shot several times.
FAINT_MATCH_SCORE = 4
LABEL_TOLERANCE = 0.5  # standard deviations, within which two numeric labels agree
OWNED_SHARE = 0.9  # of a class, from which one group leaves too little of it to test on
STRETCHES = 10  # that a clip is cut into, if it must be: two to test on and one to validate on


def with_groups(splits: Mapping[str, Dataset], originals: Sequence[Dataset] | None = None) -> dict[str, Dataset]:
    """Return copies of a source's splits whose `groups` hold near-duplicates together, across the splits too.

    Images are linked if they look alike and their labels agree, if they are identical, or if their names mark them as
    augmented copies or as frames of one video clip. If the data is little more than one clip, or one for each class, no
    whole clip could be held out. Each is then cut into stretches of consecutive frames, which become the groups.

    Args:
        splits: Data sets with `hashes`. Any `groups` that they have already are kept whole.
        originals: Each split's images before any resizing. If given, these are compared instead.
    """
    datasets = list(splits.values())
    hashes = np.concatenate([data.hashes for data in datasets])
    # An image's key is the number of the group that it is already in, or else its checksum.
    keys = np.concatenate([data.hashes if data.groups is None else data.groups for data in datasets])
    files = all_files(datasets)

    pairs, scores = similar_pairs(originals or datasets, hashes)
    is_relevant = labels_agree(datasets, pairs)  # images with different labels cannot flatter a metric
    links = [
        matches_among(pairs[is_relevant], scores[is_relevant], len(keys)),
        pairs_with_same(hashes.tolist()),
        pairs_with_same(keys.tolist()),
        *pairs_by_name(files),
    ]
    groups = connected_components(len(keys), np.concatenate(links))
    clips = [] if datasets[0].origin.has_named_groups else clips_to_cut(groups, hashes, datasets)
    for rows in clips:
        groups[rows] = stretches_of(rows, hashes, files)

    # Each group is numbered by its lowest key, so that the split it lands in does not depend on the order of the files.
    lowest_keys = np.full(groups.max() + 1, keys.max())
    np.minimum.at(lowest_keys, groups, keys)
    has_groups = len(np.unique(groups)) < len(groups)
    result = {}
    start = 0
    for name, data in splits.items():
        keeps_groups = has_groups or data.groups is not None
        split_groups = lowest_keys[groups[start : start + len(data)]] if keeps_groups else None
        result[name] = data.with_origin(replace(data.origin, groups=split_groups, has_stretches=bool(clips)))
        start += len(data)
    return result


def has_duplicate_in(data: Dataset, others: Sequence[Dataset]) -> np.ndarray:
    """Return whether each image of `data` has a near-duplicate in any of the `others`, whatever their labels.

    Two images are linked if they look alike, are identical, or have file names that mark them as augmented copies or as
    frames of one video. Any chain of links makes its images near-duplicates.
    """
    datasets = [data, *others]
    hashes = np.concatenate([image_checksums(one.images) if one.hashes is None else one.hashes for one in datasets])
    links = [
        matches_among(*similar_pairs(datasets, hashes), len(hashes)),
        pairs_with_same(hashes.tolist()),
        *pairs_by_name(all_files(datasets)),
    ]
    groups = connected_components(len(hashes), np.concatenate(links))
    return np.isin(groups[: len(data)], groups[len(data) :])


def all_files(datasets: Sequence[Dataset]) -> list[str]:
    """Return the files of all the data sets in turn, or none unless each has files."""
    return [file for data in datasets for file in data.files or ()] if all(data.files for data in datasets) else []


def matches_among(pairs: np.ndarray, scores: np.ndarray, image_count: int) -> np.ndarray:
    """Return the pairs that score high enough to be near-duplicates.

    `pairs` holds two row numbers for each score. As a heuristic, if most of the `image_count` images have a clear
    match, each object is assumed to be photographed several times, and a lower score is enough.
    """
    matches = pairs[scores >= MATCH_SCORE]
    most_have_a_match = len(np.unique(matches)) > image_count / 2
    return pairs[scores >= FAINT_MATCH_SCORE] if most_have_a_match else matches


def labels_agree(datasets: Sequence[Dataset], pairs: np.ndarray) -> np.ndarray:
    """Return whether each pair has the same class, or nearly the same numbers. Masks and boxes always agree.

    `pairs` has the shape (pairs, 2), and holds row numbers in the concatenation of the `datasets`. Float labels may
    differ by LABEL_TOLERANCE standard deviations.
    """
    # Sets of masks or boxes are not `is_uniform`, and masks in a plain array have more than two axes.
    if not all(data.is_uniform and data.labels.ndim <= 2 for data in datasets):
        return np.ones(len(pairs), bool)
    labels = np.concatenate([data.labels.reshape(len(data), -1) for data in datasets])
    tolerance = LABEL_TOLERANCE * labels.std(axis=0) if labels.dtype.kind == "f" else 0
    return (np.abs(labels[pairs[:, 0]] - labels[pairs[:, 1]]) <= tolerance).all(axis=1)


def pairs_with_same(keys: Sequence[Hashable | None]) -> np.ndarray:
    """Return pairs that link each row to the first one with its key. A key of None links nothing."""
    first_rows: dict[Hashable, int] = {}
    pairs = [(first_rows.setdefault(key, row), row) for row, key in enumerate(keys) if key is not None]
    return np.array([pair for pair in pairs if pair[0] != pair[1]], np.int64).reshape(-1, 2)


def pairs_by_name(files: Sequence[str]) -> list[np.ndarray]:
    """Return the pairs that link augmented copies, and those that link the frames of each clip.

    Both go by the names of the `files`, and a clip is a video. Each array holds pairs of indices into `files`.
    """
    clips = [frame.clip if frame else None for frame in names.frames_named(files)]
    return [pairs_with_same(names.augmentation_sources(files)), pairs_with_same(clips)]


def clips_to_cut(groups: np.ndarray, hashes: np.ndarray, datasets: Sequence[Dataset]) -> list[np.ndarray]:
    """Return the rows of each group that must be cut up, because no whole group could be held out for testing.

    A group owns a class if it holds over OWNED_SHARE of that class's images, as when each class is one video clip. The
    owners are cut if together they hold most of the images. A group of identical images is never cut.
    `groups` and `hashes` give the group of near-duplicates and the checksum of each image in the concatenated
    `datasets`. A set's `strata` are its images' classes, or all 0 if its labels are not classes.
    """
    classes = np.unique(np.concatenate([data.strata for data in datasets]), return_inverse=True)[1]
    class_sizes = np.bincount(classes)
    owners = []
    for rows in members_of(groups, np.bincount(groups)[groups] > 1):
        shares = np.bincount(classes[rows], minlength=len(class_sizes)) / class_sizes
        if shares.max() > OWNED_SHARE and len(np.unique(hashes[rows])) > 1:
            owners.append(rows)
    return owners if sum(map(len, owners)) > len(groups) / 2 else []


def stretches_of(rows: np.ndarray, hashes: np.ndarray, files: Sequence[str]) -> np.ndarray:
    """Cut a video clip into up to STRETCHES runs of consecutive frames, so that some can be held out for testing.

    Return, for each of the clip's `rows`, the first row of its run, which serves as its new group number. Frames are in
    the order of the numbers in their names, or else of the names. Identical frames stay in one run. `hashes` and
    `files` give the checksum and path of every row in the data; `files` may be empty.
    """

    def time_of(row: int) -> tuple[int, object]:
        frame = names.frame_named(files[row])
        return frame.number if frame else 0, natural_sort_key(os.path.basename(files[row]))

    in_order = np.array(sorted(rows.tolist(), key=time_of)) if files else rows
    stretch_of_hash: dict[int, int] = {}
    for stretch in np.array_split(in_order, min(STRETCHES, len(rows))):
        for row in stretch:
            stretch_of_hash.setdefault(hashes[row], stretch[0])
    return np.array([stretch_of_hash[hashes[row]] for row in rows])
