"""Chooses the instruction set, the precision and the thread pool that the compiled kernels run with."""

import functools
import importlib
import os
import threading
from types import ModuleType

import numpy as np

from tipe.errors import ArgumentError
from tipe.ops.tape import USUAL_CACHE
from tipe.support import memory, system
from tipe.support.native import Program, ThreadPool, instruction_sets

FLOAT32 = "fp32"
MIXED = "mixed"
PRECISIONS = (FLOAT32, MIXED, "bf16")  # the last is another name for MIXED
AVAILABLE = instruction_sets()  # the fastest first; asked once, because a virtual machine takes long to answer
_local = threading.local()  # each Python thread has a pool and scratch memory of its own


def instruction_set() -> str:
    """Return the name of the instruction set that tipe's kernels use.

    This is the fastest that the processor supports, unless the environment variable `TIPE_ISA` names another.

    Returns:
        "avx512", "avx2" or "baseline". The baseline is SSE2 on x86, and NEON on Arm.

    Raises:
        ArgumentError: If `TIPE_ISA` names an instruction set that this processor does not support.

    Example:
        >>> tipe.instruction_set() in ("avx512", "avx2", "baseline")
        True
    """
    chosen = os.environ.get("TIPE_ISA") or AVAILABLE[0]
    if chosen not in AVAILABLE:
        raise ArgumentError(f"TIPE_ISA is {chosen!r}, but this processor runs only {', '.join(AVAILABLE)}")
    return chosen


def narrow_formats(precision: str) -> tuple[str, ...]:
    """Return the 16-bit formats that matrix products may use here under a `precision`, fastest first.

    They are "bfloat16" on Intel's matrix unit (AMX), and "int16-vnni" or "int16" on any x86 processor. The last two
    give the same bits. The environment variable `TIPE_FORMATS` may list the only ones to use, to imitate a lesser
    processor.
    """
    if precision == FLOAT32:
        return ()
    allowed = os.environ.get("TIPE_FORMATS")
    return tuple(name for name in kernels().narrow_formats() if allowed is None or name in allowed.split(","))


def kernels() -> ModuleType:
    """Return the compiled module of kernels for the instruction set in use.

    The same kernels are built once for each instruction set, such as AVX2, as separate extension modules.
    """
    return importlib.import_module(f"tipe._kernels_{instruction_set()}")


@functools.cache
def cache_bytes() -> int:
    """Return the size of one core's L2 cache, or a typical size if the system does not report it.

    The size differs between machines, so it must never decide anything that changes a result's bits.
    """
    return system.level_2_bytes() or USUAL_CACHE


def pool_for(program: Program, threads: int) -> tuple[ThreadPool, int]:
    """Return the calling Python thread's pool of `threads` workers, and the address of scratch memory for a program.

    Both are reused between calls. The pool is replaced after a fork or a change in the thread count, and the scratch
    memory grows when a program needs more.

    A program is a list of compiled kernels. Its `scratch` is the bytes of temporary memory that each worker needs.
    """
    pool = getattr(_local, "pool", None)
    if pool is None or pool.threads != threads or pool.process != os.getpid():
        pool = ThreadPool(threads)
        _local.pool = pool
        _local.scratch_bytes_per_thread = -1  # so that the scratch memory is allocated anew
    if _local.scratch_bytes_per_thread < program.scratch:
        scratch_bytes = threads * program.scratch
        memory.require(scratch_bytes, f"the working space of {threads} threads")
        _local.scratch = memory.zeros(scratch_bytes // memory.FLOAT_BYTES + 1)
        _local.scratch_address = _local.scratch.ctypes.data
        _local.scratch_bytes_per_thread = program.scratch
    return pool, _local.scratch_address


def run(program: Program, threads: int, seconds: np.ndarray | None = None) -> None:
    """Run a program's kernels on `threads` workers. If `seconds` is given, add each kernel's time to its entry."""
    pool, scratch_address = pool_for(program, threads)
    pool.run(program, scratch_address, 0 if seconds is None else seconds.ctypes.data)  # 0 is a null pointer
