"""The metrics of `keypoints`. Distances are in pixels of the original images."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tipe.evaluation import ALL_ROWS, Evaluation, RowSelection, TableRow, known_mean
from tipe.graph import Graph

USUAL_THRESHOLD = 0.3  # for a model that had no validation data
THRESHOLDS = np.arange(1, 19) / 20
RADIUS_SHARE = 0.01  # of the images' diagonal, within which a point is correct
LEAST_RADIUS = 2  # pixels


def threshold_of(graph: Graph) -> float:
    """Return the score from which a model's point counts as visible."""
    thresholds = graph.card.calibration.thresholds
    return thresholds[0] if thresholds else USUAL_THRESHOLD


def radius_for(sizes: Sequence[tuple[int, ...]]) -> int:
    """Return the distance in whole pixels within which a point is correct, in images of those widths and heights."""
    return max(LEAST_RADIUS, round(RADIUS_SHARE * float(np.median([math.hypot(*size) for size in sizes]))))


def known_median(values: np.ndarray) -> float:
    """Return the median of the values that are not NaN. If all are NaN, return NaN without a warning."""
    return math.nan if np.isnan(values).all() else float(np.nanmedian(values))


@dataclass(frozen=True, eq=False, repr=False)
class KeypointEvaluation(Evaluation):
    """The evaluation of keypoints. Every labelled point counts in the errors, however low its score.

    `labels` is (images, points, 2), with NaN for a hidden point. `predictions` is (images, points, 3): x, y and score.
    `confidence` has the model's threshold for each image.

    Attributes:
        radius: The distance within which a point is correct.
    """

    main_metric = "error"
    unit = "points"
    row_noun = "point"
    class_metric = "error"

    radius: int = LEAST_RADIUS

    @functools.cached_property
    def distances(self) -> np.ndarray:
        """Return how far each prediction is from its label, as (images, points), with NaN for a hidden point."""
        return np.linalg.norm(self.predictions[..., :2] - self.labels, axis=2)

    @functools.cached_property
    def baseline_distances(self) -> np.ndarray:
        """Return how far each label is from its point's mean place."""
        mean_places = np.nansum(self.labels, axis=0) / self.is_visible.sum(axis=0).clip(1)[:, None]
        return np.linalg.norm(self.labels - mean_places, axis=2)

    @property
    def is_visible(self) -> np.ndarray:
        """Return whether each point is labelled, as (images, points)."""
        return ~np.isnan(self.labels[..., 0])

    @property
    def is_shown(self) -> np.ndarray:
        """Return whether each point's score reaches the threshold, as (images, points)."""
        return self.predictions[..., 2] >= self.confidence[:, None]

    def score(self, rows: RowSelection = ALL_ROWS) -> float:
        """Return the mean error of the labelled points in the images at `rows`, or 0 if they have none."""
        distances = self.distances[rows]
        return float(np.nansum(distances) / max(1, np.count_nonzero(~np.isnan(distances))))

    def metrics_of(self, points: RowSelection) -> dict[str, float]:
        """Return the metrics of some of the points."""
        distances = self.distances[:, points]
        return {
            "error": known_mean(distances),
            "median_error": known_median(distances),
            "pck": known_mean(np.where(np.isnan(distances), np.nan, distances <= self.radius)),
            "visibility": float(np.mean((self.is_shown == self.is_visible)[:, points])),
        }

    @property
    def metrics(self) -> dict[str, float]:
        """Return the mean and median error, the share within `radius`, and the share rightly told visible or hidden."""
        return self.metrics_of(ALL_ROWS)

    @property
    def figures(self) -> dict[str, Any]:
        """Return what `--json` holds, with the distance that the PCK is for."""
        return super().figures | {"pck_pixels": self.radius}

    @property
    def baseline(self) -> float:
        """Return the mean error of always giving each point's mean place."""
        return known_mean(self.baseline_distances)

    @property
    def baseline_description(self) -> str:
        """Return a phrase for the baseline."""
        return "always each point's mean place"

    @property
    def summary(self) -> list[str]:
        """Return lines on how far to trust the mean error, and on what the metrics mean."""
        meaning = (
            f"Errors are in pixels. PCK is the share of the points within {self.radius} pixels of their labels. "
            "Visibility is the accuracy of predicting whether a point is visible."
        )
        return [*super().summary, meaning]

    @property
    def per_class(self) -> list[TableRow]:
        """Return each point's metrics, with its baseline and the number of images in which it is labelled."""
        return [
            {self.row_noun: name, "images": int(self.is_visible[:, number].sum())}
            | self.metrics_of(slice(number, number + 1))
            | {"baseline": known_mean(self.baseline_distances[:, number])}
            for number, name in enumerate(self.classes)
        ]

    def best_threshold(self) -> float:
        """Return the middle one of the thresholds that tell visible points from hidden ones best."""
        right_counts = np.array([np.sum((self.predictions[..., 2] >= one) == self.is_visible) for one in THRESHOLDS])
        best = THRESHOLDS[right_counts == right_counts.max()]
        return float(best[(len(best) - 1) // 2])

    def wrong_rows(self) -> np.ndarray:
        """Return the images by their worst error. A point wrongly told visible or hidden counts as `radius` off."""
        errors = np.maximum(np.nan_to_num(self.distances), self.radius * (self.is_shown != self.is_visible))
        worst = errors.max(axis=1)
        return np.argsort(-worst, kind="stable")[: np.count_nonzero(worst)]

    def mistake(self, row: int) -> TableRow:
        """Return one image's worst "point" with its "distance", and any points whose visibility is wrong."""
        names = np.array(self.classes)
        facts: TableRow = {}
        if self.is_visible[row].any():
            worst = int(np.nanargmax(self.distances[row]))
            facts = {"point": self.classes[worst], "distance": float(self.distances[row, worst])}
        wrongly_told = {
            "missed": names[self.is_visible[row] & ~self.is_shown[row]].tolist(),
            "false alarms": names[~self.is_visible[row] & self.is_shown[row]].tolist(),
        }
        return facts | {key: points for key, points in wrongly_told.items() if points}


@dataclass(frozen=True, eq=False, repr=False)
class ExportEvaluation(KeypointEvaluation):
    """The evaluation that an export is tried by.

    It has no baseline. That is the size of the arena, beside which an export could lose all its precision unnoticed.
    """

    @property
    def baseline(self) -> float:
        """Return NaN."""
        return math.nan
