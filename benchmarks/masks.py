"""From images and masks to a tested U-Net, in tipe and in PyTorch; and the memory for one huge image.

The folder has train/ and test/, each with images/ and masks/: square grey images, and masks of 0 and 255.
"""

import argparse
import json
import tempfile
from pathlib import Path

import tipe
from benchmarks.race import environment
from benchmarks.report import fresh, heading, row

HUGE = 8000  # pixels of a side
# In a process of its own, since a child starts with its parent's peak memory.
TILED = """
import sys, numpy as np
from PIL import Image
Image.fromarray(np.pad(np.asarray(Image.open(sys.argv[1])), (0, {0}), "symmetric")[:{0}, :{0}]).save(sys.argv[2])
"""

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", nargs="+", default=[0])
    args = parser.parse_args()
    heading(["seed", "tipe's mean IoU", "s", "MB", "PyTorch's", "s", "MB"], "torch")
    held_out = [Path(file).name for file in tipe.data.load(args.folder).train.split(0.1)[1].files]
    with tempfile.TemporaryDirectory() as work:
        for seed in args.seeds:
            options = ["--data", args.folder, "--seed", seed, "--out", run := Path(work, str(seed)), "--json"]
            printed, *ours = fresh("-m", "tipe", "train", *options, env=environment("tipe", TIPE_CACHE=f"{run}.cache"))
            facts = json.loads(printed)
            answer, *theirs = fresh(
                "-m", "benchmarks.torch_masks", args.folder, facts["epochs"], seed, *held_out, env=environment("torch")
            )
            row(seed, f"{facts['test_miou']:.4f}", *ours, f"{float(answer):.4f}", *theirs)
        fresh("-c", TILED.format(HUGE), min((args.folder / "test/images").iterdir()), huge := Path(work, "huge.tif"))
        _, seconds, peak = fresh("-m", "tipe", "predict", run / "best.tipe", huge, "--out", work)
        print(f"\na image of {HUGE:,} by {HUGE:,} pixels: {seconds:.0f} s, {peak:.0f} MB")
