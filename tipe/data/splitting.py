"""Seeded orders and splits that no NumPy release can change."""

import itertools

import numpy as np
from zlib_ng import zlib_ng

SLACK = 1 / 3  # of a class's share, by which chance may miss it before groups are moved


def scrambled(x: np.ndarray, seed: int, stream: int) -> np.ndarray:
    """SplitMix64's output for each number of `x`. It is a bijection, so there are no ties."""

    def scramble(x: np.ndarray) -> np.ndarray:
        x = x * np.uint64(0x9E3779B97F4A7C15) + np.uint64(1)
        x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        return x ^ (x >> np.uint64(31))

    return scramble(scramble(scramble(np.array([seed], np.uint64)) + np.uint64(stream)) + x.astype(np.uint64))


def shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    """A permutation."""
    return np.argsort(scrambled(np.arange(count), seed, epoch + 1))


def keys_of(images: np.ndarray) -> np.ndarray:
    """A number for each NCHW image that depends on its pixels alone, in the order that a picture file has them."""
    return np.array([zlib_ng.crc32(image.tobytes()) for image in images.transpose(0, 2, 3, 1)], np.uint32)


def held_by_group(
    groups: np.ndarray, strata: np.ndarray, fraction: float, seed: int, depth: int, insists: bool
) -> np.ndarray:
    """Which samples are held out, each by its group's key. A class must keep something to learn from.

    If it `insists` and chance holds none out, the first that can be spared is.
    `depth` makes a split of a part independent of the last.
    """
    draws = scrambled(groups, seed, depth) / 2.0**64
    for held in itertools.chain([draws < fraction], (draws == draw for draw in np.unique(draws) if insists)):
        held &= ~np.isin(groups, groups[~np.isin(strata, strata[~held])])
        if held.any():
            break
    return held


def evened(held: np.ndarray, groups: np.ndarray, strata: np.ndarray, fraction: float) -> np.ndarray:
    """`held`, with as few groups moved as bring each class near its share.

    A single picture is only ever moved in, so that adding pictures does not take it from a test to training and back.
    """
    kinds = np.unique(strata, return_inverse=True)[1]
    sizes = np.bincount(kinds)
    goals, counts, held = np.maximum(fraction * sizes, 1), np.bincount(kinds[held], minlength=len(sizes)), held.copy()

    def misses(counts: np.ndarray) -> np.ndarray:
        return np.where(counts == sizes, np.inf, (np.abs(counts / goals - 1) - SLACK).clip(0) ** 2)

    for rows in members_of(scrambled(groups, 0, 0), np.isin(groups, groups[misses(counts)[kinds] > 0])):
        is_held = held[rows[0]]
        moved = counts + (-1 if is_held else 1) * np.bincount(kinds[rows], minlength=len(sizes))
        if (len(rows) > 1 or not is_held) and misses(moved).sum() < misses(counts).sum():
            counts, held[rows] = moved, not is_held
    return held


def members_of(groups: np.ndarray, among: np.ndarray | slice = slice(None)) -> list[np.ndarray]:
    """The rows of each group, in the order of their keys."""
    rows = np.arange(len(groups))[among]
    rows = rows[np.argsort(groups[rows], kind="stable")]
    return np.split(rows, 1 + np.flatnonzero(np.diff(groups[rows]))) if len(rows) else []


def folds_of(groups: np.ndarray, strata: np.ndarray, count: int) -> np.ndarray:
    """Each sample's fold. A group goes to the one that has least of its classes, the largest group first."""
    kinds = np.unique(strata, return_inverse=True)[1]
    shares, folds = np.zeros((count, kinds.max() + 1)), np.zeros(len(groups), int)
    weights, sizes = 1 / np.bincount(kinds)[kinds], np.zeros(count)
    for rows in sorted(members_of(scrambled(groups, 0, 0)), key=len, reverse=True):
        folds[rows] = fold = np.lexsort([sizes, shares[:, kinds[rows]].sum(axis=1).round(9)])[0]
        np.add.at(shares[fold], kinds[rows], weights[rows])
        sizes[fold] += len(rows)
    return folds


def held_by_class(strata: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Which samples are held out: that share of each class. A class of two or more is in both parts."""
    order, held = np.argsort(strata, kind="stable"), np.zeros(len(strata), bool)
    starts = [0, *np.flatnonzero(np.diff(strata[order])) + 1]
    for start, members in zip(starts, np.split(order, starts[1:]), strict=True):
        share = round(fraction * (start + len(members))) - round(fraction * start)  # so that the total is exact
        count = min(len(members) - 1, max(1, share))
        held[members[shuffled(len(members), seed, -1)[:count]]] = True
    return held


def connected_components(count: int, pairs: np.ndarray) -> np.ndarray:
    """Return, for each of `count` rows, the lowest row that the `pairs` link it to, directly or through others."""
    roots = np.arange(count)
    while (roots[pairs[:, 0]] != roots[pairs[:, 1]]).any():
        np.minimum.at(roots, roots[pairs].max(axis=1), roots[pairs].min(axis=1))
        while (roots != roots[roots]).any():
            roots = roots[roots]
    return roots
