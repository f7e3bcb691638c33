"""Reads boxes and polygons in YOLO's format: a text file for each image, with a line for each object.

Coordinates are fractions of the image's width and height. A data.yaml file may name the classes and split folders.
"""

import re
from typing import NamedTuple

from tipe.data.files.annotations.common import (
    Annotated,
    Annotations,
    Mark,
    bounding_box,
    class_name,
    finite_floats,
    parsing,
)
from tipe.data.files.columns import SPLIT_BY_WORD
from tipe.data.sources.tree import Tree, text_of
from tipe.errors import DataError
from tipe.support.files import reading

YAML_SUFFIXES = (".yaml", ".yml")
CLASS_LIST_NAMES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")  # files with a class on each line
BOX_LINE = re.compile(rb"\W*\d+(\.0*)?([ \t]+[-+.\deE]+){4}")  # a class number, and four more numbers
MAX_RELATIVE_COORDINATE = 2  # anything larger is in pixels


class YoloConfig(NamedTuple):
    """What the files beside YOLO's labels say about the data set.

    Attributes:
        classes: The name of each class number. Empty if no file names them.
        split_by_folder: The split that a folder is for, by the last two names in its path, such as "images/val".
        files: The files that said so.
    """

    classes: dict[int, str]
    split_by_folder: dict[str, str]
    files: list[str]


def yolo(tree: Tree) -> Annotations | None:
    """Return the annotations in a folder's YOLO files, or None if no image has a .txt file that starts with a box.

    `tree` lists the folder's files: `others` are those that are not images, and `only` is the label file that the user
    named, if any. For YOLO, that can only be the data.yaml file.
    """
    if tree.only and tree.only.suffix.lower() not in YAML_SUFFIXES:
        return None
    files = [file for file in tree.others if file.lower().endswith(".txt") and tree.image_for(file)]
    if not any(map(starts_with_a_box, files)):
        return None
    config = find_config(tree)
    items = []
    for file in files:
        with parsing(file, "YOLO text"):
            lines = [line for line in text_of(file).splitlines() if line.strip()]
            marks = [parse_line(finite_floats(line.split()), config.classes) for line in lines]
        image = str(tree.image_for(file))
        # The image's folders below the root, as in "/images/val/". The slashes let only whole names match.
        image_folder = "/".join(["", *tree.steps(image), ""])
        split = next((split for folder, split in config.split_by_folder.items() if f"/{folder}/" in image_folder), None)
        items.append(Annotated(file, image, marks, part=split))
    classes = tuple(dict.fromkeys(config.classes.values()))
    return Annotations("YOLO", items, [*files, *config.files], classes, is_relative=True)


def starts_with_a_box(file: str) -> bool:
    """Return whether a UTF-8 or UTF-16 text file starts with a class number and four coordinates."""
    with reading(file) as stream:
        start = stream.read(200).replace(b"\0", b"")
    return bool(BOX_LINE.match(start))


def find_config(tree: Tree) -> YoloConfig:
    """Return the classes and splits in a folder's YAML file, or else the classes in a list such as classes.txt."""
    if tree.only:  # the user named this file
        yaml_file: str | None = str(tree.only)
    else:
        yaml_file = tree.named("data.yaml", "data.yml") or next(iter(tree.label_files(*YAML_SUFFIXES)), None)
    config = read_data_yaml(yaml_file) if yaml_file else YoloConfig({}, {}, [])
    if config.classes:
        return config
    class_list = tree.named(*CLASS_LIST_NAMES)
    if not class_list:
        return config
    names = map(class_name, text_of(class_list).strip().splitlines())
    return YoloConfig(dict(enumerate(names)), config.split_by_folder, [*config.files, class_list])


def read_data_yaml(file: str) -> YoloConfig:
    """Return the classes and splits in a data.yaml file. A YAML file without the key "names" gives an empty config."""
    import yaml

    try:
        content = yaml.load(text_of(file), yaml.BaseLoader)  # other loaders would make False of a class called `no`
    except yaml.YAMLError as error:
        raise DataError(f"{file} is not valid YAML: {error}") from None
    if not isinstance(content, dict) or "names" not in content:
        return YoloConfig({}, {}, [])
    with parsing(file, "data.yaml"):
        names = content["names"] if isinstance(content["names"], dict) else dict(enumerate(content["names"]))
        if "kpt_shape" in content:
            raise ValueError("it has key points, which tipe does not read")
        split_by_folder = {}  # by the last two names in a folder's path, such as "images/val"
        split_keys = [key for key in content if key in SPLIT_BY_WORD]
        for key in sorted(split_keys, key=lambda key: key == "train"):  # train comes last, and wins a shared folder
            paths = [content[key]] if isinstance(content[key], str) else content[key]
            for path in paths:
                folder_names = re.findall(r"[^/\\]*[^/\\.]", path)  # without "." and ".."
                if folder_names:
                    split_by_folder["/".join(folder_names[-2:])] = SPLIT_BY_WORD[key]
        classes = {int(number): class_name(name) for number, name in names.items()}
    return YoloConfig(classes, split_by_folder, [file])


def parse_line(values: tuple[float, ...], classes: dict[int, str]) -> Mark:
    """Return the object that the numbers on one line of a YOLO file describe.

    The first is the class number. The rest are a box's centre x, centre y, width and height, perhaps with a score, or
    else the x and y of each of a polygon's three or more points. Without `classes`, the class is named by its number.
    """
    is_box = len(values) in (5, 6)
    is_polygon = len(values) > 6 and len(values) % 2 == 1
    if not (is_box or is_polygon) or not values[0].is_integer() or (classes and values[0] not in classes):
        raise ValueError(f"{values!r:.80} is not one of the {len(classes) or ''} classes with a box or a polygon")
    class_number = int(values[0])
    coordinates = values[1:]
    if max(coordinates) > MAX_RELATIVE_COORDINATE:
        raise ValueError(f"{values!r:.80} is in pixels, and not in fractions of the image's sides")
    name = classes.get(class_number, str(class_number))
    if is_polygon:
        return Mark(name, bounding_box(coordinates), outline=[coordinates])
    x, y, width, height = coordinates[:4]
    return Mark(name, (x - width / 2, y - height / 2, x + width / 2, y + height / 2))
