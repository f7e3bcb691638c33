"""What each annotation tool means by its shapes, and tables as they are really saved."""

import base64
import io
import json
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from PIL import Image
from pycocotools import mask as coco

from tests.helpers.labelfiles import (
    BOX,
    BOX_LINE,
    SIDE,
    coco_content,
    corners,
    first_boxes,
    first_counts,
    labelme,
    numbered,
    sizes,
    table,
    text,
    write_cvat,
    write_studio,
    yolo,
)
from tipe.data import load
from tipe.errors import DataError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def test_polygons_get_the_pixels_of_pycocotools():
    random = np.random.default_rng(0)
    names = numbered("{}.png", 12)
    x = np.linspace(4, 60, 15)
    edge = np.c_[x, 32 + 15 * np.sin(x / 7)]
    polygons = [np.r_[edge, (edge + np.array([0, 2]))[::-1]], *random.uniform(-10, 75, (11, 7, 2))]
    content = coco_content(names, {})
    for entry, polygon in zip(content["annotations"], polygons, strict=True):
        entry["segmentation"] = [polygon.ravel().tolist()]
    text("coco.json", content)
    masks = load("set", task="segment").unsplit.labels
    expected = [
        coco.decode(coco.frPyObjects(entry["segmentation"], SIDE, SIDE))[..., 0] for entry in content["annotations"]
    ]
    assert np.array_equal(masks, expected) and masks[0].sum() == 112


@pytest.mark.parametrize(
    "lines",
    [
        BOX_LINE * 2,
        "0 0.5 0.5 0.25 0.25 7\n",
        "0 0.5 0.5 0.25 0.25 0.4 0.4 2 0.6 0.6 2\n",
        "0 .5 .5 .25 .25 0 0 0 .6 .6 1",
    ],
    ids=["repeated", "tracked", "pose", "pose with a hidden point"],
)
def test_yolos_rows_that_are_one_box(lines):
    yolo("images/{}.png", lines=lines)
    assert first_boxes(load("set", task="detect")) == [["0", *BOX]]


def test_yolos_small_polygon_lies_on_the_large_one():
    rows = [[1, *np.ravel(corners(*BOX)) / SIDE], [0, *np.ravel(corners(8, 8, 56, 56)) / SIDE]]
    yolo("images/{}.png", lines="".join(" ".join(map(str, row)) + "\n" for row in rows))
    text("classes.txt", "plate\nhole\n")
    assert first_counts(load("set", task="segment")) == {"background": 1792, "plate": 2048, "hole": 256}


def test_cvats_and_vias_coco():
    names = numbered("{}.png")
    text(
        "coco.json", coco_content(names, {"bbox": [12, 28, 40, 8], "segmentation": [], "attributes": {"rotation": 90}})
    )
    assert first_boxes(load("set")) == [["nut", 28, 12, 36, 52]]
    content = coco_content(names, {"segmentation": np.ravel(corners(*BOX)).tolist(), "iscrowd": "0"})
    for entry in content["annotations"]:
        entry["image_id"] = str(entry["image_id"])
    text("coco.json", content)
    assert first_boxes(data := load("set")) == [["nut", *BOX]] and data.counts["all"] == [6]


def test_labelmes_ignored_shapes_and_groups():
    pieces = [{"label": "nut", "points": corners(left, 8, left + 16, 24), "group_id": 0} for left in (8, 40)]
    labelme(*pieces, {"label": "__ignore__", "points": corners(40, 40, 60, 60)})
    assert first_counts(data := load("set")) == {"background": 3184, "nut": 512, "ignored": 400}
    assert data.classes == ("background", "nut") and first_boxes(load("set", task="detect")) == [["nut", 8, 8, 56, 24]]


def test_labelmes_lines_and_painted_masks():
    Image.fromarray(np.tri(8, dtype=np.uint8)).save(png := io.BytesIO(), "PNG")
    painted = {"shape_type": "mask", "points": [[50, 2], [57, 9]], "mask": base64.b64encode(png.getvalue()).decode()}
    labelme(
        {"label": "crack", "shape_type": "linestrip", "points": [[4, 20], [30, 20], [30, 50]]},
        {"label": "spot"} | painted,
    )
    data = load("set")
    assert first_counts(data)["crack"] == 260 + 300 - 25
    assert np.array_equal(data.train.labels[0][2:10, 50:58], 2 * np.tri(8))


def test_cvats_xml():
    write_cvat(
        '<box label="bolt" xtl="12" ytl="28" xbr="52" ybr="36" rotation="90"/>'
        '<box label="nut" xtl="1" ytl="2" xbr="9.5" ybr="8"/>'
    )
    assert first_boxes(data := load("set")) == [["bolt", 28, 12, 36, 52], ["nut", 1, 2, 9.5, 8]]
    assert data.classes == ("nut", "bolt") and sizes(data) == sizes(load("set/annotations.xml")) == {
        "train": 4,
        "test": 2,
    }
    write_cvat(
        '<mask label="nut" rle="1, 2, 3" left="30" top="30" width="3" height="2" z_order="1"/>'
        '<polygon label="bolt" points="24,24;40,24;40,40;24,40" z_order="0"/>'
    )
    assert first_counts(data := load("set")) == {"background": 3840, "bolt": 254, "nut": 2}
    assert data.train.labels[0][30, 30:33].tolist() == [2, 1, 1]
    write_cvat('<tag label="{}"/>')
    assert (data := load("set")).classes == ("even", "odd") and data.test.labels.tolist() == [0, 1]


