"""The figure that is printed is the one that new pictures get, and a prediction knows when it is unsure."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import tipe
from tests.helpers import boxfiles
from tests.helpers.common import run_onnx, weights_of
from tests.helpers.datafiles import texture, write_backbone, write_colours, write_picture
from tests.helpers.maskfiles import write_set
from tipe import nn
from tipe.data.splitting import folds_of, held_by_group, rebalanced
from tipe.errors import ArgumentError, DataError, ResultWarning
from tipe.graph.card import Calibration
from tipe.network.ridge import Ridge
from tipe.tasks import predictor_of
from tipe.tasks.calibration import calibrate
from tipe.tasks.classify.metrics import ClassifyEvaluation
from tipe.tasks.classify.suspects import suspect_labels
from tipe.tasks.multilabel.thresholds import best_threshold
from tipe.training.state import Progress

QUIET = {"plots": False, "progress": False}
CHANGES = [np.fliplr, lambda x: x // 2, lambda x: np.roll(x, 6, axis=1), lambda x: np.flipud(x) + 40]


def write_shots(root, objects, seed=0):
    """Several shots of each object, whose labels mean nothing. Their names do not give them away."""
    random = np.random.default_rng(seed)
    for number in range(objects):
        pixels = texture(random)
        for shot in [pixels, *(change(pixels) for change in CHANGES)]:
            write_picture(f"{root}/{'ab'[number % 2]}/{random.integers(10**9)}-{seed}x{number}.png", shot)
    return root


def objects_in(part):
    return {Path(file).stem.partition("-")[2] for file in part.files}


def test_shots_of_one_object_stay_on_one_side_and_count_once():
    data = tipe.data.load(write_shots("shots", 30))
    assert len(set(data.unsplit.groups)) == 30 and objects_in(data.train).isdisjoint(objects_in(data.test))
    train, validation = data.train.split(0.2)
    assert objects_in(train).isdisjoint(objects_in(validation))
    with pytest.warns(ResultWarning, match="no better than guessing"):
        run = tipe.train("shots", model="mlp", epochs=2, **QUIET)
    assert run.evaluation.group_count == len(run.evaluation.labels) / 5


@pytest.mark.parametrize("name", ["{}_jpg.rf.{:032x}", "{}_aug_{}", "{} copy {}", "{}_rotated{}"])
def test_copies_are_known_by_the_names_that_tools_give_them(name):
    random = np.random.default_rng(0)
    for number in range(60):
        write_picture(f"set/{number // 30}/{name.format(f'p{number // 3}', number)}.png", texture(random, 16))
    assert len(set(tipe.data.load("set").unsplit.groups)) == 20


def test_a_split_that_leaks_gets_both_figures(cli):
    write_shots("set/train", 10), write_shots("set/test", 4, seed=1)
    for file in sorted(Path("set/train/a").iterdir())[:3]:
        shutil.move(file, "set/test/a")
    printed = cli("train", "--data", "set", "--model", "mlp", "--epochs", 2, "--validation", 0, "--out", "run")
    assert "Training had near-duplicates of 3 of the 23 images. On the other 20: accuracy" in printed.out
    assert len(Path("run/duplicates.csv").read_text().splitlines()) == 4
    assert json.loads(cli("eval", "run/model.onnx", "--data", "set", "--json").out)["without_copies"]["images"] == 20


def test_a_model_is_never_scored_on_what_it_learned_however_the_set_grows():
    write_shots("set", 12)
    model = tipe.train("set", model="mlp", epochs=1, validation=0, **QUIET).model
    learned = objects_in(tipe.data.load("set").train)
    for seed in range(1, 6):
        write_shots("set", 3, seed)
        assert objects_in(tipe.evaluate(model, "set")).isdisjoint(learned)
    assert objects_in(tipe.train("set", model=model, epochs=1, **QUIET).evaluation).isdisjoint(learned)


@pytest.mark.parametrize("seed", range(20))
def test_each_class_is_near_its_share_with_groups(seed):
    random = np.random.default_rng(seed)
    labels = np.repeat(np.repeat(np.arange(4), [60, 14, 10, 5]), 6)
    groups = np.repeat(random.integers(0, 2**32, 89), 6)
    held = rebalanced(held_by_group(groups, labels, 0.2, 0, 0, True), groups, labels, 0.2)
    shares = np.bincount(labels, held) / np.bincount(labels)
    assert ((shares > 0.13) & (shares < 0.27)).all() and not np.intersect1d(groups[held], groups[~held]).size
    folds = folds_of(groups, labels, 5)
    assert all(np.ptp(np.bincount(folds[labels == label], minlength=5)) <= 6 for label in range(4))


@pytest.mark.parametrize("sizes", [(20, 20), (40, 8)], ids=["even", "uneven"])
def test_intervals_cover_the_truth_when_pictures_come_in_groups(sizes):
    random, covered = np.random.default_rng(0), []
    labels, groups = np.repeat(np.repeat([0, 1], sizes), 6), np.repeat(np.arange(sum(sizes)), 6)
    for _ in range(400):
        is_right = random.random(len(labels)) < np.repeat(random.beta(0.35, 0.15, sum(sizes)), 6)  # 70% on average
        result = ClassifyEvaluation(is_right.mean(), 0, ("a", "b"), labels, labels ^ ~is_right, is_right, groups=groups)
        covered.append(result.headline.interval[0] <= 0.7 <= result.headline.interval[1])
    assert 0.91 < np.mean(covered) < 0.99 and result.headline.name == ("accuracy" if sizes[1] > 8 else "mean_recall")


def test_folds_test_every_picture_and_the_model_then_learns_them_all(cli):
    options = ["--data", write_colours("set", 10), "--pretrained", write_backbone(), "--no-plots"]
    found = json.loads(cli("train", *options, "--folds", 3, "--out", "run", "--json").out)
    assert (found["test_images"], found["folds"]) == (30, 3) and 0.7 < found["test_accuracy"] < 1
    assert found["test_baseline"] == pytest.approx(1 / 3) and not Path("run/unfinished").exists()
    assert json.loads(cli("train", "--out", "run", "--resume", "--json").out)["test_loss"] == found["test_loss"]
    for file in ("best.tipe", "model.onnx"):
        with pytest.raises(DataError, match=r"trained on all of these images.*folds gave accuracy"):
            tipe.evaluate(f"run/{file}", "set")
    write_colours("set", 2, seed=1)
    assert all(Path(file).name.startswith("1-") for file in tipe.evaluate("run/best.tipe", "set").files)
    with pytest.raises(ArgumentError, match="at least 2"):
        tipe.train("set", folds=1)


def test_folds_from_scratch_resume_to_the_same_bits(monkeypatch):
    options = {"data": write_colours("set", 12), "model": "mlp", "epochs": 2, "folds": 3, **QUIET}
    whole, step, steps = tipe.train(**options), tipe.training.loop.Loop.step, []

    def stopping(loop, rows):
        steps.append(step(loop, rows))
        if len(steps) == 7:
            loop.signals.received = 2

    monkeypatch.setattr(tipe.training.loop.Loop, "step", stopping)
    with pytest.raises(KeyboardInterrupt):
        tipe.train(**options, out="run")
    resumed = tipe.train(out="run", resume=True, **QUIET)
    assert len(steps) == 3 * 4 + 6 and weights_of(resumed.model) == weights_of(whole.model)
    assert np.array_equal(resumed.evaluation.probabilities, whole.evaluation.probabilities)


def test_a_ridge_judges_each_picture_as_one_fitted_without_its_group():
    random = np.random.default_rng(0)
    x = random.normal(size=(30, 8))
    y = random.normal(size=(30, 2))
    weights = 1 + random.random(30)
    groups = np.arange(30) // 4
    ridge = Ridge([x], y, weights, groups, 0.5)
    for group in range(8):
        a, w = ridge.features[groups != group], ridge.weights[groups != group, None]
        solved = np.linalg.solve(a.T @ (w * a) + 0.5 * np.eye(8), a.T @ (w * ridge.targets[groups != group]))
        rows = np.flatnonzero(groups == group)
        assert np.allclose(ridge.predictions[rows], ridge.features[rows] @ solved)
        assert np.allclose(ridge.predict([x[rows]], rows), ridge.predictions[rows])


def test_suspects_are_the_wrong_labels_and_not_the_rare_class():
    random, truth = np.random.default_rng(0), np.repeat([0, 1, 2], [400, 40, 20])
    features, labels = random.normal(size=(460, 40)) + 1.5 * random.normal(size=(3, 40))[truth], truth.copy()
    labels[:5] = 1
    found = [row for row, *_ in suspect_labels([features], np.eye(3)[labels], 1 / np.bincount(labels)[labels])]
    assert set(found[:4]) <= set(range(5)) and len(found) >= 4 and (truth[found] > 0).sum() <= 1


def test_each_task_states_its_baseline_and_warns_if_it_is_not_beaten():
    random = np.random.default_rng(0)
    images, tags = random.random((200, 1, 6, 6), np.float32), np.float32(random.random((200, 3)) < 0.8)
    with pytest.warns(ResultWarning, match="always predicting every label"):
        result = tipe.train((images, tags), model="mlp", epochs=2, **QUIET).evaluation
    shares = result.labels.mean(axis=0)
    assert result.baseline == pytest.approx(np.mean(2 * shares / (1 + shares)))
    with pytest.warns(ResultWarning, match="no better than"):
        result = tipe.train((images, random.normal(size=200)), model="mlp", epochs=2, **QUIET).evaluation
    assert result.baseline == pytest.approx(np.abs(result.labels - np.median(result.labels)).mean())


def test_a_regression_keeps_its_clearly_better_epoch_and_fine_tuning_its_better_start():
    rows = tuple({"epoch": 1, "loss": 1, "accuracy": None, "lr": 1, "val_loss": loss} for loss in (0.95, 1.13))
    merits = tuple((-loss, 0.01 * loss, 0.3) for loss in (0.9, 0.95, 1.13))
    assert Progress(history=rows, merits=merits).best_epoch() == 1
    assert Progress(history=rows, merits=merits, keeps_start=True).best_epoch() == 0


@pytest.mark.parametrize(
    "settings", [{"pretrained": "backbone.tipe", "freeze": True}, {"model": "mlp", "validation": 0.3}]
)
def test_probabilities_mean_what_they_say_in_every_file(settings):
    write_backbone(side=8), write_colours("set/train", 100, side=8), write_colours("set/test", 200, seed=1, side=8)
    run = tipe.train("set", **settings, label_smoothing=0.3, out="run", **QUIET)
    result, raw = run.evaluation, tipe.evaluate("run/last.tipe", "set")
    assert result.calibration_error < 0.05 < raw.calibration_error and result.probabilities.shape == (600, 3)
    logits = run_onnx("run/model.onnx", tipe.data.prepare(run.model, result.files[:9]) / np.float32(255))
    assert np.allclose(np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True), result.probabilities[:9], atol=1e-4)
    again = tipe.train(out="run", resume=True, **QUIET)
    assert weights_of(again.model) == weights_of(run.model)


def test_a_picture_like_nothing_in_training_is_unfamiliar_and_a_doubtful_one_unsure(cli):
    tipe.train(write_colours("set", 40), pretrained=write_backbone(), freeze=True, out="run", **QUIET)
    write_picture("stripes.png", np.uint8(255 * (np.indices((32, 32))[0] // 2 % 2)))
    for file in ("run/best.tipe", "run/model.onnx"):
        *usual, odd = json.loads(cli("predict", file, write_colours("new", 20, seed=1), "stripes.png", "--json").out)
        assert odd["unfamiliar"] is True and np.mean([record["unfamiliar"] for record in usual]) < 0.15
    assert cli("predict", "run/best.tipe", "stripes.png").out.endswith("unfamiliar\n")
    records = json.loads(cli("predict", "run/best.tipe", "new", "--threshold", 0.9, "--json").out)
    assert {(record["label"] == "unsure", record["probability"] < 0.9) for record in records} == {
        (True, True),
        (False, False),
    }


def test_each_label_has_its_own_threshold(cli):
    random = np.random.default_rng(0)
    logits = random.normal(-3, 1.2, 4000)
    assert 0.1 <= best_threshold(logits, random.random(4000) < 1 / (1 + np.exp(-logits))) <= 0.2  # half of the best F1
    levels = random.random((1500, 2), np.float32)
    tags = np.float32(random.random((1500, 2)) < levels * [0.4, 1] + [0, 0.3] * np.sign(levels - 0.5))
    np.savez("tags.npz", images=np.tile(levels[:, None, None], (1, 1, 5, 3)), labels=tags)
    run = tipe.train("tags.npz", model="mlp", validation=0.3, out="run", **QUIET)
    thresholds = json.loads(tipe.inspect("run/model.onnx").metadata["thresholds"])
    assert thresholds[0] < 0.4 and np.array_equal(run.evaluation.predictions, run.evaluation.probabilities > thresholds)
    for option, limits in [([], thresholds), (["--threshold", 0.8], [0.8, 0.8])]:
        for record in json.loads(cli("predict", "run/model.onnx", "tags.npz", "--json", *option).out):
            assert set(record["labels"]) == {
                t["label"] for t in record["top"] if t["probability"] > limits[int(t["label"])]
            }


@pytest.mark.parametrize("task", ["segment", "detect"])
def test_folds_serve_masks_and_boxes_too(task):
    if task == "segment":
        write_set(count=8)
    else:
        boxfiles.voc("set", [boxfiles.scene(number) for number in range(8)], [])
    run = tipe.train("set", folds=2, epochs=1, image_size=32, plots=False, progress=False)
    assert (run.evaluation.task, run.evaluation.folds, len(run.evaluation.labels)) == (task, 2, 8)


@pytest.mark.parametrize("has_bias_apart", [False, True])
def test_thresholds_decide_alike_whether_or_not_the_head_can_be_scaled(has_bias_apart):
    model = tipe.Model([nn.Dense(2), *([nn.Bias()] if has_bias_apart else []), nn.Sigmoid()], (4,))
    model.task, x = "multilabel", np.random.default_rng(0).normal(size=(200, 4))
    expected = 1 / (1 + (1 / model.predict(x) - 1) ** 0.5) > [0.6, 0.3]
    calibrate(model.network, Calibration(2, (0.6, 0.3)))
    assert bool(model.network.graph.card.calibration.temperature) != has_bias_apart
    np.testing.assert_array_equal(predictor_of(model.network).decode(model.predict(x))[0], expected)


@pytest.mark.filterwarnings("ignore")
def test_a_fine_tuned_model_does_not_inherit_the_doubt_of_a_poor_head():
    random = np.random.default_rng(0)
    noise = tipe.data.Dataset(random.integers(0, 256, (80, 3, 8, 8), np.uint8), np.arange(80) % 2, ("a", "b"))
    data, settings = tipe.data.Data(noise, noise.subset(slice(8))), {"pretrained": write_backbone(side=8), **QUIET}
    frozen, tuned = (tipe.train(data, **settings, **how).model for how in [{"freeze": True}, {"epochs": 1}])
    assert (
        frozen.network.graph.card.calibration.temperature > 1 and not tuned.network.graph.card.calibration.temperature
    )
