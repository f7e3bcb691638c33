"""Training against PyTorch, from the same weights."""

import numpy as np
import pytest

import tipe
from tests.conftest import assert_close, batch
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
        outputs = net(torch.from_numpy(images).contiguous(memory_format=torch.channels_last))
        loss = torch.nn.functional.cross_entropy(outputs, torch.from_numpy(labels))
        loss.backward()
        gradients = gradients or [weight.grad.numpy().copy() for weight in net.parameters()]
        optimizer.step()
        losses.append(loss.item())
    return gradients, np.array(losses)


def tipe_run(model, batches):
    trainer = tipe.Trainer(model, tipe.SGD(RATE, 0.9))
    return list(trainer.gradients(*batches[0]).values()), np.array([trainer.step(*pair) for pair in batches])


def errors(found, expected):
    """The worst tensor's gradient error, relative to its length, and the worst relative error of a loss."""
    lengths = [np.linalg.norm(gradient) for gradient in expected[0]]
    gaps = [np.linalg.norm(a - b) for a, b in zip(found[0], expected[0], strict=True)]
    return max(np.divide(gaps, lengths)), np.abs(found[1] / expected[1] - 1).max()


SHAPES = {"lenet5": (1, 28, 28), "resnet20": (3, 32, 32), "mobilenet": (3, 32, 32)}


@pytest.mark.parametrize("size", [64, 37])
@pytest.mark.parametrize("name", SHAPES)
def test_smooth_networks_agree_closely(name, size, monkeypatch):
    monkeypatch.setattr(nn, "ReLU", nn.SiLU)
    monkeypatch.setattr(nn, "MaxPool2d", nn.AvgPool2d)
    model = tipe.zoo.build(name, SHAPES[name])
    net, batches = (
        twin(model, name, act=torch.nn.SiLU, pool=torch.nn.AvgPool2d),
        [batch(model, size, i) for i in range(10)],
    )
    assert max(errors(tipe_run(model, batches), torch_run(net, batches))) < 1e-4
    running = [buffer.numpy() for key, buffer in net.named_buffers() if "running" in key]
    for ours, theirs in zip(model.statistics().values(), running, strict=True):
        assert_close(ours, theirs, 1e-4)


@pytest.mark.parametrize("size", [64, 37])
@pytest.mark.parametrize("name", SHAPES)
def test_real_networks_agree_within_the_noise_of_flipped_relus(name, size):
    """The noise is PyTorch's own: between its runs on the inputs and on the inputs nudged by one rounding."""
    model = tipe.zoo.build(name, SHAPES[name])
    batches = [batch(model, size, i) for i in range(10)]
    expected = torch_run(twin(model, name), batches)
    nudged = torch_run(twin(model, name), [(np.nextafter(x, 2), y) for x, y in batches])
    for error, noise in zip(errors(tipe_run(model, batches), expected), errors(nudged, expected), strict=True):
        assert error < max(3 * noise, 1e-4)
