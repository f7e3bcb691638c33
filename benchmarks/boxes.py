"""Trains a detector on a very large image, and counts the objects in another."""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.race import environment
from benchmarks.report import fresh, heading, row
from tests.helpers import boxfiles

LARGE, OBJECTS, SIDES = (6000, 4000), 500, (19, 22)


def trained(data: Path, work: str, *options: object) -> tuple[float, ...]:
    words = ["--data", data, "--out", f"{work}/run", "--overwrite", "--json", *options]
    with tempfile.TemporaryDirectory() as cache:
        printed, seconds, size = fresh("-m", "tipe", "train", *words, env=environment("tipe", TIPE_CACHE=cache))
    return *(json.loads(printed)[f"test_{name}"] for name in ("map50", "map", "count_mae")), seconds, size


def count_in_a_large_image(work: str, word: str) -> None:
    scenes = [boxfiles.scene(number, LARGE, OBJECTS, SIDES) for number in range(3)]
    boxfiles.voc(f"{work}/set", scenes[:2], ["train", "val"])
    scenes[2][0].save(image := f"{work}/large.png", compress_level=1)
    *_, seconds, size = trained(Path(work, "set"), work, "--pretrained", word)
    printed, *cost = fresh("-m", "tipe", "predict", f"{work}/run/best.tipe", image, "--json")
    heading(["objects", "counted", "s to predict", "MB", "s to train on one such image", "MB"])
    row(str(OBJECTS), str(len(json.loads(printed)[0]["boxes"])), *cost, seconds, size)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pretrained", default="fast")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        count_in_a_large_image(work, args.pretrained)
