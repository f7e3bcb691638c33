"""What a run leaves to read: report.html in a browser, results.json, and the table that compares runs."""

import csv
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import tipe
from tests.helpers import boxfiles
from tests.helpers.browser import CHROMIUM, chromium
from tests.helpers.common import needs_browsers
from tests.helpers.datafiles import write_backbone, write_colours, write_picture
from tipe.cli import build_parser
from tipe.cli.options import settings_in
from tipe.errors import FileError
from tipe.run.comparing import FinishedRun
from tipe.run.config import FIELDS, check_combination
from tipe.run.notes import without_folders
from tipe.run.report.page import classes_section
from tipe.run.resolve import check_suits_task
from tipe.support.system import IS_WINDOWS
from tipe.tasks import TASKS

NAMES = ["<img src=x onerror=alert(1)>", "Platelets & a very long name " * 3 + "猫", "<b>'\""]
QUIET = {"plots": False, "progress": False}


def write_sets():
    """Yield `tipe train`'s options for a small set of each task."""
    write_colours("my set", 12, NAMES, noise=40)
    files = sorted(path.relative_to("my set").as_posix() for path in Path("my set").glob("*/*"))
    random = np.random.default_rng(0)
    yield ["--data", "my set", "--pretrained", write_backbone(), "--folds", 3, "--no-freeze", "--no-flip"]
    for name, headings, cells in [
        ("tags.csv", ["tags"], lambda row: ["; ".join(NAMES[: 1 + row % 3])]),
        ("numbers.csv", ["-x", "a b"], lambda row: random.normal(size=2).tolist()),
    ]:
        with Path("my set", name).open("w", encoding="utf-8", newline="") as table:
            csv.writer(table).writerows([["file", *headings], *([file, *cells(i)] for i, file in enumerate(files))])
    yield ["--data", "my set/tags.csv", "--task", "multilabel", "--model", "mlp", "--epochs", 2, "--betas", "0.8,0.9"]
    yield [
        "--target=-x",
        "--target=a b",
        "--data",
        "my set/numbers.csv",
        "--model",
        "mlp",
        "--epochs",
        1,
        "--image-size",
        "12x8",
        "--optimizer",
        "sgd",
    ]
    for number in range(8):
        write_picture(f"marked/images/<i>{number}.png", pixels := random.integers(0, 255, (24, 40), np.uint8))
        write_picture(f"marked/masks/<i>{number}.png", np.uint8(pixels > 128))
    yield ["--data", "marked", "--epochs", 1, "--batch-size", 32, "--seed", 3]
    boxfiles.voc("boxes", [boxfiles.scene(number) for number in range(4)], ["train", "val"] * 2)
    yield ["--data", "boxes", "--epochs", 1, "--image-size", 64]
    rows = [["image", "nose_x", "nose_y", "<i>tail_x", "<i>tail_y"]]
    for number in range(8):
        write_picture(f"points/{number}.png", random.integers(0, 255, (48, 64), np.uint8))
        rows.append([f"{number}.png", *random.uniform(2, 40, 4)])
    Path("points/labels.csv").write_text("\n".join(",".join(map(str, row)) for row in rows))
    yield ["--data", "points", "--epochs", 1, "--image-size", 64]


def results(run):
    return json.loads(Path(run, "results.json").read_text("utf-8"))


@pytest.mark.skipif(IS_WINDOWS, reason="the command is quoted for Windows' shell, which shlex cannot read")
def test_the_command_in_the_results_gives_the_same_model(cli, monkeypatch):
    tasks = []
    for number, options in enumerate(write_sets()):
        run = Path(f"run{number}").absolute()
        cli("train", *options, "--out", run, "--no-plots")
        facts = results(run)
        tasks.append(facts["task"])
        program, *words = shlex.split(facts["command"])
        with monkeypatch.context() as elsewhere:
            elsewhere.chdir(run)
            cli(*words, "--out", "again", "--no-plots")
        assert program == "tipe" and (run / "again/model.onnx").read_bytes() == (run / "model.onnx").read_bytes()
        assert results(run / "again") == facts
        assert str(Path.cwd()) in facts["command"] and str(Path.cwd()) not in (run / "report.html").read_text("utf-8")

        # Every option in the table of settings can be typed, all together too.
        listed = [word for setting in facts["settings"].values() for word in shlex.split(setting["option"])]
        typed = settings_in(build_parser().parse_args(["train", *listed]), FIELDS)
        check_suits_task(typed, TASKS[facts["task"]], is_probed="pretrained" in typed)
        check_combination(tipe.Recipe(**typed), typed)
        assert typed.keys() == facts["settings"].keys()
        assert not {"erase", "gamma", "momentum" if "sgd" not in options else "betas"} & typed.keys()

        # The predictions that are kept for comparisons give the run's own metric.
        finished = FinishedRun.read(run)
        headline = finished.headline_on(np.load(run / "test_predictions.npz")["keys"])
        assert headline.name == finished.headline.name and headline.value == pytest.approx(finished.headline.value)
    assert tasks == ["classify", "multilabel", "regress", "segment", "detect", "keypoints"]


