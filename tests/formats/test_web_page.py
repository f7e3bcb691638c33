"""The page in Chromium, opened from a file. TIPE_PHOTOS names real photos, in a folder for each class under train/."""

import base64
import io
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from matplotlib.cbook import get_sample_data
from PIL import Image, ImageDraw, ImageOps

import tipe
from tests.helpers.browser import CHROMIUM, chromium
from tests.helpers.common import ROOT, needs_browsers, needs_wasm
from tests.helpers.datafiles import write_picture
from tests.helpers.image_models import model_for, scene
from tipe import nn

pytestmark = [needs_browsers, needs_wasm, pytest.mark.skipif(not CHROMIUM, reason="chromium is not on the PATH")]
expect = pytest.importorskip("playwright.sync_api").expect

PHOTOS = Path(os.environ.get("TIPE_PHOTOS", ROOT.parent / "shared/photos"))
# The corners of each digit, on a grid of 10 by 10.
STROKES = ["41 23 27 49 67 63 41", "51 59", "22 41 62 64 29 79", "21 62 45 67 49 28", "31 16 76 66 62 69"]
STROKES += ["61 31 24 55 67 49 28", "51 25 28 49 67 55 27", "21 71 49", "61 31 23 67 59 39 27 61", "63 41 23 45 63 59"]


def corners(digit):
    return np.array([list(map(int, pair)) for pair in STROKES[digit].split()]) / 10


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def visit(browser):
    """Opens a file offline. Afterwards there must have been no error and no request."""
    context, faults = browser.new_context(offline=True), []

    def opened(path):
        page, address = context.new_page(), Path(path).absolute().as_uri()
        page.on("pageerror", faults.append)
        page.on("console", faults.append)
        page.on("request", lambda ask: ask.url == address or ask.url.startswith("blob:") or faults.append(ask.url))
        page.goto(address)
        page.wait_for_selector("body[data-ready]")
        return page

    yield opened
    context.close()
    assert faults == []


@pytest.fixture(scope="module")
def reader(digits, tmp_path_factory):
    """A digit model, and its page."""
    model, path = tipe.zoo.lenet5(), tmp_path_factory.mktemp("web") / "digits.html"
    tipe.Trainer(model, tipe.Adam(3e-3), augment=tipe.Augment(shift=2)).fit(digits.train, 8, progress=False)
    tipe.save(model, path)
    return model, path


@pytest.fixture(scope="module")
def sorter(tmp_path_factory):
    """An untrained model of small pictures with awkward names, and its page."""
    model = model_for(tipe.Preparation(3, 24, 32))
    model.classes = ["</script><script>throw 1</script>", "<!-- <b>{{title}}", '猫 & "\u2028\\']
    tipe.save(model, path := tmp_path_factory.mktemp("web") / "<i>{{title}} &amp; 'x'.html")
    return model, path


def answer(page):
    return page.wait_for_selector("#verdict[aria-busy=false] #answer", state="attached").text_content()


def choose(page, file):
    page.set_input_files("#file", file)
    return answer(page)


def picture_of(page, canvas):
    address = page.evaluate("id => document.getElementById(id).toDataURL()", canvas)
    return Image.open(io.BytesIO(base64.b64decode(address.partition(",")[2])))


def difference(page, model, source):
    """Between what the page and `predict` show the model, in levels."""
    (expected,) = tipe.data.prepare(model, source)
    return np.abs(np.asarray(picture_of(page, "seen"), int).transpose(2, 0, 1)[: len(expected)] - expected)


def test_digits_drawn_with_the_mouse_and_the_keyboard(visit, reader):
    model, page = reader[0], visit(reader[1])
    box = page.get_by_label("Drawing pad").bounding_box()
    for digit in (7, 3, 0):
        page.get_by_role("button", name="Clear").click()
        assert "Draw a digit" in answer(page)
        for step, (x, y) in enumerate(corners(digit)):
            page.mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"])
            page.mouse.down() if not step else None
        expect(page.locator("#answer")).to_have_text(str(digit))  # before the button is released
        page.mouse.up()
        assert answer(page) == model.predict_files(picture_of(page, "canvas"))[0]["label"]
        assert difference(page, model, picture_of(page, "canvas")).max() <= 2
    for key in ["Delete", "Space", *["ArrowDown"] * 9, "Space"]:  # from where the mouse left the pen
        page.keyboard.press(key)
    assert answer(page) == model.predict_files(drawn := picture_of(page, "canvas"))[0]["label"]
    assert ImageOps.invert(drawn.convert("L")).getbbox()[1::2] == pytest.approx((19, 163), abs=1)
    assert reader[1].stat().st_size < 400_000


