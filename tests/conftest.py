import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import tipe
from tipe._pool import instruction_sets

ROOT = Path(__file__).parent.parent
FILES = Path(__file__).parent / "files"

settings.register_profile(
    "tipe", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("tipe")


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
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=200, **options
    )


def batch(model, count, seed=0):
    random = np.random.default_rng(seed)
    return random.random((count, *model.input_shape), np.float32), random.integers(0, model.output_shape[0], count)


def assert_close(found, expected, tolerance, what=""):
    """Within `tolerance`, relative to the largest expected value."""
    assert np.shape(found) == np.shape(expected), what
    error, scale = np.abs(np.asarray(found, np.float64) - expected).max(), np.abs(expected).max()
    assert error <= tolerance * max(scale, 1e-6), f"{what}: off by {error:.3g} on values up to {scale:.3g}"


def weights_of(model):
    return b"".join(array.tobytes() for array in (model.parameters() | model.statistics()).values())


def run_onnx(path, *inputs):
    import onnxruntime

    onnxruntime.set_default_logger_severity(3)
    session = onnxruntime.InferenceSession(str(path))
    outputs = session.run(None, {value.name: x for value, x in zip(session.get_inputs(), inputs, strict=True)})
    return outputs[0] if len(outputs) == 1 else outputs
