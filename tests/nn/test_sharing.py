"""Weights that are shared, by a layer that is used twice or by a model inside another; and weights that move."""

import copy
import multiprocessing
import pickle
from pathlib import Path

import numpy as np
import pytest

import tipe
from tests.helpers.common import assert_close, batch, run_onnx, small_cnn, weights_of
from tipe import nn
from tipe.errors import ArgumentError, ShapeError

X = np.random.default_rng(0).normal(size=(6, 2, 8, 8)).astype(np.float32)


def test_a_layer_that_is_used_twice_is_one_set_of_weights():
    encoder = nn.Sequential(nn.Conv2d(4, 3), nn.BatchNorm(), nn.ReLU(), lambda x: nn.Conv2d(2, 1)(x))
    model = tipe.Model(lambda a, b: encoder(a) - encoder(b), [X.shape[1:]] * 2)
    assert len(model.parameters()) == 6 and len(model.statistics()) == 2
    tipe.Trainer(model, loss=tipe.L1()).step([X, X[::-1]], np.ones((6, 2, 6, 6)))
    tipe.save(model, "model.tipe")
    tipe.save(model, "model.onnx")
    assert not tipe.load("model.tipe").predict(X, X).any() and not run_onnx("model.onnx", X, X).any()
    assert model.predict(X, -X).any()


def test_a_layer_has_new_weights_in_each_model_and_cannot_fit_two_shapes():
    conv = nn.Conv2d(4, 1)
    first, second = (tipe.Model([conv], X.shape[1:]) for _ in range(2))
    first.parameters()["conv1.bias"][:] = 7
    assert second.parameters()["conv1.bias"].max() < 1
    with pytest.raises(ShapeError, match=r"'conv1' is used twice.*make a new layer"):
        tipe.Model([conv, conv], X.shape[1:])


def test_a_model_inside_another_keeps_its_live_weights():
    inner = tipe.Model([nn.Conv2d(3, 3), nn.BatchNorm(), nn.ReLU()], X.shape[1:])
    outer = tipe.Model([inner, nn.Flatten(), nn.Dense(2)], X.shape[1:])
    view, copied, before = inner.with_outputs("conv1"), copy.deepcopy(outer), inner.predict(X)
    copied_before, view_before = copied.predict(X), view.predict(X[:1])
    tipe.Trainer(outer, tipe.SGD(0.1)).step(X, np.arange(6) % 2)
    assert not np.allclose(inner.predict(X), before) and not np.allclose(view.predict(X[:1]), view_before)
    assert np.array_equal(copied.predict(X), copied_before)

    inner.parameters()["bn1.weight"][:] = 0
    inner.parameters()["bn1.bias"][:] = 0
    assert_close(outer.predict(X), np.tile(outer.parameters()["dense1.bias"], (6, 1)), 1e-6)

    frozen = weights_of(inner)
    tipe.Trainer(outer, freeze="model1").step(X, np.arange(6) % 2)
    assert weights_of(inner) == frozen


def test_a_backbone_as_a_block_at_another_size():
    backbone = tipe.zoo.resnet20().with_outputs("stage2")
    model = tipe.Model([backbone, nn.Conv2d(1, 1)], (3, 16, 24))
    before = weights_of(backbone)
    tipe.Trainer(model, loss=tipe.L1()).step(np.random.default_rng(0).random((4, 3, 16, 24)), np.ones((4, 1, 8, 12)))
    assert weights_of(backbone) != before
    with pytest.raises(ShapeError, match=r"takes samples of the shape \(3, 16, 24\).*\(2, 16, 24\)"):
        tipe.Model([backbone], (2, 16, 24))


def test_any_activation_by_its_name():
    model = tipe.Model([nn.Conv2d(3, 1, name="mix"), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()], X.shape[1:])
    weight, bias = model.parameters().values()
    mixed = np.einsum("nchw,oc->nohw", X, weight[:, :, 0, 0]) + bias[:, None, None]
    for found, expected in zip(model.with_outputs("mix", "relu1").predict(X), (mixed, mixed.clip(0)), strict=True):
        assert_close(found, expected, 1e-6)
    with pytest.raises(ArgumentError, match="mixx"):
        model.with_outputs("mixx")


def test_a_head_of_layers():
    lenet = tipe.zoo.lenet5()
    model = lenet.with_head([nn.Dense(5), nn.Tanh(), nn.Dense(3)])
    images, _ = batch(lenet, 4)
    assert (model.output_shape, model.classes) == ((3,), None)
    assert_close(model.with_outputs("conv2").predict(images), lenet.with_outputs("conv2").predict(images), 1e-6)


def test_an_array_in_a_layer_is_trained_or_refused():
    class Gain(nn.Layer):
        start = np.ones(3)
        use: object = nn.parameter

        def build(self, x, name):
            return x * self.use(self.start)

    model = tipe.Model([Gain()], (3,))
    tipe.Trainer(model, tipe.SGD(0.5), loss=tipe.L1()).step(np.ones((1, 3)), [[0, 5, 0]])
    assert model.predict(np.ones((1, 3)))[0] == pytest.approx([5 / 6, 7 / 6, 5 / 6])
    assert not tipe.Model([Gain(nn.constant)], (3,)).parameters()
    with pytest.raises(ArgumentError, match=r"self.start would never be trained.*nn.parameter"):
        tipe.Model([Gain(lambda array: array)], (3,))


