"""Images with boxes as a network takes them: windows to train on, and whole images to be measured on.

A window is what the network sees at once: a whole image that is resized, or one tile of it.
"""

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tipe.augment import Augment
from tipe.data.arrays import match_classes
from tipe.data.dataset import Dataset
from tipe.data.labels.boxes.dataset import BoxedImage, BoxedImages, as_boxed
from tipe.data.labels.views import View, views_of
from tipe.engine.plan import Job
from tipe.errors import ArgumentError, DataError, ShapeError
from tipe.evaluation import Evaluation
from tipe.network import Network, sharing
from tipe.ops.loss import Loss
from tipe.support.chunks import ceil_div
from tipe.tasks.detect import finding
from tipe.tasks.detect.crop_feed import CropFeed, as_stored
from tipe.tasks.detect.loss import BoxLoss
from tipe.tasks.detect.metrics import NO_CLASS, DetectEvaluation, threshold_of
from tipe.tasks.detect.windows import Windows, training_views
from tipe.tasks.feed import Feed, Frozen, ImageFeed, Measures
from tipe.tasks.predictor import Predictor

MOST_TARGETS = 1024  # in a window
LEAST_KEPT_BOXES = 300  # of each image's predictions, in an evaluation
VALIDATED_TILES = 200  # after each epoch. The image in which this number is reached is the last
EXPORTED_WINDOWS = 256  # to calibrate an export on, and to test it on


