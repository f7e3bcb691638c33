"""Reads boxes and outlines in COCO's format: one JSON file for many images, often one for each split."""

import os
from pathlib import Path
from typing import Any

import msgspec

from tipe.data.files.annotations import shapes
from tipe.data.files.annotations.common import (
    Annotated,
    Annotations,
    Coordinate,
    Count,
    Length,
    Mark,
    at,
    checked,
    class_name,
    file_contains,
    json_in,
    parsing,
    stated_size,
)
from tipe.data.labels.boxes.dataset import COUNTS, CROWD
from tipe.data.sources.folder_names import split_in
from tipe.data.sources.tree import Tree

OTHER_TASK_PREFIXES = ("person_keypoints", "captions", "stuff")  # of the files that COCO ships beside its instances

Identifier = int | str  # 7 and "7" are the same


class CocoImage(msgspec.Struct):
    """An entry of "images"."""

    id: Identifier
    file_name: str
    width: Length | None = None
    height: Length | None = None


class CocoCategory(msgspec.Struct):
    """An entry of "categories"."""

    id: Identifier
    name: str | int


class CocoRunLengths(msgspec.Struct):
    """A "segmentation" that is a mask."""

    counts: tuple[Count, ...] | str


class CocoObject(msgspec.Struct):
    """An entry of "annotations". VIA writes its one polygon without a list around it, and CVAT adds `attributes`."""

    image_id: Identifier
    category_id: Identifier
    bbox: tuple[Coordinate, ...] | None = None
    segmentation: list[tuple[Coordinate, ...] | Coordinate] | CocoRunLengths | None = None
    iscrowd: bool | int | None = None
    attributes: Any = None


class CocoFile(msgspec.Struct):
    """A whole file. One without "annotations" lists unlabelled images."""

    images: list[CocoImage]
    categories: list[CocoCategory]
    annotations: list[CocoObject] | None = None


def coco(tree: Tree) -> Annotations | None:
    """Return the annotations in a folder's COCO files, or None if it has no such files.

    A file's name, such as instances_train2017.json, gives the split of its images.
    """
    files = [file for file in tree.label_files(".json") if file_contains(file, '"images"', '"categories"')]
    files = [file for file in files if not file_contains(file, '"segments_info"')]  # as panoptic files have
    files = [file for file in files if not os.path.basename(file).startswith(OTHER_TASK_PREFIXES)] or files
    items = []
    read_files = []
    declared_classes: list[str] = []
    for file in files:
        with parsing(file, "COCO JSON"):
            content: CocoFile = checked(json_in(file), CocoFile)
            if content.annotations is not None:
                class_by_id = classes_by_id(content.categories)
                items += items_in(content, class_by_id, file, tree)
                declared_classes += class_by_id.values()
                read_files.append(file)
    if not items:
        return None
    # Categories without objects are dropped, because Roboflow adds one that stands for the whole data set.
    used_classes = {mark.name for item in items for mark in item.marks}
    classes = tuple(name for name in dict.fromkeys(declared_classes) if name in used_classes)
    return Annotations("COCO", items, read_files, classes, manifests=tuple(read_files))


def classes_by_id(categories: list[CocoCategory]) -> dict[str, str]:
    """Return each category's name by its id, as text."""
    names: dict[str, str] = {}
    for number, category in enumerate(categories):
        with at(f"categories[{number}]"):
            name = class_name(category.name)
            if names.setdefault(str(category.id), name) != name:
                raise ValueError(f"the id {category.id!r:.40} is that of an earlier category too")
    return names


def items_in(content: CocoFile, class_by_id: dict[str, str], file: str, tree: Tree) -> list[Annotated]:
    """Return the annotations of each image in one file."""
    split = split_in(Path(file).stem)
    image_files = tree.images_for(file, [image.file_name for image in content.images])
    item_by_id = {}
    for number, (image, image_file) in enumerate(zip(content.images, image_files, strict=True)):
        with at(f"images[{number}]"):
            if str(image.id) in item_by_id:
                raise ValueError(f"the id {image.id!r:.40} is that of an earlier image too")
            size = stated_size(image.width, image.height)
            item_by_id[str(image.id)] = Annotated(f"{image.file_name} in {file}", image_file, [], size, split)
    for number, entry in enumerate(content.annotations or ()):
        with at(f"annotations[{number}]"):
            if str(entry.image_id) not in item_by_id:
                raise ValueError(f"the image_id {entry.image_id!r:.40} is that of no image")
            if str(entry.category_id) not in class_by_id:
                raise ValueError(f"the category_id {entry.category_id!r:.40} is that of no category")
            item_by_id[str(entry.image_id)].marks.append(mark_of(entry, class_by_id[str(entry.category_id)]))
    return list(item_by_id.values())


def mark_of(entry: CocoObject, name: str) -> Mark:
    """Return one of COCO's "annotations" as an object of the class `name`. Without a "bbox", its polygons give one."""
    kind = CROWD if entry.iscrowd else COUNTS
    outline = outline_of(entry)
    if not entry.bbox:
        if not isinstance(outline, list):
            raise ValueError("there is neither a bbox nor a polygon")
        return Mark.of_polygons(name, outline, is_region=False)._replace(kind=kind)
    if len(entry.bbox) != 4:
        raise ValueError(f"the bbox has {len(entry.bbox)} numbers, and not left, top, width and height")
    left, top, width, height = entry.bbox
    box = (left, top, left + width, top + height)
    rotation: float = (
        checked(entry.attributes.get("rotation", 0), Coordinate) if isinstance(entry.attributes, dict) else 0
    )
    if rotation and not outline:
        corners = shapes.rotated(shapes.rectangle(box), rotation, shapes.centre_of(box))
        return Mark.of_polygons(name, [corners], is_region=False)._replace(kind=kind)
    return Mark(name, box, kind, outline)


def outline_of(entry: CocoObject) -> shapes.Outline | None:
    """Return an object's "segmentation" as polygons or run lengths, or None if it is empty."""
    segmentation = entry.segmentation
    if isinstance(segmentation, CocoRunLengths):
        return shapes.RunLengths(segmentation.counts)
    numbers = tuple(part for part in segmentation or () if isinstance(part, float))
    polygons = [part for part in segmentation or () if isinstance(part, tuple) and part]
    if numbers and polygons:
        raise ValueError("the segmentation has both numbers and lists")
    polygons = [numbers] if numbers else polygons
    if any(len(polygon) % 2 for polygon in polygons):
        raise ValueError("a polygon has an odd count of numbers")
    return polygons or None
