"""What a run leaves to read: report.html in a browser, results.json, and the table that compares runs."""

import json
from pathlib import Path

import numpy as np
import pytest

import tipe
from tests.helpers import boxfiles
from tests.helpers.browser import CHROMIUM, chromium
from tests.helpers.common import needs_browsers
from tests.helpers.datafiles import write_backbone, write_colours, write_picture
from tipe.errors import FileError

NAMES = ["<img src=x onerror=alert(1)>", "Platelets & a very long name " * 3 + "猫", "<b>'\""]
QUIET = {"plots": False, "progress": False}


def write_runs():
    write_colours("set", 12, NAMES, noise=40)
    files, random = sorted(map(str, Path("set").glob("*/*"))), np.random.default_rng(0)
    for number in range(8):
        write_picture(f"marked/images/<i>{number}.png", pixels := random.integers(0, 255, (24, 40), np.uint8))
        write_picture(f"marked/masks/<i>{number}.png", np.uint8(pixels > 128))
    yield tipe.train("set", pretrained=write_backbone(), folds=3, out="<u>classes", **QUIET)
    yield tipe.train((files, [NAMES[: 1 + i % 3] for i in range(36)]), model="mlp", epochs=2, **QUIET)
    yield tipe.train((files, random.normal(size=36)), model="mlp", epochs=1, **QUIET)
    yield tipe.train("marked", epochs=1, batch_size=32, **QUIET)
    boxfiles.voc("boxes", [boxfiles.scene(number) for number in range(4)], ["train", "val"] * 2)
    yield tipe.train("boxes", epochs=1, **QUIET)


@pytest.mark.skipif(not CHROMIUM, reason="chromium is not on the PATH")
@needs_browsers
def test_each_tasks_report_opens_offline_light_and_dark_and_on_a_phone():
    with chromium() as browser:
        page, faults = browser.new_context(offline=True).new_page(), []
        page.on("console", faults.append)
        for run in write_runs():
            page.goto(run.report.absolute().as_uri())
            grounds = set()
            for scheme, width in [("light", 1100), ("dark", 320)]:
                page.emulate_media(color_scheme=scheme)
                page.set_viewport_size({"width": width, "height": 568})
                assert page.evaluate("document.documentElement.scrollWidth") <= width
                assert page.locator(".figure").bounding_box()["y"] < 200
                grounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
            assert len(grounds) == 2 and page.locator("b, i, u, script").count() == 0
            assert page.evaluate("document.images.length && [...document.images].every(image => image.naturalWidth)")
            text, (mistake,) = page.inner_text("body"), run.evaluation.mistakes(1)
            assert Path(mistake["file"]).name in text and run.evaluation.summary[0] in text
            assert run.evaluation.task != "classify" or all(name in text for name in NAMES)
    assert faults == []


def test_the_report_of_a_large_set_is_small():
    random = np.random.default_rng(0)
    data = random.integers(0, 255, (100_000, 1, 4, 4), np.uint8), random.integers(0, 250, 100_000)
    run = tipe.train(data, model="mlp", epochs=1, batch_size=1024, group="none", **QUIET)
    assert run.report.stat().st_size + (run.folder / "results.json").stat().st_size < 300_000


def test_results_have_the_settings_reasons_and_runs_are_compared(cli):
    options = ["train", "--data", write_colours("set", 10), "--model", "mlp", "--no-plots", "--json"]
    figures = [json.loads(cli(*options, "--epochs", n, "--out", f"run{n}").out)["test_accuracy"] for n in (1, 3)]
    facts = json.loads(Path("run3/results.json").read_text())
    assert facts["test"]["accuracy"] == figures[1] and "smaller batches" in facts["settings"]["batch_size"]["reason"]
    rows = json.loads(cli("inspect", "run1", "run3", "--json").out)
    assert [(row["value"], row["epochs"]) for row in rows] == list(
        zip(figures, "13", strict=True)
    ) and "lr" not in rows[0]
    assert "run3" in cli("inspect", "run1", "run3").out.splitlines()[2]
    assert "set has no results.json" in cli("inspect", "run1", "set", status=1).err


def test_overwriting_replaces_a_run_and_nothing_else():
    tipe.train(write_colours("set", 10), model="mlp", epochs=1, folds=2, out="run", **QUIET)
    Path("run/mine.txt").write_text("notes")
    with pytest.raises(FileError, match="--overwrite"):
        tipe.train("set", out="run")
    with pytest.raises(FileError, match="nowhere"):
        tipe.train("nowhere", out="run", overwrite=True)
    assert Path("run/best.tipe").exists()
    assert len(tipe.train("set", model="mlp", epochs=2, out="run", overwrite=True, **QUIET).history) == 2
    assert Path("run/mine.txt").exists() and not Path("run/folds.npz").exists()
