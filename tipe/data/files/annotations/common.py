"""The types that every reader of annotations returns, and the helpers that the readers share."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple
from xml.etree import ElementTree

from tipe.data.labels.boxes.dataset import COUNTS
from tipe.data.raw import natural_sort_key, nfc_normalized
from tipe.errors import DataError
from tipe.support.files import reading

# The usual names for a box's left, top, right and bottom. The first four are Pascal VOC's.
CORNERS = [("xmin", "ymin", "xmax", "ymax"), ("x1", "y1", "x2", "y2"), ("left", "top", "right", "bottom")]

JsonObject = dict[str, Any]
Polygon = tuple[float, ...]  # x, y, x, y, ...


class Mark(NamedTuple):
    """One object that is marked in an image.

    Attributes:
        name: The name of its class.
        box: Its left, top, right and bottom.
        kind: COUNTS for an ordinary object, DIFFICULT for Pascal VOC's flag of that name, or CROWD for COCO's.
        outline: Its polygons, or COCO's run-length encoding of its mask. None if it has only a box.
    """

    name: str
    box: tuple[float, ...]
    kind: int = COUNTS
    outline: list[Polygon] | JsonObject | None = None


class Annotated(NamedTuple):
    """The annotations of one image.

    Attributes:
        source: Where they were read from, for messages.
        image_file: The path of the image file, or None if it is missing.
        marks: The objects in the image.
        size: The image's width and height, if the annotations state them.
        part: The name of the image's split, if that is known.
        is_predicted: Whether `tipe predict` wrote the annotations, and nobody has corrected them.
    """

    source: str
    image_file: str | None
    marks: list[Mark]
    size: tuple[float, ...] | None = None
    part: str | None = None
    is_predicted: bool = False


class Annotations(NamedTuple):
    """All the annotations that a folder holds in one format.

    Attributes:
        format: The name of the format, for messages.
        items: The annotations of each image.
        files: The files that they were read from.
        classes: The names of the classes in the export's order. Empty if it has no order.
        is_relative: Whether coordinates are fractions of the image's width and height, and not pixels.
    """

    format: str
    items: list[Annotated]
    files: list[str]
    classes: tuple[str, ...] = ()
    is_relative: bool = False

    @property
    def marks(self) -> list[Mark]:
        """Return the objects of all the images."""
        return [mark for item in self.items for mark in item.marks]

    @property
    def class_names(self) -> tuple[str, ...]:
        """Return the names of the classes in the export's order, or sorted if it has none.

        The export is the set of files that an annotation tool wrote. Only some formats list their classes.
        """
        return self.classes or tuple(sorted({mark.name for mark in self.marks}, key=natural_sort_key))

    @property
    def used(self) -> list[str]:
        """Return the paths of the annotation files, and of the images that they describe."""
        return [*self.files, *(item.image_file for item in self.items if item.image_file)]


@contextlib.contextmanager
def parsing(source: str, format_name: str) -> Iterator[None]:
    """Turn the errors that malformed content causes in the block into a DataError that names the file and format."""
    try:
        yield
    except DataError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, ElementTree.ParseError, RecursionError) as error:
        raise DataError(f"{source} is not valid {format_name}: {type(error).__name__}: {error!s:.200}") from None


def finite_floats(values: Iterable[Any]) -> tuple[float, ...]:
    """Return values from a parsed file as floats. Raise a ValueError or TypeError if one is not a finite number."""
    numbers = tuple(map(float, values))
    if not all(map(math.isfinite, numbers)):
        raise ValueError("a coordinate is missing, or is no finite number")
    return numbers


def class_name(value: object) -> str:
    """Return a value from a parsed file as a class name, stripped and in Unicode NFC. A blank one is a ValueError."""
    name = "" if value is None else nfc_normalized(str(value)).strip()
    if not name:
        raise ValueError("an object has no class")
    return name


def bounding_box(points: Polygon) -> tuple[float, ...]:
    """Return the left, top, right and bottom of points that are given as x, y, x, y, ..."""
    xs = points[::2]
    ys = points[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def file_contains(file: str, *words: str) -> bool:
    """Return whether a UTF-8 or UTF-16 file contains all those ASCII words.

    Readers ask this before they parse a file, so that a damaged label file is an error and an unrelated one is skipped.
    """
    with reading(file) as stream:
        content = stream.read().replace(b"\0", b"")  # UTF-16 pads each ASCII character with a zero
    return all(word.encode() in content for word in words)
