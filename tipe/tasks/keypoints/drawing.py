"""Draws keypoints on images."""

import numpy as np
from PIL import Image, ImageDraw

from tipe.data.labels.views import View, window
from tipe.graph.preparation import Preparation
from tipe.tasks.drawing import as_planes, canvas_of, colours

PIXELS_PER_RADIUS = 160  # of the image's longer side, for each pixel of a dot's radius
LEAST_RADIUS = 3
RING_SCALE = 2.5  # of a dot's radius
CLOSE_UP_MARGIN = 1.5  # times the side of the box around the points
LEAST_CLOSE_UP_SHARE = 0.25  # of the image's longer side


def close_up(
    image: np.ndarray, size: tuple[int, int], side: int, points: np.ndarray, labels: np.ndarray | None = None
) -> np.ndarray:
    """Return a square around some points and any `labels`, with them drawn, as CHW bytes of that `side`.

    `size` is the width and height that the coordinates refer to. The CHW `image` may be stored at another size.
    """
    places = points if labels is None else np.concatenate([points, labels])
    places = places[~np.isnan(places[:, 0])]
    low, high = (places.min(axis=0), places.max(axis=0)) if len(places) else (np.zeros(2), np.array(size))
    extent = np.clip(CLOSE_UP_MARGIN * (high - low).max(), LEAST_CLOSE_UP_SHARE * max(size), max(size))
    zoom = side / extent
    width, height = (max(1, round(zoom * length)) for length in size)
    spare = np.array([width, height]) - side
    corner = (zoom * (low + high) / 2 - side / 2).clip(np.minimum(spare, 0), np.maximum(spare, 0))
    view = View((width, height), *corner.astype(int).tolist())
    pixels = window(image, view, Preparation(len(image), side, side))
    return as_planes(
        draw_points(pixels, view.placed(points, size), None if labels is None else view.placed(labels, size))
    )


def draw_points(image: np.ndarray, points: np.ndarray, labels: np.ndarray | None = None) -> Image.Image:
    """Return an RGB copy of an image with a dot on each point, in that point's colour.

    Args:
        image: The CHW pixels, as bytes or floats.
        points: A row of x and y for each point, which is NaN if it is not to be drawn.
        labels: The true places, likewise. Each is drawn as a ring, with a line to its dot.
    """
    canvas = canvas_of(image)
    pen = ImageDraw.Draw(canvas)
    radius = max(LEAST_RADIUS, round(max(canvas.size) / PIXELS_PER_RADIUS))
    rings = np.full_like(points, np.nan) if labels is None else labels
    for dot, ring, colour in zip(points, rings, colours(len(points)), strict=True):
        if not np.isnan(dot + ring).any():
            pen.line([*dot, *ring], colour)
        if not np.isnan(ring).any():
            pen.ellipse([*(ring - RING_SCALE * radius), *(ring + RING_SCALE * radius)], outline=colour)
        if not np.isnan(dot).any():
            pen.ellipse([*(dot - radius), *(dot + radius)], colour)
    return canvas
