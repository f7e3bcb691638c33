"""ONNX in: small graphs that spell things as other exporters do, and real files where they are at hand."""

import json
import os
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest

import tipe
from tests.helpers.common import ROOT, unix_only
from tests.helpers.onnx_models import REAL, SAMPLES, check, write
from tipe.errors import ArgumentError, CorruptError, FileError, FormatError, TruncatedError, UnsupportedError

needs_samples = pytest.mark.skipif(not REAL, reason="third-party ONNX files are absent; TIPE_ONNX_SAMPLES names them")


def test_a_fixed_batch_and_reshaped_weights_listed_as_inputs():
    write(
        """(float[1,1,6,6] x, float[2,1,2,2] w, float[2,1,1] b) => (float[1,3] y) {
            c = Conv<auto_pad="SAME_LOWER", strides=[2,2]>(x, w)  d = Add(c, b)  f = Reshape(d, flat)
            m = Reshape(v, matrix)  y = MatMul(f, m) }""",
        8, w=(2, 1, 2, 2), b=(2, 1, 1), v=(2, 3, 3, 3), flat=[1, 18], matrix=[18, 3],
    )  # fmt: skip
    assert sorted(array.size for array in check("model.onnx").parameters().values()) == [2, 8, 54]


def test_nhwc_with_a_shape_chain_normalisation_and_unsorted_nodes():
    write(
        """(float[N,H,W,3] x) => (float[N,2] y) {
            y = Gemm<alpha=0.5, beta=2.0, transB=1>(f, v, c)  n = Sub(x, mean)  t = Transpose<perm=[0,3,1,2]>(n)
            k = Conv<pads=[1,0,0,1]>(t, w)  b = BatchNormalization(k, g, h, m, s)  shape = Shape(b)
            first = Gather(shape, zero)  one = Unsqueeze<axes=[0]>(first)  to = Concat<axis=0>(one, rest)
            f = Reshape(b, to) }""",
        11, mean=(3,), w=(4, 3, 2, 2), g=(4,), h=(4,), m=(4,), s=(4,), v=(2, 120), c=(2,), zero=0, rest=[-1],
    )  # fmt: skip
    with pytest.raises(ArgumentError, match="input_shape"):
        tipe.load("model.onnx")
    model = check("model.onnx", input_shape=(5, 6, 3))
    assert (sorted(model.parameters()), sorted(model.statistics())) == (list("cghvw"), ["m", "s"])
    images = np.random.default_rng(0).random((8, 3, 5, 6))
    assert np.array_equal(
        model.evaluate((images, [0] * 8)).predictions, model.predict(images.transpose(0, 2, 3, 1)).argmax(1)
    )


@pytest.mark.parametrize("opset", [7, 11, 13, 21])
def test_softmax_follows_its_opset_with_several_inputs_and_outputs(opset):
    write(
        "(float[N,2,3] a, float[N,2,3] b) => (float[N,2,3] s, float[N,2,3] y) "
        "{ s = Sum(a, b, a) y = Softmax<axis=1>(s) }",
        opset,
    )
    check("model.onnx")


def test_attributes_that_later_became_inputs():
    write(
        """(float[N,2,4,4] x) => (float[N,2,8] y) {
            c = Clip<min=0.2, max=0.8>(x)  p = Pad<pads=[0,0,1,0,0,0,0,1], value=0.5>(c)
            s = Slice<starts=[1], ends=[99], axes=[2]>(p)  u = Upsample<scales=[1.0,1.0,2.0,2.0]>(s)
            m = ReduceMean<axes=[3]>(u)  d = Dropout<ratio=0.3>(m)  y = Squeeze<axes=[3]>(d) }""",
        7,
    )
    check("model.onnx")


