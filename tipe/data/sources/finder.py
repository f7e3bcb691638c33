"""Finds the image file that a name in a table or a label file refers to.

A name that is an exact path is followed exactly. But it may lack folders or the suffix, or come from another machine.
Paths are then compared by their last few *components*, in the normal form of `path_components`.
"""

import functools
import os
import posixpath
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from urllib.parse import unquote

from tipe.data.raw import nfc_normalized
from tipe.data.sources.folder_names import LABEL_ROLE, is_role_name, role_of, split_in
from tipe.data.sources.listing import images_under, is_image
from tipe.errors import DataError

ROOT = ""  # the component before a path's first, by which a whole path fits better than the end of a longer one
LEADING_ZEROS = re.compile(r"(?<![\d.])0+(?=\d+$)")  # of the number that a name ends in
# Label Studio names an image by an address, and puts eight hexadecimal digits before the name of an uploaded one.
LABEL_STUDIO_ADDRESS = re.compile(r"(https?://[^/]+)?/data/(upload/\d+/|local-files/\?d=)")
UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")


def path_components(path: str) -> list[str]:
    """Return a path's folders and file stem, normalised so that different spellings of it compare equal.

    Letter case, the Unicode form, an image suffix and the stem's leading zeros are dropped, since systems and
    spreadsheets tend to change them: "Cats/IMG_007.JPG" gives ["cats", "img_7"].
    """
    components = [name for name in re.split(r"[/\\]", nfc_normalized(path).strip().casefold()) if name != "."]
    file_name = components.pop() if components else ""
    stem = file_name.rpartition(".")[0] if is_image(file_name) else file_name
    return [*filter(None, components), LEADING_ZEROS.sub("", stem)]


def telling_components(path: str) -> list[str]:
    """Return `path_components` without folders such as images/ and labels/, by which a label's path differs anyway."""
    *folders, stem = path_components(path)
    return [*(split_in(name) or name for name in folders if split_in(name) or not is_role_name(name)), stem]


class EndingIndex:
    """Files by the last few components of their paths, which `components_of` gives for each."""

    def __init__(self, files: list[str], components_of: Callable[[str], list[str]]) -> None:
        self.files = files
        self.components_of = components_of
        # Most endings belong to one file, which is stored without a list: a list for each would double the memory.
        self._by_depth: dict[int, dict[str, str | list[str]]] = {}

    def ending_in(self, components: Sequence[str]) -> list[str]:
        """Return the files whose paths end in those components."""
        depth = len(components)
        if depth not in self._by_depth:
            self._by_depth[depth] = self._build(depth)
        matches = self._by_depth[depth].get("/".join(components), [])
        return [matches] if isinstance(matches, str) else matches

    def _build(self, depth: int) -> dict[str, str | list[str]]:
        """Return the files by the last `depth` components of their paths, joined with slashes."""
        index: dict[str, str | list[str]] = {}
        for file in self.files:
            ending = "/".join(self.components_of(file)[-depth:])
            earlier = index.setdefault(ending, file)
            if isinstance(earlier, list):
                earlier.append(file)
            elif earlier is not file:
                index[ending] = [earlier, file]
        return index


