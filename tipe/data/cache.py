"""Where downloads and decoded folders are kept."""

import os
from pathlib import Path

from tipe.files import as_path, named_errors


def cache_folder(name: str) -> Path:
    """A folder, made if need be, in `TIPE_CACHE` or else the user's cache."""
    from platformdirs import user_cache_dir

    folder = as_path(os.environ.get("TIPE_CACHE") or user_cache_dir("tipe")) / name
    with named_errors("make the cache (TIPE_CACHE moves it)", folder):
        folder.mkdir(parents=True, exist_ok=True)
    return folder
