"""Times several workers turn about, so that the machine's moods fall on all of them alike."""

import json
import os
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass, field

TUNED_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**32)}
HOPELESS = 3  # a worker this many times slower than the second fastest gets one round only


def environment(framework: str, **extra: str) -> dict[str, str]:
    """Peers get a tuned allocator and NumPy's own choice of BLAS kernels. tipe gets no help."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")}
    return kept | ({} if framework.startswith("tipe") else TUNED_MALLOC) | extra


@dataclass
class Runner:
    framework: str
    net: str
    batch: int
    variables: dict[str, str] = field(default_factory=dict)
    times: list[float] = field(default_factory=list)
    peak_mb: float = 0

    def __post_init__(self) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.worker", self.framework, self.net],
            env=environment(self.framework, **self.variables),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def ask(self, seconds: float) -> None:
        print(seconds, self.batch, file=self.process.stdin, flush=True)

    def collect(self) -> None:
        answer = json.loads(self.process.stdout.readline())
        self.times += answer["times"]
        self.peak_mb = answer["peak"] / 1000

    @property
    def ms(self) -> float:
        return 1e3 * statistics.median(self.times)


def race(
    runners: list[Runner], rounds: int = 5, seconds: float = 0.6, together: bool = False, last: bool = True
) -> list[Runner]:
    """Warm every runner up, then time each in turn, or all `together`. After their `last` race they end."""
    for runner in runners:
        runner.ask(0.2)
    for runner in runners:
        runner.collect()
        runner.times.clear()
    running = runners
    for _ in range(rounds):
        for heat in [running] if together else [[runner] for runner in running]:
            time.sleep(0.1)  # until the last runner's threads have stopped spinning
            for runner in heat:
                runner.ask(seconds)
            for runner in heat:
                runner.collect()
        second = sorted(runner.ms for runner in runners)[:2][-1]
        running = [runner for runner in running if runner.ms < HOPELESS * second]
    for runner in runners if last else ():
        runner.process.communicate()
    return runners
