"""Regression and multi-label, from the command line and from Python; and what a classifier's figures may hide."""

import csv
import json
import os
import warnings
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import tipe
from tests.helpers.common import assert_close, run_onnx
from tests.helpers.datafiles import csv_rows, write_csv, write_folder, write_picture
from tipe import nn
from tipe.errors import DataError, ResultWarning
from tipe.tasks.records import largest


def turned(digits, count):
    """Ones and sevens, each turned by a whole number of degrees."""
    images = digits.train.images[np.isin(digits.train.labels, (1, 7))][:count]
    angles = np.random.default_rng(0).integers(-80, 81, len(images))
    pictures = [
        Image.fromarray(image[0]).rotate(angle, Image.BILINEAR) for image, angle in zip(images, angles, strict=True)
    ]
    return np.stack(pictures), angles


def side_by_side(digits, count):
    """Two of the digits 0 to 4 in each picture."""
    rows = np.random.default_rng(0).choice(np.flatnonzero(digits.train.labels < 5), (count, 2))
    images = np.concatenate(digits.train.images[rows.T, 0], axis=2)
    return images, np.eye(5, dtype=np.uint8)[digits.train.labels[rows]].max(axis=1)


def test_the_angle_of_a_turned_digit(cli, digits):
    images, angles = turned(digits, 1000)
    np.savez("turned.npz", x=images, y=angles)
    run = json.loads(cli("train", "--data", "turned.npz", "--task", "regress", "--epochs", 12, "--json").out)
    assert run["test_r2"] > 0.85 and run["test_interval"][0] < run["test_mae"] < run["test_interval"][1] < 15
    assert {"scatter.png", "mistakes.png", "curves.png"} < set(os.listdir("runs/1"))
    assert "val_mae" in Path("runs/1/history.csv").read_text()

    test = tipe.data.load("turned.npz", task="regress").test
    errors = run_onnx("runs/1/model.onnx", test.images / np.float32(255))[:, 0] - test.labels
    expected = [np.abs(errors).mean(), np.sqrt(np.mean(errors**2)), 1 - np.mean(errors**2) / test.labels.var()]
    for model in ("runs/1/best.tipe", "runs/1/model.onnx"):
        figures = json.loads(cli("eval", model, "--data", "turned.npz", "--json").out)
        assert [figures[name] for name in ("mae", "rmse", "r2")] == pytest.approx(expected, 1e-4)
    assert "MAE" in cli("export", "runs/1/best.tipe", "angle.onnx", "--data", "turned.npz").out

    write_picture("one.png", images[0])
    (record,) = json.loads(cli("predict", "angle.onnx", "one.png", "--json").out)
    angle = run_onnx("angle.onnx", images[:1, None] / np.float32(255)).item()
    assert 0 < record.pop("unfamiliarity") < 1
    assert record == {"file": "one.png", "values": {"value": pytest.approx(angle, abs=1e-3)}}
    assert cli("predict", "angle.onnx", "one.png").out.split() == ["file", "value", "one.png", f"{angle:.4g}"]


def average_precision(truth, scores):
    return np.mean([truth[scores >= score].mean() for score in scores[truth]])


def test_the_digits_in_a_picture_of_several(cli, digits):
    images, labels = side_by_side(digits, 2000)
    np.savez("several.npz", x=images, y=labels)
    printed = cli("train", "--data", "several.npz", "--model", "lenet5", "--epochs", 6, "--json")
    assert "note: the task is multilabel" in printed.err and json.loads(printed.out)["test_f1"] > 0.85
    assert {"precision_recall.png", "mistakes.png"} < set(os.listdir("runs/1"))

    cli("export", "runs/1/best.tipe", "several.onnx")
    test = tipe.data.load("several.npz").test
    chances, truth = run_onnx("several.onnx", test.images / np.float32(255)), test.labels > 0
    assert_close(tipe.load("runs/1/best.tipe").predict(test.images), chances, 1e-5)
    found = chances > json.loads(tipe.inspect("several.onnx").metadata["thresholds"])
    f1 = 2 * (truth & found).sum(0) / (truth.sum(0) + found.sum(0))
    figures = json.loads(cli("eval", "several.onnx", "--data", "several.npz", "--json", "--mistakes").out)
    assert figures["f1"] == pytest.approx(f1.mean()) and [row["f1"] for row in figures["classes"]] == pytest.approx(f1)
    precisions = list(map(average_precision, truth.T, chances.T))
    assert [row["average_precision"] for row in figures["classes"]] == pytest.approx(precisions, 1e-4)
    assert len(figures["mistakes"]) == (found != truth).any(axis=1).sum()

    np.savez("test.npz", x=test.images)
    records = json.loads(cli("predict", "several.onnx", "test.npz", "--json").out)
    assert [r["labels"] for r in records] == [[str(i) for i in np.flatnonzero(row)] for row in found]
    rows = list(csv.DictReader(cli("predict", "several.onnx", "test.npz", "--csv").out.splitlines()))
    assert [row["labels"] for row in rows] == ["; ".join(r["labels"]) for r in records]


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_prices_in_millions_beside_fractions(precision):
    x = np.random.default_rng(0).random((400, 1, 3, 3), np.float32)
    y = np.stack([4e6 + 3e6 * x[:, 0, 0, 0], 1e-3 * x[:, 0, 1, 1]], axis=1)
    model, data = tipe.Model([nn.Flatten(), nn.Dense(2)], (1, 3, 3)), tipe.data.Dataset(x, y, ["price", "share"])
    tipe.Trainer(model, tipe.Adam(0.2), schedule=tipe.Schedule()).fit(data, 40, 32, progress=False)
    assert (model.task, model.evaluate(data).r2) == ("regress", pytest.approx(1, abs=1e-3))
    tipe.export(model, "model.onnx", precision=precision, data=(x, y))
    assert (np.abs(run_onnx("model.onnx", x) - y).max(axis=0) < 0.1 * y.std(axis=0)).all()

    again = tipe.load("model.onnx") if precision == "fp32" else model
    tipe.Trainer(again, tipe.Adam(1e-4)).fit(data, progress=False)  # it keeps its units
    assert (again.task, again.classes, again.evaluate(data).r2 > 0.99) == ("regress", ("price", "share"), True)


