"""Keypoints, as each tool saves them."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import tipe
from tests.helpers import pointfiles
from tests.helpers.common import fuzz_rounds
from tests.helpers.pointfiles import NAMES, SHAPE, WRITERS, poses
from tipe.data import load
from tipe.data.loading import outline
from tipe.errors import DataError

POINTS = poses(12)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_the_same_points(name):
    WRITERS[name]("set", POINTS)
    data = load("set")
    assert (data.task, data.classes) == ("keypoints", NAMES)
    np.testing.assert_allclose(data.unsplit.labels, POINTS, atol=1e-3)
    assert data.counts["all"] == [12, 12, 12, 9]


@pytest.mark.parametrize("name", ["deeplabcut", "table"])
def test_a_table_from_a_european_spreadsheet_with_a_title_and_notes(name):
    file = WRITERS[name]("set", POINTS)
    text = re.sub(r"(\d)\.(\d)", r"\1,\2", file.read_text().replace(",", ";"))
    text = "Mice of May\n" + text.replace("coords;x;y", "Coords;X;Y").replace("\n", ";note\n")
    file.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    np.testing.assert_allclose(load("set").unsplit.labels, POINTS)


@pytest.mark.parametrize("name", ["coco", "yolo", "labelme"])
def test_the_boxes_beside_keypoints_can_be_asked_for(name):
    WRITERS[name]("set", POINTS)
    assert "mouse" in load("set", task="detect").classes


def test_cocos_keypoints_beside_its_instances_must_be_asked_for():
    content = json.loads(pointfiles.coco("set", POINTS).read_text())
    for entry in [*content["annotations"], *content["categories"]]:
        del entry["keypoints"]
    Path("set/instances.json").write_text(json.dumps(content))
    assert load("set").task == "detect" and load("set", task="keypoints").classes == NAMES


def test_a_table_with_a_label_column_is_read_for_that_unless_points_are_asked_for():
    file = pointfiles.table("set", POINTS)
    header, *rows = file.read_text().splitlines()
    file.write_text("\n".join([f"{header},label", *(f"{row},{'ab'[n % 2]}" for n, row in enumerate(rows))]))
    assert load("set").classes == ("a", "b") and load("set", task="keypoints").classes == NAMES
    assert load("set", target=["nose_x", "nose_y"]).task == "regress"


def second_row(file):
    file.write_text(file.read_text() + "img000.png" + ",5" * 8)


def second_in_json(key):
    def add(file):
        content = json.loads(file.read_text())
        file.write_text(json.dumps(content | {key: [*content[key], content[key][0]]}))

    return add


@pytest.mark.parametrize(
    ("name", "add"),
    [
        ("table", second_row),
        ("coco", second_in_json("annotations")),
        ("labelme", second_in_json("shapes")),
        ("yolo", lambda file: file.write_text(file.read_text() + "0 .5 .5 1 1" + " .5 .5 2" * 4)),
    ],
)
def test_several_subjects_are_refused(name, add):
    add(WRITERS[name]("set", POINTS))
    with pytest.raises(DataError, match=r"1 image with the keypoints of several subjects, such as .*img000"):
        load("set")


def test_a_project_of_individuals_is_read_if_each_frame_has_one():
    file = pointfiles.deeplabcut("set", POINTS)
    edit(file, "bodyparts", "individuals" + ",a" * 6 + ",single" * 2 + "\nbodyparts")
    np.testing.assert_allclose(load("set").unsplit.labels, POINTS)
    edit(file, ",single,single", ",b,b")
    with pytest.raises(DataError, match="9 images with the keypoints of several subjects"):
        load("set")


def test_a_column_without_its_partner_is_named():
    edit(pointfiles.table("set", POINTS), "tail_y", "tail y position")
    with pytest.warns(UserWarning, match="no partner for the column 'tail_x'"):
        assert load("set").classes == NAMES[:3]


def test_a_point_outside_its_image_is_named_and_many_are_refused():
    file = pointfiles.table("set", POINTS)
    edit(file, f"img001.png,{POINTS[1, 0, 0]}", "img001.png,700")
    with pytest.warns(UserWarning, match=r"nose at \(700, .*\) of 96x64 pixels, for img001\.png"):
        assert np.isnan(load("set").unsplit.labels[1, 0]).all()
    for image in Path("set").glob("*.png"):
        Image.open(image).reduce(2).save(image)
    with pytest.raises(DataError, match=r"of 45 points lie outside their images.*resized"):
        load("set")


def test_a_projects_copies_predictions_and_unlabelled_frames_are_passed_over():
    file = pointfiles.deeplabcut("set", np.concatenate([POINTS, np.full((1, 4, 2), np.nan)]))
    Path("set/training-datasets").mkdir()
    edit(Path(shutil.copy(file, "set/training-datasets")), str(POINTS[0, 0, 0]), "1")
    machine = file.with_name("machinelabels.csv")
    machine.write_text("scorer,m,m,m\nbodyparts,nose,nose,nose\ncoords,x,y,likelihood\nimg000.png,1,2,0.9\n")
    with pytest.warns(UserWarning) as notes:
        np.testing.assert_allclose(load("set").unsplit.labels, POINTS)
    assert any("1 frame without any point" in str(note.message) for note in notes)
    with pytest.raises(DataError, match="holds predictions"):
        load("set", labels="machinelabels.csv")


def test_points_on_stored_pixels_turn_with_the_image():
    file = pointfiles.coco("set", POINTS)
    content = json.loads(file.read_text())
    content["images"][0] |= {"width": 96, "height": 64}
    file.write_text(json.dumps(content))
    exif = Image.Exif()
    exif[274] = 6
    Image.open("set/img000.png").copy().save("set/img000.png", exif=exif)
    item = load("set").unsplit.items[0]
    x, y = item.points[0].astype(int)
    assert item.size == (64, 96) and item.pixels[:, y, x].tolist() == [255, 0, 0]


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("deeplabcut", f",{POINTS[1, 0, 0]},", ",,", r"CollectedData_me\.csv, line 5: nose x is ''"),
        ("deeplabcut", "coords,x,y", "coords,x,x", r"CollectedData_me\.csv .* column 3"),
        ("table", f",{POINTS[1, 0, 0]},", ",abc,", r"points\.csv, line 3: nose_x is 'abc'"),
        ("coco", ', "tail"]', "]", r"annotations\[0\], the keypoints have 12 numbers"),
        ("coco", '"tail"', '"nose"', "a name of its own"),
        ("yolo", " 2.0\n", "\n", r"img000\.txt .* line 1, 11 numbers follow the box"),
    ],
)
def test_an_error_has_its_place(name, old, new, message):
    edit(WRITERS[name]("set", POINTS), old, new)
    with pytest.raises(DataError, match=message):
        load("set")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["three columns", "table", "coco", "yolo", "cvat"])
def test_fuzzed_points_are_read_or_refused(name, request):
    file = WRITERS[name]("set", POINTS[:3])
    original = file.read_text()
    tokens = [match.span() for match in re.finditer(r"[\w.]+|\W", original)]
    outcomes = set()
    for random in fuzz_rounds(request, 30):
        start, end = tokens[random.integers(len(tokens))]
        odd = random.choice(["", "0", "-1", "1e999", "nan", "x", ",", "\n", '"', "9" * 30, "null", "[]"])
        file.write_text(original[:start] + odd + original[end:])
        try:
            outline("set", {"task": random.choice([None, "keypoints"]), "group": "none"})
            outcomes.add("read")
        except tipe.TipeError as error:
            assert "set" in str(error) and not re.search(r"\w+Error", str(error))
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}


def test_neighbouring_frames_stay_in_one_split_though_they_look_different():
    times = np.arange(60)[:, None, None]
    pointfiles.deeplabcut("set", (SHAPE + (48, 32) + (28, 12) * np.sin(times / (5, 7))).round(2))
    frames = sorted(int(Path(file).stem[3:]) for file in load("set").test.files)
    assert 6 <= len(frames) <= 18 and np.count_nonzero(np.diff(frames) > 1) <= 2
