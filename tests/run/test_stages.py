"""What the stages of a run promise about their cost, and about what they may see."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tipe
from tests.helpers.common import assert_close, batch
from tests.helpers.datafiles import write_backbone, write_colours, write_picture
from tipe import nn
from tipe.data.images import sets
from tipe.graph.card import Calibration
from tipe.tasks import TASKS
from tipe.tasks.calibration import calibrate
from tipe.training.feature_cache import FeatureStore
from tipe.training.session import TrainingSession

QUIET = {"plots": False, "progress": False}
pytestmark = pytest.mark.filterwarnings("ignore")


def recorded(monkeypatch, owner, name):
    """Return a list that gets the arguments of each call of a function."""
    calls = []
    function = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or function(*arguments))
    return calls


@pytest.mark.parametrize("folds", [0, 5])
def test_a_run_cross_validates_once(folds, monkeypatch):
    fits = recorded(monkeypatch, TrainingSession, "fit")
    run = tipe.train(write_colours("set", 20), pretrained=write_backbone(), freeze=True, folds=folds, **QUIET)
    assert len(fits) == 5 + 1
    assert run.model.network.graph.card.calibration.temperature


def test_the_backbone_sees_each_image_once_whatever_the_probes_and_folds(monkeypatch):
    batches = recorded(monkeypatch, FeatureStore, "compute")
    settings = {"freeze": True, "folds": 5, "views": 1, "resize": "stretch"}
    tipe.train(write_colours("set", 20), pretrained=write_backbone(), **settings, **QUIET)
    assert sum(len(images) for *_, images in batches) == len(list(Path("set").rglob("*.png")))


def test_the_images_are_decoded_once_even_if_a_sample_changes_their_framing(monkeypatch):
    random = np.random.default_rng(0)
    for number in range(80):
        pixels = np.repeat(random.uniform(0, 255, (1, 20, 3)), 16, axis=1) + random.normal(0, 5, (32, 320, 3))
        pixels[:, 140:180] = random.normal(90, 10, (32, 40, 3))
        pixels[:, 140:180, number % 2] += 40
        write_picture(f"set/{'ab'[number % 2]}/{number}.png", np.uint8(pixels.clip(0, 255)))
    decodings = recorded(monkeypatch, sets, "decode_files")
    run = tipe.train("set", pretrained=write_backbone(), freeze=True, **QUIET)
    assert [preparation.resize for _, preparation in decodings] == ["crop"] == [run.model.preparation.resize]


@pytest.mark.parametrize(
    ("task", "calibration"), [("classify", Calibration(0.4)), ("multilabel", Calibration(2.0, (0.3, 0.5, 0.6)))]
)
def test_calibrating_measures_gives_what_the_calibrated_model_measures(task, calibration):
    model = tipe.Model([nn.Flatten(), nn.Dense(3), nn.Sigmoid() if task == "multilabel" else []], (1, 4, 4))
    model.task = task
    images, labels = batch(model, 40)
    if task == "multilabel":
        labels = np.random.default_rng(0).integers(-1, 2, (40, 3)).astype(np.float32)
    data = tipe.data.Dataset(images, labels, task=task)
    remeasured = TASKS[task].calibrator.remeasured(model.evaluate(data), calibration)
    calibrate(model.network, calibration)
    measured = TASKS[task].feed(model.network, data).measure(range(40))
    for name, array in remeasured.items():
        assert_close(array.astype(float), measured[name].astype(float), 1e-4)


def test_a_folds_thresholds_are_not_fitted_on_that_fold():
    random = np.random.default_rng(0)
    images = random.random((200, 1, 6, 6), np.float32)
    labels = (random.random((200, 4)) < 0.3).astype(np.float32)  # which the images say nothing of
    run = tipe.train((images, labels), task="multilabel", model="mlp", folds=4, epochs=1, out="run", **QUIET)
    result = run.cross_validation
    thresholds = np.array(run.model.network.graph.card.calibration.thresholds)
    assert (thresholds != 0.5).any()
    assert ((result.confidence > thresholds) != result.predictions).any()


def write_grouped(groups_of_each_class):
    """A table of images in groups of six."""
    lines = ["file,label,patient"]
    for label, count in enumerate(groups_of_each_class):
        for number in range(6 * count):
            pixels = np.random.default_rng([label, number]).integers(0, 256, (8, 8), np.uint8)
            write_picture(f"set/{label}_{number}.png", pixels)
            lines.append(f"{label}_{number}.png,c{label},{label}-{number // 6}")
    Path("set/labels.csv").write_text("\n".join(lines))
    return tipe.data.load("set/labels.csv", group="patient")


def test_few_groups_are_cross_validated_unless_a_class_has_only_one():
    assert tipe.train(write_grouped([3, 3]), model="mlp", epochs=1, **QUIET).evaluation.folds == 5
    assert not tipe.train(write_grouped([3, 3, 1]), model="mlp", epochs=1, **QUIET).evaluation.folds


@pytest.mark.parametrize("folds", [None, 2])
def test_folds_never_undo_the_splits_that_a_user_made(folds):
    data = write_grouped([4, 4])
    train, validation = data.train.split(0.25)
    run = tipe.train(replace(data, train=train, validation=validation), model="mlp", epochs=1, folds=folds, **QUIET)
    assert not run.model.network.has_seen(validation).any() and not run.model.network.has_seen(data.test).any()


def test_a_run_says_what_it_trains_on_in_plain_words(cli):
    for number in range(20):
        write_picture(
            f"set/{number % 2}/{number}.png", np.random.default_rng(number).integers(0, 256, (150, 200), np.uint8)
        )
    printed = cli("train", "--data", "set", "--model", "mlp", "--epochs", 1, "--folds", 2, "--no-plots", "--out", "run")
    assert "takes images resized to 1x64x64" in printed.err
    assert "Training on all 20 images; the metric comes from the 2 folds." in printed.err
    assert "Baseline accuracy (" in printed.out and Path("run/report.html").exists()
    assert "images resized to 1x64x64" in cli("inspect", "set").out
