"""Decodes an image file to upright pixels, and keeps every bit that the file has.

A deep image has over 8 bits in each channel. Pillow loses or misreads some of those, so they are held as arrays.
An orientation is a value of the EXIF tag, from 1 to 8, that says how the stored pixels must be turned or mirrored.
An image is upright once that has been done.
"""

import contextlib
import functools
import importlib.util
import io
import os
import re
import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple, cast

import numpy as np
from PIL import Image, ImageFile, TiffImagePlugin
from zlib_ng import zlib_ng

from tipe.data.images import tiff
from tipe.data.images.tiff import ORIENTATION_TAG, Plane, Planes
from tipe.support.files import describe_failed_download

FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "GIF", "TIFF", "PPM", "AVIF")
HEIC_SIGNATURE = re.compile(rb"....ftyp(he[ivm][cxms]|m[is]f1)", re.DOTALL)
TIFF_SIGNATURE = re.compile(rb"II[*+]\0|MM\0[*+]")
# What the libraries raise on a bad file.
DAMAGE = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, struct.error, Image.DecompressionBombError)

SIDEWAYS = (5, 6, 7, 8)  # the orientations that swap rows with columns
FLIPS_LEFT_RIGHT = (2, 3, 6, 7)  # the orientations that reverse the columns, after any such swap
FLIPS_TOP_BOTTOM = (3, 4, 7, 8)  # the orientations that reverse the rows, after any such swap
TRANSPOSE_FOR_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

GREY_MODES = ("1", "L", "LA", "I", "F")
# Pillow multiplies the levels of a 2-bit or 4-bit grey PNG by these, but not the level that is marked transparent.
LOW_BIT_GREY_FACTORS = {"L;2": 85, "L;4": 17}
DEEP_MULTICHANNEL_MODE = re.compile("(RGB[AX]?|LA);16[BLN]")  # of which Pillow keeps only the high bytes

WHITE_IS_ZERO = 0  # a value of TIFF's PhotometricInterpretation tag
UNSIGNED_INTEGERS = 1  # a value of TIFF's SampleFormat tag
SEPARATE_PLANES = 2  # a value of TIFF's PlanarConfiguration tag

Box = tuple[float, float, float, float]  # left, top, right, bottom


class DeepImage(NamedTuple):
    """An image with over 8 bits in each channel.

    Attributes:
        values: The file's own numbers, of shape (H, W, 1) or (H, W, 3).
        opacity: The alpha channel from 0 to 1, of shape (H, W, 1), if there is one.
    """

    values: np.ndarray
    opacity: np.ndarray | None = None


class Header(NamedTuple):
    """What is known of an image before it is decoded. `size` is its upright height and width."""

    is_grey: bool
    size: tuple[int, int]
    is_deep: bool
    orientation: int = 1  # from EXIF; 1 means that it is stored upright
    has_fourth_band: bool = False


Opened = Image.Image | DeepImage


class Page(str):
    """A path that stands for one image of a TIFF stack. It opens as stack.tif, and prints as stack.tif[3]."""

    path: str
    number: int
    planes: Planes

    def __new__(cls, path: str, number: int, planes: Planes) -> "Page":
        """Return a string equal to a file's `path`, which also carries an image's `number` and `planes`."""
        page = super().__new__(cls, path)
        page.path = path
        page.number = number
        page.planes = planes
        return page

    def __str__(self) -> str:
        return f"{self.path}[{self.number}]"


class InMemory(str):
    """An image file whose `content` is in memory. As a string it is the file's name, which may be empty."""

    content: bytes

    def __new__(cls, name: str, content: bytes) -> "InMemory":
        """Return a string equal to the `name`, which also carries the file's bytes."""
        file = super().__new__(cls, name)
        file.content = content
        return file


def pages_of(file: str) -> list[str]:
    """Return a `Page` for each image of a TIFF stack, or else just the file."""
    if isinstance(file, InMemory) or not file.lower().endswith((".tif", ".tiff")):
        return [file]
    with contextlib.suppress(*DAMAGE):  # a bad file is reported when it is read
        status = os.stat(file)
        return pages_in(file, status.st_ino, status.st_size, status.st_ctime_ns) or [file]
    return [file]


