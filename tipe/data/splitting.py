"""Seeded shuffles, hold-out splits and folds. They hash instead of using `np.random`, so no NumPy release changes them.

`groups` holds a key for each sample, and samples that share a key stay together.
`strata` holds each sample's class, which a split tries to keep in proportion.
"""

import numpy as np
from zlib_ng import zlib_ng

SHARE_TOLERANCE = 1 / 3  # of a class's held-out share, by which chance may miss it before groups are moved


def splitmix64(numbers: np.ndarray) -> np.ndarray:
    """Return the SplitMix64 hash of each uint64. Different numbers never get the same hash."""
    bits = numbers * np.uint64(0x9E3779B97F4A7C15) + np.uint64(1)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def scrambled(numbers: np.ndarray, seed: int, stream: int) -> np.ndarray:
    """Return a pseudo-random uint64 for each of the integers. Different integers never tie.

    Each `stream` gives independent results from the same `seed`.
    """
    offset = splitmix64(splitmix64(np.array([seed], np.uint64)) + np.uint64(stream))
    return splitmix64(offset + numbers.astype(np.uint64))


def uniform_draws(number: int, count: int, seed: int, stream: int) -> np.ndarray:
    """Return up to 8 pseudo-random floats from 0 to 1, which belong to the sample with that `number` alone."""
    bits = scrambled(8 * number + np.arange(count), seed, stream)
    return (bits >> np.uint64(11)) / 2.0**53  # the 53 bits that a float holds


def shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    """Return the numbers from 0 to `count` - 1 in a random order, which depends only on the seed and the epoch."""
    return np.argsort(scrambled(np.arange(count), seed, epoch + 1))  # + 1, as splitting passes the epoch -1


def image_checksums(images: np.ndarray) -> np.ndarray:
    """Return a checksum of each NCHW image's pixels. It reads them in HWC order, as an image file's checksum does."""
    return np.array([zlib_ng.crc32(image.tobytes()) for image in images.transpose(0, 2, 3, 1)], np.uint32)


def held_by_group(
    groups: np.ndarray, strata: np.ndarray, fraction: float, seed: int, depth: int, insists: bool
) -> np.ndarray:
    """Return whether each sample is held out, by a random draw from its group's key. No class is held out entirely.

    Args:
        groups: A key for each sample.
        strata: Each sample's class.
        fraction: The chance that a group is held out.
        seed: Decides the draws.
        depth: How many times these samples have been split already. It varies the draws, so that a second split, such
            as validation from training, is independent of the first.
        insists: Whether, if no group is drawn, to hold out one anyway that leaves every class a training sample.
    """

    def sparing_every_class(is_held: np.ndarray) -> np.ndarray:
        """Return `is_held` without the groups of any class that would have no sample left to train on."""
        class_is_lost = ~np.isin(strata, strata[~is_held])
        return is_held & ~np.isin(groups, groups[class_is_lost])

    draws = scrambled(groups, seed, depth) / 2.0**64  # a hash of each key, uniform from 0 to 1
    is_held = sparing_every_class(draws < fraction)
    if insists and not is_held.any():
        for draw in np.unique(draws):
            is_held = sparing_every_class(draws == draw)
            if is_held.any():
                break
    return is_held


def rebalanced(is_held: np.ndarray, groups: np.ndarray, strata: np.ndarray, fraction: float) -> np.ndarray:
    """Return a copy of `is_held` with just enough groups moved in or out to bring each class near the `fraction`.

    For each sample, `is_held` says whether it is held out, `strata` gives its class, and `groups` gives a key. Samples
    that share a key move together.

    This is a greedy heuristic: a group moves if that lowers the classes' total penalty. A class within SHARE_TOLERANCE
    of its target has none. A held-out group of one image never moves to training, so that a test image stays one when
    the data set grows.
    """
    classes = np.unique(strata, return_inverse=True)[1]
    class_sizes = np.bincount(classes)
    target_counts = np.maximum(fraction * class_sizes, 1)

    def penalties(counts: np.ndarray) -> np.ndarray:
        """Return how badly each class's held-out count misses its target. Holding out all of it is infinitely bad."""
        excess = (np.abs(counts / target_counts - 1) - SHARE_TOLERANCE).clip(0)
        return np.where(counts == class_sizes, np.inf, excess**2)

    is_held = is_held.copy()
    held_counts = np.bincount(classes[is_held], minlength=len(class_sizes))
    class_is_uneven = penalties(held_counts)[classes] > 0
    may_move = np.isin(groups, groups[class_is_uneven])
    # Hashing the keys visits the groups in a fixed pseudo-random order.
    for rows in members_of(scrambled(groups, 0, 0), may_move):
        was_held = is_held[rows[0]]
        if was_held and len(rows) == 1:
            continue
        group_counts = np.bincount(classes[rows], minlength=len(class_sizes))
        counts_if_moved = held_counts - group_counts if was_held else held_counts + group_counts
        if penalties(counts_if_moved).sum() < penalties(held_counts).sum():
            held_counts = counts_if_moved
            is_held[rows] = not was_held
    return is_held


