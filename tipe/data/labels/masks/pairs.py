"""Pictures with their masks, before they are read."""

from pathlib import Path
from typing import Any, NamedTuple

COLOUR = 1 << 32
Names = dict[str, int]  # each class, in the export's order, with its value in the masks or COLOUR + 0xRRGGBB


class Pair(NamedTuple):
    """A picture's `masks` are one file, or one or None for each class after the ground; or `outlines` make its mask."""

    picture: str
    masks: tuple[str | None, ...]
    part: str | None = "train"
    outlines: Any = None  # what the annotations say of it


class Pairs(NamedTuple):
    root: Path
    pairs: list[Pair]
    names: Names
    sources: list[str]  # the other files that were read
    is_layered: bool = False  # whether there is a mask for each class
