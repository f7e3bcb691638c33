"""Decodes image files. The modules here import Pillow, which takes time, so they are imported where they are used."""

from dataclasses import dataclass
from pathlib import Path

from tipe.graph.preparation import Preparation


@dataclass(frozen=True)
class ImageFiles:
    """A set's image files, which have been surveyed and are still to be decoded.

    Attributes:
        root: The folder that they lie under.
        files: Their paths.
        size: Their height and width, if they all have the same.
        preparation: The one that suits them, and the user's settings.
        skip_unreadable: Whether to go on without files that cannot be decoded.
    """

    root: Path
    files: list[str]
    size: tuple[int, int] | None
    preparation: Preparation
    skip_unreadable: bool
