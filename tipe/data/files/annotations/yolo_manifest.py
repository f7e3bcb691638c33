"""Reads YOLO's data.yaml, which names the classes, and the images of each split."""

import bisect
import os
import posixpath
import re
from typing import Any, NamedTuple

import msgspec

from tipe.data.files.annotations.common import MOST_POINTS, Count, at, checked, class_name, distinct_names, parsing
from tipe.data.raw import SPLIT_NAMES, nfc_normalized
from tipe.data.sources.selection import option_for
from tipe.data.sources.split_lists import images_listed_in, resolved
from tipe.data.sources.tree import Tree, text_of
from tipe.errors import DataError, LimitError
from tipe.support.files import reading

YAML_SUFFIXES = (".yaml", ".yml")
CLASSES_KEY = re.compile(rb"""(^|[{,])[\s"'\xef\xbb\xbf\xfe\xff]*(names|nc)["']?\s*:""", re.MULTILINE)
MOST_BYTES = 250_000  # five times those of a file that names a thousand classes
DEEPEST_NESTING = 20


class DataYaml(msgspec.Struct):
    """The keys of a data.yaml file, besides those of the splits. YAML's plain loader gives each value as text."""

    names: list[str] | dict[Count, str] | None = None
    nc: Count | None = None
    path: str = ""
    kpt_shape: tuple[Count, Count] | None = None
    kpt_names: list[str] | dict[str, list[str]] | None = None


class Pose(NamedTuple):
    """The `names` of the keypoints that follow each box, and the `width` of each: x, y, and perhaps a visibility."""

    names: list[str]
    width: int

    @classmethod
    def numbered(cls, count: int, width: int) -> "Pose":
        """Return the pose of keypoints that have no names."""
        return cls([str(number) for number in range(count)], width)


class YoloManifest(NamedTuple):
    """What a data.yaml file says.

    Attributes:
        file: Its path.
        classes: The name of each class number. Empty if it has none.
        split_by_image: The images that it names, each with its split. Empty if it names no folder or list.
        lists: The text files through which it names them.
        pose: The keypoints that follow each box, if any do.
        notes: What to tell the user.
    """

    file: str
    classes: dict[int, str]
    split_by_image: dict[str, str]
    lists: list[str]
    pose: Pose | None
    notes: list[str]


def find_manifest(tree: Tree) -> YoloManifest | None:
    """Return the one YAML file that names classes, or None. Of several that differ, the user must name one."""
    files = tree.label_files(*YAML_SUFFIXES) or [file for file in tree.others if file.lower().endswith(YAML_SUFFIXES)]
    manifests = [read_manifest(file, tree) for file in files if names_classes(file)]
    manifests = [manifest for manifest in manifests if manifest.split_by_image] or manifests
    if any(
        (other.classes, other.split_by_image) != (manifests[0].classes, manifests[0].split_by_image)
        for other in manifests
    ):
        options = "\n".join(f"  {option_for('--labels', tree, [manifest.file])}" for manifest in manifests)
        raise DataError(f"{tree.root} has several YAML files that describe a data set. Say which:\n{options}")
    return manifests[0] if manifests else None


def names_classes(file: str) -> bool:
    """Return whether a YAML file is called data.yaml, or has the key `names` or `nc`."""
    with reading(file) as stream:
        start = stream.read(MOST_BYTES).replace(b"\0", b"")
    return os.path.basename(file).lower().startswith("data.") or bool(CLASSES_KEY.search(start))


