"""Seeded orders and splits that no NumPy release can change."""

import itertools

import numpy as np
from zlib_ng import zlib_ng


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


def held_by_key(keys: np.ndarray, strata: np.ndarray, fraction: float, seed: int, depth: int) -> np.ndarray:
    """Which samples are held out, each by its own key. `depth` makes a split of a part independent of the last."""
    held = scrambled(keys, seed, depth) / 2.0**64 < fraction
    return held & np.isin(strata, strata[~held])  # a class must have something to learn from


def held_by_group(groups: np.ndarray, strata: np.ndarray, fraction: float, seed: int, depth: int) -> np.ndarray:
    """As `held_by_key`, but a group is never divided. If chance holds none out, it is the first that can be spared."""
    draws = scrambled(groups, seed, depth) / 2.0**64
    for held in itertools.chain([draws < fraction], (draws == draw for draw in np.unique(draws))):
        held &= ~np.isin(groups, groups[~np.isin(strata, strata[~held])])
        if held.any():
            break
    return held


def held_by_class(strata: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Which samples are held out: that share of each class. A class of two or more is in both parts."""
    order, held = np.argsort(strata, kind="stable"), np.zeros(len(strata), bool)
    starts = [0, *np.flatnonzero(np.diff(strata[order])) + 1]
    for start, members in zip(starts, np.split(order, starts[1:]), strict=True):
        share = round(fraction * (start + len(members))) - round(fraction * start)  # so that the total is exact
        count = min(len(members) - 1, max(1, share))
        held[members[shuffled(len(members), seed, -1)[:count]]] = True
    return held
