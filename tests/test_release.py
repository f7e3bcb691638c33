"""What was written against a release, or by it, gives the results that it gave then."""

import json
import os
import runpy
import shutil

import numpy as np
import pytest
from PIL import Image

import tipe
from tests.conftest import FILES, python
from tests.datafiles import write_folder
from tipe.data import legacy
from tipe.support.system import IS_WINDOWS

RELEASE, SECOND = FILES / "release-1", FILES / "release-2"
# What depends on a new run's probabilities, which are now calibrated, or on the defaults of fine-tuning.
CALIBRATED = {"train": [1], "multilabel": [2], "predict": np.s_[:, 2:]}
# The segmenter has a bias under its BatchNorm, whose gradient is all rounding, and Adam follows that. What is tested
# with running statistics thus differed by 1% among that release's own instruction sets. Its training losses did not.
WANDER, WANDERING = 0.02, {"segment": [0, 1], "shares": ...}
RECHOSEN = ("fine-tuned", "frozen", "features", "explain", "head", "records", "own")


@pytest.mark.parametrize("release", [RELEASE, SECOND], ids=["first", "second"])
def test_a_script_gives_the_same_results(release):
    done = python(release / "script.py", env=os.environ | {"TIPE_ISA": "baseline"})
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    for name, expected in json.loads((release / "results.json").read_text()).items():
        actual, expected = np.array(found[name], float), np.array(expected, float)
        changed = ... if name in RECHOSEN else CALIBRATED.get(name, [])
        assert actual.shape == expected.shape and np.isfinite(actual[changed]).all()
        if name in WANDERING:
            np.testing.assert_allclose(actual[changed := WANDERING[name]], expected[changed], WANDER, 0.002)
        actual[changed] = expected[changed]
        # Windows' libm differs.
        np.testing.assert_allclose(actual, expected, 5e-3 if IS_WINDOWS else 1e-4, 1e-5, err_msg=name)


@pytest.fixture
def old_run(digits):
    """The folder that the run was trained on, which is split otherwise now; and what that release made of the run."""
    rows = np.flatnonzero(digits.train.labels < 3)[:90]
    write_folder("digits", 255 - digits.train.images[rows], digits.train.labels[rows])
    shutil.copytree(RELEASE / "run", "run")
    return json.loads((RELEASE / "run/results.json").read_text())


def assert_same_history(found, expected, tested=1e-3):
    found, expected = ([{k: v for k, v in row.items() if v is not None} for row in rows] for rows in (found, expected))
    assert [pytest.approx(row, tested) for row in expected] == found
    assert [pytest.approx(row["loss"], 1e-3) for row in expected] == [row["loss"] for row in found]


def test_a_run_is_tested_and_resumed_on_the_split_that_it_had(old_run, cli):
    figures = json.loads(cli("eval", "run/best.tipe", "--data", "digits", "--json").out)
    assert {name: figures[name] for name in old_run["eval"]} == pytest.approx(old_run["eval"], 1e-4)
    for epochs in (4, 4):  # the second time from the file that this release has written
        run = json.loads(cli("train", "--out", "run", "--resume", "--data", "digits", "--epochs", epochs, "--json").out)
        assert_same_history(run["history"], old_run["resumed"]["history"])
        for name in ("test_accuracy", "test_loss", "best_epoch"):
            assert run[name] == pytest.approx(old_run["resumed"][name], 1e-3)


def test_a_program_that_loads_and_splits_as_before_resumes_its_run(old_run):
    train, validation = tipe.data.load("digits").train.split(0.1)
    with pytest.warns(UserWarning, match="earlier release"):
        history = tipe.Trainer.resume("run/last.tipe").fit(train, 4, validation=validation)
    assert_same_history(history, old_run["resumed"]["history"])


def test_an_old_run_on_large_jpegs_gets_the_pixels_that_it_had():
    os.makedirs("set/a")
    Image.effect_mandelbrot((203, 101), (-2, -1, 1, 1), 50).save("set/a/1.jpg")
    with Image.open("set/a/1.jpg") as picture:
        picture.draft(None, (16, 16))
        expected = np.asarray(picture.resize((8, 8), Image.BILINEAR))
    data = tipe.data.load("set", image_size=8).unsplit
    assert np.array_equal(legacy.replayed(data).images[0, 0], expected) and not np.array_equal(
        data.images[0, 0], expected
    )


def test_an_old_regression_is_known_as_one():
    model = tipe.load(RELEASE / "regression.tipe")
    assert (model.task, model.preparation.digit) == ("regress", True)


@pytest.mark.parametrize("name", ["plain", "pretrained", "frozen", "segment"])
def test_an_unfinished_run_of_the_second_release_is_tested_and_goes_on_as_it_would_have(name, cli, monkeypatch):
    monkeypatch.setenv("TIPE_ISA", "baseline")
    runpy.run_path(str(SECOND / "script.py"))["write_sets"]()
    shutil.copytree(SECOND / name, "run")
    old = json.loads((SECOND / "runs.json").read_text())[name]
    figures = json.loads(cli("eval", "run/best.tipe", "--data", old["data"], "--json").out)
    assert {key: figures[key] for key in old["eval"]} == pytest.approx(old["eval"], 1e-4)
    run = json.loads(cli("train", "--out", "run", "--resume", "--data", old["data"], "--no-plots", "--json").out)
    tolerance = WANDER if name == "segment" else 1e-3
    assert_same_history(run["history"], old["resumed"].pop("history"), tolerance)
    assert {key: run[key] for key in old["resumed"]} == pytest.approx(old["resumed"], tolerance)


def test_an_old_model_reads_every_page_of_new_data():
    for number in range(6):
        os.makedirs(f"set/{number % 2}", exist_ok=True)
        first, second = (Image.new("L", (28, 28), 20 * number + 10 * page) for page in range(2))
        first.save(f"set/{number % 2}/{number}.tif", save_all=True, append_images=[second])
    assert len(tipe.data.load("set", model=tipe.load(SECOND / "plain/best.tipe")).unsplit) == 12
