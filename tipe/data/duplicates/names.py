"""What file names say about near-duplicates: the marks of augmenting tools, and the numbers of a clip's frames."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

# Removing these from a file's stem leaves the name of the image that it was made from.
COPY_MARKS = re.compile(
    r"(_(jpe?g|png|bmp|webp|tiff?))?\.rf\.\w+$"  # Roboflow
    r"|^aug(mented)?[-_]|^copy of | - copy( \(\d+\))?$| copy( \d+)?$"
    r"|([-_](aug(mented)?|flip(ped)?|[hv]flip|mirror(ed)?|rot(ated?)?)[-_]?\d*)+$",
    re.IGNORECASE,
)
AUGMENTOR_COPY = re.compile(r".*_original_(?P<source>.*)\.\w+_[0-9a-f-]{36}$")

# A number alone, as in cat_1, is no frame number: the name must also speak of a frame or a video.
FRAME_NAMES = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(?P<clip>(.*[^a-z])?(frame|frm))[-_ .]?(?P<number>\d{1,18})(\D.*)?",  # walk_frame012, frame_000012
        r"(?P<clip>.*[-_.](mp4|mov|avi|mkv|webm))[-_](?P<number>\d{1,18})",  # walk_mp4-12
        r"(?P<clip>(.*[^a-z])?(clip|vid|video|seq|sequence)[-_ ]?\d+)[-_ .]+[a-z]*(?P<number>\d{1,18})",  # video3_012
    )
]


class Frame(NamedTuple):
    """An image's place in a video: a name that all the clip's frames share, and its number among them."""

    clip: str
    number: int


def original_stem(file: str) -> str:
    """Return a file's stem without the marks that an augmenting tool has added."""
    return COPY_MARKS.sub("", AUGMENTOR_COPY.sub(r"\g<source>", stem_of(file)))


def stem_of(file: str) -> str:
    """Return a file's name without its folder or suffix."""
    return os.path.splitext(os.path.basename(file))[0]


def folder_name(file: str) -> str:
    """Return the name of the folder that a file lies in."""
    return os.path.basename(os.path.dirname(file))


def augmentation_sources(files: Sequence[str]) -> list[str | None]:
    """Return, for each file, a name that it shares with its augmented copies, or None if it has none.

    Equal stems count only if a tool has marked one of the files, and their folders have the same name.
    """
    sources = [f"{folder_name(file)}/{original_stem(file)}" for file in files]
    marked = {source for source, file in zip(sources, files, strict=True) if original_stem(file) != stem_of(file)}
    return [source if source in marked else None for source in sources]


def frame_named(file: str) -> Frame | None:
    """Return the video clip and frame number in a name such as walk_frame012.jpg, or None if it has none."""
    stem = original_stem(file)
    for pattern in FRAME_NAMES:
        match = pattern.fullmatch(stem)
        if match:
            # A file that is named after its folder, as frame/frame_1.jpg, is an image of the class "frame", not a
            # video's frame.
            is_class_name = match["clip"].casefold() == folder_name(file).casefold()
            return None if is_class_name else Frame(match["clip"], int(match["number"]))
    return None


def frames_named(files: Sequence[str]) -> list[Frame | None]:
    """Return the video clip and frame number in each file's name, or None, with clips of one name told apart.

    A clip may be spread over the folders of classes or splits. But if a frame's number occurs in two folders, each
    folder holds a clip of its own.
    """
    frames = [frame_named(file) for file in files]
    folders: defaultdict[Frame, set[str]] = defaultdict(set)
    for file, frame in zip(files, frames, strict=True):
        if frame:
            folders[frame].add(os.path.dirname(file))
    ambiguous = {frame.clip for frame, places in folders.items() if len(places) > 1}
    for row, frame in enumerate(frames):
        if frame and frame.clip in ambiguous:
            frames[row] = Frame(os.path.join(os.path.dirname(files[row]), frame.clip), frame.number)
    return frames
