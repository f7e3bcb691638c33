"""`Trainer.fit`, with its options."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tipe
from tests.helpers.common import batch, small_cnn, unix_only, weights_of
from tipe import nn
from tipe.errors import ArgumentError, DivergedError


def test_lenet_learns_digits(digits):
    model = tipe.zoo.lenet5()
    history = tipe.Trainer(model, tipe.AdamW(4e-3), schedule=tipe.Schedule(warmup=0.2)).fit(digits.train, 5)
    assert [row["epoch"] for row in history] == [1, 2, 3, 4, 5]
    assert (
        model.evaluate(digits.test).accuracy
        == (model.predict(digits.test.images).argmax(1) == digits.test.labels).mean()
        > 0.95
    )
    assert model.classes == digits.classes


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        (tipe.Schedule("constant", 0.25), [1 / 3, 2 / 3, 1, 1, 1, 1, 1, 1]),
        (tipe.Schedule("linear", 0.5), [0.2, 0.4, 0.6, 0.8, 1, 0.75, 0.5, 0.25]),
        (tipe.Schedule("cosine"), np.cos(np.arange(8) * np.pi / 16) ** 2),
        (tipe.Schedule("one-cycle"), [0.28, 0.76, *np.cos(np.arange(6) * np.pi / 12) ** 2]),
        (tipe.Schedule("step", gamma=0.5), [1, 1, 1, 1, 0.5, 0.5, 0.25, 0.25]),
    ],
)
def test_schedules_and_callbacks(schedule, factors):
    model, steps, epochs = tipe.Model([nn.Dense(2)], (3,)), [], []
    trainer = tipe.Trainer(model, tipe.SGD(0.5), schedule=schedule)
    history = trainer.fit(batch(model, 13), 2, 4, on_step=steps.append, on_epoch=epochs.append)
    assert [step["lr"] for step in steps] == pytest.approx(0.5 * np.array(factors))
    assert epochs == history
    assert history[0]["loss"] == pytest.approx(np.average([step["loss"] for step in steps[:4]], weights=[4, 4, 4, 1]))


def test_early_stopping_keeps_the_best_model():
    model = tipe.Model([nn.Dense(2)], (2,))
    x, y = np.eye(2)[[0, 1] * 8], np.array([0, 1] * 8)
    trainer = tipe.Trainer(model, tipe.SGD(1))
    history = trainer.fit((x, y), 50, validation=(x, 1 - y), patience=3, best="best.tipe")
    assert len(history) == 4
    assert tipe.load("best.tipe").evaluate((x, 1 - y)).loss == pytest.approx(history[0]["val_loss"])


@pytest.mark.parametrize(("freeze", "learning"), [("backbone", "dense1"), (["conv*", "dense1"], "bn1")])
def test_frozen_layers_do_not_change(freeze, learning):
    model = small_cnn()
    tensors = model.parameters() | model.statistics()
    before = {name: array.copy() for name, array in tensors.items()}
    tipe.Trainer(model, tipe.AdamW(), freeze=freeze).fit(batch(model, 20), 2)
    assert all(np.array_equal(before[name], tensors[name]) != name.startswith(learning) for name in tensors)


def test_no_gradient_is_computed_below_frozen_layers():
    model = small_cnn()
    calls = model.network.engine.plan(tipe.Trainer(model, freeze="backbone").session.stepper.job, 8).tape.calls
    assert {call.label[0] for call in calls if call.label[1] == "backward"} == {"dense1"}
    with pytest.raises(ArgumentError, match="did you mean 'conv1'"):
        tipe.Trainer(model, freeze="conv_1")


def test_divergence_stops_with_advice_and_a_good_checkpoint():
    model = tipe.zoo.mlp()
    with pytest.raises(DivergedError, match=r"lower rate.*last good checkpoint"):
        tipe.Trainer(model, tipe.SGD(1e12)).fit(batch(model, 200), 3, checkpoint="run.tipe", save_every=0)
    assert all(np.isfinite(array).all() for array in tipe.load("run.tipe").parameters().values())


def test_a_trailing_softmax_changes_no_loss():
    plain, ended = (tipe.Model([nn.Dense(4), *end], (5,)) for end in ([], [nn.Softmax()]))
    assert tipe.Trainer(plain).fit(batch(plain, 9), 3) == tipe.Trainer(ended).fit(batch(plain, 9), 3)


def test_regression_finds_the_line():
    model, x = tipe.Model([nn.Dense(1)], (2,)), np.random.default_rng(0).normal(size=(64, 2))
    tipe.Trainer(model, tipe.SGD(0.2), loss=tipe.MeanSquaredError()).fit((x, x @ [2, -3] + 1), 60, progress=False)
    assert np.concatenate(list(model.parameters().values()), axis=None) == pytest.approx([2, -3, 1], 1e-3)


def trained(seed):
    model = small_cnn(seed)
    tipe.Trainer(model).fit(batch(model, 200), 3, progress=False)
    return weights_of(model)


@pytest.mark.filterwarnings("ignore:.*fork")
@unix_only("there is no fork")
def test_training_in_a_forked_child():
    tipe.set_num_threads(2)
    expected = trained(0)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(trained, [0]).get(60) == expected


def test_training_from_two_python_threads():
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(trained, range(4))) == list(map(trained, range(4)))


def test_a_model_takes_the_names_of_new_classes_and_keeps_known_ones():
    model = tipe.Model([nn.Dense(2)], (2,))
    for names, expected in [("01", "01"), ("ab", "ab"), ("ba", "ab"), ("b", "ab")]:
        tipe.Trainer(model).fit(tipe.data.Dataset(np.eye(2), [0, 0], names))
        assert model.classes == tuple(expected)


@pytest.mark.parametrize("optimizer", [tipe.AdamW(0.1, weight_decay=1), tipe.SGD(0.1, weight_decay=1)])
def test_weights_that_no_loss_reads_stay_as_they_are(optimizer):
    model = tipe.Model(lambda x: (nn.Dense(2)(x), nn.Dense(3)(x)), (4,))
    before, data = {name: array.copy() for name, array in model.parameters().items()}, (np.eye(4), [0, 1, 0, 1])
    tipe.Trainer(model, optimizer).fit(data, 5, progress=False)
    changed = [name for name, array in model.parameters().items() if (array != before[name]).any()]
    assert changed == ["dense1.weight", "dense1.bias"]


@pytest.mark.parametrize("labels", [[[50.5, 3], [70, 1]], [[1, 1], [0, 1]]], ids=["regress", "multilabel"])
def test_views_stay_live_when_fit_adds_last_layers(labels):
    model, x = tipe.Model([nn.Dense(2)], (2,)), np.eye(2)
    weight = model.parameters()["dense1.weight"]
    before = weight.copy()
    tipe.Trainer(model).fit((x, labels), progress=False)
    assert (weight != before).any() and np.array_equal(weight, model.parameters()["dense1.weight"])
    assert np.ptp([model.predict(row[None]) for row in x], axis=0).min() > 0
    weight[...] = 0
    assert np.ptp([model.predict(row[None]) for row in x], axis=0).max() == 0
