"""The data set for segmentation: images of any sizes, each with a mask, which are read a window at a time."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

from tipe.data.arrays import as_batch, stacked
from tipe.data.dataset import Dataset, Origin
from tipe.data.labels.image_list import ImageList
from tipe.errors import DataError
from tipe.support.memory import bands, copy_and_release

IGNORED = 255  # in a mask: a pixel that is neither trained on nor scored
MAX_SPOTS_PER_BAND = 64  # pixels of each class, in a band of rows, that a training patch may be centred on


@dataclass(frozen=True, eq=False)
class MaskedImage:
    """An image's CHW `pixels`, and its (H, W) `mask` of class numbers as uint8. Both may be memory-mapped."""

    pixels: np.ndarray
    mask: np.ndarray

    def window(self, top: int, left: int, height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
        """Return copies of a rectangle of the pixels and of the mask.

        Past the image's bottom or right edge, the pixels are mirrored and the mask is IGNORED.
        """
        rows = slice(top, top + height)
        columns = slice(left, left + width)
        pixels = copy_and_release(self.pixels[:, rows, columns])
        mask = copy_and_release(self.mask[rows, columns])
        if mask.shape == (height, width):
            return pixels, mask
        padding = [(0, height - mask.shape[0]), (0, width - mask.shape[1])]
        return np.pad(pixels, [(0, 0), *padding], "symmetric"), np.pad(mask, padding, constant_values=IGNORED)

    def middle(self, side: int) -> "MaskedImage":
        """Return a centre crop of the image and its mask, at most `side` pixels each way, without a copy."""
        height, width = self.mask.shape
        top = max(0, (height - side) // 2)
        left = max(0, (width - side) // 2)
        rows = slice(top, top + side)
        columns = slice(left, left + side)
        return MaskedImage(self.pixels[:, rows, columns], self.mask[rows, columns])

    def mask_bands(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield the mask a band at a time, as the band's rows and a copy of it, so a large one needs little memory."""
        for rows in bands(self.mask.shape):
            yield rows, copy_and_release(self.mask[rows])

    @functools.cached_property
    def counts(self) -> np.ndarray:
        """The number of pixels in the mask with each value from 0 to 255."""
        return np.sum([np.bincount(band.ravel(), minlength=256) for _, band in self.mask_bands()], axis=0)

    def spots(self, class_number: int) -> np.ndarray:
        """Return some pixels of a class, from all over the image, as indices into the flattened mask.

        Training patches are centred on them. Each band of rows gives at most MAX_SPOTS_PER_BAND, evenly spaced.
        """
        if not self.counts[class_number]:
            return np.zeros(0, np.int64)
        spots_by_band = []
        for rows, band in self.mask_bands():
            indices = np.flatnonzero(band == class_number)
            step = 1 + len(indices) // MAX_SPOTS_PER_BAND
            band_start = rows.start * band.shape[1]
            spots_by_band.append(band_start + indices[::step])
        return np.concatenate(spots_by_band, dtype=np.int64)


class MaskedImages(ImageList[MaskedImage]):
    """A data set for the task `segment`, whose images may differ in size.

    Attributes:
        items: Each image with its mask.
    """

    @classmethod
    def of(
        cls,
        items: Sequence[MaskedImage],
        classes: Iterable[str] | None,
        files: Iterable[object] | None = None,
        origin: Origin | None = None,
    ) -> "MaskedImages":
        """Return a data set of the `items`. The other arguments are those of `Dataset`."""
        images = [item.pixels for item in items]
        masks = [item.mask for item in items]
        return cls(images, masks, classes, task="segment", files=files, origin=origin)

    def _hold(self, images: Iterable[np.ndarray], labels: Iterable[np.ndarray]) -> None:
        """Store each image together with its label, which is its mask."""
        self.items = list(map(MaskedImage, images, labels))

    @property
    def labels(self) -> Any:  # type: ignore[override]
        """All the masks: an (N, H, W) array, or a list of (H, W) arrays if their sizes differ."""
        return stacked([item.mask for item in self.items])

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of channels, and the greatest height and width."""
        shapes = [item.pixels.shape for item in self.items]
        return tuple(max(sizes) for sizes in zip(*shapes, strict=True))

    @property
    def counts(self) -> np.ndarray:
        """The number of pixels of each class, in all the masks together."""
        totals = np.zeros(256, np.int64)
        for item in self.items:
            totals += item.counts
        return totals[: len(self.classes or ())]

    @property
    def has_ignored(self) -> bool:
        """Whether any mask has a pixel that is IGNORED, and so is neither trained on nor scored."""
        return any(item.counts[IGNORED] for item in self.items)

    @property
    def strata(self) -> np.ndarray:
        """A zero for each image, since a split of masks is not stratified by class."""
        return np.zeros(len(self), int)

    def fingerprint(self) -> str:
        """Return a text that changes when any image, any mask or their order does."""
        checksum = 0
        for item in self.items:
            for rows, mask_band in item.mask_bands():
                image_band = as_batch(copy_and_release(item.pixels[:, rows]))
                checksum = zlib_ng.crc32(image_band.data, checksum)
                checksum = zlib_ng.crc32(mask_band.data, checksum)
        # Checkpoints store this text, so its wording must not change.
        return f"{len(self)} pictures with masks, of up to {self.shape}, checksum {checksum:08x}"


def as_masked(data: Dataset, classes: int | None = None, has_white: bool = True) -> MaskedImages:
    """Return a data set as `MaskedImages`, converting it if it holds plain arrays.

    Args:
        data: NCHW images, whose labels are masks of class numbers, of shape (N, H, W) or (N, 1, H, W).
        classes: The number of classes. By default it follows from the data's class names, or else from its masks.
        has_white: Whether, with two classes, masks that hold only 0 and 255 are black and white, as in mask files.
            255 is then class 1, and not IGNORED. If `data` is a subset, the masks of the whole set are judged.
    """
    if isinstance(data, MaskedImages):
        return data
    masks = data.labels
    image_size = data.shape[1:]
    if len(data.shape) != 3 or masks.shape[1:] not in [image_size, (1, *image_size)]:
        images_shape = (len(data), *data.shape)
        raise DataError(f"expected NCHW images and masks of their size, found {images_shape} and {masks.shape}")

    values = set(np.unique(data.all_labels).tolist())
    class_count = classes or len(data.classes or ())
    if not class_count:
        highest_class = int(max(values - {IGNORED}, default=0))
        class_count = max(2, highest_class + 1)
    invalid_values = values - {*range(class_count), IGNORED}
    if invalid_values:
        raise DataError(
            f"a mask holds {min(invalid_values)}; expected class numbers below {class_count}, or {IGNORED} to ignore"
        )
    if has_white and class_count == 2 and values == {0, IGNORED}:
        masks = masks > 0

    masks = masks.astype(np.uint8).reshape(-1, *image_size)
    items = [MaskedImage(data.read(row), mask) for row, mask in enumerate(masks)]
    class_names = data.classes or [str(number) for number in range(class_count)]
    return MaskedImages.of(items, class_names, data.files)
