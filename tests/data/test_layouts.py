"""Folders as annotation tools export them: each is recognised by its evidence, or refused with what was found."""

import io
import json
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

import tipe
from tests.helpers import boxfiles
from tests.helpers.common import python
from tests.helpers.datafiles import put, write_colours, write_csv, write_picture
from tests.helpers.maskfiles import COLOURS, shapes, with_palette, write_set
from tipe import nn
from tipe.data import load
from tipe.errors import DataError

PAIRS = [shapes(number) for number in range(6)]


def check(data, classes, masks=None):
    """The masks of all the parts, in the order of their files' numbers."""
    parts = [data.unsplit] if data.unsplit else [data.train, data.test]
    assert (data.task, data.classes) == ("segment", tuple(classes.split()))
    found = [mask for part in parts for mask in part.labels]
    np.testing.assert_array_equal(found, masks or [mask for _, mask in PAIRS])


def write_pairs(pictures, masks, mask_of=lambda mask: mask, **options):
    for number, (picture, mask) in enumerate(PAIRS):
        names = {"n": number, "part": "train" if number < 4 else "test", "kind": "ab"[number // 3]}
        write_picture("set/" + pictures.format(**names), picture)
        write_picture("set/" + masks.format(**names), mask_of(mask), **options)


def test_masks_beside_their_pictures():
    write_pairs("{part}/{n}.tif", "{part}/{n}_masks.tif")
    check(data := load("set"), "0 1 2")
    assert (len(data.train), len(data.test)) == (4, 2)


def test_class_folders_with_masks_serve_both_tasks():
    write_pairs("{kind}/{n}.jpg", "{kind}/{n}.png")
    check(load("set", task="segment"), "0 1 2")
    with pytest.raises(DataError, match=r"several ways.*\n +--task segment .*\n +--labels folders "):
        load("set")
    with pytest.warns(UserWarning, match="6 masks among the images"):
        data = load("set", labels="folders")
    assert data.classes == ("a", "b") and [Path(file).suffix for file in data.unsplit.files] == [".jpg"] * 6
    Path("root").mkdir()
    Path("set").rename("root/pictures")
    write_csv("root/labels.csv", [("file", "label"), *((f"{n}.jpg", "xy"[n % 2]) for n in range(6))])
    with pytest.warns(UserWarning):
        assert load("root").classes == ("x", "y")
    check(load("root", task="segment"), "0 1 2")


def test_labelmes_voc(cli):
    write_pairs("JPEGImages/{n}.jpg", "SegmentationClassPNG/{n}.png", lambda mask: with_palette(mask, COLOURS))
    write_pairs("JPEGImages/{n}.jpg", "SegmentationClassVisualization/{n}.jpg")
    put("set/class_names.txt", b"_background_\nrust\ncrack\n")
    check(load("set"), "background rust crack")
    assert "6 files unused" in cli("inspect", "set").out


def test_cvats_voc():
    write_pairs("JPEGImages/{n}.jpg", "SegmentationClass/{n}.png", lambda mask: COLOURS[mask])
    put("set/labelmap.txt", b"# label:color_rgb:parts:actions\nbackground:0,0,0::\nrust:0,128,0::\ncrack:255,0,0::\n")
    put("set/ImageSets/Segmentation/train.txt", b"0\n1\n2\n3\r\n")
    put("set/ImageSets/Segmentation/val.txt", b"4\n5\n")
    check(data := load("set"), "background rust crack")
    assert (len(data.train), len(data.test)) == (4, 2)


def test_nnunets_folders():
    write_pairs("imagesTr/case_{n}_0000.png", "labelsTr/case_{n}.png")
    put("set/dataset.json", json.dumps({"labels": {"background": 0, "disc": 1, "bar": 2}}).encode())
    check(load("set"), "background disc bar")


def test_a_folder_of_masks_for_each_class():
    write_pairs("images/{n}.png", "masks/crack/{n}.png", lambda mask: mask == 1)
    write_pairs("images/{n}.png", "masks/rust/{n}.png", lambda mask: mask == 2)
    check(load("set"), "background crack rust")


def test_masks_that_number_each_object():
    masks = [np.zeros((40, 56), np.uint16) for _ in PAIRS]
    for number, mask in enumerate(masks):
        for count in range(1, 5 + 2 * number):
            row, column = divmod((3 * count + 4 * number) % 35, 7)
            mask[8 * row :, 8 * column :][:6, :6] = count
        write_picture(f"set/images/{number}.png", PAIRS[number][0])
        write_picture(f"set/masks/{number}.png", mask)
    with pytest.warns(UserWarning, match=r"number each object.*--mask-values classes"):
        check(load("set"), "background object", [mask > 0 for mask in masks])
    assert len(load("set", mask_values="classes").classes) == 15


@pytest.mark.parametrize("kind", ["labelme", "polygons", "run lengths", "packed run lengths"])
def test_outlines(kind):
    coder = pytest.importorskip("pycocotools.mask")
    scenes = [boxfiles.scene(number) for number in range(6)]
    content, masks = boxfiles.coco_content(dict(enumerate(scenes))), np.zeros((6, 64, 96), np.uint8)
    entries = iter(content["annotations"])
    for number, (picture, rows) in enumerate(scenes):
        write_picture(f"set/{number}.png", picture)
        for a, b, c, d, label in rows:
            masks[number, b:d, a:c], one = label + 1, np.zeros((64, 96), np.uint8, order="F")
            one[b:d, a:c] = 1
            counts = np.diff(np.flatnonzero(np.diff(one.ravel("F"), prepend=2, append=2))).tolist()
            counts = coder.encode(one)["counts"].decode() if "packed" in kind else [0] * int(one[0, 0]) + counts
            outline = [[a, b, c, b, c, d, a, d]] if kind == "polygons" else {"size": [64, 96], "counts": counts}
            next(entries)["segmentation"] = outline
        if kind == "labelme":
            drawn = [{"label": boxfiles.NAMES[k], "points": [[a, b], [c, b], [c, d], [a, d]]} for a, b, c, d, k in rows]
            put(f"set/{number}.json", json.dumps({"shapes": drawn, "imagePath": f"{number}.png"}).encode())
    if kind != "labelme":
        put("set/coco.json", json.dumps(content).encode())
    check(load("set", task=None if kind == "labelme" else "segment"), "background disc square", list(masks))


@pytest.mark.parametrize("turn", [3, 6])
def test_masks_under_turned_photos(turn):
    """A sideways photo's mask tells by its shape how it lies."""
    (exif := Image.Exif())[274] = turn
    write_pairs("masks/{n}.png", "images/{n}.png", exif=exif)
    write_pairs("../other/{n}.png", "masks/{n}.png")
    upright = [np.asarray(ImageOps.exif_transpose(Image.open(f"set/images/{n}.png"))) for n in range(6)]
    check(load("set", orientation="stored" if turn == 3 else None), "0 1 2", upright)
    if turn == 3:
        with pytest.warns(UserWarning, match=r"6 images with an EXIF turn.*--orientation stored"):
            check(load("set"), "0 1 2")


def test_masks_in_16_bit_colour():
    write_pairs("images/{n}.png", "../other/{n}.png")
    for number, (_, mask) in enumerate(PAIRS):
        Path("set/masks").mkdir(exist_ok=True)
        tifffile.imwrite(f"set/masks/{number}.tif", np.uint16(np.dstack([mask] * 3)), photometric="rgb")
    check(load("set"), "0 1 2")


def test_lossy_masks_of_small_numbers_are_refused():
    write_pairs("images/{n}.png", "masks/{n}.webp", quality=80)
    with pytest.raises(DataError, match="WebP; save them as PNG"):
        load("set")


@pytest.mark.parametrize("name", ["a.ppm", "a.tif"])
def test_deep_colour_and_three_bands_of_grey_keep_their_levels(name):
    pixels = np.random.default_rng(0).integers(0, 4000, (5, 7, 3)).astype(np.uint16)
    put("a.ppm", b"P6 7 5 65535\n" + pixels.astype(">u2").tobytes())
    tifffile.imwrite("a.tif", pixels, photometric="minisblack", planarconfig="contig")
    model = tipe.Model([nn.Flatten()], (3, 5, 7))
    model.preparation = tipe.Preparation(3, 5, 7, scale=(0, 4000))
    np.testing.assert_allclose(tipe.data.prepare(model, name)[0] * 4000, pixels.transpose(2, 0, 1), atol=0.01)


def test_every_page_of_a_stack_is_a_sample_and_a_stack_stays_in_one_part():
    for side, folder in enumerate(["images", "masks"]):
        Path(f"set/{folder}").mkdir(parents=True)
        for number in range(6):
            pages = [shapes(5 * number + page)[side] for page in range(5)]
            tifffile.imwrite(f"set/{folder}/{number}.tif", np.stack(pages), photometric="minisblack")
    check(data := load("set"), "0 1 2", [shapes(number)[1] for number in range(30)])
    assert len(data.test) % 5 == 0
    found = tipe.Model([nn.Flatten(), nn.Dense(2)], (1, 40, 56)).predict_files(["set/images/0.tif"])
    assert [record["index"] for record in found] == list(range(5))


@pytest.mark.parametrize("name", ["a.gif", "a.mp4"])
def test_every_frame_gets_a_record(name):
    frames = [Image.new("RGB", (32, 32), (level,) * 3) for level in range(20, 240, 40)]
    frames[0].save("a.gif", save_all=True, append_images=frames[1:])
    if name == "a.mp4":
        av = pytest.importorskip("av")
        with av.open(name, "w") as video:
            stream = video.add_stream("mpeg4", 5, width=32, height=32)
            for frame in [*map(av.VideoFrame.from_image, frames), None]:
                video.mux(stream.encode(frame))
    model = tipe.Model([nn.GlobalAvgPool2d(), nn.Flatten()], (1, 32, 32))
    model.task, model.classes = "regress", ["level"]
    levels = [255 * record["values"]["level"] for record in model.predict_files([name])]
    assert levels == pytest.approx(range(20, 240, 40), abs=3)


@pytest.mark.parametrize("folders", [("train", "test"), ("JPEGImages", "SegmentationObject"), ("images", "val")])
def test_folders_that_are_no_classes_are_refused_with_what_was_found(folders):
    write_pairs(f"{folders[0]}/{{n}}.png", f"{folders[1]}/other{{n}}.png")
    with pytest.raises(DataError, match=rf"6 of {folders[0]}/\*\.png"):
        load("set")


def test_conflicting_evidence_is_for_the_user_to_settle():
    write_set()
    for number in range(6):
        put(f"set/Annotations/{number}.xml", boxfiles.voc_text([[1, 2, 20, 30, 0]], (56, 40 + number)))
    with pytest.raises(
        DataError, match=r"ways.*\n +--task segment --images images --labels masks .*\n +--task detect "
    ):
        load("set")
    assert [load("set", task=task).task for task in ("segment", "detect")] == ["segment", "detect"]


def test_much_that_would_go_unused_stops_the_reading():
    write_set()
    for number in range(30):
        write_picture(f"set/data/{number}.png", PAIRS[0][0])
    with pytest.raises(DataError, match="leaves 30 images unused"):
        load("set")


def write_pictures(name="set/IMG_00{}.JPG"):
    for number, (picture, _) in enumerate(PAIRS):
        write_picture(name.format(number), picture)


def test_hugging_faces_metadata():
    for part in ("train", "test"):
        write_pictures(f"set/{part}/{{}}.png")
        lines = (json.dumps({"file_name": f"{n}.png", "label": ["dim", "bright"][n % 2]}) for n in range(6))
        put(f"set/{part}/metadata.jsonl", "\n".join(lines).encode())
    data = load("set")
    assert data.classes == ("bright", "dim") and data.test.labels.tolist() == data.train.labels.tolist() == [1, 0] * 3


def test_a_workbook_whose_names_lack_their_zeros():
    import openpyxl

    write_pictures()
    book = openpyxl.Workbook()
    for row in [("file", "weight"), *((f"img_{n}", n + 0.5) for n in range(6))]:
        book.active.append(row)
    book.save("set/labels.xlsx")
    assert load("set").unsplit.labels.ravel().tolist() == [n + 0.5 for n in range(6)]


def test_an_unknown_label_counts_in_neither_training_nor_testing():
    write_pictures()
    cells = [("1", ""), ("0", "1"), ("-1", "1"), ("1", "1"), ("0", "0"), ("", "0")]
    write_csv("set/labels.csv", [("file", "a", "b"), *((f"img_{n}", *row) for n, row in enumerate(cells))])
    with pytest.warns(UserWarning, match="3 labels .* blank or -1"):
        data = load("set", image_size=8).unsplit
    assert data.task == "multilabel" and data.labels.tolist() == [[int(cell or -1) for cell in row] for row in cells]
    model = tipe.Model([nn.Flatten(), nn.Dense(2, name="head"), nn.Sigmoid()], data.shape)
    gradients = tipe.Trainer(model, loss=tipe.BinaryCrossEntropy()).gradients(data.images[:1], data.labels[:1])
    assert gradients["head.bias"][0] and not gradients["head.bias"][1]
    model.task = "multilabel"
    assert model.evaluate(data.subset([0, 5])).loss == pytest.approx(
        -np.log(abs(model.predict(data.images[[0, 5]]).diagonal() - [0, 1])).sum() / 4, rel=1e-4
    )


def test_an_unclosed_quote_is_an_error_and_a_long_cell_is_none():
    write_pictures()
    rows = [["file", "label", "notes"], *([f"img_{n}", "ab"[n % 2], "x" * 200_000] for n in range(6))]
    write_csv("set/labels.csv", rows)
    assert len(load("set").unsplit) == 6
    rows[3][2] = '"5 inch'
    write_csv("set/labels.csv", rows)
    with pytest.raises(DataError, match=r"line 4.*quot"):
        load("set")


def test_an_archive_is_known_by_its_first_bytes():
    write_pairs("a/{n}.png", "b/x{n}.png")
    np.savez("set/z.npz", images=np.zeros((3, 8, 8)), labels=np.arange(3))
    with tarfile.open("set.tar", "w") as archive:
        archive.add("set")
    assert load("set.tar").classes == ("a", "b")


def test_a_zip_with_the_names_that_windows_writes():
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        write_pairs("cafX/{n}.png", "tea/x{n}.png")
        for file in Path("set").glob("*/*"):
            archive.write(file)
    put("set.zip", content.getvalue().replace(b"cafX", "café".encode("cp437")))
    assert load("set.zip").classes == ("café", "tea")


def test_the_draft_of_a_killed_unpacking_is_removed():
    write_pairs("a/{n}.png", "b/x{n}.png")
    with tarfile.open("set.tar", "w") as archive:
        archive.add("set")
    kill = "import os, tipe; os.rename = os.replace = lambda *_: os._exit(9); tipe.data.load('set.tar')"
    assert python("-c", kill).returncode == 9 and len(list(Path("cache").rglob("*.png"))) == 12
    load("set.tar")
    assert len(list(Path("cache").rglob("*.png"))) == 12


def test_classes_may_have_the_name_of_a_part_in_theirs():
    write_colours("set", 5)
    for old, new in [("red", "bullet_train"), ("green", "test_tube")]:
        Path("set", old).rename(Path("set", new))
    assert load("set").classes == ("blue", "bullet_train", "test_tube")


def test_any_name_for_pictures_goes_with_any_for_masks():
    write_pairs("photos/{n}.png", "ground_truth/{n}.png")
    check(load("set"), "0 1 2")


def test_a_table_of_labels_comes_before_boxes_beside_it():
    boxfiles.voc("set", [boxfiles.scene(number) for number in range(6)], ["train"] * 6)
    write_csv("set/labels.csv", [["file", "label"], *([f"{n}.png", "ab"[n % 2]] for n in range(6))])
    with pytest.warns(UserWarning, match="--task detect .* reads that"):
        assert load("set").classes == ("a", "b")
    assert load("set", task="detect").task == "detect"


def test_a_model_remembers_what_its_masks_values_stand_for():
    write_pairs("images/{n}.png", "masks/{n}.png")
    run = tipe.train("set", mask_values="objects", epochs=1, image_size=32, plots=False, progress=False)
    assert load("set", model=run.model).classes == run.model.classes == ("background", "object")
