"""Cuts the fixed windows that a detector trains on, and turns their boxes into the loss's targets.

Terms:
    window: The pixels of one `View` of an image, at the network's input size: the whole image, or one tile of it.
    target: A row of left, top, right, bottom and class, in a window's pixels. The class may be IGNORED, for a region
        that adds no loss, or PADDING.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from tipe.augment import Warp
from tipe.data.dataset import Dataset, Rows, pick
from tipe.data.labels.boxes.dataset import COUNTS, KIND, BoxedImage, BoxedImages
from tipe.data.labels.views import View, views_of, window
from tipe.data.splitting import scrambled
from tipe.graph import Shape
from tipe.graph.preparation import Preparation
from tipe.support.threads import parallel_map
from tipe.tasks.detect.loss import IGNORED, PADDING, TARGET_CLASS, TARGET_COLUMNS
from tipe.tasks.detect.metrics import box_areas

LEAST_VISIBLE_SHARE = 0.5  # of a box's area. With less than this in a window, the box is ignored there
EMPTY_TILE_RATIO = 0.3  # tiles without an object that are trained on, for each tile that has one


def training_views(data: BoxedImages, preparation: Preparation) -> list[tuple[BoxedImage, View]]:
    """Return the windows to train on, each as an image and a view of it.

    If no image needs tiling, that is every image whole. Otherwise it is every tile that has an object, and a fixed
    pseudo-random selection of the empty tiles.

    A window is one input of the network, and its view is where it lies in the image. `preparation` says whether images
    are fitted whole or cut into tiles.
    """
    views = [(image, view) for image in data.items for view in views_of(preparation, image.size)]
    if len(views) == len(data):
        return views

    has_object = np.zeros(len(views), bool)
    for number, (image, view) in enumerate(views):
        targets = window_targets(image, view, preparation, len(image.boxes))
        has_object[number] = (targets[:, TARGET_CLASS] >= 0).any()  # padding and ignored boxes are negative
    keep_probability = EMPTY_TILE_RATIO * has_object.sum() / max(1, (~has_object).sum())
    # `scrambled` hashes each number to a uint64, here with seed 0 and stream 0, so the draws are uniform from 0 to 1.
    draws = scrambled(np.arange(len(views)), 0, 0) / 2.0**64
    return [views[number] for number in np.flatnonzero(has_object | (draws < keep_probability))]


def window_targets(image: BoxedImage, view: View, preparation: Preparation, row_count: int) -> np.ndarray:
    """Return the targets of the boxes that one view of an image shows, cut off or padded to `row_count` rows.

    A box of the kind COUNTS is an ordinary object. One that its annotation marks as difficult or as a crowd gets the
    class IGNORED, and so adds no loss. `preparation` gives the shape of the network's input.

    A view is where one input of the network lies in the image. A target is a row of left, top, right, bottom and class,
    in that input's pixels.
    """
    corners = view.placed(image.boxes[:, :4], image.size)
    classes = np.where(image.boxes[:, KIND] == COUNTS, image.boxes[:, TARGET_CLASS], IGNORED)
    return compacted(clipped_targets(np.column_stack([corners, classes]), preparation.shape), row_count)


def compacted(targets: np.ndarray, row_count: int) -> np.ndarray:
    """Return the targets with any padding moved to the end, and cut off or padded to `row_count` rows."""
    targets = targets[targets[:, TARGET_CLASS] != PADDING][:row_count]
    padding = np.tile([0, 0, 0, 0, PADDING], (row_count - len(targets), 1))
    return np.concatenate([targets, padding]).astype(np.float32)


def clipped_targets(targets: np.ndarray, shape: Shape) -> np.ndarray:
    """Return targets with their corners clipped to a window of that CHW `shape`.

    A box with less than half of its area inside gets the class IGNORED, and one that is wholly outside gets PADDING.

    A target is a row of left, top, right, bottom and class, and a window is one input of the network. An ignored box
    marks a region that adds no loss.
    """
    _, height, width = shape
    corners = targets[..., :4]
    clipped_corners = corners.clip(0, (width, height, width, height))
    full_areas = box_areas(corners)
    visible_areas = box_areas(clipped_corners)

    old_classes = targets[..., TARGET_CLASS]
    classes = np.where(visible_areas < LEAST_VISIBLE_SHARE * full_areas, IGNORED, old_classes)
    classes[(visible_areas <= 0) | (old_classes == PADDING)] = PADDING
    return np.concatenate([clipped_corners, classes[..., None]], axis=-1)


def warp_targets(targets: np.ndarray, warp: Warp, shape: Shape) -> np.ndarray:
    """Return a batch's targets after an augmentation's `warp`, clipped to windows of that CHW `shape`.

    A rotated box becomes the bounding box of the ellipse inscribed in it, which fits most objects better than the
    bounding box of its four corners would. `targets` and the result have a flat row for each window.

    A window is one input of the network. Its row has left, top, right, bottom and class for each box.
    """
    boxes = targets.reshape(len(targets), -1, TARGET_COLUMNS)
    top_left = boxes[..., :2]
    bottom_right = boxes[..., 2:4]
    centres = ((top_left + bottom_right) / 2).astype(np.float64)
    half_sizes = (bottom_right - top_left) / 2

    new_centres = warp.points(centres, shape)
    horizontal_radii = warp.points(centres + half_sizes * (1, 0), shape) - new_centres
    vertical_radii = warp.points(centres + half_sizes * (0, 1), shape) - new_centres
    new_half_sizes = np.hypot(horizontal_radii, vertical_radii)

    classes = boxes[..., TARGET_CLASS:]
    new_boxes = np.concatenate([new_centres - new_half_sizes, new_centres + new_half_sizes, classes], axis=-1)
    return clipped_targets(new_boxes, shape).astype(np.float32).reshape(targets.shape)


class Windows(Dataset):
    """A data set of windows, which are cut from their images as they are read. A label is a window's flat targets.

    Args:
        views: For each window, its image and where in that image it lies.
        preparation: The model's preparation, which gives the windows' shape.
        row_count: The number of target rows in each label, including padding.
        class_numbers: The network's number for each of the data's classes.
    """

    def __init__(
        self,
        views: Sequence[tuple[BoxedImage, View]],
        preparation: Preparation,
        row_count: int,
        class_numbers: np.ndarray,
    ) -> None:
        """Work out the targets of each window, which is one input of the network: a whole image, or a tile.

        Args:
            views: For each window, its image and where in that image it lies. They stand in for the pixels.
            preparation: How an image becomes the input, which `read` needs to cut the windows.
            row_count: The number of boxes in each label, including padding.
            class_numbers: The network's number for each of the data's classes.
        """
        self.window_preparation = preparation
        self.row_count = row_count
        self.class_numbers = class_numbers
        super().__init__(views, np.array([self._targets(image, view, preparation) for image, view in views]))

    def _targets(self, image: BoxedImage, view: View, preparation: Preparation) -> np.ndarray:
        """Return the flat targets that a `view` of an image shows, in the network's class numbers."""
        targets = window_targets(image, view, preparation, self.row_count)
        is_object = targets[:, TARGET_CLASS] >= 0  # padding and ignored boxes have negative classes
        targets[is_object, TARGET_CLASS] = self.class_numbers[targets[is_object, TARGET_CLASS].astype(int)]
        return targets.ravel()

    def targets_in(self, row: int, view: View, preparation: Preparation) -> np.ndarray:
        """Return the flat targets in another `view`, of the size of `preparation`, of one window's image."""
        image, _ = self.views[row]
        return self._targets(image, view, preparation)

    def _hold(self, images: Iterable[tuple[BoxedImage, View]], labels: np.ndarray) -> None:
        """Store the samples, when `Dataset.__init__` calls this hook.

        A sample is a window: the part of an image that is one input of the network. Each of `images` stands for one, as
        the whole image and the window's place in it.
        """
        self.views = list(images)
        self.labels = labels

    def _keep(self, rows: np.ndarray) -> None:
        """Narrow the views and the labels down to those row numbers, for a subset."""
        self.views = [self.views[row] for row in rows]
        self.labels = self.labels[rows]

    @property
    def shape(self) -> tuple[int, ...]:
        """Return the CHW shape of one window."""
        return self.window_preparation.shape

    def read(self, rows: Rows) -> np.ndarray:
        """Return one CHW window for a row number, or an NCHW batch, cut in parallel, for a slice or a list of rows."""
        row_numbers = pick(np.arange(len(self)), rows)
        if row_numbers.ndim == 0:
            image, view = self.views[row_numbers]
            return window(image.pixels, view, self.window_preparation)
        windows = list(parallel_map(self.read, row_numbers))
        return np.array(windows).reshape(-1, *self.shape)
