"""The ES module in Node, against the training engine and against Pillow."""

import importlib.util
import sys
from pathlib import Path

import numpy as np
import pytest

import tipe
from tests.helpers.common import assert_close, batch, by_engine, needs_wasm
from tests.helpers.image_models import model_for, scene
from tests.helpers.node import in_node, needs_node
from tipe import nn
from tipe.errors import ArgumentError, FormatError, LimitError, ShapeError
from tipe.formats.web import compiler, exporter


def every_kernel(x):
    """With two chunks of Winograd's, and each function that is imported from JavaScript."""
    x = nn.Sequential(nn.Conv2d(17, 3, padding=1), nn.GELU(), nn.Conv2d(70, 3), nn.BatchNorm(), nn.ELU())(x)
    x = nn.Sequential(nn.Conv2d(70, 3, groups=70), nn.Tanh(), nn.Conv2d(6, 1, groups=2), nn.Sigmoid())(x)
    x = nn.Sequential(nn.LocalResponseNorm(beta=0.6), nn.MaxPool2d(2), nn.Flatten(), nn.Dense(5))(x.log())
    return x, nn.LogSoftmax()(x)


@needs_wasm
@needs_node
def test_each_precision_gives_what_the_export_measured_and_shrinks_the_file():
    model, sizes = tipe.Model(every_kernel, (3, 14, 13)), []
    images, labels = batch(model, 2)
    data = tipe.data.Data(*[tipe.data.Dataset(images, labels)] * 2)
    expected = np.hstack(by_engine(model, images))
    for precision, tolerance in [("fp32", 1e-5), ("fp16", 1e-3), ("int8", 2e-2)]:
        done = tipe.export(model, "m.mjs", precision=precision, data=data)
        found = in_node("return given.map((x) => model.predict(Float32Array.from(x)))", images.reshape(2, -1).tolist())
        assert_close(found, expected, tolerance)
        assert np.abs(found - expected).max() == pytest.approx(done.difference, abs=1e-5)
        sizes.append(done.bytes)
    weights = sum(array.size for array in model.parameters().values())
    assert sizes[0] - sizes[1] > 2 * weights and sizes[1] - sizes[2] > weights
    assert "export function load" in Path("m.d.mts").read_text()


@needs_wasm
@needs_node
@pytest.mark.parametrize(
    ("task", "record"),
    [
        ("classify", tipe.Preparation(3, 20, 21, "crop", 0.875, "bicubic", layout="NHWC")),
        ("multilabel", tipe.Preparation(1, 20, 24, "pad", interpolation="lanczos")),
        ("regress", tipe.Preparation(4, 24, 20, "pad")),
        ("classify", tipe.Preparation(3, 9, 16, interpolation="nearest")),
    ],
)
def test_pictures_and_records_are_those_of_predict(task, record):
    model = model_for(record)
    model.task = task
    tipe.save(model, "m.mjs")
    pictures = [scene(*size).convert("RGBA") for size in [(71, 45), (13, 170), (7, 5)]]
    pictures[0].putalpha(pictures[0].getchannel(0).point(lambda level: 128 + level // 2))
    given = [{"width": p.width, "height": p.height, "data": np.asarray(p).ravel().tolist()} for p in pictures]
    results = in_node("return Promise.all(given.map((pixels) => model.predictImage(pixels)))", given)
    for picture, found, expected in zip(pictures, results, model.predict_files(pictures), strict=True):
        seen = np.reshape(found["seen"]["data"], (record.height, record.width, 4)).transpose(2, 0, 1)
        assert np.abs(seen[: record.channels] - tipe.data.prepare(model, picture)[0]).max() <= 1 + (record.channels > 3)
        assert [found.get(key) for key in ("label", "labels")] == [expected.get(key) for key in ("label", "labels")]
        assert found.get("values") == pytest.approx(expected.get("values"), abs=0.01)
        for ours, theirs in zip(found.get("top", []), expected.get("top", []), strict=True):
            assert ours == pytest.approx(theirs, abs=0.01)


@needs_wasm
@needs_node
def test_a_model_of_two_vectors_and_wrong_input():
    model = tipe.Model(lambda a, b: nn.Dense(2)(nn.concat([a, b])), [(3,), (1,)])
    tipe.save(model, "m.mjs")
    found = in_node("""const why = async (call) => { try { await call(); } catch (error) { return error.message; } };
        return [model.inputShape, model.predict([0, 1, 0, 1]), model.predict(Uint8Array.of(0, 255, 0, 255)),
            await why(() => model.predict([1])), await why(() => model.predict([0, NaN, 0, 0])),
            await why(() => model.predictImage({}))];""")
    assert found[0] == [[3], [1]] and found[1] == found[2]
    assert_close(found[1], model.predict([[0.0, 1, 0]], [[1.0]])[0], 1e-6)
    assert "4 numbers" in found[3] and "input 1" in found[4] and "no images" in found[5]


@needs_node
@pytest.mark.skipif(not importlib.util.find_spec("ziglang"), reason="the web extra is not installed")
def test_zig_takes_over_from_a_clang_without_webassembly(monkeypatch, tmp_path):
    Path("clang").write_text("#!/bin/sh\nexit 1\n")
    Path("clang").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    tipe.save(model := tipe.Model([nn.Dense(2), nn.Softmax()], (3,)), "m.mjs")
    assert_close(in_node("return model.predict([1, 2, 3])"), model.predict([[1.0, 2, 3]])[0], 1e-6)


def test_refusals_leave_no_file(monkeypatch, tmp_path):
    monkeypatch.setattr(compiler, "commands", lambda: [[sys.executable, "-c", "exit(1)"]])
    model = tipe.zoo.lenet5()
    with pytest.raises(FormatError, match="pip install ziglang"):
        tipe.save(model, "m.mjs")
    with pytest.raises(ShapeError, match="does not take images"):
        tipe.save(tipe.Model([nn.Dense(2)], (5,)), "m.html")
    with pytest.raises(ShapeError, match="not a classifier"):
        tipe.save(tipe.Model([nn.Conv2d(3, 1)], (3, 8, 8)), "m.html")
    with pytest.raises(ArgumentError, match="uint8"):
        tipe.export(model, "m.html", precision="uint8")
    monkeypatch.setattr(exporter, "MOST_BYTES", 10**5)
    with pytest.raises(LimitError, match="--precision int8"):
        tipe.save(model, "m.html")
    assert not list(tmp_path.glob("*m.*"))
