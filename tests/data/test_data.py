"""Data sets that are stored as arrays: IDX, CSV, .npz and CIFAR-10."""

import gzip
import tarfile
from pathlib import Path

import numpy as np
import pytest

import tipe
from tests.helpers.common import ROOT
from tests.helpers.datafiles import csv_rows, idx, put, write_csv, write_folder, write_idx
from tipe.data import load
from tipe.errors import DataError, FileError, LimitError


@pytest.fixture
def few(digits):
    return digits.train.images[:40], digits.train.labels[:40]


def assert_holds(data, images, labels):
    np.testing.assert_array_equal(data.images, images, strict=True)
    np.testing.assert_array_equal(data.labels, labels)


def test_the_sample_is_taken_from_the_committed_set(digits):
    full = load(ROOT / "datasets/mnist")
    assert (full.train.images.shape, len(full.test), full.validation) == ((60_000, 1, 28, 28), 10_000, None)
    assert_holds(digits.train, full.train.images[::12], full.train.labels[::12])
    assert_holds(digits.test, full.test.images[::10], full.test.labels[::10])


def test_every_format_gives_the_same_arrays(digits):
    order = np.argsort(digits.train.labels[:3000], kind="stable")  # as a folder has them
    images, labels = digits.train.images[order], digits.train.labels[order]
    write_idx("idx/train-{}-idx{}-ubyte", images, labels)
    np.savez("set.npz", images=images[:, 0], labels=labels)
    write_csv("set.csv", csv_rows(images, labels))
    write_folder("pictures", images, labels)
    first = load((images, labels))
    assert np.abs(np.bincount(first.test.labels) / np.bincount(labels) - 0.2).max() < 0.07
    assert len(first.test) == pytest.approx(600, abs=50) and len(first.train) + len(first.test) == 3000
    for source in ("idx", "idx/train-images-idx3-ubyte", "set.npz", "set.csv", "pictures"):
        data = load(source)
        assert data.classes == digits.classes
        assert_holds(data.unsplit, images, labels)
        assert_holds(data.train, first.train.images, first.train.labels)
        assert_holds(data.test, first.test.images, first.test.labels)
    assert not np.array_equal(load("set.npz", seed=1).test.images, first.test.images)


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        "{}-{{}}-idx{{}}-ubyte.gz",
        "{}-{{}}.idx{{}}-ubyte",
        "my-{}-{{}}-idx{{}}-ubyte",
        "MNIST/raw/{}-{{}}-idx{{}}-ubyte",
    ],
)
def test_idx_names_and_packing(name, pack, few):
    write_idx("set/" + name.format("train"), *few, pack)
    write_idx("set/" + name.format("t10k"), few[0][:5], few[1][:5], pack)
    assert_holds(load("set").train, *few)
    assert len(load("set").test) == 5


def test_emnist_is_turned_upright_and_named(few):
    images, labels = few
    for kind in ("letters", "balanced"):
        for part in ("train", "test"):
            write_idx(f"set/emnist-{kind}-{part}-{{}}-idx{{}}-ubyte", images.swapaxes(2, 3), labels + 1)
    with pytest.raises(DataError, match=r"several data sets.*emnist-letters"):
        load("set")
    assert_holds(load("set/emnist-letters").train, images, labels)
    assert load("set/emnist-letters").classes[::25] == ("a", "z")
    assert_holds(load("set/emnist-balanced").test, images, labels + 1)
    assert len(load("set/emnist-balanced").classes) == 47


@pytest.mark.parametrize(
    ("change", "error", "complaint"),
    [
        (lambda content: content[:-1], DataError, "truncated"),
        (lambda content: content[:10], DataError, "truncated"),
        (lambda content: gzip.compress(content)[:-9], DataError, "truncated"),
        (lambda content: content + b"\0", DataError, "longer"),
        (lambda content: b"", DataError, "empty"),
        (lambda content: b"\n<!DOCTYPE html><html>404", DataError, "HTML"),
        (lambda content: idx(np.zeros((39, 28, 28))), DataError, "39 images but 40 labels"),
        (lambda content: content[:4] + b"\x7f" * 12, LimitError, "declares"),
    ],
)
def test_broken_idx_files_are_named(change, error, complaint, few):
    write_idx("set/train-{}-idx{}-ubyte", *few)
    put("set/train-images-idx3-ubyte", change(idx(few[0][:, 0])))
    with pytest.raises(error, match=complaint) as raised:
        load("set")
    assert "train-images" in str(raised.value)


