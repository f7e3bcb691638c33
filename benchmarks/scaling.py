"""How a step spreads over many cores: simulated, and also measured wherever this machine has the cores."""

import argparse
import time
from collections import Counter
from collections.abc import Callable
from unittest import mock

import tipe
from benchmarks import nets, simulator
from benchmarks.report import heading, row
from tipe.engine.plan import Stage

# At their recipes' sizes.
NETS = ["resnet20", "efficientnet_b0@224x16", "convnext_tiny@160x16", "unet@128x16", "detector@256x16", "lenet5", "mlp"]
ROUNDS, SECONDS = 5, 2  # at least


def measured(step: Callable[[], object], threads: int) -> float:
    tipe.set_num_threads(threads)
    times, end = [], time.perf_counter() + 0.05
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return min(times)


def study(net: str, counts: list[int], cores: int, processor: simulator.Processor, losers: int) -> None:
    trainer, batch = nets.tipe_trainer(net), nets.batch_of(net)
    traces = {count: simulator.Trace(count) for count in {1, 8, *counts}}
    real: dict[int, list[float]] = {count: [] for count in counts if count <= cores}
    end, python = time.perf_counter() + SECONDS, list[float]()
    while len(python) < ROUNDS or time.perf_counter() < end:
        for count, trace in traces.items():
            trace.record(lambda: trainer.step(*batch))
            if count in real:
                real[count].append(measured(lambda: trainer.step(*batch), count))
        with mock.patch.object(Stage, "run", lambda _: None):
            python.append(measured(lambda: trainer.step(*batch), 1))
    around = {("Python", "the trainer"): min(python)}
    times = {count: around | processor.seconds(trace, [1] * count) for count, trace in traces.items()}
    totals = {count: sum(seconds.values()) for count, seconds in times.items()}
    cells = [
        f"{totals[1] / count / totals[count]:.0%}"
        + (f"; measured {totals[1] / count / min(real[count]):.0%}" if count in real else "")
        for count in counts
    ]
    hybrid = min(python) + sum(processor.seconds(traces[8], [1, 1, 1, 0.5, 1, 1, 1, 1]).values())
    row(net, 1e3 * totals[1], *cells, f"{hybrid / totals[8] - 1:+.0%}")
    most, losses = max(counts), Counter[str]()
    for share, seconds in [(1, times[most]), (-1 / most, times[1])]:
        for (kind, _), spent in seconds.items():
            losses[kind] += share * spent
    for kind, lost in losses.most_common(losers):
        own = {name: spent - times[1].get(name, 0) / most for name, spent in times[most].items() if name[0] == kind}
        _, layer = max(own, key=own.get)
        print(f"    {kind} loses {lost / totals[most]:.1%} of the step on {most} cores, most in {layer}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="*", default=NETS)
    parser.add_argument("--cores", nargs="+", type=int, default=[2, 4, 8, 16])
    parser.add_argument("--bandwidth", type=float, default=70, help="GB/s; two channels of DDR5 give about 70")
    parser.add_argument("--cache", type=float, default=32, help="MB that the cores share")
    parser.add_argument("--losers", type=int, default=0, help="name so many kernels that lose most")
    args, cores = parser.parse_args(), tipe.get_num_threads()
    processor = simulator.Processor(simulator.hand_over(), args.bandwidth * 1e9, args.cache * 2**20)
    print(f"Simulated efficiency at {args.bandwidth:g} GB/s; a hand-over took {1e6 * processor.hand_over:.2f} µs")
    tipe.set_num_threads(cores)
    heading(["net", "ms on one core", *(f"{count} cores" for count in args.cores), "one of 8 at half speed"])
    for net in args.nets:
        study(net, args.cores, cores, processor, args.losers)


if __name__ == "__main__":
    main()
