"""A teacher, and pictures without labels."""

import json
from pathlib import Path

import numpy as np
import pytest

import tipe
from tests.helpers.common import weights_of
from tests.helpers.datafiles import texture, write_backbone, write_folder, write_picture
from tests.helpers.maskfiles import shapes, write_set
from tipe.errors import ArgumentError, DataError
from tipe.run import teaching
from tipe.training.feature_cache import FeatureStore
from tipe.training.ranks import ranks_for

QUIET = {"plots": False, "progress": False}


def labels_for(task, images, digits):
    if task == "multilabel":
        return np.stack([digits % 2, digits > 4], axis=1)
    return digits if task == "classify" else np.float32(digits > 4) + images.mean(axis=(1, 2, 3)) / 50


@pytest.mark.parametrize("task", ["classify", "multilabel", "regress"])
def test_a_pupil_learns_from_pictures_without_labels(task, digits):
    def part(data):
        return tipe.data.Dataset(
            data.images,
            labels_for(task, data.images, data.labels),
            data.classes if task == "classify" else None,
            task=task,
        )

    train, test = part(digits.train), part(digits.test)
    teacher = tipe.train(tipe.data.Data(train, test), epochs=2, **QUIET)
    write_folder("more", train.images[100:600], [""] * 500)
    few, settings = tipe.data.Data(train.subset(slice(30)), test), {"model": "mlp", "validation": 0, **QUIET}
    alone = tipe.train(few, **settings)
    taught = tipe.train(few, teacher=teacher.model, unlabelled="more", views=2, epochs=8, **settings)
    low, found, high = (run.evaluation.score() for run in (alone, taught, teacher))
    assert (found - low) / (high - low) > 0.6


def write_textures(root, numbers):
    for number in numbers:
        write_picture(
            f"{root}/{'ab'[number % 2]}/{number}.png", texture(np.random.default_rng(number)) + 50 * (number % 2)
        )


@pytest.fixture
def lesson():
    write_textures("set/train", range(12))
    write_textures("set/test", range(12, 18))
    write_textures("more", range(8, 30))
    write_picture("more/mirrored.png", texture(np.random.default_rng(12))[:, ::-1] // 2)
    tipe.train("set", pretrained=write_backbone(side=96), freeze=True, out="teacher", **QUIET)
    return {"teacher": "teacher/best.tipe", "unlabelled": "more", "model": "mlp", "views": 2, "epochs": 3, **QUIET}


def test_test_pictures_and_their_near_copies_are_never_taught(lesson, monkeypatch):
    seen, outputs, taught = [], FeatureStore.outputs, teaching.taught
    monkeypatch.setattr(FeatureStore, "outputs", lambda *given: seen.append(given[3]) or outputs(*given))
    monkeypatch.setattr(teaching, "taught", lambda *given: seen.append(taught(*given)) or seen[-1])
    with pytest.warns(UserWarning, match="7 unlabelled images left out"):
        tipe.train("set", validation=0, **lesson)
    count, data = seen  # so the teacher ran once
    assert sorted(int(Path(file).stem) for file in data.files[::2]) == [*range(12), *range(18, 30)]
    assert count == len(data) == 48 and not np.array_equal(*data.read([0, 1]))


@pytest.mark.filterwarnings("ignore:.*left out")
def test_a_taught_run_resumes_exactly(lesson):
    def stop(row):
        if row["step"] == 4:
            raise KeyboardInterrupt

    whole = tipe.train("set", **lesson)
    with pytest.raises(KeyboardInterrupt):
        tipe.train("set", out="cut", on_step=stop, save_every=0, **lesson)
    assert weights_of(tipe.train(out="cut", resume=True, **QUIET).model) == weights_of(whole.model)


@pytest.mark.filterwarnings("ignore:.*left out")
def test_what_cannot_be_taught_is_named(lesson):
    for change, words in [
        ({"teacher": None, "views": None}, "needs --teacher"),
        ({"folds": 3}, "--folds"),
        ({"task": "multilabel"}, "teacher's task"),
    ]:
        with pytest.raises(ArgumentError, match=words):
            tipe.train("set", **lesson | change)
    with pytest.raises(DataError, match="labelled already"):
        tipe.train("set", **lesson | {"unlabelled": "set"})
    write_picture("set/train/c/1.png", texture(np.random.default_rng(99)))
    with pytest.raises(DataError, match="the teacher knows"):
        tipe.train("set", **lesson)


def test_masks_are_taught_through_the_teachers_own():
    write_set()
    teacher = tipe.train("set", epochs=4, image_size=32, **QUIET)
    for number in range(4):
        write_picture(f"more/{number}.png", shapes(50 + number, 70, 64 + number)[0])
    data = tipe.data.load("set")
    unlabelled = teaching.read_unlabelled({"unlabelled": "more"}, data)
    store = FeatureStore(Path("features"), ranks_for(False), verbose=False)
    masks = teaching.taught(data, unlabelled, teacher.model, tipe.Recipe(unlabelled="more"), store).labels[-4:]
    assert all(np.mean(mask == shapes(50 + i, 70, 64 + i)[1]) > 0.9 for i, mask in enumerate(masks))
    assert (
        tipe.train("set", teacher=teacher.model, unlabelled="more", epochs=4, image_size=32, **QUIET).evaluation.miou
        > 0.7
    )


@pytest.mark.filterwarnings("ignore")
def test_a_pupils_report_is_of_the_users_own_pictures(lesson):
    write_picture("set/test/a/again.png", texture(np.random.default_rng(2))[:, ::-1])
    facts = json.loads((tipe.train("set", validation=0, **lesson).folder / "results.json").read_text())
    assert (facts["train_images"], facts["leak_count"], facts["group_count"]) == (12, 1, 0)


@pytest.mark.filterwarnings("ignore")
def test_erasing_alone_makes_views(lesson, monkeypatch):
    seen, taught = [], teaching.taught
    monkeypatch.setattr(teaching, "taught", lambda *given: seen.append(taught(*given)) or seen[-1])
    tipe.train("set", erase=1.0, flip=False, crop=1.0, shift=0, validation=0, **lesson)
    picture, view = seen[0].read([0, 1])
    assert 0.5 < np.mean(picture == view) < 1


@pytest.mark.filterwarnings("ignore")
def test_a_pupil_is_as_sure_as_its_teacher(monkeypatch):
    monkeypatch.setattr(tipe.tasks.teaching, "TEACHER_WEIGHT", 1.0)  # so that the labels count for nothing
    rng = np.random.default_rng(0)
    teacher, pupil = (tipe.Model([tipe.nn.Flatten(), tipe.nn.Dense(3)], (1, 4, 4)) for _ in range(2))
    (storage,) = teacher.network.graph.storages
    storage.values[:] = rng.normal(0, 0.5, len(storage.values))
    outputs = teacher.predict(images := rng.random((400, 1, 4, 4), np.float32) - 0.5)
    part = tipe.data.Dataset(images, np.arange(400) % 3, ("a", "b", "c"))
    settings = {"shift": 0, "validation": 0, "epochs": 40, "lr": 0.1, "weight_decay": 0.0, **QUIET}
    run = tipe.train(tipe.data.Data(part, part.subset(slice(50))), model=pupil, teacher=teacher, **settings)
    np.testing.assert_allclose(np.diff(run.model.predict(images)), np.diff(outputs), atol=0.02)
