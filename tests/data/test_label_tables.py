"""Pictures beside a table of their labels."""

import json
import unicodedata
import warnings
from pathlib import Path

import numpy as np
import pytest

import tipe
from tests.helpers.datafiles import put, write_folder, write_picture
from tipe.data import load
from tipe.errors import ArgumentError, DataError

PETS = ["cat", "golden retriever"] * 6


def pictures(pattern, numbers=range(12)):
    """Each is as bright as its number."""
    for number in numbers:
        write_picture(pattern.format(number), np.full((12, 12), number, np.uint8), quality=100)


def table(path, header, row, numbers=range(12)):
    put(path, "\n".join([header, *map(row, numbers), ""]).encode())


def by_picture(part):
    """The labels in the order of the pictures' numbers, with classes as names."""
    labels = part.labels[np.argsort(part.images[:, 0, 0, 0])]
    return [part.classes[label] for label in labels] if labels.ndim == 1 else labels.tolist()


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("id,label", lambda i: f"{i:03},{PETS[i]}"),
        (",id,breed", lambda i: f"{11 - i},{i},{PETS[i]}"),
        ("", lambda i: f"{i:03}.jpg\t{PETS[i]}"),
        ("\ufeffsep=;\nMy pets;2026\n\nTier;Datei;", lambda i: f"{PETS[i]};C:\\Fotos\\images\\{i:03}.JPG;\r"),
        ("path, width, Class Name, note", lambda i: f'./images/{i:03}.jpg, {i}, "{PETS[i]}", "a, b"'),
        ("filename, cat, golden retriever", lambda i: f"{i:03}.jpg, {1 - i % 2}, {i % 2}"),
        ("file|cat|golden retriever", lambda i: f"{Path.cwd()}/set/images/{i:03}.jpg|{not i % 2}|{'TRUE' * (i % 2)}"),
    ],
)
def test_one_class_as_people_write_it(header, row):
    pictures("set/images/{:03}.jpg")
    table("set/labels.csv", header, row, range(11, -1, -1))
    for source in ("set", "set/labels.csv"):
        data = load(source)
        assert (data.task, by_picture(data.unsplit)) == ("classify", PETS)


def test_a_contest_and_what_is_left_out():
    pictures("set/train/{}.png", range(1, 13))
    pictures("set/test/{}.png", range(4))
    table("set/train.csv", "id,label", lambda i: f"{i},{PETS[i] if i != 5 else ''}")
    table("set/sample_submission.csv", "id,label", lambda i: f"{i},cat", range(4))
    Path("set/train/1.png").rename("set/train/1.PNG")
    Path("set/test/0.png").unlink()
    with pytest.warns(UserWarning) as notes:
        data = load("set")
    assert by_picture(data.unsplit) == PETS[1:5] + PETS[6:] and all("train" in file for file in data.unsplit.files)
    said = "\n".join(str(note.message) for note in notes).replace("\\", "/")
    assert "1 row of set/train.csv without an image, left out: 0" in said and "without a label, left out: 5.png" in said
    assert "4 images without a row in set/train.csv, left out: test/1.png, test/2.png, test/3.png, train/12.png" in said


def test_parts_from_tables_a_column_or_folders():
    parts = ["train"] * 6 + ["valid"] * 2 + ["test"] * 4
    for i, part in enumerate(parts):
        for root in ("roboflow", "column", "folders", "kaggle"):
            write_picture(f"{root}/{'all' if root == 'column' else part}/{i}.png", np.full((5, 5), i, np.uint8))
    for part in set(parts):
        numbers = [i for i in range(12) if parts[i] == part]
        table(f"roboflow/{part}/_classes.csv", "filename, a, b", lambda i: f"{i}.png, {i % 2}, {i % 3 // 2}", numbers)
        header, row = ("id", str) if part == "test" else ("id,y", lambda i: f"{i},{i % 2}")
        table(f"kaggle/{part}.csv", header, row, numbers)
    table("column/a.csv", "file,Set,kind", lambda i: f"{i}.png,{parts[i].title()},{PETS[i]}")
    table("folders/labels/a.csv", "file,kind", lambda i: f"{i}.png,{PETS[i]}")
    for source in ("roboflow", "column", "folders", "folders/labels/a.csv"):
        data = load(source)
        assert [part.images[:, 0, 0, 0].tolist() for part in data.parts.values()] == [
            [*range(6)],
            [6, 7],
            [8, 9, 10, 11],
        ]
    assert (
        by_picture(load("roboflow").test) == [[0, 1], [1, 0], [0, 0], [1, 1]] and load("roboflow").task == "multilabel"
    )
    with pytest.warns(UserWarning, match="4 rows .* without a label"):
        assert by_picture(load("kaggle").test) == ["0", "1"]


