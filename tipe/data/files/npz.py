"""Reads NumPy's .npz archives of images and labels, with the array names that Keras and MedMNIST use."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from tipe.data.raw import SPLIT_NAMES, RawSplit, stored_split
from tipe.errors import DataError
from tipe.support import memory
from tipe.support.files import reading

# What an array holds, by a word in its name.
CONTENT_BY_WORD = {"x": "images", "images": "images", "y": "labels", "labels": "labels", "masks": "labels"}


def read(path: Path) -> dict[str, RawSplit]:
    """Return the splits in an .npz file by name. Arrays whose names say nothing of images or labels are ignored."""
    arrays_by_split: dict[str, dict[str, np.ndarray]] = {}
    try:
        with reading(path) as file, np.load(file, allow_pickle=False) as archive:
            memory.require(sum(member.file_size for member in archive.zip.infolist()), f"unpacking {path}")
            array_names = list(archive)
            for array_name in array_names:
                if meaning := parse_array_name(array_name):
                    split_name, content = meaning
                    arrays_by_split.setdefault(split_name, {})[content] = archive[array_name]
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, MemoryError, RuntimeError) as error:
        if "allow_pickle" in str(error):
            raise DataError(f"{path} holds pickled objects, which tipe never opens; save arrays of numbers") from None
        raise DataError(f"{path} is truncated or corrupt: {error}") from None
    if not arrays_by_split or any("images" not in arrays for arrays in arrays_by_split.values()):
        raise DataError(
            f"expected arrays such as x_train and y_train, train_images and train_labels, or images and labels in "
            f"{path}, found {array_names!r:.200}. An archive of image files needs the suffix .zip"
        )
    splits = {}
    for name, arrays in arrays_by_split.items():
        source = f"the {name} split of {path}" if len(arrays_by_split) > 1 else path
        splits[name] = stored_split(source, arrays["images"], arrays.get("labels"))
    return splits


def parse_array_name(name: str) -> tuple[str, str] | None:
    """Return the split and the content that an array's name stands for, or None if it is not such a name.

    `y_val` gives ("validation", "labels"). A name without a split, such as `images`, belongs to the train split.
    """
    words = set(name.lower().split("_"))
    content_words = words & CONTENT_BY_WORD.keys()
    other_words = words - content_words
    if len(content_words) != 1 or len(other_words) > 1:
        return None
    split_word = other_words.pop() if other_words else "train"
    if split_word not in SPLIT_NAMES:
        return None
    return SPLIT_NAMES[split_word], CONTENT_BY_WORD[content_words.pop()]
