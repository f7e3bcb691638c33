"""The input and the result of the functions that recognise a folder's layout.

A *layout* is a way to arrange images and labels in a folder, such as class folders or a COCO export. Its recogniser
takes a `Tree` of the folder's files, and returns a `LayoutMatch` for each way in which the folder has that layout.
"""

import os
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar, cast

from tipe.data.dataset import Dataset
from tipe.data.options import ReadOptions
from tipe.data.sources.contents import Arrays, ImageListings
from tipe.data.sources.finder import Finder
from tipe.data.sources.listing import images_under, is_image
from tipe.data.sources.selection import BY_FOLDERS, selected
from tipe.errors import DataError
from tipe.support.files import reading
from tipe.support.terminal import note
from tipe.support.text import counted, listed

NAMES_IN_NOTE = 5  # the most files that a note names
FILE_GROUPS_IN_MESSAGE = 6

Result = TypeVar("Result")


class LayoutMatch(NamedTuple):
    """A layout that fits a folder, with the means to read the folder that way.

    Attributes:
        name: The layout's name, for messages.
        evidence: What in the folder points to it, for messages.
        task: The task that its labels are for. None if they may be classes, tags or numbers.
        used: The files that it accounts for.
        read: A function that reads the folder in this layout.
        option: What the user types to choose it.
        image_count: The number of images that it gives labels to.
        object_count: The number of objects that are marked, if the labels are an annotation tool's export.
        has_manifest: Whether a file of the set's own says which images belong to it.
        is_certain: False if the folder only looks like it, so that it is never taken without asking.
        yields_to_table: Whether a table of labels, if the folder has one too, is preferred.
    """

    name: str
    evidence: str
    task: str | None
    used: Collection[str]
    read: Callable[[], ImageListings | Arrays | Mapping[str, Dataset]]
    option: str = ""
    image_count: int = 0
    object_count: int | None = None
    has_manifest: bool = False
    is_certain: bool = True
    yields_to_table: bool = False


Layout = Callable[["Tree", ReadOptions], list[LayoutMatch]]  # a recogniser


class Tree(Finder):
    """All the files under a folder, listed once for every layout's recogniser to search.

    Attributes:
        root: The folder.
        files: The image files that the labels may be for: all, but for what `--images` and `--labels` rule out.
        all_images: All the image files.
        others: All the other files.
        chosen_labels: The label files that the user named, if any. No other file is then searched for labels.
        is_chosen: Whether the user named the images or the labels.
    """

    def __init__(
        self, root: Path, images: Collection[str] | None = None, labels: Collection[str] | None = None
    ) -> None:
        """List every file under `root`. `images` and `labels` are the patterns that the user gave, if any."""
        all_files = images_under(root, also=("",))  # the suffix "" matches every file
        everything = Finder(root, all_files)
        self.all_images = list(filter(is_image, all_files))
        self.others = [file for file in all_files if not is_image(file)]
        self.is_chosen = bool(images or labels)
        self.chosen_labels: list[str] | None = None
        if labels and tuple(labels) == BY_FOLDERS:
            self.chosen_labels = []
        elif labels:
            self.chosen_labels = selected(everything, all_files, list(labels), "--labels")
        files = selected(everything, self.all_images, list(images), "--images") if images else self.all_images
        if self.chosen_labels:
            self.chosen_labels, files = told_apart(self.chosen_labels, files)
        self._results: dict[Callable[[Tree], object], object] = {}  # the cache of `once`
        super().__init__(root, files)

    def once(self, function: Callable[["Tree"], Result]) -> Result:
        """Return `function(self)`, computed only on the first call, since several recognisers may need one search."""
        if function not in self._results:
            self._results[function] = function(self)
        return cast(Result, self._results[function])

    def label_files(self, *suffixes: str) -> list[str]:
        """Return the files with one of those suffixes, among the label files that the user named, if any."""
        files = self.others if self.chosen_labels is None else self.chosen_labels
        return [file for file in files if file.lower().endswith(suffixes)]

    def named(self, *names: str) -> list[str]:
        """Return the files that have one of those lower-case names, the nearest to the root first."""
        files = [file for file in self.others if os.path.basename(file).lower() in names]
        return sorted(files, key=lambda file: len(self.steps(file)))

    def description(self) -> str:
        """Return a summary of the most numerous files, such as "120 of train/images/*.jpg, 1 of ./*.txt"."""
        counts: Counter[str] = Counter()
        for file in [*self.all_images, *self.others]:
            counts[f"{'/'.join(self.steps(file)[:2]) or '.'}/*{os.path.splitext(file)[1].lower()}"] += 1
        groups = [f"{count:,} of {pattern}" for pattern, count in counts.most_common()]
        return listed(groups, FILE_GROUPS_IN_MESSAGE) or "no files"


def told_apart(labels: list[str], images: list[str]) -> tuple[list[str], list[str]]:
    """Return the label files and the images, where an image file may have been selected as both.

    It is a mask, unless that would leave no images, as when one folder holds both the images and their XML files.
    """
    label_set = set(labels)
    rest = [image for image in images if image not in label_set]
    if rest:
        return labels, rest
    image_set = set(images)
    return [label for label in labels if label not in image_set], images


def text_of(file: str) -> str:
    """Return the text of a UTF-8 file, without any byte order mark. Another encoding is a DataError."""
    with reading(file) as stream:
        try:
            return stream.read().decode("utf-8-sig")
        except UnicodeDecodeError:
            raise DataError(f"{file} is not UTF-8 text; save it as UTF-8") from None


def note_left_out(noun: str, why: str, files: list[str]) -> None:
    """Print a note such as "2 images without a mask, left out: a.jpg, b.jpg", unless there are no `files`."""
    if files:
        note(f"{counted(len(files), noun)} {why}, left out: {listed(sorted(files), NAMES_IN_NOTE)}")
