"""The page in Chromium, Firefox and WebKit, opened from a file. The camera is a canvas that stands in for one."""

import base64
import csv
import io
import re
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import tipe
from tests.helpers.browser import DRIVERS, firefox_driver
from tests.helpers.common import needs_browsers, needs_wasm
from tests.helpers.datafiles import write_picture
from tests.helpers.detectors import two_maps
from tests.helpers.image_models import model_for, scene
from tipe import nn
from tipe.data.files.predicted import is_prediction
from tipe.tasks import TASKS
from tipe.tasks.drawing import colours

pytestmark = [
    needs_wasm,
    needs_browsers,
]
pytest.importorskip("selenium")

TASK_NAMES = ["classify", "multilabel", "regress", "segment", "detect", "keypoints"]
HELPERS = """
const $ = (id) => document.getElementById(id), given = arguments[0];
const until = async (test) => { while (!test()) await new Promise((go) => setTimeout(go, 5)); };
const settled = () => until(() => $("verdict").getAttribute("aria-busy") === "false");
const texts = (selector) => [...document.querySelectorAll(selector)].map((element) => element.textContent);
function drop(...names) {
  const files = names.map((name) => new File([Uint8Array.from(atob(given[name]), (c) => c.charCodeAt())], name));
  const event = Object.assign(new Event("drop", { bubbles: true, cancelable: true }), { dataTransfer: { files } });
  return !document.body.dispatchEvent(event);
}
const saved = (id) => new Promise((resolve) => {
  const create = URL.createObjectURL, reader = new FileReader();
  HTMLAnchorElement.prototype.click = () => (URL.createObjectURL = create);
  URL.createObjectURL = (blob) => (reader.readAsDataURL(blob), "");
  reader.onload = () => resolve(reader.result.split("base64,")[1]);
  $(id).click();
});
"""


class Page:
    def __init__(self, driver, path, size=None, wait=True):
        """With a `size`, it lies in a frame that is so wide and high, as no window can be."""
        self.driver, path = driver, Path(path).absolute()
        if size:
            (frame := path.with_name(f"frame-{time.time_ns()}.html")).write_text(
                f'<iframe src="{path.name}" width="{size[0]}" height="{size[1]}" style="border:0"></iframe>'
            )
        driver.get((frame if size else path).as_uri())
        if size:
            driver.switch_to.frame(0)
        self.run("await until(() => document.body.dataset.ready)" if wait else "")

    def run(self, code, *files):
        given = {name: base64.b64encode(Path(name).read_bytes()).decode() for name in files}
        ending = ".then(arguments[1], (error) => arguments[1]({ thrown: String(error) }));"
        script = f"{HELPERS} (async () => {{ {code} }})(){ending}"
        result = self.driver.execute_async_script(script, given)
        assert not (isinstance(result, dict) and "thrown" in result), result
        return result

    def answer(self, file):
        return self.run(f"drop({file!r}); await settled(); return texts('#answer, #error').join('')", file)

    def picture(self, code):
        return np.asarray(Image.open(io.BytesIO(base64.b64decode(self.run(f"return {code}")))).convert("RGB"), int)


def lacking(name):
    if missing := [program for program in DRIVERS[name][1] if not shutil.which(program)]:
        pytest.skip(f"{name} needs {' and '.join(missing)}")


@pytest.fixture(scope="module", params=DRIVERS)
def driver(request):
    lacking(request.param)
    with DRIVERS[request.param][0]() as running:
        running.set_script_timeout(20)
        yield running


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    """An untrained model of each task, and its page."""
    models = {task: model_for(tipe.Preparation(3, 24, 32)) for task in ("classify", "multilabel", "regress")}
    models["segment"] = tipe.Model(
        [nn.Normalize(0.5, 0.2), nn.Conv2d(32, 5, padding=2), nn.Conv2d(3, 5, padding=2)], (3, 32, 32)
    )
    models["detect"] = tipe.Model([nn.Normalize(0.5, 0.2), nn.AvgPool2d(4), two_maps], (3, 32, 32))
    backbone = tipe.Model([nn.Conv2d(8, 3, 2, 1), nn.Conv2d(8, 3, 2, 1)], (3, 32, 32))
    models["keypoints"] = tipe.Model.of(TASKS["keypoints"].head.replaced(backbone.network, ("nose", "<b>tail"), 0))
    models["keypoints"].parameters()["neck.head.weight"][0] *= 1000
    models["keypoints"].parameters()["neck.head.bias"][0] = 100
    models["digits"], folder = tipe.zoo.lenet5(), tmp_path_factory.mktemp("pages")
    for name, model in models.items():
        model.task = "classify" if name == "digits" else name
        tipe.save(model, folder / f"{name}.html")
    return {name: (model, folder / f"{name}.html") for name, model in models.items()}


