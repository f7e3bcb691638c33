"""`vgg7` on two MPI ranks of one thread, against one. Run it as `mpiexec -n 2 python -m benchmarks.ranks`.

The three arrangements take turns, so that the machine's moods fall on all alike: rank 0 alone with the
whole batch, rank 1 alone, and both with half each.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from mpi4py import MPI

import tipe

ROUNDS, STEPS = 60, 3
WORLD = MPI.COMM_WORLD


def turn(action: Callable[[], Any], active: bool = True) -> list[float]:
    """Milliseconds for each of a few calls, after one to warm up. A rank that is not `active` sleeps."""
    times = []
    for _ in range(1 + STEPS if active else 0):
        start = time.perf_counter()
        action()
        times.append(1e3 * (time.perf_counter() - start))
    barrier = WORLD.Ibarrier()
    while not barrier.Test():
        time.sleep(0.002)
    return times[1:]


def main() -> None:
    tipe.set_num_threads(1)
    batch = np.random.default_rng(0).random((64, 3, 32, 32), np.float32), np.arange(64) % 10
    single, shared = tipe.Trainer(tipe.zoo.vgg7()), tipe.Trainer(tipe.zoo.vgg7(), distributed=True)
    flat = np.zeros_like(shared.model.network.engine.cache.gradients)
    alone, together, reduction = [], [], []
    for _ in range(ROUNDS):
        for rank in range(WORLD.size):
            alone += turn(lambda: single.step(*batch), rank == WORLD.rank)
        together += turn(lambda: shared.step(*batch))
        reduction += turn(lambda: shared.session.stepper.ranks.sum(flat))
    everyones = [ms for times in shared.session.stepper.ranks.gather(alone) for ms in times]
    if WORLD.rank == 0:
        one, all_ranks = statistics.median(everyones), statistics.median(together)
        print(f"median step: {one:.1f} ms on one rank, {all_ranks:.1f} ms on {WORLD.size} ({one / all_ranks:.2f}x)")
        print(f"the all-reduce of {flat.nbytes / 1e6:.2f} MB takes {statistics.median(reduction):.2f} ms")


if __name__ == "__main__":
    main()
