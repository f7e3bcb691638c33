"""Programs that were written against a release still run, and its runs go on."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

import tipe
from tests.helpers.common import FILES, python
from tests.helpers.datafiles import write_colours, write_folder
from tipe.data import splits
from tipe.errors import DataError

FIRST, SECOND, THIRD = (FILES / f"release-{number}" for number in (1, 2, 3))


@pytest.mark.parametrize("release", [FIRST, SECOND], ids=["first", "second"])
def test_a_script_still_runs(release):
    done = python(release / "script.py")
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    assert len(results) > 9 and all(np.isfinite(np.array(value, float)).any() for value in results.values())


def test_an_old_regression_is_known_as_one():
    model = tipe.load(FIRST / "regression.tipe")
    assert (model.task, model.preparation.digit) == ("regress", True)


@pytest.fixture
def first_run(digits):
    """A run that kept no record of its images, and the folder that it split in a way that is gone."""
    rows = np.flatnonzero(digits.train.labels < 3)[:90]
    write_folder("digits", 255 - digits.train.images[rows], digits.train.labels[rows])
    shutil.copytree(FIRST / "run", "run")


def test_a_run_whose_split_is_lost_goes_on_and_reports_no_metric(first_run, cli):
    assert "--split all" in cli("eval", "run/best.tipe", "--data", "digits", status=1).err
    old = tipe.Trainer.resume("run/last.tipe")
    for epochs in (4, 5):  # the second time from the files that this release has written
        steps = []
        with pytest.warns(UserWarning) as notes:
            run = tipe.train("digits", out="run", resume=True, epochs=epochs, on_step=steps.append, progress=False)
        assert any("no test metric" in str(note.message) for note in notes)
        assert run.evaluation is None and not run.report.exists() and run.best_epoch == len(run.history) == epochs
        assert run.history[: len(old.history)] == old.history and "val_loss" not in run.history[-1]
        assert steps[0]["step"] == old.steps + 1 and steps[0]["loss"] < old.history[0]["loss"]
        old = tipe.Trainer.resume("run/last.tipe")
    assert "test_accuracy" not in json.loads(cli("train", "--out", "run", "--resume", "--json").out)


def test_a_program_that_loads_and_splits_as_before_resumes_its_run(first_run):
    train, validation = tipe.data.load("digits").train.split(0.1)
    with pytest.warns(UserWarning, match="cannot be rebuilt"):
        history = tipe.Trainer.resume("run/last.tipe").fit(train, 4, validation=validation)
    assert len(history) == 4 and "val_loss" not in history[-1]


@pytest.mark.parametrize("split_has_changed", [False, True])
@pytest.mark.parametrize(
    ("run", "data"),
    [
        (SECOND / "plain", "photos"),
        (SECOND / "pretrained", "photos"),
        (SECOND / "frozen", "photos"),
        (SECOND / "segment", "marked"),
        (THIRD / "plain", "photos"),
        (THIRD / "grouped", "labels.csv"),
    ],
    ids=lambda value: "/".join(Path(value).parts[-2:]),
)
def test_an_unfinished_run_goes_on_and_is_never_tested_on_its_training_images(
    run, data, split_has_changed, monkeypatch
):
    runpy.run_path(str(SECOND / "script.py"))["write_sets"]()
    shutil.copytree(run, "run")
    old = tipe.Trainer.resume("run/last.tipe")
    whole = tipe.data.load(data, model=old.model).unsplit
    record = old.model.network.trained_on
    certainly_unseen = {whole.files[row] for row in np.flatnonzero(~record.may_include(whole.hashes))}
    if split_has_changed:
        monkeypatch.setattr(splits, "TEST_FRACTION", 0.5)
    steps = []
    resumed = tipe.train(data, out="run", resume=True, on_step=steps.append, plots=False, progress=False)
    assert steps[0]["step"] == old.steps + 1 and len(resumed.history) == old.session.progress.epochs
    tested = {str(Path(file).relative_to(Path.cwd())) for file in resumed.evaluation.files}
    listed = {whole.files[row] for row in np.flatnonzero(record.lists(whole.hashes))}
    assert tested.isdisjoint(listed) and (tested <= certainly_unseen or not split_has_changed)
    assert set(tipe.evaluate(run / "best.tipe", data).files) <= certainly_unseen


def test_an_old_run_refuses_other_data():
    shutil.copytree(THIRD / "plain", "run")
    with pytest.raises(DataError, match="different training data"):
        tipe.train(write_colours("other", 20), out="run", resume=True)


def test_an_old_export_loses_its_checksums_when_it_is_exported_again():
    checksums = tipe.inspect(THIRD / "plain/model.onnx").metadata["trained_on"]
    tipe.export(THIRD / "plain/model.onnx", "again.onnx")
    assert len(checksums) > 800 and checksums[:16].encode() not in Path("again.onnx").read_bytes()
