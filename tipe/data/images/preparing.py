"""Turns an image into a model's input, as a `Preparation` says: upright, opaque, in its channels and at its size.

A deep image has over 8 bits in each channel. A preparation's `scale` gives the two values in it that become 0 and 1.
"""

import math
from dataclasses import replace

import numpy as np
from PIL import Image, ImageOps

from tipe.data.images import decoding
from tipe.data.images.decoding import Box, DeepImage, Opened
from tipe.data.images.digits import as_digit
from tipe.data.images.parallel import FILES_PER_BATCH
from tipe.errors import DataError
from tipe.graph.preparation import DIGIT_FIELD, PAD_GREY, TILE, Preparation
from tipe.support import memory
from tipe.support.threads import get_num_threads

MODE_FOR_CHANNELS = {1: "L", 3: "RGB", 4: "RGBA"}
LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # of red, green and blue in a grey level (ITU-R 601)
DIGIT_PAGE_SIDE = 512  # pixels that are enough to find a pen's line on a page
DRAFT_MARGIN = 2  # a JPEG is decoded at no less than this many times the size wanted, which keeps resizing antialiased
SMALLEST_DRAFT_SIDE = 256  # a smaller draft saves little time, and differs by up to 8 levels from what a browser sees
MAX_16_BIT = 65535
MAX_12_BIT = 4095
NEARLY_WHITE = 250  # the level above which a pixel counts as white


def check(preparation: Preparation) -> Preparation:
    """Return the preparation, after checking that it has 1, 3 or 4 channels and that its images fit in memory."""
    if preparation.channels not in MODE_FOR_CHANNELS:
        raise DataError(f"images have 1, 3 or 4 channels, not {preparation.channels}")
    # Each thread holds one batch of images, at up to 4 bytes a value.
    memory.require(4 * FILES_PER_BATCH * get_num_threads() * math.prod(preparation.shape), "that image size")
    return preparation


def read(preparation: Preparation, source: str | Image.Image) -> np.ndarray:
    """Return an image file or a user's Pillow image as a prepared CHW array, of the preparation's `dtype`."""
    if isinstance(source, str):
        with decoding.opened(source) as image:
            return decoded(preparation, image)
    with decoding.reopened(source) as image:
        return decoded(preparation, image, may_draft=False)  # drafting would shrink the user's own object


