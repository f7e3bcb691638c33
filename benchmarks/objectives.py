"""The time of a step in four examples, beside their PyTorch twins; and the cost of a classifier as an objective."""

import argparse

from benchmarks.examples import BATCH_SIZES
from benchmarks.nets import sizes_of
from benchmarks.race import Runner, race
from benchmarks.report import heading, row

CLASSIFIERS = ("mlp", "lenet5", "resnet20")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*BATCH_SIZES, *CLASSIFIERS])
    parser.add_argument("--peers", nargs="+", default=["torch", "torch.compile"], choices=["torch", "torch.compile"])
    parser.add_argument("--rounds", type=int, default=8, help="turns that each contender takes")
    args = parser.parse_args()

    heading(["example", "batch", "tipe, ms", *args.peers, "gain"], "torch")
    for name in [name for name in args.names if name in BATCH_SIZES]:
        runners = race([Runner(framework, name, BATCH_SIZES[name]) for framework in ("tipe", *args.peers)], args.rounds)
        ours, *theirs = (runner.ms for runner in runners)
        row(name, BATCH_SIZES[name], ours, *theirs, f"{min(theirs) / ours:.2f}x")

    print()
    heading(["classifier", "by its loss, ms", "as an objective", "ratio"])
    for net in [name for name in args.names if name not in BATCH_SIZES]:
        runners = race(
            [Runner(framework, net, sizes_of(net)[1]) for framework in ("tipe", "tipe-objective")], args.rounds
        )
        by_loss, by_objective = (runner.ms for runner in runners)
        row(net, by_loss, by_objective, f"{by_objective / by_loss:.2f}")


if __name__ == "__main__":
    main()
