"""Tells a picture that is like nothing in training: its embedding lies far off the directions in which theirs vary."""

import base64
import contextlib
import math
from typing import NamedTuple

import numpy as np

from tipe.data.splitting import folds_of
from tipe.errors import ShapeError
from tipe.graph.card import StoredFamiliarity
from tipe.graph.ends import head_of
from tipe.network import Network
from tipe.network.ridge import standards

DIRECTIONS = 32  # from 16 to 48 tell other sets apart alike; class means and nearest neighbours did far worse
USUAL = 0.97  # the share of new pictures of the same kind that are to be familiar
ITERATIONS = 3  # of `chief_directions`
WIDEST, FEWEST = 4096, 12  # features, past which the directions would outweigh a small model; and pictures


class Familiarity(NamedTuple):
    """`directions` are orthonormal, among the features less their `mean` and times their `gain`."""

    mean: np.ndarray
    gain: np.ndarray
    directions: np.ndarray
    limit: float

    @classmethod
    def fitted(cls, features: np.ndarray, groups: np.ndarray) -> "Familiarity":
        """The limit comes from pictures that the directions were not fitted to."""

        def of(features: np.ndarray) -> Familiarity:
            mean, deviation = standards([features])
            count = min(DIRECTIONS, len(features) // 4, features.shape[1] // 4)
            return cls(mean, 1 / deviation, chief_directions((features - mean) / deviation, count), math.inf)

        folds = folds_of(groups, np.zeros(len(groups)), 4)
        distances = [of(features[folds != fold]).distances(features[folds == fold]) for fold in np.unique(folds)]
        return of(features)._replace(limit=float(np.quantile(np.concatenate(distances), USUAL, method="higher")))

    def distances(self, features: np.ndarray) -> np.ndarray:
        """Squared, from the span of the directions."""
        x = (features - self.mean) * self.gain
        return np.square(x - x @ self.directions.T @ self.directions).sum(axis=1)

    def stored(self) -> StoredFamiliarity:
        """The directions are stored as bytes, each with a scale."""
        scales = np.abs(self.directions).max(axis=1, initial=0) / 127
        floats, signed = np.concatenate([self.mean, self.gain, scales]), np.rint(self.directions / scales[:, None])
        arrays = {"floats": floats.astype("<f4"), "directions": signed.astype(np.int8)}
        fields = {name: base64.b64encode(array.tobytes()).decode() for name, array in arrays.items()}
        return StoredFamiliarity(**fields, limit=float(f"{self.limit:.4g}"))


def chief_directions(x: np.ndarray, count: int) -> np.ndarray:
    """By subspace iteration from some of the rows, which is faster than a full SVD."""
    basis = x[:: max(1, len(x) // (3 * count + 1))][: 3 * count + 1].T
    for _ in range(ITERATIONS):
        basis = np.linalg.qr(x.T @ (x @ basis))[0]
    return np.linalg.svd(x @ basis, False)[2][:count] @ basis.T


def features_name(network: Network) -> str | None:
    """The tensor to judge by, if the network has a head on a row of features."""
    with contextlib.suppress(ShapeError):
        name = head_of(network.graph)[0].inputs[0]
        if len(shape := network.shapes[name]) == 1 and shape[0] <= WIDEST and name not in network.graph.inputs:
            return name
    return None


def familiarity_of(network: Network) -> tuple[str, Familiarity] | None:
    """The one that it has stored, with the tensor that it judges."""
    if not (stored := network.graph.card.familiarity) or not (name := features_name(network)):
        return None
    with contextlib.suppress(ValueError):  # its arrays may be of another size than the features
        (width,) = network.shapes[name]
        mean, gain, scales = np.split(np.frombuffer(base64.b64decode(stored.floats), "<f4"), [width, 2 * width])
        signed = np.frombuffer(base64.b64decode(stored.directions), np.int8).reshape(len(scales), len(gain))
        return name, Familiarity(mean.reshape(width), gain.reshape(width), signed * scales[:, None], stored.limit)
    return None
