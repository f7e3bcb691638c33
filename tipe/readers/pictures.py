"""Picture files of any kind and size, as NCHW bytes of one shape."""

import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from zlib_ng import zlib_ng

from tipe.dataset.arrays import visible
from tipe.engine.machine import get_num_threads
from tipe.errors import DataError
from tipe.graph.preparation import DIGIT_FIELD, PAD_GREY, Preparation
from tipe.readers.digits import as_digit
from tipe.support import memory
from tipe.support.files import impostor, make_folder, reading, replacing
from tipe.support.terminal import bar
from tipe.support.text import printable

FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "GIF", "TIFF", "PPM")
GREY_MODES = ("1", "L", "LA", "I")
BATCH = 32  # files in one thread's task
DAMAGE = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)  # what Pillow raises
ORIENTATION, TURNED = 0x0112, (5, 6, 7, 8)  # EXIF's tag, and its values that swap the sides
MODES = {1: "L", 3: "RGB", 4: "RGBA"}
DIGIT_PAGE = 512  # pixels that are enough to find a pen's line on a page
OVERLAY_SIDE = 224
DRAFT_MARGIN = 2  # JPEG may skip detail down to this many times the size wanted, which keeps resizing antialiased
Box = tuple[float, float, float, float]


def check(record: Preparation) -> Preparation:
    """`record`, if pictures can be made as it says."""
    if record.channels not in MODES:
        raise DataError(f"pictures have 1, 3 or 4 channels, not {record.channels}")
    memory.require(4 * BATCH * get_num_threads() * math.prod(record.shape), "that image size")
    return record


def read(record: Preparation, picture: str | Image.Image) -> np.ndarray:
    """A picture file, or one that is open, as CHW bytes."""
    if isinstance(picture, Image.Image):
        return prepared(record, ImageOps.exif_transpose(known_scale(picture)))
    with Image.open(picture, formats=FORMATS) as opened:
        return decoded(record, opened)


def read_with_key(record: Preparation, file: str, former: bool = False) -> tuple[int, np.ndarray]:
    """A number that depends on the picture's content alone, and its pixels."""
    with Image.open(file, formats=FORMATS) as opened:
        pixels = decoded(record, opened, former)
        # A JPEG is decoded to a size that depends on the record, so its own bytes stand for it.
        is_jpeg = opened.format in ("JPEG", "MPO")
        return zlib_ng.crc32(Path(file).read_bytes() if is_jpeg else opened.tobytes()), pixels


def known_scale(image: Image.Image) -> Image.Image:
    if image.mode == "F" or (image.mode, image.format) == ("I", "TIFF"):
        raise ValueError("its pixels have 32 bits, and no known scale")
    return image


def decoded(record: Preparation, opened: Image.Image, former: bool = False) -> np.ndarray:
    """The release of format 1 ignored how much of a drafted JPEG's last row and column is picture: `former`."""
    side = DIGIT_PAGE if record.digit else DRAFT_MARGIN * max(record.uncropped)
    drafted = known_scale(opened).draft(None, (side, side))
    box = upright(drafted[1], opened.size, opened.getexif().get(ORIENTATION, 1)) if drafted and not former else None
    return prepared(record, ImageOps.exif_transpose(opened), box)


def upright(box: Box, size: tuple[int, int], orientation: int) -> Box:
    """Where a box in the top left corner lies once the picture is turned as its EXIF tag says."""
    (right, bottom), (width, height) = box[2:], size
    if orientation in TURNED:
        right, bottom, width, height = bottom, right, height, width
    left, top = (
        width - right if orientation in (2, 3, 6, 7) else 0,
        height - bottom if orientation in (3, 4, 7, 8) else 0,
    )
    return left, top, min(left + right, width), min(top + bottom, height)


