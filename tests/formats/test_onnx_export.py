"""ONNX out."""

import re

import numpy as np
import onnx
import pytest

import tipe
from tests.helpers.common import assert_close, batch, run_onnx, small_cnn


@pytest.fixture(scope="module")
def trained(digits):
    model = small_cnn().with_normalization(0.13, 0.31)
    tipe.Trainer(model, tipe.Adam(3e-3)).fit(digits.train, 2, progress=False)
    return model


@pytest.mark.parametrize("name", tipe.zoo.NAMES)
def test_every_zoo_model(name):
    model = tipe.zoo.build(name, (3, 32, 32))
    images, labels = batch(model, 5)
    tipe.Trainer(model, tipe.SGD(0)).step(images, labels)  # moves the running statistics
    tipe.save(model, "model.onnx")
    onnx.checker.check_model("model.onnx", full_check=True)
    assert_close(run_onnx("model.onnx", images), model.predict(images), 1e-4)


def test_what_a_file_declares_comes_back(trained):
    tipe.save(trained, "model.onnx")
    tipe.save(trained, "fixed.onnx", batch_size=4)
    proto, loaded = onnx.load("model.onnx"), tipe.load("model.onnx")
    assert (proto.ir_version, [opset.version for opset in proto.opset_import]) == (8, [17])
    assert "Dropout" not in {node.op_type for node in proto.graph.node}
    assert [tipe.inspect(f"{name}.onnx").inputs[0].shape[0] for name in ("model", "fixed")] == ["batch", 4]
    assert "divided by 255" in tipe.inspect("model.onnx").metadata["input_convention"]
    assert loaded.network.graph.details == trained.network.graph.details
    assert loaded.parameters().keys() == trained.parameters().keys()


@pytest.mark.parametrize("precision", ["fp16", "int8", "uint8"])
def test_lower_precisions_keep_their_accuracy_and_import_again(precision, trained, digits, cli):
    tipe.save(trained, "model.tipe")
    printed = cli("export", "model.tipe", "small.onnx", "--precision", precision, "--data", "mnist-sample").out
    onnx.checker.check_model("small.onnx", full_check=True)
    assert precision.replace("fp", "float") in {value.dtype for value in tipe.inspect("small.onnx").stored.values()}
    accuracy = (run_onnx("small.onnx", digits.test.images / np.float32(255)).argmax(1) == digits.test.labels).mean()
    assert float(re.search(r"accuracy ([\d.]+)%", printed)[1]) == pytest.approx(100 * accuracy)
    for model in (trained, tipe.load("small.onnx")):
        assert model.evaluate(digits.test).accuracy == pytest.approx(accuracy, abs=0.005)
        assert model.classes == digits.classes


def test_what_quantising_needs_is_named(trained, cli):
    tipe.save(trained, "model.tipe")
    export = ["export", "model.tipe", "small.onnx", "--precision", "int8"]
    assert "needs --data" in cli(*export, status=1).err


def test_an_encoder_claims_no_task():
    tipe.save(tipe.Model([tipe.nn.Dense(16)], (4,)), "encoder.onnx")
    assert {entry.key for entry in onnx.load("encoder.onnx").metadata_props}.isdisjoint({"task", "output_convention"})
