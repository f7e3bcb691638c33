"""Label files that are damaged, wrongly typed or outsized. `--fuzz-seconds` keeps the fuzzing going."""

import errno
import json
import os
import re
import stat
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from pycocotools import mask as coco

import tipe
from tests.helpers.boxfiles import voc_text
from tests.helpers.common import fuzz_rounds, unix_only
from tests.helpers.labelfiles import (
    BOX,
    coco_content,
    corners,
    labelme,
    mask,
    numbered,
    text,
    write_cvat,
    write_studio,
    yolo,
)
from tipe.data import load
from tipe.data.loading import outline
from tipe.errors import DataError, LimitError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ODD_NUMBERS = [
    "0",
    "-1",
    "0.001",
    "1e308",
    "1e999",
    "9" * 30,
    "9" * 5000,
    "4000000000",
    "9999999",
    "NaN",
    "true",
    "null",
]
ODD_VALUES = [
    *ODD_NUMBERS,
    '""',
    '"1234"',
    '"\\ud800"',
    '"\\u0000"',
    "[]",
    "[[]]",
    "[1]",
    "{}",
    '{"a": 1}',
    "[[1, 2], 3]",
]
TOKEN = re.compile(r'"[^"]*"|-?\d+\.?\d*|\[[^\[\]]*\]|\{[^{}]*\}|<[^<>]*>|\w+')


def write_coco():
    pixels = np.asfortranarray(np.tri(64, dtype=np.uint8))
    objects = [
        {"bbox": [1, 2, 30, 40], "segmentation": [[1, 2, 30, 2, 9, 40]], "iscrowd": 0},
        {"bbox": [1, 2, 30, 40], "segmentation": {"size": [64, 64], "counts": coco.encode(pixels)["counts"].decode()}},
        {"bbox": [1, 2, 30, 40], "segmentation": {"size": [64, 64], "counts": [96, 1000, 3000]}},
        {"bbox": [1, 2, 30, 40], "attributes": {"rotation": 30}},
    ]
    text("a.json", coco_content(numbered("{}.png", 2), *objects))


def write_yolo():
    yolo("images/{}.png", 3, "0 0.5 0.5 0.2 0.2\n1 0.1 0.1 0.9 0.1 0.5 0.9\n")
    text("data.yaml", "path: .\ntrain: [images]\nval: images\nnc: 2\nnames:\n  0: nut\n  1: bolt\n")


def write_voc():
    for name in numbered("{}.png", 3):
        text(name.replace("png", "xml"), voc_text([[*BOX, 0]], (64, 64), "<difficult>0</difficult>").decode())


def write_box_table():
    rows = "".join(f"{name},nut,1,2,30,40,64,64,train\n" for name in numbered("{}.png", 3))
    text("a.csv", f"file,class,xmin,ymin,xmax,ymax,width,height,split\n{rows}")


def write_named_masks(file, content):
    for name in numbered("images/{}.png", 3):
        mask(name.replace("images", "masks"), BOX, value=1)
    text(file, content)


def write_lines(file, make, separator):
    text(file, separator([json.dumps(make(name)) for name in numbered("{}.png", 3)]))


SHAPES = [
    {"label": "a", "points": corners(*BOX)[::2], "shape_type": kind, "group_id": 1}
    for kind in ("circle", "line", "rectangle")
]
PLACE = {"x": 9, "y": 9, "width": 9, "height": 9}
BRUSH = {"rle": list(bytes.fromhex("00004000391bff021300b7ffbcc02dfff3cdf000")), "brushlabels": ["b"]}
WRITERS = {
    "COCO": (write_coco, "a.json"),
    "YOLO": (write_yolo, "labels/0.txt"),
    "data.yaml": (write_yolo, "data.yaml"),
    "VOC": (write_voc, "0.xml"),
    "labelme": (lambda: labelme(*SHAPES, {"label": "b", "points": corners(*BOX)}, flags={"c": True}), "0.json"),
    "CVAT": (
        lambda: write_cvat(
            '<box label="a" xtl="1" ytl="2" xbr="9" ybr="8" rotation="9"/>'
            '<ellipse label="a" cx="9" cy="9" rx="4" ry="5"/>'
            '<mask label="b" rle="1, 2, 3" left="30" top="30" width="3" height="2"/>'
            '<polyline label="a" points="1,2;9,9"/>'
        ),
        "annotations.xml",
    ),
    "Label Studio": (
        lambda: write_studio("JSON", PLACE | {"labels": ["a"]}, {"points": corners(*BOX)}, BRUSH),
        "export.json",
    ),
    "Label Studio's CSV": (
        lambda: write_studio("CSV", PLACE | {"rotation": 5}, {"points": corners(*BOX)}),
        "export.csv",
    ),
    "Create ML": (
        lambda: write_lines(
            "a.json",
            lambda name: {"image": name, "annotations": [{"label": "a", "coordinates": PLACE}]},
            lambda lines: f"[{','.join(lines)}]",
        ),
        "a.json",
    ),
    "Hugging Face": (
        lambda: write_lines(
            "metadata.jsonl", lambda name: {"file_name": name, "objects": {"bbox": [BOX], "category": [0]}}, "\n".join
        ),
        "metadata.jsonl",
    ),
    "a table of boxes": (write_box_table, "a.csv"),
    "nnU-Net": (
        lambda: write_named_masks("dataset.json", {"labels": {"a": 0, "b": [1]}, "regions_class_order": [1]}),
        "dataset.json",
    ),
    "labelmap": (lambda: write_named_masks("labelmap.txt", "a:0,0,0::\nb:1,1,1::\n"), "labelmap.txt"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_fuzzed_label_files_are_read_or_refused_by_name(name, request):
    write, file = WRITERS[name]
    write()
    original = Path("set", file).read_text()
    tokens = [match.span() for start in range(0, len(original), 3) if (match := TOKEN.search(original, start))]
    outcomes = set()
    for random in fuzz_rounds(request, 30):
        start, end = tokens[random.integers(len(tokens))]
        odd = random.choice([*ODD_VALUES, "", original[slice(*tokens[random.integers(len(tokens))])]])
        if file.endswith(".xml") and original[start] == '"':
            odd = '"' + odd.replace('"', "") + '"'
        text(file, original[:start] + odd + original[end:])
        try:
            outline("set", {"task": random.choice([None, "segment", "detect"]), "group": "none"})
            outcomes.add("read")
        except tipe.TipeError as error:
            assert "set" in str(error) and not re.search(r"\w+Error", str(error))
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content["annotations"][1].update(bbox="1234"), r"Expected `array.*annotations\[1\]\.bbox"),
        (lambda content: content["annotations"][1].update(segmentation="a"), r"annotations\[1\]\.segmentation"),
        (lambda content: content["annotations"][1].update(image_id=99), r"annotations\[1\], the image_id 99"),
        (lambda content: content["categories"][0].pop("name"), r"field `name` - at `\$\.categories\[0\]"),
        (lambda content: content["images"][2].update(width=40_000, height=40_000), r"images\[2\], it states 40,000 by"),
    ],
)
def test_an_error_in_coco_has_its_place(change, message):
    change(content := coco_content(numbered("{}.png")))
    text("a.json", content)
    with pytest.raises(DataError, match=rf"a\.json is not valid COCO JSON: .*{message}"):
        load("set")


