"""Tells what a source is: a name, an archive, arrays, or pictures that folders or a table give labels to."""

import os
import re
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from tipe.data import downloads, folders, objects, tables
from tipe.data.finder import Finder
from tipe.dataset import Dataset
from tipe.errors import DataError, FileError, suggest
from tipe.formats import SUFFIXES
from tipe.readers import cifar, idx, sheet, table
from tipe.readers.archives import is_archive, unpacked_folder
from tipe.readers.listing import entries, has_pictures, is_picture
from tipe.readers.options import ReadOptions
from tipe.readers.parts import PART_NAMES, Listing, Part, part_named, stored_part
from tipe.readers.stored import WORKBOOKS, read_file
from tipe.readers.streams import GZIP
from tipe.support.files import PathLike, as_path, named_errors, reading
from tipe.support.terminal import note
from tipe.tasks import TASKS

SAMPLE = "mnist-sample"
NAMES = (*downloads.SOURCES, SAMPLE)
TABLES = (".csv", ".csv.gz", ".tsv")
PLAIN_FOLDER = re.compile(r"image|img|picture|photo|jpe?g|png|data|file|mask|annot|label|^runs$", re.IGNORECASE)
TABLE_FOLDERS = ("labels", "annotations", "meta", "metadata", "csv", "splits")  # that lie beside the pictures' folder


class Pictures(NamedTuple):
    """The parts of a set whose picture files lie under `root`."""

    root: Path
    listings: dict[str, Listing]


class Arrays(NamedTuple):
    """The parts of a set whose images are stored as arrays."""

    parts: dict[str, Part]


Found = Pictures | Arrays | dict[str, Dataset]  # a task reads a layout of its own to the end
Layout = Callable[[Path, ReadOptions], Found | None]  # gives None for a folder that is not laid out so


def holds_data(source: PathLike) -> bool:
    """Whether a name stands for a data set rather than a model."""
    path = as_path(source)
    if not os.path.isfile(path):
        return path.suffix.lower() not in SUFFIXES and not os.path.isfile(path / "best.tipe")
    with reading(path) as file:
        start = file.read(4)
    if zipfile.is_zipfile(path) and is_archive(path):  # as PyTorch's .pth.tar files are too
        with reading(path) as file:
            return b"/data.pkl" not in file.read(256)
    named = path.name.lower().endswith((*sheet.SUFFIXES, *WORKBOOKS, ".npz")) or cifar.NAME.fullmatch(path.name)
    return bool(named) or is_archive(path) or start.startswith(GZIP) or idx.recognises(start)


def find(source: Any, options: ReadOptions, layouts: Sequence[Layout] | None = None) -> Found:
    """What a source holds. A folder is tried for each of the `layouts`, and then taken as one of class folders."""
    if columns := objects.columns_of(source):
        return Pictures(*objects.listings(columns, options))
    if isinstance(source, tuple | list) and len(source) == 2:
        return Arrays({"train": stored_part("the data", *source)})
    if objects.is_indexed(source):
        return Arrays({"train": objects.part_of(source, options)})
    path, layouts = as_path(source), layouts or LAYOUTS
    with named_errors("read", path):
        if path.is_dir() or is_archive(path):
            return read_folder(path if path.is_dir() else unpacked_folder(path), options, layouts)
        if path.exists():
            return labelled_by(path, options) or Arrays(read_file(path, options))
        siblings = entries(path.parent) if path.parent.is_dir() else ([], [])
    if source == "cifar10":
        return Arrays(read_file(downloads.fetch(source) / min(downloads.SOURCES[source].files), options))
    if source in NAMES:
        folder = Path(__file__).with_name(SAMPLE) if source == SAMPLE else downloads.fetch(source)
        return read_folder(folder, options, layouts)
    sets = idx.sets_among([path.with_name(name) for name in siblings[1]]) if path.name else {}
    if path.name in sets:
        return Arrays(idx.read_set(sets[path.name]))
    nearby = [str(folder) for folder in siblings[0]]
    raise FileError(f"{source} is no file, folder or named data set; {suggest(source, [*NAMES, *nearby])}")


def labelled_by(path: Path, options: ReadOptions) -> Pictures | None:
    """The pictures that a file names, if it is a table of labels."""
    if not path.name.lower().endswith(sheet.SUFFIXES) or table.holds_pixels(path):
        return None
    is_aside = path.absolute().parent.name.lower() in TABLE_FOLDERS and not has_pictures(path.parent)
    finder = Finder(path.absolute().parent.parent if is_aside else path.parent)
    found = tables.read(path.absolute() if is_aside else path, finder)
    return Pictures(finder.root, tables.listings([found], finder, options)) if found else None


