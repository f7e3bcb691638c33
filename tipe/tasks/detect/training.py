"""The parts of `detect` that training uses: its head, its objective, its teacher's boxes and its threshold."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tipe.augment import Augment
from tipe.data.arrays import match_classes
from tipe.data.dataset import Dataset, Origin
from tipe.data.labels.boxes.dataset import BoxedImage, BoxedImages, as_boxed
from tipe.errors import DataError
from tipe.evaluation import Evaluation
from tipe.graph import Graph, Node
from tipe.graph.card import Calibration
from tipe.graph.preparation import TILE, Preparation
from tipe.network import Network
from tipe.network.pooling import early_tensors
from tipe.ops.boxes import MOST_BOXES
from tipe.ops.loss import Loss
from tipe.tasks.calibration import Calibrator, Goal
from tipe.tasks.decoder_head import DecoderHead
from tipe.tasks.detect import finding, head, windows
from tipe.tasks.detect.feed import MOST_TARGETS, BoxFeed
from tipe.tasks.detect.metrics import DetectEvaluation, threshold_of
from tipe.tasks.detect.predictor import class_map_of
from tipe.tasks.feed import Feed, Measures
from tipe.tasks.objective import Objective, TargetMover
from tipe.tasks.predictor import Predictor
from tipe.tasks.pyramid import BACKBONE
from tipe.tasks.teaching import Lesson, PseudoLabels

DOUBTFUL_SCORE = 0.7  # of a teacher's threshold. A box between the two is neither an object nor background


class DetectHead(DecoderHead):
    """Layers that give each cell of a grid a score for each class and a box, and then pick the best boxes."""

    default_backbone = BACKBONE

    def __init__(self, stride: int = head.STRIDE) -> None:
        """Set the side of a new head's cells, in pixels of the input."""
        self.stride = stride

    def with_stride(self, stride: int | None) -> "DetectHead":
        """Return the head whose new layers give a cell for every `stride` pixels."""
        return DetectHead(stride or head.STRIDE)

    def new_head(self, graph: Graph, count: int, seed: int) -> Graph:
        """Return a copy of a classifier or a detector that detects `count` classes, with new weights from `seed`."""
        graph = head.detector_over(graph, count, seed, self.stride)
        graph.task = "detect"
        return graph

    def class_layers(self, graph: Graph) -> list[Node]:
        """Return the layer that scores each class, whose weights a new head can inherit; none if it is no detector."""
        class_map = class_map_of(graph)
        return [node for node in graph.nodes if node.outputs[0] == class_map]

    def fits(self, network: Network, count: int, classes: Sequence[str] | None) -> bool:
        """Return whether a trained network's head can be kept: it must be a detector that knows all the `classes`.

        `count` does not matter, since the detector may know more classes than the data has.
        """
        is_detector = class_map_of(network.graph) is not None
        return is_detector and match_classes(classes or (), network.graph.classes or ()) is not None

    def frozen_by_default(self, old: Network, new: Network) -> list[str]:
        """Return the names of the parameters of `new` that stay fixed if the user names none.

        `new` was built from `old`, the network that the run starts from. If `old` is a detector, nothing is frozen.
        Otherwise the layers before the feature maps shrink to 1/8 of the input are, as they take longest to train and
        gain least by it.
        """
        return [] if old.graph.task == "detect" else early_tensors(new.graph, new.shapes)

    def sample_inputs(self, train: Dataset, preparation: Preparation | None) -> Dataset:
        """Return the training images or tiles as `preparation` cuts them, which is as the network will see them.

        The caller takes the model's input size and any normalisation from them.
        """
        assert preparation
        views = windows.training_views(as_boxed(train), preparation)
        # Only the pixels are used. So the labels get an arbitrary 2 rows of boxes, and the classes keep their numbers.
        return windows.Windows(views, preparation, 2, np.arange(len(train.classes or ())))

    def preparation_after(self, predictor: Predictor, data: Dataset) -> Preparation:
        """Return the preprocessing for the trained model to keep: the predictor's current one, with the data's `scale`.

        `scale` holds the two pixel values that become 0 and 1. It is set only for images of over 8 bits.
        """
        return replace(predictor.image_preparation(), scale=as_boxed(data).scale)

    def adopt(self, predictor: Predictor, data: Dataset) -> None:
        """Give a detector the preparation and the classes of the data that it is about to be trained on.

        It also records the range of the images' sizes, so that prediction can warn of unusual ones. A new head, whose
        bias is still zero, is made to start with boxes of the median size.
        """
        super().adopt(predictor, data)
        data = as_boxed(data)
        graph = predictor.graph
        longer_sides = [max(item.size) for item in data.items]
        graph.card = replace(graph.card, image_sides=(min(longer_sides), max(longer_sides)))

        # The last node decodes boxes from the `raw_outputs`, maps whose cells are "stride" input pixels apart. The
        # second map has the logarithms of each cell's distances, in cells, to its box's sides.
        box_layer = next(node for node in graph.nodes if node.outputs == graph.raw_outputs[1:2])
        has_bias = len(box_layer.inputs) > 2  # a convolution's inputs are its features, weight and bias
        boxes = data.counted_boxes  # rows that start with left, top, right and bottom
        if has_bias and len(boxes) and not graph.array(box_layer.inputs[2]).any():
            preparation = predictor.image_preparation()
            is_tiled = preparation.resize == TILE
            # `zoom` turns a length in a typical image into one in the network's input.
            zoom = preparation.zoom if is_tiled else max(preparation.shape[1:]) / np.median(longer_sides)
            half_side = np.median(boxes[:, 2:4] - boxes[:, :2]) * zoom / 2
            graph.array(box_layer.inputs[2])[:] = np.log(half_side / graph.nodes[-1].attributes["stride"])
            predictor.graph.note_update()

    def completed(self, feed: Feed) -> tuple[Graph, Loss]:
        """Return the graph to train in a new run, and its loss. `feed` holds the network and its training data.

        A detector outputs a fixed number of boxes. As a heuristic, that is raised to twice the most objects in any one
        training input (an image or a tile), up to MOST_BOXES.
        """
        assert isinstance(feed, BoxFeed)
        labels = feed.training_windows().labels  # a flat row of boxes for each
        # Every fifth value is a box's class, which is negative for padding and ignored boxes.
        most_objects = int(np.count_nonzero(labels[:, 4::5] >= 0, axis=1).max())
        if most_objects >= MOST_TARGETS:
            raise DataError(f"an image has {MOST_TARGETS:,} objects or more; give --resize tile, or a smaller tile")
        graph = feed.predictor.graph
        if 2 * most_objects > feed.predictor.shape[0]:  # the output has a row for each box
            graph = head.with_box_limit(graph, min(2 * most_objects, MOST_BOXES))
        return graph, feed.loss


