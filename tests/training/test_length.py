"""An adaptive schedule, and what a run says about its length."""

from pathlib import Path

import numpy as np
import pytest

import tipe
from tests.helpers.datafiles import write_backbone, write_colours
from tipe import nn
from tipe.errors import ArgumentError
from tipe.training.length import ended_too_soon, fall_of, fewest_epochs, is_improving
from tipe.training.state import Progress


def progress_of(scores, losses=None, epochs=30):
    losses = losses or [1.0] * len(scores)
    history = tuple({"epoch": 0, "loss": 1.0, "lr": 0.1, "val_loss": loss} for loss in losses)
    return Progress(
        step=50 * len(scores), epochs=epochs, history=history, merits=tuple((score, 0, 0) for score in [0, *scores])
    )


def test_a_run_improves_while_its_score_or_its_loss_does():
    assert is_improving(progress_of([0.1, 0.3, 0.5, 0.5, 0.4, 0.5]))
    assert is_improving(progress_of([0.0] * 6, [6, 5, 4, 3, 2, 1]))
    assert not is_improving(progress_of([0.5, 0.9, 0.9, 0.9, 0.8, 0.903]))
    assert is_improving(progress_of([-9, -5, -4, -4, -4, -3]))  # an error, negated
    assert not is_improving(progress_of([-9, -3, -4, -4, -4, -3]))


def test_the_rate_falls_once_the_run_stalls_or_its_most_is_near():
    flat = [0.9] * 8
    assert fall_of(progress_of(flat), warmup=0.1) == (8, 12)
    assert fall_of(progress_of(flat[:5]), warmup=0.2) is None
    assert fall_of(progress_of(flat[:5]), warmup=0.1)[1] == fewest_epochs(30, steps_an_epoch=50)
    rising = np.linspace(0.1, 0.9, 20).tolist()
    assert fall_of(progress_of(rising[:19]), warmup=0.1) is None
    assert fall_of(progress_of(rising), warmup=0.1) == (20, 30)


def easy_job():
    labels = np.arange(64) % 2
    images = np.float32(labels[:, None] + np.random.default_rng(0).normal(0, 0.1, (64, 4)))
    model = tipe.Model([nn.Dense(2)], (4,))
    loss = tipe.CrossEntropy(label_smoothing=0.1)
    trainer = tipe.Trainer(model, tipe.Adam(0.1), loss=loss, schedule=tipe.Schedule("adaptive", warmup=0.02))
    return trainer, (images, labels)


@pytest.mark.parametrize("has_validation", [True, False])
def test_an_easy_job_ends_early_and_resumes_exactly_from_within_its_fall(has_validation):
    trainer, data = easy_job()
    options = {"validation": data if has_validation else None, "progress": False}
    rates = []
    history = trainer.fit(data, 100, 8, checkpoint="whole.tipe", on_step=lambda row: rates.append(row["lr"]), **options)
    held = rates.count(0.1)
    assert len(history) < 40 and held > 8 and 0 < rates[-1] < 0.01
    assert rates[16:] == sorted(rates[16:], reverse=True) and not ended_too_soon(trainer.session.progress)

    cut, _ = easy_job()
    cut.fit(
        data,
        100,
        8,
        checkpoint="cut.tipe",
        on_step=lambda row: row["lr"] < 0.05 < row["step"] - 16 and cut.stop(),
        **options,
    )
    assert cut.steps < trainer.steps
    tipe.Trainer.resume("cut.tipe").fit(data, 100, checkpoint="cut.tipe", **options)
    assert Path("cut.tipe").read_bytes() == Path("whole.tipe").read_bytes()
    assert len(trainer.fit(data, 50, **options)) == 50


def test_an_adaptive_schedule_has_no_total_steps():
    with pytest.raises(ArgumentError, match="decides the length"):
        tipe.Trainer(tipe.Model([nn.Dense(2)], (4,)), schedule=tipe.Schedule("adaptive"), total_steps=10)


def test_a_run_says_how_long_it_takes_and_whether_it_was_still_improving(cli):
    short = cli("train", "--data", "mnist-sample", "--model", "mlp", "--epochs", 3, "--no-plots").err
    assert (
        short.count("This will take about") == 1
        and "still improving when it ended. To train longer, add --resume --epochs 6" in short
    )
    options = ["--data", write_colours("set", 60, noise=5), "--pretrained", write_backbone(), "--out", "run"]
    adaptive = cli("train", *options, "--no-plots").err
    assert adaptive.count("This will take") == 1 and "had stopped improving" in adaptive
    finished = len(tipe.Trainer.resume("run/last.tipe").history)
    assert f"{finished} of {finished} epochs finished" in cli("inspect", "run/last.tipe").out
    assert f"has finished its {finished} epochs" in cli("train", "--out", "run", "--resume", "--no-plots").err
