"""Lists images that are labelled by their folders: root/<class>/..., or root/<split>/<class>/..."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tipe.data.raw import Listing, natural_sort_key, nfc_normalized
from tipe.data.sources.folder_names import IMAGE_ROLE, LABEL_ROLE, role_of, split_in
from tipe.data.sources.listing import entries, sub_folders
from tipe.data.sources.pairing import common_start
from tipe.data.sources.tree import Tree, note_left_out
from tipe.errors import DataError
from tipe.support.terminal import note
from tipe.support.text import listed

MASK_NUMBER = re.compile(r"(?<=mask)_\d+(?=\.\w+$)")  # of a further mask, such as 7_mask_1.png


@dataclass(frozen=True)
class ClassFolders:
    """A tree's images, by the folders that they lie in.

    Attributes:
        tree: All the files.
        top: The folder that holds the classes' or the splits' folders.
        split_folders: The folder that holds each split's class folders, by the split's name.
        images: The images of each class, in each split.
        masks: The files among the classes' folders that are the images' masks, and so no images themselves.
    """

    tree: Tree
    top: Path
    split_folders: dict[str, Path]
    images: dict[str, dict[str, list[str]]]
    masks: list[str]

    @classmethod
    def of(cls, tree: Tree) -> "ClassFolders":
        """Return a tree's class folders. If the user named the images, they start at the folder of all those."""
        return tree.once(find_class_folders)

    @property
    def class_of(self) -> dict[str, str]:
        """Each image's class."""
        return {file: name for split in self.images.values() for name, files in split.items() for file in files}

    @property
    def classes(self) -> list[str]:
        """The names of the classes in any split."""
        return sorted({name for split in self.images.values() for name in split}, key=natural_sort_key)

    def inner_folders(self, file: str) -> tuple[str, ...]:
        """Return the names of the folders between an image's class folder and the image."""
        steps = self.tree.steps(file)
        starts = [folder.relative_to(self.tree.root).parts for folder in self.split_folders.values()]
        depth = next(len(start) for start in starts if steps[: len(start)] == start)
        return steps[depth + 1 :]

    def shared_inner_folders(self) -> list[str]:
        """Return the folders that every class is divided into, which could as well be the classes, or nothing."""
        names_by_class: dict[str, set[str]] = defaultdict(set)
        class_of = self.class_of
        for file in {os.path.dirname(file): file for file in class_of}.values():  # one from each folder
            names_by_class[class_of[file]].update(self.inner_folders(file)[:1])
        if len(names_by_class) < 2:
            return []
        shared = set.intersection(*names_by_class.values())
        return sorted(shared, key=natural_sort_key) if len(shared) > 1 else []

    def listings(self) -> dict[str, Listing]:
        """Return each split's image files and class numbers. A split without class folders has None as its labels."""
        self._note_what_is_left_out()
        classes = sorted(self.images.get("train") or self.classes, key=natural_sort_key)
        splits = {}
        for name, class_images in self.images.items():
            if unknown := sorted(class_images.keys() - classes):
                raise self._unknown_classes_error(name, unknown, classes)
            files = [file for class_name in classes for file in class_images.get(class_name, [])]
            class_sizes = [len(class_images.get(class_name, [])) for class_name in classes]
            labels = np.repeat(np.arange(len(classes)), class_sizes) if class_images else None
            splits[name] = Listing(f"the {name} split of {self.top}", files, labels, classes)
        return splits

    def _unknown_classes_error(self, split: str, unknown: list[str], classes: list[str]) -> DataError:
        """Return the error for a split with some `unknown` classes, which are not among the training `classes`."""
        message = f"the {split} split of {self.top} has classes that the train split lacks: {listed(unknown)}"
        if len(classes) == 1:  # as in a set for finding anomalies
            folder = self.split_folders[split]
            message += f". tipe needs examples of each class to train on; --data {folder} splits those that are there"
        return DataError(message)

    def _note_what_is_left_out(self) -> None:
        """Name the folders that are no class and no split, and the files that are in no class or are no images."""
        if not self.tree.is_chosen:
            for child in sub_folders(self.top) if self.split_folders != {"train": self.top} else ():
                if not any(folder.is_relative_to(child) for folder in self.split_folders.values()):
                    note(f"{child} is left out, beside the folders for {' and '.join(self.split_folders)}")
            for split, folder in self.split_folders.items():
                for child in sub_folders(folder) if self.images[split] else ():
                    if nfc_normalized(child.name) not in self.images[split]:
                        note(f"{child} holds no images, so it is not a class")
            class_folders = set(map(os.path.dirname, self.class_of))
            others = [file for file in self.tree.others if os.path.dirname(file) in class_folders]
            note_left_out("file", "not named like images", others)
        note_left_out("mask", "among the images", self.masks)
        with_classes = {folder for split, folder in self.split_folders.items() if self.images[split]}
        loose = [file for file in self.tree.files if Path(os.path.dirname(file)) in with_classes]
        note_left_out("image", "in no class's folder", loose)


def find_class_folders(tree: Tree) -> ClassFolders:
    """Sort a tree's images by split and class."""
    from tipe.data.labels.masks.beside import masks_beside  # Pillow takes time to import

    image_folders = set(map(tree.steps, tree.files))
    starts_lower = len(tree.files) < len(tree.all_images) or (tree.is_chosen and len(image_folders) > 1)
    top_steps = common_start(image_folders) if starts_lower else ()
    top = tree.root.joinpath(*top_steps)
    folder_by_split = split_folders(top)
    images: dict[str, dict[str, list[str]]] = {}
    masks = set(tree.once(masks_beside).values())
    masks.update([file for file in tree.files if MASK_NUMBER.sub("", file) in masks])
    for split, folder in folder_by_split.items():
        start = folder.relative_to(tree.root).parts
        images[split] = defaultdict(list)
        for file in tree.files:
            steps = tree.steps(file)
            if len(steps) <= len(start) or steps[: len(start)] != start:
                continue
            if any(LABEL_ROLE.fullmatch(role_of(name)) for name in steps[len(start) + 1 :]):
                masks.add(file)
            if file not in masks:
                images[split][nfc_normalized(steps[len(start)])].append(file)
        if split != "train" and len(images[split]) == 1 and IMAGE_ROLE.fullmatch(min(images[split]).lower()):
            images[split] = {}  # test/images holds unlabelled images, and is no class
    return ClassFolders(tree, top, folder_by_split, images, sorted(masks))


def split_folders(root: Path) -> dict[str, Path]:
    """Return the folder that holds each split's class folders, by the split's name.

    If `root` has no folders for splits, it is itself the train split. Of two folders for one split, the one with the
    shorter name is taken.
    """
    folder_by_split = {}
    for child in sorted(sub_folders(root), key=lambda folder: -len(folder.name)):  # the shortest comes last, and wins
        if split := split_in(child.name):
            folder_by_split[split] = child
    # A folder without sub-folders is no split: a class may well be called "train".
    if not any(entries(folder).folders for folder in folder_by_split.values()):
        return {"train": root}
    return {split: inside_namesake(folder) for split, folder in sorted(folder_by_split.items())}


def inside_namesake(folder: Path) -> Path:
    """Return train/train for a folder train that holds nothing else, as archives often unpack. Else return `folder`."""
    namesake = folder / folder.name
    children, file_names = entries(folder)
    return namesake if children == [namesake] and not file_names else folder
