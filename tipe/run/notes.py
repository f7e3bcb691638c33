"""Prepares the notes that a run printed for its report, which people send to others."""

import os
from collections.abc import Iterable
from pathlib import Path

from tipe.data import Data
from tipe.run.config import SETTINGS, Recipe


def without_folders(notes: Iterable[str], recipe: Recipe, data: Data) -> tuple[str, ...]:
    """Return each note once, with its paths made relative to the data, or else cut to their last names."""
    paths = [getattr(recipe, name) for name, setting in SETTINGS.items() if setting.is_path]
    folders = {os.path.dirname(path) for path in paths if path and os.path.isabs(path)}
    folders |= {str(Path.home()), os.getcwd()}
    if data.root:
        folders |= {os.path.abspath(data.root), os.path.dirname(os.path.abspath(data.root))}
    else:
        folders |= {os.path.dirname(file) for split in data.parts.values() for file in split.files or ()}
    # The longest go first. The file system's root, which is its own parent, would match every slash.
    prefixes = [folder + os.sep for folder in folders if os.path.isabs(folder) and folder != os.path.dirname(folder)]
    prefixes.sort(key=len, reverse=True)
    cleaned = []
    for note in notes:
        for prefix in prefixes:
            note = note.replace(prefix, "")
        cleaned.append(note)
    return tuple(dict.fromkeys(cleaned))
