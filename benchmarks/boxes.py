"""The default detector on sets of boxes, as whole processes with no data cache; and a count in a very large picture."""

import argparse
import json
import statistics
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


def count_in_a_large_picture(work: str, word: str) -> None:
    scenes = [boxfiles.scene(number, LARGE, OBJECTS, SIDES) for number in range(3)]
    boxfiles.voc(f"{work}/set", scenes[:2], ["train", "val"])
    scenes[2][0].save(picture := f"{work}/large.png", compress_level=1)
    *_, seconds, size = trained(Path(work, "set"), work, "--pretrained", word)
    printed, *cost = fresh("-m", "tipe", "predict", f"{work}/run/best.tipe", picture, "--json")
    heading(["objects", "counted", "s to predict", "MB", "s to train on one such picture", "MB"])
    row(str(OBJECTS), str(len(json.loads(printed)[0]["boxes"])), *cost, seconds, size)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path, help="without any, the large picture is counted")
    parser.add_argument("--pretrained", default="fast")
    parser.add_argument("--seeds", nargs="+", default=[0, 1, 2])
    parser.add_argument("--keep", help="a folder for the last run")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        if not args.folders:
            raise SystemExit(count_in_a_large_picture(work, args.pretrained))
        heading(["set", "mAP50 of each seed", "mAP50", "mAP50-95", "count error", "s", "MB"])
        for folder in args.folders:
            runs = [
                trained(folder, args.keep or work, "--pretrained", args.pretrained, "--seed", s) for s in args.seeds
            ]
            means = list(map(statistics.mean, zip(*runs, strict=True)))
            row(folder.name, ", ".join(f"{run[0]:.3f}" for run in runs), *(f"{x:.3f}" for x in means[:2]), *means[2:])
