"""What a keypoint model's output means."""

from dataclasses import replace
from typing import Any

import numpy as np

from tipe.data.dataset import Dataset
from tipe.data.labels.points.dataset import PosedImages
from tipe.data.labels.views import views_of, window
from tipe.errors import DataError, ShapeError
from tipe.evaluation import Evaluation
from tipe.graph.preparation import Preparation
from tipe.network import Network
from tipe.support.text import listed
from tipe.tasks.keypoints.head import gives_points
from tipe.tasks.keypoints.loss import as_points
from tipe.tasks.keypoints.metrics import ExportEvaluation, radius_for, threshold_of
from tipe.tasks.predictor import Predictor


class KeypointPredictor(Predictor):
    """A network that gives a row for each point: x, y and score."""

    def count_classes(self) -> int:
        """Return the number of points, or refuse a network that does not read them from heat maps."""
        if not gives_points(self.network):
            raise ShapeError(f"for keypoints, a model must end in tipe's finished points, but this gives {self.shape}")
        return self.shape[0]

    @staticmethod
    def preparation_of(network: Network) -> Preparation | None:
        """Return how an image becomes the network's input: whole, since a crop or a tile could lose points."""
        preparation = network.preparation
        if preparation and (preparation.resize not in ("pad", "stretch") or preparation.crop < 1):
            return replace(preparation, resize="pad", crop=1)
        return preparation

    @property
    def convention(self) -> str:
        """A phrase on what the output holds, which exports carry for those who deploy them."""
        return (
            "a row for each point: x and y in the input's pixels, and a score. A point with a score of "
            f"{threshold_of(self.graph)} or more is visible"
        )

    def matched_labels(self, data: Dataset) -> np.ndarray:
        """Return the data's points in the network's order, as (images, points, 2). Targets stay as they are."""
        if not isinstance(data, PosedImages):
            return data.labels
        names = data.classes or ()
        if set(names) != set(self.names):
            raise DataError(f"the data has the points {listed(names, 20)}, but the model has {listed(self.names, 20)}")
        return data.labels[:, [names.index(name) for name in self.names]]

    def decode(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the flat `outputs` as (samples, points, 3), and the model's threshold for each sample."""
        return outputs.reshape(-1, *self.shape), np.full(len(outputs), threshold_of(self.graph))

    def evaluation(self, labels: np.ndarray, predictions: np.ndarray, **fields: Any) -> Evaluation:
        """Return the evaluation on inputs of the network, whose `labels` are the loss's targets."""
        radius = radius_for([self.network.input_shape[1:]])
        return ExportEvaluation(np.nan, labels=as_points(labels), predictions=predictions, radius=radius, **fields)


def points_in(predictor: Predictor, image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return a row of x, y and score for each point in a CHW image, in the pixels of a width and height `size`."""
    network = predictor.network
    preparation = predictor.image_preparation()
    (view,) = views_of(preparation, size)
    images = [window(image, view, preparation)[None]]
    points = network.first_output(1, lambda rows: network.batch(images, rows)).reshape(predictor.shape)
    points[:, :2] = view.restored(points[:, :2], size)
    return points
