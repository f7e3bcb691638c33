"""The loss that a keypoint model trains with. It is written on symbols, as any objective can be."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from tipe.errors import check_int
from tipe.graph import Graph, Shape
from tipe.nn.losses import CallableLoss
from tipe.nn.symbol import Symbol
from tipe.support.records import conform
from tipe.tasks.keypoints.head import STRIDE, heat_of

SPREAD = 0.5  # the standard deviation, in cells, of the Gaussian around a point


@dataclass(frozen=True)
class HeatMapLoss(CallableLoss, flag="heat-maps"):
    """The cross-entropy of each point's place: a small Gaussian on its heat map, or else "not visible".

    A target is a row of x, y and 1 for each visible point, in the input's pixels, and of zeros for a hidden one.

    Attributes:
        stride: The input pixels for each cell of a heat map. `fit` sets it from the model.
    """

    has_kernel: ClassVar = False

    stride: int = STRIDE

    def __post_init__(self) -> None:
        """Check the stride."""
        conform(self)
        check_int("stride", self.stride)

    def outputs(self, graph: Graph, shapes: dict[str, Shape]) -> dict[str, str]:
        """Return the name of the heat maps, on which the loss is taken."""
        return {"output": heat_of(graph)}

    def target_shapes(self, shape: Shape) -> dict[str, Shape]:
        """Return the shape of one sample's target. The first axis of `shape` is the points, as maps or as rows."""
        return {"target": (shape[0], 3)}

    def between(self, output: Symbol, target: Symbol) -> Symbol:
        """Return the mean loss of a sample's points, from its heat maps and its target."""
        _, height, width = output.shape
        x, y, is_visible = (target[:, :, column, None, None] for column in range(3))
        across = self.gaussian(x, np.arange(width).reshape(1, 1, width), axis=3)
        down = self.gaussian(y, np.arange(height).reshape(1, height, 1), axis=2)
        logit_at_point = ((output * across).sum(axis=3) * down).sum(axis=2)

        # The softmax's denominator, in which "not visible" has the logit 0.
        largest = output.max(axis=(2, 3)).maximum(0).detach()
        log_total = ((output - largest).exp().sum(axis=(2, 3)) + (-largest).exp()).log() + largest
        return (log_total - is_visible * logit_at_point).mean()

    def gaussian(self, place: Symbol, cells: np.ndarray, axis: int) -> Symbol:
        """Return a weight for each of the `cells` along an axis, around a `place` in pixels. They add up to 1."""
        offsets = (place / self.stride - (cells + 0.5)) / SPREAD
        weights = (offsets**2 / -2).exp()
        return weights / weights.sum(axis=axis)


def as_targets(points: np.ndarray, shape: Shape) -> np.ndarray:
    """Return a flat target for each sample's (points, 2). One that is NaN, or outside a CHW `shape`, is hidden."""
    _, height, width = shape
    is_visible = ((points >= 0) & (points <= (width, height))).all(axis=2, keepdims=True)
    targets = np.concatenate([np.where(is_visible, points, 0), is_visible], axis=2)
    return targets.astype(np.float32).reshape(len(points), 3 * points.shape[1])


def as_points(targets: ArrayLike) -> np.ndarray:
    """Return flat targets as (samples, points, 2), with NaN for a hidden point."""
    flat = np.asarray(targets)
    rows = flat.reshape(len(flat), -1, 3)
    return np.where(rows[..., 2:] > 0, rows[..., :2], np.nan)
