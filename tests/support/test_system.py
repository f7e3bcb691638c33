"""The promises that rest on the operating system. `make test-windows` runs them there."""

import os
import signal
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest

import tipe
from tests.helpers.common import python, weights_of
from tests.helpers.datafiles import write_colours, write_picture
from tipe.errors import DataError, FileError
from tipe.support import system
from tipe.support.files import atomic_write

QUIET = {"model": "mlp", "plots": False, "progress": False}


@pytest.fixture
def named_drafts(monkeypatch):
    monkeypatch.delattr(os, "O_TMPFILE", raising=False)


def test_two_writers_leave_each_others_drafts_alone(named_drafts):
    with atomic_write("a") as first:
        first.write(b"first")
        with atomic_write("a") as second:
            second.write(b"second")
    assert os.listdir() == ["a"] and Path("a").read_bytes() == b"first"


def test_a_killed_writers_draft_goes_at_the_next_save(named_drafts):
    code = (
        "import os; vars(os).pop('O_TMPFILE', 0); from tipe.support.files import *\nwith atomic_write('a'): os._exit(9)"
    )
    assert python("-c", code).returncode == 9 and len(os.listdir()) == 1
    with atomic_write("a"):
        pass
    assert os.listdir() == ["a"]


def test_a_save_waits_for_a_reader():
    tipe.save(tipe.zoo.mlp(), "m.tipe")
    with open("m.tipe", "rb") as reader:
        threading.Timer(0.2, reader.close).start()
        tipe.save(model := tipe.zoo.mlp(seed=1), "m.tipe")
    assert weights_of(tipe.load("m.tipe")) == weights_of(model)


def test_a_set_can_change_while_its_cache_is_mapped():
    old = tipe.data.load(write_colours("set", 4))
    pixels = old.unsplit.images.copy()
    assert len(tipe.data.load(write_colours("set", 1, seed=1)).unsplit) == 15
    np.testing.assert_array_equal(old.unsplit.images, pixels)


def test_a_folder_is_locked_and_ctrl_c_loses_nothing():
    def interrupt(row):
        if row["step"] == 5:
            assert "in use by another run" in python("-m", "tipe", "train", "--out", "cut", "--resume").stderr
            signal.raise_signal(signal.SIGINT)

    whole = tipe.train(epochs=1, **QUIET)
    with pytest.raises(KeyboardInterrupt):
        tipe.train(epochs=1, out="cut", on_step=interrupt, **QUIET)
    assert tipe.Trainer.resume("cut/last.tipe").steps in (5, 6)
    assert weights_of(tipe.train(out="cut", resume=True, **QUIET).model) == weights_of(whole.model)
    assert not list(Path("cut").glob(".*"))


def test_names_of_any_script_reach_a_pipe():
    model = tipe.zoo.mlp(classes=2)
    model.classes = ["猫", "γάτα"]
    tipe.save(model, "модель.tipe")
    write_picture("صورة.png", np.eye(28, dtype=np.uint8))
    command = [sys.executable, "-m", "tipe", "predict", "модель.tipe", "صورة.png", "--csv", "--no-digit"]
    printed = subprocess.run(command, capture_output=True).stdout.decode()
    assert all(name in printed for name in ("猫", "γάτα", "صورة.png"))


def test_reserved_and_long_names():
    write_colours("set", 4)
    with zipfile.ZipFile("set.zip", "w") as archive:
        for number, file in enumerate(sorted(Path("set").glob("*/*"))):
            archive.write(
                file, f"{['aux', 'n' * 240][number % 2]}/{['con', 'a?b:c', 'd' * 99][number % 3]}.{number}.png"
            )
    run = tipe.train("set.zip", epochs=1, out=Path("x" * 150, "y" * 150), **QUIET)
    assert run.model.classes == ("aux", "n" * 240) and run.report.exists()
    assert len(tipe.data.load("set.zip").unsplit) == 12
    with pytest.raises(FileError, match="device"), atomic_write(os.devnull):
        pass


@pytest.mark.parametrize("name", ["C:/x.png", "C:x.png", "\\\\host\\share\\x.png"])
def test_a_member_with_a_drive_stays_inside(name):
    with zipfile.ZipFile("set.zip", "w") as archive:
        archive.writestr(name, b"x")
    with pytest.raises(DataError, match="outside its folder"):
        tipe.data.load("set.zip")


def test_the_machine_is_known():
    import numpy._core._multiarray_umath as core

    has = core.__cpu_features__
    assert tipe.instruction_set() == (
        os.environ.get("TIPE_ISA") or ("avx512" if has.get("AVX512_SKX") else "avx2" if has.get("AVX2") else "baseline")
    )
    assert system.memory_bytes() > 10**8 and 1 <= system.usable_cores() <= os.cpu_count()
