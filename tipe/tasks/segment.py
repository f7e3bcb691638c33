"""A class for each pixel."""

import math
from typing import Any

import numpy as np

from tipe.dataset.arrays import IGNORED
from tipe.errors import ShapeError
from tipe.evaluation import Evaluation
from tipe.graph import Graph, Shape
from tipe.graph.ends import gives_picture
from tipe.ops.loss import DiceCrossEntropy
from tipe.support.text import percent
from tipe.tasks.base import Record, Task
from tipe.tasks.multilabel import known_mean

# A few pictures cannot show how much chance there is in a figure, so two epochs this close are taken as equal.
LEAST_ERROR, LEAST_LOSS_ERROR = 0.002, 0.02


def ious(confusion: np.ndarray) -> np.ndarray:
    right = confusion.diagonal()
    with np.errstate(invalid="ignore"):
        return right / (confusion.sum(axis=0) + confusion.sum(axis=1) - right)


def confusion_of(masks: np.ndarray, found: np.ndarray, classes: int) -> np.ndarray:
    counts = np.bincount((masks.astype(np.int32) * classes + found).ravel(), minlength=classes * classes)
    return counts[: classes * classes].reshape(classes, classes)  # the ignored pixels come after those


class SegmentEvaluation(Evaluation):
    """It counts pixels. `labels` has each picture's by class, and `predictions` by [true class, predicted class]."""

    task, chart, _counted = "segment", "overlays", "pixels"

    def __repr__(self) -> str:
        return f"SegmentEvaluation(miou={self.miou}, loss={self.loss})"

    @property
    def confusion(self) -> np.ndarray:
        return self.predictions.sum(axis=0)

    @property
    def iou(self) -> np.ndarray:
        """For each class, its intersection over its union in all the pictures; NaN if it is nowhere."""
        return ious(self.confusion)

    @property
    def miou(self) -> float:
        """The mean of `iou`."""
        return known_mean(self.iou)

    @property
    def precision(self) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return self.confusion.diagonal() / self.confusion.sum(axis=0)

    @property
    def recall(self) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return self.confusion.diagonal() / self.confusion.sum(axis=1)

    @property
    def metrics(self) -> dict[str, float]:
        return {"miou": self.miou}

    @property
    def interval(self) -> tuple[float, float]:
        return self._around(*self._merit(None))

    @property
    def per_class(self) -> list[dict[str, Any]]:
        figures = {name: getattr(self, name) for name in ("iou", "precision", "recall")}
        return self._rows("class", pixels=self.labels.sum(axis=0), **figures)

    def _wrong(self) -> np.ndarray:
        return np.argsort([known_mean(ious(confusion)) for confusion in self.predictions], kind="stable")

    def _mistake(self, row: int) -> dict[str, Any]:
        return {"miou": known_mean(ious(self.predictions[row]))}

    def _merit(self, class_weights: np.ndarray | None) -> tuple[float, float]:
        error = self._jackknife(lambda rows: known_mean(ious(self.predictions[rows].sum(axis=0))))
        return self.miou, max(LEAST_ERROR, error)

    @property
    def _loss_error(self) -> float:
        return max(LEAST_LOSS_ERROR * self.loss, super()._loss_error)


class Segment(Task):
    """A model with one channel, as many from elsewhere have, gives the second of two classes."""

    name, loss, evaluation = "segment", DiceCrossEntropy(), SegmentEvaluation

    def __init__(self, graph: Graph, shapes: dict[str, Shape]) -> None:
        super().__init__(graph, shapes)
        if not gives_picture(graph, shapes) or self.shape[0] > IGNORED:
            raise ShapeError(
                f"to segment, a model must give up to {IGNORED} classes for each pixel of an NCHW picture, "
                f"but this one takes {list(graph.inputs.values())} and gives {self.shape}"
            )
        self.count = max(2, self.shape[0])

    @property
    def names(self) -> tuple[str, ...]:
        known = self.graph.classes or ()
        return known if len(known) == self.count else tuple(map(str, range(self.count)))

    @property
    def convention(self) -> str:
        kind = "a probability" if self.ending.op in ("Softmax", "Sigmoid") else "a logit"
        if self.shape[0] == 1:
            return f"{kind} for each pixel; above {0.5 if self.ending.op else 0}, it is of the second class"
        return f"{kind} for each class and pixel; at a pixel, the largest wins"

    def logits(self, outputs: np.ndarray) -> np.ndarray:
        """[sample][class][row][column], whatever the model ends in."""
        outputs = outputs.reshape(-1, *self.shape)
        if self.shape[0] == 1:
            outputs = np.concatenate([1 - outputs if self.ending.op else 0 * outputs, outputs], axis=1)
        return np.log(outputs.clip(1e-30)) if self.ending.op in ("Softmax", "Sigmoid") else outputs

    def judge(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        found = self.logits(outputs).argmax(axis=1).astype(np.uint8)
        return found.reshape(len(found), math.prod(self.shape[1:])), np.full(len(found), np.nan, np.float32)

    def conclude(self, labels: np.ndarray, predictions: np.ndarray, **rest: Any) -> Evaluation:
        pairs = zip(labels, predictions, strict=True)
        return self.of_confusions(np.array([confusion_of(mask, found, self.count) for mask, found in pairs]), **rest)

    def of_confusions(self, confusions: np.ndarray, **rest: Any) -> Evaluation:
        accuracy = float(confusions.sum(axis=0).trace() / max(1, confusions.sum()))
        return SegmentEvaluation(accuracy, labels=confusions.sum(axis=2), predictions=confusions, **rest)

    def records(self, outputs: np.ndarray, top: int) -> list[Record]:
        return list(map(self.record, self.judge(outputs)[0]))

    def record(self, mask: np.ndarray) -> Record:
        return {"shares": {name: int(np.count_nonzero(mask == i)) / mask.size for i, name in enumerate(self.names)}}

    @staticmethod
    def columns(record: Record) -> list[tuple[str, object]]:
        return [("mask", record["mask"]), ("overlay", record["overlay"]), *record["shares"].items()]

    @staticmethod
    def words(record: Record) -> list[tuple[str, str]]:
        shares = ", ".join(f"{name}: {percent(share)}" for name, share in record["shares"].items() if share)
        return [("mask", record["mask"]), ("shares of the picture", shares)]
