"""Reads boxes in Pascal VOC's format: an XML file for each image."""

from xml.etree import ElementTree

from tipe.data.files.annotations.common import (
    CORNERS,
    Annotated,
    Annotations,
    Mark,
    at,
    class_name,
    coordinates,
    file_contains,
    parsing,
    stated_size,
    xml_in,
)
from tipe.data.files.annotations.shapes import bounding_box
from tipe.data.files.predicted import are_predicted_boxes
from tipe.data.labels.boxes.dataset import COUNTS, DIFFICULT
from tipe.data.sources.tree import Tree
from tipe.support.terminal import with_progress

KIND_BY_DIFFICULT = {"": COUNTS, "0": COUNTS, "false": COUNTS, "unspecified": COUNTS, "1": DIFFICULT, "true": DIFFICULT}


def voc(tree: Tree) -> Annotations | None:
    """Return the annotations in a folder's Pascal VOC files, or None if it has no such files."""
    items = []
    for file in with_progress(tree.label_files(".xml"), "reading labels"):
        if not file_contains(file, "<annotation") or file_contains(file, "<annotations"):  # the second is CVAT's
            continue
        with parsing(file, "Pascal VOC XML"):
            root = xml_in(file)
            for element in root.iter():
                element.tag = element.tag.rpartition("}")[2]  # without any namespace
            if root.tag == "annotation":
                items.append(item_in(root, file, tree))
    return Annotations("Pascal VOC", items, [item.source for item in items]) if items else None


def item_in(root: ElementTree.Element, file: str, tree: Tree) -> Annotated:
    """Return the annotations in one file."""
    marks = []
    for number, entry in enumerate(root.findall("object"), 1):
        with at(f"<object> number {number}"):
            marks.append(mark_of(entry))
    with at("<size>"):
        size = stated_size(
            *coordinates((root.findtext(f"size/{side}") or "").strip() or "0" for side in ("width", "height"))
        )
    is_predicted = are_predicted_boxes(root)  # written by `tipe predict`, and not corrected since
    # If images share a name, `tipe predict` numbers their XML files, so only <path> tells them apart.
    image = tree.image_for(file, root.findtext("path")) if is_predicted else None
    # Otherwise the image has the XML file's stem, or failing that the name in <filename>.
    image = image or tree.image_for(file) or tree.image_for(file, root.findtext("filename"))
    return Annotated(file, image, marks, size, is_predicted=is_predicted)


def mark_of(entry: ElementTree.Element) -> Mark:
    """Return the class and box of an <object> element. For a polygon, as Roboflow writes, that is its bounding box."""
    if len(entry.findall("bndbox")) > 1 or len(entry.findall("name")) > 1:
        raise ValueError("there are several boxes or names")
    if entry.find("bndbox") is not None:
        box = coordinates(entry.findtext(f"bndbox/{edge}") for edge in CORNERS[0])
    elif entry.find("polygon") is not None:
        box = bounding_box(coordinates(coordinate.text for coordinate in entry.findall("polygon/*")))
    else:
        raise ValueError("there is no <bndbox>")
    difficult = (entry.findtext("difficult") or "").strip()
    if difficult.lower() not in KIND_BY_DIFFICULT:
        raise ValueError(f"<difficult> is {difficult!r:.40}, and not 0 or 1")
    return Mark(class_name(entry.findtext("name")), box, KIND_BY_DIFFICULT[difficult.lower()])
