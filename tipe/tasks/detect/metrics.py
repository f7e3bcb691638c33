"""Computes a detector's metrics: COCO's average precision, precision, recall and the error in object counts.

Terms:
    object: A ground-truth box, as a row of left, top, right, bottom, class and kind. The kind is 0 for an ordinary
        object. A difficult object or a crowd is ignored: a model gains nothing by finding it and may miss it.
    predicted box: A row of left, top, right, bottom, score and class. A score of 0 marks a row of padding.
    fate: The outcome of matching a predicted box to the objects: FALSE_POSITIVE, TRUE_POSITIVE or EXCUSED.
"""

import contextlib
import functools
import math
from typing import NamedTuple

import numpy as np

from tipe.data.labels.boxes.dataset import COUNTS, CROWD, KIND
from tipe.evaluation import ALL_ROWS, Evaluation, RowSelection, TableRow, known_mean
from tipe.graph import Graph

OBJECT_CLASS = 4  # the column of an object's class
SCORE = 4  # the column of a predicted box's score
PREDICTED_CLASS = 5  # the column of a predicted box's class
NO_CLASS = -1  # the class of a row of labels that is only padding

FALSE_POSITIVE = 0  # a false positive: the box matches no object
TRUE_POSITIVE = 1  # a true positive
EXCUSED = 2  # neither: the box matches an ignored object, or is not scored at all

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALL_LEVELS = np.linspace(0, 1, 101)
MOST_SCORED_BOXES = 100  # of one class in one image, as for COCO; or twice the objects there, if that is more
DEFAULT_THRESHOLD = 0.3
F1_TOLERANCE = 0.01  # a score threshold whose F1 is this close to the best is as good
LEAST_ERROR = 0.005  # the floor of the standard error of mAP50


def threshold_of(graph: Graph) -> float:
    """Return the lowest score at which a model's box counts: its calibrated threshold, or else the default."""
    # A detector stores one threshold in its metadata (`card`). It may be missing, or malformed in a foreign file.
    with contextlib.suppress(LookupError, ValueError, TypeError):
        return float((graph.card.calibration.thresholds or ())[0])
    return DEFAULT_THRESHOLD


def box_areas(corners: np.ndarray) -> np.ndarray:
    """Return the areas of boxes whose last axis is left, top, right and bottom."""
    return (corners[..., 2:] - corners[..., :2]).prod(axis=-1)


def pairwise_iou(boxes: np.ndarray, others: np.ndarray, is_crowd: np.ndarray | bool = False) -> np.ndarray:
    """Return the intersection over union of each of `boxes` (rows) with each of `others` (columns).

    Where `is_crowd` marks one of the others, the intersection is divided by the first box's area instead, as in COCO.

    The first four columns of both are left, top, right and bottom.
    """
    corners = boxes[:, None, :4].astype(np.float64)
    other_corners = others[:, :4].astype(np.float64)
    top_left = np.maximum(corners[..., :2], other_corners[:, :2])
    bottom_right = np.minimum(corners[..., 2:], other_corners[:, 2:])
    intersections = (bottom_right - top_left).clip(0).prod(axis=2)
    areas = box_areas(corners)
    unions = areas + box_areas(other_corners) - intersections
    return intersections / np.where(is_crowd, areas, unions).clip(1e-12)


class BoxMatches(NamedTuple):
    """The result of matching predicted boxes to objects.

    Attributes:
        fates: Each predicted box's fate, with a last axis for the IOU_THRESHOLDS.
        object_scores: For each object, the score of the box that matches it at an IoU of 0.5, or 0 if none does.
    """

    fates: np.ndarray
    object_scores: np.ndarray