@functools.lru_cache(maxsize=4)
def pages_in(file: str, *version: int) -> list[str]:
    """Return a TIFF stack's pages, or nothing for one image. They are kept for as long as the file's `version` is."""
    with open(file, "rb") as stream:
        images = tiff.images_in(stream)
    return [Page(file, number, planes) for number, planes in enumerate(images)] if len(images) > 1 else []


@contextlib.contextmanager
def opened(file: str) -> Iterator[Opened]:
    """Open an image file, or one `Page` of a multi-page TIFF file, for the length of a `with` block.

    A bad file raises one of the exception types in `DAMAGE`.
    """
    # Pillow is given a stream: from a path, it memory-maps an uncompressed TIFF with its sides wrongly swapped.
    with io.BytesIO(file.content) if isinstance(file, InMemory) else open(file, "rb") as stream:
        yield open_stream(stream, file.planes if isinstance(file, Page) else None)


def open_stream(stream: BinaryIO, planes: Planes | None) -> Opened:
    """Return a Pillow image that is not loaded yet; or the decoded pixels, if Pillow cannot read them correctly.

    `stream` is an open image file, and `planes` picks an image of a TIFF stack. By default, that is its first.
    """
    first_bytes = stream.read(64)
    if TIFF_SIGNATURE.match(first_bytes):
        return open_tiff(stream, planes or tiff.images_in(stream)[0])
    try:
        image = Image.open(stream, formats=formats_for(first_bytes))
    except Image.UnidentifiedImageError:
        if not first_bytes:
            raise ValueError("it is empty") from None
        problem = describe_failed_download(first_bytes) or f"damaged, or in none of the formats {', '.join(FORMATS)}"
        raise ValueError(f"it is {problem}") from None
    if image.format == "PPM" and image.mode == "RGB" and ppm_white_level(image) > 255:
        return decode_deep_ppm(image, stream)
    return image


def open_tiff(stream: BinaryIO, planes: Planes) -> Opened:
    """Return one image of a TIFF file: from Pillow if it is a plain one, and otherwise from tifffile."""
    if len(planes) == 1 and not planes[0].position:
        with contextlib.suppress(SyntaxError, Image.UnidentifiedImageError):  # Pillow does not know this kind of pixel
            image = Image.open(stream, formats=["TIFF"])
            image.seek(planes[0].directory)
            if not pillow_misreads(image):
                return image
    return decode_unusual_tiff(stream, planes)


def ppm_white_level(image: ImageFile.ImageFile) -> int:
    """Return the maximum value that a PPM file's header states. The image must not be loaded yet."""
    # Pillow's tile describes the decoder. It is "raw" for a maximum of 255, and otherwise has that as its last
    # argument.
    tile = image.tile[0]
    if tile.codec_name == "raw":
        return 255
    return cast(tuple[str, int], tile.args)[-1]


def decode_deep_ppm(image: ImageFile.ImageFile, stream: BinaryIO) -> DeepImage:
    """Decode a colour PPM file that Pillow would cut to 8 bits. It is scaled to 16, as Pillow scales a grey one."""
    tile = image.tile[0]
    stream.seek(tile.offset)
    content = stream.read()
    count = 3 * image.width * image.height
    is_text = tile.codec_name == "ppm_plain"
    values = np.array(content.split()[:count], np.int64) if is_text else np.frombuffer(content, ">u2", count)
    scaled = np.rint(values * (65535 / ppm_white_level(image))).astype(np.uint16)
    return DeepImage(scaled.reshape(image.height, image.width, 3))


