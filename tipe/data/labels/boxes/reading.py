"""Reads annotated images, and places their boxes on the upright images, with common mistakes repaired.

An image is upright once it has been turned as its EXIF orientation says. Some tools label it so, and others label
the pixels as they are stored. Every size here is a width and a height, except `Header.size`.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from tipe.data.dataset import Origin
from tipe.data.files import annotations
from tipe.data.files.annotations import Annotated, Annotations, Mark
from tipe.data.files.annotations.common import IGNORED_CLASS
from tipe.data.files.annotations.shapes import bounding_box
from tipe.data.images import decoding
from tipe.data.images.parallel import Failure
from tipe.data.images.sets import ImageSpec
from tipe.data.images.whole import decode_whole, headers_of
from tipe.data.labels.boxes.dataset import BOX_COLUMNS, CLASS_COLUMN, BoxedImage, BoxedImages
from tipe.data.options import ReadOptions
from tipe.data.sources.tree import NAMES_IN_NOTE, Tree
from tipe.errors import DataError
from tipe.graph.card import LabelReading
from tipe.graph.preparation import TILE
from tipe.support.terminal import note
from tipe.support.text import counted, listed

STORED_BOX_SIDE = 64  # pixels: images are stored no larger than is needed to give the set's small boxes this side
SMALL_BOX_QUANTILE = 0.05  # of the sides of a set's boxes, at which a box counts as small
MIN_ZOOM = 1e-3
EDGE_TOLERANCE = 2  # pixels by which tools round a box past the image's edge
MIN_BOX_SIDE = 0.5  # pixels, under which a box is empty
ASPECT_TOLERANCE = 0.02  # relative, within which an image is taken for a resized copy of the one that was labelled


@dataclass
class BoxProblems:
    """What was wrong with a set's boxes, collected so that the user gets one note for each problem.

    Attributes:
        unsure_orientation: The annotations that may be for either the stored or the upright image.
        repairs: The annotations that were repaired, under a phrase that describes the repair.
    """

    unsure_orientation: list[str] = field(default_factory=list)
    repairs: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def add(self, item: Annotated, phrase: str) -> None:
        """Record a repair to one image's boxes. The `phrase` follows words such as "3 images" in the note."""
        self.repairs[phrase].append(item.source)

    def report(self) -> None:
        """Give the user a note for each problem."""
        # This gives one note if any images have an EXIF orientation, and nothing says which way up they were labelled.
        for text in annotations.doubt_of_turns(self.unsure_orientation, "boxes"):
            note(text)
        for phrase, sources in self.repairs.items():
            note(f"{counted(len(sources), 'image')} {phrase}: {listed(sources, NAMES_IN_NOTE)}")


