"""Reads the files in which annotation tools name the values in their masks."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import msgspec

from tipe.data.files import sheet
from tipe.data.raw import clean_name
from tipe.data.sources.tree import Tree, text_of
from tipe.errors import DataError

BACKGROUND = "background"
COLOUR = 1 << 32  # added to 0xRRGGBB, so that one integer can stand for either a colour or a plain value in a mask

Names = dict[str, int]  # each class, in the export's order, with its value in the masks or COLOUR + 0xRRGGBB
Value = Annotated[int, msgspec.Meta(ge=-1, lt=COLOUR // 2)]
Level = Annotated[int, msgspec.Meta(ge=0, le=255)]


class NnUnetFile(msgspec.Struct):
    """nnU-Net's dataset.json. Its `labels` are {"liver": 1}, {"1": "liver"}, or regions such as {"organ": [1, 2]}."""

    labels: dict[str, Value | str | list[Value]] = {}
    regions_class_order: list[Value] | None = None


def numbered_after_background(classes: Iterable[str]) -> Names:
    """Return a number for each class, counting from 1, with the background as 0."""
    others = [name for name in classes if name.strip("_") != BACKGROUND]
    if len(others) >= 255:
        raise DataError(f"there are {len(others):,} classes besides the background, but masks can have only 254")
    return {name: number for number, name in enumerate([BACKGROUND, *others])}


def name_files(tree: Tree) -> list[str]:
    """Return CVAT's labelmap.txt, labelme's class_names.txt, nnU-Net's dataset.json or Roboflow's tables."""
    tables = [file for file in tree.named("_classes.csv") if text_of(file).lower().startswith("pixel value")]
    return tree.named("labelmap.txt", "class_names.txt", "dataset.json")[:1] or tables


def read_class_names(tree: Tree) -> Names:
    """Return each class's value in the masks, or nothing if no file names them."""
    names: Names | None = None
    for file in name_files(tree):
        reader = {".json": names_in_json, ".csv": names_in_table}.get(os.path.splitext(file)[1].lower(), names_in_lines)
        try:
            its_names = reader(file)
        except (ValueError, RecursionError, msgspec.MsgspecError) as error:
            raise DataError(f"{file} does not name the masks' values as its tool does: {error!s:.300}") from None
        if names not in (None, its_names):
            raise DataError(f"{name_files(tree)[0]} and {file} name the masks' values differently")
        names = its_names
    return names or {}


def names_in_json(file: str) -> Names:
    """Return the classes in nnU-Net's dataset.json. A region gets the value that nnU-Net's own predictions give it."""
    content = msgspec.convert(json.loads(text_of(file)), NnUnetFile)
    if any(isinstance(value, list) for value in content.labels.values()):
        regions = [name for name, value in content.labels.items() if value != 0 and name != "ignore"]
        if len(content.regions_class_order or ()) != len(regions):
            raise ValueError("regions_class_order must have a value for each region")
        plain = {name: value for name, value in content.labels.items() if name not in regions}
        content.labels = plain | dict(zip(regions, content.regions_class_order or (), strict=True))
    pairs = [
        (value, key) if key.isdecimal() and isinstance(value, str) else (key, value)
        for key, value in content.labels.items()
    ]
    return {clean_name(name): msgspec.convert(value, Value, strict=False) for name, value in pairs}


def names_in_table(file: str) -> Names:
    """Return the classes in Roboflow's table, which has a pixel value and a name on each line after the first."""
    with sheet.open_rows(Path(file)) as (rows, _):
        cells = [[cell.strip() for cell in row] for _, row in rows]
    pairs = msgspec.convert(cells[1:], list[tuple[Value, str]], strict=False)
    return {clean_name(name): value for value, name in pairs}


def names_in_lines(file: str) -> Names:
    """Return the classes in a text with one to a line: CVAT's "name:red,green,blue", or labelme's names in order."""
    lines = [clean_name(line) for line in text_of(file).splitlines() if line.strip() and not line.startswith("#")]
    if not all(":" in line for line in lines):
        classes = [BACKGROUND if line == "_background_" else line for line in lines if line != "__ignore__"]
        return {name: number for number, name in enumerate(classes)}
    names = {}
    for line in lines:
        name, colour = line.split(":")[:2]
        try:
            rgb = msgspec.convert(colour.replace(" ", "").split(","), tuple[Level, Level, Level], strict=False)
        except msgspec.ValidationError:
            raise ValueError(f"the colour of {name!r} is {colour!r}, and not three levels from 0 to 255") from None
        names[name] = COLOUR + int.from_bytes(rgb)
    return names
