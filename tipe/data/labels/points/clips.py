"""Tells from their keypoints which images are the frames of a clip, so that neighbouring frames stay in one split."""

import itertools
import math
import os

import numpy as np

from tipe.data.duplicates.groups import STRETCHES
from tipe.data.splitting import shuffled

FEWEST_FRAMES = 8  # from which a folder can be told for a clip
# In a clip, the subject moves by less than this share of the usual distance between two frames, from one to the next.
SMOOTH_SHARE = 0.7


def stretch_keys(files: list[str], points: np.ndarray, hashes: np.ndarray) -> np.ndarray | None:
    """Return a key for each image, which the frames in one stretch of time share; or None if there is no clip.

    A folder is a clip if its points move smoothly. It is cut into stretches of about a tenth of all the images, so with
    many clips each stays whole.

    Args:
        files: The images, in the natural order of their paths.
        points: Their keypoints, as (images, points, 2).
        hashes: Their checksums, which serve as the keys.
    """
    keys = hashes.copy()
    for _, folder in itertools.groupby(range(len(files)), lambda row: os.path.dirname(files[row])):
        rows = np.array(list(folder))
        if len(rows) >= FEWEST_FRAMES and moves_smoothly(points[rows]):
            for stretch in np.array_split(rows, min(math.ceil(STRETCHES * len(rows) / len(files)), len(rows) // 2)):
                keys[stretch] = hashes[stretch[0]]
    return keys if (keys != hashes).any() else None


def moves_smoothly(points: np.ndarray) -> bool:
    """Return whether consecutive frames have points much closer together than frames in a random order do."""
    return typical_step(points) < SMOOTH_SHARE * typical_step(points[shuffled(len(points), 0, 0)])


def typical_step(points: np.ndarray) -> float:
    """Return the median distance that a point moves from one frame to the next, or 0 if none is visible in both."""
    steps = np.linalg.norm(np.diff(points, axis=0), axis=2)
    steps = steps[~np.isnan(steps)]
    return float(np.median(steps)) if len(steps) else 0.0
