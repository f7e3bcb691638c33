"""The commands, as a user runs them."""

import csv
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import tipe
from tests.helpers.common import ROOT, python, run_onnx, small_cnn, unix_only
from tests.helpers.datafiles import csv_rows, write_csv, write_folder, write_idx, write_picture
from tipe.support.canvas import shorten
from tipe.support.system import IS_WINDOWS

QUICK = ["train", "--no-plots", "--epochs", 1]
IMAGE_SUFFIXES = ["confusion.png", "curves.png", "filters.png", "mistakes.png", "preview.png"]


def test_train_py_trains_on_all_of_mnist():
    done = python(ROOT / "train.py", "--epochs", 1, "--json")
    assert "Training on 54,000 images, validating on 6,000, testing on 10,000." in done.stderr
    result, test = json.loads(done.stdout), tipe.data.load(ROOT / "datasets/mnist").test
    assert sorted(os.listdir("runs/1")) == sorted(
        [
            "best.tipe",
            "last.tipe",
            "model.onnx",
            "history.csv",
            "report.html",
            "results.json",
            "mistakes.csv",
            "test_predictions.npz",
            "tipe_split.npz",
            *IMAGE_SUFFIXES,
        ]
    )
    outputs = tipe.load("runs/1/best.tipe").predict(test.images)
    assert result["test_accuracy"] == (outputs.argmax(1) == test.labels).mean() > 0.97
    assert result["train_seconds"] > 0
    assert np.abs(run_onnx("runs/1/model.onnx", test.images / np.float32(255)) - outputs).max() < 1e-4
    assert all(np.asarray(Image.open(f"runs/1/{name}")).std() > 10 for name in IMAGE_SUFFIXES)


def test_a_bare_train_says_what_it_uses_and_never_overwrites(cli):
    printed = cli(*QUICK)
    assert "--data mnist" in printed.err and "images/s" in printed.err and "\r" not in printed.err
    assert f"predict {Path('runs/1/best.tipe')}" in printed.out
    cli(*QUICK)
    before = Path("runs/1/last.tipe").read_bytes()
    assert before == Path("runs/2/last.tipe").read_bytes()
    assert "--resume" in cli(*QUICK, "--out", "runs/1", "--seed", 1, status=1).err
    assert before == Path("runs/1/last.tipe").read_bytes()


def test_resume_restores_the_settings_and_adds_epochs(cli, digits):
    settings = [
        "--model",
        "mlp",
        "--schedule",
        "constant",
        "--warmup",
        0,
        "--lr",
        0.002,
        "--validation",
        0.3,
        "--no-plots",
    ]
    cli("train", *settings, "--epochs", 3, "--out", "whole")
    cli("train", *settings, "--epochs", 1, "--out", "run")
    cli("train", "--no-plots", "--out", "run", "--resume", "--epochs", 2)
    cli("train", *settings, "--out", "run", "--resume", "--epochs", 3)
    cli("train", "--no-plots", "--out", "run", "--resume")
    for file in Path("whole").iterdir():
        if file.name not in ("last.tipe", "results.json", "report.html"):  # which say that the run was changed
            assert file.read_bytes() == Path("run", file.name).read_bytes()
    for folder in ("whole", "run"):  # one more epoch shows that the optimiser's state is the same too
        cli("train", "--no-plots", "--out", folder, "--resume", "--epochs", 4)
    assert Path("whole/history.csv").read_bytes() == Path("run/history.csv").read_bytes()
    assert len(Path("run/history.csv").read_text().splitlines()) == 5
    np.savez("other.npz", x=digits.test.images, y=digits.test.labels)
    for change, complaint in [
        (["--lr", 1], "--lr 0.002"),
        (["--data", "other.npz"], "different"),
        (["--epochs", 2], "past"),
    ]:
        assert complaint in cli("train", "--out", "run", "--resume", *change, status=1).err


def test_every_training_option_reaches_the_trainer(cli):
    options = "--model mlp --dropout 0.2 --normalize data --freeze dense1 --optimizer sgd --lr 0.01 --momentum 0.8 "
    options += (
        "--nesterov --weight-decay 0.001 --clip-norm 2 --schedule step --milestones 0.4 --gamma 0.5 --warmup 0.1 "
    )
    options += "--label-smoothing 0.2 --class-weights balanced --shift 2 --flip --rotate 5 --scale 0.1 --erase 0.3 "
    printed = cli(*QUICK, *options.split(), "--batch-size", 50, "--patience", 4, "--seed", 5, "--profile").err
    assert re.search(r"dense2 +backward +[\d.]+ +[\d.]+% +\d+", printed)
    trainer = tipe.Trainer.resume("runs/1/last.tipe")
    settings = trainer.session.stepper.settings
    assert (settings.optimizer, settings.clip_norm, settings.seed) == (tipe.SGD(0.01, 0.8, 0.001, True), 2, 5)
    assert (settings.schedule, settings.augment) == (
        tipe.Schedule("step", 0.1, (0.4,), 0.5),
        tipe.Augment(2, True, 5, 0.1, 0.3),
    )
    assert (settings.loss.label_smoothing, settings.frozen) == (0.2, ("dense1.bias", "dense1.weight"))
    assert settings.loss.class_weights[1] < 1 < settings.loss.class_weights[5]
    assert (trainer.steps, trainer.session.progress.patience) == (90, 4)
    assert tipe.inspect("runs/1/last.tipe").tensor("normalize.mean").item() == pytest.approx(0.13, abs=0.01)


