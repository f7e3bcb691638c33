"""Tells what a source is: a name, an archive, arrays, or pictures that folders or a table give labels to."""

import os
import re
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from tipe.data import downloads, folders, pairing, tables
from tipe.data.finder import Finder
from tipe.errors import DataError, FileError, suggest
from tipe.formats import SUFFIXES
from tipe.readers import cifar, idx, sheet, table
from tipe.readers.archives import is_archive, unpacked_folder
from tipe.readers.listing import entries, has_pictures, is_picture
from tipe.readers.parts import PART_NAMES, Hints, Listing, Part, part_named
from tipe.readers.stored import WORKBOOKS, read_file
from tipe.readers.streams import GZIP
from tipe.support.files import PathLike, as_path, named_errors, reading
from tipe.support.terminal import note

SAMPLE = "mnist-sample"
NAMES = (*downloads.SOURCES, SAMPLE)
TABLES = (".csv", ".csv.gz", ".tsv")
PLAIN_FOLDER = re.compile(r"image|img|picture|photo|jpe?g|png|data|file|mask|annot|label|^runs$", re.IGNORECASE)
TABLE_FOLDERS = ("labels", "annotations", "meta", "metadata", "csv", "splits")  # that lie beside the pictures' folder


class Pictures(NamedTuple):
    """The parts of a set whose picture files lie under `root`."""

    root: Path
    listings: dict[str, Listing]


Found = dict[str, Part] | Pictures | pairing.Pairs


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


def read(source: Any, hints: Hints, former: bool) -> Found:
    path = as_path(source)
    with named_errors("read", path):
        if path.is_dir() or is_archive(path):
            return read_folder(path if path.is_dir() else unpacked_folder(path), hints, former)
        if path.exists():
            return labelled_by(path, hints) or read_file(path, hints)
        siblings = entries(path.parent) if path.parent.is_dir() else ([], [])
    if source == "cifar10":
        return read_file(downloads.fetch(source) / min(downloads.SOURCES[source].files), hints)
    if source in NAMES:
        return read_folder(Path(__file__).with_name(SAMPLE) if source == SAMPLE else downloads.fetch(source), hints)
    sets = idx.sets_among([path.with_name(name) for name in siblings[1]]) if path.name else {}
    if path.name in sets:
        return idx.read_set(sets[path.name])
    nearby = [str(folder) for folder in siblings[0]]
    raise FileError(f"{source} is no file, folder or named data set; {suggest(source, [*NAMES, *nearby])}")


def labelled_by(path: Path, hints: Hints) -> Pictures | None:
    """The pictures that a file names, if it is a table of labels."""
    if not path.name.lower().endswith(sheet.SUFFIXES) or table.holds_pixels(path):
        return None
    is_aside = path.absolute().parent.name.lower() in TABLE_FOLDERS and not has_pictures(path.parent)
    finder = Finder(path.absolute().parent.parent if is_aside else path.parent)
    found = tables.read(path.absolute() if is_aside else path, finder)
    return Pictures(finder.root, tables.listings([found], finder, hints)) if found else None


def read_folder(folder: Path, hints: Hints, former: bool = False) -> Found:
    children, names = entries(folder)
    files = [folder / name for name in names]
    if sets := idx.sets_among(files):
        if len(sets) > 1 and "" not in sets:
            choices = ", ".join(str(folder / prefix) for prefix in sets)
            raise DataError(f"{folder} holds several data sets; name one of them: {choices}")
        return idx.read_set(sets[min(sets)])
    if batches := [file for file in files if cifar.NAME.fullmatch(file.name)]:
        return cifar.read_files(batches)
    if not (former or hints.target) and hints.task in (None, "segment") and (masked := pairing.folders_in(folder)):
        return pairing.pairs_in(folder, masked)
    if not former and (found := labelled_in(folder, hints)):
        return found
    stored = [file for file in files if file.name.lower().endswith((*TABLES, ".npz"))]
    if stored and not any(map(has_pictures, children)) and (parts := read_stored(folder, stored, hints)):
        return parts
    if inner := wrapped_in(folder):
        return read_folder(inner, hints, former)
    if hints.task == "segment":
        raise DataError(f"to segment, {folder} needs the folders images/ and masks/, perhaps under train/ and test/")
    return Pictures(folder, folders.listings(folder, former))


def wrapped_in(folder: Path) -> Path | None:
    """One level down is where torchvision (MNIST/raw) and unpacked archives put things."""
    children = entries(folder)[0]
    inner = [child for child in children if child.name == "raw"] or children
    if len(inner) == 1 and inner[0].name.lower() not in PART_NAMES and not any(map(is_picture, entries(inner[0])[1])):
        return inner[0]
    return None


def holds_masks(source: Any) -> bool:
    """Whether `read` would give pairs, if it were told nothing."""
    path = as_path(source)
    folder = unpacked_folder(path) if is_archive(path) else path if os.path.isdir(path) else None
    while folder and not pairing.folders_in(folder):
        folder = wrapped_in(folder)
    return folder is not None


def labelled_in(folder: Path, hints: Hints) -> Pictures | None:
    """The pictures that a folder's tables name. Folders for classes come first, unless a column was asked for."""
    places = [folder, *(child for child in entries(folder)[0] if not (child / "last.tipe").exists())]
    paths = [place / name for place in places for name in entries(place)[1] if name.lower().endswith(TABLES)]
    paths = [path for path in paths if "submission" not in path.name.lower()]
    if not paths or not has_pictures(folder):
        return None
    if has_class_folders(folder) and not (hints.target or hints.group or hints.remembered):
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
    return Pictures(folder, tables.listings(found, finder, hints)) if found else None


def has_class_folders(folder: Path) -> bool:
    """Whether at least two folders of pictures, perhaps under one for training, have names that say something."""
    children = entries(folder)[0]
    training = [child for child in children if part_named(child.name) == "train" and entries(child)[0]]
    children = entries(training[0])[0] if training else children
    telling = [child for child in children if not (PLAIN_FOLDER.search(child.name) or part_named(child.name))]
    return sum(map(has_pictures, telling)) > 1


def read_stored(folder: Path, files: list[Path], hints: Hints) -> dict[str, Part]:
    """Files such as train.csv and test.csv, or a folder's only CSV or .npz file."""
    named: dict[str, Path] = {}
    for file in files:
        if (part := part_named(file.name)) and named.setdefault(part, file) != file:
            raise DataError(f"{folder} holds both {named[part].name} and {file.name}; name one of them")
    if len(files) == 1:
        return read_file(files[0], hints)
    hints = replace(hints, has_parts=False)
    return {name: next(iter(read_file(file, hints).values())) for name, file in named.items()}
