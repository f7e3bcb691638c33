"""The three words, and the defaults that cross-validation decides."""

import json
import signal
from pathlib import Path

import numpy as np
import pytest

import tipe
from tests.helpers.common import assert_close, batch, weights_of
from tests.helpers.datafiles import write_backbone, write_colours, write_picture
from tipe import checkpoint
from tipe.errors import ArgumentError, FileError
from tipe.training.feature_cache import FeatureStore
from tipe.zoo import hub

QUIET = {"plots": False, "progress": False}


@pytest.fixture
def words(monkeypatch):
    """They name a small random network."""
    path = Path(write_backbone()).absolute()
    monkeypatch.setattr(hub, "download", lambda repository, revision: path)
    for name, preset in hub.PRESETS.items():
        monkeypatch.setitem(hub.PRESETS, name, preset._replace(side=32, frozen_side=32))


def write_set(draw, each=40):
    random = np.random.default_rng(0)
    for number in range(2 * each):
        write_picture(f"set/{'ab'[number % 2]}/{number}.png", np.uint8(draw(random, number % 2).clip(0, 255)))
    return "set"


def settings_of(run):
    return {
        name: row["value"] for name, row in json.loads((run.folder / "results.json").read_text())["settings"].items()
    }


def test_a_fault_at_the_edge_of_a_wide_picture_is_not_cut_off():
    def draw(random, is_faulty):
        pixels = random.normal(90, 10, (32, 128, 3))
        pixels[8:24, slice(0, 14) if random.random() < 0.5 else slice(-14, None), 0] += 150 * is_faulty
        return pixels

    with pytest.warns(match="random crops cut off what matters"):
        run = tipe.train(write_set(draw), pretrained=write_backbone(), **QUIET)
    assert run.evaluation.accuracy == 1 and run.model.preparation.resize == "stretch"
    assert not (run.folder / "suspect_labels.csv").exists()


def test_the_middle_is_cut_out_where_the_sides_only_distract():
    def draw(random, label):
        pixels = np.kron(random.uniform(0, 255, (2, 17, 3)), np.ones((16, 16, 1)))
        pixels[:, 118:154] = random.normal(120, 5, (32, 36, 3)) + np.array([10, -10, 0]) * label
        return pixels

    with pytest.warns(match="--resize stretch"):
        run = tipe.train(write_set(draw), pretrained=write_backbone(), freeze=True, **QUIET)
    assert run.evaluation.accuracy == 1 and run.model.preparation.resize == "crop"


def test_the_input_grows_where_the_usual_size_loses_what_matters(words):
    def draw(random, label):
        stripes = np.indices((64, 64))[label] % 2  # which halving turns into the same grey for both classes
        stripes = np.pad(stripes[8:-8, 8:-8] - 0.5, 8) * np.outer(np.hanning(64), np.hanning(64))
        return random.normal(128, 8, (64, 64, 3)) + 160 * stripes[..., None]

    with pytest.warns(match="a larger input shows what matters"):
        run = tipe.train(write_set(draw, each=150), pretrained="fast", group="none", folds=0, **QUIET)
    assert run.model.input_shape == (3, 64, 64) and run.evaluation.accuracy > 0.95


def test_flips_are_left_out_where_a_mirror_image_has_the_other_label(cli):
    def draw(random, is_left):
        pixels = random.normal(0, 10, (32, 32, 3)) + np.arange(32)[:, None] % 8 * 30
        return pixels[:, ::-1] if is_left else pixels

    printed = cli("train", "--data", write_set(draw), "--pretrained", write_backbone(), "--no-plots")
    assert "accuracy 100" in printed.out and "no flips" in printed.err and "see --flip" in printed.err


def test_a_word_cross_validates_its_head_on_several_stages(words):
    run = tipe.train(write_colours("set", 15), pretrained="fast", **QUIET)
    assert run.evaluation.folds == 5 and len(run.evaluation.labels) == 45 and run.evaluation.accuracy > 0.75
    wide = tipe.train("set", pretrained="fast", stages=3, peaks=True, folds=0, **QUIET)
    assert wide.model.parameters()["head.weight"].shape == (3, 48 + 2 * 32 + 2 * 24) and not wide.cross_validation
    images = batch(wide.model, 3)[0]
    assert_close(tipe.load(wide.folder / "model.onnx").predict(images), wide.model.predict(images), 1e-4)
    assert wide.model.with_image_size(64).explain(images.repeat(2, 2).repeat(2, 3)).shape == (3, 4, 4)
    again = tipe.train(write_colours("other", 8, "xy", seed=1), model=wide.folder / "best.tipe", freeze=True, **QUIET)
    assert again.model.classes == ("x", "y")
    Path("fast").mkdir()
    with pytest.raises(FileError, match="to use the preset fast"):  # a path wins
        tipe.train("set", pretrained="fast")
    with pytest.raises(ArgumentError, match="at most 4"):
        tipe.train("set", pretrained="best", stages=5)


def test_a_run_that_is_stopped_before_its_first_step_keeps_its_features(words, cli, monkeypatch):
    options = ["--data", write_colours("set", 15), "--pretrained", "fast", "--no-plots"]
    computed = []
    compute = FeatureStore.compute

    def counting(*arguments):
        computed.append(1)
        if len(computed) == stop:
            signal.raise_signal(signal.SIGINT)
        return compute(*arguments)

    monkeypatch.setattr(FeatureStore, "compute", counting)
    stop = 0
    cli("train", *options, "--out", "whole")
    total = len(computed)
    for stop in (2, 9):  # in the feature pass, and later
        computed.clear()
        run = f"run{stop}"
        assert "--resume" in cli("train", *options, "--out", run, status=130).err
        assert "--resume" in cli("train", *options, "--out", run, status=1).err
        assert "cannot change" in cli("train", "--out", run, "--resume", "--seed", 1, status=1).err
        cli("train", "--out", run, "--resume", "--no-plots")
        assert len(computed) == total
        assert Path(run, "best.tipe").read_bytes() == Path("whole/best.tipe").read_bytes()


def test_weights_that_do_not_learn_have_no_optimiser_state(words):
    run = tipe.train(write_colours("set", 25), pretrained="small", freeze=True, folds=0, epochs=2, out="run", **QUIET)
    with open("run/last.tipe", "rb") as file:
        tensors = json.loads(checkpoint.read_header(file, "last")[1])["tensors"]
    assert {entry["name"] for entry in tensors if "moment" in entry["role"]} == {"head.weight", "head.bias"}
    assert weights_of(tipe.train(out="run", resume=True, epochs=3, **QUIET).model) != weights_of(run.model)
    assert settings_of(run)["weight_decay"] > 0.01
