"""Tells what a source is: a name, an archive, arrays, or pictures that folders or a table give labels to."""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from tipe.data.dataset import Dataset
from tipe.data.files import cifar, idx, sheet
from tipe.data.files import pixel_table as table
from tipe.data.files.stored import WORKBOOKS, read_file
from tipe.data.files.streams import GZIP
from tipe.data.options import ReadOptions
from tipe.data.raw import SPLIT_NAMES, Listing, RawSplit, split_named, stored_split
from tipe.data.sources import downloads, folders, objects, tables
from tipe.data.sources.archives import is_archive, unpacked_folder
from tipe.data.sources.listing import entries, has_images, is_image, sub_folders
from tipe.data.sources.tree import IMAGE_FOLDER, MASK_FOLDER, Layout, LayoutMatch, Tree, left_out
from tipe.data.splits import RecognisedLayout
from tipe.errors import DataError, FileError, suggest
from tipe.formats import SUFFIXES
from tipe.support.files import PathLike, as_path, named_errors, reading
from tipe.support.terminal import note
from tipe.support.text import counted, listed
from tipe.tasks import TASKS

SAMPLE = "mnist-sample"
NAMES = (*downloads.SOURCES, SAMPLE)
TABLES, TABLE = (".csv", ".csv.gz", ".tsv", ".jsonl", ".xlsx"), "a table of labels"
FEW_STRAYS = 20  # pictures outside a layout's folders
PLAIN_FOLDER = re.compile(r"image|img|picture|photo|jpe?g|png|data|file|mask|annot|label|^runs$", re.IGNORECASE)
FILLERS = ("set", "data", "dataset", "split", "files", "masks", "labels")  # beside the name of a part
TABLE_FOLDERS = ("labels", "annotations", "meta", "metadata", "csv", "splits")  # that lie beside the pictures' folder


class ImageListings(NamedTuple):
    """The parts of a set whose picture files lie under `root`."""

    root: Path
    listings: dict[str, Listing]


class Arrays(NamedTuple):
    """The parts of a set whose images are stored as arrays."""

    parts: dict[str, RawSplit]


Found = ImageListings | Arrays | dict[str, Dataset]  # a task reads a layout of its own to the end


def holds_data(source: PathLike) -> bool:
    """Whether a name stands for a data set rather than a model."""
    path = as_path(source)
    if not os.path.isfile(path):
        return path.suffix.lower() not in SUFFIXES and not os.path.isfile(path / "best.tipe")
    with reading(path) as file:
        start = file.read(4)
    if start.startswith(b"PK") and is_archive(path):  # as PyTorch's .pth.tar files are too
        with reading(path) as file:
            return b"/data.pkl" not in file.read(256)
    named = path.name.lower().endswith(
        (*sheet.SUFFIXES, *WORKBOOKS, ".npz", ".json", ".yaml", ".yml")
    ) or cifar.NAME.fullmatch(path.name)
    return bool(named) or is_archive(path) or start.startswith(GZIP) or idx.recognises(start)


def find(source: Any, options: ReadOptions) -> tuple[Found, RecognisedLayout | None]:
    """What a source holds, and the layout if it is a folder."""
    if columns := objects.columns_of(source):
        return ImageListings(*objects.listings(columns, options)), None
    if isinstance(source, tuple | list) and len(source) == 2:
        return Arrays({"train": stored_split("the data", *source)}), None
    if objects.is_indexed(source):
        return Arrays({"train": objects.split_of_items(source, options)}), None
    path = as_path(source)
    with named_errors("read", path):
        if path.is_dir() or is_archive(path):
            return read_folder(path if path.is_dir() else unpacked_folder(path), options)
        if path.exists():
            return labelled_by(path, options) or (Arrays(read_file(path, options)), None)
        siblings = entries(path.parent) if path.parent.is_dir() else ([], [])
    if source == "cifar10":
        return Arrays(read_file(downloads.fetch(source) / min(downloads.SOURCES[source].files), options)), None
    if source in NAMES:
        folder = Path(__file__).with_name(SAMPLE) if source == SAMPLE else downloads.fetch(source)
        return read_folder(folder, options)
    sets = idx.sets_among([path.with_name(name) for name in siblings[1]]) if path.name else {}
    if path.name in sets:
        return Arrays(idx.read_set(sets[path.name])), None
    nearby = [str(folder) for folder in siblings[0]]
    raise FileError(f"{source} is no file, folder or named data set; {suggest(source, [*NAMES, *nearby])}")


