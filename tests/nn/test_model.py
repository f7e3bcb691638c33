"""Building models, and running them."""

import copy
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import tipe
from tests.helpers.common import ROOT, assert_close, batch, python, run_onnx, small_cnn, unix_only, weights_of
from tests.helpers.datafiles import put
from tipe import nn
from tipe.errors import ArgumentError, DataError, LimitError, ShapeError
from tipe.support import system


@pytest.mark.parametrize(
    ("layers", "complaint"),
    [
        ([nn.Dense(3)], r"dense1.*\(4, 8, 8\).*Flatten"),
        ([nn.Conv2d(4, 9)], r"conv1.*8"),
        ([nn.MaxPool2d(9)], r"pool1.*8"),
        ([nn.Conv2d(6, 3, groups=3)], r"conv1.*groups=3.*4 channels"),
        ([nn.Residual(nn.Conv2d(5, 1))], r"add1.*\(5, 8, 8\).*\(4, 8, 8\)"),
        ([nn.Concat([], nn.MaxPool2d(2))], r"concat1.*\(4, 8, 8\).*\(4, 4, 4\)"),
        ([lambda x: x + x[:, :3]], r"add1.*\(4, 8, 8\).*\(3, 8, 8\)"),
        ([nn.Reshape((7, -1))], "reshape1"),
        ([nn.ReLU], r"write ReLU\(\)"),
        ([nn.Conv2d(0, 3)], "conv1.*channels"),
        ([nn.Dropout(1.0)], "dropout1"),
        ([nn.Softmax(axis=0)], "softmax1.*batch"),
    ],
)
def test_a_wrong_network_is_refused_when_built(layers, complaint):
    with pytest.raises(tipe.TipeError, match=complaint):
        tipe.Model(layers, (4, 8, 8))


def test_branches_and_operators_compute_what_they_say():
    def block(x, y):
        a, b = nn.split(x, 2)
        joined = nn.concat([a * 2 - b, 1 / (b * b + 1)], axis=-1)
        return joined[:, :, ::-2] @ nn.Transpose((0, 2, 1))(y), -y

    x, y = np.random.default_rng(0).normal(size=(5, 4, 3)), np.random.default_rng(1).normal(size=(5, 7, 3))
    a, b = np.split(x, 2, axis=1)
    first, second = tipe.Model(block, [(4, 3), (7, 3)]).predict(x, y)
    assert_close(first, np.concatenate([a * 2 - b, 1 / (b * b + 1)], -1)[:, :, ::-2] @ y.swapaxes(1, 2), 1e-6)
    assert_close(second, -y, 1e-6)


def test_every_layer_trains_and_survives_both_formats():
    images = [
        nn.Normalize([0.5, 0.4, 0.3], 0.2),
        nn.Pad(1, "reflect"),
        nn.Conv2d(4, (3, 2), padding="same"),
        nn.PReLU(),
    ]
    images += [nn.LocalResponseNorm(3), nn.Upsample(), nn.AvgPool2d(3, ceil_mode=True), nn.BatchNorm(), nn.MaxPool2d(2)]
    activations = [nn.ELU(), nn.GELU(), nn.SiLU(), nn.HardSwish(), nn.LeakyReLU(), nn.Tanh(), nn.Clip(-1, 1), nn.ReLU()]
    images += [nn.Concat(*activations, nn.Sigmoid(), nn.HardSigmoid(), nn.Softmax()), nn.Scale(), nn.Bias(None)]
    head = [nn.Concat(nn.GlobalAvgPool2d(), nn.GlobalMaxPool2d()), nn.Flatten(), nn.L2Normalize(), nn.BatchNorm()]
    model = tipe.Model([images, head, nn.Dropout(0.1), nn.Dense(3), nn.LogSoftmax()], (3, 6, 5))
    data = batch(model, 30)
    history = tipe.Trainer(model, tipe.Adam(0.01)).fit(data, 40, progress=False)
    assert history[-1]["loss"] < 0.5 * history[0]["loss"]
    for name in ("model.tipe", "model.onnx"):
        tipe.save(model, name)
        loaded = tipe.load(name)
        assert_close(loaded.predict(data[0]), model.predict(data[0]), 1e-5)
        assert loaded.parameters().keys() == model.parameters().keys()


