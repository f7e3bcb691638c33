"""The defaults of `detect`. docs/detection.md has the measurements behind them."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tipe.data.dataset import Dataset
from tipe.data.labels.boxes.dataset import BoxedImages, as_boxed
from tipe.errors import ArgumentError
from tipe.graph.preparation import TILE, Preparation
from tipe.network import Network
from tipe.support.chunks import ceil_div
from tipe.tasks.choices import Choices
from tipe.tasks.defaults import Defaults, Situation, choose_adaptive_length, choose_usual_learning_rate
from tipe.tasks.detect.crops import BATCH, SIDE_UNIT, Crops
from tipe.tasks.detect.head import STRIDE
from tipe.tasks.detect.loss import TARGET_CLASS, TARGET_COLUMNS
from tipe.tasks.detect.predictor import class_map_of
from tipe.tasks.detect.windows import Windows, training_views
from tipe.tasks.mirroring import LabelledObject, choose_flip, sided_class_among

SMALL_BOX = 22  # pixels that the boxes of the smallest class are to have in the network's input
LEAST_SIDE = 256  # of the input, unless the images are smaller
MOST_SIDE = 640
AMPLE_BOX = 30  # pixels that they get, as far as the input stays within AMPLE_SIDE
AMPLE_SIDE = 480
LEAST_TILE_SIDE = 256
LEAST_ZOOM = 0.01
MOST_STEPS = 2400
LEAST_EPOCHS = 4
FINE_STRIDE = 4
CLOSE_CELLS = 1.5  # two objects of a class whose centres lie within so many cells make one peak
MOST_CLOSE_SHARE = 0.1  # of the objects, which may have so close a neighbour before the stride is made finer


@dataclass(frozen=True)
class DetectDefaults(Defaults):
    """An input in which the small objects are still large enough, or else tiles; and many steps on crops.

    Attributes:
        geometry: The sizes and the boxes of the training images, without their pixels.
        sided_class: A class that a mirror would change, if there is one.
        trained_preparation: The preparation of a starting model that is a detector already.
    """

    unused = ("class_weights", "label_smoothing", "average_flips", "dropout", "stages", "peaks")
    own = ("stride", "zoom")
    folds_replace_few_groups = False

    geometry: BoxedImages
    sided_class: str | None = None
    trained_preparation: Preparation | None = None

    @classmethod
    def measure(cls, train: Dataset, start: Network | None) -> Self:
        """Return an instance with the facts about the training images from which the defaults are chosen.

        `geometry` is the data without its pixels. `sided_class` is a class that a mirror would change, such as a left
        arrow. `trained_preparation` is how images become the input of `start`, the network that the run starts from, if
        that is a detector already.
        """
        data = as_boxed(train)
        objects = []
        for *corners, label, row in data.counted_boxes:  # all but difficult boxes and crowds
            item = data.items[int(row)]
            box = np.divide(corners, item.size * 2)  # as shares of (width, height, width, height)
            # The last field is the image's group, a number that near-duplicates share.
            objects.append(LabelledObject(item.pixels, box, int(label), int(data.group_keys[int(row)])))
        without_pixels = [replace(item, pixels=item.pixels[:, :0, :0]) for item in data.items]
        # Only a detector has a class map, which is its tensor of scores for each class and cell.
        return cls(
            geometry=BoxedImages.of(without_pixels, data.classes, origin=data.origin),
            sided_class=sided_class_among(objects, data.classes or ()),
            trained_preparation=start.graph.preparation if start and class_map_of(start.graph) else None,
        )

    def choose(self, choices: Choices, situation: Situation) -> None:
        """Decide the input, the length of training, the optimiser and the augmentation, where they are still open."""
        choices.default("model", None)  # no architecture from the zoo: detection builds its own backbone
        self.choose_input(choices)

        choices.default("batch_size", BATCH, "the default for detection")
        preparation = self.preparation(choices["resize"], choices["image_size"], choices["zoom"])
        classes = np.arange(len(self.geometry.classes or ()))
        windows = Windows(training_views(self.geometry, preparation), preparation, max(2, self.geometry.most), classes)
        if not self.trained_preparation:
            if close_share(windows, CLOSE_CELLS * STRIDE) > MOST_CLOSE_SHARE:
                choices.default("stride", FINE_STRIDE, "many objects lie too close together for larger cells")
            choices.default("stride", STRIDE)
        steps_an_epoch = ceil_div(Crops(windows, 0).count, choices["batch_size"])
        choose_adaptive_length(choices, steps_an_epoch, MOST_STEPS, LEAST_EPOCHS)
        if situation.has_start:  # pretrained layers get a lower rate of their own, so the usual rate is safe
            choose_usual_learning_rate(choices)
        choices.default("warmup", 0.1)
        choices.default("clip_norm", 10.0)
        if choices["optimizer"] == "adamw" and choices["freeze"] is True:
            choices.default("weight_decay", 0.1, "it limits overfitting while the backbone is frozen")

        choose_flip(choices, self.sided_class)  # no flips if a mirror would change that class
        choices.default("shift", 0, "crops are cut at random places already")
        choices.default("scale", 0.3)
        choices.default("fill", "zero", "a repeated border would smear the objects on it")
        choices.default("views", 1 if choices["freeze"] is True else None)

    def choose_input(self, choices: Choices) -> None:
        """Decide `resize` and `image_size`: how an image is fitted to the input, and the input's height and width.

        A run that starts from a detector keeps that detector's values. Otherwise images are padded, or tiled if showing
        their small objects would take too large an input. `choices.default` changes no setting that the user gave, or
        that an earlier call has set.
        """
        trained = self.trained_preparation
        if trained:
            choices.default("resize", trained.resize, "the model was trained so")
            choices.default("image_size", trained.shape[1:], "the model was trained so")
            if trained.resize == choices["resize"] == TILE:
                choices.default("zoom", trained.zoom, "the model was trained so")
        if self.needed_side() > max(MOST_SIDE, *choices["image_size"] or [0]):
            reason = "the objects are too small for the images to be shrunk, so those are cut into tiles; see --resize"
            choices.default("resize", TILE, reason, is_risky=True)
        choices.default("resize", "pad", "it keeps the image's aspect ratio")
        if choices["resize"] == TILE:
            choices.default("zoom", self.tile_zoom(), f"small boxes get about {SMALL_BOX} pixels, or more")
            tile_size = self.tile_size(choices["zoom"])
            choices.default("image_size", tile_size, "the overlap of two tiles holds a large object")
        else:
            choices.default(
                "image_size", self.whole_size(), "the smallest size at which the small boxes are large enough"
            )

    def preparation(self, resize: str | None, image_size: tuple[int, int] | None, zoom: float | None) -> Preparation:
        """Return how images become the input, given the `resize` method and the input's height and width.

        Images that are tiled are first scaled by `zoom`.
        """
        assert resize and image_size
        if resize == "crop":
            raise ArgumentError("a crop would cut objects off; to detect, --resize is pad, stretch or tile")
        if zoom and resize != TILE:
            raise ArgumentError("--zoom needs --resize tile; --image-size sets the scale of a whole image")
        # `geometry` describes the training images: `shape[0]` is their number of channels, and `scale` is their range
        # of values if they have over 8 bits.
        return Preparation(self.geometry.shape[0], *image_size, resize, scale=self.geometry.scale, zoom=zoom or 1)

    def longer_sides(self) -> np.ndarray:
        """Return the longer side of each image, in pixels."""
        return np.array([max(item.size) for item in self.geometry.items])

    def small_box_side(self, is_relative: bool) -> float:
        """Return the median side of the boxes, in the class for which that is smallest; infinity if there are none.

        A box's side is the root of its area. It is in pixels, or if `is_relative` a share of its image's longer side.
        """
        boxes = self.geometry.counted_boxes  # rows of left, top, right, bottom, class and image number
        classes = boxes[:, 4]
        sides = np.sqrt(np.prod(boxes[:, 2:4] - boxes[:, :2], axis=1))
        if is_relative:
            sides /= self.longer_sides()[boxes[:, 5].astype(int)]
        return float(min((np.median(sides[classes == number]) for number in np.unique(classes)), default=math.inf))

    def needed_side(self) -> float:
        """Return the longer side, in pixels, to which whole images can be shrunk while small objects stay visible.

        At that size, the median box of the class with the smallest boxes is SMALL_BOX pixels across. The result is at
        most the images' median longer side, since enlarging them adds no detail.
        """
        return min(SMALL_BOX / self.small_box_side(is_relative=True), float(np.median(self.longer_sides())))

    def whole_size(self) -> tuple[int, ...]:
        """Return the input's height and width for images that are shown whole, and not in tiles.

        A side that shows small boxes large enough is kept within limits, and is then scaled to the images' proportions.
        As a heuristic, the height and the width each suffice for 80% of the images.
        """
        ample_side = min(AMPLE_BOX / self.small_box_side(is_relative=True), AMPLE_SIDE)
        least_side = min(max(LEAST_SIDE, ample_side), float(np.median(self.longer_sides())))
        side = min(max(self.needed_side(), least_side), MOST_SIDE)
        # Each image's height and width as shares of its longer side. `size` is the width and the height.
        shapes = [np.divide(item.size[::-1], max(item.size)) for item in self.geometry.items]
        return tuple(rounded_side(side * share) for share in np.quantile(shapes, 0.8, axis=0))

    def tile_zoom(self) -> float:
        """Return the scale, at most 1, to which images are resized before they are cut into tiles.

        It makes the median box of the class with the smallest boxes about SMALL_BOX pixels across, and has two
        significant digits.
        """
        return float(f"{min(1, max(LEAST_ZOOM, SMALL_BOX / self.small_box_side(is_relative=False))):.2g}")

    def tile_size(self, zoom: float) -> tuple[int, int]:
        """Return the height and width of a tile, a quarter of whose side holds all but the largest 5% of boxes.

        Neighbouring tiles overlap by a quarter, so such a box lies whole in one of them.
        """
        boxes = self.geometry.counted_boxes  # rows that start with left, top, right and bottom
        large_box = np.quantile((boxes[:, 2:4] - boxes[:, :2]).max(axis=1), 0.95) * zoom
        side = rounded_side(min(max(LEAST_TILE_SIDE, 4 * large_box), MOST_SIDE))
        return side, side


def close_share(windows: Windows, distance: float) -> float:
    """Return the share of all the objects whose centre lies within `distance` pixels of another of its class."""
    is_close = []
    for label in windows.labels:
        targets = label.reshape(-1, TARGET_COLUMNS)
        boxes = targets[targets[:, TARGET_CLASS] >= 0]
        centres = (boxes[:, :2] + boxes[:, 2:4]) / 2
        are_near = np.abs(centres[:, None] - centres).max(axis=2) < distance
        are_alike = boxes[:, None, TARGET_CLASS] == boxes[:, TARGET_CLASS]
        is_close.extend((are_near & are_alike).sum(axis=1) > 1)  # each is near itself
    return float(np.mean(is_close)) if is_close else 0.0


def rounded_side(side: float) -> int:
    """Round a side in pixels to a multiple of SIDE_UNIT, and to at least 2 * SIDE_UNIT.

    It is rounded up, unless it exceeds a multiple by only a quarter of a unit or less.
    """
    return SIDE_UNIT * max(2, math.ceil(side / SIDE_UNIT - 0.25))
