"""Default flips never turn one class into another."""

import json

import numpy as np
import pytest
from PIL import Image, ImageDraw

import tipe
from tests.helpers.datafiles import put, texture, write_picture


def draw(pen, kind, left, top, colour):
    right, bottom, middle = left + 19, top + 19, top + 10
    if kind == "disc":
        pen.ellipse((left, top, right, bottom), colour)
    elif kind == "square":
        pen.rectangle((left, top, right, bottom), colour)
    else:
        tip, base = (left, right) if kind == "west" else (right, left)
        pen.polygon([(tip, middle), (base, top), (base, bottom)], colour)


@pytest.mark.parametrize("task", ["detect", "segment"])
@pytest.mark.parametrize(
    ("kinds", "names", "has_sides", "flips"),
    [
        (("west", "east"), ("b", "d"), False, False),
        (("disc", "disc"), ("one", "other"), True, False),
        (("disc", "square"), ("left_lung", "heart"), False, False),
        (("disc", "square"), ("disc", "square"), False, True),
        (("west", "square"), ("fish", "rock"), False, True),
    ],
    ids=["mirrored shapes", "places", "names", "symmetric", "one-sided"],
)
def test_flips_are_on_unless_a_mirror_changes_a_class(task, kinds, names, has_sides, flips):
    random = np.random.default_rng(0)
    for number in range(24):
        image, mask, lines = Image.fromarray(texture(random) // 2), Image.new("L", (64, 64)), ""
        for label, column in enumerate([0, 1] if has_sides else random.permutation(2)):
            left, top = int(32 * column + random.integers(12)), int(random.integers(44))
            draw(ImageDraw.Draw(image), kinds[label], left, top, 255)
            draw(ImageDraw.Draw(mask), kinds[label], left, top, label + 1)
            lines += f"{label} {(left + 10) / 64} {(top + 10) / 64} {20 / 64} {20 / 64}\n"
        write_picture(f"set/images/{number}.png", image)
        if task == "segment":
            write_picture(f"set/masks/{number}.png", mask)
        else:
            put(f"set/labels/{number}.txt", lines.encode())
    if task == "segment":
        put("set/class_names.txt", "\n".join(["background", *names]).encode())
    else:
        put("set/classes.txt", "\n".join(names).encode())
    run = tipe.train("set", epochs=1, image_size=32, batch_size=64, plots=False, progress=False)
    assert json.loads((run.folder / "results.json").read_text())["settings"]["flip"]["value"] is flips