def pillow_misreads(image: Image.Image) -> bool:
    """Return True for a TIFF file that Pillow opens but would decode wrongly.

    Pillow swaps the bytes of compressed big-endian numbers, drops channels of a file that has many, and takes
    deep colours that are stored in separate planes for 8-bit ones.
    """
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        return False
    tags = image.tag_v2
    has_big_endian_numbers = tags.prefix == TiffImagePlugin.MM and image.mode in ("I", "F")
    samples = tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)
    loses_channels = (samples > 1 and len(image.getbands()) < min(samples, 3)) or samples > 4
    if has_big_endian_numbers or loses_channels:
        return True
    has_colour_planes = tags.get(TiffImagePlugin.PLANAR_CONFIGURATION) == SEPARATE_PLANES and image.mode == "RGB"
    return has_colour_planes and tags[TiffImagePlugin.BITSPERSAMPLE][0] > 8


def formats_for(first_bytes: bytes) -> tuple[str, ...]:
    """Return the formats that Pillow may try on a file that starts so. For a HEIC file, register its decoder first."""
    # An AVIF file can have the same signature as a HEIC file, but Pillow reads it without a plugin.
    if not HEIC_SIGNATURE.match(first_bytes) or b"avif" in first_bytes:
        return FORMATS
    if not reads_heic():
        raise ValueError("it is HEIC, which needs a decoder: pip install pillow-heif")
    import pillow_heif

    pillow_heif.register_heif_opener()
    return ("HEIF",)


def reads_heic() -> bool:
    """Return whether the optional decoder for HEIC files is installed."""
    return importlib.util.find_spec("pillow_heif") is not None


def decode_unusual_tiff(stream: BinaryIO, planes: Planes) -> Opened:
    """Return the upright pixels of a TIFF page that Pillow cannot read, such as floats in colour or of 64 bits.

    Upright means turned as its orientation tag says. 8-bit pixels come as a Pillow image, and others as a `DeepImage`.
    Three channels are returned as RGB, whatever they measure, and two get an empty third.
    """
    values, orientation, photometric = tiff.read(stream, planes)
    if values.shape[2:] == (2,):
        values = np.pad(values, [(0, 0), (0, 0), (0, 1)])
    is_8_bit = values.dtype == np.uint8
    has_numbers = is_8_bit or (values.dtype.kind in "iuf" and values.itemsize >= 2)
    if values.shape[2:] not in [(1,), (3,)] or not has_numbers or not values.size:
        raise ValueError(
            f"it holds {values.dtype} of shape {values.shape}, but an image file may have at most 3 channels; "
            "save more as arrays, in .npz"
        )
    if photometric == WHITE_IS_ZERO:
        values = inverted(values)
    values = turned(values, orientation)
    if is_8_bit:
        return Image.fromarray(np.ascontiguousarray(values if values.shape[2] == 3 else values[..., 0]))
    return DeepImage(values)


def orientation_of(image: Image.Image) -> int | None:
    """Return the EXIF orientation that is still to be applied to an image, or None if there is none."""
    if image.format == "TIFF":  # which Pillow turns by itself
        return None
    try:
        return image.getexif().get(ORIENTATION_TAG)
    except (*DAMAGE, TypeError):  # a good image may have bad EXIF data
        return None


def turned(values: np.ndarray, orientation: int | None) -> np.ndarray:
    """Return an upright view of (H, W) or (H, W, C) pixels that are stored with that EXIF `orientation`."""
    if orientation in SIDEWAYS:
        values = values.swapaxes(0, 1)
    row_step = -1 if orientation in FLIPS_TOP_BOTTOM else 1
    column_step = -1 if orientation in FLIPS_LEFT_RIGHT else 1
    return values[::row_step, ::column_step]


def turned_box(box: Box, size: tuple[int, int], orientation: int | None) -> Box:
    """Return where a box at the top left corner of a stored image lies once its EXIF `orientation` is applied.

    A box is left, top, right and bottom, so this one's last two numbers are its size. `size` is the stored width and
    height.
    """
    box_width, box_height = box[2:]
    width, height = size
    if orientation in SIDEWAYS:
        box_width, box_height = box_height, box_width
        width, height = height, width
    left = width - box_width if orientation in FLIPS_LEFT_RIGHT else 0
    top = height - box_height if orientation in FLIPS_TOP_BOTTOM else 0
    return left, top, min(left + box_width, width), min(top + box_height, height)


