"""Reads IDX files, the format of MNIST, Fashion-MNIST and EMNIST.

An IDX file holds one array: two zero bytes, a code for the type, the number of axes, the size of each axis, and then
the values, all big-endian. Each split of a data set is a pair of such files, one of images and one of labels.
"""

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

from tipe.data.files.streams import open_decompressed
from tipe.data.raw import SPLIT_NAMES, RawSplit, stored_split
from tipe.errors import DataError
from tipe.support import memory

DTYPE_BY_CODE = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
# Matches a name such as emnist-letters-train-images-idx3-ubyte.gz, whose prefix is emnist-letters.
FILE_NAME = re.compile(
    rf"(?P<prefix>.*?)[-_.]?(?P<split>{'|'.join(SPLIT_NAMES)})[-_.](?P<content>images|labels)[-_.]idx\d(?:[-_.]\w+)*",
    re.IGNORECASE,
)
CHUNK_BYTES = 2**20

FASHION_CLASSES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)
# Fashion-MNIST's files have the same names as MNIST's, so it is known by the CRC-32s of its two arrays of labels.
FASHION_LABEL_CHECKSUMS = (0x2ED6E46A, 0x242BC73F)
# By the variant that a file's name mentions. Each character is a class. Any other variant has only the digits.
EMNIST_CLASSES = {
    "letters": string.ascii_lowercase,
    "byclass": string.digits + string.ascii_uppercase + string.ascii_lowercase,
    "balanced": string.digits + string.ascii_uppercase + "abdefghnqrt",
    "bymerge": string.digits + string.ascii_uppercase + "abdefghnqrt",
}

# The files of one data set: first by the name of the split, and then by "images" or "labels".
DatasetFiles = dict[str, dict[str, Path]]


def is_idx(start: bytes) -> bool:
    """Return whether a file that starts with these bytes is an IDX array of one to four axes.

    The format starts with two zero bytes, a byte for the type of the values, and a byte for the number of axes.
    """
    return len(start) >= 4 and start[:2] == b"\0\0" and start[2] in DTYPE_BY_CODE and 1 <= start[3] <= 4


def read_array(path: Path) -> np.ndarray:
    """Return the array in an IDX file, which may be gzipped, in the machine's byte order."""
    with open_decompressed(path) as file:
        magic = file.read(4)  # two zeros, the code of the type, and the number of axes
        if not is_idx(magic):
            raise DataError(f"{path} is not an IDX file: it starts with {magic!r}")
        dtype = np.dtype(DTYPE_BY_CODE[magic[2]])
        axis_count = magic[3]
        shape_bytes = file.read(4 * axis_count)
        if len(shape_bytes) < 4 * axis_count:
            raise DataError(f"{path} is truncated: it ends inside its header")
        shape = struct.unpack(f">{axis_count}I", shape_bytes)
        size = math.prod(shape) * dtype.itemsize
        if not size:
            raise DataError(f"{path} is empty: it declares the shape {shape}")
        memory.require(size, f"the array of shape {shape} that {path} declares")
        data = bytearray()
        while len(data) <= size:  # reading past the declared size shows whether the file is too long
            chunk = file.read(CHUNK_BYTES)
            if not chunk:
                break
            data += chunk
    if len(data) < size:
        raise DataError(f"{path} is truncated: the shape {shape} takes {size:,} bytes, but it has {len(data):,}")
    if len(data) > size:
        raise DataError(f"{path} is corrupt: it is longer than its shape {shape} takes")
    return np.frombuffer(data, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)


def read_split(images_file: Path, labels_file: Path | None = None) -> RawSplit:
    """Return the split in a pair of IDX files. Fashion-MNIST and EMNIST are recognised, and get their class names."""
    images = read_array(images_file)
    labels = read_array(labels_file) if labels_file else None
    # `is_published` marks a standard benchmark, whose splits are used as they are, with no search for near-duplicates.
    split = stored_split(images_file, images, labels, is_published=True)
    # Fashion-MNIST's files have the same names as MNIST's, so it is known by the checksum of its labels.
    if split.labels is not None and zlib.crc32(split.labels.data) in FASHION_LABEL_CHECKSUMS:
        return replace(split, classes=FASHION_CLASSES)
    return corrected_if_emnist(split, images_file.name)


def corrected_if_emnist(split: RawSplit, file_name: str) -> RawSplit:
    """Return a split of EMNIST with upright images, labels from 0 and class names, and any other split unchanged.

    EMNIST is known by its files' names. It stores its images transposed, and numbers its letters from 1.
    """
    file_name = file_name.lower()
    if not re.search(r"(?<![a-z])emnist", file_name):
        return split
    variant = next((variant for variant in EMNIST_CLASSES if variant in file_name), "")
    labels = split.labels
    if variant == "letters" and labels is not None:
        labels = labels.astype(np.int64) - 1
    classes = tuple(EMNIST_CLASSES.get(variant, string.digits))
    return replace(split, images=split.images.swapaxes(2, 3), labels=labels, classes=classes)


def datasets_among(files: Sequence[Path]) -> dict[str, DatasetFiles]:
    """Return the files that have IDX names, grouped into data sets by the prefix of the name ("" for MNIST's).

    Each data set maps a split's name to {"images": path, "labels": path}, either of which may be missing.
    Of a gzipped and a plain copy of one file, the one with the shorter name is taken.
    """
    datasets: dict[str, DatasetFiles] = defaultdict(lambda: defaultdict(dict))
    for file in sorted(files, key=lambda file: len(file.name)):
        if match := FILE_NAME.fullmatch(file.name):
            split_name = SPLIT_NAMES[match["split"].lower()]
            pair = datasets[match["prefix"]][split_name]
            pair.setdefault(match["content"].lower(), file)
    return dict(datasets)


def read_dataset(files: DatasetFiles) -> dict[str, RawSplit]:
    """Return the splits of an IDX data set by name. Each must have both its images file and its labels file.

    `files` maps each split's name to {"images": path, "labels": path}.
    """
    for pair in files.values():
        if "labels" not in pair:
            raise DataError(f"the labels file that goes with {pair['images']} is missing")
        if "images" not in pair:
            raise DataError(f"the images file that goes with {pair['labels']} is missing")
    return {name: read_split(pair["images"], pair["labels"]) for name, pair in files.items()}


def labels_file_for(images_file: Path) -> Path | None:
    """Return the IDX file of labels that lies beside a file of images, or None if there is none."""
    plain_name = images_file.name.removesuffix(".gz")
    for dataset in datasets_among(list(images_file.parent.iterdir())).values():
        for pair in dataset.values():
            if "images" in pair and pair["images"].name.removesuffix(".gz") == plain_name:
                return pair.get("labels")
    return None
