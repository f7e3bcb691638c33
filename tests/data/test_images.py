"""Folders of pictures, and drawn digits."""

import json
import os
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

import tipe
from tests.helpers.common import unix_only
from tests.helpers.datafiles import put, write_folder, write_picture
from tipe.data import load
from tipe.data.images import preparing as pictures
from tipe.errors import DataError


def test_every_kind_of_picture_gives_the_same_pixels():
    grey = np.kron(np.array([[40, 255], [200, 120]], np.uint8), np.ones((16, 24), np.uint8))
    image, exif = Image.fromarray(grey), Image.Exif()
    exif[0x0112] = 6
    clear = np.dstack([np.where(grey == 255, 0, grey)] * 3 + [np.where(grey == 255, 0, 255).astype(np.uint8)])
    kinds = {
        "grey.PNG": (image, {}),
        "large.JPG": (image.resize((480, 320), Image.Resampling.NEAREST).convert("RGB"), {"quality": 98}),
        "turned.jpeg": (image.rotate(90, expand=True), {"exif": exif, "quality": 98}),
        "cmyk.jpg": (image.convert("CMYK"), {"quality": 98}),
        "palette.png": (image.convert("P"), {}),
        "palette.gif": (Image.fromarray(clear[..., 0]).convert("P"), {"transparency": 0}),
        "clear.png": (clear, {}),
        "deep.png": (grey.astype(np.uint16) * 257, {}),
        "deep.tif": (grey.astype(np.uint16) * 257, {}),
        "plain.bmp": (image.convert("RGB"), {}),
        "été 猫.webp": (clear, {"lossless": True}),
    }
    for name, (pixels, options) in kinds.items():
        write_picture(f"set/{name}.class/{name}", pixels, **options)
    for litter in (".DS_Store", "__MACOSX/a/._x.png", ".ipynb_checkpoints/x.png", "clear.png.class/Thumbs.db"):
        put(f"set/{litter}", b"litter")
    data = load("set", labels="folders", image_size=(32, 48)).unsplit
    assert (data.images.shape, len(data.classes)) == ((len(kinds), 3, 32, 48), len(kinds))
    for name, pixels in zip(data.classes, data.images, strict=True):
        assert np.abs(pixels.astype(int) - grey).mean() < 2, name
    assert load("set", labels="folders").train.shape == (3, 64, 64)


def test_parts_share_their_classes():
    images = np.zeros((6, 1, 5, 5), np.uint8)
    write_folder("set/inner/Train", images, ["10", "9", "é"] * 2)
    write_folder("set/inner/val", images[:2], [unicodedata.normalize("NFD", "é"), "9"])
    assert (load("set").classes, load("set").test.labels.tolist(), load("set").validation) == (
        ("9", "10", "é"),
        [0, 2],
        None,
    )
    write_folder("set/inner/test", images[:1], ["10"])
    assert (len(load("set").validation), load("set").test.labels.tolist()) == (2, [1])
    write_folder("set/inner/test", images[:1], ["stranger"])
    with pytest.raises(DataError, match="stranger"):
        load("set")


def test_a_class_may_be_called_train_and_what_is_left_out_is_said():
    write_folder("set", np.zeros((4, 1, 5, 5), np.uint8), ["bus", "train"] * 2)
    put("set/bus/photo.raw", b"")
    with pytest.warns(UserWarning, match="photo.raw"):
        assert load("set").classes == ("bus", "train")


def test_all_unreadable_pictures_are_named_at_once():
    write_folder("set", np.random.default_rng(0).integers(0, 256, (200, 1, 9, 9), np.uint8), [0, 1] * 100)
    put("set/0/0.png", Path("set/0/0.png").read_bytes()[:70])
    put("set/1/page.jpg", b"<html>Forbidden</html>")
    put("set/1/zero.png", b"")
    with pytest.raises(DataError, match=r"(?s)3 of 202.*0.png.*truncated.*page.jpg.*HTML.*zero.png.*empty"):
        load("set")
    assert os.listdir("cache/folders") == []


