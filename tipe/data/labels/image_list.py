"""`ImageList`: the base of the data sets whose images may differ in size, as those with masks or boxes do."""

from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from tipe.data.arrays import stacked
from tipe.data.dataset import Dataset, Rows, pick


class HasPixels(Protocol):
    """An image together with its labels."""

    @property
    def pixels(self) -> np.ndarray:
        """The CHW image."""


Item = TypeVar("Item", bound=HasPixels)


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
