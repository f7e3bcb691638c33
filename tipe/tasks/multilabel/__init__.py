"""Any number of labels for each picture."""

import contextlib
from pathlib import Path
from typing import Any

import numpy as np

from tipe.data.dataset import Dataset
from tipe.data.labels.values import Labelling, RawLabels
from tipe.data.options import TAGS
from tipe.errors import ArgumentError
from tipe.evaluation import Evaluation
from tipe.network import Network as Network
from tipe.ops.activation import Sigmoid
from tipe.ops.loss import UNKNOWN, Loss, MeanSquaredError, Targets, dense_targets
from tipe.support.text import percent
from tipe.tasks.base import Task
from tipe.tasks.calibration import best_temperature, logs_of
from tipe.tasks.feed import Feed
from tipe.tasks.multilabel.metrics import THRESHOLD, MultilabelEvaluation, named
from tipe.tasks.multilabel.thresholds import best_threshold
from tipe.tasks.records import PredictOptions, Record, ranked


class Multilabel(Task):
    name, purpose = "multilabel", "finds the labels that fit a picture"
    chart = "precision_recall"
    evaluation, losses, last_op = MultilabelEvaluation, ("bce", "mse"), Sigmoid()
    calibrates = True
    cells, has_classes = TAGS, True

    @classmethod
    def read_labels(cls, raw: RawLabels) -> Labelling:
        labels, classes = raw.as_classes(cls.name)
        return [dense_targets(found, len(classes)) if classes else found for found in labels], classes

    @classmethod
    def caption(cls, label: np.ndarray, data: Dataset) -> str:
        return ", ".join(named(data.classes or tuple(map(str, range(label.size))), label > THRESHOLD))

    @classmethod
    def calibration(cls, held_out: Evaluation) -> dict[str, Any]:
        chances, is_true, is_known = held_out.confidence, held_out.labels > THRESHOLD, held_out.labels >= 0
        logits = logs_of(chances) - logs_of((1 - chances).clip(1e-7))
        pairs = np.stack([logits[is_known], np.zeros(is_known.sum())], axis=1)
        temperature = best_temperature(pairs, np.stack([is_true[is_known], ~is_true[is_known]], axis=1))
        columns = zip(logits.T / temperature, is_true.T, is_known.T, strict=True)
        return {"temperature": temperature, "thresholds": [best_threshold(x[rows], y[rows]) for x, y, rows in columns]}

    @classmethod
    def probe_targets(cls, train: Dataset) -> tuple[np.ndarray, np.ndarray]:
        known = np.ma.masked_less(train.labels, 0)
        return ((known - known.mean(axis=0)) / known.std(axis=0)).filled(0), np.ones(len(train))

    def feed(self, data: Dataset, loss: Loss) -> Feed:
        if isinstance(loss, MeanSquaredError) and (data.labels == UNKNOWN).any():
            raise ArgumentError("some labels are unknown, which only the loss bce can leave out")
        return super().feed(data, loss)

    @property
    def thresholds(self) -> np.ndarray:
        """The probability above which each label applies."""
        with contextlib.suppress(KeyError, ValueError, TypeError):  # another program's metadata may use the name
            return np.array(self.graph.card.calibration.thresholds or (), float).reshape(self.size)
        return np.full(self.size, THRESHOLD)

    @property
    def convention(self) -> str:
        if (self.thresholds != THRESHOLD).any():
            kind = "a probability" if self.ending.op else "the logit of a probability"
            return f"{kind} for each label, which applies above its own threshold: {self.thresholds.tolist()}"
        kind, threshold = ("a probability", THRESHOLD) if self.ending.op else ("a logit", 0)
        return f"{kind} for each label; those above {threshold} apply"

    def soft_labels(self, outputs: np.ndarray, places: np.ndarray) -> np.ndarray:
        return self.judge(outputs)[1][:, places]

    def hits(self, outputs: np.ndarray, targets: Targets) -> float:
        found = outputs > (THRESHOLD if self.ending.op else 0)
        return len(found) * share_right(found, targets["target"])

    def judge(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        chances = outputs if self.ending.op else np.exp(-np.logaddexp(0, -outputs))
        return chances > self.thresholds, chances

    def conclude(self, labels: np.ndarray, predictions: np.ndarray, **rest: Any) -> Evaluation:
        labels = dense_targets(labels, self.size)
        accuracy = share_right(predictions, labels)
        return MultilabelEvaluation(
            accuracy, labels=labels, predictions=predictions, probabilities=rest["confidence"], **rest
        )

    def records(self, outputs: np.ndarray, options: PredictOptions) -> list[Record]:
        names, (found, chances) = self.names, self.judge(outputs)
        rows = zip(
            found if options.threshold is None else chances > options.threshold,
            ranked(names, chances, options.top),
            strict=True,
        )
        return [{"labels": named(names, flags), "top": best} for flags, best in rows]

    @staticmethod
    def columns(record: Record) -> list[tuple[str, object]]:
        best = [(f"{key}{n}", value) for n, choice in enumerate(record["top"], 1) for key, value in choice.items()]
        return [("labels", "; ".join(record["labels"])), *best]

    @staticmethod
    def words(record: Record) -> list[tuple[str, str]]:
        best = ", ".join(f"{choice['label']} {percent(choice['probability'])}" for choice in record["top"])
        return [("labels", ", ".join(record["labels"]) or "-"), ("likeliest", best)]

    def web(self) -> tuple[Path, dict[str, Any]]:
        script, facts = super().web()
        return script, facts | {"thresholds": self.thresholds.tolist()}


def share_right(found: np.ndarray, labels: np.ndarray) -> float:
    return float(((found == (labels > THRESHOLD)) & (labels >= 0)).sum() / max(1, (labels >= 0).sum()))
