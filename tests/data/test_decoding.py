"""Pictures from phones and instruments, and the corners of Pillow."""

import json
import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image

import tipe
from tests.helpers.datafiles import put, write_picture
from tests.helpers.image_models import model_for, scene
from tipe.data import load, prepare
from tipe.data.images import decoding
from tipe.errors import DataError

LEVELS = np.random.default_rng(0).permutation(4096).reshape(4, 16, 64)


def write_png(path, rows, bits, colour_type, clear=None):
    """Pillow writes neither 16-bit colour nor 4-bit grey."""

    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    packed = rows.astype(">u2") if bits == 16 else (rows[:, ::2] * 16 + rows[:, 1::2]).astype(np.uint8)
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", rows.shape[1], len(rows), bits, colour_type, 0, 0, 0))
    header += b"" if clear is None else chunk(b"tRNS", struct.pack(">H", clear))
    content = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in packed)))
    put(path, b"\x89PNG\r\n\x1a\n" + header + content + chunk(b"IEND", b""))


def write_tiff(path, values, **options):
    put(path, b"")
    tifffile.imwrite(path, values, **options)


def test_pictures_from_phones(monkeypatch):
    pytest.importorskip("pillow_heif").register_heif_opener()
    picture, exif = scene(64, 48), Image.Exif()
    exif[0x0112] = 6
    for name in ("a/1.HEIC", "a/2.avif", "b/3.jfif", "b/4.mpo"):
        more = {"save_all": True, "append_images": [picture]} if "mpo" in name else {}
        write_picture(f"set/{name}", picture.rotate(90, expand=True), exif=exif.tobytes(), quality=95, **more)
    assert np.abs(load("set").unsplit.images - np.asarray(picture, int).transpose(2, 0, 1)).mean((1, 2, 3)).max() < 6
    assert len(model_for(tipe.Preparation(3, 8, 8)).predict_files(["set/a/1.HEIC", "set/a/2.avif"])) == 2
    monkeypatch.setattr(decoding, "reads_heic", lambda: False)
    with pytest.raises(DataError, match=r"1.HEIC.*pip install pillow-heif"):
        load("set")


