"""Boxes as annotation tools write them, and what may be wrong with them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.helpers import boxfiles
from tests.helpers.boxfiles import FORMATS, NAMES, scene, voc_text
from tests.helpers.datafiles import put, write_picture
from tipe.data import load
from tipe.errors import DataError

SCENES = [scene(number, count=number % 4) for number in range(8)]
SPLIT_WORDS = ["train"] * 6 + ["val"] * 2


def boxes_by_number(data):
    parts = [data.unsplit] if data.unsplit else [data.train, data.test]
    return {int(Path(f).stem): rows.tolist() for part in parts for f, rows in zip(part.files, part.labels, strict=True)}


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("write", FORMATS)
def test_every_format_gives_the_same_boxes(write, is_packed):
    write("set", SCENES, SPLIT_WORDS)
    data = load(shutil.make_archive("set", "zip", ".", "set") if is_packed else "set")
    assert (data.task, data.classes, len(data.train), len(data.test)) == ("detect", NAMES, 6, 2)
    assert boxes_by_number(data) == {number: rows for number, (_, rows) in enumerate(SCENES)}
    np.testing.assert_array_equal(data.test.read(1), np.transpose(SCENES[7][0], (2, 0, 1)))


def test_inspect_gives_the_layout_the_counts_and_what_is_unused(cli):
    boxfiles.voc("set", SCENES, SPLIT_WORDS)
    write_picture("set/JPEGImages/bare.png", SCENES[0][0])
    found = cli("inspect", "set")
    assert "Pascal VOC: 12 boxes in 8 files" in found.out and "up to 3 boxes each, from 1" in found.out
    assert "1 file unused" in found.out and "1 image without labels" in found.err and "bare.png" in found.err


@pytest.mark.parametrize(
    ("text", "rows", "words"),
    [
        (voc_text([[30, 20, 10, 5, 0]]), [[10, 5, 30, 20, 0]], "reversed"),
        (voc_text([[80, 50, 120, 70, 0]]), [[80, 50, 96, 64, 0]], "past the edge"),
        (voc_text([[10, 10, 10, 30, 0], [100, 70, 101, 71, 0]]), [], "empty or outside"),
        (voc_text([[20, 20, 60, 40, 0]], (192, 128)), [[10, 10, 30, 20, 0]], "so the boxes are scaled"),
        (voc_text([[20, 20, 60, 40, 0]], (500, 500)), [[20, 20, 60, 40, 0]], "taken as they are"),
    ],
)
def test_a_faulty_box_is_put_right_and_its_file_is_named(text, rows, words):
    boxfiles.voc("set", SCENES, SPLIT_WORDS)
    put("set/Annotations/1.xml", text)
    with pytest.warns(UserWarning, match=rf"{words}.*1\.xml"):
        assert boxes_by_number(load("set"))[1] == rows


@pytest.mark.parametrize(
    ("write", "file", "text"),
    [
        (boxfiles.voc, "Annotations/1.xml", b"<annotation><object>"),
        (boxfiles.voc, "Annotations/1.xml", voc_text([[1, 2, "nan", 4, 0]])),
        (boxfiles.coco, "annotations/instances_train2017.json", b""),
        (boxfiles.table, "boxes.csv", b"My boxes\nfilename,xmin,ymin,xmax,ymax,split\n1.png,1,2,3,4,later"),
        (boxfiles.yolo, "labels/train/1.txt", b"0 30 30 10 10"),
        (boxfiles.yolo, "labels/train/1.txt", b"2 0.5 0.5 0.1 0.1"),
        (boxfiles.labelme, "train/1.json", b'{"imagePath": "1.png", "shapes": [{'),
        (boxfiles.table, "boxes.csv", b"filename,xmin,ymin,xmax,ymax\n1.png,1,2,,4"),
    ],
)
def test_a_damaged_label_file_is_named(write, file, text):
    write("set", SCENES, SPLIT_WORDS)
    put(f"set/{file}", text)
    with pytest.raises(DataError, match=Path(file).name):
        load("set")


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize("turn", range(2, 9))
def test_boxes_on_a_turned_photo_follow_their_object(turn):
    """A stated size tells where a sideways photo's boxes lie. For the others, the user must."""
    boxfiles.voc("set", SCENES, SPLIT_WORDS)
    (exif := Image.Exif())[274] = turn
    write_picture("set/JPEGImages/1.png", SCENES[1][0], exif=exif)
    upright = ImageOps.exif_transpose(Image.open("set/JPEGImages/1.png"))
    expected = [*upright.convert("L").point(lambda level: level > 110).getbbox(), SCENES[1][1][0][4]]
    assert boxes_by_number(load("set", orientation=None if turn > 4 else "stored"))[1] == [expected]
    put("set/Annotations/1.xml", voc_text([expected], upright.size))
    assert boxes_by_number(load("set"))[1] == [expected]


def test_outlines_give_their_bounds_and_crowds_do_not_count():
    content = boxfiles.coco_content(dict(enumerate(SCENES)))
    content["annotations"][0] |= {"bbox": [], "segmentation": [[5, 9, 30, 4, 20, 40]]}
    content["annotations"][1]["iscrowd"] = 1
    boxfiles.table("set", SCENES, SPLIT_WORDS)
    Path("set/boxes.csv").unlink()
    put("set/coco.json", json.dumps(content).encode())
    with pytest.warns(UserWarning, match="1 outline taken as boxes"):
        data = load("set")
    assert boxes_by_number(data)[1][0][:4] == [5, 4, 30, 40] and len(data.unsplit.counted_boxes) == 11
