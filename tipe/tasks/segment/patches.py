"""Samples the random patches, with their masks, that a segmentation model trains on.

A pixel index numbers the pixels of the whole data set: row by row within an image, and one image after another.
"""

import functools
import math
from collections.abc import Iterable

import numpy as np

from tipe.data.arrays import as_batch
from tipe.data.dataset import Dataset
from tipe.data.labels.masks.dataset import MaskedImages
from tipe.data.splitting import scrambled
from tipe.support.threads import parallel_map
from tipe.tasks.segment.zooming import resized, resized_mask, zoomed_size

# An epoch has as many patches as would cover the images once, within these bounds and in whole batches.
FEWEST_PATCHES = 64
MOST_PATCHES = 960
BATCH = 16

RARE_PIXEL_SHARE = 0.05  # a class with less than this share of the pixels is rare
RARE_PATCH_SHARE = 1 / 3  # if there are rare classes, this share of the patches is put on them


def patches_in_an_epoch(pixel_count: int, size: tuple[int, ...]) -> int:
    """Return the number of patches of that `size` in an epoch.

    It is about as many as would cover the images' `pixel_count` pixels once, in whole batches and within fixed bounds.
    """
    batch_count = round(pixel_count / math.prod(size) / BATCH)
    return min(max(BATCH * batch_count, FEWEST_PATCHES), MOST_PATCHES)


class Patches:
    """A sampler of random patches. A patch depends only on the seed, the epoch and its own number in that epoch.

    Args:
        data: The images and masks to cut the patches from.
        size: A patch's height and width.
        seed: The seed of the patches' positions.
        class_numbers: The number to give each of a mask's 256 possible values. By default, they are unchanged.
        zoom: What the images are scaled by.

    Attributes:
        count: The number of patches in an epoch.
    """

    def __init__(
        self,
        data: MaskedImages,
        size: tuple[int, ...],
        seed: int = 0,
        class_numbers: np.ndarray | None = None,
        zoom: float = 1,
    ) -> None:
        """Index the pixels of all the images, and collect some pixels of each rare class to put patches on.

        A pixel index runs row by row through one image after another. `size` is a patch's height and width.
        `class_numbers` maps each of a mask's 256 values to the number that patches give it; by default, to itself.
        """
        self.data = data
        self.size = size
        self.extent = np.array(zoomed_size(size, 1 / zoom))  # the height and width that a patch covers in its image
        self.seed = seed
        self.class_numbers = np.arange(256, dtype=np.uint8) if class_numbers is None else class_numbers

        pixel_counts = [image.mask.size for image in data.items]
        self.image_ends = np.cumsum(pixel_counts)  # as pixel indices
        self.image_starts = self.image_ends - pixel_counts
        self.pixel_count = self.image_ends[-1]

        self.count = patches_in_an_epoch(self.pixel_count, tuple(self.extent))

        self.rare_class_pixels = []  # an array of pixel indices for each rare class
        for class_number, class_pixel_count in enumerate(data.counts):  # the number of pixels of each class
            if 0 < class_pixel_count < RARE_PIXEL_SHARE * data.counts.sum():
                self.rare_class_pixels.append(self._some_pixels_of(class_number))

    def _some_pixels_of(self, class_number: int) -> np.ndarray:
        """Return the indices of some pixels of one class, from all the images that have it.

        An index runs row by row through one image after another. `spots` picks evenly spaced pixels of the class in one
        image, as indices within that image.
        """
        images = zip(self.data.items, self.image_starts, strict=True)
        return np.concatenate([start + image.spots(class_number) for image, start in images])

    def patch(self, epoch: int, number: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the CHW pixels and the mask of the patch with that `number` in an epoch.

        The patch is put at a random offset around a random pixel, which is sometimes one of a rare class. It is then
        shifted to lie within the image, so that the image's edges get their share of the patches.
        """
        # Five hashed numbers that depend only on the seed, the epoch and the patch, so that a run is repeatable. Each
        # patch has 8 inputs of the hash to itself. The last argument picks an independent stream for each epoch, and
        # 2**32 sets those apart from the seed's other streams.
        random_bits = scrambled(8 * number + np.arange(5), self.seed, 2**32 + epoch)
        draws = (random_bits >> np.uint64(11)) / 2.0**53  # uniform in [0, 1), from the 53 bits that a float holds
        pixel_draw, rare_draw, class_draw = draws[:3]
        offset_draws = draws[3:]

        if self.rare_class_pixels and rare_draw < RARE_PATCH_SHARE:
            candidates = self.rare_class_pixels[int(class_draw * len(self.rare_class_pixels))]
            pixel_index = candidates[int(pixel_draw * len(candidates))]
        else:
            pixel_index = int(pixel_draw * self.pixel_count)

        # A pixel index runs row by row through one image after another.
        image_number = int(np.searchsorted(self.image_ends, pixel_index, "right"))
        image = self.data.items[image_number]
        row_and_column = divmod(pixel_index - self.image_starts[image_number], image.mask.shape[1])
        corner = row_and_column - (offset_draws * self.extent).astype(int)
        last_corner = (image.mask.shape - self.extent).clip(0)
        top, left = corner.clip(0, last_corner)
        pixels, mask = image.window(top, left, *self.extent)
        if mask.shape != self.size:
            pixels = resized(pixels, self.size)
            mask = resized_mask(mask, self.size)
        return pixels, self.class_numbers[mask]  # in the network's class numbers

    def batch(self, epoch: int, numbers: Iterable[int]) -> tuple[np.ndarray, np.ndarray]:
        """Return the NCHW images and the NHW masks of the patches with those `numbers` in an epoch."""
        patches = list(parallel_map(functools.partial(self.patch, epoch), numbers))
        images = np.stack([pixels for pixels, _ in patches])
        masks = np.stack([mask for _, mask in patches])
        return as_batch(images), masks

    def sample(self, count: int) -> Dataset:
        """Return the first `count` patches of epoch 0 as an ordinary data set, whose labels are their masks."""
        images, masks = self.batch(0, range(count))
        return Dataset(images, masks)
