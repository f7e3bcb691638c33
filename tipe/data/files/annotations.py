"""Boxes and outlines as annotation tools export them. Each function reads one format, or gives None."""

import contextlib
import json
import math
import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from tipe.data.dataset import COUNTS, CROWD, DIFFICULT
from tipe.data.files import sheet
from tipe.data.files.columns import SPLIT_WORDS, plain
from tipe.data.files.predicted import are_predicted_boxes
from tipe.data.images.decoding import SIDEWAYS, Header
from tipe.data.labels.values import warn_of_spellings
from tipe.data.raw import composed, natural
from tipe.data.sources.tree import Tree, left_out, split_in, text_of
from tipe.errors import DataError
from tipe.support.files import reading
from tipe.support.text import counted

DRAWN = "_boxes.jpg"  # the end of the name of a picture that `predict` has drawn on
# A table's headings, without their spaces and underscores.
CORNERS = [("xmin", "ymin", "xmax", "ymax"), ("x1", "y1", "x2", "y2"), ("left", "top", "right", "bottom")]
SPANS = [
    (x, y, *sides)
    for x, y in [("x", "y"), ("xmin", "ymin"), ("left", "top")]
    for sides in [("w", "h"), ("width", "height")]
]
SPANS += [("bboxx", "bboxy", "bboxwidth", "bboxheight")]
TITLES = 20  # rows, which may come before them
SIZES = [("imagewidth", "imageheight"), ("width", "height")]
FILES = ("filename", "file", "image", "imagename", "imageid", "imagepath", "filepath", "path")
NAMES = ("class", "label", "classname", "labelname", "category", "name")


class Mark(NamedTuple):
    """An object. Its `box` is left, top, right and bottom. Its `outline` is polygons, or COCO's run lengths."""

    name: str
    box: tuple[float, ...]
    kind: int = COUNTS
    outline: Any = None


class Annotated(NamedTuple):
    """What a `source` says of one picture, which is None if it is missing. `size` is its stated width and height."""

    source: str
    picture: str | None
    marks: list[Mark]
    size: tuple[float, ...] | None = None
    part: str | None = None
    is_predicted: bool = False  # whether tipe wrote the marks, and nobody has corrected them


class Annotations(NamedTuple):
    format: str
    items: list[Annotated]
    files: list[str]  # that were read
    classes: tuple[str, ...] = ()  # in the export's order, if it has one
    is_relative: bool = False  # whether boxes are in shares of the picture's sides

    @property
    def marks(self) -> list[Mark]:
        return [mark for item in self.items for mark in item.marks]

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.classes or tuple(sorted({mark.name for mark in self.marks}, key=natural))

    @property
    def used(self) -> list[str]:
        return [*self.files, *(item.picture for item in self.items if item.picture)]


def placed(found: Annotations, tree: Tree, list_folder: str) -> list[Annotated]:
    """Those that have a picture, each with its part."""
    for file in tree.ending(*{os.path.splitext(file)[1].lower() for file in found.files} - {".txt"}, ".yaml"):
        if not os.path.getsize(file):
            raise DataError(f"{file} is empty, as after an export that failed; export it again, or remove it")
    warn_of_spellings(found.class_names)
    left_out("label", "without a picture", [item.source for item in found.items if not item.picture])
    items: dict[str, Annotated] = {}
    for item in sorted(found.items, key=lambda item: item.part is None):  # a file of all may lie beside the parts' own
        if item.picture and items.setdefault(item.picture, item).marks != item.marks:
            raise DataError(f"{items[item.picture].source} and {item.source} say different things of {item.picture}")
    if not items:
        raise DataError(
            f"no picture in {tree.root} is named as in {found.items[0].source}. "
            "Give a folder that holds both the labels and their images"
        )
    folders = set(map(os.path.dirname, items))
    bare = [file for file in tree.files if file not in items and os.path.dirname(file) in folders]
    left_out(
        "picture",
        "without labels (an empty label file would make it background)",
        [f for f in bare if not f.endswith(DRAWN)],
    )
    pictures = sorted(items, key=natural)
    has_splits = any(item.part == "train" for item in items.values())
    parts = [items[file].part or "train" for file in pictures] if has_splits else tree.splits_for(pictures, list_folder)
    return [items[file]._replace(part=part) for file, part in zip(pictures, parts, strict=True) if part]