def test_the_cache_is_used_until_a_file_changes(monkeypatch):
    write_folder("set", np.zeros((4, 1, 5, 5), np.uint8), [0, 1] * 2)
    load("set")
    with monkeypatch.context() as patch:
        patch.delattr(pictures, "decoded")
        assert not load("set").unsplit.images.flags.writeable
    times = os.stat("set/1/3.png")
    write_picture("set/1/3.png", np.full((5, 5), 9, np.uint8))
    os.utime("set/1/3.png", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert load("set").unsplit.images.max() == 9
    survey, pixels = Path("cache/folders").iterdir()  # those of the older files are gone
    for cache in (survey, pixels):
        os.truncate(cache, 140)
    assert load("set").unsplit.images.max() == 9


@pytest.fixture(scope="module")
def reader(digits):
    model = tipe.zoo.lenet5()
    trainer = tipe.Trainer(model, tipe.AdamW(4e-3), schedule=tipe.Schedule(warmup=0.2), augment=tipe.Augment(1))
    trainer.fit(digits.train, 10, progress=False)
    return model


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_digits_anywhere_on_a_white_page(suffix, reader, digits, cli):
    random = np.random.default_rng(0)
    for number, pixels in enumerate(digits.test.images[:200]):
        page, side = Image.new("L", (400, 300), 255), int(random.integers(60, 250))
        corner = int(random.integers(400 - side)), int(random.integers(300 - side))
        page.paste(Image.fromarray(255 - pixels[0]).resize((side, side)), corner)
        write_picture(f"pages/{number}.{suffix}", page.convert("RGB"))
    tipe.save(reader, "model.onnx")
    results = json.loads(cli("predict", "model.onnx", "pages", "--json", "--save-inputs", "seen").out)
    assert np.mean([int(result["label"]) for result in results] == digits.test.labels[:200]) >= 0.95
    assert np.abs(np.asarray(Image.open("seen/1-0.png"), int) - digits.test.images[0]).mean() < 12


@pytest.mark.parametrize("paper", ["shaded", "black", "clear"])
def test_a_thin_pen_on_any_paper(paper, reader):
    shaded = Image.fromarray(np.tile(np.linspace(130, 230, 800).astype(np.uint8), (600, 1))).convert("RGB")
    page = {"shaded": shaded, "black": Image.new("RGB", (800, 600)), "clear": Image.new("RGBA", (800, 600))}[paper]
    pen, ink = ImageDraw.Draw(page), "navy" if paper == "shaded" else "white"
    pen.line([(450, 100), (650, 100), (530, 400)], ink, 4)
    pen.ellipse((30, 500, 33, 503), ink)
    page.save("seven.png")
    seen = tipe.data.prepare(reader, "seven.png")
    assert tipe.network.layout.are_digits(seen) and seen.mean() > 12
    assert reader.predict(seen).argmax() == 7


def test_a_blank_page_is_named(reader):
    write_picture("blank.png", np.full((50, 50), 255, np.uint8))
    with pytest.raises(DataError, match=r"blank.png.*no digit"):
        tipe.data.prepare(reader, ["blank.png"])


def test_other_models_see_pictures_as_in_training(digits):
    write_folder("set", 255 - digits.train.images[:40], digits.train.labels[:40])
    data, model = load("set"), tipe.zoo.mlp()
    tipe.Trainer(model).fit(data.train)
    assert np.array_equal(tipe.data.prepare(model, ["set/5/0.png"]), 255 - digits.train.images[:1])


def test_parts_as_archives_name_them_and_runs_are_no_class():
    for part in ("seg_train", "seg_test"):
        write_folder(f"set/{part}/{part}", np.zeros((4, 1, 5, 5), np.uint8), ["a", "b"] * 2)
    write_picture("set/seg_train/seg_train/runs/1/curves.png", np.zeros((9, 9), np.uint8))
    put("set/seg_train/seg_train/runs/1/last.tipe", b"")
    with pytest.warns(UserWarning, match="runs holds no images"):
        data = load("set")
    assert (data.classes, len(data.train), len(data.test)) == (("a", "b"), 4, 4)


@unix_only("links need a privilege")
def test_a_broken_link_to_a_class_is_named():
    write_folder("set", np.zeros((4, 1, 5, 5), np.uint8), ["a", "b"] * 2)
    os.symlink("/nowhere/c", "set/c")
    with pytest.raises(DataError, match="set/c is a broken link, to /nowhere/c"):
        load("set")
