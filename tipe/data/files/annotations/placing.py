"""Places annotations of any format: on which image, in which split, and which way up.

An image with an EXIF orientation has two versions: its *stored* pixels, and the *upright* image that a viewer shows.
Annotation tools differ in which of the two their coordinates refer to.
"""

import os
from collections import defaultdict

from tipe.data.files.annotations.common import Annotated, Annotations
from tipe.data.images.decoding import SIDEWAYS, Header
from tipe.data.labels.values import warn_of_spellings
from tipe.data.raw import natural_sort_key
from tipe.data.sources.split_lists import resolved, splits_for
from tipe.data.sources.tree import Tree, note_left_out
from tipe.errors import DataError
from tipe.support.terminal import note
from tipe.support.text import counted, listed

# How the name of an image ends that `tipe predict` has drawn on.
DRAWN = "_boxes.jpg"
DRAWN_POINTS = "_points.jpg"
WITHOUT_LABELS = "without labels (an empty label file would make it background)"


def placed(annotations: Annotations, tree: Tree, list_folder: str) -> list[Annotated]:
    """Return the annotations of each image that exists, sorted by path, and each with its split in `part`.

    The splits are those that the annotations state. Otherwise they come from lists such as train.txt, or from the
    images' folders. A note names whatever is left out.

    Args:
        annotations: What was read from the label files. Its `items` are those of one image each.
        tree: All the files under the data set's folder. Its `files` are the images.
        list_folder: The folder of Pascal VOC's ImageSets that has this task's lists, in lower case.
    """
    refuse_empty_exports(annotations, tree)
    for text in annotations.notes:
        note(text)
    warn_of_spellings(annotations.class_names)  # of class names that may be two spellings of one
    note_left_out("label", "without an image", [item.source for item in annotations.items if not item.image_file])
    item_by_image = items_by_image(annotations.items)
    if not item_by_image:
        raise DataError(
            f"no image in {tree.root} is named as in {annotations.items[0].source}. "
            "Give a folder that holds both the labels and their images"
        )

    # The images that `tipe predict` has drawn on are not worth a note.
    folders = set(map(os.path.dirname, item_by_image))
    unlabelled = [
        file
        for file in tree.files
        if file not in item_by_image and os.path.dirname(file) in folders and not file.endswith((DRAWN, DRAWN_POINTS))
    ]
    why = f"not in {listed(annotations.manifests, 2)}" if annotations.manifests else WITHOUT_LABELS
    note_left_out("image", why, unlabelled)

    images = sorted(item_by_image, key=natural_sort_key)
    splits = splits_of(images, annotations, tree, list_folder)
    return [item_by_image[image]._replace(part=splits[image]) for image in images if splits[image]]


def splits_of(images: list[str], annotations: Annotations, tree: Tree, list_folder: str) -> dict[str, str | None]:
    """Return each annotated image's split, or None if it is to be left out. The arguments are those of `placed`."""
    images_by_split = defaultdict(list)
    for item in annotations.items:
        if item.image_file and item.part:
            images_by_split[item.part].append(item.image_file)
    stated = resolved(images_by_split)
    others = [image for image in images if image not in stated]
    if "train" not in images_by_split or tree.is_chosen:
        return stated | dict(zip(others, splits_for(tree, others, list_folder), strict=True))
    unplaced = [image for image in others if not tree.split_of(image)]
    note_left_out(
        "image", "labelled for none of train, val and test (name the files with --labels to use all)", unplaced
    )
    return stated | {image: tree.split_of(image) for image in others}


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
    for item in items:
        if not item.image_file:
            continue
        first = item_by_image.setdefault(item.image_file, item)
        if (first.marks, first.tags) != (item.marks, item.tags):
            raise DataError(
                f"{first.source} and {item.source} say different things of {item.image_file}; "
                "name the right files with --labels"
            )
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
        what: What the labels are: "boxes", "masks" or "points".
    """
    if not files:
        return []
    return [
        f"{counted(len(files), 'image')} with an EXIF turn, such as {files[:1]}: their {what} are taken to lie on the "
        "upright image. If preview.png shows them misplaced, give --orientation stored"
    ]
