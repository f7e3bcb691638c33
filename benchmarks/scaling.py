"""How a step's time changes with threads, and with a second run beside it."""

import statistics

from benchmarks.race import Runner, race
from benchmarks.report import heading, row

COUNTS = (1, 2, 4, 16)

if __name__ == "__main__":
    heading(["ms for a step", *(f"{count} threads" for count in COUNTS), "each of two runs side by side"])
    for net in ("lenet5", "vgg7"):
        runners = [Runner("tipe", net, 64, {"TIPE_NUM_THREADS": str(count)}) for count in COUNTS]
        alone = race(runners, rounds=25, seconds=0.25)
        pair = race([Runner("tipe", net, 64) for _ in range(2)], together=True)
        mean = 1e3 * statistics.mean(pair[0].times + pair[1].times)  # a median would hide the waits
        row(net, *(1e3 * statistics.mean(runner.times) for runner in alone), mean)
