"""CIFAR-10's binary version, as a folder, one batch or the archive."""

import re
import tarfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tipe.data.files.streams import unpacked
from tipe.data.raw import RawSplit
from tipe.errors import DataError
from tipe.support import memory
from tipe.support.files import impostor, reading

CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
RECORD = 1 + 3 * 32 * 32
NAME = re.compile(r"(data_batch_\d+|test_batch)(\.bin)?")


def read_files(files: list[Path]) -> dict[str, RawSplit]:
    batches = {}
    for file in files:
        with reading(file) as stream:
            batches[file.name] = stream.read()
    return parts(batches, files[0].parent)


def read_archive(path: Path) -> dict[str, RawSplit]:
    batches = {}
    with unpacked(path) as file:
        try:
            with tarfile.open(fileobj=file, mode="r|") as archive:
                for member in archive:
                    name = member.name.rpartition("/")[2]
                    if NAME.fullmatch(name) and member.isfile() and (stream := archive.extractfile(member)):
                        memory.require(member.size, f"{name} in {path}")
                        batches[name] = stream.read()
        except tarfile.TarError as error:
            raise DataError(f"{path} is truncated or corrupt: {error}") from None
    if not batches:
        raise DataError(f"{path} is a tar archive, and not CIFAR-10's; one of pictures needs a suffix such as .tar")
    return parts(batches, path)


def parts(batches: Mapping[str, bytes], source: Path) -> dict[str, RawSplit]:
    for name, data in batches.items():
        if not name.endswith(".bin"):
            raise DataError(f"{source} is CIFAR-10 as pickles, which tipe never opens; get cifar-10-binary.tar.gz")
        if impostor(data[:64]) or not data or len(data) % RECORD:
            reason = impostor(data[:64]) or f"truncated: {len(data):,} bytes are not records of {RECORD:,}"
            raise DataError(f"{name} in {source} is {reason}")
    result = {}
    for part, prefix in [("train", "data"), ("test", "test")]:
        if joined := bytearray().join(batches[name] for name in sorted(batches) if name.startswith(prefix)):
            records = np.frombuffer(joined, np.uint8).reshape(-1, RECORD)
            result[part] = RawSplit(
                source, records[:, 1:].reshape(-1, 3, 32, 32), records[:, 0], CLASSES, is_published=True
            )
    return result