@pytest.mark.parametrize(("init", "variance"), [("he", 2 / 144), ("glorot", 2 / (144 + 576))])
def test_initial_weights(init, variance):
    first, again, other = (tipe.Model([nn.Conv2d(64, 3, init=init)], (16, 3, 3), seed=seed) for seed in (0, 0, 1))
    assert first.parameters()["conv1.weight"].var() == pytest.approx(variance, 0.05)
    assert weights_of(first) == weights_of(again) != weights_of(other)


def test_any_array_that_holds_the_images_gives_the_same_result():
    model, pixels = small_cnn(), np.random.default_rng(0).integers(0, 256, (70, 1, 28, 28), np.uint8)
    expected = model.predict(pixels)
    for images in (pixels / 255, np.asfortranarray(pixels), pixels[:, 0], (pixels / 255).astype(">f4"), list(pixels)):
        assert_close(model.predict(images), expected, 1e-6)
    assert np.array_equal(model.predict(pixels[::-1])[::-1], expected)
    assert_close(model.predict(pixels[:1]), expected[:1], 1e-5)  # by the inference runtime
    assert model.predict(pixels[:0]).shape == (0, 10)


def test_bad_input_is_named():
    model = tipe.zoo.mlp()
    images, labels = batch(model, 80)
    with pytest.raises(ShapeError, match=r"\(N, 1, 28, 28\), not \(80, 1, 28, 27\)"):
        model.predict(images[..., 1:])
    with pytest.raises(DataError, match="int64"):
        model.predict(images.astype(np.int64))
    with pytest.raises(DataError, match="80 images but 79 labels"):
        model.evaluate((images, labels[1:]))
    with pytest.raises(DataError, match="empty"):
        model.evaluate((images[:0], labels[:0]))
    with pytest.raises(DataError, match="sample 3 is 10"):
        tipe.Trainer(model).step(images[:4], [0, 1, 2, 10])
    images[71, 0, 3, 3], before = np.nan, weights_of(model)
    for use in (model.predict, lambda x: tipe.Trainer(model).step(x, labels)):
        with pytest.raises(DataError, match="sample 71 holds NaN"):
            use(images)
    assert weights_of(model) == before


def test_evaluation_matches_classes_by_name():
    model = tipe.Model([nn.Bias()], (3,))
    model.classes = ["a", "b", "c"]
    result = model.evaluate(tipe.data.Dataset(np.eye(3)[[2, 2, 0, 0]], [0, 0, 0, 1], ["c", "a"]))
    assert result.accuracy == 0.75
    assert result.confusion.tolist() == [[1, 0, 0], [0, 0, 0], [1, 0, 2]]
    np.testing.assert_allclose([result.precision, result.recall], [[0.5, np.nan, 1], [1, np.nan, 2 / 3]])
    with pytest.raises(DataError, match=r"does not know the classes \['d'\]"):
        model.evaluate(tipe.data.Dataset(np.eye(3), [0, 0, 1], ["a", "d"]))
    model.classes = None
    assert model.evaluate(tipe.data.Dataset(np.eye(3)[1:], [0, 1], ["1", "2"])).accuracy == 1


def test_summary_counts_as_lenet_is_known():
    assert re.search(r"total +61,706 +833,040", tipe.zoo.lenet5().summary())


def test_the_planner_reuses_memory():
    def planned(depth):
        summary = tipe.Model([nn.Conv2d(8, 3, padding=1), nn.Tanh()] * depth, (8, 32, 32)).summary()
        return float(re.search(r"([\d.]+) MB to predict", summary)[1])

    assert planned(20) < 1.1 * planned(3)


def test_prediction_memory_does_not_grow_with_the_images():
    model, images = tipe.zoo.mlp(), np.zeros((20_000, 1, 28, 28))
    tracemalloc.start()
    model.predict(images)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < images.nbytes / 20


def test_a_plan_too_large_suggests_a_batch_that_fits(monkeypatch):
    monkeypatch.setattr(tipe.support.memory, "capacity", lambda: 50_000_000)
    model = tipe.zoo.mnist_cnn()
    with pytest.raises(LimitError, match=r"batch of 1000.*conv2.*batch size of \d+ would fit") as error:
        tipe.Trainer(model).step(*batch(model, 1000))
    assert tipe.Trainer(model).step(*batch(model, int(re.search(r"of (\d+) would", str(error.value))[1]))) > 0


