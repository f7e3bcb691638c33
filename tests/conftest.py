import ctypes
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import time
import weakref
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import tipe
import tipe.support.memory
from tipe._pool import instruction_sets
from tipe.engine.plan import Plan
from tipe.network import Network
from tipe.nn.backbones import BACKBONES
from tipe.support.system import IS_WINDOWS

ROOT = Path(__file__).parent.parent
FILES = Path(__file__).parent / "files"
FAMILIES = [name for name in BACKBONES if "convnext" not in name or name.endswith("_atto")]

settings.register_profile(
    "tipe", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("tipe")


needs_wasm = pytest.mark.skipif(
    not (shutil.which("clang") and shutil.which("wasm-ld")) and not importlib.util.find_spec("ziglang"),
    reason="no compiler for WebAssembly: install clang with lld, or the web extra",
)


needs_browsers = pytest.mark.skipif("TIPE_TEST_BROWSERS" not in os.environ, reason="slow; `make test-browsers` runs it")


def unix_only(reason):
    return pytest.mark.skipif(IS_WINDOWS, reason=f"on Windows, {reason}")


def pytest_addoption(parser):
    parser.addoption("--guard-buffers", action="store_true", help="allocate each buffer alone, for AddressSanitizer")
    parser.addoption("--kills", type=int, default=4, help="how often the crash test kills its run")
    parser.addoption("--fuzz-seconds", type=float, default=0, help="keep each fuzz test going for this long")


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored, and passes that on
    os.fsync = os.fstat  # only a power cut could tell, and a test need not wait for the disk. Its subprocesses still do
    if config.getoption("--guard-buffers"):
        guard_buffers()
    if getattr(config.option, "numprocesses", None):  # the peers' idle threads would spin on the other worker's core
        os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")


def guard_buffers():
    """Inside one arena, a sanitizer could not see a kernel run from one buffer into the next."""
    libc = ctypes.CDLL(None)

    def exact(floats):
        pointer = ctypes.c_void_p()
        assert not libc.posix_memalign(ctypes.byref(pointer), ctypes.c_size_t(64), ctypes.c_size_t(4 * floats))
        block = (ctypes.c_float * floats).from_address(pointer.value)
        weakref.finalize(block, libc.free, pointer)
        array = np.frombuffer(block, np.float32)
        array[:] = 0
        return array

    class Separate:
        def __getitem__(self, span):
            return exact(span.stop - (span.start or 0))

    bind = Plan.bind
    Plan.bind = lambda plan, arena: bind(plan, Separate())
    tipe.support.memory.zeros = exact


@pytest.fixture(params=instruction_sets())
def isa(request, monkeypatch):
    """Runs a test on each build of the kernels that this processor has."""
    monkeypatch.setenv("TIPE_ISA", request.param)


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    monkeypatch.setenv("TIPE_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    yield
    tipe.set_num_threads(None)


@pytest.fixture(scope="session")
def digits():
    return tipe.data.load("mnist-sample")


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process, and returns (standard output, standard error)."""
    from tipe.cli import main

    def run(*arguments, status=0):
        capsys.readouterr()
        try:
            code = main(list(map(str, arguments)))
        except SystemExit as stop:
            code = stop.code
        printed = capsys.readouterr()
        assert code == status, printed.err
        return printed

    return run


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