@pytest.mark.parametrize(
    "tags", [["", "a", "b", "a b"], ["", "a", "b", "b; a"], ["[]", "['a']", "['b']", "\"['a', 'b']\""]]
)
def test_several_labels_in_a_cell(tags):
    pictures("set/{}.png")
    table("set/tags.csv", "image_name,tags", lambda i: f"{i}.png,{tags[i % 4]}")
    data = load("set", task="multilabel")
    assert (data.classes, by_picture(data.unsplit)) == (("a", "b"), [[0, 0], [1, 0], [0, 1], [1, 1]] * 3)
    with pytest.raises(DataError, match=r"line 5.*--task multilabel"):
        load("set")


def test_a_row_for_each_label():
    pictures("set/{}.png", range(4))
    table("set/a.csv", "file,label", lambda i: f"{i % 4}.png,{'ab'[i // 4]}", range(6))
    assert by_picture(load("set", task="multilabel").unsplit) == [[1, 1], [1, 1], [1, 0], [1, 0]]
    with pytest.raises(DataError, match=r"line 6.*0.png has another label on line 2"):
        load("set")


@pytest.mark.parametrize(
    ("delimiter", "cells", "expected"),
    [
        (";", ["1.234,5", "\N{MINUS SIGN}2,25", "1 000"], [1234.5, -2.25, 1000]),
        (",", ['"1,234.5"', "-2.25", "1e3"], [1234.5, -2.25, 1000]),
        (";", ["1,234", "2,500", "3"], [1.234, 2.5, 3]),
        (",", ["1.234", "2.500", "3"], [1.234, 2.5, 3]),
        (";", ["1.234", "2.5", "3"], [1.234, 2.5, 3]),
        (";", ["1.234", "2.500", "3"], "line 2: '1.234' may be 1.234 or 1234"),
        (",", ["3", '"1,234"', "4"], "line 3: '1,234' may be 1234 or 1.234"),
        (",", ["1.5", "2,5", "3"], "line 3: it has '5' beyond"),
        (";", ["1.5", "2,5", "3.5"], "line 3: the label is '2,5'"),
        (",", ["1.5", "2.5", "3 kg"], "line 4: the label is '3 kg'"),
        (",", ["$1.5", "$2.5", "$3"], "save plain numbers"),
    ],
)
def test_numbers_are_read_one_way_or_refused(delimiter, cells, expected):
    pictures("set/{}.png", range(3))
    table("set/a.csv", f"file{delimiter}size", lambda i: f"{i}.png{delimiter}{cells[i]}", range(3))
    if isinstance(expected, str):
        with pytest.raises(DataError, match=expected):
            load("set")
    else:
        assert load("set").classes == ("size",) and np.ravel(by_picture(load("set").unsplit)) == pytest.approx(expected)


def test_the_target_is_chosen_only_where_there_is_little_doubt():
    pictures("set/{}.png")
    table("set/a.csv", "file,plant,mass", lambda i: f"{i}.png,P{i // 2},{i}.5")
    with pytest.warns(UserWarning, match="taken from mass .* not from plant"):
        assert load("set").target == ("mass",)
    table("set/a.csv", "file,x,y,kind", lambda i: f"{i}.png,{i},{2 * i},{PETS[i]}")
    with pytest.raises(DataError, match=r"--target x: .*\n +--target y: .*\n +--target kind: "):
        load("set")
    data = load("set", target=["Y", "x"])
    assert (data.task, data.classes, by_picture(data.unsplit)[3]) == ("regress", ("y", "x"), [6, 3])
    with pytest.raises(DataError, match="did you mean 'kind'"):
        load("set", target="kinds")
    with pytest.raises(ArgumentError, match="no table"):
        load("mnist-sample", group="writer")