def test_a_run_that_no_command_repeats_says_so():
    images = np.random.default_rng(0).integers(0, 255, (40, 1, 4, 4), np.uint8)
    run = tipe.train((images, [0, 1] * 20), model="mlp", epochs=1, **QUIET)
    assert results(run.folder)["command"] is None and "No command repeats" in run.report.read_text("utf-8")
    run = tipe.train(write_colours("set", 10), model="mlp", epochs=1, out="run", **QUIET)
    assert "the same model, bit for bit" in run.report.read_text("utf-8")
    tipe.train(out="run", resume=True, epochs=2, **QUIET)
    assert "--epochs 2" in results("run")["command"] and "not the same one" in run.report.read_text("utf-8")


CUT_OFF = """[...document.querySelectorAll("section *")].filter((one) => {
    const edge = one.closest("section").getBoundingClientRect().right;
    return !one.closest(".scrolling") && one.getBoundingClientRect().right > edge;
}).length"""


@pytest.mark.skipif(not CHROMIUM, reason="chromium is not on the PATH")
@needs_browsers
def test_each_tasks_report_opens_offline_light_and_dark_and_on_a_phone(cli):
    for number, options in enumerate(write_sets()):
        cli("train", *options, "--out", f"<u>{number}", "--no-plots")
    images = np.random.default_rng(0).random((20, 1, 8, 8), np.float32)
    restorer = tipe.Model([tipe.nn.Conv2d(1, 3, padding=1)], (1, 8, 8))
    tipe.train((images, images / 2), model=restorer, task="restore", epochs=1, out="<u>restore", **QUIET)
    tipe.train("mnist-sample", model="mlp", epochs=1, out="<u>digits", **QUIET)
    with chromium() as browser:
        page, faults = browser.new_context(offline=True).new_page(), []
        page.on("console", faults.append)
        for run in Path.cwd().glob("<u>*"):
            page.goto((run / "report.html").as_uri())
            grounds = set()
            for scheme, width in [("light", 1100), ("dark", 360)]:
                page.emulate_media(color_scheme=scheme)
                page.set_viewport_size({"width": width, "height": 640})
                assert page.evaluate("document.documentElement.scrollWidth") <= width and not page.evaluate(CUT_OFF)
                for matrix in page.locator(".scrolling").all():
                    overflows = matrix.evaluate("box => box.scrollWidth > box.clientWidth + 1")
                    assert page.locator(".hint").is_visible() == overflows
                grounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
                image = page.locator("img").first
                image.click()
                assert image.bounding_box()["width"] > 0.9 * width
                image.click()
                assert image.bounding_box()["width"] < 0.9 * width
            assert len(grounds) == 2 and page.locator("b, i, u, script").count() == 0
            assert page.evaluate("[...document.images].every(image => image.naturalWidth)")
            text, facts = page.inner_text("body"), results(run)
            mistake = facts["mistakes"][0]
            assert f"{mistake['split']}: {mistake['file'] or 'image'}" in text and facts["test"]["summary"][0] in text
            assert f"kept: epoch {facts['best_epoch']}" in page.locator("svg").first.text_content()
            assert ("Confusion matrix" in text) == (facts["task"] in ("classify", "segment"))
            assert facts["task"] != "segment" or ("truth" in text and "prediction" in text)
            assert facts["task"] != "detect" or ("from a score of" in text and "Mean average precision" in text)
            assert run.name != "<u>0" or all(name in text for name in NAMES)
    assert faults == []


def test_the_report_and_the_console_lead_to_every_mistake_and_to_the_weakest_class(cli):
    printed = cli("train", "--model", "mlp", "--epochs", 1, "--out", "run", "--no-plots").out
    evaluation, facts = tipe.evaluate("run/best.tipe", "mnist-sample"), results("run")
    with Path("run/mistakes.csv").open() as table:
        listed = [int(row["index"]) for row in csv.DictReader(table)]
    assert len(listed) > 48 and sorted(listed) == np.flatnonzero(evaluation.labels != evaluation.predictions).tolist()
    assert facts["confusion"]["counts"] == evaluation.confusion.tolist()
    weakest = np.argmin(evaluation.recall)
    assert re.findall(r"(?m)^(\d) .* weakest$", printed) == [str(weakest)]
    assert re.findall(r"<bdi>(\d)</bdi> <mark>", Path("run/report.html").read_text("utf-8")) == [str(weakest)]


