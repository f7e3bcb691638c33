import ctypes
import os
import signal
import weakref

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import tipe
import tipe.support.memory
from tipe._pool import instruction_sets
from tipe.engine.plan import Plan

pytest.register_assert_rewrite("tests.helpers")
settings.register_profile(
    "tipe", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("tipe")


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
