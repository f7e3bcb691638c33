"""Where the specification is easily misread, each against onnxruntime."""

import itertools
import warnings

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import tipe
from tests.helpers.common import assert_close, run_onnx
from tests.helpers.onnx_models import check, write
from tipe.errors import UnsupportedError
from tipe.ops.resizing import COORDINATES

WEIGHTS = {"w": (3, 2, 3, 2), "k": (2, 3, 2, 2), "s": (3,), "b": (3,), "m": (3,), "v": (3,), "g": (4, 5)}
WEIGHTS |= {"up": np.array([1, 1, 1.7, 0.7], np.float32), "twice": np.array([1, 1, 2, 3], np.float32)}
WEIGHTS |= {"sizes": [2, 3, 1, 9]}
# (opsets, a node that reads x)
NODES = [
    *(([7, 11, 13], f"{op}{axis}(x)") for op in ("Softmax", "LogSoftmax") for axis in ("", "<axis=2>")),
    ([7, 9, 13, 15], "BatchNormalization(x, s, b, m, v)"),
    ([11], "Unsqueeze<axes=[-1, -3]>(x)"),
    ([7, 10], "Clip<min=0.3>(x)"),
    ([7, 9], "Slice<starts=[1], ends=[-1], axes=[3]>(x)"),
    ([7, 10], 'Pad<pads=[0,0,1,0,0,0,0,2], mode="reflect">(x)'),
    ([7, 11, 17], "ReduceMean<axes=[2, 3], keepdims=0>(x)"),
    ([7, 11], "ReduceSum<axes=[1]>(x)"),
    ([7, 13], "LRN<size=3, alpha=0.5>(x)"),
    ([7, 22], "LpNormalization<axis=1, p=1>(x)"),
    ([7, 19], "AveragePool<kernel_shape=[2,3], pads=[1,1,0,1]>(x)"),
    ([12, 19], "MaxPool<kernel_shape=[5,3], strides=[2,2], ceil_mode=1>(x)"),
    ([19], "AveragePool<kernel_shape=[5,6], strides=[2,2], ceil_mode=1, count_include_pad=1>(x)"),
    ([7, 22], "GlobalMaxPool(x)"),
    ([7, 11], 'Conv<auto_pad="SAME_LOWER", strides=[2,2]>(x, k)'),
    ([7, 11], "ConvTranspose<strides=[2,3], pads=[1,0,0,1], output_padding=[1,0], dilations=[1,2]>(x, w)"),
    *(([11], f'ConvTranspose<strides=[2,2], auto_pad="{how}">(x, w)') for how in ("SAME_UPPER", "SAME_LOWER")),
    *(([11], f"ConvTranspose<strides=[2,2], output_shape={shape}>(x, w)") for shape in ([8, 9], [10, 11])),
    ([7, 22], "InstanceNormalization(x, s, b)"),
    ([17], "LayerNormalization<axis=2>(x, g, g)"),
    ([21], "GroupNormalization<num_groups=1>(x, s, b)"),
    ([9], 'Upsample<mode="linear">(x, twice)'),
    ([10], 'Resize<mode="linear">(x, up)'),
    *(
        ([19], f'Resize<mode="{mode}", coordinate_transformation_mode="{how}">(x, , {size})')
        for mode, how, size in itertools.product(["linear", "nearest"], COORDINATES, ["up", ", sizes"])
        if how != "tf_half_pixel_for_nn"
    ),
]


@pytest.mark.parametrize(("opsets", "node"), NODES, ids=[node for _, node in NODES])
def test_live_and_constant_inputs(opsets, node):
    x = np.random.default_rng(0).normal(size=(2, 3, 4, 5)).astype(np.float32)
    for opset in opsets:
        write(f"(float[2,3,4,5] x) => (float[] y) {{ y = {node} }}", opset, **WEIGHTS)
        expected = run_onnx("model.onnx", x)
        tipe.save(model := tipe.load("model.onnx"), "again.onnx")
        for found in (model.predict(x), run_onnx("again.onnx", x)):
            assert_close(found, expected, 1e-5, f"opset {opset}")
        write(f"(float[1] z) => (float[] y) {{ c = {node}  y = Add(z, c) }}", opset, x=x, **WEIGHTS)
        assert_close(tipe.load("model.onnx").predict([0.0]), expected, 1e-5, f"opset {opset}, folded")


def test_batch_normalization_in_training_mode_is_refused():
    write("(float[N,3,2] x) => (float[N,3,2] y) { y, a, c, d, e = BatchNormalization(x, s, b, m, v) }", 9, **WEIGHTS)
    with pytest.raises(UnsupportedError, match=r"BatchNormalization.*training mode"):
        tipe.load("model.onnx")


