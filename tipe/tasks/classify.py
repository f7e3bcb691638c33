"""One class for each picture."""

from typing import Any

import numpy as np

from tipe.errors import ShapeError
from tipe.evaluation import Evaluation
from tipe.ops.loss import CrossEntropy
from tipe.support.text import percent
from tipe.tasks.base import Record, Task, ranked


class Classify(Task):
    name, loss, evaluation = "classify", CrossEntropy(), Evaluation

    @property
    def convention(self) -> str:
        kinds = {"Softmax": "a probability", "LogSoftmax": "a log-probability", "Sigmoid": "a probability of its own"}
        return f"{kinds[self.ending.op] if self.ending.op else 'a logit'} for each class; the largest wins"

    def probabilities(self, outputs: np.ndarray) -> np.ndarray:
        """A softmax, unless the model ends in one, or in a sigmoid, which judges each class by itself."""
        if self.ending.op in ("Softmax", "Sigmoid"):
            return outputs
        with np.errstate(invalid="ignore"):
            weights = np.exp(outputs - outputs.max(axis=1, keepdims=True), dtype=np.float64)
        return weights / weights.sum(axis=1, keepdims=True)

    def hits(self, outputs: np.ndarray, labels: np.ndarray) -> float:
        return float(np.count_nonzero(outputs.argmax(axis=1) == likeliest(labels)))

    def judge(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return outputs.argmax(axis=1), self.probabilities(outputs).max(axis=1).astype(np.float32)

    def conclude(self, labels: np.ndarray, predictions: np.ndarray, **rest: Any) -> Evaluation:
        labels = likeliest(labels)
        return Evaluation(float(np.mean(predictions == labels)), labels=labels, predictions=predictions, **rest)

    def records(self, outputs: np.ndarray, top: int) -> list[Record]:
        if self.size not in self.shape or self.size < 2:
            raise ShapeError(f"the model is not a classifier: it gives {self.shape}, not a score for each class")
        return [{**best[0], "top": best} for best in ranked(self.names, self.probabilities(outputs), top)]

    @staticmethod
    def columns(record: Record) -> list[tuple[str, object]]:
        ranks = ["", *range(2, len(record["top"]) + 1)]
        return [
            (f"{key}{n}", value) for n, best in zip(ranks, record["top"], strict=True) for key, value in best.items()
        ]

    @staticmethod
    def words(record: Record) -> list[tuple[str, str]]:
        rest = ", ".join(f"{choice['label']} {percent(choice['probability'])}" for choice in record["top"][1:])
        chance = percent(record["probability"]).rjust(len("probability"))
        return [("label", record["label"]), ("probability", chance), ("then" if rest else "", rest)]


def likeliest(labels: np.ndarray) -> np.ndarray:
    """Class numbers, also from soft labels."""
    return labels if labels.ndim == 1 else labels.argmax(axis=1)
