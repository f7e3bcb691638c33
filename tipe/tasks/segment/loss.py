"""The loss of masks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from tipe.errors import DataError, ShapeError, real
from tipe.graph import Shape
from tipe.ops.loss import Loss, operands
from tipe.ops.tape import Tape, Value
from tipe.support.records import conform
from tipe.tasks.segment.scenes import IGNORED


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
        if wrong := set(np.unique(targets).tolist()) - {*range(shape[0]), IGNORED}:
            raise DataError(f"a mask holds {min(wrong):g}; expected numbers below {shape[0]}, or {IGNORED} to ignore")
        return targets

    def record(self, tape: Tape, values: Mapping[str, Value], **common: Any) -> None:
        tape.call("MaskLoss", classes=values["output"].shape[0], dice=self.dice, **operands(tape, values), **common)
