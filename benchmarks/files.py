"""Saving and loading a 200 MB model beside PyTorch, and reading large sets of image files."""

import os
import tempfile
from pathlib import Path

import torch
from PIL import Image

import tipe
from benchmarks.overheads import medians
from benchmarks.report import MNIST, fresh, heading, row

# Memory is read from /proc, since a child inherits its parent's ru_maxrss.
MEASURED = """
import re, sys, time, tipe
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024 / 1e6
load = {}  # which imports its modules
before, start = peak(), time.perf_counter()
load(sys.argv[1])
print(time.perf_counter() - start, peak(), peak() - before)
"""


def measured(function: str, path: Path) -> list[float]:
    return list(map(float, fresh("-c", MEASURED.format(function), path)[0].split()))


def checkpoints(folder: Path) -> None:
    model = tipe.Model([tipe.nn.Dense(2500)] * 8, (2500,))
    state = {name: torch.from_numpy(array.copy()) for name, array in model.parameters().items()}
    ours, theirs = folder / "model.tipe", folder / "model.pt"

    def torch_save() -> None:
        with open(theirs, "wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())

    heading(["200 MB", "tipe, s", "torch, s", "ratio"], "torch")
    saving = medians(9, lambda: tipe.save(model, ours), torch_save)
    loading = medians(9, lambda: tipe.load(ours), lambda: torch.load(theirs, weights_only=True))
    for name, (mine, peer) in [("save, with fsync", saving), ("load", loading)]:
        row(name, mine, peer, mine / peer)
    print(
        f"\nloading takes {measured('tipe.load', ours)[2] * 1e6 / ours.stat().st_size:.2f}x the file's size in memory\n"
    )


def folders(folder: Path) -> None:
    data = tipe.data.load(MNIST).train
    os.environ["TIPE_CACHE"] = str(folder / "cache")
    heading(["JPEG files of 96x96", "first load, s", "peak MB", "next load, s", "cache, MB"], "pillow")
    for count in (5_000, 50_000):
        root = folder / str(count)
        for i in range(count):
            (root / str(data.labels[i])).mkdir(parents=True, exist_ok=True)
            Image.fromarray(data.images[i, 0]).convert("RGB").resize((96, 96)).save(root / f"{data.labels[i]}/{i}.jpg")
        first, again = (measured("tipe.data.load", root) for _ in range(2))
        row(f"{count:,}", *first[:2], again[0], count * 3 * 96 * 96 / 1e6)


def tables(folder: Path) -> None:
    data = tipe.data.load(MNIST).train
    heading(["rows and PNG files of 28x28", "first load, s", "peak MB", "next load, s"], "pillow")
    for count in (10_000, 100_000):
        (root := folder / f"table{count}" / "images").mkdir(parents=True)
        for i in range(count):
            Image.fromarray(data.read(i % len(data))[0]).save(root / f"IMG_{i}.png")
        rows = (f"IMG_{i},{data.labels[i % len(data)]}\n" for i in range(count))
        root.with_name("labels.csv").write_text("id,label\n" + "".join(rows))
        first, again = (measured("tipe.data.load", root.parent) for _ in range(2))
        row(f"{count:,}", *first[:2], again[0])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        checkpoints(Path(scratch))
        folders(Path(scratch))
        tables(Path(scratch))