def is_stored(size: tuple[float, ...] | None, header: Header, orientation: str | None) -> bool | None:
    """Whether labels for that width and height lie on a turned photo's stored pixels. None if nothing tells."""
    if header.orientation == 1:
        return False
    if header.orientation in SIDEWAYS and size and size[0] != size[1] and sorted(size) == sorted(header.size):
        return size == header.size
    return None if orientation is None else orientation == "stored"


def doubt_of_turns(files: list[str], what: str) -> list[str]:
    """A note, if there are such photos."""
    text = (
        f"{counted(len(files), 'photo')} with an EXIF turn, such as {files[:1]}: their {what} are taken to lie on the "
        "upright photo. If preview.png shows them misplaced, give --orientation stored"
    )
    return [text] if files else []


@contextlib.contextmanager
def understood(file: object, kind: str) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, ElementTree.ParseError, RecursionError) as error:
        raise DataError(f"{file} is not valid {kind}: {type(error).__name__}: {error!s:.200}") from None


def numbers(values: Any) -> tuple[float, ...]:
    found = tuple(map(float, values))
    if not all(map(math.isfinite, found)):
        raise ValueError("a coordinate is missing, or is no finite number")
    return found


def name_of(value: object) -> str:
    if not (name := composed("" if value is None else str(value)).strip()):
        raise ValueError("an object has no class")
    return name


def bounds(points: tuple[float, ...]) -> tuple[float, ...]:
    """Of x, y, x, y..."""
    return min(points[::2]), min(points[1::2]), max(points[::2]), max(points[1::2])


def mentions(file: str, *words: str) -> bool:
    """In UTF-8 or UTF-16. So a damaged label file is an error, and a file of another kind is passed over."""
    with reading(file) as stream:
        content = stream.read().replace(b"\0", b"")
    return all(word.encode() in content for word in words)


def voc(tree: Tree) -> Annotations | None:
    items = []
    for file in (file for file in tree.ending(".xml") if mentions(file, "<annotation")):
        with understood(file, "Pascal VOC XML"), reading(file) as stream:
            if (root := ElementTree.parse(stream).getroot()).tag != "annotation":
                continue
            marks = [voc_mark(entry) for entry in root.findall("object")]
            width, height = numbers(root.findtext(f"size/{side}") or 0 for side in ("width", "height"))
        is_predicted = are_predicted_boxes(root)
        # tipe numbers the files of images with one name, so only the path tells whose they are.
        stated = tree.image_for(file, root.findtext("path")) if is_predicted else None
        picture = stated or tree.image_for(file) or tree.image_for(file, root.findtext("filename"))
        size = (width, height) if width and height else None
        items.append(Annotated(file, picture, marks, size, is_predicted=is_predicted))
    return Annotations("Pascal VOC", items, [item.source for item in items]) if items else None


def voc_mark(entry: ElementTree.Element) -> Mark:
    if entry.find("bndbox") is None:  # Roboflow's polygons
        box = bounds(numbers(corner.text for corner in entry.findall("polygon/*")))
    else:
        box = numbers(entry.findtext(f"bndbox/{edge}") for edge in CORNERS[0])
    is_difficult = (entry.findtext("difficult") or "").strip().lower() in ("1", "true")
    return Mark(name_of(entry.findtext("name")), box, DIFFICULT if is_difficult else COUNTS)


def coco(tree: Tree) -> Annotations | None:
    items, files, names = [], [], dict[str, None]()
    for file in (file for file in tree.ending(".json") if mentions(file, '"images"', '"categories"')):
        if re.match("person_keypoints|captions", os.path.basename(file)):
            continue
        with understood(file, "COCO JSON"):
            content = json.loads(text_of(file))
            classes = {entry["id"]: name_of(entry["name"]) for entry in content["categories"]}
            marks: dict[Any, list[Mark]] = {image["id"]: [] for image in content["images"]}
            if len(marks) < len(content["images"]):
                raise ValueError("two images have the same id")
            for entry in content.get("annotations", ()):
                marks[entry["image_id"]].append(coco_mark(entry, classes[entry["category_id"]]))
            if "annotations" not in content:
                continue
            for image in content["images"]:
                size = (float(image["width"]), float(image["height"])) if image.get("width") else None
                picture, part = tree.image_for(file, image["file_name"]), split_in(Path(file).stem)
                items.append(Annotated(f"{image['file_name']} in {file}", picture, marks[image["id"]], size, part))
        files.append(file)
        names |= dict.fromkeys(classes.values())
    used = {mark.name for item in items for mark in item.marks}  # Roboflow adds a category for the whole set
    return Annotations("COCO", items, files, tuple(name for name in names if name in used)) if items else None