def test_doubtful_tables_are_refused():
    pictures("set/left/images/{}.png")
    pictures("set/left/other/{}.png")
    table("set/a.csv", "file,label", lambda i: f"{i}.png,{PETS[i]}")
    with pytest.raises(DataError, match=r"line 2: '0.png' may be .*images.0.png or .*other.0.png"):
        load("set")
    table("set/a.csv", "file,label", lambda i: f"IMG{i}.png,{PETS[i]}")
    with pytest.raises(DataError, match=r"no column of set.a.csv names the images"):
        load("set")
    for name in "ab":
        table(f"set/{name}.csv", "file,label", lambda i: f"images/{i}.png,{PETS[i]}")
    with pytest.raises(DataError, match=r"several tables.*\n.*a.csv\n.*b.csv"):
        load("set")
    put("set/labels.xlsx", b"PK\3\4")
    with pytest.raises(DataError, match="not a workbook"):
        load("set/labels.xlsx")


def test_either_class_folders_or_their_table_can_be_named():
    write_folder("set", np.arange(12, dtype=np.uint8).reshape(12, 1, 1, 1), PETS)
    table("set/sizes.csv", "file,size", lambda i: f"{i}.png,{i}.5")
    assert by_picture(load("set", labels="folders").unsplit) == PETS
    assert load("set", target="size").task == load("set/sizes.csv").task == "regress"


def test_groups_stay_together_from_training_to_eval(cli):
    pictures("set/{}.png", range(120))
    table("set/a.csv", "file,patient,age,sex", lambda i: f"{i}.png,p{i // 4},{i}.5,{'fm'[i // 4 % 2]}", range(120))
    for seed in range(5):
        data = load("set", target="sex", group="patient", seed=seed)
        patients = [set(part.images[:, 0, 0, 0] // 4) for part in (*data.train.split(0.1), data.test)]
        assert all(patients) and sum(map(len, patients)) == 30
    said = cli("inspect", "set", "--target", "age", "--group", "patient").out
    assert "regress" in said and "from age" in said and "from 0.5 to 119.5" in said
    run = tipe.train("set", target="age", group="patient", epochs=1, plots=False, progress=False)
    assert tipe.evaluate(run.folder / "model.onnx", Path("set").absolute()).files == run.evaluation.files
    assert list(json.loads(cli("predict", run.folder / "best.tipe", "set/1.png", "--json").out)[0]["values"]) == ["age"]
    cli("train", "--out", run.folder, "--resume", "--epochs", "2", "--no-plots")
    with pytest.raises(DataError, match="no sex can be held out"):
        load("set", target="sex", group="sex")


def test_spellings_of_a_label():
    names = ["zéro", unicodedata.normalize("NFD", "zéro"), "un", "Un", "un ", "deux"]
    pictures("set/{}.png")
    table("set/a.csv", "file,label", lambda i: f"{i}.png,{names[i % 6]}")
    with warnings.catch_warnings(record=True, action="always") as notes:
        assert load("set").counts["all"] == [2, 2, 4, 4]
        assert load((np.zeros((12, 5, 5)), names * 2)).classes == ("Un", "deux", "un", "un ", "zéro")
    assert [str(note.message).split(" differ")[0] for note in notes] == [
        "the labels 'un' and 'un '",
        "'Un' and 'un'",
        "'Un' and 'un'",
        "'Un' and 'un '",
    ]


@pytest.mark.parametrize(
    ("header", "row", "task", "classes"),
    [
        ("file,stars", lambda i: f"{i}.png,{1 + i % 3 * 2}", None, "1 3 5"),
        ("file,label,verified", lambda i: f"{i}.png,{i % 2},{i // 6}", None, "0 1"),
        ("file,grade", lambda i: f"{i}.png,{['1', '2', '3', '4a'][i % 4]}", "classify", "1 2 3 4a"),
    ],
)
def test_classes_that_look_like_numbers(header, row, task, classes):
    pictures("set/{}.png")
    table("set/labels.csv", header, row)
    data = load("set", task=task)
    assert (data.task, data.classes) == ("classify", tuple(classes.split()))
    assert by_picture(data.unsplit) == [row(i).split(",")[1] for i in range(12)]
