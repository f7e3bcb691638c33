"""From the start of a process to 99% on MNIST's test set, with the same recipe in tipe and in tuned PyTorch.

The two scripts do the same work. `tipe train` also writes checkpoints and an ONNX file.
"""

import json
import tempfile

import numpy as np

from benchmarks.race import environment
from benchmarks.report import MNIST, fresh, heading, row

TURNS = 3
EPOCHS, BATCH, RATE = 2, 32, 0.006
OPTIONS = ["--epochs", EPOCHS, "--batch-size", BATCH, "--lr", RATE, "--shift", 0, "--validation", 0, "--no-plots"]
SCRIPT = f"""
import sys, tipe
data, model = tipe.data.load(sys.argv[1]), tipe.zoo.lenet5(seed=int(sys.argv[2]))
trainer = tipe.Trainer(model, tipe.AdamW({RATE}), loss=tipe.CrossEntropy(0.1), schedule=tipe.Schedule(warmup=0.2))
trainer.fit(data.train, {EPOCHS}, {BATCH}, progress=False)
print(model.evaluate(data.test).accuracy)
"""


def turn(seed: int) -> list[tuple[float, float, float]]:
    """Accuracy, seconds and peak MB of tipe's script, PyTorch's, and `tipe train`."""
    ours = fresh("-c", SCRIPT, MNIST, seed, env=environment("tipe"))
    theirs = fresh("-m", "benchmarks.torch_mnist", MNIST, EPOCHS, BATCH, RATE, seed, env=environment("torch"))
    with tempfile.TemporaryDirectory() as folder:
        options = ["--data", MNIST, *OPTIONS, "--seed", seed, "--out", folder, "--json"]
        output, *costs = fresh("-m", "tipe", "train", *options, env=environment("tipe"))
    return [(float(run[0]), *run[1:]) for run in (ours, theirs, (json.loads(output)["test_accuracy"], *costs))]


if __name__ == "__main__":
    heading(["seed", "tipe", "torch", "gain", "`tipe train`", "gain"], "torch")
    for seed in range(3):
        ours, theirs, command = runs = np.median([turn(seed) for _ in range(TURNS)], axis=0)
        cells = [f"{accuracy:.2%} in {seconds:.1f} s, {peak:.0f} MB" for accuracy, seconds, peak in runs]
        row(seed, *cells[:2], f"{theirs[1] / ours[1]:.2f}x", cells[2], f"{theirs[1] / command[1]:.2f}x")
