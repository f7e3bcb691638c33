"""Pictures with boxes as a network takes them: windows to learn from, and whole pictures to be tested on."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tipe.data.arrays import match_classes
from tipe.data.dataset import Dataset
from tipe.data.labels.boxes.dataset import BoxedImage, BoxedImages, View, as_boxed, views_of
from tipe.engine.plan import Job
from tipe.errors import ArgumentError, DataError, ShapeError
from tipe.evaluation import Evaluation
from tipe.ops.loss import Loss
from tipe.support.chunks import ceil_div
from tipe.tasks.base import Task
from tipe.tasks.detect import finding
from tipe.tasks.detect.defaults import BATCH
from tipe.tasks.detect.loss import BoxLoss
from tipe.tasks.detect.metrics import NO_CLASS, DetectEvaluation, threshold_of
from tipe.tasks.detect.windows import Windows, training_views
from tipe.tasks.feed import Feed, ImageFeed

MOST_TARGETS = 1024  # in a window
LEAST_KEPT = 300  # boxes of a picture, in an evaluation
CHECKED_TILES = 200  # in the validation after each epoch, once there is a picture
EXPORTED = 256  # windows, to calibrate an export on and to test it on


def rows_from(arrays: list[np.ndarray], rows: Any) -> list[np.ndarray]:
    return [array[rows] for array in arrays]


class BoxFeed(Feed):
    """Its samples are the pictures."""

    data: BoxedImages
    loss: BoxLoss

    def __init__(self, task: Task, data: Dataset, loss: Loss) -> None:
        if not isinstance(loss, BoxLoss):
            raise ArgumentError(f"boxes are learned with the loss `boxes`, not with {type(loss).__name__}")
        data, self.record = as_boxed(data), task.pictures_for(task.network)
        stride = task.graph.nodes[-1].attributes["stride"]
        super().__init__(task, data, replace(loss, most=min(max(2, data.most), MOST_TARGETS), stride=stride))
        if data.shape[0] != self.record.channels:
            raise ShapeError(
                f"the model takes pictures of {self.record.channels} channel(s), but the data's have {data.shape[0]}"
            )
        if (numbers := match_classes(data.classes or (), task.names)) is None:
            raise DataError(f"the boxes have the classes {data.classes!r:.300}, but the model has {task.names!r:.300}")
        self.numbers = numbers

    def windows(self, views: list[tuple[BoxedImage, View]]) -> Windows:
        return Windows(views, self.record, self.loss.most, self.numbers)

    def measure(self, rows: range) -> dict[str, np.ndarray]:
        network, graph, data = self.task.network, self.task.graph, self.data
        found = np.zeros((len(self), max(LEAST_KEPT, 3 * data.most), 6), np.float32)
        losses, job = np.zeros(len(self), np.float32), Job((), self.loss, inputs=graph.raw_outputs)
        names = (graph.outputs[0], *graph.raw_outputs)
        for row in rows:
            boxed, boxes, mass = data.pictures[row], [], 0.0
            views = views_of(self.record, boxed.size)
            for some, (rows_of_tiles, *maps) in finding.tile_outputs(network, names, boxed.pixels, views, self.record):
                targets = self.windows([(boxed, view) for view in some]).labels
                sweep = network.engine.sweep(job, range(len(some)), partial(rows_from, [*maps, targets]))
                losses[row] += sum(plan.losses.sum() for _, plan in sweep)
                boxes.append(rows_of_tiles)
                mass += np.count_nonzero(targets[:, 4::5] >= 0)
            best = finding.joined(np.concatenate(boxes), views, self.record, boxed.size)[: found.shape[1]]
            found[row, : len(best)], losses[row] = best, losses[row] / max(1, mass)
        return {
            "predictions": found,
            "losses": losses,
            "confidence": np.where(np.isin(range(len(self)), rows), threshold_of(graph), 0),
        }

    def conclude(self, arrays: dict[str, np.ndarray]) -> Evaluation:
        labels = np.tile(np.array([0, 0, 0, 0, NO_CLASS, 0], np.float32), (len(self), max(1, self.data.most), 1))
        for rows, boxed in zip(labels, self.data.pictures, strict=True):
            rows[: len(boxed.boxes)] = boxed.boxes
            rows[: len(boxed.boxes), 4] = self.numbers[boxed.boxes[:, 4].astype(int)]
        rest: dict[str, Any] = arrays | self.about
        return DetectEvaluation(np.nan, float(arrays["losses"].mean()), labels=labels, **rest)

    def for_training(self, seed: int) -> Feed:
        feed = ImageFeed(self.task, self.windows(training_views(self.data, self.record)), self.loss)
        feed.batch_size = BATCH
        return feed

    def for_validation(self) -> Feed:
        tiles = np.cumsum([len(views_of(self.record, boxed.size)) for boxed in self.data.pictures])
        return BoxFeed(self.task, self.data.subset(slice(1 + np.searchsorted(tiles, CHECKED_TILES))), self.loss)

    def for_export(self) -> ImageFeed:
        views = training_views(self.data, self.record)
        return ImageFeed(self.task, self.windows(views[:: ceil_div(len(views), EXPORTED)]), self.loss)
