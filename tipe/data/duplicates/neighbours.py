"""Approximate nearest neighbours, in time that grows about linearly with the number of vectors."""

from collections.abc import Iterator

import numpy as np

from tipe.data.splitting import shuffled
from tipe.support.threads import parallel_map

LEAF_SIZE = 1024  # vectors that are all compared with one another
MOST_EXACT = 4096  # vectors, up to which one leaf holds them all
TREES = 8
BLOCK = 4096  # vectors that are converted to floats at a time


def nearest_neighbours(vectors: np.ndarray, count: int) -> np.ndarray:
    """Return the pairs of rows, as an array of shape (pairs, 2), that join each vector to its `count` nearest.

    The `vectors` are int8 and of about equal length, and nearness is their dot product. Small integers keep those
    products exact, so the result does not depend on the number of threads. A large set is searched through random
    projection trees, which miss a few neighbours.
    """
    best_rows = np.repeat(np.arange(len(vectors))[:, None], count, axis=1)
    best_products = np.full(best_rows.shape, -np.inf, np.float32)

    def search(leaf: np.ndarray) -> None:
        """Improve the neighbours of a leaf's vectors. A tree's leaves share no row, so threads may take them."""
        floats = vectors[leaf].astype(np.float32)
        products = floats @ floats.T
        np.fill_diagonal(products, -np.inf)
        own = np.arange(len(leaf))
        # Each round takes every vector's next nearest in the leaf, which replaces its worst neighbour if it is better.
        for _ in range(count):
            nearest = products.argmax(axis=1)
            worst = best_products[leaf].argmin(axis=1)
            is_new = (best_rows[leaf] != leaf[nearest, None]).all(axis=1)
            is_better = is_new & (products[own, nearest] > best_products[leaf, worst])
            places = (leaf[is_better], worst[is_better])
            best_rows[places] = leaf[nearest[is_better]]
            best_products[places] = products[own, nearest][is_better]
            products[own, nearest] = -np.inf

    if len(vectors) <= MOST_EXACT:
        search(np.arange(len(vectors)))
    else:
        for tree in range(TREES):
            list(parallel_map(search, leaves(vectors, shuffled(len(vectors), tree, 0))))
    return np.stack([np.repeat(np.arange(len(vectors)), count), best_rows.ravel()], axis=1)


def leaves(vectors: np.ndarray, rows: np.ndarray) -> Iterator[np.ndarray]:
    """Halve the `rows`, which are in random order, along the line between the first two, until they fit a leaf.

    This builds one random projection tree over the `vectors`, and yields the row numbers in each leaf. Vectors that are
    near each other tend to share a leaf, so only those in one leaf need to be compared.
    """
    if len(rows) <= LEAF_SIZE:
        yield rows
        return
    direction = vectors[rows[0]].astype(np.float32) - vectors[rows[1]]
    blocks = (vectors[rows[start : start + BLOCK]].astype(np.float32) for start in range(0, len(rows), BLOCK))
    projections = np.concatenate([block @ direction for block in blocks])
    is_lower = np.zeros(len(rows), bool)
    is_lower[np.argsort(projections, kind="stable")[: len(rows) // 2]] = True
    yield from leaves(vectors, rows[is_lower])
    yield from leaves(vectors, rows[~is_lower])
