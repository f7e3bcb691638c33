"""Tells whether mirroring an image would falsify the classes of the objects in it, as of left and right arrows."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tipe.support.memory import copy_and_release
from tipe.tasks.choices import Choices

SIDE = 12  # pixels of the crops that are compared
MOST_OBJECTS = 800
FEWEST_OF_A_CLASS = 5
NEIGHBOURS = 3
POSITION_WEIGHT = 1.5  # being half an image apart then counts a little less than looking wholly different
RECOGNISED_SHARE = 0.6  # of a class's objects, from which their neighbours say something about it
CONFUSED_SHARE = 0.5  # of those, from which mirroring is taken to change the class
AS_CLOSE = 1.5  # times the usual distance to a neighbour. A mirrored object that is farther resembles nothing
SIDE_WORDS = {"left", "right", "lh", "rh", "clockwise", "anticlockwise", "counterclockwise"}


class LabelledObject(NamedTuple):
    """An object in a CHW `image`. Its `box` is left, top, right and bottom, as shares of the image's sides."""

    image: np.ndarray
    box: np.ndarray
    label: int
    image_group: int  # objects of one image, or of its near-duplicates, are not compared


def sided_class_among(objects: Sequence[LabelledObject], classes: Sequence[str]) -> str | None:
    """Return a class that a mirror would turn into another, by its name or else by its objects' looks.

    An example is a left arrow beside a right arrow. The result is None if there is no such class.
    """
    sided = [name for name in classes if names_a_side(name)] or [classes[i] for i in classes_changed_by_mirror(objects)]
    return sided[0] if sided else None


def choose_flip(choices: Choices, sided_class: str | None) -> None:
    """Decide to flip the training images, unless there is a class that a mirror would change.

    `sided_class` names that class, such as "left arrow". `choices.default` sets a value with its reason, unless the
    setting is decided already. With `is_risky`, the run prints the reason.
    """
    if sided_class is None:
        choices.default("flip", True, "mirrored objects keep their classes")
    else:
        reason = f"a mirror would change the class {sided_class!r}, so there are no flips; see --flip"
        choices.default("flip", False, reason, is_risky=True)


def names_a_side(name: str) -> bool:
    """Return True for a class name such as left_lung, turnRight or hand_L."""
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())  # split at camelCase too
    return not SIDE_WORDS.isdisjoint(words) or (len(words) > 1 and not {"l", "r"}.isdisjoint(words))


def classes_changed_by_mirror(objects: Sequence[LabelledObject]) -> list[int]:
    """Return the classes whose objects resemble their own class as they are, but one other class once mirrored.

    This is a heuristic. Each object is classified by its nearest neighbours, before and after mirroring: once by its
    pixels alone, and once by its pixels and its horizontal position. A class counts as changed if over CONFUSED_SHARE
    of its correctly classified objects go to one other class.
    """
    objects = objects[:: 1 + len(objects) // MOST_OBJECTS]
    labels = np.array([one.label for one in objects], np.int64)
    if len(np.unique(labels)) < 2:
        return []
    groups = np.array([one.image_group for one in objects])  # objects of one image are not compared
    crops = np.stack([crop_of(one) for one in objects])
    # Each box's centre, from the image's middle, as a share of the width. A box is left, top, right and bottom.
    offsets = np.array([(one.box[0] + one.box[2]) / 2 - 0.5 for one in objects])

    changed = set()
    for weight in (0, POSITION_WEIGHT):
        originals = descriptors(crops, weight * offsets)
        before, distances_before = nearest_classes(originals, originals, labels, groups)
        after, distances_after = nearest_classes(
            descriptors(crops[..., ::-1], -weight * offsets), originals, labels, groups
        )
        for label in np.unique(labels).tolist():
            # Only a class whose objects are mostly recognised without the mirror can be judged.
            is_recognised = (labels == label) & (before == label)
            if is_recognised.sum() < max(FEWEST_OF_A_CLASS, RECOGNISED_SHARE * np.count_nonzero(labels == label)):
                continue
            # A mirrored object counts only if its nearest neighbour is within AS_CLOSE times the class's usual
            # distance. The 1, a rounding step of the descriptors, keeps that limit above 0.
            is_at_home = distances_after <= AS_CLOSE * np.median(distances_before[is_recognised]) + 1
            others = after[is_recognised & is_at_home & (after != label)]
            if np.bincount(others, minlength=1).max() > CONFUSED_SHARE * is_recognised.sum():
                changed.add(label)
    return sorted(changed)


def crop_of(one: LabelledObject) -> np.ndarray:
    """Return an object's box as an image of SIDE x SIDE pixels, each the mean of 2x2 samples."""
    _, height, width = one.image.shape
    left, top, right, bottom = one.box  # as shares of the image's sides
    shares = (np.arange(2 * SIDE) + 0.5) / (2 * SIDE)
    rows = ((top + shares * (bottom - top)) * height).astype(int).clip(0, height - 1)
    columns = ((left + shares * (right - left)) * width).astype(int).clip(0, width - 1)
    # The image may be memory-mapped. Copying the box's pixels out lets the pages that were read be freed at once.
    window = copy_and_release(one.image[:, rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1])
    samples = window[:, rows - rows[0]][:, :, columns - columns[0]]
    return samples.reshape(-1, SIDE, 2, SIDE, 2).mean(axis=(2, 4), dtype=np.float64)


def descriptors(crops: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return a row for each crop: its pixels, of mean 0 and length 1, and then its offset from the image's middle.

    `offsets` has one horizontal offset for each crop. The rows are for nearest-neighbour search. They are multiplied by
    1000 and rounded, since sums of whole numbers are exact, and so do not depend on the number of threads.
    """
    rows = crops.reshape(len(crops), -1)
    rows = rows - rows.mean(axis=1, keepdims=True)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-12)
    return np.rint(1000 * np.column_stack([rows, offsets]))


def nearest_classes(
    queries: np.ndarray, known: np.ndarray, labels: np.ndarray, groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the commonest label of each query's neighbours in other images, and its distance to the nearest.

    Args:
        queries: A descriptor for each object, possibly of its mirror image.
        known: The descriptors of the same objects, in the same order, among which neighbours are sought.
        labels: Each object's class.
        groups: Each object's image. Near-duplicate images share a number.
    """
    distances = np.sqrt(np.square(queries).sum(axis=1)[:, None] + np.square(known).sum(axis=1) - 2 * queries @ known.T)
    distances[groups[:, None] == groups] = np.inf
    nearest = labels[np.argsort(distances, axis=1, kind="stable")[:, :NEIGHBOURS]]
    votes = (nearest[:, :, None] == nearest[:, None]).sum(axis=2)  # for each neighbour, how many share its label
    return nearest[np.arange(len(nearest)), votes.argmax(axis=1)], distances.min(axis=1)
