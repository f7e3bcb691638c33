"""Picture files of any kind and size, as NCHW bytes of one shape."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from tipe.engine.machine import get_num_threads
from tipe.errors import DataError
from tipe.readers.digits import as_digit
from tipe.support import memory
from tipe.support.files import impostor, reading
from tipe.support.progress import bar
from tipe.support.text import printable

FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "GIF", "TIFF", "PPM")
GREY_MODES = ("1", "L", "LA", "I")
BATCH = 32  # files in one thread's task
DAMAGE = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)  # what Pillow raises


@dataclass(frozen=True)
class Preparation:
    """Pictures are turned upright, put on white and stretched to the size, or else laid out as a `digit`."""

    channels: int
    height: int
    width: int
    digit: bool = False

    def __post_init__(self) -> None:
        if self.channels not in (1, 3, 4):
            raise DataError(f"pictures have 1, 3 or 4 channels, not {self.channels}")
        memory.require(4 * BATCH * get_num_threads() * self.channels * self.height * self.width, "that image size")

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width

    def read(self, file: str) -> np.ndarray:
        with Image.open(file, formats=FORMATS) as opened:
            if opened.mode == "F" or (opened.mode, opened.format) == ("I", "TIFF"):
                raise ValueError("its pixels have 32 bits, and no known scale")
            side = 512 if self.digit else 2 * max(self.height, self.width)
            opened.draft(None, (side, side))  # lets JPEG skip detail that would be lost anyway
            return self.apply(ImageOps.exif_transpose(opened))

    def apply(self, image: Image.Image) -> np.ndarray:
        if image.mode.startswith("I"):
            image = Image.fromarray((np.asarray(image).clip(0, 65535) / 257).round().astype(np.uint8))
        if image.has_transparency_data and self.channels < 4:
            image = image.convert("RGBA")
            white_ink = self.digit and image.convert("LA").getcolors(1) is None and is_white(on(image, "white"))
            image = on(image, "black" if white_ink else "white")
        if self.digit:
            image = ImageOps.expand(as_digit(image.convert("L")), (self.width - 28) // 2)
        image = image.convert({1: "L", 3: "RGB", 4: "RGBA"}[self.channels])
        image = image.resize((self.width, self.height), Image.Resampling.BILINEAR)
        return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)

    def apply_to_array(self, images: np.ndarray, source: object) -> np.ndarray:
        if images.shape[1:] == self.shape:
            return images
        if images.dtype != np.uint8 or images.shape[1] not in (1, 3, 4):
            raise DataError(f"only uint8 pictures can be resized, but {source} has {images.dtype} {images.shape[1:]}")
        memory.require(len(images) * self.channels * self.height * self.width, f"resizing {source}")
        result = np.empty((len(images), *self.shape), np.uint8)
        for i, pixels in enumerate(images):
            result[i] = self.apply(Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0)))
        return result


def on(image: Image.Image, colour: str) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", image.size, colour), image)


def is_white(image: Image.Image) -> bool:
    return bool(np.asarray(image).min() > 250)


def measure(file: str) -> tuple[bool, tuple[int, int]] | None:
    """Whether a picture is grey, and its upright height and width, from its header. None if it has none."""
    try:
        with Image.open(file, formats=FORMATS) as image:
            palette = image.mode == "P" and not np.ptp(np.reshape(image.getpalette() or [], (-1, 3)), axis=1).any()
            turned = (image.format != "PNG" or "exif" in image.info) and image.getexif().get(0x0112, 1) in (5, 6, 7, 8)
            grey = palette or image.mode.partition(";")[0] in GREY_MODES
            return grey, image.size if turned else (image.height, image.width)
    except DAMAGE:
        return None


def in_parallel(function: Callable[[str], Any], files: Sequence[str], title: str) -> Iterator[Any]:
    """`function` of each file, in order and a few at a time. At the end, all that it failed on are named."""

    def attempt(file: str) -> Any:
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
