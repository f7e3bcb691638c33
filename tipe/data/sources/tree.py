"""The input and the result of the functions that recognise a folder's layout.

A *layout* is a way to arrange images and labels in a folder, such as class folders or a COCO export. Its recogniser
takes a `Tree` of the folder's files, and returns a `LayoutMatch` if the folder has that layout.
"""

import functools
import os
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar, cast

from tipe.data.dataset import Dataset
from tipe.data.options import ReadOptions
from tipe.data.raw import nfc_normalized, split_named
from tipe.data.sources.contents import Arrays, ImageListings
from tipe.data.sources.finder import Finder, path_components
from tipe.data.sources.listing import images_under, is_image
from tipe.errors import DataError
from tipe.support.files import reading
from tipe.support.terminal import note
from tipe.support.text import counted, listed

# Patterns for the names of the folders that hold images and their masks, the likeliest first.
IMAGE_FOLDER_NAMES = ("images", "image", "imgs?", "pictures?", "photos?", "jpegimages", "imagestr")
MASK_FOLDER_NAMES = ("masks?", "labels?", "annotations?", "gt", "ground_?truth", "segmentationclass(png)?", "labelstr")
IMAGE_FOLDER = re.compile("|".join([*IMAGE_FOLDER_NAMES, "imagests"]))
MASK_FOLDER = re.compile("|".join([*MASK_FOLDER_NAMES, "anns?", r"segmentation\w*", "labelsts"]))
# The text files that list the images of a split, as Pascal VOC has them.
SPLIT_BY_LIST_NAME = {
    "train.txt": "train",
    "trainval.txt": "train",
    "val.txt": "validation",
    "valid.txt": "validation",
    "test.txt": "test",
}
NAMES_IN_NOTE = 5  # the most files that a note names

Result = TypeVar("Result")


class LayoutMatch(NamedTuple):
    """A layout that fits a folder, with the means to read the folder that way.

    Attributes:
        name: The layout's name, for messages.
        evidence: What in the folder points to it, for messages.
        task: The task that its labels are for. None if they may be classes, tags or numbers.
        used: The files that it accounts for.
        read: A function that reads the folder in this layout.
        yields_to_table: Whether a table of labels, if the folder has one too, is preferred.
    """

    name: str
    evidence: str
    task: str | None
    used: Collection[str]
    read: Callable[[], ImageListings | Arrays | Mapping[str, Dataset]]
    yields_to_table: bool = False


Layout = Callable[["Tree", ReadOptions], LayoutMatch | None]  # a recogniser


