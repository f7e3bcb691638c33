"""Checks and conversions for the arrays of images and labels that go into a model."""

import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tipe.errors import ArgumentError, DataError, ShapeError

BATCH_TYPES = (np.dtype(np.float32), np.dtype(np.uint8))  # the types that kernels read
UNKNOWN = -1  # a binary target of this value marks an unknown label, which adds no loss
FEWEST_FLAT_PIXELS = 64  # from this size on, a flat row may well be an image
SUM_TOLERANCE = 1e-2  # within which probabilities must add up to 1


def without_torch(values: Any) -> Any:
    """Return a PyTorch tensor as NumPy takes it: detached, and not bfloat16. Other values stay as they are."""
    if not hasattr(values, "requires_grad"):
        return values
    tensor = values.detach()
    return tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor


def as_array(values: object, what: str) -> np.ndarray:
    """Return `values` as an array of numbers with at least one axis, or raise a DataError that calls them `what`."""
    try:
        array = np.asarray(without_torch(values))
    except (TypeError, RuntimeError) as error:  # as from a list of tensors that require gradients
        raise DataError(f"the {what} cannot be made into an array: {error}") from None
    except ValueError as error:
        raise DataError(f"the {what} are not all the same shape: {error}") from None
    if array.dtype.kind not in "biuf" or not array.ndim:
        raise DataError(f"the {what} must be an array of numbers, not {array.dtype} of shape {array.shape}")
    return array


def as_images(values: object) -> np.ndarray:
    """Return `values` as an array of floats or uint8. Any other type is refused, because its scale is unclear."""
    images = as_array(values, "images")
    if images.dtype.kind != "f" and images.dtype != np.uint8:
        raise DataError(
            f"the images are {images.dtype}, so their scale is unclear: "
            "convert them to uint8 (to be divided by 255) or to floats (taken as they are)"
        )
    return images


def as_float32(array: np.ndarray) -> np.ndarray:
    """Return the array as contiguous float32, without a copy if it is that already."""
    with np.errstate(over="ignore"):  # a value that overflows is refused later, as an infinity
        return np.ascontiguousarray(array, np.float32)


def as_floats(images: np.ndarray) -> np.ndarray:
    """Return a float32 copy of the images. uint8 is divided by 255."""
    return images / np.float32(255) if images.dtype == np.uint8 else images.astype(np.float32)


def is_byte_image(targets: np.ndarray) -> bool:
    """Return whether a batch of targets is uint8 images, which are to be divided by 255 as inputs are.

    Short rows are not, since they hold labels or counts. Nor are arrays of only 0 and 1, which are masks.
    """
    has_image_shape = targets.ndim > 2 or (targets.ndim == 2 and targets.shape[1] >= FEWEST_FLAT_PIXELS)
    return targets.dtype == np.uint8 and has_image_shape and bool(targets.max(initial=0) > 1)


def as_targets(targets: np.ndarray) -> np.ndarray:
    """Return a batch of targets as contiguous float32. uint8 images are divided by 255, and nothing else is."""
    return as_float32(as_floats(targets) if is_byte_image(targets) else targets)


def as_batch(images: np.ndarray) -> np.ndarray:
    """Return the images in the form that kernels read: contiguous, and uint8 or float32."""
    return np.ascontiguousarray(images) if images.dtype in BATCH_TYPES else as_float32(images)


def stacked(arrays: list[np.ndarray]) -> Any:
    """Return the arrays stacked along a new first axis, or the list itself if their shapes differ."""
    shapes = {array.shape for array in arrays}
    return np.stack(arrays) if len(shapes) == 1 else arrays


def class_numbers(labels: object, classes: int) -> np.ndarray:
    """Return labels of shape (N,) or (N, 1) as int64 of shape (N,).

    Raises:
        DataError: If a label is not a whole number from 0 to `classes` - 1.
    """
    numbers = as_array(labels, "labels")
    if numbers.ndim != 1 and numbers.shape[1:] != (1,):
        raise DataError(f"expected one class number for each image, found labels of shape {numbers.shape}")
    numbers = numbers.reshape(-1)
    is_valid = (numbers >= 0) & (numbers < classes)
    if numbers.dtype.kind == "f":
        is_valid &= numbers == np.floor(numbers)
    if not is_valid.all():
        sample = np.argmin(is_valid)
        raise DataError(
            f"the label of sample {sample} is {numbers[sample]}, out of range: "
            f"with {classes} classes, labels are whole numbers from 0 to {classes - 1}"
        )
    return numbers.astype(np.int64, copy=False)


def dense_targets(labels: np.ndarray, size: int) -> np.ndarray:
    """Return class numbers as one-hot rows of that `size`. Labels that are rows already stay as they are."""
    return labels if labels.ndim == 2 else (labels[:, None] == np.arange(size)).astype(np.float32)


def are_distributions(labels: np.ndarray) -> np.ndarray:
    """Return whether each row holds probabilities that add up to 1."""
    return (labels.min(axis=1) >= 0) & (np.abs(labels.sum(axis=1) - 1) < SUM_TOLERANCE)


def class_numbers_of(labels: np.ndarray) -> np.ndarray:
    """Return the class number of each label, which is one already or else a one-hot or soft row."""
    return labels if labels.ndim == 1 else labels.argmax(axis=1)


def names_in(what: str, names: object) -> tuple[str, ...] | None:
    """Return a user's list of names as a tuple of strings, or None for None. An error calls the argument `what`."""
    if names is None:
        return None
    if isinstance(names, bytes) or not isinstance(names, Iterable):
        raise ArgumentError(f"{what} must be a list of names, not {names!r:.80}")
    return tuple(map(str, names))


def match_classes(classes: Sequence[str], known_classes: Sequence[str]) -> np.ndarray | None:
    """Return the index of each of `classes` in `known_classes`, or None if they are different classes.

    Classes match by name. If one list is just "0", "1", ... and the other has as many real names, they match in order.
    """
    # macOS and Linux store accents differently, so a known name also matches in its composed form.
    index_of = {unicodedata.normalize("NFC", name): index for index, name in enumerate(known_classes)}
    index_of |= {name: index for index, name in enumerate(known_classes)}
    if all(name in index_of for name in classes):
        return np.array([index_of[name] for name in classes], np.int64)
    if len(classes) != len(known_classes):
        return None
    plain_numbers = [str(number) for number in range(len(classes))]
    # Either list may be the one that has only numbers.
    for numbers, names in [(classes, known_classes), (known_classes, classes)]:
        if list(numbers) == plain_numbers and not any(name.isdigit() for name in names):
            return np.arange(len(classes))
    return None


def visible_bytes(image: np.ndarray) -> np.ndarray:
    """Return one CHW image ready to be drawn: as uint8, with one channel or three."""
    return (255 * visible(image[None])[0]).round().astype(np.uint8)


def visible(images: np.ndarray) -> np.ndarray:
    """Return NCHW or NHW images ready to be drawn: as NCHW floats from 0 to 1, with one channel or three.

    Images with 3 or 4 channels keep the first three, and any others only the first. If some values lie outside 0 to 1,
    the whole batch is rescaled to fit.
    """
    if images.ndim not in (3, 4):
        raise ShapeError(f"only images can be drawn, not samples of shape {images.shape[1:]}")
    if images.ndim == 3:
        images = images[:, None]
    channels = 3 if images.shape[1] in (3, 4) else 1
    white = 255 if images.dtype == np.uint8 else 1
    images = images[:, :channels] / white
    low = images.min(initial=0)
    high = images.max(initial=1)
    return (images - low) / (high - low)
