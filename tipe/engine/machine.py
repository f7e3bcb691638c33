"""The instruction set and the threads that kernels run on."""

import functools
import importlib
import os
import threading
from types import ModuleType

import numpy as np

from tipe.errors import ArgumentError
from tipe.ops.tape import USUAL_CACHE
from tipe.support import memory, system
from tipe.support.native import Program, ThreadPool, has_bfloat16, instruction_sets, is_amd

PRECISIONS = FLOAT32, BFLOAT16 = "fp32", "bf16"
AVAILABLE = instruction_sets()  # asked once, because a virtual machine takes long to answer
_local = threading.local()  # each Python thread has a pool and scratch memory of its own


def instruction_set() -> str:
    """The build of the kernels in use: the fastest that this processor runs, or `TIPE_ISA`."""
    chosen = os.environ.get("TIPE_ISA") or AVAILABLE[0]
    if chosen not in AVAILABLE:
        raise ArgumentError(f"TIPE_ISA is {chosen!r}, but this processor runs only {', '.join(AVAILABLE)}")
    return chosen


def usable(precision: str) -> str:
    """Return the precision that products are computed in here, when `precision` is asked for: never a slower one.

    Without its matrix unit, an Intel processor multiplies bfloat16 more slowly than float32.
    """
    if precision != BFLOAT16 or instruction_set() != "avx512" or not has_bfloat16():
        return FLOAT32
    return BFLOAT16 if is_amd() or kernels().has_amx() else FLOAT32


def kernels() -> ModuleType:
    return importlib.import_module(f"tipe._kernels_{instruction_set()}")


@functools.cache
def cache_bytes() -> int:
    """The size of a core's L2 cache. It may decide only what leaves a result's bits as they are."""
    return system.level_2_bytes() or USUAL_CACHE


def pool_for(program: Program, threads: int) -> tuple[ThreadPool, int]:
    """This Python thread's pool, and the address of scratch memory that is enough for the program."""
    pool = getattr(_local, "pool", None)
    if pool is None or pool.threads != threads or pool.process != os.getpid():
        pool = _local.pool = ThreadPool(threads)
        _local.room = -1
    if _local.room < program.scratch:
        memory.require(threads * program.scratch, f"the working space of {threads} threads")
        _local.scratch = memory.zeros(threads * program.scratch // 4 + 1)
        _local.room, _local.address = program.scratch, _local.scratch.ctypes.data
    return pool, _local.address


def run(program: Program, threads: int, seconds: np.ndarray | None = None) -> None:
    """Run a program on this Python thread's pool, adding each kernel's time to `seconds`."""
    pool, scratch = pool_for(program, threads)
    pool.run(program, scratch, 0 if seconds is None else seconds.ctypes.data)
