"""What a detector's output means."""

from dataclasses import replace
from typing import Any

import numpy as np

from tipe.errors import ShapeError
from tipe.evaluation import Evaluation
from tipe.graph import Graph, detection_maps
from tipe.graph.preparation import Preparation
from tipe.network import Network
from tipe.tasks.detect.loss import IGNORED, PADDING
from tipe.tasks.detect.metrics import NO_CLASS, threshold_of
from tipe.tasks.predictor import Predictor


class DetectPredictor(Predictor):
    """A network that gives a row for each box: left, top, right, bottom, score and class."""

    def count_classes(self) -> int:
        """Return the number of classes, which is the channels of the map of scores that the boxes are decoded from.

        A network that does not end in tipe's own box decoder is refused.
        """
        class_map = class_map_of(self.graph)
        if not class_map:
            raise ShapeError(f"to detect, a model must end in tipe's finished boxes, but this one gives {self.shape}")
        return self.network.shapes[class_map][0]

    @staticmethod
    def preparation_of(network: Network) -> Preparation | None:
        """Return how an image becomes the network's input, with padding in place of a crop that would lose objects."""
        preparation = network.preparation
        if preparation and (preparation.resize == "crop" or preparation.crop < 1):
            return replace(preparation, resize="pad", crop=1)
        return preparation

    @property
    def convention(self) -> str:
        """A phrase on what the output holds, which exports carry for those who deploy them."""
        return (
            "a row for each box, best first: left, top, right and bottom in the input's pixels, the score, and "
            f"the class. Those with a score of {threshold_of(self.graph)} or more count; rows of zeros fill the rest"
        )

    def decode(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the flat `outputs` as (samples, boxes, 6), and the model's score threshold, repeated for each sample.

        A box counts as a detection if its score reaches the threshold. Other tasks return a confidence in its place.
        """
        return outputs.reshape(-1, *self.shape), np.full(len(outputs), threshold_of(self.graph))

    def evaluation(self, labels: np.ndarray, predictions: np.ndarray, **fields: Any) -> Evaluation:
        """Return the evaluation on windows, whose `labels` are targets: four corners and a class for each box.

        A box that marks a region to ignore has IGNORED in place of its class. It is repeated for every class as a
        "difficult" box, which in Pascal VOC's scoring makes a prediction on it neither right nor wrong.

        A window is one input of the network: a whole image, or a tile. The evaluation's boxes have a sixth column,
        which is 0 for an ordinary object and 1 for a difficult one. `fields` are the remaining ones of an `Evaluation`.
        """
        targets = labels.reshape(len(labels), -1, 5)
        classes = targets[..., 4:]
        objects = np.where(classes >= 0, targets, [0, 0, 0, 0, NO_CLASS])  # a negative class is padding, or ignored
        boxes = [np.concatenate([objects, np.zeros_like(classes)], axis=2)]
        # The box rows that are ignored in at least one window. In the other windows they become padding below.
        ignored = targets[:, (targets[..., 4] == IGNORED).any(axis=0)]
        for number in range(self.count):
            as_class = np.where(ignored[..., 4:] == IGNORED, number, PADDING)
            boxes.append(np.concatenate([ignored[..., :4], as_class, np.ones_like(as_class)], axis=2))
        return self.metrics(accuracy=np.nan, labels=np.concatenate(boxes, axis=1), predictions=predictions, **fields)


def class_map_of(graph: Graph) -> str | None:
    """Return the tensor with a detector's score for each class and cell, or None if the graph is no detector."""
    maps = detection_maps(graph.nodes, graph.outputs[0])  # the scores, and then the boxes' sides
    return maps[0] if maps else None
