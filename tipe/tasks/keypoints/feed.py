"""Images with keypoints as a network takes them: crops to train on, and whole images to be measured on."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tipe.augment import Augment
from tipe.data.dataset import Dataset, Origin
from tipe.data.labels.points.dataset import PosedImage, PosedImages, as_posed
from tipe.data.labels.views import views_of, window
from tipe.engine.plan import Job
from tipe.errors import ArgumentError, ShapeError
from tipe.evaluation import Evaluation
from tipe.graph.preparation import Preparation
from tipe.ops.loss import Loss
from tipe.tasks.feed import Feed, ImageFeed, Measures
from tipe.tasks.keypoints.crops import PointCropFeed
from tipe.tasks.keypoints.head import heat_of, stride_of
from tipe.tasks.keypoints.loss import HeatMapLoss, as_targets
from tipe.tasks.keypoints.metrics import KeypointEvaluation, radius_for, threshold_of
from tipe.tasks.predictor import Predictor

MOST_VALIDATED = 64  # images, after each epoch
MOST_EXPORTED = 128  # images, to calibrate an export on, and to test it on


class PointFeed(Feed):
    """A feed whose samples are whole images.

    Attributes:
        points: The data's points in the network's order, as (images, points, 2).
    """

    data: PosedImages

    def __init__(self, predictor: Predictor, data: Dataset, loss: Loss) -> None:
        """Check the data and the loss against a keypoint model, and match the points' names with its own."""
        if not isinstance(loss, HeatMapLoss):
            raise ArgumentError(f"keypoints are learned with the loss `heat-maps`, not with {type(loss).__name__}")
        self.heat = heat_of(predictor.graph)
        _, heat_height, _ = predictor.network.shapes[self.heat]
        super().__init__(predictor, as_posed(data), replace(loss, stride=stride_of(predictor.graph, heat_height)))
        self.preparation = predictor.image_preparation()
        channels = self.preparation.channels
        if data.shape[0] != channels:
            raise ShapeError(f"the model takes images of {channels} channel(s), but the data's have {data.shape[0]}")
        self.points = predictor.matched_labels(data)

    def measure(self, rows: range) -> Measures:
        """Return the predicted points, the loss and the threshold of the images at `rows`, and zeros for the others."""
        predictions = np.zeros((len(self), *self.predictor.shape), np.float32)
        losses = np.zeros(len(self), np.float32)
        thresholds = np.zeros(len(self))
        for row in rows:
            predictions[row], losses[row] = self.measure_image(row)
            thresholds[row] = threshold_of(self.predictor.graph)
        return {"predictions": predictions, "losses": losses, "confidence": thresholds}

    def measure_image(self, row: int) -> tuple[np.ndarray, float]:
        """Return one image's predicted points, in its own pixels, and its loss."""
        network = self.predictor.network
        item = self.data.items[row]
        (view,) = views_of(self.preparation, item.size)
        images = [window(item.pixels, view, self.preparation)[None]]
        names = (network.graph.outputs[0], self.heat)
        (points,), heat = network.outputs(names, 1, lambda rows: network.batch(images, rows))
        points[:, :2] = view.restored(points[:, :2], item.size)

        target = as_targets(view.placed(self.points[[row]], item.size), self.preparation.shape)
        loss_job = Job((), self.loss, inputs=(self.heat,))  # which starts from the heat maps
        sweep = network.engine.sweep(loss_job, range(1), lambda rows: [heat[rows], target[rows]])
        return points, sum(float(plan.losses[0]) for _, plan in sweep)

    def evaluation(self, measures: Measures) -> Evaluation:
        """Return the evaluation from what `measure` gave for all the images."""
        fields: dict[str, Any] = self.evaluation_fields | measures
        radius = radius_for([item.size for item in self.data.items])
        loss = float(measures["losses"].mean())
        return KeypointEvaluation(accuracy=np.nan, loss=loss, labels=self.points, radius=radius, **fields)

    def for_training(self, seed: int, augment: Augment | None) -> Feed:
        """Return a feed of random crops of these images, at places that `seed` decides, which applies the `augment`."""
        return PointCropFeed(self.predictor, self.data, self.loss, seed, augment)

    def for_validation(self) -> Feed:
        """Return a feed that is quick to measure every epoch: evenly spaced images."""
        return PointFeed(self.predictor, self.data.evenly_spaced(MOST_VALIDATED), self.loss)

    def for_export(self) -> ImageFeed:
        """Return a feed of evenly spaced images at the network's input size, to calibrate and test an export on."""
        sample = self.data.evenly_spaced(MOST_EXPORTED)
        inputs = as_inputs(sample.items, self.predictor.matched_labels(sample), self.preparation)
        return ImageFeed(self.predictor, inputs, self.loss)


def as_inputs(items: Sequence[PosedImage], points: np.ndarray, preparation: Preparation) -> Dataset:
    """Return some images as a network's inputs, with their `points` as the loss's targets."""
    views = [views_of(preparation, item.size)[0] for item in items]
    images = np.array([window(item.pixels, view, preparation) for item, view in zip(items, views, strict=True)])
    placed = np.array([view.placed(one, item.size) for view, one, item in zip(views, points, items, strict=True)])
    return Dataset(images, as_targets(placed, preparation.shape), origin=Origin(preparation=preparation))