def coco_mark(entry: dict[str, Any], name: str) -> Mark:
    outline = entry.get("segmentation") or None
    outline = list(map(numbers, outline)) if isinstance(outline, list) else outline
    if entry.get("bbox"):
        left, top, width, height = numbers(entry["bbox"])
        box: tuple[float, ...] = (left, top, left + width, top + height)
    else:
        box = bounds(sum(outline or [], ()))
    return Mark(name, box, CROWD if entry.get("iscrowd") else COUNTS, outline)


def labelme(tree: Tree) -> Annotations | None:
    items = []
    for file in (file for file in tree.ending(".json") if mentions(file, '"shapes"', '"imagePath"')):
        with understood(file, "labelme JSON"):
            content = json.loads(text_of(file))
            marks = list(map(labelme_mark, content["shapes"]))
            size = (float(content["imageWidth"]), float(content["imageHeight"])) if content.get("imageWidth") else None
            items.append(
                Annotated(file, tree.image_for(file) or tree.image_for(file, content["imagePath"]), marks, size)
            )
    return Annotations("labelme", items, [item.source for item in items]) if items else None


def labelme_mark(shape: dict[str, Any]) -> Mark:
    """A rectangle's corners come in the order in which they were drawn."""
    kind, points = shape.get("shape_type") or "polygon", numbers(x for point in shape["points"] for x in point)
    if kind == "circle":
        x, y, radius = *points[:2], math.dist(points[:2], points[2:])
        points = tuple(
            v
            for i in range(64)
            for v in (x + radius * math.cos(i * math.pi / 32), y + radius * math.sin(i * math.pi / 32))
        )
    elif kind not in ("polygon", "rectangle"):
        raise ValueError(f"it has a shape of the type {kind}; tipe reads rectangles, polygons and circles")
    return Mark(name_of(shape["label"]), bounds(points), COUNTS, None if kind == "rectangle" else [points])


def yolo(tree: Tree) -> Annotations | None:
    if tree.only and tree.only.suffix.lower() not in (".yaml", ".yml"):
        return None
    files = [file for file in tree.others if file.lower().endswith(".txt") and tree.image_for(file)]
    if not any(map(starts_with_a_box, files)):
        return None
    settings = tree.named("data.yaml", "data.yml") or next(iter(tree.ending(".yaml", ".yml")), None)
    names, parts, sources = yolo_settings(str(tree.only) if tree.only else settings)
    if not names and (names_file := tree.named("classes.txt", "obj.names", "classes.names", "_darknet.labels")):
        names = dict(enumerate(map(name_of, text_of(names_file).strip().splitlines())))
        sources.append(names_file)
    items = []
    for file in files:
        with understood(file, "YOLO text"):
            marks = [yolo_mark(numbers(line.split()), names) for line in text_of(file).splitlines() if line.strip()]
        path = "/".join(["", *tree.steps(picture := str(tree.image_for(file))), ""])
        items.append(
            Annotated(file, picture, marks, None, next((p for end, p in parts.items() if f"/{end}/" in path), None))
        )
    return Annotations("YOLO", items, [*files, *sources], tuple(dict.fromkeys(names.values())), is_relative=True)


def starts_with_a_box(file: str) -> bool:
    with reading(file) as stream:
        return bool(re.match(rb"\W*\d+(\.0*)?([ \t]+[-+.\deE]+){4}", stream.read(200).replace(b"\0", b"")))


