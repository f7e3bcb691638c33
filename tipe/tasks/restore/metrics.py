"""Computes the metrics of predicted images: PSNR, beside a regression's errors over all the pixels."""

import functools

import numpy as np

from tipe.evaluation import ALL_ROWS, Evaluation, RowSelection, TableRow
from tipe.tasks.regress.metrics import RegressionEvaluation

HIGHEST_PSNR = 100  # in decibels, for an image without any error, whose PSNR would be infinite


def psnr_of(predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each image's peak signal-to-noise ratio in decibels, from flat rows of pixels whose range is 0 to 1."""
    squared_errors = np.square(predictions - labels).mean(axis=1, dtype=np.float64)
    return -10 * np.log10(squared_errors.clip(10 ** (-HIGHEST_PSNR / 10)))


class RestorationEvaluation(RegressionEvaluation):
    """The evaluation of predicted images. `labels` and `predictions` have a flat row of pixels for each."""

    main_metric = "psnr"

    @functools.cached_property
    def image_psnr(self) -> np.ndarray:
        """Return each image's PSNR, in decibels."""
        return psnr_of(self.predictions, self.labels)

    def score(self, rows: RowSelection = ALL_ROWS) -> float:
        """Return the mean PSNR of the images at `rows`."""
        return float(self.image_psnr[rows].mean())

    @property
    def psnr(self) -> float:
        """Return the mean of the images' peak signal-to-noise ratios, in decibels. Higher is better."""
        return self.score()

    @property
    def metrics(self) -> dict[str, float]:
        """Return the PSNR, and the MAE and RMSE of the pixels, by name."""
        return {"psnr": self.psnr, "mae": self.mae, "rmse": self.rmse}

    @property
    def per_class(self) -> list[TableRow]:
        """Return no rows, since a single pixel's metrics tell nothing."""
        return []

    @property
    def baseline(self) -> float:
        """Return the PSNR of always predicting the mean of the target images."""
        return float(psnr_of(self.labels.mean(axis=0), self.labels).mean())

    @property
    def baseline_description(self) -> str:
        """Return a phrase for the trivial predictor that the model's PSNR is compared with."""
        return "always predicting the mean image"

    notes = Evaluation.notes

    def wrong_rows(self) -> np.ndarray:
        """Return all the row numbers, by rising PSNR."""
        return np.argsort(self.image_psnr, kind="stable")

    def mistake(self, row: int) -> TableRow:
        """Return one image's PSNR, for `mistakes`."""
        return {"psnr": float(self.image_psnr[row])}