def test_a_finger_draws_on_a_phone(browser, reader):
    with browser.new_context(viewport={"width": 320, "height": 640}, has_touch=True, is_mobile=True) as context:
        page = context.new_page()
        page.goto(reader[1].as_uri())
        box, touch = page.wait_for_selector("#canvas").bounding_box(), context.new_cdp_session(page)
        points = [{"x": box["x"] + x * box["width"], "y": box["y"] + y * box["height"]} for x, y in corners(7)]
        for kind, touching in [("Start", points[:1]), ("Move", points[1:2]), ("Move", points[2:]), ("End", [])]:
            touch.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": touching})
        expect(page.locator("#answer")).to_have_text("7")
        assert page.evaluate("document.documentElement.scrollWidth") == 320


@pytest.mark.parametrize("size", [(360, 640), (1100, 700)])
def test_nothing_moves_under_the_pen(size, visit):
    run = tipe.train("mnist-sample", epochs=1, plots=False, progress=False)
    graph = run.model.network.graph
    graph.card = replace(
        graph.card, familiarity=replace(graph.card.familiarity, limit=1e-9)
    )  # so that all is unfamiliar
    tipe.save(run.model, "digits.html")
    page = visit("digits.html")
    page.set_viewport_size({"width": size[0], "height": size[1]})
    box = page.locator("#canvas").bounding_box()
    for stroke in (corners(7), corners(1)):
        for step, (x, y) in enumerate(stroke):
            page.mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"], steps=3)
            page.mouse.down() if not step else None
            page.wait_for_selector("#unfamiliar", state="hidden")
            assert page.locator("#canvas").bounding_box() == box
        page.mouse.up()
        page.wait_for_selector("#unfamiliar")
        assert page.locator("#canvas").bounding_box() == box


