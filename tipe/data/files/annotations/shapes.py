"""The outlines that an object can have, and the polygons that stand for other shapes."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

ELLIPSE_CORNERS = 64  # of the polygon that stands for one
LINE_WIDTH = 10  # pixels, as labelme draws a line into a mask

Polygon = tuple[float, ...]  # x, y, x, y, ...


class RunLengths(NamedTuple):
    """COCO's encoding of a mask: the `counts` of pixels outside and inside it in turn, down each column."""

    counts: tuple[int, ...] | str


class Patch(NamedTuple):
    """A painted mask, in a rectangle of the image. `lengths` count the pixels outside and inside it in turn, by row."""

    left: int
    top: int
    width: int
    lengths: tuple[int, ...]

    @classmethod
    def of(cls, is_inside: np.ndarray, left: int, top: int) -> "Patch":
        """Return the patch of an array of truth values, whose first pixel is at (`left`, `top`)."""
        changes = np.flatnonzero(np.diff(is_inside.ravel(), prepend=False))
        return cls(left, top, is_inside.shape[1], tuple(np.diff([0, *changes, is_inside.size]).tolist()))

    def pixels(self) -> np.ndarray:
        """Return whether each pixel of the rectangle is inside the mask."""
        return (np.arange(len(self.lengths)) % 2 == 1).repeat(self.lengths).reshape(-1, self.width)

    def box(self) -> tuple[float, ...]:
        """Return the left, top, right and bottom of what is painted."""
        is_inside = self.pixels()
        columns = self.left + np.flatnonzero(is_inside.any(axis=0))
        rows = self.top + np.flatnonzero(is_inside.any(axis=1))
        return (columns[0], rows[0], columns[-1] + 1, rows[-1] + 1) if len(rows) else (0, 0, 0, 0)


Outline = list[Polygon] | RunLengths | Patch


def bounding_box(points: Polygon) -> tuple[float, ...]:
    """Return the left, top, right and bottom of points that are given as x, y, x, y, ..."""
    if not points or len(points) % 2:
        raise ValueError(f"an outline needs an x and a y for each point, but has {len(points)} numbers")
    xs = points[::2]
    ys = points[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def centre_of(box: Sequence[float]) -> tuple[float, float]:
    """Return the middle of a box of left, top, right and bottom."""
    return (box[0] + box[2]) / 2, (box[1] + box[3]) / 2


def rectangle(box: Sequence[float]) -> Polygon:
    """Return the corners of a box of left, top, right and bottom."""
    left, top, right, bottom = box
    return left, top, right, top, right, bottom, left, bottom


def ellipse(x: float, y: float, x_radius: float, y_radius: float) -> Polygon:
    """Return a polygon that approximates an ellipse around (x, y)."""
    angles = np.linspace(0, 2 * np.pi, ELLIPSE_CORNERS, endpoint=False)
    return tuple(np.column_stack([x + x_radius * np.cos(angles), y + y_radius * np.sin(angles)]).ravel().tolist())


def rotated(polygon: Polygon, degrees: float, pivot: Sequence[float]) -> Polygon:
    """Return a polygon that is turned clockwise on the image, around a `pivot`."""
    cosine = math.cos(math.radians(degrees))
    sine = math.sin(math.radians(degrees))
    offsets = np.reshape(polygon, (-1, 2)) - pivot
    return tuple((offsets @ [[cosine, sine], [-sine, cosine]] + pivot).round(6).ravel().tolist())


def thick_line(points: Polygon) -> list[Polygon]:
    """Return a rectangle of LINE_WIDTH for each piece of a line through some points."""
    rectangles = []
    for (x, y), (end_x, end_y) in itertools.pairwise(zip(points[::2], points[1::2], strict=True)):
        level = rectangle((x, y - LINE_WIDTH / 2, x + math.hypot(end_x - x, end_y - y), y + LINE_WIDTH / 2))
        rectangles.append(rotated(level, math.degrees(math.atan2(end_y - y, end_x - x)), (x, y)))
    return rectangles
