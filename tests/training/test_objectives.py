"""Training by an objective, and a loop of one's own."""

import copy
from pathlib import Path

import numpy as np
import pytest

import tipe
from tests.helpers.common import assert_close, batch, small_cnn, weights_of
from tipe import nn
from tipe.errors import ArgumentError, DataError, DivergedError, FormatError, ShapeError

RANDOM = np.random.default_rng(0)


def classifying(model):
    return lambda images, labels: tipe.CrossEntropy()(model(images), labels)


def test_a_classifier_as_an_objective_follows_the_built_in_step_and_is_traced_once_for_each_shape():
    first, second, sizes = small_cnn(dropout=0), small_cnn(dropout=0), []

    def objective(images, labels):
        sizes.append(len(images))
        return classifying(second)(images, labels)

    data = batch(first, 50)
    by_loss = tipe.Trainer(first, tipe.SGD(0.01, 0.9), loss=tipe.CrossEntropy()).fit(data, 3, 16, progress=False)
    by_objective = tipe.Trainer(second, tipe.SGD(0.01, 0.9), objective=objective).fit(data, 3, 16, progress=False)
    assert sizes == [16, 2]
    assert by_objective[-1]["loss"] == pytest.approx(by_loss[-1]["loss"], 1e-4)
    assert_close(*(np.frombuffer(weights_of(model), np.float32) for model in (first, second)), 1e-4)


def test_losses_on_symbols_and_their_gradients_are_pytorchs():
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    output, target = RANDOM.normal(0, 2, (7, 4, 3, 2)), RANDOM.random((7, 4, 3, 2))
    classes, weights = RANDOM.integers(4, size=(7, 3, 2)), (1.0, 2.0, 0.5, 3.0)
    cases = [
        (tipe.L1(), target, functional.l1_loss),
        (tipe.Huber(0.7), target, lambda x, y: functional.huber_loss(x, y, delta=0.7)),
        (tipe.MeanSquaredError(), target, functional.mse_loss),
        (tipe.BinaryCrossEntropy(), target, functional.binary_cross_entropy_with_logits),
        (lambda x, y: tipe.BinaryCrossEntropy()(nn.Sigmoid()(30 * x), y), target, lambda x, y: cases[3][2](30 * x, y)),
        (tipe.CrossEntropy(), classes, functional.cross_entropy),
        (tipe.CrossEntropy(), target / target.sum(1, keepdims=True), functional.cross_entropy),
        (
            tipe.CrossEntropy(0.2, weights),
            classes,
            lambda x, y: functional.cross_entropy(x, y, torch.tensor(weights).double(), label_smoothing=0.2),
        ),
    ]
    for ours, labels, theirs in cases:
        x = torch.tensor(output, requires_grad=True)
        expected = theirs(x, torch.from_numpy(labels))
        expected.backward()
        value, (slope, by_labels) = tipe.grad(lambda x, y, loss=ours: loss(x, y), output, labels)
        assert value == pytest.approx(expected.item(), 1e-5) and (by_labels is None) == (labels is classes)
        assert_close(slope, x.grad.numpy(), 1e-5, str(ours))


def test_the_gradient_of_an_input_by_finite_differences_changes_no_model():
    model = tipe.Model([nn.Conv2d(3, 3), nn.BatchNorm(), nn.Tanh(), nn.Dropout(), nn.Flatten(), nn.Dense(4)], (1, 6, 6))
    (images, labels), before = batch(model, 5), weights_of(model)
    value, (slope, _) = tipe.grad(classifying(model), images, labels)
    assert value == pytest.approx(model.evaluate((images, labels)).loss, 1e-5) and weights_of(model) == before
    up, down = (model.evaluate((images + step * np.sign(slope), labels)).loss for step in (1e-3, -1e-3))
    assert (up - down) / 2e-3 == pytest.approx(np.abs(slope).sum(), 1e-2)
    as_bytes = (255 * images).astype(np.uint8)
    assert_close(*(tipe.grad(classifying(model), x, labels)[1][0] for x in (as_bytes, as_bytes / 255)), 1e-5)


def test_noise_has_its_distribution_and_is_new_for_each_step_sample_and_call():
    def drawn(kind, seed):
        weight = nn.parameter(np.zeros((2, 50_000)))
        objective = lambda x: (weight * nn.concat([nn.noise((1, 50_000), kind) for _ in range(2)]) * x).sum()  # noqa: E731
        trainer = tipe.Trainer(weight, objective=objective, seed=seed)
        return np.concatenate([2 * trainer.gradients(x)["parameter"] for x in ([1.0, 0], [1.0, 0], [0, 1.0])])

    normal, uniform = drawn("normal", 0), drawn("uniform", 0)
    assert np.array_equal(normal, drawn("normal", 0))
    assert np.abs(np.corrcoef(np.concatenate([normal, drawn("normal", 1)])) - np.eye(12)).max() < 0.02
    assert np.quantile(normal, [0.00135, 0.1587, 0.5, 0.8413, 0.99865]) == pytest.approx([-3, -1, 0, 1, 3], abs=0.05)
    assert np.quantile(uniform, [0, 0.3, 1]) == pytest.approx([0, 0.3, 1], abs=0.005)


