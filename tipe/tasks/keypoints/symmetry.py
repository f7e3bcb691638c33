"""Which mirrorings and rotations keep a set's labels true, and how points move with them."""

import re
from collections.abc import Sequence

import numpy as np

from tipe.augment import Warp
from tipe.graph import Shape
from tipe.support.chunks import ceil_div

# An L that stands for "left": a capital as in pawLF, a word of its own as in ear_l or paw_lf, or a name's first letter.
LEFT_LETTER = re.compile(r"L(?![a-z])|(?<![A-Za-z])l(?=[a-z]?(?![a-z]))|(?<=(?<![A-Za-z])[a-z])l(?![a-z])|^[Ll]")
SIDE_WORD = re.compile(r"left|right|(?<![a-z])[lr](?![a-z])", re.IGNORECASE)
USUAL_SHARE = 0.9  # of the subjects, whose turn counts
MOST_COMPARED = 64  # subjects


def partners_of(names: Sequence[str]) -> list[int]:
    """Return the number of the point that each becomes in a mirror, as leftear becomes rightear; or else its own."""
    numbers = {name.casefold(): number for number, name in enumerate(names)}
    partners = list(range(len(names)))
    for number, name in enumerate(names):
        spellings = [name.casefold().replace("left", "right")]
        spellings += [
            f"{name[: match.start()]}r{name[match.end() :]}".casefold() for match in LEFT_LETTER.finditer(name)
        ]
        partner = next((numbers[text] for text in spellings if numbers.get(text, number) != number), number)
        if partners[partner] == partner and partners[number] == number:
            partners[number] = partner
            partners[partner] = number
    return partners


def unpaired_sides(names: Sequence[str]) -> list[str]:
    """Return the names that speak of a side, but have no partner on the other."""
    partners = partners_of(names)
    return [name for number, name in enumerate(names) if partners[number] == number and SIDE_WORD.search(name)]


def warped_points(points: np.ndarray, warp: Warp, shape: Shape, partners: list[int]) -> np.ndarray:
    """Return (samples, points, 2) as a `warp` has moved their images, with the `partners` swapped in mirrored ones."""
    corner, right, below = warp.points(np.tile([[0.0, 0], [1, 0], [0, 1]], (len(points), 1, 1)), shape).swapaxes(0, 1)
    is_mirrored = np.linalg.det(np.stack([right - corner, below - corner], axis=1)) < 0
    moved = warp.points(points, shape)
    return np.where(is_mirrored[:, None, None], moved[:, partners], moved)


def usual_turn(points: np.ndarray) -> float:
    """Return the degrees within which most subjects are turned from the most typical one.

    `points` is (images, points, 2). A subject that faces the other way, as one seen from the side may, is compared as
    its mirror image.
    """
    places = points[:: ceil_div(len(points), MOST_COMPARED)] @ np.array([1, 1j])
    places = places[np.count_nonzero(~np.isnan(places), axis=1) > 1]
    if not len(places):
        return 0.0
    turns = np.fmin(turns_between(places, places), turns_between(places, -places.conj()))
    return float(np.nanquantile(turns, USUAL_SHARE, axis=1).min())


def turns_between(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the degrees by which each of the `first` poses must turn to fit each of the `second` best.

    A pose is a complex number for each point. Only the points that both have count, and with under two it is NaN.
    """
    are_shared = ~np.isnan(first[:, None] + second)
    counts = are_shared.sum(axis=2)
    ours = np.where(are_shared, first[:, None], 0)
    theirs = np.where(are_shared, second, 0)
    covariances = (ours.conj() * theirs).sum(axis=2) - ours.conj().sum(axis=2) * theirs.sum(axis=2) / counts.clip(1)
    return np.where(counts > 1, np.abs(np.angle(covariances, deg=True)), np.nan)
