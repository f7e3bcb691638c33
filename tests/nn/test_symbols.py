"""Symbols against NumPy, and what they refuse."""

import numpy as np
import pytest

import tipe
from tests.helpers.common import assert_close, run_onnx
from tipe import nn
from tipe.errors import ArgumentError, ShapeError

X = np.random.default_rng(0).integers(-3, 4, (5, 3, 4, 6)).astype(np.float32)
SAME_AS_NUMPY = {
    "greater": lambda x: x > 1,
    "at least": lambda x: x >= 1,
    "less, reflected": lambda x: 1 < x,  # noqa: SIM300
    "at most": lambda x: x <= x[:, :1],
    "equal": lambda x: x == np.arange(6),
    "a mask": lambda x: x * (x != -1),
    "logic": lambda x: ((x > 0) & (x < 3)) | ~(x > -3),
    "a number as index": lambda x: x[:, 1, ::-2],
    "a NumPy integer as index": lambda x: x[:, np.int64(1)],
    "ellipsis and None": lambda x: x[..., None, -1],
    "all the axes": lambda x: x.transpose(0, 3, 1, 2),
    "a matrix": lambda x: x @ np.arange(12).reshape(6, 2),
}
WITH_TWINS = {
    "where": (lambda x: nn.where(x > 0, x.log(), -x), lambda x: np.where(x > 0, np.log(x.clip(1)), -x)),
    "two axes": (lambda x: x.transpose(1, -1), lambda x: x.swapaxes(1, -1)),
    "reshape": (lambda x: x.reshape(-1, 8), lambda x: x.reshape(5, -1, 8)),
    "sum": (lambda x: x.sum((1, -1)), lambda x: x.sum((1, -1), keepdims=True)),
    "max": (lambda x: x.max((1, 3)), lambda x: x.max((1, 3), keepdims=True)),
    "min": (lambda x: x.min(), lambda x: x.min((1, 2, 3), keepdims=True)),
    "a volume, enlarged": (lambda x: nn.Upsample(2)(x[:, None]), lambda x: np.kron(x[:, None], np.ones((2, 2, 2)))),
    "a function of a parameter": (lambda x: x * nn.parameter(np.ones((4, 6))).exp(), lambda x: x * np.e),
    "a constant condition": (
        lambda x: nn.where(nn.constant(np.eye(4, 6)), x, -1),
        lambda x: np.where(np.eye(4, 6), x, -1),
    ),
    "detach": (lambda x: x.detach() + 1, lambda x: x + 1),
}


@pytest.mark.parametrize("name", [*SAME_AS_NUMPY, *WITH_TWINS])
def test_values_here_and_through_onnx(name):
    ours, theirs = WITH_TWINS.get(name) or (SAME_AS_NUMPY[name],) * 2
    model = tipe.Model(ours, X.shape[1:])
    tipe.save(model, "model.onnx")
    for found in (model.predict(X), run_onnx("model.onnx", X), tipe.load("model.onnx").predict(X)):
        assert_close(found, theirs(X).astype(float), 1e-6)


@pytest.mark.parametrize("reduction", ["sum", "mean", "max", "min"])
@pytest.mark.parametrize("axes", [0, (0, 2), (0, 1, 2, 3)])
def test_reductions_over_the_batch(reduction, axes):
    found = tipe.Model(lambda x: getattr(x, reduction)(axes), X.shape[1:]).predict(X)
    assert_close(found, getattr(X, reduction)(axes, keepdims=True).repeat(len(X), 0), 1e-6)


def test_a_masked_loss_is_masked():
    model = tipe.Model([nn.Bias()], (3,))
    trainer = tipe.Trainer(model, loss=lambda output, target: (output - target) ** 2 * (target != -1))
    gradient = trainer.gradients(np.zeros((1, 3)), [[2, -1, 4]])["bias1.bias"]
    assert gradient.tolist() == pytest.approx([-4 / 3, 0, -8 / 3])


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, ArgumentError, r"Symbol\('greater1'.*`if`.*nn.where"),
        (lambda x: max(x, 0), ArgumentError, "maximum"),
        (lambda x: x * float(x.sum()), ArgumentError, "no values"),
        (lambda x: x / len(x), ArgumentError, "only in an objective"),
        (lambda x: nn.pairwise(x, x), ArgumentError, "only in an objective"),
        (lambda x, time: x + time, ArgumentError, r"\(x, time\) is given 1 symbol"),
        (lambda x: x[0], ShapeError, "keep the batch whole"),
        (lambda x: x[x > 0], ShapeError, "nn.where"),
        (lambda x: x.reshape(7, -1), ShapeError, r"reshape1.*\(3, 4, 6\)"),
        (lambda x: x + x[:, :2], ShapeError, r"add1.*\(3, 4, 6\).*\(2, 4, 6\)"),
        (lambda x: x.sum((1, 1)), ShapeError, "distinct axes"),
        (lambda x: x.transpose(1, 0), ArgumentError, "nn.pairwise"),
        (lambda x: x.view(-1), AttributeError, "use reshape"),
        (nn.PReLU(32), ArgumentError, "channels are inferred.*not 32"),
    ],
)
def test_mistakes_are_named(function, error, message):
    with pytest.raises(error, match=message):
        tipe.Model(function, X.shape[1:])
