"""How the time of `tipe inspect` grows with a set's size, and how quickly it refuses outsized files."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import openpyxl
from PIL import Image

from benchmarks.report import heading, row

RANDOM = np.random.default_rng(0)


def put(path: Path, content: np.ndarray | str | dict) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        Image.fromarray(content).save(path, compress_level=1)
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content))


def noise(height: int = 32, width: int = 32) -> np.ndarray:
    return RANDOM.integers(256, size=(height, width), dtype=np.uint8)


def coco_file(names: list[str], boxes: int = 1, side: int = 32) -> dict:
    entries = [
        {"image_id": i, "category_id": 1, "bbox": [j % 20, 1, 9, 9]} for i in range(len(names)) for j in range(boxes)
    ]
    images = [{"id": i, "file_name": name, "width": side, "height": side} for i, name in enumerate(names)]
    return {"images": images, "categories": [{"id": 1, "name": "nut"}], "annotations": entries}


def coco_clips(root: Path, count: int, boxes: int = 1) -> None:
    names = [f"clip{number // 4}/{number % 4}.png" for number in range(count)]
    for name in names:
        put(root / "images" / name, noise())
    put(root / "annotations/instances.json", coco_file(names, boxes))


def yolo_clips(root: Path, count: int) -> None:
    for number in range(count):
        put(root / f"clip{number // 4}/images/{number % 4}.png", noise())
        put(root / f"clip{number // 4}/labels/{number % 4}.txt", "0 0.5 0.5 0.2 0.2\n")


def class_folders(root: Path, count: int) -> None:
    for number in range(count):
        put(root / f"class{number // 4}/{number % 4}.png", noise())


def masks(root: Path, count: int, height: int = 32, width: int = 32) -> None:
    for number in range(count):
        split = "val" if number % 5 == 0 else "train"
        put(root / f"{split}/images/{number}.png", noise(height // 4, width // 4).repeat(4, 0).repeat(4, 1))
        put(root / f"{split}/masks/{number}.png", (noise(8, 16) % 19).repeat(height // 8, 0).repeat(width // 16, 1))


def yaml_file(content: str) -> Callable[[Path], None]:
    def write(root: Path) -> None:
        yolo_clips(root, 4)
        put(root / "data.yaml", content)

    return write


def workbook(more: bytes, times: int = 1) -> Callable[[Path], None]:
    def write(root: Path) -> None:
        put(root / "a.png", noise())
        book = openpyxl.Workbook()
        book.active.append(["a.png", "cat"])
        book.save(root.parent / "small.xlsx")
        with zipfile.ZipFile(root.parent / "small.xlsx") as small, zipfile.ZipFile(root / "a.xlsx", "w", 8) as large:
            for part in small.namelist():
                start, end, rest = small.read(part).partition(b"</sheetData>")
                with large.open(part, "w") as file:
                    file.writelines([start, *[more] * (times if end else 0), end, rest])

    return write


def huge_coco(root: Path) -> None:
    put(root / "a.png", noise())
    put(root / "a.json", coco_file(["a.png"], side=40_000))


GROWING = {
    "COCO, a folder for each 4 images": (coco_clips, 2900),
    "YOLO, likewise": (yolo_clips, 2900),
    "A class for each 4 images": (class_folders, 2900),
    "Small masks": (masks, 2900),
    "Masks of 2048x1024": (lambda root, count: masks(root, count, 1024, 2048), 50),
    "Boxes, on 40 images": (lambda root, count: coco_clips(root, 40, count // 40), 40_000),
}
ALIASES = "a0: &a0 [x, x, x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 4)}]\n" for n in range(22))
OUTSIZED = {
    "YAML aliases": yaml_file(ALIASES + "names: *a22\n"),
    "YAML nested 1,000 deep": yaml_file("names: " + "[" * 1000 + "]" * 1000),
    "A cell in column XFD": workbook(b'<row r="9"><c r="XFD9"><v>1</v></c></row>'),
    "A cell in row 200,000,000": workbook(b'<row r="200000000"><c r="A200000000"><v>1</v></c></row>'),
    "A workbook of 200 MB": workbook(b"<row><c><v>1</v></c></row>" * 1000, 7700),
    "COCO that states 40,000 by 40,000": huge_coco,
}


def inspected(write: Callable[..., None], *arguments: int) -> tuple[float, float, int]:
    """Return the seconds, peak megabytes and exit status of `tipe inspect` on a new set, with an empty cache."""
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder, "set"), *arguments)
        command = [sys.executable, "-m", "tipe", "inspect", Path(folder, "set")]
        start = time.perf_counter()
        environment = os.environ | {"TIPE_CACHE": f"{folder}/cache"}
        process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        return time.perf_counter() - start, usage.ru_maxrss / 1000, os.waitstatus_to_exitcode(status)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    heading(["refused", "s", "MB"])  # first, since a child's peak memory starts from this process's
    for name, write in OUTSIZED.items():
        seconds, megabytes, status = inspected(write)
        assert status == 1, name
        row(name, seconds, megabytes)
    print()
    heading(["set", "count", "s", "s for ten times as many"])
    for name, (write, count) in GROWING.items():
        (small, _, first_status), (large, _, second_status) = (inspected(write, size) for size in (count, 10 * count))
        assert first_status == second_status == 0, name
        row(name, count, small, large)


if __name__ == "__main__":
    main()
