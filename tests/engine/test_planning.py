"""Fusion, chains and the cutting of pictures change how a plan runs, and not what it gives."""

import re

import numpy as np
import pytest

import tipe
from benchmarks import nets, simulator
from tests.helpers.common import assert_close, batch, by_engine, weights_of
from tipe import nn
from tipe.engine import cutting, fusion, machine
from tipe.ops.convolution import choice

ACTIVATIONS = [nn.ReLU(), nn.Clip(0, 6), nn.SiLU(), nn.HardSwish(), nn.GELU(), nn.LeakyReLU(0.1)]


def mobile(activation):
    """Each kind of convolution, with and without BatchNorm, a residual and a gate."""

    def layers(x):
        x = activation(nn.Conv2d(24, 3, stride=2, padding=1)(x))
        x = activation(nn.BatchNorm()(nn.Conv2d(24, 3, padding=1, bias=False)(x)) + x)
        y = nn.Sequential(nn.Conv2d(40, 1, bias=False), nn.BatchNorm(), activation)(x)
        y = nn.Sequential(nn.Conv2d(40, 5, padding=2, groups=40, bias=False), nn.BatchNorm(), activation)(y)
        y = activation(y + nn.Conv2d(40, 3, padding=1, groups=40)(y))
        y = y * nn.Sigmoid()(nn.Conv2d(40, 1)(nn.GlobalAvgPool2d()(y)))
        x = activation(x + nn.Conv2d(24, 1)(y * nn.Sigmoid()(y)))
        return nn.Sequential(nn.MaxPool2d(3, 2, 1), nn.GlobalAvgPool2d(), nn.Flatten(), nn.Dense(3))(x)

    return layers


def results(model, count):
    """Outputs and gradients, and the plan that gave the latter."""
    random = np.random.default_rng(0)
    x, y = random.normal(size=(count, *model.input_shape)), random.normal(size=(count, *model.output_shape))
    output = by_engine(model, np.float32(x))[0]
    gradients = tipe.Trainer(model, loss=tipe.MeanSquaredError()).gradients(x, y)
    found = {"output": output, "gradients": np.concatenate([array.ravel() for array in gradients.values()])}
    return found, list(model.network.engine.cache.plans.values())[-1]


def kernels_of(plan):
    return [call.kernel.__name__ for call in plan.tape.calls]


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda layer: type(layer).__name__)
def test_fusion(activation, isa, monkeypatch):
    fused, plan = results(tipe.Model(mobile(activation), (3, 18, 22)), 19)
    monkeypatch.setattr("tipe.engine.recording.FOR_ENGINE", [])
    plain, plain_plan = results(tipe.Model(mobile(activation), (3, 18, 22)), 19)
    assert len(kernels_of(plan)) <= len(kernels_of(plain_plan)) - 9
    for name in plain:
        assert_close(fused[name], plain[name], 1e-5, name)


def test_a_prediction_has_no_kernel_for_an_activation_or_a_sum():
    model = tipe.Model(mobile(nn.HardSwish()), (3, 18, 22))
    steps = fusion.fuse(model.network.graph, model.network.shapes, fusion.FOR_ENGINE, model.network.graph.outputs)
    assert {step.op.kind for step in steps} == {"Conv", "Mean", "Mul", "MaxPool", "Reshape", "Dense"}


@pytest.mark.parametrize("cache", [2**11, 2**16])
def test_chains_give_the_same_bits(cache, isa, monkeypatch):
    found = []
    for size, threads in [(cache, 3), (2**40, 1)]:
        monkeypatch.setattr(machine, "cache_bytes", lambda size=size: size)
        tipe.set_num_threads(threads)
        found.append(results(tipe.Model(mobile(nn.SiLU()), (3, 18, 22)), 35))
    assert [max(map(len, plan._chains)) > 6 for _, plan in found] == [True, False]
    for name, array in found[0][0].items():
        np.testing.assert_array_equal(array, found[1][0][name])


def awkward(x):
    """Windows of other shapes, a tensor that is needed both whole and in parts, and sides that stop dividing."""
    x = nn.Sequential(nn.Normalize([0.1, 0.2, 0.3], 2), nn.Conv2d(5, (7, 2), stride=(2, 1), padding=(3, 1, 3, 0)))(x)
    y = nn.Sequential(nn.Conv2d(6, 3, padding=2, dilation=2), nn.BatchNorm(), nn.MaxPool2d(3, 2, 1), nn.Upsample(2))(x)
    y = nn.Sequential(nn.Conv2d(4, 1, stride=2), nn.Tanh(), *[nn.Conv2d(4, 3, stride=2, padding=1)] * 3)(
        nn.concat([x, y])
    )
    return nn.concat([nn.Flatten()(y), nn.Flatten()(nn.AvgPool2d(3, padding=1)(x))])


