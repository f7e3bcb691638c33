"""Writes small sets of noise in any arrangement, and reads back what tipe made of them."""

import csv
import io
import json
import zlib
from pathlib import Path

import numpy as np

from tests.helpers.datafiles import put, write_picture

SIDE = 64
BOX_LINE = "0 0.5 0.5 0.25 0.25\n"
BOX = [24, 24, 40, 40]


def images(*names, size=SIDE):
    """Each is different noise, under set/."""
    for name in names:
        write_picture(
            f"set/{name}",
            np.random.default_rng(zlib.crc32(name.encode())).integers(256, size=(size, size, 3), dtype=np.uint8),
        )
    return list(names)


def numbered(pattern, count=6):
    return images(*(pattern.format(number) for number in range(count)))


def text(name, content):
    put(f"set/{name}", (content if isinstance(content, str) else json.dumps(content)).encode())


def mask(name, *boxes, value=255):
    pixels = np.zeros((SIDE, SIDE), np.uint8)
    for left, top, right, bottom in boxes:
        pixels[top:bottom, left:right] = value
    write_picture(f"set/{name}", pixels)


def yolo(pattern, count=6, lines=BOX_LINE):
    names = numbered(pattern, count)
    for name in names:
        text(Path(name.replace("images", "labels")).with_suffix(".txt"), lines)
    return names


def coco_content(names, *objects):
    objects = objects or [{"bbox": [24, 24, 16, 16]}]
    return {
        "images": [{"id": i, "file_name": name, "width": SIDE, "height": SIDE} for i, name in enumerate(names)],
        "categories": [{"id": 1, "name": "nut"}],
        "annotations": [{"image_id": i, "category_id": 1} | one for i in range(len(names)) for one in objects],
    }


def labelme(*shapes, **more):
    for name in numbered("{}.png"):
        text(
            name.replace("png", "json"),
            {"shapes": shapes, "imagePath": name, "imageWidth": SIDE, "imageHeight": SIDE} | more,
        )


def corners(left, top, right, bottom):
    return [[left, top], [right, top], [right, bottom], [left, bottom]]


def files_by_split(data):
    """Their paths from set/. A set without splits has only "all"."""
    parts = {"all": data.unsplit} if data.unsplit else data.parts
    return {
        name: sorted(Path(file).relative_to("set").as_posix() for file in part.files) for name, part in parts.items()
    }


def sizes(data):
    return {name: len(files) for name, files in files_by_split(data).items()}


def first_boxes(data):
    """The first training image's boxes, as [class name, left, top, right, bottom]."""
    return [[data.classes[int(row[4])], *row[:4]] for row in data.train.labels[0].tolist()]


def first_counts(data):
    """The pixels of each class in the first training mask, and of "ignored" if there are any."""
    values, counts = np.unique(data.train.labels[0], return_counts=True)
    return {
        "ignored" if value == 255 else data.classes[value]: count for value, count in zip(values, counts, strict=True)
    }


def table(rows):
    content = io.StringIO()
    csv.writer(content).writerows(rows)
    return content.getvalue()


def write_cvat(shapes):
    entries = [
        f'<image id="{number}" name="{Path(name).name}" subset="{["Train", "Test"][number > 3]}" '
        f'width="64" height="64">'
        f"{shapes.format(['odd', 'even'][number % 2 == 0])}</image>"
        for number, name in enumerate(numbered("images/{}.png"))
    ]
    labels = "<meta><job><labels><label><name>nut</name></label><label><name>bolt</name></label></labels></job></meta>"
    text("annotations.xml", f"<annotations><version>1.1</version>{labels}{''.join(entries)}</annotations>")


def write_studio(form, *values, key="label"):
    size = {"original_width": SIDE, "original_height": SIDE}
    addresses = [
        f"/data/upload/1/0a1b2c3d-{Path(name).name}".replace(" ", "%20") for name in numbered("images/my {}.png")
    ]
    if form == "JSON":
        annotations = [{"result": [size | {"value": value} for value in values]}, {"result": [], "was_cancelled": True}]
        text("export.json", [{"data": {"image": address}, "annotations": annotations} for address in addresses])
        return
    regions = [size | value for value in values]
    records = [{"annotation_id": 1, "annotator": 1, "image": address, key: regions} for address in addresses]
    if form == "JSON-MIN":
        text("export.json", records)
    else:
        text("export.csv", table([records[0], *((record | {key: json.dumps(regions)}).values() for record in records)]))