def yaml_in(file: str) -> Any:
    """Return the content of a YAML file, with each value as text. Other loaders would make False of a class `no`."""
    import yaml

    if os.path.getsize(file) > MOST_BYTES:
        raise LimitError(f"{file} has over {MOST_BYTES:,} bytes, which is the limit for a data.yaml")
    text = text_of(file)
    try:
        depth = 0
        for event in yaml.parse(text, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > DEEPEST_NESTING:
                raise LimitError(f"{file} is nested over {DEEPEST_NESTING} deep, which is the limit for a data.yaml")
        return yaml.load(text, yaml.BaseLoader)  # an alias is not copied, and the schema never descends into it
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from None


def read_manifest(file: str, tree: Tree) -> YoloManifest:
    """Return what one YAML file says."""
    with parsing(file, "data.yaml"):
        content: dict[str, Any] = checked(yaml_in(file), dict[str, Any])
        content = {key: value for key, value in content.items() if value not in ("", "null", "None", "~")}
        fields: DataYaml = checked(content, DataYaml)
        names = fields.names if isinstance(fields.names, dict) else dict(enumerate(fields.names or ()))
        if names and fields.nc not in (None, len(names)):
            raise ValueError(f"nc is {fields.nc}, but there are {len(names)} names")
        classes = {}
        for number in sorted(names):
            with at(f"names[{number}]"):
                classes[number] = class_name(names[number])
        pose = pose_of(fields)
        entries: dict[str, str | list[str]] = {}
        for key in content.keys() & SPLIT_NAMES.keys():
            entries |= checked({key: content[key]}, dict[str, str | list[str]])

    places = Places(tree, file, fields.path)
    images_by_split: dict[str, list[str]] = {}
    notes = []
    for key, paths in sorted(entries.items()):
        for path in [paths] if isinstance(paths, str) else paths:
            images = places.images_at(path)
            if not images and SPLIT_NAMES[key] == "train" and len(tree.files) == len(tree.all_images):
                raise DataError(f"{file} has `{key}: {path:.200}`, but there are no such images in {tree.root}")
            if not images:
                notes.append(f"{file} has `{key}: {path:.200}`, but there are no such images")
            images_by_split.setdefault(SPLIT_NAMES[key], []).extend(images)
    return YoloManifest(file, classes, resolved(images_by_split), places.lists, pose, notes)


def pose_of(fields: DataYaml) -> Pose | None:
    """Return the keypoints that a file declares. They are named only if every class has the same names."""
    if not fields.kpt_shape:
        return None
    count, width = fields.kpt_shape
    if width not in (2, 3) or not 0 < count <= MOST_POINTS:
        raise ValueError(f"kpt_shape is [{count}, {width}], and not up to {MOST_POINTS:,} points of 2 or 3 numbers")
    lists = list(fields.kpt_names.values()) if isinstance(fields.kpt_names, dict) else [fields.kpt_names or []]
    if not lists or not lists[0] or any(names != lists[0] for names in lists):
        return Pose.numbered(count, width)
    if len(lists[0]) != count:
        raise ValueError(f"kpt_shape has {count} points, but kpt_names has {len(lists[0])}")
    return Pose(distinct_names(lists[0]), width)


class Places:
    """Finds the folders and lists that a data.yaml `file` names, from its key `path` on, and only inside the tree.

    Attributes:
        lists: The text files that have been read.
    """

    def __init__(self, tree: Tree, file: str, path: str) -> None:
        self.tree = tree
        self.folder = nfc_normalized("/".join(tree.steps(file)))
        self.path = path
        self.lists: list[str] = []
        self._images = sorted((tree.relative(image), image) for image in tree.files)
        all_steps = set(map(tree.steps, tree.files))
        self._folders = {
            nfc_normalized("/".join(steps[: depth + 1])) for steps in all_steps for depth in range(len(steps))
        }
        self._folders_in_any_case = {folder.casefold(): folder for folder in sorted(self._folders)}
        self._text_files = {tree.relative(other): other for other in tree.others if other.lower().endswith(".txt")}

    def images_at(self, entry: str) -> list[str]:
        """Return the images in a folder or a list.

        Its path often starts on the machine that wrote it, or with Roboflow's "../". So its first names are dropped one
        by one, until the rest is found beside the YAML file or in the root.
        """
        names = nfc_normalized(posixpath.join(self.path, entry).replace("\\", "/")).split("/")
        for start in range(len(names)):
            for base in (self.folder, ""):
                path = posixpath.normpath(posixpath.join(base, *names[start:]))
                if path in self._text_files:
                    self.lists.append(self._text_files[path])
                    return images_listed_in(self._text_files[path], self.tree)
                if any(names[start:]) and (images := self._images_under(self._as_spelt(path))):
                    return images
        return []

    def _as_spelt(self, folder: str) -> str:
        """Return a folder's path in the letter case that it has here, which on Windows and macOS does not matter."""
        return folder if folder in self._folders else self._folders_in_any_case.get(folder.casefold(), folder)

    def _images_under(self, folder: str) -> list[str]:
        """Return the images under a folder, given by its path from the root."""
        if folder == ".":
            return self.tree.files
        first = bisect.bisect(self._images, (f"{folder}/",))
        last = bisect.bisect(self._images, (f"{folder}0",))  # "0" follows "/"
        return [image for _, image in self._images[first:last]]
