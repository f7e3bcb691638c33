"""Data augmentation: random changes to training images, and to the targets that must move with them.

A `Clock` holds the seed, the step and the number of the batch's first sample. All random numbers follow from it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from tipe.data.arrays import as_array, as_batch, as_float32, as_floats, as_images
from tipe.engine import machine
from tipe.engine.plan import refuse_non_finite
from tipe.errors import ArgumentError, ShapeError, check_choice, check_float, check_int
from tipe.graph import Shape
from tipe.graph.preparation import LAYOUTS, looks_channels_last
from tipe.ops.loss import Targets
from tipe.support.native import Clock
from tipe.support.records import LARGEST_INT, conform
from tipe.support.threads import get_num_threads

FILLS = ("auto", "edge", "zero")
LARGEST_SHIFT = 2**20  # in pixels

# A function that a trainer applies to each batch. It returns the augmented images and targets.
Change = Callable[[np.ndarray, Targets, Clock], tuple[np.ndarray, Targets]]


@dataclass(frozen=True)
class Augment:
    """A set of random changes to training images. Pass it to `Trainer` as `augment`, or call it to see its effect.

    What happens to an image depends only on the seed, the step and the image's place in the batch, so a run can be
    repeated exactly. A target of the image's size, such as a mask, moves with the image. The defaults change nothing.

    Args:
        shift: The largest shift along each axis, either way, in whole pixels.
        flip: Whether to mirror half of the images from left to right.
        rotate: The largest rotation either way, in degrees, from 0 to 180.
        scale: The largest zoom in or out, as a fraction below 1. With 0.2, the zoom is between 0.8 and 1.2.
        erase: The probability that a random rectangle of an image is set to zero.
        fill: What comes in from outside the image. "edge" repeats the border, and "zero" is black. "auto" is black for
            an image on a black background, and otherwise repeats the border.
        crop: The smallest fraction of the area that a random crop keeps. The crop is resized to the image's size.
            With 1, nothing is cropped.

    Raises:
        ArgumentError: An argument is of the wrong type or out of range.

    Example:
        >>> augment = tipe.Augment(shift=2, flip=True, rotate=10)
        >>> images = np.zeros((4, 3, 32, 32), np.uint8)
        >>> augment(images, seed=1).shape
        (4, 3, 32, 32)
    """

    shift: int = 0
    flip: bool = False
    rotate: float = 0.0
    scale: float = 0.0
    erase: float = 0.0
    fill: str = "auto"
    crop: float = 1.0

    def __post_init__(self) -> None:
        """Check the type and the range of each setting."""
        conform(self)  # converts each field to its annotated type, or raises
        check_int("shift", self.shift, 0, LARGEST_SHIFT)
        check_float("rotate", self.rotate, 0, 180, ends="[]")
        check_float("scale", self.scale, 0, 1, ends="[)")
        check_float("erase", self.erase, 0, 1, ends="[]")
        check_float("crop", self.crop, 0, 1, ends="(]")
        check_choice("fill", self.fill, FILLS)

    def __call__(self, images: ArrayLike, seed: int = 0, step: int = 0, *, layout: str | None = None) -> np.ndarray:
        """Return a batch of images augmented as training would augment it.

        Args:
            images: A batch with four axes. Floats are taken as they are, and uint8 is divided by 255.
            seed: The run's random seed.
            step: The number of the training step. Each step makes other changes.
            layout: "NCHW" or "NHWC". By default it is NCHW, unless the sizes look like channels last.

        Returns:
            A new float32 array of the same shape.

        Raises:
            ShapeError: The samples do not have three axes.
            DataError: The images are neither floats nor uint8, or hold a value that is not finite.
        """
        images = as_batch(as_images(images))
        clock = Clock()  # holds the seed and the step, from which all the random changes follow
        clock.seed = check_int("seed", seed, 0, LARGEST_INT)
        clock.step = check_int("step", step, 0, LARGEST_INT)
        if layout is None:
            layout = "NHWC" if looks_channels_last(images.shape[1:]) else "NCHW"
        check_images(images, range(len(images)))
        return Warp(self, clock, check_choice("layout", layout, LAYOUTS)).images(images)

    @property
    def moves(self) -> bool:
        """Return whether any pixel may change its place: whether a setting other than `erase` and `fill` is in use."""
        return replace(self, erase=0, fill="auto") != Augment()  # the default Augment changes nothing


@dataclass(frozen=True)
class Warp:
    """The random changes that an `Augment` makes to one batch.

    Every method moves a given sample in the same way, so a task can keep masks and boxes aligned with their images.

    Attributes:
        augment: The limits of the changes.
        clock: The seed and the step, which decide the random numbers.
        layout: The order of the images' axes, "NCHW" or "NHWC".
    """

    augment: Augment
    clock: Clock
    layout: str = "NCHW"

    @classmethod
    def at(cls, augment: Augment, seed: int, step: int, first_sample: int = 0) -> "Warp":
        """Return the changes to the NCHW batch of one `step`, or to its part from `first_sample` on."""
        clock = Clock()
        clock.seed = seed
        clock.step = step
        clock.first_sample = first_sample
        return cls(augment, clock)

    def images(self, images: np.ndarray, nearest: bool = False) -> np.ndarray:
        """Return the augmented batch, as float32. `images` must be contiguous, and float32 or uint8.

        Interpolation is bilinear or, with `nearest`, takes the nearest pixel and so makes no new values.
        """
        result = np.empty(images.shape, np.float32)
        sizes = self._sizes_and_strides(images.shape[1:])
        limits = vars(self.augment)  # the largest shift, rotation, zoom and so on
        # The compiled kernel draws each sample's changes from the clock's seed and step, and writes `result`.
        kernel = machine.kernels().Augment(images, result, self.clock, sizes, limits, self.augment.fill, nearest)
        machine.run(machine.Program([kernel]), get_num_threads())
        return result

    def _sizes_and_strides(self, shape: Shape) -> dict[str, int]:
        """Return how the kernel is to address an image of that `shape`: each axis's size and its stride in elements."""
        if len(shape) != 3 or 0 in shape:
            raise ShapeError(f"augmentation needs images with three axes, but the samples have the shape {shape}")
        channel_axis, row_axis, column_axis = (2, 0, 1) if self.layout == "NHWC" else (0, 1, 2)
        strides = [math.prod(shape[axis + 1 :]) for axis in range(3)]
        return {
            "channels": shape[channel_axis],
            "height": shape[row_axis],
            "width": shape[column_axis],
            "channel_step": strides[channel_axis],
            "row_step": strides[row_axis],
            "column_step": strides[column_axis],
        }

    def points(self, points: np.ndarray, shape: Shape) -> np.ndarray:
        """Return where points of the original images, such as the corners of boxes, lie in the augmented images.

        Args:
            points: An array of shape (samples, points, 2), with x and y in pixels from the image's top left corner.
            shape: The shape of one image.

        Returns:
            A float32 array of the same shape and units as `points`.
        """
        sizes = self._sizes_and_strides(shape)
        # The kernel gives the source of an augmented pixel: the place in the original that it is read from. It draws
        # the same random changes as for the images. They are affine, so three corners' sources are enough to recover
        # the map, and its inverse moves the points.
        corners = machine.kernels().corner_sources(len(points), self.clock, sizes, vars(self.augment))
        corners = corners[..., ::-1] - 0.5  # to (x, y), from (row, column) with the first pixel's centre at (1, 1)
        # These are the sources of the augmented pixels at (row, column) = (0, 0), (height, 0) and (0, width).
        top_left, bottom_left, top_right = corners.swapaxes(0, 1)
        step_across = (top_right - top_left) / sizes["width"]
        step_down = (bottom_left - top_left) / sizes["height"]
        to_source = np.stack([step_across, step_down], axis=1)
        from_first_pixel_centre = (points - top_left[:, None]) @ np.linalg.inv(to_source)
        return as_float32(from_first_pixel_centre + 0.5)

    def maps(self, maps: np.ndarray, nearest: bool, outside: float | None = None) -> np.ndarray:
        """Return targets that have a value for each pixel, such as masks, moved as their images are but not erased.

        Args:
            maps: A batch of targets, with the images' height, width and layout.
            nearest: Whether to take the nearest value instead of interpolating, as class numbers need.
            outside: The value of pixels that come in from outside. By default they are filled as the images' are.
        """
        fill = self.augment.fill if outside is None else "zero"
        without_erasing = replace(self, augment=replace(self.augment, erase=0, fill=fill))
        # The only constant that the kernel fills with is 0, so the values are shifted to make `outside` that.
        offset = np.float32(outside or 0)
        return without_erasing.images(maps - offset, nearest) + offset


