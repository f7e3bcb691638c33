"""Losses. They end a plan as ops do, but belong to a run rather than to a graph."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from tipe.data.arrays import as_array, as_float32, class_numbers
from tipe.errors import ArgumentError, DataError, ShapeError, one_of, real
from tipe.graph import Graph, Shape
from tipe.graph.ends import ending_of
from tipe.ops.tape import Tape, Value
from tipe.support.records import conform

UNKNOWN = -1  # a binary target that is left out
SUM_TOLERANCE = 1e-2  # of soft labels, which may have been saved to a few digits


Targets = dict[str, np.ndarray]  # by name, with a flat row for each sample
LOSSES: dict[str, type["Loss"]] = {}  # by what --loss calls them


class Loss:
    """What `Trainer` and `Model.evaluate` take as a `loss`.

    It reads tensors of the network and targets, each by a name. By default those are the first output, as "output",
    and one "target" of its shape.
    """

    under: ClassVar[tuple[str, ...]] = ()  # trailing ops that the loss includes, and so looks beneath

    def __init_subclass__(cls, flag: str | None = None) -> None:
        if flag:
            LOSSES[flag] = cls

    def outputs(self, graph: Graph, shapes: dict[str, Shape]) -> dict[str, str]:
        """The graph's tensors that it is taken on."""
        ending = ending_of(graph, shapes)
        return {"output": ending.logits if ending.op in self.under else graph.raw_outputs[0]}

    def target_shapes(self, shape: Shape) -> dict[str, Shape]:
        """Of one sample, for a network whose first output has that `shape`."""
        return {"target": shape}

    def checked(self, labels: Any, shape: Shape) -> np.ndarray:
        """`labels` as class numbers (int64) or as rows of targets (float32), for outputs of `shape`."""
        labels, size = as_array(labels, "labels"), math.prod(shape)
        if labels.ndim == 1 and size > 1:
            return class_numbers(labels, size)
        if math.prod(labels.shape[1:]) != size:
            raise ShapeError(f"expected a class number or {shape} numbers for each sample, found {labels.shape[1:]}")
        targets = as_float32(labels).reshape(len(labels), size)
        if not np.isfinite(targets).all():
            raise DataError(f"the target of sample {np.argwhere(~np.isfinite(targets))[0, 0]} is NaN or infinite")
        return targets

    def targets(self, labels: np.ndarray, size: int) -> Targets:
        """From `checked` labels, for a first output of `size` elements."""
        return {"target": dense_targets(labels, size)}

    def mass(self, labels: np.ndarray) -> float:
        """What the sum of the samples' losses is divided by."""
        return len(labels)

    def for_labels(self, labels: np.ndarray, size: int) -> "Loss":
        """With the settings that depend on the training labels worked out."""
        return self

    def unweighted(self) -> tuple["Loss", np.ndarray | None]:
        """The loss to validate with, and any weights of the classes, which count in the score instead."""
        return self, None

    def formula(self, shapes: dict[str, Shape]) -> Graph | None:
        """A graph of the outputs and targets, by their names. The loss is then the mean of what that gives."""
        return None

    def record(self, tape: Tape, values: Mapping[str, Value], **common: Any) -> None:
        """Put the kernel on the tape. It writes each sample's loss and the outputs' gradients."""
        tape.call("ElementLoss", term="Itself", **operands(tape, values, "output"), **common)


def operands(tape: Tape, values: Mapping[str, Value], target: str = "target") -> dict[str, Any]:
    """The arguments that the kernels of one output and one target share."""
    x = values["output"]
    return {"x": x.data, "targets": values[target].data, "dx": tape.gradient(x), "size": x.size}


def dense_targets(labels: np.ndarray, size: int) -> np.ndarray:
    """What the kernels take: class numbers become one-hot rows."""
    return labels if labels.ndim == 2 else (labels[:, None] == np.arange(size)).astype(np.float32)


def are_distributions(labels: np.ndarray) -> np.ndarray:
    """Which rows are probabilities that sum to 1."""
    return (labels.min(axis=1) >= 0) & (np.abs(labels.sum(axis=1) - 1) < SUM_TOLERANCE)


