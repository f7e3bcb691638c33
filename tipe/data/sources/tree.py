"""What the recognisers of a folder's layout work with, and what they give."""

import functools
import os
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

from tipe.data.options import ReadOptions
from tipe.data.raw import composed, split_named
from tipe.data.sources.finder import Finder, steps_of
from tipe.data.sources.listing import images_under, is_image
from tipe.errors import DataError
from tipe.support.files import reading
from tipe.support.terminal import note
from tipe.support.text import counted, listed

# Patterns for the folders that hold pictures and their masks, the likeliest first.
IMAGE_FOLDER_NAMES = ("images", "image", "imgs?", "pictures?", "photos?", "jpegimages", "imagestr")
MASK_FOLDER_NAMES = ("masks?", "labels?", "annotations?", "gt", "ground_?truth", "segmentationclass(png)?", "labelstr")
IMAGE_FOLDER = re.compile("|".join([*IMAGE_FOLDER_NAMES, "imagests"]))
MASK_FOLDER = re.compile("|".join([*MASK_FOLDER_NAMES, "anns?", r"segmentation\w*", "labelsts"]))
NAMED = 5  # of the files that a note is about


class LayoutMatch(NamedTuple):
    """A layout that fits a folder, with its evidence. Only one for classes, labels or numbers names no `task`."""

    name: str
    evidence: str
    task: str | None
    used: Collection[str]  # files
    read: Callable[[], Any]
    yields_to_table: bool = False  # whether a table of labels, if the folder has one, comes first


Layout = Callable[["Tree", ReadOptions], LayoutMatch | None]


class Tree(Finder):
    """Every file under `root`: the pictures as `files`, and the `others`. Named labels are the `only` ones."""

    def __init__(self, root: Path, only: Path | None = None) -> None:
        found = images_under(root, also=("",))
        self.others = [file for file in found if not is_image(file)]
        self.only, self._results = only, dict[Any, Any]()
        super().__init__(root, list(filter(is_image, found)))

    def once(self, function: Callable[["Tree"], Any]) -> Any:
        """For what several recognisers ask."""
        if function not in self._results:
            self._results[function] = function(self)
        return self._results[function]

    def ending(self, *suffixes: str) -> list[str]:
        """The files that may hold labels of that kind."""
        found = [file for file in self.others if file.lower().endswith(suffixes)]
        return [file for file in found if os.path.samefile(file, self.only)] if self.only else found

    def named(self, *names: str) -> str | None:
        """The file of one of those names that lies highest."""
        found = [file for file in self.others if os.path.basename(file).lower() in names]
        return min(found, key=lambda file: file.count(os.sep), default=None)

    def steps(self, file: str) -> list[str]:
        """The folders between the root and a file."""
        return list(Path(file).relative_to(self.root).parts[:-1]) if Path(file).is_relative_to(self.root) else []

    def image_for(self, label_file: str, name: str | None = None) -> str | None:
        """The picture of that `name`, or else of the label file's, whose folders are most like the label file's."""
        last = composed(re.split(r"[/\\]", name)[-1] if name else Path(label_file).stem)
        own = {*self.steps(label_file), *re.split(r"[/\\]", name or "")[:-1], split_in(Path(label_file).stem)}

        def fit(file: str) -> tuple[bool, int, bool, bool]:
            steps, base = self.steps(file), composed(os.path.basename(file))
            shared = len(own.intersection(steps)) + sum(split_in(step) in own - {None} for step in steps)
            is_mask = any(MASK_FOLDER.fullmatch(step.lower()) for step in set(steps) - own)
            return not is_mask, shared, last == base, last == base.rpartition(".")[0]

        found = self.ending_in(steps_of(last if name else f"{last}.png")[-1:])
        best = [file for file in found if fit(file) == max(map(fit, found))] if len(found) > 1 else found
        if len(best) > 1:
            raise DataError(f"{label_file} may be about {best[0]} or {best[1]}; give the pictures different names")
        return best[0] if best else None

    def splits_for(self, pictures: list[str], list_folder: str) -> list[str | None]:
        """Each one's part: by lists such as train.txt in that folder of ImageSets or the root, or else by its folders.

        It is None for a picture that the lists leave out.
        """
        lists = {}
        for file in sorted(self.others, key=len, reverse=True):
            *folders, name = [step.lower() for step in [*self.steps(file), os.path.basename(file)]]
            is_placed = not folders or folders[-1] in (list_folder, "imagesets")
            if is_placed and (part := LISTS.get(name)):
                lists[part] = file
        places: dict[str, str] = {}
        for part in filter(lists.__contains__, ("test", "validation", "train")):  # a picture in two is for training
            lines = filter(None, map(str.strip, text_of(lists[part]).splitlines()))
            found = (
                self.image_for(lists[part], line) or self.image_for(lists[part], line.split()[0]) for line in lines
            )
            places |= dict.fromkeys(filter(None, found), part)
        if "train" not in places.values():
            return [next(filter(None, map(split_in, self.steps(file))), "train") for file in pictures]
        left_out("picture", f"in none of the lists beside {lists['train']}", [f for f in pictures if f not in places])
        return list(map(places.get, pictures))


LISTS = {
    "train.txt": "train",
    "trainval.txt": "train",
    "val.txt": "validation",
    "valid.txt": "validation",
    "test.txt": "test",
}


@functools.lru_cache(maxsize=1024)
def split_in(name: str) -> str | None:
    """Also in COCO's train2017."""
    return split_named(re.sub(r"(?<=[a-z])\d{4}\b", "", name.lower()))


def text_of(file: str) -> str:
    with reading(file) as stream:
        try:
            return stream.read().decode("utf-8-sig")
        except UnicodeDecodeError:
            raise DataError(f"{file} is not UTF-8 text; save it as UTF-8") from None


def left_out(noun: str, why: str, files: list[str]) -> None:
    if files:
        note(f"{counted(len(files), noun)} {why}, left out: {listed(sorted(files), NAMED)}")