@pytest.mark.parametrize("task", ["classify", "multilabel", "regress", "detect"])
def test_each_task_answers_as_predict_does(task, driver, pages):
    (exif := Image.Exif())[274] = 6
    write_picture("a.png", scene(64, 48), exif=exif)
    (record,), page = pages[task][0].predict_files("a.png"), Page(driver, pages[task][1])
    line, values = page.answer("a.png"), [float(text.rstrip("%")) for text in page.run("return texts('.value')")]
    expected = [100 * one["probability"] for one in record.get("top", ())]
    assert values == pytest.approx(expected or list(record.get("values", record.get("counts")).values()), abs=0.06)
    assert any(values) and record.get("label", "") in line


def test_keypoints_are_listed_and_drawn(driver, pages):
    write_picture("a.png", scene(64, 48))
    (record,), page = pages["keypoints"][0].predict_files("a.png"), Page(driver, pages["keypoints"][1])
    nose = record["points"]["nose"]
    assert page.answer("a.png") == "1 of 2 points visible" and page.run("return texts('.name')") == ["nose", "<b>tail"]
    assert page.run("return texts('.value')") == [f"{nose['x']:.0f} across, {nose['y']:.0f} down", "not visible"]
    read_pixel = f"return [...$('overlay').getContext('2d').getImageData({nose['x']}, {nose['y']}, 1, 1).data]"
    assert tuple(page.run(read_pixel)[:3]) == colours(1)[0]


def test_a_segmenter_has_a_legend_and_saves_its_mask_and_overlay(driver, pages):
    write_picture("a.png", scene(70, 45))
    (record,), page = pages["segment"][0].predict_files("a.png"), Page(driver, pages["segment"][1])
    page.answer("a.png")
    mask = Image.open(record["mask"])
    assert (
        np.mean(np.abs(page.picture("saved('save-overlay')") - np.asarray(Image.open(record["overlay"]))) > 1) < 0.002
    )
    Path("saved.png").write_bytes(base64.b64decode(page.run("return saved('save-mask')")))
    saved = Image.open("saved.png")
    assert saved.mode == mask.mode and saved.getpalette()[:9] == mask.getpalette()[:9] and is_prediction("saved.png")
    assert np.mean(np.asarray(saved) != np.asarray(mask)) < 0.002
    colours = page.run("return [...document.querySelectorAll('.swatch')].map((one) => one.style.backgroundColor)")
    assert colours[1:] == [f"rgb{tuple(mask.getpalette()[3 * c : 3 * c + 3])}" for c in (1, 2)]


@pytest.mark.parametrize(("name", "size"), [("digits", (320, 568)), ("digits", (375, 553)), ("classify", (390, 720))])
def test_the_answer_and_errors_are_on_a_small_screen(name, size, driver, pages):
    page = Page(driver, pages[name][1], size)
    places = "return ['verdict', 'stage'].map((id) => $(id).getBoundingClientRect().bottom)"
    write_picture("a.png", scene(40, 40))
    Path("bad.png").write_bytes(b"")
    before = page.run(places)
    assert page.answer("a.png") and page.run(places) == before
    assert "the file is empty" in page.answer("bad.png") and max(page.run(places)) <= size[1]
    assert page.run("return [innerHeight, document.documentElement.scrollWidth <= innerWidth]") == [size[1], True]