@pytest.mark.parametrize("kind", [np.int8, np.uint8, np.float16])
def test_narrow_weights_become_float32_parameters(kind):
    widen = "Cast<to=1>(q)" if kind is np.float16 else "DequantizeLinear<axis=0>(q, scale, zero)"
    text = f"(float[N,4,2,2] x) => (float[N,3,2,2] y) {{ w = {widen}  y = Conv(x, w) }}"
    write(text, q=np.arange(12).reshape(3, 4, 1, 1).astype(kind), scale=(3,), zero=np.array([1, 2, 3], kind))
    assert [array.shape for array in check("model.onnx").parameters().values()] == [(3, 4, 1, 1)]


def test_a_graph_that_mixes_samples_runs_as_one_sample():
    write("(float[3,4] x) => (float[3,4] y) { y = Softmax<axis=0>(x) }")
    assert check("model.onnx").input_shape == (3, 4)


def test_all_that_is_unsupported_is_listed_at_once(cli):
    write(
        """(float[N,1,4,4] x) => (float[N,1,8,8] y) {
            [first] a = Cos(x)  [second] b = other.Magic(a)  [third] y = Resize<mode="cubic">(b, , scales) }""",
        scales=(4,),
    )
    with pytest.raises(UnsupportedError, match=r"(?s)Cos.*first.*other.Magic.*second.*mode='cubic'.*third"):
        tipe.load("model.onnx")
    assert cli("inspect", "model.onnx", "--check-ops", status=1).out.count("unsupported") == 3
    assert json.loads(cli("inspect", "model.onnx", "--json").out)["ops"] == {"Cos": 1, "other.Magic": 1, "Resize": 1}


def test_broken_files_are_named():
    write("(float[N,2] x) => (float[N,2] y) { [one] a = Add(x, y)  [two] y = Relu(a) }")
    with pytest.raises(CorruptError, match=r"cycle.*one"):
        tipe.load("model.onnx")
    model = tipe.Model([tipe.nn.Dense(2)], (2,))
    model.task = "classify"
    tipe.save(model, "model.onnx")
    content = Path("model.onnx").read_bytes()
    for size in range(content.index(b"\x04task") - 3):
        Path("model.onnx").write_bytes(content[:size])
        with pytest.raises(TruncatedError):
            tipe.load("model.onnx")
    Path("model.onnx").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n")
    with pytest.raises(FormatError, match="Git LFS pointer"):
        tipe.load("model.onnx")


@unix_only("links need a privilege")
def test_external_data_stays_in_the_models_folder():
    os.mkdir("inner")
    tipe.save(tipe.zoo.mlp(), "inner/model.onnx", external_data=True)
    check("inner/model.onnx")
    os.rename("inner/model.onnx.data", "outside")
    with pytest.raises(FileError, match=r"model.onnx.data, which is missing"):
        tipe.load("inner/model.onnx")
    os.symlink("../outside", "inner/model.onnx.data")
    with pytest.raises(FileError, match="outside the model's folder"):
        tipe.load("inner/model.onnx")


@needs_samples
@pytest.mark.parametrize("path", REAL, ids=lambda path: str(path.relative_to(SAMPLES)))
def test_real_files(path, cli):
    facts = json.loads(cli("inspect", path, "--json").out)
    assert facts["nodes"] == len(onnx.load(path).graph.node)
    art, dot = cli("inspect", path, "--ascii").out, cli("inspect", path, "--dot").out
    assert art.count("*") == dot.count("[label") - dot.count(" -> ") > 3
    if "coreml" in str(path):
        with pytest.raises(UnsupportedError, match=r"(?s)ImageScaler.*ai\.onnx\.ml"):
            tipe.load(path)
    else:
        first = facts["inputs"][0]["shape"][0]
        check(path, first if first in (1, 2) else 1, **({"input_shape": (3, 48, 192)} if "paddle" in str(path) else {}))


@needs_samples
def test_the_cntk_model_scores_as_published(cli):
    path = next(path for path in REAL if "cntk_mnist-8" in str(path))
    assert json.loads(cli("eval", path, "--data", ROOT / "datasets/mnist", "--json").out)["accuracy"] == 0.989