@pytest.mark.parametrize("name", tipe.zoo.NAMES)
def test_the_zoo_takes_any_shape_and_class_count(name):
    model = tipe.zoo.build(name, (2, 21, 30), 7)
    assert np.isfinite(tipe.Trainer(model, tipe.SGD()).step(*batch(model, 3)))
    assert model.predict(batch(model, 2)[0]).shape == ((2, 7, 21, 30) if name == "unet" else (2, 7))


def test_a_mistyped_name_suggests_the_nearest():
    with pytest.raises(ArgumentError, match="did you mean 'resnet18'"):
        tipe.zoo.build("resnet-18")


def test_copies_are_independent_and_keep_the_other_weights():
    model = small_cnn()
    images, before = batch(model, 5)[0], weights_of(model)
    twin, headed, normalized = copy.deepcopy(model), model.with_head(["x", "y"]), model.with_normalization(0.5, 0.25)
    assert_close(normalized.predict(images), model.predict((images - 0.5) / 0.25), 1e-6)
    assert (headed.output_shape, headed.classes) == ((2,), ("x", "y"))
    assert np.array_equal(headed.parameters()["conv3.weight"], model.parameters()["conv3.weight"])
    for other in (twin, headed, normalized):
        tipe.Trainer(other).step(*batch(other, 4))
    assert weights_of(model) == before != weights_of(twin)


@pytest.mark.parametrize("ending", [[], nn.Softmax(), nn.Sigmoid()], ids=str)
@pytest.mark.parametrize("channels_last", [False, True])
def test_flip_averaging_takes_the_mean_of_the_logits(ending, channels_last):
    body = [[nn.Transpose((0, 3, 1, 2))] * channels_last, nn.Conv2d(4, 3), nn.BatchNorm(), nn.Flatten(), nn.Dense(5)]
    shape = (6, 7, 3) if channels_last else (3, 6, 7)
    logits, model = tipe.Model(body, shape), tipe.Model([body, ending], shape).with_flip_averaging()
    images = np.random.default_rng(0).random((9, *shape), np.float32)
    mean = (logits.predict(images) + logits.predict(np.flip(images, 3 - channels_last))) / 2
    expected = tipe.Model([nn.Scale(), ending], (5,)).predict(mean)
    tipe.save(model, "model.tipe")
    tipe.save(model, "model.onnx")
    assert_close(tipe.load("model.tipe").predict(images), expected, 1e-6)
    assert_close(run_onnx("model.onnx", images), expected, 1e-5)
    assert model.parameters().keys() == logits.parameters().keys()


@pytest.mark.parametrize(("layer", "shape"), [(nn.Conv2d(2, 1), (1, 4, 4)), (nn.Dense(3), (8,))])
def test_flip_averaging_is_for_classifiers_of_images(layer, shape):
    with pytest.raises(ShapeError, match="classifier of images"):
        tipe.Model([layer], shape).with_flip_averaging()


def test_importing_loads_no_heavy_package():
    code = (
        "import sys, tipe.cli; print(*{'matplotlib', 'onnx', 'PIL', 'torch', 'pooch', 'mpi4py'} & sys.modules.keys())"
    )
    assert python("-c", code).stdout == "\n"


def test_an_unbuilt_checkout_says_what_to_run():
    assert (
        "make build" in python("-c", "import sys; sys.modules['tipe._pool'] = None; import tipe.cli", cwd=ROOT).stderr
    )


