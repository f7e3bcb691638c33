"""Pictures of any sizes, each with a mask, which are read a window at a time."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

from tipe.data.arrays import as_batch, stacked
from tipe.data.dataset import Dataset, pick
from tipe.errors import DataError
from tipe.support.memory import bands, copied

IGNORED = 255  # in a mask: a pixel that is neither learned from nor tested on
SPOTS = 64  # pixels of each class in a band, at most, that a patch may be centred on


@dataclass(frozen=True, eq=False)
class MaskedImage:
    """A CHW `picture`, and a `mask` of its class numbers as bytes."""

    picture: np.ndarray
    mask: np.ndarray

    def window(self, top: int, left: int, height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
        """Copies of both. Past the picture's far edges it is mirrored, and its mask is ignored."""
        rows, columns = slice(top, top + height), slice(left, left + width)
        picture, mask = copied(self.picture[:, rows, columns]), copied(self.mask[rows, columns])
        if mask.shape == (height, width):
            return picture, mask
        rest = [(0, height - mask.shape[0]), (0, width - mask.shape[1])]
        return np.pad(picture, [(0, 0), *rest], "symmetric"), np.pad(mask, rest, constant_values=IGNORED)

    def middle(self, side: int) -> "MaskedImage":
        """At most so many pixels each way."""
        top, left = (max(0, (size - side) // 2) for size in self.mask.shape)
        rows, columns = slice(top, top + side), slice(left, left + side)
        return MaskedImage(self.picture[:, rows, columns], self.mask[rows, columns])

    def mask_bands(self) -> Iterator[tuple[slice, np.ndarray]]:
        return ((rows, copied(self.mask[rows])) for rows in bands(self.mask.shape))

    @functools.cached_property
    def counts(self) -> np.ndarray:
        """The pixels of each byte."""
        return np.sum([np.bincount(band.ravel(), minlength=256) for _, band in self.mask_bands()], axis=0)

    def spots(self, number: int) -> np.ndarray:
        """Some pixels of a class, from all over the picture, as places in the flat mask."""
        found = [np.zeros(0, np.int64)]
        if not self.counts[number]:
            return found[0]
        for rows, band in self.mask_bands():
            places = np.flatnonzero(band == number)
            found.append(rows.start * band.shape[1] + places[:: 1 + len(places) // SPOTS])
        return np.concatenate(found)


class MaskedImages(Dataset):
    """The data of the task `segment`. `images` and `labels`, which are the masks, are lists if their sizes differ."""

    is_uniform = False

    @classmethod
    def of(cls, items: Sequence[MaskedImage], classes: Any, files: Iterable[object] | None = None) -> "MaskedImages":
        return cls([scene.picture for scene in items], [s.mask for s in items], classes, task="segment", files=files)

    def _hold(self, images: Any, labels: Any) -> None:
        self.items = list(map(MaskedImage, images, labels))

    @property
    def labels(self) -> Any:  # type: ignore[override]
        return stacked([scene.mask for scene in self.items])

    @property
    def images(self) -> Any:
        return self.read(slice(None))

    @property
    def shape(self) -> tuple[int, ...]:
        """The channels, and the greatest height and width."""
        return tuple(map(max, zip(*(scene.picture.shape for scene in self.items), strict=True)))

    @property
    def counts(self) -> np.ndarray:
        """The pixels of each class."""
        return sum((scene.counts for scene in self.items), np.zeros(256, np.int64))[: len(self.classes or ())]

    @property
    def has_ignored(self) -> bool:
        return any(scene.counts[IGNORED] for scene in self.items)

    def __len__(self) -> int:
        return len(self.items)

    def read(self, rows: Any) -> Any:
        places = pick(np.arange(len(self)), rows)
        return stacked([self.items[i].picture for i in places]) if places.ndim else self.items[places].picture

    def _keep(self, places: np.ndarray) -> None:
        self.items = [self.items[place] for place in places]

    @property
    def strata(self) -> np.ndarray:
        return np.zeros(len(self), int)

    def fingerprint(self) -> str:
        checksum = 0
        for scene in self.items:
            for rows, band in scene.mask_bands():
                checksum = zlib_ng.crc32(
                    band.data, zlib_ng.crc32(as_batch(copied(scene.picture[:, rows])).data, checksum)
                )
        return f"{len(self)} pictures with masks, of up to {self.shape}, checksum {checksum:08x}"


def as_masked(data: Dataset, classes: int | None = None, has_white: bool = True) -> MaskedImages:
    """From arrays: NCHW images, and masks of class numbers, of which there are `classes`.

    Of two, the second may be 255 if the set `has_white`. That is judged by all of the set that `data` is a part of.
    """
    if isinstance(data, MaskedImages):
        return data
    masks, shape = data.labels, data.shape
    if len(shape) != 3 or masks.shape[1:] not in [shape[1:], (1, *shape[1:])]:
        raise DataError(f"expected NCHW images and masks of their size, found {(len(data), *shape)} and {masks.shape}")
    values = set(np.unique(data.all_labels).tolist())
    classes = classes or len(data.classes or ()) or max(2, 1 + int(max(values - {IGNORED}, default=0)))
    if wrong := values - {*range(classes), IGNORED}:
        raise DataError(f"a mask holds {min(wrong)}; expected class numbers below {classes}, or {IGNORED} to ignore")
    if has_white and classes == 2 and values == {0, IGNORED}:  # black and white, as in files
        masks = masks > 0
    items = map(MaskedImage, map(data.read, range(len(data))), masks.astype(np.uint8).reshape(-1, *shape[1:]))
    return MaskedImages.of(list(items), data.classes or map(str, range(classes)), data.files)
