"""A data set as one network takes it."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tipe.data.dataset import Dataset
from tipe.engine.plan import Job
from tipe.evaluation import Evaluation
from tipe.network import Images
from tipe.ops.loss import Loss, Targets

if TYPE_CHECKING:
    from tipe.tasks.base import Task


class Batch(NamedTuple):
    """One rank's part of a batch. `mass` is the whole batch's, and `given` is as in a feed."""

    inputs: list[np.ndarray]
    targets: Targets
    mass: float
    given: tuple[str, ...] | None = None

    @classmethod
    def of(cls, inputs: list[np.ndarray], labels: np.ndarray, part: slice, loss: Loss, size: int) -> "Batch":
        """From the inputs of a `part`, and the labels of the whole batch."""
        return cls(inputs, loss.targets(labels[part], size), loss.mass(labels))


class Feed:
    """Gives batches to learn from, and measures a network on the data."""

    batch_size = 64  # by default
    given: tuple[str, ...] | None = None  # the tensors that a batch's inputs are, if not the graph's input

    def __init__(self, task: "Task", data: Dataset, loss: Loss) -> None:
        self.task, self.data, self.loss = task, data, loss

    def __len__(self) -> int:
        return len(self.data)

    @property
    def about(self) -> dict[str, Any]:
        """The fields of an evaluation that do not depend on the outputs."""
        return {
            "classes": self.task.names,
            "files": self.data.files,
            "groups": self.data.groups,
            "task": self.task.name,
        }

    def batch(self, rows: np.ndarray, part: slice, epoch: int) -> Batch:
        raise NotImplementedError

    def measure(self, rows: range) -> dict[str, np.ndarray]:
        """An evaluation's arrays, filled in for `rows` and zero elsewhere."""
        raise NotImplementedError

    def conclude(self, arrays: dict[str, np.ndarray]) -> Evaluation:
        """The evaluation, once all the rows are measured."""
        raise NotImplementedError

    def for_training(self, seed: int) -> "Feed":
        return self

    def for_validation(self) -> "Feed":
        return self

    def for_export(self) -> "ImageFeed":
        """Samples that one call of an exported network takes."""
        raise NotImplementedError


class ImageFeed(Feed):
    """`images` that are the same in every epoch, and `labels` in the order of the outputs, as the loss takes them."""

    def __init__(self, task: "Task", data: Dataset, loss: Loss) -> None:
        self.images = Images(task.network, data)
        self.labels = loss.checked(task.matched_labels(data), task.shape)
        super().__init__(task, data, loss.for_labels(self.labels, task.size))

    def inputs(self, rows: Any, epoch: int = 0) -> list[np.ndarray]:
        return [self.images[rows]]

    def batch(self, rows: np.ndarray, part: slice, epoch: int) -> Batch:
        batch = Batch.of(self.inputs(rows[part], epoch), self.labels[rows], part, self.loss, self.task.size)
        return batch._replace(given=self.given) if self.given else batch

    def measure(self, rows: range) -> dict[str, np.ndarray]:
        """A quantised network's outputs come from the integer kernels, and only the loss from the engine."""
        task, network = self.task, self.task.network
        is_integer = task.graph.is_quantized and not self.given
        given = tuple(self.loss.outputs(task.graph, network.shapes).values()) if is_integer else self.given
        job = Job(task.graph.outputs[:1], self.loss, inputs=given)
        blank = task.judge(np.zeros((0, task.size), np.float32))
        predictions, confidence = (np.zeros((len(self), *array.shape[1:]), array.dtype) for array in blank)
        losses = np.zeros(len(self), np.float32)

        def read(chunk: slice) -> list[np.ndarray]:
            inputs = self.inputs(chunk)
            if is_integer and given:
                inputs = network.outputs(given, len(inputs[0]), lambda rows, x=inputs[0]: [x[rows]])  # type: ignore[misc]
            return [*inputs, *self.loss.targets(self.labels[chunk], task.size).values()]

        for chunk, plan in network.engine.sweep(job, rows, read):
            predictions[chunk], confidence[chunk] = task.judge(plan.outputs[0].reshape(-1, task.size))
            losses[chunk] = plan.losses
        return {"predictions": predictions, "confidence": confidence, "losses": losses}

    def activations(self, name: str) -> np.ndarray:
        """One of the network's tensors, for every sample."""
        sweep = self.task.network.engine.sweep(Job((name,), inputs=self.given), range(len(self)), self.inputs)
        return np.concatenate([plan.outputs[0].copy() for _, plan in sweep])

    def conclude(self, arrays: dict[str, np.ndarray]) -> Evaluation:
        task, data = self.task, self.data
        own = data.classes if data.classes and len(data.classes) == task.size else None
        mean = float(arrays["losses"].sum(dtype=np.float64)) / self.loss.mass(self.labels)
        about: dict[str, Any] = self.about | {"classes": task.graph.classes or own or task.names}
        return task.conclude(self.labels, loss=mean, **about, **arrays)

    def for_export(self) -> "ImageFeed":
        return self

    def evaluation_of(self, outputs: np.ndarray) -> Evaluation:
        """For outputs that were computed elsewhere."""
        predictions, confidence = self.task.judge(outputs)
        arrays = {"predictions": predictions, "confidence": confidence, "losses": np.full(len(self), math.nan)}
        return self.conclude(arrays)
