"""The time of `predict`, beside onnxruntime's on the exported model."""

from benchmarks.race import Runner, race
from benchmarks.report import heading, row

if __name__ == "__main__":
    heading(["net", "batch", "tipe, ms", "onnxruntime, ms", "gain"], "onnxruntime")
    for net in ("lenet5", "mnist_cnn", "vgg7"):
        for batch in (256, 8, 1):
            ours, theirs = race([Runner(name, net, batch) for name in ("tipe-predict", "onnxruntime")], seconds=0.3)
            row(net, batch, ours.ms, theirs.ms, f"{theirs.ms / ours.ms:.2f}x")
