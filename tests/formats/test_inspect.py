"""Looking inside model files and data sets."""

import json
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest

import tipe
from tests.helpers.common import FILES, small_cnn
from tests.helpers.onnx_models import write
from tipe import nn
from tipe.errors import ArgumentError


@pytest.mark.parametrize("name", ["model.tipe", "model.onnx"])
def test_nodes_weights_and_edges(name):
    model = small_cnn()
    tipe.save(model, name)
    found = tipe.inspect(name)
    assert (found.inputs[0].shape, found.outputs[0].shape) == (("batch", 1, 28, 28), ("batch", 10))
    assert [node.name for node in found.nodes_of("Conv")] == ["conv1", "conv2", "conv3"]
    assert 8 in found.node("conv2").attributes.values()
    assert np.array_equal(found.weights("conv2")["conv2.weight"], model.parameters()["conv2.weight"])
    assert {source for source, target, _ in found.edges if target == "add1"} == {"conv3", "relu1"}
    order = [node.name for node in found.nodes]
    assert all(order.index(source) < order.index(target) for source, target, _ in found.edges)
    with pytest.raises(ArgumentError, match=r"did you mean 'bn1.bias'"):
        found.tensor("bn1.bais")


def test_a_file_that_cannot_be_imported():
    write(
        """(int64[T,1] tokens) => (float[T,1,1,2] y) {
            table = Constant<value = float[3,1] {1, 2, 3}>()  x = Gather(table, tokens)
            y = LSTM<hidden_size=2>(x, w, r) }""",
        w=np.ones((1, 8, 1), np.float16), r=(1, 8, 2),
    )  # fmt: skip
    found = tipe.inspect("model.onnx")
    assert (found.parameters, found.weight_bytes, found.inputs[0].dtype) == (27, 92, "int64")
    assert (found.tensor("w").dtype, found.tensor("table").ravel().tolist()) == (np.float32, [1, 2, 3])
    assert ["LSTM" in line for line in found.unsupported()] == [False, True]


def test_a_checkpoint_shows_its_run(cli):
    printed = cli("inspect", FILES / "format-1.tipe").out
    assert all(
        words in printed for words in ("format 1, checksums verified", "step 4, 1 of 3", "Adam(lr=0.01", "4x6x6")
    )
    facts = json.loads(cli("inspect", FILES / "format-1.tipe", "--json").out)
    assert (facts["nodes"], facts["parameters"], facts["ops"]["Conv"], facts["run"]["position"]) == (12, 211, 2, 8)


def test_ascii_shows_branches(cli):
    tipe.save(tipe.Model([nn.Residual([nn.Tanh(), nn.ReLU()])], (3,)), "model.tipe")
    lanes = [line[:3] for line in cli("inspect", "model.tipe", "--ascii").out.splitlines()]
    assert lanes == ["*  ", "+-*", "| *", "*-+", "*  "]


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_names_stay_text_in_graphviz(cli):
    name = 'a"]; x -> y [label="\\N &lt; <b>'
    tipe.save(tipe.Model([nn.ReLU(name=name)], (3,)), "model.onnx")
    svg = subprocess.check_output(["dot", "-Tsvg"], input=cli("inspect", "model.onnx", "--dot").out, text=True)
    assert name in ElementTree.fromstring(svg).itertext()


def test_a_data_set_shows_its_class_counts(cli, digits):
    counts = json.loads(cli("inspect", "mnist-sample", "--json").out)["counts"]
    assert counts["test"] == np.bincount(digits.test.labels).tolist()
    assert cli("inspect", "mnist-sample").out.splitlines()[-1].split() == ["total", "5,000", "1,000"]
