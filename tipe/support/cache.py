"""Locates the cache on disk that holds downloads, unpacked archives and decoded images."""

import os
from pathlib import Path

from tipe.support.files import as_path, make_folder


def cache_folder(name: str) -> Path:
    """Return the subfolder `name` of tipe's cache, creating it if needed.

    The cache is the folder that the environment variable `TIPE_CACHE` names, or else is in the user's cache folder.
    """
    from platformdirs import user_cache_dir

    folder = as_path(os.environ.get("TIPE_CACHE") or user_cache_dir("tipe")) / name
    make_folder(folder, "make the cache (TIPE_CACHE moves it)")
    return folder
