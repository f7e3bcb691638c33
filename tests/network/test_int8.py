"""The quantiser, and its integer kernels against NumPy's integers."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tipe
from tests.helpers import op_table
from tests.helpers.c_programs import COMPILERS, outputs_of_c
from tests.helpers.common import assert_close, batch, by_engine, needs_wasm, run_onnx, small_cnn
from tests.helpers.node import in_node, needs_node
from tipe import nn
from tipe.errors import ArgumentError, DataError
from tipe.graph import levels
from tipe.nn.backbones import BACKBONES, Layers
from tipe.ops import OPS, Builder
from tipe.runtime.int8 import Int8Lowering

# channels, outputs, size, kernel, stride, padding, dilation and groups: one for each path through the kernels
LAYERS = [
    (3, 70, (9, 10), (3, 3), (2, 2), (1, 1, 1, 1)),
    (37, 43, (5, 5), (1, 1)),
    (6, 10, (8, 8), (2, 3), (1, 1), (0, 2, 1, 0), (2, 2), 2),
    (600, 19, (1, 1), (1, 1)),
    *(
        (72, 72, (8, 17), (k, k), (s, s), (k // 2,) * 4, (1, 1), 72)
        for k, s in [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1)]
    ),
    (5, 5, (13, 6), (6, 2), (1, 2), (1, 1, 0, 0), (2, 1), 5),
]


def integer_model(cases, random, count):
    """A layer for each case, side by side. Gives the model, its inputs, and its outputs from 64-bit integers."""
    builder, inputs, outputs, expected = Builder(), [], [], []
    for case in cases:
        zero, last = (int(number) for number in random.integers(0, 256, 2))
        weight = random.choice([-64, 64, *range(-64, 65, 5)], case.weights[0])
        weight.reshape(len(weight), -1)[:, 0] = 64
        x = random.choice([-300, 300, *range(-zero, 256 - zero, 9)], (count, *case.shapes[0]))
        bias = random.integers(-9999, 9999, len(weight))
        sums = case.reference(x.clip(-zero, 255 - zero), weight, bias)
        scales = np.float32(random.integers(512, 1024, len(weight)) / 2 ** np.ceil(np.log2(5 * sums.std() + 8)))
        by_output = scales.reshape(-1, *[1] * (weight.ndim - 2))
        expected.append(np.rint(sums.astype(np.float32) * by_output).clip(-last, 255 - last))
        stored = [builder.store("w", array, "parameter") for array in (weight * by_output[..., None], bias * scales)]
        y = builder.add(OPS["Quantize"](zero), builder.input(builder.unique("x"), case.shapes[0]), name="in")
        outputs.append(builder.add(OPS["Quantize"](last), builder.add(case.op, y, *stored, name="layer"), name="out"))
        inputs.append(x.astype(np.float32))
    model = tipe.Model.of(builder.finish(outputs))
    assert len(levels.integer_layers(model.network.graph)) == len(cases)
    return model, inputs, expected


def flat(arrays):
    return np.hstack([array.reshape(len(array), -1) for array in arrays])


@pytest.fixture(scope="module")
def layers():
    return integer_model([op_table.convolution(*layer) for layer in LAYERS], np.random.default_rng(0), 2)


def test_the_kernels_give_the_bits_of_integers(layers, isa):
    model, inputs, expected = layers
    np.testing.assert_array_equal(flat(tipe.Model.of(model.network.graph).predict(*inputs)), flat(expected))
    assert all(len(np.unique(y)) > 9 for y in expected)


@settings(max_examples=40)
@given(st.data())
def test_any_convolution_does(data):
    model, inputs, (expected,) = integer_model([op_table.conv(data.draw)], np.random.default_rng(0), 3)
    np.testing.assert_array_equal(model.predict(*inputs), expected)


@pytest.mark.parametrize("compiler", [*COMPILERS, "cc -O1 -DTIPE_SCALAR"])
def test_so_does_c(layers, compiler):
    model, inputs, expected = layers
    np.testing.assert_array_equal(outputs_of_c(model, flat(inputs), compiler), flat(expected))


@needs_wasm
@needs_node
def test_so_does_webassembly(layers):
    model, inputs, expected = layers
    tipe.save(model, "m.mjs")
    assert in_node("return model.predict(given)", flat(inputs)[0].tolist()) == flat(expected)[0].tolist()


@pytest.mark.parametrize("precision", ["int8", "uint8"])
def test_so_does_onnxruntime(layers, precision):
    model, inputs, expected = layers
    tipe.save(model, "m.onnx", precision=precision)
    np.testing.assert_array_equal(flat(run_onnx("m.onnx", *inputs)), flat(expected))


def quantized(model, images, labels=None):
    part = tipe.data.Dataset(images, np.zeros(len(images), int) if labels is None else labels)
    tipe.export(model, "q.tipe", precision="int8", data=tipe.data.Data(part, part), max_drop=np.inf)
    return tipe.load("q.tipe")


def test_every_format_gives_the_answers_that_the_command_measured(digits, cli):
    model, images = small_cnn(), digits.test.images / np.float32(255)
    tipe.Trainer(model, tipe.Adam(0.01)).fit(digits.train, 2, progress=False)
    done = tipe.export(model, "q.tipe", precision="int8", data=digits)
    assert done.before["accuracy"] > 0.9 and abs(done.after["accuracy"] - done.before["accuracy"]) <= 0.005
    assert (
        json.loads(cli("eval", "q.tipe", "--data", "mnist-sample", "--json").out)["accuracy"] == done.after["accuracy"]
    )
    expected = (small := tipe.load("q.tipe")).predict(images)
    np.testing.assert_array_equal(small.predict(images[:1]), expected[:1])
    cli("export", "q.tipe", "q.onnx")
    for found in [outputs_of_c(small, flat([images])), run_onnx("q.onnx", images), by_engine(small, images)[0]]:
        assert np.mean(np.abs(found - expected).max(axis=1) < 1e-4) > 0.9  # a float's last bit may tip a rounding
        assert_close(found, expected, 0.01)
    narrow, floats = (tipe.export(model, "m.c", precision=p, data=digits) for p in ("int8", "fp32"))
    assert narrow.after == done.after and narrow.flash < floats.flash / 2 and narrow.ram < floats.ram
    with pytest.raises(ArgumentError, match="quantised"):
        tipe.save(small, "q.onnx", precision="fp16")


def test_a_checkpoint_has_a_byte_for_each_weight_and_loses_nothing():
    model = tipe.zoo.lenet5()
    small = quantized(model, batch(model, 16)[0])
    tipe.save(small, "again.tipe")
    assert Path("again.tipe").read_bytes() == Path("q.tipe").read_bytes()
    assert Path("q.tipe").stat().st_size < 1.2 * sum(array.size for array in model.parameters().values())
    calls = Int8Lowering(small.network.graph, small.network.shapes).program(small.network.graph.outputs).calls
    assert {call.kernel for call in calls} == {"quantize", "pad", "conv_int8", "pool_int8"}


def test_channels_of_very_different_sizes_each_keep_their_precision():
    model = tipe.Model([nn.Conv2d(8, 3, name="a"), nn.HardSwish(), nn.Conv2d(4, 3, name="b"), nn.Flatten()], (3, 9, 9))
    sizes = np.geomspace(0.01, 100, 8, dtype=np.float32)[:, None, None]
    model.parameters()["a.weight"][...] *= sizes[..., None]
    model.parameters()["b.weight"][...] /= sizes
    model.task, images = "regress", batch(model, 64)[0]
    assert_close(quantized(model, images, model.predict(images)).predict(images), model.predict(images), 0.02)


def gated(x):
    y = nn.Conv2d(8, 3)(x)
    return nn.Sequential(nn.Conv2d(8, 3), nn.Flatten(), nn.Dense(4))(nn.Sigmoid()(y) * y)


def along_rows(x):
    weight = x.net.store("rows", np.random.default_rng(0).normal(0, 0.2, (6, x.shape[-1])), "parameter")
    return nn.Symbol(x.net, x.net.add(OPS["Dense"](), x.name, weight, name="rows"))


CORNERS = {
    "gated": gated,
    "grouped": [nn.Conv2d(8, 3), nn.ConvTranspose2d(4, 2, 2, groups=2), nn.Tanh(), nn.Conv2d(2, 3), nn.Flatten()],
    "rows": [
        nn.Conv2d(8, 3),
        nn.ReLU(),
        along_rows,
        nn.ELU(),
        along_rows,
        nn.AvgPool2d(2),
        nn.Flatten(),
        nn.Dense(4),
    ],
    "no layer": [nn.GlobalAvgPool2d(), nn.Flatten()],
    **{name: functools.partial(BACKBONES[name], Layers(), 4) for name in ("convnext_atto", "mobilenetv3_small_100")},
    "resnet20": tipe.zoo.layers("resnet20", 4),
}


@pytest.mark.parametrize("name", CORNERS)
def test_int8_follows_the_floats(name):
    model, random = tipe.Model(CORNERS[name], (3, 32, 32)), np.random.default_rng(0)
    images = 0.5 * batch(model, 48)[0] + 0.5 * random.random((48, 3, 1, 1), np.float32)
    if "mobile" in name:  # which needs its statistics
        tipe.Trainer(model, tipe.SGD(0)).fit((images, np.arange(48) % 4), 60, 48, progress=False)
    model.task, expected = "regress", model.predict(images)
    small = quantized(model, images, expected)
    tipe.save(small, "q.onnx")
    for found in (small.predict(images), run_onnx("q.onnx", images)):
        assert (found - expected).std() < 0.25 * (expected - expected.mean(axis=0)).std()  # a constant would have 1


def test_a_ruined_export_is_not_written_and_the_error_names_a_precision_that_works(cli):
    """Its answers lie in differences that are far less than a step."""
    images, labels = np.zeros((200, 1, 2, 2), np.float32), np.arange(200) % 2
    images[:, 0, 0, 0], images[:, 0, 1, 1] = 1e-4 * (2 * labels - 1), np.linspace(-1, 1, 200)
    model = tipe.Model([nn.Conv2d(2, 2, bias=False), nn.Flatten()], (1, 2, 2))
    model.parameters()["conv1.weight"][...] = np.reshape([-1, 0, 0, 0, 1, 0, 0, 0], (2, 1, 2, 2))
    data = tipe.data.Data(*[tipe.data.Dataset(images, labels)] * 2)
    for path, advice in [("m.onnx", "fp16"), ("m.c", "fp32"), ("m.tipe", "fp32")]:
        tipe.export(model, path)
        before = {file.name: file.read_bytes() for file in Path().iterdir() if file.is_file()}
        with pytest.raises(DataError, match=f"not written.*accuracy goes from 100.00% to 5.*--precision {advice}"):
            tipe.export(model, path, precision="int8", data=data)
        assert {file.name: file.read_bytes() for file in Path().iterdir() if file.name != "cache"} == before
        assert tipe.export(model, path, precision="int8", data=data, max_drop=0.6).after["accuracy"] < 0.6


@pytest.mark.parametrize("spoiled", [slice(0, 30, 3), slice(None)], ids=["a few images", "every image"])
def test_hot_pixels_do_not_spoil_the_calibration(spoiled):
    labels = np.arange(600) % 2
    images = np.random.default_rng(0).normal(0.3, 0.05, (600, 1, 8, 8)).astype(np.float32)
    images[:, 0, 2:6, 2:6] += 0.2 * labels[:, None, None]
    model = tipe.Model([nn.Conv2d(4, 3), nn.ReLU(), nn.Flatten(), nn.Dense(2)], (1, 8, 8))
    tipe.Trainer(model, tipe.Adam(0.01)).fit((images, labels), 10, progress=False)
    model.parameters()["dense1.weight"].reshape(2, 4, 36)[..., 0] = 0  # it has learned to ignore that corner
    tipe.Trainer(model, tipe.Adam(0.01), freeze="dense1").fit((images, labels), 5, progress=False)
    images[spoiled, 0, 0, 0] = 500
    done = tipe.export(model, "q.onnx", precision="int8", data=(images, labels))
    assert done.after["accuracy"] == done.before["accuracy"] > 0.99


def test_a_large_export_names_the_way_to_a_smaller_one(cli):
    tipe.save(tipe.Model([nn.Dense(2500)], (2500,)), "m.tipe")
    assert all(way in cli("export", "m.tipe", "m.onnx").err for way in ("--precision int8", "--teacher"))


def test_a_quantised_model_knows_what_is_familiar(digits):
    run = tipe.train(digits, model="mlp", epochs=1, plots=False, progress=False)
    tipe.export(run.model, "q.tipe", precision="int8", data=digits)
    np.savez("x.npz", images=np.concatenate([digits.test.images[:100], 255 - digits.test.images[:20]]))
    flags = [record["unfamiliar"] for record in tipe.load("q.tipe").predict_files("x.npz")]
    assert sum(flags[:100]) <= 10 and sum(flags[100:]) >= 18