def test_a_second_picture_takes_over_and_a_long_job_can_be_stopped(driver, pages):
    write_picture("large.jpg", scene(2000, 1500))
    write_picture("small.png", scene(33, 21))
    found = Page(driver, pages["segment"][1]).run(
        """const seen = [], isBusy = () => !$("working").hidden;
        new MutationObserver(() => $("overlay").hidden || seen.push($("overlay").width))
          .observe($("overlay"), { attributes: true });
        drop("large.jpg"); await until(isBusy);
        const share = $("progress").value;
        drop("small.png"); await settled();
        drop("large.jpg"); await until(isBusy);
        $("cancel").click();
        const stopped = [$("answer").textContent, isBusy()];
        drop("small.png"); await settled();
        return [share, stopped, [...new Set(seen)]];""",
        "large.jpg",
        "small.png",
    )
    assert 0 < found[0] < 1 and found[1:] == [["Stopped. Give it another image.", False], [33]]


ALL_DONE = "await until(() => $('stop-list').hidden && $('continue-list').hidden);"


def cells_of(table):
    """The page has no folder of masks."""
    rows = csv.reader(table.replace("predicted/=", "'=").replace("predicted/", "").splitlines())
    return [[float(cell) if re.fullmatch(r"-?[\d.]+(e-\d+)?", cell) else cell for cell in row] for row in rows]


@pytest.mark.parametrize("task", TASK_NAMES)
def test_the_saved_table_is_that_of_predict(task, driver, pages, cli):
    names, (model, path) = ["=1+1.png", '猫,"a.png', "bad.png"], pages[task]
    for name, side in zip(names, (30, 50), strict=False):
        write_picture(name, scene(side, 40).rotate(side))
    Path("bad.png").write_text("words")
    listed, remarks, table = Page(driver, path).run(
        f"drop(...Object.keys(given).sort()); {ALL_DONE}"
        "return [texts('#files button'), texts('.said'), await saved('save-list')]",
        *names,
    )
    assert listed == sorted(names) and "not an image" in remarks[1]
    tipe.save(model, "model.tipe")
    expected = cells_of(cli("predict", "model.tipe", *names[:2], "--csv").out)
    found = cells_of(base64.b64decode(table).decode())
    assert len(found) >= 3 and found == [pytest.approx(row, abs=0.1) for row in expected]


def test_files_join_a_batch_and_nothing_but_stop_ends_it(driver, pages):
    names = [f"{number}.png" for number in range(8)]
    for number, name in enumerate(names):
        write_picture(name, scene(200 + number, 150))
    found = Page(driver, pages["segment"][1]).run(
        """const waiting = () => texts(".said").filter((text) => text === "Waiting…").length, counts = [];
        drop("0.png", "1.png", "2.png", "3.png", "4.png", "5.png");
        await until(() => waiting() < 5);
        drop("6.png", "7.png");
        counts.push(waiting());
        document.querySelectorAll("#files button")[4].click();
        counts.push(waiting());
        document.dispatchEvent(Object.assign(new Event("paste"), { clipboardData: { files: [] } }));
        const message = $("error").textContent;
        $("stop-list").click();
        await settled();
        counts.push(texts(".said").filter((text) => text === "Stopped").length);
        $("continue-list").click();"""
        f"{ALL_DONE} return [counts, message, texts('#files button'), texts('.said'), $('overlay').width]",
        *names,
    )
    counts, message, listed, answers, shown_width = found
    assert min(counts) > 0 and "not an image" in message and listed == names
    assert all("%" in answer for answer in answers) and shown_width == 204


@pytest.mark.parametrize("size", [(360, 640), (1100, 700)])
@pytest.mark.parametrize("task", TASK_NAMES)
def test_a_pressed_row_brings_its_image_and_overlay_into_view(task, size, driver, pages):
    names = [f"{number}.png" for number in range(12)]
    for name in names:
        write_picture(name, scene(40, 60))
    shown = "overlay" if task in ("segment", "detect", "keypoints") else "preview"
    before, after, is_covered, width = Page(driver, pages[task][1], size).run(
        f"""drop(...Object.keys(given)); {ALL_DONE}
        const edges = () => ["answer", "{shown}"].flatMap((id) => {{
          const {{ top, bottom }} = $(id).getBoundingClientRect();
          return [top, bottom];
        }});
        const before = edges(), row = document.querySelectorAll("#files button")[1];
        row.scrollIntoView();
        const {{ x, y }} = row.getBoundingClientRect(), isCovered = document.elementFromPoint(x + 20, y + 20) !== row;
        row.click(); await settled();
        return [before, edges(), isCovered, document.documentElement.scrollWidth];""",
        *names,
    )
    for edges in (before, after):
        assert edges == sorted(edges) and edges[0] >= -1 and edges[3] <= size[1] and edges[3] - edges[2] > 200
    assert not is_covered and width <= size[0]


