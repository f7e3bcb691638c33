"""The description of a model's preprocessing: how an image file is resized and laid out to become its input."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tipe.errors import ArgumentError, ShapeError, check_choice, check_float, check_int
from tipe.support.records import conform

RESIZES = ("stretch", "crop", "pad")
TILE = "tile"  # in place of one of RESIZES, for a model that takes a large image one tile at a time
INTERPOLATIONS = ("bilinear", "bicubic", "nearest", "lanczos")
LAYOUTS = ("NCHW", "NHWC")
COLOUR_MODES = {1: "grey (ITU-R 601 luma)", 3: "RGB", 4: "RGBA"}  # by the number of channels
PAD_GREY = 128  # the level, out of 255, that "pad" fills with by default
SMALLEST_PHOTO_SIDE = 64  # from this many pixels a side, images are treated as photographs
DIGIT_FIELD = 28  # the side of MNIST's images, in pixels
DIGIT_BOX = 20  # the side of the box that MNIST's digits were scaled into


@dataclass(frozen=True)
class Preparation:
    """The preprocessing that turns an image into a model's input. `str()` of it spells out every step.

    A model keeps one as `model.preparation`, so that prediction and every export treat images as training did.
    Normalisation by a mean and a standard deviation is not part of it: that is a layer of the model.

    Args:
        channels: The input's channels: 1 is grey, 3 is RGB, and 4 is RGBA.
        height: The input's height, in pixels.
        width: The input's width, in pixels.
        resize: How an image is brought to that size. "stretch" ignores its aspect ratio. "crop" scales it to cover
            the size, and keeps the middle. "pad" scales it to fit inside, and fills the rest. "tile" scales it by
            `zoom`, and cuts it into overlapping tiles.
        crop: The share of each side that a centre crop keeps, from 0.01 to 1. "stretch", "crop" and "pad" fit the
            image to 1 / `crop` times the size, and then keep the middle.
        interpolation: Pillow's filter for resizing: "bilinear", "bicubic", "nearest" or "lanczos".
        digit: Whether the image is a drawn digit, to be made light on black, scaled and centred as MNIST's are.
        layout: The order of the input's axes, "NCHW" or "NHWC".
        scale: For images of over 8 bits, the two pixel values that become 0 and 1.
        background: The RGB colour, from 0 to 255, that "pad" fills with. By default, mid-grey.
        zoom: The factor by which "tile" scales an image first, from 0.001 to 4.

    Raises:
        ArgumentError: An argument has the wrong type, or is out of range.

    Example:
        >>> preparation = tipe.Preparation(3, 224, 224, resize="crop", crop=0.875)
        >>> preparation.shape
        (3, 224, 224)
        >>> preparation.uncropped
        (256, 256)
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
        """Convert the fields to their annotated types, and check their ranges."""
        conform(self)
        check_int("channels", self.channels)
        check_int("height", self.height)
        check_int("width", self.width)
        check_choice("resize", self.resize, [*RESIZES, TILE])
        check_float("crop", self.crop, 0.01, 1, "[]")
        check_float("zoom", self.zoom, 0.001, 4, "[]")
        check_choice("interpolation", self.interpolation, INTERPOLATIONS)
        check_choice("layout", self.layout, LAYOUTS)
        for level in self.background or ():
            check_int("each level of background", level, 0, 255)
        if self.scale and not self.scale[0] < self.scale[1]:
            raise ArgumentError(f"scale must be a lower value and a higher one, not {self.scale}")

    @classmethod
    def of(cls, shape: tuple[int, ...], **fields: Any) -> "Preparation":
        """Make a preparation from a shape.

        Args:
            shape: The input's (channels, height, width).
            **fields: Any of the constructor's other arguments.

        Returns:
            The new preparation.
        """
        channels, height, width = shape
        return cls(channels, height, width, **fields)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The (channels, height, width) of a prepared image, whatever the layout."""
        return self.channels, self.height, self.width

    def takes_as_it_is(self, images: np.ndarray) -> bool:
        """Check whether images need no preparing.

        Args:
            images: An NCHW array.

        Returns:
            True if they have this shape or, for "tile", these channels.
        """
        return images.shape[1] == self.channels if self.resize == TILE else images.shape[1:] == self.shape

    @property
    def dtype(self) -> np.dtype:
        """The type of the prepared pixels: float32 if there is a `scale`, and otherwise uint8.

        `scale` is the (low, high) range of pixel values, and is set only for images of over 8 bits.
        """
        return np.dtype(np.float32 if self.scale else np.uint8)

    @property
    def uncropped(self) -> tuple[int, int]:
        """The height and width that an image is resized to, before a centre crop keeps `crop` of each side."""
        return int(self.height / self.crop), int(self.width / self.crop)

    @property
    def laid_out(self) -> tuple[int, int, int]:
        """The shape of a prepared image in the order of `layout`, so with the channels last for "NHWC"."""
        if self.layout == "NHWC":
            return self.height, self.width, self.channels
        return self.shape

    def checked(self, shape: tuple[int, ...]) -> "Preparation":
        """Check that prepared images fit a model's input.

        Args:
            shape: The model's input shape, without the batch. It must have as many elements as a prepared image.
                If it has three axes or more, the last three must equal `laid_out`, the image's shape in its layout.

        Returns:
            This preparation, unchanged.

        Raises:
            ShapeError: The images do not fit.
        """
        sizes_differ = math.prod(self.laid_out) != math.prod(shape)
        axes_differ = len(shape) >= 3 and shape[-3:] != self.laid_out
        if sizes_differ or axes_differ:
            raise ShapeError(f"images of {self.shape} laid out as {self.layout} do not make an input of {shape}")
        return self

    def __str__(self) -> str:
        """Return the steps in words, separated by "; ", for someone who must repeat them in another program."""
        steps = ["turn the image as its EXIF tag says"]
        if self.scale:  # the range of pixel values, for images of over 8 bits
            low, high = self.scale
            steps.append(f"if it has over 8 bits, map {low:.9g} to 0 and {high:.9g} to 255, without rounding")
        else:
            steps.append("divide 16-bit values by 257")  # which maps 65535 to 255
        if self.channels < 4:  # the input has no alpha channel
            steps.append("put what is transparent on white")
        colour_mode = COLOUR_MODES.get(self.channels, f"{self.channels} channels")
        steps.append(f"make it {colour_mode}")
        steps.append(self._describe_resizing())
        steps.append(f"lay it out as {self.layout}, reshaped to the input's shape")
        return "; ".join(steps)

    def _describe_resizing(self) -> str:
        """Return, in words, the step that brings an image to the input's size."""
        size = f"{self.width} wide by {self.height} high"
        if self.digit:  # a drawn digit, which is prepared as MNIST's were
            return (
                f"make the digit light on black, scale it into {DIGIT_BOX}x{DIGIT_BOX} and centre its mass in {size}, "
                "as in MNIST"
            )
        method = f"(antialiased, {self.interpolation})"
        if self.resize == TILE:
            zooming = "keep its size" if self.zoom == 1 else f"scale it by {self.zoom:g} {method}"
            return f"{zooming}, and cut it into overlapping tiles of {size}, whose outputs are joined"
        # The image is resized to `uncropped`, of which a centre crop then keeps the share `self.crop` of each side.
        uncropped_height, uncropped_width = self.uncropped
        uncropped_size = f"{uncropped_width} wide by {uncropped_height} high"
        if self.resize == "crop":
            return f"scale it {method} until it just covers {uncropped_size}, and keep the middle {size}"
        centre_crop = f", and keep the middle {size}" if self.crop < 1 else ""
        if self.resize == "pad":
            fill = f"the colour {self.background}" if self.background else f"grey {PAD_GREY}"
            return f"scale it {method} until it just fits in {uncropped_size}, and centre it on {fill}{centre_crop}"
        return f"stretch it to {uncropped_size} {method}{centre_crop}"


def looks_channels_last(shape: tuple[int, ...]) -> bool:
    """Return whether a sample's shape can only be (height, width, channels). It is a guess for an unknown layout.

    That is so if the last size is 1, 3 or 4, and the other two are too large to be channels.
    """
    return len(shape) == 3 and shape[2] in (1, 3, 4) and min(shape[:2]) > 4