def test_a_regression_that_knows_its_units_is_not_given_others():
    x = np.random.default_rng(0).normal(size=(64, 2))
    model, data = tipe.Model([nn.Dense(1)], (2,)), (x, x @ [20, -3] + 100)
    tipe.Trainer(model, tipe.SGD(0.2), loss=tipe.MeanSquaredError()).fit(data, 60, progress=False)
    tipe.Trainer(model).fit(data, progress=False)
    assert model.evaluate(data).mae < 0.1


def test_ages_are_values_and_class_numbers_are_classes(digits, cli):
    images, ages = digits.train.images[:300], np.random.default_rng(0).integers(18, 80, 300)
    assert tipe.data.load((images, ages.astype(float))).task == "regress"
    assert tipe.data.load((images, digits.train.labels[:300].astype(float))).classes == digits.classes
    assert len(tipe.data.load((images, ages.astype(float)), task="classify").classes) == 80
    with pytest.raises(DataError, match=r"--task regress.*--task classify"):
        tipe.data.load((images, ages))
    write_csv("ages.csv", csv_rows(images, ages + 0.5))
    write_folder("ages", images, ages)
    assert np.array_equal(tipe.data.load("ages.csv").unsplit.labels, ages + 0.5)
    assert np.array_equal(tipe.data.load("ages", task="regress").unsplit.labels, np.sort(ages))
    with pytest.raises(DataError, match="have fractions"):
        tipe.data.load("ages.csv", task="classify")

    np.savez("ages.npz", x=images, y=ages)
    assert "the task is regress" in cli("train", "--data", "ages.npz", "--loss", "mse", "--epochs", 1, "--no-plots").err
    cli("train", "--out", "runs/1", "--resume", "--epochs", 2, "--no-plots")
    for source in ("ages.npz", "ages"):
        assert cli("eval", "runs/1/best.tipe", "--data", source).out.startswith("MAE ")
    (record,) = tipe.load("runs/1/best.tipe").predict_files(Image.fromarray(images[0, 0]))
    assert 18 < record["values"]["value"] < 80


@pytest.mark.parametrize(
    ("heading", "highest", "task"),
    [
        ("count", 40, "regress"),
        ("cellCount", 5, "regress"),
        ("n_eggs", 40, "regress"),
        ("class_id", 40, "classify"),
        ("grade", 5, "classify"),
        ("eggs", 40, None),
    ],
)
def test_a_columns_heading_tells_counts_from_classes_or_else_the_user_must(heading, highest, task, digits):
    write_folder("set", digits.train.images[:90], ["images"] * 90)
    write_csv("set/labels.csv", [["file", heading], *([f"{i}.png", str(i % (highest + 1))] for i in range(90))])
    if task:
        assert tipe.data.load("set").task == task
    else:
        with pytest.raises(DataError, match=r"'eggs'.*41 different whole numbers.*--task regress"):
            tipe.data.load("set")


def test_a_model_is_fine_tuned_from_one_task_to_the_next(digits):
    images, labels = digits.train.images[:200], digits.train.labels[:200]
    model = tipe.Model([nn.Flatten(), nn.Dense(10), nn.Softmax()], (1, 28, 28))
    for task, ops in [("multilabel", ["Sigmoid"]), ("classify", []), ("regress", ["Mul", "Add"]), ("classify", [])]:
        with warnings.catch_warnings(action="ignore"):
            run = tipe.train((images, labels), model=model, task=task, epochs=1, plots=False, progress=False)
        model, found = run.model, tipe.inspect(run.folder / "best.tipe")
        assert (found.task, [node.op for node in found.nodes]) == (task, ["Reshape", "Dense", *ops])


