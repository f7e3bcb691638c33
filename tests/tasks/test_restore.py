"""An image as the target."""

import io
import json

import numpy as np
import pytest
from PIL import Image

import tipe
from tests.helpers.common import run_onnx
from tipe import nn
from tipe.tasks.restore import predictor


def noisy(images, seed=0):
    return (images + np.random.default_rng(seed).normal(0, 60, images.shape)).clip(0, 255).astype(np.uint8)


def psnr(found, truth):
    return np.mean(-10 * np.log10(((found - truth / 255) ** 2).mean(axis=(1, 2, 3))))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("loss", [None, tipe.MeanSquaredError(), tipe.BinaryCrossEntropy(), tipe.L1()])
def test_a_denoiser_keeps_its_sigmoid_and_gets_an_honest_score(loss, digits):
    layers = [nn.Conv2d(8, 3, padding=1), nn.BatchNorm(), nn.ReLU(), nn.Conv2d(1, 3, padding=1), nn.Sigmoid()]
    model, clean = tipe.Model(layers, (1, 28, 28)), digits.train.images[:600]
    data, before = (noisy(clean), clean), model.summary()
    tipe.Trainer(model, tipe.Adam(0.01), loss=loss).fit(data, 4, 16, validation=data, progress=False)
    found, result = model.predict(data[0]), model.evaluate(data)
    assert model.summary() == before and 0 <= found.min() < found.max() <= 1
    assert model.task == "restore" and result.psnr == pytest.approx(psnr(found, clean), 1e-5)
    assert result.psnr > psnr(data[0] / 255, clean) + 2 and result.r2 > 0.8 and not result.notes
    assert model.evaluate((data[0], clean / 255)).psnr == pytest.approx(result.psnr, 1e-6)


def test_a_regression_keeps_its_last_activation():
    x = np.random.default_rng(0).normal(size=(64, 3))
    model = tipe.Model([nn.Dense(2), nn.Sigmoid()], (3,))
    tipe.Trainer(model).fit((x, np.random.default_rng(1).random((64, 2))), progress=False)
    assert model.task == "regress" and np.abs(model.predict(100 * x) - 0.5).max() <= 0.5


@pytest.mark.parametrize("tile_side", [512, 40])
def test_any_size_of_image_is_enlarged_whole_or_in_tiles(tile_side, monkeypatch):
    monkeypatch.setattr(predictor, "LARGEST_TILE_SIDE", tile_side)
    model = tipe.Model([nn.Upsample(2), lambda x: 1 - x], (3, 8, 8))
    model.task = "restore"
    pixels = np.random.default_rng(0).integers(256, size=(53, 101, 3), dtype=np.uint8)
    Image.fromarray(pixels).save("odd.png")
    (record,) = model.predict_files("odd.png", out="large")
    assert np.array_equal(Image.open(record["output"]), 255 - pixels.repeat(2, 0).repeat(2, 1))


def test_the_commands(cli, digits):
    clean = digits.train.images[:400]
    np.savez("small.npz", images=clean[:, :, ::2, ::2], labels=clean)
    cli("train", "--data", "small.npz", "--epochs", 3, "--out", "run")
    result = json.loads(cli("eval", "run/best.tipe", "--data", "small.npz", "--json").out)
    assert result["psnr"] > psnr(clean[:, :, ::2, ::2].repeat(2, 2).repeat(2, 3) / 255, clean)
    wide = np.hstack(digits.test.images[:3, 0])
    Image.fromarray(wide).save("wide.png")
    (record,) = json.loads(cli("predict", "run/model.onnx", "wide.png", "--json").out)
    cli("export", "run/best.tipe", "wide.onnx", "--image-size", "28x84")
    expected = run_onnx("wide.onnx", np.float32(wide[None, None] / 255))[0, 0].clip(0, 1) * 255
    assert np.abs(Image.open(record["output"]) - expected).max() < 0.51


def test_target_images_of_the_inputs_size_are_not_taken_for_masks(cli, digits):
    clean = digits.train.images[:100]
    np.savez("noisy.npz", images=noisy(clean), labels=clean)
    assert "--task restore" in cli("train", "--data", "noisy.npz", status=1).err
    assert "PSNR" in cli("train", "--data", "noisy.npz", "--task", "restore", "--epochs", 1, "--no-plots").out


def test_predict_files_takes_bytes_open_files_and_arrays(digits):
    model = tipe.zoo.lenet5()
    image = digits.test.images[0]
    Image.fromarray(image[0]).save("digit.png")
    (expected,) = model.predict_files("digit.png")
    with open("digit.png", "rb") as file:
        content = file.read()
        file.seek(0)
        records = model.predict_files([file, content, io.BytesIO(content), image, image[0], image[None].repeat(2, 0)])
    assert [record["label"] for record in records] == [expected["label"]] * 7
    # The last bits depend on the batch's size.
    assert [record["probability"] for record in records] == pytest.approx([expected["probability"]] * 7, rel=1e-6)
    with pytest.raises(tipe.TipeError, match="bytes"):
        model.predict_files(b"not an image")
