"""Tells the label files that `tipe predict` wrote from those that a person has made or corrected.

Each file that tipe writes holds a checksum of its own labels. A correction changes the labels but not the checksum,
and an annotation tool that saves the file drops it. So a file whose checksum still fits is an uncorrected prediction:
it may be replaced, and it is no ground truth.
"""

import contextlib
import zlib
from pathlib import Path
from xml.etree import ElementTree

from PIL import Image, PngImagePlugin

from tipe.errors import FileError

MARK = "predicted by tipe"  # followed by the checksum
PNG_KEY = "Comment"


def mark_of_boxes(annotation: ElementTree.Element) -> str:
    """Return the mark for Pascal VOC's XML. It covers the objects, and labelImg's tick that a file is verified."""
    words = [text.strip() for entry in annotation.findall("object") for text in entry.itertext() if text.strip()]
    content = ascii([annotation.get("verified"), *words])
    return f"{MARK}, {zlib.crc32(content.encode()):08x}"


def mark_of_pixels(image: Image.Image) -> str:
    """Return the mark for a PNG file."""
    return f"{MARK}, {zlib.crc32(image.tobytes()):08x}"


def are_predicted_boxes(annotation: ElementTree.Element) -> bool:
    return annotation.findtext("source/annotation") == mark_of_boxes(annotation)


def is_prediction(path: str | Path) -> bool:
    """Return whether an XML or PNG file is still as `tipe predict` wrote it."""
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        if str(path).lower().endswith(".xml"):
            return are_predicted_boxes(ElementTree.parse(path).getroot())
        with PngImagePlugin.PngImageFile(path) as image:
            return PNG_KEY in image.info and image.info[PNG_KEY] == mark_of_pixels(image)
    return False


def refuse_if_corrected(path: Path) -> None:
    """Refuse to write over a label file that holds someone's work."""
    if path.exists() and not is_prediction(path):
        raise FileError(
            f"{path} has been corrected, or is not one of tipe's, so it is not replaced; choose another --out"
        )