def test_own_pictures_with_awkward_names_from_fine_tuning_to_prediction(cli, digits):
    names = np.array(["=1+1", "$frac$", "猫"] if IS_WINDOWS else ["=1+1", "$\\frac$", "\x1b[31m猫"])
    rows = np.flatnonzero(digits.train.labels < 3)[:300]
    write_folder("set", 255 - digits.train.images[rows], names[digits.train.labels[rows]])
    tipe.save(small_cnn(), "base.onnx")
    printed = cli("train", "--data", "set", "--model", "base.onnx", "--freeze", "--lr", 0.003, "--epochs", 10, "--json")
    accuracy = json.loads(printed.out)["test_accuracy"]
    assert accuracy > 0.85 and "head of 10 outputs is replaced" in printed.err
    assert np.array_equal(*(tipe.inspect(path).tensor("conv3.weight") for path in ("base.onnx", "runs/1/model.onnx")))

    result = json.loads(cli("eval", "runs/1/model.onnx", "--data", "set", "--json").out)
    assert (result["accuracy"], result["split"]) == (accuracy, "test")
    write_folder("fresh", 255 - digits.test.images[digits.test.labels == 0], [names[0]] * 96)
    result = json.loads(cli("eval", "runs/1/best.tipe", "--data", "fresh", "--json", "--plots", "plots").out)
    assert (result["images"], sorted(os.listdir("plots"))) == (96, ["confusion.png", "mistakes.png"])
    predictions = json.loads(cli("predict", "runs/1/best.tipe", "fresh", "--json").out)
    assert np.mean([row["label"] == names[0] for row in predictions]) == result["accuracy"] > 0.8

    text = cli("predict", "runs/1/best.tipe", "fresh", "--csv").out
    assert {row["label"] for row in csv.DictReader(text.splitlines())} >= {"'=1+1"}
    for arguments in (
        ["predict", "runs/1/best.tipe", "set"],
        ["eval", "runs/1/best.tipe", "--data", "set"],
        ["inspect", "set"],
    ):
        text += cli(*arguments).out
    assert "\x1b" not in text and "猫" in text


def test_predict_on_data_files_gives_probabilities(cli, digits):
    model, images = tipe.Model([tipe.zoo.layers("mlp"), tipe.nn.Softmax()], (1, 28, 28)), digits.test.images[:4]
    tipe.save(model, "model.tipe")
    write_csv("test.csv", [row[1:] for row in csv_rows(images, range(4))])
    write_idx("t10k-{}-idx{}-ubyte", images, np.arange(4))
    results = json.loads(cli("predict", "model.tipe", "test.csv", "t10k-images-idx3-ubyte", "--json", "--top", 10).out)
    assert [(row["file"][:4], row["index"]) for row in results] == [(f, i) for f in ("test", "t10k") for i in range(4)]
    for row, chances in zip(results, [*model.predict(images)] * 2, strict=True):
        assert (row["label"], row["probability"]) == (str(chances.argmax()), pytest.approx(chances.max(), 1e-5))
        assert sum(choice["probability"] for choice in row["top"]) == pytest.approx(1)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("trian", "did you mean 'train'"),
        ("train --model lenet", "did you mean 'lenet5'"),
        ("train --model gone.onnx", "gone.onnx: No such file"),
        ("train --data mnsit", "did you mean 'mnist'"),
        ("train --epochs 0", "epochs"),
        ("train --batch-size 0", "batch-size"),
        ("train --epochs many", "--epochs"),
        ("train --lr nan", "lr"),
        ("train --seed -1", "seed"),
        ("train --threads 0", "threads"),
        ("train --image-size 0", "image_size"),
        ("train --momentum 0.5", "needs --optimizer sgd"),
        ("train --model lenet5 --image-size 6", "layer 'conv2'"),
        ("train --resume", "no run to resume"),
        ("train --out model.tipe", "model.tipe"),
        ("eval model.tipe --data mnist-sample", "--image-size"),
        ("eval junk --data mnist-sample", "junk is not a model file"),
        ("predict model.tipe gone.png", "gone.png: No such file"),
        ("predict model.tipe junk", "junk is not a data file"),
        ("export model.tipe model.pt", "must end in .tipe"),
        ("export model.tipe model.tipe", "the model itself"),
        ("export model.tipe out.tipe --precision fp16", "is for .html, .mjs, .onnx files"),
        ("export model.tipe gone/model.onnx", "cannot write"),
        ("inspect gone.onnx", "No such file"),
    ],
)
def test_a_mistake_gives_one_line_and_leaves_nothing(arguments, complaint, cli):
    tipe.save(tipe.zoo.mlp((1, 20, 20)), "model.tipe")
    Path("junk").write_text("junk")
    printed = cli(*arguments.split(), status=2 if arguments.endswith(("trian", "many")) else 1)
    assert printed.out == "" and printed.err.count("tipe: error") == 1
    assert complaint in printed.err.splitlines()[-1]
    assert sorted(path.name for path in Path().rglob("*") if path.name != "runs") == ["junk", "model.tipe"]


