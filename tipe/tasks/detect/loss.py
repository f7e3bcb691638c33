"""The loss of boxes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tipe.errors import ShapeError, whole
from tipe.graph import Graph, Shape, maps_under
from tipe.ops.boxes import FARTHEST
from tipe.ops.loss import Loss
from tipe.ops.tape import Tape, Value
from tipe.support.records import conform

NONE, IGNORED = -1, -2  # in the place of a target's class: no box; a box in which nothing is learned
SPREAD = 0.09  # of a box's side, as its Gaussian's deviation
BOX_WEIGHT = 3.0


@dataclass(frozen=True)
class BoxLoss(Loss, flag="boxes"):
    """For a detector: a focal loss on a heat map of the objects' middles, and GIoU on their sides, for each object.

    A label is `most` rows of left, top, right, bottom and class. `fit` works the settings out.
    """

    most: int = 1
    stride: int = 8

    def __post_init__(self) -> None:
        conform(self)
        whole("most", self.most, 1, 2**16)
        whole("stride", self.stride)

    def outputs(self, graph: Graph, shapes: dict[str, Shape]) -> dict[str, str]:
        if not (maps := maps_under(graph.nodes, graph.outputs[0])):
            raise ShapeError("this loss is for a model that gives boxes")
        return {"heat": maps[0], "logs": maps[1]}

    def target_shapes(self, shape: Shape) -> dict[str, Shape]:
        return {"boxes": (self.most, 5)}

    def checked(self, labels: Any, shape: Shape) -> np.ndarray:
        return super().checked(labels, (self.most, 5))

    def targets(self, labels: np.ndarray, size: int) -> dict[str, np.ndarray]:
        return {"boxes": labels}

    def mass(self, labels: np.ndarray) -> float:
        return max(1, int(np.count_nonzero(labels[:, 4::5] >= 0)))

    def record(self, tape: Tape, values: Mapping[str, Value], **common: Any) -> None:
        heat, logs = values["heat"], values["logs"]
        maps = {"heat": heat.data, "logs": logs.data, "dheat": tape.gradient(heat), "dlogs": tape.gradient(logs)}
        settings = {"spread": SPREAD, "weight": BOX_WEIGHT, "farthest": FARTHEST, **vars(self)}
        losses, rows = common.pop("losses"), tape.buffer(heat.shape[1])
        tape.call("BoxLoss", boxes=values["boxes"].data, shape=heat.shape, losses=rows, **maps, **settings, **common)
        tape.call("SumRuns", x=rows, y=losses, runs=tape.bundles, length=heat.shape[1], scale=1)