def read_folder(folder: Path, options: ReadOptions, layouts: Sequence[Layout]) -> Found:
    for layout in layouts:
        if found := layout(folder, options):
            return found
    if inner := wrapped_in(folder):
        return read_folder(inner, options, layouts)
    if options.task and not options.cells:
        raise DataError(f"to {options.task}, {folder} needs {TASKS[options.task].source}")
    return Pictures(folder, folders.listings(folder))


def published_files(folder: Path, options: ReadOptions) -> Arrays | None:
    """IDX files or CIFAR-10's batches."""
    files = [folder / name for name in entries(folder)[1]]
    if sets := idx.sets_among(files):
        if len(sets) > 1 and "" not in sets:
            choices = ", ".join(str(folder / prefix) for prefix in sets)
            raise DataError(f"{folder} holds several data sets; name one of them: {choices}")
        return Arrays(idx.read_set(sets[min(sets)]))
    batches = [file for file in files if cifar.NAME.fullmatch(file.name)]
    return Arrays(cifar.read_files(batches)) if batches else None


def own_layout(folder: Path, options: ReadOptions) -> dict[str, Dataset] | None:
    """That of the task that was asked for; or of any, unless the labels are known to be in a table."""
    if not options.task and (options.target or options.cells):
        return None
    for task in [TASKS[options.task]] if options.task else TASKS.values():
        if sets := task.read_folder(folder, options):
            for part in sets.values():
                part.task = task.name
            return sets
    return None


def wrapped_in(folder: Path) -> Path | None:
    """One level down is where torchvision (MNIST/raw) and unpacked archives put things."""
    children = entries(folder)[0]
    inner = [child for child in children if child.name == "raw"] or children
    if len(inner) == 1 and inner[0].name.lower() not in PART_NAMES and not any(map(is_picture, entries(inner[0])[1])):
        return inner[0]
    return None


def labelled_in(folder: Path, options: ReadOptions) -> Pictures | None:
    """The pictures that a folder's tables name. Folders for classes come first, unless a column was asked for."""
    places = [folder, *(child for child in entries(folder)[0] if not (child / "last.tipe").exists())]
    paths = [place / name for place in places for name in entries(place)[1] if name.lower().endswith(TABLES)]
    paths = [path for path in paths if "submission" not in path.name.lower()]
    if not paths or not has_pictures(folder):
        return None
    if has_class_folders(folder) and not (options.target or options.group or options.remembered):
        note(f"the folders are taken as the classes; to take the labels from {paths[0]}, give that as the data")
        return None
    finder = Finder(folder)
    found = [one for path in paths if not table.holds_pixels(path) and (one := tables.read(path, finder))]
    for_parts = [one for one in found if one.part]
    found = for_parts if any(one.part == "train" for one in for_parts) else found
    if len(found) > 1 and len({one.part for one in found} - {None}) < len(found):
        choices = ", ".join(str(one.sheet.path) for one in found)
        raise DataError(f"{folder} holds several tables that name its pictures; give one of them: {choices}")
    if not found and not has_class_folders(folder) and not all(map(table.holds_pixels, paths)):
        raise DataError(f"no column of {paths[0]} names the pictures in {folder}, such as {finder.files[:1]}")
    return Pictures(folder, tables.listings(found, finder, options)) if found else None


def has_class_folders(folder: Path) -> bool:
    """Whether at least two folders of pictures, perhaps under one for training, have names that say something."""
    children = entries(folder)[0]
    training = [child for child in children if part_named(child.name) == "train" and entries(child)[0]]
    children = entries(training[0])[0] if training else children
    telling = [child for child in children if not (PLAIN_FOLDER.search(child.name) or part_named(child.name))]
    return sum(map(has_pictures, telling)) > 1


def stored_files(folder: Path, options: ReadOptions) -> Arrays | None:
    """Files such as train.csv and test.csv, or a folder's only CSV or .npz file."""
    (children, names), named = entries(folder), dict[str, Path]()
    files = [folder / name for name in names if name.lower().endswith((*TABLES, ".npz"))]
    if not files or any(map(has_pictures, children)):
        return None
    for file in files:
        if (part := part_named(file.name)) and named.setdefault(part, file) != file:
            raise DataError(f"{folder} holds both {named[part].name} and {file.name}; name one of them")
    if len(files) == 1:
        return Arrays(read_file(files[0], options))
    options = replace(options, has_parts=False)
    parts = {name: next(iter(read_file(file, options).values())) for name, file in named.items()}
    return Arrays(parts) if parts else None


LAYOUTS: tuple[Layout, ...] = (published_files, own_layout, labelled_in, stored_files)