def match_boxes(boxes: np.ndarray, objects: np.ndarray) -> BoxMatches:
    """Match the predicted `boxes` of one class in one image to its `objects`, at each IoU threshold, as COCO does.

    The boxes must come by falling score. Each in turn takes the free object that it overlaps most, and takes an
    ignored object only if no ordinary one fits. Any number of boxes may take a crowd.

    A box is a row of four corners, score and class. An object is a row of four corners, class and kind: COUNTS for an
    ordinary one, and higher for a difficult one or a crowd, which are ignored.

    The result has each box's fate at each threshold, which is EXCUSED if it took an ignored object; and for each
    object, the score of the box that took it at an IoU of 0.5, or else 0.
    """
    is_ignored = objects[:, KIND] > COUNTS
    is_crowd = objects[:, KIND] == CROWD
    ious = pairwise_iou(boxes, objects, is_crowd)
    is_taken = np.zeros((len(IOU_THRESHOLDS), len(objects)), bool)
    fates = np.full((len(boxes), len(IOU_THRESHOLDS)), FALSE_POSITIVE, np.int8)
    object_scores = np.zeros(len(objects))

    for row in np.flatnonzero(ious.max(axis=1, initial=0) >= IOU_THRESHOLDS[0]):
        is_candidate = (ious[row] >= IOU_THRESHOLDS[:, None]) & (is_crowd | ~is_taken)  # by [threshold, object]
        priorities = np.where(is_candidate, ious[row] + ~is_ignored, 0)  # an ordinary object gets a bonus of 1
        matched_levels = np.flatnonzero(is_candidate.any(axis=1))
        chosen = len(objects) - 1 - priorities[matched_levels, ::-1].argmax(axis=1)  # the last one wins a tie
        is_taken[matched_levels, chosen] = True
        fates[row, matched_levels] = np.where(is_ignored[chosen], EXCUSED, TRUE_POSITIVE)
        object_scores[chosen[matched_levels == 0]] = boxes[row, SCORE]
    return BoxMatches(fates, object_scores)


def average_precision(is_true_positive: np.ndarray, object_count: int) -> float:
    """Return COCO's 101-point interpolated average precision, or NaN if there are no objects.

    Args:
        is_true_positive: For each predicted box of one class, by falling score, whether it matches an object.
        object_count: The number of objects of that class.
    """
    if not object_count:
        return math.nan
    true_positives = np.cumsum(is_true_positive)
    recalls = true_positives / object_count
    precisions = true_positives / np.arange(1, len(true_positives) + 1)
    interpolated = np.maximum.accumulate(precisions[::-1])[::-1]  # the best precision at this recall or a higher one
    interpolated = np.append(interpolated, 0)  # for the recall levels that are never reached
    return float(interpolated[np.searchsorted(recalls, RECALL_LEVELS)].mean())


