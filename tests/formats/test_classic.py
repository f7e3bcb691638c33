"""The classic format, against files and outputs of the original program."""

import contextlib
import json
from pathlib import Path

import numpy as np
import pytest

import tipe
from tests.helpers.common import FILES, ROOT, assert_close, batch, fuzz_rounds, run_onnx
from tipe import nn
from tipe.errors import FormatError, TruncatedError, VersionError

NAMES = ["lenet5_mnist", "padded_strided", "clipped", "uneven_stride", "dense_dropout"]
CLASSIC = FILES / "classic"


@pytest.mark.parametrize("name", NAMES)
def test_files_predict_as_the_original_and_come_back_unchanged(name, cli):
    path, known = CLASSIC / f"{name}.bin", np.load(CLASSIC / f"{name}.npz")
    x, model = known["x"].astype(np.float32), tipe.load(path)
    tipe.save(model, "direct.bin")
    for source, target in [
        (path, "model.onnx"),
        (path, "model.tipe"),
        ("model.tipe", "round.bin"),
        ("model.onnx", "via.bin"),
    ]:
        cli("export", source, target)
    for y in (model.predict(x), run_onnx("model.onnx", x), tipe.load("via.bin").predict(x)):
        assert np.abs(y.reshape(known["y"].shape) - known["y"]).max() <= 1e-5
    assert Path("direct.bin").read_bytes() == Path("round.bin").read_bytes() == path.read_bytes()


def test_the_original_lenet_scores_as_it_did_and_trains_further(cli, digits):
    path = CLASSIC / "lenet5_mnist.bin"
    assert json.loads(cli("eval", path, "--data", ROOT / "datasets/mnist", "--json").out)["accuracy"] == 0.8703
    model = tipe.load(path)
    tipe.Trainer(model).fit(digits.train, 2)
    tipe.save(model, "better.bin")
    assert tipe.load("better.bin").evaluate(digits.test).accuracy > 0.92


def test_the_zoos_classic_lenet_saves_exactly(digits):
    model = tipe.zoo.lenet5_classic()
    tipe.Trainer(model).fit(digits.train, 1)
    tipe.save(model, "model.bin")
    assert model.evaluate(digits.test).accuracy > 0.85
    assert_close(tipe.load("model.bin").predict(digits.test.images), model.predict(digits.test.images), 1e-5)


@pytest.mark.parametrize(
    ("layers", "named"),
    [
        ([nn.Conv2d(2, 3), nn.ReLU()], "relu1.*clipped at 15"),
        ([nn.Conv2d(2, 3), nn.BatchNorm()], "bn1"),
        ([nn.Conv2d(2, (3, 1))], "conv1.*kernel"),
        ([nn.Conv2d(2, 3, dilation=2)], "conv1.*dilation"),
        ([nn.Conv2d(2, 3, stride=2, padding=1)], "conv1.*read only"),
        ([nn.MaxPool2d(3)], "pool1.*window"),
        ([nn.Residual(nn.Tanh())], "add1.*branches"),
    ],
)
def test_what_it_cannot_express_is_named(layers, named):
    with pytest.raises(FormatError, match=named):
        tipe.save(tipe.Model(layers, (2, 8, 8)), "model.bin")
    assert not Path("model.bin").exists()


def test_other_magic_numbers_and_truncations_are_named():
    content = (CLASSIC / "uneven_stride.bin").read_bytes()
    for magic, words in [(1012, "older layout"), (2023, "dense networks")]:
        Path("file").write_bytes(magic.to_bytes(4, "little") + content[4:])
        with pytest.raises(VersionError, match=words):
            tipe.load("file")
    for size in range(4, len(content)):
        Path("file").write_bytes(content[:size])
        with pytest.raises(TruncatedError):
            tipe.load("file")


def test_fuzzed_files(request, monkeypatch):
    monkeypatch.setattr(tipe.support.memory, "capacity", lambda: 200_000_000)
    seeds, accepted = [np.fromfile(CLASSIC / f"{name}.bin", "<u4") for name in NAMES[1:]], 0
    for random in fuzz_rounds(request, 1500):
        words = seeds[random.integers(len(seeds))].copy()
        fields = random.choice(np.flatnonzero(words < 5000), random.integers(1, 4))
        words[fields] = random.choice([*range(8), 17, 1000, 65536, 2**31, 2**32 - 1], len(fields))
        words.tofile("file")
        with contextlib.suppress(tipe.TipeError):
            model = tipe.load("file")
            accepted += 1
            if np.prod(model.input_shape) < 10**6:
                model.predict(batch(model, 1)[0])
    assert accepted > 50
