"""Tells what a source is: a name, a file of arrays, or a folder of either arrays or pictures."""

import os
from pathlib import Path
from typing import Any

from tipe.data import downloads
from tipe.errors import DataError, FileError, suggest
from tipe.formats import SUFFIXES
from tipe.readers import cifar, idx, table
from tipe.readers.listing import entries, has_pictures, is_picture
from tipe.readers.parts import PART_NAMES, Part, part_named
from tipe.readers.stored import read_file
from tipe.readers.streams import GZIP
from tipe.support.files import PathLike, as_path, named_errors, reading

SAMPLE = "mnist-sample"
NAMES = (*downloads.SOURCES, SAMPLE)
TABLES = (".csv", ".csv.gz", ".tsv", ".npz")


def holds_data(source: PathLike) -> bool:
    """Whether a name stands for a data set rather than a model."""
    path = as_path(source)
    if not os.path.isfile(path):
        return path.suffix.lower() not in SUFFIXES
    with reading(path) as file:
        start = file.read(4)
    named = path.name.lower().endswith((*table.SUFFIXES, ".npz")) or cifar.NAME.fullmatch(path.name)
    return bool(named) or start.startswith(GZIP) or idx.recognises(start)


def read(source: Any) -> dict[str, Part] | Path:
    """The parts of a set that is stored as arrays, or else the folder whose sub-folders hold its pictures."""
    path = as_path(source)
    with named_errors("read", path):
        if path.is_dir():
            return read_folder(path)
        if path.exists():
            return read_file(path)
        siblings = entries(path.parent) if path.parent.is_dir() else ([], [])
    if source in NAMES:
        folder = Path(__file__).with_name(SAMPLE) if source == SAMPLE else downloads.fetch(source)
        return read_file(folder / min(downloads.SOURCES[source].files)) if source == "cifar10" else read_folder(folder)
    sets = idx.sets_among([path.with_name(name) for name in siblings[1]]) if path.name else {}
    if path.name in sets:
        return idx.read_set(sets[path.name])
    nearby = [str(folder) for folder in siblings[0]]
    raise FileError(f"{source} is no file, folder or named data set; {suggest(source, [*NAMES, *nearby])}")


def read_folder(folder: Path) -> dict[str, Part] | Path:
    children, names = entries(folder)
    files = [folder / name for name in names]
    if sets := idx.sets_among(files):
        if len(sets) > 1 and "" not in sets:
            choices = ", ".join(str(folder / prefix) for prefix in sets)
            raise DataError(f"{folder} holds several data sets; name one of them: {choices}")
        return idx.read_set(sets[min(sets)])
    if batches := [file for file in files if cifar.NAME.fullmatch(file.name)]:
        return cifar.read_files(batches)
    if any(name.lower().endswith(TABLES) for name in names) and not any(map(has_pictures, children)):
        return read_tables(folder, files)
    # One level down is where torchvision (MNIST/raw) and unpacked archives put things.
    inner = [child for child in children if child.name == "raw"] or children
    if len(inner) == 1 and inner[0].name.lower() not in PART_NAMES and not any(map(is_picture, entries(inner[0])[1])):
        return read_folder(inner[0])
    return folder


def read_tables(folder: Path, files: list[Path]) -> dict[str, Part] | Path:
    """Files such as train.csv and test.csv, or a folder's only CSV or .npz file."""
    tables = [file for file in files if file.name.lower().endswith(TABLES)]
    named: dict[str, Path] = {}
    for file in tables:
        if (part := part_named(file.name)) and named.setdefault(part, file) != file:
            raise DataError(f"{folder} holds both {named[part].name} and {file.name}; name one of them")
    if len(tables) == 1:
        return read_file(tables[0])
    return {name: next(iter(read_file(file).values())) for name, file in named.items()} or folder
