"""The loss of masks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from tipe.data.labels.masks.dataset import IGNORED
from tipe.errors import DataError, ShapeError, real
from tipe.graph import Shape
from tipe.ops.loss import Loss, operands
from tipe.ops.tape import Tape, Value
from tipe.support.chunks import ceil_div
from tipe.support.records import conform

RUN = 128  # pixels that one thread adds up


@dataclass(frozen=True)
class DiceCrossEntropy(Loss, flag="dice"):
    """For masks: the mean cross-entropy of a sample's pixels, plus `dice` times one minus its classes' mean Dice score.

    The second term makes a small class count as much as a large one. Pixels labelled 255 are left out.
    """

    under: ClassVar = ("Softmax", "LogSoftmax")

    dice: float = 1.0

    def __post_init__(self) -> None:
        conform(self)
        real("dice", self.dice)

    def target_shapes(self, shape: Shape) -> dict[str, Shape]:
        if len(shape) != 3 or not 2 <= shape[0] <= IGNORED:
            raise ShapeError(
                f"masks need outputs of (classes, height, width), with 2 to {IGNORED} classes, not {shape}"
            )
        return {"target": shape[1:]}

    def checked(self, labels: Any, shape: Shape) -> np.ndarray:
        plane = self.target_shapes(shape)["target"]
        targets = super().checked(labels, plane)
        if targets.ndim == 1:
            raise ShapeError(f"expected a mask of {plane} class numbers for each sample, found one number")
        wrong = targets[(targets != targets.clip(0, shape[0] - 1).round()) & (targets != IGNORED)]
        if len(wrong):
            raise DataError(f"a mask holds {wrong.min():g}; expected numbers below {shape[0]}, or {IGNORED} to ignore")
        return targets

    def record(self, tape: Tape, values: Mapping[str, Value], **common: Any) -> None:
        classes, height, width = values["output"].shape
        terms, runs = 2 * classes + 2, ceil_div(height * width, RUN)
        parts, sums = tape.buffer(terms * runs), tape.buffer(terms)
        common |= {"classes": classes, "runs": runs, **operands(tape, values)}
        tape.call("MaskSums", sums=parts, **common)
        tape.call("SumRuns", x=parts, y=sums, runs=tape.bundles * terms, length=runs, scale=1)
        tape.call("MaskLoss", sums=sums, dice=self.dice, **common)
