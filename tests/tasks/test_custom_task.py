"""A task that tipe has never heard of, and a loss of several outputs and targets."""

import json
from dataclasses import dataclass

import numpy as np
import pytest

import tipe
from tests.helpers.common import ROOT, assert_close, python, run_onnx
from tests.helpers.datafiles import write_picture
from tipe import nn
from tipe.augment import Warp
from tipe.nn.net import Net
from tipe.nn.symbol import Symbol
from tipe.ops.loss import LOSSES, Loss
from tipe.support.native import Clock


def spots(points, height=20, width=24):
    y, x = np.mgrid[:height, :width] + 0.5
    return np.float32([np.exp(-((x - a) ** 2 + (y - b) ** 2) / 3) for a, b in points])


def command(*words):
    """In a process of its own, which has imported the task's file and done nothing else."""
    code = f"import sys; sys.path.insert(0, {str(ROOT)!r}); import tests.helpers.toy_task, tipe.cli; "
    code += "sys.exit(tipe.cli.main())"
    done = python("-c", code, *words)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_task_in_one_file_trains_evaluates_predicts_and_exports():
    # All on the left, so flips must teach the rest.
    points = np.random.default_rng(0).uniform(0.2, [0.5, 0.8], (600, 2))
    np.savez("points.npz", x=spots(points * [24, 20]), y=points)
    run = json.loads(command("train", "--data", "points.npz", "--task", "point", "--out", "run", "--json"))
    assert run["task"] == "point" and run["test_interval"][0] < run["test_distance"] < 0.02
    figures = json.loads(command("eval", "run/model.onnx", "--data", "points.npz", "--json"))
    assert figures["distance"] == pytest.approx(run["test_distance"], 1e-4)

    picture = np.uint8(255 * spots([(18, 8)])[0])
    write_picture("right.png", picture)
    (record,) = json.loads(command("predict", "run/best.tipe", "right.png", "--json"))
    assert record["values"] == pytest.approx({"x": 0.75, "y": 0.4}, abs=0.04)
    assert "distance" in command("export", "run/best.tipe", "point.onnx", "--data", "points.npz")
    found = run_onnx("point.onnx", picture[None, None] / np.float32(255))
    assert_close(found[0], list(record["values"].values()), 1e-5)


def test_contributing_shows_that_task():
    code = (ROOT / "tests/helpers/toy_task.py").read_text().partition("\n\n")[2]
    assert code in (ROOT / "CONTRIBUTING.md").read_text()


def test_points_go_where_their_pixels_go():
    points = np.random.default_rng(0).uniform(-3, 3, (50, 2)) + np.array([30, 20])
    warp = Warp(tipe.Augment(3, True, 40, 0.2, crop=0.7), Clock())
    moved, (y, x) = warp.images(spots(points, 40, 60)[:, None])[:, 0], np.mgrid[:40, :60] + 0.5
    centres = np.stack([(moved * axis).sum(axis=(1, 2)) / moved.sum(axis=(1, 2)) for axis in (x, y)], axis=1)
    assert np.abs(warp.points(points[:, None], (1, 40, 60))[:, 0] - centres).max() < 0.05
    assert np.abs(centres - points).max() > 5


def test_a_loss_reads_outputs_and_targets_by_name(monkeypatch):
    @dataclass(frozen=True)
    class Both(Loss):
        def outputs(self, graph, shapes):
            return dict(zip(["left", "right"], graph.outputs, strict=True))

        def target_shapes(self, shape):
            return {"a": (1,), "b": (1,)}

        def targets(self, labels, size):
            return {"a": labels[:, :1].copy(), "b": labels[:, 1:].copy()}

        def formula(self, shapes):
            net = Net()
            left, right, a, b = (Symbol(net, net.input(name, shape)) for name, shape in shapes.items())
            return net.finish([(((left - a) ** 2).sum() + ((right - b) ** 2).sum()).name])

    monkeypatch.setitem(LOSSES, "both", Both)
    model = tipe.Model(lambda x: (nn.Dense(2)(x), nn.Dense(3)(x)), (4,))
    model.task = "regress"
    x, labels = np.random.default_rng(0).random((5, 4)), np.random.default_rng(1).random((5, 2))
    found = tipe.Trainer(model, loss=Both()).gradients(x, labels)
    for layer, output, target in zip(["dense1", "dense2"], model.predict(x), labels.T, strict=True):
        assert_close(found[f"{layer}.weight"], 2 * (output - target[:, None]).T @ x / 5, 1e-5)
