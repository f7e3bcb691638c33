"""Random changes to training images, and to the targets that must move with them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tipe.data.arrays import as_array, as_batch, as_float32, as_floats, as_images
from tipe.engine import machine
from tipe.engine.plan import refuse_non_finite
from tipe.errors import ArgumentError, ShapeError, one_of, real, whole
from tipe.graph import Shape
from tipe.graph.preparation import LAYOUTS, looks_channels_last
from tipe.ops.loss import Targets
from tipe.support.native import Clock
from tipe.support.records import conform
from tipe.support.threads import get_num_threads

FILLS = ("auto", "edge", "zero")

Change = Callable[[np.ndarray, Targets, Clock], tuple[np.ndarray, Targets]]  # what a trainer does to each batch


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
        return Warp(self, clock, one_of("layout", layout, LAYOUTS)).images(images)

    @property
    def moves(self) -> bool:
        """Whether it takes any pixel to another place."""
        return replace(self, erase=0, fill="auto") != Augment()


@dataclass(frozen=True)
class Warp:
    """The changes that an `Augment` draws for one batch. A task moves its targets with them."""

    augment: Augment
    clock: Clock
    layout: str = "NCHW"

    def images(self, images: np.ndarray, nearest: bool = False) -> np.ndarray:
        """With `nearest`, interpolation makes no new values."""
        result, most, picture = np.empty(images.shape, np.float32), self.augment, self._picture(images.shape[1:])
        kernel = machine.kernels().Augment(images, result, self.clock, picture, vars(most), most.fill, nearest)
        machine.run(machine.Program([kernel]), get_num_threads())
        return result

    def _picture(self, shape: Shape) -> dict[str, int]:
        if len(shape) != 3 or not math.prod(shape):
            raise ShapeError(f"augmentation needs images with three axes, but the samples have the shape {shape}")
        order = (2, 0, 1) if self.layout == "NHWC" else (0, 1, 2)
        sizes = [shape[axis] for axis in order] + [math.prod(shape[axis + 1 :]) for axis in order]
        return dict(zip(("channels", "height", "width", "channel_step", "row_step", "column_step"), sizes, strict=True))

    def points(self, points: np.ndarray, shape: Shape) -> np.ndarray:
        """Where places in images of that `shape` go: [sample][point][x, y], in pixels from the top left corner."""
        picture = self._picture(shape)
        sources = (
            machine.kernels().corner_sources(len(points), self.clock, picture, vars(self.augment))[..., ::-1] - 0.5
        )
        origin, down, across = sources.swapaxes(0, 1)
        steps = np.stack([(across - origin) / picture["width"], (down - origin) / picture["height"]], axis=1)
        return as_float32((points - origin[:, None]) @ np.linalg.inv(steps) + 0.5)

    def maps(self, maps: np.ndarray, nearest: bool, outside: float | None = None) -> np.ndarray:
        """Targets with a value for each pixel. Nothing is erased, and what comes in gets the value `outside`."""
        moves = replace(self.augment, erase=0, fill=self.augment.fill if outside is None else "zero")
        zero = np.float32(outside or 0)
        return replace(self, augment=moves).images(maps - zero, nearest) + zero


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


def user_change(function: Callable[..., Any], target: Shape) -> Change:
    """Calls `function(images, targets, random)`, with random numbers that depend on the seed and the step alone."""

    def change(images: np.ndarray, targets: Targets, clock: Clock) -> tuple[np.ndarray, Targets]:
        name, rows = next(iter(targets.items()))
        given = as_floats(images), rows.reshape(-1, *target).copy()
        result = function(*given, np.random.default_rng([clock.seed, clock.step, clock.first_sample]))
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise ArgumentError(f"an augmentation must return (images, targets), not {type(result).__name__}")
        new = as_batch(as_images(result[0])), as_float32(as_array(result[1], "augmented targets"))
        if (new[0].shape, new[1].shape) != (given[0].shape, given[1].shape):
            shapes = [f"{x.shape} and {y.shape}" for x, y in (given, new)]
            raise ShapeError(f"an augmentation must keep the shapes {shapes[0]}, but gave {shapes[1]}")
        return new[0], targets | {name: new[1].reshape(rows.shape)}

    return change
