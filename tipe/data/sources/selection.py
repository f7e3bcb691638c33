"""Turns the user's `--images` and `--labels` into files, and some files into the option that selects them."""

import fnmatch
import glob
import os
import posixpath
from collections.abc import Collection, Sequence
from pathlib import Path

from tipe.data.raw import nfc_normalized
from tipe.data.sources.finder import Finder
from tipe.errors import ArgumentError, DataError
from tipe.support.system import shell_line
from tipe.support.text import listed

BY_FOLDERS = ("folders",)  # the value of `--labels` which says that the folders' names are the classes
FOLDERS_IN_OPTION = 4  # at most. More are selected by a pattern


def selected(finder: Finder, files: Sequence[str], patterns: Sequence[str], option: str) -> list[str]:
    """Return those of the files that any of the user's patterns selects, in their order.

    A pattern that is the path of a file or a folder in the root selects just that. Any other selects each file or
    folder, at any depth, whose path ends in it. `*`, `?` and `[...]` match within one name, and `**` any folders.

    Raises:
        DataError: If a pattern selects nothing. The message names the `option`.
    """
    paths = [finder.relative(file).split("/") for file in files]
    chosen = set()
    for pattern in patterns:
        names = names_from_root(pattern, finder.root, option)
        if os.path.lexists(finder.root.joinpath(*names)):
            rows = [row for row, path in enumerate(paths) if path[: len(names)] == names]
        else:
            rows = [row for row, path in enumerate(paths) if starts_with(path, ["**", *names])]
        if not rows:
            folders = list(dict.fromkeys("/".join(path[:-1][:2]) or "." for path in paths))
            raise DataError(f"{option} {pattern!r} selects nothing in {finder.root}, which has {listed(folders)}")
        chosen.update(rows)
    return [files[row] for row in sorted(chosen)]


def names_from_root(pattern: str, root: Path, option: str) -> list[str]:
    """Return a pattern's names, from the root on. It may start with the root's path, as a shell completes it."""
    path = posixpath.normpath(nfc_normalized(pattern).replace("\\", "/"))
    absolute = Path(os.path.abspath(path))
    if "/" not in path and path != os.pardir:
        return [] if path == "." else [path]
    if absolute.is_relative_to(os.path.abspath(root)) and (os.path.isabs(path) or not os.path.lexists(root / path)):
        return list(absolute.relative_to(os.path.abspath(root)).parts)
    if os.path.isabs(path) or path.split("/")[0] == os.pardir:
        raise ArgumentError(f"{option} {pattern!r} is outside {root}; give --data a folder that holds it")
    return path.split("/")


def starts_with(path: Sequence[str], pattern: Sequence[str]) -> bool:
    """Return whether the first names of a path match those of a pattern."""
    if not pattern:
        return True
    if pattern[0] == "**":
        return any(starts_with(path[start:], pattern[1:]) for start in range(len(path)))
    return bool(path) and fnmatch.fnmatchcase(path[0], pattern[0]) and starts_with(path[1:], pattern[1:])


def option_for(option: str, finder: Finder, files: Collection[str]) -> str:
    """Return an `option`, such as "--labels", with a value that selects some files of one format."""
    paths = [finder.relative(file) for file in files]
    if len(paths) <= FOLDERS_IN_OPTION:
        return shell_line([option, *paths])
    patterns = dict.fromkeys(
        posixpath.join(glob.escape(posixpath.dirname(path)), f"*{posixpath.splitext(path)[1]}") for path in paths
    )
    if len(patterns) > FOLDERS_IN_OPTION:
        patterns = dict.fromkeys(map(posixpath.basename, patterns))
    return shell_line([option, *patterns])
