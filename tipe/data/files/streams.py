"""Opens a data file, packed with gzip or not, whatever its name says."""

import contextlib
from collections.abc import Iterator
from gzip import BadGzipFile
from pathlib import Path
from typing import Any, BinaryIO

from zlib_ng import gzip_ng, zlib_ng

from tipe.errors import DataError
from tipe.support.files import impostor, reading

GZIP = b"\x1f\x8b"


@contextlib.contextmanager
def unpacked(path: Path) -> Iterator[Any]:
    with reading(path) as file, unpacking(file, path) as stream:
        yield stream


@contextlib.contextmanager
def unpacking(file: BinaryIO, name: object) -> Iterator[Any]:
    file.seek(0)
    packed = file.read(2) == GZIP
    file.seek(0)
    stream = gzip_ng.GzipNGFile(fileobj=file, mode="rb") if packed else file
    try:
        start = stream.read(64)
        if not start or impostor(start):
            raise DataError(f"{name} holds no data: it is {impostor(start) or 'empty'}")
        stream.seek(0)
        yield stream
    except (EOFError, BadGzipFile, zlib_ng.error) as error:  # type: ignore[misc]
        raise DataError(f"{name} is truncated or corrupt: {error}") from None
