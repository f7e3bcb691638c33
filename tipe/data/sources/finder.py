"""Finds the picture that a cell of a table names."""

import os
import re
from pathlib import Path

from tipe.data.raw import composed, split_named
from tipe.data.sources.listing import images_under, is_image


def steps_of(name: str) -> list[str]:
    """The folders and the stem, without what systems and spreadsheets change: case, Unicode form, leading zeros."""
    *folders, last = [step for step in re.split(r"[/\\]", composed(name).strip().casefold()) if step != "."] or [""]
    stem = last.rpartition(".")[0] if is_image(last) else last
    return [*filter(None, folders), re.sub(r"(?<![\d.])0+(?=\d+$)", "", stem)]


class Finder:
    """The pictures under `root`, or those `files`, by the last steps of their paths."""

    def __init__(self, root: Path, files: list[str] | None = None) -> None:
        self.root, self.files = root, images_under(root, quietly=True) if files is None else files
        folders = {os.path.dirname(file) for file in self.files}
        inner = {folder: Path(folder).relative_to(root).parts for folder in folders}
        self.folder_names = {composed(step).casefold() for steps in inner.values() for step in steps}
        self.parts = {folder: next(filter(None, map(split_named, steps)), None) for folder, steps in inner.items()}
        self._endings: dict[int, dict[str, str | list[str]]] = {}

    def split_of(self, file: str) -> str | None:
        """The part that its folder is named for."""
        return self.parts.get(os.path.dirname(file))

    def ending_in(self, steps: list[str]) -> list[str]:
        if (depth := len(steps)) not in self._endings:
            index = self._endings[depth] = {}
            for file in self.files:  # most have an ending of their own, and a list for each would double the memory
                others = index.setdefault(key := "/".join(steps_of(file)[-depth:]), file)
                if isinstance(others, list):
                    others.append(file)
                elif others is not file:
                    index[key] = [others, file]
        found = self._endings[depth].get("/".join(steps), [])
        return [found] if isinstance(found, str) else found

    def find(self, cell: str, folder: Path, part: str | None = None) -> list[str]:
        """The pictures that fit best, for a table in `folder`. Folders in the name that do not exist are ignored."""
        steps, name = steps_of(cell), cell.strip().replace("\\", "/")
        if (
            (os.path.isabs(name) or name.startswith("../"))
            and is_image(name)
            and os.path.isfile(path := os.path.join(folder, name))
        ):
            inside = os.path.relpath(path, self.root)
            if Path(inside).parts[0] != os.pardir:  # a label file must not pull in an image from elsewhere
                return [os.path.join(self.root, inside)]
        depth = next((i for i, step in enumerate(steps[-2::-1], 1) if step not in self.folder_names), len(steps))
        found = self.ending_in(steps[-depth:])
        if len(found) < 2:
            return found
        last, beside = composed(name.rpartition("/")[2]), os.path.join(folder, "")

        def fit(file: str) -> tuple[bool, ...]:
            own = composed(os.path.basename(file))
            in_part = self.split_of(file) == (part or "train")
            return file.startswith(beside), in_part, last in (own, own.rpartition(".")[0]), file == beside + name

        best = max(map(fit, found))
        return [file for file in found if fit(file) == best]
