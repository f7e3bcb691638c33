"""From a picture file to upright pixels, with every bit that it has."""

import contextlib
import importlib.util
import logging
import os
import re
import struct
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import Image, TiffImagePlugin
from zlib_ng import zlib_ng

from tipe.support.files import impostor

FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "GIF", "TIFF", "PPM", "AVIF")
HEIC, TIFF = re.compile(rb"....ftyp(he[ivm][cxms]|m[is]f1)", re.DOTALL), re.compile(rb"II[*+]\0|MM\0[*+]")
# What the libraries raise on a bad file.
DAMAGE = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, struct.error, Image.DecompressionBombError)
ORIENTATION, SIDEWAYS = 0x0112, (5, 6, 7, 8)  # EXIF's tag, and its values that swap the sides
TURNS = dict(enumerate(map(Image.Transpose, (0, 3, 1, 5, 4, 6, 2)), 2))  # by the tag's value
GREY_MODES = ("1", "L", "LA", "I", "F")
NARROW_GREYS = {"L;2": 85, "L;4": 17}  # Pillow multiplies such a PNG's levels, but not the one that is transparent
WIDE_COLOURS = re.compile("(RGB[AX]?|LA);16[BLN]")  # of which Pillow keeps only the high bytes
OTHER_BYTE = str.maketrans({"B": "L", "L": "B", "N": "B"})
WHITE_IS_ZERO, UNSIGNED, PLANES = 0, 1, 2  # values of TIFF's tags
Box = tuple[float, float, float, float]


class Deep(NamedTuple):
    """A picture of over 8 bits: its own numbers as [row][column][1 or 3], and any opacity, from 0 to 1."""

    values: np.ndarray
    opacity: np.ndarray | None = None


class Header(NamedTuple):
    """What is known of a picture before it is decoded. `size` is its upright height and width."""

    is_grey: bool
    size: tuple[int, int]
    is_deep: bool
    orientation: int = 1  # EXIF's


Opened = Image.Image | Deep


class Page(str):
    """The path of a TIFF stack, standing for one of its pages. It shows as stack.tif[3]."""

    path: str
    number: int

    def __new__(cls, path: str, number: int) -> "Page":
        page = super().__new__(cls, path)
        page.path, page.number = path, number
        return page

    def __str__(self) -> str:
        return f"{self.path}[{self.number}]"


def pages_of(file: str) -> list[str]:
    """The file itself, unless it is a stack. Thumbnails and a pyramid's smaller levels are no pages."""
    if not file.lower().endswith((".tif", ".tiff")):
        return [file]
    import tifffile

    logging.getLogger("tifffile").setLevel(logging.CRITICAL)
    with contextlib.suppress(Exception), tifffile.TiffFile(file) as tiff:  # a bad file is named when it is read
        pages: list[Any] = [page.aspage() for page in tiff.pages]
        numbers = [n for n, page in enumerate(pages) if page.shape == pages[0].shape and not page.is_mask]
        if len(numbers) > 1:
            return [Page(file, number) for number in numbers]
    return [file]


@contextlib.contextmanager
def opened(file: str) -> Iterator[Opened]:
    """Pillow is given a stream: from a path, it maps an uncompressed TIFF into memory with turned sides."""
    with open(file, "rb") as stream:
        start, page = stream.read(64), file.number if isinstance(file, Page) else 0
        try:
            image = Image.open(stream, formats=formats_for(start))
        except Image.UnidentifiedImageError:
            if not TIFF.match(start):
                kind = impostor(start) if start else "empty"
                raise ValueError(
                    f"it is {kind or 'damaged, or in none of the formats ' + ', '.join(FORMATS)}"
                ) from None
            yield instrument_tiff(stream, page)
            return
        if page:
            image.seek(page)
        is_wide_ppm = image.format == "PPM" and image.mode == "RGB" and ppm_white(image) > 255
        yield wide_ppm(image, stream) if is_wide_ppm else instrument_tiff(stream, page) if is_misread(image) else image


def ppm_white(image: Any) -> int:
    return image.tile[0].args[-1] if image.tile[0].codec_name != "raw" else 255