def test_a_detectors_saved_image_has_its_labels(driver, pages):
    write_picture("a.png", scene(96, 96))
    page = Page(driver, pages["detect"][1])
    written = page.run(
        """const written = [], fillText = CanvasRenderingContext2D.prototype.fillText;
        CanvasRenderingContext2D.prototype.fillText = function (...given) {
          written.push(given[0].trim());
          fillText.apply(this, given);
        };
        drop("a.png"); await settled(); return written;""",
        "a.png",
    )
    (record,) = pages["detect"][0].predict_files("a.png")
    assert sorted(text.split()[0] for text in written) == sorted(box["label"] for box in record["boxes"]) != []
    assert (page.picture("saved('save-overlay')") == page.picture("$('overlay').toDataURL().split(',')[1]")).all()


@pytest.mark.parametrize("task", ["detect", "keypoints"])
def test_the_camera_fails_starts_and_stops(task, driver, pages):
    Path("camera.html").write_text(
        pages[task][1].read_text("utf-8").replace("<body>", "<body><script>navigator.mediaDevices ??= {}</script>"),
        "utf-8",
    )
    found = Page(driver, "camera.html").run(
        """const found = [], canvas = document.createElement("canvas"), pen = canvas.getContext("2d");
        for (const name of ["NotAllowedError", "NotFoundError", "AbortError"]) {
          navigator.mediaDevices.getUserMedia = () => Promise.reject(new DOMException("its own words", name));
          $("camera").focus(); $("camera").click();
          await until(() => $("error").textContent);
          found.push($("error").textContent, document.activeElement.id);
        }
        setInterval(() => { pen.fillStyle = "orange"; pen.fillRect(0, 0, 300, 150); }, 20);
        const stream = canvas.captureStream();
        navigator.mediaDevices.getUserMedia = async () => stream;
        $("camera").click();
        await until(() => !$("overlay").hidden || $("error").textContent);
        found.push($("error").textContent, $("overlay").width, $("camera").textContent);
        $("camera").click();
        await until(() => !$("preview").hidden); await settled();
        return [...found, stream.getTracks()[0].readyState, $("overlay").hidden];"""
    )
    assert all(words in text for words, text in zip(["Allow it", "no camera", "not work"], found[:6:2], strict=True))
    assert found[1:6:2] == ["camera"] * 3 and found[6:] == ["", 300, "Stop the camera", "ended", False]


def test_a_drop_during_loading_waits_and_a_page_that_was_cut_short_says_so(driver, pages):
    write_picture("a.png", scene(28, 28))
    text, given = pages["digits"][1].read_text("utf-8"), base64.b64encode(Path("a.png").read_bytes()).decode()
    early = f"""<script>(function () {{ {HELPERS}
        const post = Worker.prototype.postMessage;
        Worker.prototype.postMessage = function (text) {{
          Worker.prototype.postMessage = post; post.call(this, text);
          queueMicrotask(() => setTimeout(() => (window.wasTaken = drop("a.png") && !document.body.dataset.ready)));
        }} }})({{ "a.png": "{given}" }})</script>"""
    Path("early.html").write_text(text.replace("<body>", f"<body>{early}"), "utf-8")
    found = Page(driver, "early.html").run(
        "await settled(); return [wasTaken, $('answer').textContent, $('keys').hidden]"
    )
    assert found == [True, pages["digits"][0].predict_files("a.png")[0]["label"], True]
    Path("cut.html").write_text(text[: len(text) // 2], "utf-8")
    assert "cut short" in Page(driver, "cut.html", wait=False).run(
        "await settled(); drop('a.png'); return $('error').textContent", "a.png"
    )


def test_firefox_hiding_its_pixels_is_noticed(pages):
    lacking("firefox")
    write_picture("a.png", scene(40, 40))
    with firefox_driver(**{"privacy.resistFingerprinting": True}) as driver:
        shutil.copy(pages["classify"][1], "m.html")
        assert "against fingerprinting" in Page(driver, "m.html").answer("a.png")