def members_of(groups: np.ndarray, among: np.ndarray | slice = slice(None)) -> list[np.ndarray]:
    """Return the row numbers of each group, in the order of their keys. Only the rows that `among` picks count.

    `groups` holds a key for each row, and the rows that share a key are a group.
    """
    rows = np.arange(len(groups))[among]
    if not len(rows):
        return []
    rows = rows[np.argsort(groups[rows], kind="stable")]
    group_starts = 1 + np.flatnonzero(np.diff(groups[rows]))
    return np.split(rows, group_starts)


def folds_of(groups: np.ndarray, strata: np.ndarray, count: int) -> np.ndarray:
    """Return each sample's fold, from 0 to `count` - 1, with groups kept whole and classes spread evenly.

    For each sample, `strata` gives its class, and `groups` a key that it shares with the rest of its group. The largest
    group is placed first. Each goes to the fold that so far has the smallest share of the group's classes, or in a tie
    to the fold with the fewest samples.
    """
    classes = np.unique(strata, return_inverse=True)[1]
    share_of_class = 1 / np.bincount(classes)[classes]  # for each sample, 1 / the size of its class
    fold_shares = np.zeros((count, classes.max() + 1))  # by [fold, class], the share of the class placed so far
    fold_sizes = np.zeros(count)
    folds = np.zeros(len(groups), int)
    # Hashing the keys puts groups of equal size in a fixed pseudo-random order.
    for rows in sorted(members_of(scrambled(groups, 0, 0)), key=len, reverse=True):
        crowding = fold_shares[:, classes[rows]].sum(axis=1).round(9)  # rounded, so that equal sums tie
        fold = np.lexsort([fold_sizes, crowding])[0]
        folds[rows] = fold
        np.add.at(fold_shares[fold], classes[rows], share_of_class[rows])
        fold_sizes[fold] += len(rows)
    return folds


def held_by_class(strata: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Return whether each sample is held out, in a stratified split that takes that `fraction` of each class.

    `strata` holds each sample's class. A class with two or more samples is always on both sides. A class with one is
    kept for training.
    """
    rows_by_class = np.argsort(strata, kind="stable")
    class_starts = 1 + np.flatnonzero(np.diff(strata[rows_by_class]))
    is_held = np.zeros(len(strata), bool)
    for start, members in zip([0, *class_starts], np.split(rows_by_class, class_starts), strict=True):
        # Rounding the running total, and not each class's share, keeps the total exact.
        share = round(fraction * (start + len(members))) - round(fraction * start)
        count = min(len(members) - 1, max(1, share))
        # The epoch -1 gives an order that no epoch of training uses.
        chosen = shuffled(len(members), seed, -1)[:count]
        is_held[members[chosen]] = True
    return is_held


def connected_components(count: int, pairs: np.ndarray) -> np.ndarray:
    """Return, for each of `count` rows, the lowest row that the `pairs` link it to, directly or through others."""
    roots = np.arange(count)
    while (roots[pairs[:, 0]] != roots[pairs[:, 1]]).any():
        # Hang the higher root of each pair under the lower, and then point every row straight at its root.
        np.minimum.at(roots, roots[pairs].max(axis=1), roots[pairs].min(axis=1))
        while (roots != roots[roots]).any():
            roots = roots[roots]
    return roots
