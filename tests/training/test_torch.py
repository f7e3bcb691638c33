"""Training against PyTorch, from the same weights."""

import copy

import numpy as np
import pytest

import tipe
from tests.helpers.common import assert_close, batch
from tipe import nn

torch = pytest.importorskip("torch")
torch_nets = pytest.importorskip("benchmarks.torch_nets")

RATE = 1e-3


def twin(model, name, **parts):
    net = torch_nets.build(name, **parts).to(memory_format=torch.channels_last)
    for theirs, ours in zip(net.parameters(), model.parameters().values(), strict=True):
        assert theirs.shape == ours.shape
        theirs.data.copy_(torch.from_numpy(ours))
    return net


def torch_run(net, batches):
    """The first step's gradients, and every step's loss."""
    optimizer, gradients, losses = torch.optim.SGD(net.parameters(), RATE, 0.9), [], []
    for images, labels in batches:
        optimizer.zero_grad()
        outputs = net(torch.from_numpy(images).to(next(net.parameters()).dtype, memory_format=torch.channels_last))
        loss = torch.nn.functional.cross_entropy(outputs, torch.from_numpy(labels))
        loss.backward()
        gradients = gradients or [weight.grad.numpy().copy() for weight in net.parameters()]
        optimizer.step()
        losses.append(loss.item())
    return gradients, np.array(losses)


def tipe_run(model, batches):
    trainer = tipe.Trainer(model, tipe.SGD(RATE, 0.9))
    gradients = tipe.Trainer(copy.deepcopy(model)).gradients(*batches[0])
    return list(gradients.values()), np.array([trainer.step(*pair) for pair in batches])


def gradient_error(found, expected):
    """Of the worst tensor, relative to its length."""
    return max(np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(found[0], expected[0], strict=True))


def loss_error(found, expected):
    return np.abs(found[1] / expected[1] - 1).max()


SHAPES = {"lenet5": (1, 28, 28), "resnet20": (3, 32, 32), "mobilenet": (3, 32, 32)}


CASES = [(name, 37) for name in SHAPES] + [(name, 64) for name in SHAPES if name not in ("mobilenet", "resnet20")]


@pytest.mark.parametrize(("name", "size"), CASES)
def test_smooth_networks_agree_closely(name, size, monkeypatch):
    monkeypatch.setattr(nn, "ReLU", nn.SiLU)
    monkeypatch.setattr(nn, "MaxPool2d", nn.AvgPool2d)
    model = tipe.zoo.build(name, SHAPES[name])
    net = twin(model, name, act=torch.nn.SiLU, pool=torch.nn.AvgPool2d)
    batches = [batch(model, size, i) for i in range(10)]
    runs = tipe_run(model, batches), torch_run(net, batches)
    assert gradient_error(*runs) < 1e-4 and loss_error(*runs) < 1e-4
    running = [buffer.numpy() for key, buffer in net.named_buffers() if "running" in key]
    for ours, theirs in zip(model.statistics().values(), running, strict=True):
        assert_close(ours, theirs, 1e-4)


@pytest.mark.parametrize(("name", "size"), CASES)
def test_real_networks_agree_within_the_noise_of_flipped_relus(name, size):
    """The noise is PyTorch's own. For gradients it is float32's distance from float64, which is a matter of a few
    chance flips and reaches 6e-3 in resnet20. For losses it is the effect of nudging the inputs by one rounding."""
    model = tipe.zoo.build(name, SHAPES[name])
    batches = [batch(model, size, i) for i in range(10)]
    exact, single = torch_run(twin(model, name).double(), batches[:1]), torch_run(twin(model, name), batches)
    nudged = torch_run(twin(model, name), [(np.nextafter(x, 2), y) for x, y in batches])
    found = tipe_run(model, batches)
    assert gradient_error(found, exact) < max(3 * gradient_error(single, exact), 6e-3)
    assert loss_error(found, single) < max(4 * loss_error(nudged, single), 1e-4)
