"""Reads the binary version of CIFAR-10: a folder of its batch files, one batch file, or its tar archive.

A batch file is a series of records. Each is one byte for the label, and then a 3x32x32 image.
"""

import re
import tarfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tipe.data.files.streams import open_decompressed
from tipe.data.raw import RawSplit
from tipe.errors import DataError
from tipe.support import memory
from tipe.support.files import describe_failed_download, reading

CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
RECORD_BYTES = 1 + 3 * 32 * 32
# Without .bin it is a batch of the pickled version, which is matched so that it can be refused with advice.
BATCH_NAME = re.compile(r"(data_batch_\d+|test_batch)(\.bin)?")


def read_files(files: list[Path]) -> dict[str, RawSplit]:
    """Return the splits, by name, that some of CIFAR-10's batch files hold."""
    batches = {}
    for file in files:
        with reading(file) as stream:
            batches[file.name] = stream.read()
    return splits_from_batches(batches, files[0].parent)


def read_archive(path: Path) -> dict[str, RawSplit]:
    """Return the splits, by name, in CIFAR-10's tar archive. Nothing is unpacked to disk."""
    batches = {}
    with open_decompressed(path) as file:
        try:
            with tarfile.open(fileobj=file, mode="r|") as archive:
                for member in archive:
                    name = member.name.rpartition("/")[2]
                    if not (BATCH_NAME.fullmatch(name) and member.isfile()):
                        continue
                    if stream := archive.extractfile(member):
                        memory.require(member.size, f"{name} in {path}")
                        batches[name] = stream.read()
        except tarfile.TarError as error:
            raise DataError(f"{path} is truncated or corrupt: {error}") from None
    if not batches:
        raise DataError(f"{path} is a tar archive, and not CIFAR-10's; one of images needs a suffix such as .tar")
    return splits_from_batches(batches, path)


def splits_from_batches(batches: Mapping[str, bytes], source: Path) -> dict[str, RawSplit]:
    """Return the train and test splits, or whichever of them there are batches for.

    Args:
        batches: The content of each batch file, by the file's name.
        source: The folder or archive that they came from, for messages.
    """
    for name, data in batches.items():
        check_batch(name, data, source)
    splits = {}
    for split_name, prefix in [("train", "data"), ("test", "test")]:
        joined = bytearray().join(batches[name] for name in sorted(batches) if name.startswith(prefix))
        if joined:
            # Each record is one byte for the label, and then a 3x32x32 image.
            records = np.frombuffer(joined, np.uint8).reshape(-1, RECORD_BYTES)
            images = records[:, 1:].reshape(-1, 3, 32, 32)
            splits[split_name] = RawSplit(source, images, records[:, 0], CLASSES, is_published=True)
    return splits


def check_batch(name: str, data: bytes, source: Path) -> None:
    """Raise a DataError if a batch file is a pickle, is what a failed download leaves, or is truncated."""
    if not name.endswith(".bin"):  # the pickled version's files have the same names, without the suffix
        raise DataError(f"{source} is CIFAR-10 as pickles, which tipe never opens; get cifar-10-binary.tar.gz")
    if failed_download := describe_failed_download(data[:64]):
        raise DataError(f"{name} in {source} is {failed_download}")
    if not data or len(data) % RECORD_BYTES:
        raise DataError(f"{name} in {source} is truncated: {len(data):,} bytes are not records of {RECORD_BYTES:,}")
