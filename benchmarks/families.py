"""Imports one small member of each CNN family of timm and torchvision, compares it with PyTorch, and fine-tunes it."""

import argparse
import subprocess
import warnings
from pathlib import Path

import numpy as np

import tipe
from benchmarks.report import heading, row

EXPORTERS = ("torchscript", "dynamo")
TOLERANCE = 1e-3  # of the largest output; random weights amplify rounding
STEPS = 4


def verdict(path: Path, x: np.ndarray, y: np.ndarray) -> str:
    """It must match in both engines and as it is exported again, and its loss must fall under a new head."""
    if not path.exists():
        return "PyTorch cannot export it"
    try:
        model = tipe.load(path)
        tipe.save(model, again := path.with_name("again.onnx"))
        results = [model.predict(x), model.predict(np.resize(x, (16, *x.shape[1:])))[:3], tipe.load(again).predict(x)]
        if (error := max(np.abs(found - y).max() for found in results) / np.abs(y).max()) > TOLERANCE:
            return f"differs by {error:.2g}"
        labels = np.arange(3) if y.ndim == 2 else (x[:, 0] * 3).astype(int)
        trainer = tipe.Trainer(model.with_head(3), tipe.SGD(1e-3), clip_norm=1)
        history = trainer.fit((x, labels), STEPS, progress=False)
        return "ok" if history[-1]["loss"] < history[0]["loss"] else "does not learn"
    except tipe.TipeError as error:
        return " ".join(str(error).replace(str(path), "it").split())[:200]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="such as timm-convnext_atto (default: all)")
    parser.add_argument("--peer", help="the Python that has timm and torchvision, to export what --folder lacks")
    parser.add_argument("--folder", type=Path, default=Path("build/families"))
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    if args.peer:
        subprocess.run([args.peer, Path(__file__).with_name("torch_families.py"), args.folder, *args.names], check=True)
    warnings.simplefilter("ignore")
    names, passed = args.names or sorted(path.stem for path in args.folder.glob("*.npz")), 0
    heading(["model", *EXPORTERS], "onnx")
    for name in names:
        x, y = np.load(args.folder / f"{name}.npz").values()
        row(name, *(found := [verdict(args.folder / f"{name}.{exporter}.onnx", x, y) for exporter in EXPORTERS]))
        passed += set(found) == {"ok"}
    print(f"\n{passed} of {len(names)} import, match and fine-tune from both exporters")
