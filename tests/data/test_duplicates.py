"""Near-duplicates are found whatever the image size or the size of the set, and different objects are left apart."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

import tipe
from tests.helpers.datafiles import texture, write_picture
from tipe.data.duplicates import names, neighbours, similarity


def write_clip(pattern, seed, frames, drift=0):
    """A scene with a ball that moves through it. With `drift`, every frame shows another place."""
    random = np.random.default_rng(seed)
    scene = texture(random, 70)
    for frame in range(frames):
        left, top = random.integers(0, 5, 2)
        image = Image.fromarray(texture(random) if drift else scene[top : top + 64, left : left + 64])
        ImageDraw.Draw(image).ellipse((frame, 20, frame + 10, 30), 255)
        write_picture(pattern.format(frame), image)


def group_count(data):
    return len(set(data.group_keys))


@pytest.mark.parametrize("image_size", [None, 8, 56, 200])
def test_large_groups_are_found_by_their_pixels_at_any_image_size(image_size):
    for clip in range(6):
        write_clip(f"set/{'ab'[clip % 2]}/{{}}{clip}.jpg", clip, 30)
    data = tipe.data.load("set", image_size=image_size)
    assert group_count(data.unsplit) == 6 and group_count(data.train) + group_count(data.test) == 6
    assert tipe.data.load("set", image_size=image_size, group="none").unsplit.groups is None


def test_stored_arrays_are_searched_before_they_are_resized():
    random = np.random.default_rng(0)
    scenes = [texture(random, 70) for _ in range(20)]
    images = np.array([scene[shift : shift + 64, :64] for scene in scenes for shift in range(3)])
    assert group_count(tipe.data.load((images, np.arange(60) // 30), image_size=4).unsplit) == 20


@pytest.mark.parametrize(
    "name", ["clip{}_frame{{:03}}", "video_{}_{{}}", "walk{}_mp4-{{}}_jpg.rf.0a1b", "{}/frame_{{}}"]
)
def test_the_frames_of_a_clip_are_known_by_their_names(name):
    for clip in range(6):
        write_clip(f"set/{'ab'[clip % 2]}/{name.format(clip)}.png", clip, 5, drift=1)
    assert group_count(tipe.data.load("set").unsplit) == 6


@pytest.mark.parametrize("file", ["cat/cat_1.png", "a/IMG_2274.jpg", "clip/clip_7.png", "frame/frame_3.png", "a/7.png"])
def test_a_number_alone_makes_no_frame(file):
    assert names.frame_named(file) is None


@pytest.mark.parametrize(("name", "drift"), [("frame{}", 1), ("img{}", 0)], ids=["by name", "by pixels"])
def test_a_single_clip_is_split_into_stretches_of_time(name, drift):
    write_clip(f"set/{name}.png", 0, 50, drift)
    Path("set/labels.csv").write_text("file,x\n" + "".join(f"{name.format(i)}.png,{i}.5\n" for i in range(50)))
    data = tipe.data.load("set")
    is_tested = np.isin(np.arange(50) + 0.5, data.test.labels)
    assert 5 <= is_tested.sum() <= 15 and np.count_nonzero(np.diff(is_tested)) <= 6
    with pytest.warns(UserWarning, match="stretches of time"):
        tipe.train("set", model="mlp", epochs=1, plots=False, progress=False)


def test_objects_of_one_make_and_digits_are_not_joined(digits):
    random = np.random.default_rng(0)
    for number in range(40):
        lid = Image.new("L", (64, 64), 200)
        for radius in (28, 20, 9):
            ImageDraw.Draw(lid).circle((31.5, 31.5), radius, outline=40, width=2)
        write_picture(f"set/{number % 2}/{number}.png", np.minimum(lid, np.fliplr(lid)) + texture(random) // 5)
    assert group_count(tipe.data.load("set").unsplit) == 40
    assert group_count(tipe.data.load((digits.test.images, digits.test.labels)).unsplit) >= 998


def test_a_second_load_does_not_search_again(monkeypatch):
    for clip in range(6):
        write_clip(f"set/{'ab'[clip % 2]}/{{}}{clip}.png", clip, 3)
    first = tipe.data.load("set")
    monkeypatch.delattr(similarity, "search")
    assert np.array_equal(tipe.data.load("set", image_size=20).unsplit.groups, first.unsplit.groups)


def test_the_trees_find_nearly_all_the_close_neighbours_of_a_large_set():
    random = np.random.default_rng(0)
    originals = random.normal(0, 15, (6000, 64))
    vectors = np.int8(np.concatenate([originals, originals + random.normal(0, 5, originals.shape)]).clip(-127, 127))
    pairs = neighbours.nearest_neighbours(vectors, 2)
    assert np.count_nonzero(pairs[:, 1] - pairs[:, 0] == 6000) > 0.99 * 6000