def drawing(number):
    """In pens of several widths, on white, dark, uneven and transparent paper."""
    random = np.random.default_rng(number)
    size, kind = random.integers(100, 500, 2), number // 10 % 5
    paper, ink = [("white", "navy"), ("black", "white"), ("wheat", "black"), (0, "black"), (0, "white")][kind]
    page = Image.new("RGBA", tuple(size), paper)
    line = (corners(number % 10) + random.normal(0, 0.02, (1, 2))) * size.min() * random.uniform(0.5, 0.9)
    ImageDraw.Draw(page).line(line.ravel().tolist(), ink, int(random.integers(2, size.min() // 14)), "curve")
    if kind == 2:
        page = Image.fromarray(np.uint8(np.asarray(page)[..., :3] * np.linspace(0.7, 1, size[0])[:, None]))
    write_picture(name := f"{number}.{'jpg' if kind == 2 else 'png'}", page)
    return name


def agreement(page, model, files):
    expected = [record["label"] for record in model.predict_files(files)]
    assert len(files) == 100 and len(set(expected)) >= 4
    return sum(choose(page, file) == label for file, label in zip(files, expected, strict=True))


def test_100_drawings_get_the_labels_of_predict(visit, reader):
    assert agreement(visit(reader[1]), reader[0], list(map(drawing, range(100)))) >= 98


def cuttings():
    """Without a set of photos, the classes are six places in Matplotlib's sample photo."""
    random, photo = np.random.default_rng(0), Image.open(get_sample_data("grace_hopper.jpg"))
    for number in range(300):
        place = number % 6
        left, top = np.array([place % 2 * 200, place // 2 * 150]) + random.integers(0, 100, 2)
        cut = photo.resize(tuple(random.integers(100, 700, 2)), box=(left, top, left + 200, top + 200))
        write_picture(f"cuttings/{'test' if number < 102 else 'train'}/{place}/{number}.jpg", cut)
    return Path("cuttings")


def test_100_photos_get_the_labels_of_predict(visit):
    data = tipe.data.load(PHOTOS if PHOTOS.is_dir() else cuttings(), image_size=48, resize="crop")
    model = tipe.zoo.lenet5((3, 48, 48), 6)
    tipe.Trainer(model).fit(data.train, 10, batch_size=16, progress=False)
    tipe.save(model, "photos.html")
    files = data.test.files[:: len(data.test) // 100][:100]
    assert agreement(visit("photos.html"), model, list(files)) >= 98


def test_every_kind_of_picture_is_seen_as_predict_sees_it(visit, sorter):
    model, page, picture = sorter[0], visit(sorter[1]), scene(90, 60)
    clear = picture.copy()
    clear.putalpha(picture.getchannel(0))
    kinds = {"clear.png": clear, "deep.png": np.asarray(picture.convert("L"), np.uint16) * 257, "a.gif": picture}
    for name, pixels in {**kinds, "a.bmp": picture, "large.jpg": scene(2600, 1900)}.items():
        write_picture(name, pixels)
        choose(page, name)
        assert difference(page, model, name).max() <= 3, name
    for orientation, name in [*((turn, "turned.webp") for turn in range(2, 9)), (6, "turned.png"), (8, "turned.jpg")]:
        exif = Image.Exif()
        exif[0x0112] = orientation
        write_picture(name, picture, exif=exif)
        choose(page, name)
        assert difference(page, model, name).max() <= 3, (name, orientation)


def test_a_broken_file_gets_a_message_and_names_stay_text(visit, sorter):
    model, page = sorter[0], visit(sorter[1])
    assert page.title() == page.inner_text("h1") == sorter[1].stem
    write_picture("good.jpg", scene(400, 300))
    for name, content, why in [
        ("<b>notes.png", b"words", "it is not an image"),
        ("empty.jpg", b"", "the file is empty"),
        ("cut.jpg", Path("good.jpg").read_bytes()[:3000], "it is damaged"),
        ("scan.tif", b"II*\0 and so on", "this browser cannot open TIFF; save it as JPEG"),
        ("phone.jpg", b"\0\0\0\x18ftypheic and so on", "this browser cannot open HEIC; save it as JPEG"),
    ]:
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Choose images").press("Enter")
        chooser.value.set_files("good.jpg")
        expect(page.locator(".name")).to_have_count(3)
        assert answer(page) == model.predict_files("good.jpg")[0]["label"] and not page.text_content("#error")
        assert set(page.locator(".name").all_text_contents()) == set(model.classes)
        Path(name).write_bytes(content)
        assert choose(page, name) == "" and f"{name}: {why}" in page.get_by_role("alert").text_content()


def test_a_drop_a_paste_and_the_camera(visit, sorter):
    model, page = sorter[0], visit(sorter[1])
    for kind, field, size in [("drop", "dataTransfer", (50, 40)), ("paste", "clipboardData", (9, 70))]:
        write_picture("a.png", scene(*size).rotate(size[0]))
        page.evaluate(
            """([kind, field, bytes]) => {
                const transfer = new DataTransfer(), Event = kind === "drop" ? DragEvent : ClipboardEvent;
                transfer.items.add(new File([Uint8Array.from(bytes)], "a.png"));
                document.body.dispatchEvent(new Event(kind, { [field]: transfer, bubbles: true }));
            }""",
            [kind, field, list(Path("a.png").read_bytes())],
        )
        assert answer(page) in model.classes and difference(page, model, "a.png").max() <= 1
    page.get_by_role("button", name="Use the camera").click()
    expect(page.get_by_role("alert")).to_contain_text("may not use the camera")
    page.context.grant_permissions(["camera"])
    page.get_by_role("button", name="Use the camera").click()
    expect(page.locator(".name")).to_have_count(3)
    page.get_by_role("button", name="Stop the camera").click()
    expect(page.get_by_alt_text("the camera's image")).to_be_visible()
    assert answer(page) in model.classes and page.evaluate("document.getElementById('video').srcObject") is None


@pytest.mark.parametrize("task", ["multilabel", "regress"])
def test_labels_and_values(task, visit):
    model = model_for(tipe.Preparation(1, 8, 8))
    model.task = task
    model.parameters()["dense1.weight"][...], model.parameters()["dense1.bias"][...] = 0, [2, -0.51234, 12345]
    tipe.save(model, "m.html", precision="fp16")
    write_picture("a.png", scene(20, 20))
    page = visit("m.html")
    shown = choose(page, "a.png"), page.locator(".value").all_text_contents()
    assert shown == (
        ("a, c", ["100.0%", "88.1%", "37.5%"]) if task == "multilabel" else ("a: 2", ["2", "-0.5123", "12,345"])
    )


def test_a_deep_picture_is_not_misread(visit):
    with pytest.warns(UserWarning, match="8-bit copies"):
        tipe.save(model_for(tipe.Preparation(1, 8, 8, scale=(0, 4095))), "m.html")
    write_picture("deep.png", np.full((8, 8), 4000, np.uint16))
    assert choose(page := visit("m.html"), "deep.png") == "" and "16 bits" in page.text_content("#error")


@pytest.mark.parametrize("channels", [3, 1])
def test_an_overlay_is_that_of_predict(channels, visit):
    model = tipe.Model([nn.Normalize(0.5, 0.2), nn.Conv2d(channels, 5, padding=2)], (3, 16, 24))
    model.task = "segment"
    tipe.save(model, "m.html")
    page = visit("m.html")
    for size in [(70, 45), (9, 30)]:
        write_picture("a.png", scene(*size))
        (record,) = model.predict_files("a.png")
        assert choose(page, "a.png") == "Shares of the image" and 0.1 < max(record["shares"].values()) < 1
        shown = np.asarray(picture_of(page, "overlay").convert("RGB"), int)
        assert np.mean(np.abs(shown - np.asarray(Image.open(record["overlay"]))) > 1) < 0.001
