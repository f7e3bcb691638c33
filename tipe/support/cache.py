"""Where downloads, unpacked archives and decoded pictures are kept."""

import os
from pathlib import Path

from tipe.support.files import as_path, make_folder


def cache_folder(name: str) -> Path:
    """A folder, made if need be, in `TIPE_CACHE` or else the user's cache."""
    from platformdirs import user_cache_dir

    folder = as_path(os.environ.get("TIPE_CACHE") or user_cache_dir("tipe")) / name
    make_folder(folder, "make the cache (TIPE_CACHE moves it)")
    return folder