def test_another_image_size_is_right_or_refused():
    def mean_by_hand(x):
        return x.sum((2, 3)) / (x.shape[1] * x.shape[2])

    large = np.random.default_rng(0).random((2, 1, 56, 56), np.float32)
    model = tipe.Model([nn.Scale(value=2), mean_by_hand], (1, 28, 28))
    assert_close(model.with_image_size(56).predict(large), 2 * large.mean((2, 3), keepdims=True), 1e-5)
    tipe.save(model, "model.tipe")
    with pytest.raises(ShapeError, match=r"x\.shape"):
        tipe.load("model.tipe").with_image_size(56)

    there_and_back = tipe.Model([nn.Flatten(), nn.ReLU(), nn.Reshape((1, 28, 28))], (1, 28, 28))
    assert np.array_equal(there_and_back.with_image_size(56).predict(large), large)
    with pytest.raises(ShapeError, match="reshape1"):
        tipe.Model([nn.Reshape((4, 14, 14))], (1, 28, 28)).with_image_size(56)


def test_state_dicts_have_pytorchs_names_and_shapes():
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file

    theirs = torch.nn.Sequential(
        torch.nn.Conv3d(2, 4, 2),
        torch.nn.BatchNorm3d(4),
        torch.nn.PReLU(4),
        torch.nn.GroupNorm(2, 4),
        torch.nn.Flatten(2),
        torch.nn.Conv1d(4, 3, 3),
        torch.nn.InstanceNorm1d(3, affine=True),
        torch.nn.Flatten(),
        torch.nn.LayerNorm(75),
        torch.nn.Linear(75, 2),
    ).eval()
    for tensor in theirs.state_dict().values():
        tensor.copy_(torch.rand(tensor.shape) + 0.5)
    layers = [nn.Conv3d(4, 2, name="0"), nn.BatchNorm(name="1"), nn.PReLU(name="2"), nn.GroupNorm(2, name="3")]
    layers += [nn.Reshape((4, -1)), nn.Conv1d(3, 3, name="5"), nn.InstanceNorm(affine=True, name="6"), nn.Flatten()]
    model = tipe.Model([layers, nn.LayerNorm(name="8"), nn.Dense(2, name="9")], (2, 4, 4, 4))
    model.load_state_dict(theirs.state_dict(keep_vars=True))
    x = X.reshape(6, 2, 4, 4, 4)
    assert_close(model.predict(x), theirs(torch.from_numpy(x)).detach().numpy(), 1e-4)

    tipe.save(model, "model.safetensors")
    assert np.array_equal(tipe.load("model.safetensors").predict(x), model.predict(x))
    for name, tensor in load_file("model.safetensors").items():
        assert torch.equal(tensor, theirs.state_dict()[name])
    theirs.load_state_dict(load_file("model.safetensors"))


def test_a_state_dict_that_does_not_fit_changes_nothing():
    model, other = small_cnn(), small_cnn(seed=1).state_dict()
    before = weights_of(model)
    with pytest.raises(ShapeError, match=r"'dense1.bias' has the shape \(10,\) in the model, but \(3,\)"):
        model.load_state_dict(other | {"dense1.bias": np.zeros(3)})
    with pytest.raises(ShapeError, match="unknown: extra"):
        model.load_state_dict(other | {"extra": 1})
    assert weights_of(model) == before
    model.load_state_dict({"dense1.bias": np.ones(10)}, strict=False)
    assert model.state_dict()["dense1.bias"].tolist() == [1] * 10


def test_pickle_copy_and_multiprocessing_go_through_the_tipe_format():
    model = small_cnn()
    model.classes = list("abcdefghij")
    images, _ = batch(model, 3)
    tipe.save(model, "model.tipe")
    assert Path("model.tipe").read_bytes() in pickle.dumps(model)
    for twin in (pickle.loads(pickle.dumps(model)), copy.copy(model), copy.deepcopy(model)):
        assert twin.classes == model.classes and np.array_equal(twin.predict(images), model.predict(images))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert np.array_equal(pool.apply(model.predict, (images,)), model.predict(images))


@pytest.mark.parametrize("varying", [lambda x: x + nn.noise(x.shape), lambda x: x - x.mean(0)])
def test_noise_and_batch_means_among_frozen_layers_are_not_cached(varying):
    model = tipe.Model([nn.Dense(4), varying, nn.Dense(4), nn.Dense(2)], (3,))
    data = (np.random.default_rng(0).normal(size=(32, 3)), np.arange(32) % 2)
    trainer = tipe.Trainer(model, tipe.SGD(1e-12), freeze=["dense1", "dense2"])
    first, second = trainer.fit(data, 2, 4, progress=False)
    assert first["loss"] != pytest.approx(second["loss"], 1e-4)


def test_rates_freeze_and_gradients_know_a_shared_weight_by_either_name():
    encoder = tipe.Model([nn.Dense(2, bias=False)], (3,))
    whole = tipe.Model([encoder, nn.Dense(1, bias=False)], (3,))
    models = {"whole": whole, "encoder": encoder}
    inputs = np.ones((4, 3))
    frozen = tipe.Trainer(models, objective=lambda x: whole(x), freeze="encoder")
    assert list(frozen.gradients(inputs)) == ["whole.dense1.weight"]

    trainer = tipe.Trainer(models, tipe.SGD(1), objective=lambda x: whole(x) ** 2, rates={"encoder": 0.01})
    gradients = trainer.gradients(inputs)
    assert list(gradients) == ["whole.model1.dense1.weight", "whole.dense1.weight"]
    expected = encoder.state_dict()["dense1.weight"] - 0.01 * gradients["whole.model1.dense1.weight"]
    trainer.apply(gradients)
    assert encoder.state_dict()["dense1.weight"] == pytest.approx(expected, 1e-5)