class Finder:
    """An index of image files, which looks them up by their paths or by the ends of those.

    Args:
        root: The folder that the images lie under.
        files: The paths of the images. By default, all the images under `root`.
    """

    def __init__(self, root: Path, files: list[str] | None = None) -> None:
        """Keep the image `files`, by default all those under `root`. Each index is built when it is first needed."""
        self.root = root
        self.files = images_under(root, quietly=True) if files is None else files
        self._steps_by_folder: dict[str, tuple[str, ...]] = {}
        self._whole_paths = EndingIndex(self.files, path_components)
        self._telling_paths = EndingIndex(self.files, lambda file: [ROOT, *telling_components(self.relative(file))])

    def steps(self, file: str) -> tuple[str, ...]:
        """Return the names of the folders between the root and a file: ("a", "b") for root/a/b/1.jpg."""
        folder = os.path.dirname(file)
        if folder not in self._steps_by_folder:
            path = Path(folder)
            self._steps_by_folder[folder] = path.relative_to(self.root).parts if path.is_relative_to(self.root) else ()
        return self._steps_by_folder[folder]

    def relative(self, file: str) -> str:
        """Return a file's path from the root, with slashes and in Unicode NFC."""
        return nfc_normalized("/".join([*self.steps(file), os.path.basename(file)]))

    def split_of(self, file: str) -> str | None:
        """Return the split of a file's outermost folder that is named for one, or None."""
        return next(filter(None, map(split_in, self.steps(file))), None)

    @functools.cached_property
    def _by_relative_path(self) -> dict[str, str]:
        """The images by their paths from the root."""
        return {self.relative(file): file for file in self.files}

    @functools.cached_property
    def _folder_names(self) -> set[str]:
        """The name of every folder between the root and an image, in lower case."""
        return {nfc_normalized(name).casefold() for steps in set(map(self.steps, self.files)) for name in steps}

    def image_at(self, name: str, folders: Sequence[str]) -> str | None:
        """Return the image at just that path, absolute or from the `folders` below the root. It is never elsewhere."""
        path = nfc_normalized(name).strip().replace("\\", "/")
        if os.path.isabs(path):
            root = nfc_normalized(Path(os.path.abspath(self.root)).as_posix())
            path = path.removeprefix(f"{root}/") if path.startswith(f"{root}/") else ""
            folders = ()
        return self._by_relative_path.get(posixpath.normpath(nfc_normalized(posixpath.join(*folders, path))))

    def plain_name(self, name: str) -> str:
        """Return one of Label Studio's addresses as the name that its image has here, and any other name as it is."""
        address = LABEL_STUDIO_ADDRESS.match(name)
        if not address:
            return name
        name = unquote(name[address.end() :])
        return name if self._whole_paths.ending_in(path_components(name)[-1:]) else UPLOAD_PREFIX.sub("", name)

    def find(self, cell: str, table: Path, split: str | None = None) -> list[str]:
        """Return the images that best fit a name in a table: none, one, or several if the name is ambiguous.

        Args:
            cell: The name or path. Its leading folders are ignored, up to the last whose name no folder of the data set
                has, so "C:/old/cats/1.jpg" can find cats/1.jpg.
            table: The table's file.
            split: The split of the table's row, if that is known. Otherwise an image in the train split is preferred.
        """
        name = self.plain_name(cell.strip().replace("\\", "/"))
        table_steps = self.steps(os.fspath(table))
        if is_image(name) and (exact := self.image_at(name, table_steps)):
            return [exact]

        components = path_components(name)
        depth = 1  # how many of the last components are compared
        while depth < len(components) and components[-depth - 1] in self._folder_names:
            depth += 1
        candidates = self._whole_paths.ending_in(components[-depth:])
        wanted_name = nfc_normalized(name.rpartition("/")[2])

        def rank(file: str) -> tuple[bool, ...]:
            """Return the signs that a file is the one meant, the most important first."""
            file_name = nfc_normalized(os.path.basename(file))
            is_under_table_folder = self.steps(file)[: len(table_steps)] == table_steps
            is_in_split = self.split_of(file) == (split or "train")
            return is_under_table_folder, is_in_split, wanted_name in (file_name, file_name.rpartition(".")[0])

        return best_of(candidates, rank)

    def image_for(self, label_file: str, name: str | None = None) -> str | None:
        """Return the image that a label file describes, or None if it is missing.

        Of several images with the right name, the one whose folders are most like the label file's is taken.

        Args:
            label_file: The path of the label file.
            name: The image's name or path, as the label file states it. By default, the label file's stem.

        Raises:
            DataError: If several images fit equally well.
        """
        label_stem = os.path.splitext(os.path.basename(label_file))[0]
        label_steps = self.steps(label_file)
        # Comparing drops an image's suffix, so a stem gets one to lose. The label a.jpg.txt thus looks for "a.jpg".
        path = self.plain_name(name).replace("\\", "/") if name else f"{label_stem}.png"
        if name and (exact := self.image_at(path, label_steps) or self.image_at(path, ())):
            return exact
        components = [ROOT, *telling_components("/".join([*label_steps, path]))]
        candidates = self._telling_paths.ending_in(components[-1:])
        for depth in range(2, len(components) + 1):
            closer = self._telling_paths.ending_in(components[-depth:]) if len(candidates) > 1 else []
            if not closer:
                break
            candidates = closer

        wanted_name = nfc_normalized(posixpath.basename(path) if name else label_stem)
        hints = {*label_steps, *path.split("/")[:-1]}  # names of folders that the image may lie in
        split = split_in(label_stem) or self.split_of(label_file)

        def rank(file: str) -> tuple[int, ...]:
            """Return the signs that a file is the image meant, the most important first."""
            folders = self.steps(file)
            file_name = nfc_normalized(os.path.basename(file))
            is_mask = any(LABEL_ROLE.fullmatch(role_of(folder)) for folder in set(folders) - hints)
            hints_met = len(hints.intersection(folders)) + (split is not None and self.split_of(file) == split)
            is_beside = folders == label_steps
            return not is_mask, hints_met, is_beside, wanted_name == file_name, wanted_name == Path(file_name).stem

        best = best_of(candidates, rank)
        if len(best) > 1:
            raise DataError(f"{label_file} may be about {best[0]} or {best[1]}; name the images with --images")
        return best[0] if best else None

    def images_for(self, label_file: str, names: Sequence[str]) -> list[str | None]:
        """Return the image, or None, for each of the names in one file, such as COCO's or a list.

        If some of its paths are right as they stand, all must be, so a missing clip7/1.png is never clip8/1.png. Nor is
        an image taken for a name that is spelt differently, if another name is its very own.
        """
        stated = [self.plain_name(name).replace("\\", "/") for name in names]
        endings = list(map(telling_components, stated))
        are_right = [bool(self._telling_paths.ending_in(ending)) for ending in endings]
        is_exact = any(is_right and len(ending) > 1 for is_right, ending in zip(are_right, endings, strict=True))
        images = [
            self.image_for(label_file, name) if name.strip() and (is_right or not is_exact) else None
            for name, is_right in zip(names, are_right, strict=True)
        ]
        are_own = [
            bool(image) and nfc_normalized(posixpath.basename(path)) in spellings_of(str(image))
            for image, path in zip(images, stated, strict=True)
        ]
        owned = {image for image, is_own in zip(images, are_own, strict=True) if is_own}
        return [image if is_own or image not in owned else None for image, is_own in zip(images, are_own, strict=True)]


def spellings_of(file: str) -> tuple[str, str]:
    """Return a file's name with its suffix and without it, in Unicode NFC."""
    name = nfc_normalized(os.path.basename(file))
    return name, name.rpartition(".")[0]


def best_of(files: list[str], rank: Callable[[str], tuple[int, ...]]) -> list[str]:
    """Return those of the files that share the highest rank."""
    if len(files) < 2:
        return files
    ranks = list(map(rank, files))
    highest = max(ranks)
    return [file for file, its_rank in zip(files, ranks, strict=True) if its_rank == highest]
