"""The types that every reader of annotations returns, and the helpers that the readers share.

A reader checks what it has parsed against a typed schema, with `checked`. It raises a ValueError for anything else that
is wrong, to which `at` adds the place and `parsing` the file.
"""

import contextlib
import json
import typing
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar
from xml.etree import ElementTree

import msgspec

from tipe.data.files.annotations.shapes import Outline, Polygon, bounding_box, ellipse
from tipe.data.labels.boxes.dataset import COUNTS
from tipe.data.raw import clean_name, natural_sort_key
from tipe.data.sources.tree import Tree, text_of
from tipe.errors import DataError, LimitError
from tipe.support.files import reading
from tipe.support.text import counted, listed

# The usual names for a box's left, top, right and bottom. The first four are Pascal VOC's.
CORNERS = [("xmin", "ymin", "xmax", "ymax"), ("x1", "y1", "x2", "y2"), ("left", "top", "right", "bottom")]
LARGEST_COORDINATE = 10_000_000
MOST_PIXELS = 178_956_970  # in an image, as Pillow has it
MOST_POINTS = 1000  # different keypoints in a set, each of which gets a heat map
POINT_RADIUS = 5  # pixels, as labelme draws a point into a mask
IGNORED_CLASS = "__ignore__"  # labelme's name for what is to be neither trained on nor scored

Coordinate = typing.Annotated[float, msgspec.Meta(ge=-LARGEST_COORDINATE, le=LARGEST_COORDINATE)]
Length = typing.Annotated[float, msgspec.Meta(ge=0, le=LARGEST_COORDINATE)]
Count = typing.Annotated[int, msgspec.Meta(ge=0, le=MOST_PIXELS)]
Box = tuple[Coordinate, Coordinate, Coordinate, Coordinate]
Point = tuple[Coordinate, Coordinate]
Schema = TypeVar("Schema")


class Keypoint(NamedTuple):
    """A named point that is visible in an image."""

    name: str
    x: float
    y: float


class Mark(NamedTuple):
    """One object that is marked in an image.

    Attributes:
        name: The name of its class.
        box: Its left, top, right and bottom.
        kind: COUNTS for an ordinary object, DIFFICULT for Pascal VOC's flag of that name, or CROWD for COCO's.
        outline: Its polygons or its pixels. None if it has only a box.
        is_region: Whether it was drawn as a region, in a tool that could as well have drawn a box.
        group: What it shares with the other pieces of one object, if it has any.
        points: Its visible keypoints. A point that was placed alone is a small region with that one keypoint.
    """

    name: str
    box: tuple[float, ...]
    kind: int = COUNTS
    outline: Outline | None = None
    is_region: bool = False
    group: object = None
    points: tuple[Keypoint, ...] = ()

    @classmethod
    def of_polygons(cls, name: str, polygons: list[Polygon], is_region: bool = True) -> "Mark":
        """Return the object that some polygons outline."""
        points = tuple(value for polygon in polygons for value in polygon)
        return cls(name, bounding_box(points), outline=polygons, is_region=is_region)

    @classmethod
    def of_point(cls, name: str, x: float, y: float) -> "Mark":
        """Return a point that was placed alone."""
        dot = ellipse(x, y, POINT_RADIUS, POINT_RADIUS)
        return cls.of_polygons(name, [dot])._replace(points=(Keypoint(name, x, y),))

    @classmethod
    def of_subject(cls, points: list[Keypoint], name: str = "subject") -> "Mark":
        """Return an object that is marked by nothing but its keypoints, of which there is at least one."""
        box = bounding_box(tuple(value for point in points for value in (point.x, point.y)))
        return cls(name, box, points=tuple(points))


class Annotated(NamedTuple):
    """The annotations of one image.

    Attributes:
        source: Where they were read from, for messages.
        image_file: The path of the image file, or None if it is missing.
        marks: The objects in the image. In a mask, a later one covers an earlier one.
        size: The image's width and height, if the annotations state them.
        part: The name of the image's split, if that is known.
        is_predicted: Whether `tipe predict` wrote the annotations, and nobody has corrected them.
        tags: The classes that are given to the whole image.
    """

    source: str
    image_file: str | None
    marks: list[Mark]
    size: tuple[float, ...] | None = None
    part: str | None = None
    is_predicted: bool = False
    tags: tuple[str, ...] = ()