def test_a_cast_to_half_rounds():
    write("(float[N,9] x) => (float[N,9] y) { h = Cast<to=10>(x)  y = Cast<to=1>(h) }")
    x = np.float32([[0.1, -2049, 2051, 65519, -65520, 3e-8, 2e-8, 1.00048828125, 1e35]] * 17)
    with np.errstate(over="ignore"):
        for batch in (x[:1], x[:16]):
            np.testing.assert_array_equal(tipe.load("model.onnx").predict(batch), np.float16(batch))


@pytest.mark.parametrize(
    ("text", "is_batched"),
    [
        ("(float[N,4] x) => (float[N,5] y) { y = Gemm<beta=0.0>(x, g, nan) }", True),
        ("(float[1,3,2,1] x) => (float[1,3,2,4] y) { y = Expand(x, wide) }", True),
        (
            "(float[N,3,9,9] x) => (float[N,3,9,9] y) "
            "{ a = Shape(x) c = ConstantOfShape(a) d = Sub(c, half) y = Add(x, d) }",
            True,
        ),
        ("(float[N,1,3,3] x) => (float[N] y) { p = GlobalMaxPool(x)  y = Squeeze(p) }", True),
        ("(float[1,1,3,3] x) => (float y) { p = GlobalMaxPool(x)  y = Squeeze(p) }", False),
        ("(float[1,3,3,3] x) => (float[3] y) { p = GlobalMaxPool(x)  y = Squeeze(p) }", False),
        ("(float[N,3,3,3] x) => (float[N,3] y) { p = GlobalMaxPool(x)  y = Squeeze(p) }", True),
        ("(float[1,2,2] x) => (float[1,3] y) { f = Reshape(x, flat)  y = Gather(f, picks) }", True),
        ("(float[1,2,2] x) => (float[4] y) { f = Reshape(x, flat)  y = Relu(f) }", False),
        ("(float[N,3] x) => (float[N,3] y) { y = Selu(x) }", True),
        (
            "(float[1,3] x) => (float[1,3] y) "
            "{ a = Shape(x) n = Gather(a, zero) c = Min(n, eight) f = Cast<to=1>(c) y = Mul(x, f) }",
            False,
        ),
    ],
)
def test_small_graphs(text, is_batched):
    write(
        text,
        flat=[-1],
        picks=[[3, 0, 3]],
        g=(4, 5),
        nan=np.full(5, np.nan, np.float32),
        wide=[1, 4],
        zero=0,
        eight=8,
        half=np.float32(0.5),
    )
    first = 2 if "Squeeze" in text and is_batched else 1
    assert check("model.onnx", first).network.graph.batched == is_batched
    assert onnx.load("again.onnx").graph.output[0].name == "y"


@pytest.mark.parametrize("places", [[1, 5], [[0, 1], [1, 2]]])
def test_a_sparse_initializer(places):
    model = write("(float[N,2] x) => (float[N,3] y) { y = MatMul(x, w) }")
    values, indices = numpy_helper.from_array(np.float32([2, 3]), "w"), numpy_helper.from_array(np.array(places), "i")
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2, 3]))
    onnx.save(model, "model.onnx")
    assert tipe.load("model.onnx").predict([[1.0, 10]]).tolist() == [[0, 2, 30]]


def test_tensors_that_an_exporter_has_merged():
    text = """(float[N,3,1,1] x) => (float[N,3,1,1] y) {{ o = Identity(ones)
        a = Conv(x, w, zeros)  b = BatchNormalization(a, ones, zeros, zeros, ones)
        c = Conv(b, {}, zeros)  y = BatchNormalization(c, o, zeros, zeros, o) }}"""
    weights = {"w": (3, 3, 1, 1), "v": (3, 3, 1, 1), "ones": np.ones(3, np.float32), "zeros": np.zeros(3, np.float32)}
    write(text.format("v"), **weights)
    with warnings.catch_warnings(action="error"):
        model = tipe.load("model.onnx")
    assert (len(model.parameters()), len(model.statistics())) == (8, 4)
    x = np.random.default_rng(0).random((8, 3, 1, 1))
    assert tipe.Trainer(model, loss=tipe.MeanSquaredError()).step(x, x) > 0
    write(text.format("w"), **weights)
    with pytest.warns(UserWarning, match="share the tensor.*w, zeros.*tied"):
        assert len(tipe.load("model.onnx").parameters()) == 6
