"""Computes a regression's metrics: MAE, RMSE and R²."""

import functools
import math

import numpy as np

from tipe.evaluation import ALL_ROWS, RELATIVE_LOSS_ERROR, Evaluation, RowSelection, TableRow, known_mean, show


class RegressionEvaluation(Evaluation):
    """The evaluation of a regression.

    `labels` and `predictions` are (samples, targets), and `classes` names the targets, or is empty for a map.
    `accuracy` and `confidence` are NaN.
    """

    main_metric = "mae"
    row_noun = "target"
    class_metric = "r2"

    @functools.cached_property
    def _residuals(self) -> np.ndarray:
        """Return each prediction minus its label, by [sample, target]."""
        return np.subtract(self.predictions, self.labels, dtype=np.float64)

    def score(self, rows: RowSelection = ALL_ROWS) -> float:
        """Return the mean absolute error on the samples at `rows`."""
        return float(np.abs(self._residuals[rows]).mean())

    @property
    def mae(self) -> float:
        """Return the mean absolute error over all samples and targets."""
        return float(np.abs(self._residuals).mean())

    @property
    def rmse(self) -> float:
        """Return the root of the mean squared error over all samples and targets."""
        return math.sqrt(np.square(self._residuals).mean())

    @property
    def _r2_by_target(self) -> np.ndarray:
        """Return each target's R², or NaN for a target that is constant."""
        variances = self.labels.var(axis=0, dtype=np.float64)
        mean_squared_errors = np.square(self._residuals).mean(axis=0)
        return 1 - mean_squared_errors / np.where(variances != 0, variances, np.nan)

    @property
    def r2(self) -> float:
        """Return R², the share of a target's variance that the model explains, averaged over the targets that vary.

        A map or a signal counts as one target, or else a corner that hardly ever changes would decide the result.
        """
        if len(self.classes) < self.labels.shape[1]:
            variance = self.labels.var(axis=0, dtype=np.float64).mean()
            return 1 - self.rmse**2 / variance if variance else math.nan
        return known_mean(self._r2_by_target)

    @property
    def metrics(self) -> dict[str, float]:
        """Return the MAE, the RMSE and R², by name."""
        return {"mae": self.mae, "rmse": self.rmse, "r2": self.r2}

    @property
    def per_class(self) -> list[TableRow]:
        """Return a dict for each target, with its name, MAE, RMSE and R². A map or a signal has none."""
        if len(self.classes) < self.labels.shape[1]:
            return []
        mae = np.abs(self._residuals).mean(axis=0)
        rmse = np.sqrt(np.square(self._residuals).mean(axis=0))
        return self.rows_of(mae=mae, rmse=rmse, r2=self._r2_by_target)

    @property
    def baseline(self) -> float:
        """Return the MAE of always predicting each target's median."""
        return float(np.abs(self.labels - np.median(self.labels, axis=0)).mean(dtype=np.float64))

    @property
    def baseline_description(self) -> str:
        """Return a phrase for the trivial predictor that the model's MAE is compared with."""
        return "always predicting the median"

    @property
    def notes(self) -> list[str]:
        """Return one warning if R² is 0 or less, and otherwise the warnings that every task has."""
        if self.r2 <= 0:
            return [f"the model does no better than always predicting the mean: its R² is {show('r2', self.r2)}"]
        return super().notes

    def wrong_rows(self) -> np.ndarray:
        """Return all the row numbers by falling mean error, measured in each target's standard deviations."""
        scaled_errors = np.abs(self._residuals / safe_std(self.labels)).mean(axis=1)
        return np.argsort(-scaled_errors, kind="stable")

    def mistake(self, row: int) -> TableRow:
        """Return one sample's label and prediction, by target. Those of a map or a signal are their means."""
        if len(self.classes) == self.labels.shape[1]:
            return super().mistake(row)
        return {
            "label": {"mean": float(self.labels[row].mean())},
            "prediction": {"mean": float(self.predictions[row].mean())},
        }

    def merit(self, class_weights: np.ndarray | None) -> tuple[float, float]:
        """Return the negated loss, by which the best epoch is picked, and 1% of the loss as its standard error.

        Every epoch is validated on the same images, so the difference between two losses is far less noisy than
        either loss. The loss's own standard error would be too large. `class_weights` is only for classifiers.
        """
        return -self.loss, RELATIVE_LOSS_ERROR * self.loss


def safe_std(labels: np.ndarray) -> np.ndarray:
    """Return each column's standard deviation, or 1 for a constant column, so that it is safe to divide by."""
    deviations = labels.std(axis=0, dtype=np.float64)
    return np.where(deviations > 1e-30, deviations, 1)
