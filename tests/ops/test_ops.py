"""Every op against its float64 reference, and through both file formats."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tipe
from tests.helpers.common import assert_close, by_engine, by_runtime, run_onnx
from tests.helpers.op_rig import Rig
from tests.helpers.op_table import NOT_EXPORTED, TABLE, convolution
from tipe.formats.onnx.export_ops import EXPORTERS
from tipe.ops import OPS, Builder
from tipe.ops.convolution import choice

BATCHES = st.integers(1, 20) | st.sampled_from([31, 32, 33, 37, 64, 65])


def test_every_op_has_a_row_and_an_exporter():
    assert {*TABLE, "Boxes"} == set(OPS)  # which has no gradient, and is in test_detect.py
    assert set(OPS) - set(EXPORTERS) == NOT_EXPORTED


@pytest.mark.parametrize("name", TABLE)
def test_forward_and_gradients(name, isa):
    @settings(
        max_examples={
            "Conv": 80,
            "ConvTranspose": 25,
            "ConvNd": 25,
            "Dense": 25,
            "MaxPool": 30,
            "AveragePool": 30,
            "BatchNorm": 25,
        }.get(name, 10)
    )
    @given(st.data(), BATCHES, st.integers(0, 999), st.booleans())
    def check(data, samples, seed, relu):
        case = TABLE[name](data.draw)
        rig = Rig(case, samples, seed, relu and name in ("Conv", "Dense", "BatchNorm", "MaxPool", "Add", "Mul"))
        rig.check_forward()
        rig.check_gradients()

    check()


@pytest.mark.parametrize("method", ["direct", "winograd"])
@pytest.mark.parametrize("threads", [1, 7])
@pytest.mark.parametrize(
    ("channels", "outputs", "size", "kernel", "padding"),
    [
        (1, 1, (3, 3), 3, 0),
        (3, 5, (9, 6), 3, 4),
        (6, 16, (14, 14), 5, 0),
        (290, 7, (4, 4), 3, 1),
        (33, 270, (5, 5), 3, 1),
    ],
)
def test_each_method_at_the_edges_of_its_blocks(
    method, threads, channels, outputs, size, kernel, padding, isa, monkeypatch
):
    monkeypatch.setattr(choice, "fastest", lambda *_: getattr(choice, method))
    tipe.set_num_threads(threads)
    rig = Rig(convolution(channels, outputs, size, (kernel, kernel), padding=(padding,) * 4), 19, 0)
    rig.check_forward()
    rig.check_gradients()


@pytest.mark.parametrize(("channels", "stride"), [(32, 1), (33, 2), (70, 3), (2, 5)])
def test_depthwise_past_a_run_of_channels_and_with_pixels_that_no_tap_reads(channels, stride, isa):
    tipe.set_num_threads(1)
    rig = Rig(convolution(channels, channels, (7, 9), (3, 3), (stride, stride), (1, 0, 1, 2), groups=channels), 19, 0)
    rig.check_forward()
    rig.check_gradients()


@pytest.mark.parametrize(("size", "groups"), [((3, 5), 1), ((4, 4), 2), ((7, 5), 1), ((9, 11), 2)])
def test_wide_gradients_whose_planes_end_within_a_span(size, groups, isa):
    rig = Rig(convolution(64 * groups, 33 * groups, size, (1, 1), groups=groups), 35, 0)
    rig.check_gradients()


def test_the_sigmoid_keeps_its_precision_and_its_limits(isa):
    x = np.array([[*np.linspace(-100, 100, 4001), -3e38, 3e38]], np.float32)
    builder = Builder()
    model = tipe.Model.of(builder.finish([builder.add(OPS["Sigmoid"](), builder.input("x", x.shape[1:]), name="y")]))
    expected = 1 / (1 + np.exp(-np.clip(x, -700, 700, dtype=np.float64)))
    for way in (by_engine, by_runtime):
        np.testing.assert_allclose(way(model, x)[0], expected, rtol=1e-5, atol=1e-37, err_msg=way.__name__)


@pytest.mark.parametrize("name", TABLE)
def test_checkpoint_and_onnx(name):
    @settings(max_examples=25 if "Pool" in name or name in ("Conv", "ConvNd", "ConvTranspose", "Resize") else 5)
    @given(st.data())
    def check(data):
        rig = Rig(TABLE[name](data.draw), 3, 0)
        tipe.save(rig.model, "op.tipe")
        assert np.array_equal(tipe.load("op.tipe").predict(*rig.inputs), rig.model.predict(*rig.inputs))
        if name in NOT_EXPORTED:
            for path in ("op.onnx", "op.c", "op.html"):
                with pytest.raises(tipe.TipeError, match=rf"{name}.*'op'|'op'.*{name}"):
                    tipe.save(rig.model, path)
            return
        tipe.save(rig.model, "op.onnx")
        onnx.checker.check_model("op.onnx", full_check=True)
        assert_close(run_onnx("op.onnx", *rig.inputs), rig.reference(), 1e-4, "onnxruntime")
        assert_close(tipe.load("op.onnx").predict(*rig.inputs), rig.reference(), 1e-4, "imported again")

    check()
