"""Lists of image files with their masks, before any of them is read."""

from pathlib import Path
from typing import Any, NamedTuple

COLOUR = 1 << 32  # added to 0xRRGGBB, so that one integer can stand for either a colour or a plain value in a mask
Names = dict[str, int]  # each class, in the export's order, with its value in the masks or COLOUR + 0xRRGGBB


class Pair(NamedTuple):
    """An image file, and where its mask comes from.

    Attributes:
        image_file: The image's file.
        masks: One mask file; or, for each class after the background, a file or None. It is empty with `outlines`.
        part: The name of the image's split.
        outlines: If the mask is to be drawn, the image's `Annotated` and whether its coordinates are relative.
    """

    image_file: str
    masks: tuple[str | None, ...]
    part: str | None = "train"
    outlines: Any = None


class Pairs(NamedTuple):
    """All the images and masks of a set.

    Attributes:
        root: The folder that they lie under.
        pairs: Each image with its mask.
        names: The value of each class in the masks, by its name. It is empty if the set names no classes.
        sources: The other files that were read, such as annotations or a list of classes.
        is_layered: Whether each image has a separate mask file for each class.
    """

    root: Path
    pairs: list[Pair]
    names: Names
    sources: list[str]
    is_layered: bool = False