@dataclass(frozen=True)
class CrossEntropy(Loss, flag="cross-entropy"):
    """Softmax cross-entropy against class numbers, or against soft labels: a probability for each class.

    By default, smoothing and weights are as in PyTorch, where a weight also multiplies the smoothing that
    every sample gives its class; a large one then draws all samples to it. With `weigh="samples"` it multiplies
    the loss of the class's own samples, and nothing else. "balanced" weights, which `fit` works out, do that.
    """

    under: ClassVar = ("Softmax", "LogSoftmax")

    label_smoothing: float = 0.0
    class_weights: tuple[float, ...] | str | None = None
    weigh: str = "classes"

    def __post_init__(self) -> None:
        conform(self)
        real("label_smoothing", self.label_smoothing, 0, 1)
        one_of("weigh", self.weigh, ["classes", "samples"])
        if isinstance(self.class_weights, str):
            one_of("class_weights", self.class_weights, ["balanced"])
        else:
            for weight in self.class_weights or ():
                real("a class weight", weight)

    @property
    def _weights(self) -> np.ndarray | None:
        if isinstance(self.class_weights, str):
            raise ArgumentError("balanced weights come from a data set's labels: use `fit`, or give the numbers")
        return None if self.class_weights is None else np.array(self.class_weights)

    def checked(self, labels: Any, shape: Shape) -> np.ndarray:
        labels, size = as_array(labels, "labels"), math.prod(shape)
        if size not in shape or size < 2:
            raise ShapeError(
                f"cross-entropy needs one output for each of at least two classes, but the model gives {shape}; "
                "end it with Flatten and Dense, or choose another loss"
            )
        if isinstance(self.class_weights, tuple) and len(self.class_weights) != size:
            raise ArgumentError(f"expected {size} class weights, found {len(self.class_weights)}")
        if labels.shape[1:] != (size,):
            return class_numbers(labels, size)
        if not (valid := are_distributions(labels)).all():
            raise DataError(
                f"the label of sample {valid.argmin()} is neither a class number nor probabilities that sum to 1; "
                "for several labels at once, the task is multilabel"
            )
        return as_float32(labels)

    def mass(self, labels: np.ndarray) -> float:
        weights = self._weights
        if weights is None or (labels.ndim == 2 and self.weigh == "classes"):
            return len(labels)
        return float((weights[labels] if labels.ndim == 1 else labels @ weights).sum()) or len(labels)

    def for_labels(self, labels: np.ndarray, size: int) -> Loss:
        if self.class_weights != "balanced":
            return self
        counts = np.bincount(labels, minlength=size) if labels.ndim == 1 else labels.sum(axis=0)
        weights = len(labels) / np.count_nonzero(counts) / counts.clip(1)
        return replace(self, class_weights=tuple(weights), weigh="samples")

    def unweighted(self) -> tuple[Loss, np.ndarray | None]:
        return CrossEntropy(self.label_smoothing), self._weights

    def record(self, tape: Tape, values: Mapping[str, Value], **common: Any) -> None:
        weights = None if self._weights is None else as_float32(self._weights)
        settings = {"weights": weights, "smoothing": self.label_smoothing, "by_sample": self.weigh == "samples"}
        tape.call("CrossEntropy", **settings, **operands(tape, values), **common)


@dataclass(frozen=True)
class MeanSquaredError(Loss, flag="mse"):
    """The mean squared difference from targets shaped like the output. Class numbers stand for one-hot targets.

    Each difference is first divided by its output's `scale`, if there are scales.
    """

    scale: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        conform(self)
        for scale in self.scale or ():
            real("each scale", scale, 1e-30)

    def checked(self, labels: Any, shape: Shape) -> np.ndarray:
        if self.scale is not None and len(self.scale) not in (1, math.prod(shape)):
            raise ArgumentError(f"expected one scale or {math.prod(shape)}, found {len(self.scale)}")
        return super().checked(labels, shape)

    def record(self, tape: Tape, values: Mapping[str, Value], **common: Any) -> None:
        size = values["output"].size
        weights = None if self.scale is None else as_float32(np.broadcast_to(1 / np.array(self.scale), size))
        tape.call("ElementLoss", term="SquaredError", weights=weights, **operands(tape, values), **common)


@dataclass(frozen=True)
class BinaryCrossEntropy(Loss, flag="bce"):
    """Cross-entropy of each output's sigmoid against a target in [0, 1]. Among zeros, a target of -1 is left out."""

    under: ClassVar = ("Sigmoid",)

    def checked(self, labels: Any, shape: Shape) -> np.ndarray:
        targets = super().checked(labels, shape)
        known = targets[targets != UNKNOWN] if len(targets) < 8 or (targets == 0).any() else targets
        if targets.ndim == 2 and not 0 <= known.min(initial=0) <= known.max(initial=0) <= 1:
            raise DataError(f"binary targets must lie in [0, 1], but run from {targets.min():g} to {targets.max():g}")
        return targets

    def record(self, tape: Tape, values: Mapping[str, Value], **common: Any) -> None:
        tape.call("ElementLoss", term="BinaryCrossEntropy", **operands(tape, values), **common)
