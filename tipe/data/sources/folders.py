"""Lists images that are labelled by their folders: root/<class>/..., or root/<split>/<class>/..."""

from pathlib import Path

import numpy as np

from tipe.data.raw import Listing, natural_sort_key, nfc_normalized, split_named
from tipe.data.sources.listing import entries, images_under, is_image, sub_folders
from tipe.errors import DataError
from tipe.support.terminal import note


def listings(root: Path) -> dict[str, Listing]:
    """Return each split's image files and class numbers, by the split's name, for a folder of class folders.

    The classes are those of the train split, if it has any. A split without class folders has None as its labels.
    """
    images_by_split = {name: images_by_class(folder) for name, folder in split_folders(root).items()}
    if not any(images_by_split.values()):
        raise DataError(
            f"{root} holds no data set: expected a sub-folder of images for each class, images and a CSV file "
            "of their labels, or IDX, CSV or CIFAR-10 files"
        )
    classes = sorted(images_by_split.get("train") or set().union(*images_by_split.values()), key=natural_sort_key)
    splits = {}
    for name, class_images in images_by_split.items():
        if unknown := sorted(class_images.keys() - classes):
            raise DataError(f"the {name} split of {root} has classes that the train split lacks: {unknown!r:.300}")
        files = [file for class_name in classes for file in class_images.get(class_name, [])]
        class_sizes = [len(class_images.get(class_name, [])) for class_name in classes]
        labels = np.repeat(np.arange(len(classes)), class_sizes) if class_images else None
        splits[name] = Listing(f"the {name} split of {root}", files, labels, classes)
    return splits


def split_folders(root: Path) -> dict[str, Path]:
    """Return the folder that holds each split's class folders, by the split's name.

    If `root` has no folders for splits, it is itself the train split. Of two folders for one split, the one with the
    shorter name is taken.
    """
    children = sub_folders(root)
    folder_by_split = {}
    for child in sorted(children, key=lambda folder: -len(folder.name)):  # the shortest name comes last, and wins
        if split := split_named(child.name):
            folder_by_split[split] = child
    # A folder without sub-folders is no split: a class may well be called "train".
    if not any(entries(folder).folders for folder in folder_by_split.values()):
        return {"train": root}
    for child in children:
        if child not in folder_by_split.values():
            note(f"{child} is left out, beside the folders for {' and '.join(folder_by_split)}")
    return {split: inside_namesake(folder) for split, folder in sorted(folder_by_split.items())}


def inside_namesake(folder: Path) -> Path:
    """Return train/train for a folder train that holds nothing else, as archives often unpack. Else return `folder`."""
    namesake = folder / folder.name
    children, file_names = entries(folder)
    return namesake if children == [namesake] and not file_names else folder


def images_by_class(folder: Path) -> dict[str, list[str]]:
    """Return the image files under each sub-folder, by its name. Notes name empty sub-folders and loose images."""
    images: dict[str, list[str]] = {}
    for child in sub_folders(folder):
        if files := images_under(child):
            images.setdefault(nfc_normalized(child.name), []).extend(files)
        else:
            note(f"{child} holds no images, so it is not a class")
    if images:
        loose_count = sum(map(is_image, entries(folder).file_names))
        if loose_count:
            note(f"{loose_count:,} images in {folder} are in no class's folder, so they are left out")
    return images