def test_a_parameter_that_stands_alone_and_logged_values():
    slope, model = nn.parameter(0.0), tipe.Model([nn.Bias()], (1,))
    x = RANDOM.normal(size=(256, 1))

    def objective(x, y):
        error = model(x * slope) - y
        return {"loss": error**2, "distance": abs(error)}

    trainer = tipe.Trainer({"slope": slope, "model": model}, tipe.SGD(0.1), objective=objective)
    assert trainer.evaluate((x, 3 * x + 1)).metrics["distance"] == pytest.approx(np.abs(3 * x + 1).mean(), 1e-5)
    history = trainer.fit((x, 3 * x + 1), 12, validation=(x, 3 * x + 1), progress=False)
    assert (slope.value, model.parameters()["bias1.bias"][0]) == pytest.approx((3, 1), 1e-3)
    assert history[0]["distance"] > 1 > 0.01 > history[-1]["val_distance"]


def test_a_model_that_the_trainer_was_not_given_never_changes():
    learner, fixed = tipe.Model([nn.Bias()], (3,)), tipe.Model([nn.BatchNorm(eps=1e-9)], (3,))
    x, before = RANDOM.normal(5, 2, (64, 3)), weights_of(fixed)
    for training, expected in [(None, (x**2).mean()), (True, 1)]:
        trainer = tipe.Trainer(
            learner, tipe.SGD(0), objective=lambda x, mode=training: fixed(learner(x), training=mode) ** 2
        )
        assert trainer.step(x) == pytest.approx(expected, 1e-4) and weights_of(fixed) == before


def test_gradients_and_apply_are_a_step_with_its_statistics_dropout_and_schedule():
    options = {"clip_norm": 1, "schedule": tipe.Schedule("cosine"), "total_steps": 4}
    whole, halves = (tipe.Trainer(small_cnn(), tipe.AdamW(), **options) for _ in range(2))
    for seed in range(4):
        whole.step(*batch(whole.model, 9, seed))
        halves.apply(halves.gradients(*batch(whole.model, 9, seed)))
    assert weights_of(whole.model) == weights_of(halves.model) != weights_of(small_cnn())
    with pytest.raises(ArgumentError, match="4 steps are done"):
        whole.step(*batch(whole.model, 9))
    with pytest.raises(ArgumentError, match=r"missing: conv1\.weight"):
        whole.apply({})


def test_step_follows_a_schedule_or_says_what_it_needs():
    weight = nn.parameter(0.0)
    trainer = tipe.Trainer(
        weight, tipe.SGD(1), objective=lambda x: weight * x, schedule=lambda done: 1 - done, total_steps=4
    )
    for _ in range(4):
        trainer.step([1.0])
    assert weight.value == -(1 + 0.75 + 0.5 + 0.25)
    with pytest.raises(ArgumentError, match="total_steps"):
        tipe.Trainer(small_cnn(), schedule=tipe.Schedule("cosine")).step(*batch(small_cnn(), 2))


def test_accumulated_batches_are_one_large_batch():
    large, small = (tipe.Trainer(small_cnn(norm=False, dropout=0), tipe.SGD(0.1), accumulate=count) for count in (1, 3))
    images, labels = batch(large.model, 20)
    large.step(images, labels)
    for rows in (slice(3), slice(3, 15), slice(15, 20)):
        assert small.steps == 0
        small.step(images[rows], labels[rows])
    assert_close(*(np.frombuffer(weights_of(trainer.model), np.float32) for trainer in (small, large)), 1e-5)


def test_the_average_of_the_weights_is_what_is_validated_and_kept():
    trainer, seen = tipe.Trainer(small_cnn(), tipe.Adam(0.01), ema=0.8), []
    data = batch(trainer.model, 48)
    note = lambda _: seen.append(trainer.model.state_dict()["dense1.weight"])  # noqa: E731
    history = trainer.fit(data, 2, 16, validation=data, best="best.tipe", on_step=note, progress=False)
    average = seen[0]
    for weight in seen[1:]:
        average = 0.8 * average + 0.2 * weight
    assert_close(trainer.averaged_model.state_dict()["dense1.weight"], average, 1e-6)
    assert np.array_equal(trainer.model.state_dict()["dense1.weight"], seen[-1])
    assert history[-1]["val_loss"] == pytest.approx(trainer.averaged_model.evaluate(data).loss, 1e-5)
    assert weights_of(tipe.load("best.tipe")) == weights_of(trainer.averaged_model)