class DetectObjective(Objective):
    """The loss `boxes`, on whole images or on their tiles."""

    losses = ("boxes",)

    def feed(self, predictor: Predictor, data: Dataset, loss: Loss) -> Feed:
        """Return the images and their boxes in the form that the detector trains on and is measured on."""
        return BoxFeed(predictor, data, loss)

    def target_mover(self, predictor: Predictor, augment: Augment) -> TargetMover:
        """Return a function that moves a batch's boxes as an augmentation's `warp` has moved their images."""
        return lambda targets, warp: {
            "boxes": windows.warp_targets(targets["boxes"], warp, predictor.network.input_shape)
        }


class PredictedBoxes(PseudoLabels):
    """The teacher's boxes are the labels. Those with a doubtful score are marked as difficult, and add no loss."""

    def least_zoom(self, teacher: Predictor) -> float:
        """Return the smallest share of its size that an image may be shrunk to before the teacher model labels it.

        A teacher that cuts images into tiles scales them by its `zoom` first, so they must not be smaller than that.
        For a teacher that resizes each whole image to its input, the result is 0, which sets no limit.
        """
        preparation = teacher.image_preparation()
        return preparation.zoom if preparation.resize == TILE else 0

    def extended(self, lesson: Lesson, images: Sequence[Any], files: Sequence[str] | None, origin: Origin) -> Dataset:
        """Return the training split, followed by the unlabelled `images` with the boxes that the teacher predicts.

        `lesson.places` has the teacher's number for each of the student's classes; boxes of other classes are dropped.
        A box a little under the teacher's threshold is marked as difficult, so it is neither an object nor background.
        `files` and `origin` describe all the images of the result.
        """
        teacher = lesson.teacher
        threshold = threshold_of(teacher.graph)
        items = list(as_boxed(lesson.train).items)
        for image in images:
            # A predicted box is left, top, right, bottom, score and class.
            boxes, _ = finding.boxes_in(teacher.network, image.pixels, teacher.image_preparation(), image.size)
            boxes = boxes[np.isin(boxes[:, 5], lesson.places) & (boxes[:, 4] >= DOUBTFUL_SCORE * threshold)]
            student_classes = (boxes[:, 5:] == lesson.places).argmax(axis=1)
            is_difficult = boxes[:, 4] < threshold
            labels = np.column_stack([boxes[:, :4].round(1), student_classes, is_difficult])
            items.append(BoxedImage(image.pixels, labels, image.size))
        return BoxedImages.of(items, lesson.train.classes, files, origin)


class ScoreCalibrator(Calibrator):
    """Fits the one score from which a box counts, by F1."""

    def fit(self, held_out: Evaluation, goal: Goal) -> Calibration:
        """Return a calibration with one threshold for all box scores, which gives the best F1 on held-out images."""
        assert isinstance(held_out, DetectEvaluation)
        return Calibration(thresholds=(held_out.best_threshold(),))

    def remeasured(self, evaluation: Evaluation, calibration: Calibration) -> Measures:
        """Return the calibration's one score threshold, repeated for each image, under the key "confidence".

        That is where a detector's per-image measures keep the threshold. The boxes and losses do not depend on it.
        """
        return {"confidence": np.full(len(evaluation.labels), calibration.thresholds)}
