"""TIFF files by their series and axes, and video frames as a player shows them."""

import struct
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import tipe
from tests.helpers.labelfiles import BOX_LINE, text
from tipe import nn
from tipe.data import load
from tipe.data.images.frames import frames_of
from tipe.errors import DataError

pytestmark = pytest.mark.filterwarnings("ignore:.*TIFF stacks")


def noise(*shape, seed=0, dtype=np.uint8):
    return np.random.default_rng(seed).integers(256, size=shape).astype(dtype)


def read_back(write):
    """The images of the first file, in a set where `write(path, seed)` makes each."""
    for seed in range(6):
        Path(f"set/{seed % 2}").mkdir(parents=True, exist_ok=True)
        write(f"set/{seed % 2}/{seed}.tif", seed)
    data = load("set").unsplit
    return data.images[["0.tif" in file for file in data.files]]


@pytest.mark.parametrize("flavour", [{"imagej": True}, {"imagej": True, "truncate": True}, {"ome": True}])
@pytest.mark.parametrize("axes", ["CYX", "ZYX", "ZCYX", "TZCYX"])
def test_channels_stay_together_and_other_axes_give_images(axes, flavour):
    shape = [{"C": 3, "Z": 4, "T": 2, "Y": 10, "X": 12}[axis] for axis in axes]
    options = {"metadata": {"axes": axes}, "photometric": "minisblack", **flavour}
    found = read_back(lambda path, seed: tifffile.imwrite(path, noise(*shape, seed=seed), **options))
    assert np.array_equal(found, noise(*shape).reshape(-1, 3 if "C" in axes else 1, 10, 12))


def test_channels_before_the_slices_and_two_deep_channels():
    options = {"metadata": {"axes": "CZYX"}, "ome": True, "photometric": "minisblack"}
    found = read_back(lambda path, seed: tifffile.imwrite(path, noise(2, 5, 10, 12, seed=seed, dtype="u2"), **options))
    np.testing.assert_allclose(255 * found[:, :2], noise(2, 5, 10, 12).swapaxes(0, 1), atol=1e-3)
    assert not found[:, 2].any()


def test_more_channels_than_an_image_has_are_refused():
    with pytest.raises(DataError, match=r"at most 3 channels.*\.npz"):
        read_back(lambda path, _: tifffile.imwrite(path, noise(5, 10, 12), imagej=True, metadata={"axes": "CYX"}))


def test_channels_under_boxes():
    Path("set/images").mkdir(parents=True)
    for seed in range(6):
        tifffile.imwrite(f"set/images/{seed}.tif", noise(3, 64, 64, seed=seed), imagej=True, metadata={"axes": "CYX"})
        text(f"labels/{seed}.txt", BOX_LINE)
    assert np.array_equal(load("set").unsplit.read(0), noise(3, 64, 64))


def test_a_thumbnail_is_no_image():
    def write(path, seed):
        with tifffile.TiffWriter(path) as tiff:
            tiff.write(noise(4, 4, 3), subfiletype=1, metadata=None)
            tiff.write(noise(32, 32, 3, seed=seed), metadata=None)

    assert np.array_equal(read_back(write), [noise(32, 32, 3).transpose(2, 0, 1)])


def test_pages_of_two_sizes_are_two_images():
    def write(path, seed):
        Image.fromarray(noise(64, 48, seed=seed)).save(path, save_all=True, append_images=[Image.new("L", (64, 48), 7)])

    assert [len(np.unique(image)) > 1 for image in read_back(write)] == [True, False]


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_a_fourth_band_is_no_opacity(dtype):
    def write(path, seed):
        tifffile.imwrite(path, noise(9, 9, 4, seed=seed, dtype=dtype), photometric="rgb", extrasamples=["unassalpha"])

    with pytest.warns(UserWarning, match="fourth band, which is left out"):
        found = read_back(write)[0] * (1 if dtype == "u1" else 255)
    np.testing.assert_allclose(found, noise(9, 9, 4).transpose(2, 0, 1)[:3], atol=1e-3)
    if dtype == "u1":
        assert np.array_equal(
            tipe.data.prepare(tipe.Model([nn.Flatten()], (4, 9, 9)), "set/0/0.tif")[0, 3], noise(9, 9, 4)[..., 3]
        )


def write_video(frame, codec="mpeg4", **settings):
    av = pytest.importorskip("av")
    frame = av.VideoFrame.from_ndarray(frame, "rgb24") if isinstance(frame, np.ndarray) else frame
    with av.open("a.mp4", "w") as video:
        stream = video.add_stream(codec, 10, width=frame.width, height=frame.height)
        for name, value in settings.items():
            setattr(stream.codec_context, name, value)
        video.mux(stream.encode(frame))
        video.mux(stream.encode())


def test_wide_pixels_are_made_square():
    write_video(noise(48, 48, 3), sample_aspect_ratio=Fraction(4, 3))
    assert next(frames_of("a.mp4")).size == (64, 48)


@pytest.mark.parametrize(
    ("matrix", "shown"),
    [
        ((-1, 0, 0, 1), np.fliplr),
        ((1, 0, 0, -1), np.flipud),
        ((0, 1, -1, 0), lambda x: np.rot90(x, -1)),
        ((0, -1, 1, 0), np.rot90),
    ],
)
def test_the_display_matrix_turns_and_mirrors(matrix, shown):
    pixels = np.zeros((48, 64, 3), np.uint8)
    pixels[:16, :32] = 255
    write_video(pixels)
    content = bytearray(Path("a.mp4").read_bytes())
    a, b, c, d = (value << 16 for value in matrix)
    struct.pack_into(">9i", content, content.index(b"tkhd") + 44, a, b, 0, c, d, 0, 0, 0, 1 << 30)
    Path("a.mp4").write_bytes(content)
    assert np.array_equal(np.asarray(next(frames_of("a.mp4"))) > 127, shown(pixels) > 127)


def test_a_video_has_its_own_colour_space():
    frame = pytest.importorskip("av").VideoFrame(64, 64, "yuv420p")
    frame.colorspace = 1  # BT.709, in which these levels are (200, 40, 60)
    for plane, level in zip(frame.planes, (81, 121, 197), strict=True):
        plane.update(bytes([level]) * plane.buffer_size)
    write_video(frame, "libx264", colorspace=1)
    assert next(frames_of("a.mp4")).getpixel((9, 9)) == pytest.approx((200, 40, 60), abs=3)