def noisy_autoencoder():
    encoder = tipe.Model([nn.Dense(4), nn.BatchNorm(), nn.Dropout()], (6,))
    decoder = tipe.Model([nn.Dense(6)], (4,))
    objective = lambda x: {"loss": (decoder(encoder(x) + nn.noise(4)) - x) ** 2, "size": abs(x)}  # noqa: E731
    return tipe.Trainer(
        [encoder, decoder], objective=objective, schedule=tipe.Schedule("cosine"), accumulate=2, ema=0.9
    )


def test_a_fit_by_an_objective_resumes_exactly_from_any_batch():
    data = (RANDOM.normal(size=(50, 6)),)
    options = {"validation": data, "progress": False}
    noisy_autoencoder().fit(data, 2, 16, checkpoint="whole.tipe", **options)
    for last in (1, 4, 7):
        first, count = noisy_autoencoder(), iter(range(1, 9))
        on_step = lambda _, first=first, count=count, last=last: next(count) == last and first.stop()  # noqa: E731
        first.fit(data, 2, 16, checkpoint="run.tipe", on_step=on_step, **options)
        tipe.restore(second := noisy_autoencoder(), "run.tipe")
        second.fit(data, checkpoint="run.tipe", **options)
        assert Path("run.tipe").read_bytes() == Path("whole.tipe").read_bytes()
    assert weights_of(tipe.load("run.tipe", part="1")) == weights_of(second.model[1])
    with pytest.raises(FormatError, match=r"tipe\.restore"):
        tipe.Trainer.resume("run.tipe")
    with pytest.raises(FormatError, match="several models: 0, 1"):
        tipe.load("run.tipe")


def test_a_restore_that_does_not_fit_changes_nothing():
    tipe.save({"a": small_cnn(), "b": small_cnn()}, "both.tipe")
    first = small_cnn(seed=1)
    before = weights_of(first)
    with pytest.raises(ShapeError, match=r"conv1\.weight.*'b' in both\.tipe"):
        tipe.restore({"a": first, "b": tipe.zoo.lenet5()}, "both.tipe")
    with pytest.raises(FormatError, match="no part 'c'"):
        tipe.restore({"a": first, "c": small_cnn()}, "both.tipe")
    with pytest.raises(FormatError, match="no run for 'a'"):
        tipe.restore({"a": tipe.Trainer(first)}, "both.tipe")
    assert weights_of(first) == before


def test_mistakes_in_an_objective_are_named():
    model, unused = tipe.Model([nn.Dense(3)], (4,)), tipe.Model([nn.Dense(2, name="lonely")], (3,))
    x, y = np.ones((2, 4)), np.array([0, 3])
    for models, objective, error, message in [
        (model, lambda x, y: model(x[:, :2]), ShapeError, r"takes samples of the shape \(4,\).*\(2,\)"),
        (
            model,
            lambda x, y: tipe.L1()(model(x), x),
            ShapeError,
            r"'x' has the shape \(4,\), but the output has \(3,\)",
        ),
        (model, lambda x, y: model(x) if y > 0 else x, ArgumentError, "`if`"),
        ([model, unused], lambda x, y: model(x), ArgumentError, r"never reaches.*'1'.*lonely\.weight"),
        (
            [model, unused],
            lambda x, y: model(x).sum() + unused(model(x)).detach().sum(),
            ArgumentError,
            "never reaches",
        ),
        (model, lambda x, y: nn.Dense(1)(model(x)), ArgumentError, "new weight inside the objective"),
        (model, lambda x: model(x), ArgumentError, "there are 2"),
        (model, lambda x, y: {"error": model(x)}, ArgumentError, '"loss"'),
        (model, lambda x, y: model(x).sum() + x.reshape(len(x), -1).sum(), ShapeError, "leave the batch size out"),
        (model, lambda x, y: tipe.CrossEntropy()(model(x), 3), ArgumentError, "from 0 to 2, not 3"),
        (model, lambda x, y: 1.0, ArgumentError, "must return a Symbol"),
        (model, classifying(model), DataError, "'labels' holds 3"),
    ]:
        with pytest.raises(error, match=message):
            tipe.Trainer(models, objective=objective).step(x, y)


def test_an_objective_sees_the_layers_that_another_trainer_adds():
    model, offset, x = tipe.Model([nn.Dense(1)], (3,)), nn.parameter(0.0), RANDOM.normal(size=(64, 3))
    trainer = tipe.Trainer(offset, tipe.SGD(0), objective=lambda x: model(x) + offset)
    trainer.step(x)
    tipe.Trainer(model).fit((x, 100 * x[:, :1] + 500), progress=False)
    assert trainer.step(x) == pytest.approx(model.predict(x).mean(), 1e-5) == pytest.approx(500, abs=50)