def wide_ppm(image: Any, stream: BinaryIO) -> Deep:
    """Pillow would cut it to 8 bits. It is scaled to 16, as Pillow scales a grey one."""
    stream.seek(image.tile[0].offset)
    content, count = stream.read(), 3 * image.width * image.height
    is_plain = image.tile[0].codec_name == "ppm_plain"
    values = np.array(content.split()[:count], np.int64) if is_plain else np.frombuffer(content, ">u2", count)
    return Deep(np.rint(values * (65535 / ppm_white(image))).astype(np.uint16).reshape(image.height, image.width, 3))


def is_misread(image: Opened) -> bool:
    """Pillow swaps the bytes of compressed big-endian words, and takes deep colours in planes for bytes."""
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        return False
    tags = image.tag_v2
    in_planes = tags.get(TiffImagePlugin.PLANAR_CONFIGURATION) == PLANES and image.mode == "RGB"
    is_swapped = tags.prefix == TiffImagePlugin.MM and image.mode in ("I", "F")
    is_banded = tags.get(TiffImagePlugin.SAMPLESPERPIXEL) == 3 and len(image.getbands()) < 3
    return is_swapped or is_banded or (in_planes and tags[TiffImagePlugin.BITSPERSAMPLE][0] > 8)


def formats_for(start: bytes) -> tuple[str, ...]:
    if not HEIC.match(start) or b"avif" in start:
        return FORMATS
    if not reads_heic():
        raise ValueError("it is HEIC, which needs a decoder: pip install pillow-heif")
    import pillow_heif

    pillow_heif.register_heif_opener()
    return ("HEIF",)


def reads_heic() -> bool:
    return importlib.util.find_spec("pillow_heif") is not None


def instrument_tiff(stream: BinaryIO, number: int) -> Opened:
    """The kinds that Pillow lacks, such as floats in colour or of 64 bits."""
    import tifffile

    stream.seek(0)
    try:
        with tifffile.TiffFile(stream, name="the file") as tiff:
            page = tiff.pages[number].aspage()
            if page.imagelength * page.imagewidth > 2 * (Image.MAX_IMAGE_PIXELS or np.inf):
                raise ValueError(f"{page.imagewidth:,} by {page.imagelength:,} pixels are too many")
            values, orientation = page.asarray(), page.tags.valueof(ORIENTATION)
    except Exception as error:  # of many kinds, from its codecs too
        raise ValueError(f"it is a TIFF file that cannot be read: {error}") from None
    values = np.atleast_3d(np.moveaxis(values, 0, -1) if page.axes.startswith("S") else values)
    if values.shape[2:] == (3,) and values.dtype == np.uint8 and values.size:  # three grey bands
        return Image.fromarray(np.ascontiguousarray(turned(values, orientation)))
    if values.shape[2:] not in [(1,), (3,)] or values.dtype.kind not in "iuf" or values.itemsize < 2 or not values.size:
        raise ValueError(f"it holds {values.dtype} of shape {values.shape}; a deep picture has 1 or 3 channels")
    return Deep(turned(inverted(values) if page.photometric == WHITE_IS_ZERO else values, orientation))


def orientation_of(image: Image.Image) -> Any:
    """The turn that is left to make. Pillow turns a TIFF by itself; and a good picture may have bad EXIF data."""
    if image.format == "TIFF":
        return None
    with contextlib.suppress(*DAMAGE, TypeError):
        return image.getexif().get(ORIENTATION)


