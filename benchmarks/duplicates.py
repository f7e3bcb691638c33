"""Time and memory of the search for near-duplicates, on folders of growing size. One image in 20 has a second shot.

python -m benchmarks.duplicates --counts 25000 50000 100000 200000
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import tipe

EVERY = 20


def write_images(folder: Path, start: int, stop: int) -> None:
    """Write smooth random textures. A second shot is shifted, darker, and far from the first in the list."""
    for number in range(start, stop):
        random = np.random.default_rng(number)
        scene = Image.fromarray(random.integers(0, 255, (20, 20), np.uint8)).resize((52, 52), Image.Resampling.BICUBIC)
        label = folder / str(number % 7)
        label.mkdir(parents=True, exist_ok=True)
        scene.crop((0, 0, 48, 48)).save(label / f"a{number}.png")
        if number % EVERY == 0:
            left, top = random.integers(0, 4, 2).tolist()
            shot = scene.crop((left, top, left + 48, top + 48))
            shot.point(lambda level: 0.8 * level).save(label / f"b{number}.png")


def measure(folder: str) -> dict[str, float]:
    start = time.perf_counter()
    data = tipe.data.load(folder, image_size=16).unsplit
    seconds = time.perf_counter() - start
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    groups = dict(zip((Path(file).stem for file in data.files), data.group_keys.tolist(), strict=True))
    is_found = [groups[name] == groups[f"a{name[1:]}"] for name in groups if name.startswith("b")]
    wrongly_joined = len(groups) - sum(is_found) - len(set(groups.values()))
    return {
        "images": len(data),
        "seconds": seconds,
        "MB": megabytes,
        "found": np.mean(is_found),
        "wrong": wrongly_joined,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[25_000, 50_000, 100_000, 200_000])
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        print(json.dumps({name: round(value, 3) for name, value in measure(args.measure).items()}))
        return
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, "set")
        environment = os.environ | {"TIPE_CACHE": str(Path(temporary, "cache"))}
        for start, count in zip([0, *args.counts], args.counts, strict=False):
            write_images(folder, start, count)
            for load in ("first load ", "second load"):
                print(load, end=" ", flush=True)
                subprocess.run([sys.executable, "-m", __spec__.name, "--measure", folder], env=environment, check=True)


if __name__ == "__main__":
    main()
