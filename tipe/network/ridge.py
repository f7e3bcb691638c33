"""A ridge regression on frozen features, with leave-one-group-out predictions in closed form.

A run uses it as cheap evidence for its choices. It never becomes the model.
A *block* is an array of (images, features) from one source, such as one pooled stage of a backbone.
A *group* is a set of images, such as near-duplicates, that are held out together.
"""

from collections.abc import Sequence

import numpy as np

from tipe.data.splitting import members_of

MOST_ROWS = 2000  # images in one regression, whose cost grows with the cube of their number
# This share of the mean variance is added to each feature's, so that one which hardly varies is not blown up.
VARIANCE_PADDING = 0.1


def mean_and_deviation(blocks: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the deviation that standardise each feature of the concatenated `blocks`.

    Each block is an array of (images, features). The deviations are scaled so that the standardised features have a
    mean square of 1, and every block contributes equally, however wide it is.
    """
    total_width = sum(block.shape[1] for block in blocks)
    means = []
    deviations = []
    for block in blocks:
        variance = block.var(axis=0, dtype=np.float64)
        # The padding keeps a feature that hardly varies from being blown up.
        padded_variance = variance + VARIANCE_PADDING * variance.mean() + 1e-12
        effective_width = max((variance / padded_variance).sum(), 1)  # the block's sum of squares once standardised
        means.append(block.mean(axis=0, dtype=np.float64))
        deviations.append(np.sqrt(padded_variance * effective_width * len(blocks) / total_width))
    return np.concatenate(means), np.concatenate(deviations)


class Ridge:
    """A weighted ridge regression, solved in its dual (kernel) form, that predicts each image without its group.

    Args:
        blocks: Arrays of (images, features), which are concatenated and standardised.
        targets: An array of (images, outputs).
        weights: The weight of each image.
        groups: The group key of each image.
        penalty: The strength of the L2 penalty. At 1, it weighs as much as one image.

    Attributes:
        features: The standardised features, whose rows have a mean squared length of about 1.
        targets: The targets, less their weighted mean.
        weights: The weights, scaled to a mean of 1.
        predictions: For each image, the centred target that a fit to all the other groups predicts.
    """

    def __init__(
        self, blocks: Sequence[np.ndarray], targets: np.ndarray, weights: np.ndarray, groups: np.ndarray, penalty: float
    ) -> None:
        """Fit a weighted ridge regression in its dual form, and predict each image as if its group were held out.

        Args:
            blocks: Arrays of (images, features), which are concatenated and standardised.
            targets: An array of (images, outputs).
            weights: The weight of each image.
            groups: A key for each image. Images that share one, such as near-duplicates, are held out together.
            penalty: The strength of the L2 penalty. At 1, it weighs as much as one image.
        """
        self.groups = groups
        self.weights = weights / weights.mean()
        _, self._deviation = mean_and_deviation(blocks)
        self._mean = np.average(np.concatenate(blocks, axis=1), 0, weights)  # weighted, as the targets' mean is
        self.features = self._standardised(blocks)
        self.targets = targets - np.average(targets, 0, weights)

        kernel = self.features @ self.features.T
        self._inverse = np.linalg.inv(kernel + np.diag(penalty / self.weights))
        self._duals = self._inverse @ self.targets
        # A group's held-out residuals solve its own square of the inverse. For a lone image, that is a division.
        self._held_out_residuals = self._duals / self._inverse.diagonal()[:, None]
        for rows in members_of(groups):
            if len(rows) > 1:
                self._held_out_residuals[rows] = np.linalg.solve(self._inverse[np.ix_(rows, rows)], self._duals[rows])
        self.predictions = self.targets - self._held_out_residuals

    def _standardised(self, blocks: Sequence[np.ndarray]) -> np.ndarray:
        """Return the `blocks` concatenated, centred, and scaled so that a typical row has a length of about 1."""
        return (np.concatenate(blocks, axis=1) - self._mean) / (self._deviation * np.sqrt(len(self._mean)))

    def predict(self, blocks: Sequence[np.ndarray], rows: np.ndarray) -> np.ndarray:
        """Return centred predictions for altered versions of training images, each without its original's group.

        A group is a set of images, such as near-duplicates, that are held out together. The result is what a ridge
        regression on all the other groups would predict, less the targets' mean. It needs no refitting.

        Args:
            blocks: The features of the altered images, such as flipped ones.
            rows: For each altered image, the index of its original among the training images.
        """
        kernel = self._standardised(blocks) @ self.features.T
        is_same_group = self.groups[rows, None] == self.groups
        # Leaving a group out lowers the dual coefficients by its columns of the inverse, times its held-out residuals.
        group_contribution = ((kernel @ self._inverse) * is_same_group) @ self._held_out_residuals
        return kernel @ self._duals - group_contribution

    def agreement(self, predictions: np.ndarray, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return, for each image at `rows`, the dot product of its prediction and centred target, times its weight.

        It is positive where a prediction points towards the target, so it is a smooth score of how right each one is.
        `predictions` is an array of (images at `rows`, outputs), centred as the targets are.
        """
        return self.weights[rows] * (predictions * self.targets[rows]).sum(axis=1)

    @property
    def correlation(self) -> float:
        """Return the weighted correlation of the held-out predictions with the targets.

        Unlike an accuracy, it changes smoothly.
        """
        prediction_squares = self.weights @ np.square(self.predictions).sum(axis=1)
        target_squares = self.weights @ np.square(self.targets).sum(axis=1)
        return float(self.agreement(self.predictions).sum() / (np.sqrt(prediction_squares * target_squares) + 1e-30))
