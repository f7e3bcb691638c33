"""What a run writes for sharing tells neither which images it was trained on, nor where they lie."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import tipe
from tests.helpers import boxfiles
from tests.helpers.datafiles import put, write_backbone, write_colours, write_picture
from tests.helpers.maskfiles import write_set
from tipe.errors import DataError, FileError

QUIET = {"plots": False, "progress": False}


@pytest.fixture
def run():
    return tipe.train(write_colours("set", 20, side=8), model="mlp", epochs=1, out="run", **QUIET)


@pytest.mark.parametrize("name", ["a.onnx", "a.tipe", "a.c"])
def test_no_export_holds_a_checksum_of_a_training_image(name, run):
    tipe.export("run/best.tipe", name)
    hashes = tipe.data.load("set").unsplit.hashes.tolist()
    assert sum(f"{value:08x}".encode() in Path("run/best.tipe").read_bytes() for value in hashes) > 30
    for content in (Path(name).read_bytes(), Path("run/model.onnx").read_bytes()):
        assert not any(f"{value:08x}".encode() in content for value in hashes)


def test_an_export_is_still_never_scored_on_its_training_images(run, monkeypatch, cli):
    held_out = set(tipe.data.load("set").test.files)
    tipe.export(run.model, "copy.onnx")
    assert set(tipe.evaluate("copy.onnx", "set").files) == held_out
    monkeypatch.setenv("TIPE_CACHE", "another machine")
    assert set(tipe.evaluate("run/model.onnx", "set").files) == held_out  # from the best.tipe beside it
    with pytest.raises(DataError, match=r"best\.tipe.*--split all"):
        tipe.evaluate("copy.onnx", "set")
    new = write_colours("new", 4, seed=1, side=8)
    assert json.loads(cli("eval", "copy.onnx", "--data", new, "--split", "all", "--json").out)["images"] == 12


def test_training_images_in_a_test_folder_are_not_scored(run):
    shutil.copytree("set", "mixed/test")
    write_colours("mixed/train", 2, seed=1, side=8)
    result = tipe.evaluate("run/best.tipe", "mixed")
    assert len(result.labels) == 60 - len(run.model.network.trained_on.checksums)


def test_a_model_that_has_seen_every_image_gets_no_metric_from_them():
    first = tipe.train(write_colours("set", 10, side=8), model="mlp", epochs=1, folds=2, **QUIET)
    for settings in ({}, {"folds": 2}):
        with pytest.warns(tipe.errors.ResultWarning, match="no test metric"):
            assert tipe.train("set", model=first.model, epochs=1, **settings, **QUIET).evaluation is None


def test_shared_files_name_images_from_the_data_down():
    root = Path("secret-patient-name/set").absolute()
    write_colours(root / "train", 20, noise=2)
    write_colours(root / "test", 5, seed=1, noise=60)
    shutil.copy(root / "train/red/0-1.png", root / "test/red/copy.png")
    shutil.move(root / "train/red/0-2.png", root / "train/blue/wrong.png")
    tipe.train(root, pretrained=write_backbone(root.with_name("backbone.tipe")), freeze=True, out="run", **QUIET)
    assert "test/red/copy.png,train/red/0-1.png" in Path("run/duplicates.csv").read_text()
    assert "\ntrain/blue/wrong.png," in Path("run/suspect_labels.csv").read_text()
    results = json.loads(Path("run/results.json").read_text())
    assert "secret" in results.pop("command") and "secret" not in str(results)
    for file in Path("run").iterdir():
        assert file.name in ("last.tipe", "results.json") or b"secret" not in file.read_bytes(), file


@pytest.mark.parametrize("way", ["../outside.png", "absolute"])
def test_a_label_file_cannot_pull_in_an_image_from_outside_the_data(way):
    picture, rows = boxfiles.scene(99)
    write_picture("outside.png", picture)
    path = os.path.abspath("outside.png") if way == "absolute" else way
    write_colours("table", 4)
    names = [f"{file.relative_to('table')},{file.parent.name}" for file in Path("table").rglob("*.png")]
    Path("table/labels.csv").write_text("\n".join(["file,label", *names, f"{path},red"]))
    boxfiles.voc("boxes", [boxfiles.scene(number) for number in range(6)], [])
    stated = f"<annotation><path>{path}</path>".encode()
    put("boxes/Annotations/more.xml", boxfiles.voc_text(rows).replace(b"<annotation>", stated))
    for source, count in [("table/labels.csv", 12), ("boxes", 6)]:
        with pytest.warns(UserWarning, match="without an image"):
            assert len(tipe.data.load(source).unsplit) == count


def test_predicted_masks_are_no_ground_truth_and_corrected_ones_are_kept():
    write_set(count=8)
    model = tipe.train("set", epochs=1, image_size=32, **QUIET).model
    for number in range(10):
        write_picture(f"new/images/{number}.png", boxfiles.scene(number)[0])
    for _ in range(2):
        model.predict_files("new/images", out="out")
    shutil.copytree("out", "new/masks", ignore=shutil.ignore_patterns("*_overlay.png"))
    with pytest.raises(DataError, match="tipe's own predictions"):
        tipe.evaluate(model, "new")
    with Image.open("out/3_mask.png") as mask:
        mask.paste(1, (0, 0, 40, 40)), mask.paste(0, (0, 0, 9, 9)), mask.paste(2, (50, 50, 60, 60))
        mask.save("out/3_mask.png")
    corrected = Path(shutil.copy("out/3_mask.png", "new/masks")).read_bytes()
    assert [Path(file).name for file in tipe.evaluate(model, "new").files] == ["3.png"]
    with pytest.raises(FileError, match="has been corrected"):
        model.predict_files("new/images", out="out")
    assert Path("out/3_mask.png").read_bytes() == corrected


def test_a_table_of_predictions_is_no_ground_truth_until_someone_says_so(run, cli):
    write_colours("new", 4, seed=1, side=8)
    lines = cli("predict", "run/best.tipe", "new", "--csv", "--top", 1).out
    Path("new/labels.csv").write_text(lines)
    assert "delete its column `index`" in cli("eval", "run/best.tipe", "--data", "new/labels.csv", status=1).err
    Path("new/labels.csv").write_text(lines.replace(",index,", ",").replace(",,", ","))
    assert np.isfinite(tipe.evaluate("run/best.tipe", "new/labels.csv").loss)
