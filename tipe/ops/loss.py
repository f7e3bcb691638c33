"""Losses. They end a plan as ops do, but belong to a run rather than to a graph."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from tipe.dataset import as_float32, class_numbers
from tipe.errors import ArgumentError, DataError, ShapeError, real
from tipe.graph import Shape
from tipe.ops.tape import Tape
from tipe.support.records import conform


class Loss:
    """What `Trainer` and `Model.evaluate` take as a `loss`."""

    _under: ClassVar[tuple[str, ...]] = ()  # trailing ops that the loss includes, and so looks beneath

    def _target_size(self, outputs: int) -> int:
        return outputs

    def _check(self, labels: Any, shape: Shape) -> np.ndarray:
        """`labels` as class numbers (int64) or as targets (float32), for outputs of `shape`."""
        labels, size = np.asarray(labels), math.prod(shape)
        if labels.ndim == 1 and size > 1:
            return class_numbers(labels, size)
        if math.prod(labels.shape[1:]) != size or labels.dtype.kind not in "biuf":
            raise ShapeError(f"expected a class number or {shape} numbers for each sample, found {labels.shape[1:]}")
        targets = as_float32(labels).reshape(len(labels), size)
        if not np.isfinite(targets).all():
            raise DataError(f"the target of sample {np.argwhere(~np.isfinite(targets))[0, 0]} is NaN or infinite")
        return targets

    def _targets(self, labels: np.ndarray, size: int) -> np.ndarray:
        return labels if labels.ndim == 2 else (labels[:, None] == np.arange(size)).astype(np.float32)

    def _mass(self, labels: np.ndarray) -> float:
        """What the sum of the samples' losses is divided by."""
        return len(labels)

    def _hits(self, outputs: np.ndarray, labels: np.ndarray) -> float:
        """How many samples are classified rightly; NaN where that has no meaning."""
        return float(np.count_nonzero(outputs.argmax(axis=1) == labels)) if labels.ndim == 1 else math.nan

    def _record(self, tape: Tape, **common: Any) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class CrossEntropy(Loss):
    """Softmax cross-entropy against class numbers. Smoothing and weights are defined as in PyTorch."""

    _under: ClassVar = ("Softmax", "LogSoftmax")

    label_smoothing: float = 0.0
    class_weights: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        conform(self)
        real("label_smoothing", self.label_smoothing, 0, 1)
        for weight in self.class_weights or ():
            real("a class weight", weight)

    def _target_size(self, outputs: int) -> int:
        return 1

    def _check(self, labels: Any, shape: Shape) -> np.ndarray:
        size = math.prod(shape)
        if size not in shape or size < 2:
            raise ShapeError(
                f"cross-entropy needs one output for each of at least two classes, but the model gives {shape}; "
                "end it with Flatten and Dense, or choose another loss"
            )
        if self.class_weights is not None and len(self.class_weights) != size:
            raise ArgumentError(f"expected {size} class weights, found {len(self.class_weights)}")
        return class_numbers(labels, size)

    def _targets(self, labels: np.ndarray, size: int) -> np.ndarray:
        return labels.astype(np.float32)

    def _mass(self, labels: np.ndarray) -> float:
        if self.class_weights is None:
            return len(labels)
        return float(np.take(self.class_weights, labels).sum()) or len(labels)

    def _record(self, tape: Tape, **common: Any) -> None:
        weights = None if self.class_weights is None else np.array(self.class_weights, np.float32)
        tape.call("CrossEntropy", weights=weights, smoothing=self.label_smoothing, **common)


@dataclass(frozen=True)
class MeanSquaredError(Loss):
    """The mean squared difference from targets shaped like the output. Class numbers stand for one-hot targets."""

    def _record(self, tape: Tape, **common: Any) -> None:
        tape.call("ElementLoss", binary=False, **common)


@dataclass(frozen=True)
class BinaryCrossEntropy(Loss):
    """Cross-entropy of each output's sigmoid against a target in [0, 1]. Accuracy counts outputs, not samples."""

    _under: ClassVar = ("Sigmoid",)

    def _check(self, labels: Any, shape: Shape) -> np.ndarray:
        targets = super()._check(labels, shape)
        if targets.ndim == 2 and not 0 <= targets.min() <= targets.max() <= 1:
            raise DataError(f"binary targets must lie in [0, 1], but run from {targets.min():g} to {targets.max():g}")
        return targets

    def _hits(self, outputs: np.ndarray, labels: np.ndarray) -> float:
        if labels.ndim == 1:
            return super()._hits(outputs, labels)
        return np.count_nonzero((outputs > 0) == (labels > 0.5)) / labels.shape[1]

    def _record(self, tape: Tape, **common: Any) -> None:
        tape.call("ElementLoss", binary=True, **common)