def yolo_settings(file: str | None) -> tuple[dict[int, str], dict[str, str], list[str]]:
    """The classes' names; the part that each folder is for, by the end of its path; and the file, if it says any."""
    import yaml

    if not file:
        return {}, {}, []
    try:
        content = yaml.load(text_of(file), yaml.BaseLoader)  # which leaves a class called `no` as text
    except yaml.YAMLError as error:
        raise DataError(f"{file} is not valid YAML: {error}") from None
    if not isinstance(content, dict) or "names" not in content:
        return {}, {}, []
    with understood(file, "data.yaml"):
        names = content["names"] if isinstance(content["names"], dict) else dict(enumerate(content["names"]))
        if "kpt_shape" in content:
            raise ValueError("it has key points, which tipe does not read")
        folders = {
            key: [value] if isinstance(value, str) else value for key, value in content.items() if key in SPLIT_WORDS
        }
        ends = [("/".join(re.findall(r"[^/\\]*[^/\\.]", path)[-2:]), key) for key in folders for path in folders[key]]
        parts = {end: SPLIT_WORDS[key] for end, key in sorted(ends, key=lambda pair: pair[1] == "train") if end}
        return {int(number): name_of(name) for number, name in names.items()}, parts, [file]


def yolo_mark(line: tuple[float, ...], names: dict[int, str]) -> Mark:
    """A class and a box's middle and sides, perhaps with a score; or a class and a polygon."""
    if len(line) < 5 or line[0] % 1 or (len(line) > 6 and len(line) % 2 == 0) or (names and line[0] not in names):
        raise ValueError(f"{line!r:.80} is not one of the {len(names) or ''} classes with a box or a polygon")
    if max(line[1:]) > 2:
        raise ValueError(f"{line!r:.80} is in pixels, and not in shares of the picture's sides")
    name, (x, y, width, height) = names.get(int(line[0]), str(int(line[0]))), line[1:5]
    if len(line) > 6:
        return Mark(name, bounds(line[1:]), COUNTS, [line[1:]])
    return Mark(name, (x - width / 2, y - height / 2, x + width / 2, y + height / 2))


def box_table(tree: Tree) -> Annotations | None:
    """A row for each box. One without numbers stands for a picture that has none."""
    tables = {file: found for file in tree.ending(".csv", ".tsv", ".xlsx") if (found := table_items(tree, file))}
    items = [item for found in tables.values() for item in found]
    is_relative = all(max(mark.box) <= 1.01 for item in items for mark in item.marks)
    return Annotations("a table of boxes", items, list(tables), is_relative=is_relative) if items else None


def table_items(tree: Tree, file: str) -> list[Annotated]:
    items: dict[str, Annotated] = {}
    with contextlib.ExitStack() as stack:
        try:
            rows, delimiter = stack.enter_context(sheet.rows_of(Path(file)))
            firsts = ([re.sub(r"[\W_]", "", plain(cell)) for cell in cells] for _, cells in islice(rows, TITLES))
            headings = next((cells for cells in firsts if any(set(e) <= set(cells) for e in CORNERS + SPANS)), [])
        except DataError:  # it is for the reader of other tables to say why
            return []
        edges = next((edges for edges in CORNERS + SPANS if set(edges) <= set(headings)), ())
        sides = next((sides for sides in SIZES if set(sides) <= set(headings) - set(edges)), ())
        picture, label = (next((name for name in names if name in headings), "") for names in (FILES, NAMES))
        if not (edges and picture):
            return []
        if headings[:4] == ["file", "index", "label", "score"]:
            raise sheet.predictions_error(file)
        for line, cells in rows:
            row = dict.fromkeys(headings, "") | dict(zip(headings, map(str.strip, cells), strict=False))
            with understood(f"{file}, line {line},", "as a box"):
                if (name := row[picture]) not in items:
                    if row.get("split") and plain(row["split"]) not in SPLIT_WORDS:
                        raise ValueError(f"its split is {row['split']!r}, and not train, val or test")
                    part = SPLIT_WORDS.get(plain(row.get("split") or row.get("set", ""))) or split_in(Path(file).stem)
                    size = table_numbers(row, sides, delimiter)
                    items[name] = Annotated(f"{name} in {file}", tree.image_for(file, name or "?"), [], size, part)
                if box := table_numbers(row, edges, delimiter):
                    box = (*box[:2], box[0] + box[2], box[1] + box[3]) if edges in SPANS else box
                    items[name].marks.append(Mark(name_of(row[label] if label else "object"), box))
    return list(items.values())


def table_numbers(row: dict[str, str], names: tuple[str, ...], delimiter: str) -> tuple[float, ...]:
    """Empty, if all the cells are blank."""
    cells = [row[name] for name in names]
    mark = "," if delimiter != "," and any("," in cell for cell in cells) else "."
    return numbers(sheet.number(cell, mark) for cell in cells) if any(cells) else ()
