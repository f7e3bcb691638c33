"""The windows that a network sees of an image that keeps its own shape.

A window is a cut-out of a scaled image that has the size of the network's input. A `View` says where it lies.
"""

from typing import NamedTuple

import numpy as np

from tipe.graph.preparation import PAD_GREY, TILE, Preparation
from tipe.support.chunks import tile_starts
from tipe.support.memory import copy_and_release

WIDEST_FILTER_RADIUS = 3  # pixels, which Lanczos resampling reads on each side


class View(NamedTuple):
    """The position of a window in a scaled image.

    Attributes:
        size: The width and height that the image is scaled to.
        left: The window's left edge in the scaled image. It is negative if the window is padded there.
        top: The window's top edge, likewise.
    """

    size: tuple[int, int]
    left: int
    top: int

    def placed(self, places: np.ndarray, original: tuple[int, int]) -> np.ndarray:
        """Convert places from the pixels of an image, of `original` width and height, to the window's.

        A row of `places` is a point's x and y, or those of a box's two corners.
        """
        pairs = places.shape[-1] // 2
        return places * np.tile(np.divide(self.size, original), pairs) - (self.left, self.top) * pairs

    def restored(self, places: np.ndarray, original: tuple[int, int]) -> np.ndarray:
        """Convert places from the window's pixels to the image's, clipped to its `original` width and height."""
        pairs = places.shape[-1] // 2
        zoom = np.tile(np.divide(original, self.size), pairs)
        return ((places + (self.left, self.top) * pairs) * zoom).clip(0, original * pairs)


def views_of(preparation: Preparation, original: tuple[int, int]) -> list[View]:
    """Return the views that cover an image of `original` width and height: one for all of it, or one for each tile.

    A view is a window as large as the network's input. It holds the size that the image is scaled to, and the window's
    top left corner in the scaled image. With tiles the scale is `preparation.zoom`. Otherwise the image is stretched,
    or scaled to fit inside.
    """
    original_width, original_height = original
    if preparation.resize == TILE:
        zoom = preparation.zoom
    else:
        zoom = min(preparation.width / original_width, preparation.height / original_height)
    if preparation.resize == "stretch":
        width = preparation.width
        height = preparation.height
    else:
        width = max(1, round(original_width * zoom))
        height = max(1, round(original_height * zoom))
    lefts = window_starts(width, preparation.width)
    tops = window_starts(height, preparation.height)
    return [View((width, height), left, top) for top in tops for left in lefts]


def window_starts(image_side: int, window_side: int) -> list[int]:
    """Return where the windows start along one axis: overlapping tiles, or one window with the image in its middle."""
    if image_side > window_side:
        return tile_starts(image_side, window_side)
    padding = (window_side - image_side) // 2
    return [-padding]


def window(image: np.ndarray, view: View, preparation: Preparation) -> np.ndarray:
    """Return the window that a `view` shows of a CHW image, at the preparation's size and padded with grey.

    The result is as if the whole image were scaled to `view.size` and then cut from `view.left` and `view.top`, but
    only the region that is needed is read.
    """
    from PIL import Image

    # Each of these arrays is (x, y). First comes the region of the scaled image that lies inside the window.
    window_corner = np.array([view.left, view.top])
    scaled_start = window_corner.clip(0)
    scaled_end = np.minimum(np.add(window_corner, (preparation.width, preparation.height)), view.size)

    # The same region in the stored pixels, with a margin for the resampling filter.
    stored_per_scaled = np.divide((image.shape[2], image.shape[1]), view.size)
    stored_start = scaled_start * stored_per_scaled
    stored_end = scaled_end * stored_per_scaled
    margin = WIDEST_FILTER_RADIUS * stored_per_scaled.clip(1)
    crop_start = (stored_start - margin).astype(int).clip(0)
    crop_end = np.ceil(stored_end + margin).astype(int)
    crop = copy_and_release(image[:, crop_start[1] : crop_end[1], crop_start[0] : crop_end[0]])
    end_in_crop = np.minimum(stored_end - crop_start, (crop.shape[2], crop.shape[1]))
    box_in_crop = tuple(np.concatenate([stored_start - crop_start, end_in_crop]))

    left, top = scaled_start - window_corner
    right, bottom = scaled_end - window_corner
    resampling = Image.Resampling[preparation.interpolation.upper()]
    grey = PAD_GREY if image.dtype == np.uint8 else PAD_GREY / 255
    result = np.full((len(image), preparation.height, preparation.width), grey, image.dtype)
    for channel, pixels in enumerate(crop):
        scaled = Image.fromarray(pixels).resize((right - left, bottom - top), resampling, box_in_crop)
        result[channel, top:bottom, left:right] = scaled
    return result