def test_what_is_missing_is_named(few):
    put("set/train-images-idx3-ubyte", idx(few[0][:, 0]))
    with pytest.raises(DataError, match=r"labels file.*missing"):
        load("set")
    with pytest.raises(FileError, match="did you mean 'fashion-mnist'"):
        load("fashion_mnist")
    Path("nothing").mkdir()
    with pytest.raises(DataError, match="holds no data set"):
        load("nothing")


@pytest.mark.parametrize(
    ("change", "options"),
    [
        (lambda rows: rows[1:], {}),
        (
            lambda rows: [
                ["sep=,"],
                ["My digits", ""],
                *([*row[::-1], "" if i else "note"] for i, row in enumerate(rows)),
            ],
            {},
        ),
        (lambda rows: rows[1:], {"start": "\ufeff", "delimiter": "\t"}),
        (lambda rows: [["Label", *rows[0][1:]], *rows[1:]], {"start": "\ufeff", "delimiter": ";", "newline": "\r\n"}),
        (lambda rows: [[], *rows[:5], [""] * 785, *rows[5:], []], {"newline": "\r"}),
        (lambda rows: [[*row[1:], row[0], ""] for row in rows], {"delimiter": ", "}),
        (lambda rows: [[str(i or ""), *(f'"{cell}"' for cell in row)] for i, row in enumerate(rows)], {}),
        (lambda rows: [list(map(str, range(785))), *([f"{cell}.0" for cell in row] for row in rows[1:])], {}),
    ],
)
def test_csv_as_people_save_it(change, options, few):
    write_csv("set.csv", change(csv_rows(*few)), **options)
    assert_holds(load("set.csv").unsplit, *few)


@pytest.mark.parametrize(
    ("column", "cells", "complaint"),
    [
        (5, [], "line 8: it has 784 values"),
        (5, ["1", "2"], "line 8: it has 786 values"),
        (5, [""], "line 8, column 6"),
        (5, ["256"], "line 8, column 6.*'256'"),
        (5, ["nan"], "line 8, column 6"),
        (5, ["0.5"], "line 8 has a fractional pixel"),
        (0, [""], "line 8: the label"),
        (0, ["Total"], "line 8: the label"),
    ],
)
def test_a_bad_csv_row_is_named(column, cells, complaint, few):
    rows = csv_rows(*few)
    rows[7][column : column + 1] = cells
    write_csv("set.csv", rows)
    with pytest.raises(DataError, match=complaint):
        load("set.csv")


def test_csv_with_names_fractions_or_no_labels(few):
    images, labels = few
    write_csv("named.csv", csv_rows(images / 255, np.array(["odd", "even"])[1 - labels % 2])[1:])
    assert load("named.csv").classes == ("even", "odd")
    assert_holds(load("named.csv").unsplit, np.float32(images / 255), labels % 2)
    write_csv("kaggle/train.csv", csv_rows(*few))
    write_csv("kaggle/test.csv", [row[1:] for row in csv_rows(*few)])
    with pytest.warns(UserWarning, match="test.csv has no labels"):
        assert_holds(load("kaggle").unsplit, *few)
    with pytest.raises(DataError, match="no labels"):
        load("kaggle/test.csv")
    write_csv("last.csv", [[*row[1:], row[0]] for row in csv_rows(*few)[1:]])
    with pytest.raises(DataError, match="labels come last"):
        load("last.csv")


