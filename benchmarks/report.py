"""What the benchmarks print with, and how they run a fresh process."""

import importlib.metadata
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path

import tipe

MNIST = Path(__file__).parent.parent / "datasets" / "mnist"


def heading(columns: Iterable[str], *packages: str) -> None:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("tipe-cnn", *packages))
    machine = f"{cpu[1] if cpu else platform.machine()}, {tipe.get_num_threads()} threads, {tipe.instruction_set()}"
    print(f"{machine}; Python {platform.python_version()}, {versions}\n")
    row(*(columns := list(columns)))
    row(*["---"] * len(columns))


def row(*cells: object) -> None:
    """A row of a Markdown table."""
    texts = [
        (f"{cell:.3g}" if cell < 100 else f"{cell:,.0f}") if isinstance(cell, float) else str(cell) for cell in cells
    ]
    print("| " + " | ".join(texts) + " |", flush=True)


def fresh(
    *arguments: object, env: dict[str, str] | None = None, python: str = sys.executable
) -> tuple[str, float, float]:
    """Run Python, and return its output, its seconds from start to end, and its peak memory in MB."""
    start = time.perf_counter()
    process = subprocess.Popen([python, *map(str, arguments)], stdout=subprocess.PIPE, text=True, env=env)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{arguments} failed")
    return output, time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6
