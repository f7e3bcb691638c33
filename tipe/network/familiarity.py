"""Detects an unfamiliar (out-of-distribution) image: one that is like nothing in the training data.

The training images' embeddings vary mostly along a few principal directions, as in PCA. An image is unfamiliar if its
embedding lies far from the subspace that those directions span.
"""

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
from tipe.network.ridge import mean_and_deviation

MOST_DIRECTIONS = 32  # 16 to 48 detect other data sets equally well; class means and nearest neighbours did far worse
FAMILIAR_SHARE = 0.97  # of new images from the training distribution, which are to count as familiar
FOLD_COUNT = 4  # of the cross-validation that sets the limit
SUBSPACE_ITERATIONS = 3
MOST_FEATURES = 4096  # with more, the stored directions would outweigh a small model
FEWEST = 12  # distinct images that are needed to fit a detector


class Familiarity(NamedTuple):
    """A detector of unfamiliar images, which works on their embeddings.

    Attributes:
        mean: What is subtracted from each feature.
        gain: What each feature is then multiplied by, to standardise it.
        directions: Orthonormal rows, of (directions, features), along which standardised training features vary most.
        limit: The squared distance from the span of the directions, above which an image is unfamiliar.
    """

    mean: np.ndarray
    gain: np.ndarray
    directions: np.ndarray
    limit: float

    @classmethod
    def fitted(cls, features: np.ndarray, groups: np.ndarray) -> "Familiarity":
        """Return a detector that is fitted to the training images' `features`, of shape (images, features).

        The detector flags an image as unfamiliar (out of distribution) if its features lie further than a limit from
        the span of their principal directions. The limit is the distance that FAMILIAR_SHARE of the images stay within.
        It is cross-validated, so it comes from images that the directions were not fitted to.
        Images with the same key in `groups`, such as near-duplicates, stay in one fold.
        """
        folds = folds_of(groups, np.zeros(len(groups)), FOLD_COUNT)  # the zeros: no classes to stratify by
        held_out_distances = []
        for fold in np.unique(folds):
            detector = cls._without_limit(features[folds != fold])
            held_out_distances.append(detector.distances(features[folds == fold]))
        limit = np.quantile(np.concatenate(held_out_distances), FAMILIAR_SHARE, method="higher")
        return cls._without_limit(features)._replace(limit=float(limit))

    @classmethod
    def _without_limit(cls, features: np.ndarray) -> "Familiarity":
        """Return a detector with the mean, gain and principal directions of `features`, and an infinite limit.

        The gain is 1 / deviation, which standardises a feature. The limit is the distance from the directions' span
        above which an image is unfamiliar, and `fitted` sets it afterwards.
        """
        mean, deviation = mean_and_deviation([features])
        # Far fewer directions than images or features, since their span would otherwise hold every image.
        count = min(MOST_DIRECTIONS, len(features) // 4, features.shape[1] // 4)
        directions = principal_directions((features - mean) / deviation, count)
        return cls(mean, 1 / deviation, directions, math.inf)

    def distances(self, features: np.ndarray) -> np.ndarray:
        """Return the squared distance of each row of `features`, once standardised, from the span of the directions.

        The directions are the training features' principal components, as orthonormal rows. So this is PCA's
        reconstruction error, which is large for an image that is unlike the training data.
        """
        standardised = (features - self.mean) * self.gain
        projected = standardised @ self.directions.T @ self.directions
        return np.square(standardised - projected).sum(axis=1)

    def stored(self) -> StoredFamiliarity:
        """Return this detector of unfamiliar images with its arrays in base64, to be saved in a model's metadata.

        Each principal direction is rounded to int8 with a scale of its own. `floats` has the mean and the gain that
        standardise the features, and then those scales. `limit` is the squared distance above which an image is
        flagged.
        """
        scales = np.abs(self.directions).max(axis=1, initial=0) / 127
        floats = np.concatenate([self.mean, self.gain, scales]).astype("<f4")
        directions = np.rint(self.directions / scales[:, None]).astype(np.int8)
        return StoredFamiliarity(
            floats=base64.b64encode(floats.tobytes()).decode(),
            directions=base64.b64encode(directions.tobytes()).decode(),
            limit=float(f"{self.limit:.4g}"),
        )


def principal_directions(samples: np.ndarray, count: int) -> np.ndarray:
    """Return approximately the first `count` principal components of centred `samples`, as orthonormal rows.

    This uses subspace iteration, starting from evenly spaced samples, which is faster than a full SVD.
    """
    basis_size = 3 * count + 1  # spare vectors make the first `count` converge sooner
    spacing = max(1, len(samples) // basis_size)
    basis = samples[::spacing][:basis_size].T
    for _ in range(SUBSPACE_ITERATIONS):
        basis, _ = np.linalg.qr(samples.T @ (samples @ basis))
    _, _, components = np.linalg.svd(samples @ basis, full_matrices=False)
    return components[:count] @ basis.T


def features_name(network: Network) -> str | None:
    """Return the name of the feature vector that enters the network's head, on which a detector works.

    The head is the last dense layer or convolution, and the detector is that of out-of-distribution images.
    Return None if there is no head, or if its input is not a vector, is too wide, or is the network's own input.
    """
    with contextlib.suppress(ShapeError):
        name = head_of(network.graph)[0].inputs[0]
        shape = network.shapes[name]
        if len(shape) == 1 and shape[0] <= MOST_FEATURES and name not in network.graph.inputs:
            return name
    return None


def familiarity_of(network: Network) -> tuple[str, Familiarity] | None:
    """Return the name of the network's feature vector, and the detector of unfamiliar images from its model card.

    The features are the input of the last layer. An unfamiliar image is one that is unlike the training data, and the
    card is the metadata that is saved with the model.
    Return None if the card holds no detector, or one that does not fit the features.
    """
    stored = network.graph.card.familiarity
    if not stored:
        return None
    name = features_name(network)
    if not name:
        return None
    with contextlib.suppress(ValueError):  # the stored arrays may be of another size than the features
        (width,) = network.shapes[name]
        # The floats are a mean and a gain for each feature, and then a scale for each int8 direction.
        floats = np.frombuffer(base64.b64decode(stored.floats), "<f4")
        mean, gain, scales = np.split(floats, [width, 2 * width])
        rounded = np.frombuffer(base64.b64decode(stored.directions), np.int8).reshape(len(scales), len(gain))
        return name, Familiarity(mean.reshape(width), gain.reshape(width), rounded * scales[:, None], stored.limit)
    return None
