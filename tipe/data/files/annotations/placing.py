"""Places annotations of any format: on which image, in which split, and which way up.

An image with an EXIF orientation has two versions: its *stored* pixels, and the *upright* image that a viewer shows.
Annotation tools differ in which of the two their coordinates refer to.
"""

import os

from tipe.data.files.annotations.common import Annotated, Annotations
from tipe.data.images.decoding import SIDEWAYS, Header
from tipe.data.labels.values import warn_of_spellings
from tipe.data.raw import natural_sort_key
from tipe.data.sources.tree import Tree, note_left_out
from tipe.errors import DataError
from tipe.support.text import counted

DRAWN = "_boxes.jpg"  # how the name of an image ends that `tipe predict` has drawn boxes on


def placed(annotations: Annotations, tree: Tree, list_folder: str) -> list[Annotated]:
    """Return the annotations of each image that exists, sorted by path, and each with its split in `part`.

    The splits are those that the annotations state, if they have a train split. Otherwise they come from lists such as
    ImageSets/<list_folder>/train.txt, or from the images' folders. A note names whatever is left out.

    Args:
        annotations: What was read from the label files. Its `items` are those of one image each.
        tree: All the files under the data set's folder. Its `files` are the images.
        list_folder: The folder of Pascal VOC's ImageSets that has this task's lists, in lower case.
    """
    refuse_empty_exports(annotations, tree)
    warn_of_spellings(annotations.class_names)  # of class names that may be two spellings of one
    note_left_out("label", "without an image", [item.source for item in annotations.items if not item.image_file])
    item_by_image = items_by_image(annotations.items)
    if not item_by_image:
        raise DataError(
            f"no image in {tree.root} is named as in {annotations.items[0].source}. "
            "Give a folder that holds both the labels and their images"
        )

    # The images that `tipe predict` has drawn boxes on, whose names end in DRAWN, are not worth a note.
    folders = set(map(os.path.dirname, item_by_image))
    unlabelled = [
        file
        for file in tree.files
        if file not in item_by_image and os.path.dirname(file) in folders and not file.endswith(DRAWN)
    ]
    note_left_out("image", "without labels (an empty label file would make it background)", unlabelled)

    images = sorted(item_by_image, key=natural_sort_key)
    items = [item_by_image[image] for image in images]
    if any(item.part == "train" for item in items):
        return [item._replace(part=item.part or "train") for item in items]
    splits = tree.splits_for(images, list_folder)
    return [item._replace(part=split) for item, split in zip(items, splits, strict=True) if split]


def refuse_empty_exports(annotations: Annotations, tree: Tree) -> None:
    """Raise a DataError if a YAML file, or a file with the same suffix as the annotations, has no bytes.

    A .txt file may be empty: in YOLO's format, that is an image without objects.
    """
    suffixes = {os.path.splitext(file)[1].lower() for file in annotations.files} - {".txt"}
    for file in tree.label_files(*suffixes, ".yaml"):
        if not os.path.getsize(file):
            raise DataError(f"{file} is empty, as after an export that failed; export it again, or remove it")


def items_by_image(items: list[Annotated]) -> dict[str, Annotated]:
    """Return annotations by the path of their image. If an image is annotated twice, the objects must be the same."""
    item_by_image: dict[str, Annotated] = {}
    # Items that state a split come first, because a file for all the images may lie beside the file of each split.
    for item in sorted(items, key=lambda item: item.part is None):
        if not item.image_file:
            continue
        first = item_by_image.setdefault(item.image_file, item)
        if first.marks != item.marks:
            raise DataError(f"{first.source} and {item.source} say different things of {item.image_file}")
    return item_by_image


def is_stored(size: tuple[float, ...] | None, header: Header, orientation: str | None) -> bool | None:
    """Return whether labels refer to an image's stored pixels, and so must be turned as EXIF turns the image.

    An image with an EXIF orientation has two versions: its stored pixels, and the upright image that a viewer shows.

    Args:
        size: The width and height that the labels were made for, if that is known.
        header: The image's header. Its `size` is the upright height and width.
        orientation: The user's setting, "stored" or "upright", which decides where the sizes do not.

    Returns:
        False for an image that EXIF does not turn, and None if neither the sizes nor the user decide.
    """
    if header.orientation == 1:
        return False
    # The sizes decide only after a quarter turn of an image that is not square, which swaps its two sides.
    if header.orientation in SIDEWAYS and size and size[0] != size[1] and sorted(size) == sorted(header.size):
        return size == header.size  # after a quarter turn, the stored width is the upright height
    if orientation is None:
        return None
    return orientation == "stored"


def doubt_of_turns(files: list[str], what: str) -> list[str]:
    """Return a list with one note, that labels were assumed to fit the upright images, or an empty list for no files.

    Args:
        files: The images with an EXIF orientation for which nothing said which way up the labels are.
        what: What the labels are: "boxes" or "masks".
    """
    if not files:
        return []
    return [
        f"{counted(len(files), 'image')} with an EXIF turn, such as {files[:1]}: their {what} are taken to lie on the "
        "upright image. If preview.png shows them misplaced, give --orientation stored"
    ]
