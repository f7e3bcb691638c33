"""How a step's time changes with threads, with a second run beside it, and with MPI ranks."""

import os
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks.race import Runner, race
from benchmarks.report import heading, row

RANK = """
import statistics, time, numpy as np, tipe
from mpi4py import MPI
def median(action, count):
    times = []
    for _ in range(count):
        start = time.perf_counter(); action(); times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)
model, random = tipe.zoo.vgg7(), np.random.default_rng(0)
trainer, batch = tipe.Trainer(model, distributed=True), (random.random((64, 3, 32, 32), np.float32), np.arange(64) % 10)
step = median(lambda: trainer.step(*batch), 30)
flat = np.zeros_like(model._engine.gradients)
reduction = median(lambda: trainer._stepper.ranks.sum(flat), 30)
if MPI.COMM_WORLD.rank == 0:
    print(step, reduction, flat.nbytes)
"""


def threads() -> None:
    counts = (1, 2, 4, 16)
    heading(["ms for a step", *(f"{count} threads" for count in counts), "each of two runs side by side"])
    for net in ("lenet5", "vgg7"):
        alone = race(
            [Runner("tipe", net, 64, {"TIPE_NUM_THREADS": str(count)}) for count in counts], rounds=25, seconds=0.25
        )
        pair = race([Runner("tipe", net, 64) for _ in range(2)], together=True)
        mean = 1e3 * statistics.mean(pair[0].times + pair[1].times)  # a median would hide the waits
        row(net, *(1e3 * statistics.mean(runner.times) for runner in alone), mean)


def ranks() -> None:
    def measure(count: int) -> list[float]:
        command = [Path(sys.executable).with_name("mpiexec"), "-n", str(count), sys.executable, "-c", RANK]
        return list(map(float, subprocess.check_output(command, env=os.environ | {"TIPE_NUM_THREADS": "1"}).split()))

    rounds = [[*measure(1)[:1], *measure(2)] for _ in range(9)]
    one, two, reduction, size = map(statistics.median, zip(*rounds, strict=True))
    print(f"\nvgg7, one thread a rank: {one:.1f} ms with one rank, {two:.1f} ms with two ({one / two:.2f}x)")
    print(f"the all-reduce of {size / 1e6:.2f} MB takes {reduction:.2f} ms")


if __name__ == "__main__":
    threads()
    ranks()
