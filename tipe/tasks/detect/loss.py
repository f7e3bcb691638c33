"""Defines the loss that a detector trains with."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tipe.errors import ShapeError, check_int
from tipe.graph import Graph, Shape, detection_maps
from tipe.ops.boxes import FARTHEST
from tipe.ops.loss import Loss
from tipe.ops.tape import Tape, Value
from tipe.support.records import conform

TARGET_COLUMNS = 5  # left, top, right, bottom and class
TARGET_CLASS = 4  # the column of the class
# Two values may stand in that column in place of a class number.
PADDING = -1  # the row is padding
IGNORED = -2  # the box marks a region that adds no loss

SPREAD = 0.09  # the standard deviation of an object's Gaussian on the heat map, as a share of its box's side
BOX_WEIGHT = 3.0  # of the GIoU term, against 1 for the focal term


@dataclass(frozen=True)
class BoxLoss(Loss, flag="boxes"):
    """A detector's loss: a focal loss on a heat map of the objects' centres, plus a GIoU loss on their boxes.

    The sum is divided by the number of objects. An image's label is `most` rows of left, top, right, bottom and class.
    `fit` sets both attributes from the data and the model.

    Attributes:
        most: The number of rows in each label, including padding.
        stride: The input pixels for each cell of the heat map.
    """

    most: int = 1
    stride: int = 8

    def __post_init__(self) -> None:
        """Check `most`, the boxes in a padded label, and `stride`, the input pixels per cell of the heat map."""
        conform(self)  # which converts each field to its annotated type
        check_int("most", self.most, 1, 2**16)
        check_int("stride", self.stride)

    def outputs(self, graph: Graph, shapes: dict[str, Shape]) -> dict[str, str]:
        """Return the names of the two tensors that the graph decodes its boxes from, on which the loss is taken.

        "heat" is the heat map's logits, and "logs" is the logarithms of each cell's distances to its box's sides.
        """
        maps = detection_maps(graph.nodes, graph.outputs[0])
        if not maps:
            raise ShapeError("this loss is for a model that predicts boxes")
        return {"heat": maps[0], "logs": maps[1]}

    def target_shapes(self, shape: Shape) -> dict[str, Shape]:
        """Return the shape of one image's target, "boxes", which does not depend on the output's `shape`.

        It has `most` rows, including padding, of left, top, right, bottom and class.
        """
        return {"boxes": (self.most, TARGET_COLUMNS)}

    def checked(self, labels: ArrayLike, shape: Shape) -> np.ndarray:
        """Return the labels as a flat float32 row for each image, after checking their size.

        Each image's boxes must already be padded to `self.most` rows of left, top, right, bottom and class. `shape`,
        that of the network's output, is unused.
        """
        return super().checked(labels, (self.most, TARGET_COLUMNS))

    def targets(self, labels: np.ndarray, size: int) -> dict[str, np.ndarray]:
        """Return the checked labels, unchanged, as the target "boxes". The output's `size` does not matter."""
        return {"boxes": labels}

    def mass(self, labels: np.ndarray) -> float:
        """Return what a batch's summed loss is divided by: the number of objects in its labels, or 1 if it has none.

        A label is a flat row of boxes, five values each. Padding and ignored boxes have a negative class.
        """
        box_classes = labels[:, TARGET_CLASS::TARGET_COLUMNS]
        return max(1, int(np.count_nonzero(box_classes >= 0)))

    def record(self, tape: Tape, values: Mapping[str, Value], **common: Any) -> None:
        """Add the kernel calls to `tape` that compute each image's loss and the gradients of the two maps.

        "heat" has a logit for each class and cell, that an object's centre lies there. "logs" has the logarithms of
        each cell's distances to its box's four sides.

        Args:
            tape: The list of kernel calls that is being recorded.
            values: The tensors "heat" and "logs", and the target "boxes".
            **common: The arguments that every loss's kernel takes, including the buffer `losses` to write to.
        """
        heat = values["heat"]
        log_distances = values["logs"]
        heat_gradient = tape.gradient(heat)
        distance_gradient = tape.gradient(log_distances)
        image_losses = common.pop("losses")

        # The kernel writes a loss for each row of the heat map, and SumRuns then adds up each image's rows.
        row_count = heat.shape[1]
        row_losses = tape.buffer(row_count)
        tape.call(
            "BoxLoss",
            boxes=values["boxes"].data,
            shape=heat.shape,
            losses=row_losses,
            heat=heat.data,
            logs=log_distances.data,
            dheat=heat_gradient,
            dlogs=distance_gradient,
            spread=SPREAD,  # the width of an object's Gaussian on the heat map, as a share of its box
            weight=BOX_WEIGHT,  # of the GIoU term, against the focal term
            farthest=FARTHEST,  # the cap on a logarithm of a distance
            most=self.most,  # the rows of boxes in a label
            stride=self.stride,
            **common,
        )
        # A bundle is the images that share one SIMD vector.
        tape.call("SumRuns", x=row_losses, y=image_losses, runs=tape.bundles, length=row_count, scale=1)