def turned(values: np.ndarray, orientation: Any) -> np.ndarray:
    values = values.swapaxes(0, 1) if orientation in SIDEWAYS else values
    return values[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def turned_box(box: Box, size: tuple[int, int], orientation: Any) -> Box:
    """Where a box in the top left corner lies once the picture is turned."""
    (right, bottom), (width, height) = box[2:], size
    if orientation in SIDEWAYS:
        right, bottom, width, height = bottom, right, height, width
    left = width - right if orientation in (2, 3, 6, 7) else 0
    top = height - bottom if orientation in (3, 4, 7, 8) else 0
    return left, top, min(left + right, width), min(top + bottom, height)


def inverted(values: np.ndarray) -> np.ndarray:
    return -values if values.dtype.kind == "f" else ~values


def stored_mode(image: Image.Image) -> str:
    """How the file has its pixels, in Pillow's terms. That is known only until they are loaded."""
    args = next((tile.args for tile in getattr(image, "tile", ())), None)
    return str(args[0] if isinstance(args, tuple) and args else args)


def is_deep(picture: Opened) -> bool:
    return isinstance(picture, Deep) or picture.mode[0] in "IF" or bool(WIDE_COLOURS.fullmatch(stored_mode(picture)))


def upright(picture: Opened, side: int | None = None) -> tuple[Opened, Box | None]:
    """The pixels, and the box that the picture fills. A JPEG may leave out detail, down to a `side`."""
    if is_deep(picture):
        deep = picture if isinstance(picture, Deep) else deep_pixels(picture)
        if deep.values.dtype.kind == "f" and not np.isfinite(deep.values).all():
            raise ValueError("some of its pixels are NaN or infinite")
        return deep, None
    assert isinstance(picture, Image.Image)
    drafted, factor = side and picture.draft(None, (side, side)), NARROW_GREYS.get(stored_mode(picture))
    picture.load()
    if factor and picture.info.get("transparency", 255) <= 255 // factor:
        picture.info["transparency"] *= factor
    orientation = orientation_of(picture)
    box = turned_box(drafted[1], picture.size, orientation) if drafted else None
    return picture.transpose(TURNS[orientation]) if orientation in TURNS else picture, box


def deep_pixels(image: Image.Image) -> Deep:
    values = np.atleast_3d(wide_colours(image) if image.mode[0] not in "IF" else np.asarray(image))
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        if image.mode == "I" and image.tag_v2.get(TiffImagePlugin.SAMPLEFORMAT, (UNSIGNED,))[0] == UNSIGNED:
            values = values.view(np.uint32)
        if image.tag_v2.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == WHITE_IS_ZERO:
            values = inverted(values)
    values = turned(values, orientation_of(image))
    if values.shape[2] in (2, 4):
        return Deep(values[..., :-1], values[..., -1:] / np.float32(65535))
    clear = image.info.get("transparency")
    return Deep(values, None if clear is None else (values != clear).any(axis=2, keepdims=True).astype(np.float32))


def wide_colours(image: Any) -> np.ndarray:
    """Decodes twice. The second time it names the other byte order, and so Pillow keeps the low bytes."""
    again: Any = Image.open(image.fp, formats=[image.format])
    if stored_mode(image) == "LA;16B":  # whose four bytes can be read at once
        again.tile = [tile._replace(args="RGBA") for tile in again.tile]
        return np.asarray(again).view(">u2")

    def swapped(args: Any) -> Any:
        return args[:-1] + args[-1].translate(OTHER_BYTE) if isinstance(args, str) else (swapped(args[0]), *args[1:])

    again.tile = [tile._replace(args=swapped(tile.args)) for tile in again.tile]
    return np.asarray(again) + 256 * np.asarray(image, np.uint16)


def key_of(picture: Opened, file: str) -> int:
    """A number that depends on the content alone. A JPEG may be decoded to any size, so its own bytes stand for it."""
    if isinstance(picture, Deep):
        return zlib_ng.crc32(picture.values.tobytes())
    if picture.format not in ("JPEG", "MPO"):
        return zlib_ng.crc32(picture.tobytes())
    with open(file, "rb") as stream:
        return zlib_ng.crc32(stream.read())


def header_of(picture: Opened) -> Header:
    if isinstance(picture, Deep):
        return Header(picture.values.shape[2] == 1, picture.values.shape[:2], True)
    palette = picture.mode == "P" and not np.ptp(np.reshape(picture.getpalette() or [], (-1, 3)), axis=1).any()
    is_grey = palette or picture.mode.partition(";")[0] in GREY_MODES or stored_mode(picture) == "LA;16B"
    turn = orientation_of(picture) if picture.format != "PNG" or "exif" in picture.info else 1
    size = picture.size if turn in SIDEWAYS else (picture.height, picture.width)
    return Header(is_grey, size, is_deep(picture), turn if turn in TURNS else 1)


def reopened(picture: Image.Image) -> contextlib.AbstractContextManager[Opened]:
    """A caller's picture. One that has not been loaded from its file yet is read as the file would be."""
    file = getattr(picture, "filename", "")
    is_untouched = getattr(picture, "tile", None) and picture.format in ("TIFF", "PNG") and not picture.tell()
    return opened(file) if is_untouched and os.path.isfile(file) else contextlib.nullcontext(picture)
