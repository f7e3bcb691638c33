"""Reads boxes, outlines and keypoints in COCO's format: one JSON file for many images, often one for each split."""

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
    Keypoint,
    Length,
    Mark,
    at,
    checked,
    class_name,
    distinct_names,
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
    keypoints: list[str | int] | None = None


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
    keypoints: tuple[Coordinate, ...] | None = None


class CocoFile(msgspec.Struct):
    """A whole file. One without "annotations" lists unlabelled images."""

    images: list[CocoImage]
    categories: list[CocoCategory]
    annotations: list[CocoObject] | None = None


def coco(tree: Tree) -> Annotations | None:
    """Return the annotations in a folder's COCO files, or None if it has no such files."""
    files = coco_files(tree)
    instances = [file for file in files if not os.path.basename(file).startswith(OTHER_TASK_PREFIXES)]
    return annotations_in(instances or files, tree)


def coco_keypoints(tree: Tree) -> Annotations | None:
    """Return the annotations in only those COCO files that have keypoints, which may lie beside others."""
    return annotations_in([file for file in coco_files(tree) if file_contains(file, '"keypoints"')], tree)


def coco_files(tree: Tree) -> list[str]:
    """Return the JSON files that look like COCO's, but for its panoptic ones."""
    files = [file for file in tree.label_files(".json") if file_contains(file, '"images"', '"categories"')]
    return [file for file in files if not file_contains(file, '"segments_info"')]


def annotations_in(files: list[str], tree: Tree) -> Annotations | None:
    """Return the annotations in some files. A name such as instances_train2017.json gives the split of its images."""
    declared_points: list[str] = []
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
                declared_points += [name for category in content.categories for name in point_names(category)]
                read_files.append(file)
    if not items:
        return None
    # Categories without objects are dropped, because Roboflow adds one that stands for the whole data set.
    used_classes = {mark.name for item in items for mark in item.marks}
    classes = tuple(name for name in dict.fromkeys(declared_classes) if name in used_classes)
    return Annotations(
        "COCO", items, read_files, classes, manifests=tuple(read_files), declared_points=tuple(declared_points)
    )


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
    points_by_id = {str(category.id): point_names(category) for category in content.categories}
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
            name = class_by_id[str(entry.category_id)]
            points = keypoints_of(entry.keypoints or (), points_by_id[str(entry.category_id)])
            marks = item_by_id[str(entry.image_id)].marks
            if entry.bbox or entry.segmentation or not entry.keypoints:
                marks.append(mark_of(entry, name)._replace(points=tuple(points)))
            elif points:
                marks.append(Mark.of_subject(points, name))
    return list(item_by_id.values())


def point_names(category: CocoCategory) -> list[str]:
    """Return the names of a category's keypoints, if it has any."""
    return distinct_names(category.keypoints or ())


def keypoints_of(values: tuple[float, ...], names: list[str]) -> list[Keypoint]:
    """Return the labelled points among "keypoints", which has each one's x, y and visibility. Unlabelled is 0."""
    names = names or [str(number) for number in range(len(values) // 3)]
    if values and len(values) != 3 * len(names):
        raise ValueError(f"the keypoints have {len(values)} numbers, and not three for each of {len(names)} points")
    triples = zip(names, values[::3], values[1::3], values[2::3], strict=False)
    return [Keypoint(name, x, y) for name, x, y, visibility in triples if visibility > 0]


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
