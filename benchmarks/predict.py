"""The time of `predict` and of the exported C file, beside the faster of onnxruntime and OpenVINO."""

import argparse

from benchmarks.race import Runner, race
from benchmarks.report import heading, row

NETS = ["lenet5", "mnist_cnn", "vgg7", "resnet20", "resnet18@224", "mobilenetv3_small_100", "mobilenetv3_large_100"]
NETS += ["efficientnet_b0", "convnext_tiny"]
PEERS = ("onnxruntime", "openvino")
BATCHES = [2, 3, 5, 8, 11, 12, 16, 17, 24, 33, 64, 256]
ONE_THREAD = {"TIPE_NUM_THREADS": "1"}


def gain(ours: Runner, theirs: Runner) -> str:
    return f"{theirs.ms / ours.ms:.2f}x"


def single(nets: list[str]) -> None:
    peers = [f"{name}, ms" for name in PEERS]
    heading(["net, on 1 thread", *peers, "predict", "C file", "on all threads:", *peers, "predict"], *PEERS)
    for net in nets:
        alone = [Runner(name, net, 1, ONE_THREAD) for name in (*PEERS, "tipe-predict", "tipe-c")]
        together = [Runner(name, net, 1) for name in (*PEERS, "tipe-predict")]
        race(alone + together, rounds=8, seconds=0.1)
        row(net, *cells_of(alone), "", *cells_of(together))


def cells_of(runners: list[Runner]) -> list[object]:
    """The times of the peers, which come first, and then each other runner's gain over the faster of them."""
    peers = runners[: len(PEERS)]
    fastest = min(peers, key=lambda runner: runner.ms)
    return [*(runner.ms for runner in peers), *(gain(ours, fastest) for ours in runners[len(PEERS) :])]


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
