"""Pictures that are labelled by their folders, one for each class."""

from pathlib import Path

import numpy as np

from tipe.data.raw import Listing, composed, natural, split_named
from tipe.data.sources.listing import entries, images_under, is_image, sub_folders
from tipe.errors import DataError
from tipe.support.terminal import note


def listings(root: Path) -> dict[str, Listing]:
    found = {name: classes_in(folder) for name, folder in split_folders(root).items()}
    if not any(found.values()):
        raise DataError(
            f"{root} holds no data set: expected a sub-folder of pictures for each class, pictures and a CSV file "
            "of their labels, or IDX, CSV or CIFAR-10 files"
        )
    classes, parts = sorted(found.get("train") or set().union(*found.values()), key=natural), {}
    for name, part in found.items():
        if unknown := sorted(part.keys() - classes):
            raise DataError(f"the {name} part of {root} has classes that the train part lacks: {unknown!r:.300}")
        labels = np.repeat(np.arange(len(classes)), [len(part.get(label, [])) for label in classes])
        files = [file for label in classes for file in part.get(label, [])]
        parts[name] = Listing(f"the {name} part of {root}", files, labels if part else None, classes)
    return parts


def split_folders(root: Path) -> dict[str, Path]:
    folders = sub_folders(root)
    parts = {
        part: folder for folder in sorted(folders, key=lambda f: -len(f.name)) if (part := split_named(folder.name))
    }
    if not any(entries(folder)[0] for folder in parts.values()):  # a class may well be called "train"
        return {"train": root}
    for folder in folders:
        if folder not in parts.values():
            note(f"{folder} is left out, beside the folders for {' and '.join(parts)}")
    # Archives often unpack as train/train.
    return {p: f / f.name if entries(f) == ([f / f.name], []) else f for p, f in sorted(parts.items())}


def classes_in(folder: Path) -> dict[str, list[str]]:
    classes: dict[str, list[str]] = {}
    for child in sub_folders(folder):
        if files := images_under(child):
            classes.setdefault(composed(child.name), []).extend(files)
        else:
            note(f"{child} holds no pictures, so it is not a class")
    if classes and (loose := sum(map(is_image, entries(folder)[1]))):
        note(f"{loose:,} pictures in {folder} are in no class's folder, so they are left out")
    return classes
