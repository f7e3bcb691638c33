"""How a detector did. Its average precision is COCO's."""

import contextlib
import functools
import math
from typing import Any

import numpy as np

from tipe.data.dataset import CROWD
from tipe.evaluation import Evaluation, known_mean
from tipe.graph import Graph

IOUS, RECALLS = np.linspace(0.5, 0.95, 10), np.linspace(0, 1, 101)
NO_CLASS = -1  # of a row of labels that only pads
JUDGED = 100  # boxes of a class in a picture, as for COCO; or twice as many as it has objects
USUAL_THRESHOLD = 0.3
FALSE, FOUND, EXCUSED = 0, 1, 2  # what becomes of a predicted box


def threshold_of(graph: Graph) -> float:
    """The score from which a box counts."""
    with contextlib.suppress(LookupError, ValueError, TypeError):  # another program's metadata may use the name
        return float((graph.card.calibration.thresholds or ())[0])
    return USUAL_THRESHOLD


def overlaps(ours: np.ndarray, theirs: np.ndarray, is_crowd: np.ndarray | bool = False) -> np.ndarray:
    """Each pair's intersection over its union; with a crowd, over our own area."""
    a, b = ours[:, None, :4].astype(np.float64), theirs[:, :4].astype(np.float64)
    shared = (np.minimum(a[..., 2:], b[:, 2:]) - np.maximum(a[..., :2], b[:, :2])).clip(0).prod(axis=2)
    own, other = ((boxes[..., 2:] - boxes[..., :2]).prod(axis=-1) for boxes in (a, b))
    return shared / np.where(is_crowd, own, own + other - shared).clip(1e-12)


