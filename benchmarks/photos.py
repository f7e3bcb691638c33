"""From a folder of photos to a tested model: tipe and PyTorch, each from process start and with no data cache.

The folder has train/ and test/, with a folder for each class. `make photos` installs the peer and runs this.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import tipe
from benchmarks.race import environment
from benchmarks.report import fresh, heading, row
from tipe.zoo.hub import PRESETS

PEER = Path(__file__).with_name("torch_photos.py")
RUNS = {"best --freeze": 1, "best": 1, "fast": 3, "small": 3}  # and their seeds


def thinned(root: Path, folder: Path, each: int | None) -> Path:
    """Links to so many training images of each class, evenly spread, and to all the test images."""
    for source in sorted((root / "train").iterdir()):
        (target := folder / "train" / source.name).mkdir(parents=True)
        files = sorted(source.iterdir())
        count = min(each or len(files), len(files))
        for file in (files[i * len(files) // count] for i in range(count)):
            (target / file.name).symlink_to(file)
    (folder / "test").symlink_to(root / "test")
    return folder


def trained(photos: Path, options: str, seed: int) -> tuple[float, float, float, float]:
    """Its accuracy, calibration error, seconds and MB."""
    with tempfile.TemporaryDirectory() as work:
        words = ["--data", photos, "--pretrained", *options.split(), "--seed", seed, "--out", f"{work}/run", "--json"]
        printed, seconds, size = fresh("-m", "tipe", "train", *words, env=environment("tipe", TIPE_CACHE=work))
    return json.loads(printed)["test_accuracy"], json.loads(printed)["test_calibration_error"], seconds, size


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--peer", required=True, help="a Python that has timm and torchvision")
    parser.add_argument("--each", nargs="+", type=int, default=[0, 10], help="images of a class; 0 is all")
    args = parser.parse_args()
    for preset in PRESETS:
        tipe.zoo.pretrained(preset)  # so that nothing is timed while it downloads
    heading(["images a class", "run", "accuracy", "calibration error", "s", "MB", "of the probe's time"])
    for each in args.each:
        with tempfile.TemporaryDirectory() as work:
            photos = thinned(args.folder.resolve(), Path(work), each)
            answer, probe, size = fresh(
                PEER, photos, PRESETS["best"].repository, env=environment("torch"), python=args.peer
            )
            row(each or "all", "PyTorch's probe", f"{float(answer):.1%}", "", probe, size, "")
            for options, seeds in RUNS.items():
                runs = [trained(photos, options, seed) for seed in range(seeds)]
                accuracy, error, seconds, size = map(statistics.mean, zip(*runs, strict=True))
                row(
                    each or "all",
                    f"`{options}`",
                    f"{accuracy:.1%}",
                    f"{error:.3f}",
                    seconds,
                    size,
                    f"{seconds / probe:.2f}",
                )
