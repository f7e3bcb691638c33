"""`ImageList`: the base of the data sets whose images may differ in size, as those with masks, boxes or points do."""

from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from zlib_ng import zlib_ng

from tipe.data.arrays import stacked
from tipe.data.dataset import Dataset, Rows, pick
from tipe.support.memory import bands, copy_and_release


class HasPixels(Protocol):
    """An image together with its labels."""

    @property
    def pixels(self) -> np.ndarray:
        """The CHW image."""


class HasSize(HasPixels, Protocol):
    """An image that may be stored smaller than it is."""

    @property
    def size(self) -> tuple[int, int]:
        """The width and height of the original image, upright."""


Item = TypeVar("Item", bound=HasPixels)
SizedItem = TypeVar("SizedItem", bound=HasSize)


class ImageList(Dataset, Generic[Item]):
    """A data set that holds a list of `items`, each an image with its labels. A subclass fills the list in `_hold`."""

    is_uniform = False
    items: list[Item]

    def __len__(self) -> int:
        return len(self.items)

    @property
    def images(self) -> Any:
        """All the images: an NCHW array, or a list of CHW arrays if their sizes differ."""
        return self.read(slice(None))

    def read(self, rows: Rows) -> Any:
        """Return one CHW image for a row number. For several rows, return an NCHW array, or a list if sizes differ."""
        numbers = pick(np.arange(len(self)), rows)
        if not numbers.ndim:
            return self.items[numbers].pixels
        return stacked([self.items[number].pixels for number in numbers])

    def _keep(self, rows: np.ndarray) -> None:
        """Narrow the items down to those row numbers."""
        self.items = [self.items[row] for row in rows]


class ResizableImages(ImageList[SizedItem]):
    """A list of images whose labels are coordinates, so that the pixels may be stored at any size."""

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

    def checksum(self, labels: list[np.ndarray]) -> int:
        """Return a checksum of all the images, each with its array of `labels`."""
        checksum = 0
        for item, label in zip(self.items, labels, strict=True):
            checksum = zlib_ng.crc32(label.tobytes(), checksum)
            # A band of rows at a time, so that a large memory-mapped image needs little memory.
            for rows in bands(item.pixels.shape):
                checksum = zlib_ng.crc32(copy_and_release(item.pixels[:, rows]).tobytes(), checksum)
        return checksum