def test_a_callback_cannot_change_frozen_layers_whose_outputs_are_cached():
    model = tipe.zoo.lenet5()
    with pytest.raises(ArgumentError, match=r"the frozen 'conv1\.bias' has changed"):
        trainer = tipe.Trainer(model, freeze="backbone")
        trainer.fit(batch(model, 20), 2, on_step=lambda _: model.parameters()["conv1.bias"].fill(1), progress=False)


def test_divergence_names_the_first_layer_and_changes_nothing():
    model = tipe.Model(
        [nn.Dense(3), lambda x: -abs(x), nn.Sequential(lambda x: x.log(), name="bad"), nn.Dense(2)], (4,)
    )
    before = copy.deepcopy(model)
    for trainer in (tipe.Trainer(model), tipe.Trainer(model, objective=classifying(model))):
        with pytest.raises(DivergedError, match=r"first in the output of '(model1\.)?bad\.log1'"):
            trainer.step(*batch(model, 3))
    root = tipe.Model([nn.Scale(name="gain"), lambda x: x.sqrt()], (2,))
    with pytest.raises(DivergedError, match=r"the gradient of 'gain\.weight'"):
        tipe.Trainer(root, loss=tipe.L1()).step(np.zeros((1, 2)), np.ones((1, 2)))
    assert weights_of(model) == weights_of(before)


@pytest.mark.parametrize(
    "objective",
    [
        lambda x, masks: tipe.CrossEntropy()(x, masks[:, None]),
        lambda x, masks: tipe.CrossEntropy()(x[..., ::2, ::2], masks[:, ::2, ::2]),
        lambda x, masks: tipe.CrossEntropy()(x[..., ::2, ::2], nn.MaxPool2d(2)(masks[:, None])),
        lambda x, masks: tipe.CrossEntropy()(x[:, :2], (masks - 1).maximum(0)),
        lambda x, masks: x * (masks[:, None] == np.arange(3).reshape(3, 1, 1)),
        lambda x, masks: x * (masks != 2),
    ],
)
def test_uint8_masks_keep_their_values_when_they_are_reshaped_or_compared(objective):
    logits = RANDOM.normal(size=(4, 3, 8, 8))
    masks = RANDOM.integers(3, size=(4, 8, 8))
    assert tipe.grad(objective, logits, masks.astype(np.uint8))[0] == tipe.grad(objective, logits, masks)[0]


def test_class_numbers_are_checked_in_a_column_of_the_labels():
    def objective(x, labels):
        return tipe.CrossEntropy()(x, labels[:, 1])

    logits = np.zeros((2, 3))
    assert tipe.grad(objective, logits, [[0.5, 2], [70, 0]])[0] == pytest.approx(np.log(3))
    with pytest.raises(DataError, match="'labels' holds 3"):
        tipe.grad(objective, logits, [[0, 2], [0, 3]])


def test_the_labels_of_a_dataset_never_replace_a_default_argument():
    weight = nn.parameter(1.0)
    data = tipe.data.Dataset(np.ones((4, 1, 2, 2), np.float32), np.full(4, 3))
    assert tipe.Trainer(weight, objective=lambda x, beta=0.5: weight * x * beta).evaluate(data).loss == 0.5
    assert tipe.Trainer(weight, objective=lambda x, labels=None: weight * x * labels).evaluate(data).loss == 3


def test_the_value_of_a_parameter_can_be_assigned():
    weight = nn.parameter(np.ones(3))
    model = tipe.Model(lambda x: x * weight, (3,))
    weight.value -= 3
    assert model.predict(np.ones((1, 3))).tolist() == [[-2, -2, -2]]
    weight.value = [1, 2, 3]
    assert model.predict(np.ones((1, 3))).tolist() == [[1, 2, 3]]
    with pytest.raises(ShapeError, match=r"\(3,\).*\(2,\)"):
        weight.value = [1, 2]


def test_a_loss_never_takes_sliced_probabilities_for_logits():
    logits = RANDOM.normal(0, 3, (5, 3, 4))
    binary = tipe.BinaryCrossEntropy()
    value, (slope,) = tipe.grad(lambda x: binary(nn.Sigmoid()(x).transpose(1, 2)[:, 0], 1), logits)
    expected, (expected_slope,) = tipe.grad(lambda x: binary(x[:, :, 0], 1), logits)
    assert value == pytest.approx(expected)
    assert_close(slope, expected_slope, 1e-6)
    with pytest.raises(ArgumentError, match="probabilities from the Sigmoid"):
        tipe.grad(lambda x: binary(nn.Sigmoid()(x).mean(), 1), logits)
    with pytest.raises(ArgumentError, match="probabilities from the Softmax"):
        tipe.grad(lambda x: tipe.CrossEntropy()(nn.Softmax()(x)[:, :, 0], 1), logits)
