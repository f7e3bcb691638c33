"""Pictures of any sizes with their boxes, and the windows that a network sees of them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from zlib_ng import zlib_ng

from tipe.data.arrays import stacked
from tipe.data.dataset import Dataset, pick
from tipe.errors import DataError
from tipe.graph.preparation import PAD_GREY, TILE, Preparation
from tipe.support.memory import bands, copied
from tipe.tasks.segment.tiling import starts

KIND = 5  # a box is left, top, right, bottom, its class, and then whether it is difficult or a crowd


class View(NamedTuple):
    """A window whose corner lies at (left, top) of a picture, once that is scaled to `size`: a width and a height."""

    size: tuple[int, int]
    left: int
    top: int

    def placed(self, boxes: np.ndarray, original: tuple[int, int]) -> np.ndarray:
        """Corners in the pixels of the `original`, in the window's."""
        return boxes * np.tile(np.divide(self.size, original), 2) - (self.left, self.top) * 2

    def restored(self, boxes: np.ndarray, original: tuple[int, int]) -> np.ndarray:
        return ((boxes + (self.left, self.top) * 2) * np.tile(np.divide(original, self.size), 2)).clip(0, original * 2)


def views_of(record: Preparation, original: tuple[int, int]) -> list[View]:
    """The one that shows a picture of that width and height whole, or its tiles."""
    zoom = record.zoom if record.resize == TILE else min(record.width / original[0], record.height / original[1])
    width, height = (max(1, round(side * zoom)) for side in original)
    if record.resize == "stretch":
        width, height = record.width, record.height

    def corners(side: int, tile: int) -> list[int]:
        return starts(side, tile) if side > tile else [-((tile - side) // 2)]

    return [View((width, height), x, y) for y in corners(height, record.height) for x in corners(width, record.width)]


def window(picture: np.ndarray, view: View, record: Preparation) -> np.ndarray:
    """As if all of the CHW picture were scaled and then cut, on grey."""
    from PIL import Image

    grey = PAD_GREY if picture.dtype == np.uint8 else PAD_GREY / 255
    result = np.full((len(picture), record.height, record.width), grey, picture.dtype)
    corner, steps = np.array([view.left, view.top]), np.divide(picture.shape[:0:-1], view.size)
    low, high = corner.clip(0), np.minimum(np.add(corner, record.shape[:0:-1]), view.size)
    margin = 3 * steps.clip(1)  # for the widest filter
    start, end = (low * steps - margin).astype(int).clip(0), np.ceil(high * steps + margin).astype(int)
    part = copied(picture[:, start[1] : end[1], start[0] : end[0]])
    box = np.concatenate([low * steps - start, np.minimum(high * steps - start, part.shape[:0:-1])])
    (left, top), (right, bottom), method = low - corner, high - corner, Image.Resampling[record.interpolation.upper()]
    for plane, pixels in zip(result, part, strict=True):
        plane[top:bottom, left:right] = Image.fromarray(pixels).resize((right - left, bottom - top), method, tuple(box))
    return result


@dataclass(frozen=True, eq=False)
class BoxedImage:
    """CHW `pixels`, which may be stored smaller than the upright `size`. `boxes` are in the pixels of that."""

    pixels: np.ndarray
    boxes: np.ndarray
    size: tuple[int, int]  # width and height


class BoxedImages(Dataset):
    """The data of the task `detect`. `labels` has, for each picture, rows of left, top, right, bottom and class."""

    is_uniform = False

    @classmethod
    def of(cls, boxed: Sequence[BoxedImage], classes: Any, files: Iterable[object] | None = None) -> "BoxedImages":
        return cls(boxed, None, classes, task="detect", files=files)

    def _hold(self, images: Any, labels: Any) -> None:
        self.pictures: list[BoxedImage] = list(images)
        self.most = max(len(boxed.boxes) for boxed in self.pictures)  # in a picture of the set, which its parts keep

    @property
    def labels(self) -> Any:  # type: ignore[override]
        return [boxed.boxes[:, :KIND] for boxed in self.pictures]

    @property
    def images(self) -> Any:
        return self.read(slice(None))

    @property
    def shape(self) -> tuple[int, ...]:
        """The channels, and the greatest height and width."""
        return len(self.pictures[0].pixels), *(max(boxed.size[axis] for boxed in self.pictures) for axis in (1, 0))

    @property
    def scale(self) -> tuple[float, float] | None:
        """Of pixels that have more than 8 bits."""
        return self.preparation.scale if self.preparation else None

    @property
    def counted_boxes(self) -> np.ndarray:
        """The boxes that are held against a model, each with its picture's row in the place of its kind."""
        found = [
            np.c_[s.boxes[:, :KIND], np.full(len(s.boxes), i)][s.boxes[:, KIND] == 0]
            for i, s in enumerate(self.pictures)
        ]
        return np.concatenate([np.zeros((0, KIND + 1)), *found])

    @property
    def strata(self) -> np.ndarray:
        """The rarest class in each picture."""
        rarity = np.bincount(self.counted_boxes[:, 4].astype(int), minlength=len(self.classes or ()))
        return np.array(
            [min(boxed.boxes[:, 4].astype(int), key=lambda c: (rarity[c], c), default=-1) for boxed in self.pictures]
        )

    def __len__(self) -> int:
        return len(self.pictures)

    def read(self, rows: Any) -> Any:
        places = pick(np.arange(len(self)), rows)
        return stacked([self.pictures[i].pixels for i in places]) if places.ndim else self.pictures[places].pixels

    def _keep(self, places: np.ndarray) -> None:
        self.pictures = [self.pictures[place] for place in places]

    def fingerprint(self) -> str:
        checksum = 0
        for boxed in self.pictures:
            checksum = zlib_ng.crc32(boxed.boxes.tobytes(), checksum)
            for rows in bands(boxed.pixels.shape):
                checksum = zlib_ng.crc32(copied(boxed.pixels[:, rows]).tobytes(), checksum)
        return f"{len(self)} pictures with boxes, of up to {self.shape}, checksum {checksum:08x}"


def as_boxed(data: Dataset) -> BoxedImages:
    if not isinstance(data, BoxedImages):
        raise DataError(
            "to detect, the data needs boxes: Pascal VOC, COCO, YOLO, labelme, or a table with a row for each"
        )
    return data
