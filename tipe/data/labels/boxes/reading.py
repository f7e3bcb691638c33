"""Boxes on their upright pictures."""

import math
from collections import defaultdict
from typing import Any

import numpy as np

from tipe.data.files import annotations
from tipe.data.files.annotations import Annotated, Annotations
from tipe.data.images import decoding
from tipe.data.images.parallel import Failure
from tipe.data.images.sets import ImageSpec
from tipe.data.images.whole import decode_whole, headers_of
from tipe.data.labels.boxes.dataset import BoxedImage, BoxedImages
from tipe.data.options import ReadOptions
from tipe.data.sources.tree import NAMED, Tree
from tipe.errors import DataError
from tipe.graph.card import LabelReading
from tipe.graph.preparation import TILE
from tipe.support.terminal import note
from tipe.support.text import counted, listed

KEPT_BOX = 64  # pixels: a picture is stored no larger than gives its set's small boxes so many
SLACK = 2  # pixels by which tools round a box past the picture's edge


def from_annotations(found: Annotations, tree: Tree, options: ReadOptions) -> dict[str, BoxedImages]:
    items, classes = annotations.placed(found, tree, "main"), found.class_names
    spec, files = ImageSpec.of(options), [str(item.picture) for item in items]
    headers, troubles = headers_of(files), defaultdict[str, list[str]](list)
    numbers = {name: number for number, name in enumerate(classes)}
    boxes = [
        np.zeros((0, 6))
        if isinstance(header, Failure)
        else boxes_of(item, header, numbers, found.is_relative, options, troubles)
        for item, header in zip(items, headers, strict=True)
    ]
    for text in annotations.doubt_of_turns(troubles.pop("turned", []), "boxes"):
        note(text)
    for trouble, sources in troubles.items():
        note(f"{counted(len(sources), 'picture')} {trouble}: {listed(sources, NAMED)}")
    (record, decoded), parts = decode_whole(tree.root, files, headers, spec, least_zoom(boxes, options)), {}
    for name in dict.fromkeys(str(item.part) for item in items):
        kept = {row: one for row, one in enumerate(decoded) if one and items[row].part == name}
        if not kept:
            raise DataError(f"none of the {name} pictures in {tree.root} can be read")
        boxed = [BoxedImage(one.pixels, boxes[row], one.header.size[::-1]) for row, one in kept.items()]
        part = parts[name] = BoxedImages.of(boxed, classes, [files[row] for row in kept])
        part.preparation, part.hashes = record, np.array([one.hash for one in kept.values()], np.uint32)
        part.is_predicted = np.array([items[row].is_predicted for row in kept])
        part.reading = LabelReading(orientation=options.orientation)
    return parts


def least_zoom(boxes: list[np.ndarray], options: ReadOptions) -> float:
    """At which pictures are stored. It exceeds any that a run chooses, so a run that resumes gets the same pixels."""
    rows, own = np.concatenate(boxes), options.preparation
    sides, zooms = np.sqrt(np.prod(rows[:, 2:4] - rows[:, :2], axis=1)), [1e-3]
    if len(rows):
        medians = [np.median(sides[rows[:, 4] == kind]) for kind in np.unique(rows[:, 4])]
        zooms.append(min(1, KEPT_BOX / min(np.quantile(sides, 0.05), *medians)))
    if own and own.resize == TILE:
        zooms.append(own.zoom)
    return 2.0 ** math.ceil(math.log2(max(zooms)))


def boxes_of(
    item: Annotated,
    header: decoding.Header,
    numbers: dict[str, int],
    is_relative: bool,
    options: ReadOptions,
    troubles: dict[str, list[str]],
) -> np.ndarray:
    """On the upright picture. What was wrong with them is added to `troubles`."""
    rows = np.array([[*mark.box, numbers[mark.name], mark.kind] for mark in item.marks], float).reshape(-1, 6)
    is_stored, upright = annotations.is_stored(item.size, header, options.orientation), header.size[::-1]
    size = header.size if is_stored and header.orientation in decoding.SIDEWAYS else upright

    def trouble(is_so: Any, text: str) -> None:
        if np.any(is_so):
            troubles[text].append(item.source)

    trouble(is_stored is None and len(rows), "turned")
    corners = rows[:, :4].reshape(-1, 2, 2) * (size if is_relative else 1)
    if item.size and item.size != size and not is_relative:
        is_scaled = math.isclose(item.size[0] / item.size[1], size[0] / size[1], rel_tol=0.02)
        trouble(
            True,
            f"of another size than the labels state, so the boxes are {'scaled' if is_scaled else 'taken as they are'}",
        )
        corners = corners * np.divide(size, item.size) if is_scaled else corners
    trouble(corners[:, 0] > corners[:, 1], "with a reversed box, which is put right")
    trouble((corners < -SLACK) | (corners > np.add(size, SLACK)), "with a box past the edge, which is cut off there")
    corners = np.sort(corners, axis=1).clip(0, size)
    if is_stored:
        corners = corners[..., ::-1] if header.orientation in decoding.SIDEWAYS else corners
        is_mirrored = header.orientation in (2, 3, 6, 7), header.orientation in (3, 4, 7, 8)
        corners = np.sort(np.where(is_mirrored, upright - corners, corners), axis=1)
    rows[:, :4] = corners.reshape(-1, 4).round(2)
    is_empty = (rows[:, 2:4] - rows[:, :2] < 0.5).any(axis=1)
    trouble(is_empty, "with a box that is empty or outside the picture, which is left out")
    return rows[~is_empty]
