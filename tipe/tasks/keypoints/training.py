"""The parts of `keypoints` that training uses: its head, its objective, its teacher's points and its threshold."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tipe.augment import Augment, Warp
from tipe.data.dataset import Dataset, Origin
from tipe.data.labels.points.dataset import PosedImage, PosedImages, as_posed
from tipe.evaluation import Evaluation
from tipe.graph import Graph, Node
from tipe.graph.card import Calibration
from tipe.graph.preparation import Preparation
from tipe.network import Network
from tipe.network.pooling import early_tensors
from tipe.ops.loss import Loss, Targets
from tipe.support.text import listed
from tipe.tasks.calibration import Calibrator, Goal
from tipe.tasks.decoder_head import DecoderHead
from tipe.tasks.feed import Feed, Measures
from tipe.tasks.keypoints import head
from tipe.tasks.keypoints.feed import PointFeed, as_inputs
from tipe.tasks.keypoints.loss import as_points, as_targets
from tipe.tasks.keypoints.metrics import KeypointEvaluation, threshold_of
from tipe.tasks.keypoints.predictor import points_in
from tipe.tasks.keypoints.symmetry import partners_of, unpaired_sides, warped_points
from tipe.tasks.objective import Objective, TargetMover
from tipe.tasks.predictor import Predictor
from tipe.tasks.pyramid import BACKBONE
from tipe.tasks.teaching import Lesson, PseudoLabels

SAMPLE_IMAGES = 16  # from which a model gets its normalisation


class KeypointHead(DecoderHead):
    """Layers that give a heat map for each point, and then read the point from it."""

    default_backbone = BACKBONE

    def __init__(self, stride: int = head.STRIDE) -> None:
        """Set the side of a new head's cells, in pixels of the input."""
        self.stride = stride

    def with_stride(self, stride: int | None) -> "KeypointHead":
        """Return the head whose new layers give a cell for every `stride` pixels."""
        return KeypointHead(stride or head.STRIDE)

    def new_head(self, graph: Graph, count: int, seed: int) -> Graph:
        """Return a copy of a classifier or a keypoint model that gives `count` points, with weights from `seed`."""
        graph = head.keypoint_model_over(graph, count, seed, self.stride)
        graph.task = "keypoints"
        return graph

    def class_layers(self, graph: Graph) -> list[Node]:
        """Return the layer with each point's weights, which a new head can inherit; none for another task's model."""
        layer = head.heat_layer(graph)
        return [layer] if layer and graph.task == "keypoints" else []

    def fits(self, network: Network, count: int, classes: Sequence[str] | None) -> bool:
        """Return whether a trained network's head can be kept: it must give just the points named in `classes`."""
        return head.gives_points(network) and set(classes or ()) == set(network.graph.classes or ())

    def resized(self, network: Network, old: Preparation, new: Preparation) -> Graph:
        """Return a copy of a keypoint model's graph that takes images by a `new` preparation, of another size."""
        return head.resized(network, old, new)

    def frozen_by_default(self, old: Network, new: Network) -> list[str]:
        """Return the parameters before stride 8, which take longest to train; or none if `old` gives points already."""
        return [] if head.gives_points(old) else early_tensors(new.graph, new.shapes)

    def sample_inputs(self, train: Dataset, preparation: Preparation | None) -> Dataset:
        """Return some training images as the network will see them."""
        assert preparation
        sample = as_posed(train).evenly_spaced(SAMPLE_IMAGES)
        return as_inputs(sample.items, sample.labels, preparation)

    def preparation_after(self, predictor: Predictor, data: Dataset) -> Preparation:
        """Return the model's own preparation, with the data's range of pixel values if it has over 8 bits."""
        return replace(predictor.image_preparation(), scale=as_posed(data).scale)


class KeypointObjective(Objective):
    """The loss `heat-maps`, on random crops."""

    losses = ("heat-maps",)

    def feed(self, predictor: Predictor, data: Dataset, loss: Loss) -> Feed:
        """Return the images and their points in the form that the network trains on and is measured on."""
        return PointFeed(predictor, data, loss)

    def target_mover(self, predictor: Predictor, augment: Augment) -> TargetMover:
        """Return a function that moves a batch's points as an augmentation has moved their images."""
        shape = predictor.network.input_shape
        partners = partners_of(predictor.names)

        def move(targets: Targets, warp: Warp) -> Targets:
            points = warped_points(as_points(targets["target"]), warp, shape, partners)
            return {"target": as_targets(points, shape)}

        return move

    def augmentation_warnings(self, predictor: Predictor, augment: Augment) -> list[str]:
        """Return a warning if flips would move a point to the other side, which has no name."""
        unpaired = unpaired_sides(predictor.names)
        if augment.flip and unpaired:
            return [f"a flip puts {listed(unpaired)} on the other side, and no point is named for that; see --no-flip"]
        return []


class PredictedPoints(PseudoLabels):
    """The teacher's points are the labels. Those under its threshold are hidden."""

    def least_zoom(self, teacher: Predictor) -> float:
        """Return 0, since the teacher resizes each whole image to its input."""
        return 0

    def extended(self, lesson: Lesson, images: Sequence[Any], files: Sequence[str] | None, origin: Origin) -> Dataset:
        """Return the training split, followed by the unlabelled `images` with the points that the teacher predicts."""
        items = list(as_posed(lesson.train).items)
        for image in images:
            rows = points_in(lesson.teacher, image.pixels, image.size)[lesson.places].astype(np.float64)
            points = np.where(rows[:, 2:] >= threshold_of(lesson.teacher.graph), rows[:, :2].round(1), np.nan)
            items.append(PosedImage(image.pixels, points, image.size))
        return PosedImages.of(items, lesson.train.classes, files, origin)


class VisibilityCalibrator(Calibrator):
    """Fits the one score from which a point counts as visible."""

    def fit(self, held_out: Evaluation, goal: Goal) -> Calibration:
        """Return a calibration with the threshold that best tells visible points from hidden ones."""
        assert isinstance(held_out, KeypointEvaluation)
        return Calibration(thresholds=(held_out.best_threshold(),))

    def remeasured(self, evaluation: Evaluation, calibration: Calibration) -> Measures:
        """Return the threshold for each image, which an evaluation holds as its "confidence"."""
        return {"confidence": np.full(len(evaluation.labels), calibration.thresholds)}
