"""`Predictor`: a network, together with what its first output means."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from tipe.data.arrays import match_classes
from tipe.data.dataset import Dataset
from tipe.errors import DataError, ShapeError
from tipe.evaluation import Evaluation
from tipe.graph.preparation import Preparation
from tipe.network import Network
from tipe.ops.loss import Targets


class Predictor:
    """A network whose output is a row of numbers for each image. A task with other outputs has a subclass.

    Methods take `outputs` with one flat row for each sample.

    Attributes:
        task: The name of the task.
        metrics: The class of its evaluations.
        has_classes: Whether the outputs stand for classes, and not for measurements.
        shape: The shape of one sample's output.
        size: The number of values in that.
        count: The number of classes or targets.
    """

    def __init__(self, network: Network, task: str, metrics: type[Evaluation], has_classes: bool) -> None:
        """Pair a network with what its first output means, or refuse a network that does not suit the task.

        Args:
            network: The network.
            task: The task's name.
            metrics: The task's subclass of `Evaluation`.
            has_classes: Whether the outputs stand for classes, and not for measurements.
        """
        self.network = network
        self.graph = network.graph
        self.ending = network.ending  # its last softmax or sigmoid, if it has one
        self.task = task
        self.metrics = metrics
        self.has_classes = has_classes
        self.shape = network.output_shape
        self.size = network.output_size
        self.count = self.count_classes()

    def count_classes(self) -> int:
        """Return the number of classes or targets, or refuse a network whose output does not suit the task.

        By default there is one for each value of the output, and any network suits.
        """
        return self.size

    @staticmethod
    def preparation_of(network: Network) -> Preparation | None:
        """Return how an image becomes the input of a network that has this task, if it takes images."""
        return network.preparation

    def image_preparation(self, digit: bool | None = None) -> Preparation:
        """Return how an image becomes the network's input, or refuse a network that does not take one image.

        `digit`, if given, overrides whether images are made light on black and centred, as MNIST's digits are.
        """
        preparation = self.preparation_of(self.network)
        if len(self.graph.inputs) > 1 or not preparation:
            raise ShapeError(f"the model does not take images: its input has the shape {self.network.input_shape}")
        return preparation if digit is None else replace(preparation, digit=digit)

    @property
    def names(self) -> tuple[str, ...]:
        """The name of each class or target; or its number, if the network knows no names."""
        return self.graph.classes or tuple(map(str, range(self.count)))

    @property
    def convention(self) -> str:
        """A phrase on what the output holds, which exports carry for those who deploy them."""
        return "a value for each target, in the units of the training data"

    def matched_labels(self, data: Dataset) -> np.ndarray:
        """Return the data's labels in the order of the network's `self.size` outputs, matching the classes by name.

        Class numbers are renumbered, and columns of labels are reordered. A class that the data lacks gets a column of
        zeros. A network without class names is taken to have the names "0", "1", ...; if the data's classes do not
        match those, the labels stay as they are.
        """
        labels = data.labels
        is_binary = labels.ndim == 1 and self.size == 1  # two classes, as the targets 0 and 1
        if not data.classes or is_binary:
            return labels
        known = self.graph.classes
        # For each of the data's classes, the number of its output; or None if they do not match.
        places = match_classes(data.classes, known or tuple(map(str, range(self.size))))
        if places is None and known:
            unknown = [name for name in data.classes if name not in known]
            raise DataError(f"the model does not know the classes {unknown!r:.300}; it has {known!r:.300}")
        if places is None:
            return labels
        if labels.ndim == 1:
            return places[labels]
        if len(places) < self.size and not self.has_classes:  # a missing measurement cannot be taken as 0
            raise DataError(f"the model gives {known!r:.300}, but the data has only {data.classes!r:.300}")
        columns = np.zeros((len(labels), self.size), np.float32)
        columns[:, places] = labels
        return columns

    def count_correct(self, outputs: np.ndarray, targets: Targets) -> float:
        """Return how many samples of a training batch are right, or NaN if the task has no accuracy."""
        return math.nan

    def decode(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each sample's prediction and its confidence, as `evaluation` takes them.

        `outputs` has a flat row for each sample. By default that row is the prediction, and the confidence is NaN.
        """
        return outputs, np.full(len(outputs), np.nan, np.float32)

    def evaluation(self, labels: np.ndarray, predictions: np.ndarray, **fields: Any) -> Evaluation:
        """Return the evaluation of the `predictions`. `fields` are more arguments of `Evaluation`, such as `loss`."""
        # `metrics` is the task's subclass of `Evaluation`. This default suits regression, which has no accuracy.
        return self.metrics(accuracy=math.nan, labels=labels, predictions=predictions, **fields)

    def outputs_to_explain(self, outputs: np.ndarray) -> np.ndarray:
        """Return the number of the output that each sample's Grad-CAM map is about: the top class, or the first."""
        return outputs.argmax(axis=1) if self.has_classes else np.zeros(len(outputs), np.int64)
