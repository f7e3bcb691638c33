"""Random patches of pictures with masks."""

import math
from typing import Any

import numpy as np

from tipe.data.arrays import as_batch
from tipe.data.dataset import Dataset
from tipe.data.labels.masks.dataset import MaskedImages
from tipe.data.splitting import scrambled

# An epoch has as many patches as would cover the pictures once, within these bounds and in whole batches.
FEWEST_PATCHES, MOST_PATCHES, BATCH = 64, 960, 16
RARE, SOUGHT = 0.05, 1 / 3  # if classes have under this share of the pixels, this share of the patches is put on them


class Patches:
    """A patch is a function of the seed, the epoch and its own number. `numbers` gives each class another."""

    def __init__(
        self, data: MaskedImages, size: tuple[int, ...], seed: int = 0, numbers: np.ndarray | None = None
    ) -> None:
        self.data, self.size, self.seed = data, np.array(size), seed
        self.numbers = np.arange(256, dtype=np.uint8) if numbers is None else numbers
        self.ends = np.cumsum([scene.mask.size for scene in data.items])
        self.count = min(max(BATCH * round(self.ends[-1] / math.prod(size) / BATCH), FEWEST_PATCHES), MOST_PATCHES)
        self.spots = [  # for each rare class, some of its pixels, numbered through all the pictures
            np.concatenate([end - s.mask.size + s.spots(number) for s, end in zip(data.items, self.ends, strict=True)])
            for number, pixels in enumerate(data.counts)
            if 0 < pixels < RARE * data.counts.sum()
        ]

    def patch(self, epoch: int, number: int) -> tuple[np.ndarray, np.ndarray]:
        """It lies anywhere around a random pixel, and is then moved into the picture: so the edges get their share."""
        draws = (scrambled(8 * number + np.arange(5), self.seed, 2**32 + epoch) >> np.uint64(11)) / 2.0**53
        pixel = int(draws[0] * self.ends[-1])
        if self.spots and draws[1] < SOUGHT:
            spots = self.spots[int(draws[2] * len(self.spots))]
            pixel = spots[int(draws[0] * len(spots))]
        row = int(np.searchsorted(self.ends, pixel, "right"))
        scene = self.data.items[row]
        place = divmod(pixel - self.ends[row] + scene.mask.size, scene.mask.shape[1])
        top, left = (place - (draws[3:] * self.size).astype(int)).clip(0, (scene.mask.shape - self.size).clip(0))
        picture, mask = scene.window(top, left, *self.size)
        return picture, self.numbers[mask]

    def batch(self, epoch: int, numbers: Any) -> tuple[np.ndarray, np.ndarray]:
        pictures, masks = zip(*(self.patch(epoch, number) for number in numbers), strict=True)
        return as_batch(np.stack(pictures)), np.stack(masks)

    def sample(self, count: int) -> Dataset:
        """A plain set of fixed patches."""
        return Dataset(*self.batch(0, range(count)))