def test_a_second_fine_tuning_does_not_normalise_twice_and_exports_spare_runs(cli):
    cli(*QUICK, "--model", "mlp", "--normalize", "data", "--loss", "bce")
    cli(*QUICK, "--model", "runs/1/best.tipe", "--normalize", "data", "--loss", "bce")
    assert tipe.inspect("runs/2/best.tipe").ops["Div"] == 1
    assert "holds a run" in cli("export", "runs/2/best.tipe", "runs/2/last.tipe", status=1).err
    np.savez("blank.npz", x=np.zeros((1, 20, 20), np.uint8))
    (result,) = json.loads(cli("predict", "runs/2/best.tipe", "blank.npz", "--json").out)
    assert result["probability"] == tipe.load("runs/2/best.tipe").predict(np.zeros((1, 1, 28, 28))).max()


def test_average_flips_tests_and_exports_the_averaged_model(cli):
    assert "needs --flip" in cli(*QUICK, "--average-flips", status=1).err
    result = json.loads(cli(*QUICK, "--model", "mlp", "--flip", "--average-flips", "--json").out)
    test, plain, exported = (
        tipe.data.load("mnist-sample").test,
        *map(tipe.load, ["runs/1/best.tipe", "runs/1/model.onnx"]),
    )
    assert np.allclose(exported.predict(test.images), exported.predict(test.images[..., ::-1]), atol=1e-5)
    assert result["test_loss"] == pytest.approx(exported.evaluate(test).loss, 1e-5)
    assert result["test_loss"] < plain.evaluate(test).loss


def test_options_that_the_data_overrules_get_a_note(cli):
    random, parts = np.random.default_rng(0), {}
    for part in ("train", "val", "test"):
        parts |= {f"x_{part}": random.integers(0, 256, (6, 4, 4), np.uint8), f"y_{part}": np.arange(6) % 3}
    np.savez("set.npz", **parts)
    train = ["train", "--data", "set.npz", "--model", "mlp", "--epochs", 1, "--no-plots"]
    assert "note:" not in cli(*train).err
    notes = cli(*train, "--validation", 0.5, "--loss", "mse").err
    assert "--validation is not used" in notes and "read as 3 classes" in notes


@unix_only("there is no /dev/full")
def test_a_full_standard_output_is_no_traceback():
    command = f"'{sys.executable}' -m tipe inspect mnist-sample > /dev/full"
    done = subprocess.run(command, shell=True, capture_output=True)
    assert (done.returncode, done.stderr) == (1, b"tipe: error: cannot print: No space left on device\n")


def test_good_pictures_are_predicted_before_a_bad_one_is_an_error(cli):
    tipe.save(tipe.zoo.mlp(), "m.tipe")
    write_picture("good.png", np.zeros((28, 28), np.uint8))
    Path("bad.png").write_text("no picture")
    printed = cli("predict", "m.tipe", "bad.png", "good.png", "--json", status=1)
    assert [record["file"] for record in json.loads(printed.out)] == ["good.png"] and "bad.png" in printed.err


def test_a_runs_folder_is_not_taken_for_a_model_or_for_data(cli):
    Path("run").mkdir()
    tipe.save(tipe.zoo.mlp(), "run/best.tipe")
    for command in (["inspect", "run"], ["predict", "run", "a.png"]):
        assert f"its model is {Path('run/best.tipe')}" in cli(*command, status=1).err


def test_as_many_other_classes_get_a_new_head(cli):
    model = tipe.zoo.mlp(classes=2)
    model.classes = ["glass", "metal"]
    tipe.save(model, "m.tipe")
    np.savez("d.npz", images=np.uint8(np.arange(20)).repeat(784).reshape(20, 28, 28), labels=["ant", "bee"] * 10)
    said = cli("train", "--data", "d.npz", "--model", "m.tipe", "--epochs", 1, "--no-plots").err
    assert "replaced by a new one" in said


def test_ordinary_names_of_any_script_still_name_their_files(cli):
    names = [
        "Screenshot 9.41.07\u202fAM.png",
        "猫\u3000写真.png",
        "می\u200cروم.png",
        "👩\u200d🔬\xa0\u2068a\u2069.png",
    ]
    for name in names:
        Image.new("L", (28, 28)).save(name)
    tipe.save(tipe.zoo.mlp(), "model.tipe")
    rows = csv.DictReader(cli("predict", "model.tipe", *names, "--csv").out.splitlines())
    assert [row["file"] for row in rows] == names
    assert all(name in cli("predict", "model.tipe", name).out and shorten(name, 99) == name for name in names[:3])