@pytest.mark.parametrize("count", [1, 2, 3, 7])
@pytest.mark.parametrize("layers", [awkward, mobile(nn.SiLU()), "unet"])
def test_a_few_pictures_are_cut_into_parts(layers, count, isa, monkeypatch):
    monkeypatch.setattr(nn, "ReLU", nn.SiLU)  # rounding may flip a ReLU
    found = []
    for smallest in (8, 999):
        monkeypatch.setattr(cutting, "SMALLEST_PART", smallest)
        found.append(
            results(tipe.Model(tipe.zoo.layers("unet", 2) if layers == "unet" else layers, (3, 32, 48)), count)
        )
    (parts, plan), (whole, _) = found
    assert ("Shuffle" in kernels_of(plan)) == (2 * count <= machine.kernels().lanes)
    for name in whole:
        assert_close(parts[name], whole[name], 2e-5, name)


@pytest.mark.parametrize(
    ("kernel", "padding", "plane"), [(3, 1, (45, 38)), (3, 0, (35, 66)), (5, 2, (17, 23)), (5, 7, (9, 30))]
)
@pytest.mark.parametrize("bundles", [1, 3])
def test_bundles_are_shared_out_in_bands(kernel, padding, plane, bundles, isa, monkeypatch):
    found = []
    for method, threads in [(choice.winograd, 1), (choice.winograd, 5), (choice.direct, 1)]:
        monkeypatch.setattr(choice, "fastest", lambda *_, method=method: method)
        tipe.set_num_threads(threads)
        layers = [nn.BatchNorm(), nn.Conv2d(7, kernel, padding=padding), nn.Tanh(), nn.Conv2d(3, kernel, padding=2)]
        found.append(results(tipe.Model(layers, (5, *plane)), bundles * machine.kernels().lanes - 1))
    (bands, plan), (shared, _), (direct, _) = found
    assert "WinogradSeams" in kernels_of(plan)
    np.testing.assert_array_equal(bands["gradients"], shared["gradients"])
    assert_close(bands["gradients"], direct["gradients"], 1e-5)


def test_a_profile_gives_a_chain_one_row(monkeypatch):
    """Even if the last batch is too small to be chained."""
    monkeypatch.setattr(machine, "cache_bytes", lambda: 2**16)
    model = tipe.Model([nn.Conv2d(8, 1), nn.BatchNorm(), nn.Conv2d(8, 3, groups=8), nn.Flatten()], (1, 14, 14))
    trainer = tipe.Trainer(model, profile=True)
    trainer.fit(batch(model, 257), 1, 256, progress=False)
    rows = [re.split(r"  +", line) for line in str(trainer.profile).splitlines() if "forward" in line]
    (chain,) = [row for row in rows if "bn1" in row[0] or "conv2" in row[0]]
    assert chain[0] == "bn1 + conv2" and len(chain) == 5  # with its GFLOP/s


@pytest.mark.parametrize(
    "net",
    ["resnet20", "efficientnet_b0@64x17", "convnext_atto@64x16", "regnety_400mf@64x9", "unet@64x2", "detector@64x16"],
)
def test_the_benchmarks_networks_give_the_same_bits_on_up_to_64_threads(net, monkeypatch):
    trainer, found = nets.tipe_trainer(net), set()
    for threads, cache in [(1, 2**21), (3, 2**14), (8, 2**17), (64, 2**15)]:
        monkeypatch.setattr(machine, "cache_bytes", lambda cache=cache: cache)
        tipe.set_num_threads(threads)
        found.add(b"".join(array.tobytes() for array in trainer.gradients(*nets.batch_of(net)).values()))
    assert len(found) == 1


def test_the_simulator_replays_items_as_the_pool_shares_them():
    def kernel(seconds, grain=1):
        return simulator.Timed(("", ""), grain, np.arange(len(seconds) + 1), {}, [np.array(seconds, float)])

    assert kernel([1] * 9).replay([1] * 8, 0.5) == 2 + 3 * 0.5
    assert kernel([1] * 9, grain=9).replay([1] * 8, 0.5) == 9
    assert kernel([5, 1, 1, 1, 1, 1]).replay([1, 1], 0) == 5  # the second takes the rest of the first's stretch
    assert kernel([1] * 6).replay([1, 0.5], 0) == 4


def test_a_step_that_is_timed_in_parts_is_the_same_step():
    trainers, trace = [nets.tipe_trainer("lenet5") for _ in range(2)], simulator.Trace(8)
    for _ in range(2):
        trace.record(lambda: trainers[0].step(*nets.batch_of("lenet5")))
        trainers[1].step(*nets.batch_of("lenet5"))
    assert weights_of(trainers[0].model) == weights_of(trainers[1].model)
    slow, fast = (sum(simulator.Processor(0, rate, 0).seconds(trace, [1] * 8).values()) for rate in (1e3, 1e15))
    assert slow > 1000 > fast  # a step moves more than a megabyte