def check_images(images: np.ndarray, rows: Sequence[int] | np.ndarray) -> None:
    """Raise a DataError if an image holds NaN or an infinity. `rows` has each image's number, for the message.

    Call this before augmentation, which could shift such a value out of the image and so hide it.
    """
    if images.dtype != np.uint8:
        refuse_non_finite([images], rows)


@dataclass(frozen=True)
class OwnAugment:
    """A placeholder that a checkpoint holds for a user's augmentation function, which must be given again to resume.

    Attributes:
        name: The function's name.
    """

    name: str

    def __post_init__(self) -> None:
        """Convert each field to its annotated type, or raise ArgumentError."""
        conform(self)


def user_change(function: Callable[..., object], target_shape: Shape) -> Change:
    """Wrap a user's augmentation function, so that a trainer can apply it to each batch.

    Args:
        function: It is called as `function(images, targets, random)`, with two float32 arrays and a NumPy generator
            that depends only on the seed, the step and the batch's first sample. It must return `(images, targets)`
            in the same shapes.
        target_shape: The shape in which the function gets one sample's target.
    """

    def change(images: np.ndarray, targets: Targets, clock: Clock) -> tuple[np.ndarray, Targets]:
        """Call the user's function on copies of the images and of the first target, and check and return its result."""
        # `targets` holds the loss's arrays by name, with a flat row for each sample. The others pass unchanged.
        target_name, flat_targets = next(iter(targets.items()))
        given_images = as_floats(images)
        given_targets = flat_targets.reshape(-1, *target_shape).copy()
        random = np.random.default_rng([clock.seed, clock.step, clock.first_sample])
        result = function(given_images, given_targets, random)
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise ArgumentError(f"an augmentation must return (images, targets), not {type(result).__name__}")
        new_images = as_batch(as_images(result[0]))
        new_targets = as_float32(as_array(result[1], "augmented targets"))
        if new_images.shape != given_images.shape or new_targets.shape != given_targets.shape:
            raise ShapeError(
                f"an augmentation must keep the shapes {given_images.shape} and {given_targets.shape}, "
                f"but gave {new_images.shape} and {new_targets.shape}"
            )
        return new_images, targets | {target_name: new_targets.reshape(flat_targets.shape)}

    return change
