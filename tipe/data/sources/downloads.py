"""The named data sets: fetched once, verified, and kept in the cache."""

import hashlib
import io
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from tipe.data.files.streams import unpacking
from tipe.errors import DataError, FileError
from tipe.support.cache import cache_folder
from tipe.support.files import reading, replacing
from tipe.support.terminal import bar

TIMEOUT = 30  # seconds without an answer


@dataclass(frozen=True)
class Source:
    """`files` maps names to SHA-256. For IDX that is of the unpacked content, since mirrors pack it differently."""

    urls: tuple[str, ...]
    files: dict[str, str]


def idx_files(*hashes: str) -> dict[str, str]:
    kinds = ("images-idx3", "labels-idx1")
    return dict(zip([f"{part}-{kind}-ubyte.gz" for part in ("train", "t10k") for kind in kinds], hashes, strict=True))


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
    """The folder of a named set, after downloading what it lacks."""
    source, folder = SOURCES[name], cache_folder(name)
    for file, checksum in source.files.items():
        path = folder / file
        if path.exists():
            with reading(path) as stream:
                try:
                    verify(stream, file, checksum)
                except DataError as error:
                    raise DataError(f"{error}. Delete it from {folder}, and it will be downloaded again") from None
            continue
        failures = []
        for url in source.urls:
            try:
                content = download(url + file, file, checksum)
                break
            except (OSError, DataError) as error:
                failures.append(f"  {url}{file}: {str(error)[:200]}\n")
        else:
            missing = ", ".join(file for file in source.files if not (folder / file).exists())
            raise FileError(
                f"cannot download {name}:\n{''.join(failures)}Get {missing} from {source.urls[0]} "
                f"some other way, and put {'them' if ',' in missing else 'it'} in {folder}"
            )
        with replacing(path) as stream:
            stream.write(content.getbuffer())
    return folder


def download(url: str, file: str, checksum: str) -> io.BytesIO:
    from pooch import HTTPDownloader

    print(f"downloading {url}", file=sys.stderr, flush=True)
    content = io.BytesIO()
    with bar(1, file, unit="B", unit_scale=True) as progress:
        HTTPDownloader(progressbar=progress, chunk_size=2**16, timeout=TIMEOUT)(url, content, None)
    verify(content, file, checksum)
    return content


def verify(stream: BinaryIO, file: str, checksum: str) -> None:
    digest = hashlib.sha256()
    with unpacking(stream, file) as content:
        hashed = stream if file.endswith(".tar.gz") else content
        hashed.seek(0)
        while piece := hashed.read(2**20):
            digest.update(piece)
    if digest.hexdigest() != checksum:
        raise DataError(f"{file} has the wrong checksum: expected SHA-256 {checksum}, found {digest.hexdigest()}")
