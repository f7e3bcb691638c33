"""Finds the image file that a name in a table or a label file refers to.

Such a name is seldom an exact path. It may lack folders or the suffix, or come from another machine. So paths are
compared by their last few *components*, in the normal form of `path_components`.
"""

import os
import re
from pathlib import Path

from tipe.data.raw import nfc_normalized, split_named
from tipe.data.sources.listing import images_under, is_image

LEADING_ZEROS = re.compile(r"(?<![\d.])0+(?=\d+$)")  # of the number that a name ends in


def path_components(path: str) -> list[str]:
    """Return a path's folders and file stem, normalised so that different spellings of it compare equal.

    Letter case, the Unicode form, an image suffix and the stem's leading zeros are dropped, since systems and
    spreadsheets tend to change them: "Cats/IMG_007.JPG" gives ["cats", "img_7"].
    """
    components = [name for name in re.split(r"[/\\]", nfc_normalized(path).strip().casefold()) if name != "."]
    file_name = components.pop() if components else ""
    stem = file_name.rpartition(".")[0] if is_image(file_name) else file_name
    return [*filter(None, components), LEADING_ZEROS.sub("", stem)]


class Finder:
    """An index of image files, which looks them up by the ends of their paths.

    Args:
        root: The folder that the images lie under.
        files: The paths of the images. By default, all the images under `root`.
    """

    def __init__(self, root: Path, files: list[str] | None = None) -> None:
        """Keep the image `files`, by default all those under `root`, and note what `find` needs of their folders."""
        self.root = root
        self.files = images_under(root, quietly=True) if files is None else files
        self._folder_names: set[str] = set()  # of every folder between the root and an image, in lower case
        self._split_by_folder: dict[str, str | None] = {}  # the split that a folder's path is named for
        for folder in {os.path.dirname(file) for file in self.files}:
            names = Path(folder).relative_to(root).parts
            self._folder_names.update(nfc_normalized(name).casefold() for name in names)
            self._split_by_folder[folder] = next(filter(None, map(split_named, names)), None)
        # The images by the ends of their paths, for each number of path components. Each index is built on first use.
        self._index_by_depth: dict[int, dict[str, str | list[str]]] = {}

    def split_of(self, file: str) -> str | None:
        """Return the split that an image's folders are named for, such as "validation" for val/cat/1.jpg, or None."""
        return self._split_by_folder.get(os.path.dirname(file))

    def images_ending_in(self, components: list[str]) -> list[str]:
        """Return the images whose paths end in those components, which are in the form that `path_components` gives.

        That form is the folders and then the file's stem, in lower case and without leading zeros: ["cats", "img_7"]
        finds Cats/IMG_007.JPG.
        """
        depth = len(components)
        if depth not in self._index_by_depth:
            self._index_by_depth[depth] = self._build_index(depth)
        matches = self._index_by_depth[depth].get("/".join(components), [])
        return [matches] if isinstance(matches, str) else matches

    def _build_index(self, depth: int) -> dict[str, str | list[str]]:
        """Return the images by the last `depth` components of their paths, joined with slashes.

        Most endings belong to one image, which is stored without a list: a list for each would double the memory.
        """
        index: dict[str, str | list[str]] = {}
        for file in self.files:
            ending = "/".join(path_components(file)[-depth:])
            earlier = index.setdefault(ending, file)
            if isinstance(earlier, list):
                earlier.append(file)
            elif earlier is not file:
                index[ending] = [earlier, file]
        return index

    def find(self, cell: str, table_folder: Path, split: str | None = None) -> list[str]:
        """Return the images that best fit a name in a table: none, one, or several if the name is ambiguous.

        Args:
            cell: The name or path. Its leading folders are ignored, up to the last whose name no folder of the data set
                has, so "C:/old/cats/1.jpg" can find cats/1.jpg.
            table_folder: The folder that the table is in.
            split: The split of the table's row, if that is known. Otherwise an image in the train split is preferred.
        """
        name = cell.strip().replace("\\", "/")
        # An absolute path, or one that starts with "../", may lead straight to an image of the data set.
        if exact_path := self._existing_image(name, table_folder):
            return [exact_path]

        components = path_components(cell)  # the folders and then the stem, in lower case
        depth = 1  # how many of the last components are compared
        while depth < len(components) and components[-depth - 1] in self._folder_names:
            depth += 1
        candidates = self.images_ending_in(components[-depth:])
        if len(candidates) < 2:
            return candidates

        wanted_name = nfc_normalized(name.rpartition("/")[2])
        table_prefix = os.path.join(table_folder, "")

        def rank(file: str) -> tuple[bool, ...]:
            """Return the signs that a file is the one meant, the most important first."""
            file_name = nfc_normalized(os.path.basename(file))
            is_under_table_folder = file.startswith(table_prefix)
            is_in_split = self.split_of(file) == (split or "train")
            has_same_spelling = wanted_name in (file_name, file_name.rpartition(".")[0])
            has_same_path = file == table_prefix + name
            return is_under_table_folder, is_in_split, has_same_spelling, has_same_path

        best_rank = max(map(rank, candidates))
        return [file for file in candidates if rank(file) == best_rank]

    def _existing_image(self, name: str, table_folder: Path) -> str | None:
        """Return the image that an absolute path, or one that starts with "../", leads to, if it is under the root.

        `name` is the path as a table states it, and a relative one starts at `table_folder`. Any other name gives None.
        """
        if not (os.path.isabs(name) or name.startswith("../")) or not is_image(name):
            return None
        path = os.path.join(table_folder, name)
        if not os.path.isfile(path):
            return None
        relative_path = os.path.relpath(path, self.root)
        if Path(relative_path).parts[0] == os.pardir:  # a label file must not pull in an image from elsewhere
            return None
        return os.path.join(self.root, relative_path)
