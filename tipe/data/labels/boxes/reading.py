"""Reads annotated images, and places their boxes on the upright images, with common mistakes repaired."""

import math
from collections import defaultdict

import numpy as np

from tipe.data.files import annotations
from tipe.data.files.annotations import Annotated, Annotations, Mark
from tipe.data.files.annotations.common import IGNORED_CLASS
from tipe.data.files.annotations.shapes import bounding_box
from tipe.data.images import decoding
from tipe.data.labels.annotated import Placer, decoded_splits
from tipe.data.labels.boxes.dataset import BOX_COLUMNS, CLASS_COLUMN, BoxedImage, BoxedImages
from tipe.data.options import ReadOptions
from tipe.data.sources.tree import Tree
from tipe.graph.preparation import TILE

STORED_BOX_SIDE = 64  # pixels: images are stored no larger than is needed to give the set's small boxes this side
SMALL_BOX_QUANTILE = 0.05  # of the sides of a set's boxes, at which a box counts as small
MIN_ZOOM = 1e-3
EDGE_TOLERANCE = 2  # pixels by which tools round a box past the image's edge
MIN_BOX_SIDE = 0.5  # pixels, under which a box is empty


def from_annotations(export: Annotations, tree: Tree, options: ReadOptions) -> dict[str, BoxedImages]:
    """Decode the images that an annotation tool's `export` describes, and return a data set for each split.

    `tree` lists the folder's files. Boxes are repaired where they can be, with a note, and are placed on the images as
    their EXIF orientation turns them. Large images are scaled down, but not so far that their small boxes lose their
    detail.
    """
    # Each item gets its split in `part`. Pascal VOC lists the splits for detection in ImageSets/Main.
    items = annotations.placed(export, tree, "main")
    classes = export.class_names
    class_numbers = {name: number for number, name in enumerate(classes)}
    placer = Placer("boxes", export.is_relative, options.orientation)
    boxes = [
        upright_boxes(item, header, class_numbers, placer) if header else np.zeros((0, BOX_COLUMNS))
        for item, header in placer.headers(items)
    ]
    placer.report()

    splits = {}
    for name, split in decoded_splits(items, tree, options, least_zoom(boxes, options)).items():
        boxed_images = [BoxedImage(image.pixels, boxes[row], image.size) for row, image in split.images.items()]
        splits[name] = BoxedImages.of(boxed_images, classes, split.files, split.origin)
    return splits


def least_zoom(boxes_by_image: list[np.ndarray], options: ReadOptions) -> float:
    """Return the smallest factor, a power of 2, by which images may be scaled for storage and keep small boxes sharp.

    As a heuristic, a small box must keep a side of STORED_BOX_SIDE pixels. Its side is a low quantile of all the boxes'
    sides, or the median side in some class if that is less. Each image's boxes are rows that start with left, top,
    right, bottom and class.

    A model that works on tiles first scales each image by its `zoom`. The result is at least the zoom of any such model
    in `options`. It also exceeds any zoom that a new run chooses, so a run that resumes with its model gets the same
    pixels.
    """
    boxes = np.concatenate(boxes_by_image)
    zoom = MIN_ZOOM
    if len(boxes):
        sides = np.sqrt(np.prod(boxes[:, 2:4] - boxes[:, :2], axis=1))
        classes = boxes[:, CLASS_COLUMN]
        class_medians = [np.median(sides[classes == number]) for number in np.unique(classes)]
        small_side = min(np.quantile(sides, SMALL_BOX_QUANTILE), *class_medians)
        zoom = max(zoom, min(1, STORED_BOX_SIDE / small_side))
    if options.preparation and options.preparation.resize == TILE:
        zoom = max(zoom, options.preparation.zoom)
    return 2.0 ** math.ceil(math.log2(zoom))


def upright_boxes(
    item: Annotated, header: decoding.Header, class_numbers: dict[str, int], placer: Placer
) -> np.ndarray:
    """Return one image's boxes as rows of left, top, right, bottom, class and kind, in its upright pixels.

    Upright means turned as its EXIF orientation says. The kind says whether an object is ordinary, difficult (in Pascal
    VOC) or a crowd (in COCO). Any repair is recorded in the `placer`.
    """
    rows = [[*mark.box, class_numbers[mark.name], mark.kind] for mark in whole_objects(item.marks)]
    boxes = np.array(rows, float).reshape(-1, BOX_COLUMNS)
    if (boxes[:, :2] > boxes[:, 2:4]).any():
        placer.add(item, "with a reversed box, which is put right")

    corners = placer.upright(boxes[:, :4].reshape(-1, 2, 2), item, header)  # box, corner, and x or y
    size = header.size[::-1]
    if (corners < -EDGE_TOLERANCE).any() or (corners > np.add(size, EDGE_TOLERANCE)).any():
        placer.add(item, "with a box past the edge, which is cut off there")
    boxes[:, :4] = np.sort(corners, axis=1).clip(0, size).reshape(-1, 4).round(2)

    is_empty = (boxes[:, 2:4] - boxes[:, :2] < MIN_BOX_SIDE).any(axis=1)
    if is_empty.any():
        placer.add(item, "with a box that is empty or outside the image, which is left out")
    return boxes[~is_empty]


def whole_objects(marks: list[Mark]) -> list[Mark]:
    """Return the objects to detect, where the pieces of one group and class have one box around them all."""
    pieces: dict[object, list[Mark]] = defaultdict(list)
    for number, mark in enumerate(marks):
        if mark.name != IGNORED_CLASS:
            pieces[number if mark.group is None else (mark.name, mark.group)].append(mark)
    return [
        first._replace(box=bounding_box(sum((other.box for other in others), first.box))) if others else first
        for first, *others in pieces.values()
    ]
