"""Reads boxes and outlines in COCO's format: one JSON file for many images, often one for each split."""

import json
import os
from pathlib import Path

from tipe.data.files.annotations.common import (
    Annotated,
    Annotations,
    JsonObject,
    Mark,
    bounding_box,
    class_name,
    file_contains,
    finite_floats,
    parsing,
)
from tipe.data.labels.boxes.dataset import COUNTS, CROWD
from tipe.data.sources.tree import Tree, split_in, text_of

OTHER_TASK_PREFIXES = ("person_keypoints", "captions")  # of the files that COCO ships beside those of its objects


def coco(tree: Tree) -> Annotations | None:
    """Return the annotations in a folder's COCO files, or None if it has no such files.

    `tree` lists the folder's files, and finds the image that a label file names. A file's name, such as
    instances_train2017.json, gives the split of its images. A mark is one annotated object in an image.
    """
    items = []
    files = []
    declared_classes: list[str] = []
    for file in tree.label_files(".json"):
        if not file_contains(file, '"images"', '"categories"'):
            continue
        if os.path.basename(file).startswith(OTHER_TASK_PREFIXES):  # COCO's key points and captions
            continue
        with parsing(file, "COCO JSON"):
            content = json.loads(text_of(file))
            class_by_id = {entry["id"]: class_name(entry["name"]) for entry in content["categories"]}
            marks = marks_by_image_id(content, class_by_id)
            if "annotations" not in content:  # a list of unlabelled images
                continue
            split = split_in(Path(file).stem)
            for entry in content["images"]:
                size = (float(entry["width"]), float(entry["height"])) if entry.get("width") else None
                image = tree.image_for(file, entry["file_name"])
                items.append(Annotated(f"{entry['file_name']} in {file}", image, marks[entry["id"]], size, split))
        files.append(file)
        declared_classes.extend(class_by_id.values())
    if not items:
        return None
    # Categories without objects are dropped, because Roboflow adds one that stands for the whole data set.
    used_classes = {mark.name for item in items for mark in item.marks}
    classes = tuple(name for name in dict.fromkeys(declared_classes) if name in used_classes)
    return Annotations("COCO", items, files, classes)


def marks_by_image_id(content: JsonObject, class_by_id: dict[int | str, str]) -> dict[int | str, list[Mark]]:
    """Return the annotated objects (marks) of each image in a parsed COCO file, by the image's id.

    `class_by_id` has the class name for each of the file's category ids.
    """
    marks: dict[int | str, list[Mark]] = {image["id"]: [] for image in content["images"]}
    if len(marks) < len(content["images"]):
        raise ValueError("two images have the same id")
    for entry in content.get("annotations", ()):
        marks[entry["image_id"]].append(parse_annotation(entry, class_by_id[entry["category_id"]]))
    return marks


def parse_annotation(entry: JsonObject, name: str) -> Mark:
    """Return one of COCO's "annotations" as an object of the class `name`. Without a "bbox", its polygons give one.

    The result's box is (left, top, right, bottom). Its outline is a list of polygons, COCO's run-length encoding of a
    mask, or None. It is a CROWD if it has COCO's flag "iscrowd", and else COUNTS, which stands for an ordinary object.
    """
    outline = entry.get("segmentation") or None
    if isinstance(outline, list):
        outline = [finite_floats(polygon) for polygon in outline]
    if entry.get("bbox"):
        left, top, width, height = finite_floats(entry["bbox"])
        box: tuple[float, ...] = (left, top, left + width, top + height)
    else:
        # Each polygon is a flat tuple of x, y, x, y, ..., so the sum joins them end to end.
        all_points = sum(outline or [], ())
        box = bounding_box(all_points)
    return Mark(name, box, CROWD if entry.get("iscrowd") else COUNTS, outline)