def from_annotations(export: Annotations, tree: Tree, options: ReadOptions) -> dict[str, BoxedImages]:
    """Decode the images that an annotation tool's `export` describes, and return a data set for each split.

    `tree` lists the folder's files. Boxes are repaired where they can be, with a note, and are placed on the images as
    their EXIF orientation turns them. Large images are scaled down, but not so far that their small boxes lose their
    detail.
    """
    # Each item gets its split in `part`. Pascal VOC lists the splits for detection in ImageSets/Main.
    items = annotations.placed(export, tree, "main")
    classes = export.class_names
    spec = ImageSpec.of(options, [item.part for item in items])
    files = [str(item.image_file) for item in items]

    class_numbers = {name: number for number, name in enumerate(classes)}
    problems = BoxProblems()
    boxes = []
    for item, header in zip(items, headers_of(files), strict=True):
        if isinstance(header, Failure):  # a bad file is reported when it is decoded
            boxes.append(np.zeros((0, BOX_COLUMNS)))
        else:
            boxes.append(upright_boxes(item, header, class_numbers, export.is_relative, options, problems))
        if len(decoding.pages_of(str(item.image_file))) > 1:
            problems.add(item, "in a TIFF stack, of which only the first is read")
    problems.report()

    preparation, images = decode_whole(tree.root, files, spec, least_zoom(boxes, options))
    splits = {}
    for name in dict.fromkeys(str(item.part) for item in items):
        image_in_row = {row: image for row, image in enumerate(images) if image and items[row].part == name}
        if not image_in_row:
            raise DataError(f"none of the {name} images in {tree.root} can be read")
        boxed_images = [BoxedImage(image.pixels, boxes[row], image.size) for row, image in image_in_row.items()]
        origin = Origin(
            preparation=preparation,
            reading=LabelReading(orientation=options.orientation),  # the settings that the labels were read with
            hashes=np.array([image.hash for image in image_in_row.values()], np.uint32),
            # Boxes that `tipe predict` wrote and nobody corrected are kept out of held-out splits.
            is_predicted=np.array([items[row].is_predicted for row in image_in_row]),
        )
        splits[name] = BoxedImages.of(boxed_images, classes, [files[row] for row in image_in_row], origin)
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
    item: Annotated,
    header: decoding.Header,
    class_numbers: dict[str, int],
    is_relative: bool,
    options: ReadOptions,
    problems: BoxProblems,
) -> np.ndarray:
    """Return one image's boxes as rows of left, top, right, bottom, class and kind, in its upright pixels.

    Upright means turned as its EXIF orientation says. The kind says whether an object is ordinary, difficult (in Pascal
    VOC) or a crowd (in COCO).

    Args:
        item: The image's annotations.
        header: The image's size and EXIF orientation.
        class_numbers: The number of each class, by its name.
        is_relative: Whether the annotations are in fractions of the image's sides, and not in pixels.
        options: Its `orientation` may say whether the annotations are for the stored or the upright image.
        problems: Collects what was wrong with the boxes.
    """
    rows = [[*mark.box, class_numbers[mark.name], mark.kind] for mark in whole_objects(item.marks)]
    boxes = np.array(rows, float).reshape(-1, BOX_COLUMNS)
    # This is None if nothing says which way up the image was labelled. It is then taken to have been upright.
    is_on_stored_pixels = annotations.is_stored(item.size, header, options.orientation)
    if is_on_stored_pixels is None and len(boxes):
        problems.unsure_orientation.append(item.source)
    height, width = header.size
    is_sideways = is_on_stored_pixels and header.orientation in decoding.SIDEWAYS
    labelled_size = (height, width) if is_sideways else (width, height)

    corners = boxes[:, :4].reshape(-1, 2, 2)  # box, corner, and x or y
    corners = corners * labelled_size if is_relative else scaled_to_image(corners, labelled_size, item, problems)
    corners = sorted_and_clipped(corners, labelled_size, item, problems)
    if is_on_stored_pixels:
        corners = turned_corners(corners, header)
    boxes[:, :4] = corners.reshape(-1, 4).round(2)

    is_empty = (boxes[:, 2:4] - boxes[:, :2] < MIN_BOX_SIDE).any(axis=1)
    if is_empty.any():
        problems.add(item, "with a box that is empty or outside the image, which is left out")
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


def scaled_to_image(corners: np.ndarray, size: tuple[int, int], item: Annotated, problems: BoxProblems) -> np.ndarray:
    """Return box corners scaled to the image's real `size`, if its annotations state another with the same shape.

    Sizes are a width and a height, and `item.size` is the stated one. A mismatch is recorded in `problems`.
    """
    if not item.size or item.size == size:
        return corners
    if math.isclose(item.size[0] / item.size[1], size[0] / size[1], rel_tol=ASPECT_TOLERANCE):
        problems.add(item, "of another size than the labels state, so the boxes are scaled")
        return corners * np.divide(size, item.size)
    problems.add(item, "of another size than the labels state, so the boxes are taken as they are")
    return corners


def sorted_and_clipped(
    corners: np.ndarray, size: tuple[int, int], item: Annotated, problems: BoxProblems
) -> np.ndarray:
    """Return (N, 2, 2) box corners with each box's top left first, and clipped to an image of that `size`.

    The axes are box, corner, and x or y. Any repair is recorded in `problems`, under the image's annotations, `item`.
    """
    if (corners[:, 0] > corners[:, 1]).any():
        problems.add(item, "with a reversed box, which is put right")
    if (corners < -EDGE_TOLERANCE).any() or (corners > np.add(size, EDGE_TOLERANCE)).any():
        problems.add(item, "with a box past the edge, which is cut off there")
    return np.sort(corners, axis=1).clip(0, size)


def turned_corners(corners: np.ndarray, header: decoding.Header) -> np.ndarray:
    """Convert (N, 2, 2) box corners from an image's stored pixels to its upright ones, by its EXIF orientation.

    The axes are box, corner, and x or y. `header.size` is the upright height and width.
    """
    if header.orientation in decoding.SIDEWAYS:
        corners = corners[..., ::-1]
    height, width = header.size
    is_flipped = (header.orientation in decoding.FLIPS_LEFT_RIGHT, header.orientation in decoding.FLIPS_TOP_BOTTOM)
    flipped = np.subtract((width, height), corners)
    return np.sort(np.where(is_flipped, flipped, corners), axis=1)
