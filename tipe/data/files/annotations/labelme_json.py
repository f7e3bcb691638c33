"""Reads rectangles, polygons and circles in labelme's format: a JSON file for each image."""

import json
import math

from tipe.data.files.annotations.common import (
    Annotated,
    Annotations,
    JsonObject,
    Mark,
    Polygon,
    bounding_box,
    class_name,
    file_contains,
    finite_floats,
    parsing,
)
from tipe.data.sources.tree import Tree, text_of

CIRCLE_VERTICES = 64  # of the polygon that stands for a circle


def labelme(tree: Tree) -> Annotations | None:
    """Return the annotations in a folder's labelme files, or None if it has no such files.

    `tree` lists the folder's files. Each labelme file describes one image, and each of its marks is one object.
    """
    items = []
    for file in tree.label_files(".json"):
        if not file_contains(file, '"shapes"', '"imagePath"'):
            continue
        with parsing(file, "labelme JSON"):
            content = json.loads(text_of(file))
            marks = [parse_shape(shape) for shape in content["shapes"]]
            size = (float(content["imageWidth"]), float(content["imageHeight"])) if content.get("imageWidth") else None
            # For a.json, look first for an image such as a.jpg, and only then for the one that "imagePath" names.
            image = tree.image_for(file) or tree.image_for(file, content["imagePath"])
            items.append(Annotated(file, image, marks, size))
    return Annotations("labelme", items, [item.source for item in items]) if items else None


def parse_shape(shape: JsonObject) -> Mark:
    """Return one of labelme's "shapes" as a Mark: an annotated object's class name, bounding box and outline.

    The outline is a list of one polygon, as x, y, x, y, ..., or None for a rectangle.
    """
    shape_type = shape.get("shape_type") or "polygon"
    points = finite_floats(coordinate for point in shape["points"] for coordinate in point)
    if shape_type == "circle":  # its centre, and a point on its rim
        points = circle_polygon(points[:2], math.dist(points[:2], points[2:]))
    elif shape_type not in ("polygon", "rectangle"):
        raise ValueError(f"it has a shape of the type {shape_type}; tipe reads rectangles, polygons and circles")
    outline = None if shape_type == "rectangle" else [points]
    # A rectangle needs `bounding_box` too, because its corners come in the order in which they were drawn.
    return Mark(class_name(shape["label"]), bounding_box(points), outline=outline)


def circle_polygon(centre: tuple[float, ...], radius: float) -> Polygon:
    """Return a regular polygon that approximates a circle, as x, y, x, y, ..."""
    x, y = centre
    points = []
    for vertex in range(CIRCLE_VERTICES):
        angle = 2 * math.pi * vertex / CIRCLE_VERTICES
        points += [x + radius * math.cos(angle), y + radius * math.sin(angle)]
    return tuple(points)