class Annotations(NamedTuple):
    """All the annotations that a folder holds in one format.

    Attributes:
        format: The name of the format, for messages.
        items: The annotations of each image.
        files: The files that they were read from.
        classes: The names of the classes in the export's order. Empty if it has no order.
        is_relative: Whether coordinates are fractions of the image's width and height, and not pixels.
        manifests: Those of the files that say which images belong to the set.
        is_stacked: Whether the order of an image's objects says which is in front. Otherwise the smaller one is.
        notes: What to tell the user, if the folder is read this way.
        declared_points: The names of the keypoints in the export's order. Empty if it has no order.
    """

    format: str
    items: list[Annotated]
    files: list[str]
    classes: tuple[str, ...] = ()
    is_relative: bool = False
    manifests: tuple[str, ...] = ()
    is_stacked: bool = False
    notes: tuple[str, ...] = ()
    declared_points: tuple[str, ...] = ()

    @property
    def marks(self) -> list[Mark]:
        """Return the objects of all the images."""
        return [mark for item in self.items for mark in item.marks]

    @property
    def class_names(self) -> tuple[str, ...]:
        """Return the names of the classes in the export's order, and then any others in their natural order."""
        marked = sorted({mark.name for mark in self.marks}, key=natural_sort_key)
        return tuple(name for name in dict.fromkeys([*self.classes, *marked]) if name != IGNORED_CLASS)

    @property
    def point_names(self) -> tuple[str, ...]:
        """Return the names of the keypoints in the export's order, and then any others as they occur."""
        return tuple(dict.fromkeys([*self.declared_points, *(p.name for mark in self.marks for p in mark.points)]))

    @property
    def is_about_points(self) -> bool:
        """Return whether most of the marked images have keypoints, and none has a drawn region, which makes a mask."""
        have_points = [any(mark.points for mark in item.marks) for item in self.items if item.marks]
        has_regions = any(mark.is_region and not mark.points for mark in self.marks)
        return 2 * sum(have_points) > len(have_points) and not has_regions

    @property
    def images(self) -> set[str]:
        """Return the images that have annotations."""
        return {item.image_file for item in self.items if item.image_file}

    def where(self, tree: Tree) -> str:
        """Return a phrase for the files, such as "120 files, by data.yaml" or "train.json, val.json"."""
        manifests = listed([tree.relative(file) for file in self.manifests], 3)
        if len(self.manifests) == len(self.files):
            return manifests
        return counted(len(self.files), "file") + (f", by {manifests}" if manifests else "")

    @property
    def used(self) -> list[str]:
        """Return the paths of the annotation files, and of the images that they describe."""
        return [*self.files, *self.images]


@contextlib.contextmanager
def parsing(source: str, format_name: str) -> Iterator[None]:
    """Turn the errors that malformed content causes in the block into a DataError that names the file and format."""
    try:
        yield
    except RecursionError:
        raise LimitError(f"{source} is nested too deeply to be {format_name}") from None
    except (DataError, LimitError):
        raise
    except (ValueError, msgspec.MsgspecError, ElementTree.ParseError) as error:
        raise DataError(f"{source} is not valid {format_name}: {error!s:.300}") from None


@contextlib.contextmanager
def at(place: str) -> Iterator[None]:
    """Add a `place` in a file, such as "line 3", to the message of a ValueError in the block."""
    try:
        yield
    except (DataError, LimitError):
        raise
    except (ValueError, msgspec.MsgspecError) as error:
        raise ValueError(f"in {place}, {error}") from None


def checked(content: object, schema: type[Schema] | Any) -> Schema:
    """Return parsed content as the type `schema`, or raise an error with its place. A number may be written as text."""
    return msgspec.convert(content, schema, strict=False)


def json_in(file: str) -> Any:
    """Return the parsed content of a JSON file."""
    return json.loads(text_of(file))


def xml_in(file: str) -> ElementTree.Element:
    """Return the root of an XML file."""
    with reading(file) as stream:
        try:
            return ElementTree.parse(stream).getroot()
        except LookupError as error:  # its declaration names an unknown encoding
            raise ValueError(str(error)) from None


def coordinates(texts: Iterable[str | None]) -> tuple[float, ...]:
    """Return some texts as numbers, or raise a ValueError that quotes the first which is no coordinate."""
    numbers = []
    for text in texts:
        try:
            numbers.append(float(text or ""))
        except ValueError:
            raise ValueError(f"{text!r:.40} is not a number" if text else "a coordinate is missing") from None
        if not abs(numbers[-1]) <= LARGEST_COORDINATE:
            raise ValueError(f"{text!r:.40} is not a number of at most {LARGEST_COORDINATE:,}")
    return tuple(numbers)


def stated_size(width: float | None, height: float | None) -> tuple[float, float] | None:
    """Return the width and height that a label file states, or None if one is missing or 0, as some tools write it."""
    if not width or not height:
        return None
    if min(width, height) < 1 or width * height > MOST_PIXELS:
        raise ValueError(f"it states {width:,g} by {height:,g} pixels, but an image has from 1 to {MOST_PIXELS:,}")
    return width, height


def class_name(value: str | int | None) -> str:
    """Return a value from a parsed file as a class name. A blank one is a ValueError."""
    name = "" if value is None else clean_name(str(value))
    if not name:
        raise ValueError("an object has no class")
    name.encode()  # which refuses half of a surrogate pair, as JSON can hold one
    return name


def distinct_names(values: Iterable[str | int]) -> list[str]:
    """Return the names of some keypoints. A blank or a repeated one is a ValueError."""
    names = [class_name(value) if str(value).strip() else "" for value in values]
    if "" in names or len(set(names)) < len(names):
        raise ValueError(f"each keypoint needs a name of its own, but they are {names!r:.200}")
    return names


def file_contains(file: str, *words: str) -> bool:
    """Return whether a UTF-8 or UTF-16 file contains all those ASCII words.

    Readers ask this before they parse a file, so that a damaged label file is an error and an unrelated one is skipped.
    """
    with reading(file) as stream:
        content = stream.read().replace(b"\0", b"")  # UTF-16 pads each ASCII character with a zero
    return all(word.encode() in content for word in words)
