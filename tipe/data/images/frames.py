"""The frames of a video or an animation, one at a time."""

from collections.abc import Iterator

from PIL import Image, ImageSequence

from tipe.data.images import decoding
from tipe.data.sources.listing import VIDEOS

ANIMATIONS = (".gif", ".webp", ".png", ".avif")


def is_moving(file: str) -> bool:
    if not file.lower().endswith(ANIMATIONS):
        return file.lower().endswith(VIDEOS)
    try:
        with decoding.opened(file) as picture:
            return bool(getattr(picture, "is_animated", False))
    except decoding.DAMAGE:  # it is named when it is read
        return False


def frames_of(file: str) -> Iterator[Image.Image]:
    """Upright. It raises what a bad picture does."""
    if not file.lower().endswith(VIDEOS):
        with decoding.opened(file) as picture:
            assert isinstance(picture, Image.Image)
            yield from (frame.copy() for frame in ImageSequence.Iterator(picture))
        return
    try:
        import av
    except ImportError:
        raise ValueError("it is a video, which needs a decoder: pip install av") from None
    try:
        with open(file, "rb") as stream, av.open(stream, "r", options={"protocol_whitelist": "none"}) as video:
            if not video.streams.video:
                raise ValueError("it has no pictures")
            for frame in video.decode(video=0):
                yield frame.to_image().rotate(frame.rotation, expand=True)
    except av.FFmpegError as error:
        raise ValueError(f"it is damaged, or no video: {error.strerror}") from None
