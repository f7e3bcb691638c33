"""What boxes and keypoints share: placing coordinates on the upright images, and decoding those into splits.

An image is upright once it has been turned as its EXIF orientation says. Some tools label it so, and others label
the pixels as they are stored. Every size here is a width and a height, except `Header.size`.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tipe.data.dataset import Origin
from tipe.data.files import annotations
from tipe.data.files.annotations import Annotated
from tipe.data.images import decoding
from tipe.data.images.parallel import Failure
from tipe.data.images.sets import ImageSpec
from tipe.data.images.whole import WholeImage, decode_whole, headers_of
from tipe.data.options import ReadOptions
from tipe.data.sources.tree import NAMES_IN_NOTE, Tree
from tipe.errors import DataError
from tipe.graph.card import LabelReading
from tipe.support.terminal import note
from tipe.support.text import counted, listed

ASPECT_TOLERANCE = 0.02  # relative, within which an image is taken for a resized copy of the one that was labelled


@dataclass
class Placer:
    """Places a set's coordinates on its images, and collects what was wrong, so that each problem gets one note.

    Attributes:
        what: What the labels are, for the notes: "boxes" or "points".
        is_relative: Whether the coordinates are fractions of the image's sides, and not pixels.
        orientation: The user's setting for whether they are for the "stored" or the "upright" image.
        unsure_orientation: The annotations that may be for either.
        repairs: The annotations that were repaired, under a phrase that describes the repair.
    """

    what: str
    is_relative: bool
    orientation: str | None
    unsure_orientation: list[str] = field(default_factory=list)
    repairs: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def headers(self, items: list[Annotated]) -> Iterator[tuple[Annotated, decoding.Header | None]]:
        """Yield each item with its image's header. That is None for a bad file, which decoding will report."""
        for item, header in zip(items, headers_of([str(item.image_file) for item in items]), strict=True):
            if len(decoding.pages_of(str(item.image_file))) > 1:
                self.add(item, "in a TIFF stack, of which only the first is read")
            yield item, None if isinstance(header, Failure) else header

    def upright(self, points: np.ndarray, item: Annotated, header: decoding.Header) -> np.ndarray:
        """Return an item's points, whose last axis is x and y, in the pixels of its upright image."""
        # This is None if nothing says which way up the image was labelled. It is then taken to have been upright.
        is_on_stored_pixels = annotations.is_stored(item.size, header, self.orientation)
        if is_on_stored_pixels is None and item.marks:
            self.unsure_orientation.append(item.source)
        height, width = header.size
        is_sideways = is_on_stored_pixels and header.orientation in decoding.SIDEWAYS
        labelled_size = (height, width) if is_sideways else (width, height)
        points = points * labelled_size if self.is_relative else self.scaled(points, labelled_size, item)
        if not is_on_stored_pixels:
            return points
        if is_sideways:
            points = points[..., ::-1]
        is_flipped = (header.orientation in decoding.FLIPS_LEFT_RIGHT, header.orientation in decoding.FLIPS_TOP_BOTTOM)
        return np.where(is_flipped, np.subtract((width, height), points), points)

    def scaled(self, points: np.ndarray, size: tuple[int, int], item: Annotated) -> np.ndarray:
        """Return points scaled to the image's real `size`, if the item states another with the same shape."""
        if not item.size or item.size == size:
            return points
        if math.isclose(item.size[0] / item.size[1], size[0] / size[1], rel_tol=ASPECT_TOLERANCE):
            self.add(item, f"of another size than the labels state, so the {self.what} are scaled")
            return points * np.divide(size, item.size)
        self.add(item, f"of another size than the labels state, so the {self.what} are taken as they are")
        return points

    def add(self, item: Annotated, phrase: str) -> None:
        """Record a repair to one image's labels. The `phrase` follows words such as "3 images" in the note."""
        self.repairs[phrase].append(item.source)

    def report(self) -> None:
        """Give the user a note for each problem."""
        for text in annotations.doubt_of_turns(self.unsure_orientation, self.what):
            note(text)
        for phrase, sources in self.repairs.items():
            note(f"{counted(len(sources), 'image')} {phrase}: {listed(sources, NAMES_IN_NOTE)}")


class DecodedSplit(NamedTuple):
    """The readable `images` of one split, by their row among all the annotations, with their `files` and `origin`."""

    images: dict[int, WholeImage]
    files: list[str]
    origin: Origin


def decoded_splits(
    items: list[Annotated], tree: Tree, options: ReadOptions, least_zoom: float
) -> dict[str, DecodedSplit]:
    """Decode the items' images, of which large ones may be shrunk down to `least_zoom`, and return them by split."""
    spec = ImageSpec.of(options, [item.part for item in items])
    files = [str(item.image_file) for item in items]
    preparation, images = decode_whole(tree.root, files, spec, least_zoom)
    splits = {}
    for name in dict.fromkeys(str(item.part) for item in items):
        image_in_row = {row: image for row, image in enumerate(images) if image and items[row].part == name}
        if not image_in_row:
            raise DataError(f"none of the {name} images in {tree.root} can be read")
        origin = Origin(
            preparation=preparation,
            reading=LabelReading(orientation=options.orientation),  # the settings that the labels were read with
            hashes=np.array([image.hash for image in image_in_row.values()], np.uint32),
            # Labels that `tipe predict` wrote and nobody corrected are kept out of held-out splits.
            is_predicted=np.array([items[row].is_predicted for row in image_in_row]),
        )
        splits[name] = DecodedSplit(image_in_row, [files[row] for row in image_in_row], origin)
    return splits
