"""One class for each picture."""

from typing import Any, ClassVar

import numpy as np

from tipe.augment import Augment
from tipe.data.dataset import Dataset
from tipe.data.labels.values import Labelling, RawLabels, is_one_hot
from tipe.data.options import CLASS
from tipe.errors import DataError, ShapeError
from tipe.evaluation import Evaluation
from tipe.network import Network as Network
from tipe.ops.loss import Targets, dense_targets
from tipe.support.text import percent
from tipe.tasks.base import Task
from tipe.tasks.calibration import best_temperature, logs_of
from tipe.tasks.classify.defaults import DEFAULTS
from tipe.tasks.classify.metrics import ClassifyEvaluation
from tipe.tasks.classify.suspects import suspect_labels
from tipe.tasks.records import PredictOptions, Record, ranked

SHARPENING = 2.0  # the power of a teacher's probabilities that its pupil learns, which gains a point on photos


class Classify(Task):
    name, purpose = "classify", "tells what a picture shows"
    chart = "confusion"
    evaluation, losses, defaults = ClassifyEvaluation, ("cross-entropy", "mse", "bce"), DEFAULTS
    calibrates = True
    pupil_calibration: ClassVar = {"temperature": SHARPENING}
    cells, has_classes = CLASS, True

    @classmethod
    def read_labels(cls, raw: RawLabels) -> Labelling:
        if raw.columns and all(map(is_one_hot, raw.columns)):
            return [rows.argmax(axis=1) for rows in raw.columns], raw.first.classes
        if not raw.columns and all(is_one_hot(found) or found.ndim == 1 for found in raw.arrays):
            raw = raw._replace(arrays=list(map(likeliest, raw.arrays)))
        return raw.as_classes(cls.name)

    @classmethod
    def caption(cls, label: np.ndarray, data: Dataset) -> str:
        number = label.argmax() if label.ndim else label
        return data.classes[number] if data.classes else str(number)

    @classmethod
    def output_count(cls, train: Dataset) -> int:
        if (count := super().output_count(train)) < 2:
            found = f"only the class {train.classes[0]!r}" if train.classes else "numbers, for --task regress"
            raise DataError(f"a classifier needs at least two classes, but the data has {found}")
        return count

    @classmethod
    def probe_targets(cls, train: Dataset) -> tuple[np.ndarray, np.ndarray]:
        """Each class counts as much."""
        labels = likeliest(train.labels)
        return dense_targets(labels, cls.output_count(train)), 1 / np.bincount(labels)[labels]

    @classmethod
    def suspects(cls, train: Dataset, features: list[np.ndarray]) -> list[dict[str, Any]]:
        labels, classes = likeliest(train.labels), train.classes or range(cls.output_count(train))
        return [
            {"picture": row, "label": classes[labels[row]], "looks_like": classes[other], "margin": round(margin, 2)}
            for row, other, margin in suspect_labels(features, *cls.probe_targets(train))
        ]

    @classmethod
    def calibration(cls, held_out: Evaluation) -> dict[str, Any]:
        assert held_out.probabilities is not None
        is_true = held_out.labels[:, None] == np.arange(len(held_out.classes))
        return {"temperature": best_temperature(logs_of(held_out.probabilities), is_true)}

    def mover(self, augment: Augment) -> Any:
        return None if len(self.shape) == 1 else super().mover(augment)  # however many classes, they are no picture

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

    def soft_labels(self, outputs: np.ndarray, places: np.ndarray) -> np.ndarray:
        chances = self.probabilities(outputs)[:, places] ** SHARPENING + 1e-24
        return chances / chances.sum(axis=1, keepdims=True)

    def hits(self, outputs: np.ndarray, targets: Targets) -> float:
        return float(np.count_nonzero(outputs.argmax(axis=1) == targets["target"].argmax(axis=1)))

    def judge(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return outputs.argmax(axis=1), self.probabilities(outputs).astype(np.float32)

    def conclude(self, labels: np.ndarray, predictions: np.ndarray, **rest: Any) -> Evaluation:
        labels, chances = likeliest(labels), rest.pop("confidence")
        rest |= {"probabilities": chances, "confidence": chances.max(axis=1)}
        return ClassifyEvaluation(float(np.mean(predictions == labels)), labels=labels, predictions=predictions, **rest)

    def records(self, outputs: np.ndarray, options: PredictOptions) -> list[Record]:
        if self.size not in self.shape or self.size < 2:
            raise ShapeError(f"the model is not a classifier: it gives {self.shape}, not a score for each class")
        tops = ranked(self.names, self.probabilities(outputs), options.top)
        records = [{**best[0], "top": best, "unfamiliar": False} for best in tops]
        if options.threshold is not None:
            for record in records:
                record["unsure"] = record["probability"] < options.threshold
                record["label"] = "unsure" if record["unsure"] else record["label"]
        return records

    @staticmethod
    def columns(record: Record) -> list[tuple[str, object]]:
        ranks = ["", *range(2, len(record["top"]) + 1)]
        tops = [record["top"][0] | {"label": record["label"]}, *record["top"][1:]]
        return [(f"{key}{n}", value) for n, best in zip(ranks, tops, strict=True) for key, value in best.items()]

    @staticmethod
    def words(record: Record) -> list[tuple[str, str]]:
        others = record["top"] if record.get("unsure") else record["top"][1:]
        rest = ", ".join(f"{choice['label']} {percent(choice['probability'])}" for choice in others)
        chance = percent(record["probability"]).rjust(len("probability"))
        return [("label", record["label"]), ("probability", chance), ("then" if rest else "", rest)]


def likeliest(labels: np.ndarray) -> np.ndarray:
    """Class numbers, also from soft labels."""
    return labels if labels.ndim == 1 else labels.argmax(axis=1)