class DetectEvaluation(Evaluation):
    """The evaluation of a detector.

    Attributes:
        labels: The objects, as (images, rows, 6): left, top, right, bottom, class and kind. A row of padding has the
            class -1.
        predictions: The predicted boxes, best first, as (images, rows, 6): left, top, right, bottom, score and class.
            A row of padding is zeros.
        confidence: For each image, the score threshold from which its predicted boxes count.
    """

    main_metric = "map50"
    unit = "boxes"
    class_metric = "ap50"

    @functools.cached_property
    def _matches(self) -> BoxMatches:
        """Return the matches in all images: fates by [image, box, IoU threshold], and scores by [image, object].

        A predicted box's fate is TRUE_POSITIVE, FALSE_POSITIVE or EXCUSED. Padding, boxes beyond the limit for a class,
        and matches with ignored objects are excused. An object's score is that of the box that matches it, or 0.
        """
        fates = np.full((*self.predictions.shape[:2], len(IOU_THRESHOLDS)), EXCUSED, np.int8)
        object_scores = np.zeros(self.labels.shape[:2])
        for image, (boxes, objects) in enumerate(zip(self.predictions, self.labels, strict=True)):
            is_box = boxes[:, SCORE] > 0
            for class_number in np.unique(boxes[is_box, PREDICTED_CLASS]):
                object_rows = np.flatnonzero(objects[:, OBJECT_CLASS] == class_number)
                box_rows = np.flatnonzero(is_box & (boxes[:, PREDICTED_CLASS] == class_number))
                # Boxes come best first. As in COCO, only the best MOST_SCORED_BOXES count, or more in a dense image.
                box_rows = box_rows[: max(MOST_SCORED_BOXES, 2 * len(object_rows))]
                matches = match_boxes(boxes[box_rows], objects[object_rows])
                fates[image, box_rows] = matches.fates
                object_scores[image, object_rows] = matches.object_scores
        return BoxMatches(fates, object_scores)

    def _count_by_class(self, box_classes: np.ndarray, is_counted: np.ndarray) -> np.ndarray:
        """Return how many boxes `is_counted` marks, by [image, class]. Both arguments are by [image, box]."""
        class_count = len(self.classes)
        images, _ = np.nonzero(is_counted)
        cells = images * class_count + box_classes[is_counted].astype(int)
        return np.bincount(cells, minlength=len(is_counted) * class_count).reshape(-1, class_count)

    @functools.cached_property
    def is_object(self) -> np.ndarray:
        """Return, by [image, row of `labels`], whether the row is an ordinary object: not padding and not ignored.

        The KIND column is COUNTS for an ordinary object. Objects that are labelled as difficult or as a crowd have
        other values there, and the metrics ignore them.
        """
        return (self.labels[..., OBJECT_CLASS] != NO_CLASS) & (self.labels[..., KIND] == COUNTS)

    @functools.cached_property
    def objects(self) -> np.ndarray:
        """Return the true numbers of objects, by [image, class], without the ignored ones.

        Objects are ignored if they are labelled as difficult (as in Pascal VOC) or as a crowd (as in COCO).
        """
        return self._count_by_class(self.labels[..., OBJECT_CLASS], self.is_object)

    def has_outcome(self, fate: int, threshold: float | None = None) -> np.ndarray:
        """Return, by [image, box], whether a predicted box reaches the score threshold and has that `fate`.

        Args:
            fate: TRUE_POSITIVE, FALSE_POSITIVE, or EXCUSED for a match with an ignored object; at an IoU of 0.5.
            threshold: The lowest score that counts. By default it is each image's `confidence`.
        """
        lowest_score = self.confidence[:, None] if threshold is None else threshold
        return (self._matches.fates[..., 0] == fate) & (self.predictions[..., SCORE] >= lowest_score)

    @property
    def is_missed(self) -> np.ndarray:
        """Return, by [image, row of `labels`], whether an object has no match that reaches the score threshold.

        `confidence` holds that threshold for each image, and `object_scores` the score of each object's match, or 0.
        """
        return self.is_object & (self._matches.object_scores < self.confidence[:, None])

    def _average_precisions(self, level_count: int, rows: RowSelection = ALL_ROWS) -> np.ndarray:
        """Return the average precisions on the images at `rows`, by [class, IoU threshold].

        Only the first `level_count` of IOU_THRESHOLDS are computed.
        """
        is_box = self.predictions[rows][..., SCORE] > 0  # a score of 0 marks padding
        boxes = self.predictions[rows][is_box]
        fates = self._matches.fates[rows][is_box]  # whether each box is a true or a false positive, or not scored
        object_counts = self.objects[rows].sum(axis=0).tolist()
        best_first = np.argsort(-boxes[:, SCORE], kind="stable")

        table = np.empty((len(self.classes), level_count))
        for class_number, object_count in enumerate(object_counts):
            class_rows = best_first[boxes[best_first, PREDICTED_CLASS] == class_number]
            for level, level_fates in enumerate(fates[class_rows, :level_count].T):
                scored_fates = level_fates[level_fates != EXCUSED]
                table[class_number, level] = average_precision(scored_fates == TRUE_POSITIVE, object_count)
        return table

    @functools.cached_property
    def average_precision(self) -> np.ndarray:
        """Return each class's average precision at an IoU of 0.5, 0.55 and so on to 0.95, as (classes, 10).

        A class without objects has NaN.
        """
        return self._average_precisions(len(IOU_THRESHOLDS))

    def score(self, rows: RowSelection = ALL_ROWS) -> float:
        """Return the mAP50 on the images at `rows`."""
        return known_mean(self._average_precisions(1, rows))

    @functools.cached_property
    def counts(self) -> np.ndarray:
        """Return the numbers of predicted boxes that reach the score threshold, by [image, class].

        A box that matches an ignored object is not counted.
        """
        is_counted = self.has_outcome(TRUE_POSITIVE) | self.has_outcome(FALSE_POSITIVE)
        return self._count_by_class(self.predictions[..., PREDICTED_CLASS], is_counted)

    @property
    def map50(self) -> float:
        """Return the mean of the classes' average precisions, where a match needs an IoU of 0.5."""
        return known_mean(self.average_precision[:, 0])  # column 0 is for an IoU of 0.5

    @property
    def map(self) -> float:
        """Return the mAP50-95: the mean average precision over the classes and the IoU thresholds from 0.5 to 0.95."""
        return known_mean(self.average_precision)

    @property
    def count_mae(self) -> float:
        """Return the absolute error in the number of objects, summed over the classes and averaged over the images."""
        return float(np.abs(self.counts - self.objects).sum(axis=1).mean())  # predicted minus true, by [image, class]

    @property
    def metrics(self) -> dict[str, float]:
        """Return the mAP50, the mAP50-95 and the count error, by name."""
        return {"map50": self.map50, "map": self.map, "count_mae": self.count_mae}

    @property
    def baseline(self) -> float:
        """Return 0, which is the mAP50 of predicting no boxes."""
        return 0.0

    @property
    def baseline_description(self) -> str:
        """Return a phrase for the trivial predictor that the model's mAP50 is compared with."""
        return "predicting no boxes"

    @property
    def _baseline_count_error(self) -> float:
        """Return the count error of predicting each class's median count for every image."""
        return float(np.abs(self.objects - np.median(self.objects, axis=0)).sum(axis=1).mean())

    @property
    def summary(self) -> list[str]:
        """Return the lines that every task has, a baseline for the count error, and the score threshold."""
        return [
            *super().summary,
            f"Baseline count error (the same counts for every image): {self._baseline_count_error:.3g}",
            f"Counts, precision and recall use a score threshold of {self.confidence[0]:.2f}.",
        ]

    @property
    def notes(self) -> list[str]:
        """Return the warnings that every task has, and one if the model counts worse than the baseline."""
        notes = super().notes
        if self.count_mae > self._baseline_count_error:
            notes.append(
                f"the model counts worse than the baseline: its count error is {self.count_mae:.3g}, and guessing the "
                f"same counts for every image has an error of {self._baseline_count_error:.3g}"
            )
        return notes

    def truth(self, row: int) -> object:
        """Return the class and the corners of each object in an image, without the padding."""
        objects = self.labels[row][self.is_object[row]]
        return sorted((self.classes[int(one[OBJECT_CLASS])], one[:4].round().tolist()) for one in objects)

    @property
    def error(self) -> float:
        """Return the standard error of the mAP50, but at least LEAST_ERROR.

        The base class estimates it by a jackknife: it scores the images again with each fold of them left out.
        """
        return max(LEAST_ERROR, super().error)

    def _true_positive_share(self, totals: np.ndarray) -> np.ndarray:
        """Return each class's true positives as a share of its `totals`, which are counts by [image, class]."""
        true_positives = self._count_by_class(self.predictions[..., PREDICTED_CLASS], self.has_outcome(TRUE_POSITIVE))
        with np.errstate(invalid="ignore"):
            return true_positives.sum(axis=0) / totals.sum(axis=0)

    @property
    def precision(self) -> np.ndarray:
        """Return, for each class, the share of its predicted boxes that match an object, or NaN if it has no boxes.

        Only boxes that reach the score threshold count.
        """
        return self._true_positive_share(self.counts)

    @property
    def recall(self) -> np.ndarray:
        """Return, for each class, the share of its objects that a predicted box matches, or NaN if it has no objects.

        Only boxes that reach the score threshold count.
        """
        return self._true_positive_share(self.objects)

    @property
    def per_class(self) -> list[TableRow]:
        """Return a dict for each class: its name, true boxes, AP50, AP50-95, precision, recall and count error."""
        return self.rows_of(
            boxes=self.objects.sum(axis=0),
            ap50=self.average_precision[:, 0],  # column 0 is for an IoU of 0.5
            ap=self.average_precision.mean(axis=1),
            precision=self.precision,
            recall=self.recall,
            count_mae=np.abs(self.counts - self.objects).mean(axis=0),
        )

    def wrong_rows(self) -> np.ndarray:
        """Return the row numbers of the images with missed objects or false positives, those with the most first."""
        mistake_counts = self.is_missed.sum(axis=1) + self.has_outcome(FALSE_POSITIVE).sum(axis=1)
        return np.argsort(-mistake_counts, kind="stable")[: np.count_nonzero(mistake_counts)]

    def mistake(self, row: int) -> TableRow:
        """Return the numbers of missed objects and of false positives in the image at `row`."""
        return {
            "missed": int(self.is_missed[row].sum()),
            "false alarms": int(self.has_outcome(FALSE_POSITIVE)[row].sum()),
        }

    def best_threshold(self) -> float:
        """Return the score threshold, from 0.05 to 0.9, that gives the best F1 over all classes together.

        It is the median of those within F1_TOLERANCE of the best, or the default if none finds any object.
        """
        thresholds = np.arange(5, 91) / 100
        true_positives = np.array([self.has_outcome(TRUE_POSITIVE, threshold).sum() for threshold in thresholds])
        false_positives = np.array([self.has_outcome(FALSE_POSITIVE, threshold).sum() for threshold in thresholds])
        f1 = 2 * true_positives / (true_positives + false_positives + self.objects.sum()).clip(1)
        if not f1.any():
            return DEFAULT_THRESHOLD
        good_thresholds = thresholds[f1 >= f1.max() - F1_TOLERANCE]
        return round(float(np.median(good_thresholds)), 2)