def labelled_by(path: Path, options: ReadOptions) -> tuple[Found, RecognisedLayout] | None:
    """The pictures that a file names, if it holds labels."""
    is_table = path.name.lower().endswith(sheet.SUFFIXES)
    if table.holds_pixels(path) if is_table else path.suffix.lower() not in (".json", ".yaml", ".yml"):
        return None
    is_aside = path.absolute().parent.name.lower() in TABLE_FOLDERS and not has_images(path.parent)
    path = path.absolute() if is_aside else path
    tree = Tree(path.parent.parent if is_aside else path.parent, only=path)
    matches = matches_in(tree, options, own_layouts(options))
    if not matches and is_table and (found := tables.read(path, tree)):
        matches = [table_match([found], tree, options)]
    return read_match(chosen(matches, tree, options), tree) if matches else None


def read_folder(folder: Path, options: ReadOptions) -> tuple[Found, RecognisedLayout]:
    if arrays := published_files(folder):
        return arrays, RecognisedLayout("IDX or CIFAR-10 files", "their names", [], folder)
    if inner := wrapped_in(folder):
        return read_folder(inner, options)
    tree = Tree(folder)
    matches = matches_in(tree, options, own_layouts(options))
    if options.cells or not options.task:
        general = [labelled_in, stored_files, class_folders]
        if matches:  # a table may be only notes on the boxes or masks
            general = [labelled_if_clear, class_folders] if all(m.yields_to_table for m in matches) else [class_folders]
        matches += islice(filter(None, (layout(tree, options) for layout in general)), 1)
    if not matches and options.task and not options.cells:
        raise DataError(f"to {options.task}, {folder} needs {TASKS[options.task].source}. It has {contents(tree)}")
    if not matches:
        if books := tree.ending(*WORKBOOKS):
            raise DataError(f"if {books[0]} holds the labels, save it as .xlsx, or its sheet as CSV UTF-8")
        raise DataError(
            f"{folder} holds no data set: expected a sub-folder of pictures for each class; pictures with a table of "
            f"labels, with boxes or with masks; or IDX, CSV or CIFAR-10 files. It has {contents(tree)}"
        )
    return read_match(chosen(matches, tree, options), tree)


def own_layouts(options: ReadOptions) -> list[Layout]:
    """Those of the task that was asked for; or of any, unless the labels are known to be in a table."""
    if not options.task and (options.target or options.cells):
        return []
    return [layout for name, task in TASKS.items() if options.task in (None, name) for layout in task.layouts]


def matches_in(tree: Tree, options: ReadOptions, layouts: Sequence[Layout]) -> list[LayoutMatch]:
    """A layout that only uses some of another's files is a part of that one."""
    found = [match for layout in layouts if tree.files or tree.others if (match := layout(tree, options))]
    return [m for m in found if not any(m.task == other.task and set(m.used) < set(other.used) for other in found)]


