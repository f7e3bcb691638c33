"""A run that is stopped, in any way, carries on to the same bits."""

import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import tipe
from tests.helpers.common import batch, small_cnn, unix_only, weights_of
from tipe.errors import DataError, FileError, FormatError
from tipe.support.system import IS_WINDOWS


def new_trainer(optimizer=None):
    return tipe.Trainer(
        small_cnn(), optimizer, schedule=tipe.Schedule("cosine", 0.2), augment=tipe.Augment(2, True, 10)
    )


@pytest.mark.parametrize("optimizer", [tipe.AdamW(), tipe.SGD(0.01, 0.9), tipe.SGD(0.01)], ids=str)
def test_stopping_after_every_step_changes_nothing(optimizer):
    whole, trainer = new_trainer(optimizer), new_trainer(optimizer)
    data, options = batch(whole.model, 50), {"validation": batch(whole.model, 9, 1), "progress": False}
    whole.fit(data, 3, 16, checkpoint="whole.tipe", **options)
    for step in range(12):
        tipe.set_num_threads(1 + step % 3)
        trainer.fit(data, 3, 16, checkpoint="run.tipe", on_step=lambda _, t=trainer: t.stop(), **options)
        trainer = tipe.Trainer.resume("run.tipe")
        assert trainer.steps == step + 1
    assert Path("run.tipe").read_bytes() == Path("whole.tipe").read_bytes()
    assert weights_of(tipe.load("run.tipe")) == weights_of(whole.model)


def test_epochs_can_be_added():
    whole, first = tipe.Trainer(small_cnn()), tipe.Trainer(small_cnn())
    data = batch(whole.model, 40)
    first.fit(data, 1, 16, checkpoint="run.tipe")
    resumed = tipe.Trainer.resume("run.tipe")
    assert resumed.fit(data, 3) == whole.fit(data, 3, 16)
    assert weights_of(resumed.model) == weights_of(whole.model)
    with pytest.warns(UserWarning, match="3 epochs are finished"):
        resumed.fit(data, 2)


def test_what_cannot_be_resumed_says_why():
    trainer = new_trainer()
    images, labels = batch(trainer.model, 20)
    trainer.fit((images, labels), 1, checkpoint="run.tipe")
    images[7, 0, 3, 3] += 0.01
    with pytest.raises(DataError, match="different training data"):
        tipe.Trainer.resume("run.tipe").fit((images, labels), 2)
    tipe.save(trainer.model, "model.tipe")
    with pytest.raises(FormatError, match="no run to resume"):
        tipe.Trainer.resume("model.tipe")


@pytest.mark.parametrize("name", ["model.tipe", "model.onnx", "model.bin"])
@pytest.mark.parametrize("nameless_files", [True, False])
def test_a_full_disk_leaves_the_old_file_and_no_litter(name, nameless_files, monkeypatch):
    resource = pytest.importorskip("resource", reason="Windows has no limit on a file's size")
    if not nameless_files:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    tipe.save(tipe.zoo.lenet5_classic(), name)
    before, limits = Path(name).read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(FileError, match=f"cannot write {name}"):
            tipe.save(tipe.zoo.lenet5_classic(seed=1), name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir() == [name]
    assert Path(name).read_bytes() == before


def launch(*arguments):
    command = [sys.executable, "-m", "tipe", "train", "--no-plots", "--out", "run", *map(str, arguments)]
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen(command, **streams, text=True)


def wait_for_a_save(process):
    def stamp():
        return os.path.exists("run/last.tipe") and os.stat("run/last.tipe").st_mtime_ns

    before = stamp()
    while stamp() == before:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.002)


def test_a_run_killed_at_random_moments_ends_the_same(cli, request):
    kills, chance = request.config.getoption("--kills"), random.Random(0)
    tipe.save(small_cnn(), "start.tipe")
    settings = ["--model", "start.tipe", "--epochs", 2 + kills // 2, "--rotate", 10, "--batch-size", 37]
    cli("train", "--no-plots", "--out", "whole", *settings)
    for kill in range(kills):
        with launch(
            "--save-every", 0, "--threads", chance.choice([1, 2, 5]), *(["--resume"] if kill else settings)
        ) as run:
            wait_for_a_save(run)
            if not kill:  # the first save comes before any step, and on a busy machine so might every kill
                wait_for_a_save(run)
            time.sleep(chance.uniform(0, 0.1))
            run.kill()
        assert run.returncode == (1 if IS_WINDOWS else -signal.SIGKILL)
    assert tipe.Trainer.resume("run/last.tipe").steps > 0
    cli("train", "--no-plots", "--out", "run", "--resume")
    files = [{file.name: file.read_bytes() for file in Path(folder).iterdir()} for folder in ("run", "whole")]
    assert files[0] == files[1]


@unix_only("one process cannot press Ctrl-C for another; tests/support/test_system.py raises its signal")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_prints_how_to_resume(number, cli):
    with launch("--epochs", 1000) as run:
        wait_for_a_save(run)
        assert "in use by another run" in cli("train", "--out", "run", "--resume", status=1).err
        run.send_signal(number)
        printed = run.stderr.read()
    assert run.returncode == 128 + number
    assert "train --out run --resume" in printed and "Traceback" not in printed
    assert tipe.Trainer.resume("run/last.tipe").steps > 0
