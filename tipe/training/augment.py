"""Random changes to training images."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from tipe.dataset import as_batch, as_images
from tipe.engine import machine
from tipe.errors import DataError, ShapeError, real, whole
from tipe.model.layout import channels_last
from tipe.support.records import conform


@dataclass(frozen=True)
class Augment:
    """Each image is changed as a function of (seed, step, its place in the batch). New pixels are zero.

    `shift`: up to this many whole pixels each way. `flip`: mirror half of the images. `rotate`: up to
    this many degrees. `scale`: zoom by up to this fraction. `erase`: the chance of a blank rectangle.
    """

    shift: int = 0
    flip: bool = False
    rotate: float = 0.0
    scale: float = 0.0
    erase: float = 0.0

    def __post_init__(self) -> None:
        conform(self)
        whole("shift", self.shift, 0, 2**20)
        real("rotate", self.rotate, 0, 180, "[]")
        real("scale", self.scale, 0, 1)
        real("erase", self.erase, 0, 1, "[]")

    def __call__(self, images: Any, seed: int = 0, step: int = 0) -> np.ndarray:
        """A batch as training would see it, in float32."""
        clock = [whole(name, value, 0, 2**63 - 1) for name, value in [("seed", seed), ("step", step)]]
        return self._apply(as_batch(as_images(images)), np.array([*clock, 0], np.uint64), range(len(images)))

    def _apply(self, images: np.ndarray, clock: np.ndarray, rows: Any) -> np.ndarray:
        shape = images.shape[1:]
        if len(shape) != 3 or not math.prod(shape):
            raise ShapeError(f"augmentation needs images with three axes, but the samples have the shape {shape}")
        if images.dtype != np.uint8:  # a shift could carry a NaN out of sight
            for sample in np.flatnonzero(~np.isfinite(images).all(axis=(1, 2, 3))):
                raise DataError(f"sample {rows[sample]} holds NaN, an infinity or a number too large for float32")
        order = (2, 0, 1) if channels_last(shape) else (0, 1, 2)
        sizes = [shape[axis] for axis in order] + [math.prod(shape[axis + 1 :]) for axis in order]
        picture = dict(
            zip(("channels", "height", "width", "channel_step", "row_step", "column_step"), sizes, strict=True)
        )
        result = np.empty(images.shape, np.float32)
        kernel = machine.kernels().Augment(result, clock, len(images), picture, asdict(self))
        kernel.read(images)
        machine.run(machine.Program([kernel]), machine.get_num_threads())
        return result