def reduced_to_grey(image: Opened, side: int) -> np.ndarray:
    """Return an upright image as a CHW array for a thumbnail. One of 8 bits is made grey, and reduced near `side`.

    `side` is in pixels. A `DeepImage`, which has over 8 bits, keeps its size and channels.
    """
    if isinstance(image, DeepImage):
        return image.values.transpose(2, 0, 1)
    if image.has_transparency_data:
        image = on_background(image.convert("RGBA"), "grey")  # on which both white and black ink show
    factors = (max(1, image.width // side), max(1, image.height // side))
    return np.asarray(image.convert("L").reduce(factors))[None]


def draft_side(preparation: Preparation) -> int:
    """Return the shortest side, in pixels, at which a JPEG may be decoded for this preparation.

    Decoding at a reduced size is faster. `preparation.uncropped` is the size that the image is scaled to before any
    centre crop, and the margin over it keeps that resizing antialiased. With `preparation.digit`, the image is a page
    with a handwritten digit, which needs more pixels since the digit is cut out first.
    """
    if preparation.digit:
        return DIGIT_PAGE_SIDE
    return max(SMALLEST_DRAFT_SIDE, DRAFT_MARGIN * max(preparation.uncropped))


def decoded(preparation: Preparation, opened: Opened, may_draft: bool = True) -> np.ndarray:
    """Decode an opened image, and return it as a prepared CHW array. One that is to be tiled keeps its size.

    With `may_draft`, a large JPEG is decoded at a reduced size, which is faster.
    """
    if preparation.resize == TILE:
        image, _ = decoding.upright(opened, keeps_fourth_band=preparation.channels == 4)
        return prepared_at_full_size(preparation, image)
    image, box = decoding.upright(opened, draft_side(preparation) if may_draft else None, preparation.channels == 4)
    return prepared(preparation, image, box)


def prepared_at_full_size(preparation: Preparation, image: Opened) -> np.ndarray:
    """Return an upright image as a prepared CHW array of its own size.

    It is converted a band of rows at a time, to save memory, since each step makes a copy.
    """
    height, width = image.values.shape[:2] if isinstance(image, DeepImage) else (image.height, image.width)
    result = np.empty((preparation.channels, height, width), preparation.dtype)
    for rows in memory.bands(result.shape):
        band: Opened
        if isinstance(image, DeepImage):
            band = DeepImage(image.values[rows], None if image.opacity is None else image.opacity[rows])
        else:
            band = image.crop((0, rows.start, width, rows.stop))
        result[:, rows] = prepared(preparation, band)
    return result


def prepared(preparation: Preparation, image: Opened, box: Box | None = None) -> np.ndarray:
    """Return an upright image, or a `box` of it, as a CHW array: float32 if the preparation has a scale, else uint8.

    The array has the preparation's channels and size. A `DeepImage` has over 8 bits, and the `scale` gives the two of
    its values that become 0 and 1. A `box` is left, top, right and bottom.
    """
    if isinstance(image, DeepImage):
        if preparation.scale and not preparation.digit:
            return prepared_deep(preparation, image, preparation.scale)
        image = as_8_bit(image, preparation.scale)
    pixels = prepared_8_bit(preparation, image, box)
    return pixels / np.float32(255) if preparation.scale else pixels


def scaled_to_255(values: np.ndarray, scale: tuple[float, float]) -> np.ndarray:
    """Return values as float32, mapped so that the two ends of `scale` become 0 and 255. Nothing is clipped."""
    low, high = scale
    return (np.subtract(values, low, dtype=np.float64) * (255 / (high - low))).astype(np.float32)


def as_8_bit(deep: DeepImage, scale: tuple[float, float] | None) -> Image.Image:
    """Return an image of over 8 bits as an 8-bit Pillow image, in which the two values of `scale` are black and white.

    Raises:
        ValueError: If there is no `scale`, and the image does not use the ordinary 16-bit range.
    """
    values = deep.values
    if not scale:
        if values.dtype.kind == "f" or values.min() < 0 or values.max() > MAX_16_BIT:
            raise ValueError(
                f"its pixels are {values.dtype}, and the model was not trained on such images, so it has no scale"
            )
        if 0 < values.max() <= MAX_12_BIT:
            raise ValueError(
                "it uses 12 of its 16 bits at most, so this model would see it as black; convert it to 8 bits"
            )
        scale = (0, MAX_16_BIT)
    channels = [scaled_to_255(values, scale)]
    if deep.opacity is not None:
        channels.append(255 * deep.opacity)
    pixels = np.dstack(channels).round().clip(0, 255).astype(np.uint8)
    return as_pil_image(pixels.transpose(2, 0, 1))


def deep_planes(deep: DeepImage, scale: tuple[float, float], channels: int) -> list[np.ndarray]:
    """Return an image of over 8 bits as float planes of shape (H, W), with the two values of `scale` at 0 and 255.

    There are as many planes as `channels`: 1 for grey, 3 for RGB or 4 for RGBA.
    """
    pixels = scaled_to_255(deep.values, scale)
    if deep.opacity is not None and channels < 4:
        pixels = 255 + (pixels - 255) * deep.opacity  # on white
    is_colour = pixels.shape[2] == 3
    if is_colour and channels == 1:
        return [pixels @ np.array(LUMA_WEIGHTS, np.float32)]
    planes = [pixels[..., channel if is_colour else 0] for channel in range(min(channels, 3))]
    if channels >= 4:
        opacity = np.ones_like(planes[0]) if deep.opacity is None else deep.opacity[..., 0]
        planes.append(255 * opacity)
    return planes


def prepared_deep(preparation: Preparation, deep: DeepImage, scale: tuple[float, float]) -> np.ndarray:
    """Return an image of over 8 bits as a float CHW array of the preparation's channels and size.

    The two values of `scale` become 0 and 1, and nothing is rounded or clipped.
    """
    resized_planes = []
    for plane in deep_planes(deep, scale, preparation.channels):  # Pillow resizes floats only in one channel
        image = Image.fromarray(plane)
        resized_planes.append(np.asarray(resized(preparation, image, (0, 0, *image.size))))
    return np.stack(resized_planes) / np.float32(255)


def prepared_8_bit(preparation: Preparation, image: Image.Image, box: Box | None = None) -> np.ndarray:
    """Return an upright 8-bit image, or a `box` of it, as a uint8 CHW array of the preparation's channels and size.

    A `box` is left, top, right and bottom. With `preparation.digit`, the image is a drawn digit, which is first made to
    look like MNIST's: light on black, and centred in a square of DIGIT_FIELD pixels.
    """
    if image.has_transparency_data and preparation.channels < 4:
        image = image.convert("RGBA")
        needs_black = preparation.digit and has_white_ink(image)
        image = on_background(image, "black" if needs_black else "white")
    if preparation.digit:
        border = (preparation.width - DIGIT_FIELD) // 2
        image = ImageOps.expand(as_digit(image.convert("L")), border)
        box = None
    image = image.convert(MODE_FOR_CHANNELS[preparation.channels])
    image = resized(preparation, image, box or (0, 0, *image.size))
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def resized(preparation: Preparation, image: Image.Image, box: Box) -> Image.Image:
    """Return a `box` of an image at the preparation's size: stretched, cropped or padded. Tiling leaves it as it is.

    A `box` is left, top, right and bottom. `preparation.crop` is the share of each side that a centre crop keeps.
    """
    if preparation.resize == TILE:
        return image
    resampling = Image.Resampling[preparation.interpolation.upper()]
    if preparation.resize == "pad":
        return letterboxed(preparation, image, box, resampling)
    if preparation.resize == "crop" or preparation.crop < 1:
        box = centre_crop_box(preparation, box)
    return image.resize((preparation.width, preparation.height), resampling, box)


def letterboxed(preparation: Preparation, image: Image.Image, box: Box, resampling: Image.Resampling) -> Image.Image:
    """Return a `box` of an image, scaled in proportion to fit the preparation's size, and centred on its background.

    The box is fitted to `preparation.uncropped`, the size before any centre crop. Pasting cuts off what overhangs.
    """
    left, top, right, bottom = box
    width = right - left
    height = bottom - top
    uncropped_height, uncropped_width = preparation.uncropped
    zoom = min(uncropped_width / width, uncropped_height / height)
    inner = image.resize((max(1, round(width * zoom)), max(1, round(height * zoom))), resampling, box)

    red, green, blue = preparation.background or (PAD_GREY, PAD_GREY, PAD_GREY)
    canvas = Image.new(image.mode, (preparation.width, preparation.height), f"rgb({red}, {green}, {blue})")
    canvas.paste(inner, (centring_offset(canvas.width, inner.width), centring_offset(canvas.height, inner.height)))
    return canvas


def centring_offset(outer_side: int, inner_side: int) -> int:
    """Return the offset, in pixels along one axis, that centres an image of `inner_side` on a canvas of `outer_side`.

    It is rounded down if the image is smaller. If the image is larger, it is negative and is rounded to the nearest
    pixel, to agree with a centre crop.
    """
    spare = outer_side - inner_side
    return spare // 2 if spare > 0 else round(spare / 2)


def centre_crop_box(preparation: Preparation, box: Box) -> Box:
    """Return the middle of a `box` that the preparation's centre crop keeps.

    Resizing just that gives the same as scaling the whole box to whole pixels and then cropping it, as timm does.

    A box is left, top, right and bottom. `preparation.uncropped` is the size that it would be scaled to before the
    crop.
    """
    left, top, right, bottom = box
    width = right - left
    height = bottom - top
    scaled_height, scaled_width = preparation.uncropped
    if preparation.resize == "crop":  # which keeps the proportions, so one side overhangs
        uncropped_height, uncropped_width = preparation.uncropped
        scaled_height = max(uncropped_height, int(uncropped_width * height / width))
        scaled_width = max(uncropped_width, int(uncropped_height * width / height))
    crop_left = round((scaled_width - preparation.width) / 2)
    crop_top = round((scaled_height - preparation.height) / 2)
    return (
        min(right, left + width * crop_left / scaled_width),
        min(bottom, top + height * crop_top / scaled_height),
        min(right, left + width * (crop_left + preparation.width) / scaled_width),
        min(bottom, top + height * (crop_top + preparation.height) / scaled_height),
    )


def prepared_array(preparation: Preparation, images: np.ndarray, source: object) -> np.ndarray:
    """Return NCHW images with the preparation's channels and size. Images that are to be tiled keep their size.

    Raises:
        DataError: If the images must be changed, but are not uint8 with 1, 3 or 4 channels. It names their `source`.
    """
    if preparation.resize == TILE:
        preparation = replace(preparation, height=images.shape[2], width=images.shape[3])
    if images.shape[1:] == preparation.shape:
        return images
    if images.dtype != np.uint8 or images.shape[1] not in MODE_FOR_CHANNELS:
        raise DataError(f"only uint8 images can be resized, but {source} has {images.dtype} {images.shape[1:]}")
    check(preparation)
    memory.require(len(images) * math.prod(preparation.shape), f"resizing {source}")
    preparation = replace(preparation, digit=False)
    result = np.empty((len(images), *preparation.shape), np.uint8)
    for row, pixels in enumerate(images):
        result[row] = prepared_8_bit(preparation, as_pil_image(pixels))
    return result


def as_pil_image(pixels: np.ndarray) -> Image.Image:
    """Return a CHW array as a Pillow image."""
    return Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))


def on_background(image: Image.Image, colour: str) -> Image.Image:
    """Return an RGBA image laid over a plain background of that colour."""
    return Image.alpha_composite(Image.new("RGBA", image.size, colour), image)


def has_white_ink(image: Image.Image) -> bool:
    """Return whether an RGBA image has something drawn on it, all of which would vanish on a white background."""
    is_uniform = image.convert("LA").getcolors(1) is not None
    return not is_uniform and bool(np.asarray(on_background(image, "white")).min() > NEARLY_WHITE)
