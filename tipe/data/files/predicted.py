"""Distinguishes the label files that `tipe predict` wrote from those that a person has made or corrected.

Each label file that tipe writes holds a *mark*: a fixed phrase and a checksum of the file's labels. A correction
changes the labels but not the mark, and an annotation tool that saves the file drops the mark. So a file whose mark
still fits is an uncorrected prediction: it may be replaced, and it is not ground truth.
"""

import contextlib
import zlib
from pathlib import Path
from xml.etree import ElementTree

from PIL import Image, PngImagePlugin

from tipe.errors import FileError

MARK_PHRASE = "predicted by tipe"  # followed by the checksum
PNG_KEY = "Comment"  # the text chunk of a PNG file that holds the mark


def mark_of_boxes(annotation: ElementTree.Element) -> str:
    """Return the text that marks a Pascal VOC annotation as tipe's prediction.

    Its checksum covers the objects, and the attribute that labelImg sets when a person ticks a file as verified.
    The text is saved in the file. If it no longer fits, a person has corrected or approved the boxes.
    """
    texts = [text.strip() for entry in annotation.findall("object") for text in entry.itertext() if text.strip()]
    content = ascii([annotation.get("verified"), *texts])
    return f"{MARK_PHRASE}, {zlib.crc32(content.encode()):08x}"


def mark_of_pixels(image: Image.Image) -> str:
    """Return the text that marks a PNG mask as tipe's prediction. Its checksum covers the pixels.

    The text is saved in the file. If it no longer fits the pixels, a person has corrected the mask.
    """
    return f"{MARK_PHRASE}, {zlib.crc32(image.tobytes()):08x}"


def are_predicted_boxes(annotation: ElementTree.Element) -> bool:
    """Return whether the boxes in a Pascal VOC annotation are still as `tipe predict` wrote them.

    It stores a checksum of the boxes in <source><annotation>, which no longer fits once a person has changed them.
    """
    return annotation.findtext("source/annotation") == mark_of_boxes(annotation)


def is_prediction(path: str | Path) -> bool:
    """Return whether an XML or PNG file is still as `tipe predict` wrote it. An unreadable file is not.

    Such a file holds a checksum of its own labels, which a correction makes wrong.
    """
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        if str(path).lower().endswith(".xml"):
            return are_predicted_boxes(ElementTree.parse(path).getroot())
        with PngImagePlugin.PngImageFile(path) as image:
            return PNG_KEY in image.info and image.info[PNG_KEY] == mark_of_pixels(image)
    return False


def refuse_if_corrected(path: Path) -> None:
    """Raise a FileError if writing to `path` would replace a label file that holds a person's work."""
    if path.exists() and not is_prediction(path):
        raise FileError(
            f"{path} has been corrected, or is not one of tipe's, so it is not replaced; choose another --out"
        )