class BoxFeed(Feed):
    """A feed whose samples are whole images.

    Attributes:
        network_classes: For each of the data's classes, the network's class number.
    """

    data: BoxedImages
    loss: BoxLoss
    # If the frozen layers have been run already: the rest of the network, and its inputs as [image][batch of tiles].
    trained_part: Network | None = None
    stored: list[list[tuple[list[View], list[np.ndarray]]]]

    def __init__(self, predictor: Predictor, data: Dataset, loss: Loss) -> None:
        """Check the data and the loss against a detector, and match the boxes' classes with its own.

        The feed keeps a copy of the loss with two fields set. `most` is the number of boxes that each label is padded
        to: that of the fullest image, `data.most`, kept within 2 and MOST_TARGETS. `stride` is the side, in input
        pixels, of one cell of the detector's output maps. `network_classes` has the network's number for each of the
        data's classes.
        """
        if not isinstance(loss, BoxLoss):
            raise ArgumentError(f"boxes are learned with the loss `boxes`, not with {type(loss).__name__}")
        data = as_boxed(data)
        stride = predictor.graph.nodes[-1].attributes["stride"]  # the last node decodes the boxes
        super().__init__(predictor, data, replace(loss, most=min(max(2, data.most), MOST_TARGETS), stride=stride))
        self.preparation = predictor.image_preparation()
        channels = self.preparation.channels
        if data.shape[0] != channels:
            raise ShapeError(f"the model takes images of {channels} channel(s), but the data's have {data.shape[0]}")
        places = match_classes(data.classes or (), predictor.names)
        if places is None:
            names = predictor.names
            raise DataError(f"the boxes have the classes {data.classes!r:.300}, but the model has {names!r:.300}")
        self.network_classes = places

    def windows(self, views: list[tuple[BoxedImage, View]]) -> Windows:
        """Return a data set of network inputs, each a whole image or one tile of it, with their boxes as targets.

        For each input, `views` has its image and the part of that image which it shows. Each label is padded to the
        fixed number of boxes that the loss takes, `loss.most`.
        """
        return Windows(views, self.preparation, self.loss.most, self.network_classes)

    def measure(self, rows: range) -> Measures:
        """Detect the objects in the images at `rows`, and return each image's boxes, loss and score threshold.

        A box is left, top, right, bottom, score and class, and rows of zeros pad the rest. The threshold is the lowest
        score at which a box counts as a detection, and is returned as "confidence". Images outside `rows` get zeros, so
        that MPI ranks, each of which measures other rows, can add their arrays up.
        """
        # As a heuristic, there is room for three predictions for each true box of the fullest image, which has `most`.
        kept = max(LEAST_KEPT_BOXES, 3 * self.data.most)
        predictions = np.zeros((len(self), kept, 6), np.float32)
        losses = np.zeros(len(self), np.float32)
        thresholds = np.zeros(len(self))
        for row in rows:
            boxes, losses[row] = self.measure_image(row)
            predictions[row, : len(boxes)] = boxes[:kept]
            thresholds[row] = threshold_of(self.predictor.graph)
        return {"predictions": predictions, "losses": losses, "confidence": thresholds}

    def measure_image(self, row: int) -> tuple[np.ndarray, float]:
        """Return one image's predicted boxes, best first, and its loss divided by the number of objects.

        The network is run once on each tile, for both its boxes and the raw maps that they are decoded from. The loss
        is then computed from those maps. An image that fits whole is one tile.
        """
        network = self.predictor.network
        graph = network.graph
        item = self.data.items[row]
        # This job for the engine starts from the raw maps, and computes the loss but no outputs.
        loss_job = Job((), self.loss, inputs=graph.raw_outputs)
        names = (graph.outputs[0], *graph.raw_outputs)
        views = views_of(self.preparation, item.size)
        boxes_by_view = []
        total_loss = 0.0
        object_count = 0
        for batch, (boxes, *maps) in self.tile_outputs(row, names):
            targets = self.windows([(item, view) for view in batch]).labels
            # `sweep` runs the job in batches, and reads their rows through the function. A plan holds the results.
            for _, plan in network.engine.sweep(loss_job, range(len(batch)), partial(rows_of, [*maps, targets])):
                total_loss += plan.losses.sum()
            boxes_by_view.append(boxes)
            # Every fifth value of a flat target is a box's class, which is negative for padding and ignored boxes.
            object_count += int(np.count_nonzero(targets[:, 4::5] >= 0))
        joined = finding.merge_tiles(np.concatenate(boxes_by_view), views, self.preparation, item.size)
        return joined, total_loss / max(1, object_count)

    def tile_outputs(self, row: int, names: tuple[str, ...]) -> Iterator[tuple[list[View], list[np.ndarray]]]:
        """Yield the views of one image's tiles, a batch at a time, with the network's tensors of those `names`."""
        if self.trained_part:
            for views, maps in self.stored[row]:
                inputs = [one.astype(np.float32) for one in maps]
                yield views, self.trained_part.outputs(names, len(views), partial(rows_of, inputs))
        else:
            item = self.data.items[row]
            views = views_of(self.preparation, item.size)
            yield from finding.tile_outputs(self.predictor.network, names, item.pixels, views, self.preparation)

    def with_stored_features(self, frozen: Frozen) -> Feed:
        """Return a copy that keeps each image's outputs of the `frozen` layers, and runs only the rest again."""
        feed = copy.copy(self)
        feed.trained_part = sharing.from_activations(self.predictor.network, frozen.names)
        feed.stored = [
            [(views, list(map(as_stored, maps))) for views, maps in self.tile_outputs(row, frozen.names)]
            for row in frozen.shown(range(len(self)))
        ]
        return feed

    def evaluation(self, measures: Measures) -> Evaluation:
        """Return the evaluation from the boxes, losses and thresholds that `measure` gave for all the images.

        The true boxes are padded to one length. Each is left, top, right, bottom, class and kind, where the kind marks
        difficult objects and crowds. Their classes are renumbered as the network's.
        """
        no_box = np.array([0, 0, 0, 0, NO_CLASS, 0], np.float32)
        labels = np.tile(no_box, (len(self), max(1, self.data.most), 1))
        for rows, item in zip(labels, self.data.items, strict=True):
            rows[: len(item.boxes)] = item.boxes
            rows[: len(item.boxes), 4] = self.network_classes[item.boxes[:, 4].astype(int)]
        fields: dict[str, Any] = self.evaluation_fields | measures
        return DetectEvaluation(accuracy=np.nan, loss=float(measures["losses"].mean()), labels=labels, **fields)

    def training_windows(self) -> Windows:
        """Return the inputs of the finished network that there is something to learn from: whole images, or tiles."""
        return self.windows(training_views(self.data, self.preparation))

    def for_training(self, seed: int, augment: Augment | None) -> Feed:
        """Return a feed of random crops of these images, at places that `seed` decides, which applies the `augment`."""
        return CropFeed(self.predictor, self.training_windows(), self.loss, seed, augment)

    def for_validation(self) -> Feed:
        """Return a feed that is quick to measure every epoch: the first images, with about VALIDATED_TILES tiles."""
        tiles_so_far = np.cumsum([len(views_of(self.preparation, item.size)) for item in self.data.items])
        count = 1 + np.searchsorted(tiles_so_far, VALIDATED_TILES)
        return BoxFeed(self.predictor, self.data.subset(slice(count)), self.loss)

    def for_export(self) -> ImageFeed:
        """Return a feed of evenly spaced training inputs, whole images or tiles, to calibrate and test an export on."""
        views = training_views(self.data, self.preparation)
        return ImageFeed(self.predictor, self.windows(views[:: ceil_div(len(views), EXPORTED_WINDOWS)]), self.loss)


def rows_of(arrays: list[np.ndarray], rows: slice) -> list[np.ndarray]:
    """Return the same rows of each array."""
    return [array[rows] for array in arrays]
