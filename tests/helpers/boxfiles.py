"""Pictures of discs and squares, and their boxes in each format that annotation tools write."""

import json

import numpy as np
from PIL import Image, ImageDraw

from tests.helpers.datafiles import put, write_csv, write_picture

NAMES = ("disc", "square")


def scene(number, size=(96, 64), count=3, sides=(14, 24), cell=32):
    """A picture, and rows of left, top, right, bottom and class. Each object has a `cell` of a grid to itself."""
    random, across = np.random.default_rng(number), size[0] // cell
    picture = Image.fromarray(random.integers(60, 100, size[::-1], np.uint8)).convert("RGB")
    pen, rows = ImageDraw.Draw(picture), []
    for place in random.choice(across * (size[1] // cell), count, replace=False):
        side, kind = int(random.integers(*sides)), int(random.integers(2))
        left, top = (int(cell * start + random.integers(cell - side)) for start in divmod(place, across)[::-1])
        (pen.ellipse, pen.rectangle)[kind]((left, top, left + side - 1, top + side - 1), ("#f84", "#4af")[kind])
        rows.append([left, top, left + side, top + side, kind])
    return picture, rows


def voc_text(rows, size=(96, 64), more=""):
    objects = (
        f"<object><name>{NAMES[kind]}</name>{more}<bndbox><xmin>{a}</xmin><ymin>{b}</ymin><xmax>{c}</xmax>"
        f"<ymax>{d}</ymax></bndbox></object>"
        for a, b, c, d, kind in rows
    )
    stated = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation>{stated}{''.join(objects)}</annotation>".encode()


def voc(root, scenes, parts):
    for number, (picture, rows) in enumerate(scenes):
        write_picture(f"{root}/JPEGImages/{number}.png", picture, compress_level=1)
        put(f"{root}/Annotations/{number}.xml", voc_text(rows, picture.size))
    for part in set(parts):
        put(f"{root}/ImageSets/Main/{part}.txt", "".join(f"{i}\n" for i, p in enumerate(parts) if p == part).encode())


def coco_content(scenes):
    """Its ids are not consecutive. `scenes` is by number."""
    boxes = [(number, row) for number, (_, rows) in scenes.items() for row in rows]
    return {
        "images": [
            {"id": 7 * number, "file_name": f"{number}.png", "width": picture.width, "height": picture.height}
            for number, (picture, _) in scenes.items()
        ],
        "categories": [{"id": 3 + 5 * kind, "name": name} for kind, name in enumerate(NAMES)],
        "annotations": [
            {"id": i + 1, "image_id": 7 * number, "category_id": 3 + 5 * kind, "bbox": [a, b, c - a, d - b]}
            for i, (number, (a, b, c, d, kind)) in enumerate(boxes)
        ],
    }


def coco(root, scenes, parts):
    for number, (picture, _) in enumerate(scenes):
        write_picture(f"{root}/{parts[number]}2017/{number}.png", picture)
    for part in set(parts):
        content = coco_content({i: scene for i, scene in enumerate(scenes) if parts[i] == part})
        put(f"{root}/annotations/instances_{part}2017.json", json.dumps(content).encode())


def yolo(root, scenes, parts):
    for number, (picture, rows) in enumerate(scenes):
        write_picture(f"{root}/images/{parts[number]}/{number}.png", picture)
        spans = (np.divide([(a + c) / 2, (b + d) / 2, c - a, d - b], picture.size * 2) for a, b, c, d, _ in rows)
        lines = (f"{row[4]} {' '.join(f'{x:.6f}' for x in span)}\n" for row, span in zip(rows, spans, strict=True))
        put(f"{root}/labels/{parts[number]}/{number}.txt", "".join(lines).encode())
    put(f"{root}/data.yaml", b"train: images/train\nval: images/val\nnames:\n  0: disc\n  1: square\n")


def labelme(root, scenes, parts):
    for number, (picture, rows) in enumerate(scenes):
        write_picture(f"{root}/{parts[number]}/{number}.png", picture)
        shapes = [{"label": NAMES[k], "shape_type": "rectangle", "points": [[c, b], [a, d]]} for a, b, c, d, k in rows]
        put(f"{root}/{parts[number]}/{number}.json", json.dumps({"shapes": shapes, "imagePath": "x.png"}).encode())


def table(root, scenes, parts):
    lines = [["filename", "class", "xmin", "ymin", "xmax", "ymax", "split"]]
    for number, (picture, rows) in enumerate(scenes):
        write_picture(f"{root}/images/{number}.png", picture)
        cells = [[NAMES[row[4]], *map(str, row[:4])] for row in rows] or [[""] * 5]
        lines += [[f"{number}.png", *row, parts[number]] for row in cells]
    write_csv(f"{root}/boxes.csv", lines)


FORMATS = (voc, coco, yolo, labelme, table)
