"""Training under mpiexec."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import tipe
from tests.helpers.common import ROOT, assert_close
from tests.helpers.mpi import TRAIN, mpiexec, needs_mpi

PRELUDE = f"""
import os, sys, numpy as np, tipe
sys.path.insert(0, {str(ROOT)!r})
from tests.helpers.common import batch, small_cnn, weights_of
from mpi4py import MPI
rank = MPI.COMM_WORLD.rank
"""


@needs_mpi
def test_ranks_follow_the_single_process():
    """Each epoch ends in a batch of one, so some ranks' shares are empty."""
    script = """
model, steps = small_cnn(norm=False), []
loss = tipe.CrossEntropy(0.1, np.linspace(0.5, 2, 10))
trainer = tipe.Trainer(model, tipe.SGD(0.01, 0.9), loss=loss, augment=tipe.Augment(2), clip_norm=3, distributed=True)
history = trainer.fit(batch(model, 149), 4, 37, validation=batch(model, 2, 1), on_step=steps.append)
losses = [step["loss"] for step in steps] + [history[-1]["val_loss"], trainer.step(*batch(model, 5))]
np.savez(f"{MPI.COMM_WORLD.size}-{rank}", losses=losses, weights=np.frombuffer(weights_of(model), np.float32))
"""
    for size in (1, 2, 3):
        done = mpiexec(size, "-c", PRELUDE + script)
        assert done.stderr.count("epoch 4/4") == 1, done.stderr
        single, results = np.load("1-0.npz"), [np.load(f"{size}-{rank}.npz") for rank in range(size)]
        assert len(single["losses"]) == 22 and np.abs(results[0]["losses"] - single["losses"]).max() < 1e-4
        assert_close(results[0]["weights"], single["weights"], 1e-4)
        assert len({result["weights"].tobytes() for result in results}) == 1


