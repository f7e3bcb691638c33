"""Downloads the data sets that can be asked for by name, verifies them, and keeps them in the cache."""

import hashlib
import io
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from tipe.data.files.streams import decompressed
from tipe.errors import DataError, FileError
from tipe.support.cache import cache_folder
from tipe.support.files import atomic_write, reading
from tipe.support.terminal import bar

TIMEOUT = 30  # seconds without an answer
HASH_CHUNK_BYTES = 2**20
IDX_FILE_NAMES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)


@dataclass(frozen=True)
class Source:
    """A data set that can be downloaded.

    Attributes:
        urls: Its mirrors, in the order in which they are tried. A file's name is appended to each.
        files: The SHA-256 of each file, by its name. For an IDX file that is the hash of the decompressed content,
            because mirrors compress it differently.
    """

    urls: tuple[str, ...]
    files: dict[str, str]


def idx_files(*checksums: str) -> dict[str, str]:
    """Return four checksums, given in the order of IDX_FILE_NAMES, by the names of their files."""
    return dict(zip(IDX_FILE_NAMES, checksums, strict=True))


SOURCES = {
    "mnist": Source(
        ("https://ossci-datasets.s3.amazonaws.com/mnist/", "https://storage.googleapis.com/cvdf-datasets/mnist/"),
        idx_files(
            "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
            "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
            "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
            "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
        ),
    ),
    "fashion-mnist": Source(
        (
            "https://storage.googleapis.com/tensorflow/tf-keras-datasets/",
            "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        ),
        idx_files(
            "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
            "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
            "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
            "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
        ),
    ),
    "cifar10": Source(
        ("https://www.cs.toronto.edu/~kriz/",),
        {"cifar-10-binary.tar.gz": "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"},
    ),
}


def fetch(name: str) -> Path:
    """Return the cache folder of a named data set, after verifying the files it has and downloading the others."""
    folder = cache_folder(name)
    for file_name, checksum in SOURCES[name].files.items():
        path = folder / file_name
        if path.exists():
            with reading(path) as stream:
                try:
                    verify(stream, file_name, checksum)
                except DataError as error:
                    raise DataError(f"{error}. Delete it from {folder}, and it will be downloaded again") from None
        else:
            content = download_from_any_mirror(name, file_name, folder)
            with atomic_write(path) as stream:
                stream.write(content.getbuffer())
    return folder


def download_from_any_mirror(name: str, file_name: str, folder: Path) -> io.BytesIO:
    """Return one file of the data set `name`, from the first mirror that delivers it intact.

    Raises:
        FileError: If every mirror fails. The message says why, and which files to put in the cache `folder` by hand.
    """
    source = SOURCES[name]
    failures = []
    for url in source.urls:
        try:
            return download(url + file_name, file_name, source.files[file_name])
        except (OSError, DataError) as error:
            failures.append(f"  {url}{file_name}: {str(error)[:200]}\n")
    missing = [file for file in source.files if not (folder / file).exists()]
    raise FileError(
        f"cannot download {name}:\n{''.join(failures)}Get {', '.join(missing)} from {source.urls[0]} "
        f"some other way, and put {'them' if len(missing) > 1 else 'it'} in {folder}"
    )


def download(url: str, file_name: str, checksum: str) -> io.BytesIO:
    """Download a file into memory with a progress bar, verify its SHA-256, and return it."""
    from pooch import HTTPDownloader

    print(f"downloading {url}", file=sys.stderr, flush=True)
    content = io.BytesIO()
    with bar(1, file_name, unit="B", unit_scale=True) as progress:
        downloader = HTTPDownloader(progressbar=progress, chunk_size=2**16, timeout=TIMEOUT)
        downloader(url, content, None)
    verify(content, file_name, checksum)
    return content


def verify(stream: BinaryIO, file_name: str, checksum: str) -> None:
    """Raise a DataError unless a file has that SHA-256. A .tar.gz is hashed as it is, and other files decompressed.

    Mirrors compress the same IDX file differently, so only the hash of its content is the same everywhere.
    """
    digest = hashlib.sha256()
    with decompressed(stream, file_name) as content:
        hashed = stream if file_name.endswith(".tar.gz") else content
        hashed.seek(0)
        while chunk := hashed.read(HASH_CHUNK_BYTES):
            digest.update(chunk)
    if digest.hexdigest() != checksum:
        raise DataError(f"{file_name} has the wrong checksum: expected SHA-256 {checksum}, found {digest.hexdigest()}")