def matched(ours: np.ndarray, theirs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of one class in one picture: each box's fate at each of IOUS; and the score that finds each object."""
    is_ignored, is_crowd = theirs[:, 5] > 0, theirs[:, 5] == CROWD
    fates, scores = np.full((len(ours), len(IOUS)), FALSE, np.int8), np.zeros(len(theirs))
    ious, is_taken = overlaps(ours, theirs, is_crowd), np.zeros((len(IOUS), len(theirs)), bool)
    for row in np.flatnonzero(ious.max(axis=1, initial=0) >= IOUS[0]):
        fits = np.where((ious[row] >= IOUS[:, None]) & (is_crowd | ~is_taken), ious[row] + ~is_ignored, 0)
        levels = np.flatnonzero(fits.any(axis=1))
        best = len(theirs) - 1 - fits[levels, ::-1].argmax(axis=1)
        is_taken[levels, best], fates[row, levels] = True, np.where(is_ignored[best], EXCUSED, FOUND)
        scores[best[levels == 0]] = ours[row, 4]
    return fates, scores


def average_precision(is_found: np.ndarray, objects: int) -> float:
    """Of boxes in falling order of their scores."""
    found = np.cumsum(is_found)
    precision = np.maximum.accumulate((found / np.arange(1, len(found) + 1))[::-1])[::-1]
    return float(np.append(precision, 0)[np.searchsorted(found / objects, RECALLS)].mean()) if objects else math.nan


class DetectEvaluation(Evaluation):
    """`labels` and `predictions` have padded rows for each picture: corners, then class and kind, or score and class.

    `confidence` is the score from which a picture's boxes count.
    """

    main_metric, unit = "map50", "boxes"

    @functools.cached_property
    def _matches(self) -> tuple[np.ndarray, np.ndarray]:
        """For every predicted box, its fates; and for every object, the score that finds it."""
        fates = np.full((*self.predictions.shape[:2], len(IOUS)), EXCUSED, np.int8)
        scores = np.zeros(self.labels.shape[:2])
        for row, (ours, theirs) in enumerate(zip(self.predictions, self.labels, strict=True)):
            for kind in np.unique(ours[ours[:, 4] > 0, 5]):
                objects = np.flatnonzero(theirs[:, 4] == kind)
                boxes = np.flatnonzero((ours[:, 5] == kind) & (ours[:, 4] > 0))[: max(JUDGED, 2 * len(objects))]
                fates[row, boxes], scores[row, objects] = matched(ours[boxes], theirs[objects])
        return fates, scores

    def _by_class(self, kinds: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        """Counts, by picture and class."""
        rows, size = np.nonzero(chosen)[0], len(self.classes)
        return np.bincount(rows * size + kinds[chosen].astype(int), minlength=len(chosen) * size).reshape(-1, size)

    @functools.cached_property
    def is_object(self) -> np.ndarray:
        return (self.labels[..., 4] != NO_CLASS) & (self.labels[..., 5] == 0)

    @functools.cached_property
    def objects(self) -> np.ndarray:
        """By picture and class."""
        return self._by_class(self.labels[..., 4], self.is_object)

    def with_fate(self, fate: int, threshold: Any = None) -> np.ndarray:
        """Which predicted boxes pass the threshold, and have that fate."""
        least = self.confidence[:, None] if threshold is None else threshold
        return (self._matches[0][..., 0] == fate) & (self.predictions[..., 4] >= least)

    @property
    def is_missed(self) -> np.ndarray:
        return self.is_object & (self._matches[1] < self.confidence[:, None])

    def _precisions(self, levels: int, rows: Any = slice(None)) -> np.ndarray:
        """By class, and by the first of IOUS."""
        is_real = self.predictions[rows][..., 4] > 0
        boxes = self.predictions[rows][is_real]
        fates = self._matches[0][rows][is_real]
        objects = self.objects[rows].sum(axis=0)
        order = np.argsort(-boxes[:, 4], kind="stable")
        by_class = (fates[order[boxes[order, 5] == kind], :levels].T for kind in range(len(self.classes)))
        pairs = zip(by_class, objects.tolist(), strict=True)
        return np.array(
            [[average_precision(fate[fate != EXCUSED] == FOUND, n) for fate in found] for found, n in pairs]
        )

    @functools.cached_property
    def average_precision(self) -> np.ndarray:
        """For each class, at an IoU of 0.5, 0.55 and so on to 0.95; NaN if it has no object."""
        return self._precisions(len(IOUS))

    def score(self, rows: Any = slice(None)) -> float:
        return known_mean(self._precisions(1, rows))

    @functools.cached_property
    def counts(self) -> np.ndarray:
        """Of the boxes that pass the threshold, by picture and class."""
        return self._by_class(self.predictions[..., 5], self.with_fate(FOUND) | self.with_fate(FALSE))

    @property
    def map50(self) -> float:
        """The mean of the classes' average precisions, where a box must have an IoU of 0.5."""
        return known_mean(self.average_precision[:, 0])

    @property
    def map(self) -> float:
        """The same, as the mean over IoUs from 0.5 to 0.95."""
        return known_mean(self.average_precision)

    @property
    def count_mae(self) -> float:
        """By how many objects a picture's counts are off, in all its classes together."""
        return float(np.abs(self.counts - self.objects).sum(axis=1).mean())

    @property
    def metrics(self) -> dict[str, float]:
        return {"map50": self.map50, "map": self.map, "count_mae": self.count_mae}

    @property
    def baseline(self) -> float:
        return 0.0

    @property
    def trivial(self) -> str:
        return "finding nothing"

    @property
    def summary(self) -> list[str]:
        usual = np.abs(self.objects - np.median(self.objects, axis=0)).sum(axis=1).mean()
        return [*super().summary, f"Always giving the usual counts would be off by {usual:.3g} a picture."]

    @property
    def error(self) -> float:
        return max(0.005, super().error)

    def _share(self, total: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return self._by_class(self.predictions[..., 5], self.with_fate(FOUND)).sum(axis=0) / total.sum(axis=0)

    @property
    def precision(self) -> np.ndarray:
        return self._share(self.counts)

    @property
    def recall(self) -> np.ndarray:
        return self._share(self.objects)

    @property
    def per_class(self) -> list[dict[str, Any]]:
        figures = {"ap50": self.average_precision[:, 0], "ap": self.average_precision.mean(axis=1)}
        figures |= {"precision": self.precision, "recall": self.recall}
        errors = np.abs(self.counts - self.objects).mean(axis=0)
        return self.rows_of("class", boxes=self.objects.sum(axis=0), **figures, count_mae=errors)

    def wrong_rows(self) -> np.ndarray:
        wrong = self.is_missed.sum(axis=1) + self.with_fate(FALSE).sum(axis=1)
        return np.argsort(-wrong, kind="stable")[: np.count_nonzero(wrong)]

    def mistake(self, row: int) -> dict[str, Any]:
        return {"missed": int(self.is_missed[row].sum()), "false alarms": int(self.with_fate(FALSE)[row].sum())}

    def best_threshold(self) -> float:
        """The middle of those whose F1 is within a hundredth of the best."""
        choices = np.arange(5, 91) / 100
        found, false = (np.array([self.with_fate(fate, least).sum() for least in choices]) for fate in (FOUND, FALSE))
        f1 = 2 * found / (found + false + self.objects.sum()).clip(1)
        return round(float(np.median(choices[f1 >= f1.max() - 0.01])), 2) if f1.any() else USUAL_THRESHOLD
