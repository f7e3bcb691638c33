"""Training in mixed precision: products in 16-bit integers, and in bfloat16 for Intel's matrix unit.

A build without that unit imitates it, so that its panels are tested on any machine.
"""

import platform
from pathlib import Path

import numpy as np
import pytest

import tipe
from tests.helpers.common import batch
from tests.helpers.op_rig import Rig
from tests.helpers.op_table import convolution
from tipe import nn
from tipe.engine import machine
from tipe.errors import ArgumentError, DivergedError
from tipe.support.memory import zeros


def use(name, monkeypatch):
    native = machine.kernels().narrow_formats()
    if name not in native and (name == "int16-vnni" or (name == "bfloat16" and tipe.instruction_set() == "avx512")):
        pytest.skip(f"this processor has no {name} in this build")
    monkeypatch.setattr(machine, "narrow_formats", lambda precision: () if precision == "fp32" else (name,))
    return name


@pytest.fixture
def bfloat16(isa, monkeypatch):
    return use("bfloat16", monkeypatch)


@pytest.fixture(params=["int16", "int16-vnni"])
def integers(request, isa, monkeypatch):
    return use(request.param, monkeypatch)


@pytest.fixture(params=["int16", "bfloat16"])
def narrow(request, isa, monkeypatch):
    return use(request.param, monkeypatch)


def aligned(values):
    array = zeros(values.size)[: values.size].reshape(values.shape)
    array[...] = values
    return array


def integer_product(a, b, name, is_transposed):
    """By the kernels, for `a` of (rows, depth) and `b` of (depth, columns, lanes)."""
    kernels = machine.kernels()
    (rows, depth), columns = a.shape, b.shape[1]
    weights, b = aligned(a.T if is_transposed else a), aligned(b)
    rounded, c = zeros(rows * kernels.row_floats(name, depth)), aligned(np.zeros((rows, *b.shape[1:])))
    rounding = (kernels.RoundTransposedWeights if is_transposed else kernels.RoundWeights)(
        weights, rounded, 1, rows, depth
    )
    b_layout, c_layout = ((np.arange(count) * columns, np.arange(columns), 0) for count in (depth, rows))
    product = kernels.Product(rounded, b, b_layout, c, c_layout, 1, (rows, columns), 2**16, format=name)
    machine.run(machine.Program([rounding, product]), 1)
    return c


def in_integers(values, axis):
    """The whole numbers and the unit of one block. The squares must add up exactly in float32."""
    length = np.sqrt(np.float32(np.square(values, dtype=float).sum(axis, keepdims=True) + 1e-33))
    scaled = values * (np.float32(32767) / length).astype(float)
    is_fused = tipe.instruction_set() != "baseline" or platform.machine() == "aarch64"
    return np.rint(scaled if is_fused else np.float32(scaled)).astype(np.int64), length * np.float32(1 / 32767)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(16, 32, 1), (17, 46, 7), (71, 510, 11), (23, 512, 6)])
def test_the_integer_tile_equals_numpy_bit_for_bit(rows, depth, columns, is_transposed, integers):
    random = np.random.default_rng(depth)
    a = random.integers(-150, 151, (rows, depth))
    b = random.integers(-150, 151, (depth, columns, machine.kernels().lanes))
    # The largest sums come from a row and a column that are parallel: spread evenly, or in a single step.
    a[:6] = [np.ones(depth), -np.ones(depth), np.eye(depth)[0], -np.eye(depth)[-1], np.zeros(depth), a[5]]
    b[:, 0, :4] = a[[0, 2, 3, 5]].T
    (whole_a, unit_a), (whole_b, unit_b) = in_integers(a, 1), in_integers(b, 0)
    sums = np.tensordot(whole_a, whole_b, 1)
    assert sums.max() >= 32767**2 <= -sums.min() + 2**20
    expected = np.float32(sums) * unit_b * unit_a[..., None]
    is_normal = np.abs(expected) > 1e-30
    assert np.array_equal(integer_product(a, b, integers, is_transposed) * is_normal, expected * is_normal)


@pytest.mark.parametrize("size", [1e-30, 1e-12, 1, 1e12])
def test_integers_keep_their_precision_over_blocks_and_sizes(size, integers):
    random = np.random.default_rng(0)
    a = random.normal(size=(70, 2300)) * np.geomspace(1e-3, 1e3, 70)[:, None]
    b = size * random.normal(size=(2300, 3, machine.kernels().lanes))
    expected = np.tensordot(a, b, 1)
    for is_transposed in (False, True):
        errors = np.abs(integer_product(a, b, integers, is_transposed) - expected)
        assert (errors.max(axis=(1, 2)) <= 2e-3 * np.abs(expected).max(axis=(1, 2)) + 1e-24).all()


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_value_that_is_not_finite_reaches_the_result(bad, integers):
    a, b = np.ones((16, 64)), np.ones((64, 2, machine.kernels().lanes))
    a[3, 40] = b[9, 1, 2] = bad
    expected = np.zeros((16, *b.shape[1:]), bool)
    expected[3] = expected[:, 1, 2] = True
    assert np.array_equal(~np.isfinite(integer_product(a, b, integers, False)), expected)


