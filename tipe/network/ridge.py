"""A ridge regression on frozen features, which judges each picture by all but its own group in one closed form.

It is evidence for a run's choices, and is never the model.
"""

from collections.abc import Sequence

import numpy as np

from tipe.data.splitting import members_of

MOST_ROWS = 2000  # of one regression, whose cost grows with their cube
QUIET = 0.1  # of the mean variance, added to each feature's, so that one which hardly varies is not blown up


def standards(blocks: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The mean and deviation that give the joined features a mean square of 1, and each block an equal say."""
    means, deviations, width = [], [], sum(block.shape[1] for block in blocks)
    for block in blocks:
        variance = block.var(axis=0, dtype=np.float64)
        padded = variance + QUIET * variance.mean() + 1e-12
        means.append(block.mean(axis=0, dtype=np.float64))
        deviations.append(np.sqrt(padded * max((variance / padded).sum(), 1) * len(blocks) / width))
    return np.concatenate(means), np.concatenate(deviations)


class Ridge:
    """Of `targets`, a row for each picture. At a `penalty` of 1, it shrinks as much as one picture pulls."""

    def __init__(
        self, blocks: Sequence[np.ndarray], targets: np.ndarray, weights: np.ndarray, groups: np.ndarray, penalty: float
    ) -> None:
        self.standards, self.groups, self.weights = standards(blocks), groups, weights / weights.mean()
        self.standards = np.average(np.concatenate(blocks, axis=1), 0, weights), self.standards[1]  # as the targets
        self.features = self._scaled(blocks)
        self.targets = targets - np.average(targets, 0, weights)
        kernel = self.features @ self.features.T
        self._inverse = np.linalg.inv(kernel + np.diag(penalty / self.weights))
        self._duals = self._inverse @ self.targets
        self._without = self._duals / self._inverse.diagonal()[:, None]  # what leaving its group out takes from a dual
        for rows in members_of(groups):
            if len(rows) > 1:
                self._without[rows] = np.linalg.solve(self._inverse[np.ix_(rows, rows)], self._duals[rows])
        self.predictions = self.targets - self._without

    def _scaled(self, blocks: Sequence[np.ndarray]) -> np.ndarray:
        mean, deviation = self.standards
        return (np.concatenate(blocks, axis=1) - mean) / (deviation * np.sqrt(len(mean)))

    def predict(self, blocks: Sequence[np.ndarray], rows: np.ndarray) -> np.ndarray:
        """For other versions of the pictures at `rows`, each without its own group."""
        kernel = self._scaled(blocks) @ self.features.T
        return (
            kernel @ self._duals - (kernel @ self._inverse * (self.groups[rows, None] == self.groups)) @ self._without
        )

    def agreement(self, predictions: np.ndarray, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """How far each prediction goes the way of its target."""
        return self.weights[rows] * (predictions * self.targets[rows]).sum(axis=1)

    @property
    def skill(self) -> float:
        """The correlation of the predictions with the targets. Unlike an accuracy, it is smooth."""
        sizes = [self.weights @ np.square(rows).sum(axis=1) for rows in (self.predictions, self.targets)]
        return float(self.agreement(self.predictions).sum() / (np.sqrt(np.prod(sizes)) + 1e-30))
