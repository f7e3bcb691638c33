"""Opens a data file for reading, and decompresses it if its content is gzip, whatever its name says."""

import contextlib
from collections.abc import Iterator
from gzip import BadGzipFile
from pathlib import Path
from typing import BinaryIO, cast

from zlib_ng import gzip_ng, zlib_ng

from tipe.errors import DataError
from tipe.support.files import describe_failed_download, reading

GZIP_MAGIC = b"\x1f\x8b"


@contextlib.contextmanager
def open_decompressed(path: Path) -> Iterator[BinaryIO]:
    """Open a file that may be gzipped, and yield a stream of its decompressed bytes."""
    with reading(path) as file, decompressed(file, path) as stream:
        yield stream


@contextlib.contextmanager
def decompressed(file: BinaryIO, name: str | Path) -> Iterator[BinaryIO]:
    """Yield a stream of an open file's bytes from its start, decompressed if the file is gzipped.

    Raises:
        DataError: If the file is empty, is what a failed download leaves (an HTML page or a Git LFS pointer), or
            turns out to be damaged while it is read. The message calls the file `name`.
    """
    file.seek(0)
    is_gzipped = file.read(2) == GZIP_MAGIC
    file.seek(0)
    stream = cast(BinaryIO, gzip_ng.GzipNGFile(fileobj=file, mode="rb")) if is_gzipped else file
    try:
        start = stream.read(64)
        if not start or describe_failed_download(start):
            raise DataError(f"{name} holds no data: it is {describe_failed_download(start) or 'empty'}")
        stream.seek(0)
        yield stream
    except (EOFError, BadGzipFile, zlib_ng.error) as error:  # type: ignore[misc]
        raise DataError(f"{name} is truncated or corrupt: {error}") from None
