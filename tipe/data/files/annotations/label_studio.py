"""Reads Label Studio's exports: JSON, and JSON-MIN and CSV, which have a flat record for each annotation.

A *region* is one marked object. Its coordinates are per cents of the image's width and height.
"""

import io
import json
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tipe.data.files import sheet
from tipe.data.files.annotations import shapes
from tipe.data.files.annotations.common import (
    Annotated,
    Annotations,
    Coordinate,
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
from tipe.data.sources.listing import is_image
from tipe.data.sources.tree import Tree
from tipe.support.text import counted

LABEL_KEYS = ("rectanglelabels", "polygonlabels", "ellipselabels", "brushlabels", "keypointlabels", "labels")

Record = dict[str, Any]


class StudioResult(msgspec.Struct):
    """An entry of an annotation's "result". A region may have two, with one `id`: its shape, and its labels."""

    value: Record = {}
    id: str | int | None = None
    original_width: Length | None = None
    original_height: Length | None = None


class StudioAnnotation(msgspec.Struct):
    """One person's work on one image."""

    result: list[StudioResult]
    was_cancelled: bool = False
    ground_truth: bool = False


class StudioTask(msgspec.Struct):
    """An image, which one of the values in `data` names, with its annotations."""

    data: Record
    annotations: list[StudioAnnotation]


class StudioRegion(msgspec.Struct, rename={"x_radius": "radiusX", "y_radius": "radiusY"}):
    """A region's shape: a polygon's `points`, a brush's `rle`, an ellipse around (x, y), or a rectangle from there."""

    original_width: Length
    original_height: Length
    points: list[Point] | None = None
    rle: list[typing.Annotated[int, msgspec.Meta(ge=0, le=255)]] | None = None
    x: Coordinate | None = None
    y: Coordinate | None = None
    x_radius: Length | None = None
    y_radius: Length | None = None
    width: Coordinate | None = None
    height: Coordinate | None = None
    rotation: Coordinate = 0


class StudioEntry(typing.NamedTuple):
    """An annotation at some `place` in a file: its image's `name`, its `regions`, and its `choices` of classes."""

    place: str
    name: str
    regions: list[Record]
    choices: list[str]


def label_studio(tree: Tree) -> Annotations | None:
    """Return the annotations in a folder's exports from Label Studio, or None if it has none.

    Of several annotations of one image, that marked as the ground truth counts, or else the last.
    """
    items = []
    files = []
    repeats = 0
    for file in tree.label_files(".json", ".csv", ".tsv"):
        with parsing(file, "as an export of Label Studio"):
            entries = list(entries_in(file))
            last_entries = list({entry.name: entry for entry in entries}.values())
            image_files = tree.images_for(file, [entry.name for entry in last_entries])
            items += [item_of(entry, image, file) for entry, image in zip(last_entries, image_files, strict=True)]
        repeats += len(entries) - len(last_entries)
        files += [file] if entries else []
    notes = [f"{counted(repeats, 'annotation')} passed over for a later one of the same image"] if repeats else []
    return (
        Annotations("Label Studio", items, files, manifests=tuple(files), is_stacked=True, notes=tuple(notes))
        if items
        else None
    )


def entries_in(file: str) -> Iterator[StudioEntry]:
    """Yield the annotations in a file, if it is an export. A CSV file without regions is a plain table of labels."""
    if not file.lower().endswith(".json"):
        if file_contains(file, "annotation_id", "original_width"):
            yield from map(flat_entry, *zip(*records_in_table(file), strict=True))
    elif file_contains(file, '"annotations"', '"result"', '"data"'):
        tasks: list[StudioTask] = checked(json_in(file), list[StudioTask])
        for number, task in enumerate(tasks):
            for annotation in sorted(task.annotations, key=lambda annotation: annotation.ground_truth):
                if not annotation.was_cancelled:
                    yield full_entry(f"task number {number + 1}", task.data, annotation.result)
    elif file_contains(file, '"annotation_id"', '"annotator"'):
        records: list[Record] = checked(json_in(file), list[Record])
        yield from (flat_entry(f"record number {number}", record) for number, record in enumerate(records, 1))


def records_in_table(file: str) -> list[tuple[str, Record]]:
    """Return the place and the cells of each row of a CSV export. A cell of regions is parsed."""
    records = []
    with sheet.open_rows(Path(file)) as (rows, _):
        _, headings = next(rows)
        for line, cells in rows:
            with at(f"line {line}"):
                values = [json.loads(cell) if cell.startswith("[{") else cell for cell in cells]
            records.append((f"line {line}", dict(zip(headings, values, strict=False))))
    if not records:
        raise ValueError("it has no rows")
    return records


def image_name(place: str, data: Record) -> str:
    """Return the value in a task's data that names its image."""
    names = [value.partition("?X-")[0] for value in data.values() if isinstance(value, str)]  # without a signature
    images = list(filter(is_image, names))
    if len(images) != 1:
        raise ValueError(f"{place} names {len(images)} images, and not one")
    return images[0]


def full_entry(place: str, data: Record, results: list[StudioResult]) -> StudioEntry:
    """Return an annotation of a full JSON export."""
    regions: dict[object, Record] = {}
    choices: list[str] = []
    with at(place):
        for number, result in enumerate(results):
            if result.value.keys() & {"x", "points", "rle"}:
                size = {"original_width": result.original_width, "original_height": result.original_height}
                regions.setdefault(result.id or (number,), size).update(result.value)
            else:
                choices += checked(result.value.get("choices", []), list[str])
    return StudioEntry(place, image_name(place, data), list(regions.values()), choices)


def flat_entry(place: str, record: Record) -> StudioEntry:
    """Return an annotation of a JSON-MIN or CSV export."""
    values = [item for value in record.values() if isinstance(value, list) for item in value]
    regions = [value for value in values if isinstance(value, dict) and "original_width" in value]
    labelled = [region for region in regions if region.keys() & LABEL_KEYS]
    choice = record.get("choice") or []
    with at(place):
        choices: list[str] | str = checked(
            choice.get("choices") if isinstance(choice, dict) else choice, list[str] | str
        )
    return StudioEntry(
        place, image_name(place, record), labelled or regions, [choices] if isinstance(choices, str) else choices
    )


def item_of(entry: StudioEntry, image_file: str | None, file: str) -> Annotated:
    """Return an annotation with its regions in pixels."""
    marks = []
    size = None
    with at(entry.place):
        for values in entry.regions:
            region: StudioRegion = checked(values, StudioRegion)
            size = stated_size(region.original_width, region.original_height)
            if not size:
                raise ValueError("a region's original_width or original_height is 0")
            labels: list[str] = checked(next((values[key] for key in LABEL_KEYS if key in values), []), list[str])
            marks += [mark_of(region, class_name(label), size) for label in labels or ["object"]]
        tags = tuple(map(class_name, entry.choices))
    return Annotated(f"{entry.name} in {file}", image_file, marks, size, tags=tags)


def mark_of(region: StudioRegion, name: str, size: tuple[float, float]) -> Mark:
    """Return a region of an image of that width and height as an object. A shape turns around its (x, y)."""
    across = size[0] / 100
    down = size[1] / 100
    if region.points is not None:
        return Mark.of_polygons(name, [tuple(value for x, y in region.points for value in (x * across, y * down))])
    if region.rle is not None:
        patch = shapes.Patch.of(brush_pixels(bytes(region.rle), int(size[0]), int(size[1])), 0, 0)
        return Mark(name, patch.box(), outline=patch, is_region=True)
    if region.x is None or region.y is None:
        raise ValueError("a region has no x and y")
    x = region.x * across
    y = region.y * down
    if region.x_radius is not None and region.y_radius is not None:
        ellipse = shapes.ellipse(x, y, region.x_radius * across, region.y_radius * down)
        return Mark.of_polygons(name, [shapes.rotated(ellipse, region.rotation, (x, y))])
    if region.width is not None and region.height is None:  # a keypoint's width is that of its dot on the screen
        return Mark.of_point(name, x, y)
    if region.width is None or region.height is None:
        raise ValueError(
            "a region has no width and height; tipe reads rectangles, ellipses, polygons, brushes and keypoints"
        )
    box = (x, y, x + region.width * across, y + region.height * down)
    if not region.rotation:
        return Mark(name, box)
    return Mark.of_polygons(name, [shapes.rotated(shapes.rectangle(box), region.rotation, (x, y))], is_region=False)


def brush_pixels(packed: bytes, width: int, height: int) -> np.ndarray:
    """Return whether a brush has painted each pixel.

    The bytes are a stream of bits that holds an RGBA image. After the count of values, their size and four sizes of a
    length, each run has a bit for whether it repeats one value, two that choose the size, its length, and its values.
    """
    bits = io.StringIO("".join(f"{byte:08b}" for byte in packed))

    def read(count: int) -> int:
        digits = bits.read(count)
        if len(digits) < count:
            raise ValueError("a brush's rle ends too early")
        return int(digits, 2)

    total = read(32)
    value_size = read(5) + 1
    length_sizes = [read(4) + 1 for _ in range(4)]
    if total != 4 * width * height:
        raise ValueError(f"a brush's rle is not that of {width}x{height} pixels")
    is_painted = np.zeros(width * height, bool)
    position = 0
    while position < total:
        repeats = read(1)
        length = read(length_sizes[read(2)]) + 1
        for run in [length] if repeats else [1] * length:
            # Every fourth value is a pixel's opacity.
            is_painted[position // 4 : (position + run) // 4] = read(value_size) >= 2 ** (value_size - 1)
            position += run
    return is_painted.reshape(height, width)
