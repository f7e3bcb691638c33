"""The time of `predict` and of the exported C file, beside onnxruntime's with all its optimisations."""

import argparse

from benchmarks.race import Runner, race
from benchmarks.report import heading, row

NETS = ["lenet5", "mnist_cnn", "vgg7", "resnet20", "resnet18@224", "mobilenetv3_small_100", "mobilenetv3_large_100"]
BATCHES = [2, 3, 5, 8, 11, 12, 16, 17, 24, 33, 64, 256]
ONE_THREAD = {"TIPE_NUM_THREADS": "1"}


def gain(ours: Runner, theirs: Runner) -> str:
    return f"{theirs.ms / ours.ms:.2f}x"


def single(nets: list[str]) -> None:
    columns = ["onnxruntime, 1 thread, ms", "predict", "C file", "onnxruntime, all threads, ms", "predict"]
    heading(["net", *columns], "onnxruntime")
    for net in nets:
        runners = [Runner(name, net, 1, ONE_THREAD) for name in ("onnxruntime", "tipe-predict", "tipe-c")]
        runners += [Runner(name, net, 1) for name in ("onnxruntime", "tipe-predict")]
        theirs, ours, compiled, theirs_all, ours_all = race(runners, rounds=8, seconds=0.1)
        row(net, theirs.ms, gain(ours, theirs), gain(compiled, theirs), theirs_all.ms, gain(ours_all, theirs_all))


def batched(nets: list[str], batches: list[int]) -> None:
    heading(["net, at batch", *map(str, batches)], "onnxruntime")
    for net in nets:
        runners = [Runner(name, net, batches[0]) for name in ("tipe-predict", "onnxruntime")]
        gains = []
        for batch in batches:
            for runner in runners:
                runner.batch = batch
            gains.append(gain(*race(runners, rounds=5, seconds=0.06, last=batch == batches[-1])))
        row(net, *gains)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="*", default=NETS)
    parser.add_argument("--batches", nargs="*", type=int, help="race these batch sizes instead; alone, 2 to 256")
    args = parser.parse_args()
    single(args.nets) if args.batches is None else batched(args.nets, args.batches or BATCHES)
