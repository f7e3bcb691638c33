"""Paths, markers, models and assertions that many tests use."""

import importlib.util
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import tipe
import tipe.support.memory
from tipe.network import Network
from tipe.nn.backbones import BACKBONES
from tipe.support.system import IS_WINDOWS

ROOT = Path(__file__).parents[2]
FILES = ROOT / "tests/files"
FAMILIES = [name for name in BACKBONES if "convnext" not in name or name.endswith("_atto")]

needs_wasm = pytest.mark.skipif(
    not (shutil.which("clang") and shutil.which("wasm-ld")) and not importlib.util.find_spec("ziglang"),
    reason="no compiler for WebAssembly: install clang with lld, or the web extra",
)


needs_browsers = pytest.mark.skipif("TIPE_TEST_BROWSERS" not in os.environ, reason="slow; `make test-browsers` runs it")


def unix_only(reason):
    return pytest.mark.skipif(IS_WINDOWS, reason=f"on Windows, {reason}")


def python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, encoding="utf-8", timeout=200, **options
    )


def small_cnn(seed=0, norm=True, dropout=0.2):
    """For 28x28 digits. It has a residual branch, a depthwise convolution and, by default, BatchNorm and dropout."""
    nn = tipe.nn
    stem = [nn.Conv2d(8, 5, stride=2), *[nn.BatchNorm()] * norm, nn.ReLU()]
    block = nn.Residual([nn.Conv2d(8, 3, padding=1, groups=8), nn.ReLU(), nn.Conv2d(8, 3, padding=1)])
    return tipe.Model(
        [stem, block, nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(dropout), nn.Dense(10)], (1, 28, 28), seed=seed
    )


def fuzz_rounds(request, usual):
    """Seeds: the `usual` number, and more for as long as --fuzz-seconds says."""
    end, seed = time.monotonic() + request.config.getoption("--fuzz-seconds"), 0
    while seed < usual or time.monotonic() < end:
        yield np.random.default_rng(seed := seed + 1)


def batch(model, count, seed=0):
    random = np.random.default_rng(seed)
    images, (classes, *plane) = random.random((count, *model.input_shape), np.float32), model.output_shape
    return images, random.integers(0, classes, (count, *plane) if model.task == "segment" else count)


def assert_close(found, expected, tolerance, what=""):
    """Within `tolerance`, relative to the largest expected value."""
    assert np.shape(found) == np.shape(expected), what
    error, scale = np.abs(np.asarray(found, np.float64) - expected).max(), np.abs(expected).max()
    assert error <= tolerance * max(scale, 1e-6), f"{what}: off by {error:.3g} on values up to {scale:.3g}"


def weights_of(model):
    return b"".join(array.tobytes() for array in (model.parameters() | model.statistics()).values())


def by_engine(model, *inputs):
    """Every output, from the training engine however few the samples."""
    with mock.patch.object(Network, "suits_runtime", return_value=False):
        return as_list(model.predict(*inputs))


def by_runtime(model, *inputs):
    """Every output, from the inference runtime however many the samples."""
    with mock.patch.object(Network, "suits_runtime", return_value=True):
        outputs = as_list(model.predict(*inputs))
    assert not model.network.session.lacks_ops
    return outputs


def as_list(outputs):
    return list(outputs) if isinstance(outputs, tuple) else [outputs]


def run_onnx(path, *inputs):
    import onnxruntime

    onnxruntime.set_default_logger_severity(3)
    session = onnxruntime.InferenceSession(str(path))
    outputs = session.run(None, {value.name: x for value, x in zip(session.get_inputs(), inputs, strict=True)})
    return outputs[0] if len(outputs) == 1 else outputs
