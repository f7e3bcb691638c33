"""Works out what a source of data is, and calls its reader.

A *source* is whatever a user gives as the data: a Python object, a folder, an archive, a file, or a data set's name.
"""

import os
from pathlib import Path
from typing import cast

from tipe.data.files import cifar, idx, sheet
from tipe.data.files.stored import UNSUPPORTED_WORKBOOK_SUFFIXES, read_file
from tipe.data.files.streams import GZIP_MAGIC
from tipe.data.options import ReadOptions
from tipe.data.raw import stored_split
from tipe.data.sources import downloads, objects
from tipe.data.sources.archives import is_archive, unpacked_folder
from tipe.data.sources.contents import Arrays, Contents, ImageListings
from tipe.data.sources.listing import FolderEntries, entries
from tipe.data.sources.recognising import ANNOTATION_SUFFIXES, read_folder, read_label_file
from tipe.data.splits import RecognisedLayout
from tipe.errors import FileError, suggest
from tipe.support.files import PathLike, as_path, named_errors, reading
from tipe.support.run_files import MODEL_SUFFIXES

__all__ = ["NAMES", "SAMPLE_NAME", "Arrays", "ImageListings", "find", "holds_data"]

SAMPLE_NAME = "mnist-sample"  # the data set that is installed with tipe, in a folder beside this file
NAMES = (*downloads.SOURCES, SAMPLE_NAME)  # of the data sets that can be asked for by name
DATA_SUFFIXES = (*sheet.SUFFIXES, *UNSUPPORTED_WORKBOOK_SUFFIXES, *ANNOTATION_SUFFIXES, ".npz")


def holds_data(source: PathLike) -> bool:
    """Return whether a path or a name stands for a data set, and not for a model.

    This is a quick guess from the name and a file's first bytes. It does not check that the data can be read.

    Args:
        source: The path of a file or a folder, or the name of a data set. It need not exist.

    Returns:
        For a file, whether it is a table, an archive, a file of annotations or a file of arrays. For anything else,
        True unless it has a model's suffix or is the folder of a training run.

    Raises:
        ArgumentError: If `source` is not a path or a name.
        FileError: If it is a file that cannot be read.

    Example:
        >>> tipe.data.holds_data("mnist")
        True
        >>> tipe.data.holds_data("model.onnx")
        False
    """
    path = as_path(source)
    if not os.path.isfile(path):
        return path.suffix.lower() not in MODEL_SUFFIXES and not os.path.isfile(path / "best.tipe")
    with reading(path) as file:
        start = file.read(256)
    if is_archive(path):
        is_pytorch_checkpoint = start.startswith(b"PK") and b"/data.pkl" in start  # often named .pth.tar
        return not is_pytorch_checkpoint
    if path.name.lower().endswith(DATA_SUFFIXES) or cifar.BATCH_NAME.fullmatch(path.name):
        return True
    return start.startswith(GZIP_MAGIC) or idx.is_idx(start)


def find(source: object, options: ReadOptions) -> tuple[Contents, RecognisedLayout | None]:
    """Return the images and labels that a source holds, and the layout that they were read in if they lie in a folder.

    The source is a DataFrame, (paths, labels), (images, labels), a PyTorch-style Dataset, a path or a data set's name.
    `options` are the user's settings for reading. A layout is a way to arrange a folder, such as class folders.
    """
    if columns := objects.columns_of(source):
        return objects.listings(columns, options), None
    if isinstance(source, tuple | list) and len(source) == 2:
        images, labels = source
        return Arrays({"train": stored_split("the data", images, labels)}), None
    if objects.is_indexed_dataset(source):
        return Arrays({"train": objects.read_indexed_dataset(source, options)}), None
    return find_on_disk(cast(PathLike, source), options)  # which refuses anything else


def find_on_disk(source: PathLike, options: ReadOptions) -> tuple[Contents, RecognisedLayout | None]:
    """Return the contents of a folder, an archive, a file or a named data set, and any folder's layout.

    A path that exists takes precedence over a data set's name. The source may also be the prefix that some IDX files
    share, such as data/emnist-letters. `options` are the user's settings for reading. The layout says how a folder was
    arranged, such as in class folders, and is None for a single file of arrays or for such a prefix.
    """
    path = as_path(source)
    with named_errors("read", path):
        if path.is_dir():
            return read_folder(path, options)
        if is_archive(path):
            return read_folder(unpacked_folder(path), options)
        if path.exists():
            return read_label_file(path, options) or (Arrays(read_file(path, options)), None)
        siblings = entries(path.parent) if path.parent.is_dir() else FolderEntries([], [])
    if isinstance(source, str) and source in NAMES:
        return read_named_dataset(source, options)
    if path.name:
        idx_datasets = idx.datasets_among([path.with_name(name) for name in siblings.file_names])
        if path.name in idx_datasets:
            return Arrays(idx.read_dataset(idx_datasets[path.name])), None
    choices = [*NAMES, *map(str, siblings.folders)]
    raise FileError(f"{source} is no file, folder or named data set; {suggest(source, choices)}")


def read_named_dataset(name: str, options: ReadOptions) -> tuple[Contents, RecognisedLayout | None]:
    """Return the images and labels of a built-in data set such as "mnist", which is downloaded if need be.

    The second result says how its folder is arranged, or is None if it is read from a single file.
    """
    if name == SAMPLE_NAME:  # it is installed with tipe, in a folder beside this file
        return read_folder(Path(__file__).with_name(SAMPLE_NAME), options)
    folder = downloads.fetch(name)
    if name == "cifar10":
        archive_name = min(downloads.SOURCES[name].files)  # its only file
        return Arrays(read_file(folder / archive_name, options)), None
    return read_folder(folder, options)
