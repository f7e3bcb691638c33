"""The one record of how a picture becomes a model's input."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tipe.errors import ArgumentError, ShapeError, one_of, real, whole
from tipe.support.records import conform

RESIZES = ("stretch", "crop", "pad")
TILE = "tile"  # in place of those, for a model that takes a picture a part at a time
INTERPOLATIONS = ("bilinear", "bicubic", "nearest", "lanczos")
LAYOUTS = ("NCHW", "NHWC")
PAD_GREY = 128
SMALLEST_PHOTO_SIDE = 64  # pixels of a side, from which images are taken for photos
DIGIT_FIELD, DIGIT_BOX = 28, 20  # MNIST's images, and the box that its digits were scaled into


@dataclass(frozen=True)
class Preparation:
    """How a picture becomes the input. `str()` of it spells every step out.

    `resize` is "stretch", "crop" (cover the size) or "pad" (fit inside it, on grey or on the `background` colour).
    Each of those fits the picture to 1 / `crop` times the size, and then keeps the middle. "tile" scales a picture
    by `zoom`, for a model that takes it a part at a time. A `digit` is a drawing, to be laid out as MNIST's.
    In pictures of over 8 bits, the two values of `scale` become 0 and 1.
    """

    channels: int
    height: int
    width: int
    resize: str = "stretch"
    crop: float = 1.0
    interpolation: str = "bilinear"
    digit: bool = False
    layout: str = "NCHW"
    scale: tuple[float, float] | None = None
    background: tuple[int, int, int] | None = None
    zoom: float = 1.0

    def __post_init__(self) -> None:
        conform(self)
        for name in ("channels", "height", "width"):
            whole(name, getattr(self, name))
        one_of("resize", self.resize, [*RESIZES, TILE])
        real("crop", self.crop, 0.01, 1, "[]")
        real("zoom", self.zoom, 0.001, 4, "[]")
        one_of("interpolation", self.interpolation, INTERPOLATIONS)
        one_of("layout", self.layout, LAYOUTS)
        for level in self.background or ():
            whole("each level of background", level, 0, 255)
        if self.scale and not self.scale[0] < self.scale[1]:
            raise ArgumentError(f"scale must be a lower value and a higher one, not {self.scale}")

    @classmethod
    def of(cls, shape: tuple[int, ...], **more: Any) -> "Preparation":
        """For images of (channels, height, width)."""
        channels, height, width = shape
        return cls(channels, height, width, **more)

    @property
    def shape(self) -> tuple[int, int, int]:
        """Channels, height and width, whatever the layout."""
        return self.channels, self.height, self.width

    @property
    def dtype(self) -> np.dtype:
        """Of the prepared pixels: bytes, or floats where there is a `scale`."""
        return np.dtype(np.float32 if self.scale else np.uint8)

    @property
    def uncropped(self) -> tuple[int, int]:
        """The height and width that a picture is fitted to, before its middle is cut out."""
        return int(self.height / self.crop), int(self.width / self.crop)

    @property
    def laid_out(self) -> tuple[int, int, int]:
        return (self.height, self.width, self.channels) if self.layout == "NHWC" else self.shape

    def checked(self, shape: tuple[int, ...]) -> "Preparation":
        """Itself, if it makes an input of that shape."""
        sizes = self.laid_out
        if math.prod(sizes) != math.prod(shape) or (len(shape) >= 3 and shape[-3:] != sizes):
            raise ShapeError(f"pictures of {self.shape} laid out as {self.layout} do not make an input of {shape}")
        return self

    def __str__(self) -> str:
        size, how = f"{self.width} wide by {self.height} high", f"(antialiased, {self.interpolation})"
        height, width = self.uncropped
        whole_size, middle = f"{width} wide by {height} high", f", and keep the middle {size}" if self.crop < 1 else ""
        ground = f"the colour {self.background}" if self.background else f"grey {PAD_GREY}"
        zooming = "keep its size" if self.zoom == 1 else f"scale it by {self.zoom:g} {how}"
        fitting = {
            "stretch": f"stretch it to {whole_size} {how}{middle}",
            "crop": f"scale it {how} until it just covers {whole_size}, and keep the middle {size}",
            "pad": f"scale it {how} until it just fits in {whole_size}, and centre it on {ground}{middle}",
            TILE: f"{zooming}, and cut it into overlapping tiles of {size}, whose outputs are joined",
        }[self.resize]
        if self.digit:
            fitting = (
                f"make the digit light on black, scale it into {DIGIT_BOX}x{DIGIT_BOX} and centre its mass in {size}, "
                "as in MNIST"
            )
        colours = {1: "grey (ITU-R 601 luma)", 3: "RGB", 4: "RGBA"}.get(self.channels, f"{self.channels} channels")
        depth = "divide 16-bit values by 257"
        if self.scale:
            depth = "if it has over 8 bits, map {:.9g} to 0 and {:.9g} to 255, without rounding".format(*self.scale)
        steps = ["turn the picture as its EXIF tag says", depth]
        if self.channels < 4:
            steps.append("put what is transparent on white")
        steps += [f"make it {colours}", fitting, f"lay it out as {self.layout}, reshaped to the input's shape"]
        return "; ".join(steps)


def looks_channels_last(shape: tuple[int, ...]) -> bool:
    """Whether the sizes of a sample can only be height, width and channels. For when nothing else tells."""
    return len(shape) == 3 and shape[2] in (1, 3, 4) and min(shape[:2]) > 4
