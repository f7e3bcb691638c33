"""From a picture to a model's input, as its preparation says."""

import math
from dataclasses import replace

import numpy as np
from PIL import Image, ImageOps

from tipe.data.images import decoding
from tipe.data.images.decoding import Box, Deep, Opened
from tipe.data.images.digits import as_digit
from tipe.data.images.parallel import BATCH
from tipe.errors import DataError
from tipe.graph.preparation import DIGIT_FIELD, PAD_GREY, TILE, Preparation
from tipe.support import memory
from tipe.support.threads import get_num_threads

MODES = {1: "L", 3: "RGB", 4: "RGBA"}
LUMA = (0.299, 0.587, 0.114)
DIGIT_PAGE = 512  # pixels that are enough to find a pen's line on a page
DRAFT_MARGIN = 2  # JPEG may skip detail down to this many times the size wanted, which keeps resizing antialiased
SIXTEEN_BITS, TWELVE_BITS = 65535, 4095


def check(record: Preparation) -> Preparation:
    """`record`, if pictures can be made as it says."""
    if record.channels not in MODES:
        raise DataError(f"pictures have 1, 3 or 4 channels, not {record.channels}")
    memory.require(4 * BATCH * get_num_threads() * math.prod(record.shape), "that image size")
    return record


def read(record: Preparation, picture: str | Image.Image) -> np.ndarray:
    """A picture file, or one that is open, as a CHW image of the record's type."""
    with decoding.opened(picture) if isinstance(picture, str) else decoding.reopened(picture) as opened:
        return decoded(record, opened, may_draft=isinstance(picture, str))


def read_with_hash(record: Preparation, file: str) -> tuple[int, np.ndarray]:
    with decoding.opened(file) as opened:
        pixels = decoded(record, opened)
        return decoding.key_of(opened, file), pixels


def draft_side(record: Preparation) -> int:
    """The pixels of a side down to which a JPEG may skip detail."""
    return DIGIT_PAGE if record.digit else DRAFT_MARGIN * max(record.uncropped)


def decoded(record: Preparation, opened: Opened, may_draft: bool = True) -> np.ndarray:
    if record.resize == TILE:
        return at_full_size(record, decoding.upright(opened)[0])
    return converted(record, *decoding.upright(opened, draft_side(record) if may_draft else None))


def at_full_size(record: Preparation, picture: Opened) -> np.ndarray:
    """A band at a time, since each step makes a copy."""
    height, width = picture.values.shape[:2] if isinstance(picture, Deep) else (picture.height, picture.width)
    result = np.empty((record.channels, height, width), record.dtype)
    for rows in memory.bands(result.shape):
        if isinstance(picture, Deep):
            band: Opened = Deep(picture.values[rows], None if picture.opacity is None else picture.opacity[rows])
        else:
            band = picture.crop((0, rows.start, width, rows.stop))
        result[:, rows] = converted(record, band)
    return result


def converted(record: Preparation, picture: Opened, box: Box | None = None) -> np.ndarray:
    if isinstance(picture, Deep) and record.scale and not record.digit:
        return prepared_deep(record, picture, record.scale)
    pixels = prepared(record, as_bytes(picture, record.scale) if isinstance(picture, Deep) else picture, box)
    return pixels / np.float32(255) if record.scale else pixels


def on_scale(values: np.ndarray, scale: tuple[float, float]) -> np.ndarray:
    """From 0 to 255, and beyond where the values pass the scale's ends."""
    low, high = scale
    return (np.subtract(values, low, dtype=np.float64) * (255 / (high - low))).astype(np.float32)


def as_bytes(deep: Deep, scale: tuple[float, float] | None) -> Image.Image:
    values = deep.values
    if not scale and (values.dtype.kind == "f" or not 0 <= values.min() <= values.max() <= SIXTEEN_BITS):
        raise ValueError(f"its pixels are {values.dtype}, and the model was not trained on such, so it has no scale")
    if not scale and 0 < values.max() <= TWELVE_BITS:
        raise ValueError("it uses 12 of its 16 bits at most, so this model would see it as black; convert it to 8 bits")
    planes = [on_scale(values, scale or (0, SIXTEEN_BITS)), *([] if deep.opacity is None else [255 * deep.opacity])]
    return as_pil_image(np.dstack(planes).round().clip(0, 255).astype(np.uint8).transpose(2, 0, 1))