@pytest.mark.parametrize("form", ["JSON", "JSON-MIN", "CSV"])
def test_label_studios_exports(form):
    rectangle = {"x": 25, "y": 50, "width": 12.5, "height": 25, "rectanglelabels": ["nut"]}
    write_studio(form, rectangle, rectangle | {"rotation": 90})
    assert first_boxes(data := load("set")) == [["nut", 16, 32, 24, 48], ["nut", 0, 32, 16, 40]] and sizes(data) == {
        "all": 6
    }
    # Label Studio's own `mask2rle` gave this for the pixels [2:4, 5:8].
    brush = {
        "format": "rle",
        "rle": list(bytes.fromhex("00004000391bff021300b7ffbcc02dfff3cdf000")),
        "brushlabels": ["spot"],
    }
    write_studio(form, {"points": corners(25, 25, 50, 50), "polygonlabels": ["nut"]}, brush)
    assert first_counts(data := load("set")) == {"background": 3834, "nut": 256, "spot": 6}
    assert (data.train.labels[0][2:4, 5:8] == 2).all()


def test_label_studios_classes():
    names = numbered("{}.png")
    results = [[{"value": {"choices": ["ab"[number % 2]]}}] for number in range(6)]
    tasks = [
        {"data": {"image": name}, "annotations": [{"result": result}]}
        for name, result in zip(names, results, strict=True)
    ]
    text("export.json", tasks)
    assert load("set").unsplit.labels.tolist() == [0, 1] * 3
    Path("set/export.json").unlink()
    rows = [[number, 1, "ab"[number % 2], f"/data/upload/1/0a1b2c3d-{name}"] for number, name in enumerate(names)]
    text("export.csv", table([["annotation_id", "annotator", "choice", "image"], *rows]))
    assert load("set").unsplit.labels.tolist() == [0, 1] * 3


def test_create_ml_and_hugging_faces_objects():
    place = {"x": 32, "y": 32, "width": 16, "height": 16}
    names = numbered("{}.png")
    text("labels.json", [{"image": name, "annotations": [{"label": "nut", "coordinates": place}]} for name in names])
    assert first_boxes(load("set")) == [["nut", *BOX]]
    Path("set/labels.json").unlink()
    lines = [{"file_name": name, "objects": {"bbox": [[24, 24, 16, 16]], "categories": [3]}} for name in names]
    text("metadata.jsonl", "\n".join(map(json.dumps, lines)))
    assert first_boxes(load("set")) == [["3", *BOX]]


def test_a_test_split_of_minus_ones_has_no_labels():
    for split, labels in [("train", [0, 1] * 3), ("test", [-1] * 6)]:
        numbered(f"{split}/{{}}.png")
        lines = [{"file_name": f"{number}.png", "label": label} for number, label in enumerate(labels)]
        text(f"{split}/metadata.jsonl", "\n".join(map(json.dumps, lines)))
    assert sizes(data := load("set")) == {"all": 6} and data.classes == ("0", "1")


@pytest.mark.parametrize(
    ("header", "row", "advice"),
    [
        (["filename", "region_shape_attributes"], ["{}", '{{"name":"rect","x":1,"y":2,"width":3}}'], "COCO JSON"),
        (["ImageId", "ClassId", "EncodedPixels"], ["{}", "1", " ".join(map(str, range(1, 90)))], "as mask images"),
        ([], ["nut", "1", "2", "30", "40", "{}", "64", "64"], "Add a first line"),
    ],
)
def test_shapes_in_a_table_that_is_not_read_say_what_would_work(header, row, advice):
    text("train.csv", table([header, *([cell.format(name) for cell in row] for name in numbered("{}.png") * 2)]))
    with pytest.raises(DataError, match=advice):
        load("set")


def test_a_table_of_boxes_forgives_what_a_table_of_labels_does():
    numbered("images/IMG_00{}.PNG")
    rows = "".join(
        f"img_{number}; hex\N{NO-BREAK SPACE}nut ;24,0;24;40;40;{'Train' if number < 4 else 'dev'};\n"
        for number in range(6)
    )
    text("boxes.csv", f"\ufeffMy boxes\n\nBild;Class;X min;Y min;X max;Y max;subset;\n{rows}{rows}Total;;;;;;;\n")
    assert first_boxes(data := load("set")) == [["hex nut", *BOX]] and sizes(data) == {"train": 4, "test": 2}


def workbook(*labels):
    book = openpyxl.Workbook()
    for row in [("file", "label"), *zip(numbered("{}.png", len(labels)), labels, strict=True)]:
        book.active.append(row)
    return book


def test_a_workbooks_errors_spaces_formats_and_formulas():
    book = workbook(*["hex nut", "washer"] * 3, "hex\N{NO-BREAK SPACE}nut", "#N/A", "#REF!")
    book.create_sheet("Cover", 0)["A1"].font = openpyxl.styles.Font(bold=True)
    book.save("set/labels.xlsx")
    assert (data := load("set")).classes == ("hex nut", "washer") and data.counts["all"] == [4, 3]
    assert sizes(load("set", task="multilabel")) == {"all": 7}
    workbook(*['=IF(ROW()>3,"a","b")'] * 6).save("set/labels.xlsx")
    with pytest.raises(DataError, match=r"B2 .* open the workbook"):
        load("set")


def test_a_choice_among_columns_shows_their_values():
    text("a.csv", table([["file", "shape", "paint colour"], *([name, "disc", "red"] for name in numbered("{}.png"))]))
    with pytest.raises(DataError, match=r"--target shape: 'disc'\n +--target .paint colour.: 'red'"):
        load("set")
