"""Reads boxes, polygons and poses in YOLO's format: a text file for each image, with a line for each object.

Coordinates are fractions of the image's width and height. A data.yaml is followed as Ultralytics follows it.
"""

import re
from collections.abc import Iterable

import numpy as np

from tipe.data.files.annotations.common import (
    Annotated,
    Annotations,
    Keypoint,
    Mark,
    at,
    class_name,
    coordinates,
    parsing,
)
from tipe.data.files.annotations.yolo_manifest import YAML_SUFFIXES, Pose, YoloManifest, find_manifest
from tipe.data.sources.tree import Tree, text_of
from tipe.errors import DataError
from tipe.support.files import reading
from tipe.support.terminal import with_progress
from tipe.support.text import counted, listed

CLASS_LIST_NAMES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")  # files with a class on each line
BOX_LINE = re.compile(rb"\W*\d+(\.0*)?([ \t]+[-+.\deE]+){4}")  # a class number, and four more numbers
LARGEST_FRACTION = 1.5  # of an image's side. Anything larger is in pixels

Rows = dict[int, tuple[float, ...]]  # the numbers in a label file, by line


def yolo(tree: Tree) -> Annotations | None:
    """Return the annotations in a folder's YOLO files, or None if no image has a .txt file that starts with a box."""
    is_by_yaml = bool(tree.chosen_labels and tree.label_files(*YAML_SUFFIXES) and not tree.label_files(".txt"))
    texts = [file for file in tree.others if file.lower().endswith(".txt")] if is_by_yaml else tree.label_files(".txt")
    labels_by_image: dict[str, list[str]] = {}
    for file in texts:
        if image := tree.image_for(file):
            labels_by_image.setdefault(image, []).append(file)
    if not any(starts_with_a_box(file) for files in labels_by_image.values() for file in files):
        return None

    manifest = find_manifest(tree)
    split_by_image = manifest.split_by_image if manifest else {}
    # The user's own choice of images or label files may go beyond the manifest's.
    is_whole_set = bool(split_by_image) and (is_by_yaml or not tree.is_chosen)
    pairs = [
        (image, file)
        for image, files in labels_by_image.items()
        for file in (nearest_labels(image, files, tree) if is_whole_set else files)
        if image in split_by_image or not is_whole_set
    ]
    rows_by_file = {file: rows_in(file) for _, file in with_progress(pairs, "reading labels")}
    all_rows = [row for rows in rows_by_file.values() for row in rows.values()]
    pose = manifest.pose if manifest and manifest.pose else pose_in(all_rows)
    names = ClassNames(tree, manifest)
    items = [
        Annotated(
            file,
            image,
            marks_in(file, rows_by_file[file], names.of(file), pose),
            part=split_by_image.get(image),
        )
        for image, file in pairs
    ]

    notes = []
    files = [*rows_by_file, *names.files]
    if manifest:
        notes += manifest.notes
        files += [manifest.file, *manifest.lists]
    if manifest and is_whole_set:
        items += backgrounds(manifest, items, notes)
    manifests = (manifest.file,) if manifest and is_whole_set else ()
    return Annotations(
        "YOLO",
        items,
        files,
        names.all,
        is_relative=True,
        manifests=manifests,
        notes=tuple(notes),
        declared_points=tuple(pose.names) if pose else (),
    )


def starts_with_a_box(file: str) -> bool:
    """Return whether a UTF-8 or UTF-16 text file starts with a class number and four coordinates."""
    with reading(file) as stream:
        start = stream.read(200).replace(b"\0", b"")
    return bool(BOX_LINE.match(start))


def nearest_labels(image: str, files: list[str], tree: Tree) -> list[str]:
    """Return the label file that lies where Ultralytics looks for it, or else all the `files` of the image's name."""
    folder = "labels".join("/".join(["", *tree.steps(image), ""]).rsplit("images", 1))
    return [file for file in files if "/".join(["", *tree.steps(file), ""]) == folder] or files


def backgrounds(manifest: YoloManifest, items: list[Annotated], notes: list[str]) -> list[Annotated]:
    """Return an item without objects for each of a manifest's images that has no label file, and add to the `notes`.

    A split without any label file is unlabelled, and is left out.
    """
    if not items:
        raise DataError(f"none of the images that {manifest.file} names has a label file")
    labelled = {item.image_file for item in items}
    labelled_splits = {item.part for item in items}
    for split in sorted(set(manifest.split_by_image.values()) - labelled_splits):
        notes.append(f"the {split} split of {manifest.file} has no labels, so it is left out")
    splits = manifest.split_by_image
    images = [image for image in splits if image not in labelled and splits[image] in labelled_splits]
    if images:
        notes.append(f"{counted(len(images), 'image')} without a label file, taken as background: {listed(images, 5)}")
    return [Annotated(image, image, [], part=splits[image]) for image in images]


