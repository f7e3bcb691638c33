"""The speeds that matter most on a laptop, with tipe and torch held to AVX2 without VNNI.

onnxruntime cannot be held so. For one image, all three therefore use the best instructions that the processor has.
"""

import argparse
import os
import tempfile
from pathlib import Path

import tipe
from benchmarks import photos
from benchmarks.predict import PEERS
from benchmarks.race import Runner, environment, race
from benchmarks.report import fresh, heading, row
from benchmarks.steps import AVX2
from tipe.zoo.hub import PRESETS

CONVNEXT = "convnext_tiny@160x16"
RESNET = "resnet50@224x16"


def step_ms(net: str, batch: int, frameworks: list[str], rounds: int) -> list[float]:
    """Return each framework's median time for a training step."""
    return [runner.ms for runner in race([Runner(name, net, batch, AVX2) for name in frameworks], rounds)]


def show(title: str, ours: float, theirs: float) -> None:
    """Print a row with two times and the gain."""
    row(title, ours, theirs, f"{theirs / ours:.2f}x")


def show_photos(folder: Path, peer: str) -> None:
    """Print the row of whole processes on a folder of photos."""
    tipe.zoo.pretrained("best")  # so that nothing is timed while it downloads
    os.environ.update(AVX2)
    with tempfile.TemporaryDirectory() as work:
        linked = photos.thinned(folder.resolve(), Path(work), None)
        _, theirs, _ = fresh(photos.PEER, linked, PRESETS["best"].repository, env=environment("torch"), python=peer)
        _, _, ours, _ = photos.trained(linked, "best --freeze", 0)
    row("`best --freeze`, beside PyTorch's probe", 1000 * ours, 1000 * theirs, f"{ours / theirs:.2f} of its time")


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, nargs="?", help="a folder with train/ and test/, for the last row")
    parser.add_argument("--peer", help="a Python that has timm and torchvision, for that row")
    parser.add_argument("--rounds", type=int, default=7, help="turns that each contender takes")
    args = parser.parse_args()
    heading(["what", "tipe, ms", "the other, ms", "gain"], "torch", *PEERS)

    mixed, full, torch = step_ms(CONVNEXT, 16, ["tipe-mixed", "tipe", "torch"], args.rounds)
    show("ConvNeXt-T's step, `mixed` over float32", mixed, full)
    show("ResNet-50's step, `mixed` over float32", *step_ms(RESNET, 16, ["tipe-mixed", "tipe"], args.rounds))
    show("ConvNeXt-T's step in float32, over torch", full, torch)
    show("`lenet5`'s step, over torch", *step_ms("lenet5", 64, ["tipe", "torch"], args.rounds))
    for name, preset in PRESETS.items():
        net = preset.repository.removeprefix("timm/").partition(".")[0]
        ours, *peers = race([Runner(one, net, 1) for one in ("tipe-predict", *PEERS)], args.rounds, seconds=0.2)
        fastest = min(peers, key=lambda runner: runner.ms)
        show(f"One image through `{name}`, over {fastest.framework}", ours.ms, fastest.ms)
    if args.photos:
        show_photos(args.photos, args.peer)


if __name__ == "__main__":
    main()