def chosen(matches: list[LayoutMatch], tree: Tree, options: ReadOptions) -> LayoutMatch:
    """Where the evidence conflicts, or much would go unused, only the user can say."""
    own = [match for match in matches if match.task]
    if len({match.task for match in own}) > 1:
        found = "; and ".join(f"{m.name} ({m.evidence}), for --task {m.task}" for m in own)
        raise DataError(f"{tree.root} can be read in several ways: as {found}. Say which")
    best = matches[-1] if matches[-1].task is None else matches[0]
    for other in (match for match in matches if match is not best):
        way = f"--task {other.task} reads that" if other.task != best.task else "give that file, or move the other away"
        note(f"{tree.root} is read as {best.name}. It also has {other.name} ({other.evidence}); {way}")
    folders = {os.path.dirname(file) for file in best.used}
    strays = [file for file in tree.files if os.path.dirname(file) not in folders and not tree.split_of(file)]
    if best.name != TABLE and not options.task and len(strays) > max(len(best.used), FEW_STRAYS):
        raise DataError(
            f"{tree.root} looks like {best.name} ({best.evidence}), but that leaves {len(strays):,} pictures unused, "
            f"such as {strays[0]}. Give the folder of the set itself; or --task, to go on without them"
        )
    return best


def read_match(match: LayoutMatch, tree: Tree) -> tuple[Found, RecognisedLayout]:
    found, used = match.read(), set(match.used)
    if isinstance(found, dict):
        for part in found.values():
            part.task = match.task
    is_labels = isinstance(found, ImageListings)  # whose pictures count once they have been read
    unused = [file for file in [*tree.files, *tree.others] if file not in used or (is_labels and is_image(file))]
    return found, RecognisedLayout(match.name, match.evidence, unused, tree.root)


def contents(tree: Tree) -> str:
    kinds = Counter(("/".join(tree.steps(file)[:2]), Path(file).suffix.lower()) for file in [*tree.files, *tree.others])
    return (
        listed([f"{count:,} of {folder or '.'}/*{suffix}" for (folder, suffix), count in kinds.most_common()], 6)
        or "no files"
    )


def published_files(folder: Path) -> Arrays | None:
    """IDX files or CIFAR-10's batches."""
    files = [folder / name for name in entries(folder)[1]]
    if sets := idx.sets_among(files):
        if len(sets) > 1 and "" not in sets:
            choices = ", ".join(str(folder / prefix) for prefix in sets)
            raise DataError(f"{folder} holds several data sets; name one of them: {choices}")
        return Arrays(idx.read_set(sets[min(sets)]))
    batches = [file for file in files if cifar.NAME.fullmatch(file.name)]
    return Arrays(cifar.read_files(batches)) if batches else None


def wrapped_in(folder: Path) -> Path | None:
    """One level down is where torchvision (MNIST/raw) and unpacked archives put things."""
    children, names = entries(folder)
    inner = [child for child in children if child.name == "raw" and not has_images(child)] or children
    if len(inner) != 1 or inner[0].name.lower() in SPLIT_NAMES or any(map(is_image, entries(inner[0])[1])):
        return None
    has_labels = any(name.lower().endswith((*TABLES, ".json", ".yaml", ".xml")) or is_image(name) for name in names)
    return None if has_labels and has_images(folder) else inner[0]


def is_plain(folder: str) -> bool:
    """Whether its name says only what the files are for, as train2017 and test_images do, and bullet_train does not."""
    words = re.findall("[a-z]+", folder.lower())
    kinds = [SPLIT_NAMES.get(word) or IMAGE_FOLDER.fullmatch(word) or word in FILLERS for word in words]
    is_part = all(kinds) and not SPLIT_NAMES.keys().isdisjoint(words)
    return is_part or any(kind.fullmatch(folder.lower()) for kind in (IMAGE_FOLDER, MASK_FOLDER))


def class_folders(tree: Tree, options: ReadOptions) -> LayoutMatch | None:
    """Unless they are named for parts, or for pictures and their masks."""
    tops = folders.split_folders(tree.root).values()
    names = {folder.name for top in tops for folder in sub_folders(top) if has_images(folder)}
    plain = list(filter(is_plain, names))
    if not names or (len(plain) >= min(2, len(names)) and not options.task):
        return None

    def read() -> ImageListings:
        found = folders.listings(tree.root)
        return ImageListings(tree.root, {name: without_masks(listing, tree) for name, listing in found.items()})

    used = [file for file in tree.files if names.intersection(tree.steps(file))]
    return LayoutMatch("class folders", f"{counted(len(names), 'folder')} of pictures", None, used, read)


