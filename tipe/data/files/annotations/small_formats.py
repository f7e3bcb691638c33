"""Reads boxes in two simple formats: Create ML's JSON, and Hugging Face's metadata.jsonl."""

import json
import os
from pathlib import Path

import msgspec

from tipe.data.files.annotations.common import (
    Annotated,
    Annotations,
    Box,
    Coordinate,
    Mark,
    at,
    checked,
    class_name,
    file_contains,
    json_in,
    parsing,
)
from tipe.data.sources.folder_names import split_in
from tipe.data.sources.tree import Tree, text_of


class CreateMlBox(msgspec.Struct):
    """A box by its middle and its size."""

    x: Coordinate
    y: Coordinate
    width: Coordinate
    height: Coordinate

    @property
    def corners(self) -> tuple[float, ...]:
        """Its left, top, right and bottom."""
        return self.x - self.width / 2, self.y - self.height / 2, self.x + self.width / 2, self.y + self.height / 2


class CreateMlObject(msgspec.Struct):
    """An entry of an image's "annotations"."""

    label: str | int
    coordinates: CreateMlBox


class CreateMlImage(msgspec.Struct):
    """An image's name and its objects."""

    image: str
    annotations: list[CreateMlObject]


class HubObjects(msgspec.Struct):
    """An image's boxes, as left, top, width and height, and their classes under either name."""

    bbox: list[Box]
    categories: list[str | int] | None = None
    category: list[str | int] | None = None


class HubImage(msgspec.Struct):
    """A line of metadata.jsonl."""

    file_name: str
    objects: HubObjects


def create_ml(tree: Tree) -> Annotations | None:
    """Return the annotations in a folder's Create ML files, or None if it has no such files."""
    items = []
    files = [
        file for file in tree.label_files(".json") if file_contains(file, '"image"', '"annotations"', '"coordinates"')
    ]
    for file in files:
        with parsing(file, "Create ML JSON"):
            images: list[CreateMlImage] = checked(json_in(file), list[CreateMlImage])
            for image, path in zip(images, tree.images_for(file, [image.image for image in images]), strict=True):
                with at(f"the entry for {image.image!r:.80}"):
                    marks = [Mark(class_name(entry.label), entry.coordinates.corners) for entry in image.annotations]
                items.append(Annotated(f"{image.image} in {file}", path, marks, part=split_in(Path(file).stem)))
    return Annotations("Create ML", items, files, manifests=tuple(files)) if items else None


def hugging_face(tree: Tree) -> Annotations | None:
    """Return the boxes in a folder's metadata.jsonl files, or None if it has none with "objects"."""
    items = []
    files = [file for file in tree.label_files(".jsonl") if file_contains(file, '"file_name"', '"objects"', '"bbox"')]
    for file in files:
        names = []
        marks = []
        with parsing(file, os.path.basename(file)):
            for number, line in enumerate(text_of(file).split("\n"), 1):
                if line.strip():
                    with at(f"line {number}"):
                        image: HubImage = checked(json.loads(line), HubImage)
                        names.append(image.file_name)
                        marks.append(marks_of(image.objects))
        for name, path, its_marks in zip(names, tree.images_for(file, names), marks, strict=True):
            items.append(Annotated(f"{name} in {file}", path, its_marks))
    return Annotations("Hugging Face's objects", items, files, manifests=tuple(files)) if items else None


def marks_of(objects: HubObjects) -> list[Mark]:
    """Return the objects on one line of metadata.jsonl."""
    labels = objects.categories or objects.category or []
    if len(labels) != len(objects.bbox):
        raise ValueError(f"there are {len(objects.bbox)} boxes but {len(labels)} categories")
    pairs = zip(labels, objects.bbox, strict=True)
    return [Mark(class_name(label), (x, y, x + width, y + height)) for label, (x, y, width, height) in pairs]
