"""Reads the format "CVAT for images": one XML file for many images."""

import re
from xml.etree import ElementTree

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
    coordinates,
    file_contains,
    parsing,
    stated_size,
    xml_in,
)
from tipe.data.sources.folder_names import split_in
from tipe.data.sources.tree import Tree


class CvatImage(msgspec.Struct):
    """The attributes of an <image>."""

    name: str
    width: Length | None = None
    height: Length | None = None
    subset: str = ""


class CvatShape(msgspec.Struct):
    """The attributes of any shape. A higher `z_order` is in front, and pieces of one object share a `group_id`."""

    label: str
    rotation: Coordinate = 0
    z_order: int = 0
    group_id: int = 0


def cvat(tree: Tree) -> Annotations | None:
    """Return the annotations in a folder's CVAT files, or None if it has no such files."""
    items = []
    files = []
    declared_classes = []
    for file in tree.label_files(".xml"):
        if not file_contains(file, "<annotations"):
            continue
        with parsing(file, "CVAT XML"):
            root = xml_in(file)
            if root.find("track") is not None:
                raise ValueError('it has tracks; export it as "CVAT for images", with the images')
            items += items_in(root, file, tree)
            declared_classes += [class_name(name.text) for name in root.findall("meta//labels/label/name")]
        files.append(file)
    if not items:
        return None
    used_classes = {mark.name for item in items for mark in item.marks}
    classes = tuple(name for name in declared_classes if name in used_classes)
    return Annotations("CVAT", items, files, classes, manifests=tuple(files), is_stacked=True)


def items_in(root: ElementTree.Element, file: str, tree: Tree) -> list[Annotated]:
    """Return the annotations of each <image> in one file."""
    elements = root.findall("image")
    image_files = tree.images_for(file, [path_of(element, file, tree) for element in elements])
    items = []
    for number, (element, image_file) in enumerate(zip(elements, image_files, strict=True), 1):
        with at(f"<image> number {number}"):
            image: CvatImage = checked(element.attrib, CvatImage)
            size = stated_size(image.width, image.height)
            tags = tuple(class_name(tag.get("label")) for tag in element.findall("tag"))
            children: list[tuple[CvatShape, ElementTree.Element]]
            children = [(checked(child.attrib, CvatShape), child) for child in element if child.tag != "tag"]
            children.sort(key=lambda pair: pair[0].z_order)
            marks = [
                mark._replace(group=shape.group_id or None)
                for shape, child in children
                for mark in marks_of(child, shape)
            ]
        items.append(Annotated(f"{image.name} in {file}", image_file, marks, size, split_in(image.subset), tags=tags))
    return items


def path_of(element: ElementTree.Element, file: str, tree: Tree) -> str:
    """Return the path of an <image>. A project's export has a folder for each subset, which the name leaves out."""
    name = element.get("name", "")
    in_subset = f"images/{element.get('subset', '')}/{name}"
    return in_subset if tree.image_at(in_subset, tree.steps(file)) else name


def marks_of(element: ElementTree.Element, shape: CvatShape) -> list[Mark]:
    """Return the objects that a shape's element marks. Only <points> can mark several."""
    if element.tag == "points":
        return [Mark.of_point(*point) for point in points_of(element)]
    if element.tag == "skeleton":
        points = [point for part in element.findall("points") for point in points_of(part)]
        return [Mark.of_subject(points, class_name(shape.label))] if points else []
    return [mark_of(element, shape)]


def points_of(element: ElementTree.Element) -> list[Keypoint]:
    """Return the keypoints in a <points>, unless it is marked as outside the image."""
    if element.get("outside") == "1":
        return []
    values = coordinates(re.split("[,;]", element.get("points", "")))
    shapes.bounding_box(values)  # which refuses an odd count
    name = class_name(element.get("label"))
    return [Keypoint(name, x, y) for x, y in zip(values[::2], values[1::2], strict=True)]


def mark_of(element: ElementTree.Element, shape: CvatShape) -> Mark:
    """Return the object that a shape's element marks."""
    name = class_name(shape.label)
    match element.tag:
        case "box":
            box = coordinates(map(element.get, ["xtl", "ytl", "xbr", "ybr"]))
            if not shape.rotation:
                return Mark(name, box)
            corners = shapes.rotated(shapes.rectangle(box), shape.rotation, shapes.centre_of(box))
            return Mark.of_polygons(name, [corners], is_region=False)
        case "ellipse":
            x, y, *radii = coordinates(map(element.get, ["cx", "cy", "rx", "ry"]))
            return Mark.of_polygons(name, [shapes.rotated(shapes.ellipse(x, y, *radii), shape.rotation, (x, y))])
        case "polygon" | "polyline":
            points = coordinates(re.split("[,;]", element.get("points", "")))
            shapes.bounding_box(points)  # which refuses an odd count
            return Mark.of_polygons(name, [points] if element.tag == "polygon" else shapes.thick_line(points))
        case "mask":
            patch = patch_of(element)
            return Mark(name, patch.box(), outline=patch, is_region=True)
    raise ValueError(
        f"there is a <{element.tag}>, but tipe reads boxes, ellipses, polygons, polylines, masks, points, skeletons "
        "and tags"
    )


def patch_of(element: ElementTree.Element) -> shapes.Patch:
    """Return the pixels of a <mask>."""
    left, top, width, height = map(int, coordinates(map(element.get, ["left", "top", "width", "height"])))
    lengths: tuple[int, ...] = checked(element.get("rle", "").replace(" ", "").split(","), tuple[Count, ...])
    if not stated_size(width, height) or sum(lengths) != width * height:
        raise ValueError(f"a mask's run lengths are not those of {width}x{height} pixels")
    return shapes.Patch(left, top, width, lengths)
