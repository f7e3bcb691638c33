"""A run destroys nothing: neither an older result, nor the user's own files, nor its own finished work."""

import errno
import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import tipe
from tests.helpers.common import python, weights_of
from tests.helpers.datafiles import write_backbone, write_colours
from tipe import checkpoint
from tipe.data import splits
from tipe.errors import ArgumentError, DataError, FileError
from tipe.support import system

QUIET = {"plots": False, "progress": False}
FROM_OLD = {"data": "set", "model": "run/best.tipe", "out": "run", "overwrite": True, "epochs": 2, "seed": 1, **QUIET}


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file() and path.name != ".lock"}


@pytest.fixture
def old_run():
    tipe.train(write_colours("set", 12, side=8), model="mlp", epochs=1, out="run", progress=False)
    Path("run/notes.txt").write_text("mine")
    return contents("run")


@pytest.mark.parametrize(
    "mistake", [{"freeze": "no_such_layer"}, {"lr": -1}, {"data": "absent"}, {"class_weights": [1, 2]}, {"views": 2}]
)
def test_a_refused_overwrite_leaves_the_old_run(mistake, old_run):
    with pytest.raises(tipe.TipeError):
        tipe.train(**FROM_OLD | mistake)
    assert contents("run") == old_run and sorted(os.listdir("run")) == sorted(old_run)


class Killed(BaseException):
    pass


def test_an_overwrite_that_is_stopped_at_any_write_leaves_one_model_whole_and_can_be_finished(old_run, monkeypatch):
    shutil.copytree("run", "old")
    tipe.train(**FROM_OLD)
    new_run = contents("run")
    assert new_run["notes.txt"] == b"mine" and new_run["best.tipe"] != old_run["best.tipe"]
    assert "curves.png" in old_run and sorted(os.listdir("run")) == sorted(
        name for name in old_run if ".png" not in name
    )
    replace, outcomes = system.replace, []

    def replace_until_killed(source, target):
        if "run" in Path(target).parts and not next(writes_left, 0):
            raise Killed
        replace(source, target)

    while True:
        shutil.rmtree("run")
        shutil.copytree("old", "run")
        writes_left = iter(range(len(outcomes), 0, -1))
        with monkeypatch.context() as patch:
            patch.setattr(system, "replace", replace_until_killed)
            try:
                tipe.train(**FROM_OLD)
                break
            except Killed:
                pass
        left = contents("run")
        assert all(left[name] in (old_run[name], new_run[name]) for name in ("best.tipe", "last.tipe", "model.onnx"))
        outcomes.append("old" if left == old_run else "new" if left["best.tipe"] == new_run["best.tipe"] else "mixed")
        if len(outcomes) > 1:  # the first write stores the settings, without which there is nothing to resume
            tipe.train(out="run", resume=True, **QUIET)
            assert contents("run") == new_run and sorted(os.listdir("run")) == sorted(new_run)
    assert set(outcomes) == {"old", "new"} and len(outcomes) > 15


def test_an_overwrite_that_is_killed_outright_leaves_the_old_run(old_run):
    kill = "lambda row: os.kill(os.getpid(), getattr(signal, 'SIGKILL', signal.SIGTERM))"
    done = python("-c", f"import os, signal, tipe; tipe.train(**{FROM_OLD}, on_epoch={kill})")
    assert done.returncode and contents("run") == old_run
    assert len(tipe.train(out="run", resume=True, **QUIET).history) == 2


@pytest.mark.parametrize("name", ["report.html", "results.json", "model.onnx", "curves.png", "best.tipe"])
@pytest.mark.parametrize("overwrite", [False, True])
def test_the_users_own_files_are_never_replaced(name, overwrite):
    os.mkdir("project")
    Path("project", name).write_text("mine")
    with pytest.raises(FileError, match=f"no run wrote.*{name}"):
        tipe.train(out="project", overwrite=overwrite, epochs=1, **QUIET)
    assert contents("project") == {name: b"mine"}


def test_a_run_never_hides_the_data():
    write_colours("set", 8, side=8)
    for out in ("set", "set/red"):
        with pytest.raises(ArgumentError, match="holds the data"):
            tipe.train("set", out=out, **QUIET)
    tipe.train("set", model="mlp", epochs=1, out="set/run", progress=False)
    tipe.train(model="mlp", epochs=1, out="set", **QUIET)
    data = tipe.data.load("set")
    assert (len(data.unsplit), len(data.classes)) == (24, 3)


def test_a_full_disk_at_the_first_checkpoint_keeps_the_folds_and_features(monkeypatch, capsys):
    options = {"data": write_colours("set", 10), "pretrained": write_backbone(), "freeze": True, "folds": 3}
    whole = tipe.train(**options, **QUIET)

    def write_to_full_disk(path, *arguments):
        raise FileError(f"cannot write {path}: {os.strerror(errno.ENOSPC)}")

    with monkeypatch.context() as patch, pytest.raises(FileError, match="No space"):
        patch.setattr(checkpoint, "write", write_to_full_disk)
        tipe.train(**options, out="run", plots=False)
    assert "--resume" in capsys.readouterr().err and any(Path("run/unfinished").glob("features*"))
    resumed = tipe.train(out="run", resume=True, plots=False)
    assert "Fold " not in capsys.readouterr().err and weights_of(resumed.model) == weights_of(whole.model)


def test_folds_are_not_reused_after_the_labels_have_been_corrected(monkeypatch):
    write_colours("set", 10, noise=2, side=8)
    files = sorted(str(file.relative_to("set")) for file in Path("set").rglob("*.png"))
    options = {"data": "set/labels.csv", "model": "mlp", "epochs": 12, "folds": 3, **QUIET}
    Path("set/labels.csv").write_text("file,label\n" + "".join(f"{f},{'abc'[i % 3]}\n" for i, f in enumerate(files)))
    write = checkpoint.write

    def write_until_the_last_fold(path, *arguments):
        if "fold-3" in str(path):
            raise Killed
        write(path, *arguments)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(checkpoint, "write", write_until_the_last_fold)
        tipe.train(**options, out="run")
    Path("set/labels.csv").write_text("file,label\n" + "".join(f"{file},{Path(file).parent}\n" for file in files[1:]))
    resumed, fresh = tipe.train(out="run", resume=True, **QUIET), tipe.train(**options)
    assert np.array_equal(resumed.evaluation.probabilities, fresh.evaluation.probabilities)
    assert resumed.evaluation.accuracy > 0.9


def test_a_run_resumes_on_its_stored_split_however_the_data_would_now_be_split(monkeypatch, cli):
    options = {"data": write_colours("set", 20, side=8), "model": "mlp", "epochs": 3, "validation": 0.3, **QUIET}
    whole = tipe.train(**options)
    with pytest.raises(SystemExit):
        tipe.train(**options, out="run", on_epoch=lambda row: sys.exit())
    monkeypatch.setattr(splits, "TEST_FRACTION", 0.5)
    os.rename("set/red/0-0.png", "set/red/renamed.png")
    resumed = tipe.train(out="run", resume=True, **QUIET)
    assert weights_of(resumed.model) == weights_of(whole.model) and resumed.evaluation.loss == whole.evaluation.loss
    write_colours("set", 1, seed=1, side=8)
    with pytest.raises(DataError, match="had 60 images, and now has 63"):
        tipe.train(out="run", resume=True, **QUIET)
    assert json.loads(Path("run/results.json").read_text())["test"]["loss"] == whole.evaluation.loss