def test_csv_with_decimal_commas_or_all_pixels_in_a_cell(few):
    images, labels = few
    rows = csv_rows((images / 255).round(3), labels)
    for start in (0, 1):
        write_csv("commas.csv", [[cell.replace(".", ",") for cell in row] for row in rows[start:]], ";")
        assert_holds(load("commas.csv").unsplit, np.float32((images / 255).round(3)), labels)
    usage = ["Training"] * 30 + ["PublicTest"] * 4 + ["PrivateTest"] * 6
    rows = [[row[0], " ".join(row[1:]), part] for row, part in zip(csv_rows(*few)[1:], usage, strict=True)]
    write_csv("fer.csv", [["emotion", "pixels", "Usage"], *rows])
    for part, span in zip(load("fer.csv").parts.values(), [slice(30), slice(30, 34), slice(34, 40)], strict=True):
        assert_holds(part, images[span], labels[span])
    assert len(tipe.zoo.mlp().predict_files("fer.csv")) == 40
    write_csv("bare.csv", [row[1::-1] for row in rows])
    assert_holds(load("bare.csv").unsplit, *few)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_csv_in_colour_and_oblong(order, few):
    colour = np.concatenate([few[0], 255 - few[0], few[0] // 2], axis=1)[:, :, 4:24]
    for start in (1, 0):
        write_csv("set.csv", csv_rows(colour.transpose(order), few[1])[start:])
        with pytest.raises(DataError, match=r"--layout NCHW if .* --layout NHWC if"):
            load("set.csv", image_size=(20, 28))
        layout = "".join("NCHW"[axis] for axis in order)
        assert_holds(load("set.csv", image_size=(20, 28), layout=layout).unsplit, colour, few[1])
    with pytest.raises(DataError, match="--image-size HxW"):
        load("set.csv")
    write_csv("set.csv", csv_rows(colour[:, :1], few[1]))
    assert_holds(load("set.csv", image_size=(20, 28)).unsplit, colour[:, :1], few[1])


def test_npz_of_keras_and_medmnist(few):
    images, labels = few
    np.savez("keras.npz", x_train=images[:, 0], y_train=np.eye(10)[labels], x_test=images[:5, 0], y_test=labels[:5])
    assert_holds(load("keras.npz").train, *few)
    colour = np.random.default_rng(0).integers(0, 256, (40, 3, 8, 8), np.uint8)
    kinds = {"images": colour.transpose(0, 2, 3, 1), "labels": labels[:, None].astype(np.uint8)}
    np.savez_compressed(
        "med.npz", **{f"{p}_{k}": a[:n] for k, a in kinds.items() for p, n in [("train", 40), ("val", 7), ("test", 9)]}
    )
    assert_holds(load("med.npz").validation, colour[:7], labels[:7])
    assert load("med.npz", image_size=(4, 6), channels=1).test.images.shape == (9, 1, 4, 6)


def test_bad_npz_files_are_named(few):
    np.savez("objects.npz", x=np.array([{}, {}]), y=[0, 1])
    np.savez("unnamed.npz", *few)
    put("cut.npz", Path("unnamed.npz").read_bytes()[:-30])
    for name, complaint in [("objects", "pickled"), ("unnamed", "x_train.*arr_0"), ("cut", "truncated")]:
        with pytest.raises(DataError, match=complaint):
            load(f"{name}.npz")


def test_cifar_as_a_folder_and_as_an_archive():
    records = np.random.default_rng(0).integers(0, 10, (6, 4, 3073), np.uint8)
    for name, batch in zip([*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"], records, strict=True):
        put(f"cifar/cifar-10-batches-bin/{name}.bin", batch.tobytes())
    with tarfile.open("cifar.tar.gz", "w:gz") as archive:
        archive.add("cifar/cifar-10-batches-bin")
    for data in (load("cifar"), load("cifar.tar.gz")):
        assert_holds(data.train, records[:5, :, 1:].reshape(20, 3, 32, 32), records[:5, :, 0].ravel())
        assert (len(data.test), data.classes[3]) == (4, "cat")
    put("cifar/cifar-10-batches-bin/test_batch.bin", b"123")
    with pytest.raises(DataError, match=r"test_batch.bin.*truncated"):
        load("cifar")


def test_a_split_leaves_every_class_in_both_parts():
    rest, held = tipe.data.Dataset(np.zeros((103, 1)), [0] * 100 + [1, 1, 2]).split(0.1)
    assert (np.bincount(rest.labels).tolist(), np.bincount(held.labels).tolist()) == ([90, 1, 1], [10, 1])


def test_pixels_of_0_and_1_are_black_and_white_and_nan_is_placed(few):
    bits = (few[0] > 127).astype(int)
    write_csv("femnist.csv", csv_rows(bits, few[1]))
    assert_holds(load("femnist.csv").unsplit, np.float32(bits), few[1])
    assert_holds(load((bits, few[1])).unsplit, np.uint8(255 * bits), few[1])
    with pytest.raises(DataError, match="sample 17 of the data holds NaN"):
        load((np.where(np.arange(40)[:, None, None, None] == 17, np.nan, bits), few[1]))
