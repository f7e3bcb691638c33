"""The data set for keypoints: images of any sizes, each with the x and y of the same points. A hidden one is NaN."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tipe.data.dataset import Dataset, Origin
from tipe.data.labels.image_list import ResizableImages
from tipe.errors import DataError
from tipe.support.chunks import ceil_div


@dataclass(frozen=True, eq=False)
class PosedImage:
    """An image with its keypoints.

    Attributes:
        pixels: The CHW image, which may be stored smaller than `size`.
        points: A row of x and y for each point, in the pixels of `size`. Both are NaN if it is not visible.
        size: The width and height of the original image, upright.
    """

    pixels: np.ndarray
    points: np.ndarray
    size: tuple[int, int]


class PosedImages(ResizableImages[PosedImage]):
    """A data set for the task `keypoints`, whose `classes` are the names of the points."""

    @classmethod
    def of(
        cls,
        items: Sequence[PosedImage],
        names: Iterable[str] | None,
        files: Iterable[object] | None = None,
        origin: Origin | None = None,
    ) -> "PosedImages":
        """Return a data set of the `items`. The other arguments are those of `Dataset`."""
        return cls(items, None, names, task="keypoints", files=files, origin=origin)

    def _hold(self, images: Iterable[PosedImage], labels: None) -> None:
        """Store the images, which carry their own points."""
        self.items = list(images)

    @property
    def labels(self) -> Any:  # type: ignore[override]
        """The x and y of every point, as (images, points, 2), with NaN for one that is not visible."""
        return np.array([item.points for item in self.items]).reshape(len(self), len(self.classes or ()), 2)

    @property
    def is_visible(self) -> np.ndarray:
        """Whether each point is visible, as (images, points)."""
        return ~np.isnan(self.labels[..., 0])

    @property
    def strata(self) -> np.ndarray:
        """What a split keeps in proportion, which is nothing: 0 for every image."""
        return np.zeros(len(self), int)

    def evenly_spaced(self, most: int) -> "PosedImages":
        """Return up to `most` of the images, at equal steps from the first."""
        return as_posed(self.subset(slice(None, None, ceil_div(len(self), most))))

    def fingerprint(self) -> str:
        """Return a text that changes when any image, any point or their order does."""
        checksum = self.checksum([np.nan_to_num(item.points, nan=-1) for item in self.items])
        return f"{len(self)} images with keypoints, of up to {self.shape}, checksum {checksum:08x}"


def as_posed(data: Dataset) -> PosedImages:
    """Return the data set itself if it has keypoints, and otherwise raise a DataError."""
    if not isinstance(data, PosedImages):
        raise DataError("the data has no keypoints; load a folder with DeepLabCut's, COCO's, YOLO's or labelme's")
    return data


def subject_sides(points: np.ndarray) -> np.ndarray:
    """Return the diagonal of the box around each image's visible points, given as (images, points, 2); or 0."""
    spans = np.fmax.reduce(points, axis=1) - np.fmin.reduce(points, axis=1)
    return np.linalg.norm(np.nan_to_num(spans), axis=1)
