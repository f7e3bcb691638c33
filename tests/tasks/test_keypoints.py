"""The task `keypoints`, from a project to its exports."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import tipe
from tests.helpers import pointfiles
from tests.helpers.c_programs import outputs_of_c
from tests.helpers.common import run_onnx
from tests.helpers.node import in_node, needs_node
from tests.helpers.pointfiles import NAMES, picture, poses
from tipe.errors import ArgumentError, DataError, FileError
from tipe.tasks import TASKS
from tipe.tasks.keypoints.head import read_points
from tipe.tasks.keypoints.loss import SPREAD, HeatMapLoss, as_points
from tipe.tasks.keypoints.metrics import KeypointEvaluation
from tipe.tasks.keypoints.symmetry import partners_of, unpaired_sides, usual_turn

pytestmark = pytest.mark.filterwarnings("ignore:so few photos")

QUIET = {"plots": False, "progress": False}
NEW = poses(8, seed=1)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    pointfiles.deeplabcut(folder, poses(80))
    return folder


@pytest.fixture(scope="module")
def run(project, tmp_path_factory):
    return tipe.train(project, out=tmp_path_factory.mktemp("run"), epochs=10, group="none", progress=False)


def places_in(record):
    return np.array([(point["x"], point["y"]) if point else (np.nan, np.nan) for point in record["points"].values()])


def write_video(path, points, rate=12):
    import av

    with av.open(path, "w") as video:
        stream = video.add_stream("h264", rate, options={"crf": "1"})
        stream.width, stream.height = pointfiles.SIZE
        for pose in points:
            video.mux(stream.encode(av.VideoFrame.from_image(picture(pose))))
        video.mux(stream.encode())


def test_a_project_trains_with_flips_and_free_turns(run):
    facts = json.loads((run.folder / "results.json").read_text())
    assert facts["test"]["error"] < 2 < 15 < facts["test"]["baseline"] and facts["test"]["visibility"] > 0.95
    assert [row["point"] for row in facts["classes"]] == list(NAMES)
    assert (facts["settings"]["flip"]["value"], facts["settings"]["rotate"]["value"]) == (True, 180)
    assert run.model.network.graph.card.calibration.thresholds and (run.folder / "overlays.png").exists()


@pytest.mark.parametrize("zoom", [1, 3])
def test_points_are_in_the_originals_pixels_and_a_hidden_one_is_none(run, zoom):
    records = run.model.predict_files([picture(pose).resize((96 * zoom, 64 * zoom)) for pose in NEW])
    found = np.array([places_in(record) for record in records]) / zoom
    assert np.array_equal(np.isnan(found), np.isnan(NEW)) and np.nanmedian(np.abs(found - NEW)) < 1


def test_the_commands(run, project, cli):
    picture(NEW[3]).save("a.png")
    model = run.folder / "best.tipe"
    figures = json.loads(cli("eval", model, "--data", project, "--json").out)
    assert [figures[name] for name in run.evaluation.metrics] == pytest.approx(list(run.evaluation.metrics.values()))
    assert "hidden" in cli("predict", model, "a.png").out
    Path("a.csv").write_text(cli("predict", model, "a.png", "--csv").out)
    row = pd.read_csv("a.csv").iloc[0]
    assert abs(row["nose_x"] - NEW[3, 0, 0]) < 2 and math.isnan(row["tail_x"])


def test_a_video_gives_deeplabcuts_table_and_a_drawn_video(run):
    import av

    write_video("walk.mp4", NEW)
    picture(NEW[0]).save("still.png")
    records = run.model.predict_files(["walk.mp4", "still.png"], out="out")
    assert [record.get("index") for record in records] == [*range(8), None]
    table = pd.read_csv("out/walk.csv", header=[0, 1, 2], index_col=0)  # as DeepLabCut reads it
    assert table.columns.names == ["scorer", "bodyparts", "coords"] and list(table.index) == list(range(8))
    assert np.median(np.abs(table["tipe"]["nose"][["x", "y"]].to_numpy() - NEW[:, 0])) < 1
    assert table["tipe", "tail", "likelihood"].idxmin() in (3, 7)
    with av.open("out/walk_points.mp4") as video:
        assert video.streams.video[0].average_rate == 12 and len(list(video.decode(video=0))) == 8
    assert list(pd.read_csv("out/points.csv", header=[0, 1, 2], index_col=0).index) == ["still.png"]
    assert Image.open("out/still_points.jpg").size == pointfiles.SIZE


def test_out_keeps_a_users_table_and_the_results_beside_a_bad_file(run):
    write_video("walk.mp4", NEW)
    Path("bad.png").write_text("no image")
    for _ in range(2):
        with pytest.raises(DataError, match=r"bad\.png"):
            run.model.predict_files(["bad.png", "walk.mp4"], out="out")
        assert len(Path("out/walk.csv").read_text().splitlines()) == 3 + 8
    Path("out/walk.csv").write_text("my notes")
    with pytest.raises(FileError, match="not replaced"):
        run.model.predict_files("walk.mp4", out="out")
    assert Path("out/walk.csv").read_text() == "my notes"


def test_every_export_gives_the_same_points(run):
    images = tipe.data.prepare(run.model, [picture(pose) for pose in NEW[:3]]).astype(np.float32, order="C") / 255
    expected = run.model.predict(images)
    path = str(run.folder / "model.onnx")
    opencv = pytest.importorskip("cv2").dnn.readNetFromONNX(path)
    opencv.setInput(images)
    tipe.export(run.model, "half.onnx", precision="fp16")
    results = [
        run_onnx(path, images),
        opencv.forward(),
        outputs_of_c(run.model, images),
        tipe.load(path).predict(images),
    ]
    for result in [*results, run_onnx("half.onnx", images), run.model.predict(images.repeat(16, axis=0))[::16]]:
        np.testing.assert_allclose(result.reshape(expected.shape), expected, atol=0.1)


@needs_node
def test_the_module_gives_the_records_of_predict(run):
    tipe.export(run.model, "m.mjs")
    image = picture(NEW[3]).resize((150, 100)).crop((0, -9, 150, 112))
    pixels = {"width": image.width, "height": image.height, "data": list(image.convert("RGBA").tobytes())}
    found = in_node("return model.predictImage({ ...given, data: Uint8ClampedArray.from(given.data) })", pixels)
    (expected,) = run.model.predict_files(image)
    np.testing.assert_allclose(places_in(found), places_in(expected), atol=0.1)
    x, y = places_in(found)[0].astype(int)
    assert np.reshape(found["overlay"]["data"], (121, 150, 4))[y, x, :3].tolist() == found["legend"]["nose"]


def test_int8_keeps_the_points(run, project):
    written = tipe.export(run.model, "small.onnx", precision="int8", data=project, max_drop=0.2)
    assert written.after["median_error"] < written.before["median_error"] + 0.3


def test_a_model_takes_another_size_and_more_training(run, project):
    wide = picture(NEW[0]).crop((0, 0, 160, 64))
    (record,) = run.model.with_image_size((64, 160)).predict_files(wide)
    assert np.abs(places_in(record) - NEW[0]).max() < 3
    shutil.copytree(project, "renamed")
    file = next(Path("renamed").rglob("*.csv"))
    file.write_text(file.read_text().replace("tail", "rump"))
    with pytest.raises(DataError, match=r"the data has the points .*rump, but the model has .*tail"):
        run.model.evaluate(tipe.data.load("renamed").test)
    with pytest.warns(UserWarning):
        tuned = tipe.train("renamed", model=run.model, out="tuned", epochs=1, **QUIET)
    assert tuned.model.classes[3] == "rump" and tuned.evaluation.per_class[0]["error"] < 3


def test_a_teacher_labels_more_images(run, project):
    pointfiles.write_images("more", NEW)
    student = tipe.train(project, teacher=run.model, unlabelled="more", out="student", epochs=1, group="none", **QUIET)
    counts = [len(one.model.network.trained_on.checksums) for one in (run, student)]
    assert counts[0] < counts[1] <= counts[0] + len(NEW)


def test_a_stopped_run_resumes_to_the_same_bits(project):
    def stop(row):
        if row["step"] == 9:
            raise KeyboardInterrupt

    settings = {"epochs": 1, "batch_size": 32, **QUIET}
    whole = tipe.train(project, out="whole", **settings)
    with pytest.raises(KeyboardInterrupt):
        tipe.train(project, out="cut", on_step=stop, save_every=0, **settings)
    resumed = tipe.train(out="cut", resume=True, **QUIET)
    assert resumed.model.network.graph.digest() == whole.model.network.graph.digest()


def test_a_crop_is_refused(project):
    with pytest.raises(ArgumentError, match="a crop could lose points"):
        tipe.train(project, out="run", resize="crop", **QUIET)


def test_crops_move_their_points_and_a_mirror_swaps_the_sides(run, project):
    augment = tipe.Augment(flip=True, rotate=180, scale=0.2)
    feed = TASKS["keypoints"].feed(run.model.network, tipe.data.load(project).train).for_training(0, augment)
    batch = feed.batch(np.arange(64), slice(0, 64), 0)
    points = as_points(batch.targets["target"])
    has_head = ~np.isnan(points[:, :3]).any(axis=(1, 2))
    assert has_head.sum() > 20
    for image, (nose, left, right, _) in zip(batch.inputs[0][has_head], points[has_head], strict=True):
        assert image[0, int(nose[1]), int(nose[0])] > 0.9 and image[1, int(left[1]), int(left[0])] > 0.9
        assert np.linalg.det([left - nose, right - nose]) < 0


def test_the_reading_is_the_middle_of_the_highest_peak():
    rows, columns = np.mgrid[:12, :20] + 0.5
    heat = np.maximum(6 - (rows - 4.3) ** 2 - (columns - 14.8) ** 2, 5 - (rows - 8.5) ** 2 - (columns - 3.5) ** 2)
    model = tipe.Model(lambda x: read_points(x, 4), (2, 12, 20))
    (peak, flat) = model.predict(np.stack([heat, np.full_like(heat, -200)])[None])[0]
    score = np.pi * np.exp(6) / (1 + np.exp(heat).sum())
    assert peak.tolist() == pytest.approx([4 * 14.8, 4 * 4.3, score], abs=0.01) and flat[2] < 1e-9


def test_the_loss_and_its_gradient_are_those_of_a_cross_entropy():
    heat = np.random.default_rng(0).normal(0, 2, (2, 6, 9))
    rows, columns = np.mgrid[:6, :9] + 0.5
    gaussian = np.exp(-((rows - 9 / 4) ** 2 + (columns - 21 / 4) ** 2) / (2 * SPREAD**2))
    targets = np.stack([gaussian / gaussian.sum(), 0 * gaussian])
    totals = 1 + np.exp(heat).sum(axis=(1, 2), keepdims=True)
    value, (slope, _) = tipe.grad(HeatMapLoss(4), heat[None], np.array([[[21.0, 9, 1], [0, 0, 0]]]))
    assert value == pytest.approx((np.log(totals).sum() - (targets * heat).sum()) / 2, rel=1e-5)
    np.testing.assert_allclose(slope[0], (np.exp(heat) / totals - targets) / 2, atol=1e-6)


def test_the_metrics_by_hand():
    labels = np.array([[[0, 0], [np.nan, np.nan]], [[6, 8], [1, 1]]])
    predictions = np.array([[[3, 4, 0.9], [7, 7, 0.62]], [[6, 9, 0.4], [1, 1, 0.8]]])
    result = KeypointEvaluation(np.nan, 0, ("a", "b"), labels, predictions, np.full(2, 0.5), radius=2)
    assert result.metrics == pytest.approx({"error": 2, "median_error": 1, "pck": 2 / 3, "visibility": 0.5})
    assert [row["baseline"] for row in result.per_class] == [5, 0]
    assert result.mistakes() == [
        {"index": 0, "point": "a", "distance": 5, "false alarms": ["b"]},
        {"index": 1, "point": "a", "distance": 1, "missed": ["a"]},
    ]
    predictions[1, 0, 2] = 0.71
    assert 0.62 < result.best_threshold() <= 0.71


@pytest.mark.parametrize(
    "pair",
    ["leftear rightear", "Left_Eye Right_Eye", "ear_l ear_r", "pawLF pawRF", "earL earR", "lhip rhip", "paw_fl paw_fr"],
)
def test_names_that_pair_up(pair):
    assert partners_of(["nose", *pair.split()]) == [0, 2, 1]


def test_names_that_do_not():
    assert partners_of(["level", "lever", "paw1LH", "paw4RH"]) == [0, 1, 2, 3]
    assert unpaired_sides(["leftear", "rightear", "left_paw", "tail"]) == ["left_paw"]


def test_a_subject_from_the_side_does_not_turn_freely_even_if_it_faces_both_ways():
    side_view = poses(40, turn=8)
    side_view[::2, :, 0] = 96 - side_view[::2, :, 0]
    assert usual_turn(side_view) < 15 and usual_turn(poses(40)) > 60 and usual_turn(side_view[:, :1]) == 0
