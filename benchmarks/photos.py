"""From a folder of photos to a tested model: tipe and PyTorch, each from process start and with no data cache.

The folder has train/ and test/, with a folder for each class. `make photos` installs the peer and runs this.
"""

import argparse
import json
import tempfile
from pathlib import Path

import tipe
from benchmarks.race import environment
from benchmarks.report import fresh, heading, row

PEER = Path(__file__).with_name("torch_photos.py")
PEER_EPOCHS = 8


def thinned(root: Path, folder: Path, each: int | None) -> Path:
    """Links to so many training pictures of each class, evenly spread, and to all the test pictures."""
    for source in sorted((root / "train").iterdir()):
        (target := folder / "train" / source.name).mkdir(parents=True)
        files = sorted(source.iterdir())
        count = min(each or len(files), len(files))
        for file in (files[i * len(files) // count] for i in range(count)):
            (target / file.name).symlink_to(file)
    (folder / "test").symlink_to(root / "test")
    return folder


def race(photos: Path, work: Path, peer: str, frozen: bool) -> list[object]:
    options = ["--data", photos, "--pretrained", "--out", work / "run", "--json", *(["--freeze"] if frozen else [])]
    printed, *ours = fresh("-m", "tipe", "train", *options, env=environment("tipe", TIPE_CACHE=str(work / "cache")))
    answer, *theirs = fresh(PEER, photos, 0 if frozen else PEER_EPOCHS, env=environment("torch"), python=peer)
    return [f"{json.loads(printed)['test_accuracy']:.1%}", *ours, f"{float(answer):.1%}", *theirs]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--peer", required=True, help="a Python that has timm and torchvision")
    parser.add_argument("--each", nargs="+", type=int, default=[0, 50, 10], help="pictures of a class; 0 is all")
    parser.add_argument("--only", choices=["frozen", "fine-tuned"])
    args = parser.parse_args()
    tipe.zoo.pretrained()  # so that neither is timed while it downloads
    heading(["pictures a class", "backbone", "tipe", "s", "MB", "PyTorch", "s", "MB"])
    for each in args.each:
        for mode in [args.only] if args.only else ["frozen", "fine-tuned"]:
            with tempfile.TemporaryDirectory() as work:
                photos = thinned(args.folder.resolve(), Path(work, "photos"), each)
                row(each or "all", mode, *race(photos, Path(work), args.peer, mode == "frozen"))
