"""A classifier's decisions: on uneven classes, and for a stated recall."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import tipe
from tests.helpers.common import needs_wasm, run_onnx
from tests.helpers.datafiles import write_backbone, write_colours
from tests.helpers.node import in_node, needs_node
from tipe.errors import ArgumentError
from tipe.tasks.classify.calibration import balancing_offsets, least_margin

QUIET = {"plots": False, "progress": False}
pytestmark = pytest.mark.filterwarnings("ignore:the classes are uneven")


def write_uneven(root, good, faulty, noise, seed=0):
    write_colours(root, good, ("good", "faulty"), noise, seed)
    for file in sorted(Path(root, "faulty").iterdir())[faulty:]:
        file.unlink()
    return root


def test_the_offsets_of_a_true_posterior_undo_its_prior():
    random = np.random.default_rng(0)
    labels = (random.random(5000) < 0.1).astype(int)
    log_odds = 2 * random.normal(2 * labels - 1) + np.log(1 / 9)
    offsets = balancing_offsets(np.column_stack([0 * log_odds, log_odds]), np.eye(2, dtype=bool)[labels], (900, 100))
    assert offsets[1] - offsets[0] == pytest.approx(np.log(9), rel=0.15)


def test_a_small_class_that_is_plainly_different_costs_the_large_one_nothing():
    write_uneven("set/train", 209, 10, noise=4)
    write_uneven("set/test", 40, 40, noise=4, seed=1)
    run = tipe.train("set", pretrained=write_backbone(), freeze=True, group="none", **QUIET)
    assert run.evaluation.accuracy == 1 and run.evaluation.calibration_error < 0.08
    assert run.history[-1]["loss"] < run.history[0]["loss"]


def test_a_small_class_that_overlaps_is_found_as_often_as_the_large_one():
    write_uneven("set/train", 300, 30, noise=28)
    write_uneven("set/test", 150, 150, noise=28, seed=1)
    settings = {"pretrained": write_backbone(), "freeze": True, "group": "none", **QUIET}
    corrected = tipe.train("set", **settings)
    plain = tipe.train("set", class_weights="none", **settings)
    assert np.ptp(corrected.evaluation.recall) < 0.2 < np.ptp(plain.evaluation.recall)
    assert tipe.evaluate(corrected.folder / "model.onnx", "set").mean_recall == corrected.evaluation.mean_recall


@pytest.mark.parametrize(("count", "recall"), [(39, 0.9), (300, 0.99), (30, 0.99)])
def test_a_threshold_catches_its_share_of_new_cases(count, recall):
    random = np.random.default_rng(0)
    thresholds = [least_margin(np.sort(random.normal(size=count)), recall) for _ in range(400)]
    caught = np.mean(random.normal(size=(5000, 1)) >= thresholds)
    assert caught == pytest.approx(recall, abs=0.01)


@needs_wasm
@needs_node
def test_a_threshold_for_a_recall_holds_in_every_export(cli):
    write_uneven("set/train", 250, 80, noise=35)
    write_uneven("set/test", 100, 100, noise=35, seed=1)
    options = ["--data", "set", "--pretrained", write_backbone(), "--freeze", "--group", "none", "--no-plots"]
    assert (
        'To catch 97% of "faulty"' in cli("train", *options, "--recall", 0.97, "--image-size", 32, "--out", "run").err
    )
    assert "false alarms" in Path("run/report.html").read_text()
    model = tipe.load("run/model.onnx")
    result = tipe.evaluate(model, "set")
    assert result.recall[0] >= 0.93 and 0.2 < result.recall[1] < 0.9

    metadata = {entry.key: entry.value for entry in onnx.load("run/model.onnx").metadata_props}
    threshold = json.loads(metadata["thresholds"])[0]
    logits = run_onnx("run/model.onnx", np.float32(tipe.data.load("set").test.images / 255))
    assert np.array_equal(1 / (1 + np.exp(logits[:, 1] - logits[:, 0])) >= threshold, result.predictions == 0)
    tipe.save(model, "m.c")
    assert f"{threshold:.6g}" in metadata["output_convention"] and f"{threshold:.6g}" in Path("m.h").read_text()

    record = next(r for r in model.predict_files("set/test") if r["label"] == "faulty" and r["probability"] < 0.4)
    assert "good" in cli("predict", "run/best.tipe", record["file"]).out.splitlines()[1].split("faulty")[-1]
    tipe.save(model, "m.mjs")
    pixels = {"width": 32, "height": 32, "data": list(Image.open(record["file"]).convert("RGBA").tobytes())}
    found = in_node("return await model.predictImage(given);", pixels)
    assert found["label"] == "faulty" and found["probability"] == pytest.approx(record["probability"], abs=0.01)
    assert found["unfamiliarity"] == pytest.approx(record["unfamiliarity"], rel=0.05)


@pytest.mark.parametrize(
    ("classes", "settings", "complaint"),
    [
        ("abc", {"recall": 0.9}, "two classes"),
        ("ab", {"recall": 0.9}, "--positive a or --positive b"),
        ("ab", {"recall": 0.9, "positive": "c"}, "--positive"),
        ("ab", {"positive": "a"}, "--positive needs --recall"),
        ("ab", {"recall": 99}, "--recall"),
        ("ab", {"recall": 0.9, "positive": "a", "validation": 0}, "--validation 0.2"),
    ],
)
def test_a_recall_that_cannot_be_met_is_refused(classes, settings, complaint):
    with pytest.raises(ArgumentError, match=complaint):
        tipe.train(write_colours("set", 20, classes), group="none", **settings, **QUIET)
