"""The detector's loss against float64, its metrics against pycocotools, and the whole job."""

import csv
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import tipe
from tests.helpers import boxfiles
from tests.helpers.boxfiles import NAMES, scene
from tests.helpers.c_programs import call, library
from tests.helpers.common import assert_close, needs_wasm, run_onnx, weights_of
from tests.helpers.datafiles import write_backbone, write_picture
from tests.helpers.detectors import two_maps
from tests.helpers.mpi import TRAIN, mpiexec, needs_mpi
from tests.helpers.node import in_node, needs_node
from tipe.augment import Warp
from tipe.engine.plan import Job
from tipe.nn.symbol import Symbol
from tipe.ops.boxes import Boxes
from tipe.support.native import Clock
from tipe.tasks.detect import windows
from tipe.tasks.detect.loss import BOX_WEIGHT, IGNORED, PADDING, SPREAD, BoxLoss
from tipe.tasks.detect.metrics import DetectEvaluation

QUIET = {"plots": False, "progress": False}
SPLIT_WORDS = ["train"] * 64 + ["val"] * 16


def reference_loss(heat, logs, boxes, stride):
    """Of one picture, in PyTorch's float64."""
    import torch

    y, x = np.mgrid[: heat.shape[1], : heat.shape[2]] + 0.5
    goals, heeded, best, weight = np.zeros(heat.shape), np.ones(x.shape), np.full(x.shape, 0.05), np.zeros(x.shape)
    sides = np.ones(logs.shape)
    for *edges, kind in boxes.astype(np.float64):
        left, top, right, bottom = np.divide(edges, stride)
        distances = np.array([x - left, y - top, right - x, bottom - y])
        is_inside = (distances > 0).all(axis=0)
        heeded[is_inside & (kind == IGNORED)] = 0
        if kind >= 0:
            across, down = max(SPREAD * (right - left), 0.4), max(SPREAD * (bottom - top), 0.4)
            dx, dy = (x - 0.5 - (left + right) // 2) / across, (y - 0.5 - (top + bottom) // 2) / down
            bell = np.exp(-(dx**2 + dy**2) / 2)
            goals[int(kind)] = np.maximum(goals[int(kind)], bell)
            owns = (bell > best) & (is_inside | (bell == 1))
            best[owns], sides[:, owns] = bell[owns], distances[:, owns]
            weight[owns] = bell[owns] / (2 * np.pi * across * down)
    goals, heeded, weight, sides = map(torch.tensor, (goals, heeded, weight, sides))
    p, ours = heat.sigmoid(), logs.exp()
    focal = torch.where(goals == 1, -((1 - p) ** 2) * p.log(), -heeded * (1 - goals) ** 4 * p**2 * (1 - p).log())

    def area(d):
        return (d[0] + d[2]).clamp(0) * (d[1] + d[3]).clamp(0)

    shared, hull = area(torch.minimum(ours, sides)), area(torch.maximum(ours, sides))
    union = area(ours) + area(sides) - shared
    return focal.sum() + BOX_WEIGHT * (weight * (1 - shared / union + (hull - union) / hull)).sum()


def test_the_loss_and_its_gradient(isa):
    torch = pytest.importorskip("torch")
    random, model = np.random.default_rng(0), tipe.Model(two_maps, (5, 9, 11))
    images, corners = random.normal(size=(19, 5, 9, 11)).astype(np.float32), random.uniform(0, 20, (19, 6, 2))
    kinds = random.choice([0, 1, 2, PADDING, IGNORED], (19, 6, 1))
    boxes = np.concatenate([corners, corners + random.uniform(1, 16, (19, 6, 2)), kinds], axis=2).astype(np.float32)
    weights = {name: torch.tensor(array).double().requires_grad_() for name, array in model.parameters().items()}
    heat, logs = (
        torch.conv2d(torch.tensor(images).double(), weights[f"{name}.weight"], weights[f"{name}.bias"]) for name in "ab"
    )
    losses = torch.stack([reference_loss(*three, 4) for three in zip(heat, logs, boxes, strict=True)])
    (losses.sum() / (kinds >= 0).sum()).backward()
    loss, labels = BoxLoss(6, 4), boxes.reshape(19, -1)
    sweep = model.network.engine.sweep(Job((), loss), range(19), lambda rows: [images[rows], labels[rows]])
    assert_close(np.concatenate([plan.losses.copy() for _, plan in sweep]), losses.detach().numpy(), 1e-5)
    for name, gradient in tipe.Trainer(model, loss=loss).gradients(images, labels).items():
        assert_close(gradient, weights[name].grad.numpy(), 1e-5, name)


@pytest.mark.parametrize("seed", range(3))
def test_average_precision_is_that_of_pycocotools(seed):
    coco = pytest.importorskip("pycocotools.coco")
    from pycocotools.cocoeval import COCOeval

    random = np.random.default_rng(seed)
    corners = random.uniform(0, 80, (12, 9, 2))
    kinds, crowds = random.integers(-1, 3, (12, 9, 1)), 2 * (random.random((12, 9, 1)) < 0.15)
    truth = np.concatenate([corners, corners + random.uniform(10, 40, (12, 9, 2)), kinds, crowds], axis=2)
    near = np.tile(truth, (1, 3, 1))
    scores = np.sort(random.random((12, 27, 1)), axis=1)[:, ::-1]
    said = np.where(random.random((12, 27, 1)) < 0.8, near[..., 4:5].clip(0), 1)
    ours = np.concatenate([near[..., :4] + random.normal(0, 2, (12, 27, 4)), scores, said], axis=2)
    found = DetectEvaluation(np.nan, 0, tuple("abc"), labels=truth, predictions=ours, confidence=np.full(12, 0.5))

    def entry(picture, row, kind, **rest):
        return {"image_id": picture, "category_id": int(kind), "bbox": [*row[:2], *(row[2:4] - row[:2])], **rest}

    objects = [entry(i, r, r[4], iscrowd=int(r[5] > 0), area=1) for i in range(12) for r in truth[i] if r[4] >= 0]
    known = coco.COCO()
    known.dataset = {"images": [{"id": i} for i in range(12)], "categories": [{"id": i} for i in range(3)], "info": {}}
    known.dataset["annotations"] = [one | {"id": number} for number, one in enumerate(objects, 1)]
    known.createIndex()
    judge = COCOeval(known, known.loadRes([entry(i, r, r[5], score=r[4]) for i in range(12) for r in ours[i]]), "bbox")
    judge.evaluate(), judge.accumulate(), judge.summarize()
    assert 0.1 < found.map < found.map50 and [found.map, found.map50] == pytest.approx(judge.stats[:2], abs=1e-6)
    assert_close(found.average_precision, judge.eval["precision"][..., 0, -1].mean(axis=1).T, 1e-6)


@pytest.mark.parametrize("within_class", [False, True])
def test_an_object_counts_once_and_in_each_class_only_if_asked(within_class):
    op = Boxes(within_class=within_class)
    model = tipe.Model(lambda x: Symbol(x.net, x.net.add(op, x[:, :2].name, x[:, 2:].name, name="b")), (6, 8, 8))
    maps = np.full((1, 6, 8, 8), -9, np.float32)
    maps[0, 2:], maps[0, :2, 2, 2], maps[0, 1, 2, 3], maps[0, 0, 6, 5] = 0, (1, 2), 1.5, 0
    maps[0, 0, 4, 5], maps[0, 2:, 4, 5] = -1, np.log([1, 1e-3, 1, 3])  # which overlaps the last by 2 / 3
    same_box = [[12, 12, 28, 28, 1 / (1 + np.exp(-1)), 0]] * within_class
    expected = [[12, 12, 28, 28, 1 / (1 + np.exp(-2)), 1], *same_box, [36, 44, 52, 60, 0.5, 0], [0] * 6]
    tipe.save(model, "m.onnx")
    for found in (model.predict(maps), run_onnx("m.onnx", maps), tipe.load("m.onnx").predict(maps)):
        np.testing.assert_allclose(found[0, : len(expected)], expected, 1e-6)


def test_augmentation_moves_boxes_with_their_picture():
    images, targets = np.zeros((24, 1, 64, 96), np.uint8), np.tile(np.float32([36, 26, 56, 38, 1]), (24, 1))
    images[..., 26:38, 36:56] = 255
    warp = Warp(tipe.Augment(flip=True, shift=8, scale=0.3, fill="zero"), Clock())
    moved = windows.warp_targets(targets, warp, (1, 64, 96))
    seen = [Image.fromarray(image[0] > image.max() / 2).getbbox() for image in warp.images(images)]
    assert np.abs(moved[:, :4] - seen).max() < 1 and moved[:, 0].std() > 3 and (moved[:, 4] == 1).all()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("boxes")
    boxfiles.voc(root / "set", [scene(number, count=number % 5) for number in range(80)], SPLIT_WORDS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIPE_CACHE", str(root / "cache"))
        return tipe.train(root / "set", epochs=30, out=root / "run", progress=False)


def test_the_whole_job(trained, cli):
    model, data = trained.folder / "best.tipe", trained.folder.with_name("set")
    found = json.loads(cli("eval", model, "--data", data, "--json").out)
    assert found["map50"] == trained.evaluation.map50 > 0.95 and found["map"] > 0.5 and found["count_mae"] < 0.2
    assert (trained.folder / "preview.png").exists()
    picture, rows = scene(100, count=4)
    picture.resize((144, 96)).save("a.png")
    (record,) = json.loads(cli("predict", model, "a.png", "--json").out)
    assert record["counts"] == {name: sum(row[4] == kind for row in rows) for kind, name in enumerate(NAMES)}
    boxes = np.array([box["box"] for box in record["boxes"]])
    assert all(np.abs(boxes - np.multiply(row[:4], 1.5)).max(axis=1).min() < 6 for row in rows)
    table = list(csv.DictReader(cli("predict", model, "a.png", "--csv").out.splitlines()))
    assert [row["label"] for row in table] == [box["label"] for box in record["boxes"]]
    assert "none" in cli("predict", model, "a.png", "--threshold", 1).out
    cli("predict", model, "a.png", "--out", "drawn")
    shutil.copy("a.png", "drawn")
    assert Image.open("drawn/a_boxes.jpg").size == (144, 96)
    assert "tipe's own predictions" in cli("eval", model, "--data", "drawn", status=1).err
    cli("predict", model, "a.png", "--out", "drawn")  # which replaces what nobody has touched
    labels = Path("drawn/a.xml")
    assert os.getcwd() not in labels.read_text()
    labels.write_text(verified := labels.read_text().replace("<annotation>", '<annotation verified="yes">', 1))
    assert "has been corrected" in cli("predict", model, "a.png", "--out", "drawn", status=1).err
    assert labels.read_text() == verified
    again = tipe.evaluate(model, "drawn")
    assert again.map50 == 1 and again.objects.sum() == 4
    picture.resize((960, 640)).save("large.png")
    done = cli("predict", model, "large.png", "a.png", "large.png")
    assert "960 pixels a side" in done.err
    assert ["(unusual size)" in line for line in done.out.splitlines()[1:]] == [True, False, True]


def test_onnxruntime_and_c_give_the_same_boxes(trained):
    model = tipe.load(trained.folder / "best.tipe")
    images = np.float32([np.transpose(scene(number, count=5)[0], (2, 0, 1)) for number in range(200, 203)]) / 255
    expected = model.predict(images)
    assert ((expected[..., 4] > 0.3).sum(axis=1) >= 4).all() and not expected[:, -1].any()
    assert_close(run_onnx(trained.folder / "model.onnx", images), expected, 1e-4)
    assert_close(tipe.load(trained.folder / "model.onnx").predict(images), expected, 1e-5)
    tipe.save(model, "m.c")
    found = call(library("m.c").m_predict, np.ascontiguousarray(images[0]), expected[0].size)
    assert_close(found, expected[0].ravel(), 1e-4)


def test_int8_keeps_its_figure(trained):
    done = tipe.export(trained.model, "q.onnx", precision="int8", data=trained.folder.with_name("set"))
    assert (
        done.after["map50"] > done.before["map50"] - 0.02
        and done.bytes < (trained.folder / "model.onnx").stat().st_size / 3
    )


def check_node(model, picture):
    tipe.save(model, "m.mjs")
    pixels = {"width": picture.width, "height": picture.height, "data": list(picture.convert("RGBA").tobytes())}
    found = in_node("const { boxes, counts } = await model.predictImage(given); return { boxes, counts };", pixels)
    (expected,) = model.predict_files([picture])
    assert found["counts"] == expected["counts"] and found["boxes"]
    assert_close(*(sorted(box["box"] for box in record["boxes"]) for record in (found, expected)), 1e-4)


@needs_wasm
@needs_node
def test_node_gives_the_same_boxes(trained):
    check_node(trained.model, scene(300, (96, 32))[0])


@pytest.mark.filterwarnings("ignore:.*pixels a side")
def test_small_things_in_a_large_picture_are_counted_once(trained):
    """Its objects lie at all distances from the seams."""
    model = trained.model.with_image_size(128)
    model.preparation = tipe.Preparation(3, 128, 128, "tile")
    picture, rows = scene(1, (700, 450), count=150, cell=37)
    (found,) = model.predict_files([picture])
    assert abs(len(found["boxes"]) - len(rows)) <= 3
    if shutil.which("node") and not needs_wasm.args[0]:
        check_node(model, picture.crop((0, 0, 300, 200)))


def test_a_set_of_small_things_is_learned_in_tiles():
    boxfiles.voc("set", [scene(n, (1500, 300), count=9) for n in range(3)], ["train", "train", "val"])
    with pytest.warns(UserWarning, match="cut into tiles"):
        run = tipe.train("set", epochs=1, **QUIET)
    assert run.model.preparation.resize == "tile" and run.evaluation.objects.sum() == 9


@pytest.mark.filterwarnings("ignore:.*pixels a side")
def test_more_objects_than_the_model_has_rows_for_are_counted(trained):
    model = trained.model.with_image_size(704)
    picture, _ = scene(2, (704, 704), count=400)
    (record,) = model.predict_files([picture])
    assert model.output_shape == (300, 6) and abs(len(record["boxes"]) - 400) <= 20 and "many" not in record["doubt"]
    if shutil.which("node") and not needs_wasm.args[0]:
        tipe.save(model, "m.mjs")
        pixels = {"width": 704, "height": 704, "data": list(picture.convert("RGBA").tobytes())}
        assert in_node("return (await model.predictImage(given)).doubt;", pixels) == "too many objects, unusual size"


def test_neighbours_that_lie_close_together_get_a_finer_stride_and_are_told_apart():
    boxfiles.voc("set", [scene(number, (64, 64), 40, (6, 7), 8) for number in range(20)], ["train"] * 16 + ["val"] * 4)
    run = tipe.train("set", epochs=60, validation=0, **QUIET)
    assert run.model.network.graph.nodes[-1].attributes["stride"] == 4 and run.evaluation.map50 > 0.8


@pytest.mark.parametrize("freeze", [None, True])
def test_resuming_is_exact(freeze):
    boxfiles.voc("set", [scene(number) for number in range(24)], SPLIT_WORDS[-36:-12])
    settings = {"pretrained": write_backbone(), "freeze": freeze, "epochs": 3, "batch_size": 8, **QUIET}
    whole = tipe.train("set", out="whole", **settings)

    def stop(row):
        if row["step"] == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tipe.train("set", out="cut", on_step=stop, save_every=0, **settings)
    tipe.set_num_threads(3)
    assert weights_of(tipe.train(out="cut", resume=True, **QUIET).model) == weights_of(whole.model)
    first = tipe.load("backbone.tipe").parameters()
    kept = [np.array_equal(first[name], array) for name, array in whole.model.parameters().items() if name in first]
    assert kept and all(kept) == bool(freeze)


@needs_mpi
def test_ranks_share_a_run(trained):
    data, model = trained.folder.with_name("set"), trained.folder / "best.tipe"
    done = mpiexec(2, *TRAIN, "--distributed", "--data", data, "--model", model, "--epochs", 2, "--json")
    assert done.returncode == 0 and json.loads(done.stdout)["test_map50"] > 0.9, done.stderr


def test_a_run_in_tiles_resumes_on_pictures_that_are_stored_smaller():
    scenes = [scene(number, (1200, 600), 2, (280, 299), 300) for number in range(3)]
    boxfiles.voc("set", scenes, ["train", "train", "val"])
    quiet = {"out": "run", "plots": False, "progress": False}
    tipe.train("set", resize="tile", image_size=64, epochs=1, **quiet)
    assert len(tipe.train(resume=True, epochs=2, **quiet).history) == 2


def test_boxes_are_taught_through_the_teachers_own(trained):
    boxfiles.voc("few", [scene(number, count=2) for number in range(500, 512)], ["train"] * 2 + ["val"] * 10)
    for number in range(48):
        write_picture(f"more/{number}.png", scene(600 + number)[0])
    taught = tipe.train(
        "few", teacher=trained.model, unlabelled="more", epochs=25, validation=0, plots=False, progress=False
    )
    assert taught.evaluation.map50 > 0.9 and len(taught.model.network.trained_on.checksums) == 50