def deep_planes(deep: Deep, scale: tuple[float, float], channels: int) -> list[np.ndarray]:
    """One for each channel, in floats from 0 to 255."""
    pixels, opacity = on_scale(deep.values, scale), deep.opacity
    if opacity is not None and channels < 4:
        pixels = 255 + (pixels - 255) * opacity
    if pixels.shape[2] == 3 and channels == 1:
        return [pixels @ np.array(LUMA, np.float32)]
    planes = [pixels[..., channel % pixels.shape[2]] for channel in range(min(channels, 3))]
    return (
        planes if channels < 4 else [*planes, 255 * (np.ones_like(planes[0]) if opacity is None else opacity[..., 0])]
    )


def prepared_deep(record: Preparation, deep: Deep, scale: tuple[float, float]) -> np.ndarray:
    planes = map(Image.fromarray, deep_planes(deep, scale, record.channels))
    return np.stack([np.asarray(resized(record, plane, (0, 0, *plane.size))) for plane in planes]) / np.float32(255)


def prepared(record: Preparation, image: Image.Image, box: Box | None = None) -> np.ndarray:
    """An upright picture of 8 bits, or a `box` of it, as CHW bytes."""
    if image.has_transparency_data and record.channels < 4:
        image = image.convert("RGBA")
        white_ink = record.digit and image.convert("LA").getcolors(1) is None and is_white(on(image, "white"))
        image = on(image, "black" if white_ink else "white")
    if record.digit:
        image, box = ImageOps.expand(as_digit(image.convert("L")), (record.width - DIGIT_FIELD) // 2), None
    image = resized(record, image.convert(MODES[record.channels]), box or (0, 0, *image.size))
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def resized(record: Preparation, image: Image.Image, box: Box) -> Image.Image:
    if record.resize == TILE:
        return image
    size, method = (record.width, record.height), Image.Resampling[record.interpolation.upper()]
    left, top, width, height = box[0], box[1], box[2] - box[0], box[3] - box[1]
    down, across = record.uncropped
    if record.resize == "pad":
        scale = min(across / width, down / height)
        inner = image.resize((max(1, round(width * scale)), max(1, round(height * scale))), method, box)
        image = Image.new(image.mode, size, "rgb({}, {}, {})".format(*record.background or (PAD_GREY,) * 3))
        left, top = (spare // 2 if spare > 0 else round(spare / 2) for spare in np.subtract(size, inner.size).tolist())
        image.paste(inner, (left, top))
        return image
    if record.resize == "crop":
        down, across = max(down, int(across * height / width)), max(across, int(down * width / height))
    if record.resize == "crop" or record.crop < 1:  # as if scaled to whole pixels and then cut, as timm does
        x, y = round((across - record.width) / 2), round((down - record.height) / 2)
        xs = [min(box[2], left + width * edge / across) for edge in (x, x + record.width)]
        ys = [min(box[3], top + height * edge / down) for edge in (y, y + record.height)]
        box = (xs[0], ys[0], xs[1], ys[1])
    return image.resize(size, method, box)


def prepared_array(record: Preparation, images: np.ndarray, source: object) -> np.ndarray:
    """NCHW images, brought to the record's shape."""
    if record.resize == TILE:
        record = replace(record, height=images.shape[2], width=images.shape[3])
    if images.shape[1:] == record.shape:
        return images
    if images.dtype != np.uint8 or images.shape[1] not in MODES:
        raise DataError(f"only uint8 pictures can be resized, but {source} has {images.dtype} {images.shape[1:]}")
    memory.require(len(images) * math.prod(check(record).shape), f"resizing {source}")
    result, record = np.empty((len(images), *record.shape), np.uint8), replace(record, digit=False)
    for i, pixels in enumerate(images):
        result[i] = prepared(record, as_pil_image(pixels))
    return result


def as_pil_image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))


def on(image: Image.Image, colour: str) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", image.size, colour), image)


def is_white(image: Image.Image) -> bool:
    return bool(np.asarray(image).min() > 250)
