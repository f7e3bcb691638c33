"""Lists what a folder holds, without the files that operating systems, notebooks and tipe's runs leave in it."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from tipe.data.raw import natural_sort_key
from tipe.errors import DataError
from tipe.support.files import named_errors
from tipe.support.run_files import FILES as RUN_FILES
from tipe.support.run_files import WORK, is_run
from tipe.support.terminal import note

IGNORED_NAMES = ("__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir")  # in lower case
JPEGS = (".jpg", ".jpeg", ".jfif", ".jpe", ".mpo")
HEIFS = (".heic", ".heif", ".hif", ".avif")
IMAGE_SUFFIXES = (*JPEGS, *HEIFS, ".png", ".bmp", ".webp", ".gif", ".tif", ".tiff", ".pgm", ".ppm", ".pbm")
VIDEOS = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".mts")
ANY_FILE_SUFFIX = re.compile(r"\.[A-Za-z]\w{0,3}$")


class FolderEntries(NamedTuple):
    """The paths of a folder's sub-folders and the names of its files, each in natural order (9 before 10)."""

    folders: list[Path]
    file_names: list[str]


def is_image(name: str) -> bool:
    """Return whether a file's name ends in the suffix of an image format."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def entries(folder: Path) -> FolderEntries:
    """Return a folder's sub-folders and file names, without hidden files, system files and what training runs wrote."""
    folder_names = []
    file_names = []
    with named_errors("read", folder), os.scandir(folder) as scan:
        for entry in scan:
            if entry.name.startswith(".") or entry.name.lower() in IGNORED_NAMES:
                continue
            if entry.is_dir():
                folder_names.append(entry.name)
            else:
                file_names.append(entry.name)
    if is_run(folder):  # a training run wrote here: RUN_FILES are its results, and WORK is its scratch folder
        file_names = [name for name in file_names if name not in RUN_FILES]
        folder_names = [name for name in folder_names if name != WORK]
    folders = [folder / name for name in sorted(folder_names, key=natural_sort_key) if not is_run(folder / name)]
    return FolderEntries(folders, sorted(file_names, key=natural_sort_key))


def has_images(folder: Path) -> bool:
    """Return whether a folder holds an image file at any depth."""
    return any(is_image(name) for _, _, names in os.walk(folder, followlinks=True) for name in names)


def sub_folders(folder: Path) -> list[Path]:
    """Return the sub-folders of a data set's folder.

    Raises:
        DataError: If it holds a broken link without a file suffix, which may be a class on a disk that is not mounted.
    """
    folders, file_names = entries(folder)
    for name in file_names:
        if not ANY_FILE_SUFFIX.search(name) and not os.path.exists(folder / name):
            raise DataError(f"{folder / name} is a broken link, to {os.readlink(folder / name)}")
    return folders


def images_under(folder: Path, quietly: bool = False, also: tuple[str, ...] = ()) -> list[str]:
    """Return the paths of the image files under a folder at any depth: first its own, then each sub-folder's.

    Args:
        folder: The folder to search.
        quietly: Whether to omit the note that names the files which are left out.
        also: Further suffixes to include, in lower case. The suffix "" includes every file.
    """
    if folder.is_symlink() and folder.parent.resolve().is_relative_to(folder.resolve()):
        raise DataError(f"{folder} is a link to a folder that holds it")
    suffixes = (*IMAGE_SUFFIXES, *also)
    children, file_names = entries(folder)
    if not quietly:
        others = [name for name in file_names if not name.lower().endswith(suffixes)]
        if others:
            note(f"files in {folder} are left out, as not named like images: {others!r:.100}")
    files = [os.path.join(folder, name) for name in file_names if name.lower().endswith(suffixes)]
    for child in children:
        files += images_under(child, quietly, also)
    return files