@pytest.mark.parametrize("counts", [[96, 1000], [5000], "0", "oooooo0", "P", "\u00e9"])
def test_run_lengths_of_another_size_never_reach_a_mask(counts):
    text("a.json", coco_content(numbered("{}.png"), {"bbox": BOX, "segmentation": {"counts": counts}}))
    with pytest.raises(DataError, match="its run lengths are not"):
        load("set", task="segment")


ALIASES = "a0: &a0 [x, x, x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 4)}]\n" for n in range(25))


@pytest.mark.parametrize(
    ("content", "error", "message"),
    [
        ("train: images\nnames: classes.txt\n", DataError, r"got `str` - at `\$\.names`"),
        (ALIASES + "names: *a25\n", DataError, r"got `array` - at `\$\.names\[0\]`"),
        (ALIASES + "names: [a, b]\ntrain: *a25\n", DataError, "got `array`"),
        ("names: " + "[" * 1000 + "]" * 1000, LimitError, "nested over 20 deep"),
        ("names: [a, b]\n#" + "." * 300_000, LimitError, "over 250,000 bytes"),
    ],
    ids=["a file's name", "aliases", "aliases as a split", "deep", "long"],
)
def test_a_bad_or_outsized_yaml(content, error, message):
    write_yolo()
    text("data.yaml", content)
    with pytest.raises(error, match=message):
        load("set")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (b'<row r="9"><c r="XFD9"><v>1</v></c></row>', "10,000 columns"),
        (b'<row r="200000000"><c r="A200000000"><v>1</v></c></row>', "past row 1,048,576"),
        (None, "over 100 MB"),
    ],
    ids=["wide", "long", "large"],
)
def test_an_outsized_workbook(row, message):
    book = openpyxl.Workbook()
    for name in numbered("{}.png"):
        book.active.append([name, "ab"[name < "3"]])
    book.save("small.xlsx")
    with (
        zipfile.ZipFile("small.xlsx") as small,
        zipfile.ZipFile("set/a.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as large,
    ):
        for part in small.namelist():
            large.writestr(part, small.read(part).replace(b"</sheetData>", (row or b" " * 10**8) + b"</sheetData>"))
    with pytest.raises(LimitError, match=message):
        load("set")


@unix_only("a folder is not flushed")
def test_a_share_that_cannot_flush_a_folder_does_not_fail_a_save(monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    tipe.save(tipe.zoo.mlp(), "a.tipe")
    assert tipe.load("a.tipe").output_shape == (10,)


def test_a_long_read_shows_its_progress_in_a_log_and_inspect_decodes_no_image_that_it_need_not(cli, monkeypatch):
    for split in ("train", "test"):
        for name in numbered(f"{split}/images/{{}}.png"):
            mask(name.replace("images", "masks"), BOX)
    monkeypatch.setattr("tipe.support.terminal.LOG_SECONDS", -1)
    with monkeypatch.context() as patch:
        patch.delattr("tipe.data.images.preparing.decoded")
        printed = cli("inspect", "set", "--json")
    assert "reading masks: 12 of 12" in printed.err
    assert json.loads(printed.out)["counts"] == load("set").counts
