"""Reads the frames of a video or of an animated image, one at a time."""

import contextlib
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageSequence

from tipe.data.images import decoding
from tipe.data.sources.listing import VIDEOS

USUAL_RATE = Fraction(25)  # frames a second, for a video that states none
ANIMATION_SUFFIXES = (".gif", ".webp", ".png", ".avif")  # of the image formats that may be animated


def is_video_or_animation(file: str) -> bool:
    """Return whether a file has a video's suffix, or is an image with several frames."""
    if not file.lower().endswith(ANIMATION_SUFFIXES):
        return file.lower().endswith(VIDEOS)
    try:
        with decoding.opened(file) as image:
            return bool(getattr(image, "is_animated", False))
    except decoding.DAMAGE:  # a bad file is reported when it is read
        return False


def frames_of(file: str) -> Iterator[Image.Image]:
    """Yield the upright frames of a video or an animated image. A bad file raises one of `decoding.DAMAGE`."""
    return video_frames(file) if file.lower().endswith(VIDEOS) else animation_frames(file)


def animation_frames(file: str) -> Iterator[Image.Image]:
    """Yield a copy of each frame of an animated image."""
    with decoding.opened(file) as image:
        assert isinstance(image, Image.Image)
        for frame in ImageSequence.Iterator(image):
            yield frame.copy()


class Timing(NamedTuple):
    """A video's `rate` in frames a second, and its `frame_count` if it states one."""

    rate: Fraction
    frame_count: int | None


@contextlib.contextmanager
def opened_video(file: str) -> Iterator[Any]:
    """Open a video, and yield its first stream. This needs the optional package `av`."""
    try:
        import av
    except ImportError:
        raise ValueError("it is a video, which needs a decoder: pip install av") from None
    # With no protocol allowed, a playlist that poses as a video cannot make FFmpeg open other files or URLs.
    options = {"protocol_whitelist": "none"}
    try:
        with open(file, "rb") as stream, av.open(stream, "r", options=options) as video:
            if not video.streams.video:
                raise ValueError("it has no video frames")
            yield video.streams.video[0]
    except av.FFmpegError as error:
        raise ValueError(f"it is damaged, or no video: {error.strerror}") from None


def timing_of(file: str) -> Timing:
    """Return the frame rate and the length of a video."""
    with opened_video(file) as stream:
        return Timing(stream.average_rate or USUAL_RATE, stream.frames or None)


def video_frames(file: str) -> Iterator[Image.Image]:
    """Yield each frame of a video's first stream, as a player shows it."""
    with opened_video(file) as stream:
        for frame in stream.container.decode(stream):
            yield as_shown(frame, stream.sample_aspect_ratio)


def as_shown(frame: Any, pixel_aspect: Fraction | None) -> Image.Image:
    """Return a video's frame with square pixels, and turned or mirrored as its display matrix says."""
    image: Image.Image = frame.to_image()
    if pixel_aspect and pixel_aspect != 1 and 1 / 4 <= pixel_aspect <= 4:
        image = image.resize((max(1, round(image.width * pixel_aspect)), image.height), Image.Resampling.BICUBIC)
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return image
    # A stored pixel at (x, y) is shown at (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    if abs(b) > abs(a):
        image = image.transpose(Image.Transpose.TRANSPOSE)
        a = c
        d = b
    if a < 0:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return image.transpose(Image.Transpose.FLIP_TOP_BOTTOM) if d < 0 else image