def without_masks(listing: Listing, tree: Tree) -> Listing:
    from tipe.data.labels.masks.beside import masks_beside  # Pillow takes time to import

    masks = set(tree.once(masks_beside).values())
    rows = [row for row, file in enumerate(listing.files) if file not in masks]
    if len(rows) == len(listing.files):
        return listing
    left_out("mask", "beside their pictures", [file for file in listing.files if file in masks])
    return listing._replace(files=[listing.files[row] for row in rows], labels=listing.labels[rows])  # type: ignore[index]


def labelled_in(tree: Tree, options: ReadOptions) -> LayoutMatch | None:
    """The pictures that a folder's tables name. Folders for classes come first, unless a column was asked for."""
    folder, paths = tree.root, [Path(file) for file in tree.ending(*TABLES) if len(tree.steps(file)) < 2]
    paths = [path for path in paths if "submission" not in path.name.lower() and not path.name.startswith("~$")]
    if not paths or not tree.files:
        return None
    if has_class_folders(folder) and not (options.target or options.group or options.remembered):
        note(f"the folders are taken as the classes; to take the labels from {paths[0]}, give that as the data")
        return None
    found = [one for path in paths if not table.holds_pixels(path) and (one := tables.read(path, tree))]
    for_parts = [one for one in found if one.part]
    found = for_parts if any(one.part == "train" for one in for_parts) else found
    if len(found) > 1 and len({one.part for one in found} - {None}) < len(found):
        choices = ", ".join(str(one.sheet.path) for one in found)
        raise DataError(f"{folder} holds several tables that name its pictures; give one of them: {choices}")
    if not found and not has_class_folders(folder) and not all(map(table.holds_pixels, paths)):
        raise DataError(f"no column of {paths[0]} names the pictures in {folder}, such as {tree.files[:1]}")
    return table_match(found, tree, options) if found else None


def labelled_if_clear(tree: Tree, options: ReadOptions) -> LayoutMatch | None:
    with contextlib.suppress(DataError):
        return labelled_in(tree, options)
    return None


def table_match(found: list[tables.Table], tree: Tree, options: ReadOptions) -> LayoutMatch:
    paths = [os.path.join(one.sheet.path.parent, one.sheet.path.name) for one in found]
    return LayoutMatch(
        TABLE, listed(paths), None, paths, lambda: ImageListings(tree.root, tables.listings(found, tree, options))
    )


def has_class_folders(folder: Path) -> bool:
    """Whether at least two folders of pictures, perhaps under one for training, have names that say something."""
    children = entries(folder)[0]
    training = [child for child in children if split_named(child.name) == "train" and entries(child)[0]]
    children = entries(training[0])[0] if training else children
    telling = [child for child in children if not (PLAIN_FOLDER.search(child.name) or split_named(child.name))]
    return sum(map(has_images, telling)) > 1


def stored_files(tree: Tree, options: ReadOptions) -> LayoutMatch | None:
    """Files such as train.csv and test.csv, or a folder's only CSV or .npz file."""
    files, named = [file for file in tree.ending(*TABLES, ".npz") if not tree.steps(file)], dict[str, str]()
    if not files or any(map(tree.steps, tree.files)):
        return None
    for file in files:
        if (part := split_named(os.path.basename(file))) and named.setdefault(part, file) != file:
            raise DataError(f"{tree.root} holds both {Path(named[part]).name} and {Path(file).name}; name one of them")

    def read() -> Arrays:
        if len(files) == 1:
            return Arrays(read_file(Path(files[0]), options))
        own = replace(options, has_splits=False)
        return Arrays({name: next(iter(read_file(Path(file), own).values())) for name, file in named.items()})

    used = files if len(files) == 1 else list(named.values())
    return LayoutMatch("files of pixels", listed(used), None, used, read) if used else None