@pytest.mark.parametrize(
    ("dtype", "factor", "offset"),
    [
        ("u2", 1, 0),
        ("u2", 1, 29000),
        ("i2", 1, -1024),
        ("u4", 2**20, 0),
        ("i4", 999, -9),
        ("f4", 0.25, -3),
        ("f8", 1e-9, 0),
    ],
)
@pytest.mark.parametrize("channels", [1, 3])
def test_deep_tiff_keeps_every_level(dtype, factor, offset, channels):
    levels = np.stack([LEVELS, LEVELS[::-1], LEVELS // 2][:channels], axis=-1)
    ways = [{}, {"byteorder": ">"}, {"compression": "zlib"}, {"compression": "zlib", "byteorder": ">"}]
    for i, values in enumerate((levels * factor + offset).astype(dtype).squeeze()):
        write_tiff(f"set/{i // 2}/{i}.tif", values, photometric="rgb" if channels == 3 else "minisblack", **ways[i])
    data = load("set").unsplit
    assert data.preparation.scale == pytest.approx((offset, offset + 4095 * factor))
    np.testing.assert_allclose(data.images, levels.transpose(0, 3, 1, 2) / 4095, atol=1e-6)


def test_deep_colours_in_png_and_in_planes():
    colours = LEVELS[:3].transpose(1, 2, 0)
    write_png("set/a/1.png", colours, 16, 2)
    write_png("set/a/2.png", np.dstack([colours, np.full((16, 64), 65535)]), 16, 6)
    for name, more in [("3", {}), ("4", {"compression": "zlib"})]:
        write_tiff(f"set/b/{name}.tif", np.uint16(LEVELS[:3]), photometric="rgb", planarconfig="separate", **more)
    np.testing.assert_allclose(load("set").unsplit.images, [LEVELS[:3] / colours.max()] * 4, atol=1e-6)
    grey = load("set", channels=1).unsplit.images[0, 0]
    np.testing.assert_allclose(grey, colours @ [0.299, 0.587, 0.114] / colours.max(), atol=1e-6)


def test_the_scale_travels_with_the_model(cli):
    for i, values in enumerate(np.tile(LEVELS, (3, 1, 1))):
        write_picture(f"set/{i % 2}/{i}.tif", np.float32(values * (i + 1) / 100 - 1.5), compression="tiff_lzw")
    run = tipe.train("set", model="mlp", image_size=(8, 12), resize="pad", epochs=1, plots=False, progress=False)
    expected = load("set", image_size=(8, 12), resize="pad").unsplit.images[:1]
    for name in ("best.tipe", "model.onnx"):
        model = tipe.load(run.folder / name)
        np.testing.assert_array_equal(prepare(model, "set/0/0.tif"), expected, strict=True)
        np.testing.assert_array_equal(prepare(model, Image.open("set/0/0.tif")), expected)
        assert load("set", model=model).train.preparation.scale == model.preparation.scale
    assert (
        "map -1.5 to 0" in cli("inspect", run.folder / "best.tipe").out
        and "-1.5 becomes 0" in cli("inspect", "set").out
    )
    assert expected[0, 0, 0, 0] == pytest.approx(128 / 255)
    with pytest.raises(DataError, match="has no scale"):
        prepare(tipe.zoo.mlp(), "set/0/0.tif")
    write_picture("dark.png", np.uint16(LEVELS[0]))
    with pytest.raises(DataError, match="12 of its 16 bits"):
        prepare(model_for(tipe.Preparation(1, 8, 8)), "dark.png")
    write_picture("set/0/hole.tif", np.full((4, 4), np.nan, np.float32))
    with pytest.raises(DataError, match=r"hole.tif.*NaN"):
        load("set")


@pytest.mark.parametrize("orientation", range(2, 9))
def test_turned_pictures(orientation):
    upright, exif = np.uint8(LEVELS[0] // 16), Image.Exif()
    exif[0x0112] = orientation
    stored = {2: upright[:, ::-1], 3: upright[::-1, ::-1], 4: upright[::-1], 5: upright.T}
    stored |= {6: np.rot90(upright), 7: upright[::-1, ::-1].T, 8: np.rot90(upright, -1)}
    for name in ("a/1.tif", "a/2.png"):
        write_picture(f"set/{name}", stored[orientation], exif=exif)
        write_picture(f"set/b/{name}", np.uint16(stored[orientation]) * 257, exif=exif)
    write_tiff("set/b/3.tif", stored[orientation] * 257.0, extratags=[(0x0112, "H", 1, orientation)])
    data = load("set").unsplit
    np.testing.assert_allclose(data.images[:, 0] / data.images.max(), [upright / upright.max()] * 5, atol=1e-6)
    np.testing.assert_array_equal(
        prepare(model_for(tipe.Preparation(1, 16, 64)), Image.open("set/a/1.tif"))[0, 0], upright
    )


def test_a_mistyped_exif_tag_is_ignored():
    # A resolution as text.
    tags = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    picture, model = scene(32, 24), model_for(tipe.Preparation(3, 24, 32))
    for name, exif in [("a.jpg", b"II*\0\x08\0\0\0\2\0" + tags + bytes(4)), ("b.png", b"junk" * 9)]:
        write_picture(name, picture.rotate(90 * (name == "a.jpg"), expand=True), exif=b"Exif\0\0" + exif, quality=98)
        assert np.abs(prepare(model, name)[0] - np.asarray(picture, int).transpose(2, 0, 1)).mean() < 8


def test_white_is_zero_and_transparent_greys():
    levels, model = LEVELS[0] % 16, model_for(tipe.Preparation(1, 16, 64))
    write_tiff("white.tif", np.uint16(65535 - 4369 * levels), photometric="miniswhite")
    write_png("4.png", levels, 4, 0, clear=3)
    write_png("16.png", 4369 * levels, 16, 0, clear=3 * 4369)
    write_png("alpha.png", np.dstack([4369 * levels, 65535 * (levels != 3)]), 16, 4)
    np.testing.assert_array_equal(prepare(model, "white.tif")[0, 0], 17 * levels)
    for scale in (None, (0, 65535)):
        model.preparation = tipe.Preparation(1, 16, 64, scale=scale)
        found = prepare(model, ["4.png", "16.png", "alpha.png"])[:, 0] * (255 if scale else 1)
        np.testing.assert_allclose(found, [np.where(levels == 3, 255, 17 * levels)] * 3, atol=1e-3)


def test_a_bad_picture_costs_only_itself(cli):
    for i in range(12):
        write_picture(f"set/{i % 2}/{i}.jpg", scene(20 + i, 20))
    put("set/1/5.jpg", open("set/1/5.jpg", "rb").read()[:400])  # noqa: SIM115
    with pytest.raises(DataError, match=r"(?s)--skip-unreadable.*1.5.jpg"):
        load("set")
    for _ in ("decoded", "cached"):
        with pytest.warns(UserWarning, match=r"(?s)1 of 12.*left out.*1.5.jpg"):
            data = load("set", skip_unreadable=True).unsplit
        assert data.labels.tolist() == [0] * 6 + [1] * 5
        np.testing.assert_array_equal(data.images, prepare(model_for(data.preparation), data.files))
    cli("train", "--data", "set", "--skip-unreadable", "--model", "mlp", "--epochs", "1", "--no-plots", "--out", "run")
    assert "5.jpg" in cli("eval", "run/best.tipe", "--data", "set", "--skip-unreadable").err
    said = cli("predict", "run/best.tipe", "set", "--json")
    assert [record["file"] for record in json.loads(said.out)] == list(data.files) and "5.jpg" in said.err