class ClassNames:
    """Finds the class names for a label file: those in the manifest, or else those in the nearest classes.txt."""

    def __init__(self, tree: Tree, manifest: YoloManifest | None) -> None:
        self.tree = tree
        self._stated = manifest.classes if manifest else {}
        self._lists = {tree.steps(file): file for file in reversed(tree.named(*CLASS_LIST_NAMES))}
        self._names_by_list: dict[str, dict[int, str]] = {}

    @property
    def files(self) -> list[str]:
        """The lists that have been read."""
        return list(self._names_by_list)

    @property
    def all(self) -> tuple[str, ...]:
        """Every name so far, in order."""
        return tuple(name for names in [self._stated, *self._names_by_list.values()] for name in names.values())

    def of(self, label_file: str) -> dict[int, str]:
        """Return the name of each class number. A list that is in no folder above the file counts if all agree."""
        if self._stated or not self._lists:
            return self._stated
        steps = self.tree.steps(label_file)
        above = [steps[:depth] for depth in range(len(steps), -1, -1) if steps[:depth] in self._lists]
        first, *others = [self._lists[above[0]]] if above else self._lists.values()
        for other in others:
            if self._read(other) != self._read(first):
                raise DataError(
                    f"{first} and {other} name the classes differently; put the right one beside {label_file}"
                )
        return self._read(first)

    def _read(self, file: str) -> dict[int, str]:
        """Return the names in a list, by their line's number from 0."""
        if file not in self._names_by_list:
            names = {}
            with parsing(file, "as a list of classes"):
                for number, line in enumerate(text_of(file).strip().splitlines()):
                    with at(f"line {number + 1}"):
                        names[number] = class_name(line)
            self._names_by_list[file] = names
        return self._names_by_list[file]


def rows_in(file: str) -> Rows:
    """Return the numbers on each line of a label file. A repeated line counts once, as in Ultralytics."""
    line_by_row: dict[tuple[float, ...], int] = {}
    with parsing(file, "YOLO text"):
        for number, line in enumerate(text_of(file).splitlines(), 1):
            with at(f"line {number}"):
                line_by_row.setdefault(coordinates(line.split()), number)
    return {number: row for row, number in line_by_row.items() if row}


def pose_in(rows: Iterable[tuple[float, ...]]) -> Pose | None:
    """Return the form of the keypoints if all the rows are a box and as many of those, and so no polygons.

    Each keypoint must then have a third number that is 0, 1 or 2; or else lie in its box, or at (0, 0) if it is hidden.
    """
    rows = list(rows)
    if len(set(map(len, rows))) != 1 or len(rows[0]) < 7:
        return None
    table = np.array(rows)
    extra = table[:, 5:]
    if extra.shape[1] % 3 == 0 and np.isin(extra[:, 2::3], (0, 1, 2)).all():
        return Pose.numbered(extra.shape[1] // 3, 3)
    if extra.shape[1] % 2 or len(np.unique(table, axis=0)) < 10:  # so few polygons may lie like that by chance
        return None
    points = extra.reshape(len(table), -1, 2)
    is_in_box = np.abs(points - table[:, None, 1:3]) <= table[:, None, 3:5] / 2 + 0.01
    return Pose.numbered(extra.shape[1] // 2, 2) if (is_in_box | (points == 0)).all() else None


def marks_in(file: str, rows: Rows, classes: dict[int, str], pose: Pose | None) -> list[Mark]:
    """Return the objects in a label file."""
    marks = []
    with parsing(file, "YOLO text"):
        for number, row in rows.items():
            with at(f"line {number}"):
                if pose:
                    marks.append(mark_of(row[:5], classes)._replace(points=keypoints_of(row[5:], pose)))
                else:
                    marks.append(mark_of(row, classes))
    return marks


def keypoints_of(values: tuple[float, ...], pose: Pose) -> tuple[Keypoint, ...]:
    """Return the visible points among the numbers after a box. A hidden one has a visibility of 0, or is at (0, 0)."""
    if len(values) != len(pose.names) * pose.width:
        raise ValueError(f"{len(values)} numbers follow the box, but kpt_shape is [{len(pose.names)}, {pose.width}]")
    rows = np.reshape(values, (-1, pose.width))
    is_visible = rows[:, 2] > 0 if pose.width == 3 else rows.any(axis=1)
    return tuple(Keypoint(pose.names[index], *rows[index, :2].tolist()) for index in np.flatnonzero(is_visible))


def mark_of(row: tuple[float, ...], classes: dict[int, str]) -> Mark:
    """Return the object that the numbers on one line describe.

    The first is the class number. The rest are a box's centre and size, perhaps with a score or a track's number, or
    else the x and y of each of a polygon's points. Without `classes`, the class is named by its number.
    """
    is_box = len(row) in (5, 6)
    if not is_box and (len(row) < 7 or len(row) % 2 == 0):
        raise ValueError(f"there are {len(row)} numbers, and not a class with a box or a polygon")
    if not row[0].is_integer() or row[0] < 0 or (classes and row[0] not in classes):
        raise ValueError(
            f"{row[0]:g} is not the number of {f'one of the {len(classes)} classes' if classes else 'a class'}"
        )
    values = row[1:5] if is_box else row[1:]
    if max(values) > LARGEST_FRACTION:
        raise ValueError(f"{max(values):g} is in pixels, and not a fraction of the image's side")
    name = classes.get(int(row[0]), str(int(row[0])))
    if not is_box:
        return Mark.of_polygons(name, [values], is_region=False)
    x, y, width, height = values
    return Mark(name, (x - width / 2, y - height / 2, x + width / 2, y + height / 2))
