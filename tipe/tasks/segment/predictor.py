"""What the output of a segmentation network means."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from tipe.data.labels.masks.dataset import IGNORED
from tipe.errors import ShapeError
from tipe.evaluation import Evaluation
from tipe.graph.ends import has_per_pixel_output
from tipe.graph.preparation import TILE, Preparation
from tipe.network import Network
from tipe.tasks.predictor import Predictor
from tipe.tasks.segment import tiling
from tipe.tasks.segment.metrics import confusion_of, evaluation_of


class SegmentPredictor(Predictor):
    """A network with a channel for each class. One with a single channel gives the second of two classes."""

    def count_classes(self) -> int:
        """Return the number of classes, which is the output's channels, or 2 for a single channel.

        A network is refused unless it has an output for each pixel, with no more classes than a mask's bytes can hold.
        """
        if not has_per_pixel_output(self.graph, self.network.shapes) or self.shape[0] > IGNORED:
            raise ShapeError(
                f"to segment, a model must give up to {IGNORED} classes for each pixel of an NCHW image, "
                f"but this one takes {list(self.graph.inputs.values())} and gives {self.shape}"
            )
        return max(2, self.shape[0])

    @staticmethod
    def preparation_of(network: Network) -> Preparation | None:
        """Return how an image becomes the network's input, if it takes images: always in tiles."""
        preparation = network.preparation
        return preparation and replace(preparation, resize=TILE)

    @property
    def names(self) -> tuple[str, ...]:
        """The model's class names, if it has exactly one for each class. Otherwise "0", "1" and so on."""
        known = self.graph.classes or ()
        return known if len(known) == self.count else tuple(map(str, range(self.count)))

    @property
    def convention(self) -> str:
        """A phrase that says how to read the network's output, for the metadata of an exported file.

        `ending.op` names the network's final softmax, log-softmax or sigmoid, if it has one.
        """
        meaning = "a probability" if self.ending.op in ("Softmax", "Sigmoid") else "a logit"
        if self.shape[0] == 1:  # a single channel scores the second of two classes
            return f"{meaning} for each pixel; above {0.5 if self.ending.op else 0}, it is of the second class"
        return f"{meaning} for each class and pixel; at a pixel, the largest wins"

    def decode(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each sample's mask as a flat row of class numbers. There is no confidence, so that is NaN."""
        masks = tiling.logits_of(self.network, outputs).argmax(axis=1).astype(np.uint8)
        return masks.reshape(len(masks), math.prod(self.shape[1:])), np.full(len(masks), np.nan, np.float32)

    def evaluation(self, labels: np.ndarray, predictions: np.ndarray, **fields: Any) -> Evaluation:
        """Return the evaluation from true and predicted masks, each a flat row of class numbers.

        `fields` are the remaining ones of an `Evaluation`, such as the loss.
        """
        confusions = [confusion_of(truth, mask, self.count) for truth, mask in zip(labels, predictions, strict=True)]
        return evaluation_of(np.array(confusions), **fields)
