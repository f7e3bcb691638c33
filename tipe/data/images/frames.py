"""Reads the frames of a video or of an animated image, one at a time."""

from collections.abc import Iterator

from PIL import Image, ImageSequence

from tipe.data.images import decoding
from tipe.data.sources.listing import VIDEOS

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


def video_frames(file: str) -> Iterator[Image.Image]:
    """Yield each frame of a video's first stream, rotated as the file says. This needs the optional package `av`."""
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
            for frame in video.decode(video=0):
                yield frame.to_image().rotate(frame.rotation, expand=True)
    except av.FFmpegError as error:
        raise ValueError(f"it is damaged, or no video: {error.strerror}") from None
