"""A manifest is the authority; without one, a reading accounts for the files or stops; and the user can always say."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import tipe
from tests.helpers.boxfiles import voc_text
from tests.helpers.datafiles import write_picture
from tests.helpers.labelfiles import (
    BOX,
    BOX_LINE,
    coco_content,
    files_by_split,
    first_boxes,
    first_counts,
    images,
    mask,
    numbered,
    sizes,
    text,
    yolo,
)
from tipe.data import load
from tipe.errors import ArgumentError, DataError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_a_folder_that_the_yaml_leaves_out_is_not_read():
    train, val, _ = (yolo(f"images/{split}/{{}}.png") for split in ("train", "val", "test"))
    text("data.yaml", "path: /home/somebody/nuts\ntrain: Images/Train\nval: images/val\ntest:\nnames:\n  0: nut\n")
    assert files_by_split(load("set")) == files_by_split(load("set/data.yaml")) == {"train": train, "test": val}


def test_a_folders_name_never_overrides_the_yaml():
    train, val = yolo("test/images/{}.png"), yolo("train/images/{}.png", 3)
    text("data.yaml", "train: ../test/images\nval: [../train/images]\ntest: ../gone/images\nnc: 1\nnames: ['no']\n")
    with pytest.warns(UserWarning, match="test: ../gone/images`, but there are no such images"):
        data = load("set")
    assert files_by_split(data) == {"train": train, "test": val} and data.classes == ("no",)


def test_lists_that_the_yaml_names_and_an_image_in_both_is_held_out():
    names = yolo("images/{}.png", 8)
    text("first.txt", "".join(f"./{name}\n" for name in names[:6]))
    text("second.txt", "".join(f"./{name}\n" for name in names[5:]))
    text("data.yaml", "train: first.txt\nval: second.txt\nnames: [nut]\n")
    assert files_by_split(load("set")) == {"train": names[:5], "test": names[5:]}
    text("data.yaml", "train: first.txt\nval: first.txt\nnames: [nut]\n")
    assert files_by_split(load("set")) == {"all": names[:6]}


def test_the_yaml_that_describes_the_set_is_found_and_two_are_a_choice():
    first, second = yolo("images/site1/{}.png"), yolo("images/site2/{}.png")
    text("args.yaml", "epochs: 3\n")
    text("nuts.yaml", "train: images/site1\nval: images/site2\nnames: [nut]\n")
    assert files_by_split(data := load("set")) == {"train": first, "test": second} and data.classes == ("nut",)
    text("other.yaml", "train: images/site2\nval: images/site1\nnames: [nut]\n")
    with pytest.raises(DataError, match=r"--labels nuts\.yaml\n +--labels other\.yaml"):
        load("set")
    assert files_by_split(load("set", labels="other.yaml"))["train"] == second


def test_an_image_without_a_label_file_is_background_only_by_the_yaml():
    yolo("images/{}.png")
    numbered("images/empty{}.png", 3)
    assert sizes(load("set")) == {"all": 6}
    numbered("unlabelled/{}.png")
    text("data.yaml", "train: images\ntest: unlabelled\nnames: [nut]\n")
    assert sizes(data := load("set")) == {"all": 9} and data.counts["all"] == [6]


def test_the_nearest_list_of_classes_names_a_labels_numbers():
    for day, names in [("day1", "nut\nbolt\n"), ("day2", "bolt\nnut\n")]:
        yolo(f"{day}/{{}}.png")
        text(f"{day}/classes.txt", names)
    data = load("set").unsplit
    found = {
        (Path(file).parent.name, data.classes[int(rows[0, 4])])
        for file, rows in zip(data.files, data.labels, strict=True)
    }
    assert found == {("day1", "nut"), ("day2", "bolt")}


@pytest.mark.parametrize("folder", ["obj", "obj_train_data"])
def test_darknets_folder_is_no_class(folder):
    names = yolo(f"{folder}/{{}}.jpg")
    text("obj.names", "nut\n")
    text("train.txt", "".join(f"data/{name}\n" for name in names[:4]))
    text("valid.txt", "".join(f"data/{name}\n" for name in names[4:]))
    assert files_by_split(data := load("set")) == {"train": names[:4], "test": names[4:]}
    assert first_boxes(data) == [["nut", *BOX]]


def test_cocos_files_for_other_splits_and_tasks():
    for name in ("train2014", "minival2014", "extra"):
        numbered(f"images/{name}-{{}}.png")
        text(f"annotations/instances_{name}.json", coco_content([f"{name}-{number}.png" for number in range(6)]))
    text("annotations/panoptic_train2014.json", coco_content(["train2014-0.png"], {"segments_info": []}))
    with pytest.warns(UserWarning, match="6 images labelled for none of train, val and test"):
        found = files_by_split(load("set"))
    assert [{file[7:12] for file in files} for files in found.values()] == [{"train"}, {"miniv"}]
    assert sizes(load("set", labels="instances_*")) == {"train": 12, "test": 6}


def test_cocos_file_name_is_an_exact_path():
    names = [f"clip{clip}/{frame}.png" for clip in range(3) for frame in range(2)]
    images(*(f"images/{name}" for name in names))
    content = coco_content([*names[:-1], "clip9/1.png"])
    for number, entry in enumerate(content["annotations"]):
        entry["bbox"] = [number, 0, 9, 9]
    text("annotations/instances.json", content)
    data = load("set").unsplit
    assert {
        Path(file).relative_to("set/images").as_posix(): rows[0, 0]
        for file, rows in zip(data.files, data.labels, strict=True)
    } == dict(zip(names, range(5), strict=False))


def test_cvats_lists_of_splits():
    for split, count in [("Train", 6), ("Validation", 3)]:
        stems = [Path(name).stem for name in numbered(f"JPEGImages/{split[0]}{{}}.jpg", count)]
        text(f"ImageSets/Main/{split}.txt", "\n".join(stems))
        for stem in stems:
            text(f"Annotations/{stem}.xml", voc_text([[*BOX, 0]], (64, 64)).decode())
    assert sizes(load("set")) == {"train": 6, "test": 3}


@pytest.mark.parametrize("has_table", [False, True])
def test_lists_of_splits_hold_for_classes_too(has_table):
    names = numbered("cat/{}.png") + numbered("dog/{}.png")
    text("train.txt", "".join(f"{name[:-4]} 0\n" for name in names if name[4] > "1"))
    text("test.txt", "".join(f"{name[:-4]} 0\n" for name in names if name[4] < "2"))
    if has_table:
        text("ages.csv", "file,age\n" + "".join(f"{name},{number}.5\n" for number, name in enumerate(names)))
    found = files_by_split(load("set", target="age" if has_table else None))
    assert found["test"] == ["cat/0.png", "cat/1.png", "dog/0.png", "dog/1.png"] and len(found["train"]) == 8


def test_roboflows_table_names_the_masks_values():
    for split in ("train", "valid"):
        for name in numbered(f"{split}/{{}}.jpg"):
            mask(name.replace(".jpg", "_mask.png"), BOX, value=2)
        text(f"{split}/_classes.csv", "Pixel Value, Class\n0, background\n1, disc\n2, square\n")
    assert first_counts(load("set")) == {"background": 3840, "square": 256}


@pytest.mark.parametrize("labels", [{"vein": 2}, {"vessel": [1, 2], "vein": 2}])
def test_nnunets_cases_and_regions(labels):
    for name in numbered("imagesTr/case_{:04}_0000.png"):
        mask(name.replace("imagesTr", "labelsTr").replace("_0000.png", ".png"), BOX, value=2)
    text("dataset.json", {"labels": {"background": 0} | labels, "regions_class_order": [1, 2]})
    assert sizes(data := load("set")) == {"all": 6} and first_counts(data)["vein"] == 256
    numbered("imagesTr/case_{:04}_0001.png")
    with pytest.raises(DataError, match="further channel"):
        load("set")


def write_drive():
    for split, numbers in [("test", range(1, 4)), ("training", range(21, 27))]:
        for number in numbers:
            images(f"{split}/images/{number:02}_{split}.tif")
            mask(f"{split}/mask/{number:02}_{split}_mask.gif", (2, 2, 62, 62))
            mask(f"{split}/1st_manual/{number:02}_manual1.gif", (0, 0, number, 10))


def options_in(error):
    return [shlex.split(line) for line in re.findall(r"^  (--.*?)  ", error, re.MULTILINE)]


def test_two_folders_that_could_be_the_labels_are_a_choice_and_each_option_reads_its_own(cli):
    write_drive()
    options = options_in(cli("inspect", "set", status=1).err)
    found = [json.loads(cli("inspect", "set", *option, "--json").out)["counts"]["test"][1] for option in options]
    assert [option[-1] for option in options] == ["1st_manual", "mask"] and found == [60, 3 * 3600]


def test_train_says_what_it_reads_and_keeps_the_choice_without_the_users_folders(cli):
    write_drive()
    options = ["--data", "set", "--labels", Path("set/*/1st_manual").absolute()]
    printed = cli("train", *options, "--epochs", 1, "--image-size", 32, "--out", "run").err
    assert "The data is read as masks: 9 pairs, such as test/images/01_test.tif with test/1st_manual/" in printed
    assert json.loads(Path("run/results.json").read_text())["settings"]["labels"]["value"] == ["*/1st_manual"]
    cli("train", "--out", "run", "--resume", "--epochs", 2)
    cli("eval", "run/best.tipe", *options)
    cli("export", "run/best.tipe", "model.onnx", *options)


def test_a_folder_for_each_image_with_a_mask_for_each_object():
    for name in numbered("{0}abc/images/{0}abc.png"):
        mask(f"{name[:4]}/masks/first{name[0]}.png", BOX)
        mask(f"{name[:4]}/masks/second{name[0]}.png", (0, 0, 4, 4))
    assert sizes(data := load("set")) == {"all": 6} and first_counts(data) == {"background": 3824, "object": 272}


@pytest.mark.parametrize("folder", ["{}annot", "{}_labels", "masks/{}"])
def test_masks_beside_each_split(folder):
    for split, count in [("train", 6), ("val", 2), ("test", 3)]:
        for name in numbered(f"{split}/{{}}.png", count):
            mask(f"{folder.format(split)}/{Path(name).name}", (0, 0, count, 1))
    data = load("set")
    assert sizes(data) == {"train": 6, "validation": 2, "test": 3} and data.counts["test"][1] == 9


def test_folders_that_only_look_like_images_and_masks_are_asked_about(cli):
    for name in numbered("raw/{}.png"):
        mask(name.replace("raw", "drawn"), BOX)
    options = options_in(cli("inspect", "set", status=1).err)
    assert [json.loads(cli("inspect", "set", *option, "--json").out)["task"] for option in options] == [
        "segment",
        "classify",
    ]


def test_classes_may_be_called_mask_and_no_mask():
    numbered("mask/{}.png")
    numbered("no_mask/{}.png")
    assert load("set").classes == ("mask", "no_mask")


def test_folders_are_no_classes_if_they_leave_label_files_unused_or_give_unlikely_classes():
    numbered("a/a/{}_test.jpg")
    with pytest.raises(DataError, match=r"only the class 'a'|holds no data set"):
        load("set")
    numbered("b/b/{}_test.jpg")
    for group, number in np.ndindex(2, 6):
        text(f"{'ab'[group]}/notes/{number}.txt", "10 20 30 40 1\n")
    with pytest.raises(DataError, match=r"12 of its images have a label file, such as .*0\.txt.*--labels folders"):
        load("set")
    assert load("set", labels="folders").classes == ("a", "b")
    numbered("singles/{}/only.png")
    with pytest.raises(DataError, match="6 classes for 6 images"):
        load("set/singles")


def test_a_table_beside_class_folders_is_a_choice_unless_it_repeats_them():
    names = numbered("cat/{}.png") + numbered("dog/{}.png")
    text("notes.csv", "file,animal\n" + "".join(f"{name},{name[:3]}\n" for name in names))
    assert load("set").classes == ("cat", "dog")
    text("notes.csv", "file,age\n" + "".join(f"{name},{['young', 'old'][name[4] > '2']}\n" for name in names))
    with pytest.raises(DataError, match=r"--labels notes\.csv .*\n +--labels folders "):
        load("set")
    assert load("set", labels="notes.csv").classes == ("old", "young")


def test_two_exports_are_a_choice_unless_they_have_the_same_objects(cli):
    names = yolo("images/{}.png")
    text("coco.json", coco_content(names))
    assert load("set").counts["all"] == [6]
    text("coco.json", coco_content(names, {"bbox": [0, 0, 9, 9]}, {"bbox": [9, 9, 9, 9]}))
    options = options_in(cli("inspect", "set", status=1).err)
    assert [json.loads(cli("inspect", "set", *option, "--json").out)["counts"]["all"] for option in options] == [
        [12],
        [6],
    ]


def test_the_user_names_folders_files_and_patterns():
    for name in numbered("city/frame{}_left.png"):
        mask(name.replace("left", "fine_ids"), BOX)
        mask(name.replace("left", "fine_colour"), (0, 0, 9, 9))
    assert first_counts(load("set", images="*_left.png", labels="city/*_ids.png"))["255"] == 256
    for kind in ("cat", "dog", "junk"):
        numbered(f"sorted/{kind}/{{}}.png")
    assert load("set", images=["sorted/cat", "set/sorted/dog"]).classes == ("cat", "dog")
    yolo("boxed/{}.png")
    text("better/0.txt", BOX_LINE * 2 + "0 0.1 0.1 0.1 0.1")
    assert load("set", images="boxed", labels="boxed").counts["all"] == [6]
    assert load("set", images="boxed", labels=["better", "boxed/[1-5].txt"]).counts["all"] == [7]
    with pytest.raises(DataError, match=r"--labels 'masks' selects nothing in set, which has .*city"):
        load("set", labels="masks")
    with pytest.raises(ArgumentError, match="is outside"):
        load("set/sorted", images="../city")
    with pytest.raises(ArgumentError, match="inside a folder"):
        tipe.data.load((np.zeros((9, 8, 8)), np.arange(9) % 2), images="a")


def test_a_set_whose_faults_are_all_in_its_test_split_says_what_would_work():
    for folder in ("train/good", "test/good", "test/spot"):
        numbered(f"{folder}/{{}}.png")
    for number in range(6):
        mask(f"ground_truth/spot/{number}_mask.png", BOX)
    with pytest.raises(DataError, match="--images spot --labels ground_truth"):
        load("set")
    with pytest.raises(DataError, match=r"examples of each class.*--data set.test "):
        load("set", labels="folders")
    assert load("set/test").classes == ("good", "spot")


def test_scans_are_refused_with_what_would_work():
    text("sick/1.dcm", "DICM")
    text("well/1.dcm", "DICM")
    with pytest.raises(DataError, match=r"1\.dcm; convert them to PNG or TIFF"):
        load("set")


@pytest.mark.parametrize(("train", "test"), [("trainval", "test"), ("TrainDataset", "TestDataset"), ("train", "test1")])
def test_other_spellings_of_a_split(train, test):
    for name in ("ant", "bee"):
        numbered(f"{train}/{name}/{{}}.png")
        numbered(f"{test}/{name}/{{}}.png", 2)
    assert sizes(load("set")) == {"train": 12, "test": 4}


def test_folders_named_for_their_role_and_format():
    for area in ("Rural", "Urban"):
        for name in numbered(f"{area}/images_png/{{}}.png"):
            mask(name.replace("images", "masks"), BOX)
    with pytest.raises(DataError, match="--images images_png --labels masks_png"):
        load("set")


def test_classes_that_are_all_divided_alike_are_in_doubt_and_keep_their_splits():
    for name in ("ant", "bee"):
        numbered(f"{name}/train/{{}}.png")
        numbered(f"{name}/test/{{}}.png", 2)
    with pytest.raises(DataError, match=r"divided into the same folders.*--labels folders"):
        load("set")
    assert sizes(load("set", labels="folders")) == {"train": 12, "test": 4}


@pytest.mark.parametrize("options", [{"labels": "folders"}, {"images": "images"}])
def test_class_folders_in_a_folder_of_images(options):
    names = [name.removeprefix("images/") for name in numbered("images/ant/{}.png") + numbered("images/bee/{}.png")]
    text("meta/train.txt", "\n".join(names[1:-1]))
    text("meta/test.txt", f"{names[0]}\n{names[-1]}")
    with pytest.raises(DataError, match="give --labels folders"):
        load("set")
    data = load("set", **options)
    assert data.classes == ("ant", "bee") and sizes(data) == {"train": 10, "test": 2}


def test_several_folders_of_masks_are_not_taken_for_classes():
    for name in numbered("image_2/{}.png"):
        for folder in ("instance", "semantic", "semantic_rgb"):
            mask(name.replace("image_2", folder), BOX)
    with pytest.raises(DataError, match="--images image_2 --labels semantic "):
        load("set")


def test_a_further_mask_and_an_unlabelled_test_folder_are_in_no_class():
    for name in numbered("train/ant/{}.png") + numbered("train/bee/{}.png"):
        mask(name.replace(".png", "_mask.png"), BOX)
    mask("train/ant/0_mask_1.png", BOX)
    numbered("test/images/{}.png", 2)
    assert sizes(load("set", labels="folders")) == {"all": 12}


@pytest.mark.parametrize(
    ("train", "test"),
    [("train_val_list.txt", "test_list.txt"), ("TrainImages.txt", "TestImages.txt"), ("train.csv", "test.csv")],
)
def test_lists_and_tables_beside_class_folders_give_the_splits(train, test):
    names = numbered("ant/{}.png") + numbered("bee/{}.png")
    for file, listed in ((train, names[1:-1]), (test, [names[0], names[-1]])):
        rows = ["file,label", *(f"{name},{name[:3]}" for name in listed)] if file.endswith("csv") else listed
        text(file, "\n".join(rows))
    assert files_by_split(load("set")) == {"train": names[1:-1], "test": [names[0], names[-1]]}


def test_each_of_several_sets_has_its_own_lists():
    for year in ("2007", "2012"):
        for name in yolo(f"VOC{year}/images/{year}_{{}}.png", 3):
            split = "val" if name.endswith("2.png") else "train"
            lines = f"{year}_2" if split == "val" else f"{year}_0\n{year}_1"
            text(f"VOC{year}/ImageSets/Main/{split}.txt", lines)
    assert sizes(load("set")) == {"train": 4, "test": 2}


def test_splits_that_are_not_followed_get_a_note():
    numbered("ant/{}.png")
    numbered("bee/{}.png")
    text("train_test_split.txt", "1 0\n2 1\n")
    with pytest.warns(UserWarning, match="train_test_split.txt suggests that the set has splits"):
        load("set")


def test_a_table_of_the_test_images_alone_is_not_trained_on():
    for folder, table in (("Training/Images/0", "Training/Images/0/GT.csv"), ("Test/Images", "GT-test.csv")):
        rows = [f"{Path(name).name},{'ab'[row % 2]}" for row, name in enumerate(numbered(f"{folder}/{{}}.png"))]
        text(table, "\n".join(["file,label", *rows]))
    with pytest.raises(DataError, match="labels only held-out images"):
        load("set")
    assert sizes(load("set", labels="*.csv")) == {"train": 6, "test": 6}


def test_the_option_for_masks_works_where_their_folder_also_has_boxes():
    names = numbered("images/{}.png")
    for name in names:
        mask(name.replace("images", "annotations/trimaps"), BOX)
    text("annotations/coco.json", coco_content(names))
    with pytest.raises(DataError, match="--task segment --images images --labels annotations"):
        load("set")
    assert load("set", task="segment", images="images", labels="annotations").task == "segment"


def test_masks_beside_the_training_images_alone_with_a_table_that_lists_them():
    rows = ["image,mask"]
    for name in numbered("train/{}_sat.png"):
        mask(name.replace("sat", "mask"), BOX)
        rows.append(f"{name},{name.replace('sat', 'mask')}")
    numbered("test/t{}_sat.png", 8)
    text("metadata.csv", "\n".join(rows))
    data = load("set")
    assert data.task == "segment" and sizes(data) == {"all": 6}


def test_masks_with_several_classes_are_not_merged_into_their_folders_name():
    pixels = np.repeat(np.arange(4, dtype=np.uint8) % 3, 16 * 64).reshape(64, 64)
    names = numbered("images/{}.png")
    for name in names:
        write_picture(f"set/{name.replace('images', 'annotations/trimaps')}", pixels)
    assert load("set").classes == ("0", "1", "2")
    for name in names:
        mask(name.replace("images", "annotations/instances"), BOX)
    with pytest.raises(DataError, match="choose with --labels"):
        load("set")
    assert load("set", labels="trimaps").classes == ("0", "1", "2")


def test_labels_in_the_lists_are_not_overridden_by_folders():
    names = numbered("site1/{}.png") + numbered("site2/{}.png")
    lines = [f"{name} {'ab'[number % 2]}" for number, name in enumerate(names)]
    text("train.txt", "\n".join(lines[:9]))
    text("test.txt", "\n".join(lines[9:]))
    with pytest.raises(DataError, match="other labels than the folders"):
        load("set")
    assert load("set", labels=["train.txt", "test.txt"]).classes == ("a", "b")


def test_numbered_tests_may_be_classes():
    for name in ("control", "test1", "test2"):
        numbered(f"{name}/{{}}.png")
    assert load("set").classes == ("control", "test1", "test2")


def test_the_subsets_of_a_cvat_project_may_repeat_names():
    box = '<box label="nut" xtl="24" ytl="24" xbr="40" ybr="40"/>'
    entries = [
        f'<image name="{Path(name).name}" subset="{subset}">{box}</image>'
        for subset, count in (("Train", 6), ("Test", 2))
        for name in numbered(f"images/{subset}/{{}}.png", count)
    ]
    text("annotations.xml", f"<annotations><version>1.1</version>{''.join(entries)}</annotations>")
    assert sizes(load("set")) == {"train": 6, "test": 2}
