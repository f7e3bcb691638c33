"""NumPy archives, as Keras and MedMNIST save them."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from tipe.data.raw import SPLIT_NAMES, RawSplit, stored_split
from tipe.errors import DataError
from tipe.support import memory
from tipe.support.files import reading

KINDS = {"x": "images", "images": "images", "y": "labels", "labels": "labels", "masks": "labels"}


def read(path: Path) -> dict[str, RawSplit]:
    found: dict[str, dict[str, np.ndarray]] = {}
    try:
        with reading(path) as file, np.load(file, allow_pickle=False) as archive:
            memory.require(sum(member.file_size for member in archive.zip.infolist()), f"unpacking {path}")
            names = list(archive)
            for name in names:
                words = set(name.lower().split("_"))
                kinds, rest = words & KINDS.keys(), words - KINDS.keys()
                if len(kinds) == 1 and len(rest) <= 1 and rest <= SPLIT_NAMES.keys():
                    found.setdefault(SPLIT_NAMES[min(rest, default="train")], {})[KINDS[min(kinds)]] = archive[name]
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, MemoryError, RuntimeError) as error:
        if "allow_pickle" in str(error):
            raise DataError(f"{path} holds pickled objects, which tipe never opens; save arrays of numbers") from None
        raise DataError(f"{path} is truncated or corrupt: {error}") from None
    if not found or any("images" not in arrays for arrays in found.values()):
        raise DataError(
            f"expected arrays such as x_train and y_train, train_images and train_labels, or images and labels in "
            f"{path}, found {names!r:.200}. An archive of pictures needs the suffix .zip"
        )
    sources = {name: f"the {name} part of {path}" if len(found) > 1 else path for name in found}
    return {name: stored_split(sources[name], a["images"], a.get("labels")) for name, a in found.items()}