def test_the_report_has_the_consoles_notes_and_unsqueezed_images(cli):
    random = np.random.default_rng(0)
    for number in range(30):
        write_picture(f"set/{number % 2}/{number}.png", random.integers(0, 255, (50, 200, 3), np.uint8))
    Path("set/0/broken.png").write_text("words")
    options = ["--data", Path("set").absolute(), "--model", "mlp", "--epochs", 1, "--image-size", 16]
    printed = cli("train", *options, "--skip-unreadable", "--out", "run", "--no-plots").err
    facts, page = results("run"), Path("run/report.html").read_text("utf-8")
    assert len(facts["notes"]) == printed.count("note: ") and len(facts["warnings"]) == printed.count("warning: ")
    assert "broken.png" in page and "--pretrained fast" in page and str(Path.cwd()) not in page
    assert set(re.findall(r"--aspect:(\d+/\d+)", page)) == {"200/50"}


def test_notes_lose_every_folder_outside_the_data():
    root = Path("my set").absolute()
    notes = [
        f"2 rows of {root / 'a' / 'm.csv'} are left out: /mnt/a client/1.png, C:\\Users\\Jo Doe\\2.png; see a/b.txt",
        f"the size is width / 2 in '{root}'",
    ]
    expected = [
        f"2 rows of {Path('a/m.csv')} are left out: 1.png, 2.png; see a/b.txt",
        "the size is width / 2 in 'my set'",
    ]
    assert list(without_folders(notes, root)) == expected


def test_a_class_that_is_never_predicted_is_the_weakest():
    labels, predictions = np.array([0, 0, 1, 1, 2, 2]), np.array([0, 0, 1, 1, 0, 1])
    result = TASKS["classify"].metrics(4 / 6, 0, tuple("abc"), labels, predictions, np.ones(6))
    assert "<bdi>c</bdi> <mark>" in classes_section(result)


def classifier_result(confidence, is_right):
    labels = np.arange(len(is_right)) % 2
    predictions = np.where(is_right, labels, 1 - labels)
    return TASKS["classify"].metrics(np.mean(is_right), 0, ("a", "b"), labels, predictions, confidence)


def test_poor_calibration_is_warned_of_but_chance_is_not():
    random = np.random.default_rng(0)
    for count in [20] * 50 + [1000]:
        confidence = random.uniform(0.5, 1, count)
        result = classifier_result(confidence, random.random(count) < confidence)
        assert not any("calibration" in note for note in result.notes)
    overconfident = classifier_result(np.full(80, 0.99), np.arange(80) < 56)
    assert any("calibration error is 0.29" in note for note in overconfident.notes)


def test_counting_worse_than_the_baseline_is_warned_of():
    objects = np.tile(np.float32([0, 0, 9, 9, 0, 0]), (4, 1, 1))
    right = np.tile(np.float32([0, 0, 9, 9, 0.9, 0]), (4, 1, 1))
    for boxes, is_worse in [(right, False), (np.concatenate([right, right], axis=1), True)]:
        result = TASKS["detect"].metrics(np.nan, 0, ("cell",), objects, boxes, np.full(4, 0.5))
        assert any("counts worse" in note for note in result.notes) == is_worse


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


def test_runs_with_other_test_images_are_compared_on_those_that_they_share(cli):
    options = {"model": "mlp", "epochs": 1, **QUIET}
    data = write_colours("set", 40, noise=120)
    held_out = tipe.train(data, folds=0, out="held-out", **options).evaluation
    folds = tipe.train(data, folds=2, seed=1, out="folds", **options).evaluation
    printed = cli("inspect", "held-out", "folds", "--json")
    rows = json.loads(printed.out)
    assert "different images" in printed.err and [row["images"] for row in rows] == [len(held_out.files)] * 2
    expected = [held_out.accuracy, folds.score(np.isin(folds.files, held_out.files))]
    assert [row["value"] for row in rows] == pytest.approx(expected) and len(folds.files) > len(held_out.files)

    # The same images under other labels are no common test.
    for old, new in zip(sorted(Path(data).iterdir()), "xyz", strict=False):
        old.rename(old.with_name(new))
    tipe.train(data, folds=2, out="renamed", **options)
    printed = cli("inspect", "folds", "renamed")
    assert "cannot be compared" in printed.err and "%" not in printed.out and "renamed" in printed.out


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
