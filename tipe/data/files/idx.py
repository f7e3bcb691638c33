"""IDX files, as MNIST, Fashion-MNIST and EMNIST come."""

import math
import re
import string
import struct
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from tipe.data.files.streams import unpacked
from tipe.data.raw import SPLIT_NAMES, RawSplit, stored_split
from tipe.errors import DataError
from tipe.support import memory

TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
NAME = re.compile(rf"(.*?)[-_.]?({'|'.join(SPLIT_NAMES)})[-_.](images|labels)[-_.]idx\d(?:[-_.]\w+)*", re.IGNORECASE)
PIECE = 2**20

FASHION = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")
# CRC-32s of its two lists of labels; its files have the same names as MNIST's.
FASHION_LABELS = (0x2ED6E46A, 0x242BC73F)
EMNIST = {
    "letters": string.ascii_lowercase,
    "byclass": string.digits + string.ascii_uppercase + string.ascii_lowercase,
    **dict.fromkeys(["balanced", "bymerge"], string.digits + string.ascii_uppercase + "abdefghnqrt"),
}


def recognises(start: bytes) -> bool:
    return len(start) >= 4 and start[:2] == b"\0\0" and start[2] in TYPES and 1 <= start[3] <= 4


def read_array(path: Path) -> np.ndarray:
    with unpacked(path) as file:
        magic = file.read(4)
        if not recognises(magic):
            raise DataError(f"{path} is not an IDX file: it starts with {magic!r}")
        sizes = file.read(4 * magic[3])
        if len(sizes) < 4 * magic[3]:
            raise DataError(f"{path} is truncated: it ends inside its header")
        shape, dtype = struct.unpack(f">{magic[3]}I", sizes), np.dtype(TYPES[magic[2]])
        size, data = math.prod(shape) * dtype.itemsize, bytearray()
        if not size:
            raise DataError(f"{path} is empty: it declares the shape {shape}")
        memory.require(size, f"the array of shape {shape} that {path} declares")
        while len(data) <= size and (piece := file.read(PIECE)):
            data += piece
    if len(data) < size:
        raise DataError(f"{path} is truncated: the shape {shape} takes {size:,} bytes, but it has {len(data):,}")
    if len(data) > size:
        raise DataError(f"{path} is corrupt: it is longer than its shape {shape} takes")
    return np.frombuffer(data, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)


def read(images: Path, labels: Path | None = None) -> RawSplit:
    part = stored_split(images, read_array(images), read_array(labels) if labels else None, is_published=True)
    is_fashion = part.labels is not None and zlib.crc32(part.labels.data) in FASHION_LABELS
    return replace(part, classes=FASHION) if is_fashion else upright(part, images.name)


def upright(part: RawSplit, name: str) -> RawSplit:
    """EMNIST, known by its files' names, stores images transposed, and numbers its letters from 1."""
    if not re.search(r"(?<![a-z])emnist", name.lower()):
        return part
    kind = next((kind for kind in EMNIST if kind in name.lower()), "")
    labels = part.labels.astype(np.int64) - 1 if kind == "letters" and part.labels is not None else part.labels
    return replace(
        part, images=part.images.swapaxes(2, 3), labels=labels, classes=tuple(EMNIST.get(kind, string.digits))
    )


def sets_among(files: Sequence[Path]) -> dict[str, dict[str, dict[str, Path]]]:
    """IDX files by prefix, part and kind. Of a packed and an unpacked copy, the shorter name is taken."""
    sets: dict[str, dict[str, dict[str, Path]]] = defaultdict(lambda: defaultdict(dict))
    for file in sorted(files, key=lambda file: len(file.name)):
        if match := NAME.fullmatch(file.name):
            sets[match[1]][SPLIT_NAMES[match[2].lower()]].setdefault(match[3].lower(), file)
    return dict(sets)


def read_set(files: dict[str, dict[str, Path]]) -> dict[str, RawSplit]:
    for pair in files.values():
        if len(pair) == 1:
            ((kind, file),) = pair.items()
            raise DataError(f"the {'labels' if kind == 'images' else 'images'} file that goes with {file} is missing")
    return {name: read(**pair) for name, pair in files.items()}


def labels_of(images: Path) -> Path | None:
    """The labels file beside an images file, if there is one."""
    pairs = [pair for parts in sets_among(list(images.parent.iterdir())).values() for pair in parts.values()]
    stem = images.name.removesuffix(".gz")
    return next(
        (p.get("labels") for p in pairs if "images" in p and p["images"].name.removesuffix(".gz") == stem), None
    )
