"""Prepares the notes that a run printed for its report, which people send to others."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

# An absolute path of any system, up to its last name. It may have spaces, but ends before the next item of a list.
FOLDERS = re.compile(r"""(?<![^\s"'(`])(?:[A-Za-z]:|~)?[/\\](?!\s)(?:(?:(?![,;:] ).)*[/\\])?""")


def without_folders(notes: Iterable[str], root: Path | None) -> tuple[str, ...]:
    """Return each note once, with its paths made relative to the data's `root`, or else cut to their last names."""
    inside_root = os.path.abspath(root) + os.sep if root else ""
    return tuple(dict.fromkeys(FOLDERS.sub("", note.replace(inside_root, "")) for note in notes))
