"""The record of how a picture becomes the input, and the splits of people's own data."""

import dataclasses
import json
import re

import numpy as np
import onnx
import pytest
from PIL import Image, ImageOps

import tipe
from tests.helpers.common import ROOT, assert_close
from tests.helpers.datafiles import write_folder, write_picture
from tests.helpers.image_models import model_for, scene
from tipe import nn
from tipe.errors import ShapeError


def test_a_picture_is_stretched_cropped_or_padded():
    picture = scene(90, 60)
    grey = Image.new("RGB", (30, 30), (128,) * 3)
    grey.paste(picture.resize((30, 20), Image.BILINEAR), (0, 5))
    for settings, expected in [
        (["stretch"], picture.resize((30, 30), Image.BILINEAR)),
        (["crop", 0.75, "bicubic"], picture.resize((60, 40), Image.BICUBIC).crop((15, 5, 45, 35))),
        (["pad"], grey),
    ]:
        (found,) = tipe.data.prepare(model_for(tipe.Preparation(3, 30, 30, *settings)), picture)
        assert np.abs(found.transpose(1, 2, 0) - np.asarray(expected, int)).max() <= 1


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_large_jpeg_is_not_shifted_by_being_decoded_small(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    scene(401, 273).save("large.jpg", exif=exif, quality=98, subsampling=0)
    expected = ImageOps.exif_transpose(Image.open("large.jpg")).resize((16, 16), Image.BILINEAR)
    (found,) = tipe.data.prepare(model_for(tipe.Preparation(3, 16, 16)), "large.jpg")
    assert np.abs(found.transpose(1, 2, 0) - np.asarray(expected, int)).max() <= 3


@pytest.mark.parametrize("resize", ["crop", "pad"])
def test_training_eval_predict_and_exports_read_one_record(resize, cli):
    for number in range(30):
        write_picture(f"set/{number % 2}/{number}.png", scene(40 + number, 20))
    options = ["--model", "mlp", "--image-size", 12, "--resize", resize, "--epochs", 1, "--no-plots"]
    cli("train", "--data", "set", *options)
    trained = tipe.data.load("set", image_size=12, resize=resize).unsplit
    for name in ("best.tipe", "last.tipe", "model.onnx"):
        model = tipe.load(f"runs/1/{name}")
        assert model.preparation == tipe.Preparation(3, 12, 12, resize)
        assert np.array_equal(tipe.data.prepare(model, trained.files), trained.images)
        assert np.array_equal(tipe.data.load("set", model=model).unsplit.images, trained.images)
    metadata = tipe.inspect("runs/1/model.onnx").metadata
    assert json.loads(metadata["input"]) == dataclasses.asdict(model.preparation)
    assert all(words in metadata["input_convention"] for words in ("EXIF", "257", "white", "RGB", "12 wide", "NCHW"))


@pytest.mark.parametrize(
    "record",
    [
        tipe.Preparation(3, 20, 24),
        tipe.Preparation(1, 20, 24, "pad", layout="NHWC"),
        tipe.Preparation(3, 20, 20, "crop", 0.875, "bicubic", layout="NHWC"),
        tipe.Preparation(4, 24, 20, "pad"),
    ],
    ids=lambda record: f"{record.channels}-{record.resize}",
)
def test_the_deployment_snippet_agrees_with_predict(record):
    tipe.save(model := model_for(record), "model.onnx")
    proto = onnx.load("model.onnx")
    proto.graph.input[0].name = proto.graph.node[0].input[0] = "pixels:0"  # as an imported model's may be
    onnx.save(proto, "model.onnx")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/deploy.md").read_text(), re.DOTALL)
    exec(next(block for block in blocks if "def prepare" in block), snippet := {})

    picture, exif = scene(70, 45), Image.Exif()
    exif[0x0112] = 6
    clear = picture.copy()
    clear.putalpha(picture.getchannel(0))
    kinds = {"a.png": picture, "clear.png": clear, "deep.png": np.asarray(picture.convert("L"), np.uint16) * 257}
    for name, pixels in {**kinds, "turned.jpg": picture, "palette.gif": picture}.items():
        write_picture(name, pixels, **({"exif": exif} if name == "turned.jpg" else {}))
        (expected,) = tipe.data.prepare(model, name) / 255
        expected = expected.transpose(1, 2, 0) if record.layout == "NHWC" else expected
        assert np.abs(snippet["prepare"](name)[0] - expected).max() < 1.5 / 255, name
        assert snippet["classes"][snippet["run"](name).argmax()] == model.predict_files(name)[0]["label"]


@pytest.mark.parametrize("shape", [(2, 8, 4), (6, 8, 4), (8, 8, 3)])
def test_the_layout_is_read_from_the_layers_and_not_from_the_sizes(shape):
    model = tipe.Model([nn.Conv2d(2, 1), nn.Flatten(), nn.Dense(2)], shape)
    x = np.random.default_rng(0).random((9, *shape))
    assert (model.preparation.shape, model.preparation.layout) == (shape, "NCHW")
    mean = (model.predict(x) + model.predict(x[..., ::-1])) / 2
    assert_close(model.with_flip_averaging().predict(x), mean, 1e-6)
    offsets = np.arange(shape[0])
    assert_close(model.with_normalization(offsets, 1).predict(x), model.predict(x - offsets[:, None, None]), 1e-5)
    losses = [tipe.Trainer(model, tipe.SGD(0)).step(image[None], [0]) for image in (x[0], x[0, ..., ::-1])]
    trainer = tipe.Trainer(model, tipe.SGD(0), augment=tipe.Augment(flip=True))
    assert {trainer.step(x[:1], [0]) for _ in range(12)} == set(losses)
    assert tipe.data.load((x, np.arange(9) % 2), model=model).train.shape == shape
    assert tipe.data.load((x, np.arange(9) % 2), layout="NCHW").train.shape == shape


def test_sizes_alone_are_trusted_only_where_they_leave_no_doubt():
    x, labels = np.random.default_rng(0).random((9, 2, 8, 4)), np.arange(9) % 2
    flipped = tipe.Augment(flip=True)(x)
    assert all(np.allclose(a, b) or np.allclose(a, b[..., ::-1]) for a, b in zip(flipped, x, strict=True))
    assert tipe.data.load((x, labels)).train.shape == (2, 8, 4)
    with pytest.warns(UserWarning, match="--layout NCHW"):
        tipe.data.load((np.zeros((9, 6, 8, 4)), labels))
    with pytest.raises(ShapeError, match="do not make an input"):
        tipe.zoo.mlp((3, 8, 8)).preparation = tipe.Preparation(3, 8, 8, layout="NHWC")


def test_a_pictures_part_does_not_depend_on_the_others(digits, cli):
    images, labels = digits.train.images[:260], digits.train.labels[:260]

    def parts(source):
        data = tipe.data.load(source)
        return [{image.tobytes() for image in part.images} for part in (*data.train.split(0.1), data.test)]

    write_folder("set", images[:200], labels[:200])
    before = parts("set")
    assert parts((images[:200], labels[:200])) == before and all(before)
    cli("train", "--data", "set", "--epochs", 1, "--no-plots")
    for number in range(200, 260):
        write_picture(f"set/{labels[number]}/0-{number}.png", images[number, 0])
    for after in (parts("set"), parts((images[::-1], labels[::-1]))):
        assert all(old <= new for old, new in zip(before, after, strict=True))
    result = json.loads(cli("eval", "runs/1/best.tipe", "--data", "set", "--json").out)
    assert (result["split"], result["images"]) == ("test", len(after[2]))
    assert tipe.data.load("set", image_size=9).test.files == tipe.data.load("set").test.files
