"""Random changes to training images, and to the targets that must move with them."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tipe.dataset.arrays import IGNORED, as_array, as_batch, as_float32, as_floats, as_images
from tipe.engine import machine
from tipe.engine.plan import refuse_non_finite
from tipe.errors import ArgumentError, ShapeError, one_of, real, whole
from tipe.graph import Shape
from tipe.graph.preparation import LAYOUTS, looks_channels_last
from tipe.support.native import Clock
from tipe.support.records import conform

FILLS = ("auto", "edge", "zero")
SMALLEST_PICTURE = 64  # pixels: flat targets of this many or more match an image's count by no accident

# What a trainer applies to each batch: (images, rows of targets, clock) -> (images, rows of targets)
Change = Callable[[np.ndarray, np.ndarray, Clock], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Augment:
    """Each image is changed as a function of (seed, step, its place in the batch). A target of its size moves with it.

    `shift`: up to this many whole pixels each way. `flip`: mirror half of the images. `rotate`: up to
    this many degrees. `scale`: zoom by up to this fraction. `erase`: the chance of a blank rectangle.
    `fill` is what comes in from outside: "edge" repeats the border, "zero" is black, and "auto" is black
    only for an image that lies on black. `crop`: keep a random part, of at least this share of the area.
    """

    shift: int = 0
    flip: bool = False
    rotate: float = 0.0
    scale: float = 0.0
    erase: float = 0.0
    fill: str = "auto"
    crop: float = 1.0

    def __post_init__(self) -> None:
        conform(self)
        whole("shift", self.shift, 0, 2**20)
        real("rotate", self.rotate, 0, 180, "[]")
        real("scale", self.scale, 0, 1)
        real("erase", self.erase, 0, 1, "[]")
        real("crop", self.crop, 0, 1, "(]")
        one_of("fill", self.fill, FILLS)

    def __call__(self, images: Any, seed: int = 0, step: int = 0, *, layout: str | None = None) -> np.ndarray:
        """A batch as training would see it, in float32. It is NCHW, unless its sizes or `layout` say "NHWC"."""
        clock, images = Clock(), as_batch(as_images(images))
        clock.seed, clock.step = whole("seed", seed, 0, 2**63 - 1), whole("step", step, 0, 2**63 - 1)
        if layout is None:
            layout = "NHWC" if looks_channels_last(images.shape[1:]) else "NCHW"
        check_images(images, range(len(images)))
        return self._warp(images, clock, one_of("layout", layout, LAYOUTS))

    @property
    def _moves(self) -> bool:
        return replace(self, erase=0, fill="auto") != Augment()

    def _change(self, layout: str, target: Shape, picture: Shape | None, are_masks: bool) -> Change:
        """For a model whose output has the shape `target`, which may stand for a `picture`."""
        moves = replace(self, erase=0)
        if picture is None and math.prod(target) not in target and self._moves:
            warnings.warn(
                f"augmentation moves the images but not their targets, {target}, which are of another size; "
                "if they are places in the image, write your own augmentation",
                stacklevel=2,
            )

        def change(images: np.ndarray, targets: np.ndarray, clock: Clock) -> tuple[np.ndarray, np.ndarray]:
            if picture:
                targets = moves._warp(targets.reshape(-1, *picture), clock, layout, are_masks).reshape(targets.shape)
            return self._warp(images, clock, layout), targets

        return change

    def _change_with_masks(self, images: np.ndarray, masks: np.ndarray, clock: Clock) -> tuple[np.ndarray, np.ndarray]:
        """What comes into a mask from outside is ignored, so the masks are moved with that number as their zero."""
        shifted = (masks - np.float32(IGNORED)).reshape(len(masks), 1, *images.shape[2:])
        moved = replace(self, erase=0, fill="zero")._warp(shifted, clock, "NCHW", nearest=True) + np.float32(IGNORED)
        return self._warp(images, clock, "NCHW"), moved.reshape(masks.shape)

    def _warp(self, images: np.ndarray, clock: Clock, layout: str, nearest: bool = False) -> np.ndarray:
        shape = images.shape[1:]
        if len(shape) != 3 or not math.prod(shape):
            raise ShapeError(f"augmentation needs images with three axes, but the samples have the shape {shape}")
        order = (2, 0, 1) if layout == "NHWC" else (0, 1, 2)
        sizes = [shape[axis] for axis in order] + [math.prod(shape[axis + 1 :]) for axis in order]
        picture = dict(
            zip(("channels", "height", "width", "channel_step", "row_step", "column_step"), sizes, strict=True)
        )
        result = np.empty(images.shape, np.float32)
        kernel = machine.kernels().Augment(images, result, clock, picture, vars(self), self.fill, nearest)
        machine.run(machine.Program([kernel]), machine.get_num_threads())
        return result


def target_picture(image: Shape, layout: str, target: Shape) -> Shape | None:
    """The target's shape with three axes, in the image's layout, if it has the image's height and width."""
    if len(image) != 3:
        return None
    plane, count = image[:2] if layout == "NHWC" else image[1:], math.prod(target)
    pixels = math.prod(plane)
    picture = (*plane, count // pixels) if layout == "NHWC" else (count // pixels, *plane)
    is_flat = len(target) == 1 and pixels >= SMALLEST_PICTURE and count in (pixels, math.prod(image))
    return picture if pixels > 1 and (target in (picture, plane) or is_flat) else None


def check_images(images: np.ndarray, rows: Any) -> None:
    """Before augmentation, since a shift could carry a NaN out of sight."""
    if images.dtype != np.uint8:
        refuse_non_finite([images], rows)


@dataclass(frozen=True)
class OwnAugment:
    """Stands in a checkpoint for a user's function, which must be given again to resume."""

    name: str

    def __post_init__(self) -> None:
        conform(self)


def own_change(function: Callable[..., Any], target: Shape) -> Change:
    """Calls `function(images, targets, random)`, with random numbers that depend on the seed and the step alone."""

    def change(images: np.ndarray, targets: np.ndarray, clock: Clock) -> tuple[np.ndarray, np.ndarray]:
        given = as_floats(images), targets.reshape(-1, *target).copy()
        result = function(*given, np.random.default_rng([clock.seed, clock.step, clock.first_sample]))
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise ArgumentError(f"an augmentation must return (images, targets), not {type(result).__name__}")
        new = as_batch(as_images(result[0])), as_float32(as_array(result[1], "augmented targets"))
        if (new[0].shape, new[1].shape) != (given[0].shape, given[1].shape):
            shapes = [f"{x.shape} and {y.shape}" for x, y in (given, new)]
            raise ShapeError(f"an augmentation must keep the shapes {shapes[0]}, but gave {shapes[1]}")
        return new[0], new[1].reshape(targets.shape)

    return change