class Tree(Finder):
    """All the files under a folder, listed once for every layout's recogniser to search.

    Attributes:
        root: The folder.
        files: The paths of the images.
        others: The paths of all the other files.
        only: The label file that the user named, if any. No other file is then searched for labels.
    """

    def __init__(self, root: Path, only: Path | None = None) -> None:
        """List every file under `root`: the images as `files`, and the rest as `others`.

        `only` is the label file that the user named, if any. No other file is then searched for labels.
        """
        all_files = images_under(root, also=("",))  # the suffix "" matches every file
        self.others = [file for file in all_files if not is_image(file)]
        self.only = only
        self._results: dict[Callable[[Tree], object], object] = {}  # the cache of `once`
        super().__init__(root, list(filter(is_image, all_files)))

    def once(self, function: Callable[["Tree"], Result]) -> Result:
        """Return `function(self)`, computed only on the first call with that function.

        The recognisers of several folder layouts share one tree of files, and may need the same costly search of it.
        """
        if function not in self._results:
            self._results[function] = function(self)
        return cast(Result, self._results[function])

    def label_files(self, *suffixes: str) -> list[str]:
        """Return the files with one of those suffixes. If the user named a label file, no other is returned."""
        files = [file for file in self.others if file.lower().endswith(suffixes)]
        return [file for file in files if os.path.samefile(file, self.only)] if self.only else files

    def named(self, *names: str) -> str | None:
        """Return the file nearest to the root that has one of those lower-case names, or None. Images do not count."""
        files = [file for file in self.others if os.path.basename(file).lower() in names]
        return min(files, key=lambda file: file.count(os.sep), default=None)

    def steps(self, file: str) -> list[str]:
        """Return the names of the folders between the root and a file: ["a", "b"] for root/a/b/1.jpg."""
        path = Path(file)
        return list(path.relative_to(self.root).parts[:-1]) if path.is_relative_to(self.root) else []

    def image_for(self, label_file: str, name: str | None = None) -> str | None:
        """Return the path of the image that a label file describes, or None if it is missing.

        Of several images with the right name, the one whose folders are most like the label file's is taken.

        Args:
            label_file: The path of the label file.
            name: The image's name or path, as the label file states it. By default, the label file's stem.

        Raises:
            DataError: If several images fit equally well.
        """
        label_stem = Path(label_file).stem
        *stated_folders, stated_name = re.split(r"[/\\]", name or "")
        wanted_name = nfc_normalized(stated_name if name else label_stem)
        # `path_components` normalises a name and strips its image suffix. The label file's stem has lost its suffix
        # already, so a dummy ".png" is added to be stripped. The label file a.jpg.txt thus looks for the stem "a.jpg".
        stem = path_components(wanted_name if name else f"{wanted_name}.png")[-1]
        candidates = self.images_ending_in([stem])
        if len(candidates) < 2:
            return candidates[0] if candidates else None

        hints = {*self.steps(label_file), *stated_folders}  # names of folders and splits that the image may lie in
        if split := split_in(label_stem):
            hints.add(split)

        def rank(file: str) -> tuple[bool, int, bool, bool]:
            """Return the signs that a file is the image meant, the most important first."""
            folders = self.steps(file)
            file_name = nfc_normalized(os.path.basename(file))
            is_mask = any(MASK_FOLDER.fullmatch(folder.lower()) for folder in set(folders) - hints)
            hints_met = len(hints.intersection(folders)) + sum(split_in(folder) in hints for folder in folders)
            return not is_mask, hints_met, wanted_name == file_name, wanted_name == file_name.rpartition(".")[0]

        best_rank = max(map(rank, candidates))
        best = [file for file in candidates if rank(file) == best_rank]
        if len(best) > 1:
            raise DataError(f"{label_file} may be about {best[0]} or {best[1]}; give the images different names")
        return best[0]

    def splits_for(self, images: list[str], list_folder: str) -> list[str | None]:
        """Return the name of each image's split.

        If a text file such as train.txt lists the training images, it and the lists for other splits decide, and an
        image in none of them gets None. Otherwise the image's folders decide, and it is "train" if none of those is
        named for a split.

        Args:
            images: The paths of the images.
            list_folder: The folder of Pascal VOC's ImageSets that has this task's lists, in lower case.
        """
        list_files = self._split_lists(list_folder)
        split_by_image: dict[str, str] = {}
        for split in ("test", "validation", "train"):  # an image in two lists goes to the later split
            if split in list_files:
                split_by_image |= dict.fromkeys(self._images_listed_in(list_files[split]), split)
        if "train" not in split_by_image.values():
            return [self._split_by_folders(image) for image in images]
        unlisted = [image for image in images if image not in split_by_image]
        note_left_out("image", f"in none of the lists beside {list_files['train']}", unlisted)
        return [split_by_image.get(image) for image in images]

    def _split_lists(self, list_folder: str) -> dict[str, str]:
        """Return, by split, the path of the text file that lists its images, such as train.txt.

        Such a file must lie in the root, in Pascal VOC's folder ImageSets, or in a folder named `list_folder`. `others`
        has the paths of all the files that are not images.
        """
        list_files = {}
        for file in sorted(self.others, key=len, reverse=True):  # the shortest path comes last, and wins
            split = SPLIT_BY_LIST_NAME.get(os.path.basename(file).lower())
            if not split:
                continue
            folders = self.steps(file)  # between the root and the file
            if not folders or folders[-1].lower() in (list_folder, "imagesets"):
                list_files[split] = file
        return list_files

    def _images_listed_in(self, list_file: str) -> list[str]:
        """Return the existing images that a text file names, each by a whole line or by a line's first word."""
        images = []
        for line in map(str.strip, text_of(list_file).splitlines()):
            if not line:
                continue
            image = self.image_for(list_file, line) or self.image_for(list_file, line.split()[0])
            if image:
                images.append(image)
        return images

    def _split_by_folders(self, image: str) -> str:
        """Return the split of an image's outermost folder that is named for one, or else "train"."""
        for folder in self.steps(image):
            if split := split_in(folder):
                return split
        return "train"


@functools.lru_cache(maxsize=1024)
def split_in(name: str) -> str | None:
    """Return the split that a file or folder is named for, or None. A year may follow, as in COCO's train2017."""
    without_year = re.sub(r"(?<=[a-z])\d{4}\b", "", name.lower())
    return split_named(without_year)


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