def inverted(values: np.ndarray) -> np.ndarray:
    """Return pixels with dark and light swapped: floats are negated, and integers have their bits flipped."""
    return -values if values.dtype.kind == "f" else ~values


def stored_mode(image: Image.Image) -> str:
    """Return Pillow's raw mode, such as "RGB;16B", for the pixels in the file. It is "None" once they are loaded."""
    # Pillow's tiles describe what is still to be decoded. The raw mode is the decoder's first or only argument.
    tiles = getattr(image, "tile", ())
    decoder_arguments = tiles[0].args if tiles else None
    if isinstance(decoder_arguments, tuple) and decoder_arguments:
        return str(decoder_arguments[0])
    return str(decoder_arguments)


def has_deep_grey_mode(image: Image.Image) -> bool:
    """Return whether Pillow holds an image as one channel of wide integers or floats, such as "I;16" or "F"."""
    return image.mode[0] in "IF"


def is_deep(image: Opened) -> bool:
    """Return whether an image has over 8 bits in each channel.

    Ask before a Pillow image is loaded: loading cuts an image with several channels to 8 bits.
    """
    if isinstance(image, DeepImage) or has_deep_grey_mode(image):
        return True
    return bool(DEEP_MULTICHANNEL_MODE.fullmatch(stored_mode(image)))


def has_fourth_band(image: Opened) -> bool:
    """Return whether an image is a TIFF with a band beside red, green and blue, which is seldom opacity."""
    return (
        isinstance(image, TiffImagePlugin.TiffImageFile)
        and image.tag_v2.get(TiffImagePlugin.SAMPLESPERPIXEL) == 4
        and image.mode != "CMYK"
    )


def upright(image: Opened, side: int | None = None, keeps_fourth_band: bool = False) -> tuple[Opened, Box | None]:
    """Decode an opened image, and turn it as its EXIF orientation says.

    Args:
        image: An image from `opened`, or any other Pillow image.
        side: If given, a JPEG may be decoded at a reduced size, with no side under this many pixels.
        keeps_fourth_band: Whether a TIFF's fourth band is kept, as its opacity. In aerial images, it is infrared.

    Returns:
        The pixels, as a `DeepImage` if they have over 8 bits, and a box, which is None except for a JPEG with a `side`.
        A reduced size is rounded up to whole pixels, so the box gives the exact (left, top, right, bottom) of the
        original image within the decoded one.
    """
    drops_band = has_fourth_band(image) and not keeps_fourth_band
    if is_deep(image):
        deep = image if isinstance(image, DeepImage) else decode_deep(image)
        if deep.values.dtype.kind == "f" and not np.isfinite(deep.values).all():
            raise ValueError("some of its pixels are NaN or infinite")
        return DeepImage(deep.values) if drops_band else deep, None
    assert isinstance(image, Image.Image)
    # `draft` asks for the reduced size, and returns the mode and the box; or None, if the image is no JPEG.
    draft = image.draft(None, (side, side)) if side else None
    load_with_transparency(image)
    orientation = orientation_of(image)
    box = turned_box(draft[1], image.size, orientation) if draft else None
    if orientation in TRANSPOSE_FOR_ORIENTATION:
        image = image.transpose(TRANSPOSE_FOR_ORIENTATION[orientation])
    return image.convert("RGB") if drops_band else image, box


def load_with_transparency(image: Image.Image) -> None:
    """Load an image's pixels. In a 2-bit or 4-bit grey PNG, also scale the transparent grey level to 8 bits.

    Pillow multiplies such a file's pixels by a `factor`, but not the level that is marked transparent. A level above
    255 // factor is outside the file's range, and is left alone.
    """
    factor = LOW_BIT_GREY_FACTORS.get(stored_mode(image))
    image.load()
    if factor and image.info.get("transparency", 255) <= 255 // factor:
        image.info["transparency"] *= factor


