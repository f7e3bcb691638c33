"""Reads boxes in Pascal VOC's format: an XML file for each image."""

from xml.etree import ElementTree

from tipe.data.files.annotations.common import (
    CORNERS,
    Annotated,
    Annotations,
    Mark,
    bounding_box,
    class_name,
    file_contains,
    finite_floats,
    parsing,
)
from tipe.data.files.predicted import are_predicted_boxes
from tipe.data.labels.boxes.dataset import COUNTS, DIFFICULT
from tipe.data.sources.tree import Tree
from tipe.support.files import reading


def voc(tree: Tree) -> Annotations | None:
    """Return the annotations in a folder's Pascal VOC files, or None if it has no such files."""
    items = []
    for file in tree.label_files(".xml"):
        if not file_contains(file, "<annotation"):
            continue
        with parsing(file, "Pascal VOC XML"), reading(file) as stream:
            root = ElementTree.parse(stream).getroot()
            if root.tag != "annotation":
                continue
            marks = [parse_object(entry) for entry in root.findall("object")]
            width, height = finite_floats(root.findtext(f"size/{side}") or 0 for side in ("width", "height"))
        is_predicted = are_predicted_boxes(root)  # written by `tipe predict`, and not corrected since
        # If images share a name, `tipe predict` adds numbers to their XML files' names, so only <path> tells them
        # apart.
        image = tree.image_for(file, root.findtext("path")) if is_predicted else None
        # Otherwise the image has the XML file's stem, or failing that the name in <filename>.
        image = image or tree.image_for(file) or tree.image_for(file, root.findtext("filename"))
        size = (width, height) if width and height else None
        items.append(Annotated(file, image, marks, size, is_predicted=is_predicted))
    return Annotations("Pascal VOC", items, [item.source for item in items]) if items else None


def parse_object(entry: ElementTree.Element) -> Mark:
    """Return the class and box of an <object> element. For a polygon, as Roboflow writes, that is its bounding box.

    The box is (left, top, right, bottom). The mark is DIFFICULT if the element has Pascal VOC's flag of that name, and
    else COUNTS, which stands for an ordinary object.
    """
    if entry.find("bndbox") is None:
        box = bounding_box(finite_floats(coordinate.text for coordinate in entry.findall("polygon/*")))
    else:
        box = finite_floats(entry.findtext(f"bndbox/{edge}") for edge in CORNERS[0])
    is_difficult = (entry.findtext("difficult") or "").strip().lower() in ("1", "true")
    return Mark(class_name(entry.findtext("name")), box, DIFFICULT if is_difficult else COUNTS)