@pytest.mark.parametrize(("name", "value"), [("TIPE_ISA", "sse9"), ("TIPE_NUM_THREADS", "many")])
def test_a_wrong_variable_is_named(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    with pytest.raises(ArgumentError, match=name):
        tipe.zoo.mlp().predict(np.zeros((1, 1, 28, 28)))


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (lambda model: tipe.Model([nn.Dense(784, 10)], (784,)), "bias must be True or False.*inferred"),
        (lambda model: tipe.Model([nn.BatchNorm(4)], (4,)), "channels are inferred"),
        (lambda model: tipe.Trainer(model, freeze=True), "freeze must be layer names"),
        (lambda model: tipe.Trainer(model, schedule="cosine"), "schedule must be a tipe.Schedule"),
        (lambda model: tipe.Trainer(model, augment=lambda images: images), r"\(images, targets, random\)"),
        (lambda model: tipe.Trainer(model).fit(batch(model, 2), on_epoch=[print]), "on_epoch must be a function"),
        (lambda model: tipe.Trainer(model).fit(batch(model, 2), best="best.onnx"), "only .tipe files"),
        (lambda model: tipe.data.load("mnist-sample", model="best.tipe"), "model must be a tipe.Model"),
        (lambda model: tipe.data.Dataset(*batch(model, 2)).subset([9]), "cannot take those rows of 2"),
        (lambda model: tipe.plots.confusion(model, "confusion.png"), "evaluation must be what"),
        (lambda model: model.with_head(3, seed=-1), "seed must be a whole number"),
        (lambda model: model.with_normalization("a", 1), "mean must be an array of numbers"),
        (lambda model: tipe.train(epoch=3), "no setting 'epoch'; did you mean 'epochs'"),
    ],
)
def test_a_wrong_argument_is_named(mistake, complaint):
    with pytest.raises(tipe.TipeError, match=complaint):
        mistake(tipe.zoo.mlp())


@pytest.mark.parametrize(("numbers", "channels"), [((1, 16, 3), 1), ((3, 6, 5), 3), ((3, 32, 1), 3), ((4, 4, 3), 4)])
def test_a_convolution_in_pytorchs_order_is_built_but_warned_of(numbers, channels):
    with pytest.warns(UserWarning, match=rf"PyTorch's order.*write Conv2d\({numbers[1]}, {numbers[2]}\)"):
        model = tipe.Model([nn.Conv2d(*numbers)], (channels, 40, 40))
    assert model.parameters()["conv1.weight"].shape == (channels, channels, numbers[1], numbers[1])


@pytest.mark.filterwarnings("error")
def test_usual_convolutions_are_not_warned_of():
    usual = [nn.Conv2d(8, 3, 2), nn.Conv2d(8, 4, 4), nn.Conv2d(8, 11, stride=3), nn.Conv2d(64, 11, 4), nn.Conv2d(8, 9)]
    assert len(tipe.Model(lambda x: [conv(x) for conv in usual], (8, 16, 16)).output_shape) == 5


@pytest.mark.parametrize("ending", [[nn.Sigmoid()], [nn.Softmax()], [nn.Tanh()], [nn.Softmax(), nn.Symbol.log]])
def test_a_new_head_keeps_what_ends_the_model(ending):
    bare, ended = (tipe.Model([nn.Dense(4), nn.ReLU(), nn.Dense(5), end], (3,)).with_head(2) for end in ([], ending))
    x = batch(bare, 4)[0]
    assert_close(ended.predict(x), tipe.Model([nn.Scale(), ending], (2,)).predict(bare.predict(x)), 1e-6)


@unix_only("there are no cgroups")
def test_a_limit_on_a_nested_cgroup_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "CGROUPS", tmp_path)
    monkeypatch.setattr(system, "OWN_CGROUPS", tmp_path / "own")
    put("own", b"0::/user.slice/job\n")
    for folder, most, cpus in [
        ("", "max", "max 100"),
        ("user.slice", "5000", "90 100"),
        ("user.slice/job", "9000", ""),
    ]:
        put(Path(folder, "memory.max"), most.encode())
        put(Path(folder, "cpu.max"), cpus.encode())
    assert (system.memory_bytes.__wrapped__(), system.usable_cores.__wrapped__()) == (5000, 1)
    put("own", b"4:memory:/slurm/job\n3:cpu,cpuacct:/slurm/job\n")
    put("memory/slurm/job/memory.limit_in_bytes", b"7000")
    put("cpu,cpuacct/slurm/job/cpu.cfs_quota_us", b"50")
    put("cpu,cpuacct/slurm/job/cpu.cfs_period_us", b"100")
    assert (system.memory_bytes.__wrapped__(), system.usable_cores.__wrapped__()) == (7000, 1)