@needs_mpi
def test_ranks_share_batchnorm_statistics_and_cores():
    script = """
model = tipe.Model([tipe.nn.BatchNorm(momentum=1.0), tipe.nn.Dense(2)], (3,))
tipe.Trainer(model, distributed=True).step(*batch(model, 9))
np.savez(str(rank), weights=np.frombuffer(weights_of(model), np.float32), threads=tipe.get_num_threads(),
         error=model.statistics()["bn1.running_mean"] - batch(model, 9)[0].mean(0))
"""
    assert mpiexec(2, "-c", PRELUDE + script).returncode == 0
    first, second = np.load("0.npz"), np.load("1.npz")
    assert np.array_equal(first["weights"], second["weights"]) and np.abs(first["error"]).max() < 1e-6
    assert first["threads"] == max(1, tipe.get_num_threads() // 2)


@needs_mpi
def test_a_rank_that_never_has_a_sample_validates_with_the_latest_weights():
    script = """
import copy
model = small_cnn()
checks = batch(model, 8, 1)
history = tipe.Trainer(model, distributed=True).fit(batch(model, 3), 3, 1, validation=checks)
np.testing.assert_allclose(history[-1]["val_loss"], copy.deepcopy(model).evaluate(checks).loss, 1e-4)
"""
    done = mpiexec(2, "-c", PRELUDE + script)
    assert done.returncode == 0, done.stderr


@needs_mpi
def test_every_rank_gets_the_whole_evaluation():
    script = """
from tipe.training.loop import shared_evaluation
from tipe.training.ranks import ranks_for
model, loss = small_cnn(), tipe.CrossEntropy()
for count in (2, 20):
    data = tipe.data.Dataset(*batch(model, count))
    feed = tipe.tasks.task_of(model.network).feed(model.network, data, loss)
    whole, shared = model.evaluate(data), shared_evaluation(feed, ranks_for(True))
    for name in ("accuracy", "loss", "labels", "predictions", "confidence"):
        np.testing.assert_allclose(getattr(shared, name), getattr(whole, name), 1e-5)
"""
    done = mpiexec(3, "-c", PRELUDE + script)
    assert done.returncode == 0, done.stderr


@needs_mpi
def test_a_run_resumes_under_any_number_of_ranks(cli):
    done = mpiexec(2, *TRAIN, "--distributed", "--epochs", 2, "--json")
    assert done.stderr.count("epoch 2/2") == 1, done.stderr
    result = json.loads(cli("eval", "run/best.tipe", "--data", "mnist-sample", "--json").out)
    assert json.loads(done.stdout)["test_accuracy"] == result["accuracy"] > 0.85
    cli(*TRAIN[2:], "--resume", "--epochs", 3)
    assert json.loads(mpiexec(3, *TRAIN, "--distributed", "--resume", "--epochs", 4, "--json").stdout)["epochs"] == 4


@needs_mpi
@pytest.mark.parametrize(
    ("trouble", "words"), [("1 / 0", "ZeroDivisionError"), ("os.kill(os.getpid(), 9)", "(?i)killed|signal")]
)
def test_trouble_on_one_rank_ends_the_job(trouble, words):
    script = f"""
model = small_cnn()
tipe.Trainer(model, distributed=True).fit(
    batch(model, 64), 1000, checkpoint="run.tipe", on_step=lambda step: rank and step["step"] == 5 and {trouble}
)
"""
    done = mpiexec(2, "-c", PRELUDE + script)
    assert done.returncode and re.search(words, done.stdout + done.stderr)
    assert tipe.Trainer.resume("run.tipe").steps in (4, 5)


@needs_mpi
@pytest.mark.parametrize(
    ("option", "words"),
    [
        (["--lr", 0.1], "their optimizer setting"),
        (["--validation", 0.11], "their data"),
        (["--data", "gone"], "rank 1: gone"),
    ],
)
def test_ranks_that_differ_are_refused(option, words):
    train = [*TRAIN, "--distributed", "--epochs", 1]
    done = mpiexec(1, *train, ":", "-n", 1, sys.executable, *train, *option)
    assert done.returncode and done.stderr.count(words) == 1, done.stderr
    assert not Path("run/last.tipe").exists()


@needs_mpi
def test_a_rank_that_runs_out_of_memory_ends_the_job():
    script = """
from tipe.cli import main
from tipe.training.stepper import Stepper
if rank:
    Stepper.update = lambda *_: np.zeros(2**60, np.uint8)
sys.exit(main(["train", "--distributed", "--no-plots"]))
"""
    done = mpiexec(2, "-c", PRELUDE + script)
    assert done.returncode and "rank 1: Unable to allocate" in done.stderr


@needs_mpi
def test_without_the_flag_nothing_is_written():
    done = mpiexec(2, *TRAIN)
    assert done.returncode and "add --distributed" in done.stderr and not Path("run").exists()


def test_without_mpi4py_the_install_command_is_given(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    assert "pip install mpi4py" in cli("train", "--distributed", status=1).err


@needs_mpi
def test_objectives_follow_the_single_process_and_refuse_a_loss_across_the_batch():
    script = """
import pytest
from tipe import nn
encoder, decoder = tipe.Model([nn.Dense(4), nn.Dropout()], (6,)), tipe.Model([nn.Dense(6)], (4,))
objective = lambda x: {"loss": (decoder(encoder(x) + nn.noise(4)) - x) ** 2, "size": abs(x)}
trainer = tipe.Trainer([encoder, decoder], tipe.SGD(0.1), objective=objective, distributed=True)
data = (np.random.default_rng(0).normal(size=(33, 6)),)
row = trainer.fit(data, 2, 16, validation=data)[-1]
np.save(f"{MPI.COMM_WORLD.size}-{rank}", [*row.values(), *np.frombuffer(weights_of(encoder), np.float32)])
if MPI.COMM_WORLD.size > 1:
    contrast = tipe.Trainer(encoder, objective=lambda x: nn.pairwise(encoder(x), encoder(x)), distributed=True)
    with pytest.raises(tipe.errors.ArgumentError, match="'pairwise1' reads the whole batch"):
        contrast.step(*data)
"""
    for size in (1, 2):
        done = mpiexec(size, "-c", PRELUDE + script)
        assert done.returncode == 0, done.stderr
    assert np.array_equal(np.load("2-0.npy"), np.load("2-1.npy"))
    assert_close(np.load("2-0.npy"), np.load("1-0.npy"), 1e-5)