def faulty_digits(digits):
    """Nineteen whole digits to one with a bar across it."""
    images, faulty = digits.train.images[:1000].copy(), np.arange(1000) % 20 == 0
    images[faulty, :, 12:16, 2:26] = 255
    return images, np.where(faulty, "faulty", "good")


def test_balanced_weights_with_smoothing_find_the_rare_class(digits):
    run = tipe.train(faulty_digits(digits), class_weights="balanced", epochs=10, plots=False, progress=False)
    assert run.evaluation.accuracy >= 0.99 and run.evaluation.recall[0] >= 0.9
    assert run.history[-1]["val_accuracy"] > 0.98


def epochs_chosen(rights, labels, loss=None):
    """The best epoch of a run whose validation images are right as `rights` says, at first and after each epoch."""
    model = tipe.Model([nn.Dense(2, bias=False)], (len(labels),))
    trainer, epochs, rights = tipe.Trainer(model, tipe.SGD(0), loss=loss), len(rights) - 1, iter(rights)

    def rig(*_):
        model.parameters()["dense1.weight"][:] = np.eye(2)[np.where(next(rights), labels, 1 - labels)].T

    data = np.eye(len(labels)), labels
    rig()
    trainer.fit(data, epochs, len(labels), validation=data, on_step=rig, best="best.tipe", progress=False)
    assert tipe.load("best.tipe").evaluate(data).accuracy == trainer.history[trainer.best_epoch - 1]["val_accuracy"]
    return trainer.best_epoch


def test_the_best_epoch_is_not_chosen_on_noise():
    def firsts(size, *counts):
        return [np.arange(size) < count for count in counts]

    assert epochs_chosen(firsts(16, 5, 8, 12, 10, 11), np.arange(16) % 2) == 4
    assert epochs_chosen(firsts(1600, 500, 800, 1200, 1190, 1100), np.arange(1600) % 2) == 3
    labels = np.int64(np.arange(200) >= 190)
    never, finds = labels == 0, np.arange(200) >= 20
    assert epochs_chosen([never, never, finds, never], labels, tipe.CrossEntropy(0.1, "balanced")) == 2


def test_a_run_that_ends_worse_than_it_began_says_so():
    with pytest.warns(ResultWarning, match="ended worse than it began"):
        epochs_chosen([np.arange(100) < count for count in (65, 50, 51)], np.arange(100) % 2)


def test_an_evaluation_gives_its_uncertainty_its_wrong_files_and_what_it_never_finds(cli):
    write_folder("set", np.uint8([0] * 7 + [255] * 3)[:, None, None, None], ["dark"] * 8 + ["light"] * 2)
    model = tipe.Model([nn.Flatten(), nn.Dense(2)], (1, 1, 1))
    model.classes = ["dark", "light"]
    model.parameters()["dense1.weight"][:], model.parameters()["dense1.bias"][:] = 0, [1, 0]
    tipe.save(model, "model.tipe")
    printed = cli("eval", "model.tipe", "--data", "set", "--mistakes")
    assert printed.out.startswith("mean recall 50.00%, accuracy 80.00%") and "no better than guessing" in printed.err
    assert tipe.evaluate(model, "set", group="none").interval == pytest.approx(
        (0.4902, 0.9433), abs=1e-4
    )  # Wilson's, for 8 of 10
    assert "never finds light" in printed.err
    assert [line.split()[:3] for line in printed.out.splitlines()[-2:]] == [
        [str(Path(f"set/light/{n}.png")), "light", "dark"] for n in (8, 9)
    ]


def test_the_top_classes_are_found_without_a_full_sort():
    rows = np.random.default_rng(0).random((50, 300))
    assert np.array_equal(largest(rows, 3), np.argsort(-rows)[:, :3])
    assert largest(np.ones((2, 300)), 3)[:, 0].tolist() == [0, 0]


def test_predictions_are_printed_as_they_come(cli):
    tipe.save(model := tipe.Model([nn.Flatten(), nn.Dense(4)], (1, 2, 2)), "model.tipe")
    np.savez("many.npz", x=np.random.default_rng(0).random((2500, 2, 2)))
    assert json.loads(cli("predict", "model.tipe", "many.npz", "--json").out) == model.predict_files("many.npz")
    assert len(cli("predict", "model.tipe", "many.npz", "--csv").out.splitlines()) == 2501
    Path("junk").write_text("junk")
    assert len(cli("predict", "model.tipe", "many.npz", "junk", status=1).out.splitlines()) == 2501


@pytest.mark.parametrize("count", [2, 3, 5, 40])
def test_an_interval_holds_the_truth_19_times_in_20(count):
    model, random = tipe.Model([nn.Dense(1)], (1,)), np.random.default_rng(0)
    model.task = "regress"
    zeros = np.zeros((count, 1), np.float32)
    intervals = [model.evaluate((zeros, random.normal(100, 1, (count, 1)))).interval for _ in range(600)]
    assert 0.925 < np.mean([low < 100 < high for low, high in intervals]) < 0.975
