"""When `predict` uses the inference runtime, and that its packed weights follow the model's."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tipe
from tests.helpers.common import assert_close, batch, by_engine, by_runtime, small_cnn
from tests.helpers.op_rig import Rig
from tests.helpers.op_table import convolution
from tipe.errors import DataError
from tipe.ops import normalization
from tipe.runtime import lowering, packing


def check_current(model, x):
    assert_close(model.predict(x), by_engine(model, x)[0], 1e-5)


def test_weights_are_packed_once_and_never_go_stale(monkeypatch):
    model, packed = small_cnn(), []
    images, labels = batch(model, 32)
    fold = packing.folded
    monkeypatch.setattr(packing, "folded", lambda *arguments: packed.append(1) or fold(*arguments))
    model.predict(images[:1])
    once = len(packed)
    for count in (1, 2, 1):
        model.predict(images[:count])
    assert len(packed) == once == 4

    tipe.Trainer(model).step(images, labels)
    check_current(model, images[:1])
    tipe.Trainer(model).fit((images, labels), progress=False)
    check_current(model, images[:1])
    model.parameters()["dense1.bias"][0] += 5
    check_current(model, images[:1])
    held = [next(iter(model.parameters().values())), next(iter(model.statistics().values()))]
    for array in held * 2:  # views that are kept, and written to between calls
        before = model.predict(images[:1])
        array += 0.5
        check_current(model, images[:1])
        assert not np.array_equal(before, model.predict(images[:1]))


def test_a_sample_has_the_same_bits_in_any_small_batch_and_on_any_threads(isa):
    model = tipe.zoo.resnet20()
    images = batch(model, 13)[0]
    tipe.set_num_threads(1)
    singly = np.concatenate([model.predict(image[None]) for image in images])
    tipe.set_num_threads(3)
    assert np.array_equal(by_runtime(model, images)[0], singly)
    with ThreadPoolExecutor(3) as pool:
        assert np.array_equal(np.concatenate(list(pool.map(model.predict, images[:, None]))), singly)


@pytest.mark.parametrize(
    ("channels", "outputs", "size", "groups"),
    [(16, 16, (5, 5), 1), (17, 70, (13, 9), 1), (48, 130, (30, 23), 1), (6, 150, (11, 9), 2), (1024, 65, (3, 4), 1)],
)
def test_convolutions_at_the_edges_of_their_tiles(channels, outputs, size, groups, isa):
    Rig(convolution(channels, outputs, size, (3, 3), padding=(1, 0, 1, 2), groups=groups), 3, 0).check_forward()


def test_bytes_and_bad_numbers():
    model = small_cnn()
    pixels = np.random.default_rng(0).integers(0, 256, (2, 1, 28, 28), np.uint8)
    floats = pixels / np.float32(255)
    assert np.array_equal(model.predict(pixels), model.predict(floats))
    floats[1, 0, 27, 27] = np.inf
    with pytest.raises(DataError, match="1"):
        model.predict(floats)
    many = np.tile(pixels, (15, 1, 1, 1))  # which are dealt out to the threads whole
    assert np.array_equal(by_runtime(model, many)[0], np.tile(model.predict(pixels), (15, 1)))
    with pytest.raises(DataError, match="31"):
        by_runtime(model, np.concatenate([many / np.float32(255), floats]))


def test_an_op_that_the_runtime_lacks_goes_to_the_engine_and_is_refused_in_c(monkeypatch, tmp_path):
    start = lowering.Lowering.__init__

    def without_softmax(self, *arguments):
        start(self, *arguments)
        del self.methods[normalization.AlongAxis]

    monkeypatch.setattr(lowering.Lowering, "__init__", without_softmax)
    model = tipe.Model([tipe.nn.Dense(3), tipe.nn.Softmax()], (4,))
    x = np.ones((1, 4), np.float32)
    assert np.array_equal(model.predict(x), by_engine(model, x)[0])
    with pytest.raises(tipe.errors.UnsupportedError, match="Softmax"):
        tipe.save(model, "model.c")
    assert not list(tmp_path.glob("*model*"))
