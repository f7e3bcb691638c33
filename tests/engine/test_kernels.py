"""The kernels that are not ops: losses, optimisers, augmentation and dropout's randomness."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tipe
from tests.helpers.common import assert_close, batch, by_engine, by_runtime, python, small_cnn, unix_only, weights_of
from tipe import nn


def cross_entropy(z, labels, loss):
    logs = z - z.max(1, keepdims=True)
    logs -= np.log(np.exp(logs).sum(1, keepdims=True))
    weights = np.array(loss.class_weights or [1] * z.shape[1])
    targets = (1 - loss.label_smoothing) * np.eye(z.shape[1])[labels] + loss.label_smoothing / z.shape[1]
    return -(targets * weights * logs).sum() / weights[labels].sum()


def squared_error(z, targets, loss):
    return ((z - targets) ** 2).mean()


def binary_cross_entropy(z, targets, loss):
    return (np.logaddexp(0, z) - targets * z).mean()


@pytest.mark.parametrize("reference", [cross_entropy, squared_error, binary_cross_entropy])
def test_losses(reference, isa):
    @settings(max_examples=20)
    @given(st.integers(1, 40), st.integers(2, 20), st.sampled_from([0, 0.1]), st.booleans(), st.sampled_from([1, 60]))
    def check(samples, size, smoothing, weighted, scale):
        random = np.random.default_rng(samples)
        x, labels = random.normal(0, scale, (samples, size)).astype(np.float32), random.random((samples, size))
        loss = tipe.MeanSquaredError() if reference is squared_error else tipe.BinaryCrossEntropy()
        if reference is cross_entropy:
            loss = tipe.CrossEntropy(smoothing, random.uniform(0.5, 2, size) if weighted else None)
            labels = labels.argmax(1)
        model, z = tipe.Model([nn.Bias()], (size,)), x.astype(float)
        slopes = [(reference(z + h, labels, loss) - reference(z - h, labels, loss)) / 2e-5 for h in 1e-5 * np.eye(size)]
        trainer, expected = tipe.Trainer(model, loss=loss), reference(z, labels, loss)
        assert trainer.gradients(x, labels)["bias1.bias"] == pytest.approx(slopes, 1e-4, 1e-6 * scale)
        assert model.evaluate((x, labels), loss=loss).loss == pytest.approx(expected, 1e-5, 1e-6)
        assert trainer.step(x, labels) == pytest.approx(expected, 1e-5, 1e-6)

    check()


def update(o, w, g, state, step):
    if isinstance(o, tipe.AdamW):
        w = w * (1 - o.lr * o.weight_decay)
    else:
        g = g + o.weight_decay * w
    if isinstance(o, tipe.RMSprop):
        state[0] = o.alpha * state[0] + (1 - o.alpha) * g * g
        state[1] = o.momentum * state[1] + g / (np.sqrt(state[0]) + o.eps)
        return w - o.lr * state[1]
    if isinstance(o, tipe.Adadelta):
        state[0] = o.rho * state[0] + (1 - o.rho) * g * g
        move = np.sqrt(state[1] + o.eps) / np.sqrt(state[0] + o.eps) * g
        state[1] = o.rho * state[1] + (1 - o.rho) * move * move
        return w - o.lr * move
    if isinstance(o, tipe.SGD):
        state[0] = o.momentum * state[0] + g
        return w - o.lr * (g + o.momentum * state[0] if o.nesterov else state[0])
    state[:] = [beta * old + (1 - beta) * new for beta, old, new in zip(o.betas, state, (g, g * g), strict=True)]
    m, v = (moment / (1 - beta**step) for moment, beta in zip(state, o.betas, strict=True))
    return w - o.lr * m / (np.sqrt(v) + o.eps)


@pytest.mark.parametrize(
    "optimizer",
    [
        tipe.Adam(0.01),
        tipe.Adam(0.01, (0.8, 0.9), 1e-3, 0.1),
        tipe.AdamW(0.01, weight_decay=0.5),
        tipe.SGD(0.1),
        tipe.SGD(0.1, 0.9, 0.05),
        tipe.SGD(0.1, 0.9, nesterov=True),
        tipe.RMSprop(0.001),
        tipe.RMSprop(0.001, 0.9, 1e-3, 0.1, 0.5),
        tipe.Adadelta(),
        tipe.Adadelta(0.5, 0.8, 1e-3, 0.1),
    ],
    ids=str,
)
def test_optimizers_and_clipping(optimizer, isa):
    @settings(max_examples=5)
    @given(st.integers(1, 300), st.integers(2, 70), st.sampled_from([None, 0.05]))
    def check(inputs, outputs, clip):
        model = tipe.Model([nn.Dense(outputs)], (inputs,))
        trainer = tipe.Trainer(model, optimizer, clip_norm=clip)
        states = {name: [0, 0] for name in model.parameters()}
        for step in range(1, 5):
            x, labels = batch(model, 9, step)
            gradients = {name: g.astype(float) for name, g in trainer.gradients(x, labels).items()}
            scale = min(1, clip / (np.sqrt(sum((g**2).sum() for g in gradients.values())) + 1e-6)) if clip else 1
            before = {name: w.astype(float) for name, w in model.parameters().items()}
            trainer.step(x, labels)
            for name, w in model.parameters().items():
                assert_close(
                    w, update(optimizer, before[name], scale * gradients[name], states[name], step), 2e-6, name
                )

    check()


def test_dropout_keeps_its_share_and_passes_gradients_through_the_same_mask(isa):
    model = tipe.Model([nn.Scale(), nn.Dropout(0.25)], (4000,))
    trainer, ones = tipe.Trainer(model, tipe.SGD(0), loss=tipe.MeanSquaredError()), np.ones((1, 4000), np.float32)
    masks = []
    for _ in range(2):
        gradient = trainer.gradients(ones, 0 * ones)["scale1.weight"]
        masks.append(gradient != 0)
        assert gradient[masks[-1]] == pytest.approx(2 / 0.75**2 / 4000)
        assert trainer.metrics["loss"] == pytest.approx(masks[-1].mean() / 0.75**2, 1e-4)
    assert np.mean(masks) == pytest.approx(0.75, abs=0.02)
    assert np.mean(masks[0] & masks[1]) == pytest.approx(0.75**2, abs=0.03)
    assert np.array_equal(model.predict(ones), ones)


@pytest.mark.parametrize(("fill", "mode"), [("zero", "constant"), ("edge", "edge"), ("auto", "edge")])
def test_shift_and_flip_give_every_exact_move_and_no_other(fill, mode, isa):
    image = np.random.default_rng(0).integers(1, 256, (3, 6, 7), np.uint8)
    moves = [
        np.pad(version / 255, [(0, 0), (1, 1), (1, 1)], mode)[:, i : i + 6, j : j + 7]
        for version in (image, image[:, :, ::-1])
        for i in range(3)
        for j in range(3)
    ]
    results = tipe.Augment(shift=1, flip=True, fill=fill)(np.stack([image] * 300))
    errors = np.abs(results[:, None] - np.stack(moves)).max(axis=(2, 3, 4))
    assert errors.min(axis=1).max() < 1e-6
    assert set(errors.argmin(axis=1)) == set(range(18))


def test_rotation_and_scale_are_a_similarity_within_their_bounds(isa):
    y, x = np.mgrid[-10:11, -10:11].astype(np.float32)
    results = tipe.Augment(rotate=30, scale=0.2)(np.stack([np.stack([x, y, 0 * x + 1])] * 200)).astype(float)
    source = (results[:, 0] + 1j * results[:, 1])[:, 6:15, 6:15]  # bilinear interpolation is exact on a ramp
    factors = source[:, 4, 5]
    assert_close(np.abs(source - factors[:, None, None] * (x + 1j * y)[6:15, 6:15]) + 1, np.ones(source.shape), 1e-4)
    angles, zooms = np.degrees(np.angle(factors)), 1 / np.abs(factors)
    assert -30.01 < angles.min() < -27 and 27 < angles.max() < 30.01
    assert 0.799 < zooms.min() < 0.82 and 1.18 < zooms.max() < 1.201


def test_erase_blanks_one_rectangle_as_often_as_asked(isa):
    blank = tipe.Augment(erase=0.3)(np.ones((1000, 1, 20, 20)))[:, 0] == 0
    assert blank.any(axis=(1, 2)).mean() == pytest.approx(0.3, abs=0.05)
    assert np.array_equal(blank, blank.any(1)[:, None, :] & blank.any(2)[:, :, None])
    assert blank.sum(axis=(1, 2)).max() <= 100


def test_augmentation_is_a_function_of_seed_step_and_sample(isa):
    images, augment = np.random.default_rng(0).random((20, 3, 9, 8)), tipe.Augment(2, True, 20, 0.2, 0.5)
    first = augment(images, 1, 2)
    tipe.set_num_threads(3)
    assert np.array_equal(augment(images[:7], 1, 2), first[:7])
    assert np.array_equal(augment(images.transpose(0, 2, 3, 1)[:, :, :, :], 1, 2), first.transpose(0, 2, 3, 1))
    assert not np.array_equal(augment(images, 1, 3), first)
    assert not np.array_equal(augment(images, 2, 2), first)


@pytest.mark.parametrize("build", [small_cnn, lambda: tipe.zoo.vgg7((3, 12, 12)), tipe.zoo.lenet5, tipe.zoo.mlp])
def test_any_thread_count_gives_the_same_bits(build, isa):
    results = set()
    for threads in (1, 2, 5, 16, 64):
        tipe.set_num_threads(threads)
        model = build()
        trainer = tipe.Trainer(model, augment=tipe.Augment(1, True, 10, 0.1, 0.3), clip_norm=1)
        trainer.fit(batch(model, 101), 2, progress=False)
        results.add(weights_of(model) + model.predict(batch(model, 70)[0]).tobytes())
    assert len(results) == 1


def test_denormals_are_flushed_only_inside_the_kernels(isa):
    tiny = np.full((1, 4), 1e-40, np.float32)
    assert not tipe.Model([nn.Scale()], (4,)).predict(tiny).any()
    assert (tiny * np.float32(2)).view(np.uint32).all()


@pytest.mark.parametrize("run", [by_engine, by_runtime])
def test_sums_over_large_pictures_keep_their_precision(run, isa):
    noise = np.random.default_rng(0).random((1, 700, 700), np.float32)
    x = np.stack([noise, np.full_like(noise, 0.1), 3 + noise / 100], axis=1)
    exact = x.astype(np.float64).reshape(1, 3, -1)
    for layer, expected in [
        (nn.GlobalAvgPool2d(), exact.mean(axis=2)),
        (nn.AvgPool2d(700), exact.mean(axis=2)),
        ([nn.Reshape((3, -1)), nn.L2Normalize(2)], exact / np.linalg.norm(exact, axis=2, keepdims=True)),
        ([nn.Reshape((3, -1)), nn.Softmax(2)], np.exp(exact) / np.exp(exact).sum(axis=2, keepdims=True)),
    ]:
        found = run(tipe.Model([layer], x.shape[1:]), x)[0]
        np.testing.assert_allclose(found.ravel(), expected.ravel(), 5e-7 if expected.ndim == 2 else 3e-6)


def test_statistics_and_losses_over_large_pictures_keep_their_precision(isa):
    x = np.random.default_rng(0).integers(0, 3, (2, 2, 511, 511)) / np.float32(7)
    model, exact = tipe.Model([nn.BatchNorm(momentum=1)], x.shape[1:]), x.astype(np.float32).astype(np.float64)
    trainer = tipe.Trainer(model, tipe.SGD(0), loss=tipe.MeanSquaredError())
    variance = exact.var(axis=(0, 2, 3))
    assert trainer.step(x, np.full_like(x, 0.3)) == pytest.approx(0.09 + np.mean(variance / (variance + 1e-5)), 2e-6)
    np.testing.assert_allclose(model.statistics()["bn1.running_var"], exact.var(axis=(0, 2, 3), ddof=1), 2e-6)
    np.testing.assert_allclose(trainer.gradients(x, np.full_like(x, 0.3))["bn1.bias"], -0.3, 2e-6)
    masks = tipe.Trainer(tipe.Model([nn.Scale(value=0)], x.shape[1:]), loss=tipe.DiceCrossEntropy(0))
    assert masks.step(x, np.zeros((2, 511, 511))) == pytest.approx(np.log(2), 2e-6)


@unix_only("there is no fork")
def test_a_child_that_is_forked_while_another_thread_predicts_can_predict():
    code = """
import os, signal, threading, numpy as np, tipe
model, x, inside, done = tipe.zoo.lenet5(), np.zeros((64, 1, 28, 28), np.float32), threading.Event(), threading.Event()
expected, batch = model.predict(x), model.network.batch
def waiting(arrays, rows):
    if rows.stop and threading.current_thread().name == "other":
        inside.set(), done.wait()
    return batch(arrays, rows)
model.network.batch = waiting
threading.Thread(target=model.predict, args=[x], name="other").start()
inside.wait()
if not os.fork():
    signal.alarm(10)
    os._exit(int((model.predict(x) != expected).any()))
print(os.wait()[1])
done.set()
"""
    assert python("-c", code).stdout == "0\n"
