"""The data set for detection: images of any sizes with their boxes, and the windows that a network sees of them.

A box is a row of six numbers: left, top, right, bottom, class, and kind. The kind is COUNTS, DIFFICULT or CROWD.
A window is a cut-out of a scaled image that has the size of the network's input. A `View` says where it lies.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from zlib_ng import zlib_ng

from tipe.data.dataset import Dataset, Origin
from tipe.data.labels.image_list import ImageList
from tipe.errors import DataError
from tipe.graph.preparation import PAD_GREY, TILE, Preparation
from tipe.support.chunks import tile_starts
from tipe.support.memory import bands, copy_and_release

# The kinds of box. A model that misses an object is penalised only if its kind is COUNTS.
COUNTS = 0
DIFFICULT = 1  # as Pascal VOC marks an object
CROWD = 2  # as COCO marks many objects in one box

CLASS_COLUMN = 4
KIND = 5  # the column that holds a box's kind
BOX_COLUMNS = 6

WIDEST_FILTER_RADIUS = 3  # pixels, which Lanczos resampling reads on each side


class View(NamedTuple):
    """The position of a window in a scaled image.

    Attributes:
        size: The width and height that the image is scaled to.
        left: The window's left edge in the scaled image. It is negative if the window is padded there.
        top: The window's top edge, likewise.
    """

    size: tuple[int, int]
    left: int
    top: int

    def placed(self, boxes: np.ndarray, original: tuple[int, int]) -> np.ndarray:
        """Convert (N, 4) box corners from the pixels of an image, of `original` width and height, to the window's.

        The image is scaled to `size`, and the window is the cut-out of that from `left` and `top` which a network sees.
        """
        zoom = np.tile(np.divide(self.size, original), 2)
        offset = (self.left, self.top, self.left, self.top)
        return boxes * zoom - offset

    def restored(self, boxes: np.ndarray, original: tuple[int, int]) -> np.ndarray:
        """Convert (N, 4) box corners from the window's pixels to the image's, clipped to its `original` size.

        The window is the cut-out, from `left` and `top`, of the image scaled to `size`. Sizes are a width and a height.
        """
        zoom = np.tile(np.divide(original, self.size), 2)
        offset = (self.left, self.top, self.left, self.top)
        width, height = original
        return ((boxes + offset) * zoom).clip(0, (width, height, width, height))


def views_of(preparation: Preparation, original: tuple[int, int]) -> list[View]:
    """Return the views that cover an image of `original` width and height: one for all of it, or one for each tile.

    A view is a window as large as the network's input. It holds the size that the image is scaled to, and the window's
    top left corner in the scaled image. With tiles the scale is `preparation.zoom`. Otherwise the image is stretched,
    or scaled to fit inside.
    """
    original_width, original_height = original
    if preparation.resize == TILE:
        zoom = preparation.zoom
    else:
        zoom = min(preparation.width / original_width, preparation.height / original_height)
    if preparation.resize == "stretch":
        width = preparation.width
        height = preparation.height
    else:
        width = max(1, round(original_width * zoom))
        height = max(1, round(original_height * zoom))
    lefts = window_starts(width, preparation.width)
    tops = window_starts(height, preparation.height)
    return [View((width, height), left, top) for top in tops for left in lefts]


def window_starts(image_side: int, window_side: int) -> list[int]:
    """Return where the windows start along one axis: overlapping tiles, or one window with the image in its middle."""
    if image_side > window_side:
        return tile_starts(image_side, window_side)
    padding = (window_side - image_side) // 2
    return [-padding]


def window(image: np.ndarray, view: View, preparation: Preparation) -> np.ndarray:
    """Return the window that a `view` shows of a CHW image, at the preparation's size and padded with grey.

    The result is as if the whole image were scaled to `view.size` and then cut from `view.left` and `view.top`, but
    only the region that is needed is read.
    """
    from PIL import Image

    # Each of these arrays is (x, y). First comes the region of the scaled image that lies inside the window.
    window_corner = np.array([view.left, view.top])
    scaled_start = window_corner.clip(0)
    scaled_end = np.minimum(np.add(window_corner, (preparation.width, preparation.height)), view.size)

    # The same region in the stored pixels, with a margin for the resampling filter.
    stored_per_scaled = np.divide((image.shape[2], image.shape[1]), view.size)
    stored_start = scaled_start * stored_per_scaled
    stored_end = scaled_end * stored_per_scaled
    margin = WIDEST_FILTER_RADIUS * stored_per_scaled.clip(1)
    crop_start = (stored_start - margin).astype(int).clip(0)
    crop_end = np.ceil(stored_end + margin).astype(int)
    crop = copy_and_release(image[:, crop_start[1] : crop_end[1], crop_start[0] : crop_end[0]])
    end_in_crop = np.minimum(stored_end - crop_start, (crop.shape[2], crop.shape[1]))
    box_in_crop = tuple(np.concatenate([stored_start - crop_start, end_in_crop]))

    left, top = scaled_start - window_corner
    right, bottom = scaled_end - window_corner
    resampling = Image.Resampling[preparation.interpolation.upper()]
    grey = PAD_GREY if image.dtype == np.uint8 else PAD_GREY / 255
    result = np.full((len(image), preparation.height, preparation.width), grey, image.dtype)
    for channel, pixels in enumerate(crop):
        scaled = Image.fromarray(pixels).resize((right - left, bottom - top), resampling, box_in_crop)
        result[channel, top:bottom, left:right] = scaled
    return result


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


class BoxedImages(ImageList[BoxedImage]):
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
    def shape(self) -> tuple[int, ...]:
        """The number of channels, and the greatest height and width of the original images."""
        channels = len(self.items[0].pixels)
        width = max(item.size[0] for item in self.items)
        height = max(item.size[1] for item in self.items)
        return channels, height, width

    @property
    def scale(self) -> tuple[float, float] | None:
        """The pixel values that became 0 and 1, if the images have over 8 bits."""
        return self.preparation.scale if self.preparation else None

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
        checksum = 0
        for item in self.items:
            checksum = zlib_ng.crc32(item.boxes.tobytes(), checksum)
            # A band of rows at a time, so that a large memory-mapped image needs little memory.
            for rows in bands(item.pixels.shape):
                checksum = zlib_ng.crc32(copy_and_release(item.pixels[:, rows]).tobytes(), checksum)
        # Checkpoints store this text, so its wording must not change.
        return f"{len(self)} pictures with boxes, of up to {self.shape}, checksum {checksum:08x}"


def as_boxed(data: Dataset) -> BoxedImages:
    """Return the data set itself if it has boxes, and otherwise raise a DataError."""
    if not isinstance(data, BoxedImages):
        raise DataError(
            "to detect, the data needs boxes: Pascal VOC, COCO, YOLO, labelme, or a table with a row for each"
        )
    return data
