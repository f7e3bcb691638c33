"""What every reader gives, and how it becomes a data set: NCHW images, numbered classes and a test part."""

import math
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tipe.dataset import Dataset, as_array
from tipe.errors import DataError
from tipe.model.layout import channels_last

TEST_FRACTION = 0.2
PART_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "validation"),
    **dict.fromkeys(["test", "testing", "t10k"], "test"),
}


@dataclass(frozen=True)
class Part:
    """Images and labels as a file holds them. `classes` names the labels, if the source does."""

    source: object  # for messages
    images: np.ndarray
    labels: np.ndarray | None
    classes: Sequence[str] | None = None


@dataclass(frozen=True)
class Data:
    """A data set's parts. `validation` is None unless the source has one; `train.split` makes one."""

    train: Dataset
    test: Dataset
    validation: Dataset | None = None
    unsplit: Dataset | None = None  # all of a source that had no parts, and that `test` was split from

    @property
    def classes(self) -> tuple[str, ...] | None:
        """The name of each class. None where the labels are targets instead."""
        return self.train.classes


def natural(name: str) -> tuple[list[Any], str]:
    """A sort key that puts 9 before 10."""
    return [int(piece) if i % 2 else piece for i, piece in enumerate(re.split("([0-9]{1,18})", name))], name


def part_named(name: str) -> str | None:
    """The part that a name such as mnist_train.csv or seg_test stands for."""
    words = {PART_NAMES[word] for word in re.split("[^a-z0-9]", name.lower()) if word in PART_NAMES}
    return words.pop() if len(words) == 1 else None


def nchw(images: Any, source: object) -> np.ndarray:
    """A view of images that may be flat, lack a channel axis or have it last. Wider integers become bytes."""
    images = as_array(images, f"images in {source}")
    if not images.size:
        raise DataError(f"{source} is empty: its images have the shape {images.shape}")
    if images.dtype.kind != "f" and images.dtype != np.uint8:
        if not 0 <= images.min() <= images.max() <= 255:
            raise DataError(f"the pixels in {source} run from {images.min()} to {images.max()}, not from 0 to 255")
        images = images.astype(np.uint8) * np.uint8(255 if images.max() == 1 else 1)
    elif images.dtype.kind == "f" and not np.isfinite([images.min(), images.max()]).all():
        sample = next(i for i, image in enumerate(images) if not np.isfinite(image).all())
        raise DataError(f"sample {sample} of {source} holds NaN or an infinity")
    if images.ndim == 2 and (side := math.isqrt(images.shape[1])) ** 2 == images.shape[1]:
        images = images.reshape(-1, side, side)
    if images.ndim not in (3, 4):
        raise DataError(f"expected images of shape (N, H, W), NCHW or NHWC in {source}, found {images.shape}")
    if images.ndim == 3:
        return images[:, None]
    return images.transpose(0, 3, 1, 2) if channels_last(images.shape[1:]) else images


def plain_labels(part: Part) -> np.ndarray:
    """Whole numbers or names, one for each image; or else targets, as they are."""
    labels = np.asarray(part.labels)
    if labels.shape[:1] != (len(part.images),):
        raise DataError(f"{part.source} has {len(part.images):,} images but {len(np.atleast_1d(labels)):,} labels")
    if labels.dtype.kind in "SU":
        return np.strings.decode(labels.ravel(), errors="replace") if labels.dtype.kind == "S" else labels.ravel()
    labels = as_array(labels, f"labels in {part.source}")
    if not np.isfinite(labels).all():
        raise DataError(f"the label of sample {np.argwhere(~np.isfinite(labels))[0, 0]} in {part.source} is not finite")
    if labels.size == len(labels) and (labels == np.rint(labels)).all():
        return labels.ravel().astype(np.int64)
    if labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all():
        return labels.argmax(axis=1)
    return labels.astype(np.float32)


def numbered(labels: list[np.ndarray]) -> tuple[list[np.ndarray], Sequence[str] | None]:
    """Each part's class numbers, and the classes. Labels that can serve as class numbers stay as they are."""
    if any(part.dtype.kind == "f" for part in labels):
        return labels, None
    if all(part.dtype.kind == "i" for part in labels):
        found = np.unique(np.concatenate(labels))
        if found[0] >= 0 and found[-1] < max(256, 2 * len(found)):
            return labels, [str(number) for number in range(found[-1] + 1)]
    names = [part.astype(str).tolist() for part in labels]
    places = {name: place for place, name in enumerate(sorted(set().union(*names), key=natural))}
    return [np.array([places[name] for name in part]) for part in names], list(places)


def assemble(parts: Mapping[str, Part], seed: int) -> Data:
    """Without a test part, the validation part serves as one, or else one is split off."""
    labelled = {name: part for name, part in parts.items() if part.labels is not None}
    for name in parts.keys() - labelled.keys():
        if name == "train" or not labelled:
            raise DataError(f"{parts[name].source} has images but no labels, so it can only be used to predict")
        warnings.warn(f"{parts[name].source} has no labels, so it is left out", stacklevel=3)
    first = next(iter(labelled.values()))
    for part in labelled.values():
        if (part.images.shape[1:], part.images.dtype.kind) != (first.images.shape[1:], first.images.dtype.kind):
            kinds = [f"{p.source} has {p.images.dtype} images of shape {p.images.shape[1:]}" for p in (first, part)]
            raise DataError(", but ".join(kinds))
    labels, classes = [plain_labels(part) for part in labelled.values()], first.classes
    if classes is None:
        labels, classes = numbered(labels)
    sets = {}
    for (name, part), numbers in zip(labelled.items(), labels, strict=True):
        try:
            sets[name] = Dataset(part.images, numbers, classes)
        except DataError as error:
            raise DataError(f"{part.source}: {error}") from None
    if len(sets) == 1:
        (whole,) = sets.values()
        return Data(*whole.split(TEST_FRACTION, seed), unsplit=whole)
    if "train" not in sets:
        raise DataError(f"there is no training part beside {first.source}")
    return Data(
        sets["train"], sets.get("test") or sets["validation"], sets.get("validation") if "test" in sets else None
    )