def decode_deep(image: Image.Image) -> DeepImage:
    """Return the upright pixels of a Pillow image that has over 8 bits, with any transparency as their opacity.

    Upright means turned as its EXIF orientation says. The values have the shape (H, W, C), and opacity is from 0 to 1.
    """
    values = np.atleast_3d(np.asarray(image) if has_deep_grey_mode(image) else decode_deep_channels(image))
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        tags = image.tag_v2
        if image.mode == "I" and tags.get(TiffImagePlugin.SAMPLEFORMAT, (UNSIGNED_INTEGERS,))[0] == UNSIGNED_INTEGERS:
            values = values.view(np.uint32)  # Pillow's mode "I" is always signed
        if tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == WHITE_IS_ZERO:
            values = inverted(values)
    values = turned(values, orientation_of(image))
    has_alpha = values.shape[2] in (2, 4)
    if has_alpha:
        return DeepImage(values[..., :-1], values[..., -1:] / np.float32(65535))
    transparent_colour = image.info.get("transparency")
    if transparent_colour is None:
        return DeepImage(values)
    is_opaque = (values != transparent_colour).any(axis=2, keepdims=True)
    return DeepImage(values, is_opaque.astype(np.float32))


def decode_deep_channels(image: Image.Image) -> np.ndarray:
    """Return all 16 bits of a PNG or TIFF file with several channels, of which Pillow would keep only the high 8."""
    stream = cast(BinaryIO, cast(ImageFile.ImageFile, image).fp)
    if image.format == "TIFF":
        page = tiff.read(stream, (Plane(image.tell()),))
        # Pillow turns a TIFF file upright by itself, so callers expect that to have been done.
        return turned(page.values[..., : len(image.getbands())], page.orientation)
    import imagecodecs

    stream.seek(0)
    return imagecodecs.png_decode(stream.read())


def checksum_of(image: Opened, file: str) -> int:
    """Return a checksum of an image's pixels. A JPEG may be decoded at any size, so its file's bytes are used."""
    if isinstance(image, DeepImage):
        return zlib_ng.crc32(image.values.tobytes())
    if image.format not in ("JPEG", "MPO"):
        return zlib_ng.crc32(image.tobytes())
    with open(file, "rb") as stream:
        return zlib_ng.crc32(stream.read())


def header_of(image: Opened) -> Header:
    """Return the header of an image that has just been opened: its upright size, orientation, colour and depth.

    Upright means turned as its EXIF orientation says. The size is a height and a width, and "deep" is over 8 bits.
    """
    if isinstance(image, DeepImage):
        return Header(is_grey=image.values.shape[2] == 1, size=image.values.shape[:2], is_deep=True)
    # "LA;16B" is a PNG file's 16-bit grey with alpha, which Pillow opens as RGBA.
    is_grey = has_grey_palette(image) or image.mode.partition(";")[0] in GREY_MODES or stored_mode(image) == "LA;16B"
    # Pillow would decode all of a PNG file to look for EXIF data after its pixels.
    is_png_without_exif = image.format == "PNG" and "exif" not in image.info
    orientation = None if is_png_without_exif else orientation_of(image)
    if orientation not in TRANSPOSE_FOR_ORIENTATION:
        orientation = 1
    size = (image.width, image.height) if orientation in SIDEWAYS else (image.height, image.width)
    return Header(is_grey, size, is_deep(image), orientation, has_fourth_band(image))


def has_grey_palette(image: Image.Image) -> bool:
    """Return whether an image has a palette in which every colour is a grey."""
    if image.mode != "P":
        return False
    colours = np.reshape(image.getpalette() or [], (-1, 3))
    return not np.ptp(colours, axis=1).any()


def reopened(image: Image.Image) -> contextlib.AbstractContextManager[Opened]:
    """Return a context manager that gives a user's Pillow image as `opened` would.

    A TIFF or PNG image that is not loaded yet and is on its first page is opened again from its file, so that it is
    read just as the file would be. Any other image is given as it is.
    """
    file = getattr(image, "filename", "")
    is_untouched = getattr(image, "tile", None) and image.format in ("TIFF", "PNG") and not image.tell()
    if is_untouched and os.path.isfile(file):
        return opened(file)
    return contextlib.nullcontext(image)
