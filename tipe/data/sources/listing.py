"""What a folder holds, without what systems and notebooks leave in it."""

import os
import re
from pathlib import Path

from tipe.data.raw import natural
from tipe.errors import DataError
from tipe.support.files import named_errors
from tipe.support.run_files import FILES as RUN_FILES
from tipe.support.run_files import WORK, is_run
from tipe.support.terminal import note

LITTER = ("__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir")
JPEGS, HEIFS = (".jpg", ".jpeg", ".jfif", ".jpe", ".mpo"), (".heic", ".heif", ".hif", ".avif")
IMAGE_SUFFIXES = (*JPEGS, *HEIFS, ".png", ".bmp", ".webp", ".gif", ".tif", ".tiff", ".pgm", ".ppm", ".pbm")
VIDEOS = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".mts")
FILE_SUFFIX = re.compile(r"\.[A-Za-z]\w{0,3}$")


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def entries(folder: Path) -> tuple[list[Path], list[str]]:
    """The sub-folders, and the names of the files, in natural order. What tipe's runs wrote is left out."""
    folders, files = list[str](), list[str]()
    with named_errors("read", folder), os.scandir(folder) as scan:
        for entry in scan:
            if not entry.name.startswith(".") and entry.name.lower() not in LITTER:
                (folders if entry.is_dir() else files).append(entry.name)
    if is_run(folder):
        files = [name for name in files if name not in RUN_FILES]
        folders = [name for name in folders if name != WORK]
    folders = [name for name in folders if not is_run(folder / name)]
    return [folder / name for name in sorted(folders, key=natural)], sorted(files, key=natural)


def has_images(folder: Path) -> bool:
    return any(is_image(name) for _, _, names in os.walk(folder, followlinks=True) for name in names)


def sub_folders(folder: Path) -> list[Path]:
    """Those of a data set, where a link that leads nowhere may be a class on a disk that is not there."""
    folders, names = entries(folder)
    for link in (folder / name for name in names if not FILE_SUFFIX.search(name)):
        if not os.path.exists(link):
            raise DataError(f"{link} is a broken link, to {os.readlink(link)}")
    return folders


def images_under(folder: Path, quietly: bool = False, also: tuple[str, ...] = ()) -> list[str]:
    """The pictures at any depth, and the files with those suffixes."""
    if folder.is_symlink() and folder.parent.resolve().is_relative_to(folder.resolve()):
        raise DataError(f"{folder} is a link to a folder that holds it")
    folders, names = entries(folder)
    if not quietly and (others := [name for name in names if not name.lower().endswith((*IMAGE_SUFFIXES, *also))]):
        note(f"files in {folder} are left out, as not named like pictures: {others!r:.100}")
    files = [os.path.join(folder, name) for name in names if name.lower().endswith((*IMAGE_SUFFIXES, *also))]
    return files + [file for child in folders for file in images_under(child, quietly, also)]
