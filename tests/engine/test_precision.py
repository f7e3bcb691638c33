"""Training in bfloat16. Only the avx512 build needs a processor that has it: the others imitate its instructions.

That build uses the matrix unit where there is one, except for a shallow product, as the grouped case has.
"""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import tipe
from tests.helpers.common import assert_close, batch, weights_of
from tests.helpers.op_rig import Rig
from tests.helpers.op_table import convolution
from tipe import nn
from tipe.engine import machine
from tipe.errors import ArgumentError


@pytest.fixture
def pairs(isa, monkeypatch):
    if tipe.instruction_set() == "avx512" and not machine.has_bfloat16():
        pytest.skip("this processor lacks AVX-512's bfloat16 instructions")
    monkeypatch.setattr(machine, "usable", lambda precision: precision)


@pytest.mark.parametrize(
    ("is_amd", "has_amx", "expected"), [(True, False, "bf16"), (False, True, "bf16"), (False, False, "fp32")]
)
def test_bf16_is_used_only_where_it_is_faster(is_amd, has_amx, expected, monkeypatch):
    monkeypatch.setattr(machine, "instruction_set", lambda: "avx512")
    monkeypatch.setattr(machine, "has_bfloat16", lambda: True)
    monkeypatch.setattr(machine, "is_amd", lambda: is_amd)
    monkeypatch.setattr(machine, "kernels", lambda: SimpleNamespace(has_amx=lambda: has_amx))
    assert machine.usable("bf16") == expected


class NearlyWhole(Rig):
    """Its numbers round to whole ones in bfloat16, whose sums are exact. In float32 they would be off by 1e-3."""

    def draw(self, shape):
        if len(shape) == 1:  # a bias, which keeps every sum off the ReLU's kink
            return np.float32(self.random.integers(-3, 4, shape) + 0.5)
        return np.float32(self.random.integers(-3, 4, shape) * (1 + self.random.uniform(-1, 1, shape) / 1000))


@pytest.mark.parametrize("threads", [1, 7])
@pytest.mark.parametrize(
    "case",
    [
        convolution(18, 22, (1, 1), (1, 1)),
        convolution(1100, 34, (3, 3), (1, 1)),
        convolution(20, 530, (5, 7), (1, 1)),
        convolution(10, 36, (21, 17), (3, 3), (2, 2), (1, 1, 1, 1)),
        convolution(12, 48, (6, 5), (2, 3), dilation=(2, 1), groups=3),
    ],
    ids=["dense", "deep", "wide", "strided", "grouped"],
)
def test_products_round_their_operands_and_not_their_sums(case, threads, pairs):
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


def new_trainer(precision="bf16"):
    layers = [nn.Conv2d(32, 4, stride=2), nn.BatchNorm(), nn.ReLU(), nn.Conv2d(48, 1), nn.GELU(), nn.Flatten()]
    model = tipe.Model([layers, nn.Dense(64), nn.ReLU(), nn.Dense(10)], (1, 28, 28), seed=0)
    return tipe.Trainer(model, precision=precision)


def test_gradients_stay_near_those_in_float32(pairs):
    data = batch(new_trainer().model, 40)
    rough, fine = (new_trainer(name).gradients(*data)["conv1.weight"] for name in ("bf16", "fp32"))
    assert_close(rough, fine, 0.1)
    assert not np.array_equal(rough, fine)


def test_a_run_resumes_exactly_on_any_threads_and_is_tested_in_float32(pairs):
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


def test_without_the_instructions_a_run_says_so_and_is_in_float32(cli, monkeypatch):
    monkeypatch.setenv("TIPE_ISA", "baseline")
    options = ["train", "--model", "mlp", "--epochs", 1, "--no-plots", "--out"]
    assert "so the run is in float32" in cli(*options, "asked", "--precision", "bf16").err
    assert "float32" not in cli(*options, "plain").err
    assert weights_of(tipe.load("asked/last.tipe")) == weights_of(tipe.load("plain/last.tipe"))
    with pytest.raises(ArgumentError, match="precision"):
        new_trainer("fp16")