CASES = {
    "deep": convolution(1100, 34, (3, 3), (1, 1)),
    "wide": convolution(36, 530, (5, 7), (1, 1)),
    "strided": convolution(10, 36, (21, 17), (3, 3), (2, 2), (1, 1, 1, 1)),
    "grouped": convolution(18, 102, (6, 5), (2, 3), dilation=(2, 1), groups=3),
}


@pytest.mark.parametrize("name", CASES)
def test_integer_gradients_are_within_a_thousandth_of_float32(name, integers):
    rig = Rig(CASES[name], 35, 0)
    targets = rig.random.normal(size=(35, *rig.model.output_shape)).astype(np.float32)
    trainers = (tipe.Trainer(rig.model, loss=tipe.MeanSquaredError(), precision=one) for one in ("mixed", "fp32"))
    rough, fine = (trainer.gradients(rig.inputs[0], targets) for trainer in trainers)
    for weight in ("w0", "probe0"):
        assert 0 < np.linalg.norm(rough[weight] - fine[weight]) < 1e-3 * np.linalg.norm(fine[weight])


class NearlyWhole(Rig):
    """Its numbers round to whole ones in bfloat16, whose sums are exact. In float32 they would be off by 1e-3."""

    def draw(self, shape):
        if len(shape) == 1:  # a bias, which keeps every sum off the ReLU's kink
            return np.float32(self.random.integers(-3, 4, shape) + 0.5)
        return np.float32(self.random.integers(-3, 4, shape) * (1 + self.random.uniform(-1, 1, shape) / 1000))


@pytest.mark.parametrize("threads", [1, 7])
@pytest.mark.parametrize("name", CASES)
def test_bfloat16_rounds_the_operands_and_not_the_sums(name, threads, bfloat16):
    case = CASES[name]
    tipe.set_num_threads(threads)
    rig = NearlyWhole(case, 35, 0, relu=True)
    x, w, bias = rig.inputs[0].astype(float), *(rig.model.parameters()[name].astype(float) for name in ("w0", "w1"))
    y = case.reference(x.round(), w.round(), bias).clip(0)
    dy = rig.random.integers(-3, 4, y.shape) * (y > 0)
    trainer = tipe.Trainer(rig.model, loss=tipe.MeanSquaredError(), precision="bf16")
    found = trainer.gradients(rig.inputs[0], np.float32(y - dy))
    slope = ((np.float32(2 * dy / y.size).view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.float32)  # rounded too
    for name, change in [
        ("w0", lambda nudge: case.reference(x.round(), nudge)),
        ("probe0", lambda nudge: case.reference(x * nudge, w.round())),
    ]:
        nudge = rig.random.normal(size=found[name].shape)
        terms = slope * change(nudge)
        assert abs((found[name] * nudge).sum() - terms.sum()) <= 1e-5 * np.linalg.norm(terms), name


def new_trainer(precision="mixed"):
    layers = [nn.Conv2d(32, 6, stride=2), nn.BatchNorm(), nn.ReLU(), nn.Conv2d(48, 1), nn.GELU(), nn.Flatten()]
    model = tipe.Model([layers, nn.Dense(64), nn.ReLU(), nn.Dense(10)], (1, 28, 28), seed=0)
    return tipe.Trainer(model, precision=precision)


def test_a_run_that_diverges_is_stopped(narrow):
    trainer = new_trainer()
    trainer.model.parameters()["conv2.weight"][5, 7] = 1e38
    with pytest.raises(DivergedError):
        trainer.step(*batch(trainer.model, 40))


def test_a_run_resumes_exactly_on_any_threads_and_is_tested_in_float32(narrow):
    whole, trainer = new_trainer(), new_trainer()
    data, held = batch(whole.model, 100), batch(whole.model, 70, 1)
    options = {"validation": held, "progress": False}
    whole.fit(data, 2, 64, checkpoint="whole.tipe", **options)
    for threads in (1, 3, 16, 64):
        tipe.set_num_threads(threads)
        trainer.fit(data, 2, 64, checkpoint="run.tipe", on_step=lambda _, t=trainer: t.stop(), **options)
        trainer = tipe.Trainer.resume("run.tipe")
    assert Path("run.tipe").read_bytes() == Path("whole.tipe").read_bytes()
    assert whole.history[-1]["val_loss"] == pytest.approx(tipe.load("run.tipe").evaluate(held).loss, 1e-6)


def test_bf16_is_another_name_and_vnni_changes_no_bit(monkeypatch):
    def gradient(precision):
        return new_trainer(precision).gradients(*batch(new_trainer().model, 40))["conv1.weight"]

    monkeypatch.setenv("TIPE_FORMATS", "int16-vnni,int16")
    fastest = gradient("bf16")
    monkeypatch.setenv("TIPE_FORMATS", "int16")
    assert np.array_equal(fastest, gradient("mixed"))
    monkeypatch.setenv("TIPE_FORMATS", "")
    assert np.array_equal(gradient("mixed"), gradient("fp32"))
    with pytest.raises(ArgumentError, match="precision"):
        new_trainer("fp16")
