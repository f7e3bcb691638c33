"""Masks as people save them, the loss, patches, tiles, and the whole job."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFilter

import tipe
from tests.helpers.common import assert_close, needs_wasm, weights_of
from tests.helpers.datafiles import put, write_picture
from tests.helpers.maskfiles import COLOURS, shapes, with_palette, write_set
from tests.helpers.node import in_node, needs_node
from tipe import nn
from tipe.augment import Warp
from tipe.data import load
from tipe.errors import ArgumentError, DataError, FileError, ShapeError
from tipe.nn.backbones import BACKBONES, Layers
from tipe.support.native import Clock
from tipe.tasks.segment import head
from tipe.tasks.segment.feed import move_masks
from tipe.tasks.segment.patches import Patches
from tipe.tasks.segment.zooming import thicknesses_of, zoom_for

THREE, TWO = [0, 1, 2], [0, 1, 0]


@pytest.mark.parametrize(
    ("mask_of", "classes", "numbers"),
    [
        (lambda m: m, "0 1 2", THREE),
        (lambda m: m == 1, "0 255", TWO),
        (lambda m: np.uint8(m == 1), "0 1", TWO),
        (lambda m: np.uint8([0, 128, 255])[np.dstack([m] * 3)], "0 128 255", THREE),
        (lambda m: np.uint16(m) * 1000, "0 1000 2000", THREE),
        (lambda m: np.uint8([0, 1, 255])[m], "0 1", [0, 1, 255]),
        (lambda m: COLOURS[m], "0 #008000 #ff0000", THREE),
        (lambda m: with_palette(m, COLOURS[::-1]), "0 1 2", THREE),
        (lambda m: with_palette((m + len(m)) % 3, np.roll(COLOURS, len(m), 0)), "0 #008000 #ff0000", THREE),
        (lambda m: np.uint8(np.dstack([0 * m] * 3 + [255 * (m == 1)])), "0 255", TWO),
    ],
)
def test_masks_as_people_save_them(mask_of, classes, numbers):
    masks = write_set(mask_of)
    for _ in ("decoded", "cached"):
        data = load("set")
        assert (data.task, data.classes, len(data.train) + len(data.test)) == ("segment", tuple(classes.split()), 6)
        for number, (found, mask) in enumerate(zip(data.unsplit.labels, masks, strict=True)):
            np.testing.assert_array_equal(found, np.take(numbers, mask))
            np.testing.assert_array_equal(data.unsplit.read(number)[0], shapes(number, 40 + number)[0])


@pytest.mark.parametrize("kind", ["jpg", "blurred", "colours.jpg"])
def test_soft_edges_and_jpeg_noise(kind):
    def saved(mask):
        image = Image.fromarray(COLOURS[mask] if "colours" in kind else np.uint8(255 * (mask == 1)))
        return image.filter(ImageFilter.GaussianBlur(1)) if kind == "blurred" else image

    masks = write_set(saved, ("images/{}.png", "masks/{}.jpg" if "jpg" in kind else "masks/{}.png"))
    with pytest.warns(UserWarning, match="soft edges or JPEG noise"):
        data = load("set").unsplit
    found, expected = (np.concatenate(side) for side in (data.labels, masks))
    assert len(data.classes) == (3 if "colours" in kind else 2) and np.mean(found == 255) < 0.1
    assert np.mean((found == 255) | (found == (expected if "colours" in kind else expected == 1))) > 0.99


def test_the_ignored_value_can_be_chosen():
    write_set(lambda mask: np.uint8([0, 1, 255])[mask])
    assert (load("set", ignore="none").classes, load("set", ignore=0).classes) == (("0", "1", "255"), ("1", "255"))
    write_set(lambda mask: np.uint8((mask == 1) * (1, 255)[len(mask) % 2]))
    with pytest.warns(UserWarning, match="taken as one class"):
        assert load("set").classes == ("0", "255")


@pytest.mark.parametrize(
    "names",
    [
        ("images/a{}.jpg", "labels/A{}_mask.png"),
        ("top/Images/img_{}.tif", "top/Masks/mask_{}.gif"),
        ("train/images/{}.png", "train/masks/{}.png.png"),
        ("images/train/{}.png", "masks/train/{}-seg.png"),
    ],
)
def test_folders_and_names(names):
    masks = write_set(names=names)
    for source in ("set", shutil.make_archive("set", "zip", "set")):
        assert [found.tolist() for found in load(source).unsplit.labels] == [mask.tolist() for mask in masks]


def test_what_does_not_fit_is_named():
    write_set()
    Path("set/masks/1.png").unlink()
    put("set/masks/2.png", b"")
    with pytest.raises(DataError, match=r"(?s)--skip-unreadable.*masks.2.png"):
        load("set")
    with pytest.warns(UserWarning, match=r"1 image.* without a mask, left out: set.images.1.png"):
        assert len(load("set", skip_unreadable=True).unsplit) == 4
    write_picture("set/masks/2.png", np.zeros((56, 42), np.uint8))
    with pytest.raises(DataError, match=r"masks.2.png has 42x56 pixels, but its image set.images.2.png has 56x42"):
        load("set")


def test_the_loss_and_its_gradient():
    random, model = np.random.default_rng(0), tipe.Model([nn.Bias(None)], (3, 5, 7))
    x, masks = random.normal(0, 2, (19, 3, 5, 7)), random.choice([0, 1, 1, 2, 255], (19, 5, 7))
    masks[0], masks[1] = 255, 0

    def reference(logits):
        truth, counts = masks[:, None] == np.arange(3)[:, None, None], (masks != 255)[:, None]
        logs = logits - np.log(np.exp(logits).sum(1, keepdims=True))
        chances = np.exp(logs) * counts
        dice = (2 * (chances * truth).sum((2, 3)) + 1) / ((chances + truth).sum((2, 3)) + 1)
        return np.mean(-(logs * truth).sum((1, 2, 3)) / counts.sum((1, 2, 3)).clip(1) + 0.7 * (1 - dice.mean(1)))

    trainer, nudges = tipe.Trainer(model, tipe.SGD(0), loss=tipe.DiceCrossEntropy(0.7)), 1e-6 * np.eye(105)
    slopes = [(reference(x + nudge) - reference(x - nudge)) / 2e-6 for nudge in nudges.reshape(-1, 3, 5, 7)]
    assert_close(trainer.gradients(x, masks)["bias1.bias"].ravel(), np.array(slopes), 1e-5)
    assert trainer.step(x, masks) == pytest.approx(reference(x), 1e-5)
    with pytest.raises(ShapeError, match="expected a mask"):
        trainer.step(x, np.zeros(len(x), int))
    result = model.evaluate((x, masks), loss=tipe.DiceCrossEntropy(0.7))
    found = np.where(masks == 255, 255, x.argmax(1))
    ious = [((found == c) & (masks == c)).sum() / ((found == c) | (masks == c)).sum() for c in range(3)]
    assert (result.loss, result.miou, *result.iou) == pytest.approx((reference(x), np.mean(ious), *ious), 1e-5)


def test_patches_and_their_augmentation_keep_picture_and_mask_together():
    masks = [
        np.kron(np.random.default_rng(i).integers(0, 2, size), np.ones((8, 8), np.uint8))
        for i, size in enumerate([(3, 9), (40, 30)])
    ]
    masks[1][200:204, 100:104] = 2
    for i, mask in enumerate(masks):
        write_picture(f"set/images/{i}.png", np.uint8(100 * mask))
        write_picture(f"set/masks/{i}.png", np.uint8(mask))
    pictures, found = Patches(load("set").unsplit, (32, 32), seed=1).batch(0, range(300))
    assert np.array_equal(pictures[:, 0][found < 255], 100 * found[found < 255]) and (found == 255).any()
    assert 0.25 < (found == 2).any(axis=(1, 2)).mean() < 0.45  # a rare class is sought out
    warp = Warp(tipe.Augment(3, True, 40, 0.3), Clock())
    moved, found = warp.images(pictures), move_masks(np.float32(found), (32, 32), warp)
    assert set(np.unique(found)) == {0, 1, 2, 255}
    assert np.mean(np.round(moved[:, 0] * 2.55)[found < 255] == found[found < 255]) > 0.97


@pytest.mark.parametrize("size", [(5, 7), (32, 48), (33, 49), (20, 300), (171, 113)])
def test_tiles_leave_no_seams(size):
    """The whole picture in one run is the reference. A small picture is mirrored, which only its far edges show."""
    model = tipe.Model([nn.Normalize(0.5, 1), nn.Conv2d(4, 3, padding=1), nn.Tanh(), nn.Conv2d(3, 1)], (1, 32, 48))
    image = np.random.default_rng(0).random((1, *size))
    whole = model.with_image_size(size).predict(image[None])[0].argmax(0)
    assert np.mean((model.segment(image) == whole)[:-1, :-1]) > 0.997 and len(np.unique(whole)) > 1


def test_the_whole_job(cli):
    write_set(lambda mask: COLOURS[mask], count=10)
    options = ["--data", "set", "--image-size", "32", "--epochs", "12", "--rotate", "10"]
    assert json.loads(cli("train", *options, "--out", "run", "--json").out)["test_miou"] > 0.9
    assert {"overlays.png", "preview.png", "curves.png"} < {path.name for path in Path("run").iterdir()}
    for name in ("best.tipe", "model.onnx"):
        found = json.loads(cli("eval", f"run/{name}", "--data", "set", "--json", "--mistakes", "1").out)
        assert found["miou"] > 0.9 and [row["class"] for row in found["classes"]] == ["0", "#008000", "#ff0000"]
    assert (
        "IoU" in cli("eval", "run/best.tipe", "--data", "set", "--mistakes").out
        and "segment" in cli("inspect", "set").out
    )
    picture, mask = shapes(99, 150, 201)
    for name in ("new/a.png", "new/b/a.png"):
        write_picture(name, picture)
    records = json.loads(cli("predict", "run/model.onnx", "new", "--out", "out", "--json").out)
    assert [Path(record["mask"]).as_posix() for record in records] == ["out/a_mask.png", "out/a_2_mask.png"]
    assert np.mean(np.asarray(Image.open("out/a_mask.png").convert("RGB")) == COLOURS[mask]) > 0.98
    assert (
        Image.open(records[0]["overlay"]).size == (201, 150) and "#008000" in cli("predict", "run/best.tipe", "new").out
    )
    write_picture("out/a_mask.png", mask)
    with pytest.raises(FileError, match="not one of tipe's"):
        tipe.load("run/best.tipe").predict_files("new", out="out")
    done = tipe.export("run/best.tipe", "small.c", precision="int8", data="set")
    assert done.after["miou"] > done.before["miou"] - 0.05 > 0.85
    with pytest.raises(ArgumentError, match="not for the task segment"):
        tipe.train("set", class_weights="balanced")


def write_large_shapes(count):
    """Discs and squares of one grey, which a patch at full resolution could not tell apart."""
    for number in range(count):
        random, (y, x) = np.random.default_rng(number), np.mgrid[:301, :403]
        mask = np.uint8(np.hypot(y - random.integers(60, 240), x - random.integers(60, 140)) < 55)
        mask[np.maximum(abs(y - random.integers(60, 240)), abs(x - random.integers(260, 340))) < 50] = 2
        write_picture(f"set/images/{number}.png", np.uint8(100 * (mask > 0) + random.integers(0, 90, mask.shape)))
        write_picture(f"set/masks/{number}.png", mask)
    return mask


def test_the_scale_follows_from_how_thick_the_regions_are():
    write_large_shapes(3)
    assert thicknesses_of(load("set").train)[1:] == pytest.approx((55 * np.pi / 4, 50), rel=0.03)
    assert zoom_for((900, 130, 40), 2000, 128) == 0.25
    assert zoom_for((900, 130, 6), 2000, 128) == zoom_for((20, 9), 2000, 128) == zoom_for((900, 130), 200, 128) == 1


@needs_wasm
@needs_node
@pytest.mark.filterwarnings("ignore:the regions are too large")
def test_large_objects_are_segmented_at_a_smaller_scale_and_their_masks_keep_their_size():
    mask = write_large_shapes(15)
    run = tipe.train("set", image_size=32, epochs=30, group="none", progress=False)
    model = tipe.load(run.folder / "model.onnx")
    assert model.preparation.zoom == 0.125 and run.evaluation.miou > 0.85
    picture = Image.open("set/images/14.png")
    found = model.segment(np.asarray(picture)[None])
    assert np.mean(found == mask) > 0.97
    tipe.save(model, "m.mjs")
    pixels = {"width": 403, "height": 301, "data": list(picture.convert("RGBA").tobytes())}
    assert np.mean(in_node("return (await model.predictImage(given)).mask.data;", pixels) == found.ravel()) > 0.999
    assert tipe.train("set", model=model, epochs=1, plots=False, progress=False).model.preparation.zoom == 0.125


def test_resuming_is_exact():
    write_set()
    data = load("set")

    def trainer():
        model = tipe.Model([nn.Conv2d(4, 3, padding=1), nn.BatchNorm(), nn.ReLU(), nn.Conv2d(3, 1)], (1, 16, 16))
        return tipe.Trainer(model, augment=tipe.Augment(flip=True, rotate=20), seed=3)

    trainer().fit(data.train, 3, validation=data.test, checkpoint="whole.tipe", progress=False)
    first = trainer()
    first.fit(
        data.train, 3, validation=data.test, checkpoint="cut.tipe", on_step=lambda s: s["step"] == 6 and first.stop()
    )
    tipe.set_num_threads(3)
    tipe.Trainer.resume("cut.tipe").fit(data.train, validation=data.test, checkpoint="cut.tipe", progress=False)
    assert first.steps == 6 and Path("cut.tipe").read_bytes() == Path("whole.tipe").read_bytes()


def test_a_classifier_becomes_the_encoder():
    write_set()
    backbone = tipe.Model(lambda x: BACKBONES["resnet18"](Layers(), 10, x), (3, 64, 64))
    run = tipe.train("set", model=backbone, image_size=64, epochs=1, freeze=True, plots=False, progress=False)
    ours = run.model.parameters()
    assert (run.model.task, run.model.output_shape, run.model.with_image_size(96).output_shape) == (
        "segment",
        (3, 64, 64),
        (3, 96, 96),
    )
    assert all(np.array_equal(ours[name], array) for name, array in backbone.parameters().items() if "fc" not in name)
    assert sum(name.startswith(head.DECODER) for name in ours) > 30


def test_a_model_from_elsewhere_with_one_channel():
    def lraspp(x):
        low = nn.Conv2d(1, 1)(nn.Conv2d(4, 3, stride=2, padding=1)(x))
        return nn.Sigmoid()(nn.Upsample(2, "bilinear")(low + nn.Conv2d(1, 2, stride=2)(x)))

    model, image = tipe.Model(lraspp, (1, 16, 16)), np.random.default_rng(0).normal(size=(1, 16, 16))
    assert np.array_equal(model.segment(image), model.predict(image[None])[0, 0] > 0.5)
    write_set()
    run = tipe.train("set", model=model, epochs=60, lr=0.05, plots=False, progress=False)
    assert run.model.output_shape == (3, 16, 16) and run.evaluation.miou > 0.7


def test_as_many_classes_as_colours():
    pictures, masks = map(np.stack, zip(*map(shapes, range(4)), strict=True))
    data, shape = (pictures[:, None].repeat(3, axis=1), masks), (3, *masks.shape[1:])
    models = [tipe.zoo.unet(shape, 3), tipe.Model([nn.Conv2d(5, 1)], shape).with_head(3)]
    for model in models:
        assert np.isfinite(tipe.Trainer(model).step(*data))
    for model in [*models, tipe.Model([nn.Conv2d(3, 1)], shape)]:
        tipe.Trainer(model).fit(data, progress=False)
        assert model.task == "segment"


def test_arrays_of_masks():
    pictures, masks = map(np.stack, zip(*map(shapes, range(8)), strict=True))
    np.savez("set.npz", images=pictures, masks=100 * masks)
    np.testing.assert_array_equal(load("set.npz", task="segment").unsplit.labels, masks)
    model = tipe.zoo.unet((1, 20, 28), 3)
    tipe.Trainer(model).fit((pictures[:, None], masks), progress=False)
    assert model.preparation.resize == "tile" and model.evaluate((pictures[:, None], masks)).labels.sum() == masks.size


def discs(count=20, side=32):
    pictures, masks = zip(*(shapes(number, side, side) for number in range(count)), strict=True)
    return np.stack(pictures)[:, None], np.uint8(np.stack(masks) == 1)


def test_a_new_model_of_ones_own_learns_as_a_named_one_does():
    models = ["unet", tipe.zoo.unet((1, 32, 32), 2)]
    named, own = (tipe.train(discs(), task="segment", model=model, epochs=1, plots=False) for model in models)
    assert weights_of(named.model) == weights_of(own.model)


def test_freezing_leaves_a_kept_head_to_learn(capsys):
    before = tipe.train(discs(), task="segment", epochs=1, plots=False).model
    capsys.readouterr()
    after = tipe.train(discs(), task="segment", model=before, freeze=(), epochs=1, plots=False).model
    changed = [name for name, array in after.parameters().items() if (array != before.parameters()[name]).any()]
    assert changed == ["head.weight", "head.bias"] and "lenet5" not in capsys.readouterr().err


@pytest.mark.parametrize("stated", [None, "segment"])
def test_arrays_of_black_and_white_are_two_classes(stated):
    (images, masks), model = discs(), tipe.Model([nn.Conv2d(2, 1)], (1, 32, 32))
    model.network.graph.task = stated
    for found in (model.evaluate((images, 255 * masks)), tipe.evaluate(model, (images, 255 * masks))):
        assert found.confusion.sum(axis=1).tolist() == np.bincount(masks.ravel()).tolist()


def test_a_model_remembers_what_was_ignored_and_exports_larger_tiles(cli):
    write_set(lambda mask: np.uint8([0, 255, 128])[mask])
    run = tipe.train("set", ignore=128, image_size=20, epochs=1, plots=False)
    assert tipe.evaluate(run.folder / "best.tipe", "set").miou == run.evaluation.miou
    assert "patches" in cli("export", run.folder / "best.tipe", "m.onnx", "--data", "set", "--image-size", 48).out
    assert tipe.load("m.onnx").input_shape == (1, 48, 48)


def test_a_unet_of_odd_sizes_is_resized():
    model, built = tipe.zoo.unet((1, 50, 36), 2).with_image_size(64), tipe.zoo.unet((1, 64, 64), 2)
    images = discs(2, 64)[0]
    assert_close(model.predict(images), built.predict(images), 1e-5)


def test_a_refused_fit_leaves_a_model_that_loads():
    model = tipe.Model([nn.Conv2d(1, 3, padding=1), nn.Sigmoid()], (1, 32, 32))
    with pytest.raises(tipe.TipeError):
        tipe.Trainer(model).fit(load(discs(), task="segment").train, 1)
    tipe.save(model, "m.tipe")
    assert tipe.load("m.tipe").classes is None


def test_a_segmenter_is_trained_further_from_arrays_without_being_told_its_task():
    images, masks = discs(40)
    np.savez("set.npz", images=images, masks=masks)
    quiet = {"plots": False, "progress": False}
    first = tipe.train((images, masks), loss="dice", epochs=12, **quiet)
    again = tipe.train("set.npz", model=first.folder / "best.tipe", epochs=1, **quiet)
    assert again.evaluation.miou > first.evaluation.miou - 0.03 > 0.85
    for settings in [{}, {"model": "unet"}, {"model": tipe.Model([nn.Conv2d(2, 1)], (1, 32, 32))}]:
        assert tipe.train("set.npz", epochs=1, **settings, **quiet).evaluation.task == "segment"


def test_unlabelled_pixels_stay_so_in_masks_that_mark_nothing_else():
    (images, masks), model = discs(6), tipe.Model([nn.Conv2d(2, 1)], (1, 32, 32))
    masks[0], masks[:, :2] = 0, 255
    expected, alone = [30 * 32, 0], (images[:1], masks[:1])
    assert model.evaluate(tipe.data.Dataset(images, masks).subset([0])).labels.sum(axis=0).tolist() == expected
    tipe.Trainer(model).fit((images, masks), validation=alone, progress=False)
    tipe.save(model, "model.onnx")
    write_picture("set/images/0.png", images[0, 0])
    write_picture("set/masks/0.png", masks[0])
    for result in (model.evaluate(alone), tipe.evaluate("model.onnx", alone), tipe.evaluate(model, "set")):
        assert result.labels.sum(axis=0).tolist() == expected


@pytest.mark.parametrize("head", [nn.Conv2d(3, 1), nn.ConvTranspose2d(3, 1)])
def test_a_new_head_keeps_the_classes_that_stay(head):
    model, images = tipe.Model([nn.Conv2d(4, 1), head], (1, 32, 32)), discs(2)[0]
    model.classes = ["ground", "rust", "crack"]
    new = model.with_head(["ground", "crack", "dent", "hole"])
    assert_close(new.predict(images)[:, :2], model.predict(images)[:, [0, 2]], 1e-6)
    with pytest.raises(ArgumentError, match=r"such as \['cat'\]"):
        model.with_head("cat")