def prepared(record: Preparation, image: Image.Image, box: Box | None = None) -> np.ndarray:
    """An upright picture, or a `box` of it, as CHW bytes."""
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image).clip(0, 65535) / 257).round().astype(np.uint8))
    if image.has_transparency_data and record.channels < 4:
        image = image.convert("RGBA")
        white_ink = record.digit and image.convert("LA").getcolors(1) is None and is_white(on(image, "white"))
        image = on(image, "black" if white_ink else "white")
    if record.digit:
        image, box = ImageOps.expand(as_digit(image.convert("L")), (record.width - DIGIT_FIELD) // 2), None
    image = resized(record, image.convert(MODES[record.channels]), box or (0, 0, *image.size))
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def resized(record: Preparation, image: Image.Image, box: Box) -> Image.Image:
    size, method = (record.width, record.height), Image.Resampling[record.interpolation.upper()]
    left, top, width, height = box[0], box[1], box[2] - box[0], box[3] - box[1]
    if record.resize == "pad":
        scale = min(record.width / width, record.height / height)
        inner = image.resize((max(1, round(width * scale)), max(1, round(height * scale))), method, box)
        image = Image.new(image.mode, size, f"rgb({PAD_GREY}, {PAD_GREY}, {PAD_GREY})")
        image.paste(inner, ((record.width - inner.width) // 2, (record.height - inner.height) // 2))
        return image
    if record.resize == "crop":  # as if scaled to whole pixels and then cut, which is how pretrained models were tested
        down, across = record.uncropped
        down, across = max(down, int(across * height / width)), max(across, int(down * width / height))
        x, y = round((across - record.width) / 2), round((down - record.height) / 2)
        xs = [min(box[2], left + width * edge / across) for edge in (x, x + record.width)]
        ys = [min(box[3], top + height * edge / down) for edge in (y, y + record.height)]
        box = (xs[0], ys[0], xs[1], ys[1])
    return image.resize(size, method, box)


def prepared_array(record: Preparation, images: np.ndarray, source: object) -> np.ndarray:
    """NCHW images, brought to the record's shape."""
    if images.shape[1:] == record.shape:
        return images
    if images.dtype != np.uint8 or images.shape[1] not in MODES:
        raise DataError(f"only uint8 pictures can be resized, but {source} has {images.dtype} {images.shape[1:]}")
    memory.require(len(images) * math.prod(check(record).shape), f"resizing {source}")
    result, record = np.empty((len(images), *record.shape), np.uint8), replace(record, digit=False)
    for i, pixels in enumerate(images):
        result[i] = prepared(record, as_picture(pixels))
    return result


def as_picture(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))


def write(image: np.ndarray, path: Path) -> None:
    """One CHW image, of any type, as a PNG file."""
    make_folder(path.parent)
    with replacing(path) as file:
        as_picture((255 * visible(image[None])[0]).round().astype(np.uint8)).save(file, "PNG")


def on(image: Image.Image, colour: str) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", image.size, colour), image)


def is_white(image: Image.Image) -> bool:
    return bool(np.asarray(image).min() > 250)


def measure(file: str) -> tuple[bool, tuple[int, int]] | None:
    """Whether a picture is grey, and its upright height and width, from its header. None if it has none."""
    try:
        with Image.open(file, formats=FORMATS) as image:
            palette = image.mode == "P" and not np.ptp(np.reshape(image.getpalette() or [], (-1, 3)), axis=1).any()
            turned = (image.format != "PNG" or "exif" in image.info) and image.getexif().get(ORIENTATION, 1) in TURNED
            grey = palette or image.mode.partition(";")[0] in GREY_MODES
            return grey, image.size if turned else (image.height, image.width)
    except DAMAGE:
        return None


def in_parallel(function: Callable[[Any], Any], files: Sequence[Any], title: str) -> Iterator[Any]:
    """`function` of each file, in order and a few at a time. At the end, all that it failed on are named."""

    def attempt(file: Any) -> Any:
        try:
            return function(file)
        except DAMAGE as error:
            return DataError(f"{printable(file)}: {printable(diagnose(file, error))}")

    failures, threads = [], get_num_threads()
    batches = (files[start : start + BATCH] for start in range(0, len(files), BATCH))
    with ThreadPoolExecutor(threads) as pool, bar(len(files), title, unit=" images", delay=0.5) as progress:
        while wave := list(itertools.islice(batches, 2 * threads)):
            for results in pool.map(lambda batch: list(map(attempt, batch)), wave):
                failures += [result for result in results if isinstance(result, DataError)]
                yield from [] if failures else results
                progress.update(len(results))
    if failures:
        raise DataError(
            f"{len(failures)} of {len(files):,} images cannot be read:\n  " + "\n  ".join(map(str, failures))
        )


def diagnose(file: str, error: Exception) -> str:
    if not isinstance(error, Image.UnidentifiedImageError):
        return getattr(error, "strerror", None) or str(error)
    with reading(file) as stream:
        kind = impostor(stream.read(64)) if os.path.getsize(file) else "empty"
    return f"it is {kind or 'damaged, or in none of the formats ' + ', '.join(FORMATS)}"


def overlay(image: np.ndarray, heat: np.ndarray) -> np.ndarray:
    """A CHW image as RGB bytes that are large enough to look at, dimmed, and red to yellow where `heat` is high."""
    pixels = (255 * visible(image[None])[0]).round().astype(np.uint8)
    size = tuple(side * -(-OVERLAY_SIDE // max(image.shape[1:])) for side in image.shape[:0:-1])
    picture = np.asarray(as_picture(pixels).convert("RGB").resize(size, Image.Resampling.NEAREST), np.float32)
    heat = np.asarray(Image.fromarray(heat).resize(size, Image.Resampling.BICUBIC)).clip(0, 1)[..., None]
    colour = 255 * np.dstack([np.ones_like(heat), (2 * heat - 1).clip(0), np.zeros_like(heat)])
    return (0.75 * picture * (1 - 0.5 * heat) + 0.5 * heat * colour).astype(np.uint8).transpose(2, 0, 1)
