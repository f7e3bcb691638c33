"""The data set for detection: images of any sizes with their boxes.

A box is a row of six numbers: left, top, right, bottom, class, and kind. The kind is COUNTS, DIFFICULT or CROWD.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tipe.data.dataset import Dataset, Origin
from tipe.data.labels.image_list import ResizableImages
from tipe.errors import DataError

# The kinds of box. A model that misses an object is penalised only if its kind is COUNTS.
COUNTS = 0
DIFFICULT = 1  # as Pascal VOC marks an object
CROWD = 2  # as COCO marks many objects in one box

CLASS_COLUMN = 4
KIND = 5  # the column that holds a box's kind
BOX_COLUMNS = 6


@dataclass(frozen=True, eq=False)
class BoxedImage:
    """An image with its boxes.

    Attributes:
        pixels: The CHW image, which may be stored smaller than `size`.
        boxes: A row of left, top, right, bottom, class and kind for each object, in the pixels of `size`.
        size: The width and height of the original image, upright.
    """

    pixels: np.ndarray
    boxes: np.ndarray
    size: tuple[int, int]


class BoxedImages(ResizableImages[BoxedImage]):
    """A data set for the task `detect`, whose images may differ in size.

    Attributes:
        items: Each image with its boxes.
        most: The greatest number of boxes in one image. A subset keeps that of the whole set.
    """

    @classmethod
    def of(
        cls,
        items: Sequence[BoxedImage],
        classes: Iterable[str] | None,
        files: Iterable[object] | None = None,
        origin: Origin | None = None,
    ) -> "BoxedImages":
        """Return a data set of the `items`. The other arguments are those of `Dataset`."""
        return cls(items, None, classes, task="detect", files=files, origin=origin)

    def _hold(self, images: Iterable[BoxedImage], labels: None) -> None:
        """Store the images, which carry their own boxes.

        The base class's constructor calls this, with `labels` that are unused here. `most` is the greatest number of
        boxes in one image, which decides how far the training targets are padded.
        """
        self.items = list(images)
        self.most = max(len(item.boxes) for item in self.items)

    @property
    def labels(self) -> Any:  # type: ignore[override]
        """A list with an array for each image, whose rows are left, top, right, bottom and class."""
        # The last column, KIND, is dropped. It says whether a box is ordinary, marked as difficult, or a crowd.
        return [item.boxes[:, :KIND] for item in self.items]

    @property
    def counted_boxes(self) -> np.ndarray:
        """All the boxes but difficult ones and crowds, as rows of left, top, right, bottom, class and image number.

        These are the objects that a model is penalised for missing. Their last column, KIND, has the value COUNTS.
        Pascal VOC marks other objects as difficult, and COCO marks one box around many objects as a crowd.
        """
        tables = [np.zeros((0, BOX_COLUMNS))]
        for image_number, item in enumerate(self.items):
            boxes = item.boxes[item.boxes[:, KIND] == COUNTS]
            tables.append(np.column_stack([boxes[:, :KIND], np.full(len(boxes), image_number)]))
        return np.concatenate(tables)

    @property
    def strata(self) -> np.ndarray:
        """Each image's label for a stratified split: its class with the fewest boxes overall, or -1 if it has none."""
        box_counts = np.bincount(self.counted_boxes[:, CLASS_COLUMN].astype(int), minlength=len(self.classes or ()))
        rarest_classes = []
        for item in self.items:
            classes = item.boxes[:, CLASS_COLUMN].astype(int)
            rarest_classes.append(min(classes, key=lambda number: (box_counts[number], number), default=-1))
        return np.array(rarest_classes)

    def fingerprint(self) -> str:
        """Return a text that changes when any image, any box or their order does."""
        checksum = self.checksum([item.boxes for item in self.items])
        # Checkpoints store this text, so its wording must not change.
        return f"{len(self)} pictures with boxes, of up to {self.shape}, checksum {checksum:08x}"


def as_boxed(data: Dataset) -> BoxedImages:
    """Return the data set itself if it has boxes, and otherwise raise a DataError."""
    if not isinstance(data, BoxedImages):
        raise DataError(
            "to detect, the data needs boxes: Pascal VOC, COCO, YOLO, labelme, or a table with a row for each"
        )
    return data
