"""Defines the loss that a segmentation model trains with."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from tipe.data.arrays import as_array, as_float32
from tipe.data.labels.masks.dataset import IGNORED
from tipe.errors import DataError, ShapeError, check_float
from tipe.graph import Shape
from tipe.nn.activations import LogSoftmax
from tipe.nn.losses import CallableLoss, one_hot
from tipe.nn.symbol import Symbol
from tipe.ops.loss import operands
from tipe.ops.tape import Tape, Value
from tipe.support.chunks import ceil_div
from tipe.support.records import conform

PIXELS_PER_RUN = 128  # a run is the consecutive pixels that one thread adds up


@dataclass(frozen=True)
class DiceCrossEntropy(CallableLoss, flag="dice"):
    """A segmentation loss that adds a Dice term to the pixels' cross-entropy. For each image it is

        mean cross-entropy of the pixels + dice * (1 - mean Dice score of the classes)

    The Dice term makes a small class count as much as a large one. The model's output is (classes, height, width), and
    the loss is taken beneath any trailing softmax. A label is a (height, width) mask of class numbers, in which a pixel
    of 255 adds no loss.

    Args:
        dice: The weight of the Dice term. At 0, the loss is plain cross-entropy.

    Raises:
        ArgumentError: `dice` is not a number of 0 or more.

    Example:
        >>> model = tipe.Model([nn.Conv2d(3, 1)], input_shape=(1, 8, 8))
        >>> trainer = tipe.Trainer(model, loss=tipe.DiceCrossEntropy(dice=0.5))
        >>> images = np.zeros((2, 1, 8, 8), np.float32)
        >>> masks = np.zeros((2, 8, 8), np.uint8)
        >>> trainer.step(images, masks) > 0
        True
    """

    under: ClassVar = ("Softmax", "LogSoftmax")

    dice: float = 1.0

    def __post_init__(self) -> None:
        """Raise an ArgumentError unless `dice`, the weight of the Dice term in the loss, is a number of 0 or more."""
        conform(self)  # which converts each field to its annotated type
        check_float("dice", self.dice)

    def target_shapes(self, shape: Shape) -> dict[str, Shape]:
        """Work out the shape of one image's mask.

        Args:
            shape: The shape of the model's output for one image.

        Returns:
            The mask's height and width, under the key "target".

        Raises:
            ShapeError: `shape` is not (classes, height, width), with 2 to 255 classes. The limit is IGNORED, which is
                255, because that value in a mask marks a pixel to ignore.
        """
        if len(shape) != 3 or not 2 <= shape[0] <= IGNORED:
            raise ShapeError(
                f"masks need outputs of (classes, height, width), with 2 to {IGNORED} classes, not {shape}"
            )
        return {"target": shape[1:]}

    def checked(self, labels: ArrayLike, shape: Shape) -> np.ndarray:
        """Check that the labels are masks that fit the model's output.

        Args:
            labels: An array with a mask of class numbers for each image.
            shape: The shape of the model's output for one image.

        Returns:
            The masks as float32, with a flat row for each image.

        Raises:
            ShapeError: The labels are not masks of the output's height and width.
            DataError: A mask holds a value that is neither a class number nor 255 (IGNORED), a pixel to ignore.
        """
        mask_shape = self.target_shapes(shape)["target"]
        # The base class flattens each mask to a row, but returns a 1-D array if each label is one class number.
        masks = super().checked(as_float32(as_array(labels, "labels")), mask_shape)  # so that bytes keep their values
        if masks.ndim == 1:
            raise ShapeError(f"expected a mask of {mask_shape} class numbers for each sample, found one number")

        class_count = shape[0]
        is_class_number = masks == masks.clip(0, class_count - 1).round()
        invalid = masks[~is_class_number & (masks != IGNORED)]
        if len(invalid):
            raise DataError(
                f"a mask holds {invalid.min():g}; expected numbers below {class_count}, or {IGNORED} to ignore"
            )
        return masks

    def between(self, output: Symbol, target: Symbol) -> Symbol:
        """Return each image's loss, from the symbols of its logits and of its mask."""
        self.target_shapes(output.shape)  # which refuses an output of another shape
        truth = one_hot(target, output.shape, IGNORED)
        is_scored = truth.sum(1)
        logs = LogSoftmax()(output)
        cross_entropy = -(truth * logs).sum() / is_scored.sum().maximum(1)
        probabilities = logs.exp() * is_scored
        # With the ones, a class that is rightly absent scores 1.
        scores = (2 * (truth * probabilities).sum((2, 3)) + 1) / ((truth + probabilities).sum((2, 3)) + 1)
        return cross_entropy + self.dice * (1 - scores.mean())

    def record(self, tape: Tape, values: Mapping[str, Value], **common: Any) -> None:
        """Add the kernel calls to `tape` that compute each image's loss and the gradient of the logits.

        The Dice scores need sums over a whole image. So one kernel sums over each run of consecutive pixels, a second
        adds up the runs' sums, and a third computes the loss and the gradient. `self.dice` weights the Dice term.

        Args:
            tape: The list of kernel calls that is being recorded.
            values: The logits as "output", and the masks as "target".
            **common: The arguments that every loss's kernel takes.
        """
        class_count, height, width = values["output"].shape
        # The sums are each class's Dice numerator and denominator, the cross-entropy, and the count of scored pixels.
        sum_count = 2 * class_count + 2
        run_count = ceil_div(height * width, PIXELS_PER_RUN)
        run_sums = tape.buffer(sum_count * run_count)
        image_sums = tape.buffer(sum_count)
        arguments = {**common, "classes": class_count, "runs": run_count, **operands(tape, values)}
        tape.call("MaskSums", sums=run_sums, **arguments)
        # This kernel adds up `length` consecutive vectors for each of `runs` totals. A SIMD vector has a value for each
        # image of a bundle, so there is one total for each sum and bundle.
        tape.call("SumRuns", x=run_sums, y=image_sums, runs=tape.bundles * sum_count, length=run_count, scale=1)
        tape.call("MaskLoss", sums=image_sums, dice=self.dice, **arguments)
