"""Reads labelme's format: a JSON file of shapes for each image."""

import io
import math

import msgspec
import numpy as np
from PIL import Image

from tipe.data.files.annotations import shapes
from tipe.data.files.annotations.common import (
    Annotated,
    Annotations,
    Length,
    Mark,
    Point,
    at,
    checked,
    class_name,
    file_contains,
    json_in,
    parsing,
    stated_size,
)
from tipe.data.images.decoding import DAMAGE
from tipe.data.sources.tree import Tree
from tipe.support.terminal import with_progress

FEWEST_POINTS = {"polygon": 1, "rectangle": 2, "circle": 2, "line": 2, "linestrip": 2, "point": 1, "mask": 2}


class LabelmeShape(msgspec.Struct):
    """An entry of "shapes". A painted one has a PNG file as its `mask`, whose top left corner is its first point."""

    label: str | int
    points: list[Point]
    shape_type: str | None = None
    group_id: int | str | None = None
    mask: bytes | None = None


class LabelmeFile(msgspec.Struct, rename="camel"):
    """A whole file. Its `flags` say which classes the whole image has."""

    shapes: list[LabelmeShape]
    image_path: str
    image_width: Length | None = None
    image_height: Length | None = None
    flags: dict[str, bool] | None = None


def labelme(tree: Tree) -> Annotations | None:
    """Return the annotations in a folder's labelme files, or None if it has no such files."""
    items = []
    for file in with_progress(tree.label_files(".json"), "reading labels"):
        if not file_contains(file, '"shapes"', '"imagePath"'):
            continue
        with parsing(file, "labelme JSON"):
            content: LabelmeFile = checked(json_in(file), LabelmeFile)
            marks = []
            for number, shape in enumerate(content.shapes):
                with at(f"shapes[{number}]"):
                    marks.append(mark_of(shape)._replace(group=shape.group_id))
            size = stated_size(content.image_width, content.image_height)
            tags = tuple(class_name(name) for name, is_set in (content.flags or {}).items() if is_set)
        # For a.json, look first for an image such as a.jpg, and only then for the one that "imagePath" names.
        image = tree.image_for(file) or tree.image_for(file, content.image_path)
        items.append(Annotated(file, image, marks, size, tags=tags))
    return Annotations("labelme", items, [item.source for item in items], is_stacked=True) if items else None


def mark_of(shape: LabelmeShape) -> Mark:
    """Return one of labelme's "shapes" as an object."""
    name = class_name(shape.label)
    shape_type = shape.shape_type or "polygon"
    if shape_type not in FEWEST_POINTS:
        raise ValueError(f"the shape_type is {shape_type!r:.40}, and not one of {', '.join(FEWEST_POINTS)}")
    if len(shape.points) < FEWEST_POINTS[shape_type]:
        raise ValueError(f"a {shape_type} has only {len(shape.points)} point(s)")
    points = tuple(coordinate for point in shape.points for coordinate in point)
    x, y = shape.points[0]
    match shape_type:
        case "rectangle":  # its corners come in the order in which they were drawn
            return Mark(name, shapes.bounding_box(points))
        case "circle":  # its centre, and a point on its rim
            radius = math.dist(shape.points[0], shape.points[1])
            return Mark.of_polygons(name, [shapes.ellipse(x, y, radius, radius)])
        case "point":
            return Mark.of_point(name, x, y)
        case "line" | "linestrip":
            return Mark.of_polygons(name, shapes.thick_line(points))
        case "mask":
            patch = shapes.Patch.of(painted(shape.mask or b""), int(x), int(y))
            return Mark(name, patch.box(), outline=patch, is_region=True)
    return Mark.of_polygons(name, [points])


def painted(png: bytes) -> np.ndarray:
    """Return whether each pixel of a shape's PNG file is painted."""
    try:
        with Image.open(io.BytesIO(png), formats=["PNG"]) as image:
            return np.atleast_3d(np.asarray(image)).max(axis=2) > 0
    except DAMAGE:
        raise ValueError("the mask is not a PNG file that can be read") from None
